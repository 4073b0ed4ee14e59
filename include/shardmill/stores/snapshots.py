"""Reading a dataset as it is at one moment."""

from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import google_crc32c

from shardmill.errors import CheckError, NotFoundError, StoreError, disk_errors
from shardmill.metadata import paths
from shardmill.metadata.head import EMPTY, Head, Replaced
from shardmill.metadata.manifest import Manifest, Shard, manifest_name
from shardmill.metadata.records import damaged
from shardmill.stores.base import Store
from shardmill.threads import each, ordered_map

_PIECE = 16 << 20


@dataclass(frozen=True)
class Snapshot:
    store: Store  # pinned, if it can be
    head: Head
    version: str | None
    exists: bool

    def manifest(self, partition: str) -> Manifest:
        return read_manifest(self.store, partition, self.head.partitions[partition].manifest)

    def manifests(self, partitions: list[str] | None = None) -> list[Manifest]:
        return each(self.manifest, self.head.partitions if partitions is None else partitions)


def read_manifest(store: Store, partition: str, name: str) -> Manifest:
    path = paths.manifest(partition, name)
    where = f"{store.location}/{path}"
    try:
        data = store.read(path)
    except NotFoundError:
        raise damaged(where, "it is missing") from None
    manifest = Manifest.parse(data, where)
    if manifest_name(data) != name or manifest.partition != partition:
        raise damaged(where, "its content does not match its name")
    return manifest


def read_snapshot(store: Store) -> Snapshot:
    """The current snapshot; an empty one where nothing was ever published."""
    store = store.at()
    data, version = store.read_versioned(paths.HEAD)
    head = EMPTY if data is None else Head.parse(data, f"{store.location}/{paths.HEAD}")
    return Snapshot(store, head, version, exists=data is not None)


def is_unused(store: Store) -> bool:
    """Whether nothing was ever published here, as opposed to the head being lost."""
    try:
        return not read_snapshot(store).exists and not store.entries(paths.DATA)
    except NotFoundError:
        return True


def published_snapshot(store: Store) -> Snapshot:
    snapshot = read_snapshot(store)
    if not snapshot.exists:
        raise NotFoundError(f"{store.location} holds no shardmill dataset: {paths.HEAD} is not there.")
    return snapshot


def earlier_snapshot(store: Store, name: str, revision: str | None) -> Snapshot:
    snapshot = read_snapshot(store.at(revision))
    if snapshot.head.snapshot == name:
        return snapshot
    try:
        kept = Replaced.parse(store.read(paths.history(name)), f"{store.location}/{paths.history(name)}")
    except NotFoundError:
        raise StoreError(f"{store.location} does not hold snapshot {name}; `gc` may have removed it.") from None
    return Snapshot(store, kept.head, None, exists=True)


def read_shard(store: Store, path: str, start: int, length: int) -> bytes:
    """Part of a published file, wherever it is at this instant."""
    for place in store.places(path):
        try:
            return store.read(place, start, length)
        except NotFoundError:
            continue
    raise NotFoundError(f"{store.location}/{path} is missing.")


def download(store: Store, shard: Shard, target: Path) -> None:
    """Copy a shard to a local file and check it. A partial file from an earlier attempt is continued."""
    with disk_errors(target), target.open("a+b") as file:
        if not (file.tell() and _complete(store, shard, file) == shard.crc32c):
            file.truncate(0)
            if (found := _complete(store, shard, file)) != shard.crc32c:
                target.unlink()
                raise CheckError(
                    f"{store.location}/{shard.path} is damaged: expected crc32c {shard.crc32c}, found {found}."
                )


def _complete(store: Store, shard: Shard, file: BinaryIO) -> str:
    """Append what `file` lacks, and return the checksum of the whole."""
    file.seek(0)
    checksum = crc32c(file)
    starts = range(file.tell(), shard.size, _PIECE)
    for piece in ordered_map(lambda at: read_shard(store, shard.path, at, min(_PIECE, shard.size - at)), starts, 1, 1):
        file.write(piece)
        checksum = google_crc32c.extend(checksum, piece)
    return f"{checksum:08x}"


def crc32c(file: BinaryIO) -> int:
    checksum = 0
    while piece := file.read(1 << 18):
        checksum = google_crc32c.extend(checksum, piece)
    return checksum
