"""The plan: the work of one run, frozen so that every worker and every retry does the same."""

import json
from collections.abc import Mapping
from typing import Annotated, Any

import pyarrow as pa
from pydantic import Field

from shardmill.metadata import paths
from shardmill.metadata.layout import MEDIA_FOLDERS
from shardmill.metadata.records import Record
from shardmill.names import short_hash
from shardmill.pipeline.policies import ReplacePartition, WritePolicy
from shardmill.sources.base import Source, Worker
from shardmill.sources.file_source import FileSource
from shardmill.sources.generators import GeneratorSource
from shardmill.sources.inputs import input_patterns, list_inputs, with_splits
from shardmill.sources.media_source import MediaSource
from shardmill.sources.memory import MemorySource
from shardmill.spec import ReadOptions, Settings, Spec
from shardmill.tables import schemas

_SHAPE_SHARDS = {
    "columns",
    "allow_new_columns",
    "splits",
    "split_by",
    "shard_size",
    "effort",
    "compatibility",
    "content_defined_chunking",
    "tokens",
}


class Job(Record):
    """What a user has asked for: these rows, stored so, in this partition."""

    partition: str
    settings: Settings
    source: Annotated[GeneratorSource | FileSource | MediaSource | MemorySource, Field(discriminator="kind")]
    policy: WritePolicy
    spec: str | None = None  # its name; a push has none
    spec_file: str | None = None  # for the commands that messages advise
    force: bool = False  # reuse neither receipts nor published shards
    limit: int | None = None  # makes it a trial of this many chunks
    max_tasks: int = 1

    @property
    def is_trial(self) -> bool:
        return self.limit is not None

    @property
    def chunks(self) -> int:
        return min(self.source.chunks, self.limit or self.source.chunks)

    def ranges(self) -> list[range]:
        """Divide the chunks among tasks."""
        tasks = min(self.max_tasks, self.chunks)
        return [range(self.chunks * task // tasks, self.chunks * (task + 1) // tasks) for task in range(tasks)]

    def run_name(self, attempt: str) -> str:
        """Return the name under which attempts share their work. Work that cannot be repeated gets one of its own."""
        source: Source = self.source
        chunks = [source.fingerprint(chunk) for chunk in range(self.chunks)]
        is_repeatable = not self.is_trial and None not in chunks
        settings = self.settings.model_dump(include=_SHAPE_SHARDS)
        fingerprint = short_hash(self.partition, settings, chunks, None if is_repeatable else attempt)
        return paths.run(self.partition, fingerprint)


class Plan(Job):
    """A job, with what was found at its destinations when one attempt at it began."""

    attempt: str
    run: str
    bases: dict[str, dict[str, str]]  # by location: the partition's contents by split
    base_state: str  # the id of the partition's state at the primary
    dataset_schemas: dict[str, str]  # by location: the schema of the other partitions, if they hold rows
    retired: tuple[str, ...]  # attempts whose receipts are not to be reused

    @property
    def primary_schema(self) -> pa.Schema | None:
        """The schema of the primary's other partitions, if they hold rows."""
        stored = self.dataset_schemas.get(next(iter(self.bases)))
        return None if stored is None else schemas.load(stored)

    def dump(self) -> bytes:
        """Defaults are written too: they include the `kind` by which a source and a policy are known again."""
        return json.dumps(self.model_dump(mode="json"), separators=(",", ":")).encode()


def spec_job(
    spec: Spec,
    partition: str,
    worker: Worker,
    *,
    params: Mapping[str, Any] | None = None,
    force: bool = False,
    limit: int | None = None,
    max_tasks: int = 1,
    spec_file: str | None = None,
) -> Job:
    """Return the work that a spec describes for one partition."""
    source: GeneratorSource | FileSource | MediaSource
    if spec.source.python:
        source = GeneratorSource.of(spec.source.python, spec.source.chunks, spec.source.params, params or {}, worker)
    else:
        source = _file_source(spec, partition, worker)
    return Job(
        partition=partition,
        settings=Settings.model_validate({key: getattr(spec, key) for key in Settings.model_fields}),
        source=source,
        policy=ReplacePartition(),
        spec=spec.name,
        spec_file=spec_file,
        force=force,
        limit=limit,
        max_tasks=max_tasks,
    )


def _file_source(spec: Spec, partition: str, worker: Worker) -> FileSource | MediaSource:
    connection = spec.source.connection
    options = ReadOptions.model_validate({key: getattr(spec.source, key) for key in ReadOptions.model_fields})
    kind, files = list_inputs(input_patterns(spec.source.files, partition), options, worker.connect(connection))
    files = with_splits(files, list(spec.splits) if "splits" in spec.model_fields_set else None)
    if kind in MEDIA_FOLDERS:
        return MediaSource.of(MEDIA_FOLDERS[kind], files, spec.shard_size, options, connection)
    return FileSource.of(kind, files, spec.shard_size, options, worker, connection)
