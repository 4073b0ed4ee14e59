"""Rows from input files, in groups of files that each make a chunk."""

from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import Any, ClassVar, Literal, NamedTuple, Self

import pyarrow as pa
from pydantic import Field

from shardmill.arrow import schemas
from shardmill.arrow.digests import Digest
from shardmill.convert.normalizer import Normalizer, without_rounding
from shardmill.errors import DataError, InputUnavailableError
from shardmill.inputs.discovery import Input
from shardmill.inputs.file_names import own_shard_path
from shardmill.inputs.open_files import InputOpener
from shardmill.inputs.parsing import FileReader, known_types, media_paths
from shardmill.inputs.spool import Spool, spool_size
from shardmill.locations import Connect, Location
from shardmill.metadata import paths
from shardmill.metadata.ledger import input_key, pack_keys
from shardmill.metadata.manifest import Loss
from shardmill.metadata.records import Record
from shardmill.names import MAX_SHARDS, short_hash
from shardmill.repo import open_destination
from shardmill.repo.snapshot import Snapshot
from shardmill.runtime.caching import cached_property
from shardmill.runtime.progress import Listener, Progress
from shardmill.runtime.units import list_some
from shardmill.sources.file_tables import FileRows, file_tables
from shardmill.sources.source import ChunkReader, Finished, Report, Tables, Worker, regroup
from shardmill.spec import Column, DestinationSettings, ReadOptions, Settings
from shardmill.storage.local_files import absolute

_SHARDS_A_CHUNK = 8  # in input bytes; every chunk ends in one shard that is not full


class FileGroups(Record):
    """Files as they were listed, by the number of their chunk."""

    groups: dict[int, tuple[Input, ...]]
    shard_size: int
    options: ReadOptions
    connection: str | None = None

    @property
    def chunks(self) -> Sequence[int]:
        return list(self.groups)

    @property
    def files(self) -> list[Input]:
        return [file for group in self.groups.values() for file in group]

    @cached_property
    def roots(self) -> Sequence[Path]:
        local = {(file.root_number, file.root) for file in self.files if file.stamp}
        named = [absolute(self.options.media_root)] if self.options.media_root else []
        return [*(Path(root) for _, root in sorted(local)), *named]

    def inputs(self, chunk: int) -> str:
        return pack_keys(map(file_key, self.groups[chunk]))

    def names(self, chunk: int) -> Mapping[int, str]:
        return {file_key(file): file.name for file in self.groups[chunk]}

    def weight(self, chunk: int) -> int:
        return sum(file.size for file in self.groups[chunk])

    def regroup_around(self, finished: Finished) -> Self:
        files = {file_key(file): file for file in self.files}
        groups = regroup(files, finished, partial(_by_size, shard_size=self.shard_size))
        return self.model_copy(update={"groups": groups})


def file_key(file: Input) -> int:
    """A repo's revision is left out, since it changes with every other file too."""
    return input_key(repr((file.known_as, file.size, file.version, file.split, file.keys, file.label)))


def group_files(files: Sequence[Input], shard_size: int) -> dict[int, tuple[Input, ...]]:
    return dict(enumerate(map(tuple, _by_size(files, shard_size))))


