"""Deleting rows by the values of a column, and the rules that then keep them out."""

import logging
import shlex
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime

from shardmill.arrow.schemas import quoted
from shardmill.errors import ShardmillError, SpecError
from shardmill.metadata import paths
from shardmill.metadata.deletions import KEY_VARIABLE, Deletion
from shardmill.metadata.head import Lineage, PartitionState
from shardmill.metadata.manifest import Manifest, summed_counts
from shardmill.metadata.records import Record
from shardmill.repo.change import Change, Result
from shardmill.repo.erasing.eraser import publishable
from shardmill.repo.lineage import with_same_rows
from shardmill.repo.log import Log
from shardmill.repo.proposal import AddRule, LiftRule, Proposal, Wanted
from shardmill.repo.snapshot import Snapshot
from shardmill.repo.stored_shards import StoredShard
from shardmill.repo.transaction import Transaction
from shardmill.runtime.units import counted, list_some
from shardmill.upkeep.purging.copies import Purged
from shardmill.upkeep.purging.purge import Purge
from shardmill.upkeep.rules import DeletedValue, rules_for

log = logging.getLogger(__name__)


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
    has_column: bool = True  # or else only earlier snapshots have it
    undo: tuple[str, ...] = ()  # commands
    purged: tuple[Purged, ...] = ()

    def having(self, rows: Mapping[str, Mapping[str, int]], **fields: object) -> "Deleted":
        """`rows` are by location and partition."""
        totals = {location: sum(own.values()) for location, own in rows.items()}
        partitions = tuple(sorted(next(iter(rows.values()))))
        return self.model_copy(update={"rows": totals, "partitions": partitions, **fields})

    def __str__(self) -> str:
        verb = "Deleted" if self.rule else "Would delete"
        lines = [f"{verb} {counted(rows, 'row')} at {location}." for location, rows in self.rows.items()]
        if self.partitions:
            lines[0] = f"{lines[0].removesuffix('.')}, from partition {list_some(list(self.partitions))}."
        if not self.has_column:
            lines.append(f"No published row has column {quoted(self.column)}, so it finds rows only in earlier copies.")
        elif self.unmatched:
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
        """A partition of its own is rewritten there. So are all, if it has a rule that the primary's may break."""
        if replica.head.deletions.keys() - primary.head.deletions.keys() - self._rules:
            return {}
        return {name: wanted[name] for name in lagging if name in replica.head.partitions}

    def lineage_of(
        self, partition: str, manifest: Manifest | None, own: PartitionState, overruled: Sequence[PartitionState]
    ) -> Lineage:
        return own.lineage if own.manifest == (manifest and manifest.name) else with_same_rows(own)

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
    snapshots = [destination.snapshot_for_writing() for destination in transaction.used.values()]
    rules, values = rules_for(request.column, request.values, request.reason, snapshots)
    rule, keys = rules[0], set(rules[0].as_keys(values).to_pylist())
    for snapshot in (snapshot for snapshot in snapshots if not publishable({rule.id: rule}, snapshot.storage)):
        raise SpecError(
            f"{snapshot.location} is public, so anyone could test a guess against the rule, and learn whose rows were "
            "deleted. Nothing was deleted.",
            f"Set {KEY_VARIABLE} to a secret, such as the output of `openssl rand -hex 16`, and keep it: whoever "
            "publishes new rows needs it from then on.",
        )
    purge = Purge(transaction, rule, snapshots[0].head, request.expire) if request.purge else None
    plans = purge.plan() if purge else []
    has_column = rule.name_in(snapshots[0].head.arrow_schema) is not None
    deleted = Deleted(rule=None, column=request.column, rows={}, partitions=(), unmatched=0, has_column=has_column)

    if request.dry_run:
        found = {str(one.location): _rows_by_partition(transaction, one, rule) for one in snapshots}
        return deleted.having(found, unmatched=len(keys - transaction.finder.keys_found), purged=tuple(plans))

    for plan in plans:
        log.warning("%s", plan)
    try:
        committed = transaction.commit(DeleteRows(rules))
    except ShardmillError as error:
        if purge and rule.id in transaction.primary.current_snapshot().head.deletions:  # a replica has not followed
            purge.carry_out(after=error)
        raise
    removed: dict[str, dict[str, int]] = {}
    for result in committed.all:
        changes = {name: change.before.rows - change.after.rows for name, change in result.transitions.items()}
        removed.setdefault(str(result.before.location), {}).update(changes)
    unmatched = 0 if rule.id in snapshots[0].head.deletions else len(keys - transaction.finder.keys_found)
    deleted = deleted.having(removed, rule=rule.id, unmatched=unmatched)
    if purge:
        return deleted.model_copy(update={"purged": tuple(purge.carry_out())})
    return deleted.model_copy(update={"undo": tuple(_undo(committed.primary, rule, target))})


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


def _rows_by_partition(transaction: Transaction, snapshot: Snapshot, rule: Deletion) -> dict[str, int]:
    shards = [shard for manifest in transaction.finder.manifests(snapshot) for shard in manifest.shards]
    found = transaction.finder.find([StoredShard.of(shard, [snapshot.storage]) for shard in shards], {rule.id: rule})
    return summed_counts({paths.partition_of_shard(path): rows} for path, rows in found.items())


def _undo(result: Result, rule: Deletion, target: str) -> list[str]:
    partitions = [word for name in result.transitions for word in ("--partition", name)]
    restore = ["shardmill", "restore", target, "--snapshot", result.before.head.snapshot, *partitions]
    return [shlex.join(["shardmill", "delete", target, "--lift", rule.id]), shlex.join(restore)] if partitions else []
