"""Having the shards of an `alter` made: in this process or in others, and each only once."""

import asyncio
import inspect
import re
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa

from shardmill.arrow import schemas
from shardmill.errors import SpecError
from shardmill.metadata.manifest import Dependencies, Part, Receipt, Shard
from shardmill.metadata.paths import Note
from shardmill.names import short_hash, unique_id
from shardmill.parquet.writing.groups import encode_columns
from shardmill.pipeline.processes import Channel, Processes
from shardmill.repo.destination import Destination
from shardmill.repo.rewriting.manifests import by_old_path
from shardmill.repo.rewriting.old_groups import OldShard
from shardmill.repo.rewriting.rewriter import DEFAULTS, Job, Rewriter, settings_like
from shardmill.repo.staging import Staging
from shardmill.repo.upload import ShardSink, Uploader
from shardmill.runtime.progress import Listener, Pace
from shardmill.runtime.scratch import scratch
from shardmill.runtime.stages import Stages
from shardmill.runtime.threads import ThreadPool
from shardmill.runtime.timings import Timings
from shardmill.sources.tracking import file_digest
from shardmill.sources.user_code import Code
from shardmill.spec import Settings
from shardmill.upkeep.altering.alteration import Alteration
from shardmill.upkeep.altering.column_edit import ColumnEdit, EditPlan, Function

Add = str | Callable[..., Any]  # file.py:function, module:function, or the function itself
_SAMPLE_ROWS = 256


@dataclass(frozen=True)
class Sample:
    """What is made of a few rows."""

    made: pa.Schema = field(default_factory=lambda: pa.schema([]))  # the columns that are cast or added
    added: tuple[str, ...] = ()
    raw_bytes: float = 0  # of those columns, in each row
    stored_bytes: float = 0
    code: Dependencies = field(default_factory=Dependencies)  # that has made them


@dataclass(frozen=True)
class AlterTask:
    """All that a process needs in order to alter shards."""

    alteration: Alteration
    edit_plan: EditPlan
    add: Add | None
    folder: Path  # from which a function's file is found
    open_primary: Callable[[], Destination]
    revision: str | None
    settings: Settings | None
    jobs: Sequence[Job] = ()
    attempt: str = field(default_factory=unique_id)

    def rewrite(
        self, worker: int, batches: Iterable[Iterable[int]], folder: Path, sink: ShardSink, timings: Timings
    ) -> None:
        """Shards are fetched ahead within each of the `batches` of numbers."""
        source = self.open_primary().storage.at(self.revision)
        with Stages(timings) as stages, timings.waiting_for("function"), self._edit(worker) as edit:
            rewriter = Rewriter(edit, self.settings, stages, folder, sink)
            for numbers in batches:
                rewriter.rewrite([self.jobs[number] for number in numbers], [source])

    def sample(
        self, worker: int, batches: Iterable[Iterable[int]], folder: Path, sink: ShardSink, timings: Timings
    ) -> None:
        """Give the sink a receipt without shards, whose parts describe what is `cast` and `added` in a few rows."""
        source, dataset = self.open_primary().storage.at(self.revision), schemas.load(self.edit_plan.dataset)
        for job in (self.jobs[number] for numbers in batches for number in numbers):
            with self._edit(worker) as edit:
                wanted = {*edit.to_decode(dataset), *(self.alteration.using if self.add else ())}
                shard = OldShard(job.shard, [source])
                group = shard.group(0, unread=set(shard.schema.names) - wanted)
                rows = group.decode([name for name in shard.schema.names if name in wanted]).slice(0, _SAMPLE_ROWS)
                rows = schemas.conform(rows, pa.schema(one for one in dataset if one.name in wanted))
                cast, added = edit.sample(rows, job.shard.path)
            parts = {"cast": self._described(cast, job), "added": self._described(added, job)}
            sink.finish(Receipt(chunk=job.number, rows=len(rows), splits=parts, depends_on=edit.code()))

    def is_by_this_code(self, receipt: Receipt, sampled: Dependencies) -> bool:
        """Of a function that was given as an object, that is known only within one attempt."""
        then, now = (one.modules | one.read for one in (receipt.dependencies, sampled))
        if isinstance(self.add, str):
            now |= self._code(self.add).modules_now(then.keys() - now.keys())
        return then.items() <= now.items()

    def _code(self, reference: str) -> Code:
        """A file's own folder counts as its project, so that the working folder makes no difference."""
        file, _, name = reference.rpartition(":")
        script = self.folder / file
        return (
            Code.of(f"{script.name}:{name}", script.parent) if file.endswith(".py") else Code.of(reference, self.folder)
        )

    def _described(self, table: pa.Table, job: Job) -> Part:
        with ThreadPool(1) as pool:
            columns, _ = encode_columns(table, settings_like(job.part, self.settings), pool, given=table)
        stats = {name: column.stats for name, column in columns.items()}
        return Part(content=job.part.content, schemas=(schemas.dump(table.schema),), shards=(), columns=stats)

    @contextmanager
    def _edit(self, worker: int) -> Iterator[ColumnEdit]:
        with closing(asyncio.Runner()) as loop, self._loaded() as (call, code):
            if call and _takes_worker(call):
                call = partial(call, worker=worker)
            yield ColumnEdit(self.alteration, self.edit_plan, Function(call, loop, code) if call else None)

    @contextmanager
    def _loaded(self) -> Iterator[tuple[Callable[..., Any] | None, Callable[[], Dependencies]]]:
        if not isinstance(self.add, str):
            yield self.add, lambda: Dependencies(modules={"function": short_hash(self.attempt)})
            return
        code = self._code(self.add)
        function = code.load_function(self.add, "--add")
        if not code.is_visible:
            raise SpecError(f"--add: {self.add} is not imported from a source file. Move it into a file of its own.")
        with code.running():
            yield function, lambda: Dependencies(modules=code.modules, read=code.read)


