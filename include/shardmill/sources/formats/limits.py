"""The limits on a line, a row, the number of columns and nesting, checked before a parser runs out of memory."""

import io
from typing import Any, BinaryIO

import pyarrow as pa

from shardmill.names import MAX_COLUMNS, MAX_DEPTH, MAX_ROW_BYTES
from shardmill.tables.values import row_sizes

ROW_LIMIT = f"{MAX_ROW_BYTES / 1e9:g} GB"
ROW_TOO_LARGE = f"a row is larger than the limit of {ROW_LIMIT}. Cut it into several rows."
LINE_TOO_LONG = f"a line is longer than the limit of {ROW_LIMIT}. Cut it into several lines, or check `format`."
TOO_DEEP = f"a value nests more than {MAX_DEPTH} deep, which is the limit. Flatten it, or store it as text."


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


def check_rows(table: pa.Table) -> None:
    """Refuse a table in which one row's values are too large."""
    if len(table) and table.get_total_buffer_size() > MAX_ROW_BYTES:
        sizes = [row_sizes(column) for column in table.columns]
        check_row_bytes(sum(sizes[1:], sizes[0]).max())


class LineLimit(io.RawIOBase):
    """A stream that stops at a line that is too long, before whoever reads it has joined the line's pieces."""

    def __init__(self, stream: BinaryIO) -> None:
        self.applies = True
        self._stream = stream
        self._line_bytes = 0  # since the last line end

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._stream.read(min(len(buffer), MAX_ROW_BYTES))
        line_ends = [position for position in (data.find(b"\n"), data.find(b"\r")) if position >= 0]
        self._line_bytes += min(line_ends, default=len(data))
        if self.applies and self._line_bytes > MAX_ROW_BYTES:
            raise LimitError(LINE_TOO_LONG)
        if line_ends:
            self._line_bytes = len(data) - 1 - max(data.rfind(b"\n"), data.rfind(b"\r"))
        buffer[: len(data)] = data
        return len(data)
