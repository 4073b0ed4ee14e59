"""Batches that are drawn from several datasets in fixed proportions."""

import math
from collections.abc import Generator, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from shardmill.arrow.schemas import quoted
from shardmill.errors import ShardmillError, SpecError
from shardmill.metadata.ledger import input_key
from shardmill.reader.buffer import Batch, join_columns
from shardmill.reader.training.epoch import read_share
from shardmill.reader.training.mix_schedule import Draw, MixCursor, SourceCursor
from shardmill.reader.training.states import EpochOptions, LoaderPass, State, check_within_pass
from shardmill.reader.training.transforms import StepId, Transform, apply_transform

SOURCE = "source"  # the column that names each row's dataset
_BLOCK_BYTES = 4_000_000  # read from a source, or put together, at a time
_MAX_STEPS_TOGETHER = 64


@dataclass(frozen=True)
class MixPlan:
    """All the arguments of a mix's `batches`. Each pass over a loader has the next `steps_a_pass` steps."""

    sources: Mapping[str, EpochOptions]  # each with a batch size of 1
    proportions: Mapping[str, int]
    batch_size: int
    steps_a_pass: int
    seed: int
    transform: Transform | None
    saved: State | None = None
    # The last that was worked out for each start, since the next is usually a little further on.
    _cursors: dict[object, MixCursor] = field(default_factory=dict, compare=False)

    @property
    def first_source(self) -> EpochOptions:
        return next(iter(self.sources.values()))

    def on_rank(self, rank: int, world_size: int) -> Self:
        sources = {name: one.on_rank(rank, world_size).among_ranks() for name, one in self.sources.items()}
        return self if sources == self.sources else replace(self, sources=sources, _cursors={})

    def resuming(self, state: State) -> tuple[Self, LoaderPass]:
        if missing := [
            key
            for key in ("sources", "proportions", "seed", "epoch", "done", "step", "rows", "workers")
            if key not in state
        ]:
            raise SpecError(f"this is not the state of a mix: it has no {missing[0]!r}.")
        if state["done"] > self.steps_a_pass:
            raise SpecError(f"the state was saved after step {state['done']:,}, but `steps` is {self.steps_a_pass:,}.")
        plan = replace(self, saved=state, seed=state["seed"], _cursors={})
        next_pass = LoaderPass(state["epoch"], state["workers"], is_resumed=True)
        plan.cursor(next_pass, 0)  # refuses a source that is not the state's
        return plan, next_pass

    def start(self, loader_pass: LoaderPass, worker: int) -> "MixedBatches":
        return MixedBatches(self, loader_pass, worker)

    def steps(self, loader_pass: LoaderPass) -> int:
        return self.steps_a_pass - (self.saved["done"] if self.saved and loader_pass.is_resumed else 0)

    def cursor(self, loader_pass: LoaderPass, steps: int) -> MixCursor:
        """Return where the mix stands after so many steps of a pass."""
        saved = (
            self.saved if self.saved and (loader_pass.is_resumed or loader_pass.epoch > self.saved["epoch"]) else None
        )
        first_step = saved["step"] - saved["done"] - saved["epoch"] * self.steps_a_pass if saved else 0
        step = first_step + (loader_pass.epoch + 1) * self.steps_a_pass - self.steps(loader_pass) + steps
        key = (saved is not None, loader_pass.workers)
        if key not in self._cursors or self._cursors[key].step > step:
            self._cursors[key] = self._first_cursor(saved or {}, loader_pass.workers)
        return self._cursors[key].skip_to(step).copy()

    def _first_cursor(self, saved: State, workers: int) -> MixCursor:
        sources = {}
        for name, options in self.sources.items():
            order = replace(options.order, seed=input_key(f"{self.seed} {name}") >> 12)  # JavaScript holds 53 bits
            loaded = replace(options, order=order, sharding=replace(options.sharding, workers=workers))
            try:
                sources[name] = SourceCursor.of(loaded, saved.get("sources", {}).get(name))
            except ShardmillError as error:
                advice = "If this is another dataset than the state's, give it another name."
                raise type(error)(f"source {quoted(name)}: {error}", advice) from None
        rows = saved["rows"] if saved.get("proportions") == self.proportions else 0
        return MixCursor(sources, self.proportions, self.batch_size, workers, saved.get("step", 0), rows)

    def state_after(self, loader_pass: LoaderPass, steps: int) -> dict[str, Any]:
        """A source that has been removed keeps its place, in case it comes back."""
        check_within_pass(steps, self.steps(loader_pass))
        cursor = self.cursor(loader_pass, steps)
        removed = self.saved["sources"] if self.saved else {}
        return {
            "sources": {**removed, **{name: source.state() for name, source in cursor.sources.items()}},
            "proportions": dict(self.proportions),
            "seed": self.seed,
            "epoch": loader_pass.epoch,
            "done": self.steps_a_pass - self.steps(loader_pass) + steps,
            "step": cursor.step,
            "rows": cursor.rows,
            "workers": loader_pass.workers,
        }


