"""Parquet files, a row group at a time."""

from collections.abc import Iterator
from typing import BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq

from shardmill.parquet.decoding import decode_group
from shardmill.sources.formats.base import InputFormat


class ParquetFormat(InputFormat):
    """Any Parquet file. Page checksums are verified where it has them."""

    needs_seeking = True

    def read(self, stream: BinaryIO, name: str, schema: pa.Schema | None) -> Iterator[pa.Table]:
        file = pq.ParquetFile(stream, pre_buffer=False, buffer_size=1 << 20, page_checksum_verification=True)
        for group in range(file.num_row_groups):
            yield from decode_group(file, group, file.schema_arrow.names)
