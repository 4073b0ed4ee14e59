"""Other people's files: finding them by folder, name or glob in any storage, and reading them as a stream."""

import glob
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryFile
from typing import BinaryIO, Literal, cast

import pyarrow as pa
from fsspec.spec import AbstractBufferedFile
from fsspec.utils import glob_translate

from shardmill.errors import StoreError, disk_errors
from shardmill.inputs.layout import natural_order
from shardmill.locations import Credentials, Location
from shardmill.storage import open_storage
from shardmill.storage.interface import Entry, Storage

_READ_AHEAD = 8 << 20


@dataclass(frozen=True)
class Found:
    """The files that a path, a folder or a glob names."""

    storage: Storage  # pinned, if it can be
    base: str  # the folder, within the storage, that the user named or that a glob starts from
    entries: list[Entry]
    kind: Literal["file", "folder", "glob"]

    def relative(self, entry: Entry) -> str:
        return entry.path.removeprefix(self.base).lstrip("/")


def find(pattern: Location, credentials: Credentials | None = None) -> Found:
    """Return the files that `pattern` names, in natural order. There may be none."""
    if pattern.is_local:
        found = _find_local(Path(pattern.path))
    else:
        found = _find_remote(open_storage(pattern.root, credentials).latest(), pattern.path)
    found.entries.sort(key=lambda entry: natural_order(entry.path))
    return found


def _fixed_part(pattern: str) -> str:
    """Return the folder above a glob's first special character."""
    return re.split(r"[*?\[]", pattern)[0].rpartition("/")[0]


def _find_remote(storage: Storage, path: str) -> Found:
    if glob.has_magic(path):
        base = _fixed_part(path)
        wanted = re.compile(glob_translate(path))
        return Found(storage, base, [entry for entry in storage.entries(base) if wanted.match(entry.path)], "glob")
    if path and (entry := storage.stat(path)):
        return Found(storage, path.rpartition("/")[0], [entry], "file")
    return Found(storage, path, storage.entries(path), "folder")


def _find_local(path: Path) -> Found:
    unescaped = Path(re.sub(r"\[([*?\[])\]", r"\1", str(path)))
    if not path.exists() and unescaped.exists():
        path = unescaped  # its only special characters were escaped
    if path.is_dir():
        storage = open_storage(Location.parse(path))
        return Found(storage, "", storage.entries(), "folder")
    if path.exists():
        return _named_files(path.parent, [path.name], "file")
    root = Path(_fixed_part(str(path)) or "/")
    names = glob.glob(str(path.relative_to(root)), root_dir=root, recursive=True)  # noqa: PTH207
    return _named_files(root, list(dict.fromkeys(names)), "glob")


def _named_files(root: Path, names: list[str], kind: Literal["file", "glob"]) -> Found:
    storage = open_storage(Location.parse(root))
    return Found(storage, "", list(filter(None, map(storage.stat, names))), kind)


@contextmanager
def open_content(storage: Storage, entry: Entry) -> Iterator[BinaryIO]:
    """Open a file with any `Content-Encoding` undone, unless its name ends in .gz, which then stands for that."""
    with open_file(storage, entry.path, entry.size) as stored:
        if not entry.is_gzipped or entry.path.lower().endswith(".gz"):
            yield stored
            return
        with TemporaryFile() as unpacked:  # some formats need to seek
            shutil.copyfileobj(pa.CompressedInputStream(stored, "gzip"), unpacked)
            unpacked.seek(0)
            yield unpacked


def open_file(storage: Storage, path: str, size: int) -> BinaryIO:
    if local := storage.local_path(path):
        with disk_errors(local):
            return local.open("rb")
    return cast(BinaryIO, _RemoteFile(storage, path, block_size=_READ_AHEAD, size=size))


class _RemoteFile(AbstractBufferedFile):  # type: ignore[misc]
    """A seekable stream that reads ahead. fsspec calls its storage `fs`."""

    def _fetch_range(self, start: int, end: int) -> bytes:
        if start == end:
            return b""
        data: bytes = self.fs.read(self.path, start, end - start)
        if len(data) != end - start:
            raise StoreError(f"{self.fs.location}/{self.path} changed while it was read.")
        return data
