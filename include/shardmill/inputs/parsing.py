"""Input files of any format, as batches."""

import errno
import io
import lzma
import re
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from itertools import groupby, islice
from pathlib import Path
from pkgutil import resolve_name
from tempfile import TemporaryFile
from typing import Any, BinaryIO

import pyarrow as pa

from shardmill.arrow.schemas import quoted
from shardmill.arrow.shapes import REFUSALS
from shardmill.convert.batches import tables_of
from shardmill.convert.hf_datasets import with_columns_renamed
from shardmill.convert.media_paths import MediaPaths
from shardmill.errors import DataError, InputUnavailableError
from shardmill.input_formats import FORMATS
from shardmill.inputs.discovery import Input
from shardmill.inputs.file_names import compression_of, is_spark_part
from shardmill.inputs.formats.base import (
    ROW_LIMIT,
    TOO_DEEP,
    Inference,
    InputFormat,
    KnownType,
    LimitError,
    UntypedFormat,
    check_rows,
    rows_per_table,
)
from shardmill.inputs.layout import Keys
from shardmill.inputs.open_files import InputFile
from shardmill.inputs.spool import Spool
from shardmill.locations import is_url
from shardmill.metadata.features import feature_of, label_names
from shardmill.spec import Column, ReadOptions
from shardmill.storage.local_files import absolute

_SMALL_FILE = 50_000  # bytes
_FILES_TOGETHER = 64
_READ_ERRORS = (pa.ArrowException, OSError, ValueError, EOFError, lzma.LZMAError)
_ARROWS_DEPTH_LIMITS = re.compile("too deeply nested|recursion (depth|level)", re.IGNORECASE)


def media_paths(planned: Input, options: ReadOptions) -> MediaPaths:
    """The cells of an input file reach the folder that it was listed from, and `media_root`."""
    named = (absolute(Path(options.media_root).expanduser()),) if options.media_root else ()
    if is_url(planned.root):
        return MediaPaths(named[0] if named else Path(), named)
    return MediaPaths(absolute(planned.name).parent, (absolute(planned.root), *named))


class FileReader:
    """Reads files of one format as batches, with a spec's options and declared columns.

    Files without types of their own are parsed by `infer`. `read` parses again only those that the spool did not keep.
    """

    def __init__(
        self,
        kind: str,
        options: ReadOptions,
        columns: Mapping[str, Column],
        spool: Spool,
        known_type: KnownType = lambda name: None,
    ) -> None:
        self._spool = spool
        self._kind = kind
        self._converting: tuple[pa.Schema | None, int] = (None, 0)
        self.options = options
        # Columns are declared under their new names, but a format sees them before they are renamed.
        names_in_file = {new: old for old, new in options.rename.items()}
        self._columns = {names_in_file.get(name, name): column for name, column in columns.items()}
        parser: type[InputFormat] = resolve_name(f"shardmill.inputs.formats.{FORMATS[kind].parser}")
        self._format = parser(options, self._columns, known_type)
        self._known_type = known_type

    @property
    def infers(self) -> bool:
        """Whether `read` needs a schema from `infer`."""
        return isinstance(self._format, UntypedFormat)

    def infer(self, files: Iterable[InputFile]) -> pa.Schema | None:
        """Return the types that hold every value of every file, or None for a format that states its own."""
        if not isinstance(self._format, UntypedFormat):
            self._format.all_files = [partial(self._open, file) for file in files]
            return None
        inference = self._format.inference()
        for group in _small_groups(files):
            tables = self._infer_together(inference, group) if group[1:] else None
            for file, table in zip(group, tables or (), strict=False):
                self._spool.keep(file.name, [table])
            for file in () if tables else group:
                with self._open(file) as stream:
                    self._spool.keep(file.name, inference.add(stream, file.name))
        return inference.schema()

    def stored_schema(self, files: Iterable[InputFile]) -> pa.Schema:
        """Return the undeclared columns of files without types of their own, as `read` would give them."""
        assert isinstance(self._format, UntypedFormat)
        fields = self._format.stored_schema(self.infer(files))
        return pa.schema(field.with_name(name) for field in fields if (name := self.options.new_name(field.name)))

    def _infer_together(self, inference: Inference, files: Sequence[InputFile]) -> list[pa.Table] | None:
        """A fault is left for the file that has it to be read alone, which then names it."""
        with suppress(DataError), self._explain_errors(files[0]), ExitStack() as stack:
            return inference.add_together((stack.enter_context(file.open()), file.name) for file in files)
        return None

    def read(self, file: InputFile, schema: pa.Schema | None) -> Iterator[Any]:
        """Yield a file's rows as batches, renamed and with its folder keys. `schema` is what `infer` returned."""
        with self._explain_errors(file):
            for batch in self._batches(file, schema):
                if isinstance(batch, pa.Table):
                    check_rows(batch)
                if self.options.rename or self.options.drop or file.keys:
                    keys = typed_keys(file.keys, self.options, self._known_type)
                    for table in tables_of(batch, self._columns):
                        renamed = {*self.options.rename, *self.options.drop} - set(table.column_names)  # as keys may be
                        table = with_keys(table, {key: value for key, value in keys.items() if key in renamed})
                        others = {key: value for key, value in keys.items() if key not in renamed}
                        yield with_keys(
                            with_new_names(table, self.options.drop, self.options.rename, file.name), others
                        )
                else:
                    yield batch

    def _batches(self, file: InputFile, schema: pa.Schema | None) -> Iterator[Any]:
        parsed = self._spool.tables(file.name)
        if parsed is None or not isinstance(self._format, UntypedFormat) or not (rows := self._rows_to_convert(schema)):
            yield from self._parsed_anew(file, schema)
            return
        slices = (table.slice(start, rows) for table in parsed for start in range(0, len(table), rows))
        try:
            yield from self._format.convert_file(slices, schema)
        except REFUSALS:
            for _ in self._parsed_anew(file, schema):  # only the text knows the line, and so raises a better error
                pass
            raise

    def _rows_to_convert(self, schema: pa.Schema) -> int:
        """Return how many parsed rows to convert at a time, or 0 if they must be parsed anew. All files ask this."""
        if self._converting[0] is not schema:
            can_convert = isinstance(self._format, UntypedFormat) and self._format.can_convert(schema)
            self._converting = schema, rows_per_table(schema) if can_convert else 0
        return self._converting[1]

    def _parsed_anew(self, file: InputFile, schema: pa.Schema | None) -> Iterator[Any]:
        with self._open(file) as stream:
            yield from self._format.read(stream, file.name, schema)

    @contextmanager
    def _open(self, file: InputFile) -> Iterator[BinaryIO]:
        """Open and decompress a file."""
        with self._explain_errors(file), ExitStack() as stack:
            stream = stack.enter_context(file.open())
            if compression := compression_of(file.name):
                stream = stack.enter_context(io.BufferedReader(decompress(stream, compression)))
                if not stream.peek() and not is_spark_part(file.name):
                    raise DataError(f"{file.name}: an empty file.", "Send it again, or leave it out with `exclude`.")
                if self._format.needs_seeking:
                    unpacked = stack.enter_context(TemporaryFile())
                    shutil.copyfileobj(stream, unpacked)
                    unpacked.seek(0)
                    stream = unpacked
            yield stream

    @contextmanager
    def _explain_errors(self, file: InputFile) -> Iterator[None]:
        """Turn whatever shows a file to be unreadable into a `DataError`."""
        read_errors: tuple[type[Exception], ...] = (*_READ_ERRORS, *self._format.parse_errors)
        try:
            yield
        except UnicodeError as error:
            raise DataError(
                f"{file.name} is not {self.options.encoding} text ({getattr(error, 'reason', error)}). "
                "Set `encoding` to the one that it was saved in, such as cp1252 or utf-16."
            ) from None
        except LimitError as error:
            raise DataError(f"{file.name}: {error}") from None
        except RecursionError:
            raise DataError(f"{file.name}: {TOO_DEEP}") from None
        except MemoryError:
            raise DataError(
                f"{file.name}: there is not enough memory for one of its rows, which may be past the limit of "
                f"{ROW_LIMIT}. Cut it into several rows, or allow more memory."
            ) from None
        except read_errors as error:
            if _ARROWS_DEPTH_LIMITS.search(str(error)):
                raise DataError(f"{file.name}: {TOO_DEEP}") from None
            kind = InputUnavailableError if getattr(error, "errno", None) not in (None, errno.EINVAL) else DataError
            raise kind(f"{file.name} cannot be read as {self._kind}: {error}") from None


