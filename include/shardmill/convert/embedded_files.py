"""Media files that cells name by their paths. A chunk that embeds them depends on them, as it does on its inputs."""

import base64
import json
import os
import zlib
from collections.abc import Iterable
from pathlib import Path
from tempfile import TemporaryFile

from shardmill.errors import disk_errors
from shardmill.metadata.manifest import Embedded
from shardmill.names import short_hash
from shardmill.storage.local_names import LocalNames, absolute
from shardmill.storage.local_versions import (
    FileVersion,
    file_versions,
    remember_versions,
    seconds_until_settled,
    stamp_of,
    version_of_bytes,
)


class EmbeddedFiles:
    """Reads the files that one chunk embeds, and keeps the version of what it has read."""

    def __init__(self) -> None:
        self._versions: dict[Path, str] = {}
        self._settled: dict[str, FileVersion] = {}  # those that the next run need not read
        self._items: set[Path] = set()
        self._generator_began: int | None = None

    def begin_generator(self, items: Iterable[str]) -> None:
        """Leave out the chunk's items, which its recipe has, and files written from now on, which are its output."""
        self._items = set(map(absolute, items))
        with disk_errors("the temporary folder"), TemporaryFile() as file:
            self._generator_began = os.fstat(file.fileno()).st_ctime_ns  # the clock of files lags behind `time`

    def read(self, file: Path) -> bytes:
        path = absolute(file)
        with file.open("rb") as stream:
            before = os.fstat(stream.fileno())
            is_settled = not seconds_until_settled(before)
            content = stream.read()
            stamp = stamp_of(os.fstat(stream.fileno()))
        is_output = self._generator_began is not None and self._generator_began <= before.st_ctime_ns
        if is_output or path in self._items:
            return content
        version = version_of_bytes(content)
        self._versions.setdefault(path, version)
        if is_settled and stamp == stamp_of(before):
            self._settled[str(path)] = FileVersion(version, stamp)
        return content

    def record(self, names: LocalNames) -> Embedded | None:
        """Return what the chunk's receipt is to say of the files, if there were any."""
        if not self._versions:
            return None
        remember_versions(self._settled)
        packed = zlib.compress(json.dumps(list(map(names.name_of, self._versions))).encode())
        return Embedded(names=base64.b64encode(packed).decode(), digest=short_hash(list(self._versions.values())))


def are_unchanged(embedded: Embedded, names: LocalNames) -> bool:
    """Whether all the files are still there, with the content that was embedded."""
    files = [names.find(name) for name in json.loads(zlib.decompress(base64.b64decode(embedded.names)))]
    paths = [str(absolute(file)) for file in files if file]
    versions = file_versions(paths)
    return embedded.digest == short_hash([versions[path].version for path in paths if path in versions])
