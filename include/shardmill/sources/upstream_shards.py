"""Another shardmill dataset as a source: each shard of its partition is one chunk."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, Literal, Self

import pyarrow as pa

from shardmill.arrow import schemas
from shardmill.convert.media_paths import MediaPaths
from shardmill.convert.normalizer import Normalizer
from shardmill.errors import SpecError
from shardmill.inputs.parsing import with_new_names
from shardmill.metadata import paths
from shardmill.metadata.ledger import input_key, pack_keys
from shardmill.metadata.manifest import Loss, Shard
from shardmill.metadata.records import Record
from shardmill.names import short_hash
from shardmill.parquet.decoding import BATCH_BYTES
from shardmill.reader.data_files import ShardFile
from shardmill.reader.fetch import Fetcher
from shardmill.repo import open_destination
from shardmill.repo.log import Log, open_snapshot
from shardmill.repo.snapshot import Snapshot
from shardmill.runtime.units import list_some
from shardmill.sources.source import ChunkReader, Finished, Report, Tables, Worker, regroup
from shardmill.spec.keys import DestinationSettings, ReadOptions


@dataclass(frozen=True)
class ShardReader:
    """Reads the shards of a pinned partition, all in the same columns."""

    snapshot: Snapshot
    schema: pa.Schema

    def tables(self, shard: Shard, columns: Iterable[str] | None = None) -> Iterator[pa.Table]:
        names = self.schema.names if columns is None else [columns] if isinstance(columns, str) else list(columns)
        _check_has_columns(self.schema, names, "to read")
        schema = pa.schema(map(self.schema.field, dict.fromkeys(names)))
        fetcher, file = Fetcher(), ShardFile(self.snapshot, shard, {})
        for group in range(len(shard.groups)):
            for table in fetcher.tables(file, group, schema.names, BATCH_BYTES):
                yield schemas.conform(table, schema)


class DatasetSource(Record):
    """The shards of a partition, pinned at the plan. By itself it copies their rows; a generator may read them."""

    columns_may_differ: ClassVar[bool] = False
    roots: ClassVar[Sequence[Path]] = ()

    kind: Literal["dataset"] = "dataset"
    destination: DestinationSettings
    snapshot: str
    common_schema: str  # of the whole partition
    shards: dict[int, Shard]  # by the number of their chunk
    keeps_splits: bool  # or else the rows are all in one, and the spec divides them
    drop: tuple[str, ...] = ()
    rename: dict[str, str] = {}
    inherited_losses: dict[str, Loss] = {}

    @classmethod
    def of(
        cls,
        destination: DestinationSettings,
        snapshot: Snapshot,
        partition: str,
        keeps_splits: bool,
        options: ReadOptions,
    ) -> Self:
        manifest = snapshot.manifest(partition)
        schema = schemas.unify(map(schemas.load, manifest.schemas), f"partition {partition}", grow=True)
        _check_has_columns(schema, options.drop, "to drop")
        _check_has_columns(schema, options.rename, "to rename")
        losses = snapshot.head.partitions[partition].losses
        return cls(
            destination=destination,
            snapshot=snapshot.head.snapshot,
            common_schema=schemas.dump(schema),
            shards=dict(enumerate(manifest.shards)),
            keeps_splits=keeps_splits,
            drop=options.drop,
            rename=options.rename,
            inherited_losses={new: loss for name, loss in losses.items() if (new := options.new_name(name))},
        )

    @property
    def chunks(self) -> Sequence[int]:
        return list(self.shards)

    @property
    def basis(self) -> Mapping[str, str]:
        return {"reading": short_hash(self.common_schema, self.rename, self.keeps_splits, *self.drop)}

    def inputs(self, chunk: int) -> str:
        return pack_keys([_key(self.shards[chunk])])

    def names(self, chunk: int) -> Mapping[int, str]:
        return {}

    def regroup_around(self, finished: Finished) -> Self:
        groups = regroup({_key(shard): shard for shard in self.shards.values()}, finished, zip)
        return self.model_copy(update={"shards": {chunk: shard for chunk, (shard,) in groups.items()}})

    def weight(self, chunk: int) -> int:
        return self.shards[chunk].size

    def split_of(self, chunk: int) -> str:
        """Return the split that the chunk's rows have upstream."""
        return paths.split_of_shard(self.shards[chunk].path)

    def split_to_keep(self, chunk: int) -> str | None:
        return self.split_of(chunk) if self.keeps_splits else None

    def reader(self, partition: str, worker: Worker) -> ShardReader:
        current = open_destination(self.destination, worker.connect).snapshot_for_reading()
        return ShardReader(open_snapshot(Log(current), self.snapshot, [partition]), schemas.load(self.common_schema))

    @contextmanager
    def open(self, partition: str, worker: Worker) -> Iterator[ChunkReader]:
        reader = self.reader(partition, worker)
        kept = [name for name in reader.schema.names if name not in self.drop]

        def read(chunk: int, normalizer: Normalizer, report: Report) -> Tables:
            tables = (with_new_names(one, (), self.rename, "") for one in reader.tables(self.shards[chunk], kept))
            for table in normalizer.normalize(tables, f"chunk {chunk}", MediaPaths(roots=())):
                yield self.split_to_keep(chunk), table

        yield read


def _key(shard: Shard) -> int:
    return input_key(f"shard {shard.path} {shard.sha256}")


def _check_has_columns(schema: pa.Schema, names: Iterable[str], purpose: str) -> None:
    if absent := [name for name in names if name not in schema.names]:
        raise SpecError(
            f"source.dataset has no column {schemas.quoted(absent[0])} {purpose}. "
            f"Its columns are {list_some(schema.names, 50)}."
        )
