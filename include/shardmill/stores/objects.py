"""The commit protocol for stores of plain files, where only one file at a time can change atomically."""

from abc import abstractmethod
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from time import time

from shardmill.errors import ConflictError, NotFoundError
from shardmill.metadata import paths
from shardmill.metadata.card import render_card
from shardmill.metadata.head import Head, Replaced, files_name
from shardmill.metadata.manifest import Manifest, Shard
from shardmill.metadata.paths import Note
from shardmill.stores.base import Commit, Entry, Staging, Store
from shardmill.stores.retries import retried
from shardmill.stores.snapshots import read_snapshot
from shardmill.threads import each


class ObjectStore(Store):
    @abstractmethod
    def write(self, path: str, data: bytes) -> None: ...

    @abstractmethod
    def swap(self, path: str, data: bytes, version: str | None) -> None:
        """Write only over `version` (None: only if absent), or raise `ConflictError`. Not retried: read back first."""

    @abstractmethod
    def upload(self, path: str, file: Path, shard: Shard) -> None: ...

    @abstractmethod
    def move(self, source: str, target: str) -> None:
        """Rename atomically, over the target if it exists; `NotFoundError` if the source does not."""

    @abstractmethod
    def delete(self, path: str) -> None:
        """Remove a file if it exists."""

    def places(self, shard: str) -> Sequence[str]:
        return (shard, paths.held(shard), shard, paths.held(shard))  # it may move while we look

    def staging(self, run: str, checkpoint_seconds: float = 0) -> Staging:
        return _ObjectStaging(self, run)

    def runs(self) -> list[str]:
        found = (entry.path.removeprefix(f"{paths.RUNS}/").partition("/") for entry in self.entries(paths.RUNS))
        return sorted({run for run, _, name in found if Note.parse(name)})

    def commit(self, commit: Commit, staging: Staging | None) -> None:
        def store_manifest(manifest: Manifest) -> None:
            path, data = paths.manifest(manifest.partition, manifest.name), manifest.dump()
            if self.read_versioned(path)[0] != data:
                self.write(path, data)

        each(store_manifest, filter(None, commit.changes.values()))
        if commit.before and commit.before.snapshot == commit.after.snapshot:
            return
        if commit.before:
            self.write(paths.history(commit.before.snapshot), Replaced(time=int(time()), head=commit.before).dump())
        self.swap(paths.HEAD, commit.after.dump(), commit.version)

    def settle(self) -> None:
        # A writer that acts on a stale head does harm only until it looks at the head again, which it always does.
        snapshot = read_snapshot(self)
        while snapshot.exists:
            present: dict[str, set[str]] = {partition: set() for partition in snapshot.head.partitions}
            for entry in self.entries(paths.DATA):
                if place := paths.place_of(entry.path):
                    present.setdefault(place.partition, set()).add(entry.path)
            leaving, coming = set[str](), set[str]()
            for partition, found in present.items():
                summary = snapshot.head.partitions.get(partition)
                if summary is None:
                    leaving |= found
                elif summary.files != files_name(found):
                    wanted = {shard.path for shard in snapshot.manifest(partition).shards}
                    leaving |= found - wanted
                    coming |= wanted - found
            # Old shards go first: a glob may then miss rows for a moment, but never sees one twice.
            each(lambda path: self._move_if_there(path, paths.held(path)), sorted(leaving))
            each(lambda path: self._move_if_there(paths.held(path), path), sorted(coming))
            self._write_card(snapshot.head)
            seen, snapshot = snapshot, read_snapshot(self)
            if snapshot.version == seen.version:
                return

    def _move_if_there(self, source: str, target: str) -> None:
        with suppress(NotFoundError):  # another writer has moved it
            self.move(source, target)

    def _write_card(self, head: Head) -> None:
        def attempt() -> None:
            old, version = self.read_versioned(paths.CARD)
            if (new := render_card(head, old, self.location)) != old:
                self.swap(paths.CARD, new, version)

        retried(attempt, conflicts=True)

    def _lost_race(self, path: str) -> ConflictError:
        return ConflictError(f"{self.location}: another writer changed {path} first.")


class _ObjectStaging(Staging):
    store: ObjectStore

    def __init__(self, store: ObjectStore, run: str) -> None:
        super().__init__(store, run)
        self._published: set[str] = set()

    def put(self, shard: Shard, file: Path) -> None:
        # A shard that is already in data/ is sent only because it is damaged there, so it is mended in place.
        self.store.upload(shard.path if shard.path in self._published else paths.held(shard.path), file, shard)

    def write(self, note: Note, data: bytes) -> None:
        self.store.write(f"{self.folder}/{note}", data)

    def flush(self) -> None:
        pass

    def discard(self) -> None:
        notes = self.notes()
        for kind in ("receipts", "retired", "done", "plan"):  # if this is cut short, no receipt outlives its retirement
            each(self.store.delete, [f"{self.folder}/{note}" for note in notes if note.kind == kind])

    def view(self) -> Store:
        return self.store

    def _shards_in(self, folder: str) -> Iterable[tuple[str, Entry]]:
        held = {paths.unheld(entry.path): entry for entry in self.store.entries(paths.held(folder))}
        published = {entry.path: entry for entry in self.store.entries(folder)}
        self._published.update(published)
        return (held | published).items()
