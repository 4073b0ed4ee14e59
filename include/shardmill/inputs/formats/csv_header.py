"""The top of a table as people save it: its delimiter, any titles, and its header."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

from shardmill.arrow.schemas import quoted
from shardmill.errors import DataError
from shardmill.inputs.formats.base import check_columns
from shardmill.inputs.formats.csv_rows import Dialect, Row, csv_reader, parse_rows
from shardmill.inputs.formats.lines import LineReader
from shardmill.inputs.layout import extension_of
from shardmill.names import MAX_COLUMNS
from shardmill.spec import ReadOptions

_DELIMITERS = "\t,|;"  # of two that fit equally well, the first is taken
_MAX_TITLE_ROWS = 10
_SAMPLE_LINES = 200
_SAMPLE_CHARACTERS = 2_000_000


@dataclass(frozen=True)
class Header:
    """What the top of a table says about the rows below it."""

    dialect: Dialect
    names: list[str]
    cell_count: int  # with its padding
    line_below_titles: int | None = None  # the header's own, if titles were found above it


def read_header(lines: LineReader, file: str, options: ReadOptions) -> Header:
    """Take everything above the first row of data."""
    for _ in range(options.skip_rows or 0):
        next(lines, None)
    dialect = _dialect(_sample(lines), file, options)
    if options.names:
        check_columns(len(options.names))
        return Header(dialect, list(options.names), len(options.names))

    title_count = _peek_titles(lines, dialect, file) if options.skip_rows is None else 0
    row = next(islice(_filled(parse_rows(lines, lines.next_line, dialect, file)), title_count, None), None)
    if row is None:
        return Header(dialect, [], 0)
    names = [cell.strip() for cell in _without_padding(row.cells)]
    if len(names) > 1 and not names[0]:
        names[0] = "index"  # as pandas and R write theirs
    if problem := _problem(names, options):
        raise DataError(
            f"{file}, line {row.line}: this does not look like the header: {problem}. Set `skip_rows` to the "
            "number of lines above the header, `names` if there is none, or `delimiter`."
        )
    check_columns(len(names))
    return Header(dialect, names, len(row.cells), row.line if title_count else None)


def _filled(rows: Iterator[Row]) -> Iterator[Row]:
    return (row for row in rows if not row.is_blank)


def _sample(lines: LineReader) -> list[str]:
    """Return the first lines, or as much of them as a sample has room for, and leave them to be read again."""
    taken: list[str] = []
    size = 0
    for line in lines:
        taken.append(line)
        size += len(line)
        if len(taken) >= _SAMPLE_LINES or size >= _SAMPLE_CHARACTERS:
            break
    lines.put_back("".join(taken).encode())
    return [line[:_SAMPLE_CHARACTERS] for line in taken]


def _dialect(sample: list[str], file: str, options: ReadOptions) -> Dialect:
    delimiter = options.delimiter or _likeliest_delimiter(sample, options)
    if delimiter is None:
        delimiter = "\t" if extension_of(file) == "tsv" else ","
    first_line = "".join(sample).lstrip().partition("\n")[0]
    _, *later_cells = first_line.split(delimiter, MAX_COLUMNS)
    is_padded = bool(later_cells) and all(cell.startswith(" ") for cell in later_cells)
    return Dialect(delimiter, options.quoted, is_padded)


def _likeliest_delimiter(sample: list[str], options: ReadOptions) -> str | None:
    """Return the mark that gives most rows the width of the header, and of two such marks the one that gives more."""
    present = [mark for mark in _DELIMITERS if any(mark in line for line in sample)]
    fits = {mark: fit for mark in present if (fit := _fit(sample, Dialect(mark, options.quoted, padded=True)))}
    return max(fits, key=lambda mark: fits[mark], default=None)


def _fit(sample: list[str], dialect: Dialect) -> tuple[int, int] | None:
    """Return how many rows have the header's width, and that width; None if this is not the table's delimiter."""
    reader = csv_reader(sample, dialect, strict=False)
    rows = list(_filled(Row(reader.line_num, cells) for cells in reader))
    table = rows[_first_with_later_cells(rows[: _MAX_TITLE_ROWS + 1]) :]
    if not table or len(table[0].cells) < 2:
        return None
    width = len(_without_padding(table[0].cells))
    regular_rows = sum(row.has_width(width) for row in table)
    if len(table) < len(rows) and 2 * regular_rows <= len(table):  # one column of text, with this mark here and there
        return None
    return regular_rows, width


def _without_padding(cells: list[str]) -> list[str]:
    """Spreadsheets pad every row with empty cells to the widest one."""
    last = next((index for index in reversed(range(len(cells))) if cells[index].strip()), 0)
    return cells[: last + 1]


def _peek_titles(lines: LineReader, dialect: Dialect, file: str) -> int:
    """Return how many rows are titles, and leave them to be read again."""
    taken: list[str] = []

    def remembered() -> Iterator[str]:
        for line in lines:
            taken.append(line)
            yield line

    rows = _filled(parse_rows(remembered(), lines.next_line, dialect, file))
    top = list(islice(rows, 1))
    if top and not _has_later_cells(top[0]):
        top += islice(rows, _MAX_TITLE_ROWS + 1)
    lines.put_back("".join(taken).encode())
    return _title_count(top)


def _has_later_cells(row: Row) -> bool:
    return bool("".join(row.cells[1:]).strip())


def _first_with_later_cells(rows: list[Row]) -> int:
    """Return the position of the first row that cannot be a title, or 0 if there is none."""
    return next((index for index, row in enumerate(rows) if _has_later_cells(row)), 0)


def _title_count(top: list[Row]) -> int:
    """Return how many rows at the top have only a first cell, above a table that is plainly wider."""
    count = _first_with_later_cells(top)
    if not count or count + 1 == len(top):
        return 0
    first_title, last_title, header, first_row = top[0], top[count - 1], top[count], top[count + 1]
    is_set_apart = (
        len(header.cells) > 2
        or len(first_title.cells) > 1
        or header.line > last_title.line + 1
        or first_title.cells[0].startswith("sep=")
    )
    return count if is_set_apart and len(first_row.cells) == len(header.cells) else 0


def _problem(names: list[str], options: ReadOptions) -> str | None:
    """Say why these cannot be the names of the columns, if they cannot."""
    if "" in names:
        return f"column {names.index('') + 1} has no name"
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        return f"{quoted(repeated[0])} appears twice"
    if len(names) == 1 and not options.delimiter and (other := re.search(f"[{_DELIMITERS}]", names[0])):
        return f"it is one column, yet holds {other[0]!r}"
    numbers = [name for name in names if re.fullmatch(r"[-+]?[\d.,]*\d([eE][-+]?\d+)?", name)]
    counting = names == [str(index) for index in range(len(names))] and len(names) > 1
    if options.skip_rows is None and numbers and not counting:
        return f"{numbers[0]} is a number (`skip_rows: 0` says that it is a name)"
    return None
