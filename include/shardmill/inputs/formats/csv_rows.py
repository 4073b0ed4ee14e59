"""A table's rows one at a time, by Python's strict parser. It is slow, but takes any dialect and knows each line."""

import _csv
import csv
import importlib.util
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from types import ModuleType
from typing import NamedTuple

from shardmill.errors import DataError
from shardmill.inputs.formats.base import check_columns, check_row_bytes
from shardmill.names import MAX_COLUMNS

_QUOTED = re.compile(r'"(?<!\w")[^"]*"?')  # the quote in 5" opens nothing


def _own_parser() -> ModuleType:
    """Return a second instance of the module behind `csv`, whose limit on a cell's length is not the host's."""
    spec = _csv.__spec__
    assert spec and spec.loader
    parser = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(parser)
    parser.field_size_limit(1 << 30)
    return parser


_parser = _own_parser()
CsvError: type[Exception] = _parser.Error


@dataclass(frozen=True)
class Dialect:
    """How cells are told apart."""

    delimiter: str
    quoted: bool
    padded: bool = False  # typed as "a, b, c"


class Row(NamedTuple):
    line: int  # on which it starts
    cells: list[str]

    @property
    def is_blank(self) -> bool:
        return self.cells != [""] and not "".join(self.cells).strip()  # a quoted "" alone on a line is a value

    def has_width(self, width: int) -> bool:
        """Whether it has so many cells, and any further ones are empty."""
        return len(self.cells) >= width and not "".join(self.cells[width:]).strip()


def parse_rows(lines: Iterable[str], first_line: int, dialect: Dialect, file: str) -> Iterator[Row]:
    """Yield the rows, blank ones too. No line is taken before its row is asked for."""
    row_length = 0  # of the lines so far of the row that is being parsed

    def within_limits() -> Iterator[str]:
        """The parser would build a row of any width, and join any number of lines between quotes."""
        nonlocal row_length
        for line in lines:
            starts_row = not row_length
            row_length += len(line)
            if row_length >= MAX_COLUMNS:
                check_row_bytes(row_length - len("\r\n"))
                if starts_row and line.count(dialect.delimiter) >= MAX_COLUMNS:
                    unquoted = _QUOTED.sub("", line) if dialect.quoted else line
                    check_columns(unquoted.count(dialect.delimiter) + 1)
            yield line

    reader = csv_reader(within_limits(), dialect, strict=True)
    line = first_line
    try:
        for cells in reader:
            row_length = 0
            yield Row(line, cells)
            line = first_line + reader.line_num
    except CsvError as error:
        raise DataError(
            f"{file}, line {line}: its quotes do not pair up ({error}). Correct the row, or set "
            "`quoted: false` if quotes are ordinary characters in this file."
        ) from None


def csv_reader(lines: Iterable[str], dialect: Dialect, strict: bool) -> "_csv.Reader":
    return _parser.reader(  # type: ignore[no-any-return]
        lines,
        delimiter=dialect.delimiter,
        quoting=csv.QUOTE_MINIMAL if dialect.quoted else csv.QUOTE_NONE,
        skipinitialspace=dialect.padded,
        strict=strict,
    )
