"""Writing a new head in place of a damaged one, and records in place of those that the log has lost."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime

from shardmill.compat.format1 import Format1
from shardmill.errors import DamagedError, StoreError
from shardmill.metadata import paths
from shardmill.metadata.head import EMPTY, Head
from shardmill.metadata.log_records import Commit, changed_schemas, transitions
from shardmill.metadata.manifest import Manifest
from shardmill.metadata.paths import CommitId
from shardmill.repo import head_file
from shardmill.repo.commit import now, upgrade
from shardmill.repo.destination import Destination, MissingShardsError, PreparedCommit
from shardmill.repo.erasing.eraser import publishable
from shardmill.repo.guards import shard_faults
from shardmill.repo.log import Log
from shardmill.repo.repair.lost_head import CannotRebuildError, LostHead, Option
from shardmill.repo.repair.salvage import OPERATION, Salvage, undo
from shardmill.repo.replication import Copier
from shardmill.repo.snapshot import Snapshot
from shardmill.repo.staging import Staging
from shardmill.runtime.units import counted, list_some
from shardmill.storage.retries import retry

__all__ = ["CannotRebuildError", "copy_head", "mend_head"]


def mend_head(destination: Destination, staging: Staging, choice: str | None = None) -> str | None:
    """Rebuild a head that is damaged or lost, and its log, and say what was done. `choice` settles what is in doubt."""

    def attempt() -> str | None:
        salvage = _salvage(destination)
        if salvage is None:
            return None
        lost = LostHead(salvage)
        option = lost.decide(choice)
        head, base = option.head, option.base
        changed = [name for name in head.partitions if head.manifest_of(name) != base.manifest_of(name)]
        manifests = list(filter(None, (salvage.manifest_of(head, name) for name in changed)))
        _commit_head(destination, staging, salvage, option, lost, manifests)
        source = "its log" if base.commit else "the shards in data/"
        done = f"rebuilt its head from {source}, with {counted(len(head.partitions), 'partition')}"
        has_every_record = head is base and base.commit and len(salvage.commits) >= salvage.last_number
        doubt = "if a lost record set or deleted a tag, or was of a `delete`, do that again"
        return done if has_every_record else f"{done}; {doubt}"

    done = retry(attempt, conflicts=True)
    return done and "; ".join(filter(None, [done, mend_log(destination, staging)]))


def copy_head(destination: Destination, source: Snapshot, copier: Copier) -> None:
    """Give a damaged head the partitions of another destination, if no rows here would be disowned by that."""

    def attempt() -> None:
        salvage = _salvage(destination)
        if salvage is None:
            return
        manifests = source.manifests()
        shards = [shard for manifest in manifests for shard in manifest.shards]
        present = {path for found in salvage.in_data.values() for path in found}
        if unknown := sorted(present - {shard.path for shard in shards}):
            raise StoreError(
                f"{destination.location} has lost its head and holds shards that {source.location} does not: "
                f"{list_some(unknown, 3)}. Move those away, then sync again."
            )
        lost = LostHead(salvage)
        try:
            lost.decide(None)
        except CannotRebuildError as question:
            if not _has_had_all(source, question.options):
                raise
        copier.copy_missing(shards, [source.storage])
        rules = dict.fromkeys(source.head.deletions) | dict(publishable(source.head.deletions, destination.storage))
        head = source.head.changed({}, tags=dict.fromkeys(source.head.tags), deletions=rules)
        _commit_head(destination, copier.target, salvage, Option(head, lost.certain), lost, manifests)

    retry(attempt, conflicts=True)
    mend_log(destination, copier.target)


def _salvage(destination: Destination) -> Salvage | None:
    """Return what is left around a head that is damaged; None if the head is sound."""
    storage = destination.storage.latest()
    _, version = storage.read_versioned(paths.HEAD)  # first, or a head that is mended meanwhile would be replaced
    try:
        destination.audited_snapshot(must_exist=False)
    except DamagedError:
        return Salvage(Snapshot(storage, EMPTY, version, exists=False))
    return None


def _has_had_all(source: Snapshot, options: Sequence[Option]) -> bool:
    """Whether the source holds, or has replaced, every manifest that the damaged head may have named."""
    had: set[str | None] = {summary.manifest for summary in source.head.partitions.values()}
    had |= {
        change.before.manifest for step in Log(source).steps(skip_damage=True) for change in step.partitions.values()
    }
    return all(summary.manifest in had for option in options for summary in option.head.partitions.values())


def _commit_head(
    destination: Destination,
    staging: Staging,
    salvage: Salvage,
    option: Option,
    lost_head: LostHead,
    manifests: Sequence[Manifest],
) -> None:
    """Put an option in the place of the damaged head. If its base names no commit, a new log starts."""
    tags, deletions = lost_head.tags(option.pending), lost_head.deletions(option.pending)
    head = option.head.changed({}, tags=tags, deletions=deletions).at_commit(None)
    parent = option.base.commit
    base = option.base if parent else head
    before_the_log = Format1(salvage.storage, head)
    earlier = before_the_log.steps() if not parent and before_the_log.has_history else []
    if option.head is not option.base or not parent or parent.number < salvage.last_number:
        # Commits after `base` are no ancestors of this one, so tags on their snapshots need another way there.
        kept = [commit for commit in salvage.commits if parent and commit.number <= parent.number]
        steps = [*earlier, *(step for commit in kept for step in (commit, *commit.earlier))]
        lost = set(head.tags.values()) - {head.snapshot, *(step.snapshot for step in steps)}
        earlier = [*salvage.detours(base, head, lost), *earlier]
    record = Commit(
        operation=OPERATION,
        time=now(),
        snapshot=head.snapshot,
        partitions=transitions(base, head),
        schemas=changed_schemas(base, head),
        revision=salvage.storage.revision,
        number=1 + max(salvage.last_number, parent.number if parent else 0),
        parent=parent,
        tags=salvage.tags_of_record(head),
        deletions=salvage.deletions_of_record(head),
        removed=salvage.removed_between(base, head),
        base=None if parent else base,
        earlier=tuple(earlier),
    )
    try:
        destination.write(
            PreparedCommit(salvage.snapshot, record, head_file.seal(head.at_commit(record.id)), manifests), staging
        )
    except MissingShardsError as error:
        raise shard_faults(destination.location, error.faults) from None


@dataclass(frozen=True)
class _Gap:
    """One or more unreadable records in a row, and the heads on either side of them."""

    last: CommitId
    before: Head
    after: Head
    time: datetime  # that of the next commit


def mend_log(destination: Destination, staging: Staging) -> str | None:
    """Bridge each gap that damaged records leave in the log, and say what was done."""

    def attempt() -> str | None:
        snapshot = destination.snapshot_for_writing()
        if snapshot.format1:
            if not snapshot.format1.has_damaged_history:
                return None
            upgrade(destination, snapshot, staging)
            return "started a log without the damaged records of earlier snapshots"
        salvage = Salvage(snapshot)
        stand_ins = list(_stand_ins(salvage))
        for commit in (*salvage.recalled, *stand_ins):
            destination.write_stand_in(destination.snapshot_for_writing(), commit)
        done = []
        if salvage.recalled:
            done.append(f"took commit {_numbers(salvage.recalled)} of its log from an earlier revision")
        if stand_ins:
            done.append(f"worked out commit {_numbers(stand_ins)} of its log from those before and after it")
        return "; ".join(done) or None

    return retry(attempt, conflicts=True)


def _stand_ins(salvage: Salvage) -> Iterator[Commit]:
    """Yield a commit for each gap, newest first. Each leads to the head that the gap's last commit led to."""
    head = salvage.snapshot.head
    gaps, snapshots = _find_gaps(salvage)
    lost = set(head.tags.values()) - snapshots
    for gap in gaps:
        detours = salvage.detours(gap.before, gap.after, lost)
        lost -= {step.snapshot for step in detours}
        yield Commit(
            operation=OPERATION,
            time=gap.time,
            snapshot=gap.after.snapshot,
            partitions=transitions(gap.before, gap.after),
            schemas=changed_schemas(gap.before, gap.after),
            number=gap.last.number,
            parent=gap.before.commit,
            tags=salvage.tags_of_record(head),  # later commits set or delete theirs again
            deletions=salvage.deletions_of_record(head),
            removed=salvage.removed_between(gap.before, gap.after),
            earlier=detours,
            replaces=gap.last.name,
        )


def _find_gaps(salvage: Salvage) -> tuple[list[_Gap], set[str]]:
    """Undo the log from the head. Return its gaps, newest first, and the snapshots that were passed."""
    gaps, snapshots = [], set()
    head, time = salvage.snapshot.head, now()
    while head.commit:
        for commit in salvage.segment_from(head.commit):
            snapshots |= {step.snapshot for step in (commit, *commit.earlier)}
            head, time = undo(head, commit), commit.time or time
        if head.commit:
            snapshots.add(head.snapshot)
            gaps.append(_Gap(head.commit, salvage.head_below(head.commit.number, hint=head), head, time))
            head = gaps[-1].before
    return gaps, snapshots


def _numbers(commits: list[Commit]) -> str:
    return list_some([str(number) for number in sorted(commit.number for commit in commits)])
