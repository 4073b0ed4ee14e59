"""Finding, checking and downloading stored shards."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import BinaryIO

import google_crc32c

from shardmill.errors import CheckError, NotFoundError, disk_errors
from shardmill.metadata import paths
from shardmill.metadata.manifest import Shard
from shardmill.runtime.threads import ordered_map
from shardmill.storage.interface import Entry, Storage, crc32c

_BLOCK = 16 << 20


def places(storage: Storage, path: str) -> Sequence[str]:
    """Return where to look for a shard, in turn."""
    return storage.places_to_look(path, paths.held(path))


def read_shard(storage: Storage, path: str, start: int, length: int) -> bytes:
    """Read part of a shard, wherever it is at this instant."""
    for place in places(storage, path):
        try:
            return storage.read(place, start, length)
        except NotFoundError:
            continue
    raise NotFoundError(f"{storage.location}/{path} is missing.")


def list_folders(storage: Storage, folders: Iterable[str]) -> dict[str, Entry]:
    """Return the files in these folders of `data/`, and perhaps in others, by path."""
    return {entry.path: entry for folder in paths.covering(folders) for entry in storage.entries(folder)}


def missing_shards(storage: Storage, shards: Iterable[Shard]) -> set[str]:
    """Return the paths of those shards that are in none of their places. Their content is not checked."""
    missing = {shard.path for shard in shards}
    for folder in sorted(set(map(paths.folder_of, missing))):
        for place in places(storage, folder):
            if any(paths.folder_of(path) == folder for path in missing):
                missing -= {paths.unheld(entry.path) for entry in storage.entries(place)}
    return missing


def mismatch(storage: Storage, entry: Entry | None, shard: Shard) -> str | None:
    """Say how a listed file differs from the shard that it should be, if it does."""
    if entry and entry.size != shard.size:
        return f"expected {shard.size:,} bytes, found {entry.size:,}"
    entry = entry and storage.checksummed(entry)
    if entry is None:
        return "it is missing"
    if entry.sha256 not in (None, shard.sha256):
        return f"expected sha256 {shard.sha256}, found {entry.sha256}"
    if entry.crc32c not in (None, shard.crc32c):
        return f"expected crc32c {shard.crc32c}, found {entry.crc32c}"
    return None


def download(storage: Storage, shard: Shard, target: Path) -> None:
    """Copy a shard to a local file and check it. A partial file from an earlier attempt is continued."""
    with disk_errors(target), target.open("a+b") as file:
        is_continued = file.tell() > 0
        checksum = _download_rest(storage, shard, file)
        if is_continued and checksum != shard.crc32c:
            file.truncate(0)
            checksum = _download_rest(storage, shard, file)
        if checksum != shard.crc32c:
            target.unlink()
            raise CheckError(
                f"{storage.location}/{shard.path} is damaged: expected crc32c {shard.crc32c}, found {checksum}."
            )


def _download_rest(storage: Storage, shard: Shard, file: BinaryIO) -> str:
    """Append what `file` lacks, and return the checksum of the whole."""

    def read_block(start: int) -> bytes:
        return read_shard(storage, shard.path, start, min(_BLOCK, shard.size - start))

    file.seek(0)
    checksum = crc32c(file)
    for block in ordered_map(read_block, range(file.tell(), shard.size, _BLOCK), workers=1, ahead=1):
        file.write(block)
        checksum = google_crc32c.extend(checksum, block)
    return f"{checksum:08x}"
