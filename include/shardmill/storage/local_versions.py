"""The version of a local file is a digest of its content.

Its stamp (size, times and inode) only says whether that digest must be worked out again.
"""

import logging
import os
import time
from collections.abc import Iterable, Mapping, Sequence
from stat import S_ISREG
from typing import NamedTuple

import xxhash

from shardmill.runtime.threads import each
from shardmill.runtime.units import counted, human_size
from shardmill.storage import local_cache

log = logging.getLogger(__name__)

_FILES_AT_ONCE = 4096  # whose digests are saved together, so that a run that is stopped need not read them again
_WORTH_A_WORD = 1_000_000_000  # bytes to read
_WORTH_THREADS = 1 << 18  # bytes in the average file
_SECOND = 1_000_000_000  # in nanoseconds


class FileVersion(NamedTuple):
    version: str
    stamp: str  # that the file had with this content


def stamp_of(status: os.stat_result) -> str:
    """`cp -p` and `touch` can set the time of modification, but nothing can set the ctime."""
    return f"{status.st_size}-{status.st_mtime_ns}-{status.st_ctime_ns}-{status.st_ino}"


def version_of_bytes(content: bytes) -> str:
    return xxhash.xxh3_128_hexdigest(content)


def file_versions(files: Iterable[str], read: bool = True) -> dict[str, FileVersion]:
    """Return the version of each file that exists, by its absolute path. Only those with a new stamp are read.

    The stamp stands in for the content of a file that cannot be read, and of all files if `read` is false.
    """
    paths = list(dict.fromkeys(files))
    versions: dict[str, FileVersion] = {}
    for start in range(0, len(paths), _FILES_AT_ONCE):
        statuses = {path: status for path in paths[start : start + _FILES_AT_ONCE] if (status := _stat(path))}
        digests = _digests(statuses) if read else {}
        for path, status in statuses.items():
            versions[path] = FileVersion(digests.get(path, stamp_of(status)), stamp_of(status))
    return versions


def has_version(file: str, planned: FileVersion) -> bool:
    """Whether a file still has the content that it had."""
    status = _stat(file)
    if status is None:
        return False
    return stamp_of(status) == planned.stamp or _digests({file: status}).get(file) == planned.version


def remember_versions(versions: Mapping[str, FileVersion]) -> None:
    """Save the versions of files that have been read, each with the settled stamp that it had all the while."""
    local_cache.remember({path: f"{stamp} {version}" for path, (version, stamp) in versions.items()})


def seconds_until_settled(status: os.stat_result) -> float:
    """Return how long a further write might still leave the file's stamp as it is, since file times move in ticks."""
    tick = 0.02 if status.st_ctime_ns % _SECOND else 2.0
    age = (time.time_ns() - status.st_ctime_ns) / _SECOND
    return tick - age if abs(age) < tick else 0


def _digests(statuses: Mapping[str, os.stat_result]) -> dict[str, str]:
    digests = {}
    for path, saved in local_cache.recall(statuses).items():
        stamp, _, digest = saved.partition(" ")
        if stamp == stamp_of(statuses[path]):
            digests[path] = digest
    unknown = {path: status for path, status in statuses.items() if path not in digests and S_ISREG(status.st_mode)}
    return digests | _read_digests(unknown)


def _read_digests(statuses: Mapping[str, os.stat_result]) -> dict[str, str]:
    size = sum(status.st_size for status in statuses.values())
    if size >= _WORTH_A_WORD:
        log.info("Reading %s (%s) to know them by their content.", counted(len(statuses), "file"), human_size(size))
    time.sleep(max(map(seconds_until_settled, statuses.values()), default=0))
    paths = list(statuses)
    found: Sequence[FileVersion | None]
    found = each(_read_version, paths, 4) if size > _WORTH_THREADS * len(paths) else list(map(_read_version, paths))
    versions = {path: version for path, version in zip(paths, found, strict=True) if version}
    undisturbed = {path: version for path, version in versions.items() if version.stamp == stamp_of(statuses[path])}
    remember_versions(undisturbed)
    return {path: version for path, (version, _) in undisturbed.items()}


def _read_version(path: str) -> FileVersion | None:
    """Return the file's digest with the stamp that it has afterwards. Whoever needs its content reports an error."""
    digest = xxhash.xxh3_128()
    try:
        with open(path, "rb", buffering=0) as file:  # noqa: PTH123 (there may be millions)
            while block := file.read(1 << 18):
                digest.update(block)
            return FileVersion(digest.hexdigest(), stamp_of(os.fstat(file.fileno())))
    except OSError:
        return None


def _stat(path: str) -> os.stat_result | None:
    try:
        return os.stat(path)  # noqa: PTH116 (there may be millions)
    except OSError:
        return None
