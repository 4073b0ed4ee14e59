"""Files in a folder, local or mounted."""

import os
import shutil
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from stat import S_ISDIR
from weakref import WeakKeyDictionary

import xxhash
from filelock import FileLock, Timeout

from shardmill.errors import ConflictError, DiskFullError, NotFoundError, StoreError, TransientError, disk_errors
from shardmill.locations import Credentials, Location
from shardmill.metadata import paths
from shardmill.runtime.scratch import sync_to_disk
from shardmill.storage.interface import Entry, RenamingStorage, crc32c
from shardmill.storage.local_files import files_under
from shardmill.storage.retries import timeout

_linking = threading.Lock()
_turns: "WeakKeyDictionary[FolderStorage, threading.Lock]" = WeakKeyDictionary()  # apart, so that a storage pickles
_COARSEST_TICK = 2_000_000_000  # nanoseconds between two times of a file, on any file system


class FolderStorage(RenamingStorage):
    """A file gets its name, or loses it, under one lock. That is what makes a conditional swap or deletion atomic."""

    def __init__(self, location: Location, credentials: Credentials) -> None:
        self.location = location
        self.root = Path(location.path)
        self._checksums: dict[tuple[int, int, int], str] = {}  # by inode, size and time, which a move leaves alone

    def local_path(self, path: str) -> Path:
        return self.root / path

    def entries(self, folder: str = "") -> list[Entry]:
        found = (self.stat(f"{folder}/{name}".lstrip("/")) for name in files_under(self.root / folder))
        return sorted(filter(None, found), key=lambda entry: entry.path)

    def stat(self, path: str) -> Entry | None:
        try:
            status = os.stat(f"{self.location.path}/{path}")  # noqa: PTH116 (listings call this for every file)
        except OSError:
            with suppress(NotFoundError), disk_errors(self.root):
                raise
            return None
        if S_ISDIR(status.st_mode):
            return None
        version, generation = f"{status.st_size}-{status.st_mtime_ns}", f"{status.st_ino}-{status.st_ctime_ns}"
        return Entry(path, status.st_size, version, generation=generation, changed=status.st_ctime)

    def read(self, path: str, start: int = 0, length: int | None = None) -> bytes:
        with disk_errors(self.root), (self.root / path).open("rb") as file:
            file.seek(start)
            return file.read(length)

    def read_versioned(self, path: str) -> tuple[bytes | None, str | None]:
        with suppress(NotFoundError), disk_errors(self.root), (self.root / path).open("rb") as file:
            data = file.read()
            status = os.fstat(file.fileno())
            return data, f"{status.st_ino}-{status.st_mtime_ns}-{xxhash.xxh3_64_hexdigest(data)}"
        return None, None

    def checksummed(self, entry: Entry) -> Entry | None:
        """No server vouches for a folder, so the file is read, once."""
        with suppress(NotFoundError), disk_errors(self.root), (self.root / entry.path).open("rb") as file:
            status = os.fstat(file.fileno())
            identity = (status.st_ino, status.st_size, status.st_mtime_ns)
            if identity not in self._checksums:
                self._checksums[identity] = f"{crc32c(file):08x}"
            return replace(entry, crc32c=self._checksums[identity])
        return None

    def prepare(self, private: bool) -> None:
        if self.root.exists() and not self.root.is_dir():
            raise StoreError(f"{self.root} is a file; a destination is a folder.")
        nearest = next(folder for folder in (self.root, *self.root.parents) if folder.exists())
        if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
            raise StoreError(f"{self.root} cannot be written: {nearest} is not a folder that this user may write to.")

    def write(self, path: str, data: bytes) -> None:
        with self._partial(lambda partial: partial.write_bytes(data)) as partial:
            self._rename(partial, path)

    def swap(self, path: str, data: bytes, version: str | None) -> None:
        def check_version() -> None:
            if self.read_versioned(path)[1] != version:
                raise ConflictError(f"{self.location}: another writer changed {path} first.")

        try:
            with self._partial(lambda partial: partial.write_bytes(data)) as partial:
                self._rename(partial, path, check_version)
        except DiskFullError:
            if self.read_if_there(path) != data:
                raise
            # The same bytes need only a new version. A later time gives them one, and takes no room.
            with disk_errors(self.root), self._locked():
                check_version()
                later = (self.root / path).stat().st_mtime_ns + _COARSEST_TICK
                os.utime(self.root / path, ns=(later, later))
            sync_to_disk(self.root / path)

    def upload(self, path: str, file: Path, crc32c: str, name: str) -> None:
        def link_or_copy(partial: Path) -> None:
            # A link saves the copy, but only one destination may have it: each must hold its own bytes.
            with _linking, suppress(OSError):
                if file.stat().st_nlink == 1:
                    partial.hardlink_to(file)
                    return
            shutil.copyfile(file, partial)

        with self._partial(link_or_copy) as partial:
            self._rename(partial, path)
        self.checksummed(Entry(path, 0, ""))  # now, beside other work, and not while a run waits at its end

    def move(self, source: str, target: str) -> None:
        with disk_errors(self.root):
            self._rename(self.root / source, target)

    def delete(self, path: str, generation: str | None = None) -> bool:
        with disk_errors(self.root), self._locked():
            return self._unlink(path, generation)

    def delete_exclusively(self, choose: Callable[[], Iterable[Entry]]) -> list[Entry]:
        with disk_errors(self.root), self._locked():
            return [entry for entry in choose() if self._unlink(entry.path, entry.generation)]

    def _unlink(self, path: str, generation: str | None) -> bool:
        entry = self.stat(path)
        if entry is None or generation not in (None, entry.generation):
            return False
        (self.root / path).unlink(missing_ok=True)
        self._prune((self.root / path).parent)
        return True

    @contextmanager
    def _partial(self, fill: Callable[[Path], object]) -> Iterator[Path]:
        """Make a durable file out of sight, so that it can then appear whole or not at all."""
        partial = self.root / paths.new_partial()
        with disk_errors(self.root):
            try:
                partial.parent.mkdir(parents=True, exist_ok=True)
                fill(partial)
                sync_to_disk(partial)
                yield partial
            finally:
                partial.unlink(missing_ok=True)

    def _rename(self, source: Path, path: str, check: Callable[[], None] = lambda: None) -> None:
        target = self.root / path
        with self._locked():
            check()
            source.stat()  # fails before a folder is made for nothing
            target.parent.mkdir(parents=True, exist_ok=True)
            source.replace(target)
            self._prune(source.parent)
        sync_to_disk(target.parent)

    @contextmanager
    def _locked(self) -> Iterator[None]:
        """Threads queue first, since waiting for the file's lock is polling."""
        turn = _turns.setdefault(self, threading.Lock())
        has_turn = turn.acquire(timeout=timeout())
        try:
            with FileLock(self.root / paths.LOCK, timeout=timeout(), poll_interval=0.002):
                yield
        except Timeout:
            raise TransientError(f"{self.root / paths.LOCK} is held by another writer.") from None
        finally:
            if has_turn:
                turn.release()

    def _prune(self, folder: Path) -> None:
        """Remove the folders that have become empty, but for the one that is filled without the lock."""
        with suppress(OSError):
            while folder not in (self.root, self.root / paths.PARTIAL):
                folder.rmdir()
                folder = folder.parent
