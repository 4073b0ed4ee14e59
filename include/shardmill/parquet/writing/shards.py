"""Cutting a chunk's rows into row groups, and streaming those into shard files near the wanted size."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path

import google_crc32c
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import xxhash

from shardmill.arrow import schemas
from shardmill.arrow.row_sums import add_row_sums
from shardmill.arrow.schemas import conform, quoted
from shardmill.arrow.sizes import row_sizes, table_row_sizes, table_size
from shardmill.errors import CheckError, DataError, SpecError, disk_errors
from shardmill.metadata import paths
from shardmill.metadata.manifest import ColumnStats, Part, Shard, TokenCount, merged_columns, summed_tokens
from shardmill.names import MAX_ROW_BYTES, MAX_SHARDS, short_hash
from shardmill.parquet.wire.splice import MAGIC, Bytes, Splicer
from shardmill.parquet.writing.groups import CheckedGroup, encode_group
from shardmill.runtime.cores import cores
from shardmill.runtime.scratch import sync_to_disk
from shardmill.runtime.threads import ThreadPool, map_on_cores
from shardmill.runtime.units import counted
from shardmill.spec import Settings

_MAX_GROUPS = 1000  # in a shard, so that the footer of very compressible data stays small
_EARLY_SYNC_BYTES = 8_000_000
_CRC_STEP = 1 << 18  # google_crc32c takes only bytes, and copies of this size stay in the cache
GROUP_BYTES = 32_000_000  # decoded; the Hub's viewer reads at most 300 MB at once
_GROUP_ROWS = 1 << 22  # however small they are, since the check from end to end holds 8 bytes for each
_MEASURED_ROWS = 1 << 18  # at a time, since a size for each row may take more memory than the rows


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


def encode_shards(
    tables: Iterable[tuple[str, pa.Table]], settings: Settings, partition: str, chunk: int, folder: Path
) -> Generator[Encoded, None, None]:
    """Encode (split, table) pairs, whose schema may only grow, into files in `folder`."""
    group_bytes = min(GROUP_BYTES, settings.shard_size // 4)
    goes_to_folder = any(destination.location.is_local for destination in settings.destinations.values())
    unfinished: dict[str, _OpenShard] = {}
    shard_counts: dict[str, int] = defaultdict(int)

    def encode(row_group: tuple[str, pa.Table]) -> tuple[str, CheckedGroup]:
        split, table = row_group
        return split, encode_group(table, settings, pool)

    def finish(split: str) -> Encoded:
        shard_number = shard_counts[split]
        shard_counts[split] += 1
        pa.default_memory_pool().release_unused()  # or what the allocator keeps creeps up over a long run
        if shard_counts[split] > MAX_SHARDS:
            raise SpecError(f"a partition holds at most {MAX_SHARDS:,} shards. Raise `shard_size`.")
        syncing.result()  # a failure to write is reported only once, so it must not be missed
        return unfinished.pop(split).finish(split, partition, chunk, shard_number)

    syncer = ThreadPool(1, "sync")
    syncing: Future[None] = Future()
    syncing.set_result(None)

    def start_syncing(shard: _OpenShard) -> None:
        """A folder takes the file itself, and waits until it is on disk. Most of that wait can pass beforehand."""
        nonlocal syncing
        if goes_to_folder and syncing.done() and shard.splicer.size > _EARLY_SYNC_BYTES:
            syncing.result()
            syncing = syncer.submit(sync_to_disk, shard.file)

    groups = map_on_cores(encode, _row_groups(tables, group_bytes))
    pool = ThreadPool(cores(), "columns")
    with pool, closing(groups), disk_errors(folder), syncer:
        for group_number, (split, group) in enumerate(groups):
            if split in unfinished and not unfinished[split].has_room_for(group, settings.shard_size):
                yield finish(split)
            if split not in unfinished:
                unfinished[split] = _OpenShard(folder / f"{chunk}-{group_number}.shard", group.schema)
            unfinished[split].add(group, start_syncing)
        for split in list(unfinished):
            yield finish(split)


def _row_groups(tables: Iterable[tuple[str, pa.Table]], group_bytes: int) -> Iterator[tuple[str, pa.Table]]:
    """Cut the rows of each split into row groups."""
    cutters: dict[str, Cutter] = defaultdict(lambda: Cutter(group_bytes))
    latest_schema = pa.schema([])
    for split, table in tables:
        latest_schema = table.schema
        yield from ((split, group) for group in cutters[split].add(table))
    for split, cutter in cutters.items():
        yield from ((split, group) for group in cutter.rest(latest_schema))


@dataclass
class _OpenShard:
    """A shard that is being written, with its running checksums and statistics."""

    file: Path
    schema: pa.Schema
    splicer: Splicer = field(default_factory=Splicer)
    sha256: "hashlib._Hash" = field(default_factory=hashlib.sha256)
    crc32c: int = 0
    row_sum: int = 0
    group_rows: list[int] = field(default_factory=list)
    pieces: list[tuple[int, ...]] = field(default_factory=list)
    columns: dict[str, ColumnStats] = field(default_factory=dict)
    tokens: list[TokenCount | None] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.file.write_bytes(b"")
        self._append([MAGIC])

    def has_room_for(self, group: CheckedGroup, shard_size: int) -> bool:
        """Whether the group has this shard's schema, and the shard would end nearer to its size with it."""
        ends_nearer = self.splicer.size + group.size // 2 <= shard_size
        same_schema = bool(group.schema.equals(self.schema, check_metadata=True))
        return ends_nearer and same_schema and len(self.group_rows) < _MAX_GROUPS

    def add(self, group: CheckedGroup, written: Callable[["_OpenShard"], object]) -> None:
        """`written` is called as soon as the group is in the file, before it is hashed."""
        pieces = self.splicer.add(group.encoded)
        self._write(pieces)
        written(self)
        self._hash(pieces)
        self.group_rows.append(group.encoded.rows)
        self.pieces.append(group.pieces)
        self.columns = merged_columns([self.columns, group.columns])
        self.tokens.append(group.tokens)
        self.row_sum = add_row_sums(self.row_sum, group.row_sum)

    def finish(self, split: str, partition: str, chunk: int, number: int) -> Encoded:
        """Write the footer, check its row count, and describe the shard."""
        indexes, footer = self.splicer.finish()
        self._append([indexes, footer])
        shard = Shard(
            path=paths.shard(split, partition, chunk, number, self.sha256.hexdigest()),
            size=self.splicer.size + len(indexes) + len(footer),
            sha256=self.sha256.hexdigest(),
            crc32c=f"{self.crc32c:08x}",
            groups=tuple(self.group_rows),
            pieces=tuple(self.pieces) if any(len(rows) > 1 for rows in self.pieces) else (),
            footer=(len(footer), xxhash.xxh3_64_hexdigest(footer)),
        )
        found = pq.read_metadata(self.file).num_rows
        if found != shard.rows:
            raise CheckError(f"{shard.path}: expected {counted(shard.rows, 'row')} in its footer, found {found:,}.")
        part = Part(
            content=short_hash(shard.sha256),
            schemas=(schemas.dump(self.schema),),
            shards=(shard,),
            columns=self.columns,
            tokens=summed_tokens(self.tokens),
        )
        return Encoded(split, part, self.file, self.row_sum)

    def _append(self, pieces: Sequence[Bytes]) -> None:
        self._write(pieces)
        self._hash(pieces)

    def _write(self, pieces: Sequence[Bytes]) -> None:
        with self.file.open("ab") as file:
            file.writelines(pieces)

    def _hash(self, pieces: Sequence[Bytes]) -> None:
        for piece in pieces:
            self.sha256.update(piece)
            for offset in range(0, len(piece), _CRC_STEP):
                self.crc32c = google_crc32c.extend(self.crc32c, bytes(piece[offset : offset + _CRC_STEP]))


