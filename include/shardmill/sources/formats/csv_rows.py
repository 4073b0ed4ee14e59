"""The header and rows of a table as people save it."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal, TextIO

from shardmill.errors import DataError
from shardmill.metadata.layout import extension_of
from shardmill.spec import ReadOptions
from shardmill.tables.schemas import quoted

Row = tuple[int, list[str]]  # the line on which it starts, and its cells
_SAMPLE = 64_000
_BLOCK = 4_000_000
_MAX_TITLE_ROWS = 10
_sniffed: dict[str, str] = {}  # by first line: ten thousand files with one header are sniffed once


class CsvRows:
    def __init__(self, text: TextIO, name: str, options: ReadOptions) -> None:
        self._name, self._options = name, options
        self.header: list[str] = []
        self.notes: list[str] = []  # what was left out, for the user to see
        for _ in range(options.skip_rows or 0):
            text.readline()
        sample = text.read(_SAMPLE) + text.readline()
        if "\0" in sample:
            raise UnicodeError("it holds zero bytes")
        self.delimiter = options.delimiter or _sniff(sample) or ("\t" if extension_of(name) == "tsv" else ",")
        _, *later_cells = sample.lstrip().partition("\n")[0].split(self.delimiter)
        self._padded = bool(later_cells) and all(cell.startswith(" ") for cell in later_cells)  # typed as "a, b, c"
        self._rows = self._parsed(chain(io.StringIO(sample, newline=""), text))
        self.header = list(options.names or self._header())

    def blocks(self) -> Iterator[tuple[list[int], dict[str, tuple[str, ...]]]]:
        """Line numbers and columns of cells, a block at a time."""
        width = len(self.header)
        while block := self._block():
            for line, cells in block:
                if len(cells) != width and (len(cells) < width or any(cell.strip() for cell in cells[width:])):
                    raise DataError(
                        f"{self._name}, line {line}: expected {width} fields as in the header, found {len(cells)}. "
                        f"Correct the row, or set `delimiter` (now {self.delimiter!r}) or `skip_rows`."
                    )
            columns = zip(*(cells for _, cells in block), strict=False)
            yield [line for line, _ in block], dict(zip(self.header, columns, strict=False))

    def _block(self) -> list[Row]:
        block, size = [], 0
        for row in self._rows:
            block.append(row)
            if (size := size + sum(map(len, row[1])) + 8 * len(row[1])) >= _BLOCK:
                break
        return block

    def _parsed(self, lines: Iterator[str]) -> Iterator[Row]:
        csv.field_size_limit(1 << 30)
        quoting: Literal[0, 3] = csv.QUOTE_MINIMAL if self._options.quoted else csv.QUOTE_NONE
        reader = csv.reader(
            lines, delimiter=self.delimiter, quoting=quoting, skipinitialspace=self._padded, strict=True
        )
        skipped = self._options.skip_rows or 0
        line, blank = skipped + 1, 0
        try:
            for cells in reader:
                if cells == [""] or "".join(cells).strip():  # a quoted "" alone on a line is a value
                    yield line, cells
                elif len(cells) > 1 or len(self.header) == 1:  # in one column, a blank line may be a missing value
                    blank += 1
                line = skipped + reader.line_num + 1
        except csv.Error as error:
            raise DataError(
                f"{self._name}, line {line}: its quotes do not pair up ({error}). Correct the row, or set "
                "`quoted: false` if quotes are ordinary characters in this file."
            ) from None
        if blank:
            self.notes.append(f"left out {blank:,} rows whose cells are all empty")

    def _header(self) -> list[str]:
        top = list(islice(self._rows, _MAX_TITLE_ROWS + 2))
        if not top:
            return []
        titles = self._titles(top) if self._options.skip_rows is None else 0
        if titles:
            self.notes.append(f"took line {top[titles][0]} as the header and what is above it as a title")
        (line, cells), below = top[titles], top[titles + 1 :]
        self._rows = chain(below, self._rows)
        names = [cell.strip() for cell in cells]
        while len(names) > 1 and not names[-1]:  # spreadsheets pad rows to the widest one
            names.pop()
        if len(names) > 1 and not names[0]:
            names[0] = "index"  # as pandas and R write theirs
        if problem := self._header_problem(names):
            raise DataError(
                f"{self._name}, line {line}: this does not look like the header: {problem}. Set `skip_rows` to the "
                "number of lines above the header, `names` if there is none, or `delimiter`."
            )
        return names

    def _titles(self, top: list[Row]) -> int:
        """How many rows at the top have only a first cell, above a table that is plainly wider."""
        count = next((index for index, (_, cells) in enumerate(top) if "".join(cells[1:]).strip()), 0)
        if not count:
            return 0
        line, header = top[count]
        set_apart = (
            len(header) > 2 or len(top[0][1]) > 1 or line > top[count - 1][0] + 1 or top[0][1][0].startswith("sep=")
        )
        regular = top[count + 1 :] and len(top[count + 1][1]) == len(header)
        return count if set_apart and regular else 0

    def _header_problem(self, names: list[str]) -> str | None:
        if "" in names:
            return f"column {names.index('') + 1} has no name"
        if repeated := [name for name, count in Counter(names).items() if count > 1]:
            return f"{quoted(repeated[0])} appears twice"
        if len(names) == 1 and not self._options.delimiter and (other := re.search(r"[;\t|,]", names[0])):
            return f"it is one column, yet holds {other[0]!r}"
        numbers = [name for name in names if re.fullmatch(r"[-+]?[\d.,]*\d([eE][-+]?\d+)?", name)]
        counting = names == [str(index) for index in range(len(names))] and len(names) > 1
        if self._options.skip_rows is None and numbers and not counting:
            return f"{numbers[0]} is a number (`skip_rows: 0` says that it is a name)"
        return None


def _sniff(sample: str) -> str | None:
    import duckdb

    lines = [line for line in io.StringIO(sample, newline=None) if line.strip()]
    if not lines or lines[0] in _sniffed:
        return _sniffed.get(lines[0]) if lines else None
    with TemporaryDirectory() as folder, duckdb.connect() as database:
        Path(folder, "sample.csv").write_text("".join(lines), encoding="utf-8")
        query = "select Delimiter, len(Columns) from sniff_csv(?, all_varchar = true, strict_mode = false)"
        try:
            delimiter, width = database.execute(query, [f"{folder}/sample.csv"]).fetchall()[0]
        except duckdb.Error:
            return None  # reading it will name the line that is wrong
    if width < 2:
        return None
    if lines[0].count(delimiter) == width - 1:
        _sniffed[lines[0]] = delimiter
    return str(delimiter)
