"""Reading the ledgers of a dataset's partitions. Runs, pushes, copies and `status` all ask here."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardmill.compat.earlier_writers import pushed_inputs, with_ids
from shardmill.metadata.head import PartitionState
from shardmill.metadata.ledger import ROWS, LedgerPart, LedgerRow, Mark, Rows, content_key, has_any, is_among, rows_in
from shardmill.metadata.records import name_of_bytes
from shardmill.names import APPENDED
from shardmill.repo.snapshot import Snapshot
from shardmill.runtime.caching import cached_property
from shardmill.runtime.threads import parallel_map
from shardmill.storage.local_files import recall, remember


class Held(NamedTuple):
    """An input, and where its rows are."""

    input: LedgerRow
    partition: str
    splits: frozenset[str]  # none if the partition was dropped, or its rows of this input are gone

    @property
    def is_exclusive(self) -> bool:
        """Rows from memory may well come again in a partition of another name. A file may not, nor may an append."""
        return bool(self.input.file) or self.partition.startswith(APPENDED)


@dataclass(frozen=True)
class Ledger:
    """The rows of some partitions' ledgers together. There may be millions, so only those asked for become objects."""

    table: Rows
    owners: list[tuple[str, frozenset[str]]]  # of each part: its partition, and the splits that name it
    parts: NDArray[np.intp]  # of each row, its part's place among those

    def held(self, chosen: NDArray[np.bool_]) -> list[Held]:
        """Return the inputs among some rows."""
        chosen = chosen & ~has_any(self.table, Mark.SIGHTING)
        parts = self.parts[chosen].tolist()
        return [Held(row, *self.owners[part]) for row, part in zip(rows_in(self.table[chosen]), parts, strict=True)]

    def with_inputs(self, inputs: Sequence[tuple[str, LedgerRow]]) -> "Ledger":
        """Return it with further inputs, each given with its partition."""
        if not inputs:
            return self
        table = with_ids(np.array([row for _, row in inputs], ROWS))
        owners = [(partition, frozenset({"train"})) for partition, _ in inputs]
        parts = np.arange(len(owners)) + len(self.owners)
        return Ledger(np.concatenate([self.table, table]), self.owners + owners, np.concatenate([self.parts, parts]))

    def without_inputs_of(self, partition: str) -> "Ledger":
        kept = ~self.of_partition(partition) | has_any(self.table, Mark.SIGHTING)
        return Ledger(self.table[kept], self.owners, self.parts[kept])

    def of_partition(self, partition: str) -> NDArray[np.bool_]:
        return np.isin(self.parts, [part for part, (name, _) in enumerate(self.owners) if name == partition])

    def matching(self, **keys: Iterable[int]) -> NDArray[np.bool_]:
        """Say of each row whether any of the named fields has one of the keys that are given for it."""
        found = np.zeros(len(self.table), bool)
        for field, wanted in keys.items():
            found |= is_among(self.table[field], wanted)
        return found

    @cached_property
    def latest_at_each_place(self) -> Rows:
        """What was last known of each path in a drop folder."""
        return self._latest("place")

    def corrections(self) -> list[tuple[Held, LedgerRow]]:
        """Return the inputs that a run has seen corrected, and whose partitions have not taken that, each with it."""
        latest = self._latest("place", "id")
        seen = {row.id: row for row in rows_in(latest[has_any(latest, Mark.CORRECTED)]) if is_open_correction(row)}
        unreplaced = self.matching(id=seen) & ~has_any(self.table, Mark.WITHOUT_ROWS)
        return [(held, seen[held.input.id]) for held in self.held(unreplaced)]

    def _latest(self, *fields: str) -> Rows:
        """Return the last row for each value of some fields. A sighting counts only since its input was taken."""
        table = self.table
        ids, of_row = np.unique(table["id"], return_inverse=True)
        is_input = ~has_any(table, Mark.SIGHTING)
        taken_at = np.full(len(ids), np.iinfo(np.uint64).max, np.uint64)
        np.minimum.at(taken_at, of_row[is_input], table["turn"][is_input])
        rows = table[(table["turn"] >= taken_at[of_row]) & ~has_any(table, Mark.REPEATABLE | Mark.PUSHED)]
        rows = rows[np.lexsort([~has_any(rows, Mark.SIGHTING), rows["turn"], *(rows[name] for name in fields)])]
        is_last = np.ones(len(rows), bool)
        is_last[:-1] = np.any([rows[name][1:] != rows[name][:-1] for name in fields], axis=0)
        return rows[is_last]


def is_open_correction(seen: LedgerRow) -> bool:
    """A correction is still due when it has gone, but a torn copy is then no matter."""
    has_ended = seen.marks & (Mark.LEFT | Mark.VACANT if seen.marks & Mark.TORN else Mark.LEFT)
    return bool(seen.marks & Mark.CORRECTED) and not has_ended


