"""Mending a head or a log that is damaged. Nothing here deletes a file."""

import shlex
from collections.abc import Sequence
from pathlib import PurePosixPath

from shardmill.errors import DamagedError, StoreError
from shardmill.metadata import paths
from shardmill.metadata.commit import Commit, changed_schemas, transitions
from shardmill.metadata.head import EMPTY, Head, PartitionState, Summary, schemas_of
from shardmill.metadata.manifest import Manifest
from shardmill.metadata.paths import CommitId
from shardmill.repo import format1, heads
from shardmill.repo.commits import now, removed_shards, upgrade
from shardmill.repo.destination import Destination, MissingShardsError, Update
from shardmill.repo.guards import shard_faults
from shardmill.repo.log import DamagedLogError, Log, list_commits, pending_commits
from shardmill.repo.replication import Copier
from shardmill.repo.shards import shards_by_partition
from shardmill.repo.snapshot import Snapshot, read_manifest, read_snapshot
from shardmill.repo.staging import Staging
from shardmill.storage.base import BranchingStorage
from shardmill.storage.retries import retried
from shardmill.threads import each
from shardmill.units import counted, listed

OPERATION = "repair"


class CannotRebuildError(StoreError):
    """A destination's own files do not settle what its head should say."""


def mend_head(destination: Destination, staging: Staging, choice: str | None = None) -> str | None:
    """Rebuild a head that is damaged or lost, and say what was done. `choice` settles a last step that is in doubt."""

    def attempt() -> str | None:
        wreck = _wreck(destination)
        if wreck is None:
            return None
        try:
            head = _head_from_log(wreck, choice)
        except DamagedLogError:
            head = None
        if head:
            _commit_head(destination, staging, wreck, head, [])
            return f"rebuilt its head from its log, at snapshot {head.snapshot}"
        head, left_out = _head_from_files(wreck)
        _commit_head(destination, staging, wreck, head, [])
        rest = f"; partition {listed(left_out)} has no shards there, and is taken to be dropped" if left_out else ""
        return f"rebuilt its head from the shards in data/, with {counted(len(head.partitions), 'partition')}{rest}"

    return retried(attempt, conflicts=True)


def copy_head(destination: Destination, source: Snapshot, copier: Copier) -> None:
    """Replace a damaged head with another destination's, if no shard here would be disowned by that."""

    def attempt() -> None:
        wreck = _wreck(destination)
        if wreck is None:
            return
        manifests = source.manifests()
        shards = [shard for manifest in manifests for shard in manifest.shards]
        present = {entry.path for entry in wreck.storage.entries(paths.DATA) if paths.place_of(entry.path)}
        if unknown := sorted(present - {shard.path for shard in shards}):
            raise StoreError(
                f"{destination.location} has lost its head and holds shards that {source.location} does not: "
                f"{listed(unknown, 3)}. Move those away, then sync again."
            )
        copier.copy_missing(shards, [source.storage])
        head = source.head.changed({}, tags=dict.fromkeys(source.head.tags)).at_commit(None)
        _commit_head(destination, copier.target, wreck, head, manifests)

    retried(attempt, conflicts=True)


def mend_log(destination: Destination, staging: Staging) -> list[str]:
    """Bridge the gap that damaged records leave in the log, and say what was done."""

    def attempt() -> str | None:
        snapshot = destination.writable()
        if snapshot.is_format_1:
            if not format1.read_history(snapshot.storage).damage:
                return None
            upgrade(destination, snapshot, staging)
            return "started a log without the damaged records of earlier snapshots"
        log = Log(snapshot)
        later: list[Commit] = []
        try:
            later.extend(log.commits())
        except DamagedLogError as error:
            destination.write_stand_in(snapshot, _stand_in(log, error.commit, later))
            return f"worked out commit {error.commit.number} of its log from those before and after it"
        return None

    return list(filter(None, [retried(attempt, conflicts=True)]))  # one stand-in bridges any number of gaps


def _wreck(destination: Destination) -> Snapshot | None:
    """Return an empty snapshot with the version of a head that is damaged; None if the head is sound."""
    storage = destination.storage.latest()
    version = storage.read_versioned(heads.PATH)[1]  # first, so that a head that is mended meanwhile is not replaced
    try:
        destination.audited()
    except DamagedError:
        return Snapshot(storage, EMPTY, version, exists=False)
    return None


def _head_from_log(wreck: Snapshot, choice: str | None) -> Head | None:
    """Return the head that the last commit which landed led to; None if there is no log."""
    pending = pending_commits(wreck.storage)
    landed = [*list_commits(wreck.storage, paths.LOG), *(commit.parent for commit in pending if commit.parent)]
    log = Log(wreck)
    certain = log.replay(next(log.commits(max(landed))).id) if landed else None
    last = certain.commit if certain else None
    candidates = [commit for commit in pending if commit.parent == last and (last or commit.number == 1)]
    remains = wreck.storage.read_if_there(heads.PATH) or b""
    in_data = shards_by_partition(wreck.storage.entries(paths.DATA)) if candidates else {}
    for commit in candidates:
        if commit.name.encode() in remains or _has_moved_shards(wreck, commit, in_data):
            return log.replay(commit.id)
    if certain is None or (last and last.name.encode() in remains):
        return certain

    options = {commit.snapshot: commit for commit in candidates if commit.snapshot != certain.snapshot}
    if not options or choice == certain.snapshot:
        return certain
    if choice in options:
        return log.replay(options[choice].id)
    raise _in_doubt(wreck, certain, list(options.values()))


