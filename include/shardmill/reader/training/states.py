"""The options of an epoch and how far it has come, and saving that as plain JSON values."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, Self, TypeVar

from shardmill.compat.saved_states import BY_ROW_GROUPS, has_text_range
from shardmill.errors import SpecError
from shardmill.reader.filters import Filter, MatchingRows
from shardmill.reader.index import Index, RowGroup
from shardmill.reader.training.order import EpochOrder
from shardmill.reader.training.ranks import shared_index
from shardmill.reader.training.sharding import Remainder, Segment, Sharding
from shardmill.runtime.caching import cached_property
from shardmill.runtime.cores import cores

T = TypeVar("T")
State = Mapping[str, Any]
_KEYS = ("snapshot", "revision", "split", "shuffle", "seed", "epoch", "stages")
_REMOTE_BYTES, _MOST_REQUESTS = 256_000_000, 32  # under way at a time


def check_within_pass(steps: int, most: int) -> None:
    if steps > most:
        raise SpecError(
            f"`steps` is {steps:,}, but this pass over the loader has only {most:,}.",
            "Count the batches from the start of the present pass, and not from the start of training.",
        )


@dataclass(frozen=True)
class EpochRows:
    """The rows of an epoch: those of one snapshot that match the filter, if there is one."""

    index: Index
    filter: Filter | None
    matching: MatchingRows | None

    @classmethod
    def of(cls, index: Index, matcher: Filter | None) -> Self:
        return cls(index, matcher, MatchingRows(index, matcher) if matcher else None)

    @property
    def groups(self) -> list[RowGroup]:
        return self.matching.groups if self.matching else self.index.all_groups()

    @property
    def count(self) -> int:
        return self.matching.num_rows if self.matching else self.index.num_rows


@dataclass(frozen=True)
class EpochOptions:
    """The arguments of `batches` that say which rows are read, and how."""

    rows: EpochRows
    order: EpochOrder
    sharding: Sharding
    rank: int
    shuffle_bytes: int
    columns: Sequence[str] | None
    prefetch: int | None
    remainder: Remainder | None = None  # as it was given
    usual_remainder: Remainder = "drop"  # of a shuffled epoch, or of the rest of one, where none is given or saved
    earlier: tuple[Segment, ...] = ()  # of this epoch, in other shardings
    done: int = 0  # in this sharding, as a `Segment` counts it

    @property
    def segments(self) -> tuple[Segment, ...]:
        return (*self.earlier, Segment(self.sharding, self.done))

    @cached_property
    def threads(self) -> int:
        """How many row groups or pieces are read side by side."""
        index = self.rows.index
        if index.location.is_local:
            return min(self.prefetch or cores(), cores())
        if self.order.shuffle is not True or not self.rows.count:
            return self.prefetch or max(4, cores())
        # The first batch waits for many pieces, and the smaller they are, the more latency weighs.
        by_size = min(_MOST_REQUESTS, int(_REMOTE_BYTES / (index.mean_piece_rows * index.row_bytes)))
        return 2 * self.prefetch if self.prefetch else max(8, by_size // self.sharding.workers)

    def of_rows(self, rows: EpochRows, order: EpochOrder) -> Self:
        """Return these options for some rows in some order, which decide how many of them `shuffle_bytes` holds."""
        shuffle_rows = max(1, int(self.shuffle_bytes / rows.index.row_bytes)) if order.shuffle is True else 0
        return replace(self, rows=rows, order=order, sharding=replace(self.sharding, shuffle_rows=shuffle_rows))

    def like(self, saved: "EpochOptions") -> Self:
        """Return these options in a state's snapshot, with its seed."""
        return self.of_rows(saved.rows, replace(self.order, seed=saved.order.seed))

    def on_rank(self, rank: int, world_size: int) -> Self:
        """By default, every row of an epoch that is not shuffled comes once. A shuffled one has equal steps."""
        if not 0 <= rank < world_size:
            raise SpecError(f"`world_size` must be an integer of at least {rank + 1}, found {world_size!r}.")
        is_spread = world_size > 1 and not self.order.shuffle and not self.sharding.drop_last
        remainder = self.remainder or ("spread" if is_spread else self.usual_remainder)
        return replace(self, rank=rank, sharding=replace(self.sharding, world_size=world_size, remainder=remainder))

    def among_ranks(self) -> Self:
        """Return these options in the snapshot that all ranks read."""
        index = shared_index(self.rows.index, "batches")
        return self if index is self.rows.index else self.of_rows(EpochRows.of(index, self.rows.filter), self.order)

    def after(self, segments: Sequence[Segment]) -> Self:
        """Return these options going on from these segments: within the last, if that has the same sharding."""
        *earlier, last = segments
        as_saved = replace(self.sharding, remainder=self.remainder or last.sharding.remainder)
        if last.sharding.reads_like(as_saved):
            return replace(self, sharding=as_saved, earlier=tuple(earlier), done=last.done)
        if last.done and self.order.shuffle == BY_ROW_GROUPS:
            raise SpecError(
                f"an epoch in the order {BY_ROW_GROUPS!r} resumes only with the same ranks, workers and batches, and "
                f"this state was saved with {last.sharding}."
            )
        earlier = [segment for segment in segments if segment.done]
        if earlier and not self.remainder and self.usual_remainder == "even":  # so few rows may be left that it matters
            return replace(self, sharding=replace(self.sharding, remainder="even"), earlier=tuple(earlier), done=0)
        return replace(self, earlier=tuple(earlier), done=0)


