"""Decoding any Parquet file in batches of a safe size."""

import re
from collections.abc import Iterator, Sequence

import pyarrow as pa
import pyarrow.parquet as pq

BATCH_BYTES = 64_000_000
_MAX_BATCH_ROWS = 1 << 20
_SAMPLE_ROWS = 32
_WIDTHS = {"BOOLEAN": 1, "INT32": 4, "FLOAT": 4, "INT64": 8, "DOUBLE": 8, "INT96": 8}


def leaves_of(schema: pa.Schema) -> dict[str, range]:
    """The Parquet leaf columns of each Arrow column, by position: names that hold dots cannot be told from paths."""

    def count(kind: pa.DataType) -> int:
        kind = getattr(kind, "storage_type", kind)
        return sum(count(kind.field(index).type) for index in range(kind.num_fields)) or 1

    found, start = {}, 0
    for field in schema:
        found[field.name] = range(start, start := start + count(field.type))
    return found


def column_span(chunk: pq.ColumnChunkMetaData) -> tuple[int, int]:
    """Where a column's pages start, and their length."""
    start = min(offset for offset in (chunk.dictionary_page_offset, chunk.data_page_offset, 1 << 62) if offset)
    return start, chunk.total_compressed_size


def batch_rows(file: pq.ParquetFile, group: int, columns: Sequence[str], batch_bytes: int) -> int:
    """How many rows of a row group take about `batch_bytes` in memory."""
    metadata, leaves = file.metadata.row_group(group), leaves_of(file.schema_arrow)
    chunks = [metadata.column(leaf) for name in columns for leaf in leaves[name]]
    # The group's `total_byte_size` is wrong in some files, so its columns are summed.
    sizes = [max(one.total_uncompressed_size, one.num_values * _WIDTHS.get(one.physical_type, 4)) for one in chunks]
    per_row = sum(sizes) / max(1, metadata.num_rows)
    if any(one.physical_type not in _WIDTHS and one.has_dictionary_page for one in chunks):
        # A dictionary hides how long the values are once repeated.
        sample = next(file.iter_batches(_SAMPLE_ROWS, [group], list(columns), use_threads=False), None)
        per_row = max(per_row, sample.nbytes / len(sample) if sample else 0)
    return max(1, min(_MAX_BATCH_ROWS, int(batch_bytes / max(1, per_row))))


def decode_group(
    file: pq.ParquetFile, group: int, columns: Sequence[str], batch_bytes: int = BATCH_BYTES, skip: int = 0
) -> Iterator[pa.Table]:
    rows, done = batch_rows(file, group, columns, batch_bytes), skip
    while True:
        position = 0
        try:
            for batch in file.iter_batches(rows, [group], list(columns), use_threads=False):
                position += len(batch)
                if position > done:
                    yield pa.table(batch).select(columns).slice(max(0, len(batch) - (position - done)))
                    done = position
            break
        except (pa.ArrowNotImplementedError, pa.ArrowInvalid) as error:
            if rows == 1 or not re.search("chunked array|offset overflow", str(error)):
                raise
            rows = max(1, rows * min(batch_bytes, 2**30) // 2**31)  # the batch held over 2 GB in a nested column
    expected = file.metadata.row_group(group).num_rows
    if columns and done != expected:  # pyarrow skips a page of unknown type without saying so
        raise pa.ArrowInvalid(f"expected {expected:,} rows in row group {group}, decoded {done:,}")
