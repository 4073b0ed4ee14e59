"""The order of an epoch: every row at a position, the same for any ranks and workers. Saved states depend on it."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum
from itertools import accumulate, groupby
from typing import Literal, Protocol

import numpy as np
from numpy.typing import NDArray

from shardmill.reader.filters import MatchingRows
from shardmill.reader.index import Index, Indices, RowGroup

PositionRun = range | Indices
# The pieces of so many groups are interleaved. With more, a reader of a large dataset would open every file.
_GROUPS_A_SPAN = 256


class Stream(IntEnum):
    """Each use of random numbers has a stream of its own. Their numbers must stay, since they decide the order."""

    GROUPS = 0
    PIECES_OF_A_GROUP = 3
    PIECES_OF_A_ROUND = 4
    ROWS_OF_A_PIECE = 5
    BLOCK = 6
    ROWS_OF_A_BUCKET = 7
    BATCHES_OF_A_ROUND = 8
    SAMPLE = 9


@dataclass(frozen=True)
class EpochOrder:
    shuffle: bool | Literal["row-groups"]  # the latter only in an epoch that was resumed; see `compat`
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


def as_indices(run: PositionRun) -> Indices:
    return np.arange(run.start, run.stop) if isinstance(run, range) else run


def between(run: PositionRun, start: int, stop: int) -> PositionRun:
    """Return the part of a run from one position up to another."""
    return run[bisect_left(run, start) : bisect_left(run, stop)]


class Positions:
    """The positions of an epoch that are still to be read. Readers share them out by their indices, from 0."""

    def __init__(self, runs: Iterable[PositionRun]) -> None:
        self._runs = [run for run in runs if len(run)]
        self._starts = list(accumulate(map(len, self._runs), initial=0))  # the index of each run's first, and the count

    def __len__(self) -> int:
        return self._starts[-1]

    def at(self, indices: PositionRun) -> Iterator[PositionRun]:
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

    def only(self, indices: Iterable[PositionRun]) -> "Positions":
        """Return those at these indices. Arrays that follow one another may be interleaved, and are merged."""
        runs: list[PositionRun] = []
        for is_range, neighbours in groupby((run for run in indices if len(run)), lambda run: isinstance(run, range)):
            alike = list(neighbours)
            runs += alike if is_range else [np.sort(np.concatenate(alike))]
        return Positions(found for run in runs for found in self.at(run))


@dataclass(frozen=True)
class Piece:
    """Rows of one group that have consecutive positions."""

    group: RowGroup
    position: int  # of the first
    rows: Indices  # within the group, in the order of their positions


class RowSequence(Protocol):
    def piece_at(self, position: int) -> Piece: ...


def sequence_of(index: Index, matching: MatchingRows | None, order: EpochOrder) -> RowSequence:
    if matching is None and not order.shuffle:
        return _AsStored(index)
    return _Rearranged(index.all_groups() if matching is None else matching.groups, matching, order)


@dataclass(frozen=True)
class _AsStored:
    """This needs no manifest before its rows are reached."""

    index: Index

    def piece_at(self, position: int) -> Piece:
        group, first = self.index.group_at(position)
        return Piece(group, first, np.arange(group.rows))


class _Rearranged:
    def __init__(self, groups: Sequence[RowGroup], matching: MatchingRows | None, order: EpochOrder) -> None:
        self._matching = matching
        self._order = order
        self._pieces = pieces_in_order(groups, order)
        counts = [matching.count(group, span) if matching else len(span) for _, group, span in self._pieces]
        self._ends = np.cumsum(counts, dtype=np.intp)

    def piece_at(self, position: int) -> Piece:
        place = int(np.searchsorted(self._ends, position, side="right"))
        number, group, span = self._pieces[place]
        rows = self._matching.rows(group, span) if self._matching else np.arange(span.start, span.stop)
        if self._order.shuffle:  # so that readers who share a piece each get a random part of it
            rows = rows[self._order.permutation(len(rows), Stream.ROWS_OF_A_PIECE, number)]
        return Piece(group, int(self._ends[place]) - len(rows), rows)


def pieces_in_order(groups: Sequence[RowGroup], order: EpochOrder) -> list[tuple[int, RowGroup, range]]:
    """Return each piece's number as stored, its group, and its rows in that. Unshuffled, a group is one piece."""
    spans = [group.pieces if order.shuffle else [range(group.rows)] for group in groups]
    pieces = [(group, span) for group, own in zip(groups, spans, strict=True) for span in own]
    counts = np.array(list(map(len, spans)), np.intp)
    numbers = _interleave(counts, order).tolist() if order.shuffle and pieces else range(len(pieces))
    return [(number, *pieces[number]) for number in numbers]


def _interleave(piece_counts: Indices, order: EpochOrder) -> Indices:
    """Return the numbers of the pieces in a random order in which neighbours come from different groups.

    The groups are dealt into spans. Within a span, a group of n pieces has one in each n-th of it.
    """
    groups, pieces = len(piece_counts), int(piece_counts.sum())
    spans = math.ceil(groups / _GROUPS_A_SPAN)
    span_of_group = order.permutation(groups, Stream.GROUPS) % spans
    group_of_piece = np.repeat(np.arange(groups), piece_counts)
    first_piece = np.cumsum(piece_counts) - piece_counts
    # Sorting by group and then by chance permutes the pieces of each group among themselves.
    shuffled = np.lexsort([order.draws(pieces, Stream.PIECES_OF_A_GROUP), group_of_piece])
    turn = shuffled - first_piece[group_of_piece]
    fraction = (turn + order.draws(pieces, Stream.PIECES_OF_A_ROUND) / 2.0**64) / piece_counts[group_of_piece]
    return np.lexsort([fraction, span_of_group[group_of_piece]])
