"""A disk cache of downloaded byte ranges, with a size cap, shared safely by processes."""

import logging
import os
from contextlib import suppress
from pathlib import Path

import pyarrow as pa
import xxhash
from filelock import FileLock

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
            with FileLock(self._folder / "lock"):
                self._make_room(size)
                partial = self._folder / f"partial{_SUFFIX}"
                with partial.open("wb") as sink:
                    sink.write(data)
                    sink.write(xxhash.xxh3_64_digest(data))
                partial.replace(file)
        except OSError as error:  # a full or read-only disk should slow training down, not stop it
            if not self._warned:
                log.warning("The cache in %s cannot be written (%s); reading goes on without it.", self._folder, error)
            self._warned = True

    def _make_room(self, size: int) -> None:
        """A file keeps the total, so that the folder is listed only when it is full. Room is then made for many."""
        total_file = self._folder / "total"
        try:
            total = int(total_file.read_bytes()) + size
        except (FileNotFoundError, ValueError):
            total = self._cap + 1
        if total > self._cap:
            total = self._evict(down_to=int(_FILL_AFTER_EVICTING * self._cap) - size) + size
        total_file.write_text(str(total))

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
