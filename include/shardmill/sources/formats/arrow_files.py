"""Arrow IPC, as a file or as a stream."""

from collections.abc import Iterator
from typing import IO

import pyarrow as pa


def read(stream: IO[bytes]) -> Iterator[pa.RecordBatch]:
    is_file = stream.read(6) == b"ARROW1"
    stream.seek(0)
    reader = pa.ipc.open_file(stream) if is_file else pa.ipc.open_stream(stream)
    for batch in map(reader.get_batch, range(reader.num_record_batches)) if is_file else reader:
        batch.validate(full=True)  # the format has no checksums, and bad offsets would be followed blindly
        yield batch