class Ledgers:
    """Reads the parts of ledgers as they are needed. A part is named after its content, so it is read once."""

    def __init__(self) -> None:
        self._parts: dict[str, LedgerPart] = {}
        self._tables: dict[str, Rows] = {}

    def add(self, parts: Iterable[LedgerPart]) -> None:
        """Take parts that need not be stored yet."""
        self._parts |= {part.name: part for part in parts}

    def parts(self, snapshot: Snapshot, partition: str) -> list[LedgerPart]:
        state = snapshot.head.state_of(partition)
        self._fetch(snapshot, {partition: state})
        return [self._parts[name] for name in sorted(state.ledger_parts)]

    def read(self, snapshot: Snapshot, states: Mapping[str, PartitionState]) -> Ledger:
        """Return the ledgers of some states, which the snapshot need not have yet."""
        self._fetch(snapshot, states)
        tables, owners = [], []
        for partition, state in states.items():
            splits = state.summary.splits if state.summary else {}
            for name in sorted(state.ledger_parts):
                if name not in self._tables:
                    self._tables[name] = with_ids(self._parts[name].table())
                tables.append(self._tables[name])
                having = frozenset(split for split, one in splits.items() if one.origin and one.origin.inputs == name)
                owners.append((partition, having))
        parts = np.repeat(np.arange(len(tables)), np.fromiter(map(len, tables), np.intp))
        return Ledger(np.frombuffer(b"".join(table.data for table in tables), ROWS), owners, parts)

    def find(self, snapshot: Snapshot, partitions: Iterable[str], keys: Collection[int] | None = None) -> list[Held]:
        """Return the inputs that gave some partitions rows: all, or those that have any of these keys."""
        return self.find_in(snapshot, {name: snapshot.head.state_of(name) for name in partitions}, keys)

    def find_in(
        self, snapshot: Snapshot, states: Mapping[str, PartitionState], keys: Collection[int] | None = None
    ) -> list[Held]:
        """Like `find`, for states that the snapshot need not have yet."""
        ledger = self.read(snapshot, states)
        chosen = ~has_any(ledger.table, Mark.WITHOUT_ROWS)
        found = ledger.held(
            chosen if keys is None else chosen & ledger.matching(place=keys, file=keys, values=keys, id=keys)
        )
        wanted = None if keys is None else set(keys)
        for partition, state in states.items():
            for split, summary in (state.summary.splits if state.summary else {}).items():
                for one in (LedgerRow(values=content_key(summary.content)), *pushed_inputs(summary)):
                    if wanted is None or not wanted.isdisjoint(one.keys):  # a split as a whole is an input too
                        found.append(Held(one, partition, frozenset({split})))
        return found

    def _fetch(self, snapshot: Snapshot, states: Mapping[str, PartitionState]) -> None:
        """Parts never change, so this machine keeps those that cost a request."""
        needed = {name: partition for partition, state in states.items() for name in sorted(state.ledger_parts)}
        keys = {name: f"ledger {snapshot.location} {name}" for name in needed if name not in self._parts}
        is_far = not snapshot.location.is_local
        for text in recall(keys.values()).values() if is_far and keys else ():
            self._parts[name_of_bytes(text.encode())] = LedgerPart.parse(text.encode(), "the cache")
        unread = [name for name in keys if name not in self._parts]
        found = parallel_map(lambda name: snapshot.ledger_part(needed[name], name), unread)
        self.add(filter(None, found))
        if is_far:
            remember({keys[part.name]: part.dump().decode() for part in found if part})
        for name in (name for name in unread if name not in self._parts):
            raise snapshot.lost_part_error(needed[name], name)


def partitions_sharing(ours: Iterable[Held], theirs: Iterable[Held], by_values: bool = True) -> list[tuple[str, str]]:
    """Return each of our partitions with each of theirs that holds one of the same inputs.

    `by_values` also counts pushed rows with the same values, whichever files they came from.
    """

    def identities(held: Held) -> list[object]:
        row = held.input
        found: list[object] = [row.values] if row.values and by_values and held.splits else []
        if row.file and not row.marks & Mark.REPEATABLE:
            found += [row.id]
        return found

    by_identity: dict[object, list[Held]] = defaultdict(list)
    by_file: dict[tuple[int, int], list[Held]] = defaultdict(list)
    for held in ours:
        for identity in identities(held):
            by_identity[identity].append(held)
        by_file[held.input[:2]].append(held)
    pairs = set()
    for their in theirs:
        same = [our for identity in identities(their) for our in by_identity.get(identity, ())]
        same += [our for our in by_file.get(their.input[:2], ()) if _are_known_by_file(our.input, their.input)]
        pairs |= {(our.partition, their.partition) for our in same if our.is_exclusive or their.is_exclusive}
    return sorted(pairs)


def _are_known_by_file(first: LedgerRow, second: LedgerRow) -> bool:
    """Whether only their paths and versions can show that two inputs of runs are the same."""
    is_counted = not (first.marks | second.marks) & (Mark.REPEATABLE | Mark.PUSHED)
    return bool(first.file) and is_counted and not first.values and not (first.content and second.content)
