"""The index: the row groups of one split of one snapshot, and their schema, whoever wrote them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import accumulate

import pyarrow as pa

from shardmill.errors import DataError, SpecError
from shardmill.locations import Location
from shardmill.metadata.layout import Keys
from shardmill.reader.cache import Cache
from shardmill.reader.fetching import Fetcher, rows_without_columns
from shardmill.reader.files import DataFile
from shardmill.tables import schemas
from shardmill.threads import each
from shardmill.units import listed

MayMatch = Callable[[Keys], bool]


@dataclass(frozen=True)
class RowGroup:
    file: DataFile
    number: int  # in its file
    first_row: int  # likewise
    rows: int


@dataclass(frozen=True)
class View:
    """Which part of a dataset is wanted, and how it is to be read."""

    split: str
    config: str | None = None
    schema: pa.Schema | None = None  # in place of the stored one
    cache: Cache | None = None


class Index(ABC):
    """All that scans, batches and statistics know of a dataset."""

    location: Location
    snapshot: str
    revision: str | None

    def __init__(self, view: View) -> None:
        self.view = view
        self.fetcher = Fetcher(view.cache)

    @property
    @abstractmethod
    def schema(self) -> pa.Schema:
        """The columns that a read gives unless it names others."""

    @property
    def full_schema(self) -> pa.Schema:
        """The columns that a read may name."""
        return self.schema

    @property
    def num_rows(self) -> int:
        return sum(group.rows for group in self.all_groups())

    @abstractmethod
    def files(self, may_match: MayMatch | None = None) -> list[DataFile]:
        """List the files in order. `may_match` spares the partitions whose folder keys rule them out."""

    @abstractmethod
    def at(self, snapshot: str, revision: str | None) -> "Index":
        """Return the same view of the snapshot that a saved state names."""

    def raw_bytes(self, column: str) -> int | None:
        """Return a column's size before encoding, if it is recorded."""
        return None

    def groups(self, file: DataFile) -> list[RowGroup]:
        counts = file.group_rows
        if counts is None:
            metadata = self.fetcher.footer(file).metadata
            counts = [metadata.row_group(number).num_rows for number in range(metadata.num_row_groups)]
        starts = list(accumulate(counts, initial=0))
        return [RowGroup(file, number, starts[number], rows) for number, rows in enumerate(counts)]

    def all_groups(self) -> list[RowGroup]:
        """List, in order, every row group that has rows."""
        return [group for groups in each(self.groups, self.files()) for group in groups if group.rows]

    def select(self, columns: Iterable[str] | None) -> pa.Schema:
        if columns is None:
            return self.schema
        names = [columns] if isinstance(columns, str) else list(columns)
        known = self.full_schema
        known_names = set(known.names)
        if unknown := [name for name in names if name not in known_names]:
            raise SpecError(
                f"there is no column {schemas.quoted(unknown[0])}. The columns are {listed(known.names, 50)}."
            )
        return pa.schema([known.field(name) for name in dict.fromkeys(names)])

    def tables(self, group: RowGroup, schema: pa.Schema, batch_bytes: int) -> Iterator[pa.Table]:
        """Fetch a row group's columns, and decode them in the dataset's types, about `batch_bytes` at a time."""
        if not schema.names:
            yield rows_without_columns(group.rows)
            return
        for table in self._stored_tables(group, schema.names, batch_bytes):
            yield _conformed(table, group.file, schema)

    def _stored_tables(self, group: RowGroup, columns: list[str], batch_bytes: int) -> Iterator[pa.Table]:
        """Decode those of the columns that a row group has, in the file's own types."""
        return self.fetcher.tables(group.file, group.number, columns, batch_bytes)


def check_split(location: object, split: str, known: Iterable[str]) -> None:
    names = list(known)
    if split not in names:
        raise SpecError(f"{location} has no split {split!r}. It has {listed(names, 20) or 'no files'}.")


def _conformed(table: pa.Table, file: DataFile, schema: pa.Schema) -> pa.Table:
    """A folder's key fills in only for a column that the file lacks."""
    table = file.plain(table)
    for key, value in file.keys.items():
        if key in schema.names and key not in table.column_names:
            table = table.append_column(key, pa.repeat(value, len(table)))
    try:
        return schemas.conformed(table, schema)
    except pa.ArrowException as error:
        raise DataError(f"{file.name} does not fit the schema: {error}") from None
