"""Rows from input files."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, Self

import pyarrow as pa
from pydantic import Field

from shardmill.arrow import schemas
from shardmill.arrow.digests import Digest
from shardmill.convert.normalizer import Shaper, unrounded
from shardmill.inputs.discovery import Input, input_file
from shardmill.inputs.parsing import FileReader, InputFile
from shardmill.inputs.spool import Spool, spool_size
from shardmill.metadata.manifest import Loss
from shardmill.names import short_hash
from shardmill.runtime.progress import Listener, Progress
from shardmill.sources.file_groups import FileGroups, grouped
from shardmill.sources.own_inputs import inherited_losses
from shardmill.sources.source import ChunkReader, Tables, Worker
from shardmill.spec import ReadOptions, Settings
from shardmill.spec.keys import Format

log = logging.getLogger(__name__)


class FileSource(FileGroups):
    """Files of one format, whose rows are stored as they are."""

    columns_may_differ: ClassVar[bool] = True

    kind: Literal["files"] = "files"
    format: Format
    options: ReadOptions
    connection: str | None = None
    common_schema: str | None = None  # of all the files together, where they were surveyed beforehand
    inherited_losses: dict[str, Loss] = {}
    spool: Any = Field(None, exclude=True)  # that a survey has filled, which only the planning process has

    @classmethod
    def of(
        cls,
        kind: Format,
        inputs: Sequence[Input],
        shard_size: int,
        options: ReadOptions,
        worker: Worker,
        connection: str | None = None,
        survey: "FileSurvey | None" = None,
    ) -> Self:
        losses = inherited_losses(inputs, worker.connect, connection)
        return cls(
            format=kind,
            options=options,
            groups=grouped(inputs, shard_size),
            shard_size=shard_size,
            connection=connection,
            common_schema=survey.common_schema if survey else None,
            spool=survey.spool if survey else None,
            inherited_losses={options.rename.get(name, name): loss for name, loss in losses.items()},
        )

    @property
    def basis(self) -> Mapping[str, str] | None:
        options = self.options.model_dump(exclude_defaults=True)
        losses = {name: loss.model_dump() for name, loss in self.inherited_losses.items()}
        return {"reading": short_hash(self.format, options, self.common_schema, losses)}

    def open(self, partition: str, worker: Worker) -> ChunkReader:
        credentials = worker.connect(self.connection)

        def read(chunk: int, shaper: Shaper) -> Tables:
            spool = self.spool or Spool(spool_size(self.shard_size))
            reader = FileReader(self.format, self.options, shaper.columns, spool, shaper.dataset_schema)
            files = [input_file(planned, credentials) for planned in self.groups[chunk]]
            if self.common_schema is None:
                schema = reader.infer(files)
            else:
                schema = schemas.load(self.common_schema)
                if not reader.infers:
                    shaper.schema = schema
            for planned, file in zip(self.groups[chunk], files, strict=True):
                for table in _tables(reader, file, schema, shaper):
                    yield planned.split, table
            return {}

        return read


@dataclass(frozen=True)
class FileSurvey:
    """What reading all the files has shown."""

    common_schema: str | None  # to read them with
    shaped_schema: pa.Schema | None  # that they will be stored in
    digests: list[tuple[Input, str]]  # of the values in each file that has rows
    spool: Spool


def survey_files(
    inputs: Sequence[Input],
    kind: Format,
    options: ReadOptions,
    settings: Settings,
    dataset_schema: pa.Schema | None,
    progress: Listener,
) -> FileSurvey:
    """Read everything before anything is sent. That finds a bad row early, and gives all shards one schema."""
    spool = Spool(spool_size(settings.shard_size))
    reader = FileReader(kind, options, settings.columns, spool, dataset_schema)
    shaper = Shaper(unrounded(settings.columns), True, dataset_schema)
    files = [input_file(planned, {}) for planned in inputs]
    inferred = reader.infer(files)
    digests = []
    for number, (planned, file) in enumerate(zip(inputs, files, strict=True), 1):
        progress(Progress(f"Reading file {number} of {len(files)}: {file.name}", number - 1, len(files)))
        digest = Digest()
        for table in _tables(reader, file, inferred, shaper):
            digest.update(table)
        if digest.rows:
            digests.append((planned, digest.name()))
    shaper.finish("the input")
    schema = shaper.schema if inferred is None else inferred
    return FileSurvey(None if schema is None else schemas.dump(schema), shaper.schema, digests, spool)


def _tables(reader: FileReader, file: InputFile, schema: pa.Schema | None, shaper: Shaper) -> Iterator[pa.Table]:
    is_empty = True
    for table in shaper.shape(reader.read(file, schema), file.name, file.folder, copy=False):
        is_empty = False
        yield table
    if is_empty:
        log.warning("%s holds no rows.", file.name)
