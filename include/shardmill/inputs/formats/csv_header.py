"""The top of a table as people save it: its delimiter, any titles, and its header."""

import codecs
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain

import numpy as np

from shardmill.arrow.schemas import quoted
from shardmill.arrow.values import Sizes
from shardmill.errors import DataError
from shardmill.inputs.file_names import extension_of
from shardmill.inputs.formats.base import LimitError, check_columns
from shardmill.inputs.formats.csv_rows import Dialect, RowShapes, parse_cells, whole_rows
from shardmill.inputs.formats.lines import Block, join_blocks, take_blocks
from shardmill.names import MAX_COLUMNS
from shardmill.runtime.units import human_size
from shardmill.spec import ReadOptions

_DELIMITERS = "\t,|;"  # of two that fit equally well, the first is taken
_MAX_TITLE_ROWS = 10
_SAMPLE_LINES = 200
_SAMPLE_BYTES = 4_000_000
_NUMBER = r"[-+]?[\d.,]*\d([eE][-+]?\d+)?"
_ADVICE = "Set `skip_rows` to the number of lines above the header, `names` if there is none, or `delimiter`."


@dataclass(frozen=True)
class Header:
    """What the top of a table says about the rows below it."""

    dialect: Dialect
    names: list[str]
    line: int = 0  # unless the file has none


def read_header(blocks: Iterator[Block], file: str, options: ReadOptions) -> tuple[Header, Iterator[Block]]:
    """Return the header, and the blocks below it."""
    blocks = _from_line(blocks, 1 + (options.skip_rows or 0))
    top = take_blocks(blocks, _SAMPLE_BYTES)
    sample = _sample(top)
    dialect = _dialect(sample, file, options)
    blocks = map(dialect.with_mark, chain(top, blocks))
    if options.names:
        check_columns(len(options.names))
        return Header(dialect, list(options.names)), blocks

    rows = RowShapes.of(dialect.without_padding(dialect.with_mark(sample)), dialect)
    filled = np.flatnonzero(rows.filled)
    if not len(filled):
        if any(block.data.strip(f" \t\r\n{dialect.mark}".encode()) for block in blocks):
            raise DataError(f"{file}: its first {sample.line_count} lines are empty.", _ADVICE)
        return Header(dialect, []), iter(())
    row = filled[0] if options.skip_rows is not None else _header_below_titles(rows, dialect, file)
    line = int(rows.lines[row])
    check_columns(rows.widths[row])
    header = Block.of(rows.texts[row], line)
    if len(header.data) >= _SAMPLE_BYTES:
        raise LimitError(f"its header is longer than the limit of {human_size(_SAMPLE_BYTES)}.")
    (header,) = whole_rows(iter([header]), dialect, file)
    names = _cells(header.data, dialect)[: rows.filled[row]]
    if len(names) > 1 and not names[0]:
        names[0] = "index"  # as pandas and R write theirs
    if problem := _problem(names, options):
        raise DataError(f"{file}, line {line}: this does not look like the header: {problem}.", _ADVICE)
    return Header(dialect, names, line), _from_line(blocks, header.next_line)


def _from_line(blocks: Iterator[Block], line: int) -> Iterator[Block]:
    for block in blocks:
        if block.next_line > line:
            yield block.from_line(line) if block.first_line < line else block


def _sample(top: list[Block]) -> Block:
    """Return the first lines, as far as a sample has room for them."""
    if not top:
        return Block(b"", 1, 0)
    lines = join_blocks(top).data[: 2 * _SAMPLE_BYTES].splitlines(keepends=True)[:_SAMPLE_LINES]
    text = codecs.getincrementaldecoder("utf-8")().decode(b"".join(lines))  # it may end within a character
    return Block.of(text.encode(), top[0].first_line)


def _cells(row: bytes, dialect: Dialect) -> list[str]:
    return [column[0].as_py().strip() for column in parse_cells(row, dialect)]


def _dialect(sample: Block, file: str, options: ReadOptions) -> Dialect:
    is_quoted = options.quoted is not False
    delimiter = options.delimiter or _likeliest_delimiter(sample, is_quoted)
    if delimiter is None:
        delimiter = "\t" if extension_of(file) == "tsv" else ","
    first_line = sample.data.decode().lstrip().partition("\n")[0]
    _, *later_cells = first_line.split(delimiter, MAX_COLUMNS)
    is_padded = bool(later_cells) and all(cell.startswith(" ") for cell in later_cells)
    return Dialect(delimiter, is_quoted, is_padded)


