"""Earlier snapshots as users see them: the log, a diff, tags, and going back to one by a new commit."""

from collections.abc import Iterator, Sequence
from datetime import datetime
from functools import partial
from itertools import takewhile
from urllib.parse import quote

from shardmill.arrow.schemas import describe
from shardmill.errors import ExpiredError, SpecError
from shardmill.locations import Location
from shardmill.metadata.head import Head, Lineage, PartitionState
from shardmill.metadata.log_records import Commit, Step, transitions
from shardmill.metadata.manifest import Manifest
from shardmill.metadata.records import Record
from shardmill.repo.altered_columns import check_can_go_back
from shardmill.repo.change import Change, Replacement, replacements
from shardmill.repo.guards import InputsHeldOnce
from shardmill.repo.lineage import with_same_rows
from shardmill.repo.log import Log, Reference, check_tag, open_snapshot, resolve, rewind
from shardmill.repo.proposal import DeleteTag, GoBackTo, Proposal, SetTag, Wanted
from shardmill.repo.snapshot import Snapshot
from shardmill.repo.transaction import Transaction
from shardmill.runtime.units import counted, list_some


class LogEntry(Record):
    """One commit at a destination."""

    snapshot: str  # the one that it led to
    time: datetime | None  # unknown for the oldest snapshot of format 1
    operation: str
    rows: int  # in the whole snapshot
    partitions: tuple[str, ...]  # those that it changed
    tags: tuple[str, ...]  # those that name its snapshot now
    note: str = ""  # which spec wrote it, which tag it set, or which snapshot it restored


class PartitionDiff(Record):
    change: str  # added, removed, replaced, or rewritten: the same rows in other files
    old_rows: int
    new_rows: int


class Diff(Record):
    """What changed from one snapshot to another."""

    before: str
    after: str
    old_rows: int
    new_rows: int
    partitions: dict[str, PartitionDiff]
    columns: dict[str, tuple[str | None, str | None]]  # the type before and after, where they differ

    def __str__(self) -> str:
        if self.before == self.after:
            return f"Both are snapshot {self.before}."
        lines = [
            f"From {self.before} ({counted(self.old_rows, 'row')}) to {self.after} ({counted(self.new_rows, 'row')}):"
        ]
        for name, one in self.partitions.items():
            rows = f"{counted(one.old_rows, 'row')} with {one.new_rows:,}"
            rows = rows if one.change == "replaced" else counted(one.old_rows or one.new_rows, "row")
            lines.append(f"  {one.change} partition {name}: {rows}")
        for name, (old, new) in self.columns.items():
            if old and new:
                lines.append(f"  changed column {name}: {old} to {new}")
            else:
                lines.append(f"  {'added' if new else 'removed'} column {name}: {old or new}")
        return "\n".join(lines)


def log_entries(log: Log) -> Iterator[LogEntry]:
    """Yield the commits, newest first."""
    head = log.snapshot.head
    rows = head.totals.rows
    for step in log.steps():
        yield LogEntry(
            snapshot=step.snapshot,
            time=step.time,
            operation=step.operation,
            rows=rows,
            partitions=tuple(name for name, change in step.partitions.items() if change.changes_manifest),
            tags=tuple(name for name, snapshot in head.tags.items() if snapshot == step.snapshot),
            note=_note(step),
        )
        rows -= sum(change.after.rows - change.before.rows for change in step.partitions.values())


def diff(log: Log, before: Reference, after: Reference | None) -> Diff:
    """Compare two snapshots by the log alone, so either may have expired."""
    old = rewind(log, resolve(log, before)).head
    new = log.snapshot.head if after is None else rewind(log, resolve(log, after)).head
    partitions = {}
    for name, change in transitions(old, new).items():
        if not change.changes_manifest:
            continue
        if change.before.summary and change.after.summary:
            is_same = (change.before.contents, change.before.rows) == (change.after.contents, change.after.rows)
            kind = "rewritten" if is_same else "replaced"
        else:
            kind = "added" if change.after.summary else "removed"
        partitions[name] = PartitionDiff(change=kind, old_rows=change.before.rows, new_rows=change.after.rows)
    old_types, new_types = _types(old), _types(new)
    columns = {name: (old_types.get(name), new_types.get(name)) for name in old_types | new_types}
    return Diff(
        before=old.snapshot,
        after=new.snapshot,
        old_rows=old.totals.rows,
        new_rows=new.totals.rows,
        partitions=partitions,
        columns={name: types for name, types in columns.items() if types[0] != types[1]},
    )


