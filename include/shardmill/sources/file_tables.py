"""The rows of input files as normalized tables. Small files are converted together, since each table has its cost."""

import logging
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import Any, NamedTuple

import pyarrow as pa

from shardmill.arrow.schemas import quoted
from shardmill.convert.normalizer import Normalizer
from shardmill.errors import DataError
from shardmill.inputs.discovery import Input
from shardmill.inputs.open_files import InputOpener
from shardmill.inputs.parsing import FileReader, media_paths
from shardmill.runtime.threads import drained
from shardmill.runtime.units import list_some
from shardmill.spec import ReadOptions

log = logging.getLogger(__name__)

_SMALL_TABLE = 200_000  # bytes
_JOINT_BYTES = 4_000_000
_JOINT_TABLES = 1000


class FileRows(NamedTuple):
    """Some rows of one file, which follow each other in a table."""

    number: int  # the file's place among those that are read
    file: Input
    rows: int


class SharedColumns:
    """Refuses a file that has no column in common with those before it, such as a key.json among the data."""

    def __init__(self, declared: Collection[str]) -> None:
        self._declared = declared
        self._seen: set[str] = set()
        self._first = ""

    def check(self, name: str, columns: Collection[str]) -> None:
        if columns and self._seen and self._seen.isdisjoint(columns) and set(columns).isdisjoint(self._declared):
            raise DataError(
                f"{name} has no column in common with {self._first}: it has {list_some(list(map(quoted, columns)))}.",
                "Leave one of them out with `exclude` (--exclude). If both are data, declare one of its columns.",
            )
        self._first = self._first if self._seen else name
        self._seen.update(columns)


def file_tables(
    files: Sequence[Input], opener: InputOpener, reader: FileReader, schema: pa.Schema | None, normalizer: Normalizer
) -> Iterator[tuple[pa.Table, Sequence[FileRows]]]:
    """Yield the rows of the files in order, each table with the files that it is of. Those are all in one split."""
    converter = _Converter(normalizer, reader.options)
    for number, file in enumerate(files):
        batches = reader.read(opener.file(file), schema)
        try:
            first = list(islice(batches, 1))
            is_small = bool(first) and _is_small(first[0])
            first += islice(batches, is_small)
        except DataError:
            yield from converter.flush()  # a fault in an earlier file comes first
            raise
        if is_small and len(first) == 1:
            yield from converter.add(FileRows(number, file, len(first[0])), first[0])
        else:
            yield from converter.flush()
            yield from converter.alone(number, file, chain(drained(first), batches))
    yield from converter.flush()


def _is_small(batch: object) -> bool:
    return isinstance(batch, pa.Table) and len(batch) > 0 and batch.get_total_buffer_size() <= _SMALL_TABLE


class _Converter:
    """Gathers small files that are alike, each of which is one table, and converts any other file alone."""

    def __init__(self, normalizer: Normalizer, options: ReadOptions) -> None:
        self._normalizer, self._options = normalizer, options
        self._shared = SharedColumns(normalizer.columns)
        self._owners: list[FileRows] = []
        self._tables: list[pa.Table] = []
        self._size = 0

    def add(self, owner: FileRows, table: pa.Table) -> Iterator[tuple[pa.Table, Sequence[FileRows]]]:
        if self._tables and not self._fits(owner.file, table):
            yield from self.flush()
        self._owners.append(owner)
        self._tables.append(table)
        self._size += table.get_total_buffer_size()

    def flush(self) -> Iterator[tuple[pa.Table, Sequence[FileRows]]]:
        owners, tables = self._owners, self._tables
        self._owners, self._tables, self._size = [], [], 0
        joint = self._converted_together(owners, tables) if len(tables) > 1 else None
        if joint is not None:
            for owner, table in zip(owners, tables, strict=True):
                self._check_shared(owner.file, table)
            yield joint, owners
            return
        for owner, table in zip(owners, tables, strict=True):
            yield from self.alone(owner.number, owner.file, [table])

    def alone(self, number: int, file: Input, batches: Iterable[Any]) -> Iterator[tuple[pa.Table, Sequence[FileRows]]]:
        is_empty = True
        for table in self._normalizer.normalize(batches, file.name, media_paths(file, self._options)):
            if is_empty:
                self._check_shared(file, table)
            is_empty = False
            yield table, [FileRows(number, file, len(table))]
        if is_empty:
            log.warning("%s holds no rows.", file.name)

    def _fits(self, file: Input, table: pa.Table) -> bool:
        """Paths in cells start at a file's folder."""
        first = self._owners[0].file
        is_beside = (file.split, file.name.rpartition("/")[0], file.root) == (
            first.split,
            first.name.rpartition("/")[0],
            first.root,
        )
        has_room = self._size < _JOINT_BYTES and len(self._tables) < _JOINT_TABLES
        return has_room and is_beside and table.schema.equals(self._tables[0].schema, check_metadata=True)

    def _converted_together(self, owners: Sequence[FileRows], tables: Sequence[pa.Table]) -> pa.Table | None:
        """Return None if the files must be converted one by one: to name the one at fault, or to bound their media."""
        first = owners[0].file
        try:
            whole = pa.concat_tables(tables).combine_chunks()
            converted = self._normalizer.normalize([whole], first.name, media_paths(first, self._options))
            joint = next(converted)
            return joint if len(joint) == len(whole) and next(converted, None) is None else None
        except (DataError, pa.ArrowException):
            return None

    def _check_shared(self, file: Input, table: pa.Table) -> None:
        columns = zip(table.column_names, table.columns, strict=True)
        self._shared.check(
            file.name, [name for name, one in columns if one.null_count < len(one) and name not in file.keys]
        )
