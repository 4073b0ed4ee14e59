"""The rows and the saved features of the `datasets` library, which is never imported unless the user has."""

import json
import re
import sys
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import types

from shardmill.arrow.nesting import InnerPath, RowOf
from shardmill.arrow.schemas import quoted
from shardmill.errors import DataError, RowError
from shardmill.metadata.features import (
    MEDIA_KINDS,
    Feature,
    LabelNames,
    feature_of,
    is_in_seconds,
    kind_and_settings,
    label_names,
    leaves,
    map_marked,
    reduce_feature,
)

_MAPPED_ROWS = 4096  # at a time; they are views of the dataset's own memory or files
_STREAMED_ROWS = 128  # at a time; they are held in memory, and may be images or audio
_COMBINED_BYTES = 64_000_000
_SAVED = b"huggingface"  # schema metadata
_RENAMED = b"shardmill.renamed"  # schema metadata: each renamed column's name in its file
_MALFORMED = (KeyError, IndexError, TypeError, ValueError, AttributeError, RecursionError)

# The settings of each feature, with their defaults. Older versions of `datasets` saved these, and others now gone.
_SETTINGS: dict[str, dict[str, Any]] = {
    "ClassLabel": {"names": None},
    "Image": {"mode": None, "decode": True},
    "Audio": {"sampling_rate": None, "decode": True, "num_channels": None, "stream_index": None},
    "Video": {
        "decode": True,
        "stream_index": None,
        "dimension_order": "NCHW",
        "num_ffmpeg_threads": 1,
        "device": "cpu",
        "seek_mode": "exact",
    },
    "Pdf": {"decode": True},
    "Nifti": {"decode": True},
    "Mesh": {"decode": True},
    "BioSequence": {"format": "fasta", "decode": True},
    "BioStructure": {"format": "pdb", "decode": True},
    "Json": {"decode": True},
    "Translation": {"languages": None},
    "TranslationVariableLanguages": {"languages": None, "num_languages": None},
    **{f"Array{rank}D": {"shape": None, "dtype": None} for rank in range(2, 6)},
}


def is_dataset(data: object) -> bool:
    return isinstance(data, getattr(sys.modules.get("datasets"), "Dataset", ())) or is_streamed(data)


def is_streamed(data: object) -> bool:
    """Whether this is an `IterableDataset`, which may give other rows each time that it is read."""
    return isinstance(data, getattr(sys.modules.get("datasets"), "IterableDataset", ()))


def batches_in(data: Any) -> Iterable[Any]:
    """Return a dataset's rows as batches, and anything else as the one batch that it is."""
    return _dataset_batches(data) if is_dataset(data) else [data]


def _dataset_batches(dataset: Any) -> Iterator[Any]:
    """Return the stored rows in the dataset's order, whatever its output format. Tables carry its features."""
    return _python_batches(dataset) if dataset.features is None else _arrow_batches(dataset)


def _with_format(dataset: Any, output_format: str | None) -> Any:
    formatted = dataset.with_format(output_format)
    if is_streamed(dataset):
        formatted.set_epoch(dataset.epoch)  # which decides the order of a shuffled stream
    return formatted


def _arrow_batches(dataset: Any) -> Iterator[pa.Table]:
    schema = dataset.features.arrow_schema
    try:
        for table in _with_format(dataset, "arrow").iter(_STREAMED_ROWS if is_streamed(dataset) else _MAPPED_ROWS):
            # A shuffled dataset gives a chunk for each row.
            combined = table.combine_chunks() if table.nbytes < _COMBINED_BYTES else table
            yield combined.replace_schema_metadata(schema.metadata)
    except pa.ArrowException as error:
        raise DataError(f"the dataset's rows do not fit its features: {error}. Correct `features`.") from None


def _python_batches(dataset: Any) -> Iterator[dict[str, list[Any]]]:
    """A stream without features has no types, and those that `datasets` would infer are not always exact."""
    rows = iter(_with_format(dataset, None))
    names: dict[str, None] = {}
    while batch := list(islice(rows, _STREAMED_ROWS)):
        names |= dict.fromkeys(chain.from_iterable(batch))
        yield {name: [row.get(name) for row in batch] for name in names}


def with_columns_renamed(schema: pa.Schema, new_names: dict[str, str]) -> pa.Schema:
    """Return the schema with new names for some columns, which keep their saved features."""
    fields = [field.with_name(new_names.get(field.name, field.name)) for field in schema]
    old_names = {new: old for old, new in new_names.items()}
    return pa.schema(fields, {**(schema.metadata or {}), _RENAMED: json.dumps(old_names)})


