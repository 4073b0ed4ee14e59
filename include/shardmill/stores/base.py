"""What every store provides."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from time import time
from typing import Self

from shardmill.metadata import paths
from shardmill.metadata.head import Head
from shardmill.metadata.manifest import Manifest, Receipt, Receipts, Shard
from shardmill.metadata.paths import Note


@dataclass(frozen=True)
class Entry:
    """A file in a listing."""

    path: str
    size: int
    version: str  # changes whenever the content may have
    sha256: str | None = None
    crc32c: str | None = None


@dataclass(frozen=True)
class Commit:
    before: Head | None
    version: str | None  # of the head that `before` was read from
    after: Head
    changes: Mapping[str, Manifest | None]


class Store(ABC):
    """A location. Paths are relative to it. Every request has a time-out, and transient errors are retried."""

    location: str
    revision: str | None = None  # set on a store that is pinned to one moment

    @abstractmethod
    def entries(self, folder: str = "") -> list[Entry]:
        """All the files under a folder, sorted; none if it does not exist."""

    @abstractmethod
    def stat(self, path: str) -> Entry | None: ...

    @abstractmethod
    def read(self, path: str, start: int = 0, length: int | None = None) -> bytes: ...

    @abstractmethod
    def read_versioned(self, path: str) -> tuple[bytes | None, str | None]:
        """A file's content, or None if it is absent, and the version that a conditional write would expect."""

    @abstractmethod
    def prepare(self) -> None:
        """Create the location if that is ours to do, and fail now if we may not write there."""

    @abstractmethod
    def staging(self, run: str, checkpoint_seconds: float = 0) -> "Staging": ...

    @abstractmethod
    def runs(self) -> list[str]:
        """The runs that have left something here."""

    @abstractmethod
    def commit(self, commit: Commit, staging: "Staging | None") -> None:
        """Swap the head in one step, or raise `ConflictError`. After a `TransientError` it may have been swapped."""

    def settle(self) -> None:  # noqa: B027
        """Bring `data/` and the card level with the head, where a commit does not do that by itself."""

    def at(self, revision: str | None = None) -> Self:
        """This store pinned to a revision, by default the current one, if it keeps history."""
        return self

    def places(self, shard: str) -> Sequence[str]:
        """Where to look for a published shard, in turn."""
        return (shard,)

    def local_path(self, path: str) -> Path | None:
        return None

    def link(self) -> str | None:
        """A web page that shows the location."""
        return None

    def fault(self, entry: Entry | None, shard: Shard) -> str | None:
        """How a listed file differs from the shard that it should be, if it does."""
        if entry is None:
            return "it is missing"
        if entry.size != shard.size:
            return f"expected {shard.size:,} bytes, found {entry.size:,}"
        for kind in ("sha256", "crc32c"):
            if getattr(entry, kind) not in (None, getattr(shard, kind)):
                return f"expected {kind} {getattr(shard, kind)}, found {getattr(entry, kind)}"
        return None


class Staging(ABC):
    """Where the attempts at one plan keep their shards and notes until they are published."""

    def __init__(self, store: Store, run: str) -> None:
        self.store = store
        self.run = run
        self.folder = f"{paths.RUNS}/{run}"

    @abstractmethod
    def put(self, shard: Shard, file: Path) -> None:
        """Send a shard. The file may be deleted as soon as this returns. Safe to call from several threads."""

    @abstractmethod
    def write(self, note: Note, data: bytes) -> None: ...

    @abstractmethod
    def flush(self) -> None:
        """Make all that was put, written or left so far visible to other machines."""

    @abstractmethod
    def discard(self) -> None:
        """Remove the run's notes."""

    @abstractmethod
    def view(self) -> Store:
        """The store in which the notes and the staged shards can be read."""

    @abstractmethod
    def _shards_in(self, folder: str) -> Iterable[tuple[str, Entry]]:
        """The published or staged shards under a folder of `data/`, each with its path once published."""

    def leave(self, attempt: str, receipt: Receipt) -> None:
        self._write_receipts(attempt, [receipt])

    def _write_receipts(self, attempt: str, receipts: Sequence[Receipt]) -> None:
        chunks = [receipt.chunk for receipt in receipts]
        note = Note(attempt, "receipts", int(time()), min(chunks), max(chunks))
        self.write(note, Receipts(receipts=tuple(receipts)).dump())

    def notes(self) -> list[Note]:
        names = (entry.path.rpartition("/")[2] for entry in self.view().entries(self.folder))
        return [note for note in map(Note.parse, names) if note]

    def read(self, note: Note) -> bytes:
        return self.view().read(f"{self.folder}/{note}")

    def find(self, folder: str) -> dict[str, list[Entry]]:
        found: dict[str, list[Entry]] = {}
        for path, entry in self._shards_in(folder):
            found.setdefault(path, []).append(entry)
        return found

    def fault(self, copies: Sequence[Entry], shard: Shard) -> str | None:
        """What is wrong with a shard, unless one of the listed copies is right."""
        faults = [self.store.fault(entry, shard) for entry in copies] or [self.store.fault(None, shard)]
        return faults[0] if all(faults) else None

    def faults(self, shards: Collection[Shard]) -> dict[str, str]:
        """What is wrong with each shard that could not be published from here right now."""
        faults: dict[str, str] = {}
        for _ in range(2):  # another writer may move a shard between two listings
            found: dict[str, list[Entry]] = {}
            for folder in paths.covering({paths.folder_of(shard.path) for shard in shards}):
                found |= self.find(folder)
            faults = {shard.path: fault for shard in shards if (fault := self.fault(found.get(shard.path, []), shard))}
            shards = [shard for shard in shards if shard.path in faults]
        return faults
