"""Arrow IPC, as a file or as a stream."""

from collections.abc import Iterator
from typing import BinaryIO

import pyarrow as pa

from shardmill.inputs.formats.base import InputFormat, check_columns
from shardmill.inputs.formats.pandas_index import with_index_as_in_frame
from shardmill.parquet.decoding import count_leaves

_FILE_MAGIC = b"ARROW1"  # a stream has none


class ArrowFormat(InputFormat):
    """Arrow IPC, in the batches that it was written in."""

    needs_seeking = True

    def read(self, stream: BinaryIO, name: str, schema: pa.Schema | None) -> Iterator[pa.Table]:
        own_schema, _ = _open(stream)
        check_columns(count_leaves(own_schema))
        return with_index_as_in_frame(_tables(stream), own_schema, lambda: sum(map(len, _tables(stream))), self)


def _open(stream: BinaryIO) -> tuple[pa.Schema, Iterator[pa.RecordBatch]]:
    """Start reading from the beginning."""
    stream.seek(0)
    is_file = stream.read(len(_FILE_MAGIC)) == _FILE_MAGIC
    stream.seek(0)
    if is_file:
        file = pa.ipc.open_file(stream)
        return file.schema, (file.get_batch(index) for index in range(file.num_record_batches))
    batches = pa.ipc.open_stream(stream)
    return batches.schema, batches


def _tables(stream: BinaryIO) -> Iterator[pa.Table]:
    _, batches = _open(stream)
    for batch in batches:
        batch.validate(full=True)  # the format has no checksums, and bad offsets would be followed blindly
        yield pa.Table.from_batches([batch])