class SavedFeatures:
    """The features in one table's metadata. What cannot be understood counts as absent, since the values are sound."""

    def __init__(self, schema: pa.Schema) -> None:
        metadata = schema.metadata or {}
        try:
            self._saved = dict(json.loads(metadata[_SAVED])["info"]["features"])
            self._old_names = dict(json.loads(metadata.get(_RENAMED, b"{}")))
        except _MALFORMED:
            self._saved, self._old_names = {}, {}

    def of(self, source: pa.Field, kind: pa.DataType) -> Feature | None:
        """Return what a column's own mark, or else its saved feature, adds to the type that it is stored as."""
        try:
            return reduce_feature(self._given(source), kind)
        except _MALFORMED:
            return None

    def label_names(self, source: pa.Field) -> LabelNames:
        """Return what a column's numbers stand for, even if they are no longer integers."""
        try:
            return label_names(self._given(source))
        except _MALFORMED:
            return {}

    def _given(self, source: pa.Field) -> Feature:
        saved = self._saved.get(self._old_names.get(source.name, source.name))
        return feature_of(source) or _to_card_form(saved)


def _to_card_form(saved: Any) -> Feature:
    """Return the card's form of a feature that `datasets` saved as JSON."""
    if saved is None:
        return {}
    if isinstance(saved, list):
        return {"list": _to_card_form(saved[0])}
    kind = saved.get("_type")
    if not isinstance(kind, str):  # a struct may have a field of that name
        return {"struct": [{"name": name, **_to_card_form(inner)} for name, inner in saved.items()]}
    identity = {} if saved.get("id") is None else {"id": saved["id"]}
    if kind == "Value":
        return {"dtype": saved["dtype"], **identity}
    if kind in ("List", "LargeList", "Sequence"):
        items = _to_card_form(saved["feature"])
        if kind == "Sequence" and "struct" in items:  # which meant a struct of lists
            fields = saved["feature"].items()
            return {"struct": [{"name": name, "list": _to_card_form(inner)} for name, inner in fields]}
        return {"large_list" if kind == "LargeList" else "list": items, **identity}
    if kind not in _SETTINGS:
        return {}  # in a card, it would keep the dataset from loading wherever it is not registered
    settings = {key: saved[key] for key, default in _SETTINGS[kind].items() if saved.get(key, default) != default}
    if kind == "ClassLabel":
        settings["names"] = list(saved["names"])
    settings |= identity
    name = re.sub(r"(?<=.)(?=[A-Z])", "_", kind).lower()
    return {"dtype": {name: settings} if settings else name}


def feature_to_store(
    name: str, feature: Feature, dataset: pa.Schema | None, earlier: pa.Schema | None
) -> Feature | None:
    """Choose between a column's own feature and the one that it has in the dataset or in earlier rows.

    Another feature would change how those rows are read, so theirs is kept if it gives the values the same meaning. If
    it does not, the column keeps its own, and the schema check decides.
    """
    known = known_feature(name, dataset, earlier)
    in_dataset = _field(dataset, name)
    has_values_in_dataset = in_dataset is not None and not types.is_null(in_dataset.type)
    if not known and not has_values_in_dataset:
        return feature
    means_the_same = _meanings(feature).items() <= _meanings(known).items()
    return known if means_the_same else feature


def _field(schema: pa.Schema | None, name: str) -> pa.Field | None:
    if schema is None or schema.get_field_index(name) < 0:
        return None
    return schema.field(name)


def known_feature(name: str, *schemas: pa.Schema | None) -> Feature | None:
    """Return the feature of a column in the first of these schemas that gives it one."""
    for schema in schemas:
        field = _field(schema, name)
        feature: Feature | None = None if field is None else feature_of(field)
        if feature:
            return feature
    return None


def check_whole_seconds(name: str, array: pa.Array, feature: Feature | None) -> None:
    """Refuse milliseconds where the feature says seconds, since `datasets` could then load none of the dataset."""

    def check(leaf: Feature, values: pa.Array, row_of: RowOf) -> pa.Array:
        if is_in_seconds(leaf) and getattr(values.type, "unit", None) == "ms":
            ticks = values.view(pa.int32() if types.is_time32(values.type) else pa.int64())
            fractional = np.flatnonzero(np.asarray(ticks.fill_null(0)) % 1000)
            if len(fractional):
                raise RowError(
                    row_of(fractional[0]),
                    f"column {quoted(name)} has a fraction of a second, but its `datasets` feature is "
                    f"{leaf['dtype']}. Round it to seconds, or push it to a new dataset with its dtype declared.",
                )
        return values

    if feature and any(is_in_seconds(leaf) for _, leaf in leaves(feature)):
        map_marked(array, feature, check)


def _meanings(feature: Feature | None) -> dict[InnerPath, object]:
    """Return what the values cannot be understood without: the names of labels, and the settings of media."""
    meanings: dict[InnerPath, object] = {}
    for path, leaf in leaves(feature):
        kind, settings = kind_and_settings(leaf)
        if kind == "class_label" or kind in MEDIA_KINDS:
            meanings[path] = [kind, *map(settings.get, ("names", "mode", "sampling_rate", "format"))]
    return meanings
