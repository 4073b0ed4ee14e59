"""What every storage provides, and the two ways in which one can be written."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from types import MappingProxyType
from typing import Any, BinaryIO, ClassVar, Literal, Self

import google_crc32c

from shardmill.errors import NotFoundError, StoreError
from shardmill.locations import Location
from shardmill.storage.retries import retry


@dataclass(frozen=True)
class Entry:
    """A file in a listing."""

    path: str
    size: int
    version: str  # changes whenever the content may have
    sha256: str | None = None
    crc32c: str | None = None
    md5: str | None = None  # only where it is known to be that of the content, which an ETag is not
    generation: str = ""  # in a renaming storage: changes whenever the file is written or moved, and never recurs
    changed: float = field(default=0, compare=False)  # in an object storage: when it came or was last written
    is_gzipped: bool = False  # by the store, as `Content-Encoding` says; size and checksum are of the packed bytes


@dataclass(frozen=True)
class Revision:
    id: str
    time: datetime


class Storage(ABC):
    """The files at a location. Paths are relative to it. Requests time out, and transient errors are retried."""

    family: ClassVar[Literal["objects", "branches"]]  # the two ways in which a storage can be written
    why_files_expire: ClassVar[str]  # for a message about a snapshot whose files have gone
    keeps_deleted_files = "backups and snapshots of the disk"  # where a file may last after it has been deleted

    location: Location
    revision: str | None = None  # set on a storage that is pinned to one moment
    at_hand: Mapping[str, bytes] = MappingProxyType({})  # files that need no request, while this is set
    files_a_commit = 4000  # how many to change at once, where a change can be divided

    @abstractmethod
    def entries(self, folder: str = "") -> list[Entry]:
        """List all the files under a folder, sorted; none if it does not exist."""

    @abstractmethod
    def stat(self, path: str) -> Entry | None: ...

    @abstractmethod
    def read(self, path: str, start: int = 0, length: int | None = None) -> bytes: ...

    @abstractmethod
    def read_versioned(self, path: str) -> tuple[bytes | None, str | None]:
        """Return a file's content, or None if it is absent, and the version that a conditional write would expect."""

    @abstractmethod
    def prepare(self, private: bool) -> None:
        """Create the location if that is ours to do, and fail now if we may not write there."""

    def is_public(self) -> bool:
        """Whether anyone may read the location, as far as the storage tells."""
        return False

    def check_paths(self, samples: Sequence[str]) -> None:  # noqa: B027
        """Fail now if the storage would silently leave out a file that is written to one of these paths."""

    def read_if_there(self, path: str) -> bytes | None:
        try:
            return self.at_hand.get(path) or self.read(path)
        except NotFoundError:
            return None

    def latest(self) -> Self:
        """Return this storage pinned to its current revision, if it has revisions."""
        return self

    def at(self, revision: str | None) -> Self:
        """Return this storage pinned to a revision, if it has them and one is given."""
        return self

    def revisions(self) -> list[Revision]:
        """List the commits of the main branch, newest first; none if the storage keeps no earlier revisions."""
        return []

    def last_change(self, entries: Iterable[Entry]) -> float:
        """Return the Unix time since which none of these files has come or changed."""
        return max(entry.changed for entry in entries)

    def places_to_look(self, path: str, waiting: str) -> Sequence[str]:
        """Return where to look, in turn, for a file that a change in several steps moves between two paths."""
        return (path,)

    def ask_row_counts(self, config: str | None, server: str | None) -> Any:
        """Return the answer of a dataset server on the sizes of the splits, or None if the storage has no such."""
        return None

    def checksummed(self, entry: Entry) -> Entry | None:
        """Return the entry with a checksum, where the listing gave none. None means that the file has gone."""
        return entry

    def local_path(self, path: str) -> Path | None:
        return None

    def link(self) -> str | None:
        """Return the address of a web page that shows the location."""
        return None


class ObjectStorage(Storage):
    """A storage in which one file at a time changes atomically. It either renames files or copies them."""

    family = "objects"
    why_files_expire = "`gc` or a purge has removed some of its files"

    def places_to_look(self, path: str, waiting: str) -> Sequence[str]:
        return (path, waiting) * 2  # twice, since it may move while we look

    @abstractmethod
    def write(self, path: str, data: bytes) -> None: ...

    @abstractmethod
    def swap(self, path: str, data: bytes, version: str | None) -> None:
        """Write only over `version` (None: only if absent), or raise `ConflictError`. Not retried: read back first."""

    @abstractmethod
    def upload(self, path: str, file: Path, crc32c: str, name: str) -> None:
        """Store a local file that has this checksum. Messages call it `name`."""

    @abstractmethod
    def delete(self, path: str) -> object:
        """Remove a file if it exists."""


