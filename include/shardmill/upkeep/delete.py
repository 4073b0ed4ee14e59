"""Deleting rows by the values of a column, and the rules that then keep them out."""

import logging
import secrets
import shlex
import time
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, date, datetime

import numpy as np
import pyarrow as pa
from pyarrow import types

from shardmill.arrow.key_bytes import as_key_bytes, can_be_key
from shardmill.arrow.schemas import describe, quoted
from shardmill.errors import SpecError
from shardmill.metadata.deletions import MAX_DELETED_VALUES, Deletion, find_column
from shardmill.metadata.head import Head, Lineage, PartitionState
from shardmill.metadata.manifest import Manifest
from shardmill.metadata.records import Record
from shardmill.names import unknown_name
from shardmill.parquet.decoding import without_rows
from shardmill.repo.change import Change, Result
from shardmill.repo.erasing.eraser import after_erasing
from shardmill.repo.log import Log
from shardmill.repo.proposal import AddRule, LiftRule, Proposal, Wanted
from shardmill.repo.snapshot import Snapshot
from shardmill.repo.stored_shards import StoredShard
from shardmill.repo.transaction import Transaction
from shardmill.runtime.units import counted, list_some
from shardmill.upkeep.purging.copies import Purged
from shardmill.upkeep.purging.purge import plan_purge, purge

log = logging.getLogger(__name__)

DeletedValue = str | bytes | int | date


class DeletionRule(Record):
    """What can be said of a rule, which does not know its values."""

    id: str
    column: str
    values: int
    time: datetime
    reason: str | None

    @classmethod
    def of(cls, rule: Deletion) -> "DeletionRule":
        return cls(id=rule.id, column=rule.column, values=rule.values, time=rule.time, reason=rule.reason)


class Deleted(Record):
    """What a delete did, or in a dry run would do."""

    rule: str | None  # its id; None in a dry run
    column: str
    rows: dict[str, int]  # by location
    partitions: tuple[str, ...]  # that lost rows at the primary
    unmatched: int  # how many of the values no row had
    undo: tuple[str, ...] = ()  # commands
    purged: tuple[Purged, ...] = ()

    def __str__(self) -> str:
        verb = "Deleted" if self.rule else "Would delete"
        lines = [f"{verb} {counted(rows, 'row')} at {location}." for location, rows in self.rows.items()]
        if self.partitions:
            lines[0] = f"{lines[0].removesuffix('.')}, from partition {list_some(list(self.partitions))}."
        if self.unmatched:
            lines.append(f"No published row had {self.unmatched:,} of the values. They are compared exactly.")
        if self.rule:
            lines.append(f"The rule {self.rule} keeps such rows out from now on.")
        if self.undo:
            lines.append("Earlier snapshots still have them, until `gc` or --purge removes those.")
            lines.append(f"To undo: {', then '.join(f'`{command}`' for command in self.undo)}")
        return "\n".join([*lines, *map(str, self.purged)])


class DeleteRows(Change):
    """It only adds the rule. The transaction then takes the rows out, as it does in any commit."""

    operation = "delete"
    adds_rows = False

    def __init__(self, rules: Sequence[Deletion]) -> None:
        self._rules = {rule.id for rule in rules}
        self.updates = list(map(AddRule, rules))

    def at_primary(self, primary: Snapshot) -> Wanted:
        """Return what this same delete has changed before, which may not have reached the replicas."""
        commits = Log(primary).commits() if self._rules & primary.head.deletions.keys() else ()
        earlier = next((commit.partitions for commit in commits if self._rules & commit.deletions.keys()), {})
        return {name: primary.manifest(name) for name in earlier if name in primary.head.partitions}

    def at_replica(self, replica: Snapshot, primary: Snapshot, wanted: Wanted, lagging: Collection[str]) -> Wanted:
        """A partition of its own is rewritten there."""
        return {name: wanted[name] for name in lagging if name in replica.head.partitions}

    def lineage_of(
        self, partition: str, manifest: Manifest | None, own: PartitionState, overruled: Sequence[PartitionState]
    ) -> Lineage:
        return own.lineage if own.manifest == (manifest and manifest.name) else after_erasing(own)

    def done_to(self, partitions: str) -> str:
        return "the rows are deleted"


@dataclass(frozen=True)
class DeleteRequest:
    column: str
    values: Sequence[DeletedValue]
    reason: str | None
    purge: bool
    expire: Collection[str]  # the other configs of a Hub repo whose history may go
    dry_run: bool


def delete(transaction: Transaction, request: DeleteRequest, target: str) -> Deleted:
    """Delete rows at every destination, in one commit at each. `target` names the dataset in advised commands."""
    transaction.primary.audited_snapshot()
    snapshots = {key: destination.snapshot_for_writing() for key, destination in transaction.used.items()}
    heads = [snapshot.head for snapshot in snapshots.values()]
    keys = _as_keys(request.values, request.column, heads)
    rules = _rules_for(request, keys, heads)
    rule = rules[0]
    plans = [plan_purge(one, transaction, rule, request.expire) for one in transaction.used.values() if request.purge]

    if request.dry_run:
        found = {str(one.location): _rows_by_partition(transaction, one, rule) for one in snapshots.values()}
        return _deleted(None, request, found, len(keys) - len(transaction.finder.keys_found), purged=plans)

    for plan in plans:
        log.warning("%s", plan)
    committed = transaction.commit(DeleteRows(rules))
    removed: dict[str, dict[str, int]] = {}
    for result in committed.all:
        changes = {name: change.before.rows - change.after.rows for name, change in result.transitions.items()}
        removed.setdefault(str(result.before.location), {}).update(changes)
    was_known = rule.id in heads[0].deletions
    unmatched = 0 if was_known else len(set(keys.to_pylist()) - transaction.finder.keys_found)
    if request.purge:
        purged = [purge(one, transaction, rule, request.expire) for one in transaction.used.values()]
        return _deleted(rule.id, request, removed, unmatched, purged=purged)
    return _deleted(rule.id, request, removed, unmatched, undo=_undo(committed.primary, rule, target))


