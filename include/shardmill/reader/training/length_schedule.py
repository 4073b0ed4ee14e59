"""Which rows each batch by length has. This is arithmetic on buckets, and any rank can do it for any other.

Imagine the rows of an epoch in one line, from the longest bucket to the shortest. Each rank has every n-th place of it,
and all ranks cut their own lines into batches at the same points. So they have as many steps, and that number depends
only on how many rows each bucket has. Which of a bucket's rows a rank gets is free: it takes a stretch of them in the
order of the epoch's pieces, and so reads only its own part of the dataset.

A rank takes its batches in rounds, in the order in which reading completes them, and shuffles within each round.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from shardmill.reader.index import Indices, RowGroup
from shardmill.reader.training.order import EpochOrder, Stream, pieces_in_order
from shardmill.reader.training.row_lengths import BUCKETS, NO_BUCKET, Buckets, RowLengths
from shardmill.runtime.caching import cached_property

_LONGEST_FIRST = np.arange(BUCKETS - 1, NO_BUCKET, -1)


@dataclass(frozen=True)
class LengthSegment:
    """A part of an epoch that was read with one number of ranks and one budget."""

    world_size: int
    max_tokens: int
    batch_size: int | None  # the most rows in a batch
    round_rows: int  # that a rank mixes at a time
    is_even: bool  # all ranks take as many steps, even if that leaves rows out
    done: int = 0  # steps


def _cut_line(counts: Indices, longest: Indices, segment: LengthSegment) -> Indices:
    """Return where the first rank's batches start, and its end. Buckets go from the longest to the shortest."""
    room = np.clip(segment.max_tokens // longest, 1, segment.batch_size)
    ends = -(-np.cumsum(counts) // segment.world_size)
    starts, place = [], 0
    for rows, end in zip(room.tolist(), ends.tolist(), strict=True):  # a bucket's last batch fills up from the next
        starts.append(np.arange(place, end, rows))
        place += len(starts[-1]) * rows
    return np.append(np.concatenate(starts), ends[-1])


class LengthSchedule:
    """One segment of an epoch, over the rows that the earlier segments have left."""

    def __init__(self, lengths: RowLengths, order: EpochOrder, segment: LengthSegment, number: int) -> None:
        self.lengths, self.order, self.segment, self.number = lengths, order, segment, number
        present = _LONGEST_FIRST[lengths.counts[_LONGEST_FIRST] > 0]
        self._buckets = present if len(present) else _LONGEST_FIRST[:1]
        self._counts = lengths.counts[self._buckets]
        self.cuts = _cut_line(self._counts, lengths.longest[self._buckets], segment)

    @cached_property
    def pieces(self) -> list[tuple[int, RowGroup, range]]:
        return pieces_in_order(list(self.lengths.buckets), self.order)

    @cached_property
    def before(self) -> Indices:
        """For each bucket, its rows before each piece, and in all."""
        counts = np.zeros((len(self._buckets), len(self.pieces) + 1), np.intp)
        for place, (_, group, span) in enumerate(self.pieces, 1):
            buckets = self.lengths.buckets[group][span.start : span.stop]
            counts[:, place] = np.bincount(buckets, minlength=BUCKETS)[self._buckets]
        return np.cumsum(counts, axis=1)

    def steps(self, rank: int) -> int:
        """Only where no two rows fit in a batch can a rank have too few rows for the common steps."""
        poorest = self.segment.world_size - 1 if self.segment.is_even else rank
        return min(len(self.cuts) - 1, int(self.shares(poorest)[1].sum()))

    def shares(self, rank: int) -> tuple[Indices, Indices]:
        """Return for each bucket how many of its rows the ranks before this one have, and how many this one has."""
        whole, rest = np.divmod(np.append(0, np.cumsum(self._counts)), self.segment.world_size)
        return np.diff(whole * rank + np.minimum(rest, rank)), np.diff(whole + (rest > rank))

    def unseen(self) -> RowLengths:
        """Return the rows that no rank has taken in the segment's steps."""
        buckets = {group: own.copy() for group, own in self.lengths.buckets.items()}
        for rank in range(self.segment.world_size):
            RankLine(self, rank).strike_out(self.segment.done, buckets)
        return RowLengths(buckets, self.lengths.longest)


class RankLine:
    """One rank's rows, which are known by their places in its line."""

    def __init__(self, schedule: LengthSchedule, rank: int) -> None:
        self._schedule, self._rank = schedule, rank
        self._first, self._counts = schedule.shares(rank)
        self._starts = np.cumsum(self._counts) - self._counts  # of each bucket in the line
        steps, rows = schedule.steps(rank), int(self._counts.sum())
        # A rank that has a row less ends with batches of one row where need be, so that none is empty.
        self._cuts = np.minimum(schedule.cuts[: steps + 1], rows - steps + np.arange(steps + 1))
        in_turn = np.argsort(self._last_pieces(), kind="stable")
        rounds = max(1, min(steps, math.ceil(rows / schedule.segment.round_rows)))
        self._rounds = np.array_split(in_turn, rounds)
        self.round_starts = np.cumsum([0, *map(len, self._rounds)])  # in steps
        self._round_of_batch = np.full(steps + 1, -1)  # with one for the rows that are left out
        self._round_of_batch[in_turn] = np.repeat(np.arange(rounds), np.diff(self.round_starts))

    def _last_pieces(self) -> Indices:
        """Return for each batch the last piece that it needs: that of its last row, or of a bucket's last row."""
        ends = np.union1d(self._cuts[1:], self._starts[(self._starts > 0) & (self._starts < self._cuts[-1])]) - 1
        last = np.zeros(len(self._cuts) - 1, np.intp)
        np.maximum.at(last, self._batch_of(ends), self.piece_of(ends))
        return last

    def _batch_of(self, places: Indices) -> Indices:
        return np.searchsorted(self._cuts, places, side="right") - 1

    def _bucket_of(self, places: Indices) -> Indices:
        return np.searchsorted(self._starts, places, side="right") - 1

    def round_of(self, places: Indices) -> Indices:
        return self._round_of_batch[self._batch_of(places)]

    def round_at(self, step: int) -> int:
        return int(np.searchsorted(self.round_starts, step, side="right")) - 1

    def piece_of(self, places: Indices) -> Indices:
        buckets, pieces = self._bucket_of(places), np.zeros(len(places), np.intp)
        for bucket in np.flatnonzero(np.bincount(buckets)):
            within = places[buckets == bucket] - self._starts[bucket] + self._first[bucket]
            pieces[buckets == bucket] = np.searchsorted(self._schedule.before[bucket], within, side="right") - 1
        return pieces

    def rows_in(self, piece: int) -> tuple[RowGroup, Indices, Indices]:
        """Return a piece's group, and the rank's rows of it in their stored order, and their places."""
        schedule = self._schedule
        number, group, span = schedule.pieces[piece]
        rows = span.start + self._shuffled(len(span), Stream.ROWS_OF_A_PIECE, number)
        counts = schedule.before[:, piece + 1] - schedule.before[:, piece]
        rows = rows[np.argsort(~schedule.lengths.buckets[group][rows], kind="stable")][: counts.sum()]
        buckets = np.repeat(np.arange(len(counts)), counts)
        within = np.arange(len(rows)) + (schedule.before[:, piece] - self._first - np.cumsum(counts) + counts)[buckets]
        own = np.flatnonzero((within >= 0) & (within < self._counts[buckets]))
        own = own[np.argsort(rows[own])]
        return group, rows[own], (within + self._starts[buckets])[own]

    def batches_of(self, round_number: int) -> list[Indices]:
        """Return the places of the rows of each batch of a round. The rows of a bucket are mixed among its batches."""
        batches = np.sort(self._rounds[round_number])
        sizes = self._cuts[batches + 1] - self._cuts[batches]
        ends = np.cumsum(sizes)
        places = np.arange(sizes.sum()) + np.repeat(self._cuts[batches] - ends + sizes, sizes)
        which = (self._schedule.number, self._rank, round_number)
        places = places[self._shuffled(len(places), Stream.ROWS_OF_A_BUCKET, *which)]
        cut = np.split(places[np.argsort(self._bucket_of(places).astype(np.uint8), kind="stable")], ends[:-1])
        return [cut[number] for number in self._shuffled(len(batches), Stream.BATCHES_OF_A_ROUND, *which)]

    def strike_out(self, steps: int, buckets: Mapping[RowGroup, Buckets]) -> None:
        """Take the rows of the first steps out of their buckets."""
        present = self.round_at(steps)
        batches = self.batches_of(present)[: steps - self.round_starts[present]] if present < len(self._rounds) else []
        taken = np.zeros(self._counts.sum(), bool)
        taken[np.concatenate([np.arange(0), *batches])] = True
        taken[: self._cuts[-1]] |= np.repeat(self._round_of_batch[:-1] < present, np.diff(self._cuts))
        before, first = self._schedule.before, self._first[:, None]
        has_own = np.minimum(before[:, 1:], first + self._counts[:, None]) > np.maximum(before[:, :-1], first)
        for piece in np.flatnonzero(has_own.any(axis=0)).tolist():
            group, rows, places = self.rows_in(piece)
            buckets[group][rows[taken[places]]] = NO_BUCKET

    def _shuffled(self, count: int, stream: Stream, *which: int) -> Indices:
        order = self._schedule.order
        return order.permutation(count, stream, *which) if order.shuffle else np.arange(count)
