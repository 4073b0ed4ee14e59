"""The metadata of a folder of images or audio: tables in which each row names one file or more."""

import posixpath
import re
import unicodedata
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from shardmill.arrow.pandas_import import to_python
from shardmill.arrow.schemas import is_any_list, quoted
from shardmill.arrow.selecting import take_rows
from shardmill.convert.batches import tables_of
from shardmill.convert.media_paths import OWN_PATHS, MediaPaths
from shardmill.errors import DataError
from shardmill.inputs.discovery import Input
from shardmill.inputs.file_names import format_of
from shardmill.inputs.formats.base import KnownType
from shardmill.inputs.open_files import InputOpener
from shardmill.inputs.parsing import FileReader, media_paths
from shardmill.inputs.spool import Spool
from shardmill.locations import Credentials
from shardmill.metadata.features import for_every_item, with_feature
from shardmill.names import short_hash
from shardmill.runtime.units import list_some
from shardmill.spec import Column, ReadOptions

Embed = Callable[[Sequence[Input]], pa.StructArray]


class MediaRow(NamedTuple):
    """One row of a folder of media."""

    files: list[Input]
    paths: MediaPaths = OWN_PATHS  # of its other cells
    number: int = 0  # in the metadata

    @property
    def first(self) -> Input:
        """The file that decides its place and its split."""
        return self.files[0]


def _plain(cell: object) -> object:
    if isinstance(cell, dict):
        return {name: _plain(value) for name, value in sorted(cell.items()) if value not in (None, "")}
    if isinstance(cell, list):
        return list(map(_plain, cell))
    return str(cell).removesuffix(".0")


def names_files(column: str) -> bool:
    return re.fullmatch(r"(.+_)?file_names?", column) is not None


class MediaMetadata:
    """The rows of a folder's metadata files. As in `datasets`, `before_file_name` gives the column `before`."""

    def __init__(
        self,
        tables: Sequence[Input],
        files: Sequence[Input],
        media: str,
        options: ReadOptions,
        columns: Mapping[str, Column],
        credentials: Credentials,
        known_type: KnownType,
    ) -> None:
        self._media = media
        self._files = files
        # A Mac saves an accent as a character of its own, unlike a keyboard.
        self._by_path = {_composed(_path(file.name)): file for file in files} | {
            _path(file.name): file for file in files
        }
        self._rows: dict[str, list[MediaRow]] = {}  # by the name of their first file
        self._absent: list[tuple[str, bool]] = []  # paths that name no file, and whether each starts a row
        self._folders: list[str] = []  # where each row's paths start
        parts = []
        for planned, table in _read(tables, options, columns, credentials, known_type):
            self._add_rows(table, planned, media_paths(planned, options))
            parts.append(table)
        self._table = pa.concat_tables(parts or [pa.table({})], promote_options="default")

    def _add_rows(self, table: pa.Table, planned: Input, paths: MediaPaths) -> None:
        folder = posixpath.dirname(planned.name)
        columns = [table[name].to_pylist() for name in table.column_names if names_files(name)]
        if not columns:
            raise DataError(
                f"{planned.name} needs a column `file_name`, with the path of each row's file from there. It has "
                f"{list_some(list(map(quoted, table.column_names)), 10)}.",
                "Name that column with `rename` (--rename OLD=file_name), or leave the file out with `exclude`.",
            )
        for cells in zip(*columns, strict=True):
            names = [name for cell in cells for name in _names_in(cell)]
            if not _names_in(cells[0]) or None in names:
                raise DataError(f"{planned.name} has a row that names no file.", "Correct it, or remove it.")
            found = [self._file(folder, name) for name in names]
            if found[0] is None:
                self._absent.append((f"{folder}/{names[0]}", True))
            else:
                self._absent += [
                    (f"{folder}/{name}", False) for name, file in zip(names, found, strict=True) if not file
                ]
                row = MediaRow(list(filter(None, found)), paths, len(self._folders))
                self._rows.setdefault(row.first.name, []).append(row)
            self._folders.append(folder)

    def _file(self, folder: str, name: object) -> Input | None:
        path = _path(f"{folder}/{name}")
        return self._by_path.get(path) or self._by_path.get(_composed(path))

    def rows_of(self, file: Input) -> list[MediaRow]:
        """Return the rows that start with a file. A card may list that in several splits."""
        return [row._replace(files=[file, *row.files[1:]]) for row in self._rows.get(file.name, ())]

    def descriptions(self) -> dict[str, str]:
        """Return, by the name of a file, a digest of its rows. A new column or a wider type changes none."""
        cells = to_python(self._table.drop_columns(list(filter(names_files, self._table.column_names))))
        return {
            name: short_hash([_plain(cells[row.number]) for row in rows if cells]) for name, rows in self._rows.items()
        }

    def further_files(self) -> list[Input]:
        return list(
            {file.name: file for rows in self._rows.values() for row in rows for file in row.files[1:]}.values()
        )

    def check(self, may_name_others: bool) -> None:
        named = self._rows.keys() | {file.name for file in self.further_files()}
        faults = {
            "names {}, which is not among the files": [
                path for path, starts_row in self._absent if not (starts_row and may_name_others)
            ],
            "has no row for {}": [file.name for file in self._files if file.name not in named],
        }
        for fault, names in faults.items():
            if names:
                raise DataError(
                    f"the folder's metadata {fault.format(list_some(names, 3))}.",
                    "Correct the one or the other, or leave files out with `exclude` (--exclude).",
                )

    def table(self, rows: Sequence[MediaRow], embed: Embed) -> pa.Table:
        """Return rows with their files embedded, in the first columns."""
        table = take_rows(self._table, [row.number for row in rows])
        for position, name in enumerate(filter(names_files, table.column_names)):
            cells = table[name].to_pylist()
            names = [
                (self._folders[row.number], one)
                for row, cell in zip(rows, cells, strict=True)
                for one in _names_in(cell)
            ]
            array = embed([file for folder, one in names if (file := self._file(folder, one))])
            offsets = np.cumsum([0, *(len(_names_in(cell)) for cell in cells)], dtype=np.int32)
            is_null = np.array([cell is None for cell in cells])
            if name.endswith("s"):
                array = pa.ListArray.from_arrays(offsets, array, mask=pa.array(is_null))
            else:
                array = take_rows(array, pa.array(offsets[:-1], mask=np.diff(offsets) == 0))
            new_name = name.rpartition("_file_name")[0] or name.replace("file_name", self._media)
            field = with_feature(pa.field(new_name, array.type), for_every_item({"dtype": self._media}, array.type))
            table = table.drop_columns(name).add_column(position, field, array)
        return table