def _likeliest_delimiter(sample: Block, is_quoted: bool) -> str | None:
    """Return the mark that gives most rows the width of the header, and of two such marks the one that gives more."""
    dialects = [Dialect(mark, is_quoted, padded=True) for mark in _DELIMITERS if mark.encode() in sample.data]
    fits = {one.delimiter: fit for one in dialects if (fit := _fit(RowShapes.of(one.without_padding(sample), one)))}
    return max(fits, key=lambda mark: fits[mark], default=None)


def _fit(rows: RowShapes) -> tuple[int, int] | None:
    """Return how many rows have the header's width, and that width; None if this is not the table's delimiter."""
    titles, table = _titles_and_table(rows)
    if not len(table) or rows.widths[table[0]] < 2:
        return None
    width = int(rows.filled[table[0]])
    regular_rows = int(rows.fit(width)[table].sum())
    if len(titles) and 2 * regular_rows <= len(table):  # one column of text, with this mark here and there
        return None
    return regular_rows, width


def _titles_and_table(rows: RowShapes) -> tuple[Sizes, Sizes]:
    """Return the positions of the rows that have only a first cell above wider ones, and of those from there on."""
    filled = np.flatnonzero(rows.filled)
    count = next(iter(np.flatnonzero(rows.filled[filled[: _MAX_TITLE_ROWS + 1]] > 1)), 0)
    return filled[:count], filled[count:]


def _header_below_titles(rows: RowShapes, dialect: Dialect, file: str) -> int:
    """Return the position of the header. Something must set it, or the titles, apart from the rows."""
    titles, table = _titles_and_table(rows)
    if not len(titles):
        return int(table[0])
    header, body = int(table[0]), table[1:][rows.fit(rows.filled[table[0]])[table[1:]]]
    if len(table) == 1 or rows.widths[table[1]] != rows.widths[header]:
        return int(titles[0])
    is_title_apart = (
        rows.widths[titles[0]] > 1 or header > titles[-1] + 1 or rows.texts[titles[0]].startswith((b"sep=", b"#"))
    )
    if is_title_apart or _names_stand_out([_cells(rows.texts[row], dialect) for row in (header, *body[:5])]):
        return header
    raise DataError(
        f"{file}, line {rows.lines[titles[0]]}: this may be a title, or the header of one column whose cells hold "
        f"{dialect.delimiter!r}.",
        f"If it is a title, set `skip_rows` to {rows.lines[header] - 1}. Otherwise set `delimiter` to a character "
        "that the file does not have.",
    )


def _names_stand_out(rows: list[list[str]]) -> bool:
    """Whether some column has a word in the first row, and numbers, dates or the like in most of the others."""

    def likeness_to_number(cell: str) -> int:
        return (
            2 if re.fullmatch(f"{_NUMBER}|(?i:true|false)", cell) else bool(re.match(r"[^\s\d]*\d\S*( \d\S*)?$", cell))
        )

    return any(
        2 * sum(likeness_to_number(cell) > likeness_to_number(name) for cell in cells) > len(cells)
        for name, *cells in zip(*rows, strict=False)
    )


def _problem(names: list[str], options: ReadOptions) -> str | None:
    """Say why these cannot be the names of the columns, if they cannot."""
    if "" in names:
        return f"column {names.index('') + 1} has no name"
    if "\0" in names[0]:
        return "it has zero bytes, as UTF-16 does unless `encoding` says so"
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        return f"{quoted(repeated[0])} appears twice"
    if len(names) == 1 and not options.delimiter and (other := re.search(f"[{_DELIMITERS}]", names[0])):
        return f"it is one column, yet holds {other[0]!r}"
    numbers = [name for name in names if re.fullmatch(_NUMBER, name)]
    counting = names == [str(index) for index in range(len(names))] and len(names) > 1
    if options.skip_rows is None and numbers and not counting:
        return f"{numbers[0]} is a number (`skip_rows: 0` says that it is a name)"
    return None
