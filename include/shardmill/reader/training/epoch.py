"""Training batches: fetched and decoded in the background, shuffled, shared among ranks, and resumable."""

import math
from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import asdict, dataclass, replace
from typing import Any, Self

import pyarrow as pa

from shardmill.compat.saved_states import BY_ROW_GROUPS, RowGroupOrder, check_share, upgrade_state
from shardmill.errors import SpecError
from shardmill.parquet.writing.shards import GROUP_BYTES
from shardmill.reader.buffer import BatchBuffer, ReadTask
from shardmill.reader.training import states
from shardmill.reader.training.order import Positions, sequence_of
from shardmill.reader.training.sharding import left_after, read_tasks
from shardmill.reader.training.shuffle import BLOCKS_IN_MEMORY
from shardmill.reader.training.states import EpochOptions
from shardmill.runtime.threads import ordered_map


@dataclass(frozen=True)
class _Reader:
    """One worker of one rank, at the point where it starts."""

    options: EpochOptions
    worker: int
    done: int  # of its own rows, counted as a `Segment` counts them
    positions: Positions
    inputs: range  # its part of its rank's

    @classmethod
    def of(cls, options: EpochOptions, turn: int) -> Self:
        """Return the worker whose batch comes so many turns from now."""
        positions = left_after(options.earlier, options.rows.count, options.order)
        of_rank = options.sharding.rank_inputs(len(positions), options.rank)
        done, next_worker = options.sharding.turns(len(of_rank), options.done)
        worker = (next_worker + turn) % options.sharding.workers
        part = options.sharding.worker_parts(len(of_rank))[worker]
        return cls(options, worker, done[worker], positions, of_rank[part.start : part.stop])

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
        return math.ceil(len(self._reader.inputs) / self._reader.options.sharding.batch_size)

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
        state = upgrade_state(state, asdict(own.sharding), own.rank, self._worker)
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
    if last.sharding != options.sharding:
        raise SpecError(
            "the state is that of one loader worker, and resumes only with the same ranks, workers, batch size and "
            "`shuffle_bytes`. To change those, save the dataset's `state_after(steps)`."
        )
    return replace(_Reader.of(replace(options, earlier=tuple(earlier), done=0), state["worker"]), done=last.done)


def _stream(reader: _Reader, done: int) -> Generator[Any, None, None]:
    """Yield a reader's batches after its first `done` rows."""
    options = reader.options
    index, sharding = options.rows.index, options.sharding
    rows = len(reader.inputs[done:])
    if not rows:
        return
    threads = min(options.prefetch, pa.cpu_count()) if index.location.is_local else options.prefetch
    slab_rows, ahead = int(GROUP_BYTES / index.row_bytes), options.prefetch
    if options.order.shuffle is True:
        threads *= 1 if index.location.is_local else 2  # pieces are smaller than groups, so latency weighs more
        # Batches become whole a block at a time, so the next block is read while one is used.
        slab_rows = sharding.shuffle_rows // sharding.workers // BLOCKS_IN_MEMORY
        ahead = threads + math.ceil(slab_rows / index.mean_piece_rows)

    buffer = BatchBuffer(index, index.select(options.columns), rows, sharding.batch_size, slab_rows)
    with closing(buffer.batches(reader.tasks(done), threads, ahead)) as batches:
        if options.transform is None:
            yield from batches
        else:
            yield from ordered_map(options.transform, batches, options.prefetch, options.prefetch)
