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
from shardmill.tables.sizes import row_sizes
from shardmill.tables.values import as_array, as_list, is_bytes

LEVELS: dict[Effort, tuple[int, ...]] = {"fast": (), "balanced": (3, 9), "max": (3, 9, 19)}  # tried after level 1
SAVINGS = {3: 0.005, 9: 0.02, 19: 0.03}  # what a level must save over the best lower one: the slower, the more
WRITE_BATCH_VALUES = 16_384  # pyarrow checks the size of a page and of its dictionary after so many
# On a sample's short byte streams a higher level gains up to 2.5%, which it then loses on whole pages.
_BYTE_STREAM_SAVING = 0.04
_INCOMPRESSIBLE = 0.99  # compressed over uncompressed size
_SAMPLE_BYTES = 256_000
_SAMPLE_RUNS = 8
_DICTIONARY = "DICTIONARY"
LONG_ROW_BYTES = 1 << 24  # in one column; beyond this, every copy of a row counts
_COPYING = (_DICTIONARY, "DELTA_BYTE_ARRAY")  # encodings that keep further copies of their values


@dataclass(frozen=True)
class Choice:
    """How one leaf column of one row group is encoded and compressed."""

    encoding: str = "PLAIN"
    level: int | None = 1  # of zstd; None stores the pages as they are

    def __str__(self) -> str:
        return self.encoding.lower() + (f"+zstd{self.level}" if self.level else "")


TableChoices = dict[str, dict[str, Choice]]  # by column, then by the Parquet path of each of its leaves


def choose(table: pa.Table, effort: Effort) -> TableChoices:
    """Choose the encoding and compression of every leaf of a row group."""
    choices = {}
    for name, column in zip(table.column_names, table.columns, strict=True):
        leaves = _leaves(as_array(column), name)
        is_long = int(row_sizes(column).max(initial=0)) > LONG_ROW_BYTES
        choices[name] = {path: _best_choice(leaf, effort, path != name, is_long) for path, leaf in leaves}
    return choices


def encoding_options(choices: dict[str, Choice]) -> dict[str, Any]:
    """Return the `pyarrow.parquet` arguments that apply each leaf path's encoding, without its compression."""
    with_dictionary = [path for path, choice in choices.items() if choice.encoding == _DICTIONARY]
    other_encodings = {path: choice.encoding for path, choice in choices.items() if choice.encoding != _DICTIONARY}
    return {"use_dictionary": with_dictionary, "column_encoding": other_encodings}


def writer_options(choices: dict[str, Choice]) -> dict[str, Any]:
    """Return the `pyarrow.parquet` arguments that apply the choice for each leaf path."""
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
    """Yield the Parquet path and the flat values of each leaf, in the file's order."""
    if types.is_map(array.type):
        entries = as_list(array).flatten()
        keys, values = entries.flatten()
        yield from _leaves(keys, f"{path}.key_value.key")
        yield from _leaves(values, f"{path}.key_value.value")
    elif is_any_list(array.type):
        yield from _leaves(array.flatten(), f"{path}.list.element")
    elif types.is_struct(array.type):
        for field, child in zip(array.type, array.flatten(), strict=True):
            yield from _leaves(child, f"{path}.{field.name}")
    else:
        yield path, array


def _candidates(kind: pa.DataType) -> tuple[str, ...]:
    """Return the encodings that datasets, DuckDB, Polars and pandas all read for a type."""
    if types.is_null(kind) or types.is_boolean(kind):
        return ("PLAIN",)
    if is_bytes(kind):
        return ("PLAIN", _DICTIONARY, "DELTA_LENGTH_BYTE_ARRAY", "DELTA_BYTE_ARRAY")
    if types.is_float32(kind) or types.is_float64(kind):
        return ("PLAIN", _DICTIONARY, "BYTE_STREAM_SPLIT")
    if types.is_integer(kind) or (types.is_temporal(kind) and not types.is_interval(kind)):
        return ("PLAIN", _DICTIONARY, "BYTE_STREAM_SPLIT", "DELTA_BINARY_PACKED")
    return ("PLAIN", _DICTIONARY)  # float16 is here because DuckDB cannot read it byte-split


def _best_choice(leaf: pa.Array, effort: Effort, is_nested: bool, has_long_row: bool) -> Choice:
    """Take the encoding that is smallest at level 1, and then the level that earns its time."""
    if leaf.null_count == len(leaf):
        return Choice()
    sample = pa.table({"v": _sample(leaf)})
    left_out = _COPYING if has_long_row else ()
    candidates = [Choice(encoding) for encoding in _candidates(leaf.type) if encoding not in left_out]
    sizes = {choice: _stored_size(sample, choice) for choice in candidates}
    best = min(candidates, key=lambda choice: sizes[choice])
    best_size = sizes[best]

    # Nested numbers are always compressed, for the sake of their repetition levels, which the sample does not have.
    if is_bytes(leaf.type) or not is_nested:
        uncompressed = replace(best, level=None)
        if best_size > _INCOMPRESSIBLE * _stored_size(sample, uncompressed):
            return uncompressed

    least_saving = _BYTE_STREAM_SAVING if best.encoding == "BYTE_STREAM_SPLIT" else 0
    for level in LEVELS[effort]:
        candidate = replace(best, level=level)
        size = _stored_size(sample, candidate)
        required_saving = max(SAVINGS[level], least_saving)
        if size <= best_size * (1 - required_saving):
            best, best_size = candidate, size
    return best


def _sample(leaf: pa.Array) -> pa.Array:
    """Take runs of values, since deltas and repeats live between neighbours, spread evenly over the leaf."""
    size = leaf.nbytes
    if size <= _SAMPLE_BYTES:
        return leaf
    run_length = max(1, len(leaf) * _SAMPLE_BYTES // (size * _SAMPLE_RUNS))
    starts = np.unique(np.linspace(0, len(leaf) - run_length, _SAMPLE_RUNS).astype(np.int64))
    sample = pa.concat_arrays([leaf.slice(start, run_length) for start in starts])
    if is_bytes(leaf.type):  # a single value may be larger than the whole sample should be
        return pc.binary_slice(sample.cast(pa.binary()), 0, _SAMPLE_BYTES // _SAMPLE_RUNS)
    return sample


def _stored_size(sample: pa.Table, choice: Choice) -> int:
    written: list[pq.FileMetaData] = []
    options = writer_options({"v": choice})
    pq.write_table(
        sample, pa.MockOutputStream(), **options, write_statistics=False, store_schema=False, metadata_collector=written
    )
    return int(written[0].row_group(0).column(0).total_compressed_size)