def _by_size(files: Sequence[Input], shard_size: int) -> Iterator[list[Input]]:
    target = max(_SHARDS_A_CHUNK * shard_size, 2 * sum(file.size for file in files) // MAX_SHARDS)
    group: list[Input] = []
    size = 0
    for file in files:
        group.append(file)
        size += file.size
        if size >= target:
            yield group
            group, size = [], 0
    if group:
        yield group


class FileSource(FileGroups):
    """Files of one format, whose rows are stored as they are."""

    columns_may_differ: ClassVar[bool] = True

    kind: Literal["files"] = "files"
    format: str
    common_schema: str | None = None  # of all the files together, where they were fingerprinted beforehand
    inherited_losses: dict[str, Loss] = {}
    spool: Any = Field(None, exclude=True)  # filled while they were fingerprinted, and only in the planning process

    @classmethod
    def of(
        cls,
        kind: str,
        inputs: Sequence[Input],
        shard_size: int,
        options: ReadOptions,
        worker: Worker,
        connection: str | None = None,
        fingerprint: "FilesFingerprint | None" = None,
    ) -> Self:
        losses = inherited_losses(inputs, worker.connect, connection)
        return cls(
            format=kind,
            options=options,
            groups=group_files(inputs, shard_size),
            shard_size=shard_size,
            connection=connection,
            common_schema=fingerprint.common_schema if fingerprint else None,
            spool=fingerprint.spool if fingerprint else None,
            inherited_losses={new: loss for name, loss in losses.items() if (new := options.new_name(name))},
        )

    @property
    def basis(self) -> Mapping[str, str] | None:
        losses = {name: loss.model_dump() for name, loss in self.inherited_losses.items()}
        return {"reading": short_hash(self.format, self.options.as_basis(), self.common_schema, losses)}

    @contextmanager
    def open(self, partition: str, worker: Worker) -> Iterator[ChunkReader]:
        credentials = worker.connect(self.connection)

        def read(chunk: int, normalizer: Normalizer, report: Report) -> Tables:
            spool = self.spool or Spool(spool_size(self.shard_size))
            reader = FileReader(
                self.format, self.options, normalizer.columns, spool, known_types(normalizer.dataset_schema)
            )
            inputs: Sequence[Input] = self.groups[chunk]
            opener = InputOpener(inputs, credentials, spool)
            if report.may_skip:
                for file in inputs:
                    if fault := self._fault_of(file, opener, normalizer.columns, normalizer.dataset_schema):
                        report.skip(file_key(file), file.name, fault)
                inputs = [file for file in inputs if file_key(file) not in report.skipped]
            with_rows: set[int] = set()
            if self.common_schema is None:
                schema = reader.infer(list(map(opener.file, inputs)))
            else:
                schema = schemas.load(self.common_schema)
                if not reader.infers:
                    normalizer.schema = schema
            for table, owners in file_tables(inputs, opener, reader, schema, normalizer):
                with_rows.update(owner.number for owner in owners)
                yield owners[0].file.split, table
            report.without_rows += [file_key(file) for number, file in enumerate(inputs) if number not in with_rows]

        yield read

    def _fault_of(
        self, file: Input, opener: InputOpener, columns: Mapping[str, Column], known: pa.Schema | None
    ) -> str | None:
        """A file is skipped whole, so it is read to its end before any of its rows are used."""
        try:
            self._try_alone(file, opener, columns, known)
        except InputUnavailableError:
            raise
        except DataError as error:
            return error.finding
        return None

    def _try_alone(
        self, file: Input, opener: InputOpener, columns: Mapping[str, Column], known: pa.Schema | None
    ) -> None:
        if not file.size:
            raise DataError("it is an empty file.")
        reader = FileReader(self.format, self.options, columns, Spool(spool_size(self.shard_size)), known_types(known))
        normalizer = Normalizer(without_rounding(columns), True, known)
        schema = reader.infer([opener.file(file)])
        paths_of_media = media_paths(file, self.options)
        deque(normalizer.normalize(reader.read(opener.file(file), schema), file.name, paths_of_media), 0)
        found = normalizer.schema or schema or pa.schema([])
        names = {self.options.rename.get(name, name) for name in found.names} | set(found.names)
        if known and names and (names - file.keys.keys()).isdisjoint(known.names):
            raise DataError("it has no column in common with the dataset.")

    @property
    def is_untyped(self) -> bool:
        """Whether the files state no types, so that their values decide those that are not known."""
        return FileReader(self.format, self.options, {}, Spool(0)).infers

    def infer(
        self,
        chunks: Sequence[int],
        columns: Mapping[str, Column],
        known: pa.Schema | None,
        worker: Worker,
        may_skip: bool,
    ) -> pa.Schema:
        """Parse the files of some chunks, and return the types that hold all their undeclared columns."""
        inputs = [file for chunk in chunks for file in self.groups[chunk]]
        opener = InputOpener(inputs, worker.connect(self.connection), Spool(0))
        if may_skip:  # those that fail are left for their chunks to skip
            inputs = [file for file in inputs if self._fault_of(file, opener, columns, known) is None]
        reader = FileReader(self.format, self.options, columns, Spool(0), known_types(known))
        return reader.stored_schema(map(opener.file, inputs))


class FileDigest(NamedTuple):
    file: Input
    rows: int
    digest: str  # of its values
    beginnings: list[str]  # digests of its first rows, up to each count that was asked for


@dataclass(frozen=True)
class FilesFingerprint:
    """What reading all the files has shown."""

    common_schema: str | None  # to read them with
    shaped_schema: pa.Schema | None  # that they will be stored in
    digests: list[FileDigest]  # of each file that has rows
    spool: Spool


def fingerprint_files(
    inputs: Sequence[Input],
    kind: str,
    options: ReadOptions,
    settings: Settings,
    dataset_schema: pa.Schema | None,
    earlier_rows: Callable[[Input], Sequence[int]],
    progress: Listener,
) -> FilesFingerprint:
    """Read everything before anything is sent. That finds a bad row early, and gives all shards one schema.

    `earlier_rows` gives, in order, the numbers of rows with which a file's name has been pushed before.
    """
    spool = Spool(spool_size(settings.shard_size))
    reader = FileReader(kind, options, settings.columns, spool, known_types(dataset_schema))
    normalizer = Normalizer(without_rounding(settings.columns), True, dataset_schema)
    opener = InputOpener(inputs, {}, spool)
    inferred = reader.infer(list(map(opener.file, inputs)))
    slices = _slices_by_file(file_tables(inputs, opener, reader, inferred, normalizer))
    digests = []
    for number, own in groupby(slices, itemgetter(0)):
        planned = inputs[number]
        progress(Progress(f"Reading file {number + 1} of {len(inputs)}: {planned.name}", number, len(inputs)))
        digest = _digest_file(planned, (table for _, table in own), earlier_rows(planned))
        if digest.rows:
            digests.append(digest)
    normalizer.finish("the input")
    schema = normalizer.schema if inferred is None else inferred
    return FilesFingerprint(None if schema is None else schemas.dump(schema), normalizer.schema, digests, spool)


def _slices_by_file(tables: Iterable[tuple[pa.Table, Sequence[FileRows]]]) -> Iterator[tuple[int, pa.Table]]:
    for table, owners in tables:
        start = 0
        for owner in owners:
            yield owner.number, table.slice(start, owner.rows)
            start += owner.rows


def _digest_file(file: Input, tables: Iterable[pa.Table], counts: Sequence[int]) -> FileDigest:
    digest, beginnings = Digest(), []
    for table in tables:
        start = digest.rows
        for count in counts[bisect_right(counts, start) : bisect_right(counts, start + len(table))]:
            digest.update(table.slice(digest.rows - start, count - digest.rows))
            beginnings.append(digest.name())
        digest.update(table.slice(digest.rows - start))
    return FileDigest(file, digest.rows, digest.name(), beginnings)


def inherited_losses(files: Sequence[Input], connect: Connect, connection: str | None) -> dict[str, Loss]:
    """Return what rounding has already cost each column. Refuse shards that their dataset does not hold just so."""
    by_dataset: dict[str, set[str]] = {}
    for file in files:
        if own_shard_path(file.name) and file.name.split("/")[-4] == paths.DATA:
            root = file.name.rsplit("/", 4)[0]
            by_dataset.setdefault(root, set()).add(file.name.removeprefix(f"{root}/"))
    losses: dict[str, Loss] = {}
    for root, shards in by_dataset.items():
        if not Location.parse(root).can_hold_dataset:
            continue
        snapshot = open_destination(
            DestinationSettings(url=root, connection=connection), connect
        ).snapshot_for_reading()
        if not snapshot.exists:
            continue
        partitions = set(map(paths.partition_of_shard, shards)) & snapshot.head.partitions.keys()
        _check_published(snapshot, shards, sorted(partitions))
        for partition in partitions:
            losses |= {
                name: loss | losses.get(name) for name, loss in snapshot.head.partitions[partition].losses.items()
            }
    return losses


def _check_published(snapshot: Snapshot, shards: set[str], partitions: Sequence[str]) -> None:
    published = {shard.path for manifest in snapshot.manifests(partitions) for shard in manifest.shards}
    if others := sorted(shards - published):
        raise DataError(
            f"{snapshot.location} has files that are no part of its current snapshot ({list_some(others, 3)}), as "
            "after a publish that was cut short. `shardmill verify` there says what to do."
        )
