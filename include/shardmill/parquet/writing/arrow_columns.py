"""Columns that pyarrow's writer encodes: the trials for each leaf, and the writing."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from pyarrow import types

from shardmill.arrow.schemas import is_any_list
from shardmill.arrow.selecting import drop_nulls
from shardmill.arrow.sizes import largest_row, rows_within
from shardmill.arrow.values import as_array, as_list, is_bytes
from shardmill.parquet.choice import DICTIONARY, Choice, allowed_encodings, at_best_level, sample_runs, smallest
from shardmill.parquet.wire.splice import read_footer, view
from shardmill.parquet.wire.structs import FileMetaData
from shardmill.spec import Settings

_STEP_BYTES = 2_000_000
_STEP_BYTES_A_COLUMN = 32_000
_LONG_ROW_BYTES = 1 << 24  # in one column; beyond this, every copy of a row counts
_COPYING = (DICTIONARY, "DELTA_BYTE_ARRAY")  # encodings that keep further copies of their values
_INCOMPRESSIBLE = 0.99  # compressed over uncompressed size
_SAMPLE_BYTES = {"fast": 64_000, "balanced": 256_000, "max": 256_000}
_NO_LIMIT = 1 << 30  # on a dictionary, past which pyarrow would go on with plain values
_PAGE_ROWS = 1 << 20
_WRITE_BATCH_VALUES = 16_384  # pyarrow checks the size of a page and of its dictionary after so many


def choose_for_leaves(name: str, column: pa.Array, settings: Settings) -> dict[str, Choice]:
    """Return a choice for the Parquet path of each leaf of a column, in the file's order."""
    left_out = _COPYING if largest_row(column) > _LONG_ROW_BYTES else ()
    return {path: _choose(leaf, settings, path != name, left_out) for path, leaf in leaves(column, name)}


def step_rows(table: pa.Table) -> int:
    """Return how many rows to encode or decode at a time.

    A small step keeps pyarrow's level arrays in the cache, but each step costs a call for every column.
    """
    return rows_within(table, max(_STEP_BYTES, _STEP_BYTES_A_COLUMN * table.num_columns))


def write_columns(table: pa.Table, choices: Mapping[str, Choice], settings: Settings) -> pa.Buffer:
    """Write a Parquet file of one row group."""
    sink = pa.BufferOutputStream()
    pq.write_table(
        pa.Table.from_batches(table.to_batches(step_rows(table)), table.schema),
        sink,
        row_group_size=max(1, len(table)),
        **_writer_options(choices),
        write_statistics=[name for name in table.column_names if _has_true_bounds(as_array(table[name]))],
        write_page_index=True,
        write_page_checksum=True,
        use_content_defined_chunking=settings.content_defined_chunking,
        dictionary_pagesize_limit=_NO_LIMIT if settings.compatibility == "portable" else None,
    )
    return sink.getvalue()


def footer_without_groups(schema: pa.Schema) -> FileMetaData:
    """Return the footer that `write_columns` gives these columns, but for its row group."""
    sink = pa.BufferOutputStream()
    pq.ParquetWriter(sink, schema).close()
    return read_footer(view(sink.getvalue()))


def leaves(array: pa.Array, path: str) -> Iterator[tuple[str, pa.Array]]:
    """Yield the Parquet path and the flat values of each leaf, in the file's order."""
    if types.is_map(array.type):
        keys, values = as_list(array).flatten().flatten()
        yield from leaves(keys, f"{path}.key_value.key")
        yield from leaves(values, f"{path}.key_value.value")
    elif is_any_list(array.type):
        yield from leaves(array.flatten(), f"{path}.list.element")
    elif types.is_struct(array.type):
        for field, child in zip(array.type, array.flatten(), strict=True):
            yield from leaves(child, f"{path}.{field.name}")
    else:
        yield path, array


def _writer_options(choices: Mapping[str, Choice]) -> dict[str, Any]:
    return {
        "use_dictionary": [path for path, choice in choices.items() if choice.has_dictionary],
        "column_encoding": {path: choice.encoding for path, choice in choices.items() if not choice.has_dictionary},
        "compression": {path: "zstd" if choice.level else "none" for path, choice in choices.items()},
        "compression_level": {path: choice.level for path, choice in choices.items() if choice.level},
        # Version 1 pages compress the repetition levels too, which is a quarter of a uint8 tensor column.
        "data_page_version": "1.0",
        # Each page's byte streams end in the middle of a zstd block; with 4 MB pages that costs 0.5% less than with 1.
        "data_page_size": 4 << 20,
        "max_rows_per_page": _PAGE_ROWS,
        "write_batch_size": _WRITE_BATCH_VALUES,
    }


def _choose(leaf: pa.Array, settings: Settings, is_nested: bool, left_out: Sequence[str]) -> Choice:
    """Take the encoding that is smallest at level 1, and then the level that earns its time."""
    if leaf.null_count == len(leaf):
        return Choice()
    sample = _LeafSample(leaf, _SAMPLE_BYTES[settings.effort])
    encodings = [name for name in allowed_encodings(leaf.type, settings.compatibility) if name not in left_out]
    if settings.compatibility == "portable" and is_nested and types.is_string(leaf.type) and DICTIONARY in encodings:
        encodings = [DICTIONARY]  # fastparquet reads lists of plain text as null
    best, best_size = smallest([Choice(encoding) for encoding in encodings], sample.sizes)

    # Nested numbers are always compressed, for the sake of their repetition levels, which the sample does not have.
    # So is DELTA_BYTE_ARRAY, which Spark is reported to misread otherwise.
    may_stay_uncompressed = (is_bytes(leaf.type) or not is_nested) and best.encoding != "DELTA_BYTE_ARRAY"
    if may_stay_uncompressed and sample.compression_ratios[best] > _INCOMPRESSIBLE:
        return replace(best, level=None)
    return at_best_level(best, best_size, sample.sizes, settings.effort)


class _LeafSample:
    """Some of a leaf's values, to try choices on."""

    def __init__(self, leaf: pa.Array, size: int) -> None:
        self.compression_ratios: dict[Choice, float] = {}  # of those that were tried
        runs = sample_runs(len(leaf), leaf.nbytes, size)
        self._values = pa.concat_arrays([leaf[run] for run in runs]) if leaf.nbytes > size else leaf
        if is_bytes(leaf.type) and leaf.nbytes > size:  # a single value may be larger than the whole sample should be
            self._values = pc.binary_slice(self._values.cast(pa.binary()), 0, size // 8)

    def sizes(self, choices: Sequence[Choice]) -> list[float]:
        by_path = {str(number): choice for number, choice in enumerate(choices)}
        written: list[pq.FileMetaData] = []
        pq.write_table(
            pa.table(dict.fromkeys(by_path, self._values)),
            pa.MockOutputStream(),
            **_writer_options(by_path),
            write_statistics=False,
            store_schema=False,
            metadata_collector=written,
        )
        sizes = []
        for number, choice in enumerate(choices):
            column = written[0].row_group(0).column(number)
            self.compression_ratios[choice] = column.total_compressed_size / column.total_uncompressed_size
            sizes.append(column.total_compressed_size)
        return sizes


def _has_true_bounds(column: pa.Array) -> bool:
    """Minimum and maximum ignore NaN, so a reader that trusted them would skip rows that match its filter."""
    if types.is_floating(column.type):
        return not np.isnan(np.asarray(drop_nulls(column))).any()
    if is_bytes(column.type):  # Parquet keeps no bounds this long, yet pyarrow would copy them several times
        return largest_row(column) <= _LONG_ROW_BYTES
    return not types.is_nested(column.type)
