"""Saved states: where an epoch stands, as plain JSON values."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from shardmill.errors import SpecError
from shardmill.reader.training.order import BY_ROW_GROUPS, Order
from shardmill.reader.training.reading import Reading, Rows
from shardmill.reader.training.sharding import Layout, Stage

State = Mapping[str, Any]
_KEYS = ("snapshot", "revision", "split", "shuffle", "seed", "epoch", "rows")
_KEYS_OF_FIRST_RELEASE = ("rank", "world_size", "remainder", "share")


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
