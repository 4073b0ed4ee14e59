"""Rows from a folder of images or audio: one for each file, labelled by its sub-folder or by a metadata file."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import groupby
from operator import attrgetter
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

import pyarrow as pa
import pyarrow.compute as pc
from pydantic import Field

from shardmill.arrow.values import as_array
from shardmill.convert.normalizer import Normalizer
from shardmill.errors import DataError
from shardmill.inputs.discovery import LABEL, Input
from shardmill.inputs.file_names import format_of, is_media_metadata
from shardmill.inputs.open_files import InputOpener
from shardmill.inputs.parsing import known_types, media_paths, typed_keys, with_keys, with_new_names
from shardmill.inputs.spool import Spool
from shardmill.locations import Credentials
from shardmill.metadata.features import MEDIA, with_feature
from shardmill.metadata.manifest import Loss
from shardmill.names import MAX_ROW_BYTES, short_hash
from shardmill.runtime.units import list_some
from shardmill.sources.files import FileGroups, file_key, group_files
from shardmill.sources.media_metadata import Embed, MediaMetadata, MediaRow, names_files
from shardmill.sources.source import ChunkReader, Report, Tables, Worker
from shardmill.spec import ReadOptions, Settings
from shardmill.storage.local_files import absolute

_BATCH_BYTES = 32_000_000
_BATCH_FILES = 4096
_SMALL_FILE = 16_000  # bytes


class MediaSource(FileGroups):
    """Images or recordings. Each makes a row or, with metadata, as many as start with it there."""

    columns_may_differ: ClassVar[bool] = False
    inherited_losses: ClassVar[Mapping[str, Loss]] = {}

    kind: Literal["media"] = "media"
    column: str  # image or audio
    metadata: tuple[Input, ...]  # the tables that describe the files
    labels: tuple[str, ...]  # the names of the sub-folders, if there is no metadata
    further_files: tuple[Input, ...] = ()  # that the metadata names after the first file of a row
    row_counts: dict[str, int] = {}  # of the files that start several rows, by name
    descriptions: dict[str, str] = Field({}, exclude=True)  # by name, a digest of what the metadata says of each
    spool: Any = Field(None, exclude=True)  # where a push keeps files from its first reading

    @classmethod
    def of(
        cls,
        column: str,
        inputs: Sequence[Input],
        settings: Settings,
        options: ReadOptions,
        credentials: Credentials,
        connection: str | None = None,
        is_drop_folder: bool = False,
    ) -> Self:
        """In a drop folder, the metadata may also name files that earlier nights took, and that have been deleted."""
        metadata = [file for file in inputs if is_media_metadata(file.path)]
        files = [file for file in inputs if not is_media_metadata(file.path)]
        if too_large := [file.name for file in files if file.size > MAX_ROW_BYTES]:
            raise DataError(f"{list_some(too_large, 3)}: more than 1 GB, which is the limit for a row.")
        further_files: list[Input] = []
        row_counts, descriptions = {}, {}
        if metadata:
            # Only the names of the files count here. The dataset's types are known once the rows are read.
            as_text = pa.string() if format_of(metadata[0].path) == "csv" else None
            described = MediaMetadata(
                metadata, files, column, options, settings.columns, credentials, lambda _: as_text
            )
            described.check(may_name_others=is_drop_folder)
            further_files, descriptions = described.further_files(), described.descriptions()
            files = [file for file in files if described.rows_of(file)]
            row_counts = {file.name: count for file in files if (count := len(described.rows_of(file))) > 1}
        return cls(
            column=column,
            groups=group_files(files, settings.shard_size),
            shard_size=settings.shard_size,
            metadata=tuple(metadata),
            labels=() if metadata else tuple(sorted({file.label for file in files if file.label})),
            further_files=tuple(further_files),
            row_counts=row_counts,
            descriptions=descriptions,
            options=options,
            connection=connection,
        )

    def with_only(self, files: Sequence[Input]) -> Self:
        """Return a source of some of the files, with the labels and the metadata of all."""
        return self.model_copy(update={"groups": group_files(files, self.shard_size)})

    def file_of_each_row(self) -> list[Input]:
        return [file for file in self.files for _ in range(self.row_counts.get(file.name, 1))]

    @property
    def basis(self) -> Mapping[str, str] | None:
        return {
            "reading": short_hash(self.column, self.options.as_basis()),
            "labels": short_hash(self.labels),
            "metadata": short_hash(list(map(file_key, (*self.metadata, *self.further_files)))),
        }

    @contextmanager
    def open(self, partition: str, worker: Worker) -> Iterator[ChunkReader]:
        credentials = worker.connect(self.connection)
        spool = self.spool or Spool(0)
        opener = InputOpener([*self.files, *self.further_files], credentials, spool)
        embed = partial(self._embed, opener=opener, spool=spool)
        described: list[MediaMetadata] = []  # read once, when a normalizer has said which columns are declared

        def read(chunk: int, normalizer: Normalizer, report: Report) -> Tables:
            known = known_types(normalizer.dataset_schema)
            if self.metadata and not described:
                files = [*self.files, *self.further_files]
                described.append(
                    MediaMetadata(
                        self.metadata, files, self.column, self.options, normalizer.columns, credentials, known
                    )
                )
            metadata = described[0] if described else None
            rows = (
                row
                for file in self.groups[chunk]
                for row in (metadata.rows_of(file) if metadata else [MediaRow([file])])
            )
            for (split, keys, paths), group in groupby(rows, lambda row: (row.first.split, row.first.keys, row.paths)):
                for batch in _batches(group):
                    table = metadata.table(batch, embed) if metadata else self._labelled(batch, embed, normalizer)
                    where = f"the files from {batch[0].first.name} on"
                    named = self._rename(with_keys(table, typed_keys(keys, self.options, known)), where)
                    for shaped in normalizer.normalize([named], where, paths):
                        yield split, shaped

        yield read

    def _embed(self, files: Sequence[Input], opener: InputOpener, spool: Spool) -> pa.StructArray:
        """Small local files are spooled together, since opening each again costs more than its bytes do."""
        key = f"media {short_hash([(file.root, file.path) for file in files])}"
        for kept in spool.tables(key) or ():
            return as_array(kept[0])
        local = [file for file in files if file.stamp]
        self._check_links(local)
        contents = pa.array(opener.contents(files), pa.binary())
        names = pa.array([file.path.rpartition("/")[2] for file in files], pa.string())
        media = pa.StructArray.from_arrays([contents, names], fields=list(MEDIA))
        if contents.nbytes < _SMALL_FILE * len(local):
            spool.keep(key, [pa.table({"media": media})])
        return media

    def _check_links(self, files: Sequence[Input]) -> None:
        """In a folder that is within reach, only a file that is a link itself can lead elsewhere."""
        for (_, folder), group in groupby(files, lambda file: (file.root, file.name.rpartition("/")[0])):
            first, *others = group
            paths = media_paths(first, self.options)
            is_within = paths.is_within_reach(Path(folder))
            try:
                for name in (file.name for file in (first, *others)):
                    if not is_within or os.path.islink(name):  # noqa: PTH114 (there may be millions)
                        paths.file_at(str(absolute(name)))
            except DataError as error:
                raise DataError(f"the input has {error}") from None

    def _labelled(self, rows: Sequence[MediaRow], embed: Embed, normalizer: Normalizer) -> pa.Table:
        field = with_feature(pa.field(self.column, MEDIA), {"dtype": self.column})
        table = pa.table([embed([row.first for row in rows])], pa.schema([field]))
        if not self.labels:
            return table
        names = pa.array([row.first.label for row in rows], pa.string())
        if self.options.rename.get(LABEL, LABEL) in normalizer.columns:  # its declaration says what they become
            return table.append_column(LABEL, names)
        numbers = pc.index_in(names, pa.array(self.labels)).cast(pa.int64())
        feature = {"dtype": {"class_label": {"names": list(self.labels)}}}
        return table.append_column(with_feature(pa.field(LABEL, pa.int64()), feature), numbers)

    def _rename(self, table: pa.Table, where: str) -> pa.Table:
        new_names = {old: new for old, new in self.options.rename.items() if not (self.metadata and names_files(new))}
        return with_new_names(table, self.options.drop, new_names, where)


def _batches(rows: Iterable[MediaRow]) -> Iterator[list[MediaRow]]:
    batch: list[MediaRow] = []
    size = 0
    for row in rows:
        row_size = sum(map(attrgetter("size"), row.files))
        if batch and (size + row_size > _BATCH_BYTES or len(batch) >= _BATCH_FILES):
            yield batch
            batch, size = [], 0
        batch.append(row)
        size += row_size
    yield batch
