"""Training states that earlier releases saved, and the order that only such a state still asks for.

That order takes whole row groups, and mixes the rows within each four. Format 1 had no other, and format 2 offered it
as `shuffle="row-groups"`. It is kept so that a saved epoch ends with just the rows that it has not seen.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from shardmill.errors import SpecError

BY_ROW_GROUPS: Literal["row-groups"] = "row-groups"

_KEYS_OF_FORMAT_1 = ("shuffle", "rows", "rank", "world_size", "remainder", "share")
_SHUFFLED_TOGETHER = 4
_GROUPS, _ROWS_OF_A_SHARED_GROUP, _WINDOW = range(3)  # the streams of random numbers


def upgrade_state(state: Mapping[str, Any], sharding: Mapping[str, Any], rank: int, worker: int) -> Mapping[str, Any]:
    """Return a state in today's form. One of format 1 is that of one reader, which must be shared out as it was."""
    if "stages" in state or not all(key in state for key in _KEYS_OF_FORMAT_1):
        return state
    for key, value in {"rank": rank, "world_size": sharding["world_size"], "remainder": sharding["remainder"]}.items():
        if state[key] != value:
            raise SpecError(f"the state was saved with {key}={state[key]!r}, but this iterator has {value!r}.")
    segment = {**sharding, "shuffle_rows": 0, "done": state["rows"]}
    return {**state, "shuffle": state["shuffle"] and BY_ROW_GROUPS, "stages": [segment], "worker": worker}


def check_share(state: Mapping[str, Any], inputs: range) -> None:
    """Format 1 saved a reader's positions in the epoch, in place of the options that gave it those."""
    if "share" in state and range(*state["share"]) != inputs:
        raise SpecError("the state was saved with another batch size, `drop_last`, or number of loader workers.")


def has_text_range(state: Mapping[str, Any]) -> bool:
    """Format 2 took every partition whose name lay between `first` and `last` as text. Its epoch ends with those."""
    return bool(state.get("first") or state.get("last")) and "range" not in state


def text_range(partitions: Iterable[str], first: str | None, last: str | None) -> list[str]:
    return [name for name in partitions if (first or name) <= name <= (last or name)]


@dataclass(frozen=True)
class RowGroupOrder:
    """One epoch over row groups that have so many rows."""

    group_rows: Sequence[int]
    seed: int
    epoch: int

    def reads(self, inputs: range, done: int) -> Iterator[tuple[int, NDArray[np.intp], NDArray[np.intp], int]]:
        """Yield the fields of each `ReadTask` of the reader that has these positions, with its group as a number."""
        stretches = self._stretches(inputs)
        stop = 0
        while window := list(islice(stretches, _SHUFFLED_TOGETHER)):
            start, stop = stop, stop + sum(len(within) for _, within in window)
            if stop <= done:
                continue
            places = start + self._permutation(stop - start, _WINDOW, inputs.start + start)
            for group, within in window:
                own_places, places = places[: len(within)], places[len(within) :]
                yield group, self._chosen_rows(group, within), own_places, start if len(places) else stop

    def _stretches(self, inputs: range) -> Iterator[tuple[int, range]]:
        """Yield each group that the inputs reach into, with the part of it that they cover."""
        groups = self._permutation(len(self.group_rows), _GROUPS).tolist()
        ends = np.cumsum([self.group_rows[group] for group in groups])
        while inputs:
            position = inputs.start % int(ends[-1])
            place = int(np.searchsorted(ends, position, side="right"))
            within = range(self.group_rows[groups[place]])[position - int(ends[place]) :][: len(inputs)]
            yield groups[place], within
            inputs = inputs[len(within) :]

    def _chosen_rows(self, group: int, within: range) -> NDArray[np.intp]:
        """Readers that share a group take different random parts of it."""
        rows = self.group_rows[group]
        if len(within) == rows:
            return np.arange(rows)
        return self._permutation(rows, _ROWS_OF_A_SHARED_GROUP)[within.start : within.stop]

    def _permutation(self, count: int, *stream: int) -> NDArray[np.intp]:
        return np.argsort(np.random.PCG64([self.seed, self.epoch, *stream]).random_raw(count), kind="stable")
