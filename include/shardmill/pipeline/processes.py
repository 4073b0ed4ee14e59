"""Sharing numbered work among processes on this machine. The first process uploads, so there is still one writer.

It sends each of the others a `_Setup`. That one then carries out the task, with a `Channel` as its sink. It asks for
each number, and sends progress, log records, shards and receipts. At last it sends its timings, or an error.
"""

import logging
import os
import signal
import subprocess
import sys
import threading
from collections import Counter, deque
from collections.abc import Callable, Iterable
from concurrent.futures import wait
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from logging.handlers import QueueHandler
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

import pyarrow as pa

from shardmill.errors import GeneratorError, ShardmillError, disk_errors
from shardmill.metadata.deletions import Deletions
from shardmill.metadata.manifest import Receipt, Shard
from shardmill.repo.upload import ShardSink
from shardmill.runtime.cores import VARIABLE, cores
from shardmill.runtime.progress import Listener, Progress
from shardmill.runtime.threads import ThreadPool
from shardmill.runtime.timings import Timings, acting_stage
from shardmill.runtime.units import list_some
from shardmill.sources.local_modules import program_path

log = logging.getLogger(__name__)

_TRIES = 2  # at a chunk whose process dies
_DEATHS_IN_A_ROW = 3  # after which a worker is not started again, since its device may be at fault
_EXIT_SECONDS = 30  # that a process gets to clean up after its last chunk

# It takes a worker's number, its chunks and its folder.
ProcessTask = Callable[[int, Iterable[int], Path, "Channel"], None]


class _DiedError(Exception):
    """The process has ended before its work. The message says how."""


@dataclass(frozen=True)
class _Setup:
    task: ProcessTask
    worker: int
    shard_folder: Path
    threads: int
    import_path: list[str]


class _Process:
    """A new interpreter. Unlike one from `multiprocessing`, it neither inherits locks nor runs the user's script."""

    def __init__(self) -> None:
        self._connection, theirs = Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", f"from {__name__} import serve; serve({theirs.fileno()})"],
                stdin=subprocess.PIPE,
                pass_fds=[theirs.fileno()],
                process_group=0,  # so that Ctrl-C reaches only the run, which then ends it
            )

    def close(self) -> None:
        """Let the process end by itself if it is idle, and wait for that."""
        self._connection.close()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_EXIT_SECONDS)
        self.kill()
        self._process.communicate()

    def kill(self) -> None:
        self._process.kill()

    def send(self, message: object) -> None:
        with suppress(ConnectionError):  # `receive` finds out why
            self._connection.send(message)

    def receive(self) -> Any:
        # A process that the generator has forked may keep the connection open, so its end is no sure sign.
        while not self._connection.poll(1):
            if self._process.poll() is not None:
                raise self._death()
        try:
            return self._connection.recv()
        except (EOFError, OSError):
            raise self._death() from None

    def _death(self) -> _DiedError:
        self.close()
        code = self._process.returncode
        return _DiedError(f"signal {-code}, {signal.strsignal(-code)}" if code < 0 else f"exit code {code}")


