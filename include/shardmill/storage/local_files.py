"""How a local file is known again: by its version and by a name that holds when the project moves.

A file's version is a digest of its content. Its stamp (size, times and inode) only says whether that digest must be
worked out again. What this machine remembers of its files only saves work, and may be deleted at any time.
"""

import logging
import os
import re
import sqlite3
import sys
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path
from stat import S_ISREG
from typing import NamedTuple

import xxhash

from shardmill.errors import disk_errors
from shardmill.names import short_hash
from shardmill.runtime.scratch import cache_folder
from shardmill.runtime.threads import parallel_map
from shardmill.runtime.units import counted, human_size

log = logging.getLogger(__name__)

_FILES_AT_ONCE = 4096  # whose digests are saved together, so that a run that is stopped need not read them again
_WORTH_A_WORD = 1_000_000_000  # bytes to read
_WORTH_THREADS = 1 << 18  # bytes in the average file
_SECOND = 1_000_000_000  # in nanoseconds
_PROJECT, _SEARCH, _FAR = "", "<search>/", "<far>/"
_NAME = re.compile(rf"(?:<([0-9a-f]+)>)?({_SEARCH}|{_FAR}|)(.*)", re.DOTALL)
_NEAR = 2  # folders that two paths must have in common, such as /home/ada, or the way between them would show too much
_KEYS_A_QUERY = 500
_CLOCK_REALTIME_COARSE = 5  # Linux's number for it, which Python does not name
_FILE = "local-files.sqlite"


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
            stamp = stamp_of(status)
            versions[path] = FileVersion(digests.get(path, stamp), stamp)
    return versions


def has_version(file: str, planned: FileVersion) -> bool:
    """Whether a file still has the content that it had."""
    status = _stat(file)
    if status is None:
        return False
    return stamp_of(status) == planned.stamp or _digests({file: status}).get(file) == planned.version


def remember_versions(versions: Mapping[str, FileVersion]) -> None:
    """Save the versions of files that have been read, each with the settled stamp that it had all the while."""
    remember({path: f"{stamp} {version}" for path, (version, stamp) in versions.items()})


def seconds_until_settled(status: os.stat_result) -> float:
    """Return how long a further write might still leave the file's stamp as it is, since file times move in ticks."""
    tick = 0.02 if status.st_ctime_ns % _SECOND else 2.0
    age = (time.time_ns() - status.st_ctime_ns) / _SECOND
    return tick - age if abs(age) < tick else 0


def _digests(statuses: Mapping[str, os.stat_result]) -> dict[str, str]:
    digests = {}
    for path, saved in recall(statuses).items():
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
    are_large = size > _WORTH_THREADS * len(paths)
    found = parallel_map(_read_version, paths, 4) if are_large else [_read_version(path) for path in paths]
    versions = {path: version for path, version in zip(paths, found, strict=True) if version}
    undisturbed = {path: version for path, version in versions.items() if version.stamp == stamp_of(statuses[path])}
    remember_versions(undisturbed)
    return {path: version for path, (version, _) in undisturbed.items()}


def _read_version(path: str) -> FileVersion | None:
    """Return the file's digest with the stamp that it has afterwards. Whoever needs its content reports an error."""
    digest = xxhash.xxh3_128()
    try:
        with open(path, "rb", buffering=0) as file:  # noqa: PTH123 (there may be millions)
            while block := file.read(1 << 16):
                digest.update(block)
            return FileVersion(digest.hexdigest(), stamp_of(os.fstat(file.fileno())))
    except OSError:
        return None


def _stat(path: str) -> os.stat_result | None:
    try:
        return os.stat(path)  # noqa: PTH116 (there may be millions)
    except OSError:
        return None


def absolute(file: str | Path) -> Path:
    """Return a path without `..`. Links are left as they are, unless `..` leads back from one."""
    path = Path(file).absolute()
    return path.parent.resolve() / path.name if ".." in path.parts else path


def file_clock() -> int:
    """Return the time, in nanoseconds, that a file would get now. On Linux that clock lags behind `time`."""
    return time.clock_gettime_ns(_CLOCK_REALTIME_COARSE) if sys.platform == "linux" else time.time_ns()


