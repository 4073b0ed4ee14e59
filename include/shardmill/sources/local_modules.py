"""The user's own modules, imported for one generator alone, and always from their source.

Python imports a name once in a process, and trusts bytecode that has the size and time of its source. Either would let
other code run than that on disk. So while a generator's code runs, `sys.modules` holds its local modules and no others.
"""

import hashlib
import importlib
import json
import os
import sys
import sysconfig
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from tempfile import TemporaryFile
from types import CodeType, FrameType, ModuleType

from shardmill.errors import disk_errors
from shardmill.names import unique_id
from shardmill.storage.local_files import absolute

_HOSTS = {"__main__", "__mp_main__", "sitecustomize", "shardmill", "shardmill_airflow", "airflow"}  # never local
_IMPORT_MACHINERY = {"importlib", "_frozen_importlib", "_frozen_importlib_external", "runpy", "pkgutil", __name__}
_STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib"))
_SEVERAL_VERSIONS = "0" * 20  # the digest of a file that was edited between two executions, which no source has

_turn = threading.Condition()
_users: list[tuple["LocalModules", int]] = []  # each block that is under way, with its thread


def source_digest(source: bytes) -> str:
    return hashlib.sha256(source).hexdigest()[:20]


def local_folders(import_path: Iterable[str]) -> list[Path]:
    """Return the entries of an import path, without those of Python and of installed packages."""
    return [folder for folder in map(absolute, import_path) if not _is_installed(folder)]


def program_path() -> list[str]:
    """Return `sys.path` without what a generator has added, which may be running on another thread."""
    with _turn:
        return list(_users[0][0]._outer_path if _users else sys.path)


class LocalModules:
    """The local modules of one generator.

    A module is local if it is no part of Python or of an installed package, and either lies in the project or is
    imported by local code. That leaves out the modules that libraries write for themselves, in caches.
    """

    def __init__(self, project: Path, script: Path | None, package: str | None) -> None:
        """The generator is in a `script`, or else in a top-level `package`, which is local even if it is installed."""
        self._digests: dict[Path, str] = {}
        self._id = unique_id()
        self._script_folder = script.parent if script else None
        self._folders = [absolute(project), project.resolve(), *filter(None, [self._script_folder])]
        self._package = package
        self._modules: dict[str, ModuleType] = {}  # while they are not in `sys.modules`
        self._names: set[str] = set()  # under which they were imported; a module may put any object in its place
        self._path: list[str] = []  # `sys.path` as its code has left it
        self._outer_path: list[str] = []
        self._leave = ExitStack()
        self._fork_log = _fork_log(os.getpid())
        importlib.invalidate_caches()

    @property
    def digests(self) -> dict[Path, str]:
        """Of the source of each module that has been executed, here or in a process that the generator has forked."""
        for owner, file, digest in self._fork_log.read():
            if owner == self._id:
                self._note(Path(file), digest)
        return self._digests.copy()

    @contextmanager
    def active(self) -> Iterator[None]:
        """Have imports give these modules. Threads that run other generators wait, since a process has one set."""
        user = self, threading.get_ident()
        with _turn:
            _turn.wait_for(lambda: _may_begin(*user))
            if all(modules is not self for modules, _ in _users):
                self._leave = self._enter()
            _users.append(user)
        try:
            yield
        finally:
            with _turn:
                _users.remove(user)
                if all(modules is not self for modules, _ in _users):
                    self._leave.close()
                _turn.notify_all()

    def compile(self, file: Path) -> CodeType:
        """Return a file's code, and note the digest of the very bytes that it is made from."""
        source = file.read_bytes()
        digest = source_digest(source)
        self._note(file, digest)
        self._fork_log.write_if_forked([self._id, str(file), digest])
        return compile(source, file, "exec", dont_inherit=True)

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        """As a finder: prefer a script's sibling to a namesake in another local folder, such as the current one."""
        if path is not None or self._script_folder is None or not self._is_innermost():
            return None
        sibling = PathFinder.find_spec(name, [str(self._script_folder)])
        usual = PathFinder.find_spec(name) if sibling and sibling.origin else None
        if usual is None or usual.origin is None or not self._may_be_local(name, usual.origin):
            return None
        own_path = [entry for entry in sys.path if entry not in self._outer_path]
        return PathFinder.find_spec(name, [*own_path, str(self._script_folder)])

    def _note(self, file: Path, digest: str) -> None:
        if self._digests.setdefault(file, digest) != digest:
            self._digests[file] = _SEVERAL_VERSIONS

    def _enter(self) -> ExitStack:
        with ExitStack() as stack:
            for part in (self._own_modules(), self._own_path(), self._own_loading()):
                stack.enter_context(part)
            return stack.pop_all()

    @contextmanager
    def _own_modules(self) -> Iterator[None]:
        hidden = {name: module for name, module in sys.modules.copy().items() if self._is_to_hide(name, module)}
        hidden |= {name: sys.modules[name] for name in self._modules if name in sys.modules}
        for name in hidden:
            del sys.modules[name]
        others = set(sys.modules)
        sys.modules.update(self._modules)
        try:
            yield
        finally:
            new = {name: sys.modules[name] for name in set(sys.modules) - others}
            self._modules = {
                name: module for name, module in new.items() if name in self._names or self._is_to_hide(name, module)
            }
            for name in self._modules:
                del sys.modules[name]
            sys.modules.update(hidden)

    @contextmanager
    def _own_path(self) -> Iterator[None]:
        outer = self._outer_path = list(sys.path)
        script_folder = [str(self._script_folder)] if self._script_folder else []  # last, to hide no installed package
        sys.path[:] = dict.fromkeys([*self._path, *outer, *script_folder])
        before = set(sys.path)
        try:
            yield
        finally:
            self._path = list(sys.path)
            of_libraries = [entry for entry in sys.path if entry not in before and _is_installed(entry)]
            sys.path[:] = [*outer, *of_libraries]

    @contextmanager
    def _own_loading(self) -> Iterator[None]:
        """Every import of a source file ends in `get_code`, even by `spec_from_file_location`, which asks no finder."""
        usual_get_code = SourceFileLoader.get_code

        def get_code(loader: SourceFileLoader, name: str) -> CodeType | None:
            if self._is_innermost() and self._is_local(name, loader.path):
                self._names.add(name)
                return self.compile(absolute(loader.path))
            return usual_get_code(loader, name)

        SourceFileLoader.get_code = get_code  # type: ignore[assignment,method-assign]
        sys.meta_path.insert(sys.meta_path.index(PathFinder), self)
        try:
            yield
        finally:
            sys.meta_path.remove(self)
            SourceFileLoader.get_code = usual_get_code  # type: ignore[method-assign]

    def _is_innermost(self) -> bool:
        """False while the generator runs another spec, whose imports are that spec's own."""
        return any(modules is self for modules, _ in _users[-1:])

    def _is_local(self, name: str, file: str) -> bool:
        if not self._may_be_local(name, file):
            return False
        path = absolute(file)
        is_in_project = any(_is_in_sight(path, folder) for folder in self._folders)
        return is_in_project or name.partition(".")[0] == self._package or _importing_file() in self._digests

    def _may_be_local(self, name: str, file: str) -> bool:
        package = name.partition(".")[0]
        return package not in _HOSTS and (package == self._package or not _is_installed(file))

    def _is_to_hide(self, name: str, module: object) -> bool:
        """Whether a module may be local, or is a folder without __init__.py that holds only such modules."""
        if not issubclass(type(module), ModuleType):
            return False
        attributes = object.__getattribute__(module, "__dict__")  # which wakes no lazy module
        file, spec = attributes.get("__file__"), attributes.get("__spec__")
        if isinstance(file, str):
            # A library may give a module that it makes up a bare name as its file, as torch does for `torch.ops`.
            return file.endswith(".py") and "/" in file and self._may_be_local(name, file)
        if not isinstance(spec, ModuleSpec) or spec.origin is not None:
            return False
        folders = getattr(spec.submodule_search_locations, "_path", ())  # as they were: listing them would search anew
        return bool(folders) and all(self._may_be_local(name, folder) for folder in folders)


