"""The files of its project that a generator has read, such as a prompt. An unpublished chunk depends on them."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from shardmill.metadata.paths import META
from shardmill.runtime.scratch import cache_folder
from shardmill.storage.local_files import absolute, file_clock

_LARGEST, _MOST = 10_000_000, 1000
SEVERAL_VERSIONS = "0" * 20  # the digest of a file that was edited between two uses, which no content has


class FilesRead:
    def __init__(self, digest: Callable[[Path], str | None]) -> None:
        self.digests: dict[Path, str] = {}  # as each was first read
        self.passed_over: set[Path] = set()  # inputs, and whatever has been judged already
        self.began = file_clock()  # what is written later is the run's own output
        self._digest = digest
        self._is_listing = False

    def note(self, file: Path, is_written: bool) -> None:
        if self._is_listing:
            return
        is_new = file not in self.passed_over
        self.passed_over.add(file)
        if is_written:
            self.digests.pop(file, None)
        elif file in self.digests:
            if self._is_edited(file) and self._digest(file) != self.digests[file]:
                self.digests[file] = SEVERAL_VERSIONS
        elif is_new and len(self.digests) < _MOST and self._may_shape_rows(file) and (digest := self._digest(file)):
            self.digests[file] = digest

    @contextmanager
    def listing_inputs(self) -> Iterator[None]:
        """What is read within this block only decides the items, which each chunk's recipe has."""
        self._is_listing = True
        try:
            yield
        finally:
            self._is_listing = False

    def _is_edited(self, file: Path) -> bool:
        with suppress(OSError):
            return file.stat().st_ctime_ns > self.began
        return True

    def _may_shape_rows(self, file: Path) -> bool:
        """False for what is large, cached or the run's own output, and for a spec or a dataset's file."""
        with suppress(OSError):
            status = file.stat()
            if not file.is_file() or status.st_size >= _LARGEST or status.st_ctime_ns > self.began:
                return False
            is_spec = file.suffix in (".yaml", ".yml") and re.search(rb"(?m)^destinations *:", file.read_bytes())
            is_stored = any(folder == absolute(cache_folder()) or (folder / META).is_dir() for folder in file.parents)
            return not (is_spec or is_stored)
        return False
