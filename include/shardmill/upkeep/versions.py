"""The log and the difference between two snapshots, as users see them."""

from collections.abc import Iterator
from datetime import datetime

from shardmill.arrow.schemas import describe
from shardmill.metadata.head import Head
from shardmill.metadata.log_records import Commit, Step, transitions
from shardmill.metadata.records import Record
from shardmill.repo.log import Log
from shardmill.repo.versions import Reference, resolve, rewind
from shardmill.runtime.units import counted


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
            kind = "rewritten" if change.before.contents == change.after.contents else "replaced"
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
    specs = sorted({change.after.lineage.spec for change in step.partitions.values() if change.after.lineage.spec})
    return f"spec {', '.join(specs)}" if specs else ""
