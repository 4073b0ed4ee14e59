"""Telling whether a stored file holds or describes deleted rows, whatever the key's column was when it was written."""

import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import compress

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from shardmill.arrow import schemas
from shardmill.arrow.key_bytes import can_be_key
from shardmill.arrow.selecting import filter_rows
from shardmill.errors import CheckError, NotFoundError
from shardmill.metadata import paths
from shardmill.metadata.deletions import Deletion, RuleKeyError, classes_of, find_column, whole_column
from shardmill.metadata.head import Head
from shardmill.parquet.decoding import without_rows
from shardmill.repo.erasing.finder import RowFinder
from shardmill.repo.log import Log
from shardmill.repo.snapshot import Snapshot
from shardmill.repo.stored_shards import StoredShard
from shardmill.runtime.threads import parallel_map
from shardmill.storage.interface import Entry, Storage

_SHARD_NAME = re.compile(rb"[0-9]{9}-[0-9a-f]{16}\.parquet")


class Search:
    """Remembers what it has found. Shards and manifests are named after their content, so that holds anywhere."""

    def __init__(self, rule: Deletion, head: Head, finder: RowFinder) -> None:
        self.rule = rule
        self._finder = finder
        given = head.column_history.given
        # The columns that cannot be the rule's under another name.
        self._others = set(schemas.dotted_names(field for field in head.arrow_schema if field.name not in given))
        # If `alter` has made the column, the shards from before do not show which rows are meant. Then all the earlier
        # shards of a partition that has had such rows are taken to have them.
        name = rule.name_in(head.arrow_schema)
        self._is_made = bool(name and whole_column(name, head.arrow_schema) in head.column_history.made_by)
        self._suspect_partitions: set[str] = set()
        self._has_rows: dict[str, bool] = {}
        self._named_shards: dict[str, set[str]] = {}

    def published(self, snapshot: Snapshot) -> tuple[set[str], set[str]]:
        """Return the paths of a snapshot's shards, and of those that have such rows, as they may before the delete."""
        manifests = self._finder.manifests(snapshot)
        shards = [StoredShard.of(shard, [snapshot.storage]) for one in manifests for shard in one.shards]
        rules = {} if self.rule.id in snapshot.head.deletions else {self.rule.id: self.rule}
        found = set(self._finder.find(shards, rules))
        if self._is_made:
            self._suspect_partitions |= {
                *map(paths.partition_of_shard, found),
                *(manifest.partition for manifest in manifests if self.rule.id in manifest.left_out),
                *(
                    name
                    for one in Log(snapshot).commits()
                    if one.deletions.get(self.rule.id)
                    for name in one.partitions
                ),
            }
        return {shard.path for shard in shards}, found

    def among(self, storage: Storage, entries: Iterable[Entry]) -> tuple[list[Entry], list[Entry]]:
        """Return the shards that have such rows, or may since they cannot be read; and those whose content is gone."""
        shards = [entry for entry in entries if paths.place_of(paths.unheld(entry.path))]
        look = partial(self._look, storage)
        if self._is_made:
            with_rows = compress(shards, parallel_map(look, shards, workers=4))
            self._suspect_partitions |= {paths.partition_of_shard(paths.unheld(entry.path)) for entry in with_rows}
            earlier = (paths.unheld(entry.path) for entry in shards)
            self._has_rows |= {
                one: True for one in earlier if paths.partition_of_shard(one) in self._suspect_partitions
            }
        found = list(zip(shards, parallel_map(look, shards, workers=4), strict=True))
        return [entry for entry, has_rows in found if has_rows], [entry for entry, has in found if has is None]

    def names_any(self, storage: Storage, record: str, shards: Collection[str]) -> bool:
        """Whether a manifest or a note names one of these shards. It then has the profile of their rows."""
        if record not in self._named_shards and (data := storage.read_if_there(record)):
            self._named_shards[record] = {name.decode() for name in _SHARD_NAME.findall(data)}
        return any(path.rpartition("/")[2] in self._named_shards.get(record, ()) for path in shards)

    def _look(self, storage: Storage, entry: Entry) -> bool | None:
        shard = StoredShard(paths.unheld(entry.path), entry.size, [storage])
        if shard.path in self._has_rows:
            return self._has_rows[shard.path] if storage.revision is None else self._unless_gone(shard)
        try:
            keys = (keys for table in shard.tables(self._columns) for keys in self._keys(table))
            self._has_rows[shard.path] = any(self.rule.matches(one).any() for one in keys)
        except NotFoundError:
            return None
        except (CheckError, RuleKeyError):
            return True
        return self._has_rows[shard.path]

    def _unless_gone(self, shard: StoredShard) -> bool | None:
        """An earlier revision goes on listing a shard that has been destroyed."""
        with suppress(NotFoundError):
            return self._has_rows[shard.path] and bool(shard.read(0, 1))
        return None

    def _suspects(self, schema: pa.Schema) -> list[str]:
        """Return the rule's column. A shard that lacks it may have it as any flat column that the dataset has not."""
        if name := self.rule.name_in(schema):
            return [name]
        empty = without_rows(schema)
        unknown = (name for name in schemas.dotted_names(schema) if name not in self._others)
        return [name for name in unknown if (one := find_column(empty, name)) is not None and not one.type.num_fields]

    def _columns(self, schema: pa.Schema) -> list[str]:
        return sorted({whole_column(name, schema) for name in self._suspects(schema)})

    def _keys(self, table: pa.Table) -> Iterator[pa.Array]:
        """The column may have had another type, as pandas makes floats of integers among which one is missing."""
        for name in self._suspects(table.schema):
            values = find_column(table, name)
            assert values is not None
            while schemas.is_any_list(values.type):
                values = values.flatten()
            if types.is_floating(values.type) or types.is_decimal(values.type):
                numbers = values.cast(pa.float64(), safe=False)
                values = filter_rows(values, pc.equal(numbers, pc.trunc(numbers)).fill_null(False))
                values = values.cast(pa.int64(), safe=False)
            elif types.is_timestamp(values.type):
                values = values.cast(pa.date32(), safe=False)
            if can_be_key(values.type):
                yield self.rule.as_keys(values, classes_of(table.schema, name))
