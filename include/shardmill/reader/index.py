"""The index: the row groups of one split of one snapshot, and their schema, whoever wrote them."""

import glob
import time
from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray
from pyarrow import types

from shardmill.arrow import schemas
from shardmill.arrow.schemas import tensor_parts
from shardmill.arrow.selecting import take_rows
from shardmill.errors import DataError, SpecError
from shardmill.inputs.layout import Keys
from shardmill.locations import Location
from shardmill.parquet.decoding import BATCH_BYTES, leaves_of, rows_without_columns
from shardmill.reader.cache import Cache
from shardmill.reader.data_files import DataFile
from shardmill.reader.fetch import Fetcher
from shardmill.runtime.caching import cached_property
from shardmill.runtime.threads import parallel_map
from shardmill.runtime.units import list_some

Indices = NDArray[np.intp]
MayMatch = Callable[[Keys], bool]
_ROW_OVERHEAD = 32  # bytes of the indices by which a row is moved to its place
_OBJECT_OVERHEAD = 100  # of a value that becomes a Python object


@dataclass(frozen=True)
class RowGroup:
    file: DataFile
    number: int  # in its file
    first_row: int  # likewise
    rows: int

    @cached_property
    def pieces(self) -> list[range]:
        """The runs of its rows that can each be read alone."""
        counts = self.file.piece_rows[self.number] if self.file.piece_rows else [self.rows]
        return [range(start, stop) for start, stop in pairwise(accumulate(counts, initial=0))]


@dataclass(frozen=True)
class View:
    """Which part of a dataset is wanted, and how it is to be read."""

    split: str
    config: str | None = None
    schema: pa.Schema | None = None  # in place of the stored one
    cache: Cache | None = None
    first: str | None = None  # of the partitions
    last: str | None = None
    is_pinned: bool = False  # the user has named the snapshot
    is_text_range: bool = False  # as only a state of format 2 asks


class Index(ABC):
    """All that scans, batches and statistics know of a dataset."""

    location: Location
    snapshot: str
    revision: str | None

    def __init__(self, view: View) -> None:
        self.view = view
        self.fetcher = Fetcher(view.cache)
        self.opened = time.time()
        self.shared: dict[str, Index] = {}  # by use, the index that all ranks have agreed on
        self._all_groups: list[RowGroup] | None = None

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

    @property
    def row_bytes(self) -> float:
        """About what a row takes in a batch, with all its columns."""
        leaves = (schemas.tensor_parts(field.type) for field in self.schema)
        objects = sum(None in shape or not types.is_primitive(leaf) for leaf, shape in leaves)
        return self._raw_row_bytes() + _ROW_OVERHEAD + objects * _OBJECT_OVERHEAD

    @abstractmethod
    def _raw_row_bytes(self) -> float: ...

    @property
    def mean_piece_rows(self) -> float:
        return self.num_rows / sum(len(group.pieces) for group in self.all_groups())

    @abstractmethod
    def group_at(self, row: int) -> tuple[RowGroup, int]:
        """Return the group that holds a row of the dataset, and the number of the group's first row."""

    def nullable_columns(self) -> set[str]:
        """Return the columns that are known to have a null somewhere."""
        return self._nulls_by_footers(self.files())

    def _nulls_by_footers(self, files: Iterable[DataFile]) -> set[str]:
        def of_file(file: DataFile) -> set[str]:
            footer = self.fetcher.footer(file)
            known_keys = [key for key, value in file.keys.items() if value is not None]
            return columns_with_nulls(footer) | lacking_columns(self.schema, footer.schema_arrow, known_keys)

        return set().union(*parallel_map(of_file, files))

    def iter_files(self, may_match: MayMatch | None = None) -> Iterator[DataFile]:
        """Do what `files` does, but only as far as it is iterated."""
        return iter(self.files(may_match))

    @abstractmethod
    def files(self, may_match: MayMatch | None = None) -> list[DataFile]:
        """List the files in order. `may_match` spares the partitions whose folder keys rule them out."""

    def urls(self) -> list[str]:
        """List the files for other readers, which take `*`, `?` and `[` in a name for a pattern."""
        files = self.files()
        return [
            glob.escape(f"{str(file.storage.location.at(self.revision)).rstrip('/')}/{path}")
            for file, path in zip(files, self._paths_now(files), strict=True)
        ]

    def _paths_now(self, files: Sequence[DataFile]) -> list[str]:
        """Return where in its storage each file is."""
        return [file.path for file in files]

    @abstractmethod
    def at(self, snapshot: str, revision: str | None, view: View) -> "Index":
        """Return a view of the snapshot that a saved state names."""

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
        if self._all_groups is None:
            self._all_groups = [
                group for groups in parallel_map(self.groups, self.files()) for group in groups if group.rows
            ]
        return self._all_groups

    def select(self, columns: Iterable[str] | None) -> pa.Schema:
        if columns is None:
            return self.schema
        names = [columns] if isinstance(columns, str) else list(columns)
        known = self.full_schema
        known_names = set(known.names)
        if unknown := [name for name in names if name not in known_names]:
            raise SpecError(
                f"there is no column {schemas.quoted(unknown[0])}. The columns are {list_some(known.names, 50)}."
            )
        return pa.schema([known.field(name) for name in dict.fromkeys(names)])

    def tables(
        self, group: RowGroup, schema: pa.Schema, batch_bytes: int, rows: range | None = None
    ) -> Iterator[pa.Table]:
        """Fetch a row group's columns, and decode them in the dataset's types, about `batch_bytes` at a time.

        Given `rows`, it yields only those, and fetches only their pages where it can.
        """
        if rows is None:
            rows = range(group.rows)
        paged = {}
        if len(rows) < group.rows and group.file.piece_rows:
            paged = self.fetcher.by_pages(group.file, group.number, schema.names, rows)
        others = [name for name in schema.names if name not in paged]
        stored = self._stored_tables(group, others, batch_bytes) if others else [rows_without_columns(group.rows)]
        start = 0
        for table in _only_rows(stored, rows):
            for name, column in paged.items():
                table = table.append_column(name, column.slice(start, len(table)))
            start += len(table)
            yield _conform_to_dataset(table, group.file, schema) if schema.names else table

    def take_from(self, group: RowGroup, schema: pa.Schema, rows: Indices) -> pa.Table:
        """Return some rows of a group, given in ascending order. It is decoded a little at a time."""
        start, parts = int(rows[0]), []
        for table in self.tables(group, schema, BATCH_BYTES, range(start, int(rows[-1]) + 1)):
            inside = rows[slice(*np.searchsorted(rows, [start, start + len(table)]))]
            parts.append(table if len(inside) == len(table) else take_rows(table, inside - start))
            start += len(table)
        return pa.concat_tables(parts)

    def _stored_tables(self, group: RowGroup, columns: list[str], batch_bytes: int) -> Iterator[pa.Table]:
        """Decode those of the columns that a row group has, in the file's own types."""
        return self.fetcher.tables(group.file, group.number, columns, batch_bytes)


