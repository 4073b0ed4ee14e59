"""Rows from a folder of images or audio: one for each file, labelled by its sub-folder or by a metadata file."""

import posixpath
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import groupby
from typing import ClassVar, Literal, Self

import pyarrow as pa
import pyarrow.compute as pc

from shardmill.arrow.selecting import take_rows
from shardmill.convert.batches import tables_of
from shardmill.convert.media_paths import OWN_PATHS, MediaPaths
from shardmill.convert.normalizer import Normalizer
from shardmill.errors import DataError
from shardmill.inputs.discovery import Input
from shardmill.inputs.file_names import format_of, is_media_metadata
from shardmill.inputs.parsing import FileReader, input_file, media_paths
from shardmill.inputs.spool import Spool
from shardmill.locations import Credentials, is_url
from shardmill.metadata.features import MEDIA, with_feature
from shardmill.metadata.manifest import Loss
from shardmill.names import MAX_ROW_BYTES, short_hash
from shardmill.runtime.threads import parallel_map
from shardmill.runtime.units import list_some
from shardmill.sources.files import FileGroups, file_key, group_files
from shardmill.sources.source import ChunkReader, Tables, Worker
from shardmill.spec import Column, ReadOptions
from shardmill.storage.local_files import absolute

_FILE_NAME = "file_name"  # the column of a metadata file that names each row's file
_LABEL = "label"
_BATCH_BYTES = 32_000_000
_BATCH_FILES = 4096


class MediaSource(FileGroups):
    """Images or recordings, each of which makes a row."""

    columns_may_differ: ClassVar[bool] = False
    inherited_losses: ClassVar[Mapping[str, Loss]] = {}

    kind: Literal["media"] = "media"
    column: str  # image or audio
    metadata: tuple[Input, ...]  # the tables that describe the files
    labels: tuple[str, ...]  # the names of the sub-folders, if there is no metadata
    is_partial: bool = False  # the metadata may also name files that other partitions hold

    @classmethod
    def of(
        cls, column: str, inputs: Sequence[Input], shard_size: int, options: ReadOptions, connection: str | None = None
    ) -> Self:
        metadata = [file for file in inputs if is_media_metadata(file.path)]
        files = [file for file in inputs if not is_media_metadata(file.path)]
        if too_large := [file.name for file in files if file.size > MAX_ROW_BYTES]:
            raise DataError(f"{list_some(too_large, 3)}: more than 1 GB, which is the limit for a row.")
        labels = set() if metadata else {file.label for file in files}
        if None in labels and len(labels) > 1:
            loose = list_some([file.name for file in files if file.label is None], 3)
            raise DataError(f"most files are labelled by a sub-folder, but {loose} lie in none. Move them into one.")
        return cls(
            column=column,
            groups=group_files(files, shard_size),
            shard_size=shard_size,
            metadata=tuple(metadata),
            labels=tuple(sorted(filter(None, labels))),
            options=options,
            connection=connection,
        )

    def with_only(self, files: Sequence[Input]) -> Self:
        """Return a source of some of the files, with the labels and the metadata of all."""
        return self.model_copy(update={"groups": group_files(files, self.shard_size), "is_partial": True})

    @property
    def basis(self) -> Mapping[str, str] | None:
        return {
            "reading": short_hash(self.column, self.options.as_basis()),
            "labels": short_hash(self.labels),
            "metadata": short_hash(list(map(file_key, self.metadata))),
        }

    def open(self, partition: str, worker: Worker) -> ChunkReader:
        credentials = worker.connect(self.connection)
        described: list[_Metadata] = []  # read once, when the first normalizer has said which columns are declared

        def read(chunk: int, normalizer: Normalizer) -> Tables:
            if self.metadata and not described:
                described.append(_Metadata(self, normalizer.columns, credentials))

            def place(file: Input) -> tuple[str | None, MediaPaths]:
                return file.split, described[0].paths_of(file) if described else OWN_PATHS

            for (split, paths), files in groupby(self.groups[chunk], place):
                for batch in _batches(list(files)):
                    table = self._media(batch, credentials)
                    table = described[0].join(table, batch) if described else self._add_labels(table, batch, normalizer)
                    table = self._rename(table)
                    for shaped in normalizer.normalize(
                        [table], f"the files from {batch[0].name} on", paths, copy=False
                    ):
                        yield split, shaped
            return {}

        return read

    def _media(self, files: Sequence[Input], credentials: Credentials) -> pa.Table:
        read = partial(_content, credentials=credentials)
        is_remote = is_url(files[0].root)  # threads only hide latency
        if not is_remote:
            self._check_links(files)
        contents = parallel_map(read, files) if is_remote else list(map(read, files))
        names = [posixpath.basename(file.path) for file in files]
        array = pa.StructArray.from_arrays([pa.array(contents, pa.binary()), pa.array(names)], fields=list(MEDIA))
        return pa.table([array], pa.schema([with_feature(pa.field(self.column, MEDIA), {"dtype": self.column})]))

    def _check_links(self, files: Sequence[Input]) -> None:
        for _, group in groupby(files, lambda file: file.root):
            first, *others = group
            paths = media_paths(first, self.options)
            try:
                for file in (first, *others):
                    paths.file_at(str(absolute(file.name)))
            except DataError as error:
                raise DataError(f"the input has {error}") from None

    def _add_labels(self, table: pa.Table, files: Sequence[Input], normalizer: Normalizer) -> pa.Table:
        if not self.labels:
            return table
        names = pa.array([file.label for file in files])
        if self.options.rename.get(_LABEL, _LABEL) in normalizer.columns:  # its declaration says what they become
            return table.append_column(_LABEL, names)
        numbers = pc.index_in(names, pa.array(self.labels)).cast(pa.int64())
        feature = {"dtype": {"class_label": {"names": list(self.labels)}}}
        return table.append_column(with_feature(pa.field(_LABEL, pa.int64()), feature), numbers)

    def _rename(self, table: pa.Table) -> pa.Table:
        new_names = self.options.rename
        if absent := sorted(new_names.keys() - set(table.column_names)):
            raise DataError(
                f"there is no column {absent[0]!r} to rename. The columns are {list_some(table.column_names)}."
            )
        fields = [field.with_name(new_names.get(field.name, field.name)) for field in table.schema]
        return pa.Table.from_arrays(table.columns, schema=pa.schema(fields))


