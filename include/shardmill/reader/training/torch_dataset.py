"""Batches as a PyTorch dataset."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from pyarrow import types
from torch.utils.data import IterableDataset, get_worker_info

from shardmill.arrow.schemas import BFLOAT16, DTYPE, tensor_parts
from shardmill.errors import SpecError
from shardmill.reader.buffer import Array, Batch
from shardmill.reader.training import states
from shardmill.reader.training.epoch import Batches
from shardmill.reader.training.sharding import Segment, left_after
from shardmill.reader.training.states import EpochOptions


def distributed_rank() -> tuple[int, int]:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    return 0, 1


@dataclass(frozen=True)
class _ForLoader:
    """A transform around the user's own, after which a column is the same kind of object in every batch.

    The loader turns numeric arrays into tensors, and leaves masked arrays alone.
    """

    transform: Callable[[Batch], Any] | None
    masked: set[str]
    bfloat16: set[str]

    @classmethod
    def of(cls, options: EpochOptions) -> "_ForLoader":
        index = options.rows.index
        schema = index.select(options.columns)
        maskable = {field.name for field in schema if _is_masked_where_null(field.type)}
        bfloat16 = {field.name for field in schema if (field.metadata or {}).get(DTYPE) == BFLOAT16}
        return cls(options.transform, maskable and maskable & index.nullable_columns(), bfloat16)

    def __call__(self, batch: Any) -> Any:
        batch = batch | {name: np.ma.MaskedArray(batch[name], np.ma.getmaskarray(batch[name])) for name in self.masked}
        if self.transform:
            batch = self.transform(batch)
        if not isinstance(batch, dict):
            return batch
        return {name: self._converted(name, values) for name, values in batch.items()}

    def _converted(self, name: str, values: Any) -> Any:
        if not isinstance(values, np.ndarray):
            return values
        if values.dtype.kind in "mM":  # torch has no type for times
            return values.view("int64")
        return _as_bfloat16(values) if name in self.bfloat16 else values


def _is_masked_where_null(kind: pa.DataType) -> bool:
    leaf, _ = tensor_parts(kind)
    is_number = types.is_integer(leaf) or types.is_floating(leaf) or types.is_boolean(leaf)
    return bool(types.is_fixed_size_list(kind) or (is_number and not types.is_nested(kind)))


def _as_bfloat16(values: Array | None) -> Any:
    """Return float32 values as a bfloat16 tensor, and ragged rows as a list of them. Masked ones stay as they are."""
    if values is None or isinstance(values, np.ma.MaskedArray):
        return values
    if values.dtype == object:
        return [_as_bfloat16(row) for row in values]
    if values.dtype != np.float32:
        return values
    bits = values.view(np.uint32)
    if bits.astype(np.uint16).any():  # another program has changed the values and kept the mark
        return values
    return torch.from_numpy((bits >> 16).astype(np.int16)).view(torch.bfloat16)  # a cast would change a NaN's bits


class TorchDataset(IterableDataset):  # type: ignore[misc]
    """Yields whole batches: use it with `DataLoader(dataset, batch_size=None, num_workers=...)`."""

    def __init__(self, options: EpochOptions) -> None:
        self._options = replace(options, transform=_ForLoader.of(options))
        # The epoch of a saved state, and how far it had come.
        self._resumed: tuple[EpochOptions, list[Segment]] | None = None
        # Workers hold a copy of everything else. They read the first of these, and write the second.
        self._epoch = torch.tensor(0).share_memory_()
        self._workers = torch.tensor(1).share_memory_()

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        self.__dict__.update(attributes)
        self._epoch.share_memory_()  # pickling makes private copies, unless torch does it for a worker
        self._workers.share_memory_()

    def set_epoch(self, epoch: int) -> None:
        self._epoch.fill_(epoch)

    @property
    def epoch(self) -> int:
        """The one that was last set, or that of the state that was resumed."""
        return int(self._epoch)

    def state_after(self, steps: int) -> dict[str, Any]:
        """Return the state, as plain JSON values, after the loader has given so many batches in its present pass.

        Only the training loop knows that number, since workers run ahead of it. Any rank's state serves for all.
        """
        if not isinstance(steps, int) or steps < 0:
            raise SpecError(f"`steps` is the number of batches that have been used, found {steps!r}.")
        options = self._current(int(self._workers))
        done = options.done + steps * options.sharding.batch_size
        return states.state_of(replace(options, done=done), done)

    def resume(self, state: states.State) -> None:
        """Set the epoch to the state's, and make it hold only the rows not yet seen. Call this before workers start.

        The numbers of ranks and workers and the batch size may differ from the state's. If not, the order is the same.
        """
        if "worker" in state or "stages" not in state:
            raise SpecError("`resume` takes a state from `state_after`, or from the `state_dict` of `batches`.")
        options = states.rows_and_order(state, self._options)
        self._resumed = options, states.segments_in(state)
        self.set_epoch(options.order.epoch)
        self._workers.fill_(self._resumed[1][-1].sharding.workers)

    def __len__(self) -> int:
        options = self._current(int(self._workers))
        left = left_after(options.earlier, options.rows.count, options.order)
        inputs = options.sharding.rank_inputs(len(left), options.rank)
        return math.ceil(len(inputs[options.done :]) / options.sharding.batch_size)

    def __iter__(self) -> Batches:
        info = get_worker_info()
        worker, workers = (info.id, info.num_workers) if info else (0, 1)
        self._workers.fill_(workers)
        return Batches(self._current(workers), worker)

    def _current(self, workers: int) -> EpochOptions:
        if self._resumed and self._resumed[0].order.epoch == self.epoch:
            options, segments = self._resumed
        else:
            options = replace(self._options, order=replace(self._options.order, epoch=self.epoch))
            segments = list(options.segments)
        return replace(options, sharding=replace(options.sharding, workers=workers)).after(segments)
