"""Going back to an earlier snapshot, or to some of its partitions, by a new commit."""

from collections.abc import Sequence
from itertools import takewhile

from shardmill.errors import SpecError
from shardmill.metadata.head import Head
from shardmill.metadata.log_records import Commit
from shardmill.metadata.records import Record
from shardmill.repo.change import Change, Wanted
from shardmill.repo.log import Log
from shardmill.repo.replacements import Replacement, replacements
from shardmill.repo.snapshot import Snapshot
from shardmill.repo.transaction import Transaction
from shardmill.repo.versions import Reference, open_snapshot, resolve, rewind
from shardmill.runtime.units import counted, listed


class Restored(Record):
    """What a restore did."""

    restored: str  # the snapshot that it went back to
    snapshot: str  # the primary's afterwards, which is the same if the whole was restored
    changed: bool
    partitions: tuple[str, ...]  # those that it changed at the primary
    rows: int  # in the whole dataset afterwards
    copied_shards: int  # to replicas that lacked them
    replaced: tuple[Replacement, ...]

    def __str__(self) -> str:
        if self.changed:
            summary = f"Restored partition {listed(list(self.partitions))} from snapshot {self.restored}."
        else:
            summary = f"Nothing differs from snapshot {self.restored}."
        now = f"The dataset has {counted(self.rows, 'row')}, in snapshot {self.snapshot}."
        return "\n".join([f"{summary} {now}", *map(str, self.replaced)])


class Restore(Change):
    operation = "restore"

    def __init__(self, earlier: Head, partitions: Sequence[str] | None) -> None:
        self._earlier = earlier
        self._partitions = partitions
        self.restored = earlier.snapshot

    def at_primary(self, primary: Snapshot) -> Wanted:
        earlier, log = self._earlier, Log(primary)
        names = (
            sorted({*earlier.partitions, *primary.head.partitions}) if self._partitions is None else self._partitions
        )
        differing = {name for name in names if earlier.manifest_of(name) != primary.head.manifest_of(name)}
        unfinished = {name for name in self._just_restored(log) if self._partitions is None or name in names}
        due = sorted(differing | unfinished)
        source = open_snapshot(log, earlier.snapshot, due)
        kept = [name for name in due if name in earlier.partitions]
        return dict.fromkeys(due) | dict(zip(kept, source.manifests(kept), strict=True))

    def spec_of(self, partition: str) -> str | None:
        return self._earlier.state_of(partition).lineage.spec

    def _just_restored(self, log: Log) -> set[str]:
        """Return what this same restore has last changed at the primary. It may not have reached the replicas."""
        current = log.snapshot.head.snapshot
        latest = takewhile(lambda step: step.snapshot == current, log.steps()) if log.snapshot.head.commit else ()
        same = [step for step in latest if isinstance(step, Commit) and step.restored == self.restored]
        return {name for step in same for name in step.partitions}


def restore(
    transaction: Transaction, reference: Reference, partitions: Sequence[str] | None, spec_file: str | None
) -> Restored:
    log = Log(transaction.primary.published())
    earlier = rewind(log, resolve(log, reference)).head
    for name in partitions or ():
        is_known = name in earlier.partitions or not log.snapshot.head.state_of(name).is_blank
        if not is_known:
            known = listed(list(earlier.partitions)) or "none"
            raise SpecError(
                f"snapshot {earlier.snapshot} has no partition {name}, nor has the dataset. It has {known}."
            )
    committed = transaction.commit(Restore(earlier, partitions))
    changes = committed.primary.transitions
    gained_rows = sum(change.after.rows - change.before.rows for change in changes.values())
    return Restored(
        restored=earlier.snapshot,
        snapshot=committed.primary.snapshot,
        changed=bool(changes),
        partitions=tuple(changes),
        rows=committed.primary.before.head.totals.rows + gained_rows,
        copied_shards=len(committed.copied),
        replaced=tuple(replacements(committed.all, spec_file)),
    )
