"""CSV files, in the types that are declared, or that the dataset has, or else that their cells suggest."""

from collections.abc import Iterable, Iterator
from functools import partial
from typing import BinaryIO

import pyarrow as pa

from shardmill.arrow.shapes import REFUSALS, arrow_type, first_refused
from shardmill.arrow.values import as_array
from shardmill.errors import DataError
from shardmill.inputs.formats.base import UntypedFormat
from shardmill.inputs.formats.csv_blocks import Cells, CsvTable
from shardmill.inputs.formats.csv_cells import cell_values
from shardmill.inputs.formats.csv_footer import FOOTER_ADVICE, TotalsCheck
from shardmill.inputs.formats.csv_inference import CsvInference
from shardmill.inputs.formats.exact_types import is_number, is_spelled_out, misfit_error


class CsvFormat(UntypedFormat):
    """A table of delimited text."""

    def inference(self) -> CsvInference:
        declared = {name: _read_type(column.dtype) for name, column in self.columns.items() if column.dtype}
        return CsvInference(self.options, declared, self._cell_type_in_dataset)

    def read(self, stream: BinaryIO, name: str, schema: pa.Schema | None) -> Iterator[pa.Table]:
        totals, last = TotalsCheck(), None
        convert = partial(self._converted_or_explained, name, schema)
        for cells, table in CsvTable(stream, name, self.options).map(lambda cells: (cells, convert(cells))):
            totals.add(table)
            last = cells if len(table) else last
            yield table
        if last and self._is_doubtful(totals):
            raise DataError(
                f"{name}, line {last.lines()[-1]}: this last row holds the sums of the rows above it, and so may be "
                "no data.",
                f"{FOOTER_ADVICE} If it is data, set that to 0.",
            )

    def convert_file(self, parsed: Iterable[pa.Table], schema: pa.Schema) -> Iterator[pa.Table]:
        totals = TotalsCheck()
        for table in super().convert_file(parsed, schema):
            totals.add(table)
            yield table
        if self._is_doubtful(totals):
            raise ValueError("its last row holds totals")

    def convert(self, parsed: pa.Table, schema: pa.Schema) -> pa.Table:
        present = set(parsed.column_names)
        columns = [
            cell_values(as_array(parsed[field.name]), field.type, self.options, may_round=self.declares(field.name))
            if field.name in present
            else pa.nulls(len(parsed), field.type)
            for field in schema
        ]
        return pa.Table.from_arrays(columns, schema=schema)

    def _is_doubtful(self, totals: TotalsCheck) -> bool:
        """A footer may have more lines than the user has counted, but only a word such as Total can show that."""
        return self.options.skip_footer != 0 and totals.ends_in_totals(only_if_named=bool(self.options.skip_footer))

    def _cell_type_in_dataset(self, column: str) -> pa.DataType | None:
        """Return the type that the dataset has for a column, if a cell can spell its values."""
        kind = self.type_in_dataset(column)
        if kind is None or kind in (pa.string(), pa.bool_()) or is_number(kind) or is_spelled_out(kind):
            return kind
        return None

    def _converted_or_explained(self, file: str, schema: pa.Schema, cells: Cells) -> pa.Table:
        try:
            return self.convert(cells.table, schema)
        except REFUSALS:
            row = first_refused(cells.table, partial(self.convert, schema=schema))
            bad_row = cells.table.slice(row, 1)
            position = first_refused(list(schema), lambda fields: self.convert(bad_row, pa.schema(fields)))
            name, kind = schema.names[position], schema.types[position]
            is_the_datasets = not self.declares(name) and self.type_in_dataset(name) == kind
            where = f"{file}, line {cells.lines()[row]}"
            raise misfit_error(where, name, kind, bad_row[name][0].as_py(), is_the_datasets) from None


def _read_type(dtype: str) -> pa.DataType:
    """Floats are narrowed later, where the error is measured; labels and paths of media are text until then."""
    if dtype in ("image", "audio", "label"):
        return pa.string()
    return pa.float64() if dtype.startswith("float") else arrow_type(dtype)
