"""Training batches: fetched and decoded in the background, shuffled, shared among ranks, and resumable."""

import math
from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any, Self

import pyarrow as pa

from shardmill.compat.row_group_order import row_group_deliveries
from shardmill.errors import SpecError
from shardmill.parquet.writing.shards import GROUP_BYTES
from shardmill.reader.buffer import Delivery, Output
from shardmill.reader.training import states
from shardmill.reader.training.order import BY_ROW_GROUPS, Positions, sequence_of
from shardmill.reader.training.sharding import deliveries, left_after
from shardmill.reader.training.shuffle import BLOCKS_IN_MEMORY
from shardmill.reader.training.states import Reading
from shardmill.runtime.threads import ordered_map


@dataclass(frozen=True)
class _Reader:
    """One worker of one rank, at the point where it starts."""

    reading: Reading
    worker: int
    done: int  # of its own rows, counted as a `Stage` counts them
    positions: Positions
    inputs: range  # its part of its rank's

    @classmethod
    def of(cls, reading: Reading, turn: int) -> Self:
        """Return the worker whose batch comes so many turns from now."""
        positions = left_after(reading.earlier, reading.rows.count, reading.order)
        of_rank = reading.layout.rank_inputs(len(positions), reading.rank)
        done, next_worker = reading.layout.turns(len(of_rank), reading.done)
        worker = (next_worker + turn) % reading.layout.workers
        part = reading.layout.worker_parts(len(of_rank))[worker]
        return cls(reading, worker, done[worker], positions, of_rank[part.start : part.stop])

    def deliveries(self, done: int) -> Iterator[Delivery]:
        reading = self.reading
        index, order = reading.rows.index, reading.order
        if order.shuffle == BY_ROW_GROUPS:
            return row_group_deliveries(index.all_groups(), order, self.inputs, done)
        share = reading.layout.share(len(self.positions), reading.rank, self.worker, order, len(reading.earlier))
        return deliveries(sequence_of(index, reading.rows.selection, order), self.positions, share, done)


class Batches(Iterator[Any]):
    """One epoch. Its threads end when it runs out, is closed, or is no longer referred to."""

    def __init__(self, reading: Reading, worker: int = 0) -> None:
        self._reader = _Reader.of(reading, worker)
        self._worker = worker
        self._done = self._reader.done
        self._stream: Generator[Any, None, None] | None = None

    def __len__(self) -> int:
        return math.ceil(len(self._reader.inputs) / self._reader.reading.layout.batch_size)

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
        self._done += self._reader.reading.layout.batch_size
        return batch

    def state_dict(self) -> dict[str, Any]:
        """Where this iterator stands, as plain JSON values. At a common step, any rank's state serves for all."""
        reader = self._reader
        state = states.state_of(replace(reader.reading, done=self._done), min(self._done, len(reader.inputs)))
        return state if reader.reading.layout.workers == 1 else {**state, "worker": reader.worker}

    def load_state_dict(self, state: states.State) -> None:
        """Go on from a saved state: in its snapshot, with its seed and epoch, and with the rows not yet seen.

        The number of ranks and the batch size may differ from the state's. If they do not, the order is the same too.
        """
        reading = states.rows_and_order(state, self._reader.reading)
        if "stages" not in state:
            reader = _resumed_from_first_release(state, reading, self._worker)
        elif "worker" in state:
            reader = _resumed_worker(state, reading)
        else:
            reader = _Reader.of(reading.after(states.stages_in(state)), self._worker)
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


def _resumed_worker(state: states.State, reading: Reading) -> _Reader:
    """A loader that saves each worker's state knows nothing of the others' steps, so the layout must stay."""
    *earlier, last = states.stages_in(state)
    if last.layout != reading.layout:
        raise SpecError(
            "the state is that of one loader worker, and resumes only with the same ranks, workers, batch size and "
            "`shuffle_bytes`. To change those, save the dataset's `state_after(steps)`."
        )
    return replace(_Reader.of(replace(reading, earlier=tuple(earlier), done=0), state["worker"]), done=last.done)


def _resumed_from_first_release(state: states.State, reading: Reading, worker: int) -> _Reader:
    layout = reading.layout
    states.check_same(state, rank=reading.rank, world_size=layout.world_size, remainder=layout.remainder)
    reader = _Reader.of(replace(reading, earlier=(), done=0), worker)
    if range(*state["share"]) != reader.inputs:
        raise SpecError("the state was saved with another batch size, `drop_last`, or number of loader workers.")
    return replace(reader, done=state["rows"])


def _stream(reader: _Reader, done: int) -> Generator[Any, None, None]:
    """Yield a reader's batches after its first `done` rows."""
    reading = reader.reading
    index, layout = reading.rows.index, reading.layout
    rows = len(reader.inputs[done:])
    if not rows:
        return
    threads = min(reading.prefetch, pa.cpu_count()) if index.location.is_local else reading.prefetch
    slab_rows, ahead = int(GROUP_BYTES / index.row_bytes), reading.prefetch
    if reading.order.shuffle is True:
        threads *= 1 if index.location.is_local else 2  # pieces are smaller than groups, so latency weighs more
        # Batches become whole a block at a time, so the next block is read while one is used.
        slab_rows = layout.shuffle_rows // layout.workers // BLOCKS_IN_MEMORY
        ahead = threads + math.ceil(slab_rows / index.mean_piece_rows)

    output = Output(index, index.select(reading.columns), rows, layout.batch_size, slab_rows)
    with closing(output.batches(reader.deliveries(done), threads, ahead)) as batches:
        if reading.transform is None:
            yield from batches
        else:
            yield from ordered_map(reading.transform, batches, reading.prefetch, reading.prefetch)
