"""Sharing a run's chunks among processes on this machine. The run itself uploads, so there is still one writer.

The run sends each process a `_Setup`, and then the number of each chunk. The process answers with progress and log
records, with each shard, after which it waits until the run has taken that, and at last with a receipt or an error.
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
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from functools import partial
from logging.handlers import QueueHandler
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

import pyarrow as pa

from shardmill.errors import GeneratorError, ShardmillError, disk_errors
from shardmill.metadata.manifest import Receipt
from shardmill.parquet.writing.shards import Encoded
from shardmill.pipeline.generate import Generation
from shardmill.pipeline.plan import Plan
from shardmill.pipeline.run import Run
from shardmill.pipeline.write import encode
from shardmill.runtime.cores import VARIABLE, cores
from shardmill.runtime.progress import Progress
from shardmill.runtime.threads import ThreadPool
from shardmill.runtime.units import list_some
from shardmill.sources.local_modules import program_path
from shardmill.sources.source import Worker

log = logging.getLogger(__name__)

_TRIES = 2  # at a chunk whose process dies
_DEATHS_IN_A_ROW = 3  # after which a worker is not started again, since its device may be at fault
_EXIT_SECONDS = 30  # that a process gets to clean up after its last chunk


class ProcessDiedError(Exception):
    """The process has ended in the middle of a chunk. The message says how."""


@dataclass(frozen=True)
class _Setup:
    plan: Plan
    worker: Worker
    shard_folder: Path
    threads: int
    import_path: list[str]


class ChunkProcess:
    """A new interpreter. Unlike one from `multiprocessing`, it neither inherits locks nor runs the user's script."""

    def __init__(self, run: Run, worker: Worker, shard_folder: Path, threads: int) -> None:
        self._progress = run.progress
        self._setup: _Setup | None = _Setup(run.plan, worker, shard_folder, threads, program_path())
        self._connection, theirs = Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", f"from {__name__} import serve; serve({theirs.fileno()})"],
                stdin=subprocess.PIPE,
                pass_fds=[theirs.fileno()],
                process_group=0,  # so that Ctrl-C reaches only the run, which then ends it
            )

    def make(self, chunk: int, deliver: Callable[[Encoded], object]) -> Receipt:
        """Have one chunk made, and pass on each of its shards. Raises what making it raised."""
        if self._setup:
            self._send(self._setup)
            self._setup = None
        self._send(chunk)
        while True:
            match self._receive():
                case Receipt() as receipt:
                    return receipt
                case ShardmillError() as error:
                    raise error
                case Encoded() as shard:
                    deliver(shard)
                    self._send("taken")
                case Progress() as event:
                    self._progress(event)
                case logging.LogRecord() as record:
                    logging.getLogger(record.name).handle(record)

    def close(self) -> None:
        """Let the process end by itself if it is idle, and wait for that."""
        self._connection.close()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_EXIT_SECONDS)
        self.kill()
        self._process.communicate()

    def kill(self) -> None:
        self._process.kill()

    def _send(self, message: object) -> None:
        with suppress(ConnectionError):  # `_receive` finds out why
            self._connection.send(message)

    def _receive(self) -> Any:
        # A process that the generator has forked may keep the connection open, so its end is no sure sign.
        while not self._connection.poll(1):
            if self._process.poll() is not None:
                raise self._death()
        try:
            return self._connection.recv()
        except (EOFError, OSError):
            raise self._death() from None

    def _death(self) -> ProcessDiedError:
        self.close()
        code = self._process.returncode
        return ProcessDiedError(f"signal {-code}, {signal.strsignal(-code)}" if code < 0 else f"exit code {code}")


