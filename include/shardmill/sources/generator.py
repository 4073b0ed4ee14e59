"""Users' Python generators: what they are given, and calling them."""

import asyncio
import copy
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from itertools import repeat
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

import pyarrow as pa

from shardmill.convert.media_paths import OWN_PATHS
from shardmill.convert.normalizer import Normalizer
from shardmill.convert.passed_on import PassedOn
from shardmill.errors import GeneratorError, SpecError
from shardmill.metadata.ledger import unpack_keys
from shardmill.metadata.manifest import Loss
from shardmill.metadata.records import Record
from shardmill.names import short_hash
from shardmill.sources.calling import batches_from, failing_as
from shardmill.sources.items import Items, last_opened, local_files
from shardmill.sources.seeds import NONE, chunk_seed
from shardmill.sources.source import ChunkReader, Finished, Report, TakenRows, Worker
from shardmill.sources.upstream_shards import DatasetSource
from shardmill.sources.user_code import Code
from shardmill.spec import expand
from shardmill.spec.keys import SourceSettings
from shardmill.storage.local_files import absolute


@dataclass(frozen=True)
class Chunk:
    """What a generator is asked to make. Its rows should depend on nothing else, and not on `worker`."""

    index: int
    partition: str
    seed: int  # 32 bits, from `source.seed`, the partition and the index
    params: Mapping[str, Any]
    worker: int = 0  # which of the run's processes this is, to pick a device by
    items: Sequence[Any] = ()  # its share of `source.items`; one that names a file has `open()` and `read_bytes()`
    split: str | None = None  # with `source.dataset`, the one that its rows have there
    _read: Callable[[Iterable[str] | None], Iterator[pa.Table]] | None = field(default=None, repr=False, compare=False)
    _skip: Callable[[Any, str], None] | None = field(default=None, repr=False, compare=False)

    def skip(self, item: Any, reason: str) -> None:
        """Record that one of `items` is left out, within `source.max_skipped`. Yield no rows of that item."""
        if self._skip is None:
            raise SpecError("`chunk.skip` takes one of the spec's `source.items`, but the spec has none.")
        self._skip(item, reason)

    def batches(self, columns: Iterable[str] | None = None) -> Iterator[pa.RecordBatch]:
        """Return the chunk's share of `source.dataset` as Arrow batches: all its columns, or only these."""
        if self._read is None:
            raise SpecError("`chunk.batches` reads the spec's `source.dataset`, but the spec has none.")
        return (batch for table in self._read(columns) for batch in table.to_batches())


