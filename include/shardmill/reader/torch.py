"""Batches as a PyTorch dataset."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch.utils.data import IterableDataset, get_worker_info

from shardmill.reader.batches import Batch, Batches
from shardmill.reader.index import Index
from shardmill.reader.order import Order


def distributed_rank() -> tuple[int, int]:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    return 0, 1


class _TorchBatches(Batches):
    def __next__(self) -> Batch:
        # The loader turns numeric arrays into tensors, and fails on times, which torch has no type for.
        return {name: one.view("int64") if one.dtype.kind in "mM" else one for name, one in super().__next__().items()}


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
