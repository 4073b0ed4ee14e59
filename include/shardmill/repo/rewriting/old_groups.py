"""The row groups of a stored shard, whose columns can each be decoded, or taken over as bytes."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import pyarrow as pa
import pyarrow.parquet as pq
import xxhash

from shardmill.arrow import schemas
from shardmill.metadata.manifest import ColumnStats, Shard
from shardmill.parquet.decoding import leaves_of, rows_without_columns
from shardmill.parquet.lists.list_columns import decode_own_group
from shardmill.parquet.page_ranges import can_read_by_pages
from shardmill.parquet.wire.splice import EncodedColumn, read_footer
from shardmill.parquet.writing.groups import CheckedColumn
from shardmill.repo.stored_shards import StoredShard
from shardmill.storage.interface import Storage

_SMALL_SHARD = 4_000_000  # is fetched whole, by one request


@dataclass(frozen=True)
class OldGroup:
    """One row group, whose bytes have been fetched and checked."""

    first_row: int  # in its shard
    rows: int
    schema: pa.Schema
    _number: int
    _shard: StoredShard
    _metadata: pq.FileMetaData
    _leaves: dict[str, list[EncodedColumn]]  # of the columns that were fetched

    def decode(self, names: Sequence[str]) -> pa.Table:
        def read(start: int, length: int) -> pa.Buffer:
            return pa.py_buffer(self._shard.read(start, length))

        if not names:
            return rows_without_columns(self.rows)
        with self._shard.naming_damage():
            tables = decode_own_group(self._shard.open(self._metadata), read, self._number, names, self.rows)
            schema = pa.schema(map(self.schema.field, names))
            return pa.concat_tables(schemas.conform(table, schema) for table in tables)

    def copy(self, name: str, new_name: str) -> CheckedColumn:
        """Return a column as it is stored. Its stats say nothing but its size."""
        leaves = []
        for leaf in self._leaves[name]:
            path = [new_name.encode(), *leaf.metadata.path_in_schema[1:]]
            leaves.append(replace(leaf, metadata=replace(leaf.metadata, path_in_schema=path)))
        by_pages = can_read_by_pages(self.schema.field(name), self.rows, leaves[0].metadata.num_values)
        return CheckedColumn(leaves, ColumnStats(raw=0, stored=self.stored_size(name), encodings=()), by_pages)

    def stored_size(self, name: str) -> int:
        return sum(leaf.metadata.total_compressed_size for leaf in self._leaves[name])


class OldShard:
    """A shard whose footer and page index have been fetched."""

    def __init__(self, shard: Shard, sources: Sequence[Storage]) -> None:
        stored = StoredShard.of(shard, sources)
        if shard.size <= _SMALL_SHARD:
            stored = stored.fetching([(0, shard.size)])
        footer = stored.footer()
        if xxhash.xxh3_64_hexdigest(footer) != shard.footer[1]:
            raise stored.damaged("its footer does not match its manifest.")
        self._metadata = pq.read_metadata(pa.BufferReader(footer))
        self._rows = shard.groups
        self._groups = read_footer(footer).row_groups
        self.schema = schemas.load(self._metadata.metadata[b"ARROW:schema"].decode())
        pages_end = sum(self._groups[-1].columns[-1].meta_data.span)
        self._stored = stored.fetching([(pages_end, shard.size - pages_end)])

    def group(self, number: int, unread: Collection[str] = ()) -> OldGroup:
        """Fetch a row group. The columns that are `unread` can be neither decoded nor copied."""
        entry = self._groups[number]
        chunks = {
            name: [entry.columns[leaf] for leaf in leaves]
            for name, leaves in leaves_of(self.schema).items()
            if name not in unread
        }
        shard = self._stored.fetching(chunk.meta_data.span for own in chunks.values() for chunk in own)
        with shard.naming_damage():
            leaves = {
                name: [EncodedColumn.from_chunk(shard.read, chunk) for chunk in own] for name, own in chunks.items()
            }
        for name in (name for name, own in leaves.items() if not all(leaf.fits_digest for leaf in own)):
            raise shard.damaged(f"column {schemas.quoted(name)} does not match its digest.")
        return OldGroup(sum(self._rows[:number]), entry.num_rows, self.schema, number, shard, self._metadata, leaves)
