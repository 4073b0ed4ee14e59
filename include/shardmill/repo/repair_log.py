"""Mending a log that has a damaged record, from the commits before and after it. Nothing here deletes a file."""

from collections.abc import Sequence

from shardmill.errors import DamagedError
from shardmill.metadata import paths
from shardmill.metadata.commit import Commit, changed_schemas, transitions
from shardmill.metadata.head import EMPTY, Head
from shardmill.metadata.paths import CommitId
from shardmill.repo import format1
from shardmill.repo.commits import now, removed_shards, upgrade
from shardmill.repo.destination import Destination
from shardmill.repo.log import DamagedLogError, Log, list_commits
from shardmill.repo.snapshot import Snapshot, read_snapshot
from shardmill.repo.staging import Staging
from shardmill.storage.base import BranchingStorage
from shardmill.storage.retries import retried


def mend_log(destination: Destination, staging: Staging) -> str | None:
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

    return retried(attempt, conflicts=True)  # one stand-in bridges any number of gaps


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
        operation="repair",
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