class Cutter:
    """Gathers tables and cuts them into row groups, at the same rows however they were batched."""

    def __init__(self, target_bytes: int) -> None:
        self._target_bytes = target_bytes
        self._waiting: list[pa.Table] = []
        self._waiting_bytes = 0
        self._waiting_rows = 0

    def add(self, table: pa.Table) -> Iterator[pa.Table]:
        """Take more rows, and yield the row groups that they complete."""
        for start in range(0, len(table), _MEASURED_ROWS):
            rows = table.slice(start, _MEASURED_ROWS)
            size = table_size(rows)
            if size > MAX_ROW_BYTES:
                _check_row_limit(rows)
            if self._waiting_bytes + size < self._target_bytes and self._waiting_rows + len(rows) < _GROUP_ROWS:
                self._keep(rows, size)
            else:
                yield from self._cut(rows)

    def rest(self, schema: pa.Schema) -> Iterator[pa.Table]:
        """Yield the rows that are left, if there are any, as a last row group."""
        if self._waiting_bytes:
            yield self._take_waiting(schema)

    def _cut(self, table: pa.Table) -> Iterator[pa.Table]:
        """End a group with each row that reaches the target, or the most rows that a group may have."""
        sizes = table_row_sizes(table)
        bytes_before = np.concatenate([[0], np.cumsum(sizes)])  # for each row, and for the end
        start = 0
        while True:
            room = self._target_bytes - self._waiting_bytes
            last_row = int(np.searchsorted(bytes_before, bytes_before[start] + room)) - 1
            last_row = min(last_row, start + _GROUP_ROWS - self._waiting_rows - 1)
            if last_row == len(table):
                break
            has_other_rows = last_row > start or bool(self._waiting_bytes)
            if has_other_rows and sizes[last_row] > GROUP_BYTES:  # alone, it can be encoded in far less memory
                last_row -= 1
            self._waiting.append(table[start : last_row + 1])
            yield self._take_waiting(table.schema)
            start = last_row + 1
        self._keep(table[start:], int(bytes_before[-1] - bytes_before[start]))

    def _keep(self, table: pa.Table, size: int) -> None:
        if len(table):  # even no rows would hold on to their table's memory
            self._waiting.append(table)
            self._waiting_bytes += size
            self._waiting_rows += len(table)

    def _take_waiting(self, schema: pa.Schema) -> pa.Table:
        group = pa.concat_tables(conform(table, schema) for table in self._waiting if len(table))
        self._waiting = []
        self._waiting_bytes = 0
        self._waiting_rows = 0
        return group


def _check_row_limit(table: pa.Table) -> None:
    """Refuse a row whose values, without the offsets that `table_row_sizes` adds, are past the limit."""
    sizes = np.stack([row_sizes(column) for column in table.columns])
    largest_row = sizes[:, sizes.sum(axis=0).argmax()]
    if largest_row.sum() > MAX_ROW_BYTES:
        column_name = table.column_names[largest_row.argmax()]
        raise DataError(
            f"a row has {largest_row.sum():,} bytes, most in column {quoted(column_name)}, "
            f"and the limit is {MAX_ROW_BYTES / 1e9:g} GB. Cut it into several rows."
        )
