"""The way of a batch, from the generator to the upload. Every run and every push takes it.

    take ──> convert ──> split ──> encode ──> write ──> upload
    └─────── generate ─────────┘   └───── Encoder ─────┘

Each `put` waits for room in its stage. Its first function is called on any of that stage's threads, and its second with
the result, in order. So the generator's thread only generates and copies, and the next chunk starts while one drains.
"""

from collections import defaultdict
from collections.abc import Iterable
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import ClassVar, Protocol

import pyarrow as pa

from shardmill.convert.normalizer import Taken
from shardmill.parquet.writing.cutting import GROUP_BYTES, RowGroups
from shardmill.parquet.writing.groups import CheckedGroup, encode_group
from shardmill.parquet.writing.shards import ChunkShards, Encoded, OpenShard
from shardmill.pipeline.given_rows import GivenRows, GivenSlice, encode_given
from shardmill.pipeline.run import Run
from shardmill.pipeline.tally import ChunkRows, Divided, Joined, Tally, receipt_of
from shardmill.repo.upload import ShardSink
from shardmill.runtime.cores import cores
from shardmill.runtime.progress import Progress
from shardmill.runtime.stages import MOST_STEPS, Stages
from shardmill.runtime.units import human_size


class RowSink(Protocol):
    """Takes each chunk's rows, and then its tally: the `Encoder`, or in staged mode the work folder."""

    compares_rows: ClassVar[bool]  # with the source's own, which it can do only in the source's process

    def add(self, chunk: int, split: str, table: pa.Table, given: GivenSlice | None) -> None: ...

    def end(self, chunk: int, tally: Tally) -> None: ...


def make_chunks(run: Run, chunks: Iterable[int], folder: Path, sink: ShardSink) -> None:
    """Make the chunks, as shards in `folder`. Those that were whole before a failure still reach the sink."""
    with Stages(run.timings) as stages:
        generate(run, chunks, stages, Encoder(run, stages, folder, sink))


def generate(run: Run, chunks: Iterable[int], stages: Stages, sink: RowSink) -> None:
    splitting = stages.add("split", cores(), room=cores() * GROUP_BYTES // 4)
    converting = stages.add("convert", cores(), room=cores() * GROUP_BYTES // 4)

    def converted(chunk: ChunkRows, own_split: str | None, rows: Taken | pa.Table) -> None:
        split(chunk, chunk.join(rows, own_split))

    def split(chunk: ChunkRows, tables: Iterable[Joined]) -> None:
        for rows in tables:
            splitting.put(chunk.index, partial(chunk.divide, rows), partial(divided, chunk), rows.table.nbytes)

    def divided(chunk: ChunkRows, rows: Divided) -> None:
        chunk.count(rows)
        for name, table in rows.kept:
            sink.add(chunk.index, name, table, rows.given)

    def ended(chunk: ChunkRows) -> None:
        split(chunk, chunk.rest())
        splitting.after(chunk.index, lambda: sink.end(chunk.index, chunk.tally()))

    with run.timings.waiting_for("reading"), ExitStack() as stack:
        with run.timings.waiting_for("generator" if run.plan.source.kind == "generator" else "reading"):
            read = stack.enter_context(run.plan.source.open(run.plan.partition, run.worker))
        for index in chunks:
            stages.raise_any_failure()
            chunk = ChunkRows(run, index, sink.compares_rows)
            converting.put(index, run.latest_rules, chunk.obey)
            with closing(read(index, chunk.normalizer, chunk.report)) as batches:
                for own_split, rows in batches:
                    converting.put(index, partial(chunk.cast, rows), partial(converted, chunk, own_split), rows.nbytes)
                    if isinstance(rows, Taken) and rows.may_name_files:
                        converting.drain()
                    del rows  # or it would keep its memory while the next batch is made
                    stages.raise_any_failure()
            converting.after(index, partial(ended, chunk))


@dataclass
class _OpenChunk:
    index: int
    groups: RowGroups
    shards: ChunkShards
    given: dict[str, GivenRows] = field(default_factory=lambda: defaultdict(GivenRows))  # by split
    finished: list[Encoded] = field(default_factory=list)


class Encoder:
    """Cuts rows into row groups, encodes and checks each, and writes and hashes shards side by side."""

    compares_rows: ClassVar[bool] = True

    def __init__(self, run: Run, stages: Stages, folder: Path, sink: ShardSink) -> None:
        self._run, self._settings, self._folder, self._sink = run, run.plan.settings, folder, sink
        self._chunks: dict[int, _OpenChunk] = {}
        self._columns = stages.pool(cores(), "columns")
        goes_to_folder = any(destination.location.is_local for destination in self._settings.destinations.values())
        self._syncer = stages.pool(cores(), "sync") if goes_to_folder else None
        # Most of its threads only wait for their turn at a shard's hash.
        self._writing = stages.add("write", MOST_STEPS, room=cores() * GROUP_BYTES)
        # A step is taken while there is any room left, so this takes a group for each core.
        self._encoding = stages.add("encode", cores(), room=cores() * GROUP_BYTES - GROUP_BYTES // 2)

    def add(self, chunk: int, split: str, table: pa.Table, given: GivenSlice | None = None) -> None:
        own = self._chunk(chunk)
        if given:
            own.given[split].add(given)
        for group in own.groups.add(split, table):
            self._encode(own, split, group)

    def end(self, chunk: int, tally: Tally) -> None:
        own = self._chunk(chunk)
        del self._chunks[chunk]
        for split, group in own.groups.rest():
            self._encode(own, split, group)
        self._encoding.after(chunk, partial(self._close, own, tally))

    def _encode(self, chunk: _OpenChunk, split: str, rows: pa.Table) -> None:
        if given := chunk.given[split].next_rows(len(rows)):
            encode = partial(encode_given, rows, given, self._settings, self._columns)
        else:
            encode = partial(encode_group, rows, self._settings, self._columns)
        self._encoding.put(chunk.index, encode, partial(self._write, chunk, split), rows.nbytes)

    def _write(self, chunk: _OpenChunk, split: str, group: CheckedGroup) -> None:
        if full := chunk.shards.make_room(split, group):
            self._finish(chunk, full)
        shard = chunk.shards.open[split]
        write = partial(shard.write, shard.add(group), shard.written, self._syncer)
        shard.written = self._writing.put(chunk.index, write, lambda _: None, group.size)

    def _close(self, chunk: _OpenChunk, tally: Tally) -> None:
        for shard in chunk.shards.open.values():
            self._finish(chunk, shard)
        self._writing.after(
            chunk.index, lambda: self._sink.finish(receipt_of(self._run.plan, chunk.index, chunk.finished, tally))
        )

    def _finish(self, chunk: _OpenChunk, shard: OpenShard) -> None:
        self._writing.put(chunk.index, shard.finish, partial(self._upload, chunk))

    def _upload(self, chunk: _OpenChunk, encoded: Encoded) -> None:
        chunk.finished.append(encoded)
        self._run.progress(Progress(f"Encoded {encoded.shard.path} ({human_size(encoded.shard.size)})."))
        self._sink.send(chunk.index, encoded.shard, encoded.file)

    def _chunk(self, index: int) -> _OpenChunk:
        if index not in self._chunks:
            size = self._settings.shard_size
            shards = ChunkShards(self._folder, self._run.plan.partition, index, size)
            self._chunks[index] = _OpenChunk(index, RowGroups(size), shards)
        return self._chunks[index]
