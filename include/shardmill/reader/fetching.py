"""Fetching just the byte ranges that a read needs, checking them, and decoding them."""

import io
import struct
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

import pyarrow as pa
import pyarrow.parquet as pq
import xxhash

from shardmill.errors import CheckError, NotFoundError, StoreError
from shardmill.metadata.layout import Keys
from shardmill.metadata.manifest import Shard
from shardmill.names import short_hash
from shardmill.parquet.decoding import column_span, decode_group, leaves_of
from shardmill.parquet.splice import DIGEST_KEY
from shardmill.parquet.tensors import decode_own_group
from shardmill.reader.cache import Cache
from shardmill.stores.base import Store
from shardmill.stores.snapshots import read_shard

Span = tuple[int, int]  # start and length
_TAIL = 8192  # enough for most footers; a longer one takes a second request
_GAP = 8192  # between two wanted columns, cheaper to fetch than to skip with another request
_FOOTER_MEMORY = 400_000_000


@dataclass(frozen=True, eq=False)
class DataFile:
    path: str
    size: int
    version: str
    keys: Keys = field(default_factory=dict)
    shard: Shard | None = None  # in a shardmill dataset


def column_spans(footer: pq.FileMetaData, group: int, leaves: Sequence[int]) -> list[Span]:
    spans: list[Span] = []
    chunks = (footer.row_group(group).column(leaf) for leaf in leaves)
    for start, length in sorted(map(column_span, chunks)):
        if spans and start - sum(spans[-1]) <= _GAP:
            spans[-1] = (spans[-1][0], start + length - spans[-1][0])
        else:
            spans.append((start, length))
    return spans


def _digests(group: pq.RowGroupMetaData) -> dict[Span, str]:
    chunks = map(group.column, range(group.num_columns))
    return {column_span(chunk): chunk.metadata[DIGEST_KEY].decode() for chunk in chunks}