def _has_moved_shards(wreck: Snapshot, commit: Commit, in_data: dict[str, set[str]]) -> bool:
    """Whether a shard that only this commit names is in `data/`, where it gets only after the commit has landed."""
    for partition, transition in commit.partitions.items():
        before, after = (
            read_manifest(wreck.storage, partition, state.manifest) for state in (transition.before, transition.after)
        )
        if after and (before or transition.before.manifest is None):
            added = _paths(after) - (_paths(before) if before else set())
            if added & in_data.get(partition, set()):
                return True
    return False


def _in_doubt(wreck: Snapshot, certain: Head, candidates: Sequence[Commit]) -> CannotRebuildError:
    def command(snapshot: str) -> str:
        return shlex.join(["shardmill", "verify", str(wreck.location), "--repair", "--snapshot", snapshot])

    lines = [f"{wreck.location}: it is not known whether the last commit landed, so nothing was changed. Choose:"]
    for commit in candidates:
        what = f"the {commit.operation} of partition {listed(list(commit.partitions))} at {commit.time:%F %T} UTC"
        lines.append(f"  `{command(commit.snapshot)}` keeps {what}")
    lines.append(f"  `{command(certain.snapshot)}` goes on without it")
    return CannotRebuildError("\n".join(lines))


def _head_from_files(wreck: Snapshot) -> tuple[Head, list[str]]:
    """Return a head with the manifests that match `data/` exactly, and the partitions that have only manifests."""
    in_data = shards_by_partition(wreck.storage.entries(paths.DATA))
    files = [PurePosixPath(entry.path) for entry in wreck.storage.entries(paths.MANIFESTS)]
    stored = [
        found for found in each(lambda file: read_manifest(wreck.storage, file.parent.name, file.stem), files) if found
    ]
    matching = {one.partition: one for one in stored if _paths(one) == in_data.get(one.partition, set())}
    if unmatched := sorted(in_data.keys() - matching.keys()):
        raise CannotRebuildError(
            f"{wreck.location} has no log to rebuild its head from, and the shards of partition {listed(unmatched)} "
            "match none of its manifests. Nothing was changed. Sync it from another destination, or move those "
            "partitions' folders out of data/, repair again, and run them again."
        )
    states = {name: PartitionState(summary=Summary.of(manifest)) for name, manifest in matching.items()}
    head = EMPTY.changed(states, schemas_of(matching.values()))
    return head, sorted({manifest.partition for manifest in stored} - matching.keys())


def _commit_head(
    destination: Destination, staging: Staging, wreck: Snapshot, head: Head, manifests: Sequence[Manifest]
) -> None:
    """Put a head in the place of a damaged one. If it names no commit, the log starts anew from it."""
    storage = wreck.storage
    used = [found.number for folder in (paths.LOG, paths.PENDING) for found in list_commits(storage, folder)]
    history = None if used else format1.read_history(storage)
    record = Commit(
        operation=OPERATION,
        time=now(),
        snapshot=head.snapshot,
        revision=storage.revision,
        number=1 + (head.commit.number if head.commit else max(used, default=0)),
        parent=head.commit,
        base=None if head.commit else head,
        earlier=tuple(history.steps(head)) if history and history.heads else (),
    )
    try:
        destination.write(Update(wreck, record, heads.seal(head.at_commit(record.id)), manifests), staging)
    except MissingShardsError as error:
        raise shard_faults(destination.location, error.faults) from None


def _stand_in(log: Log, damaged: CommitId, later: Sequence[Commit]) -> Commit:
    """Return a commit that leads from the last head that can be replayed to the one that the damaged commit led to."""
    current = log.snapshot
    after = current.head
    for commit in later:
        after = after.changed({name: change.before for name, change in commit.partitions.items()}, commit.schemas)
    before = _last_replayable(log, damaged.number)
    changes = transitions(before, after)
    base = Snapshot(current.storage, before, None, exists=True)
    return Commit(
        operation=OPERATION,
        time=later[-1].time if later else now(),
        snapshot=after.snapshot,
        partitions=changes,
        schemas=changed_schemas(before, after),
        revision=_revision_of(current, before),
        number=damaged.number,
        parent=before.commit,
        tags=dict.fromkeys(before.tags) | current.head.tags,  # later commits set or delete theirs again
        removed=tuple(
            path
            for name, change in changes.items()
            if change.changes_manifest
            for path in removed_shards(base, name, None)
        ),
        replaces=damaged.name,
    )


def _last_replayable(log: Log, below: int) -> Head:
    for found in reversed(list_commits(log.snapshot.storage, paths.LOG)):
        if found.number < below:
            try:
                return log.replay(next(log.commits(found)).id)
            except DamagedLogError as error:
                below = error.commit.number
    return EMPTY


def _revision_of(current: Snapshot, head: Head) -> str | None:
    """Return the last revision on the Hub that had this head."""
    storage = current.storage
    for revision in storage.revisions() if isinstance(storage, BranchingStorage) and head.commit else ():
        try:
            if read_snapshot(storage.at(revision.id)).head.commit == head.commit:
                return revision.id
        except DamagedError:
            continue
    return None


def _paths(manifest: Manifest) -> set[str]:
    return {shard.path for shard in manifest.shards}
