"""What is to be read in batches and how, and how far an epoch of it has come."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from shardmill.errors import SpecError
from shardmill.reader.arrays import Batch
from shardmill.reader.filters import Filter
from shardmill.reader.index import Index
from shardmill.reader.selection import Selection
from shardmill.reader.training.order import BY_ROW_GROUPS, Order
from shardmill.reader.training.sharding import Layout, Stage


@dataclass(frozen=True)
class Rows:
    """The rows of an epoch: those of one snapshot that match the filter, if there is one."""

    index: Index
    filter: Filter | None
    selection: Selection | None

    @classmethod
    def of(cls, index: Index, matcher: Filter | None) -> Self:
        return cls(index, matcher, Selection(index, matcher) if matcher else None)

    @property
    def count(self) -> int:
        return self.selection.num_rows if self.selection else self.index.num_rows


@dataclass(frozen=True)
class Reading:
    """All the arguments of `batches`."""

    rows: Rows
    order: Order
    layout: Layout
    rank: int
    shuffle_bytes: int
    columns: Sequence[str] | None
    prefetch: int
    transform: Callable[[Batch], Any] | None
    earlier: tuple[Stage, ...] = ()  # of this epoch, in other layouts
    done: int = 0  # in this layout, as a `Stage` counts it

    @property
    def stages(self) -> tuple[Stage, ...]:
        return (*self.earlier, Stage(self.layout, self.done))

    def of_rows(self, rows: Rows, order: Order) -> Self:
        """Return this reading of some rows in some order, which decide how many of them `shuffle_bytes` holds."""
        shuffle_rows = max(1, int(self.shuffle_bytes / rows.index.row_bytes)) if order.shuffle is True else 0
        return replace(self, rows=rows, order=order, layout=replace(self.layout, shuffle_rows=shuffle_rows))

    def after(self, stages: Sequence[Stage]) -> Self:
        """Return this reading as it goes on from these stages: within the last, if that has the same layout."""
        *earlier, last = stages
        if last.layout.reads_like(self.layout):
            return replace(self, earlier=tuple(earlier), done=last.done)
        if last.done and self.order.shuffle == BY_ROW_GROUPS:
            raise SpecError(
                f"an epoch in the order {BY_ROW_GROUPS!r} resumes only with the same ranks, workers and batches, and "
                f"this state was saved with {last.layout}."
            )
        return replace(self, earlier=tuple(stage for stage in stages if stage.done), done=0)
