"""Random access: rows by their numbers, from just the pieces that hold them."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from shardmill.errors import SpecError
from shardmill.reader.arrays import Batch, to_numpy
from shardmill.reader.buffer import Output
from shardmill.reader.index import Index
from shardmill.reader.training.deliveries import Delivery
from shardmill.reader.training.positions import Indices

_THREADS = 8


def take(index: Index, schema: pa.Schema, given: Any) -> Batch:
    indices = _checked(given, index.num_rows)
    if not len(indices):
        return {field.name: to_numpy(pa.nulls(0, field.type))[0] for field in schema}
    distinct, repeats = np.unique(indices, return_inverse=True)
    output = Output(index, schema, len(distinct), batch_size=len(distinct), slab_rows=len(distinct))
    (batch,) = output.batches(_deliveries(index, distinct), _THREADS, ahead=_THREADS)
    return {name: values[repeats] for name, values in batch.items()}


def _checked(given: Any, total: int) -> Indices:
    indices = np.asarray(given)
    if indices.ndim != 1 or (len(indices) and indices.dtype.kind not in "iu"):
        raise SpecError(f"`take` needs a list of row numbers, such as [3, 0], found {given!r:.80}.")
    if len(outside := indices[(indices >= total) | (indices < -total)]):
        raise SpecError(f"there is no row {outside[0]}: the dataset has {total:,}.")
    return indices.astype(np.intp) % max(1, total)


def _deliveries(index: Index, indices: Indices) -> Iterator[Delivery]:
    done = 0
    while done < len(indices):
        group, first = index.group_at(int(indices[done]))
        piece = next(piece for piece in group.pieces if indices[done] - first < piece.stop)
        stop = int(np.searchsorted(indices, first + piece.stop))
        yield Delivery(group, indices[done:stop] - first, np.arange(done, stop), filled=0)
        done = stop
