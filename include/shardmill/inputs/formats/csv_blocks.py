"""A table's cells as columns of text, a block of rows at a time.

Arrow parses a block where it is sure to agree with Python's strict parser. That one takes the other blocks, and so
explains what is wrong with them.
"""

import codecs
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import BinaryIO, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from shardmill.arrow.values import as_array
from shardmill.errors import DataError
from shardmill.inputs.formats.csv_cells import is_empty
from shardmill.inputs.formats.csv_header import read_header
from shardmill.inputs.formats.csv_rows import Dialect, Row, parse_rows
from shardmill.inputs.formats.lines import Block, LineReader, line_blocks, matches_whole, utf8_chunks
from shardmill.runtime.threads import map_on_cores
from shardmill.spec import ReadOptions

T = TypeVar("T")
# Every step of every block costs a call for each column, so a wide table is taken in larger blocks.
_MANY_COLUMNS = 100
_WIDE_BLOCK_BYTES = 15_000_000


@dataclass(frozen=True)
class Cells:
    """The rows of one block."""

    table: pa.Table
    lines: Callable[[], Sequence[int]]  # on which the rows start. It may parse the block again, so it is for messages
    blank_rows: int = 0  # that were left out


class CsvTable:
    """One file, from its header on."""

    def __init__(self, stream: BinaryIO, name: str, options: ReadOptions) -> None:
        self._name = name
        self._lines = LineReader(line_blocks(utf8_chunks(stream, options.encoding)))
        self.header = read_header(self._lines, name, options)
        self._dialect = self.header.dialect

    def map(self, function: Callable[[Cells], T]) -> Iterator[T]:
        """Parse the blocks and call a function with each, side by side. The results come in the file's order."""
        return map_on_cores(lambda parse: function(parse()), self._parse_steps())

    def _parse_steps(self) -> Iterator[Callable[[], Cells]]:
        """Find where each block's last row ends, which must be done in order, and yield the rest of the work."""
        least_bytes = _WIDE_BLOCK_BYTES if len(self.header.names) > _MANY_COLUMNS else 0
        while block := self._lines.take_block(least_bytes):
            end = end_of_sound_rows(block.data, self._dialect)
            self._lines.put_back(block.data[end:])
            if end:
                whole_rows = Block(block.data[:end], block.first_line, self._lines.next_line - block.first_line)
                yield partial(self._by_arrow, whole_rows)
            else:
                yield partial(self._from_rows, list(self._rows_until(block.next_line)))

    def _rows_until(self, line: int) -> Iterator[Row]:
        for row in parse_rows(self._lines, self._lines.next_line, self._dialect, self._name):
            yield row
            if self._lines.next_line >= line:
                return

    def _by_arrow(self, block: Block) -> Cells:
        def rows() -> Iterator[Row]:
            return parse_rows(block.lines(), block.first_line, self._dialect, self._name)

        table = self._regular_table(block.data)
        if table is None:
            return self._from_rows(rows())
        if len(table) == block.line_count:
            return Cells(table, lambda: range(block.first_line, block.next_line))
        return Cells(table, cache(lambda: [row.line for row in rows() if not row.is_blank]))

    def _regular_table(self, data: bytes) -> pa.Table | None:
        """Return the cells, unless the rows differ in width, one is blank, or the text is not UTF-8."""
        names, delimiter = self.header.names, self._dialect.delimiter
        if not delimiter.isascii() or delimiter in '"\r\n\0' or data.startswith(codecs.BOM_UTF8):  # Arrow drops a BOM
            return None
        # Rows may be padded with empty cells as the header is, or each end in a delimiter.
        for width in dict.fromkeys([self.header.cell_count, len(names), len(names) + 1]):
            if columns := self._columns(data, width):
                break
        else:
            return None
        if self._dialect.padded:
            columns = [pc.ascii_ltrim(column, " ") for column in columns]
        cells, padding = columns[: len(names)], columns[len(names) :]
        if _has_blank_row(cells) or any(_is_blank(column).false_count for column in padding):
            return None
        return pa.table(cells, names)

    def _columns(self, data: bytes, width: int) -> list[pa.Array] | None:
        numbers = [str(number) for number in range(width)]
        try:
            table = pa.csv.read_csv(
                pa.BufferReader(data),
                pa.csv.ReadOptions(use_threads=False, block_size=len(data) + 1, column_names=numbers),
                pa.csv.ParseOptions(
                    delimiter=self._dialect.delimiter,
                    quote_char='"' if self._dialect.quoted else False,
                    newlines_in_values=self._dialect.quoted,
                    ignore_empty_lines=len(self.header.names) > 1,  # in one column they are counted
                ),
                pa.csv.ConvertOptions(column_types=dict.fromkeys(numbers, pa.string())),
            )
        except pa.ArrowInvalid:
            return None
        return [as_array(column) for column in table.columns]

    def _from_rows(self, rows: Iterable[Row]) -> Cells:
        names = self.header.names
        filled: list[Row] = []
        blank_rows = 0
        for row in rows:
            if not row.is_blank:
                self._check_width(row)
                filled.append(row)
            elif len(row.cells) > 1 or len(names) == 1:  # in one column, a blank line may be a missing value
                blank_rows += 1
        columns = [pa.array([row.cells[index] for row in filled], pa.string()) for index in range(len(names))]
        lines = [row.line for row in filled]
        return Cells(pa.table(columns, names), lambda: lines, blank_rows)

    def _check_width(self, row: Row) -> None:
        width = len(self.header.names)
        if not row.has_width(width):
            raise DataError(
                f"{self._name}, line {row.line}: expected {width} fields as in the header, found {len(row.cells)}. "
                f"Correct the row, or set `delimiter` (now {self._dialect.delimiter!r}) or `skip_rows`."
            )


def _is_blank(cells: pa.Array) -> pa.BooleanArray:
    return pc.or_(is_empty(cells), pc.utf8_is_space(cells))


def _has_blank_row(columns: list[pa.Array]) -> bool:
    blank_so_far = None
    for column in columns:
        blank_so_far = _is_blank(column) if blank_so_far is None else pc.and_(blank_so_far, _is_blank(column))
        if not blank_so_far.true_count:
            return False
    return True


def end_of_sound_rows(data: bytes, dialect: Dialect) -> int:
    """Return the end of a late row up to which every quote is in its place, or 0 if none was found."""
    if not dialect.quoted or b'"' not in data:
        return len(data)
    if dialect.padded or not dialect.delimiter.isascii():
        return 0
    if end := _end_of_paired_quotes(data, dialect.delimiter):
        return end
    # Counting is misled by a quote that is an ordinary character, as in 5". A pattern is not, but is slower.
    delimiter = f"\\x{ord(dialect.delimiter):02x}"
    cell = rf'(?:"(?:[^"]|"")*"|[^"{delimiter}\r\n][^{delimiter}\r\n]*|)'
    return len(data) if matches_whole(data, rf"{cell}(?:[{delimiter}\r\n]{cell})*") else 0


def _end_of_paired_quotes(data: bytes, delimiter: str) -> int:
    """Return the end of the last line outside quotes, if each pair before that is at the ends of a cell. Otherwise 0.

    A doubled quote within a cell counts as one pair that ends and another that starts.
    """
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
    return end if np.isin(neighbours, list(f'{delimiter}"\r\n'.encode())).all() else 0
