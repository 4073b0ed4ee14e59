"""Which of the user's files a generator has run or read, as Python's audit hook tells of each file that is opened."""

import hashlib
import json
import os
import re
import sys
import sysconfig
import threading
import traceback
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from importlib.util import source_from_cache
from pathlib import Path
from tempfile import TemporaryFile
from types import FrameType
from typing import Any, BinaryIO

from shardmill.runtime.threads import is_pool_thread
from shardmill.sources.files_read import SEVERAL_VERSIONS, FilesRead
from shardmill.storage.local_files import absolute, file_clock

HOSTS = ("shardmill", "shardmill_airflow", "airflow")  # never local
PROGRAM = ("__main__", "__mp_main__", "sitecustomize")  # nor are these
_IMPORT_MACHINERY = re.compile(r"importlib(\..*)?|_frozen_importlib(_external)?|runpy|pkgutil")
STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib"))

_trackers: list["Tracker"] = []  # the last is told of what is opened
_hook = threading.local()  # whether it is at work on this thread, and so opens files itself


class Tracker:
    """The files of one generator.

    A module is local if it is no part of Python or of an installed package, and either lies in the project or is
    imported by local code. That leaves out the modules that libraries write for themselves, in caches.
    """

    def __init__(self, project: list[Path]) -> None:
        """`project` has the spec's folder and the script's."""
        self.package: list[Path] = []  # where the generator's own package is, which is local even if it is installed
        self.read = FilesRead(file_digest)
        self._project = project
        self._modules: dict[Path, str] = {}
        self._process = os.getpid()
        self._of_forks: BinaryIO | None = None  # where forked processes, such as a pool's, note their modules

    @contextmanager
    def watching(self) -> Iterator[None]:
        _install_hook()
        self.read.began = file_clock()
        _trackers.append(self)
        try:
            yield
        finally:
            _trackers.remove(self)

    @property
    def is_innermost(self) -> bool:
        """False while the generator runs another spec, whose imports are that spec's own."""
        return _trackers[-1:] == [self]

    @property
    def modules(self) -> dict[Path, str]:
        """The digest of each module that has been executed, here or in a process that the generator has forked."""
        log = self._of_forks and self._of_forks.fileno()
        for line in set(os.pread(log, os.fstat(log).st_size, 0).split(b"\n")[:-1]) if log else ():
            file, digest = json.loads(line)
            self._note(Path(file), digest)
        return self._modules.copy()

    def note_fork(self) -> None:
        if self._of_forks is None:
            self._of_forks = TemporaryFile("a+b", buffering=0)  # noqa: SIM115 (it lives as long as the tracker)
            weakref.finalize(self, self._of_forks.close)

    def note_module(self, file: Path, digest: str) -> None:
        self._note(file, digest)
        if self._of_forks and os.getpid() != self._process:
            self._of_forks.write(json.dumps([str(file), digest]).encode() + b"\n")

    def may_be_local(self, file: str | Path) -> bool:
        if is_installed(file):
            return bool(self.package) and _is_within(absolute(file), self.package)
        hosts = [folder for name in HOSTS for folder in getattr(sys.modules.get(name), "__path__", ())]
        return not _is_within(absolute(file), map(absolute, hosts))

    def note_import(self, file: Path) -> None:
        """Python trusts bytecode that has the size and time of its source. If it cannot open that, it compiles anew."""
        if sys.implementation.cache_tag in file.name:
            source: str | Path = file
            with suppress(ValueError):
                source = source_from_cache(str(file))
            if self._is_local(absolute(source)):
                raise FileNotFoundError(file)
        elif self._is_local(file) and (digest := file_digest(file)):
            self.note_module(file, digest)

    def note_open(self, file: Path, is_written: bool) -> None:
        if self._is_in_project(file) and file not in self._modules and not is_installed(file.parent):
            self.read.note(file, is_written)

    def _note(self, file: Path, digest: str) -> None:
        if self._modules.setdefault(file, digest) != digest:
            self._modules[file] = SEVERAL_VERSIONS

    def _is_local(self, file: Path) -> bool:
        if not self.may_be_local(file):
            return False
        return self._is_in_project(file) or _is_within(file, self.package) or _importing_file() in self._modules

    def _is_in_project(self, file: Path) -> bool:
        """Hidden files and folders, such as .cache, are no part of it."""
        within = (file.relative_to(folder).parts for folder in self._project if file.is_relative_to(folder))
        return any(not any(part.startswith(".") for part in parts) for parts in within)


@cache
def _install_hook() -> None:
    """A hook cannot be removed, so there is one for all trackers."""
    sys.addaudithook(_audit)


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    if (
        event in ("open", "os.rename", "os.fork")
        and (latest := _trackers[-1:])
        and not getattr(_hook, "is_busy", False)
    ):
        _hook.is_busy = True
        try:
            _tell(latest[0], event, arguments, sys._getframe().f_back)
        finally:
            _hook.is_busy = False


def _tell(tracker: Tracker, event: str, arguments: tuple[Any, ...], caller: FrameType | None) -> None:
    if event == "os.fork":
        tracker.note_fork()
    elif not isinstance(arguments[0], int):
        file = absolute(os.fsdecode(arguments[event == "os.rename"]))
        is_written = event == "os.rename" or bool(arguments[2] & (os.O_WRONLY | os.O_RDWR))
        is_by_import = caller and caller.f_code.co_filename == "<frozen importlib._bootstrap_external>"
        if is_by_import and file.suffix in (".py", ".pyc") and not is_written:
            tracker.note_import(file)
        elif not is_pool_thread():
            tracker.note_open(file, is_written)


def _importing_file() -> Path | None:
    """Return the file whose code has asked for the import that is under way. Only the stack tells."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        module = str(frame.f_globals.get("__name__"))
        if module != __name__ and not _IMPORT_MACHINERY.fullmatch(module):
            return absolute(frame.f_code.co_filename)
    return None


def source_digest(source: bytes) -> str:
    return hashlib.sha256(source).hexdigest()[:20]


def file_digest(file: Path | None) -> str | None:
    try:
        return source_digest(file.read_bytes()) if file else None
    except OSError:
        return None


def _is_within(file: Path, places: Iterable[Path]) -> bool:
    return any(map(file.is_relative_to, places))


@cache
def is_installed(file: str | Path) -> bool:
    """Whether a file or folder is part of Python or of an installed package, even one from `pip install --target`."""
    path = absolute(file)
    if path.name in ("site-packages", "dist-packages") or path == STANDARD_LIBRARY:
        return True
    return path.parent != path and (is_installed(path.parent) or path.name in _installed_in(path.parent))


@cache
def _installed_in(folder: Path) -> frozenset[str]:
    """Return the names of the files and folders that an installer has put directly into this one."""
    records = (record.read_text(errors="replace") for record in folder.glob("*.dist-info/RECORD"))
    return frozenset(line.partition(",")[0].partition("/")[0] for record in records for line in record.splitlines())
