"""What `push` was given, and a first reading of it that names its rows."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from shardmill.errors import SpecError
from shardmill.progress import Listener
from shardmill.sources.file_source import FileSource, survey_files
from shardmill.sources.inputs import chunked, list_inputs, with_splits
from shardmill.sources.memory import MemorySource, Survey, batches_of, can_be_read_twice
from shardmill.spec import ReadOptions, Settings, validated


@dataclass(frozen=True)
class Surveyed:
    """Rows that are ready to be planned."""

    source: FileSource | MemorySource
    digests: dict[str, list[str]]  # by split, of the values in each file or in all the batches; empty if unknown
    files: dict[str, dict[str, str]] = field(default_factory=dict)  # the same by file name
    may_be_empty: bool = False  # the format is well formed even without rows, so that is no sign of a fault


class GivenBatches:
    def __init__(self, batches: Iterable[Any], settings: Settings) -> None:
        self._batches = batches
        self._settings = settings

    def survey(self, progress: Listener) -> Surveyed:
        if not can_be_read_twice(self._batches):
            return Surveyed(MemorySource(batches=self._batches), {})
        survey = Survey(self._settings.columns, self._settings.allow_new_columns)
        for batch in self._batches:
            survey.add(batch)
        digest = survey.digest.name()
        (split,) = self._settings.splits
        return Surveyed(MemorySource(batches=self._batches, digest=digest, rows=survey.digest.rows), {split: [digest]})


class GivenFiles:
    def __init__(self, patterns: list[str], options: ReadOptions, settings: Settings, split: str | None) -> None:
        self._options = options
        self._settings = settings
        self._format, inputs = list_inputs(patterns, options.format, {})
        self._inputs = with_splits(inputs, [split] if split else None)

    def survey(self, progress: Listener) -> Surveyed:
        survey = survey_files(self._inputs, self._format, self._options, self._settings.columns, {}, progress)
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
        digests = {split: list(by_name.values()) for split, by_name in files.items()}
        return Surveyed(source, digests, files, may_be_empty=self._format in ("parquet", "arrow"))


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
