"""Splicing a chunk's row groups into shard files near the wanted size."""

import hashlib
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path

import google_crc32c
import pyarrow as pa
import pyarrow.parquet as pq
import xxhash

from shardmill.arrow import schemas
from shardmill.arrow.row_sums import add_row_sums
from shardmill.errors import CheckError, SpecError, disk_errors
from shardmill.metadata import paths
from shardmill.metadata.manifest import ColumnStats, Part, Shard, TokenCount, merged_columns, summed_tokens
from shardmill.names import MAX_SHARDS, short_hash
from shardmill.parquet.wire.splice import MAGIC, Bytes, Splicer
from shardmill.parquet.writing.groups import CheckedGroup
from shardmill.runtime.scratch import sync_to_disk
from shardmill.runtime.threads import ThreadPool
from shardmill.runtime.units import counted

_MAX_GROUPS = 1000  # in a shard, so that the footer of very compressible data stays small
_EARLY_SYNC_BYTES = 8_000_000
_CRC_STEP = 1 << 18  # google_crc32c takes only bytes, and copies of this size stay in the cache


@dataclass(frozen=True)
class Encoded:
    """A finished shard on local disk. `part` describes it alone."""

    split: str
    part: Part
    file: Path
    row_sum: int  # of what its row groups decode to

    @property
    def shard(self) -> Shard:
        return self.part.shards[0]


@dataclass(frozen=True)
class Stretch:
    """Bytes that have their place in a shard, and are yet to be written."""

    offset: int
    pieces: Sequence[Bytes]


class OpenShard:
    """A shard that is being made. One thread adds the groups; any threads write them, in any order."""

    def __init__(self, file: Path, place: tuple[str, str, int, int], schema: pa.Schema) -> None:
        """`place` has its split, partition, chunk and number."""
        self.written: Future[None] | None = None  # the latest `write`, if that was left to another thread
        self._file = file
        self._place = place
        self._schema = schema
        self._splicer = Splicer()
        self._sha256 = hashlib.sha256()
        self._crc32c = 0
        self._row_sum = 0
        self._group_rows: list[int] = []
        self._pieces: list[tuple[int, ...]] = []
        self._columns: dict[str, ColumnStats] = {}
        self._tokens: list[TokenCount | None] = []
        self._syncing: Future[None] | None = None
        with disk_errors(file.parent):
            file.write_bytes(MAGIC)
        self._hash([MAGIC])

    def has_room_for(self, group: CheckedGroup, shard_size: int) -> bool:
        """Whether the group has this shard's schema, and the shard would end nearer to its size with it."""
        ends_nearer = self._splicer.size + group.size // 2 <= shard_size
        same_schema = bool(group.schema.equals(self._schema, check_metadata=True))
        return ends_nearer and same_schema and len(self._group_rows) < _MAX_GROUPS

    def add(self, group: CheckedGroup) -> Stretch:
        """Give a group its place. This touches none of its bytes."""
        self._group_rows.append(group.encoded.rows)
        self._pieces.append(group.pieces)
        self._columns = merged_columns([self._columns, group.columns])
        self._tokens.append(group.tokens)
        self._row_sum = add_row_sums(self._row_sum, group.row_sum)
        return Stretch(self._splicer.size, self._splicer.add(group.encoded))

    def write(self, stretch: Stretch, earlier: Future[None] | None = None, syncer: ThreadPool | None = None) -> None:
        """Write the bytes at once, and hash them after the `earlier` ones.

        A folder takes the file itself, and waits until it is on disk. With `syncer`, most of that passes beforehand.
        """
        with disk_errors(self._file.parent), self._file.open("r+b") as file:
            file.seek(stretch.offset)
            file.writelines(stretch.pieces)
            is_large = file.tell() > _EARLY_SYNC_BYTES
        if earlier:
            earlier.result()
        if syncer and is_large and (self._syncing is None or self._syncing.done()):
            self._wait_for_sync()
            self._syncing = syncer.submit(sync_to_disk, self._file)
        self._hash(stretch.pieces)

    def finish(self) -> Encoded:
        """Write the footer, check its row count, and describe the shard."""
        indexes, footer = self._splicer.finish()
        self.write(Stretch(self._splicer.size, [indexes, footer]), self.written)
        self._wait_for_sync()
        shard = Shard(
            path=paths.shard(*self._place, self._sha256.hexdigest()),
            size=self._splicer.size + len(indexes) + len(footer),
            sha256=self._sha256.hexdigest(),
            crc32c=f"{self._crc32c:08x}",
            groups=tuple(self._group_rows),
            pieces=tuple(self._pieces) if any(len(rows) > 1 for rows in self._pieces) else (),
            footer=(len(footer), xxhash.xxh3_64_hexdigest(footer)),
        )
        with disk_errors(self._file.parent):
            found = pq.read_metadata(self._file).num_rows
        if found != shard.rows:
            raise CheckError(f"{shard.path}: expected {counted(shard.rows, 'row')} in its footer, found {found:,}.")
        part = Part(
            content=short_hash(shard.sha256),
            schemas=(schemas.dump(self._schema),),
            shards=(shard,),
            columns=self._columns,
            tokens=summed_tokens(self._tokens),
        )
        return Encoded(self._place[0], part, self._file, self._row_sum)

    def _wait_for_sync(self) -> None:
        """A failure to write is reported only once, so it must not be missed."""
        if self._syncing:
            with disk_errors(self._file.parent):
                self._syncing.result()

    def _hash(self, pieces: Sequence[Bytes]) -> None:
        for piece in pieces:
            self._sha256.update(piece)
            for offset in range(0, len(piece), _CRC_STEP):
                self._crc32c = google_crc32c.extend(self._crc32c, bytes(piece[offset : offset + _CRC_STEP]))


class ChunkShards:
    """Decides which shard each row group of a chunk goes into."""

    def __init__(self, folder: Path, partition: str, chunk: int, shard_size: int) -> None:
        self._folder, self._partition, self._chunk, self._shard_size = folder, partition, chunk, shard_size
        self._counts: Counter[str] = Counter()
        self.open: dict[str, OpenShard] = {}  # by split, the oldest first

    def make_room(self, split: str, group: CheckedGroup) -> OpenShard | None:
        """See that the split's open shard can take the group. Return the one that is full, if any."""
        if split in self.open and self.open[split].has_room_for(group, self._shard_size):
            return None
        if self._counts[split] == MAX_SHARDS:
            raise SpecError(f"a partition holds at most {MAX_SHARDS:,} shards. Raise `shard_size`.")
        full = self.open.pop(split, None)
        place = split, self._partition, self._chunk, self._counts[split]
        self.open[split] = OpenShard(self._folder / f"{self._chunk}-{self._counts.total()}.shard", place, group.schema)
        self._counts[split] += 1
        return full
