"""An epoch in batches of rows of like length, within a budget."""

from collections import defaultdict
from collections.abc import Generator
from contextlib import closing
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from typing import Any, Self

import numpy as np

from shardmill.arrow.selecting import filter_rows
from shardmill.reader.buffer import Batch, as_batch, join_columns
from shardmill.reader.index import Indices
from shardmill.reader.training import states
from shardmill.reader.training.dataset_plan import DatasetPlan
from shardmill.reader.training.iterator import LoaderPass
from shardmill.reader.training.length_schedule import LengthSchedule, LengthSegment, RankLine
from shardmill.reader.training.row_lengths import RowLengths
from shardmill.reader.training.states import EpochOptions, EpochRows, State
from shardmill.reader.training.transforms import StepBatch
from shardmill.runtime.caching import cached_property
from shardmill.runtime.threads import ordered_map

_ROUNDS_IN_MEMORY = 2  # the one in use, and the next


@dataclass(frozen=True)
class LengthPlan(DatasetPlan[LengthSegment]):
    """The epochs of one dataset. `options` has the rows, the order and the rank; its batch size plays no part."""

    column: str
    max_tokens: int
    batch_size: int | None
    _lengths: dict[str, RowLengths] = field(default_factory=dict, compare=False)  # by snapshot

    def resuming(self, state: State) -> tuple[Self, LoaderPass]:
        options = states.rows_and_order(state, self.options, self.column)
        segments = states.stages_in(state, LengthSegment)
        return replace(self, saved=(options, segments)), LoaderPass(options.order.epoch, is_resumed=True)

    def reading(self, loader_pass: LoaderPass) -> "LengthReading":
        options, segments = self._start_of(loader_pass)
        round_rows = max(1, int(options.shuffle_bytes / options.rows.index.row_bytes / _ROUNDS_IN_MEMORY))
        own = LengthSegment(options.sharding.world_size, self.max_tokens, self.batch_size, round_rows, is_even=True)
        if not segments or replace(segments[-1], done=0, is_even=True) != own:
            earlier = [segment for segment in segments if segment.done]
            is_even = bool(options.order.shuffle or (earlier and options.usual_remainder == "even"))
            segments = [*earlier, replace(own, is_even=is_even)]
        return LengthReading(self, options, segments)

    def lengths_of(self, rows: EpochRows) -> RowLengths:
        options, snapshot = self.options, rows.index.snapshot
        if snapshot not in self._lengths:
            start = options.rank / options.sharding.world_size
            self._lengths[snapshot] = RowLengths.read(rows, self.column, self.max_tokens, options.threads, start)
        return self._lengths[snapshot]


@dataclass(frozen=True)
class LengthReading:
    """One rank, at the point where it starts. The lengths are read when the steps or a batch are first asked for."""

    plan: LengthPlan
    options: EpochOptions
    segments: list[LengthSegment]

    @cached_property
    def _schedule(self) -> LengthSchedule:
        lengths, order = self.plan.lengths_of(self.options.rows), self.options.order
        *earlier, own = self.segments
        for number, segment in enumerate(earlier):
            lengths = LengthSchedule(lengths, order, segment, number).unseen()
        return LengthSchedule(lengths, order, own, len(earlier))

    @property
    def epoch(self) -> int:
        return self.options.order.epoch

    @cached_property
    def whole_steps(self) -> int:
        return self._schedule.steps(self.options.rank)

    @property
    def steps(self) -> int:
        return max(0, self.whole_steps - self.segments[-1].done)

    def batches(self, taken: int) -> Generator[StepBatch, None, None]:
        options, step = self.options, self.segments[-1].done + taken
        line = RankLine(self._schedule, options.rank)
        first = line.round_at(step)
        rounds = ordered_map(_RoundReader(options, line).read, range(first, len(line.round_starts) - 1), 1, ahead=1)
        with closing(rounds):
            for number, (rows, batches) in enumerate(rounds, first):
                for batch in batches[step - line.round_starts[number] :]:
                    step_id = (options.order.seed, self.epoch, options.rank, step, len(self.segments))
                    yield {name: values[batch] for name, values in rows.items()}, step_id
                    step += 1

    def state_after(self, taken: int) -> dict[str, Any]:
        *earlier, own = self.segments
        stages = [*map(asdict, earlier), asdict(replace(own, done=own.done + taken))]
        return states.which_epoch(self.options) | {"length": self.plan.column, "stages": stages}

    def resuming(self, state: State) -> "LengthReading":
        plan, resumed = self.plan.resuming(state)
        return plan.reading(resumed)


class _RoundReader:
    """Reads each piece once, in the first round that needs a row of it. Its rows for later rounds wait here."""

    def __init__(self, options: EpochOptions, line: RankLine) -> None:
        self._options, self._line = options, line
        self._schema = options.rows.index.select(options.columns)
        self._pieces_read: set[int] = set()
        self._waiting: dict[int, list[tuple[Batch, Indices]]] = defaultdict(list)  # by round, rows and their places

    def read(self, number: int) -> tuple[Batch, list[Indices]]:
        """Return the rows of a round, and which of them each of its batches has."""
        batches = self._line.batches_of(number)
        needed = set(np.unique(self._line.piece_of(np.concatenate(batches))).tolist()) - self._pieces_read
        self._pieces_read |= needed
        for parts in ordered_map(partial(self._read_piece, number), sorted(needed), self._options.threads):
            for round_number, part in parts.items():
                self._waiting[round_number].append(part)
        rows, places = zip(*self._waiting.pop(number), strict=True)
        joined = {name: join_columns([one[name] for one in rows]) for name in self._schema.names}
        order = np.argsort(found := np.concatenate(places))
        in_order = found[order]
        return joined, [order[np.searchsorted(in_order, batch)] for batch in batches]

    def _read_piece(self, first_round: int, piece: int) -> dict[int, tuple[Batch, Indices]]:
        """Each round's rows are a copy of their own, so that a few which wait do not hold on to the whole piece."""
        group, rows, places = self._line.rows_in(piece)
        table, rounds = self._options.rows.index.take_from(group, self._schema, rows), self._line.round_of(places)
        return {
            number: (as_batch(filter_rows(table, rounds == number)), places[rounds == number])
            for number in np.unique(rounds[rounds >= first_round]).tolist()
        }
