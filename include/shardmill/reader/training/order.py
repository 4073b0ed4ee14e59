"""What decides the order of an epoch, and the random numbers that it is made of. Saved states depend on all of this."""

from dataclasses import dataclass
from enum import IntEnum
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from shardmill.reader.training.positions import Indices

BY_ROW_GROUPS: Literal["row-groups"] = "row-groups"
Shuffle = bool | Literal["row-groups"]


class Stream(IntEnum):
    """Each use of random numbers has a stream of its own."""

    GROUPS = 0
    ROWS_OF_A_SHARED_GROUP = 1
    WINDOW = 2
    PIECES_OF_A_GROUP = 3
    PIECES_OF_A_ROUND = 4
    ROWS_OF_A_PIECE = 5
    BLOCK = 6


@dataclass(frozen=True)
class Order:
    shuffle: Shuffle
    seed: int
    epoch: int

    def draws(self, count: int, stream: Stream, *which: int) -> NDArray[np.uint64]:
        """numpy promises to keep a bit generator's raw numbers, but not its shuffles."""
        draws: NDArray[np.uint64] = np.random.PCG64([self.seed, self.epoch, stream, *which]).random_raw(count)
        return draws

    def permutation(self, count: int, stream: Stream, *which: int) -> Indices:
        """Sort draws that have their own place in their low bits, which is several times faster than `argsort`."""
        low_bits = np.uint64((1 << count.bit_length()) - 1)
        keys = self.draws(count, stream, *which) & ~low_bits | np.arange(count, dtype=np.uint64)
        keys.sort()
        return (keys & low_bits).view(np.intp)
