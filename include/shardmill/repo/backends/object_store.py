"""The back end for folders and buckets, where only one file at a time can change atomically.

A commit stores its record in `pending/`, swaps the head, moves shards into and out of `data/`, and then moves the
record to the log. So a record that is still pending tells the next writer which moves may be left.
"""

from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from shardmill.errors import DamagedError, DiskFullError, ExpiredError, TransientError
from shardmill.metadata import paths
from shardmill.metadata.card import About, render_card
from shardmill.metadata.head import Head, files_name
from shardmill.metadata.log_records import Commit
from shardmill.metadata.manifest import Manifest, Shard
from shardmill.metadata.paths import CommitId, Note
from shardmill.metadata.records import StoredRecord
from shardmill.repo import head_file
from shardmill.repo.backends.conditional_deleter import ConditionalDeleter
from shardmill.repo.backends.deleter import Deleter
from shardmill.repo.backends.timed_deleter import TimedDeleter
from shardmill.repo.destination import Destination, MissingShardsError, PreparedCommit
from shardmill.repo.log import DamagedLogError, Log, list_commits, pending_commits
from shardmill.repo.snapshot import Snapshot, read_snapshot
from shardmill.repo.staging import Copies, Staging
from shardmill.repo.stored_shards import list_folders
from shardmill.runtime.threads import parallel_map
from shardmill.storage.interface import Entry, ObjectStorage, RenamingStorage, Storage
from shardmill.storage.retries import retry

_ROUNDS = 200  # of settling; each further one means that another writer got through


def _deleter_for(storage: ObjectStorage) -> Deleter:
    return ConditionalDeleter(storage) if isinstance(storage, RenamingStorage) else TimedDeleter(storage)


class ObjectDestination(Destination):
    storage: ObjectStorage

    @property
    def _deleter(self) -> Deleter:
        return _deleter_for(self.storage)

    def staging(self, run: str, checkpoint_seconds: float = 0) -> Staging:
        return ObjectStaging(self.storage, run)

    def runs(self) -> list[str]:
        runs = set()
        for entry in self.storage.entries(paths.RUNS):
            run, _, name = entry.path.removeprefix(f"{paths.RUNS}/").partition("/")
            if Note.parse(name):
                runs.add(run)
        return sorted(runs)

    def write(self, update: PreparedCommit, staging: Staging) -> None:
        commit = update.commit
        needed = [*update.manifests, *update.tagged]
        if commit:  # first, so that from now on `gc` spares what the commit names
            self.storage.write(paths.pending(commit.id), commit.dump())
        records: dict[str, StoredRecord] = {paths.manifest(one.partition, one.name): one for one in needed}
        records |= update.ledger_parts
        staging.take_back({*records, *(paths.held(shard.path) for manifest in needed for shard in manifest.shards)})
        if faults := staging.faults([shard for manifest in needed for shard in manifest.shards]):
            if commit:
                self.storage.delete(paths.pending(commit.id))
            raise MissingShardsError(faults)
        parallel_map(lambda path: self._store(path, records[path].dump()), records)
        if commit:
            self.storage.swap(paths.HEAD, update.sealed_head, update.base.version)

    def write_stand_in(self, base: Snapshot, commit: Commit) -> None:
        self.storage.write(paths.commit(CommitId(commit.number, commit.name)), commit.dump())

    def settle(
        self, partitions: Collection[str] | None, about: About | None = None, written: Sequence[Manifest] = ()
    ) -> None:
        snapshot = self.current_snapshot()
        head_file.check_understood(snapshot.head, self.location)
        if not snapshot.exists:
            return
        unsettled = self._unsettled_commits(Log(snapshot))
        folders = None if partitions is None or snapshot.format1 else _folders(snapshot.head, partitions, unsettled)
        # A writer that acts on a stale head does harm only until it looks at the head again, which it always does.
        for _ in range(_ROUNDS):
            self._move_shards(snapshot, folders)
            self._write_card(snapshot.head, about, written)
            acted_on, snapshot = snapshot, read_snapshot(self.storage)
            if snapshot.version == acted_on.version or not snapshot.exists:
                break
            if folders is not None:
                folders |= _folders(snapshot.head, {paths.partition_of_folder(folder) for folder in folders}, [])
        else:
            raise TransientError(
                f"{self.location} changed each of the {_ROUNDS} times that its shards were put in place."
            )
        for commit in unsettled:
            self._deleter.move_to_log(commit)

    def abandon_commits(self, cutoff: float) -> None:
        old = [commit for commit in pending_commits(self.storage) if commit.time and commit.time.timestamp() <= cutoff]
        data, version = self.storage.read_versioned(paths.HEAD) if old else (None, None)
        if data is None:
            return
        last = head_file.parse(data, self.location).commit
        undecided = [commit for commit in old if last is None or commit.number > last.number]
        if not undecided:
            return
        try:
            self._fence(data, version)
        except TransientError:
            return
        for commit in undecided:
            self.storage.delete(paths.pending(commit.id))

    def kept_files(self) -> list[Entry]:
        return self.storage.entries(paths.META)

    def sweep(self, garbage: Sequence[Entry], look_again: Callable[[], Collection[Entry]]) -> list[Entry]:
        deleted = self._deleter.sweep(garbage, look_again) if garbage else []
        self._deleter.forget_spent_announcements()
        return deleted

    def _fence(self, head: bytes, version: str | None) -> None:
        """Give the head a new version, so that every swap which expects this one fails."""
        try:
            self.storage.swap(paths.HEAD, head_file.pad(head), version)
        except DiskFullError:  # a folder gives even the same bytes a new version, and that takes no room
            self.storage.swap(paths.HEAD, head, version)

    def _store(self, path: str, data: bytes) -> None:
        if self.storage.read_if_there(path) != data:
            self.storage.write(path, data)

    def _unsettled_commits(self, log: Log) -> list[Commit]:
        """Return the pending commits that have landed, and remove the records of those that never can."""
        last = log.snapshot.head.commit
        landed = []
        for pending in list_commits(self.storage, paths.PENDING):
            if last is None or pending.number > last.number:
                continue  # its writer may be about to swap the head
            with suppress(DamagedLogError):  # left for `verify` to report
                if log.has_landed(pending):
                    landed.append(next(log.commits(pending)))
                else:
                    self.storage.delete(paths.pending(pending))
        return landed

    def _move_shards(self, snapshot: Snapshot, folders: set[str] | None) -> None:
        """Make some folders of `data/`, or all of it, hold the head's shards and none that a commit has removed."""
        listing = list_folders(self.storage, [paths.DATA] if folders is None else folders)
        present = paths.shards_by_partition(listing)
        if folders is None:
            partitions = {*present, *snapshot.head.partitions}
        else:
            partitions = {paths.partition_of_folder(folder) for folder in folders}
        surplus: set[str] = set()
        lacking: set[str] = set()
        for partition in sorted(partitions):
            found = present.get(partition, set())
            wanted = _wanted_shards(snapshot, partition, found)
            surplus |= found - wanted
            lacking |= wanted - found
        deleter = self._deleter
        lacking |= deleter.half_moved({path: listing[path] for found in present.values() for path in found - surplus})
        # Old shards go first: a glob may then miss rows for a moment, but never sees one twice.
        deleter.move_shards({path: paths.held(path) for path in sorted(Log(snapshot).removed_among(surplus))})
        deleter.move_shards({paths.held(path): path for path in sorted(lacking)})

    def _write_card(self, head: Head, about: About | None, written: Sequence[Manifest]) -> None:
        def attempt() -> None:
            old, version = self.storage.read_versioned(paths.CARD)
            new = render_card(head, old, self.location, about, written)
            if new != old:
                self.storage.swap(paths.CARD, new, version)

        retry(attempt, conflicts=True)