def _types(head: Head) -> dict[str, str]:
    return {field.name: describe(field.type) for field in head.arrow_schema}


def _note(step: Step) -> str:
    if isinstance(step, Commit) and step.restored:
        return f"from {step.restored}"
    if isinstance(step, Commit) and step.operation == "tag":
        return ", ".join(
            f"{name} on {snapshot}" if snapshot else f"{name} deleted" for name, snapshot in step.tags.items()
        )
    if isinstance(step, Commit) and step.operation in ("delete", "lift", "purge"):
        return ", ".join(f"rule {name}" for name in step.deletions)
    if step.operation == "accept":
        return f"partition {', '.join(step.partitions)}"
    specs = sorted({change.after.lineage.spec for change in step.partitions.values() if change.after.lineage.spec})
    return f"spec {', '.join(specs)}" if specs else ""


class Tagged(Record):
    """Where a tag was set or deleted."""

    name: str
    snapshot: str
    deleted: bool = False
    destinations: tuple[str, ...]
    missing_at: tuple[str, ...] = ()  # the destinations that do not have the snapshot, and so have no tag
    revisions: tuple[str, ...] = ()  # on the Hub, the location of each that other readers can open

    def __str__(self) -> str:
        where = list_some(list(self.destinations))
        if self.deleted:
            return f"Deleted tag {self.name} at {where}. It named snapshot {self.snapshot}, which `gc` may now remove."
        lines = [f"Tag {self.name} names snapshot {self.snapshot} at {where}."]
        lines += [f"Other readers find it at {revision}." for revision in self.revisions]
        return "\n".join(lines + [f"Not set at {one}, which does not have that snapshot." for one in self.missing_at])


def set_tag(transaction: Transaction, name: str, reference: Reference | None) -> Tagged:
    """Tag a snapshot of the primary, at each destination that has it."""
    check_tag(name)
    log = Log(transaction.primary.audited_snapshot())
    snapshot = log.snapshot.head.snapshot if reference is None else resolve(log, reference)
    for destination in transaction.used.values():
        current = destination.current_snapshot()
        if name not in current.head.tags:
            destination.check_tag_is_free(current, name, snapshot)
    committed = transaction.commit_each(partial(_propose_tag, name, snapshot, transaction.primary.location))
    revisions = []
    for key, (result,) in committed.results.items():
        if name in result.after.head.tags and (revision := transaction.destinations[key].show_tag(result.after, name)):
            revisions.append(str(result.after.location.at(quote(revision, safe=""))))
    tagged = [str(result.before.location) for result in committed.all if result.proposal.tags]
    everywhere = [str(destination.location) for destination in transaction.destinations.values()]
    missing_at = tuple(location for location in everywhere if location not in tagged)
    return Tagged(
        name=name, snapshot=snapshot, destinations=tuple(tagged), missing_at=missing_at, revisions=tuple(revisions)
    )


def delete_tag(transaction: Transaction, name: str) -> Tagged:
    primary = transaction.primary.audited_snapshot()
    for destination in transaction.used.values():  # first, so that a crash leaves the tag to be deleted again
        if snapshot := destination.current_snapshot().head.tags.get(name):
            destination.hide_tag(name, snapshot)
    committed = transaction.commit_each(lambda _: Proposal("tag", [DeleteTag(name)]))
    deleted = [result.before for result in committed.all if result.commit]
    if not deleted:
        raise SpecError(
            f"{primary.location} has no tag {name}. It has {list_some(list(primary.head.tags), 10) or 'none'}."
        )
    locations = tuple(str(before.location) for before in deleted)
    return Tagged(name=name, snapshot=deleted[0].head.tags[name], deleted=True, destinations=locations)


def _propose_tag(name: str, snapshot: str, primary: Location, base: Snapshot) -> Proposal:
    existing = base.head.tags.get(name, snapshot)
    if existing != snapshot:
        raise SpecError(
            f"{base.location}: tag {name} already names snapshot {existing}. Delete it first, or choose another name."
        )
    if not base.exists:
        return Proposal("tag")
    try:
        earlier = open_snapshot(Log(base), snapshot)
        gone = [one for one in earlier.head.partitions if earlier.head.manifest_of(one) != base.head.manifest_of(one)]
        return Proposal("tag", [SetTag(name, snapshot, earlier.manifests(gone))])
    except ExpiredError:
        if base.location == primary:
            raise
        return Proposal("tag")