class RenamingStorage(ObjectStorage):
    """Its files have generations that never recur, so a request that comes late can be made to do nothing."""

    @abstractmethod
    def move(self, source: str, target: str) -> None:
        """Rename atomically, over the target if it exists; `NotFoundError` if the source does not."""

    @abstractmethod
    def delete(self, path: str, generation: str | None = None) -> bool:
        """Remove a file if it exists and, where one is given, still has this generation. Return whether it did."""

    def delete_exclusively(self, choose: Callable[[], Iterable[Entry]]) -> list[Entry]:
        """Delete the files that `choose` returns, and return them. No file changes from its start until they are gone.

        `choose` may only read. A file that no longer has the generation of its entry stays.
        """
        raise StoreError(f"{self.location} is full, and has no lock under which files could be deleted safely.")


class CopyingStorage(ObjectStorage):
    """It cannot rename, its versions may follow from the content, and a delete takes whatever has the name by then."""

    @abstractmethod
    def copy(self, source: str, target: str) -> None:
        """Copy within the storage, over the target if it exists; `NotFoundError` if the source does not."""

    @abstractmethod
    def delete_once(self, path: str) -> None:
        """Send one request to remove a file. After a `TransientError` that request may still be on its way."""

    def delete(self, path: str) -> None:
        retry(lambda: self.delete_once(path))


@dataclass(frozen=True)
class Write:
    path: str
    data: bytes


@dataclass(frozen=True)
class Uploaded:
    """A file that a storage has received, and that no commit names yet."""

    path: str
    handle: object


@dataclass(frozen=True)
class Copy:
    """The file that lies at the same path in another revision."""

    path: str
    revision: str


@dataclass(frozen=True)
class Delete:
    path: str


Edit = Write | Uploaded | Copy | Delete


class BranchingStorage(Storage):
    """A storage like a git repo, in which one commit changes any number of files and earlier revisions are kept."""

    family = "branches"
    why_files_expire = "the repo's history was squashed"
    files_a_commit = 100  # as the Hub advises

    def check_card(self, card: bytes) -> None:
        """Fail now if the storage would refuse this dataset card."""

    @abstractmethod
    def upload(self, files: Mapping[str, Path | bytes]) -> list[Uploaded]:
        """Send files ahead of the commit that will name them."""

    @abstractmethod
    def commit(self, edits: Sequence[Edit], message: str, parent: str | None = None, branch: str | None = None) -> None:
        """Raise `ConflictError` if the branch has moved on from `parent`. Not retried: read back first."""

    @abstractmethod
    def revisions(self) -> list[Revision]: ...

    @abstractmethod
    def branches(self) -> list[str]: ...

    @abstractmethod
    def create_branch(self, name: str) -> None:
        """Start a branch from the main one, unless it exists."""

    @abstractmethod
    def delete_branch(self, name: str) -> None:
        """Remove a branch if it exists."""

    @abstractmethod
    def tags(self) -> list[str]:
        """List the whole repo's tags. Each name is a revision for `at`."""

    @abstractmethod
    def create_tag(self, name: str, revision: str) -> None:
        """Name a revision, unless the name is taken."""

    @abstractmethod
    def delete_tag(self, name: str) -> None:
        """Remove a tag if it exists."""

    @abstractmethod
    def root(self) -> Self:
        """Return the storage of the whole repo, of which this may be one folder."""

    @abstractmethod
    def of_config(self, name: str) -> Self:
        """Return the storage of one folder at the repo's root."""

    @abstractmethod
    def destroy(self, sha256s: Collection[str]) -> None:
        """Remove the content of large files from every revision that has them, for good."""

    @abstractmethod
    def squash(self) -> None:
        """Make the main branch one commit. Earlier revisions last only where a tag or another branch leads to them."""


def crc32c(file: BinaryIO, checksum: int = 0) -> int:
    """Return the checksum of the rest of a file, going on from that of what came before."""
    while block := file.read(1 << 18):
        checksum = google_crc32c.extend(checksum, block)
    return checksum
