"""Local folders: for shards on their way out, and for what is cached."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import gettempdir, mkdtemp

from filelock import FileLock

from shardmill.errors import disk_errors

_PREFIX = "shardmill-scratch-"


def work_folder() -> Path:
    return Path(os.environ.get("SHARDMILL_WORK") or gettempdir())


@contextmanager
def scratch(parent: Path | None = None) -> Iterator[Path]:
    """A folder that goes when the block ends, or else when a later run finds that its process has died."""
    parent = parent or work_folder()
    with disk_errors(parent):
        parent.mkdir(parents=True, exist_ok=True)
        for marker in parent.glob(f"{_PREFIX}*/in-use"):
            with suppress(OSError), FileLock(marker.with_name("lock"), timeout=0):
                shutil.rmtree(marker.parent)
        folder = Path(mkdtemp(prefix=_PREFIX, dir=parent))
        lock = FileLock(folder / "lock")
        lock.acquire()
        (folder / "in-use").touch()
    try:
        yield folder
    finally:
        lock.release()
        shutil.rmtree(folder, ignore_errors=True)


def sync_to_disk(path: Path) -> None:
    """Wait until a file's content, or a folder's entries, would survive a loss of power."""
    with suppress(FileNotFoundError):  # already moved on by another writer
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "shardmill")
    return Path(os.environ.get("SHARDMILL_CACHE") or default).expanduser()
