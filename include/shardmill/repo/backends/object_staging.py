"""Unpublished work in an object storage: shards in `held/`, and notes in the run's folder."""

from collections.abc import Sequence
from pathlib import Path

from shardmill.metadata import paths
from shardmill.metadata.manifest import Manifest, Shard
from shardmill.metadata.paths import Note
from shardmill.repo.backends.condemned import Condemned, condemned_files, take_back
from shardmill.repo.staging import Copies, Staging
from shardmill.runtime.threads import each
from shardmill.storage.interface import ObjectStorage, Storage


class ObjectStaging(Staging):
    storage: ObjectStorage

    def __init__(self, storage: ObjectStorage, run: str) -> None:
        super().__init__(storage, run)
        self._in_data: set[str] = set()
        self._condemned: Condemned | None = None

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
            each(self.storage.delete, [f"{self.folder}/{note}" for note in notes if note.kind == kind])

    def views(self) -> list[Storage]:
        return [self.storage]

    def take_back(self, manifests: Sequence[Manifest]) -> None:
        needed = {paths.manifest(manifest.partition, manifest.name) for manifest in manifests}
        needed |= {paths.held(shard.path) for manifest in manifests for shard in manifest.shards}
        if needed:
            take_back(self.storage, needed)
        self._condemned = set()

    def copies_in(self, folder: str) -> Copies:
        if self._condemned is None:  # once is enough: a later `gc` sees this run's note
            self._condemned = condemned_files(self.storage)
        held = {
            paths.unheld(entry.path): [entry]
            for entry in self.storage.entries(paths.held(folder))
            if (entry.path, entry.generation) not in self._condemned
        }
        in_data = {entry.path: [entry] for entry in self.storage.entries(folder)}
        self._in_data -= held.keys()
        self._in_data |= in_data.keys()
        return held | in_data
