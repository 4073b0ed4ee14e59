"""Batches that are drawn from several datasets in fixed proportions."""

import math
from collections.abc import Generator, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from shardmill.arrow.schemas import quoted
from shardmill.errors import ShardmillError, SpecError
from shardmill.metadata.ledger import input_key
from shardmill.reader.buffer import Batch, join_columns
from shardmill.reader.training.epoch import EpochReading
from shardmill.reader.training.iterator import LoaderPass
from shardmill.reader.training.mix_schedule import Draw, MixCursor, SourceCursor
from shardmill.reader.training.states import EpochOptions, State, check_within_pass, rows_and_order
from shardmill.reader.training.transforms import StepBatch

SOURCE = "source"  # the column that names each row's dataset
_BLOCK_BYTES = 4_000_000  # read from a source, or put together, at a time
_MAX_STEPS_TOGETHER = 64


@dataclass(frozen=True)
class MixPlan:
    """The passes over a mix. Each has the next `steps_a_pass` steps."""

    sources: Mapping[str, EpochOptions]  # each with a batch size of 1
    proportions: Mapping[str, int]
    batch_size: int
    steps_a_pass: int
    seed: int
    saved: State | None = None
    # The last that was worked out for each start, since the next is usually a little further on.
    _cursors: dict[object, MixCursor] = field(default_factory=dict, compare=False)
    has_epochs = True  # one pass differs from another

    @property
    def first_source(self) -> EpochOptions:
        return next(iter(self.sources.values()))

    @property
    def read_from(self) -> list[EpochOptions]:
        return list(self.sources.values())

    def on_rank(self, rank: int, world_size: int) -> Self:
        return self._with_sources({name: one.on_rank(rank, world_size) for name, one in self.sources.items()})

    def among_ranks(self) -> Self:
        return self._with_sources({name: one.among_ranks() for name, one in self.sources.items()})

    def pinned(self) -> Self:
        saved = self.saved["sources"] if self.saved else {}
        return self._with_sources(
            {
                name: one.of_rows(rows_and_order(saved[name], one).rows, one.order) if name in saved else one
                for name, one in self.sources.items()
            }
        )

    def _with_sources(self, sources: Mapping[str, EpochOptions]) -> Self:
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

    def reading(self, loader_pass: LoaderPass, worker: int = 0) -> "MixReading":
        return MixReading(self, loader_pass, range(worker, self.steps(loader_pass), loader_pass.workers))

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


@dataclass(frozen=True)
class MixReading:
    """One worker's steps of a pass."""

    plan: MixPlan
    loader_pass: LoaderPass
    own_steps: range

    @property
    def epoch(self) -> int:
        return self.loader_pass.epoch

    @property
    def whole_steps(self) -> int:
        return self.plan.steps_a_pass

    @property
    def steps(self) -> int:
        return len(self.own_steps)

    def batches(self, taken: int) -> Generator[StepBatch, None, None]:
        return _batches(self.plan, self.plan.cursor(self.loader_pass, self.own_steps[taken]), self.steps - taken)

    def state_after(self, taken: int) -> dict[str, Any]:
        next_step = self.own_steps[taken] if taken < self.steps else self.own_steps.stop
        return self.plan.state_after(self.loader_pass, next_step)

    def resuming(self, state: State) -> "MixReading":
        """Go on up to `steps`. The ranks, batch size, weights and sources may differ from the state's."""
        plan, next_pass = self.plan.resuming(state)
        workers = self.loader_pass.workers
        if workers > 1 and next_pass.workers != workers:
            raise SpecError(
                "the state of a loader's worker resumes only with as many workers. Save `state_after(steps)`."
            )
        return plan.reading(next_pass._replace(workers=workers))


def _batches(plan: MixPlan, cursor: MixCursor, count: int) -> Generator[StepBatch, None, None]:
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
            self._blocks = EpochReading.of(draw.options, draw.worker).blocks(draw.given, block_rows)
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
