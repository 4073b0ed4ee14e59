"""The header and rows of a table as people save it."""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal, TextIO

from shardmill.errors import DataError
from shardmill.metadata.layout import extension_of
from shardmill.names import MAX_COLUMNS
from shardmill.sources.formats.limits import check_columns, check_row_bytes
from shardmill.spec import ReadOptions
from shardmill.tables.schemas import quoted

Row = tuple[int, list[str]]  # the line on which it starts, and its cells
_SAMPLE = 64_000
_BLOCK = 4_000_000
_MAX_TITLE_ROWS = 10
_MAX_SNIFFED_LINE = 2_000_000  # DuckDB gives up at a longer one
_MAX_SNIFFED_COLUMNS = 5_000  # it takes memory for each
_DELIMITERS = "\t,;|"
_LINE = re.compile(r"[^\r\n]+(?:\r\n?|\n)?|\r\n?|\n")
_QUOTED = re.compile(r'"(?<!\w")[^"]*"?')  # the quote in 5" opens nothing
_sniffed: dict[str, str] = {}  # by first line: ten thousand files with one header are sniffed once


class CsvRows:
    def __init__(self, text: TextIO, name: str, options: ReadOptions) -> None:
        self._name, self._options = name, options
        self.header: list[str] = []
        self.notes: list[str] = []  # what was left out, for the user to see
        self._row_length = 0  # of the lines so far of the row that is being parsed
        for _ in range(options.skip_rows or 0):
            text.readline()
        sample = text.read(_SAMPLE) + text.readline()
        if "\0" in sample:
            raise UnicodeError("it holds zero bytes")
        lines = _LINE.findall(sample)
        self.delimiter = options.delimiter or _sniff(lines, options) or ("\t" if extension_of(name) == "tsv" else ",")
        _, *later_cells = sample.lstrip().partition("\n")[0].split(self.delimiter, MAX_COLUMNS)
        self._padded = bool(later_cells) and all(cell.startswith(" ") for cell in later_cells)  # typed as "a, b, c"
        self._rows = self._parsed(chain(lines, text))
        self.header = list(options.names or self._header())
        check_columns(len(self.header))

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
            self._within_limits(lines),
            delimiter=self.delimiter,
            quoting=quoting,
            skipinitialspace=self._padded,
            strict=True,
        )
        skipped = self._options.skip_rows or 0
        line, blank = skipped + 1, 0
        try:
            for cells in reader:
                self._row_length = 0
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

    def _within_limits(self, lines: Iterator[str]) -> Iterator[str]:
        """The parser would build a row of any width, and join any number of lines between quotes."""
        for line in lines:
            starts_row = not self._row_length
            self._row_length += len(line)
            if self._row_length >= MAX_COLUMNS:
                check_row_bytes(self._row_length - len("\r\n"))
                if starts_row and line.count(self.delimiter) >= MAX_COLUMNS:
                    check_columns(_outside_quotes(line, self._options).count(self.delimiter) + 1)
            yield line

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


def _outside_quotes(line: str, options: ReadOptions) -> str:
    return _QUOTED.sub("", line) if options.quoted else line


def _delimiter_of_wide_table(lines: list[str], options: ReadOptions) -> str | None:
    """Return the mark that the header has thousands of, if there is one. Titles above it have none."""
    if options.names and len(options.names) < _MAX_SNIFFED_COLUMNS:
        return None
    bare_lines = [_outside_quotes(line, options) for line in lines[: _MAX_TITLE_ROWS + 2]]
    header = next((line for line in bare_lines if any(mark in line for mark in _DELIMITERS)), "")
    frequent = [mark for mark in _DELIMITERS if header.count(mark) >= _MAX_SNIFFED_COLUMNS]
    if not frequent:
        return None
    expected = len(options.names) - 1 if options.names else None
    regular = [mark for mark in frequent if header.count(mark) == (expected or bare_lines[-1].count(mark))]
    return (regular or frequent)[0]


def _sniff(sample: list[str], options: ReadOptions) -> str | None:
    import duckdb

    beginnings = [line[:_MAX_SNIFFED_LINE] for line in sample if not line.isspace()]
    if wide_delimiter := _delimiter_of_wide_table(beginnings, options):
        return wide_delimiter
    lines = [re.sub(r"\r\n?", "\n", line) for line in beginnings if len(line) < _MAX_SNIFFED_LINE]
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
