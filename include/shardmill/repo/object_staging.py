"""Unpublished work in an object storage: shards in `held/`, and notes in the run's folder."""

from collections.abc import Sequence
from pathlib import Path

from shardmill.metadata import paths
from shardmill.metadata.manifest import Shard
from shardmill.metadata.paths import Note
from shardmill.repo.staging import Copies, Staging
from shardmill.storage.base import ObjectStorage, Storage
from shardmill.threads import each


class ObjectStaging(Staging):
    storage: ObjectStorage

    def __init__(self, storage: ObjectStorage, run: str) -> None:
        super().__init__(storage, run)
        self._in_data: set[str] = set()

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
        for kind in ("receipts", "retired", "done", "plan"):  # if this is cut short, no receipt outlives its retirement
            each(self.storage.delete, [f"{self.folder}/{note}" for note in notes if note.kind == kind])

    def view(self) -> Storage:
        return self.storage

    def copies_in(self, folder: str) -> Copies:
        held = {paths.unheld(entry.path): [entry] for entry in self.storage.entries(paths.held(folder))}
        in_data = {entry.path: [entry] for entry in self.storage.entries(folder)}
        self._in_data -= held.keys()
        self._in_data |= in_data.keys()
        return held | in_data
