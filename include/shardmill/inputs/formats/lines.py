"""Text files as blocks of whole lines, in UTF-8, which threads can then search and parse side by side."""

import codecs
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import BinaryIO, Self, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardmill.inputs.formats.base import LINE_TOO_LONG, LimitError
from shardmill.names import MAX_ROW_BYTES

BLOCK_BYTES = 4_000_000
# The start of a file is checked for the zero bytes that give away UTF-16 or a binary file.
_CHECKED_LINES = 10
_CHECKED_BYTES = 64_000
Data: TypeAlias = bytes | memoryview | pa.Buffer


@dataclass(frozen=True)
class Block:
    """Whole lines with their ends, which may be LF, CR LF or CR. Only the last line of a file can lack one."""

    data: bytes
    first_line: int  # counted from 1
    line_count: int

    @classmethod
    def of(cls, data: bytes, first_line: int) -> Self:
        line_ends = int(np.count_nonzero(np.frombuffer(data, np.uint8) == ord("\n")))
        if b"\r" in data:
            line_ends += data.count(b"\r") - data.count(b"\r\n")
        has_open_line = data[-1:] not in (b"", b"\n", b"\r")
        return cls(data, first_line, line_ends + has_open_line)

    @property
    def next_line(self) -> int:
        return self.first_line + self.line_count

    def lines(self) -> Iterator[str]:
        return map(bytes.decode, self.data.splitlines(keepends=True))

    def fragments(self, size: int) -> Iterator["Block"]:
        """Cut this into blocks of about `size` bytes."""
        if self.line_count == 1 or len(self.data) <= size:
            return iter([self])
        chunks = (self.data[start : start + size] for start in range(0, len(self.data), size))
        return line_blocks(chunks, self.first_line)


def utf8_chunks(stream: BinaryIO, encoding: str) -> Iterator[bytes]:
    """Yield a text file's content in UTF-8, cut anywhere, without a byte order mark. Whoever parses it validates it."""
    utf8 = pa.transcoding_input_stream(pa.input_stream(stream, compression=None), encoding, "utf-8")
    size = min(BLOCK_BYTES, MAX_ROW_BYTES)
    chunk = utf8.read(size)
    if any(b"\0" in line for line in chunk[:_CHECKED_BYTES].splitlines()[:_CHECKED_LINES]):
        raise UnicodeError("it holds zero bytes")
    yield chunk.removeprefix(codecs.BOM_UTF8)
    while chunk := utf8.read(size):
        yield chunk


def line_blocks(chunks: Iterable[bytes], first_line: int = 1, too_long: str = LINE_TOO_LONG) -> Iterator[Block]:
    """Cut chunks anew, at the ends of lines. A line that is too long is refused before its fragments are joined."""
    open_line: list[memoryview] = []
    open_bytes = 0
    for chunk in chunks:
        if open_bytes + len(chunk) > MAX_ROW_BYTES and open_bytes + len(chunk.splitlines()[0]) > MAX_ROW_BYTES:
            raise LimitError(too_long)
        end = last_line_end(chunk)
        if end:
            block = Block.of(b"".join([*open_line, memoryview(chunk)[:end]]), first_line)
            open_line = []
            open_bytes = 0
            first_line = block.next_line
            yield block
        open_line.append(memoryview(chunk)[end:])
        open_bytes += len(chunk) - end
    last_line = b"".join(open_line)
    del open_line
    if last_line:
        yield Block.of(last_line, first_line)


def last_line_end(data: bytes) -> int:
    """Return the position after the last line end, or 0. A CR at the very end does not count, since LF may follow."""
    after_line_feed = data.rfind(b"\n") + 1
    return max(after_line_feed, data.rfind(b"\r", after_line_feed, -1) + 1)


class LineReader(Iterator[str]):
    """Gives a text a block at a time or, as an iterator, a line at a time. What was taken can be put back."""

    def __init__(self, blocks: Iterator[Block]) -> None:
        self.next_line = 1
        self._blocks = blocks
        self._waiting: deque[bytes] = deque()  # lines

    def __next__(self) -> str:
        if not self._waiting:
            self._waiting.extend(next(self._blocks).data.splitlines(keepends=True))
        self.next_line += 1
        return self._waiting.popleft().decode()

    def take_block(self, least_bytes: int = 0) -> Block | None:
        """Return the lines that are waiting and those of the next blocks, at least one, or None at the end."""
        fragments = list(self._waiting)
        line_count = len(fragments)
        self._waiting.clear()
        for block in self._blocks:
            fragments.append(block.data)
            line_count += block.line_count
            least_bytes -= len(block.data)
            if least_bytes <= 0:
                break
        if not fragments:
            return None
        self.next_line += line_count
        return Block(b"".join(fragments), self.next_line - line_count, line_count)

    def put_back(self, data: bytes) -> None:
        """Undo the taking of these lines, which must be the last that were taken."""
        lines = data.splitlines(keepends=True)
        self._waiting.extendleft(reversed(lines))
        self.next_line -= len(lines)


def contains(data: Data, pattern: str) -> bool:
    """Search by Arrow's RE2, which takes linear time and lets other threads run."""
    offsets = pa.py_buffer(np.array([0, len(data)], np.int64))
    as_one_value = pa.Array.from_buffers(pa.large_binary(), 1, [None, offsets, pa.py_buffer(data)])
    return bool(pc.match_substring_regex(as_one_value, pattern).true_count)


def matches_whole(data: Data, pattern: str) -> bool:
    return contains(data, f"^(?:{pattern})$")
