"""Streaming a chunk's rows into shard files near the wanted size."""

import hashlib
from collections import defaultdict
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path

import google_crc32c
import pyarrow as pa
import pyarrow.parquet as pq
import xxhash

from shardmill.errors import CheckError, SpecError, disk_errors
from shardmill.metadata import paths
from shardmill.metadata.manifest import ColumnStats, Part, Shard, TokenCount, merged_columns, summed_tokens
from shardmill.names import MAX_SHARDS, short_hash
from shardmill.parquet.groups import GROUP_BYTES, Cutter, GroupFile, encode_group
from shardmill.parquet.splice import MAGIC, EncodedGroup, Splicer
from shardmill.spec import Settings
from shardmill.tables import schemas
from shardmill.threads import ordered_map

_MAX_THREADS = 16  # each holds about four row groups' worth of memory
_MAX_GROUPS = 1000  # in a shard, so that the footer of very compressible data stays small


@dataclass(frozen=True)
class Encoded:
    """A finished shard on local disk. `part` describes it alone."""

    split: str
    part: Part
    file: Path

    @property
    def shard(self) -> Shard:
        return self.part.shards[0]


def encode_shards(
    tables: Iterable[tuple[str, pa.Table]], settings: Settings, partition: str, chunk: int, folder: Path
) -> Generator[Encoded, None, None]:
    """Encode (split, table) pairs, whose schema may only grow, into files in `folder`."""
    threads = min(pa.cpu_count(), _MAX_THREADS)
    cuts = _row_groups(tables, min(GROUP_BYTES, settings.shard_size // 4))
    groups = ordered_map(lambda cut: (cut[0], encode_group(cut[1], settings)), cuts, threads, ahead=threads)
    unfinished: dict[str, _ShardFile] = {}
    made: dict[str, int] = defaultdict(int)

    def finish(split: str) -> Encoded:
        made[split] += 1
        pa.default_memory_pool().release_unused()  # or what the allocator keeps creeps up over a long run
        if made[split] > MAX_SHARDS:
            raise SpecError(f"a partition holds at most {MAX_SHARDS:,} shards. Raise `shard_size`.")
        return unfinished.pop(split).finish(split, partition, chunk, made[split] - 1)

    with closing(groups), disk_errors(folder):
        for number, (split, group) in enumerate(groups):
            if split in unfinished and not unfinished[split].takes(group, settings.shard_size):
                yield finish(split)
            if split not in unfinished:
                unfinished[split] = _ShardFile(folder / f"{chunk}-{number}.shard", group.schema)
            unfinished[split].add(group)
        for split in list(unfinished):
            yield finish(split)


def _row_groups(tables: Iterable[tuple[str, pa.Table]], target: int) -> Iterator[tuple[str, pa.Table]]:
    cutters: dict[str, Cutter] = defaultdict(lambda: Cutter(target))
    schema = pa.schema([])
    for split, table in tables:
        schema = table.schema
        yield from ((split, group) for group in cutters[split].add(table))
    for split, cutter in cutters.items():
        yield from ((split, group) for group in cutter.rest(schema))


@dataclass
class _ShardFile:
    file: Path
    schema: pa.Schema
    splicer: Splicer = field(default_factory=Splicer)
    sha256: "hashlib._Hash" = field(default_factory=hashlib.sha256)
    crc32c: int = 0
    groups: list[int] = field(default_factory=list)
    columns: dict[str, ColumnStats] = field(default_factory=dict)
    tokens: list[TokenCount | None] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.file.write_bytes(b"")
        self._append(MAGIC)

    def takes(self, group: GroupFile, target: int) -> bool:
        """Whether the shard would end nearer to its target with this group than without."""
        fits = self.splicer.size + len(group.file) // 2 <= target and len(self.groups) < _MAX_GROUPS
        return fits and bool(group.schema.equals(self.schema, check_metadata=True))

    def add(self, group: GroupFile) -> None:
        parts = EncodedGroup.from_file(group.file)
        for column in parts.columns:
            column.record_digest()
        for pages in self.splicer.add(parts):
            self._append(pages)
        self.groups.append(parts.rows)
        self.columns = merged_columns([self.columns, group.columns])
        self.tokens.append(group.tokens)

    def finish(self, split: str, partition: str, chunk: int, number: int) -> Encoded:
        indexes, footer = self.splicer.finish()
        self._append(indexes + footer)
        shard = Shard(
            path=paths.shard(split, partition, chunk, number, self.sha256.hexdigest()),
            size=self.splicer.size + len(indexes) + len(footer),
            sha256=self.sha256.hexdigest(),
            crc32c=f"{self.crc32c:08x}",
            groups=tuple(self.groups),
            footer=(len(footer), xxhash.xxh3_64_hexdigest(footer)),
        )
        if (found := pq.read_metadata(self.file).num_rows) != shard.rows:
            raise CheckError(f"{shard.path}: expected {shard.rows:,} rows in its footer, found {found:,}.")
        part = Part(
            content=short_hash(shard.sha256),
            schemas=(schemas.dump(self.schema),),
            shards=(shard,),
            columns=self.columns,
            tokens=summed_tokens(self.tokens),
        )
        return Encoded(split, part, self.file)

    def _append(self, data: bytes | memoryview) -> None:
        with self.file.open("ab") as file:
            file.write(data)
        self.sha256.update(data)
        for start in range(0, len(data), 1 << 18):  # the library takes only bytes; small copies stay in the cache
            self.crc32c = google_crc32c.extend(self.crc32c, bytes(data[start : start + (1 << 18)]))
