"""The rows of delimited text. Arrow parses them, but forgives a stray quote and knows no line numbers."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
from numpy.typing import NDArray

from shardmill.arrow.values import Sizes, as_array, lengths
from shardmill.errors import DataError
from shardmill.inputs.formats.base import check_row_bytes
from shardmill.inputs.formats.lines import Block, join_blocks, matches_whole, substitute, take_blocks

_QUOTED = '(?:"[^"]*")+'  # a doubled quote ends one pair, and starts another
_STAND_IN = "\x1f"  # for a delimiter that Arrow cannot take


@dataclass(frozen=True)
class Dialect:
    """How cells are told apart."""

    delimiter: str
    quoted: bool
    padded: bool = False  # typed as "a, b, c"

    @property
    def mark(self) -> str:
        """The delimiter in a block that has been through `with_mark`."""
        return self.delimiter if "\0" < self.delimiter < "\x80" else _STAND_IN

    @property
    def mark_pattern(self) -> str:
        return f"\\x{ord(self.mark):02x}"

    def with_mark(self, block: Block) -> Block:
        if self.mark == self.delimiter:
            return block
        if self.mark.encode() in block.data:
            raise ValueError(f"it has the control character {self.mark!r}, so its delimiter must be an ASCII one.")
        return replace(block, data=block.data.replace(self.delimiter.encode(), self.mark.encode()))

    def without_padding(self, block: Block) -> Block:
        if not self.padded:
            return block
        quoted = '(?:"[^"]*(?:"|$))*' if self.quoted else ""  # the block may end within quotes
        return replace(
            block, data=substitute(b"\n" + block.data, rf"([{self.mark_pattern}\r\n]) *({quoted})", r"\1\2")[1:]
        )


def parse_cells(data: bytes, dialect: Dialect, skip_blank_lines: bool = True) -> list[pa.Array]:
    """Return rows as columns of text, or raise `ArrowInvalid` if they differ in width."""
    # Arrow would drop a U+FEFF at the very start, and cannot count the cells of a line that has no end.
    data = b"".join([b"\n", data, b"" if data.endswith((b"\n", b"\r")) else b"\n"])
    table = pa.csv.read_csv(
        pa.BufferReader(data),
        pa.csv.ReadOptions(use_threads=False, block_size=len(data) + 1, skip_rows=1, autogenerate_column_names=True),
        pa.csv.ParseOptions(
            delimiter=dialect.mark,
            quote_char='"' if dialect.quoted else False,
            newlines_in_values=dialect.quoted,
            ignore_empty_lines=skip_blank_lines,
        ),
        pa.csv.ConvertOptions(default_column_type=pa.string()),
    )
    columns = [as_array(column) for column in table.columns]
    if dialect.mark == dialect.delimiter:
        return columns
    return [pc.replace_substring(column, dialect.mark, dialect.delimiter) for column in columns]


@dataclass(frozen=True)
class RowShapes:
    """The rows of a block, blank ones too, where they may differ in width."""

    texts: list[bytes]
    lines: Sizes  # on which each starts
    widths: Sizes  # the number of its cells
    filled: Sizes  # and that without the blank ones at its end, with which spreadsheets pad rows

    @classmethod
    def of(cls, block: Block, dialect: Dialect) -> Self:
        mark = dialect.mark_pattern
        cell = rf"(?:{_QUOTED})?[^{mark}\r\n]*" if dialect.quoted else rf"[^{mark}\r\n]*"
        texts = re.findall(rf"(?s)(?=.){cell}(?:{mark}{cell})*+(?:\r\n|\r|\n)?".encode(), block.data)
        rows = pa.array(list(map(bytes.decode, texts)), pa.string())

        def count_cells(rows: pa.Array) -> Sizes:
            if dialect.quoted:
                rows = pc.replace_substring_regex(rows, f"(^|{mark}){_QUOTED}", r"\1")
            return np.asarray(pc.count_substring(rows, dialect.mark), np.int64) + 1

        spaces = rf"(?:[^\S{mark}]|\xa0)*"
        blank = rf'(?:"\s*"|{spaces})' if dialect.quoted else spaces
        # A quoted "" alone on a line is a value.
        padding = rf"(?:^{spaces}|^{blank}(?:{mark}{blank})+|(?:{mark}{blank})*)[\r\n]*$"
        bare = pc.replace_substring_regex(rows, padding, "")
        line_counts = np.asarray(pc.count_substring_regex(rows, r"\r\n|\r|\n"), np.int64)
        lines = block.first_line + np.cumsum(line_counts) - line_counts
        return cls(texts, lines, count_cells(rows), np.where(lengths(bare), count_cells(bare), 0))

    def fit(self, width: int) -> NDArray[np.bool_]:
        """Say of each row whether it has so many cells, and any further ones are blank."""
        return (self.widths >= width) & (self.filled <= width)


def whole_rows(blocks: Iterator[Block], dialect: Dialect, file: str, least_bytes: int = 0) -> Iterator[Block]:
    """Cut blocks anew, at the ends of rows. Refuse a quote that does not close at the end of its cell."""
    mark = dialect.mark_pattern
    cell = rf'(?:{_QUOTED}|[^"{mark}\r\n][^{mark}\r\n]*|)'  # the quote in 5" opens nothing
    rest = Block(b"", 0, 0)
    # A row that goes on and on is looked at again only when it has doubled.
    while more := take_blocks(blocks, max(least_bytes, len(rest.data))):
        block = dialect.without_padding(join_blocks([rest, *more] if rest.data else more))
        doubtful = block.data[_end_of_paired_quotes(block.data, dialect) :]
        unsound = doubtful and substitute(doubtful, rf"^(?:{cell}(?:{mark}{cell})*(?:[\r\n]|$))*", "")
        sound, rest = block.cut(len(block.data) - len(unsound))
        if sound.data:
            yield sound
        if unsound and not matches_whole(unsound, rf'(?:{cell}{mark})*(?:{_QUOTED})?"[^"]*'):
            break
        check_row_bytes(len(unsound))
    if rest.data:
        raise DataError(
            f"{file}, line {rest.first_line}: its quotes do not pair up.",
            "Correct the row, or set `quoted: false` (--no-quoted) if quotes are ordinary characters in this file.",
        )


def _end_of_paired_quotes(data: bytes, dialect: Dialect) -> int:
    """Return the end of the last line outside quotes, if each pair before that is at the ends of a cell. Otherwise 0.

    This settles most blocks, several times faster than a pattern.
    """
    if not dialect.quoted or b'"' not in data:
        return len(data)
    characters = np.frombuffer(data, np.uint8)
    quotes = np.flatnonzero(characters == ord('"'))
    end = len(data)
    if len(quotes) % 2:
        line_ends = np.flatnonzero(characters == ord("\n")) + 1
        end = int(line_ends[np.searchsorted(quotes, line_ends) % 2 == 0].max(initial=0))
        quotes = quotes[quotes < end]
    before_openings, after_closings = quotes[0::2] - 1, quotes[1::2] + 1
    # At either end of the data, a quote is its own neighbour.
    neighbours = np.take(characters, np.concatenate([before_openings, after_closings]), mode="clip")
    return end if np.isin(neighbours, list(f'{dialect.mark}"\r\n'.encode())).all() else 0