class Processes:
    """Each worker is a thread here that feeds one process, and starts another if that dies."""

    def __init__(
        self,
        task: ProcessTask,
        folder: Path,
        sink: ShardSink,
        progress: Listener,
        timings: Timings,
        rules: Callable[[], Deletions] = dict,
        unit: str = "chunk",
    ) -> None:
        """The task is pickled. The sink gets shards from any thread, and receipts one at a time."""
        self._task, self._progress, self._timings, self._rules, self._unit = task, progress, timings, rules, unit
        self._folder = folder
        self._sink = sink
        self._lock = threading.Lock()
        self._waiting: deque[int] = deque()
        self._deaths: Counter[int] = Counter()  # by chunk
        self._lost: list[int] = []
        self._last_death = ""
        self._is_stopping = False
        self._processes: dict[int, _Process] = {}  # by worker

    def make(self, chunks: Iterable[int], count: int) -> None:
        """Make the chunks in so many processes. After an error, those under way are finished, and no other is begun."""
        self._waiting.extend(chunks)
        count = min(count, len(self._waiting))
        with ThreadPool(count, "process") as pool:
            workers = [pool.submit(self._work, number, count) for number in range(count)]
            try:
                wait(workers)
            finally:  # on Ctrl-C; otherwise all have ended
                self._kill_all()
        for worker in workers:
            worker.result()
        if unmade := sorted([*self._lost, *self._waiting]):
            raise GeneratorError(
                f"{self._unit} {list_some(list(map(str, unmade)))} could not be made, since processes kept dying "
                f"({self._last_death}). If memory ran out, use fewer. The others are kept for the next run."
            )

    def _work(self, number: int, count: int) -> None:
        acting_stage.set(f"process {number}")  # which reports itself what it has waited for
        deaths_in_a_row = 0
        try:
            while deaths_in_a_row < _DEATHS_IN_A_ROW and (process := self._start(number, count)):
                taken: dict[int, bool] = {}  # by chunk, whether it is finished
                try:
                    self._timings.add(self._serve(process, taken), 1 / count)
                except _DiedError as death:
                    deaths_in_a_row = 1 if any(taken.values()) else deaths_in_a_row + 1
                    self._note_death(number, [chunk for chunk, is_finished in taken.items() if not is_finished], death)
                finally:
                    process.close()
        except BaseException:
            self._is_stopping = True
            raise

    def _start(self, number: int, count: int) -> _Process | None:
        with self._lock, disk_errors(self._folder):
            if self._is_stopping or not self._waiting:
                return None
            own_folder = Path(mkdtemp(dir=self._folder))  # a dead one's shards may still be on their way
            process = self._processes[number] = _Process()
        process.send(_Setup(self._task, number, own_folder, cores(count), program_path()))
        return process

    def _serve(self, process: _Process, taken: dict[int, bool]) -> dict[str, float]:
        """Answer a process until it has ended, and return its timings. Raises what it has raised."""
        while True:
            match process.receive():
                case "next chunk":
                    with self._lock:
                        chunk = self._waiting.popleft() if self._waiting and not self._is_stopping else None
                    if chunk is not None:
                        taken[chunk] = False
                    process.send(chunk)
                case "rules":
                    process.send(self._rules())
                case int(chunk), Shard() as shard, Path() as file:
                    self._sink.send(chunk, shard, file)
                    process.send("taken")
                case Receipt() as receipt:
                    taken[receipt.chunk] = True
                    with self._lock:
                        self._sink.finish(receipt)
                case Progress() as event:
                    self._progress(event)
                case logging.LogRecord() as record:
                    logging.getLogger(record.name).handle(record)
                case ShardmillError() as error:
                    raise error
                case dict(timings):
                    return timings

    def _note_death(self, number: int, chunks: list[int], death: _DiedError) -> None:
        """The latest chunk is taken for the cause. The others were only on their way out."""
        with self._lock:
            self._last_death = str(death)
            if chunks and not self._is_stopping:
                log.warning("The process of worker %d died in %s %d (%s).", number, self._unit, chunks[-1], death)
                self._deaths[chunks[-1]] += 1
                if self._deaths[chunks[-1]] == _TRIES:
                    self._lost.append(chunks.pop())
                self._waiting.extendleft(reversed(chunks))

    def _kill_all(self) -> None:
        with self._lock:
            self._is_stopping = True
            for process in self._processes.values():
                process.kill()


class Channel:
    """The process's end of the connection, which any of its threads may send on."""

    def __init__(self, descriptor: int) -> None:
        os.set_inheritable(descriptor, False)
        self.connection = Connection(descriptor)
        self.timings = Timings()
        self._sending, self._asking = threading.Lock(), threading.Lock()

    def put_nowait(self, message: object) -> None:
        """Send a message. The name is the one that `QueueHandler` calls."""
        with self._sending:
            self.connection.send(message)

    def ask(self, message: object) -> Any:
        with self._asking:
            self.put_nowait(message)
            return self.connection.recv()

    def rules(self) -> Deletions:
        rules: Deletions = self.ask("rules")
        return rules

    def send(self, chunk: int, shard: Shard, file: Path) -> None:
        with self.timings.waiting_for("upload"):  # the wait is what bounds the local disk
            self.ask((chunk, shard, file))

    def finish(self, receipt: Receipt) -> None:
        self.put_nowait(receipt)


def serve(descriptor: int) -> None:
    """Make chunks for as long as the run has any."""
    threading.Thread(target=_end_with_the_run, daemon=True).start()
    channel = Channel(descriptor)
    setup: _Setup = channel.connection.recv()
    sys.path[:] = setup.import_path
    pa.set_cpu_count(setup.threads)
    os.environ[VARIABLE] = str(setup.threads)
    logger = logging.getLogger("shardmill")
    logger.addHandler(QueueHandler(channel))  # type: ignore[arg-type]  # it only ever calls `put_nowait`
    logger.propagate = False
    with suppress(EOFError, ConnectionError):
        try:
            setup.task(setup.worker, iter(partial(channel.ask, "next chunk"), None), setup.shard_folder, channel)
            channel.put_nowait(dict(channel.timings.seconds))
        except ShardmillError as error:
            channel.put_nowait(error)


def _end_with_the_run() -> None:
    """Standard input closes when the run's process ends, however that happens. Nothing may hold a GPU after that."""
    os.read(0, 1)
    os._exit(1)
