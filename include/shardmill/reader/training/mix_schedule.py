"""Which rows of which source each step of a mix has. This is arithmetic, and the same on every rank.

At each step all ranks take the same number of rows from a source. A source's passes are epochs, each read in
segments as a resumed epoch is. A new segment starts whenever a worker's share of the last one is used up.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

from shardmill.reader.training import states
from shardmill.reader.training.sharding import Segment
from shardmill.reader.training.states import EpochOptions, State


class Draw(NamedTuple):
    """Rows that follow one another in a worker's share of a segment."""

    options: EpochOptions  # of that segment, on this rank
    worker: int
    given: int  # before these
    rows: int
    is_last: bool = False  # of the segment


@dataclass
class SourceCursor:
    """How far one source has been read."""

    loaded: EpochOptions  # with this run's ranks and workers, and the snapshot that a new pass reads
    options: EpochOptions  # of the open segment
    by_worker: list[int]  # the rows that each worker of a rank has taken in it
    left: int  # of the pass, when it was opened

    @classmethod
    def of(cls, loaded: EpochOptions, state: State | None = None) -> Self:
        options, by_worker = loaded, [0] * loaded.sharding.workers
        if state:
            segments = states.segments_in(state)
            options = states.rows_and_order(state, loaded)
            if segments[-1].sharding == options.sharding:
                by_worker = list(segments.pop().by_worker)
            options = replace(options, earlier=tuple(segment for segment in segments if segment.done))
        read = sum(segment.sharding.world_size * segment.done for segment in options.earlier)
        return cls(loaded, options, by_worker, options.rows.count - read)

    def state(self) -> dict[str, Any]:
        segments = (*self.options.earlier, Segment(self.options.sharding, sum(self.by_worker), self.by_worker))
        return states.state_of(self.options, sum(one.sharding.world_size * one.done for one in segments), segments)

    def draw(self, rows: int, worker: int) -> list[Draw]:
        """Let every rank take so many rows, and return where this rank finds its own."""
        sharding = self.loaded.sharding
        draws: list[Draw] = []
        while rows:
            each = self.left // sharding.world_size
            room = each * (worker + 1) // sharding.workers - each * worker // sharding.workers
            if taken := min(rows, room - self.by_worker[worker]):
                draws.append(Draw(self.options, worker, self.by_worker[worker], taken))
                self.by_worker[worker] += taken
                rows -= taken
            elif any(self.by_worker):  # what is left is shared out anew
                self._close(Segment(self.options.sharding, sum(self.by_worker), tuple(self.by_worker)))
            elif not self.left:
                self._start_next_pass()
            elif each:
                draws += self._draw_once(range(sharding.world_size), min(rows, each))
                rows -= min(rows, each)
            else:
                draws += self._draw_across_passes()
                rows -= 1
        return draws

    def _draw_once(self, ranks: range, rows: int) -> list[Draw]:
        """Take rows in a segment of their own, where too few of a pass are left to share among workers."""
        sharding = replace(self.options.sharding, world_size=len(ranks), workers=1)
        options = replace(self.options, sharding=sharding, rank=self.loaded.rank - ranks.start)
        self._close(Segment(sharding, rows))
        return [Draw(options, 0, 0, rows, is_last=True)] if self.loaded.rank in ranks else []

    def _draw_across_passes(self) -> list[Draw]:
        """Fewer rows are left than there are ranks. The first ranks get those, and the others start the next pass."""
        draws = []
        waiting = range(self.loaded.sharding.world_size)
        while waiting:
            if not self.left:
                self._start_next_pass()
            served, waiting = waiting[: self.left], waiting[self.left :]
            draws += self._draw_once(served, 1)
        return draws

    def _close(self, segment: Segment) -> None:
        self.options = replace(self.options, earlier=(*self.options.earlier, segment))
        self.by_worker = [0] * len(self.by_worker)
        self.left -= segment.sharding.world_size * segment.done

    def _start_next_pass(self) -> None:
        self.options = replace(self.loaded, order=replace(self.options.order, epoch=self.options.order.epoch + 1))
        self.left = self.options.rows.count


@dataclass
class MixCursor:
    """How far a mix has been read."""

    sources: dict[str, SourceCursor]
    proportions: Mapping[str, int]
    batch_size: int
    workers: int
    step: int = 0  # since the start of training
    rows: int = 0  # that each rank has had in these proportions

    def copy(self) -> Self:
        sources = {name: replace(one, by_worker=list(one.by_worker)) for name, one in self.sources.items()}
        return replace(self, sources=sources)

    def next_step(self) -> dict[str, list[Draw]]:
        before = apportion(self.rows, self.proportions)
        after = apportion(self.rows + self.batch_size, self.proportions)
        worker = self.step % self.workers
        self.step += 1
        self.rows += self.batch_size
        return {name: source.draw(after[name] - before[name], worker) for name, source in self.sources.items()}

    def skip_to(self, step: int) -> Self:
        while self.step < step:
            self.next_step()
        return self


def apportion(rows: int, proportions: Mapping[str, int]) -> dict[str, int]:
    """Return how many of the first rows each source has. No count ever falls as the rows grow."""
    counts = {}
    whole = sum(proportions.values())
    for name, part in proportions.items():
        counts[name] = rows * part // whole if part else 0
        rows -= counts[name]
        whole -= part
    return counts
