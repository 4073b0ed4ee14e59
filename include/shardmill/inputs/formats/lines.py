"""Text files as blocks of whole lines, in UTF-8, which threads can then search and parse side by side."""

import codecs
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import BinaryIO, Self, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardmill.inputs.formats.base import LINE_TOO_LONG, LimitError
from shardmill.names import MAX_ROW_BYTES

BLOCK_BYTES = 4_000_000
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

    def cut(self, position: int) -> tuple["Block", "Block"]:
        """Return the lines before a position in the data, and the others."""
        rest = Block.of(self.data[position:], 0)
        first = Block(self.data[:position], self.first_line, self.line_count - rest.line_count)
        return first, replace(rest, first_line=first.next_line)

    def from_line(self, line: int) -> "Block":
        above = self.data.splitlines(keepends=True)[: line - self.first_line]
        return self.cut(sum(map(len, above)))[1]

    def fragments(self, size: int) -> Iterator["Block"]:
        """Cut this into blocks of about `size` bytes."""
        if self.line_count == 1 or len(self.data) <= size:
            return iter([self])
        chunks = (self.data[start : start + size] for start in range(0, len(self.data), size))
        return line_blocks(chunks, self.first_line)


def utf8_chunks(stream: BinaryIO, encoding: str) -> Iterator[bytes]:
    """Yield a text file's content in UTF-8, cut anywhere. Whoever parses it validates it."""
    utf8 = pa.transcoding_input_stream(pa.input_stream(stream, compression=None), encoding, "utf-8")
    size = min(BLOCK_BYTES, MAX_ROW_BYTES)
    yield utf8.read(size).removeprefix(codecs.BOM_UTF8)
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


def join_blocks(blocks: Sequence[Block]) -> Block:
    if len(blocks) == 1:
        return blocks[0]
    data = b"".join(block.data for block in blocks)
    return Block(data, blocks[0].first_line, sum(block.line_count for block in blocks))


def take_blocks(blocks: Iterator[Block], least_bytes: int) -> list[Block]:
    """Return the next block, and more until they have so many bytes; none at the end."""
    taken = []
    for block in blocks:
        taken.append(block)
        least_bytes -= len(block.data)
        if least_bytes <= 0:
            break
    return taken


def _as_one_value(data: Data) -> pa.Array:
    offsets = pa.py_buffer(np.array([0, len(data)], np.int64))
    return pa.Array.from_buffers(pa.large_binary(), 1, [None, offsets, pa.py_buffer(data)])


def contains(data: Data, pattern: str) -> bool:
    """Search by Arrow's RE2, which takes linear time and lets other threads run."""
    return bool(pc.match_substring_regex(_as_one_value(data), pattern).true_count)


def substitute(data: Data, pattern: str, replacement: str) -> bytes:
    return bytes(pc.replace_substring_regex(_as_one_value(data), pattern, replacement)[0].as_py())


def matches_whole(data: Data, pattern: str) -> bool:
    return contains(data, f"^(?:{pattern})$")
