"""CSV files. A column is a number only if every cell in every file says so."""

import logging
from collections.abc import Collection, Iterator, Mapping
from functools import partial
from typing import BinaryIO, NamedTuple

import pyarrow as pa

from shardmill.arrow.schemas import describe, quoted
from shardmill.arrow.shapes import REFUSALS, arrow_type, first_refused
from shardmill.arrow.values import as_array
from shardmill.errors import DataError
from shardmill.inputs.formats.base import Inference, UntypedFormat
from shardmill.inputs.formats.csv_blocks import Cells, CsvTable
from shardmill.inputs.formats.csv_cells import cell_values, is_number, new_kinds, type_of
from shardmill.spec import Column, ReadOptions

log = logging.getLogger(__name__)

_NUMBERS = {"int", "float", "comma", "1.234", "1,234"}


class _Example(NamedTuple):
    line: int
    cell: str


_Examples = dict[str, _Example]  # for each kind of cell in a column, the first


class CsvFormat(UntypedFormat):
    """A table of delimited text."""

    def inference(self) -> "_CsvInference":
        return _CsvInference(self.options, self.columns)

    def read(self, stream: BinaryIO, name: str, schema: pa.Schema | None) -> Iterator[pa.Table]:
        return CsvTable(stream, name, self.options).map(partial(self._converted_or_explained, name, schema))

    def convert(self, parsed: pa.Table, schema: pa.Schema) -> pa.Table:
        present = set(parsed.column_names)
        columns = [
            self._values(as_array(parsed[field.name]), field)
            if field.name in present
            else pa.nulls(len(parsed), field.type)
            for field in schema
        ]
        return pa.Table.from_arrays(columns, schema=schema)

    def _values(self, cells: pa.Array, field: pa.Field) -> pa.Array:
        is_declared = field.name in self.columns and self.columns[field.name].dtype is not None
        return cell_values(cells, field.type, self.options, may_round=is_declared)

    def _converted_or_explained(self, file: str, schema: pa.Schema, cells: Cells) -> pa.Table:
        try:
            return self.convert(cells.table, schema)
        except REFUSALS:
            row = first_refused(cells.table, partial(self.convert, schema=schema))
            bad_row = cells.table.slice(row, 1)
            position = first_refused(list(schema), lambda fields: self.convert(bad_row, pa.schema(fields)))
            field = schema.field(position)
            raise DataError(
                f"{file}, line {cells.lines()[row]}: column {quoted(field.name)} is {describe(field.type)}, which "
                f"cannot hold {quoted(bad_row[field.name][0].as_py()):.80}. Correct it, add it to `null_markers`, or "
                "declare `string`."
            ) from None


class _CsvInference(Inference):
    def __init__(self, options: ReadOptions, columns: Mapping[str, Column]) -> None:
        self._options = options
        self._declared = {name: _read_type(column.dtype) for name, column in columns.items() if column.dtype}
        self._kinds: dict[str, set[str]] = {}  # by column, in the files before this one

    def add(self, stream: BinaryIO, name: str) -> Iterator[pa.Table]:
        table = CsvTable(stream, name, self._options)
        examples: dict[str, _Examples] = {column: {} for column in table.header.names}

        def classify(cells: Cells) -> tuple[Cells, dict[str, dict[str, int]]]:
            """This runs ahead on other threads, where `examples` may lack some of what earlier blocks have shown."""
            known = {column: list(examples[column]) for column in examples}
            return cells, {
                column: new_kinds(as_array(cells.table[column]), kinds, self._options)
                for column, kinds in known.items()
                if not self._is_settled(column, kinds)
            }

        for cells, found in table.map(classify):
            for column, rows in found.items():
                if not self._is_settled(column, examples[column]):
                    for kind in rows.keys() - examples[column].keys():
                        row = rows[kind]
                        examples[column][kind] = _Example(int(cells.lines()[row]), cells.table[column][row].as_py())
            yield cells.table

        for column, kinds in examples.items():
            if column in self._declared or not kinds.keys() & {"text", "bool"}:
                _check_marks(name, column, kinds, table.header.dialect.delimiter)
            elif "text" in kinds and kinds.keys() & _NUMBERS:
                _warn_of_text_among_numbers(name, column, kinds["text"])
            self._kinds.setdefault(column, set()).update(kinds)

    def schema(self) -> pa.Schema:
        return pa.schema((name, self._declared.get(name) or type_of(kinds)) for name, kinds in self._kinds.items())

    def _is_settled(self, column: str, kinds_in_file: Collection[str]) -> bool:
        """Whether no further cell could change a column's type, or make its numbers doubtful."""
        if column in self._declared:
            return not is_number(self._declared[column])
        return "text" in kinds_in_file or "text" in self._kinds.get(column, ())


def _check_marks(file: str, column: str, kinds: _Examples, delimiter: str) -> None:
    """Semicolons separate fields where commas mark decimals, so only there is 1,5 taken as a number unasked."""
    commas, points = kinds.keys() & {"comma", "1,234"}, kinds.keys() & {"float", "1.234"}
    doubtful = kinds.keys() & {"grouped"}
    if commas and (delimiter != ";" or "comma" not in kinds or points):
        doubtful |= commas
    if delimiter == ";" and points == {"1.234"}:
        doubtful |= points
    if doubtful:
        line, cell = min(kinds[kind] for kind in doubtful)
        raise DataError(
            f"{file}, line {line}: {quoted(cell)} in column {quoted(column)} can be read in more than one way. "
            'Set `decimal` to "," or "." to name the decimal mark, or declare the column as `string`.'
        )


def _warn_of_text_among_numbers(file: str, column: str, text: _Example) -> None:
    if not text.cell.strip().isdigit():  # a code with a leading zero is no surprise
        where = f"{quoted(text.cell):.40} on line {text.line}"
        log.warning("%s: column %s has numbers, but stays text for %s.", file, quoted(column), where)


def _read_type(dtype: str) -> pa.DataType:
    """Floats are narrowed later, where the error is measured; labels and paths of media are text until then."""
    if dtype in ("image", "audio", "label"):
        return pa.string()
    return pa.float64() if dtype.startswith("float") else arrow_type(dtype)
