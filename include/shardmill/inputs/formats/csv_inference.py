"""The types of a table's columns. A column is a number only if every cell in every file says so."""

import shlex
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import BinaryIO, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from shardmill.arrow.schemas import quoted
from shardmill.arrow.values import as_array
from shardmill.errors import DataError
from shardmill.inputs.formats.base import Inference
from shardmill.inputs.formats.csv_blocks import Cells, CsvTable
from shardmill.inputs.formats.csv_cells import CODES, FRACTIONS, NUMBERS, WORDS, Sighting, new_kinds, type_of
from shardmill.inputs.formats.csv_footer import FOOTER_ADVICE, names_a_total
from shardmill.inputs.formats.exact_types import is_number, misfit_error
from shardmill.spec import ReadOptions

# Once a column has shown this much text, and no stray word among numbers, it is looked at no more.
_WORDS_OF_TEXT = 100
_CELLS_OF_TEXT = 10_000
_FREQUENT_SHARE = 0.005
_FEW_ROWS = 10  # among which even one cell is frequent


class _Example(NamedTuple):
    file: str
    line: int
    cell: str

    @property
    def where(self) -> str:
        return f"{self.file}, line {self.line}"


_Examples = dict[str, _Example]  # for each kind of cell in a column, the first


@dataclass
class _Survey:
    """What one column has shown in all the files so far."""

    examples: _Examples = field(default_factory=dict)
    cells: Counter[str] = field(default_factory=Counter)  # by kind
    different: Counter[str] = field(default_factory=Counter)
    is_text: bool = False  # whatever may follow

    def count(self, sightings: Mapping[str, Sighting]) -> None:
        for kind, sighting in sightings.items():
            self.cells[kind] += sighting.cells
            self.different[kind] += sighting.different
        has_much_text = self.different["text"] >= _WORDS_OF_TEXT or self.cells["text"] >= _CELLS_OF_TEXT
        self.is_text = self._holds_codes or (has_much_text and self.stray_word is None)

    @property
    def _holds_codes(self) -> bool:
        return not CODES.isdisjoint(self.examples) and FRACTIONS.isdisjoint(self.examples)

    @property
    def stray_word(self) -> _Example | None:
        """The first word, if numbers outweigh the words: by their cells, or where one word fills many, by values."""
        words = [example for kind, example in self.examples.items() if kind in WORDS | CODES]
        if not words or self._holds_codes:
            return None
        return words[0] if _lead_of_numbers(self.cells) >= 0 or _lead_of_numbers(self.different) > 0 else None


def _lead_of_numbers(counts: Counter[str]) -> int:
    return sum(counts[kind] for kind in NUMBERS) - sum(counts[kind] for kind in WORDS | CODES)


