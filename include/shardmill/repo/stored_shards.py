"""Finding, checking and downloading stored shards."""

import io
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import BinaryIO, Self

import pyarrow as pa
import pyarrow.parquet as pq

from shardmill.errors import CheckError, NotFoundError, disk_errors
from shardmill.metadata import paths
from shardmill.metadata.manifest import Shard
from shardmill.parquet.decoding import Span, decode_rows, joined
from shardmill.parquet.wire.thrift import ThriftError
from shardmill.runtime.threads import ordered_map, parallel_map
from shardmill.storage.interface import Entry, Storage, crc32c

_BLOCK = 16 << 20


def places(storage: Storage, path: str) -> Sequence[str]:
    """Return where to look for a shard, in turn."""
    return storage.places_to_look(path, paths.held(path))


def read_span(storage: Storage, path: str, start: int, length: int) -> pa.Buffer:
    """Read part of a file. A local one goes into Arrow's pool, which saves the page faults of fresh memory."""
    local = storage.local_path(path)
    if local is None:
        return pa.py_buffer(storage.read(path, start, length))
    with disk_errors(local), pa.OSFile(str(local)) as file:
        file.seek(start)
        return file.read_buffer(length)


def read_shard(storage: Storage, path: str, start: int, length: int) -> pa.Buffer:
    """Read part of a shard, wherever it is at this instant."""
    for place in places(storage, path):
        try:
            return read_span(storage, place, start, length)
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


def published_faults(storage: Storage, shards: Sequence[Shard]) -> dict[str, str]:
    """Say, by path, what is wrong with each of these shards that is not in `data/` as it should be."""
    listing = list_folders(storage, (paths.folder_of(shard.path) for shard in shards))
    found = parallel_map(lambda shard: mismatch(storage, listing.get(shard.path), shard), shards)
    return {shard.path: fault for shard, fault in zip(shards, found, strict=True) if fault}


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

    def read_block(start: int) -> pa.Buffer:
        return read_shard(storage, shard.path, start, min(_BLOCK, shard.size - start))

    file.seek(0)
    checksum = crc32c(file)
    for block in ordered_map(read_block, range(file.tell(), shard.size, _BLOCK), workers=1, ahead=1):
        file.write(block)
        checksum = crc32c(pa.BufferReader(block), checksum)
    return f"{checksum:08x}"


@dataclass(frozen=True)
class StoredShard:
    """A shard, with the storages in which it is looked for in turn."""

    path: str
    size: int
    sources: Sequence[Storage]
    footer_length: int | None = None
    at_hand: Sequence[tuple[int, memoryview]] = ()  # stretches of its bytes, each after its offset

    @classmethod
    def of(cls, shard: Shard, sources: Sequence[Storage]) -> Self:
        return cls(shard.path, shard.size, sources, shard.footer[0])

    def read(self, start: int, length: int) -> memoryview:
        for offset, data in self.at_hand:
            if offset <= start and start + length <= offset + len(data):
                return data[start - offset :][:length]
        return memoryview(self._fetch(start, length)).cast("B")

    def _fetch(self, start: int, length: int) -> pa.Buffer:
        for source in self.sources[:-1]:
            with suppress(NotFoundError):
                return read_shard(source, self.path, start, length)
        return read_shard(self.sources[-1], self.path, start, length)

    def footer(self) -> bytes:
        """Return the file's metadata and trailer."""
        length = self.footer_length or int.from_bytes(self.read(max(0, self.size - 8), 4), "little") + 8
        return bytes(self.read(max(0, self.size - length), length))

    def fetching(self, spans: Iterable[Span]) -> Self:
        """Return the shard with these bytes at hand too. Spans that lie close together take one request."""
        fetched = [(start, self.read(start, length)) for start, length in joined(spans)]
        return replace(self, at_hand=[*self.at_hand, *fetched])

    def open(self, metadata: pq.FileMetaData) -> pq.ParquetFile:
        return pq.ParquetFile(_ShardStream(self), metadata=metadata, pre_buffer=False, page_checksum_verification=True)

    def tables(self, choose: Callable[[pa.Schema], Sequence[str]]) -> Iterator[pa.Table]:
        """Fetch and decode only the columns that `choose` takes of those that the shard has."""
        with self.naming_damage():
            file = self.open(pq.read_metadata(pa.BufferReader(self.footer())))
            columns = choose(file.schema_arrow)
            for group in range(file.num_row_groups if columns else 0):
                yield from decode_rows(file, group, columns, file.metadata.row_group(group).num_rows)

    @contextmanager
    def naming_damage(self) -> Iterator[None]:
        try:
            yield
        except (pa.ArrowException, OSError, ThriftError) as error:
            raise self.damaged(str(error)) from None

    def damaged(self, how: str) -> CheckError:
        return CheckError(f"{self.sources[0].location}/{self.path} is damaged: {how}")


class _ShardStream(io.RawIOBase):
    """It reads nothing ahead, since pyarrow asks for a whole column of a row group at once."""

    def __init__(self, shard: StoredShard) -> None:
        self._shard, self._position = shard, 0

    def readable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._shard.size)[whence]
        return self._position

    def read(self, size: int = -1) -> bytes:
        self._position += size
        return bytes(self._shard.read(self._position - size, size))
