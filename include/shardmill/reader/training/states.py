"""The options of an epoch and how far it has come, and saving that as plain JSON values."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, Self

from shardmill.errors import SpecError
from shardmill.reader.buffer import Batch
from shardmill.reader.filters import Filter, Selection
from shardmill.reader.index import Index
from shardmill.reader.training.order import BY_ROW_GROUPS, Order
from shardmill.reader.training.sharding import Layout, Stage

State = Mapping[str, Any]
_KEYS = ("snapshot", "revision", "split", "shuffle", "seed", "epoch", "rows")
_KEYS_OF_FIRST_RELEASE = ("rank", "world_size", "remainder", "share")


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


def state_of(reading: Reading, rows: int) -> dict[str, Any]:
    """`rows` is what the reader has given in its present layout, for people to read."""
    index = reading.rows.index
    state = {"snapshot": index.snapshot, "revision": index.revision, "split": index.view.split, **asdict(reading.order)}
    stages = [{**asdict(stage.layout), "done": stage.done} for stage in reading.stages]
    choice = {"first": index.view.first, "last": index.view.last, "filter": _filter_digest(reading.rows)}
    return {**state, "rows": rows, "stages": stages, **{key: value for key, value in choice.items() if value}}


def rows_and_order(state: State, reading: Reading) -> Reading:
    """Return the reading in the state's snapshot, with its seed and epoch, or refuse a state of other rows."""
    required = _KEYS if "stages" in state else (*_KEYS, *_KEYS_OF_FIRST_RELEASE)
    if missing := [key for key in required if key not in state]:
        raise SpecError(f"this is not a state from `state_dict()`: it has no {missing[0]!r}.")
    rows, view = reading.rows, reading.rows.index.view
    check_same(state, split=view.split, first=view.first, last=view.last)
    if bool(state["shuffle"]) != bool(reading.order.shuffle):
        check_same(state, shuffle=reading.order.shuffle)
    if state["snapshot"] != rows.index.snapshot:
        rows = Rows.of(rows.index.at(state["snapshot"], state["revision"]), rows.filter)
    if state.get("filter") != _filter_digest(rows):
        raise SpecError("the state was saved with another filter: the rows that match are not the same.")
    shuffle = state["shuffle"] if "stages" in state else state["shuffle"] and BY_ROW_GROUPS
    return reading.of_rows(rows, Order(shuffle, state["seed"], state["epoch"]))


def stages_in(state: State) -> list[Stage]:
    try:
        return [
            Stage(Layout(**{key: value for key, value in stage.items() if key != "done"}), stage["done"])
            for stage in state["stages"]
        ]
    except (TypeError, KeyError) as error:
        raise SpecError(f"the state's stages are not as this release of shardmill saves them: {error}.") from None


def check_same(state: State, **own: object) -> None:
    for key, value in own.items():
        if state.get(key) != value:
            raise SpecError(f"the state was saved with {key}={state.get(key)!r}, but this iterator has {value!r}.")


def _filter_digest(rows: Rows) -> str | None:
    return rows.selection.digest if rows.selection else None