class CsvInference(Inference):
    def __init__(
        self,
        options: ReadOptions,
        declared: Mapping[str, pa.DataType],
        type_in_dataset: Callable[[str], pa.DataType | None],
    ) -> None:
        self._options = options
        self._declared = declared
        self._type_in_dataset = type_in_dataset
        self._surveys: dict[str, _Survey] = defaultdict(_Survey)

    def add(self, stream: BinaryIO, name: str) -> Iterator[pa.Table]:
        table = CsvTable(stream, name, self._options)
        examples: dict[str, _Examples] = {column: {} for column in table.header.names}
        given = {column: self._given_type(column) for column in examples}
        surveys = {column: self._surveys[column] for column in examples}

        def is_settled(column: str) -> bool:
            """Whether no further cell could change a column's type, or make its numbers doubtful."""
            return surveys[column].is_text if given[column] is None else not is_number(given[column])

        def classify(cells: Cells) -> tuple[Cells, dict[str, dict[str, Sighting]]]:
            """This runs ahead on other threads, where `examples` may lack some of what earlier blocks have shown."""
            known = {column: list(examples[column]) for column in examples if not is_settled(column)}
            return cells, {
                column: new_kinds(as_array(cells.table[column]), kinds, self._options)
                for column, kinds in known.items()
            }

        for number, (cells, found) in enumerate(table.map(classify)):
            if number == 0 and self._options.skip_rows is None and not self._options.names:
                _check_header_is_no_row(name, table.header.line, cells, [one for one in given if given[one] is None])
            for column, sightings in found.items():
                if is_settled(column):
                    continue
                for kind, (row, *_) in sorted(sightings.items(), key=lambda pair: pair[1].row):
                    if kind not in examples[column]:
                        example = _Example(name, int(cells.lines()[row]), cells.table[column][row].as_py())
                        examples[column][kind] = example
                        surveys[column].examples.setdefault(kind, example)
                # Of any other block, the threads' timing decides how much has been counted.
                if given[column] is None and (number == 0 or not (WORDS | CODES).isdisjoint(sightings)):
                    surveys[column].count(sightings)
            yield cells.table

        for column, kinds in examples.items():
            self._check_numbers(column, given[column], kinds, table.header.dialect.delimiter)

    def schema(self) -> pa.Schema:
        for column, survey in self._surveys.items():
            if self._given_type(column) is None and not survey.is_text and (word := survey.stray_word):
                raise DataError(
                    f"{word.where}: column {quoted(column)} holds numbers, but this cell is {quoted(word.cell):.80}.",
                    _with_footer_advice(
                        word,
                        "Correct it, or add it to `null_markers` (--null-markers) if it means missing. If the column "
                        f"is text, declare it as `string` (--column {shlex.quote(f'{column}=string')}).",
                    ),
                )
        return pa.schema(
            (name, self._given_type(name) or type_of(set(survey.examples))) for name, survey in self._surveys.items()
        )

    def _given_type(self, column: str) -> pa.DataType | None:
        return self._declared.get(column) or self._type_in_dataset(column)

    def _check_numbers(self, column: str, given: pa.DataType | None, kinds: _Examples, delimiter: str) -> None:
        if given is not None and column not in self._declared:
            # Arrow would read 007 and 0x7 as 7.
            for kind in (kind for kind in kinds if kind in {*WORDS, "code"}):
                error = misfit_error(kinds[kind].where, column, given, kinds[kind].cell, is_the_datasets=True)
                raise DataError(error.finding, _with_footer_advice(kinds[kind], error.advice))
        if given is not None or (WORDS | CODES).isdisjoint(kinds):
            _check_marks(column, kinds, delimiter, is_whole=given is not None and types.is_integer(given))


def _with_footer_advice(word: _Example, advice: str) -> str:
    return f"{FOOTER_ADVICE} {advice}" if names_a_total(word.cell) else advice


def _check_header_is_no_row(file: str, line: int, cells: Cells, columns: Collection[str]) -> None:
    """In a table of texts and labels that has no header, the first row's label comes again and again."""
    rows = len(cells.table)
    least = max(1 if rows <= _FEW_ROWS else 2, rows * _FREQUENT_SHARE)
    for column in columns:
        if (count := as_array(pc.equal(cells.table[column], column)).true_count) >= least:
            raise DataError(
                f"{file}, line {line}: this may be a row and not the header, since {quoted(column):.80} is also in "
                f"{count:,} of the {rows:,} cells below it.",
                f"If the table has no header, set `names` (--names). If this is its header, set `skip_rows` to "
                f"{line - 1} (--skip-rows {line - 1}), and remove any copy of it from among the rows.",
            )


def _check_marks(column: str, kinds: _Examples, delimiter: str, is_whole: bool) -> None:
    """Semicolons separate fields where commas mark decimals, so only there is 1,5 taken as a number unasked."""
    commas, points = kinds.keys() & {"comma", "1,234"}, kinds.keys() & {"float", "1.234"}
    doubtful = kinds.keys() & {"grouped"}
    if commas and (delimiter != ";" or "comma" not in kinds or points):
        doubtful |= commas
    if (delimiter == ";" or is_whole) and points == {"1.234"}:
        doubtful |= points
    if doubtful:
        example = min(kinds[kind] for kind in doubtful)
        raise DataError(
            f"{example.where}: {quoted(example.cell)} in column {quoted(column)} can be read in more than one way. "
            'Set `decimal` to "," or "." to name the decimal mark, or declare the column as `string`.'
        )