class Processes:
    """Each worker is a thread here that feeds one process, and starts another if that dies."""

    def __init__(
        self, run: Run, folder: Path, deliver: Callable[[int, Encoded], None], finish: Callable[[Receipt], None]
    ) -> None:
        """`deliver` gets each shard with its chunk, from any thread. `finish` gets each receipt, one at a time."""
        self._run = run
        self._folder = folder
        self._deliver = deliver
        self._finish = finish
        self._lock = threading.Lock()
        self._waiting: deque[int] = deque()
        self._deaths: Counter[int] = Counter()  # by chunk
        self._lost: list[int] = []
        self._last_death = ""
        self._is_stopping = False
        self._processes: dict[int, ChunkProcess] = {}  # by worker

    def make(self, chunks: Iterable[int], count: int) -> None:
        """Make the chunks in so many processes. After an error, those under way are finished, and no other is begun."""
        self._waiting.extend(chunks)
        count = min(count, len(self._waiting))
        if not count:
            return
        threads = cores(count)
        with ThreadPool(count, "process") as pool:
            workers = [pool.submit(self._work, number, threads) for number in range(count)]
            try:
                wait(workers)
            finally:  # on Ctrl-C; otherwise all have ended
                self._kill_all()
        for worker in workers:
            worker.result()
        if unmade := sorted([*self._lost, *self._waiting]):
            raise GeneratorError(
                f"chunk {list_some(list(map(str, unmade)))} could not be made, since processes kept dying "
                f"({self._last_death}). If memory ran out, use fewer. The other chunks are kept for the next run."
            )

    def _work(self, number: int, threads: int) -> None:
        deaths_in_a_row = 0
        try:
            while deaths_in_a_row < _DEATHS_IN_A_ROW and (task := self._next_task(number, threads)):
                chunk, process = task
                try:
                    receipt = process.make(chunk, partial(self._deliver, chunk))
                except ProcessDiedError as death:
                    deaths_in_a_row += 1
                    self._note_death(number, chunk, death)
                else:
                    deaths_in_a_row = 0
                    with self._lock:
                        self._finish(receipt)
        except BaseException:
            self._is_stopping = True
            raise
        finally:
            if number in self._processes:
                self._processes[number].close()

    def _next_task(self, number: int, threads: int) -> tuple[int, ChunkProcess] | None:
        with self._lock, disk_errors(self._folder):
            if self._is_stopping or not self._waiting:
                return None
            if number not in self._processes:
                worker = replace(self._run.worker, number=number)
                own_folder = Path(mkdtemp(dir=self._folder))  # a dead one's shards may still be on their way
                self._processes[number] = ChunkProcess(self._run, worker, own_folder, threads)
            return self._waiting.popleft(), self._processes[number]

    def _note_death(self, number: int, chunk: int, death: ProcessDiedError) -> None:
        with self._lock:
            del self._processes[number]
            if self._is_stopping:
                return
            self._deaths[chunk] += 1
            self._last_death = str(death)
            log.warning("The process of worker %d died in chunk %d (%s).", number, chunk, death)
            if self._deaths[chunk] < _TRIES:
                self._waiting.appendleft(chunk)
            else:
                self._lost.append(chunk)

    def _kill_all(self) -> None:
        with self._lock:
            self._is_stopping = True
            for process in self._processes.values():
                process.kill()


class _Channel:
    """The process's end of the connection, which any of its threads may send on."""

    def __init__(self, descriptor: int) -> None:
        os.set_inheritable(descriptor, False)
        self.connection = Connection(descriptor)
        self._sending = threading.Lock()

    def put_nowait(self, message: object) -> None:
        """Send a message. The name is the one that `QueueHandler` calls."""
        with self._sending:
            self.connection.send(message)

    def deliver(self, shard: Encoded) -> None:
        self.put_nowait(shard)
        self.connection.recv()  # the wait is what bounds the local disk


def serve(descriptor: int) -> None:
    """Make the chunks that are asked for, until the connection is closed."""
    threading.Thread(target=_end_with_the_run, daemon=True).start()
    channel = _Channel(descriptor)
    setup: _Setup = channel.connection.recv()
    sys.path[:] = setup.import_path
    pa.set_cpu_count(setup.threads)
    os.environ[VARIABLE] = str(setup.threads)
    logger = logging.getLogger("shardmill")
    logger.addHandler(QueueHandler(channel))  # type: ignore[arg-type]  # it only ever calls `put_nowait`
    logger.propagate = False
    run = Run(setup.plan, {}, setup.worker, channel.put_nowait)
    with suppress(EOFError, ConnectionError):
        while True:
            chunk = channel.connection.recv()
            try:
                with closing(Generation(run, chunk)) as rows:
                    channel.put_nowait(encode(run, chunk, rows, rows.tally, setup.shard_folder, channel.deliver))
            except ShardmillError as error:
                channel.put_nowait(error)


def _end_with_the_run() -> None:
    """Standard input closes when the run's process ends, however that happens. Nothing may hold a GPU after that."""
    os.read(0, 1)
    os._exit(1)
