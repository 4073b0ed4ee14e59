"""Batches as a PyTorch dataset."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterableDataset, get_worker_info

from shardmill.reader.arrays import Array
from shardmill.reader.batches import Batches
from shardmill.reader.index import Index
from shardmill.reader.order import Order
from shardmill.tables.schemas import BFLOAT16, DTYPE


def distributed_rank() -> tuple[int, int]:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    return 0, 1


class _TorchBatches(Batches):
    def __next__(self) -> dict[str, Any]:
        batch = super().__next__()
        return {name: _for_loader(values, name in self._bfloat16_columns) for name, values in batch.items()}

    @cached_property
    def _bfloat16_columns(self) -> set[str]:
        return {field.name for field in self._index.schema if (field.metadata or {}).get(DTYPE) == BFLOAT16}


def _for_loader(values: Array, is_bfloat16: bool) -> Any:
    """The loader turns numeric arrays into tensors, and fails on times, which torch has no type for."""
    if values.dtype.kind in "mM":
        return values.view("int64")
    return _as_bfloat16(values) if is_bfloat16 else values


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

    def __init__(
        self,
        index: Index,
        order: Order,
        batch_size: int,
        columns: Sequence[str] | None,
        drop_last: bool,
        prefetch: int,
    ) -> None:
        self._index, self._order = index, order
        self._settings = (batch_size, columns, drop_last, prefetch)
        self._epoch = torch.tensor(0).share_memory_()  # persistent workers hold a copy of everything else
        self._length = len(Batches(index, order, *self._settings))

    def set_epoch(self, epoch: int) -> None:
        self._epoch.fill_(epoch)

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Batches:
        worker = (info.id, info.num_workers) if (info := get_worker_info()) else (0, 1)
        return _TorchBatches(self._index, replace(self._order, epoch=int(self._epoch)), *self._settings, worker)
