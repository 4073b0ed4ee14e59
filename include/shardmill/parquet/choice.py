"""The encoding and compression of each leaf column, chosen by trying candidates on a sample.

Only sizes decide, never times, so the same rows give the same bytes on any machine.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from pyarrow import types

from shardmill.spec.keys import Effort
from shardmill.tables.schemas import is_any_list
from shardmill.tables.values import as_array, as_list, is_bytes

LEVELS: dict[Effort, tuple[int, ...]] = {"fast": (), "balanced": (3, 9), "max": (3, 9, 19)}  # tried after level 1
SAVINGS = {3: 0.005, 9: 0.02, 19: 0.03}  # what a level must save over the best lower one: the slower, the more
_SAMPLE_BYTES = 256_000
_SAMPLE_RUNS = 8
_DICTIONARY = "DICTIONARY"


@dataclass(frozen=True)
class Choice:
    encoding: str = "PLAIN"
    level: int | None = 1  # of zstd; None stores the pages as they are

    def __str__(self) -> str:
        return self.encoding.lower() + (f"+zstd{self.level}" if self.level else "")


def choose(table: pa.Table, effort: Effort) -> dict[str, dict[str, Choice]]:
    """For each column, the choice for each of its Parquet leaf paths."""
    return {
        name: {path: _best(leaf, effort, nested=path != name) for path, leaf in _leaves(as_array(column), name)}
        for name, column in zip(table.column_names, table.columns, strict=True)
    }


def encoding_options(choices: dict[str, Choice]) -> dict[str, Any]:
    return {
        "use_dictionary": [path for path, choice in choices.items() if choice.encoding == _DICTIONARY],
        "column_encoding": {
            path: choice.encoding for path, choice in choices.items() if choice.encoding != _DICTIONARY
        },
    }


def writer_options(choices: dict[str, Choice]) -> dict[str, Any]:
    """`pyarrow.parquet` arguments that apply the choice for each leaf path."""
    return {
        **encoding_options(choices),
        "compression": {path: "zstd" if choice.level else "none" for path, choice in choices.items()},
        "compression_level": {path: choice.level for path, choice in choices.items() if choice.level},
        # Version 1 pages compress the repetition levels too, which is a quarter of a uint8 tensor column.
        "data_page_version": "1.0",
        # Each page's byte streams end in the middle of a zstd block; with 4 MB pages that costs 0.5% less than with 1.
        "data_page_size": 4 << 20,
        "max_rows_per_page": 1 << 20,
    }


def _leaves(array: pa.Array, path: str) -> Iterator[tuple[str, pa.Array]]:
    if types.is_map(array.type):
        for name, child in zip(("key", "value"), as_list(array).flatten().flatten(), strict=True):
            yield from _leaves(child, f"{path}.key_value.{name}")
    elif is_any_list(array.type):
        yield from _leaves(array.flatten(), f"{path}.list.element")
    elif types.is_struct(array.type):
        for field, child in zip(array.type, array.flatten(), strict=True):
            yield from _leaves(child, f"{path}.{field.name}")
    else:
        yield path, array


def _candidates(kind: pa.DataType) -> tuple[str, ...]:
    """The encodings that datasets, DuckDB, Polars and pandas all read for a type."""
    if types.is_null(kind) or types.is_boolean(kind):
        return ("PLAIN",)
    if is_bytes(kind):
        return ("PLAIN", _DICTIONARY, "DELTA_LENGTH_BYTE_ARRAY", "DELTA_BYTE_ARRAY")
    if types.is_float32(kind) or types.is_float64(kind):
        return ("PLAIN", _DICTIONARY, "BYTE_STREAM_SPLIT")
    if types.is_integer(kind) or (types.is_temporal(kind) and not types.is_interval(kind)):
        return ("PLAIN", _DICTIONARY, "BYTE_STREAM_SPLIT", "DELTA_BINARY_PACKED")
    return ("PLAIN", _DICTIONARY)  # float16 is here because DuckDB cannot read it byte-split


def _best(leaf: pa.Array, effort: Effort, nested: bool) -> Choice:
    if leaf.null_count == len(leaf):
        return Choice()
    sample = pa.table({"v": _sample(leaf)})
    sizes = {choice: _size(sample, choice) for choice in map(Choice, _candidates(leaf.type))}
    best = min(sizes, key=sizes.__getitem__)
    size = sizes[best]
    bare = replace(best, level=None)
    if (is_bytes(leaf.type) or not nested) and size > 0.99 * _size(sample, bare):
        return bare
    # On a sample's short byte streams a higher level gains up to 2.5%, which it then loses on whole pages.
    least = 0.04 if best.encoding == "BYTE_STREAM_SPLIT" else 0
    for level in LEVELS[effort]:
        higher = replace(best, level=level)
        if (smaller := _size(sample, higher)) <= size * (1 - max(SAVINGS[level], least)):
            best, size = higher, smaller
    return best


def _sample(leaf: pa.Array) -> pa.Array:
    """Runs of neighbouring values, since deltas and repeats live between neighbours, spread evenly over the leaf."""
    size = leaf.nbytes
    if size <= _SAMPLE_BYTES:
        return leaf
    run = max(1, len(leaf) * _SAMPLE_BYTES // (size * _SAMPLE_RUNS))
    starts = np.unique(np.linspace(0, len(leaf) - run, _SAMPLE_RUNS).astype(np.int64))
    sample = pa.concat_arrays([leaf.slice(start, run) for start in starts])
    if is_bytes(leaf.type):
        return pc.binary_slice(sample.cast(pa.binary()), 0, _SAMPLE_BYTES // _SAMPLE_RUNS)
    return sample


def _size(sample: pa.Table, choice: Choice) -> int:
    written: list[pq.FileMetaData] = []
    options = writer_options({"v": choice})
    pq.write_table(
        sample, pa.MockOutputStream(), **options, write_statistics=False, store_schema=False, metadata_collector=written
    )
    return int(written[0].row_group(0).column(0).total_compressed_size)