class Restored(Record):
    """What a restore did."""

    restored: str  # the snapshot that it went back to
    snapshot: str  # the primary's afterwards, which is the same if the whole was restored
    changed: bool
    partitions: tuple[str, ...]  # those that it changed at the primary
    rows: int  # in the whole dataset afterwards
    copied_shards: int  # to replicas that lacked them
    left_out: int = 0  # rows of that snapshot which have been deleted since
    replaced: tuple[Replacement, ...]

    def __str__(self) -> str:
        if self.changed:
            summary = f"Restored partition {list_some(list(self.partitions))} from snapshot {self.restored}."
        else:
            summary = f"Nothing differs from snapshot {self.restored}."
        now = f"The dataset has {counted(self.rows, 'row')}, in snapshot {self.snapshot}."
        left_out = [f"Left out {counted(self.left_out, 'row')} that the dataset has deleted."] if self.left_out else []
        return "\n".join([f"{summary} {now}", *left_out, *map(str, self.replaced)])


class Restore(Change):
    operation = "restore"

    def __init__(self, earlier: Head, partitions: Sequence[str] | None) -> None:
        self._earlier = earlier
        self._partitions = partitions
        self.updates = [GoBackTo(earlier.snapshot)]
        self.requirements = [InputsHeldOnce(earlier)]

    def at_primary(self, primary: Snapshot) -> Wanted:
        earlier, log = self._earlier, Log(primary)
        names = (
            sorted({*earlier.partitions, *primary.head.partitions}) if self._partitions is None else self._partitions
        )
        differing = {name for name in names if earlier.manifest_of(name) != primary.head.manifest_of(name)}
        differing |= {  # an `alter` marks even the partitions in which it changes nothing
            name
            for name in earlier.partitions.keys() & names
            if not earlier.state_of(name).lineage.is_altered_like(primary.head.state_of(name).lineage)
            and primary.head.state_of(name).lineage.alteration
        }
        unfinished = {name for name in self._just_restored(log) if self._partitions is None or name in names}
        due = sorted(differing | unfinished)
        source = open_snapshot(log, earlier.snapshot, due)
        check_can_go_back(primary, earlier, names)
        kept = [name for name in due if name in earlier.partitions]
        return dict.fromkeys(due) | dict(zip(kept, source.manifests(kept), strict=True))

    def spec_of(self, partition: str) -> str | None:
        return self._earlier.state_of(partition).lineage.spec

    def lineage_of(
        self, partition: str, manifest: Manifest | None, own: PartitionState, overruled: Sequence[PartitionState]
    ) -> Lineage:
        lineage, then = super().lineage_of(partition, manifest, own, overruled), self._earlier.state_of(partition)
        if lineage.is_altered_like(then.lineage):
            return lineage
        is_new = lineage.counter > max(state.lineage.counter for state in (own, *overruled))
        return (lineage if is_new else with_same_rows(own, overruled)).altered_like(then.lineage)

    def done_to(self, partitions: str) -> str:
        return f"partition {partitions} is restored"

    def _just_restored(self, log: Log) -> set[str]:
        """Return what this same restore has last changed at the primary. It may not have reached the replicas."""
        current = log.snapshot.head.snapshot
        latest = takewhile(lambda step: step.snapshot == current, log.steps()) if log.snapshot.head.commit else ()
        same = [step for step in latest if isinstance(step, Commit) and step.restored == self._earlier.snapshot]
        return {name for step in same for name in step.partitions}


def restore(
    transaction: Transaction, reference: Reference, partitions: Sequence[str] | None, spec_file: str | None
) -> Restored:
    log = Log(transaction.primary.audited_snapshot())
    earlier = rewind(log, resolve(log, reference)).head
    for name in partitions or ():
        is_known = name in earlier.partitions or not log.snapshot.head.state_of(name).is_blank
        if not is_known:
            known = list_some(list(earlier.partitions)) or "none"
            raise SpecError(
                f"snapshot {earlier.snapshot} has no partition {name}, nor has the dataset. It has {known}."
            )
    committed = transaction.commit(Restore(earlier, partitions))
    changes = committed.primary.transitions
    gained_rows = sum(change.after.rows - change.before.rows for change in changes.values())
    proposal = committed.primary.proposal
    return Restored(
        restored=earlier.snapshot,
        snapshot=committed.primary.snapshot,
        changed=bool(changes),
        partitions=tuple(changes),
        rows=committed.primary.before.head.totals.rows + gained_rows,
        copied_shards=len(committed.copied),
        left_out=sum(earlier.state_of(name).rows - proposal.state_of(name).rows for name in proposal.manifests),
        replaced=tuple(replacements(committed.all, spec_file)),
    )
