"""The index of a shardmill dataset, which comes from its head and manifests without opening a shard."""

import pyarrow as pa

from shardmill.errors import SpecError
from shardmill.metadata.layout import Keys
from shardmill.metadata.manifest import Part
from shardmill.reader.files import DataFile, ShardFile
from shardmill.reader.index import Index, MayMatch, View, check_split
from shardmill.repo import destination_at
from shardmill.repo.log import Log
from shardmill.repo.snapshot import Snapshot, read_snapshot
from shardmill.repo.versions import open_snapshot

_PARTITION = "partition"


class OwnIndex(Index):
    def __init__(self, source: Snapshot, view: View) -> None:
        super().__init__(view)
        if view.config not in (None, "default"):
            raise SpecError(
                f"{source.location} has no config {view.config!r}: a shardmill dataset has only the default one."
            )
        if source.head.splits:  # with no rows, any split is empty
            check_split(source.location, view.split, source.head.splits)
        self.location = source.location
        self.snapshot = source.head.snapshot
        self.revision = source.storage.revision
        self._source = source
        self._parts: dict[str, Part] = {}  # by partition, as they are needed

    @property
    def schema(self) -> pa.Schema:
        return self._source.head.arrow_schema if self.view.schema is None else self.view.schema

    @property
    def full_schema(self) -> pa.Schema:
        if _PARTITION in self.schema.names:
            return self.schema
        return self.schema.append(pa.field(_PARTITION, pa.string()))

    @property
    def num_rows(self) -> int:
        totals = self._source.head.splits.get(self.view.split)
        return totals.rows if totals else 0

    def files(self, may_match: MayMatch | None = None) -> list[DataFile]:
        is_a_column = _PARTITION in self._source.head.arrow_schema.names
        keys: dict[str, Keys] = {name: {} if is_a_column else {_PARTITION: name} for name in self._partitions()}
        wanted = [name for name in keys if may_match is None or may_match(keys[name])]
        parts = self._read_parts(wanted)
        return [ShardFile(self._source, shard, keys[name]) for name in wanted for shard in parts[name].shards]

    def at(self, snapshot: str, revision: str | None) -> Index:
        if revision:  # on the Hub this finds even a snapshot that is older than the log
            pinned = read_snapshot(self._source.storage.at(revision))
            if pinned.exists and pinned.head.snapshot == snapshot:
                return OwnIndex(pinned, self.view)
        return OwnIndex(open_snapshot(Log(destination_at(self.location).readable()), snapshot), self.view)

    def raw_bytes(self, column: str) -> int:
        parts = self._read_parts(self._partitions()).values()
        return sum(part.columns[column].raw for part in parts if column in part.columns)

    def _partitions(self) -> list[str]:
        return [name for name, summary in self._source.head.partitions.items() if self.view.split in summary.splits]

    def _read_parts(self, partitions: list[str]) -> dict[str, Part]:
        for manifest in self._source.manifests(name for name in partitions if name not in self._parts):
            self._parts[manifest.partition] = manifest.splits[self.view.split]
        return {name: self._parts[name] for name in partitions}
