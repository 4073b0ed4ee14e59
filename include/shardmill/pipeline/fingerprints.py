"""What `push` was given, and a first reading of it that names its rows."""

import os
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from shardmill.arrow.digests import Digest
from shardmill.convert.normalizer import Normalizer, without_rounding
from shardmill.errors import SpecError
from shardmill.input_formats import FORMATS
from shardmill.inputs.discovery import Input, list_inputs, with_splits
from shardmill.names import APPENDED, short_hash
from shardmill.pipeline.generate import chunk_content
from shardmill.pipeline.policies import WriteSplits
from shardmill.repo.snapshot import Snapshot
from shardmill.runtime.progress import Listener, Progress
from shardmill.sources.files import FileSource, fingerprint_files
from shardmill.sources.media_folders import MediaSource
from shardmill.sources.memory import Fingerprint, MemorySource, batches_of, can_be_read_twice
from shardmill.sources.source import Worker
from shardmill.spec import ReadOptions, Settings, validate

_SAMPLES = 16  # of the media files in a split; a later push that has any of them is refused


@dataclass(frozen=True)
class Fingerprinted:
    """Rows that are ready to be planned."""

    source: FileSource | MediaSource | MemorySource
    digests: dict[str, dict[str, str]]  # by split and name, of the values in each input; empty if they are unknown
    schema: pa.Schema | None = None
    may_be_empty: bool = False  # the format is well formed even without rows, so that is no sign of a fault
    samples: dict[str, tuple[str, ...]] = field(default_factory=dict)  # as in `WriteSplits`
    repeats: dict[str, tuple[str, ...]] = field(default_factory=dict)  # as in `WriteSplits`

    def partition_name(self) -> str:
        return APPENDED + short_hash({split: list(inputs.values()) for split, inputs in self.digests.items()})

    def marks(self, digest: str, settings: Settings) -> tuple[str, ...]:
        """Return all that an input with this digest may be known by in a head."""
        as_one_chunk = short_hash([chunk_content(digest, self.schema, None)])
        return digest, short_hash([digest], {}), short_hash([digest], _rounding(settings)), as_one_chunk

    def policy(self, settings: Settings, may_replace: bool, appends: bool, force: bool) -> WriteSplits:
        """Return the policy that knows these rows again, whether they came as a file, as batches or from a run."""
        rounding = _rounding(settings)
        return WriteSplits(
            replace=may_replace,
            appends=appends,
            may_double=force,
            contents={split: short_hash(list(inputs.values()), rounding) for split, inputs in self.digests.items()},
            inputs={
                split: {name: self.marks(digest, settings) for name, digest in inputs.items()}
                for split, inputs in self.digests.items()
            },
            records_inputs=not isinstance(self.source, MemorySource) or bool(rounding),
            samples=self.samples,
            repeats=self.repeats,
        )


class Given(ABC):
    """The rows that `push` was given."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        (self._default_split,) = settings.splits

    @abstractmethod
    def fingerprint(self, snapshots: Sequence[Snapshot], partition: str | None, progress: Listener) -> Fingerprinted:
        """Read the rows for a partition of the dataset that these snapshots show, the primary's first."""


class GivenBatches(Given):
    def __init__(self, batches: Iterable[Any], settings: Settings) -> None:
        super().__init__(settings)
        self._batches = batches

    def fingerprint(self, snapshots: Sequence[Snapshot], partition: str | None, progress: Listener) -> Fingerprinted:
        if not can_be_read_twice(self._batches):
            return Fingerprinted(MemorySource(batches=self._batches), {})
        fingerprint = Fingerprint(
            self._settings.columns, self._settings.allow_new_columns, _dataset_schema(snapshots, partition)
        )
        for batch in self._batches:
            fingerprint.add(batch)
        digest = fingerprint.digest.name()
        source = MemorySource(batches=self._batches, digest=digest, rows=fingerprint.digest.rows)
        return Fingerprinted(
            source, {self._default_split: {"the data": digest}} if source.rows else {}, fingerprint.normalizer.schema
        )


