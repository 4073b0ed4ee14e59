"""A dataset in a folder, local or mounted."""

import os
import shutil
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from stat import S_ISDIR
from uuid import uuid4

import xxhash
from filelock import FileLock, Timeout

from shardmill.errors import NotFoundError, StoreError, TransientError, disk_errors
from shardmill.metadata import paths
from shardmill.metadata.manifest import Shard
from shardmill.stores.base import Entry
from shardmill.stores.objects import ObjectStore
from shardmill.stores.retries import timeout
from shardmill.stores.snapshots import crc32c

_LOCK = f"{paths.META}/lock"
_linking = threading.Lock()


class FolderStore(ObjectStore):
    def __init__(self, root: Path) -> None:
        self.root = root.expanduser().absolute()
        self.location = str(self.root)
        self._checksums: dict[str, str] = {}  # by file version

    def local_path(self, path: str) -> Path:
        return self.root / path

    def entries(self, folder: str = "") -> list[Entry]:
        def complain(error: OSError) -> None:
            if not isinstance(error, FileNotFoundError | NotADirectoryError):
                raise error

        with disk_errors(self.root):
            found = [
                self.stat(f"{parent[len(self.location) :]}/{name}".lstrip("/"))
                for parent, _, names in os.walk(self.root / folder, onerror=complain, followlinks=True)
                for name in names
            ]
        return sorted(filter(None, found), key=lambda entry: entry.path)

    def stat(self, path: str) -> Entry | None:
        with suppress(NotFoundError), disk_errors(self.root):
            status = os.stat(f"{self.location}/{path}")  # noqa: PTH116 (listings call this for every file)
            if not S_ISDIR(status.st_mode):
                return Entry(path, status.st_size, f"{status.st_size}-{status.st_mtime_ns}")
        return None

    def read(self, path: str, start: int = 0, length: int | None = None) -> bytes:
        with disk_errors(self.root), (self.root / path).open("rb") as file:
            file.seek(start)
            return file.read(length)

    def read_versioned(self, path: str) -> tuple[bytes | None, str | None]:
        with suppress(NotFoundError), disk_errors(self.root), (self.root / path).open("rb") as file:
            data, status = file.read(), os.fstat(file.fileno())
            return data, f"{status.st_ino}-{status.st_mtime_ns}-{xxhash.xxh3_64_hexdigest(data)}"
        return None, None

    def fault(self, entry: Entry | None, shard: Shard) -> str | None:
        if entry and entry.size == shard.size:  # no server vouches for a folder, so the file is read, once
            key = f"{shard.path}-{entry.version}"
            if key not in self._checksums:
                with suppress(NotFoundError), disk_errors(self.root), (self.root / entry.path).open("rb") as file:
                    self._checksums[key] = f"{crc32c(file):08x}"
            entry = replace(entry, crc32c=self._checksums[key]) if key in self._checksums else None
        return super().fault(entry, shard)

    def prepare(self) -> None:
        if self.root.exists() and not self.root.is_dir():
            raise StoreError(f"{self.root} is a file; a destination is a folder.")
        nearest = next(folder for folder in (self.root, *self.root.parents) if folder.exists())
        if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
            raise StoreError(f"{self.root} cannot be written: {nearest} is not a folder that this user may write to.")

    def write(self, path: str, data: bytes) -> None:
        self._create(path, lambda temporary: temporary.write_bytes(data))

    def swap(self, path: str, data: bytes, version: str | None) -> None:
        with disk_errors(self.root):
            try:
                with FileLock(self.root / _LOCK, timeout=timeout()):
                    if self.read_versioned(path)[1] != version:
                        raise self._lost_race(path)
                    self.write(path, data)
            except Timeout:
                raise TransientError(f"{self.root / _LOCK} is held by another writer.") from None

    def upload(self, path: str, file: Path, shard: Shard) -> None:
        def fill(temporary: Path) -> None:
            # A link saves the copy, but only one destination may have it: each must hold its own bytes.
            with _linking, suppress(OSError):
                if file.stat().st_nlink == 1:
                    return temporary.hardlink_to(file)
            shutil.copyfile(file, temporary)
            return None

        self._create(path, fill)

    def move(self, source: str, target: str) -> None:
        with disk_errors(self.root):
            self._in_folder(self.root / target, lambda: (self.root / source).replace(self.root / target))
            _sync((self.root / target).parent)
        self._prune(source)

    def delete(self, path: str) -> None:
        with disk_errors(self.root):
            (self.root / path).unlink(missing_ok=True)
        self._prune(path)

    def _create(self, path: str, fill: Callable[[Path], object]) -> None:
        """Make a file appear whole and durable, or not at all."""
        target = self.root / path
        temporary = target.with_name(f".{uuid4().hex}.partial")
        with disk_errors(self.root):
            try:
                self._in_folder(target, lambda: fill(temporary))
                _sync(temporary)
                temporary.replace(target)
                _sync(target.parent)
            finally:
                temporary.unlink(missing_ok=True)

    def _in_folder(self, target: Path, action: Callable[[], object]) -> object:
        for _ in range(3):  # another writer may prune the empty folder before we use it
            with suppress(FileNotFoundError):
                target.parent.mkdir(parents=True, exist_ok=True)
                return action()
        self._prune(target.relative_to(self.root).as_posix())
        raise NotFoundError(f"{target}: the file to put there is gone.")

    def _prune(self, path: str) -> None:
        with suppress(OSError):
            while path := paths.folder_of(path):
                (self.root / path).rmdir()


def _sync(path: Path) -> None:
    with suppress(FileNotFoundError):  # already moved on by another writer
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
