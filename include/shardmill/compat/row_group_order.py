"""The order `shuffle="row-groups"`, which the first release had: whole groups, and the rows within each four."""

from collections.abc import Iterator, Sequence
from itertools import islice

import numpy as np

from shardmill.reader.buffer import ReadTask
from shardmill.reader.index import Indices, RowGroup
from shardmill.reader.training.order import EpochOrder, Stream

_SHUFFLED_TOGETHER = 4


def row_group_tasks(groups: Sequence[RowGroup], order: EpochOrder, inputs: range, done: int) -> Iterator[ReadTask]:
    """Yield what fills a reader's output after its first `done` rows. `inputs` are its positions in the epoch."""
    wanted = range(len(inputs))[done:]
    stretches = _stretches(groups, order, inputs)
    stop = 0
    while window := list(islice(stretches, _SHUFFLED_TOGETHER)):
        start, stop = stop, stop + sum(len(within) for _, within in window)
        if stop <= done:
            continue
        places = start + _permutation(order, stop - start, Stream.WINDOW, inputs.start + start)
        for group, within in window:
            own_places, places = places[: len(within)], places[len(within) :]
            filled = start if len(places) else stop
            yield ReadTask(group, _chosen_rows(group, within, order), own_places, filled).within(wanted)


def _stretches(groups: Sequence[RowGroup], order: EpochOrder, inputs: range) -> Iterator[tuple[RowGroup, range]]:
    """Yield each group that the inputs reach into, with the part of it that they cover."""
    groups = [groups[number] for number in _permutation(order, len(groups), Stream.GROUPS)]
    ends = np.cumsum([group.rows for group in groups])
    while inputs:
        position = inputs.start % int(ends[-1])
        number = int(np.searchsorted(ends, position, side="right"))
        within = range(groups[number].rows)[position - int(ends[number]) :][: len(inputs)]
        yield groups[number], within
        inputs = inputs[len(within) :]


def _chosen_rows(group: RowGroup, within: range, order: EpochOrder) -> Indices:
    """Readers that share a group take different random parts of it."""
    if len(within) == group.rows:
        return np.arange(group.rows)
    return _permutation(order, group.rows, Stream.ROWS_OF_A_SHARED_GROUP)[within.start : within.stop]


def _permutation(order: EpochOrder, count: int, stream: Stream, *which: int) -> Indices:
    return np.argsort(order.draws(count, stream, *which), kind="stable")