class _Metadata:
    """The rows of a folder's metadata files. Each names one file, and each file must be named once."""

    def __init__(self, source: MediaSource, columns: Mapping[str, Column], credentials: Credentials) -> None:
        formats = {format_of(file.path) or "csv" for file in source.metadata}
        if len(formats) > 1:
            raise DataError(f"{list_some([file.name for file in source.metadata])}: keep one format of metadata.")
        old_names = {new: old for old, new in source.options.rename.items()}
        declared = {old_names.get(name, name): column for name, column in columns.items()}
        declared[_FILE_NAME] = Column(dtype="string")
        reader = FileReader(formats.pop(), source.options.model_copy(update={"rename": {}}), declared, Spool(0))
        files = [input_file(planned.model_copy(update={"keys": {}}), credentials) for planned in source.metadata]
        schema = reader.infer(files)

        tables, named = [], []
        self._paths: list[MediaPaths] = []  # of each row's own cells
        for planned, file in zip(source.metadata, files, strict=True):
            for batch in reader.read(file, schema):
                for table in tables_of(batch, declared):
                    if _FILE_NAME not in table.column_names or table[_FILE_NAME].null_count:
                        raise DataError(
                            f"{file.name}: each row needs a `{_FILE_NAME}`, the path of its file from there."
                        )
                    folder = posixpath.dirname(file.name)
                    named += [_normal(f"{folder}/{name}") for name in table[_FILE_NAME].to_pylist()]
                    self._paths += [media_paths(planned, source.options)] * len(table)
                    tables.append(table.drop_columns(_FILE_NAME))
        self._rows = {name: row for row, name in enumerate(named)}
        self._check(named, {_normal(file.name) for file in source.files}, source.is_partial)
        self._table = pa.concat_tables(tables, promote_options="default")

    def paths_of(self, file: Input) -> MediaPaths:
        return self._paths[self._rows[_normal(file.name)]]

    def join(self, table: pa.Table, files: Sequence[Input]) -> pa.Table:
        if not self._table.num_columns:
            return table
        rows = take_rows(self._table, [self._rows[_normal(file.name)] for file in files])
        return pa.Table.from_arrays([*table.columns, *rows.columns], schema=pa.schema([*table.schema, *rows.schema]))

    def _check(self, named: list[str], present: set[str], is_partial: bool) -> None:
        faults = {
            "names {} more than once": [name for row, name in enumerate(named) if self._rows[name] != row],
            "names {}, which is not among the files": [
                name for name in named if name not in present and not is_partial
            ],
            "has no row for {}": sorted(present - self._rows.keys()),
        }
        for fault, names in faults.items():
            if names:
                raise DataError(
                    f"the folder's metadata {fault.format(list_some(names, 3))}. Correct the one or the other."
                )


def _normal(name: str) -> str:
    return posixpath.normpath(name.replace("\\", "/"))


def _content(file: Input, credentials: Credentials) -> bytes:
    with input_file(file, credentials).open() as stream:
        return stream.read()


def _batches(files: Sequence[Input]) -> Iterator[list[Input]]:
    batch: list[Input] = []
    size = 0
    for file in files:
        if batch and (size + file.size > _BATCH_BYTES or len(batch) >= _BATCH_FILES):
            yield batch
            batch, size = [], 0
        batch.append(file)
        size += file.size
    yield batch
