"""A table's cells as columns of text, a block of rows at a time."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache
from itertools import compress
from typing import BinaryIO, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardmill.arrow.selecting import take_rows
from shardmill.arrow.values import Sizes
from shardmill.errors import DataError
from shardmill.inputs.formats.base import check_columns
from shardmill.inputs.formats.csv_cells import is_empty
from shardmill.inputs.formats.csv_footer import FOOTER_ADVICE, without_footer
from shardmill.inputs.formats.csv_header import read_header
from shardmill.inputs.formats.csv_rows import RowShapes, parse_cells, whole_rows
from shardmill.inputs.formats.lines import Block, line_blocks, utf8_chunks
from shardmill.runtime.threads import map_blocks
from shardmill.spec import ReadOptions

T = TypeVar("T")
# Every step of every block costs a call for each column, so a wide table is taken in larger blocks.
_MANY_COLUMNS = 100
_WIDE_BLOCK_BYTES = 15_000_000


@dataclass(frozen=True)
class Cells:
    """The rows of one block."""

    table: pa.Table
    lines: Callable[[], Sizes]  # on which the rows start. It may go through the block again, so it is for messages
    first_empty_line: int = 0  # of the rows of empty cells that were left out, if there were any


class CsvTable:
    """One file, from its header on."""

    def __init__(self, stream: BinaryIO, name: str, options: ReadOptions) -> None:
        self._name = name
        self._options = options
        self.header, self._blocks = read_header(line_blocks(utf8_chunks(stream, options.encoding)), name, options)
        self._dialect = self.header.dialect
        self._width = len(self.header.names)
        if options.skip_footer:
            self._blocks = without_footer(self._blocks, options.skip_footer, self._dialect.mark)

    def map(self, function: Callable[[Cells], T]) -> Iterator[T]:
        """Parse the blocks and call a function with each, side by side. The results come in the file's order."""

        def work(block: Block) -> tuple[Cells, T]:
            cells = self._regular_cells(block) or self._ragged_cells(block)
            self._check_no_rows_swallowed(block, cells)
            return cells, function(cells)

        least_bytes = _WIDE_BLOCK_BYTES if self._width > _MANY_COLUMNS else 0
        empty_line = 0
        for cells, result in map_blocks(work, whole_rows(self._blocks, self._dialect, self._name, least_bytes)):
            empty_line = empty_line or cells.first_empty_line
            if empty_line and not self._options.empty_rows and (cells.lines() > empty_line).any():
                raise DataError(
                    f"{self._name}, line {empty_line}: this row is empty, and so may be a gap or missing values.",
                    "Say which with `empty_rows` (--empty-rows keep|skip).",
                )
            yield result

    def _regular_cells(self, block: Block) -> Cells | None:
        """Return the cells, unless the rows differ in width or one is empty."""
        try:
            columns = parse_cells(block.data, self._dialect, skip_blank_lines=self._width > 1)
        except pa.ArrowInvalid:
            return None
        cells, padding = columns[: self._width], columns[self._width :]
        if len(cells) < self._width or _has_blank_row(cells) or any(_is_blank(one).false_count for one in padding):
            return None

        @cache
        def lines() -> Sizes:
            if len(cells[0]) == block.line_count:
                return np.arange(block.first_line, block.next_line)
            rows = RowShapes.of(block, self._dialect)
            return rows.lines[rows.filled > 0]

        return Cells(pa.table(cells, self.header.names), lines)

    def _ragged_cells(self, block: Block) -> Cells:
        rows = RowShapes.of(block, self._dialect)
        is_filled = rows.filled > 0
        is_empty = ~is_filled & ((rows.widths > 1) | (self._width == 1))  # otherwise it is only a blank line
        for row in np.flatnonzero(is_filled & ~rows.fit(self._width))[:1]:
            check_columns(rows.widths[row])
            raise DataError(
                f"{self._name}, line {rows.lines[row]}: expected {self._width} fields as in the header, found "
                f"{rows.widths[row]}.",
                f"Correct the row, or set `delimiter` (now {self._dialect.delimiter!r}) or `skip_rows`. "
                + FOOTER_ADVICE,
            )

        # Rows of each width are parsed together, and then put back in order. The first row stands for all empty ones.
        tables = [pa.table([[""]] * self._width, self.header.names)]
        positions = np.zeros(len(rows.texts), np.int64)
        for width in np.unique(rows.widths[is_filled]):
            chosen = is_filled & (rows.widths == width)
            positions[chosen] = sum(map(len, tables)) + np.arange(chosen.sum())
            columns = parse_cells(b"".join(compress(rows.texts, chosen)), self._dialect)
            tables.append(pa.table(columns[: self._width], self.header.names))
        is_kept = is_filled | (is_empty & (self._options.empty_rows == "keep"))
        table = take_rows(pa.concat_tables(tables), positions[is_kept])
        return Cells(table, lambda: rows.lines[is_kept], int(next(iter(rows.lines[is_empty]), 0)))

    def _check_no_rows_swallowed(self, block: Block, cells: Cells) -> None:
        """In text that was never quoted, one sentence may open a quote and a later one close it."""
        if self._options.quoted is not None or self._width == 1 or len(cells.table) == block.line_count:
            return
        unquoted = replace(self._dialect, quoted=False)
        try:
            line_count = len(parse_cells(block.data, unquoted)[0])
        except pa.ArrowInvalid:  # its lines are no table
            return
        if line_count == len(cells.table):
            return
        lines, rows = RowShapes.of(block, unquoted), RowShapes.of(block, self._dialect)
        for swallowed in np.setdiff1d(lines.lines[lines.filled > 0], rows.lines)[:1]:
            raise DataError(
                f"{self._name}, line {swallowed}: this looks like a row, but lies within a quote from an earlier line.",
                "Set `quoted: false` (--no-quoted) if quotes are ordinary characters in this file, or `quoted: true` "
                "(--quoted) if a cell does go on over several lines.",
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
