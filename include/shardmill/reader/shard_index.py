"""The index of a shardmill dataset, which comes from its head and manifests without opening a shard."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate

import pyarrow as pa

from shardmill.arrow import schemas
from shardmill.compat import format1, saved_states
from shardmill.errors import NotFoundError
from shardmill.inputs.layout import Keys
from shardmill.metadata import paths
from shardmill.metadata.manifest import Part
from shardmill.reader.data_files import DataFile, ShardFile
from shardmill.reader.index import GroupFinder, Index, MayMatch, RowGroup, View, check_split, lacking_columns
from shardmill.repo import destination_at
from shardmill.repo.log import Log, open_snapshot
from shardmill.repo.snapshot import Snapshot, read_snapshot
from shardmill.repo.stored_shards import list_folders, places

_PARTITION = "partition"
_MAX_MANIFESTS_AHEAD = 16
_MAIN_SHARE = 0.98  # of the stored bytes; with less, reading the other columns for each piece would cost too much
_MAX_OLD_FOOTERS = 1000  # that are read only to learn of nulls


class ShardIndex(Index):
    def __init__(self, source: Snapshot, view: View) -> None:
        super().__init__(view)
        if source.head.splits:  # with no rows, any split is empty
            check_split(source.location, view.split, source.head.splits)
        self.location = source.location
        self.snapshot = source.head.snapshot
        self.revision = source.storage.revision
        self._source = source
        self._summaries = {
            name: source.head.partitions[name].splits[view.split]
            for name in _partitions_in(source, view)
            if view.split in source.head.partitions[name].splits
        }
        self._partitions = list(self._summaries)
        self._first_rows = list(accumulate((summary.rows for summary in self._summaries.values()), initial=0))
        # These are by partition, and filled as they are needed.
        self._parts: dict[str, Part] = {}
        self._finders: dict[str, GroupFinder] = {}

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
        return self._first_rows[-1]

    def _raw_row_bytes(self) -> float:
        return sum(summary.raw for summary in self._summaries.values()) / max(1, self.num_rows)

    def files(self, may_match: MayMatch | None = None) -> list[DataFile]:
        wanted = self._matching(may_match)
        self._read_parts(wanted)
        return [file for name in wanted for file in self._files_of(name)]

    def iter_files(self, may_match: MayMatch | None = None) -> Iterator[DataFile]:
        wanted = self._matching(may_match)
        for number, name in enumerate(wanted):
            self._read_ahead(wanted, number)
            yield from self._files_of(name)

    def group_at(self, row: int) -> tuple[RowGroup, int]:
        number = bisect_right(self._first_rows, row) - 1
        name = self._partitions[number]
        if name not in self._finders:
            self._read_ahead(self._partitions, number)
            groups = [group for file in self._files_of(name) for group in self.groups(file)]
            self._finders[name] = GroupFinder(groups, self._first_rows[number])
        return self._finders[name].group_at(row)

    def nullable_columns(self) -> set[str]:
        head = self._source.head
        found = {column for summary in self._summaries.values() for column in summary.nulls}
        for name in {name for partition in self._partitions for name in head.partitions[partition].schemas}:
            found |= lacking_columns(self.schema, schemas.load(head.schemas[name]))
        unrecorded = sorted(format1.partitions_with_unknown_nulls(head) & self._summaries.keys())
        if sum(self._summaries[name].shards for name in unrecorded) <= _MAX_OLD_FOOTERS:
            self._read_parts(unrecorded)
            found |= self._nulls_by_footers([file for name in unrecorded for file in self._files_of(name)])
        return found

    def at(self, snapshot: str, revision: str | None, view: View) -> Index:
        if revision:  # on the Hub this finds even a snapshot that is older than the log
            pinned = read_snapshot(self._source.storage.at(revision))
            if pinned.exists and pinned.head.snapshot == snapshot:
                return ShardIndex(pinned, view)
        return ShardIndex(open_snapshot(Log(destination_at(self.location).snapshot_for_reading()), snapshot), view)

    def raw_bytes(self, column: str) -> int:
        self._read_parts(self._partitions)
        return sum(part.columns[column].raw for part in self._parts.values() if column in part.columns)

    def _paths_now(self, files: Sequence[DataFile]) -> list[str]:
        """A shard that has been replaced, or that a publish has yet to move, is not in `data/`."""
        storage = self._source.storage
        found = {path: path for path in list_folders(storage, (paths.folder_of(file.path) for file in files))}
        for file in files:
            for folder in places(storage, paths.folder_of(file.path)):
                if file.path not in found:
                    found = {paths.unheld(entry.path): entry.path for entry in storage.entries(folder)} | found
            if file.path not in found:
                missing = NotFoundError(f"{file.name} is missing.", "`shardmill verify` says how to mend that.")
                raise self._source.expired_or(paths.partition_of_shard(file.path), missing)
        return [found[file.path] for file in files]

    def _matching(self, may_match: MayMatch | None) -> list[str]:
        return [name for name in self._partitions if may_match is None or may_match(self._keys(name))]

    def _keys(self, partition: str) -> Keys:
        return {} if _PARTITION in self._source.head.arrow_schema.names else {_PARTITION: partition}

    def _files_of(self, partition: str) -> list[DataFile]:
        part = self._parts[partition]
        stored = sum(stats.stored for stats in part.columns.values())
        main = next((name for name, stats in part.columns.items() if stats.stored >= _MAIN_SHARE * stored), None)
        main_type = None if main is None else self._source.head.arrow_schema.field(main).type
        return [ShardFile(self._source, shard, self._keys(partition), main_type) for shard in part.shards]

    def _read_ahead(self, partitions: Sequence[str], number: int) -> None:
        """Read one partition's manifest, and with it as many more as have been needed so far, up to a limit."""
        if partitions[number] not in self._parts:
            count = min(max(1, len(self._parts)), _MAX_MANIFESTS_AHEAD)
            self._read_parts(partitions[number : number + count])

    def _read_parts(self, partitions: Sequence[str]) -> None:
        for manifest in self._source.manifests(name for name in partitions if name not in self._parts):
            self._parts[manifest.partition] = manifest.splits[self.view.split]


def _partitions_in(source: Snapshot, view: View) -> list[str]:
    if view.is_text_range:
        return saved_states.text_range(source.head.partitions, view.first, view.last)
    return source.partitions_between(view.first, view.last)