def _read(
    tables: Sequence[Input],
    options: ReadOptions,
    columns: Mapping[str, Column],
    credentials: Credentials,
    known_type: KnownType,
) -> Iterator[tuple[Input, pa.Table]]:
    formats = {format_of(file.path) or "" for file in tables}
    if len(formats) > 1:
        raise DataError(f"{list_some([file.name for file in tables])}: keep one format of metadata.")
    # Only the columns that name files are renamed here, and the others once the files are embedded.
    renamed_now = {old: new for old, new in options.rename.items() if names_files(new)}
    old_names = {new: old for old, new in options.rename.items()}
    declared = {old_names.get(name, name): column for name, column in columns.items()}
    declared["file_name"] = Column(dtype="string")
    reading = options.model_copy(update={"rename": renamed_now, "drop": ()})
    reader = FileReader(
        formats.pop(), reading, declared, Spool(0), lambda name: known_type(options.rename.get(name, name))
    )
    distinct = {planned.name: planned.model_copy(update={"keys": {}}) for planned in tables}.values()
    files = list(map(InputOpener(list(distinct), credentials, Spool(0)).file, distinct))
    schema = reader.infer(files)
    for planned, file in zip(distinct, files, strict=True):
        for batch in reader.read(file, schema):
            for table in tables_of(batch, declared):
                for name in filter(names_files, table.column_names):
                    if name.endswith("s") != is_any_list(table[name].type) and table[name].null_count < len(table):
                        raise DataError(
                            f"{file.name}: `file_name` holds one path, and `file_names` a list, unlike {name}."
                        )
                yield planned, table


def _names_in(cell: object) -> list[object]:
    return cell if isinstance(cell, list) else [] if cell is None else [cell]


def _path(name: str) -> str:
    return posixpath.normpath(name.replace("\\", "/"))


def _composed(path: str) -> str:
    return unicodedata.normalize("NFC", path)
