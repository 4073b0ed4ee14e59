"""What `push` was given, and a first reading of it that names its rows."""

import os
import posixpath
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from shardmill.arrow.digests import Digest
from shardmill.arrow.pandas_import import to_python
from shardmill.convert.normalizer import Normalizer, without_rounding
from shardmill.errors import DataError, SpecError
from shardmill.input_formats import FORMATS
from shardmill.inputs.arrivals import Arrival
from shardmill.inputs.discovery import Input, list_inputs
from shardmill.inputs.spool import Spool, spool_size
from shardmill.metadata.ledger import (
    LedgerPart,
    LedgerRow,
    Mark,
    content_key,
    has_any,
    input_key,
    picture_key,
    values_key,
)
from shardmill.names import APPENDED, short_hash
from shardmill.pipeline.tally import ColumnDescriptions, chunk_content, describe_columns
from shardmill.provenance.pushed_inputs import PushedInput
from shardmill.repo.ledgers import Ledger, Ledgers
from shardmill.repo.snapshot import Snapshot
from shardmill.runtime.progress import Listener, Progress
from shardmill.runtime.units import list_some
from shardmill.sources.files import FileSource, fingerprint_files
from shardmill.sources.media_folders import MediaSource
from shardmill.sources.memory import Fingerprint, MemorySource, batches_of, can_be_read_twice
from shardmill.sources.source import Report, Worker
from shardmill.spec import ReadOptions, Settings, validate
from shardmill.storage.local_files import version_of_bytes


@dataclass(frozen=True)
class Fingerprinted:
    """Rows that are ready to be planned."""

    source: FileSource | MediaSource | MemorySource
    digests: dict[str, list[str]] = field(default_factory=dict)  # by split, of each part's values, if known
    inputs: list[PushedInput] = field(default_factory=list)
    schema: pa.Schema | None = None
    may_be_empty: bool = False  # the format is well formed even without rows, so that is no sign of a fault

    def partition_name(self) -> str:
        return APPENDED + short_hash(self.digests)

    def contents(self, settings: Settings) -> dict[str, str]:
        return {split: short_hash(digests, _rounding(settings)) for split, digests in self.digests.items()}

    def ledger_parts(self, settings: Settings, is_forced: bool) -> dict[str, LedgerPart]:
        """Rows from memory need no part, unless they are rounded: the digest of their split is theirs."""
        if isinstance(self.source, MemorySource) and not _rounding(settings):
            return {}
        marks = Mark.PUSHED | (Mark.REPEATABLE if is_forced else 0)
        return {
            split: LedgerPart.of(one.id.marked(marks) for one in self.inputs if one.split == split)
            for split in self.digests
        }