class GroupFinder:
    """Finds the row group of a row among some that follow one another."""

    def __init__(self, groups: Sequence[RowGroup], first_row: int) -> None:
        self._groups = groups
        self._starts = list(accumulate((group.rows for group in groups), initial=first_row))

    def group_at(self, row: int) -> tuple[RowGroup, int]:
        number = bisect_right(self._starts, row) - 1
        return self._groups[number], self._starts[number]


def _only_rows(tables: Iterable[pa.Table], rows: range) -> Iterator[pa.Table]:
    """All the tables are read, since only what has decoded to its end is checked and cached."""
    start = 0
    for table in tables:
        inside = range(max(start, rows.start), min(start + len(table), rows.stop))
        if inside:
            yield table.slice(inside.start - start, len(inside))
        start += len(table)


def check_split(location: object, split: str, known: Iterable[str]) -> None:
    names = list(known)
    if split not in names:
        raise SpecError(f"{location} has no split {split!r}. It has {list_some(names, 20) or 'no files'}.")


def _conform_to_dataset(table: pa.Table, file: DataFile, schema: pa.Schema) -> pa.Table:
    """A folder's key fills in only for a column that the file lacks."""
    table = file.to_canonical(table)
    for key, value in file.keys.items():
        if key in schema.names and key not in table.column_names:
            table = table.append_column(key, pa.repeat(value, len(table)))
    try:
        return schemas.conform(table, schema)
    except pa.ArrowException as error:
        raise DataError(f"{file.name} does not fit the schema: {error}") from None


def lacking_columns(schema: pa.Schema, stored: pa.Schema, supplied: Iterable[str] = ()) -> set[str]:
    """Return the columns of `schema` for which a file of the `stored` schema has no values."""
    present = {field.name for field in stored if not types.is_null(tensor_parts(field.type)[0])}
    return set(schema.names) - present - set(supplied)


def columns_with_nulls(file: pq.ParquetFile) -> set[str]:
    """Return the columns in which a footer shows a null. For a tensor, it shows only rows that are null as a whole."""
    found = set()
    leaves = leaves_of(file.schema_arrow)
    for group in map(file.metadata.row_group, range(file.num_row_groups)):
        for field in file.schema_arrow:
            chunk = group.column(leaves[field.name][0])
            has_null_values = chunk.is_stats_set and chunk.statistics.null_count
            if has_null_values or chunk.num_values < group.num_rows * _values_in_a_row(field.type):
                found.add(field.name)
    return found


def _values_in_a_row(kind: pa.DataType) -> int:
    return int(kind.list_size) * _values_in_a_row(kind.value_type) if types.is_fixed_size_list(kind) else 1
