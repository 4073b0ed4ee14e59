"""One split of one snapshot: its files and its schema, whether shardmill wrote them or not."""

import glob
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from functools import cached_property
from pathlib import Path

import pyarrow as pa

from shardmill.errors import DataError, SpecError, StoreError
from shardmill.metadata.layout import Keys
from shardmill.names import short_hash
from shardmill.reader.cache import Cache
from shardmill.reader.fetching import DataFile, Fetcher
from shardmill.reader.plain import Plain, read_plain
from shardmill.stores import open_store
from shardmill.stores.listing import find
from shardmill.stores.snapshots import Snapshot, earlier_snapshot, read_snapshot
from shardmill.tables import schemas
from shardmill.tables.plain import plain_table
from shardmill.threads import each, ordered_map
from shardmill.units import listed


def locate(location: str, revision: str | None = None) -> Snapshot | Plain:
    if "://" in location:
        is_root = not glob.has_magic(location) and not re.match(r"hf://datasets/[^/]+/[^/]+/.", location)
    else:
        is_root = Path(location).expanduser().is_dir()
    if is_root and (snapshot := read_snapshot(open_store(location))).exists:
        return snapshot
    if revision:
        location = re.sub(r"^(hf://datasets/[^/]+/[^/@]+)(@[^/]+)?", rf"\1@{revision}", location)
    return read_plain(find(location), location)


def open_catalog(
    location: str, split: str, config: str | None, cache: Cache | None, schema: pa.Schema | None = None
) -> "Catalog":
    return catalog_of(locate(location), location, split, config, cache, schema)


def catalog_of(
    source: Snapshot | Plain,
    location: str,
    split: str,
    config: str | None,
    cache: Cache | None,
    schema: pa.Schema | None = None,
) -> "Catalog":
    if isinstance(source, Plain):
        return PlainCatalog(source, location, split, config, cache, schema)
    if config not in (None, "default"):
        raise SpecError(f"{location} has no config {config!r}: a shardmill dataset has only the default one.")
    return OwnCatalog(source, split, cache, schema)


def _check_split(location: str, split: str, known: Iterable[str]) -> None:
    if split not in (known := list(known)):
        raise SpecError(f"{location} has no split {split!r}. It has {listed(known, 20) or 'no files'}.")


class Catalog(ABC):
    fetcher: Fetcher
    snapshot: str
    split: str

    @property
    @abstractmethod
    def schema(self) -> pa.Schema:
        """The columns that a read gives unless it names others."""

    @property
    def full_schema(self) -> pa.Schema:
        """The columns that a read may name."""
        return self.schema

    @abstractmethod
    def files(self, may_match: Callable[[Keys], bool] = lambda keys: True) -> list[DataFile]:
        """In order. `may_match` spares the partitions whose folder keys rule them out."""

    @abstractmethod
    def at(self, snapshot: str, revision: str | None) -> "Catalog":
        """The same split in an earlier snapshot."""

    @property
    def num_rows(self) -> int:
        return sum(map(sum, each(self.group_rows, self.files())))

    def group_rows(self, file: DataFile) -> list[int]:
        if file.shard:
            return list(file.shard.groups)
        metadata = self.fetcher.footer(file).metadata
        return [metadata.row_group(group).num_rows for group in range(metadata.num_row_groups)]

    def select(self, columns: Iterable[str] | None) -> pa.Schema:
        if columns is None:
            return self.schema
        names, known = [columns] if isinstance(columns, str) else list(columns), self.full_schema
        if unknown := [name for name in names if name not in known.names]:
            raise SpecError(
                f"there is no column {schemas.quoted(unknown[0])}. The columns are {listed(known.names, 50)}."
            )
        return pa.schema([known.field(name) for name in dict.fromkeys(names)])

    def conformed(self, table: pa.Table, file: DataFile, schema: pa.Schema) -> pa.Table:
        """Decoded columns in the dataset's types. A folder's key fills in only for a column that the file lacks."""
        if not file.shard and table.num_columns:
            table = plain_table(table)
        for key, value in file.keys.items():
            if key in schema.names and key not in table.column_names:
                table = table.append_column(key, pa.repeat(value, len(table)))
        try:
            return schemas.conformed(table, schema)
        except pa.ArrowException as error:
            raise DataError(f"{self.fetcher.store.location}/{file.path} does not fit the schema: {error}") from None


