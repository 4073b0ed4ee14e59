"""Shuffling: the place in a reader's output of each row of its input, which is a run of the epoch's sequence."""

import math
from collections.abc import Callable
from functools import lru_cache
from typing import Protocol

import numpy as np

from shardmill.reader.index import Indices

_REACH = 4  # blocks that a row may move, either way
_SLICES = 2 * _REACH + 1
BLOCKS_IN_MEMORY = _SLICES + 2  # those that are being filled, the next that is read ahead, and the one in use
_MAX_BLOCKS = 200_000


class Shuffler(Protocol):
    def places(self, inputs: range) -> Indices:
        """Return the place in the output of each of these rows of the input."""

    def sources(self, outputs: range) -> list[range]:
        """Return the rows to read, in order, so as to fill these places. Some of them may belong elsewhere."""

    def filled(self, read: int) -> int:
        """Return the place before which all are filled, once the sources have been read up to this row."""

    def unsettled(self, outputs: range) -> range:
        """Return those of the sources that may belong elsewhere. The sources after them all belong to `outputs`."""


class NoShuffle:
    def places(self, inputs: range) -> Indices:
        return np.arange(inputs.start, inputs.stop)

    def sources(self, outputs: range) -> list[range]:
        return [outputs]

    def filled(self, read: int) -> int:
        return read

    def unsettled(self, outputs: range) -> range:
        return range(outputs.start, outputs.start)


class FullShuffle:
    """Any row may go anywhere. The workers of a rank share such a shuffler, and each takes a part of its output."""

    def __init__(self, rows: int, permutation: Callable[[int, int], Indices]) -> None:
        self._rows = rows
        self._permutation = lru_cache(maxsize=1)(permutation)

    def places(self, inputs: range) -> Indices:
        return self._permutation(self._rows, 0)[inputs.start : inputs.stop]

    def sources(self, outputs: range) -> list[range]:
        """Each worker starts elsewhere, and so finds in the cache what the others have fetched."""
        return [range(outputs.start, self._rows), range(outputs.start)]

    def filled(self, read: int) -> int:
        return 0

    def unsettled(self, outputs: range) -> range:
        return range(self._rows)


class WindowShuffle:
    """Mixes the rows within a window that slides over the input, so that reading goes on while batches are used.

    Input and output are cut into blocks. Each block of the input deals its rows in turn to the nine nearest blocks of
    the output, which are reflected at either end. Each of those permutes what it gets.
    """

    def __init__(self, rows: int, memory_rows: int, permutation: Callable[[int, int], Indices]) -> None:
        """There are more `rows` than `memory_rows`. `permutation` takes a count and the number of a block."""
        self._rows = rows
        self._block_rows = max(1, memory_rows // BLOCKS_IN_MEMORY, math.ceil(rows / _MAX_BLOCKS))
        self._permutation = lru_cache(maxsize=BLOCKS_IN_MEMORY)(permutation)
        blocks = math.ceil(rows / self._block_rows)
        input_sizes = np.minimum(self._block_rows, rows - np.arange(blocks) * self._block_rows)

        # These have an entry for each block of the input and each of its slices.
        slice_sizes = (input_sizes[:, None] - np.arange(_SLICES) + _SLICES - 1) // _SLICES
        reflected = np.pad(np.arange(blocks), _REACH, mode="symmetric")
        self._targets = np.lib.stride_tricks.sliding_window_view(reflected, _SLICES)
        self._offsets = np.zeros_like(slice_sizes)  # among the rows that its target gets
        self._sizes = np.zeros(blocks, np.intp)  # of the blocks of the output
        for block in range(blocks):
            for number, target in enumerate(self._targets[block]):
                self._offsets[block, number] = self._sizes[target]
                self._sizes[target] += slice_sizes[block, number]
        self._starts = np.cumsum(self._sizes) - self._sizes

    def places(self, inputs: range) -> Indices:
        places = np.empty(len(inputs), np.intp)
        row = inputs.start
        while row < inputs.stop:
            block, first = divmod(row, self._block_rows)
            count = min(inputs.stop - row, self._block_rows - first)
            self._place_in_block(block, first, places[row - inputs.start :][:count])
            row += count
        return places

    def _place_in_block(self, block: int, first: int, places: Indices) -> None:
        """Fill in the places of some rows of one block of the input, starting with its row `first`."""
        for step in range(min(_SLICES, len(places))):
            rows_before, number = divmod(first + step, _SLICES)
            target = int(self._targets[block, number])
            permutation = self._permutation(int(self._sizes[target]), target)
            dealt = places[step::_SLICES]
            dealt[:] = self._starts[target] + permutation[self._offsets[block, number] + rows_before :][: len(dealt)]

    def sources(self, outputs: range) -> list[range]:
        return [range(self.unsettled(outputs).start, self._rows)]

    def filled(self, read: int) -> int:
        return int(self._starts[max(0, min(read, self._rows - 1) // self._block_rows - _REACH)])

    def unsettled(self, outputs: range) -> range:
        block = int(np.searchsorted(self._starts, outputs.start, side="right")) - 1
        return range(self._rows)[max(0, block - _REACH) * self._block_rows : (block + _REACH + 1) * self._block_rows]
