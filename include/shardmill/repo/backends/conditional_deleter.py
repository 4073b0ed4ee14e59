"""Deleting by generations, which is safe however long anyone is paused.

`gc` deletes a file only if it still has the generation that was listed, and a writer writes anew any announced file
that it needs.

A full disk has no room for an announcement. There `gc` holds the folder's lock from its second look to its last
deletion. A writer needs that lock to store its record, so either `gc` sees the record or the writer sees what is gone.
"""

import shutil
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from itertools import chain

from shardmill.errors import DiskFullError, NotFoundError
from shardmill.metadata import paths
from shardmill.metadata.log_records import Commit
from shardmill.repo.backends.deleter import Deleter, LookAgain, confirmed_in_order
from shardmill.runtime.scratch import scratch
from shardmill.runtime.threads import parallel_map
from shardmill.storage.interface import Entry, RenamingStorage, crc32c
from shardmill.storage.streams import open_file

_FileGeneration = tuple[str, str]  # a path and a generation


class ConditionalDeleter(Deleter):
    storage: RenamingStorage
    _condemned: set[_FileGeneration] | None = None

    def sweep(self, garbage: Sequence[Entry], look_again: LookAgain) -> list[Entry]:
        storage = self.storage
        try:
            announcement = self._announce(garbage)
        except DiskFullError:
            return storage.delete_exclusively(lambda: chain.from_iterable(confirmed_in_order(garbage, look_again)))
        deleted = []
        for doomed in confirmed_in_order(garbage, look_again):
            outcomes = parallel_map(lambda entry: storage.delete(entry.path, entry.generation), doomed)
            deleted += [entry for entry, is_gone in zip(doomed, outcomes, strict=True) if is_gone]
        storage.delete(announcement)
        return deleted

    def forget_spent_announcements(self) -> None:
        for entry, announcement in self._announcements().items():
            if not any(parallel_map(self._entry_of, sorted(announcement.files.items()))):
                self.storage.delete(entry.path)

    def take_back(self, needed: Collection[str]) -> None:
        for path, generation in sorted(self._announced_files() if needed else ()):
            if path in needed and (entry := self._entry_of((path, generation))):
                self._write_anew(entry)
        self._condemned = set()

    def lasting_entries(self, folder: str) -> list[Entry]:
        if self._condemned is None:  # once is enough: a later `gc` sees this run's note
            self._condemned = self._announced_files()
        return [one for one in self.storage.entries(folder) if (one.path, one.generation) not in self._condemned]

    def move_shards(self, targets: Mapping[str, str]) -> None:
        parallel_map(lambda source: self._move_if_there(source, targets[source]), targets)

    def move_to_log(self, commit: Commit) -> None:
        self._move_if_there(paths.pending(commit.id), paths.commit(commit.id))

    def _move_if_there(self, source: str, target: str) -> None:
        with suppress(NotFoundError):
            self.storage.move(source, target)

    def _announced_files(self) -> set[_FileGeneration]:
        return {file for announcement in self._announcements().values() for file in announcement.files.items()}

    def _entry_of(self, file: _FileGeneration) -> Entry | None:
        """Return a file's entry, unless it has gone or has another generation."""
        path, generation = file
        entry = self.storage.stat(path)
        return entry if entry and entry.generation == generation else None

    def _write_anew(self, entry: Entry) -> None:
        with scratch() as folder:
            copy = folder / "copy"
            try:
                with open_file(self.storage, entry.path, entry.size) as source, copy.open("wb") as sink:
                    shutil.copyfileobj(source, sink, 8 << 20)
            except NotFoundError:
                return
            with copy.open("rb") as file:
                checksum = f"{crc32c(file):08x}"
            self.storage.upload(entry.path, copy, entry.crc32c or checksum, name=entry.path)
