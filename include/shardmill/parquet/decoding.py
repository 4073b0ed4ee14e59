"""Decoding any Parquet file in batches of a safe size."""

import re
from collections.abc import Iterable, Iterator, Sequence

import pyarrow as pa
import pyarrow.parquet as pq

from shardmill.errors import DataError
from shardmill.runtime.units import counted

Span = tuple[int, int]  # of bytes in a file: the start and the length

BATCH_BYTES = 64_000_000
_GAP = 8192  # between two wanted columns, cheaper to fetch than to skip with another request
_MAX_BATCH_ROWS = 1 << 20
_SAMPLE_ROWS = 32
_SAMPLE_BYTES = 512_000_000  # that the sample would take if every row repeated all that the group stores
_STORED_LENGTH_BYTES = 4  # before each text
_BEYOND_ANY_FILE = 1 << 62  # where a column without pages starts
_WIDTHS = {"BOOLEAN": 1, "INT32": 4, "FLOAT": 4, "INT64": 8, "DOUBLE": 8, "INT96": 8}


def leaves_of(schema: pa.Schema) -> dict[str, range]:
    """Return the positions of each column's Parquet leaves. Paths would not do, since a name may hold dots."""
    leaves = {}
    start = 0
    for field in schema:
        stop = start + _leaf_count(field.type)
        leaves[field.name] = range(start, stop)
        start = stop
    return leaves


def count_leaves(schema: pa.Schema) -> int:
    return sum(map(_leaf_count, schema.types))


def _leaf_count(kind: pa.DataType) -> int:
    kind = getattr(kind, "storage_type", kind)
    if not kind.num_fields:
        return 1
    return sum(_leaf_count(kind.field(index).type) for index in range(kind.num_fields))


def without_rows(schema: pa.Schema) -> pa.Table:
    """Return what `Schema.empty_table` would, which fails at a nested UUID or JSON column."""
    return pa.Table.from_arrays([pa.nulls(0, field.type) for field in schema], schema=schema)


def rows_without_columns(rows: int) -> pa.Table:
    """Return a table that has nothing but its number of rows."""
    return pa.Table.from_arrays([pa.nulls(rows)], [""]).select([])


def joined(spans: Iterable[Span]) -> list[Span]:
    """Return the spans in order, with near neighbours joined."""
    found: list[Span] = []
    for start, length in sorted(spans):
        if found and start - sum(found[-1]) <= _GAP:
            found[-1] = (found[-1][0], start + length - found[-1][0])
        else:
            found.append((start, length))
    return found


def column_span(chunk: pq.ColumnChunkMetaData) -> tuple[int, int]:
    """Return where a column's pages start, and their length."""
    # Writers give 0, or nothing, as the offset of a page that is not there.
    offsets = [offset for offset in (chunk.dictionary_page_offset, chunk.data_page_offset) if offset]
    return min([*offsets, _BEYOND_ANY_FILE]), chunk.total_compressed_size


def batch_rows(file: pq.ParquetFile, group: int, columns: Sequence[str], batch_bytes: int) -> int:
    """Estimate how many rows of a row group take `batch_bytes` in memory."""
    metadata = file.metadata.row_group(group)
    leaves = leaves_of(file.schema_arrow)

    def footer_row_bytes(names: Sequence[str]) -> float:
        """The group's `total_byte_size` is wrong in some files, so its columns are summed."""
        size = sum(decoded_size(metadata.column(leaf)) for name in names for leaf in leaves[name])
        return float(size / max(1, metadata.num_rows))

    def hides_its_size(leaf: int) -> bool:
        """A dictionary hides how long the values are once repeated, unless they are numbers."""
        chunk = metadata.column(leaf)
        is_number = chunk.physical_type in _WIDTHS or 0 < file.schema.column(leaf).length <= _STORED_LENGTH_BYTES
        return bool(chunk.has_dictionary_page and not is_number)

    row_bytes = footer_row_bytes(columns)
    hidden = [(name, leaf) for name in columns for leaf in leaves[name] if hides_its_size(leaf)]
    if hidden and row_bytes < batch_bytes:
        hiding = list(dict.fromkeys(name for name, _ in hidden))
        stored_bytes = sum(metadata.column(leaf).total_uncompressed_size for _, leaf in hidden)
        sample_rows = max(1, min(_SAMPLE_ROWS, int(_SAMPLE_BYTES / max(1, stored_bytes, row_bytes))))
        if sample := next(_batches(file, group, hiding, sample_rows, threads=False), None):
            row_bytes += max(0, sample.nbytes / len(sample) - footer_row_bytes(hiding))
    rows = int(batch_bytes / max(1, row_bytes))
    return max(1, min(_MAX_BATCH_ROWS, rows))


