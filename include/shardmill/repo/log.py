"""The log: the commits that led to a head, and the earlier snapshots that undoing them gives."""

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from datetime import UTC, datetime

from shardmill.errors import DamagedError, ExpiredError, SpecError
from shardmill.metadata import paths
from shardmill.metadata.head import Head, PartitionState
from shardmill.metadata.log_records import Commit, Step
from shardmill.metadata.paths import CommitId
from shardmill.metadata.records import damaged, name_of_bytes, repair_advice
from shardmill.repo.snapshot import Snapshot, expired
from shardmill.repo.stored_shards import missing_shards
from shardmill.runtime.threads import parallel_map
from shardmill.runtime.units import list_some
from shardmill.storage.interface import Storage

_READ_SINGLY = 4  # most walks end at once; a longer one reads ahead
_READ_AHEAD = 64
Reference = str | datetime  # a snapshot's id, a tag, or a time

_ID = re.compile(r"[0-9a-f]{20}")
_TAG = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.+/-]{0,99}")
_LIKE_AN_ID_OR_TIME = re.compile(r"(?i)[0-9a-f]{8,}|\d{4}-\d\d?-\d\d?([T_.].*)?")


class DamagedLogError(DamagedError):
    def __init__(self, error: DamagedError, commit: CommitId) -> None:
        super().__init__(error.finding, error.advice)
        self.commit = commit


class Log:
    """The history of one snapshot. Records are read as they are needed, and once."""

    def __init__(self, snapshot: Snapshot) -> None:
        self.snapshot = snapshot
        self._storage = snapshot.storage
        self._commits: dict[CommitId, Commit] = {}
        self._listings: dict[str, list[CommitId]] = {}

    def commits(self, start: CommitId | None = None) -> Iterator[Commit]:
        """Yield the commits newest first, from the head's or from `start`. Format 1 has none."""
        wanted = start or self.snapshot.head.commit
        while wanted:
            if wanted not in self._commits and len(self._commits) >= _READ_SINGLY:
                self._read_ahead(wanted)
            if wanted not in self._commits:
                self._commits[wanted] = self._read(wanted)
            commit = self._commits[wanted]
            yield commit
            wanted = commit.parent

    def steps(self, skip_damage: bool = False) -> Iterator[Step]:
        """Yield the whole history, newest first, that of format 1 included. `skip_damage` ends it at a bad record."""
        if self.snapshot.format1:
            yield from self.snapshot.format1.steps(skip_damage)
        try:
            for commit in self.commits():
                yield commit
                yield from commit.earlier
        except DamagedLogError:
            if not skip_damage:
                raise

    def has_landed(self, wanted: CommitId) -> bool:
        """Whether a commit is among those that led to the head."""
        current = self.snapshot.head.commit
        commits = self.commits()
        while current and current.number > wanted.number:
            current = next(commits).parent
        return current == wanted

    def removed_among(self, shards: set[str]) -> set[str]:
        """Return those of these shards that some commit has removed from the dataset."""
        if self.snapshot.format1:
            return self.snapshot.format1.removed_among(shards)
        unexplained = set(shards)
        for step in self.steps(skip_damage=True) if shards else ():
            if isinstance(step, Commit):
                unexplained.difference_update(step.removed)
            if not unexplained:
                break
        return shards - unexplained

    def _read(self, wanted: CommitId) -> Commit:
        path = paths.commit(wanted)
        places = self._storage.places_to_look(path, paths.pending(wanted))
        copies = (found for found in map(self._storage.read_if_there, places) if found is not None)
        commit = data = None
        for data in copies:  # a move that was cut short leaves two
            if commit := parse_commit(data, wanted):
                break
        commit = commit or self._stand_in_for(wanted)
        if commit is None:
            how = "it is missing" if data is None else "its content does not match its name"
            error = damaged(f"{self._storage.location}/{path}", how, repair_advice(self._storage.location))
            raise DamagedLogError(error, wanted)
        return commit

    def _stand_in_for(self, wanted: CommitId) -> Commit | None:
        for other in self._listed_beside(wanted):
            commit = self._read_listed(other) if other.number == wanted.number and other != wanted else None
            if commit and commit.id == wanted:
                return commit
        return None

    def _read_ahead(self, wanted: CommitId) -> None:
        near = [other for other in self._listed_beside(wanted) if 0 <= wanted.number - other.number < _READ_AHEAD]
        unread = [other for other in near if other not in self._commits]
        self._commits |= {commit.id: commit for commit in parallel_map(self._read_listed, unread) if commit}

    def _read_listed(self, listed: CommitId) -> Commit | None:
        return parse_commit(self._storage.read_if_there(paths.commit(listed)), listed)

    def _listed_beside(self, wanted: CommitId) -> list[CommitId]:
        folder = paths.log_folder(wanted.number)
        if folder not in self._listings:
            self._listings[folder] = list_commits(self._storage, folder)
        return self._listings[folder]