class GeneratorSource(Record):
    """A user's function, called once for each chunk."""

    columns_may_differ: ClassVar[bool] = False
    inherited_losses: ClassVar[Mapping[str, Loss]] = {}

    kind: Literal["generator"] = "generator"
    reference: str  # file.py:function or module:function
    version: str | None  # stands for the code, if the spec gives one
    params: dict[str, Any]  # the spec's, with their variables unexpanded: each worker has its own
    overrides: dict[str, Any]  # given for this run
    basis: dict[str, str]
    modules: dict[str, str]  # that loading it imports; each receipt adds those that are imported later
    chunk_count: int  # where there are neither items nor a dataset
    seed: str = NONE
    items: Items | None = None
    dataset: DatasetSource | None = None

    @classmethod
    def of(cls, source: SourceSettings, overrides: Mapping[str, Any], worker: Worker) -> Self:
        """Freeze a generator as it is now, and fail if it cannot be loaded."""
        reference, params = str(source.python), expand_params(source.params, overrides)
        code = Code.of(reference, worker.folder)
        code.load_function(reference, "source.python")
        if source.version is None and not code.is_visible:
            raise SpecError(
                f"source.python: {reference} is not imported from a source file, so an edit to it would go unseen. "
                "Move it into a file of its own, or set `source.version` and change that whenever the rows change."
            )
        return cls(
            reference=reference,
            version=source.version,
            params=source.params,
            overrides=dict(overrides),
            basis=_basis(reference, source.version, params, code),
            modules=code.modules_at_load,
            chunk_count=source.chunks,
        )

    @property
    def chunks(self) -> Sequence[int]:
        if self.dataset:
            return self.dataset.chunks
        return list(self.items.groups) if self.items else range(self.chunk_count)

    @property
    def roots(self) -> Sequence[Path]:
        return [Path(self.items.root)] if self.items and self.items.root else []

    def inputs(self, chunk: int) -> str:
        if self.dataset:
            return self.dataset.inputs(chunk)
        return self.items.groups[chunk].keys if self.items else ""

    def names(self, chunk: int) -> Mapping[int, str]:
        return self.items.names(chunk) if self.items else {}

    def regroup_around(self, finished: Finished) -> Self:
        if self.dataset:
            return self.model_copy(update={"dataset": self.dataset.regroup_around(finished)})
        return self.model_copy(update={"items": self.items.regroup_around(finished)}) if self.items else self

    def weight(self, chunk: int) -> int:
        if self.dataset:
            return self.dataset.weight(chunk)
        return self.items.groups[chunk].count if self.items else 1

    @contextmanager
    def open(self, partition: str, worker: Worker) -> Iterator[ChunkReader]:
        params = expand_params(self.params, self.overrides)
        code = Code.of(self.reference, worker.folder)
        function = code.load_function(self.reference, "source.python")
        if not self._is_as_planned(params, code):
            raise SpecError(
                f"{self.reference}, or a variable in its params, is not here what it was when the run was "
                "planned. If it has been changed since, plan the run anew. If not, this worker has another copy of it "
                "than the planner had."
            )
        credentials = worker.connect(self.items.connection) if self.items else {}
        dataset = self.dataset
        reader = dataset.reader(partition, worker) if dataset else None

        def read(index: int, normalizer: Normalizer, report: Report) -> TakenRows:
            own_params = copy.deepcopy(params)  # a generator may change them
            items = self.items.of_chunk(index, credentials) if self.items else []
            chunk = Chunk(index, partition, chunk_seed(self.seed, partition, index), own_params, worker.number, items)
            if self.items:
                chunk = replace(chunk, _skip=_skipper(items, unpack_keys(self.inputs(index)), report))
            if dataset and reader:
                passed_on = PassedOn(normalizer, dataset.inherited_losses)
                normalizer.mark = passed_on.mark
                chunk = replace(
                    chunk,
                    split=dataset.split_of(index),
                    _read=lambda columns: passed_on.watch(reader.tables(dataset.shards[index], columns)),
                )
            normalizer.embedded_files.begin_generator(local_files(items))
            code.tracker.read.passed_over.update(map(absolute, local_files(items)))
            with closing(call_generator(function, chunk, loop)) as batches:
                timed = report.timings.pulling(batches, "generator")
                split = dataset.split_to_keep(index) if dataset else None
                yield from zip(repeat(split), normalizer.take_in(timed, f"chunk {index}", OWN_PATHS, copy=True))
            report.modules, report.read = code.modules, code.read if self.version is None else {}

        with code.running(), closing(asyncio.Runner()) as loop:
            yield read

    def _is_as_planned(self, params: Mapping[str, Any], code: Code) -> bool:
        """A worker may import other modules than the planner, as for a GPU, but must have the same files."""
        if _basis(self.reference, self.version, params, code) == self.basis:
            return True
        return short_hash(params) == self.basis["params"] and code.modules_now(self.modules) == self.modules


def _skipper(items: Sequence[Any], members: Sequence[int], report: Report) -> Callable[[Any, str], None]:
    """Return what `chunk.skip` calls. It keeps a list of its own, since a generator may change `chunk.items`."""
    planned = list(items)

    def skip(item: Any, reason: str) -> None:
        if item not in planned:
            raise SpecError(f"`chunk.skip` takes one of `chunk.items`, found {item!r:.200}.")
        report.skip(members[planned.index(item)], str(item), reason)

    return skip


def _basis(reference: str, version: str | None, params: Mapping[str, Any], code: Code) -> dict[str, str]:
    if version is None:
        return {"code": short_hash(reference, code.digest), "params": short_hash(params)}
    return {"version": short_hash(version), "params": short_hash(params)}


def expand_params(params: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    return {**expand(params, "source.params"), **overrides}


def call_generator(function: Callable[[Chunk], Any], chunk: Chunk, loop: asyncio.Runner) -> Generator[Any, None, None]:
    def failure(error: str) -> GeneratorError:
        item = last_opened(chunk.items)
        after = f". The item that it opened last is {item}" if item else ""
        return GeneratorError(f"chunk {chunk.index}: the generator raised {error}{after}")

    with failing_as(failure):
        yield from batches_from(lambda: function(chunk), f"chunk {chunk.index}", loop)