class GivenFiles(Given):
    def __init__(self, kind: str, inputs: list[Input], options: ReadOptions, settings: Settings) -> None:
        super().__init__(settings)
        self._format = kind
        self._inputs = inputs
        self._options = options

    def fingerprint(self, snapshots: Sequence[Snapshot], partition: str | None, progress: Listener) -> Fingerprinted:
        kind, inputs, options, settings = self._format, self._inputs, self._options, self._settings
        fingerprint = fingerprint_files(
            inputs, kind, options, settings, _dataset_schema(snapshots, partition), progress
        )
        digests: dict[str, dict[str, str]] = {}
        for file, digest in fingerprint.digests:
            digests.setdefault(file.split or self._default_split, {})[file.name] = digest
        source = FileSource.of(kind, inputs, settings.shard_size, options, Worker(), None, fingerprint)
        return Fingerprinted(source, digests, fingerprint.shaped_schema, may_be_empty=FORMATS[kind].may_be_empty)


class GivenMedia(Given):
    """Each split counts as one input, since a digest for every file would swell the head. A few are kept as samples."""

    def __init__(self, source: MediaSource, settings: Settings) -> None:
        super().__init__(settings)
        self._source = source

    def fingerprint(self, snapshots: Sequence[Snapshot], partition: str | None, progress: Listener) -> Fingerprinted:
        source = self._source
        normalizer = Normalizer(without_rounding(self._settings.columns), False, _dataset_schema(snapshots, partition))
        read = source.open("", Worker())
        digests: dict[str, Digest] = defaultdict(Digest)
        files: dict[str, set[str]] = defaultdict(set)  # the digest of each
        total = len(source.files)
        for chunk in source.chunks:
            for own_split, table in read(chunk, normalizer):
                split = own_split or self._default_split
                digests[split].update(table)
                files[split].update(map(xxhash.xxh3_128_hexdigest, pc.struct_field(table[0], "bytes").to_pylist()))
                done = sum(digest.rows for digest in digests.values())
                progress(Progress(f"Reading file {done} of {total}.", done, total))
        normalizer.finish("the input")
        recorded = {mark for snapshot in snapshots for _, mark in snapshot.head.holders()}
        return Fingerprinted(
            source,
            {
                split: {f"the {source.column} files of split {split}": digest.name()}
                for split, digest in digests.items()
            },
            normalizer.schema,
            samples={split: tuple(sorted(found)[:_SAMPLES]) for split, found in files.items()},
            repeats={split: tuple(sorted(found & recorded)) for split, found in files.items()},
        )


def _dataset_schema(snapshots: Sequence[Snapshot], partition: str | None) -> pa.Schema | None:
    """Return the columns of the primary's other partitions."""
    return snapshots[0].head.schema_without({partition or ""})


def _rounding(settings: Settings) -> dict[str, int]:
    return {name: column.keep_bits for name, column in settings.columns.items() if column.keep_bits}


def given_rows(
    data: Any, read_options: Mapping[str, Any] | None, settings: Settings, split: str | None, partition: str | None
) -> Given:
    """Tell files from batches, and refuse what cannot be pushed before any destination is touched."""
    items = data if isinstance(data, list | tuple) else [data]
    if items and all(isinstance(item, str | os.PathLike) for item in items):
        options = validate(ReadOptions, dict(read_options or {}), "push")
        kind, inputs = list_inputs([os.fspath(item) for item in items], options, {})
        inputs = with_splits(inputs, [split] if split else None)
        if media := FORMATS[kind].media:
            return GivenMedia(MediaSource.of(media, inputs, settings.shard_size, options), settings)
        return GivenFiles(kind, inputs, options, settings)
    if read_options:
        raise SpecError("`read_options` are for files, but push was given batches.")
    batches = batches_of(data)
    if partition is None and not can_be_read_twice(batches):
        raise SpecError(
            "these rows can be read only once, so the partition cannot be named after them. Pass `partition`."
        )
    return GivenBatches(batches, settings)
