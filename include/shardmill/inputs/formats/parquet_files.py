"""Parquet files, a row group at a time."""

from collections import defaultdict
from collections.abc import Iterator
from typing import BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq

from shardmill.arrow.schemas import quoted
from shardmill.errors import DataError
from shardmill.inputs.formats.base import InputFormat, check_columns, check_row_bytes
from shardmill.inputs.formats.pandas_index import with_index_as_in_frame
from shardmill.parquet.decoding import decode_group, least_row_bytes
from shardmill.parquet.int96 import Fit, Int96Columns, TimeUnit
from shardmill.runtime.caching import cached_property

_BATCH_BYTES = 16_000_000


class ParquetFormat(InputFormat):
    """Any Parquet file. Page checksums are verified where it has them."""

    needs_seeking = True

    def read(self, stream: BinaryIO, name: str, schema: pa.Schema | None) -> Iterator[pa.Table]:
        file = _open(stream)
        check_columns(file.metadata.num_columns)
        for group in range(file.num_row_groups):
            check_row_bytes(least_row_bytes(file.metadata.row_group(group)))
        tables = self._tables(stream, file, name, schema)
        return with_index_as_in_frame(tables, file.schema_arrow, lambda: int(file.metadata.num_rows), self)

    def _tables(
        self, stream: BinaryIO, file: pq.ParquetFile, name: str, common_schema: pa.Schema | None
    ) -> Iterator[pa.Table]:
        int96 = Int96Columns(file)
        fits = _fits(stream, int96)
        units = {column: self._unit(int96, column, fit, name, common_schema) for column, fit in fits.items()}
        # Where all are to be nanoseconds, pyarrow's own conversion will do.
        if "us" in units.values():
            file = _open(stream, int96.raw_metadata)
        else:
            units = {}
        for table in _decoded(file, file.schema_arrow.names):
            for column, unit in units.items():
                table = int96.converted(table, column, unit)
            yield table

    def _unit(self, int96: Int96Columns, column: str, fit: Fit, file: str, common_schema: pa.Schema | None) -> TimeUnit:
        """Choose the unit of a column with INT96 timestamps: the one that other rows have, or the finest that fits."""
        new_name = self.options.rename.get(column, column)
        known_type = self.type_in_dataset(column)
        if common_schema is not None and new_name in common_schema.names:
            known_type = common_schema.field(new_name).type
        known_unit = int96.unit_in(column, known_type)

        if known_unit == "us" and fit.microseconds and fit.nanoseconds:
            return "us"
        if known_unit == "ns" and not self.declares(column):
            if not fit.nanoseconds:
                raise DataError(
                    f"{file}: column {quoted(new_name)} has times outside the years 1677 to 2262, which the dataset "
                    "cannot hold, since it has that column in nanoseconds. Declare it as `timestamp[us]` "
                    "under `columns`, and push all the files to a new dataset or, if it has only one partition, "
                    "replace that with --partition and --replace."
                )
            return "ns"
        if not self.declares(column):
            fit &= self._fits_of_all_files[column]
        return "ns" if fit.nanoseconds else fit.unit(file, column)

    @cached_property
    def _fits_of_all_files(self) -> defaultdict[str, Fit]:
        """One file with the year 9999 decides the unit for all that are read with it."""
        fits: defaultdict[str, Fit] = defaultdict(Fit)
        for open_file in self.all_files:
            with open_file() as stream:
                for column, fit in _fits(stream, Int96Columns(_open(stream))).items():
                    fits[column] &= fit
        return fits


def _open(stream: BinaryIO, metadata: pq.FileMetaData | None = None) -> pq.ParquetFile:
    return pq.ParquetFile(
        stream, metadata=metadata, pre_buffer=False, buffer_size=1 << 20, page_checksum_verification=True
    )


def _decoded(file: pq.ParquetFile, columns: list[str]) -> Iterator[pa.Table]:
    for group in range(file.num_row_groups):
        yield from decode_group(file, group, columns, _BATCH_BYTES, threads=True)


def _fits(stream: BinaryIO, int96: Int96Columns) -> dict[str, Fit]:
    """Read a file's INT96 columns, to learn which units hold each."""
    if not int96.names:
        return {}
    return int96.fits(_decoded(_open(stream, int96.raw_metadata), int96.names))
