"""The way of a row group, from a stored shard to the one that takes its place.

    fetch and decode ──> edit ──> encode ──> write ──> upload

The edit runs on the caller's thread, as a generator does. A column that it leaves alone goes through as bytes.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa

from shardmill.errors import CheckError
from shardmill.metadata import paths
from shardmill.metadata.manifest import ColumnStats, Dependencies, Loss, Part, Receipt, Replaced, Shard, merged_columns
from shardmill.metadata.profile import Profile
from shardmill.parquet.writing.cutting import GROUP_BYTES
from shardmill.parquet.writing.groups import CheckedColumn, CheckedGroup, encode_columns, join_columns
from shardmill.parquet.writing.shards import Encoded, OpenShard
from shardmill.repo.rewriting.old_groups import OldGroup, OldShard
from shardmill.repo.upload import ShardSink
from shardmill.runtime.cores import cores
from shardmill.runtime.stages import MOST_STEPS, Stages
from shardmill.runtime.threads import map_on_cores, ordered_map
from shardmill.runtime.units import counted
from shardmill.spec import Settings
from shardmill.storage.interface import Storage

DEFAULTS = Settings.model_construct(destinations={})
_PORTABLE = ("plain", "dictionary")
_FOOTERS_AT_ONCE = 8
_Fetched = tuple["Job", OldGroup, pa.Table]


class Job(NamedTuple):
    """One shard to rewrite."""

    number: int
    shard: Shard
    part: Part  # that has it


class NewGroup(NamedTuple):
    schema: pa.Schema
    rows: int
    made: pa.Table  # the columns that are to be encoded
    copied: Mapping[str, CheckedColumn] = {}
    row_sum: int | None = None  # that the former must decode to, if the edit has selected rows


@dataclass
class EditReport:
    """What an edit has done to one shard, as far as the new shard does not show it."""

    kept: dict[str, ColumnStats] = field(default_factory=dict)  # as in `Replaced`
    left_out: dict[str, int] = field(default_factory=dict)  # by rule
    removed_tokens: int | None = 0
    losses: dict[str, Loss] = field(default_factory=dict)
    depends_on: Dependencies | None = None


class GroupEdit(ABC):
    """What is to become of each row group."""

    unread: Collection[str] = ()  # the columns that it neither decodes nor copies

    def new_name(self, column: str) -> str | None:
        """Return the name under which a column keeps its values, if it does."""
        return column

    @abstractmethod
    def to_decode(self, schema: pa.Schema) -> list[str]:
        """Return the columns of a shard that `apply` will need of every group."""

    @abstractmethod
    def apply(self, job: Job, group: OldGroup, decoded: pa.Table, report: EditReport) -> Iterator[NewGroup]:
        """Yield what takes the place of a group. The groups of a shard come in their order."""


@dataclass
class _NewShard:
    job: Job
    report: EditReport = field(default_factory=EditReport)
    open: OpenShard | None = None


class Rewriter:
    """Makes one shard of each, or none if no row is left. The sink gets it, and then a receipt."""

    def __init__(
        self, edit: GroupEdit, settings: Settings | None, stages: Stages, folder: Path, sink: ShardSink
    ) -> None:
        self._edit, self._settings, self._stages, self._folder, self._sink = edit, settings, stages, folder, sink
        self._columns = stages.pool(cores(), "columns")
        self._writing = stages.add("write", MOST_STEPS, room=cores() * GROUP_BYTES)
        self._encoding = stages.add("encode", cores(), room=cores() * GROUP_BYTES)

    def rewrite(self, jobs: Iterable[Job], sources: Sequence[Storage]) -> None:
        """Return once the last group has been edited. The stages then drain."""
        with closing(self._fetch(jobs, sources)) as fetched:
            for job, groups in groupby(self._stages.timings.pulling(fetched, "reading"), itemgetter(0)):
                new = _NewShard(job)
                for _, group, decoded in groups:
                    self._edit_group(new, group, decoded)
                    self._stages.raise_any_failure()
                self._encoding.after(job.number, partial(self._close, new))

    def _fetch(self, jobs: Iterable[Job], sources: Sequence[Storage]) -> Generator[_Fetched, None, None]:
        def fetch(place: tuple[Job, OldShard, int]) -> _Fetched:
            job, shard, number = place
            group = shard.group(number, self._edit.unread)
            return job, group, group.decode(self._edit.to_decode(shard.schema))

        with closing(ordered_map(lambda job: (job, OldShard(job.shard, sources)), jobs, _FOOTERS_AT_ONCE)) as shards:
            places = ((job, shard, number) for job, shard in shards for number in range(len(job.shard.groups)))
            yield from map_on_cores(fetch, places)

    def _edit_group(self, new: _NewShard, group: OldGroup, decoded: pa.Table) -> None:
        sizes = {
            new_name: ColumnStats(raw=0, stored=group.stored_size(name), encodings=(), profile=Profile())
            for name in group.schema.names
            if (new_name := self._edit.new_name(name))
        }
        new.report.kept = merged_columns([new.report.kept, sizes])
        for edited in self._edit.apply(new.job, group, decoded, new.report):
            size = edited.made.nbytes + sum(column.stats.stored for column in edited.copied.values())
            self._encoding.put(new.job.number, partial(self._encode, new.job, edited), partial(self._write, new), size)

    def _encode(self, job: Job, group: NewGroup) -> CheckedGroup:
        given = group.made if group.row_sum is None else None
        made, row_sum = encode_columns(group.made, settings_like(job.part, self._settings), self._columns, given)
        if group.row_sum not in (None, row_sum):
            raise CheckError(f"{job.shard.path}: expected its other rows in the new shard. Nothing was changed.")
        return join_columns(group.schema, group.rows, made | dict(group.copied), row_sum)

    def _write(self, new: _NewShard, group: CheckedGroup) -> None:
        if new.open is None:
            path = new.job.shard.path
            split, partition = paths.split_of_shard(path), paths.partition_of_shard(path)
            place = split, partition, paths.chunk_of_shard(path), paths.number_of_shard(path)
            new.open = OpenShard(self._folder / f"{new.job.number}.shard", place, group.schema)
        write = partial(new.open.write, new.open.add(group), new.open.written)
        new.open.written = self._writing.put(new.job.number, write, lambda _: None, group.size)

    def _close(self, new: _NewShard) -> None:
        self._writing.put(new.job.number, lambda: new.open and new.open.finish(), partial(self._upload, new))

    def _upload(self, new: _NewShard, encoded: Encoded | None) -> None:
        receipt = _receipt_of(new.job, new.report, encoded)
        if encoded:
            self._sink.send(new.job.number, encoded.shard, encoded.file)
        self._sink.finish(receipt)


def settings_like(part: Part, given: Settings | None) -> Settings:
    """Without a spec, shards that any reader can open are replaced by such shards."""
    is_portable = all(name.startswith(_PORTABLE) for stats in part.columns.values() for name in stats.encodings)
    return given or DEFAULTS.model_copy(update={"compatibility": "portable" if is_portable else "standard"})


def _receipt_of(job: Job, report: EditReport, encoded: Encoded | None) -> Receipt:
    part = encoded.part if encoded else Part(content=job.part.content, schemas=(), shards=(), columns={})
    if part.rows != (expected := job.shard.rows - sum(report.left_out.values())):
        raise CheckError(
            f"{job.shard.path}: expected {counted(expected, 'row')} in the new shard, found {part.rows:,}. "
            "Nothing was changed."
        )
    columns = {name: one.model_copy(update={"loss": report.losses.get(name)}) for name, one in part.columns.items()}
    part = part.model_copy(update={"columns": columns, "left_out": report.left_out})
    return Receipt(
        chunk=job.number,
        rows=part.rows,
        splits={paths.split_of_shard(job.shard.path): part},
        depends_on=report.depends_on,
        replaces=Replaced(path=job.shard.path, columns=report.kept, tokens=report.removed_tokens),
    )
