"""Sharding: how ranks and loader workers share what is left of an epoch, and what is left after they have read some."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Literal

import numpy as np

from shardmill.reader.buffer import ReadTask
from shardmill.reader.index import Indices, RowGroup
from shardmill.reader.training.order import EpochOrder, PositionRun, Positions, RowSequence, Stream, as_indices, between
from shardmill.reader.training.shuffle import FullShuffle, NoShuffle, Shuffler, WindowShuffle

Remainder = Literal["drop", "repeat", "uneven", "spread", "even"]


@dataclass(frozen=True)
class Share:
    """What one worker of one rank reads."""

    inputs: range  # indices among the positions that are left; with `repeat` they may run past the end, and wrap around
    shuffler: Shuffler
    outputs: range  # those of the shuffler's places that are this worker's

    def unread(self, done: int) -> list[PositionRun]:
        """Return the inputs that are still to come after so many rows."""
        wanted = self.outputs[done:]
        if not wanted:
            return []
        unsettled = self.shuffler.unsettled(wanted)
        places = self.shuffler.places(unsettled)
        still_wanted = np.flatnonzero((places >= wanted.start) & (places < wanted.stop))
        return [self.inputs.start + unsettled.start + still_wanted, self.inputs[unsettled.stop :]]


@dataclass(frozen=True)
class WorkerPart:
    """The batches of a rank that one of its workers gives."""

    rows: range  # among the rank's
    steps: range
    batch_size: int

    def given(self, done: int) -> int:
        """Return the rows in its first batches, given their number times the batch size. No batch is empty."""
        steps_left = len(self.steps) - math.ceil(done / self.batch_size)
        return min(done, len(self.rows) - max(0, steps_left))


@dataclass(frozen=True)
class Sharding:
    world_size: int
    workers: int  # of each rank; 1 where the rank reads for itself
    batch_size: int
    drop_last: bool
    remainder: Remainder
    shuffle_rows: int = 0  # that a rank may hold in order to mix them

    @property
    def may_cut_last_batch(self) -> bool:
        """A rank that would have a step less than the others then cuts its last batch in two."""
        return self.remainder in ("spread", "even")

    def reads_like(self, other: "Sharding") -> bool:
        """Whether the two give the same rows in the same order."""
        ignores_batches = self.workers == 1 and not self.drop_last and not self.may_cut_last_batch
        return other == (replace(self, batch_size=other.batch_size) if ignores_batches else self)

    def rank_inputs(self, total: int, rank: int) -> range:
        remainder = self.remainder
        if remainder == "even":
            can_spread = not self.drop_last and total // self.world_size >= self._common_steps(total)
            remainder = "spread" if can_spread else "drop"
        if remainder in ("uneven", "spread"):
            inputs = range(total * rank // self.world_size, total * (rank + 1) // self.world_size)
        else:
            each = total // self.world_size if remainder == "drop" else math.ceil(total / self.world_size)
            inputs = range(each * rank, each * (rank + 1))
        return inputs[: len(inputs) // self.batch_size * self.batch_size] if self.drop_last else inputs

    def steps(self, total: int, rank: int) -> int:
        rows = len(self.rank_inputs(total, rank))
        if self.may_cut_last_batch and not self.drop_last:
            return min(rows, self._common_steps(total))
        return math.ceil(rows / self.batch_size)

    def _common_steps(self, total: int) -> int:
        return math.ceil(total / (self.world_size * self.batch_size))

    def worker_parts(self, total: int, rank: int) -> list[WorkerPart]:
        """Divide a rank's rows by whole batches, so that the number of workers does not change how many there are."""
        whole = WorkerPart(range(len(self.rank_inputs(total, rank))), range(self.steps(total, rank)), self.batch_size)
        cuts = [len(whole.steps) * worker // self.workers for worker in range(self.workers + 1)]
        return [
            WorkerPart(
                range(whole.given(start * self.batch_size), whole.given(stop * self.batch_size)),
                range(start, stop),
                self.batch_size,
            )
            for start, stop in pairwise(cuts)
        ]

    def share(self, total: int, rank: int, worker: int, order: EpochOrder, segment: int) -> Share:
        """Return a worker's share of `total` positions. `segment` counts the shardings that the epoch had before."""
        of_rank = self.rank_inputs(total, rank)
        part = self.worker_parts(total, rank)[worker].rows
        inputs = of_rank[part.start : part.stop]

        def permutations(first_input: int) -> Callable[[int, int], Indices]:
            return lambda count, block: order.permutation(count, Stream.BLOCK, segment, first_input, block)

        if not order.shuffle or not inputs:
            return Share(inputs, NoShuffle(), range(len(inputs)))
        if len(of_rank) <= self.shuffle_rows:
            return Share(of_rank, FullShuffle(len(of_rank), permutations(of_rank.start)), part)
        shuffler = WindowShuffle(len(inputs), self.shuffle_rows // self.workers, permutations(inputs.start))
        return Share(inputs, shuffler, range(len(inputs)))

    def turns(self, total: int, rank: int, done: int) -> tuple[list[int], int]:
        """Return what each worker has done when its rank has used `done`, and whose turn is next.

        A loader asks its workers in turn, and passes over those that have run out.
        """
        if self.workers == 1:
            return [done], 0
        counts = [len(part.steps) for part in self.worker_parts(total, rank)]
        steps = done // self.batch_size
        rounds = min(steps // self.workers, min(counts))
        waiting = [worker for worker, count in enumerate(counts) if count > rounds]
        served = waiting[: steps - rounds * self.workers]
        rows = [(rounds + (worker in served)) * self.batch_size for worker in range(self.workers)]
        return rows, (served[-1] + 1) % self.workers if served else 0


@dataclass(frozen=True)
class Segment:
    """A part of an epoch that was read in one sharding."""

    sharding: Sharding
    done: int  # steps times the batch size: the same on every rank, even on one whose last batch was short
    by_worker: Sequence[int] = ()  # its parts, where the workers did not take turns; only a mix has them


def left_after(segments: Sequence[Segment], total: int, order: EpochOrder) -> Positions:
    """Return the positions of an epoch that no rank has read in any of these segments."""
    positions = Positions([range(total)])
    for number, segment in enumerate(segments):
        positions = positions.only(_unread(segment, len(positions), order, number))
    return positions


def _unread(segment: Segment, total: int, order: EpochOrder, number: int) -> Iterator[PositionRun]:
    sharding = segment.sharding
    runs: list[PositionRun] = []
    end = 0
    for rank in range(sharding.world_size):
        inputs = sharding.rank_inputs(total, rank)
        runs.append(range(end, inputs.start))  # what was dropped is dealt out again
        by_worker = segment.by_worker or sharding.turns(total, rank, segment.done)[0]
        for worker, part in enumerate(sharding.worker_parts(total, rank)):
            runs += sharding.share(total, rank, worker, order, number).unread(part.given(by_worker[worker]))
        end = inputs.stop
    runs.append(range(end, total))

    # Inputs past the end repeat the first few. Where one has been read, the row that it stands for has been.
    unread_repeats = np.concatenate([as_indices(between(run, total, end)) for run in runs])
    read_as_repeats = np.setdiff1d(np.arange(total, end), unread_repeats) % max(1, total)
    repeated = int(read_as_repeats.max(initial=-1)) + 1
    for run in runs:
        yield np.setdiff1d(as_indices(between(run, 0, repeated)), read_as_repeats)
        yield between(run, repeated, total)


def read_tasks(sequence: RowSequence, positions: Positions, share: Share, done: int) -> Iterator[ReadTask]:
    """Yield what fills a share's output after its first `done` rows."""
    wanted = share.outputs[done:]
    for sources in share.shuffler.sources(wanted) if wanted else ():
        read = sources.start
        for run in _wrap_around(positions, share.inputs[sources.start : sources.stop]):
            for group, rows in _by_piece(sequence, run):
                places = share.shuffler.places(range(read, read + len(rows)))
                read += len(rows)
                yield ReadTask(group, rows, places, share.shuffler.filled(read)).within(wanted)


def _wrap_around(positions: Positions, inputs: range) -> Iterator[PositionRun]:
    while inputs:
        indices = range(inputs.start % len(positions), len(positions))[: len(inputs)]
        yield from positions.at(indices)
        inputs = inputs[len(indices) :]


def _by_piece(sequence: RowSequence, run: PositionRun) -> Iterator[tuple[RowGroup, Indices]]:
    while len(run):
        piece = sequence.piece_at(int(run[0]))
        inside = between(run, piece.position, piece.position + len(piece.rows))
        yield piece.group, piece.rows[as_indices(inside) - piece.position]
        run = run[len(inside) :]