def list_commits(storage: Storage, folder: str) -> list[CommitId]:
    """List the records under a folder, oldest first."""
    return sorted(filter(None, (paths.commit_id_of(entry.path) for entry in storage.entries(folder))))


def pending_commits(storage: Storage) -> list[Commit]:
    """Read the records of commits that are under way, were lost, or have moves left to make. Oldest first."""
    listed = list_commits(storage, paths.PENDING)
    found = parallel_map(lambda one: parse_commit(storage.read_if_there(paths.pending(one)), one), listed)
    return [commit for commit in found if commit]


def parse_commit(data: bytes | None, expected: CommitId) -> Commit | None:
    """Return the record, unless it is absent or is not the one that its name promises."""
    if data is None or name_of_bytes(data) != expected.name:
        return None
    try:
        commit = Commit.parse(data, str(expected))
    except DamagedError:
        return None
    leads_backwards = commit.parent is None or commit.parent.number < commit.number
    return commit if commit.number == expected.number and leads_backwards else None


@dataclass(frozen=True)
class Version:
    """An earlier head, and the steps that have been taken since, oldest first."""

    head: Head
    later_steps: list[Step]


def check_tag(name: str) -> str:
    if not isinstance(name, str) or not _TAG.fullmatch(name):
        raise SpecError(
            f"tag {name!r} is not allowed: use up to 100 ASCII letters, digits and _ . + / -, such as v1.0."
        )
    if _LIKE_AN_ID_OR_TIME.fullmatch(name) or _as_time(name):
        raise SpecError(f"tag {name!r} could be taken for a snapshot's id or a time. Use a name such as v-{name}.")
    return name


def resolve(log: Log, reference: Reference) -> str:
    """Return the id of the snapshot that an id, a tag or a time names."""
    head, location = log.snapshot.head, log.snapshot.location
    if isinstance(reference, str) and _ID.fullmatch(reference):
        return reference
    if isinstance(reference, str) and reference in head.tags:
        return head.tags[reference]
    moment = _as_time(reference)
    if moment is None:
        raise SpecError(
            f"{reference!r} is not a snapshot of {location}. Give an id of 20 hex digits from `shardmill log`, a time "
            f"such as 2026-01-05T12:00Z, or a tag (it has {list_some(list(head.tags), 10) or 'none'})."
        )
    last = moment if moment.microsecond else moment.replace(microsecond=999_999)  # the log shows whole seconds
    for step in log.steps():
        if step.time and step.time <= last:
            return step.snapshot
    raise SpecError(f"the log of {location} has no commit as early as {moment.isoformat()}.")


def rewind(log: Log, snapshot: str) -> Version:
    """Return the head of a snapshot, by undoing commits. Its files may have expired."""
    current = log.snapshot.head
    if snapshot == current.snapshot:
        return Version(current, [])
    states: dict[str, PartitionState] = {}
    schemas: dict[str, str] = {}
    undone: list[Step] = []
    for step in log.steps():
        if step.snapshot == snapshot:
            earlier = current.changed(states, schemas, deletions=dict.fromkeys(current.deletions))
            return Version(earlier.at_commit(None), undone[::-1])
        states |= {name: transition.before for name, transition in step.partitions.items()}
        schemas |= step.schemas
        undone.append(step)
    raise ExpiredError(
        f"the log of {log.snapshot.location} has no snapshot {snapshot}: it never held it, or it has expired. "
        "`shardmill log` lists those that it had."
    )


def open_snapshot(log: Log, snapshot: str, partitions: Collection[str] | None = None) -> Snapshot:
    """Return a snapshot, having made sure that these of its partitions, or all, can still be read whole."""
    current = log.snapshot
    version = rewind(log, snapshot)
    wanted = [name for name in version.head.partitions if partitions is None or name in partitions]
    gone = [name for name in wanted if version.head.manifest_of(name) != current.head.manifest_of(name)]
    # On the Hub, all its files lay side by side until the first of them was removed. That is the last revision that
    # a squash would spare.
    first_removal = next((step for step in version.later_steps if _changes_any(step, wanted)), None)
    storage = current.storage.at(first_removal.revision) if gone and first_removal else current.storage
    earlier = Snapshot(storage, version.head, None, exists=True)
    if missing_shards(storage, [shard for manifest in earlier.manifests(gone) for shard in manifest.shards]):
        raise expired(current.storage, snapshot)
    return earlier


def _changes_any(step: Step, partitions: Collection[str]) -> bool:
    return any(transition.changes_manifest and name in partitions for name, transition in step.partitions.items())


def _as_time(reference: Reference) -> datetime | None:
    """A time without a zone is in UTC, as the log shows times, and a day alone is its first moment."""
    try:
        moment = reference if isinstance(reference, datetime) else datetime.fromisoformat(reference)
    except (TypeError, ValueError):
        return None
    return moment if moment.tzinfo else moment.replace(tzinfo=UTC)
