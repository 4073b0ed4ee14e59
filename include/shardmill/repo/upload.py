"""Uploading: shards side by side to all destinations at once, each chunk's receipt after its shards."""

import math
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future, wait
from functools import partial
from pathlib import Path
from typing import Protocol, Self

from shardmill.metadata import paths
from shardmill.metadata.manifest import Receipt, Shard
from shardmill.repo.staging import Copies, Staging, Turn
from shardmill.runtime.stopping import is_stop
from shardmill.runtime.threads import ThreadPool
from shardmill.runtime.timings import Timings
from shardmill.spec.keys import TRANSFERS, Settings

_SECONDS_FOR_RECEIPTS = 1
_SECONDS_FOR_CHECKPOINT = 3


class ShardSink(Protocol):
    """Takes each chunk's shards, and then its receipt: the `Uploader`, or whatever hands them on to that."""

    def send(self, chunk: int, shard: Shard, file: Path) -> None: ...

    def finish(self, receipt: Receipt) -> None: ...


class _Lane:
    """The transfers to one destination."""

    def __init__(self, name: str, staging: Staging, transfers: int) -> None:
        self.name = name
        self.staging = staging
        self.shards = ThreadPool(transfers, "upload")
        self.receipts = ThreadPool(transfers, "receipt")
        self.unsent: set[Path] = set()
        self.unreceipted: dict[int, list[Future[None]]] = {}  # by chunk
        self._copies: dict[str, Copies] = {}  # by folder, as they were before anything was sent there
        self._listing = threading.Lock()

    def send(self, shard: Shard, file: Path) -> None:
        folder = paths.folder_of(shard.path)
        with self._listing:
            if folder not in self._copies and len(self._copies) >= paths.FOLDERS_LISTED_SINGLY:
                folder = paths.DATA
            if folder not in self._copies:
                self._copies[folder] = self.staging.copies_in(folder)
        if self.staging.fault(self._copies[folder], shard):
            self.staging.put(shard, file)

    def write_receipt(self, attempt: str | None, receipt: Receipt, after: list[Future[None]]) -> None:
        if attempt and not any(future.exception() for future in after):
            self.staging.write_receipt(attempt, receipt)

    def save(self) -> None:
        self.shards.join()
        self.receipts.join()
        self.staging.flush()


class Uploader:
    """`send` waits while `transfers` shards are on their way, which is what bounds the local disk."""

    def __init__(
        self,
        stagings: Mapping[str, Staging],
        settings: Settings,
        timings: Timings,
        attempt: str | None,
        finished: Callable[[Receipt], object],
        delete_sent: bool = True,
    ) -> None:
        """`stagings` are by the name under which each is timed. Without an `attempt`, no receipt is stored there.

        `finished` gets each receipt, once that is on its way.
        """
        # By default, twice as many are sent at once if they take no more room than the usual number of full ones.
        self._most = settings.transfers or 2 * TRANSFERS
        self._room = math.inf if settings.transfers else (TRANSFERS - 0.5) * settings.shard_size
        self._lanes = [_Lane(name, staging, self._most) for name, staging in stagings.items()]
        self._timings = timings
        self._attempt = attempt
        self._finished = finished
        self._delete_sent = delete_sent
        self._sizes: dict[Path, int] = {}  # of the shards that are on their way
        self._change = threading.Condition()
        self._error: BaseException | None = None
        self._receipts_under_way: set[Future[None]] = set()

    def __enter__(self) -> Self:
        return self

    def send(self, chunk: int, shard: Shard, file: Path) -> None:
        """Start sending a shard. Several threads may call this, each with chunks of its own."""
        with self._timings.waiting_for(max(self._lanes, key=lambda lane: len(lane.unsent)).name), self._change:
            self._change.wait_for(lambda: len(self._sizes) < self._most and sum(self._sizes.values()) < self._room)
            self._raise_any_error()
            self._sizes[file] = shard.size
            for lane in self._lanes:
                lane.unsent.add(file)
        for lane in self._lanes:
            future = lane.shards.submit(lane.send, shard, file)
            lane.unreceipted.setdefault(chunk, []).append(future)
            future.add_done_callback(partial(self._sent, lane, file))

    def finish(self, receipt: Receipt) -> None:
        """Write the receipt at each destination once its chunk's shards have arrived there."""
        for lane in self._lanes:
            after = lane.unreceipted.pop(receipt.chunk, [])
            future = lane.receipts.submit(lane.write_receipt, self._attempt, receipt, after)
            self._receipts_under_way.add(future)
            future.add_done_callback(self._note_error)
            future.add_done_callback(self._receipts_under_way.discard)
        self._raise_any_error()
        self._finished(receipt)

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if is_stop(error):
            self._save_in_haste()
            return
        try:  # Even after a failure, what is under way is finished and saved: the next attempt starts from there.
            with ThreadPool(len(self._lanes)) as pool:
                for lane, saving in [(lane, pool.submit(lane.save)) for lane in self._lanes]:
                    with self._timings.waiting_for(lane.name):
                        self._note_error(saving)
        except BaseException as late_error:
            if is_stop(late_error):
                self._save_in_haste()
            raise
        if error is None:
            self._raise_any_error()

    def _sent(self, lane: _Lane, file: Path, future: Future[None]) -> None:
        self._note_error(future)
        with self._change:
            lane.unsent.remove(file)
            if not any(file in other.unsent for other in self._lanes):
                del self._sizes[file]
                self._change.notify_all()
                if self._delete_sent:
                    file.unlink(missing_ok=True)

    def _save_in_haste(self) -> None:
        """Save the finished chunks if that can be done in a few seconds. Airflow allows five before it kills a task."""
        wait(self._receipts_under_way.copy(), _SECONDS_FOR_RECEIPTS)
        for lane in self._lanes:
            lane.shards.stop()
            lane.receipts.stop()
            lane.staging.turn = Turn()
        with ThreadPool(len(self._lanes)) as pool:
            wait([pool.submit(lane.save) for lane in self._lanes], _SECONDS_FOR_CHECKPOINT)
            pool.stop()

    def _note_error(self, future: Future[None]) -> None:
        error = future.exception()
        self._error = self._error or error

    def _raise_any_error(self) -> None:
        if self._error:
            raise self._error
