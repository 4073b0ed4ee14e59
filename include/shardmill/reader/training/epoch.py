"""Training batches: fetched and decoded in the background, shuffled, shared among ranks, and resumable."""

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
from shardmill.reader.training.order import Positions, sequence_of
from shardmill.reader.training.sharding import Segment, WorkerPart, left_after, read_tasks
from shardmill.reader.training.shuffle import BLOCKS_IN_MEMORY
from shardmill.reader.training.states import EpochOptions, LoaderPass, check_within_pass
from shardmill.reader.training.transforms import apply_transform
from shardmill.runtime.cores import cores


@dataclass(frozen=True)
class _Reader:
    """One worker of one rank, at the point where it starts."""

    options: EpochOptions
    worker: int
    done: int  # of its own rows, counted as a `Segment` counts them
    positions: Positions
    part: WorkerPart
    inputs: range  # those of its part, among the positions

    @classmethod
    def of(cls, options: EpochOptions, turn: int) -> Self:
        """Return the worker whose batch comes so many turns from now."""
        positions = left_after(options.earlier, options.rows.count, options.order)
        sharding, total = options.sharding, len(positions)
        done, next_worker = sharding.turns(total, options.rank, options.done)
        worker = (next_worker + turn) % sharding.workers
        part = sharding.worker_parts(total, options.rank)[worker]
        inputs = sharding.rank_inputs(total, options.rank)[part.rows.start : part.rows.stop]
        return cls(options, worker, done[worker], positions, part, inputs)

    def steps_left(self, done: int) -> int:
        if self.options.sharding.remainder == "spread":
            return len(self.part.steps[done // self.part.batch_size :])
        return math.ceil(len(self.inputs[done:]) / self.part.batch_size)

    def tasks(self, done: int) -> Iterator[ReadTask]:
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


class Batches(Iterator[Any]):
    """One epoch. Its threads end when it runs out, is closed, or is no longer referred to."""

    def __init__(self, options: EpochOptions, worker: int = 0) -> None:
        self._reader = _Reader.of(options, worker)
        self._worker = worker
        self._done = self._reader.done
        self._stream: Generator[Any, None, None] | None = None

    def __len__(self) -> int:
        return len(self._reader.part.steps)

    @property
    def epoch(self) -> int:
        return self._reader.options.order.epoch

    @property
    def steps_left(self) -> int:
        return self._reader.steps_left(self._done)

    def __next__(self) -> Any:
        if self._stream is None:
            self._stream = _stream(self._reader, self._done)
        try:
            batch = next(self._stream)
        except StopIteration:
            raise
        except BaseException:
            self._stream = None  # asking again goes on from the same row
            raise
        self._done += self._reader.options.sharding.batch_size
        return batch

    def state_dict(self) -> dict[str, Any]:
        """Where this iterator stands, as plain JSON values. At a common step, any rank's state serves for all."""
        reader = self._reader
        state = states.state_of(replace(reader.options, done=self._done), min(self._done, len(reader.inputs)))
        return state if reader.options.sharding.workers == 1 else {**state, "worker": reader.worker}

    def load_state_dict(self, state: states.State) -> None:
        """Go on from a saved state: in its snapshot, with its seed and epoch, and with the rows not yet seen.

        The number of ranks and the batch size may differ from the state's. If they do not, the order is the same too.
        """
        own = self._reader.options
        state = upgrade_state(
            state, asdict(own.sharding) | {"remainder": own.remainder or "drop"}, own.rank, self._worker
        )
        options = states.rows_and_order(state, own)
        if "worker" in state:
            reader = _resumed_worker(state, options)
        else:
            reader = _Reader.of(options.after(states.segments_in(state)), self._worker)
        check_share(state, reader.inputs)
        self.close()
        self._reader, self._done = reader, reader.done

    def close(self) -> None:
        if self._stream:
            self._stream.close()
        self._stream = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _resumed_worker(state: states.State, options: EpochOptions) -> _Reader:
    """A loader that saves each worker's state knows nothing of the others' steps, so the sharding must stay."""
    *earlier, last = states.segments_in(state)
    if last.sharding != replace(options.sharding, remainder=options.remainder or last.sharding.remainder):
        raise SpecError(
            "the state is that of one loader worker, and resumes only with the same ranks, workers, batch size and "
            "`shuffle_bytes`. To change those, save the dataset's `state_after(steps)`."
        )
    options = replace(options, sharding=last.sharding, earlier=tuple(earlier), done=0)
    return replace(_Reader.of(options, state["worker"]), done=last.done)


def _stream(reader: _Reader, done: int) -> Generator[Any, None, None]:
    """Yield a reader's batches after it has `done` so much."""
    options, part = reader.options, reader.part
    steps = range(part.steps.stop - reader.steps_left(done), part.steps.stop)
    step_ids = ((options.order.seed, options.order.epoch, options.rank, step, len(options.earlier)) for step in steps)
    given = part.given(done)
    with closing(_read(reader, given, part.batch_size)) as batches:
        whole_steps = math.ceil(len(part.rows[given:]) / part.batch_size)
        cut = batches if whole_steps == len(steps) else _with_last_row_apart(batches, whole_steps)
        yield from apply_transform(zip(cut, step_ids, strict=True), options.transform, options.prefetch)


def _with_last_row_apart(batches: Iterator[Batch], count: int) -> Iterator[Batch]:
    yield from islice(batches, count - 1)
    for last in batches:
        yield {name: values[:-1] for name, values in last.items()}
        yield {name: values[-1:] for name, values in last.items()}


def read_share(options: EpochOptions, worker: int, given: int, block_rows: int) -> Generator[Batch, None, None]:
    """Yield a worker's rows after those that it has given, in blocks of any size."""
    return _read(_Reader.of(options, worker), given, block_rows)


def _read(reader: _Reader, given: int, batch_size: int) -> Generator[Batch, None, None]:
    options = reader.options
    index, sharding = options.rows.index, options.sharding
    rows = len(reader.inputs[given:])
    if not rows:
        return
    threads = min(options.prefetch, cores()) if index.location.is_local else options.prefetch
    slab_rows, ahead = int(GROUP_BYTES / index.row_bytes), options.prefetch
    if options.order.shuffle is True:
        threads *= 1 if index.location.is_local else 2  # pieces are smaller than groups, so latency weighs more
        # Batches become whole a block at a time, so the next block is read while one is used.
        slab_rows = sharding.shuffle_rows // sharding.workers // BLOCKS_IN_MEMORY
        ahead = threads + math.ceil(slab_rows / index.mean_piece_rows)
    buffer = BatchBuffer(index, index.select(options.columns), rows, batch_size, slab_rows)
    yield from buffer.batches(reader.tasks(given), threads, ahead)


@dataclass(frozen=True)
class EpochPlan:
    """The epochs of one dataset, as `to_torch` needs them."""

    options: EpochOptions
    saved: tuple[EpochOptions, list[Segment]] | None = None  # the epoch of a state, and how far it had come

    def on_rank(self, rank: int, world_size: int) -> Self:
        return replace(self, options=self.options.on_rank(rank, world_size).among_ranks())

    def resuming(self, state: states.State) -> tuple[Self, LoaderPass]:
        if "worker" in state or "stages" not in state:
            raise SpecError("`resume` takes a state from `state_after`, or from the `state_dict` of `batches`.")
        options, segments = states.rows_and_order(state, self.options), states.segments_in(state)
        next_pass = LoaderPass(options.order.epoch, segments[-1].sharding.workers, is_resumed=True)
        return replace(self, saved=(options, segments)), next_pass

    def start(self, loader_pass: LoaderPass, worker: int) -> Batches:
        return Batches(self._options_of(loader_pass), worker)

    def steps(self, loader_pass: LoaderPass) -> int:
        options = self._options_of(loader_pass)
        one_worker = replace(options, sharding=replace(options.sharding, workers=1))
        return _Reader.of(one_worker, 0).steps_left(options.done)

    def state_after(self, loader_pass: LoaderPass, steps: int) -> dict[str, Any]:
        options = self._options_of(loader_pass)
        last_rank = replace(self.options, rank=options.sharding.world_size - 1)  # no other has more steps
        check_within_pass(steps, replace(self, options=last_rank).steps(loader_pass))
        done = options.done + steps * options.sharding.batch_size
        return states.state_of(replace(options, done=done), done)

    def _options_of(self, loader_pass: LoaderPass) -> EpochOptions:
        options = replace(self.options, order=replace(self.options.order, epoch=loader_pass.epoch))
        segments = list(options.segments)
        if self.saved and loader_pass.is_resumed:
            saved, segments = self.saved
            options = saved.on_rank(options.rank, options.sharding.world_size)
        return replace(options, sharding=replace(options.sharding, workers=loader_pass.workers)).after(segments)
