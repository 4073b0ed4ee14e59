"""Training batches: fetched and decoded in the background, shuffled, shared among ranks, and resumable."""

import threading
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import asdict, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import pyarrow as pa

from shardmill.errors import SpecError
from shardmill.reader.arrays import Array, blank, joined, masked, to_numpy
from shardmill.reader.index import Index
from shardmill.reader.order import Indices, Order, Stretch, chosen_rows, windows
from shardmill.tables.values import as_array
from shardmill.threads import ordered_map

Batch = dict[str, Array]
_DECODE_BYTES = 1 << 22  # at a time, so that rows are moved to their places from the processor's cache


class Batches(Iterator[Batch]):
    """One epoch. Its threads end when it runs out, is closed, or is no longer referred to."""

    def __init__(
        self,
        index: Index,
        order: Order,
        batch_size: int,
        columns: Sequence[str] | None,
        drop_last: bool,
        prefetch: int,
        worker: tuple[int, int] = (0, 1),
    ) -> None:
        self._index, self._order, self._columns = index, order, columns
        self._batch_size, self._drop_last, self._prefetch, self._worker = batch_size, drop_last, prefetch, worker
        self._done = 0  # rows of the share
        self._stream: Generator[Batch, None, None] | None = None
        index.select(columns)

    def __len__(self) -> int:
        return -(-len(self._share) // self._batch_size)

    def __next__(self) -> Batch:
        if self._stream is None:
            plan = windows(self._index.all_groups(), self._order, self._share)
            rows = _rows(self._index, self._index.select(self._columns), self._order, plan, self._done, self._prefetch)
            self._stream = _batched(rows, self._batch_size)
        try:
            batch = next(self._stream)
        except StopIteration:
            raise
        except BaseException:
            self._stream = None  # asking again goes on from the same row
            raise
        self._done += len(next(iter(batch.values())))
        return batch

    def state_dict(self) -> dict[str, Any]:
        """Where this iterator stands, as plain JSON values."""
        index = self._index
        where = {"snapshot": index.snapshot, "revision": index.revision, "split": index.view.split}
        return {**where, **asdict(self._order), "share": [self._share.start, self._share.stop], "rows": self._done}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a saved state: in its snapshot, with its seed and epoch."""
        own = self.state_dict()
        if missing := own.keys() - state.keys():
            raise SpecError(f"this is not a state from `state_dict()`: it has no {min(missing)!r}.")
        for key in ("split", "shuffle", "rank", "world_size", "remainder"):
            if state[key] != own[key]:
                raise SpecError(f"the state was saved with {key}={state[key]!r}, but this iterator has {own[key]!r}.")
        self.close()
        if state["snapshot"] != own["snapshot"]:
            self._index = self._index.at(state["snapshot"], state["revision"])
            del self._share
        if list(state["share"]) != [self._share.start, self._share.stop]:
            raise SpecError("the state was saved with another batch size, `drop_last`, or number of loader workers.")
        self._order, self._done = replace(self._order, seed=state["seed"], epoch=state["epoch"]), state["rows"]

    def close(self) -> None:
        if self._stream:
            self._stream.close()
        self._stream = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @cached_property
    def _share(self) -> range:
        """Loader workers divide a rank's share by whole batches, so their number does not change how many there are."""
        share, size, (worker, workers) = self._order.share(self._index.num_rows), self._batch_size, self._worker
        count = len(share) // size if self._drop_last else -(-len(share) // size)
        return share[count * worker // workers * size : count * (worker + 1) // workers * size]


class _Window:
    """Rows from a few row groups, which threads decode straight into their shuffled places."""

    def __init__(self, stretches: list[Stretch], order: Order) -> None:
        self.stretches, self.rows = stretches, sum(len(stretch.within) for stretch in stretches)
        self._order = order
        self._values: Batch = {}
        self._masks: Batch = {}
        self._lock = threading.Lock()

    @cached_property
    def _places(self) -> Indices:
        return self._order.permutation(self.rows, 2, self.stretches[0].position)

    def fill(self, stretch: Stretch, index: Index, schema: pa.Schema) -> None:
        group, first = stretch.group, stretch.position - self.stretches[0].position
        places = np.full(group.rows, -1)
        with self._lock:
            places[chosen_rows(stretch, self._order)] = self._places[first : first + len(stretch.within)]
        for table in index.tables(group, schema, _DECODE_BYTES):
            targets, places = places[: len(table)], places[len(table) :]
            if not (wanted := targets >= 0).all():
                table, targets = table.filter(wanted), targets[wanted]
            for name in schema.names if len(table) else ():
                values, mask = to_numpy(as_array(table[name]))
                self._array(self._values, name, values)[targets] = values
                if mask is not None:
                    self._array(self._masks, name, mask)[targets] = mask

    def _array(self, arrays: Batch, name: str, like: Array) -> Array:
        with self._lock:
            if name not in arrays:
                arrays[name] = blank(self.rows, like)
            return arrays[name]

    def columns(self, names: list[str]) -> Batch:
        return {name: masked(self._values[name], self._masks.get(name)) for name in names}


def _rows(
    index: Index, schema: pa.Schema, order: Order, plan: Iterator[list[Stretch]], skip: int, prefetch: int
) -> Generator[Batch, None, None]:
    def tasks() -> Iterator[tuple[_Window, Stretch]]:
        nonlocal skip
        started = False
        for window in (_Window(stretches, order) for stretches in plan):
            if started := started or skip < window.rows:
                yield from ((window, stretch) for stretch in window.stretches)
            else:
                skip -= window.rows

    def fill(task: tuple[_Window, Stretch]) -> tuple[_Window, Stretch]:
        task[0].fill(task[1], index, schema)
        return task

    with closing(ordered_map(fill, tasks(), prefetch, prefetch)) as filled:
        for window, stretch in filled:
            if stretch is window.stretches[-1]:
                yield {name: values[skip:] for name, values in window.columns(schema.names).items()}
                skip = 0


def _batched(pieces: Generator[Batch, None, None], size: int) -> Generator[Batch, None, None]:
    waiting: list[Batch] = []
    count = 0

    def flush() -> Batch:
        batch = {name: joined([part[name] for part in waiting]) for name in waiting[0]}
        waiting.clear()
        # Whether an array is masked depends on its own rows, not on those that were read with it.
        return {
            name: one.data if isinstance(one, np.ma.MaskedArray) and not one.mask.any() else one
            for name, one in batch.items()
        }

    with closing(pieces):
        for piece in pieces:
            start, rows = 0, len(next(iter(piece.values())))
            while start < rows:
                stop = min(rows, start + size - count)
                waiting.append({name: values[start:stop] for name, values in piece.items()})
                start, count = stop, (count + stop - start) % size
                if not count:
                    yield flush()
    if waiting:
        yield flush()
