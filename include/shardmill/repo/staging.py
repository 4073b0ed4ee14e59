"""Where work waits at a destination until it is published."""

import time
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from shardmill.metadata import paths
from shardmill.metadata.manifest import Receipt, Receipts, Shard
from shardmill.metadata.paths import Note
from shardmill.repo import stored_shards
from shardmill.repo.log import Log
from shardmill.runtime.stopping import sleep
from shardmill.runtime.threads import parallel_map
from shardmill.storage.interface import Entry, Storage
from shardmill.storage.retries import commit_seconds

_MOST_TURNS = 32  # more tasks than this share turns, so that no wait is longer than a few minutes
Copies = dict[str, list[Entry]]  # by the path that a shard has once published, the files that could be it


@dataclass(frozen=True)
class Turn:
    """One task's place among those of a run. They cannot talk to each other, so the clock says whose turn it is."""

    task: int = 0
    tasks: int = 1

    def wait(self) -> None:
        """A clock that is wrong costs a refused commit, and nothing else."""
        one_round = min(self.tasks, _MOST_TURNS) * commit_seconds()
        if self.tasks > 1 and one_round:
            sleep((self.task * commit_seconds() - time.time()) % one_round)


class Staging(ABC):
    """The shards and notes of all the attempts at one plan."""

    def __init__(self, storage: Storage, run: str) -> None:
        self.storage = storage
        self.run = run
        self.folder = f"{paths.RUNS}/{run}"
        self.turn = Turn()  # among the tasks that share it

    @abstractmethod
    def put(self, shard: Shard, file: Path) -> None:
        """Send a shard. The file may be deleted as soon as this returns. Safe to call from several threads."""

    @abstractmethod
    def write_note(self, note: Note, data: bytes = b"{}") -> None: ...

    @abstractmethod
    def flush(self) -> None:
        """Make all that was put or written so far visible to other machines."""

    @abstractmethod
    def discard(self, notes: Sequence[Note] | None = None) -> None:
        """Remove the run's notes. If they are given, any that have been written since are spared."""

    @abstractmethod
    def views(self) -> list[Storage]:
        """Return the storages in which staged shards can be read. The first has the notes."""

    def recall(self, log: Log, shards: Collection[str]) -> None:  # noqa: B027
        """Count as staged those of these shards that a commit has removed, and that the destination still keeps."""

    def start_ageing(self) -> None:  # noqa: B027
        """Leave a note of the time in a run that has none, so that `gc` can later tell that it is abandoned."""

    def take_back(self, files: Collection[str]) -> None:  # noqa: B027
        """Make sure that no `gc` which is under way deletes these files."""

    @abstractmethod
    def copies_in(self, folder: str) -> Copies:
        """List the published and the staged shards of a folder of `data/`."""

    def write_receipt(self, attempt: str, receipt: Receipt) -> None:
        self.write_receipts(attempt, [receipt])

    def write_receipts(self, attempt: str, receipts: Sequence[Receipt]) -> None:
        chunks = [receipt.chunk for receipt in receipts]
        note = Note(attempt, "receipts", int(time.time()), min(chunks), max(chunks))
        self.write_note(note, Receipts(writer=3, receipts=tuple(receipts)).dump())

    def notes(self) -> list[Note]:
        names = (entry.path.rpartition("/")[2] for entry in self.views()[0].entries(self.folder))
        return [note for note in map(Note.parse, names) if note]

    def read_note(self, note: Note | str) -> bytes:
        return self.views()[0].read(f"{self.folder}/{note}")

    def fault(self, copies: Copies, shard: Shard) -> str | None:
        """Say what is wrong with a shard, unless one of its copies is right."""
        entries: Iterable[Entry | None] = copies.get(shard.path) or [None]
        faults = [stored_shards.mismatch(self.storage, entry, shard) for entry in entries]
        return faults[0] if all(faults) else None

    def faults(self, shards: Collection[Shard], log: Log | None = None) -> dict[str, str]:
        """Say, by path, what is wrong with each shard that could not be published from here right now.

        Given the destination's log, this also looks for a shard where it was before a commit removed it.
        """
        faults: dict[str, str] = {}
        for _ in range(2):  # another writer may move a shard between two listings
            if log:
                self.recall(log, faults)
            copies: Copies = {}
            for folder in paths.covering(paths.folder_of(shard.path) for shard in shards):
                copies |= self.copies_in(folder)
            found = parallel_map(partial(self.fault, copies), shards)  # a checksum may cost a request
            faults = {shard.path: fault for shard, fault in zip(shards, found, strict=True) if fault}
            shards = [shard for shard in shards if shard.path in faults]
        return faults
