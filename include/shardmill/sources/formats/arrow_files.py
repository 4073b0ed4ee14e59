"""Arrow IPC, as a file or as a stream."""

from collections.abc import Iterator
from typing import BinaryIO

import pyarrow as pa

from shardmill.sources.formats.base import InputFormat

_FILE_MAGIC = b"ARROW1"  # a stream has none


class ArrowFormat(InputFormat):
    """Arrow IPC, in the batches that it was written in."""

    needs_seeking = True

    def read(self, stream: BinaryIO, name: str, schema: pa.Schema | None) -> Iterator[pa.RecordBatch]:
        is_file = stream.read(len(_FILE_MAGIC)) == _FILE_MAGIC
        stream.seek(0)
        if is_file:
            file = pa.ipc.open_file(stream)
            batches = (file.get_batch(index) for index in range(file.num_record_batches))
        else:
            batches = pa.ipc.open_stream(stream)
        for batch in batches:
            batch.validate(full=True)  # the format has no checksums, and bad offsets would be followed blindly
            yield batch