def which_epoch(options: EpochOptions) -> dict[str, Any]:
    """Return the part of a state that says which rows its epoch has, and in which order."""
    index = options.rows.index
    state = {"snapshot": index.snapshot, "revision": index.revision, "split": index.view.split, **asdict(options.order)}
    choice = {"first": index.view.first, "last": index.view.last, "filter": _filter_digest(options.rows)}
    if (index.view.first or index.view.last) and not index.view.is_text_range:
        choice["range"] = "by kind"
    return state | {key: value for key, value in choice.items() if value}


def state_of(options: EpochOptions, rows: int, segments: Sequence[Segment] = ()) -> dict[str, Any]:
    """`rows` is what the reader has given in its present sharding, for people to read."""
    stages = [
        {**asdict(one.sharding), "done": one.done, **({"by_worker": list(one.by_worker)} if one.by_worker else {})}
        for one in segments or options.segments
    ]
    return which_epoch(options) | {"rows": rows, "stages": stages}


def rows_and_order(state: State, options: EpochOptions, length: str | None = None) -> EpochOptions:
    """Return the options in the state's snapshot, with its seed and epoch, or refuse a state of other rows."""
    if missing := [key for key in _KEYS if key not in state]:
        raise SpecError(f"this is not a state from `state_dict()`: it has no {missing[0]!r}.")
    rows, view = options.rows, replace(options.rows.index.view, is_text_range=has_text_range(state))
    if view.is_text_range:
        view = replace(view, first=state.get("first"), last=state.get("last"))
    _check_same(state, split=view.split, first=view.first, last=view.last, length=length)
    if bool(state["shuffle"]) != bool(options.order.shuffle):
        _check_same(state, shuffle=options.order.shuffle)
    if state["snapshot"] != rows.index.snapshot or view != rows.index.view:
        index = rows.index.at(state["snapshot"], state["revision"], view)
        try:
            index.select(options.columns)
        except SpecError as error:
            raise SpecError(f"the state goes on in snapshot {index.snapshot}, in which {error}") from None
        rows = EpochRows.of(index, rows.filter)
    if state.get("filter") != _filter_digest(rows):
        raise SpecError("the state was saved with another filter: the rows that match are not the same.")
    return options.of_rows(rows, EpochOrder(state["shuffle"], state["seed"], state["epoch"]))


def segments_in(state: State) -> list[Segment]:
    def segment(done: int, by_worker: Sequence[int] = (), **sharding: Any) -> Segment:
        return Segment(Sharding(**sharding), done, tuple(by_worker))

    return stages_in(state, segment)


def stages_in(state: State, segment: Callable[..., T]) -> list[T]:
    """A state calls its segments stages."""
    try:
        return [segment(**stage) for stage in state["stages"]]
    except (TypeError, KeyError) as error:
        raise SpecError(f"the state's stages are not as this release of shardmill saves them: {error}.") from None


def _check_same(state: State, **own: object) -> None:
    for key, value in own.items():
        if state.get(key) != value:
            raise SpecError(f"the state was saved with {key}={state.get(key)!r}, but this iterator has {value!r}.")


def _filter_digest(rows: EpochRows) -> str | None:
    return rows.matching.digest if rows.matching else None
