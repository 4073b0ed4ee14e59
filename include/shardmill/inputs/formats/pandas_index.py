"""The index of the pandas frame that a Parquet or Arrow file was saved from, treated as pushing the frame treats it."""

import json
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from shardmill.inputs.formats.base import InputFormat

_LEFTOVER = "__index_level_0__"  # pandas' name for the column of an index that has no name


@dataclass(frozen=True)
class _RangeIndex:
    """Evenly spaced integers, which pandas saves in the file's metadata alone."""

    name: str
    values: range


def with_index_as_in_frame(
    tables: Iterable[pa.Table], schema: pa.Schema, count_rows: Callable[[], int], reader: InputFormat
) -> Iterator[pa.Table]:
    """Yield a file's tables with a named range index as a column, and without the row numbers that a filter left."""
    levels = _index_levels(schema)
    drops_leftover = _has_leftover(levels, schema) and not _is_asked_for(_LEFTOVER, reader)
    index = _named_range(levels, schema)
    # Tools that cut or join files copy their metadata, which then describes other rows.
    adds_index = index is not None and len(index.values) == count_rows()

    first_row = 0
    for table in tables:
        if drops_leftover:
            table = table.drop_columns(_LEFTOVER)
        if index is not None and adds_index:
            row_numbers = np.arange(first_row, first_row + len(table), dtype=np.int64)
            table = table.add_column(0, index.name, [index.values.start + index.values.step * row_numbers])
        first_row += len(table)
        yield table


def _index_levels(schema: pa.Schema) -> list[Any]:
    """Return pandas' entry for each level of the index: the name of a column, or a description of a range."""
    try:
        return list(json.loads((schema.metadata or {})[b"pandas"])["index_columns"])
    except (KeyError, TypeError, ValueError):
        return []


def _has_leftover(levels: list[Any], schema: pa.Schema) -> bool:
    """An index without a name is only row numbers if it is integers. Dates or text say something, and stay."""
    if levels != [_LEFTOVER] or schema.names.count(_LEFTOVER) != 1 or len(schema) == 1:
        return False
    return bool(pa.types.is_integer(schema.field(_LEFTOVER).type))


def _named_range(levels: list[Any], schema: pa.Schema) -> _RangeIndex | None:
    match levels:
        case [{"kind": "range", "name": name, "start": int(start), "stop": int(stop), "step": int(step)}] if step:
            is_in_range = all(-(2**63) <= number < 2**63 for number in (start, stop, step, stop - start))
            if name not in (None, "") and str(name) not in schema.names and is_in_range:
                return _RangeIndex(str(name), range(start, stop, step))
    return None


def _is_asked_for(column: str, reader: InputFormat) -> bool:
    return column in reader.columns or column in reader.options.rename