TaskStep = Callable[[int, Iterable[Iterable[int]], Path, ShardSink, Timings], None]  # `rewrite` or `sample` of a task


def _takes_worker(function: Callable[..., Any]) -> bool:
    with suppress(TypeError, ValueError):
        return "worker" in inspect.signature(function).parameters
    return False


def check_function(add: Add | None, using: object, processes: int) -> None:
    if using and not add:
        raise SpecError("--using names the columns that the function of --add gets, so it needs --add.")
    if not (add is None or callable(add) or (isinstance(add, str) and re.fullmatch(r".+:\w+", add))):
        raise SpecError(f"--add takes file.py:function or module:function, found {add!r}.")
    if callable(add) and processes > 1:
        raise SpecError('other processes must load the function themselves, so name it as "file.py:function".')


def identity_of(add: Add | None, folder: Path) -> object:
    """Return what tells one function from another, without loading it."""
    if isinstance(add, str):
        file, _, name = add.rpartition(":")
        return name, file_digest(folder / file) or file
    if isinstance(add, partial):
        return identity_of(add.func, folder), _plain([*add.args, *add.keywords.values()])
    if inspect.isfunction(add):
        constants = [*add.__code__.co_consts, *add.__code__.co_names, *(add.__defaults__ or ())]
        return add.__qualname__, _plain([*constants, *inspect.getclosurevars(add).nonlocals.values()])
    return add and getattr(add, "__qualname__", type(add).__name__)


def _plain(values: Iterable[object]) -> list[str]:
    """Any other object may look different in each process, and a function would then be applied twice."""
    return [repr(value) for value in values if isinstance(value, str | int | float)]


@dataclass
class Workers:
    count: int
    progress: Listener
    timings: Timings = field(default_factory=Timings)

    def sample(self, task: AlterTask) -> Sample:
        """With several processes the function is never loaded in this one, which would then hold on to a GPU."""
        receipts = _Collector()
        with scratch() as folder:
            self._take(task.sample, 1, folder, receipts, may_share=bool(task.add))
        rows, parts = receipts[0].rows, receipts[0].splits
        cast, added = (schemas.load(parts[kind].schemas[0]) for kind in ("cast", "added"))
        stats = [one for part in parts.values() for one in part.columns.values()]
        raw, stored = sum(one.raw for one in stats), sum(one.stored for one in stats)
        return Sample(
            pa.schema([*cast, *added]), tuple(added.names), raw / rows, stored / rows, receipts[0].dependencies
        )

    def rewrite(self, task: AlterTask, stagings: Mapping[str, Staging], done: dict[str, Receipt]) -> None:
        """Stage the task's shards at each of the stagings, and add their receipts to `done`."""
        pace = Pace({job.number: job.shard.size for job in task.jobs}, (), unit="shard")

        def finished(receipt: Receipt) -> None:
            done.update(by_old_path([receipt]))
            self.progress(pace.finished(receipt.chunk, receipt.rows))

        for staging in stagings.values():
            staging.write_note(Note(task.attempt, "plan", int(time.time())))  # so that `gc` leaves the work alone
        uploader = Uploader(stagings, task.settings or DEFAULTS, self.timings, task.attempt, finished)
        with scratch() as folder, uploader:
            self._take(task.rewrite, len(task.jobs), folder, uploader)

    def _take(self, step: TaskStep, jobs: int, folder: Path, sink: ShardSink, may_share: bool = True) -> None:
        if self.count > 1 and may_share:
            task = partial(_in_a_process, step)
            Processes(task, folder, sink, self.progress, self.timings, unit="shard").make(range(jobs), self.count)
        else:
            step(0, [range(jobs)], folder, sink, self.timings)


def _in_a_process(step: TaskStep, worker: int, numbers: Iterable[int], folder: Path, channel: Channel) -> None:
    """It asks for a shard only when it has nothing to do, so that none waits here while another process is idle."""
    step(worker, ([number] for number in numbers), folder, channel, channel.timings)


class _Collector(list[Receipt]):
    def send(self, chunk: int, shard: Shard, file: Path) -> None:
        raise AssertionError("a sample has no shards")

    def finish(self, receipt: Receipt) -> None:
        self.append(receipt)