def lift(transaction: Transaction, rule: str) -> DeletionRule:
    """Remove a rule from every destination. Its rows come back only by a restore, a run or a push."""
    primary = transaction.primary.audited_snapshot()
    committed = transaction.commit_each(lambda _: Proposal("lift", [LiftRule(rule)]))
    for result in committed.all:
        if result.commit:
            return DeletionRule.of(result.before.head.deletions[rule])
    raise SpecError(
        f"{primary.location} has no rule {rule}. It has {list_some(list(primary.head.deletions), 10) or 'none'}."
    )


def _as_keys(values: Sequence[DeletedValue], column: str, heads: Sequence[Head]) -> pa.Array:
    """Return the distinct values as the column would hold them, so that 007 finds the integer 7."""
    columns = (find_column(without_rows(head.arrow_schema), column) for head in heads)
    kind = next((found.type for found in columns if found is not None), None)
    if kind is None:
        known = {rule.column for head in heads for rule in head.deletions.values()}
        if column not in known:  # or else its last rows have been deleted
            raise SpecError(f"column {unknown_name(column, heads[0].arrow_schema.names)}")
    kind = pa.string() if kind is None or types.is_null(kind) else kind
    if not can_be_key(kind):
        raise SpecError(
            f"column {quoted(column)} is {describe(kind)}, but `delete` takes text, bytes, integers or dates.",
            "Delete by a column that identifies the rows. A field of a struct is named as in meta.author.",
        )
    if not 0 < len(values) <= MAX_DELETED_VALUES:
        raise SpecError(f"`delete` takes from 1 to {MAX_DELETED_VALUES:,} values, found {len(values):,}.")
    return as_key_bytes(pa.concat_arrays([_as_type(value, kind, column) for value in values])).unique()


def _as_type(value: DeletedValue, kind: pa.DataType, column: str) -> pa.Array:
    value = value.item() if isinstance(value, np.generic) else value
    if isinstance(value, str | bytes | int | date) and not isinstance(value, bool | datetime):
        with suppress(pa.ArrowException, UnicodeError):
            return pa.array([value if isinstance(value, bytes) else str(value)]).cast(kind)
    raise SpecError(f"column {quoted(column)} is {describe(kind)}, which {value!r} is not. Nothing was deleted.")


def _rules_for(request: DeleteRequest, keys: pa.Array, heads: Sequence[Head]) -> list[Deletion]:
    """The same values again make no new rule, so running a delete again finishes it. Each destination may have one."""
    rules = {name: rule for head in heads for name, rule in head.deletions.items()}
    alike = [rule for rule in rules.values() if (rule.column, rule.values) == (request.column, len(keys))]
    if same := [rule for rule in alike if rule.matches(keys).all()]:
        return same
    total = len(keys) + sum(rule.values for rule in rules.values())
    if total > MAX_DELETED_VALUES:
        raise SpecError(
            f"the dataset's rules would hold {total:,} values, and the limit is {MAX_DELETED_VALUES:,}.",
            "Lift a rule whose rows can no longer come back, or leave these rows out at their source.",
        )
    now = datetime.fromtimestamp(time.time(), UTC)
    return [Deletion.of(request.column, keys, secrets.token_hex(16), now, request.reason)]


def _rows_by_partition(transaction: Transaction, snapshot: Snapshot, rule: Deletion) -> dict[str, int]:
    found = {}
    for name in snapshot.head.partitions:
        shards = [StoredShard.of(shard, [snapshot.storage]) for shard in snapshot.manifest(name).shards]
        found[name] = sum(transaction.finder.find(shards, {rule.id: rule}).values())
    return {name: rows for name, rows in found.items() if rows}


def _undo(result: Result, rule: Deletion, target: str) -> list[str]:
    partitions = [word for name in result.transitions for word in ("--partition", name)]
    restore = ["shardmill", "restore", target, "--snapshot", result.before.head.snapshot, *partitions]
    return [shlex.join(["shardmill", "delete", target, "--lift", rule.id]), shlex.join(restore)] if partitions else []


def _deleted(
    rule: str | None,
    request: DeleteRequest,
    rows: Mapping[str, Mapping[str, int]],
    unmatched: int,
    undo: Sequence[str] = (),
    purged: Sequence[Purged] = (),
) -> Deleted:
    """`rows` are by location and partition."""
    return Deleted(
        rule=rule,
        column=request.column,
        rows={location: sum(own.values()) for location, own in rows.items()},
        partitions=tuple(sorted(next(iter(rows.values())))),
        unmatched=unmatched,
        undo=tuple(undo),
        purged=tuple(purged),
    )
