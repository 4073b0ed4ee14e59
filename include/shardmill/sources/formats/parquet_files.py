"""Parquet files, a row group at a time."""

from collections.abc import Iterator
from typing import IO

import pyarrow as pa
import pyarrow.parquet as pq

from shardmill.parquet.decoding import decode_group


def read(stream: IO[bytes]) -> Iterator[pa.Table]:
    file = pq.ParquetFile(stream, pre_buffer=False, buffer_size=1 << 20, page_checksum_verification=True)
    for group in range(file.num_row_groups):
        yield from decode_group(file, group, file.schema_arrow.names)
