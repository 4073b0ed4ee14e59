"""Input files of any format, as batches. Those without types of their own are read twice: to infer, and to convert."""

import csv
import io
import shutil
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any, BinaryIO, TextIO

import pyarrow as pa

from shardmill.errors import DataError
from shardmill.metadata.layout import Keys, compression_of
from shardmill.sources.batches import tables_of
from shardmill.sources.formats import arrow_files, csv_files, json_files, numpy_files, parquet_files, text_files
from shardmill.spec import Column, ReadOptions
from shardmill.spec.keys import Format
from shardmill.tables.schemas import quoted

_NEED_SEEKING = ("npy", "npz", "parquet", "arrow")


@dataclass(frozen=True)
class InputFile:
    name: str
    open: Callable[[], AbstractContextManager[BinaryIO]]
    folder: Path = Path()  # from which the relative paths in an image or audio column start
    keys: Keys = field(default_factory=dict)


class FileReader:
    def __init__(self, kind: Format, options: ReadOptions, columns: Mapping[str, Column]) -> None:
        self._kind, self._options = kind, options
        self.infers = kind in ("csv", "json")
        original = {new: old for old, new in options.rename.items()}
        self._columns = {original.get(name, name): column for name, column in columns.items()}

    def infer(self, files: Iterable[InputFile]) -> pa.Schema | None:
        """The types that hold every value of every file, for a format that does not state them."""
        if not self.infers:
            return None
        inference = (
            csv_files.Inference(self._options, self._columns)
            if self._kind == "csv"
            else json_files.Inference(self._columns)
        )
        for file in files:
            with self._opened(file) as stream:
                inference.add(self._text(stream), file.name)
        return inference.schema()

    def read(self, file: InputFile, schema: pa.Schema | None) -> Iterator[Any]:
        with self._opened(file) as stream:
            for batch in self._batches(stream, file.name, schema):
                if not (self._options.rename or file.keys):
                    yield batch
                    continue
                for table in tables_of(batch, self._columns):
                    yield self._relabelled(table, file)

    def _batches(self, stream: BinaryIO, name: str, schema: pa.Schema | None) -> Iterator[Any]:
        match self._kind:
            case "csv":
                return csv_files.read(self._text(stream), name, schema, self._options)
            case "json":
                return json_files.read(self._text(stream), name, schema, self._columns)
            case "text":
                return text_files.read(self._text(stream, newline=None))
            case "npy":
                return numpy_files.read_npy(stream)
            case "npz":
                return numpy_files.read_npz(stream)
            case "parquet":
                return parquet_files.read(stream)
            case "arrow":
                return arrow_files.read(stream)

    def _relabelled(self, table: pa.Table, file: InputFile) -> pa.Table:
        if absent := self._options.rename.keys() - set(table.column_names):
            raise DataError(
                f"{file.name}: there is no column {quoted(min(absent))} to rename; "
                f"it has {', '.join(map(quoted, table.column_names))}."
            )
        fields = [field.with_name(self._options.rename.get(field.name, field.name)) for field in table.schema]
        table = pa.Table.from_arrays(table.columns, schema=pa.schema(fields, table.schema.metadata))
        for key, value in file.keys.items():
            if key not in table.column_names:
                table = table.append_column(key, pa.repeat(value, len(table)))
        return table

    def _text(self, stream: BinaryIO, newline: str | None = "") -> TextIO:
        plain = self._options.encoding.lower().replace("_", "-") in ("utf-8", "utf8")
        return io.TextIOWrapper(stream, "utf-8-sig" if plain else self._options.encoding, newline=newline)

    @contextmanager
    def _opened(self, file: InputFile) -> Iterator[BinaryIO]:
        try:
            with ExitStack() as stack:
                stream = stack.enter_context(file.open())
                if compression := compression_of(file.name):
                    stream = stack.enter_context(pa.CompressedInputStream(stream, compression))
                    if self._kind in _NEED_SEEKING:
                        shutil.copyfileobj(stream, stream := stack.enter_context(TemporaryFile()))
                        stream.seek(0)
                yield stream
        except UnicodeError as error:
            raise DataError(
                f"{file.name} is not {self._options.encoding} text ({getattr(error, 'reason', error)}). "
                "Set `encoding` to the one that it was saved in, such as cp1252 or utf-16."
            ) from None
        except RecursionError:
            raise DataError(f"{file.name} cannot be read as {self._kind}: a value nests too deep.") from None
        except (pa.ArrowException, OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error, csv.Error) as error:
            raise DataError(f"{file.name} cannot be read as {self._kind}: {error}") from None
