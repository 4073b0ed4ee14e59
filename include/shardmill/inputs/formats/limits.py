"""The limits on a line, a row, the number of columns and nesting, checked before a parser runs out of memory."""

import pyarrow as pa

from shardmill.arrow.sizes import row_sizes
from shardmill.names import MAX_COLUMNS, MAX_DEPTH, MAX_ROW_BYTES
from shardmill.parquet.decoding import leaves_of

ROW_LIMIT = f"{MAX_ROW_BYTES / 1e9:g} GB"
ROW_TOO_LARGE = f"a row is larger than the limit of {ROW_LIMIT}. Cut it into several rows."
LINE_TOO_LONG = f"a line is longer than the limit of {ROW_LIMIT}. Cut it into several lines, or check `format`."
TOO_DEEP = f"a value nests more than {MAX_DEPTH} deep, which is the limit. Flatten it, or store it as text."
_MAX_CELLS = 8_000_000


class LimitError(Exception):
    """A file is past a limit. `FileReader` turns this into a `DataError` that names the file."""


def check_columns(count: int) -> None:
    if count > MAX_COLUMNS:
        raise LimitError(
            f"it has {count:,} columns, and the limit is {MAX_COLUMNS:,}. Gather them into a list or tensor column."
        )


def check_row_bytes(size: float) -> None:
    if size > MAX_ROW_BYTES:
        raise LimitError(ROW_TOO_LARGE)


def rows_per_table(schema: pa.Schema) -> int:
    """Return how many rows to convert at a time. One that lacks most columns takes far more memory than its text."""
    leaves = sum(map(len, leaves_of(schema).values()))
    return max(1, _MAX_CELLS // max(1, leaves))


def check_rows(table: pa.Table) -> None:
    """Refuse a table in which one row's values are too large."""
    if len(table) and table.get_total_buffer_size() > MAX_ROW_BYTES:
        sizes = [row_sizes(column) for column in table.columns]
        check_row_bytes(sum(sizes[1:], sizes[0]).max())
