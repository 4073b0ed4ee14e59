"""Sharing a run's chunks among processes on this machine. The run itself uploads, so there is still one writer."""

import logging
import threading
from collections import Counter, deque
from collections.abc import Callable, Iterable
from concurrent.futures import wait
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import mkdtemp

import pyarrow as pa

from shardmill.errors import GeneratorError, disk_errors
from shardmill.metadata.manifest import Receipt
from shardmill.parquet.writing.shards import Encoded
from shardmill.pipeline.chunk_process import ChunkProcess, ProcessDiedError
from shardmill.pipeline.run import Run
from shardmill.runtime.threads import ThreadPool
from shardmill.runtime.units import listed

log = logging.getLogger(__name__)

_TRIES = 2  # at a chunk whose process dies
_DEATHS_IN_A_ROW = 3  # after which a worker is not started again, since its device may be at fault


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
        threads = max(1, pa.cpu_count() // count)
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
                f"chunk {listed(list(map(str, unmade)))} could not be made, since processes kept dying "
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
