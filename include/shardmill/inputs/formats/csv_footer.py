"""The bottom of a table as people save it: lines that are to be skipped, and a row of totals that is no data."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator

import pyarrow as pa
import pyarrow.compute as pc

from shardmill.inputs.formats.exact_types import is_number
from shardmill.inputs.formats.lines import Block, join_blocks

FOOTER_ADVICE = "If the table ends in totals or notes, set `skip_footer` (--skip-footer) to the number of those lines."
_TOTAL = re.compile(r"(?i)\b((sub)?totals?|totale|totaal|totaux|sum|summe|somme|suma|gesamt\w*|all|overall)\b|合[计計]")
_LEAST_ROWS_ABOVE = 3


def without_footer(blocks: Iterable[Block], lines: int, mark: str) -> Iterator[Block]:
    """Leave out the last so many lines that are not empty, and the empty ones among and below them."""
    footer: list[Block] = []
    for block in blocks:
        whole = join_blocks([*footer, block])
        end = len(whole.data)
        for _ in range(lines):
            above = whole.data[:end].rstrip(f' \t\r\n"{mark}'.encode())
            end = max(above.rfind(b"\n"), above.rfind(b"\r")) + 1
        rows, *footer = whole.cut(end)
        if rows.data:
            yield rows


def names_a_total(cell: object) -> bool:
    return isinstance(cell, str) and len(cell) < 40 and _TOTAL.search(cell) is not None


class TotalsCheck:
    """Is shown the rows of one file, and then tells whether the last one holds the sums of the others."""

    def __init__(self) -> None:
        self._last = pa.table({})  # it is summed only if its last row could be the totals, which is rare
        self._rows = 0
        self._sums: dict[str, float] = {}
        self._filled: Counter[str] = Counter()

    def add(self, table: pa.Table) -> None:
        if len(table):
            self._count(self._last)
            self._last = table

    def ends_in_totals(self, only_if_named: bool) -> bool:
        last = self._last
        if self._rows + len(last) <= _LEAST_ROWS_ABOVE:
            return False
        columns = dict(zip(last.column_names, last.columns, strict=True))
        # A column that is empty throughout says nothing of the last row.
        cells = {name: one[-1] for name, one in columns.items() if self._filled[name] or one.null_count < len(one)}
        numbers = {name: cell.as_py() for name, cell in cells.items() if is_number(cell.type)}
        others = [cell for name, cell in cells.items() if name not in numbers]
        is_named = any(cell.type == pa.string() and names_a_total(cell.as_py()) for cell in others)
        # Beside a word such as Total or beside nothing, a number may be left out, as that of a price or an id is.
        may_have_gaps = is_named or not any(cell.is_valid for cell in others)
        has_gap = not only_if_named and not all(cell.is_valid for cell in cells.values())
        if not (is_named or has_gap) or not any(numbers.values()) or (None in numbers.values() and not may_have_gaps):
            return False
        self._count(last.slice(0, len(last) - 1))
        return all(
            math.isclose(self._sums.get(name, 0), total, rel_tol=_tolerance(cells[name].type, is_named))
            for name, total in numbers.items()
            if total is not None
        )

    def _count(self, table: pa.Table) -> None:
        self._rows += len(table)
        for name, column in zip(table.column_names, table.columns, strict=True):
            self._filled[name] += len(column) - column.null_count
            if is_number(column.type):
                total = pc.sum(column.cast(pa.float64(), safe=False), min_count=0).as_py()
                self._sums[name] = self._sums.get(name, 0) + total


def _tolerance(kind: pa.DataType, is_named: bool) -> float:
    """A spreadsheet adds up fractions before it rounds them for show."""
    return 1e-3 if is_named and not pa.types.is_integer(kind) else 1e-9
