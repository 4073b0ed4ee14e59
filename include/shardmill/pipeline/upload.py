"""Uploading: shards side by side to all destinations at once, each chunk's receipt after its shards."""

import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future, wait
from pathlib import Path
from types import TracebackType
from typing import Self

from shardmill.errors import ShardmillError
from shardmill.metadata import paths
from shardmill.metadata.manifest import Receipt, Shard
from shardmill.pipeline.run import Run
from shardmill.repo.staging import Copies, Staging, Turn
from shardmill.runtime.stopping import is_stop
from shardmill.runtime.threads import ThreadPool

_SECONDS_FOR_RECEIPTS = 1
_SECONDS_FOR_CHECKPOINT = 3


class _Lane:
    """The transfers to one destination."""

    def __init__(self, name: str, staging: Staging, transfers: int) -> None:
        self.name = name
        self.under_way: set[Future[None]] = set()
        self.staging = staging
        self.shards = ThreadPool(transfers, "upload")
        self.receipts = ThreadPool(transfers, "receipt")
        self.unreceipted: dict[int, list[Future[None]]] = {}  # by chunk
        self._copies: dict[str, Copies] = {}  # by folder, as they were before anything was sent there
        self._listing = threading.Lock()

    def send(self, shard: Shard, file: Path) -> None:
        folder = paths.folder_of(shard.path)
        with self._listing:
            if folder not in self._copies:
                self._copies[folder] = self.staging.copies_in(folder)
        if self.staging.fault(self._copies[folder], shard):
            self.staging.put(shard, file)

    def write_receipt(self, attempt: str, receipt: Receipt, after: list[Future[None]]) -> None:
        if not any(future.exception() for future in after):
            self.staging.write_receipt(attempt, receipt)


class Uploader:
    """`send` waits while `transfers` shards are on their way, which is what bounds the local disk."""

    def __init__(self, run: Run, keys: Iterable[str], finished: Callable[[Receipt], object], delete_sent: bool) -> None:
        """`keys` name the destinations. `finished` gets each receipt, once that is on its way."""
        transfers = run.plan.settings.transfers
        self._lanes = [_Lane(run.upload_stage(key), run.stagings[key], transfers) for key in keys]
        self._run = run
        self._finished = finished
        self._delete_sent = delete_sent
        self._slots = threading.Semaphore(transfers)
        self._lock = threading.Lock()
        self._error: BaseException | None = None
        self._receipts_under_way: set[Future[None]] = set()

    def __enter__(self) -> Self:
        return self

    def send(self, chunk: int, shard: Shard, file: Path) -> None:
        """Start sending a shard. Several threads may call this, each with chunks of its own."""
        with self._run.timings.waiting_for(max(self._lanes, key=lambda lane: len(lane.under_way)).name):
            self._slots.acquire()
        if self._error:
            self._slots.release()  # for the next thread that waits
            raise self._error
        waiting = len(self._lanes)

        def sent(future: Future[None]) -> None:
            nonlocal waiting
            self._note_error(future)
            with self._lock:
                waiting -= 1
                if waiting:
                    return
            if self._delete_sent:
                file.unlink(missing_ok=True)
            self._slots.release()

        for lane in self._lanes:
            future = lane.shards.submit(lane.send, shard, file)
            lane.unreceipted.setdefault(chunk, []).append(future)
            lane.under_way.add(future)
            future.add_done_callback(lane.under_way.discard)
            future.add_done_callback(sent)

    def finish(self, receipt: Receipt) -> None:
        """Write the receipt at each destination once its chunk's shards have arrived there."""
        for lane in self._lanes:
            after = lane.unreceipted.pop(receipt.chunk, [])
            future = lane.receipts.submit(lane.write_receipt, self._run.plan.attempt, receipt, after)
            self._receipts_under_way.add(future)
            future.add_done_callback(self._note_error)
            future.add_done_callback(self._receipts_under_way.discard)
        self._raise_any_error()
        self._finished(receipt)

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> None:
        if is_stop(error):
            self._save_in_haste()
            return
        try:
            # Even after a failure, what is under way is finished and saved: the next attempt starts from there.
            with ThreadPool(len(self._lanes)) as pool:
                for lane, saved in [(lane, pool.submit(self._save, lane)) for lane in self._lanes]:
                    with self._run.timings.waiting_for(lane.name):
                        saved.result()
        except BaseException as late_error:
            if is_stop(late_error):
                self._save_in_haste()
            raise
        if error is None:
            self._raise_any_error()

    def _save_in_haste(self) -> None:
        """Save the finished chunks if that can be done in a few seconds. Airflow allows five before it kills a task."""
        wait(self._receipts_under_way.copy(), _SECONDS_FOR_RECEIPTS)
        for lane in self._lanes:
            lane.shards.stop()
            lane.receipts.stop()
            lane.staging.turn = Turn()
        with ThreadPool(len(self._lanes)) as pool:
            wait([pool.submit(self._save, lane) for lane in self._lanes], _SECONDS_FOR_CHECKPOINT)
            pool.stop()

    def _save(self, lane: _Lane) -> None:
        lane.shards.join()
        lane.receipts.join()
        try:
            lane.staging.flush()
        except ShardmillError as error:
            self._error = self._error or error

    def _note_error(self, future: Future[None]) -> None:
        self._error = self._error or future.exception()

    def _raise_any_error(self) -> None:
        if self._error:
            raise self._error
