"""Comparing what a row group decodes to with the rows that it should hold."""

from collections.abc import Iterable

import pyarrow as pa
import pyarrow.parquet as pq

from shardmill.arrow.digests import same_bits
from shardmill.arrow.row_sums import RowHashes
from shardmill.arrow.schemas import conform, quoted
from shardmill.arrow.values import as_array
from shardmill.errors import CheckError
from shardmill.parquet.decoding import decode_rows
from shardmill.parquet.writing.arrow_columns import step_rows
from shardmill.runtime.units import counted


class GroupCheck:
    """Each method raises `CheckError` at a difference of one bit. Several threads may call them at once."""

    def __init__(self, expected: pa.Table, sums_rows: bool) -> None:
        self._expected = expected
        self._hashes = RowHashes(len(expected)) if sums_rows else None

    @property
    def row_sum(self) -> int:
        """Of all that has been decoded, or 0 if that was not asked for."""
        return self._hashes.total() if self._hashes else 0

    def compare_file(self, file: pa.Buffer) -> None:
        """Decode a file that has some of the group's columns, with all their rows."""
        parquet = pq.ParquetFile(file, pre_buffer=False, page_checksum_verification=True)
        names, start = parquet.schema_arrow.names, 0
        expected = self._expected.select(names)
        for decoded in decode_rows(parquet, 0, names, step_rows(expected)):
            found = conform(decoded, expected.schema)
            for name, column in zip(names, found.columns, strict=True):
                self.compare(name, column.chunks, start, start + len(found))
            start += len(found)
        _check_count(names[0], len(expected), start)

    def compare(self, name: str, decoded: Iterable[pa.Array], start: int, stop: int) -> None:
        """Compare some rows of a column with what they decode to."""
        column, row = self._expected[name], start
        for array in decoded:
            if not same_bits(array, as_array(column.slice(row, len(array)))):
                raise mismatch(name, "its values differ")
            if self._hashes:
                self._hashes.add(name, array, row)
            row += len(array)
        _check_count(name, stop - start, row - start)


def _check_count(column: str, expected: int, found: int) -> None:
    if found != expected:
        raise mismatch(column, f"expected {counted(expected, 'row')}, found {found:,}")


def mismatch(column: str, finding: str) -> CheckError:
    return CheckError(f"column {quoted(column)} does not decode to what was encoded: {finding}. Nothing was published.")