class Fetcher:
    def __init__(self, store: Store, cache: Cache | None) -> None:
        self.store = store
        self.cache = None if store.local_path("") else cache
        self._footers: dict[str, bytes] = {}
        self._remembered = 0

    def footer_bytes(self, file: DataFile) -> bytes:
        """The end of the file from its metadata on, which pyarrow takes for a file without pages."""
        if (footer := self._footers.get(file.path)) is None:
            if file.shard:
                length, digest = file.shard.footer
                footer = self._fetch(file, span := (file.size - length, length), {span: digest}).to_pybytes()
            else:
                tail = self._fetch(file, (max(0, file.size - _TAIL), min(file.size, _TAIL))).to_pybytes()
                length = struct.unpack("<I", tail[-8:-4])[0] + 8 if len(tail) >= 12 else file.size
                if not tail.endswith(b"PAR1") or length >= file.size:
                    raise self._damaged(file, "it does not end as a Parquet file does")
                rest = self._fetch(file, (file.size - length, length - _TAIL)).to_pybytes() if length > _TAIL else b""
                footer = rest + tail[-length:]
            if self._remembered < _FOOTER_MEMORY:
                self._footers[file.path] = footer
                self._remembered += len(footer)
        return b"PAR1" + footer

    def footer_cost(self, file: DataFile) -> int:
        """Read a plain file's footer, and return the bytes that this took."""
        return max(len(self.footer_bytes(file)), min(file.size, _TAIL))

    def footer(self, file: DataFile) -> pq.ParquetFile:
        with self._blaming(file):
            return pq.ParquetFile(pa.BufferReader(self.footer_bytes(file)))

    def tables(self, file: DataFile, group: int, columns: Sequence[str], batch_bytes: int) -> Iterator[pa.Table]:
        """Fetch a row group's columns now, and decode them as the result is iterated. Absent columns are left out."""
        footer = self.footer(file)
        metadata, leaves = footer.metadata, leaves_of(footer.schema_arrow)
        present = [name for name in columns if name in leaves]
        if not present:
            return iter([pa.table({"": pa.nulls(metadata.row_group(group).num_rows)}).select([])])
        spans = column_spans(metadata, group, [leaf for name in present for leaf in leaves[name]])
        digests = _digests(metadata.row_group(group)) if file.shard else None
        pieces = {span: self._cached(file, span) for span in spans}
        fresh = {span: self._fetch(file, span, digests) for span, data in pieces.items() if data is None}

        def decoded() -> Iterator[pa.Table]:
            with self._blaming(file):
                source = _Pieces(file.size, pieces | fresh)
                parquet = pq.ParquetFile(
                    source, metadata=metadata, pre_buffer=False, page_checksum_verification=not file.shard
                )
                if file.shard:
                    yield from decode_own_group(parquet, source.range, group, present, batch_bytes)
                else:
                    yield from decode_group(parquet, group, present, batch_bytes)
            for span, data in fresh.items():  # only what has decoded is worth keeping
                self._keep(file, span, data)

        return decoded()

    def _key(self, file: DataFile, span: Span) -> str:
        return short_hash(file.shard.sha256 if file.shard else (self.store.location, file.path, file.version), span)

    def _cached(self, file: DataFile, span: Span) -> pa.Buffer | None:
        return self.cache.get(self._key(file, span)) if self.cache else None

    def _keep(self, file: DataFile, span: Span, data: pa.Buffer) -> None:
        if self.cache:
            self.cache.put(self._key(file, span), data)

    def _fetch(self, file: DataFile, span: Span, digests: Mapping[Span, str] | None = None) -> pa.Buffer:
        """All that lies in the span is checked, wanted or not: another read may find it in the cache."""
        inside = {part: digest for part, digest in (digests or {}).items() if span[0] <= part[0] < sum(span)}
        for _ in range(2):  # once more, in case it was the transfer and not the file
            data = self._read(file, span)
            pinned = file.shard or self.store.revision
            if not pinned and getattr(self.store.stat(file.path), "version", None) != file.version:
                raise StoreError(f"{self.store.location}/{file.path} has changed since the dataset was loaded.")
            if len(data) == span[1] and all(
                xxhash.xxh3_64_hexdigest(data.slice(start - span[0], length)) == digest
                for (start, length), digest in inside.items()
            ):
                return data
        raise self._damaged(file, f"the {span[1]:,} bytes at {span[0]:,} do not match their checksum")

    def _read(self, file: DataFile, span: Span) -> pa.Buffer:
        if not span[1]:
            return pa.py_buffer(b"")
        if not self.store.local_path(""):
            return pa.py_buffer(
                read_shard(self.store, file.path, *span) if file.shard else self.store.read(file.path, *span)
            )
        for place in self.store.places(file.path) if file.shard else [file.path]:
            with suppress(FileNotFoundError), pa.OSFile(str(self.store.local_path(place))) as source:
                source.seek(span[0])
                return source.read_buffer(span[1])  # from Arrow's pool, which saves the page faults of fresh memory
        raise NotFoundError(f"{self.store.location}/{file.path} is missing.")

    def _damaged(self, file: DataFile, how: str) -> CheckError:
        return CheckError(f"{self.store.location}/{file.path} is damaged: {how}.")

    @contextmanager
    def _blaming(self, file: DataFile) -> Iterator[None]:
        try:
            yield
        except (pa.ArrowException, OSError) as error:
            raise self._damaged(file, str(error).rstrip(".\n")) from None


class _Pieces(io.RawIOBase):
    """A file of which only some ranges are at hand."""

    def __init__(self, size: int, pieces: dict[Span, pa.Buffer]) -> None:
        self._size, self._pieces, self._position = size, pieces, 0

    def readable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def read(self, size: int = -1) -> pa.Buffer:
        self._position += size
        return self.range(self._position - size, size)

    def range(self, start: int, size: int) -> pa.Buffer:
        for (first, length), data in self._pieces.items():
            if first <= start < first + length:
                found = data.slice(start - first, min(size, first + length - start))
                # For files from old writers pyarrow asks for a little more than a column, and does not use it.
                return found if len(found) == size else found.to_pybytes().ljust(size, b"\0")
        raise OSError(f"its footer points at byte {start:,}, outside its columns")