class OwnCatalog(Catalog):
    def __init__(self, source: Snapshot, split: str, cache: Cache | None, schema: pa.Schema | None) -> None:
        _check_split(source.store.location, split, source.head.splits or [split])  # with no rows, any split is empty
        self.source, self.split, self.snapshot = source, split, source.head.snapshot
        self.fetcher = Fetcher(source.store, cache)
        self._given = schema
        self._files: dict[str, list[DataFile]] = {}

    @property
    def schema(self) -> pa.Schema:
        return self.source.head.arrow_schema if self._given is None else self._given

    @property
    def full_schema(self) -> pa.Schema:
        return (
            self.schema if "partition" in self.schema.names else self.schema.append(pa.field("partition", pa.string()))
        )

    @property
    def num_rows(self) -> int:
        return totals.rows if (totals := self.source.head.splits.get(self.split)) else 0

    def files(self, may_match: Callable[[Keys], bool] = lambda keys: True) -> list[DataFile]:
        head = self.source.head
        is_key = "partition" not in head.arrow_schema.names
        keys: dict[str, Keys] = {name: {"partition": name} if is_key else {} for name in head.partitions}
        names = [
            name for name, summary in head.partitions.items() if self.split in summary.splits and may_match(keys[name])
        ]
        for manifest in self.source.manifests([name for name in names if name not in self._files]):
            name, shards = manifest.partition, manifest.splits[self.split].shards
            self._files[name] = [DataFile(shard.path, shard.size, shard.sha256, keys[name], shard) for shard in shards]
        return [file for name in names for file in self._files[name]]

    def at(self, snapshot: str, revision: str | None) -> Catalog:
        return OwnCatalog(
            earlier_snapshot(self.source.store, snapshot, revision), self.split, self.fetcher.cache, self._given
        )


class PlainCatalog(Catalog):
    def __init__(
        self,
        source: Plain,
        location: str,
        split: str,
        config: str | None,
        cache: Cache | None,
        schema: pa.Schema | None,
    ) -> None:
        _check_split(location, split, source.splits(config))
        self.split, self._location, self._config, self._given = split, location, config, schema
        self._files = source.splits(config)[split]
        self.fetcher = Fetcher(source.found.store, cache)
        self.snapshot = short_hash([(file.path, file.size, file.version) for file in self._files])

    @cached_property
    def _stored_schema(self) -> pa.Schema:
        schema = pa.schema([])
        stored = ordered_map(lambda file: self.fetcher.footer(file).schema_arrow, self._files)
        last = None
        for file, own in zip(self._files, stored, strict=True):
            if last is None or not own.equals(last):
                try:
                    schema = schemas.unified(
                        [schema, plain_table((last := own).empty_table()).schema], file.path, grow=True
                    )
                except DataError as error:
                    raise DataError(
                        f"{str(error).partition(' Convert it')[0]} Pass `schema` to say which to read."
                    ) from None
        return schema

    @cached_property
    def schema(self) -> pa.Schema:
        if self._given is not None:
            return self._given
        keys = dict.fromkeys(key for file in self._files for key in file.keys if key not in self._stored_schema.names)
        added = [(key, pa.array([file.keys.get(key) for file in self._files]).type) for key in keys]
        return pa.schema([*self._stored_schema, *added])

    def files(self, may_match: Callable[[Keys], bool] = lambda keys: True) -> list[DataFile]:
        return self._files  # a file may have a column named like its folder, so each is judged by its footer

    def at(self, snapshot: str, revision: str | None) -> Catalog:
        source = locate(self._location, revision)
        earlier = catalog_of(source, self._location, self.split, self._config, self.fetcher.cache, self._given)
        if earlier.snapshot != snapshot:
            raise StoreError(f"the files of {self._location} have changed since this state was saved.")
        return earlier
