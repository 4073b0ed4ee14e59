"""The back end for folders and buckets, where only one file at a time can change atomically."""

import time
from contextlib import suppress

from shardmill.errors import NotFoundError
from shardmill.metadata import paths
from shardmill.metadata.card import render_card
from shardmill.metadata.head import Head, Replaced, files_name
from shardmill.metadata.manifest import Manifest
from shardmill.metadata.paths import Note
from shardmill.repo.destination import Destination, Update
from shardmill.repo.object_staging import ObjectStaging
from shardmill.repo.staging import Staging
from shardmill.storage.base import ObjectStorage
from shardmill.storage.retries import retried
from shardmill.threads import each


class ObjectDestination(Destination):
    storage: ObjectStorage

    def staging(self, run: str, checkpoint_seconds: float = 0) -> Staging:
        return ObjectStaging(self.storage, run)

    def runs(self) -> list[str]:
        runs = set()
        for entry in self.storage.entries(paths.RUNS):
            run, _, name = entry.path.removeprefix(f"{paths.RUNS}/").partition("/")
            if Note.parse(name):
                runs.add(run)
        return sorted(runs)

    def write(self, update: Update, staging: Staging) -> None:
        base = update.base
        each(self._store_manifest, filter(None, update.wanted.values()))
        if base.exists and base.head.snapshot == update.head.snapshot:
            return
        if base.exists:
            replaced = Replaced(time=int(time.time()), head=base.head)
            self.storage.write(paths.history(base.head.snapshot), replaced.dump())
        self.storage.swap(paths.HEAD, update.head.dump(), base.version)

    def _store_manifest(self, manifest: Manifest) -> None:
        path = paths.manifest(manifest.partition, manifest.name)
        if self.storage.read_if_there(path) != manifest.dump():
            self.storage.write(path, manifest.dump())

    def settle(self) -> None:
        # A writer that acts on a stale head does harm only until it looks at the head again, which it always does.
        snapshot = self.current()
        while snapshot.exists:
            present: dict[str, set[str]] = {partition: set() for partition in snapshot.head.partitions}
            for entry in self.storage.entries(paths.DATA):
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
            seen, snapshot = snapshot, self.current()
            if snapshot.version == seen.version:
                return

    def _move_if_there(self, source: str, target: str) -> None:
        with suppress(NotFoundError):  # another writer has moved it
            self.storage.move(source, target)

    def _write_card(self, head: Head) -> None:
        def attempt() -> None:
            old, version = self.storage.read_versioned(paths.CARD)
            new = render_card(head, old, self.location)
            if new != old:
                self.storage.swap(paths.CARD, new, version)

        retried(attempt, conflicts=True)
