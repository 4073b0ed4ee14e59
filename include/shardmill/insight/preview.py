"""Rows as people can read them, with tensors and media summarised."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import types

from shardmill.arrow.nesting import InnerPath
from shardmill.arrow.schemas import tensor_parts
from shardmill.arrow.selecting import drop_nulls
from shardmill.convert.hf_datasets import SavedFeatures
from shardmill.metadata.features import LabelNames
from shardmill.reader.index import Index, View
from shardmill.reader.opening import open_index
from shardmill.reader.plain_index import PlainIndex
from shardmill.repo.log import Reference
from shardmill.runtime.units import counted, human_size

_MAX_TEXT = 200
_MAX_ITEMS = 8


@dataclass(frozen=True)
class Preview:
    rows: list[dict[str, Any]]  # as JSON values
    labels: dict[str, list[str]]
    named_rows: list[dict[str, Any]]  # the same, with the name of each label beside its number


def preview(location: str, rows: int, view: View, snapshot: Reference | None) -> Preview:
    from shardmill.reader.dataset import Dataset  # it brings pandas along, which other commands need not wait for

    index = open_index(location, view, snapshot)
    table = Dataset(index, memory_size=0).to_table(limit=rows)
    summaries = [{name: summary_of(table[name][row]) for name in table.column_names} for row in range(len(table))]
    schema = stored_schema(index)
    labels = _labels_by_path(schema)
    return Preview(summaries, labels_of(schema), [_with_names(row, labels, ()) for row in summaries])


def stored_schema(index: Index) -> pa.Schema:
    """Return the schema that has the features. For plain Parquet it is the first file's."""
    return index.fetcher.footer(index.files()[0]).schema_arrow if isinstance(index, PlainIndex) else index.schema


def labels_of(schema: pa.Schema) -> dict[str, list[str]]:
    """Return the class names of each label, by its column. A field of a struct follows a dot."""
    return {".".join(filter(None, path)): names for path, names in _labels_by_path(schema).items()}


def _labels_by_path(schema: pa.Schema) -> LabelNames:
    saved = SavedFeatures(schema)
    return {(field.name, *path): names for field in schema for path, names in saved.label_names(field).items()}


def _with_names(summary: Any, labels: LabelNames, path: InnerPath) -> Any:
    if isinstance(summary, dict):
        return {name: _with_names(value, labels, (*path, name)) for name, value in summary.items()}
    if isinstance(summary, list):
        return [_with_names(item, labels, (*path, None)) for item in summary]
    names = labels.get(path, ())
    return f"{names[summary]} ({summary})" if isinstance(summary, int) and 0 <= summary < len(names) else summary


def summary_of(value: pa.Scalar) -> Any:
    kind = value.type
    if not value.is_valid:
        return None
    if types.is_struct(kind):
        return {name: summary_of(child) for name, child in value.items()}
    if types.is_nested(kind):
        return _list_summary(value)
    if types.is_binary(kind) or types.is_fixed_size_binary(kind):
        return f"<{human_size(len(value.as_buffer()))}>"
    if types.is_string(kind):
        text = value.as_py()
        return text if len(text) <= _MAX_TEXT else f"{text[:_MAX_TEXT]}… ({len(text):,} characters)"
    is_json = (
        types.is_integer(kind) or types.is_boolean(kind) or (types.is_floating(kind) and np.isfinite(value.as_py()))
    )
    return value.as_py() if is_json else value.cast(pa.string()).as_py()


def _list_summary(value: pa.Scalar) -> Any:
    leaf, shape = tensor_parts(value.type)
    numbers = value.values
    for _ in shape[1:]:
        numbers = numbers.flatten()
    if len(numbers) > _MAX_ITEMS and (types.is_integer(leaf) or types.is_floating(leaf)):
        sizes = ", ".join(str(size or "?") for size in (len(value), *shape[1:]))
        known = np.asarray(drop_nulls(numbers))
        nans, known = np.isnan(known).sum(), known[~np.isnan(known)]
        spread = f" from {known.min():.6g} to {known.max():.6g}" if len(known) else ""
        spread += f", with {counted(int(nans), 'NaN')}" if nans else ""
        return f"<{known.dtype}[{sizes}]{spread}>"
    items = [summary_of(item) for item in value.values[:_MAX_ITEMS]]
    return items if len(value) <= _MAX_ITEMS else [*items, f"… ({len(value):,} items)"]
