"""The order of an epoch, and one reader's share of it. It is arithmetic on row counts: no data is read."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from shardmill.reader.index import RowGroup

Remainder = Literal["drop", "repeat", "uneven"]
Indices = NDArray[np.intp]
SHUFFLED_TOGETHER = 4  # row groups, drawn from anywhere in the dataset, whose rows are mixed


@dataclass(frozen=True)
class Order:
    shuffle: bool
    seed: int
    epoch: int
    rank: int
    world_size: int
    remainder: Remainder

    def permutation(self, count: int, *purpose: int) -> Indices:
        if not self.shuffle:
            return np.arange(count)
        # numpy promises to keep a bit generator's raw stream, but not its shuffles; saved states depend on this order.
        return np.argsort(np.random.PCG64([self.seed, self.epoch, *purpose]).random_raw(count), kind="stable")

    def share(self, total: int) -> range:
        """Positions in the epoch. With `repeat` they may run past the end, and wrap around."""
        if self.remainder == "uneven":
            return range(total * self.rank // self.world_size, total * (self.rank + 1) // self.world_size)
        each = total // self.world_size if self.remainder == "drop" else -(-total // self.world_size)
        return range(each * self.rank, each * (self.rank + 1))


@dataclass(frozen=True)
class Stretch:
    """Consecutive positions of the epoch that fall in one row group."""

    group: RowGroup
    position: int
    within: range


def windows(groups: Sequence[RowGroup], order: Order, share: range) -> Iterator[list[Stretch]]:
    """The share in pieces, each of which is read as a whole and has its rows permuted."""
    groups = [groups[number] for number in order.permutation(len(groups), 0)]
    ends = np.cumsum([group.rows for group in groups])
    window: list[Stretch] = []
    position = share.start
    while position < share.stop:
        number = int(np.searchsorted(ends, position % ends[-1], side="right"))
        first = int(position % ends[-1] - ends[number]) + groups[number].rows
        rows = min(groups[number].rows - first, share.stop - position)
        window.append(Stretch(groups[number], position, range(first, first + rows)))
        position += rows
        if len(window) == (SHUFFLED_TOGETHER if order.shuffle else 1) or position == share.stop:
            yield window
            window = []


def chosen_rows(stretch: Stretch, order: Order) -> Indices:
    """Which rows of its group a stretch takes. Readers that share a group take different random parts of it."""
    if len(stretch.within) == stretch.group.rows:
        return np.arange(stretch.group.rows)
    return order.permutation(stretch.group.rows, 1)[stretch.within.start : stretch.within.stop]
