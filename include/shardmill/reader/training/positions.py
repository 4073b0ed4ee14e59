"""Sets of positions, which may be far too many to list: ascending runs, each a range or an array."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from itertools import accumulate, groupby

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.intp]
Run = range | Indices


def as_indices(run: Run) -> Indices:
    return np.arange(run.start, run.stop) if isinstance(run, range) else run


def between(run: Run, start: int, stop: int) -> Run:
    """Return the part of a run from one position up to another."""
    return run[bisect_left(run, start) : bisect_left(run, stop)]


class Positions:
    """The positions of an epoch that are still to be read. Readers share them out by their indices, from 0."""

    def __init__(self, runs: Iterable[Run]) -> None:
        self._runs = [run for run in runs if len(run)]
        self._starts = list(accumulate(map(len, self._runs), initial=0))  # the index of each run's first, and the count

    def __len__(self) -> int:
        return self._starts[-1]

    def at(self, indices: Run) -> Iterator[Run]:
        """Yield the positions that have these indices."""
        while len(indices):
            number = bisect_right(self._starts, indices[0]) - 1
            start, run = self._starts[number], self._runs[number]
            inside = between(indices, start, start + len(run))
            indices = indices[len(inside) :]
            if isinstance(inside, range):
                yield run[inside.start - start : inside.stop - start]
            elif isinstance(run, range):
                yield inside - start + run.start
            else:
                yield run[inside - start]

    def only(self, indices: Iterable[Run]) -> "Positions":
        """Return those at these indices. Arrays that follow one another may be interleaved, and are merged."""
        runs: list[Run] = []
        for is_range, neighbours in groupby((run for run in indices if len(run)), lambda run: isinstance(run, range)):
            alike = list(neighbours)
            runs += alike if is_range else [np.sort(np.concatenate(alike))]
        return Positions(found for run in runs for found in self.at(run))
