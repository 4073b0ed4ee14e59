"""A disk cache of downloaded byte ranges, with a size cap, shared safely by processes."""

import fcntl
import logging
import os
import secrets
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

import pyarrow as pa
import xxhash

log = logging.getLogger(__name__)

_DIGEST = 8  # bytes, at the end of each file
_SUFFIX = ".piece"
_FILL_AFTER_EVICTING = 0.95


class Cache:
    """A block is read whole into memory, so evicting it never disturbs a reader. The least recently used go first."""

    def __init__(self, folder: Path, cap: int) -> None:
        self._folder, self._cap = folder.expanduser(), cap
        self._warned = False

    def beside(self, name: str) -> "Cache":
        """Return another cache within this one's folder, with a cap of its own."""
        return Cache(self._folder / name, self._cap)

    def get(self, key: str) -> pa.Buffer | None:
        file = self._folder / f"{key}{_SUFFIX}"
        with suppress(OSError):
            with pa.OSFile(str(file)) as source:
                stored = source.read_buffer()
            data = stored[: max(0, len(stored) - _DIGEST)]
            if xxhash.xxh3_64_digest(data) == stored[len(data) :].to_pybytes():
                with suppress(OSError):
                    os.utime(file)
                return data
            log.warning("%s is damaged, and will be fetched again.", file)
            file.unlink()
        return None

    def put(self, key: str, data: pa.Buffer) -> None:
        size, file = len(data) + _DIGEST, self._folder / f"{key}{_SUFFIX}"
        if size > self._cap:
            return
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            partial = self._folder / f"partial-{secrets.token_hex(8)}{_SUFFIX}"
            with self._reserve(partial, size) as sink:
                sink.write(data)
                sink.write(xxhash.xxh3_64_digest(data))
            with suppress(FileNotFoundError):  # it has been evicted already
                partial.replace(file)
        except OSError as error:  # a full or read-only disk should slow training down, not stop it
            if not self._warned:
                log.warning("The cache in %s cannot be written (%s); reading goes on without it.", self._folder, error)
            self._warned = True

    def _reserve(self, file: Path, size: int) -> BinaryIO:
        """Make room, and open a file that has its full size at once, so that it can be filled without the lock.

        A file keeps the total, so that the folder is listed only when it is full. Room is then made for many. That file
        is also the lock, which is taken without polling: dozens of threads wait for it.
        """
        with os.fdopen(os.open(self._folder / "total", os.O_RDWR | os.O_CREAT, 0o666), "r+b", buffering=0) as totals:
            fcntl.flock(totals, fcntl.LOCK_EX)
            try:
                stored = totals.read(64).strip()
                total = int(stored) + size if stored.isdigit() else self._cap + 1
                if total > self._cap:
                    total = self._evict(down_to=int(_FILL_AFTER_EVICTING * self._cap) - size) + size
                os.pwrite(totals.fileno(), str(total).encode().ljust(max(len(stored), len(str(self._cap)))), 0)
                sink = file.open("wb")
                sink.truncate(size)
                return sink
            finally:
                fcntl.flock(totals, fcntl.LOCK_UN)  # or a worker that was forked meanwhile would hold it

    def _evict(self, down_to: int) -> int:
        """Return the size of what is left, with that of the total's own file."""
        blocks = []
        with os.scandir(self._folder) as entries:
            for entry in entries:
                if entry.name.endswith(_SUFFIX):
                    with suppress(FileNotFoundError):
                        blocks.append((entry.stat().st_mtime_ns, entry.stat().st_size, entry.name))
        total = len(str(self._cap)) + sum(length for _, length, _ in blocks)
        for _, length, name in sorted(blocks):
            if total <= down_to:
                break
            (self._folder / name).unlink(missing_ok=True)
            total -= length
        return total