class MixedBatches(Iterator[Any]):
    """A mix's steps. Its threads end when it runs out, is closed, or is no longer referred to."""

    def __init__(self, plan: MixPlan, loader_pass: LoaderPass, worker: int = 0) -> None:
        self._plan = plan
        self._pass = loader_pass
        self._steps = range(worker, plan.steps(loader_pass), loader_pass.workers)  # those still to come
        self._stream: Generator[Any, None, None] | None = None

    def __len__(self) -> int:
        return self._plan.steps_a_pass

    @property
    def epoch(self) -> int:
        return self._pass.epoch

    @property
    def steps_left(self) -> int:
        return len(self._steps)

    def __next__(self) -> Any:
        if self._stream is None:
            self._stream = _stream(self._plan, self._pass, self._steps)
        try:
            batch = next(self._stream)
        except BaseException:
            self._stream = None  # asking again goes on from the same step
            raise
        self._steps = self._steps[1:]
        return batch

    def state_dict(self) -> dict[str, Any]:
        """Where this iterator stands, as plain JSON values. At a common step, any rank's state serves for all."""
        return self._plan.state_after(self._pass, self._steps[0] if self._steps else self._plan.steps(self._pass))

    def load_state_dict(self, state: State) -> None:
        """Go on from a saved state, up to `steps`. The ranks, batch size, weights and sources may differ."""
        plan, next_pass = self._plan.resuming(state)
        if self._pass.workers > 1 and next_pass.workers != self._pass.workers:
            raise SpecError(
                "the state of a loader's worker resumes only with as many workers. Save `state_after(steps)`."
            )
        self.close()
        self._plan, self._pass = plan, next_pass._replace(workers=self._pass.workers)
        self._steps = range(0, plan.steps(next_pass), self._pass.workers)

    def close(self) -> None:
        if self._stream:
            self._stream.close()
        self._stream = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _stream(plan: MixPlan, loader_pass: LoaderPass, steps: range) -> Generator[Any, None, None]:
    if steps:
        with closing(_batches(plan, plan.cursor(loader_pass, steps[0]), len(steps))) as batches:
            yield from apply_transform(batches, plan.transform, plan.first_source.prefetch)


def _batches(plan: MixPlan, cursor: MixCursor, count: int) -> Generator[tuple[Batch, StepId], None, None]:
    """Yield one worker's batches, from the cursor's step on. Several are put together at a time."""
    steps = range(cursor.step, cursor.step + count * cursor.workers, cursor.workers)
    batch_bytes = plan.batch_size * max(source.rows.index.row_bytes for source in plan.sources.values())
    together = min(_MAX_STEPS_TOGETHER, math.ceil(_BLOCK_BYTES / batch_bytes))
    readers = {name: _SourceReader(name) for name in plan.sources}

    def read(step: int) -> Iterator[Batch]:
        for name, draws in cursor.skip_to(step).next_step().items():
            for draw in draws:
                yield from readers[name].read(draw)

    try:
        for run in (steps[start : start + together] for start in range(0, count, together)):
            parts = [part for step in run for part in read(step)]
            block = {name: join_columns([part[name] for part in parts]) for name in parts[0]}
            for number, step in enumerate(run):
                rows = slice(number * plan.batch_size, (number + 1) * plan.batch_size)
                yield {name: values[rows] for name, values in block.items()}, (plan.seed, plan.first_source.rank, step)
    finally:
        for reader in readers.values():
            reader.close()


class _SourceReader:
    """Reads a source's segments in blocks, and cuts draws from those."""

    def __init__(self, name: str) -> None:
        self._name = np.array([name], object)
        self._options: EpochOptions | None = None
        self._blocks: Generator[Batch, None, None] | None = None
        self._block: Batch = {}
        self._unused = range(0)  # of the block's rows

    def read(self, draw: Draw) -> Iterator[Batch]:
        if self._blocks is None or draw.options is not self._options:
            self.close()
            block_rows = draw.rows if draw.is_last else max(1, int(_BLOCK_BYTES / draw.options.rows.index.row_bytes))
            self._options, self._unused = draw.options, range(0)
            self._blocks = read_share(draw.options, draw.worker, draw.given, block_rows)
        missing = draw.rows
        while missing:
            if not self._unused:
                block = next(self._blocks)
                self._unused = range(len(next(iter(block.values()))))
                self._block = block | {SOURCE: self._name.repeat(len(self._unused))}
            rows, self._unused = self._unused[:missing], self._unused[missing:]
            missing -= len(rows)
            yield {name: values[rows.start : rows.stop] for name, values in self._block.items()}

    def close(self) -> None:
        if self._blocks:
            self._blocks.close()
