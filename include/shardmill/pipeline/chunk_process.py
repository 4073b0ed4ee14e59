"""A process that generates and encodes chunks for a run, and the run's handle on it.

The run sends a `_Setup`, and then the number of each chunk. The process answers with progress and log records, with
each shard, after which it waits until the run has taken that, and at last with the chunk's receipt or an error.
"""

import logging
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass
from logging.handlers import QueueHandler
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import pyarrow as pa

from shardmill.errors import ShardmillError
from shardmill.metadata.manifest import Receipt
from shardmill.parquet.writing.shards import Encoded
from shardmill.pipeline.generate import Generation
from shardmill.pipeline.plan import Plan
from shardmill.pipeline.run import Run
from shardmill.pipeline.write import encode
from shardmill.runtime.progress import Progress
from shardmill.sources.local_modules import program_path
from shardmill.sources.source import Worker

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