def _small_groups(files: Iterable[InputFile]) -> Iterator[list[InputFile]]:
    """Yield the files in their order: small ones some at a time, and any other alone."""

    def is_small(file: InputFile) -> bool:
        return file.size is not None and file.size <= _SMALL_FILE and not compression_of(file.name)

    for are_small, alike in groupby(files, is_small):
        while group := list(islice(alike, _FILES_TOGETHER if are_small else 1)):
            yield group


def decompress(stream: BinaryIO, compression: str) -> Any:
    return (
        lzma.LZMAFile(stream) if compression == "xz" else pa.CompressedInputStream(stream, compression)
    )  # it lacks xz


def known_types(schema: pa.Schema | None) -> KnownType:
    """A column of nothing but nulls has no type yet, and a label may come as its name or as its number."""
    fields = (field for field in schema or () if field.type != pa.null() and not label_names(feature_of(field)))
    return {field.name: field.type for field in fields}.get


def typed_keys(keys: Keys, options: ReadOptions, known_type: KnownType) -> Keys:
    """A folder's name has no type either, so code=12 is text in a dataset that began with code=007."""
    texts = {key for key in keys if known_type(options.rename.get(key, key)) == pa.string()}
    return {key: str(value) if key in texts and value is not None else value for key, value in keys.items()}


def with_new_names(table: pa.Table, drop: Sequence[str], rename: Mapping[str, str], where: str) -> pa.Table:
    """Drop some columns, and then rename some."""
    for verb, names in (("drop", drop), ("rename", rename)):
        for name in sorted(set(names) - set(table.column_names)):
            raise DataError(
                f"{where}: there is no column {quoted(name)} to {verb}; "
                f"it has {', '.join(map(quoted, table.column_names))}."
            )
        table = table.drop_columns(sorted(set(drop))) if names is drop else table
    return pa.Table.from_arrays(table.columns, schema=with_columns_renamed(table.schema, dict(rename)))


def with_keys(table: pa.Table, keys: Keys) -> pa.Table:
    """Add a constant column for each folder key that the table does not have already."""
    for key, value in keys.items():
        if key not in table.column_names:
            table = table.append_column(key, pa.repeat(value, len(table)))
    return table