def _folders(head: Head, partitions: Iterable[str], commits: Iterable[Commit]) -> set[str]:
    """Return the folders in which these partitions, and those that the commits changed, may have shards."""
    concerned = set(partitions)
    folders = set()
    for commit in commits:
        concerned |= (commit.base.partitions if commit.base else commit.partitions).keys()
        folders |= {paths.folder_of(path) for path in commit.removed}
        for partition, transition in commit.partitions.items():
            folders |= {paths.shard_folder(split, partition) for split in transition.after.contents}
    concerned |= {paths.partition_of_folder(folder) for folder in folders}
    return folders | {paths.shard_folder(split, name) for name in concerned for split in head.contents_of(name)}


def _wanted_shards(snapshot: Snapshot, partition: str, present: set[str]) -> set[str]:
    """Return the shards that a partition should have in `data/`. If that cannot be known, they stay as they are."""
    summary = snapshot.head.partitions.get(partition)
    if summary is None:
        return set()
    if summary.files == files_name(present):
        return present
    try:
        return {shard.path for shard in snapshot.manifest(partition).shards}
    except (DamagedError, ExpiredError):
        return present


class ObjectStaging(Staging):
    storage: ObjectStorage

    def __init__(self, storage: ObjectStorage, run: str) -> None:
        super().__init__(storage, run)
        self._in_data: set[str] = set()
        self._deleter = _deleter_for(storage)

    def put(self, shard: Shard, file: Path) -> None:
        # A shard that is already in data/ is sent only because it is damaged there, so it is mended in place.
        path = shard.path if shard.path in self._in_data else paths.held(shard.path)
        self.storage.upload(path, file, shard.crc32c, name=shard.path)

    def write_note(self, note: Note, data: bytes = b"{}") -> None:
        self.storage.write(f"{self.folder}/{note}", data)

    def flush(self) -> None:
        """Everything is visible as soon as it is written."""

    def discard(self, notes: Sequence[Note] | None = None) -> None:
        notes = self.notes() if notes is None else notes
        # If this is cut short, no receipt outlives its refusal or its retirement.
        for kind in ("receipts", "refused", "failed", "retired", "done", "plan"):
            parallel_map(self.storage.delete, [f"{self.folder}/{note}" for note in notes if note.kind == kind])

    def views(self) -> list[Storage]:
        return [self.storage]

    def take_back(self, files: Collection[str]) -> None:
        self._deleter.take_back(files)

    def copies_in(self, folder: str) -> Copies:
        held = {paths.unheld(entry.path): [entry] for entry in self._deleter.lasting_entries(paths.held(folder))}
        in_data = {entry.path: [entry] for entry in self.storage.entries(folder)}
        self._in_data -= held.keys()
        self._in_data |= in_data.keys()
        return held | in_data