class LocalNames:
    """The names by which receipts know local files. They show no local path, and still hold when a project has moved.

    lib/helper.py           from the project's folder, which is that of the spec
    <search>/helper.py      from the first of the search folders that has it
    <0123…>../lib/a.py      near one of those folders, or else in the folder that this machine knows by that digest
    <0123…><far>/a.png      in the folder that this machine knows by that digest
    """

    def __init__(self, project: Path, search: Iterable[Path] = ()) -> None:
        """The search folders are those that a run gets from elsewhere: the roots of its inputs, or the import path."""
        self._roots = {_SEARCH: list(search), _PROJECT: [absolute(project), project.resolve()], _FAR: []}
        self._routes: dict[Path, list[str]] = {}  # by folder
        self._far_folders: dict[str, str | None] = {}  # by digest

    def name_of(self, file: Path) -> str:
        """`file` is absolute."""
        if file.parent not in self._routes:
            self._routes[file.parent] = self._routes_to(file.parent)
        *near, far = (route + file.name for route in self._routes[file.parent])
        return next((name for name in near if self._finds(name, file)), far)

    def find(self, name: str) -> Path | None:
        """Return the file that has this name now, if there is one."""
        parts: tuple[str, str, str] = _NAME.findall(name)[0]
        digest, start, path = parts
        for root in self._roots[start]:
            if os.path.isfile(root / path):  # noqa: PTH113 (unlike pathlib, it raises no error)
                return root / path
        folder = self._far_folder(digest) if digest else None
        file = Path(folder, Path(path).name) if folder else None
        return file if file and os.path.isfile(file) else None  # noqa: PTH113

    def _finds(self, name: str, file: Path) -> bool:
        found = self.find(name)
        return found is not None and (found == file or found.resolve() == file.resolve())

    def _routes_to(self, folder: Path) -> list[str]:
        """Return the ways in which the names of a folder's files may begin, the shortest first."""
        digest = short_hash(folder)
        routes = []
        for start, roots in self._roots.items():
            for root in roots:
                shared = Path(os.path.commonpath([root, folder]))
                up, down = root.relative_to(shared).parts, folder.relative_to(shared).parts
                if len(shared.parents) >= (_NEAR if up else 1):
                    steps = "../" * len(up) + "".join(f"{part}/" for part in down)
                    routes.append((len(up), len(down), f"<{digest}>{start}{steps}" if up else start + steps))
        routes.sort(key=lambda route: route[:2])
        if all(up for up, _, _ in routes):
            self._far_folders[digest] = str(folder)
            remember({digest: str(folder)})
        return [*(route for _, _, route in routes), f"<{digest}>{_FAR}"]

    def _far_folder(self, digest: str) -> str | None:
        if digest not in self._far_folders:
            self._far_folders[digest] = recall([digest]).get(digest)
        return self._far_folders[digest]


def recall(keys: Iterable[str]) -> dict[str, str]:
    """Return the value of each of these keys that has one."""
    by_hash = {_hash(key): key for key in keys}
    hashes = list(by_hash)
    found: dict[str, str] = {}
    with _database() as database:
        for start in range(0, len(hashes), _KEYS_A_QUERY):
            some = hashes[start : start + _KEYS_A_QUERY]
            rows = database.execute(f"SELECT key, value FROM facts WHERE key IN ({','.join('?' * len(some))})", some)
            found |= {by_hash[key]: os.fsdecode(value) for key, value in rows}
    return found


def remember(values: Mapping[str, str]) -> None:
    if not values:
        return
    with _database() as database:
        rows = [(_hash(key), os.fsencode(value)) for key, value in values.items()]
        database.executemany("REPLACE INTO facts VALUES (?, ?)", rows)


def _hash(key: str) -> bytes:
    return xxhash.xxh3_128_digest(os.fsencode(key))


@contextmanager
def _database() -> Iterator[sqlite3.Connection]:
    """Yield the cache within one transaction. A cache that cannot be used slows a run down, but does not stop it."""
    file = cache_folder() / _FILE
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        database = _connect(str(file))
    except (OSError, sqlite3.Error) as error:
        log.info("%s cannot be opened (%s), so local inputs are read to see whether they have changed.", file, error)
        database = _connect(":memory:")
    try:
        with closing(database), database:
            yield database
    except sqlite3.Error as error:
        log.info("%s cannot be used (%s), so local inputs are read to see whether they have changed.", file, error)


def _connect(file: str) -> sqlite3.Connection:
    database = sqlite3.connect(file, timeout=30)
    database.execute("CREATE TABLE IF NOT EXISTS facts (key BLOB PRIMARY KEY, value BLOB) WITHOUT ROWID")
    return database


def files_under(folder: Path) -> list[str]:
    """Return the paths from a folder of all its files, and of links that lead nowhere; none if it does not exist."""

    def complain(error: OSError) -> None:
        if not isinstance(error, FileNotFoundError | NotADirectoryError):
            raise error

    with disk_errors(folder):
        walk = os.walk(folder, onerror=complain, followlinks=True)
        return [f"{parent.removeprefix(str(folder))}/{name}".lstrip("/") for parent, _, names in walk for name in names]
