"""Mending a head that is damaged or lost. Nothing here deletes a file."""

import shlex
from collections.abc import Collection, Mapping, Sequence
from pathlib import PurePosixPath

from shardmill.errors import DamagedError, StoreError
from shardmill.metadata import paths
from shardmill.metadata.commit import Commit, changed_schemas, transitions
from shardmill.metadata.head import EMPTY, Head, PartitionState, Summary, files_name, schemas_of
from shardmill.metadata.manifest import Manifest
from shardmill.repo import format1, heads
from shardmill.repo.commits import now
from shardmill.repo.destination import Destination, MissingShardsError, Update
from shardmill.repo.guards import shard_faults
from shardmill.repo.log import DamagedLogError, Log, list_commits, pending_commits
from shardmill.repo.order import succeeding
from shardmill.repo.replication import Copier
from shardmill.repo.shards import shards_by_partition
from shardmill.repo.snapshot import Snapshot, read_manifest
from shardmill.repo.staging import Staging
from shardmill.storage.retries import retried
from shardmill.threads import each
from shardmill.units import counted, listed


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
            found = _unlogged_partitions(wreck, head)
            _commit_head(destination, staging, wreck, head, found)
            partitions = head.partitions.keys() | found.keys()
            return f"rebuilt its head from its log, with {counted(len(partitions), 'partition')}"
        head, left_out = _head_from_files(wreck)
        _commit_head(destination, staging, wreck, head, {})
        done = [
            f"rebuilt its head from the shards in data/, with {counted(len(head.partitions), 'partition')} and no tags"
        ]
        done += [f"partition {listed(left_out)} has no shards there, and is taken to be dropped"] if left_out else []
        return "; ".join(done)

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
        _commit_head(destination, copier.target, wreck, head, {manifest.partition: manifest for manifest in manifests})

    retried(attempt, conflicts=True)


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


def _unlogged_partitions(wreck: Snapshot, head: Head) -> dict[str, Manifest]:
    """Return what is in `data/`, whole, though the log knows nothing of it: its last records were lost too."""
    in_data = shards_by_partition(wreck.storage.entries(paths.DATA))
    log = Log(Snapshot(wreck.storage, head, None, exists=True))
    differing = {
        name: present
        for name, present in in_data.items()
        if name not in head.partitions or head.partitions[name].files != files_name(present)
    }
    return {
        manifest.partition: manifest
        for manifest in _stored_manifests(wreck, differing)
        if _paths(manifest) == differing[manifest.partition] and log.removed_among(_paths(manifest)) != _paths(manifest)
    }


def _head_from_files(wreck: Snapshot) -> tuple[Head, list[str]]:
    """Return a head with the manifests that match `data/` exactly, and the partitions that have only manifests."""
    in_data = shards_by_partition(wreck.storage.entries(paths.DATA))
    stored = _stored_manifests(wreck, None)
    matching = {one.partition: one for one in stored if _paths(one) == in_data.get(one.partition, set())}
    if unmatched := sorted(in_data.keys() - matching.keys()):
        named = {path for manifest in stored for path in _paths(manifest)}
        strays = sorted(path for partition in unmatched for path in in_data[partition] - named)
        what = listed(strays, 3) + ", which no manifest names," if strays else "those partitions' folders"
        raise CannotRebuildError(
            f"{wreck.location} has no log to rebuild its head from, and the shards of partition {listed(unmatched)} "
            "match none of its manifests. Nothing was changed. Sync it from another destination; or move "
            f"{what} out of the dataset, without deleting anything, and try again."
        )
    states = {name: PartitionState(summary=Summary.of(manifest)) for name, manifest in matching.items()}
    head = EMPTY.changed(states, schemas_of(matching.values()))
    return head, sorted({manifest.partition for manifest in stored} - matching.keys())


def _stored_manifests(wreck: Snapshot, partitions: Collection[str] | None) -> list[Manifest]:
    """Read every sound manifest of these partitions, or of all."""
    files = [PurePosixPath(entry.path) for entry in wreck.storage.entries(paths.MANIFESTS)]
    wanted = [file for file in files if partitions is None or file.parent.name in partitions]
    return list(filter(None, each(lambda file: read_manifest(wreck.storage, file.parent.name, file.stem), wanted)))


def _commit_head(
    destination: Destination, staging: Staging, wreck: Snapshot, base: Head, manifests: Mapping[str, Manifest]
) -> None:
    """Put `base`, with these partitions, in the place of a damaged head. If it names no commit, a new log starts."""
    storage = wreck.storage
    states = {
        name: PartitionState(summary=Summary.of(manifest), lineage=succeeding([base.state_of(name)], None))
        for name, manifest in manifests.items()
        if base.manifest_of(name) != manifest.name
    }
    head = base.changed(states, schemas_of(manifests.values()))
    used = [found.number for folder in (paths.LOG, paths.PENDING) for found in list_commits(storage, folder)]
    history = None if used else format1.read_history(storage)
    record = Commit(
        operation="repair",
        time=now(),
        snapshot=head.snapshot,
        partitions=transitions(base, head),
        schemas=changed_schemas(base, head),
        revision=storage.revision,
        number=1 + (base.commit.number if base.commit else max(used, default=0)),
        parent=base.commit,
        base=None if base.commit else base,
        earlier=tuple(history.steps(base)) if history and history.heads else (),
    )
    try:
        destination.write(
            Update(wreck, record, heads.seal(head.at_commit(record.id)), list(manifests.values())), staging
        )
    except MissingShardsError as error:
        raise shard_faults(destination.location, error.faults) from None


def _paths(manifest: Manifest) -> set[str]:
    return {shard.path for shard in manifest.shards}
