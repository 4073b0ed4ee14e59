"""A dataset as it is at one moment."""

from collections.abc import Iterable
from dataclasses import dataclass

from shardmill.errors import NotFoundError
from shardmill.locations import Location
from shardmill.metadata import paths
from shardmill.metadata.head import EMPTY, Head
from shardmill.metadata.manifest import Manifest, manifest_name
from shardmill.metadata.records import damaged
from shardmill.storage.base import Storage
from shardmill.threads import each


@dataclass(frozen=True)
class Snapshot:
    """A head, and the storage in which its manifests and shards can be read."""

    storage: Storage  # pinned, if it can be
    head: Head
    version: str | None  # of the head's file, for a commit on top of it
    exists: bool  # False where nothing has been published

    @property
    def location(self) -> Location:
        return self.storage.location

    def manifest(self, partition: str) -> Manifest:
        return read_manifest(self.storage, partition, self.head.partitions[partition].manifest)

    def manifests(self, partitions: Iterable[str] | None = None) -> list[Manifest]:
        return each(self.manifest, self.head.partitions if partitions is None else partitions)


def read_snapshot(storage: Storage) -> Snapshot:
    """Read the head in a storage, as it is pinned. Where there is none, the snapshot is empty."""
    data, version = storage.read_versioned(paths.HEAD)
    head = EMPTY if data is None else Head.parse(data, f"{storage.location}/{paths.HEAD}")
    return Snapshot(storage, head, version, exists=data is not None)


def read_manifest(storage: Storage, partition: str, name: str) -> Manifest:
    path = paths.manifest(partition, name)
    where = f"{storage.location}/{path}"
    try:
        data = storage.read(path)
    except NotFoundError:
        raise damaged(where, "it is missing") from None
    manifest = Manifest.parse(data, where)
    if manifest_name(data) != name or manifest.partition != partition:
        raise damaged(where, "its content does not match its name")
    return manifest
