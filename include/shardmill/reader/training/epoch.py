"""An epoch in batches of one size: fetched and decoded in the background, shuffled, shared among ranks, resumable."""

import math
from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import asdict, dataclass, replace
from itertools import islice
from typing import Any, Self

from shardmill.compat.saved_states import BY_ROW_GROUPS, RowGroupOrder, check_share, upgrade_state
from shardmill.errors import SpecError
from shardmill.parquet.writing.cutting import GROUP_BYTES
from shardmill.reader.buffer import Batch, BatchBuffer, ReadTask
from shardmill.reader.training import states
from shardmill.reader.training.dataset_plan import DatasetPlan
from shardmill.reader.training.iterator import LoaderPass
from shardmill.reader.training.order import Positions, sequence_of
from shardmill.reader.training.sharding import Segment, WorkerPart, left_after, read_tasks
from shardmill.reader.training.shuffle import BLOCKS_IN_MEMORY
from shardmill.reader.training.states import EpochOptions, check_within_pass
from shardmill.reader.training.transforms import StepBatch


@dataclass(frozen=True)
class EpochReading:
    """One worker of one rank, at the point where it starts."""

    options: EpochOptions
    turn: int  # its first batch comes so many turns from the start
    worker: int
    done: int  # of its own rows, counted as a `Segment` counts them
    positions: Positions
    part: WorkerPart
    inputs: range  # those of its part, among the positions

    @classmethod
    def of(cls, options: EpochOptions, turn: int = 0) -> Self:
        positions = left_after(options.earlier, options.rows.count, options.order)
        sharding, total = options.sharding, len(positions)
        done, next_worker = sharding.turns(total, options.rank, options.done)
        worker = (next_worker + turn) % sharding.workers
        part = sharding.worker_parts(total, options.rank)[worker]
        inputs = sharding.rank_inputs(total, options.rank)[part.rows.start : part.rows.stop]
        return cls(options, turn, worker, done[worker], positions, part, inputs)

    @property
    def epoch(self) -> int:
        return self.options.order.epoch

    @property
    def whole_steps(self) -> int:
        return len(self.part.steps)

    @property
    def steps(self) -> int:
        if self.options.sharding.may_cut_last_batch:
            return len(self.part.steps[self.done // self.part.batch_size :])
        return math.ceil(len(self.inputs[self.done :]) / self.part.batch_size)

    def batches(self, taken: int) -> Generator[StepBatch, None, None]:
        options, part = self.options, self.part
        steps = range(part.steps.stop - self.steps + taken, part.steps.stop)
        step_ids = ((options.order.seed, self.epoch, options.rank, step, len(options.earlier)) for step in steps)
        given = part.given(self.done + taken * part.batch_size)
        with closing(self.blocks(given, part.batch_size)) as batches:
            uncut_steps = math.ceil(len(part.rows[given:]) / part.batch_size)
            cut = batches if uncut_steps == len(steps) else _with_last_row_apart(batches, uncut_steps)
            yield from zip(cut, step_ids, strict=True)

    def blocks(self, given: int, block_rows: int) -> Generator[Batch, None, None]:
        """Yield the worker's rows after those that it has given, in blocks of any size."""
        options = self.options
        index, sharding = options.rows.index, options.sharding
        rows = len(self.inputs[given:])
        if not rows:
            return
        slab_rows, ahead = int(GROUP_BYTES / index.row_bytes), options.prefetch or max(4, options.threads)
        if options.order.shuffle is True:
            # Batches become whole a block at a time, so the next block is read while one is used.
            slab_rows = sharding.shuffle_rows // sharding.workers // BLOCKS_IN_MEMORY
            ahead = options.threads + math.ceil(slab_rows / index.mean_piece_rows)
        buffer = BatchBuffer(index, index.select(options.columns), rows, block_rows, slab_rows)
        yield from buffer.batches(self._tasks(given), options.threads, ahead)

    def _tasks(self, done: int) -> Iterator[ReadTask]:
        options = self.options
        index, order = options.rows.index, options.order
        if order.shuffle == BY_ROW_GROUPS:
            return self._tasks_by_row_groups(done)
        share = options.sharding.share(len(self.positions), options.rank, self.worker, order, len(options.earlier))
        return read_tasks(sequence_of(index, options.rows.matching, order), self.positions, share, done)

    def _tasks_by_row_groups(self, done: int) -> Iterator[ReadTask]:
        groups, order = self.options.rows.index.all_groups(), self.options.order
        reads = RowGroupOrder([group.rows for group in groups], order.seed, order.epoch).reads(self.inputs, done)
        for number, rows, places, filled in reads:
            yield ReadTask(groups[number], rows, places, filled).within(range(len(self.inputs))[done:])

    def state_after(self, taken: int) -> dict[str, Any]:
        done = self.done + taken * self.part.batch_size
        state = states.state_of(replace(self.options, done=done), min(done, len(self.inputs)))
        return state if self.options.sharding.workers == 1 else {**state, "worker": self.worker}

    def resuming(self, state: states.State) -> "EpochReading":
        own = self.options
        state = upgrade_state(state, asdict(own.sharding) | {"remainder": own.remainder or "drop"}, own.rank, self.turn)
        options = states.rows_and_order(state, own)
        if "worker" in state:
            reading = replace(_resumed_worker(state, options), turn=self.turn)
        else:
            reading = EpochReading.of(options.after(states.segments_in(state)), self.turn)
        check_share(state, reading.inputs)
        return reading


def _resumed_worker(state: states.State, options: EpochOptions) -> EpochReading:
    """A loader that saves each worker's state knows nothing of the others' steps, so the sharding must stay."""
    *earlier, last = states.segments_in(state)
    if last.sharding != replace(options.sharding, remainder=options.remainder or last.sharding.remainder):
        raise SpecError(
            "the state is that of one loader worker, and resumes only with the same ranks, workers, batch size and "
            "`shuffle_bytes`. To change those, save the dataset's `state_after(steps)`."
        )
    options = replace(options, sharding=last.sharding, earlier=tuple(earlier), done=0)
    return replace(EpochReading.of(options, state["worker"]), done=last.done)


def _with_last_row_apart(batches: Iterator[Batch], count: int) -> Iterator[Batch]:
    yield from islice(batches, count - 1)
    for last in batches:
        yield {name: values[:-1] for name, values in last.items()}
        yield {name: values[-1:] for name, values in last.items()}


@dataclass(frozen=True)
class EpochPlan(DatasetPlan[Segment]):
    """The epochs of one dataset, in batches of one size."""

    @property
    def has_epochs(self) -> bool:
        """Whether one pass differs from another."""
        return bool(self.options.order.shuffle)

    def resuming(self, state: states.State) -> tuple[Self, LoaderPass]:
        if "worker" in state or "stages" not in state:
            raise SpecError("expected a state from `state_after`, or from the `state_dict` of a loader or `batches`.")
        options, segments = states.rows_and_order(state, self.options), states.segments_in(state)
        next_pass = LoaderPass(options.order.epoch, segments[-1].sharding.workers, is_resumed=True)
        return replace(self, saved=(options, segments)), next_pass

    def reading(self, loader_pass: LoaderPass, worker: int = 0) -> EpochReading:
        return EpochReading.of(self._options_of(loader_pass), worker)

    def steps(self, loader_pass: LoaderPass) -> int:
        """Return those of all the pass's workers together."""
        options = self._options_of(loader_pass)
        return EpochReading.of(replace(options, sharding=replace(options.sharding, workers=1))).steps

    def state_after(self, loader_pass: LoaderPass, steps: int) -> dict[str, Any]:
        options = self._options_of(loader_pass)
        last_rank = replace(self.options, rank=options.sharding.world_size - 1)  # no other has more steps
        check_within_pass(steps, replace(self, options=last_rank).steps(loader_pass))
        done = options.done + steps * options.sharding.batch_size
        return states.state_of(replace(options, done=done), done)

    def _options_of(self, loader_pass: LoaderPass) -> EpochOptions:
        options, segments = self._start_of(loader_pass)
        with_workers = replace(options, sharding=replace(options.sharding, workers=loader_pass.workers))
        return with_workers.after(segments or options.segments)
