"""A JSON array rewritten with an item on each line, so that one parser reads arrays and JSON Lines alike."""

from collections.abc import Iterable, Iterator

import numpy as np
from numpy.typing import NDArray

# Outside text, a tab is white space as a line end is. Within text it is as invalid.
_WITHOUT_LINE_ENDS = bytes.maketrans(b"\r\n", b"\t\t")
_IS_MARK = bytes(byte in b'"[]{},' for byte in range(256))
_DEPTH_CHANGES = np.array([(byte in b"[{") - (byte in b"]}") for byte in range(256)], np.int8)


class BrokenArrayError(Exception):
    """The brackets of the array itself are wrong. Whether an item is valid is left to its parser."""


def items_as_lines(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """Yield chunks of a text that starts with "[", without that, and with a line end after each item."""
    scanner = _Scanner()
    has_begun = False
    for chunk in chunks:
        lines, after_array = scanner.rewritten(chunk.translate(_WITHOUT_LINE_ENDS))
        has_begun = has_begun or scanner.commas > 0 or bool(lines.strip(b" \t\n"))
        if has_begun:  # an empty array gives no line, since a blank one stands for a missing item
            yield lines
        if after_array.strip(b" \t"):
            raise BrokenArrayError("More follows the array")
    if not scanner.is_closed:
        raise BrokenArrayError("The array is not closed")


class _Scanner:
    """Follows quotes and brackets from one chunk to the next."""

    def __init__(self) -> None:
        self.is_closed = False
        self.commas = 0  # between items
        self._depth = 0
        self._quotes = 0
        self._open_escape = b""  # a backslash that ended the last chunk

    def rewritten(self, chunk: bytes) -> tuple[bytes, bytes]:
        """Return the part of a chunk that is within the array, as lines, and the part that follows the array."""
        if self.is_closed:
            return b"", chunk
        positions, marks = self._marks_outside_text(chunk)
        changes = _DEPTH_CHANGES[marks]
        depths = self._depth + np.cumsum(changes)  # after each mark
        self._depth += int(changes.sum())

        lines = np.frombuffer(chunk, np.uint8).copy()
        lines[positions[(depths == 1) & (changes == 1)]] = ord(" ")
        commas = positions[(depths == 1) & (marks == ord(","))]
        lines[commas] = ord("\n")
        self.commas += len(commas)
        closings = positions[depths == 0]
        if not len(closings):
            return lines.tobytes(), b""
        end = int(closings[0])
        if chunk[end] != ord("]"):
            raise BrokenArrayError("Expecting ',' or ']'")
        self.is_closed = True
        return lines[:end].tobytes() + b"\n", chunk[end + 1 :]

    def _marks_outside_text(self, chunk: bytes) -> tuple[NDArray[np.intp], NDArray[np.uint8]]:
        """Return the positions of the brackets and commas that are not between quotes, and those characters."""
        escaped = self._open_escape + chunk
        unescaped = escaped.replace(b"\\\\", b"__").replace(b'\\"', b"__")[len(self._open_escape) :]
        self._open_escape = b"\\" if unescaped.endswith(b"\\") else b""
        positions = np.flatnonzero(np.frombuffer(unescaped.translate(_IS_MARK), bool))
        marks = np.frombuffer(unescaped, np.uint8)[positions]
        is_quote = marks == ord('"')
        is_outside = ~is_quote & ((self._quotes + np.cumsum(is_quote)) % 2 == 0)
        self._quotes += int(np.count_nonzero(is_quote))
        return positions[is_outside], marks[is_outside]