class Given(ABC):
    """The rows that `push` was given."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        (self._default_split,) = settings.splits

    @abstractmethod
    def fingerprint(
        self, primary: Snapshot, index: Ledgers, partition: str | None, progress: Listener
    ) -> Fingerprinted:
        """Read the rows for a partition of the dataset at `primary`."""

    def _keys_of(self, digest: str, columns: ColumnDescriptions) -> set[int]:
        """Return the keys that rows have as a pushed input, as a rounded split, and as the one chunk of a run."""
        contents = short_hash([digest], _rounding(self._settings)), short_hash([chunk_content(digest, columns, None)])
        return {values_key(digest), *map(content_key, contents)}


class GivenBatches(Given):
    def __init__(self, batches: Iterable[Any], settings: Settings) -> None:
        super().__init__(settings)
        self._batches = batches

    def fingerprint(
        self, primary: Snapshot, index: Ledgers, partition: str | None, progress: Listener
    ) -> Fingerprinted:
        if not can_be_read_twice(self._batches):
            return Fingerprinted(MemorySource(batches=self._batches))
        fingerprint = Fingerprint(
            self._settings.columns, self._settings.allow_new_columns, _dataset_schema(primary, partition)
        )
        source = fingerprint.source(self._batches)
        digest = fingerprint.digest.name()
        if not source.rows:
            return Fingerprinted(source)
        same = self._keys_of(digest, describe_columns(fingerprint.normalizer.schema))
        pushed = PushedInput(
            "the data", self._default_split, LedgerRow(values=values_key(digest), id=values_key(digest)), same
        )
        return Fingerprinted(source, {self._default_split: [digest]}, [pushed], fingerprint.normalizer.schema)


class GivenFiles(Given):
    def __init__(self, kind: str, inputs: list[Input], options: ReadOptions, settings: Settings) -> None:
        super().__init__(settings)
        self._format = kind
        self._inputs = inputs
        self._options = options

    def fingerprint(
        self, primary: Snapshot, index: Ledgers, partition: str | None, progress: Listener
    ) -> Fingerprinted:
        kind, inputs, options, settings = self._format, self._inputs, self._options, self._settings
        earlier_rows: dict[int, set[int]] = defaultdict(set)
        others = [name for name in primary.head.partitions if name != partition]
        for held in index.find(primary, others, set(map(_name_key, inputs))):
            earlier_rows[held.input.place].add(held.input.rows)
        fingerprint = fingerprint_files(
            inputs,
            kind,
            options,
            settings,
            _dataset_schema(primary, partition),
            lambda file: sorted(earlier_rows[_name_key(file)]),
            progress,
        )

        if not fingerprint.digests and not FORMATS[kind].may_be_empty:
            raise DataError(f"{list_some([file.name for file in inputs], 3)}: no rows, so nothing was published.")
        digests: dict[str, list[str]] = {}
        pushed, columns = [], describe_columns(fingerprint.shaped_schema)
        arrivals = {file.name: Arrival.of_file(file, 0, is_table=True) for file in inputs}
        shorter = _shorter_versions(
            arrivals.values(), index.read(primary, {name: primary.head.state_of(name) for name in others})
        )
        for file, rows, digest, beginnings in fingerprint.digests:
            split = file.split or self._default_split
            digests.setdefault(split, []).append(digest)
            own = _row_of(arrivals[file.name])._replace(place=_name_key(file), values=values_key(digest), rows=rows)
            same = {own.id, *self._keys_of(digest, columns)}
            overlapping = {own.file, *map(values_key, beginnings), *shorter[file.name]}
            pushed.append(PushedInput(file.name, split, own, same, overlapping, is_table=True))
        source = FileSource.of(kind, inputs, settings.shard_size, options, Worker(), None, fingerprint)
        return Fingerprinted(source, digests, pushed, fingerprint.shaped_schema, FORMATS[kind].may_be_empty)


class GivenMedia(Given):
    """A file is known by its bytes together with its label or metadata."""

    def __init__(self, source: MediaSource, settings: Settings) -> None:
        super().__init__(settings)
        self._source = source

    def fingerprint(
        self, primary: Snapshot, index: Ledgers, partition: str | None, progress: Listener
    ) -> Fingerprinted:
        source = self._source.model_copy(update={"spool": Spool(spool_size(self._settings.shard_size))})
        normalizer = Normalizer(without_rounding(self._settings.columns), False, _dataset_schema(primary, partition))
        digests: dict[str, Digest] = defaultdict(Digest)
        files, ids = source.file_of_each_row(), []
        with source.open("", Worker()) as read:
            for own_split, table in chain.from_iterable(read(chunk, normalizer, Report()) for chunk in source.chunks):
                digests[own_split or self._default_split].update(table)
                ids += _media_ids(table)
                progress(Progress(f"Reading file {len(ids)} of {len(files)}.", len(ids), len(files)))
        normalizer.finish("the input")

        whole = {
            split: self._keys_of(digest.name(), describe_columns(normalizer.schema))
            for split, digest in digests.items()
        }
        pushed = []
        for file, found in zip(files, ids, strict=True):
            split = file.split or self._default_split
            described = Arrival.of_file(file, 0, False, source.descriptions.get(file.name, ""))
            own = _row_of(described)._replace(place=found.place, values=found.values)
            pushed.append(PushedInput(file.name, split, own, (own.values, *whole[split]), (own.place, own.file)))
        names = {split: [digest.name()] for split, digest in digests.items()}
        return Fingerprinted(source, names, pushed, normalizer.schema)


def _row_of(arrival: Arrival) -> LedgerRow:
    """Describe a file as a drop folder's night would. A remote one is not fetched once more for that."""
    if arrival.locate().stamp and not arrival.row.content:
        arrival.read({})
    return arrival.row._replace(id=arrival.natural_id())


