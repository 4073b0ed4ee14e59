"""Other people's files: finding them by folder, name or glob in any store, and reading them as a stream."""

import glob
import io
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, Literal

from fsspec.utils import glob_translate

from shardmill.errors import StoreError, disk_errors
from shardmill.metadata.layout import natural_order
from shardmill.stores import open_store
from shardmill.stores.base import Entry, Store

_READ_AHEAD = 8 << 20


@dataclass(frozen=True)
class Found:
    store: Store  # pinned, if it can be
    base: str  # the folder, within the store, that the user named or that a glob starts from
    entries: list[Entry]
    kind: Literal["file", "folder", "glob"]

    def relative(self, entry: Entry) -> str:
        return entry.path.removeprefix(self.base).lstrip("/")


def find(pattern: str, credentials: Mapping[str, Any] | None = None) -> Found:
    """The files that a path, a folder or a glob names, in natural order. There may be none."""
    remote = re.fullmatch(r"(gs://[^/]+|hf://datasets/[^/]+/[^/]+)/*(.*?)/*", pattern)
    found = _remote(open_store(remote[1], credentials).at(), remote[2]) if remote else _local(pattern)
    found.entries.sort(key=lambda entry: natural_order(entry.path))
    return found


def _fixed_part(pattern: str) -> str:
    return re.split(r"[*?\[]", pattern)[0].rpartition("/")[0]


def _remote(store: Store, path: str) -> Found:
    if glob.has_magic(path):
        base, wanted = _fixed_part(path), re.compile(glob_translate(path))
        return Found(store, base, [entry for entry in store.entries(base) if wanted.match(entry.path)], "glob")
    if path and (entry := store.stat(path)):
        return Found(store, path.rpartition("/")[0], [entry], "file")
    return Found(store, path, store.entries(path), "folder")


def _local(pattern: str) -> Found:
    open_store(pattern)  # refuses an unknown scheme
    path = Path(pattern).expanduser().absolute()
    if not path.exists() and (literal := Path(re.sub(r"\[([*?\[])\]", r"\1", str(path)))).exists():
        path = literal  # its only special characters were escaped
    if path.is_dir():
        return Found(store := open_store(path), "", store.entries(), "folder")
    is_file = path.exists()
    root = path.parent if is_file else Path(_fixed_part(str(path)) or "/")
    names = [path.name] if is_file else glob.glob(str(path.relative_to(root)), root_dir=root, recursive=True)  # noqa: PTH207
    store = open_store(root)
    return Found(store, "", list(filter(None, map(store.stat, dict.fromkeys(names)))), "file" if is_file else "glob")


def open_file(store: Store, path: str, size: int) -> BinaryIO:
    if local := store.local_path(path):
        with disk_errors(local):
            return local.open("rb")
    return io.BufferedReader(_RemoteFile(store, path, size), _READ_AHEAD)


class _RemoteFile(io.RawIOBase):
    def __init__(self, store: Store, path: str, size: int) -> None:
        self._store, self._path, self._size, self._position = store, path, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        length = max(0, min(len(buffer), self._size - self._position))
        if length:
            data = self._store.read(self._path, self._position, length)
            if len(data) != length:
                raise StoreError(f"{self._store.location}/{self._path} changed while it was read.")
            buffer[:length] = data
            self._position += length
        return length
