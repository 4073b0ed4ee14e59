"""The index of a Parquet dataset that shardmill did not write, which comes from its files' footers."""

from functools import cached_property

import pyarrow as pa

from shardmill.errors import DataError, StoreError
from shardmill.names import short_hash
from shardmill.reader.files import DataFile
from shardmill.reader.index import Index, MayMatch, View, check_split
from shardmill.reader.plain import PlainDataset, read_plain
from shardmill.tables import schemas
from shardmill.tables.plain import plain_table
from shardmill.threads import ordered_map


class PlainIndex(Index):
    def __init__(self, source: PlainDataset, view: View) -> None:
        super().__init__(view)
        splits = source.splits(view.config)
        check_split(source.location, view.split, splits)
        self._files = splits[view.split]
        self.location = source.location
        self.snapshot = short_hash([(file.path, file.size, file.version) for file in self._files])
        self.revision = source.found.storage.revision

    @cached_property
    def schema(self) -> pa.Schema:
        if self.view.schema is not None:
            return self.view.schema
        stored = self._stored_schema()
        keys = dict.fromkeys(key for file in self._files for key in file.keys if key not in stored.names)
        added = [(key, pa.array([file.keys.get(key) for file in self._files]).type) for key in keys]
        return pa.schema([*stored, *added])

    def files(self, may_match: MayMatch | None = None) -> list[DataFile]:
        return list(self._files)  # a file may have a column named like its folder, so each is judged by its footer

    def at(self, snapshot: str, revision: str | None) -> Index:
        earlier = PlainIndex(read_plain(self.location.at(revision)), self.view)
        if earlier.snapshot != snapshot:
            raise StoreError(f"the files of {self.location} have changed since this state was saved.")
        return earlier

    def _stored_schema(self) -> pa.Schema:
        """Return the union of the files' schemas."""
        union = pa.schema([])
        previous = None
        own_schemas = ordered_map(lambda file: self.fetcher.footer(file).schema_arrow, self._files)
        for file, own in zip(self._files, own_schemas, strict=True):
            if previous is not None and own.equals(previous):
                continue
            previous = own
            try:
                union = schemas.unified([union, plain_table(own.empty_table()).schema], file.path, grow=True)
            except DataError as error:
                raise DataError(error.finding, "Pass `schema` to say which to read.") from None
        return union