def _batches(
    file: pq.ParquetFile, group: int, columns: Sequence[str], rows: int, threads: bool
) -> Iterator[pa.RecordBatch]:
    """`file.iter_batches` would take the name `box.w` to mean the field `w` of a struct `box` as well."""
    leaves = leaves_of(file.schema_arrow)
    indices = [leaf for name in columns for leaf in leaves[name]]
    batches: Iterator[pa.RecordBatch] = file.reader.iter_batches(rows, [group], indices, use_threads=threads)
    return batches


def refuse_if_null_tensor(error: Exception) -> None:
    """Name the cause if this is how pyarrow 25 fails at a sound file."""
    if pa.cpp_version_info.major < 26 and re.search(r"lists to be of size=\d+ but index \d+ had size=0", str(error)):
        raise DataError(
            f"a row of a fixed-shape column is null, which pyarrow {pa.__version__} cannot read from Parquet.",
            "Upgrade pyarrow to 26 or later.",
        ) from None


def least_row_bytes(group: pq.RowGroupMetaData) -> float:
    """Return a size that the largest row of a group has at least, going by the footer alone."""
    size = 0
    for chunk in map(group.column, range(group.num_columns)):
        if chunk.physical_type in ("BYTE_ARRAY", "FIXED_LEN_BYTE_ARRAY"):
            size += max(0, chunk.total_uncompressed_size - _STORED_LENGTH_BYTES * chunk.num_values)
        else:  # INT32 also holds integers of one byte
            size += chunk.num_values * (1 if chunk.physical_type == "INT32" else _WIDTHS[chunk.physical_type])
    return float(size / group.num_rows) if group.num_rows else 0


def decoded_size(chunk: pq.ColumnChunkMetaData) -> int:
    width = _WIDTHS.get(chunk.physical_type, 4)  # for bytes, whose length the footer does not give: an offset
    return int(max(chunk.total_uncompressed_size, chunk.num_values * width))


def decode_group(
    file: pq.ParquetFile, group: int, columns: Sequence[str], batch_bytes: int = BATCH_BYTES, threads: bool = False
) -> Iterator[pa.Table]:
    """Decode columns of one row group as tables of about `batch_bytes`; with `threads`, side by side."""
    yield from decode_rows(file, group, columns, batch_rows(file, group, columns, batch_bytes), threads=threads)


def decode_rows(
    file: pq.ParquetFile, group: int, columns: Sequence[str], rows_per_batch: int, skip: int = 0, threads: bool = False
) -> Iterator[pa.Table]:
    """Decode columns of one row group as tables of at most so many rows, leaving out the first `skip` rows."""
    rows_done = skip
    while True:  # after an overflow the group is read again from its start, in smaller batches
        rows_read = 0
        try:
            for batch in _batches(file, group, columns, rows_per_batch, threads):
                batch_start = rows_read
                rows_read += len(batch)
                if rows_read > rows_done:
                    yield pa.table(batch).select(columns).slice(max(0, rows_done - batch_start))
                    rows_done = rows_read
            break
        except (pa.ArrowNotImplementedError, pa.ArrowInvalid) as error:
            refuse_if_null_tensor(error)
            overflowed = re.search("chunked array|offset overflow", str(error))  # over 2 GB in a nested column
            if rows_per_batch == 1 or not overflowed:
                raise
            rows_per_batch = max(1, rows_per_batch * BATCH_BYTES // 2**31)
    expected = file.metadata.row_group(group).num_rows
    if columns and rows_done != expected:  # pyarrow skips a page of unknown type without saying so
        raise pa.ArrowInvalid(f"expected {counted(expected, 'row')} in row group {group}, decoded {rows_done:,}")