def _shorter_versions(arrivals: Collection[Arrival], ledger: Ledger) -> dict[str, set[int]]:
    """Return, by a table's name, the ids of the runs' inputs that it begins with. A push's are known by values."""
    by_stem: dict[int, list[LedgerRow]] = defaultdict(list)
    of_runs = ~has_any(ledger.table, Mark.PUSHED | Mark.REPEATABLE | Mark.WITHOUT_ROWS)
    for held in ledger.held(of_runs & ledger.matching(name=(one.row.name for one in arrivals if one.may_grow))):
        by_stem[held.input.name].append(held.input)
    found = defaultdict(set)
    for one in arrivals:
        same_stem = by_stem[one.row.name]
        if shorter := [row for row in same_stem if row.size and (row.size < one.row.size or not one.row.content)]:
            one.read({}, {row.method for row in shorter}, {row.size for row in shorter})
            found[one.name] = {row.id for row in shorter if row.content in one.beginnings - one.contents}
    return found


def _media_ids(table: pa.Table) -> list[LedgerRow]:
    """A row is known by its first file, and its other cells."""
    is_list = pa.types.is_list(table[0].type)
    first_files = pc.list_element(table[0], 0) if is_list else table[0]
    versions = map(version_of_bytes, pc.struct_field(first_files, "bytes").to_pylist())
    other_cells = to_python(table.drop_columns([] if is_list else table.column_names[0])) or [{}] * len(table)
    return [
        LedgerRow(place=picture_key(version), values=values_key(short_hash(version, cells)))
        for version, cells in zip(versions, other_cells, strict=True)
    ]


def _name_key(file: Input) -> int:
    """A file that grows keeps its name, even if it is compressed later."""
    return input_key(f"name {posixpath.basename(file.path).partition('.')[0]}")


def _dataset_schema(primary: Snapshot, partition: str | None) -> pa.Schema | None:
    """Return the columns of the primary's other partitions."""
    return primary.head.schema_without({partition or ""})


def _rounding(settings: Settings) -> dict[str, object]:
    """Stored names depend on this form."""
    return {name: one.keep_bits or one.rounding for name, one in settings.columns.items() if one.rounding}


def given_rows(
    data: Any, read_options: Mapping[str, Any] | None, settings: Settings, split: str | None, partition: str | None
) -> Given:
    """Tell files from batches, and refuse what cannot be pushed before any destination is touched."""
    items = data if isinstance(data, list | tuple) else [data]
    if items and all(isinstance(item, str | os.PathLike) for item in items):
        options = validate(ReadOptions, dict(read_options or {}), "push")
        patterns = [os.fspath(item) for item in items]
        listing = list_inputs(patterns, options, {}, [split] if split else None, settings.columns)
        if media := FORMATS[listing.format].media:
            return GivenMedia(MediaSource.of(media, listing.files, settings, options, {}), settings)
        return GivenFiles(listing.format, listing.files, options, settings)
    if read_options:
        raise SpecError("`read_options` are for files, but push was given batches.")
    batches = batches_of(data)
    if partition is None and not can_be_read_twice(batches):
        raise SpecError(
            "these rows can be read only once, so the partition cannot be named after them. Pass `partition`."
        )
    return GivenBatches(batches, settings)
