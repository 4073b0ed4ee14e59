"""The two kinds of Parquet file that are read: shards, for which a manifest vouches, and other people's files."""

import struct
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence

import pyarrow as pa
import pyarrow.parquet as pq

from shardmill.arrow.canonical import canonical_table
from shardmill.errors import CheckError, NotFoundError, StoreError
from shardmill.input_formats import refuse_pointer
from shardmill.inputs.layout import Keys
from shardmill.metadata import paths
from shardmill.metadata.manifest import Shard
from shardmill.parquet.decoding import Span, batch_rows, column_span, decode_group
from shardmill.parquet.lists.list_columns import decode_own_group
from shardmill.parquet.pieces import dense_piece_rows
from shardmill.parquet.wire.splice import DIGEST_KEY
from shardmill.repo.snapshot import Snapshot
from shardmill.repo.stored_shards import read_shard, read_span
from shardmill.storage.interface import Entry, Storage

Digests = Mapping[Span, str]  # the XXH3-64 of some spans
Fetch = Callable[[Span, Digests], pa.Buffer]

_TAIL = 8192  # enough for most footers; a longer one takes a second request


class DataFile(ABC):
    """A Parquet file in a dataset. Each object stands for itself, whatever its path."""

    has_digests: bool  # of its columns, which make Parquet's own page checksums needless
    group_rows: Sequence[int] | None = None  # the rows of each row group, if they are known without the footer
    footer_length: int | None = None  # likewise
    piece_rows: Sequence[Sequence[int]] = ()  # of each piece of each group; without them a group is one piece

    def __init__(self, storage: Storage, path: str, size: int, keys: Keys) -> None:
        self.storage = storage
        self.path = path
        self.size = size
        self.keys = keys  # the values that its folders stand for

    @property
    def name(self) -> str:
        return f"{self.storage.location}/{self.path}"

    @property
    @abstractmethod
    def identity(self) -> object:
        """JSON values that stand for the file's bytes in a cache."""

    @abstractmethod
    def read(self, span: Span) -> pa.Buffer: ...

    @abstractmethod
    def fetch_footer(self, fetch: Fetch) -> bytes:
        """Return the end of the file, from its metadata on."""

    @abstractmethod
    def digests(self, group: pq.RowGroupMetaData) -> Digests:
        """Return the digest of each of a row group's columns, if there are any."""

    @abstractmethod
    def decode(
        self, parquet: pq.ParquetFile, read: Callable[[int, int], pa.Buffer], group: int, columns: list[str], most: int
    ) -> Iterator[pa.Table]:
        """Decode some columns of a row group, in tables of about `most` bytes."""

    @abstractmethod
    def to_canonical(self, table: pa.Table) -> pa.Table:
        """Return decoded columns in their canonical types."""

    def damaged(self, how: str) -> CheckError:
        return CheckError(f"{self.name} is damaged: {how}.")


class ShardFile(DataFile):
    has_digests = True

    def __init__(self, snapshot: Snapshot, shard: Shard, keys: Keys, main_type: pa.DataType | None = None) -> None:
        """`main_type` is that of a column with nearly all the bytes, for a manifest that does not record pieces."""
        super().__init__(snapshot.storage, shard.path, shard.size, keys)
        self._snapshot = snapshot
        self._shard = shard
        self.group_rows = shard.groups
        self.footer_length = shard.footer[0]
        self.piece_rows = shard.pieces
        if main_type is not None and not shard.pieces:
            self.piece_rows = [dense_piece_rows(main_type, rows) for rows in shard.groups]

    @property
    def identity(self) -> object:
        return self._shard.sha256

    def read(self, span: Span) -> pa.Buffer:
        try:
            return read_shard(self.storage, self.path, *span)
        except NotFoundError as error:
            raise self._snapshot.expired_or(paths.partition_of_shard(self.path), error) from None

    def fetch_footer(self, fetch: Fetch) -> bytes:
        length, digest = self._shard.footer
        span = (self.size - length, length)
        return bytes(fetch(span, {span: digest}))

    def digests(self, group: pq.RowGroupMetaData) -> Digests:
        chunks = map(group.column, range(group.num_columns))
        return {column_span(chunk): chunk.metadata[DIGEST_KEY].decode() for chunk in chunks}

    def decode(
        self, parquet: pq.ParquetFile, read: Callable[[int, int], pa.Buffer], group: int, columns: list[str], most: int
    ) -> Iterator[pa.Table]:
        return decode_own_group(parquet, read, group, columns, batch_rows(parquet, group, columns, most))

    def to_canonical(self, table: pa.Table) -> pa.Table:
        return table


class PlainFile(DataFile):
    has_digests = False

    def __init__(self, storage: Storage, entry: Entry, keys: Keys) -> None:
        super().__init__(storage, entry.path, entry.size, keys)
        self.version = entry.version

    @property
    def identity(self) -> object:
        return (str(self.storage.location), self.path, self.version)

    def read(self, span: Span) -> pa.Buffer:
        data = read_span(self.storage, self.path, *span)
        if self.storage.revision is None:  # nothing else keeps the file as it was
            now = self.storage.stat(self.path)
            if now is None or now.version != self.version:
                raise StoreError(f"{self.name} has changed since the dataset was loaded.")
        return data

    def fetch_footer(self, fetch: Fetch) -> bytes:
        tail_length = min(self.size, _TAIL)
        tail = bytes(fetch((self.size - tail_length, tail_length), {}))
        length = struct.unpack("<I", tail[-8:-4])[0] + 8 if len(tail) >= 12 else self.size
        if not tail.endswith(b"PAR1") or length >= self.size:
            refuse_pointer(self.name, tail)
            raise self.damaged("it does not end as a Parquet file does")
        if length <= _TAIL:
            return tail[-length:]
        return bytes(fetch((self.size - length, length - _TAIL), {})) + tail

    def digests(self, group: pq.RowGroupMetaData) -> Digests:
        return {}

    def decode(
        self, parquet: pq.ParquetFile, read: Callable[[int, int], pa.Buffer], group: int, columns: list[str], most: int
    ) -> Iterator[pa.Table]:
        return decode_group(parquet, group, columns, most)

    def to_canonical(self, table: pa.Table) -> pa.Table:
        return canonical_table(table) if table.num_columns else table


def footer_cost(file: DataFile, footer: bytes) -> int:
    """Return the bytes that it took to fetch a footer of unknown length."""
    return max(len(footer), min(file.size, _TAIL))
