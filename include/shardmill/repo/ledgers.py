"""Which partition holds an input. Runs, pushes and copies all ask here."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

import numpy as np

from shardmill.compat.earlier_writers import pushed_inputs
from shardmill.metadata.head import PartitionState
from shardmill.metadata.ledger import LedgerPart, LedgerRow, content_key
from shardmill.names import APPENDED
from shardmill.repo.snapshot import Snapshot
from shardmill.runtime.threads import parallel_map


class Held(NamedTuple):
    """An input, and where its rows are."""

    input: LedgerRow
    partition: str
    splits: frozenset[str]  # none if the partition was dropped

    @property
    def is_exclusive(self) -> bool:
        """Rows from memory may well come again in a partition of another name. A file may not, nor may an append."""
        return bool(self.input.file) or self.partition.startswith(APPENDED)


class Ledgers:
    """Reads lists of inputs as they are needed. A list is named after its content, so it is read once for all heads."""

    def __init__(self, known: Iterable[LedgerPart] = ()) -> None:
        self._lists = {one.name: one for one in known}

    def find(self, snapshot: Snapshot, partitions: Iterable[str], keys: Collection[int] | None = None) -> list[Held]:
        """Return the inputs of some of a snapshot's partitions: all, or those that have any of these keys."""
        return self.find_in(snapshot, {name: snapshot.head.state_of(name) for name in partitions}, keys)

    def find_in(
        self, snapshot: Snapshot, states: Mapping[str, PartitionState], keys: Collection[int] | None = None
    ) -> list[Held]:
        """Like `find`, for states that the snapshot need not have yet."""
        self._read(snapshot, states)
        wanted = None if keys is None else set(keys) - {0}
        sorted_keys = None if wanted is None else np.sort(np.fromiter(wanted, np.uint64))
        found = []
        for partition, state in states.items():
            splits = state.summary.splits if state.summary else {}
            for name in sorted(state.ledger_parts):
                having = frozenset(split for split, one in splits.items() if one.origin and one.origin.inputs == name)
                found += [Held(one, partition, having) for one in self._lists[name].ids(sorted_keys)]
            for split, summary in splits.items():  # each split as a whole counts as an input too
                for one in (LedgerRow(values=content_key(summary.content)), *pushed_inputs(summary)):
                    if wanted is None or not wanted.isdisjoint(one):
                        found.append(Held(one, partition, frozenset({split})))
        return found

    def _read(self, snapshot: Snapshot, states: Mapping[str, PartitionState]) -> None:
        needed = {name: partition for partition, state in states.items() for name in sorted(state.ledger_parts)}
        unread = [name for name in needed if name not in self._lists]
        for name, found in zip(
            unread, parallel_map(lambda name: snapshot.ledger_part(needed[name], name), unread), strict=True
        ):
            if found is None:
                raise snapshot.lost_part_error(needed[name], name)
            self._lists[name] = found


def partitions_sharing(ours: Iterable[Held], theirs: Iterable[Held]) -> list[tuple[str, str]]:
    """Return each of our partitions with each of theirs that holds one of the same inputs."""
    by_identity: dict[object, list[Held]] = defaultdict(list)
    for held in ours:
        by_identity[held.input.values or held.input].append(held)
    pairs = {
        (our.partition, their.partition)
        for their in theirs
        for our in by_identity.get(their.input.values or their.input, ())
        if our.is_exclusive or their.is_exclusive
    }
    return sorted(pairs)
