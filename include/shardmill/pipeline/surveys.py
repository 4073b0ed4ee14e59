"""What `push` was given, and a first reading of it that names its rows."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from shardmill.errors import SpecError
from shardmill.names import APPENDED, short_hash
from shardmill.pipeline.generate import chunk_content
from shardmill.pipeline.policies import WriteSplits
from shardmill.progress import Listener
from shardmill.sources.corrections import Corrections
from shardmill.sources.file_source import FileSource, survey_files
from shardmill.sources.inputs import chunked, list_inputs, with_splits
from shardmill.sources.memory import MemorySource, Survey, batches_of, can_be_read_twice
from shardmill.spec import ReadOptions, Settings, validated


@dataclass(frozen=True)
class Surveyed:
    """Rows that are ready to be planned."""

    source: FileSource | MemorySource
    digests: dict[str, dict[str, str]]  # by split and name, of the values in each input; empty if they are unknown
    schema: pa.Schema | None = None
    may_be_empty: bool = False  # the format is well formed even without rows, so that is no sign of a fault

    def partition_name(self) -> str:
        return APPENDED + short_hash({split: list(inputs.values()) for split, inputs in self.digests.items()})

    def policy(self, settings: Settings, replace: bool, appends: bool, force: bool) -> WriteSplits:
        """Return the policy that knows these rows again, whether they came as a file, as batches or from a run."""
        rounding = {name: column.keep_bits for name, column in settings.columns.items() if column.keep_bits}

        def marks(digest: str) -> tuple[str, ...]:
            as_one_chunk = short_hash([chunk_content(digest, self.schema, None)])
            return digest, short_hash([digest], {}), short_hash([digest], rounding), as_one_chunk

        return WriteSplits(
            replace=replace,
            appends=appends,
            may_double=force,
            contents={split: short_hash(list(inputs.values()), rounding) for split, inputs in self.digests.items()},
            inputs={
                split: {name: marks(digest) for name, digest in inputs.items()}
                for split, inputs in self.digests.items()
            },
            records_inputs=isinstance(self.source, FileSource) or bool(rounding),
        )


class GivenBatches:
    def __init__(self, batches: Iterable[Any], settings: Settings) -> None:
        self._batches = batches
        self._settings = settings

    def survey(self, corrections: Corrections, progress: Listener) -> Surveyed:
        if not can_be_read_twice(self._batches):
            return Surveyed(MemorySource(batches=self._batches), {})
        survey = Survey(self._settings.columns, self._settings.allow_new_columns, corrections)
        for batch in self._batches:
            survey.add(batch)
        digest = survey.digest.name()
        (split,) = self._settings.splits
        source = MemorySource(batches=self._batches, digest=digest, rows=survey.digest.rows)
        return Surveyed(source, {split: {"the data": digest}} if source.rows else {}, survey.shaper.schema)


class GivenFiles:
    def __init__(self, patterns: list[str], options: ReadOptions, settings: Settings, split: str | None) -> None:
        self._options = options
        self._settings = settings
        self._format, inputs = list_inputs(patterns, options.format, {})
        self._inputs = with_splits(inputs, [split] if split else None)

    def survey(self, corrections: Corrections, progress: Listener) -> Surveyed:
        survey = survey_files(
            self._inputs, self._format, self._options, self._settings.columns, {}, corrections, progress
        )
        (default_split,) = self._settings.splits
        files: dict[str, dict[str, str]] = {}
        for file, digest in survey.digests:
            files.setdefault(file.split or default_split, {})[file.name] = digest
        source = FileSource(
            format=self._format,
            options=self._options,
            groups=chunked(self._inputs, self._settings.shard_size),
            common_schema=survey.common_schema,
        )
        return Surveyed(source, files, survey.shaped_schema, may_be_empty=self._format in ("parquet", "arrow"))


def given_rows(
    data: Any, read_options: Mapping[str, Any] | None, settings: Settings, split: str | None, partition: str | None
) -> GivenBatches | GivenFiles:
    """Tell files from batches, and refuse what cannot be pushed before any destination is touched."""
    items = data if isinstance(data, list | tuple) else [data]
    if items and all(isinstance(item, str | os.PathLike) for item in items):
        options = validated(ReadOptions, dict(read_options or {}), "push")
        return GivenFiles([os.fspath(item) for item in items], options, settings, split)
    if read_options:
        raise SpecError("`read_options` are for files, but push was given batches.")
    batches = batches_of(data)
    if partition is None and not can_be_read_twice(batches):
        raise SpecError(
            "these rows can be read only once, so the partition cannot be named after them. Pass `partition`."
        )
    return GivenBatches(batches, settings)