class _ForkLog:
    """A file through which forked processes, such as a pool's, tell their parent what they have imported."""

    def __init__(self, parent: int) -> None:
        self._parent = parent
        with disk_errors("the temporary folder"), TemporaryFile() as file:
            self._descriptor = os.dup(file.fileno())

    def write_if_forked(self, entry: list[str]) -> None:
        if os.getpid() != self._parent:
            os.write(self._descriptor, json.dumps(entry).encode() + b"\n")

    def read(self) -> list[list[str]]:
        content = os.pread(self._descriptor, os.fstat(self._descriptor).st_size, 0)
        return [json.loads(line) for line in dict.fromkeys(content.split(b"\n")[:-1])]


_fork_log = cache(_ForkLog)  # one for each process


def _may_begin(modules: LocalModules, thread: int) -> bool:
    return all(other is modules for other, _ in _users) or all(other == thread for _, other in _users)


def _importing_file() -> Path | None:
    """Return the file whose code has asked for the import that is under way."""
    frame: FrameType | None = sys._getframe()
    while frame:
        module = str(frame.f_globals.get("__name__"))
        if module not in _IMPORT_MACHINERY and not module.startswith("importlib."):
            return absolute(frame.f_code.co_filename)
        frame = frame.f_back
    return None


def _is_in_sight(file: Path, folder: Path) -> bool:
    """Whether a file is within a folder, and not in a hidden one such as .cache."""
    return file.is_relative_to(folder) and not any(part.startswith(".") for part in file.relative_to(folder).parts)


@cache
def _is_installed(file: str | Path) -> bool:
    """Whether a file or folder is part of Python or of an installed package, even one from `pip install --target`."""
    path = absolute(file)
    if path.name in ("site-packages", "dist-packages") or path == _STANDARD_LIBRARY:
        return True
    return path.parent != path and (_is_installed(path.parent) or path.name in _installed_in(path.parent))


@cache
def _installed_in(folder: Path) -> frozenset[str]:
    """Return the names of the files and folders that an installer has put directly into this one."""
    records = (record.read_text(errors="replace") for record in folder.glob("*.dist-info/RECORD"))
    return frozenset(line.partition(",")[0].partition("/")[0] for record in records for line in record.splitlines())
