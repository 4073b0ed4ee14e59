"""A generator's code: loading it, and saying which source has run and whether that is still the source on disk."""

import importlib
import importlib.util
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from types import ModuleType
from typing import Any

from shardmill.errors import SpecError, disk_errors
from shardmill.names import short_hash
from shardmill.sources.calling import failing_as
from shardmill.sources.local_modules import LocalModules, program_path
from shardmill.sources.tracking import HOSTS, PROGRAM, Tracker, file_digest, is_installed, source_digest
from shardmill.storage.local_files import LocalNames, absolute

Modules = Mapping[str, str]  # by its local name, the digest of each module's source

_loaded: dict[tuple[object, ...], "Code"] = {}  # kept, since a helper may take minutes to import
_RUN_SCRIPT = "__file__ = {!a}\nexec(compile(__import__('pathlib').Path(__file__).read_bytes(), __file__, 'exec'))\n"


class Code:
    """A script or a module of the user's, with the local modules that it has imported."""

    def __init__(self, target: str, project: Path) -> None:
        self._target = target
        self._project = project
        self._script = absolute(project / target) if target.endswith(".py") else None
        self._module = f"_shardmill_generator_{short_hash(self._script)}" if self._script else target
        self.tracker = Tracker([project, project.resolve(), *([self._script.parent] if self._script else [])])
        self.tracker.package = [] if self._script else _places_of(target.partition(".")[0])
        self._local = LocalModules(self.tracker, self._script)
        self._at_load: dict[Path, str] = {}  # the digests of what was imported before any function was called
        self._search: list[Path] | None = None  # the import path outside the project, as it was then
        self._names: dict[Path, str] = {}
        self.is_visible = False  # whether the function's own module came from a source file, and so has a digest

    @classmethod
    def of(cls, reference: str, folder: Path) -> "Code":
        """Return the code that a reference names, as it is on disk now. After an edit, all of it is imported anew."""
        target, project = reference.rpartition(":")[0], absolute(folder)
        key = target, project, *_local_folders(program_path())
        if key not in _loaded or _loaded[key]._is_edited():
            importlib.invalidate_caches()
            _loaded[key] = cls(target, project)
        return _loaded[key]

    def load_function(self, reference: str, key: str) -> Callable[..., Any]:
        """Return the function that a spec names under `key`. Call it within `running`."""
        try:
            source = self._script.read_bytes() if self._script else b""
        except OSError as error:
            raise SpecError(f"{key}: {reference} cannot be loaded: {error}") from None
        with self._local.active():
            known = set(self.tracker.modules)
            try:
                with failing_as(lambda error: SpecError(f"{key}: importing {self._target} raised {error}")):
                    module = self._run(self._script, source) if self._script else importlib.import_module(self._module)
            finally:
                self._at_load |= {file: digest for file, digest in self.tracker.modules.items() if file not in known}
            self.is_visible = absolute(getattr(module, "__file__", None) or "") in self._at_load
            if self._search is None:
                # Its package may be installed, or found by an editable install's finder.
                folders = [*_local_folders(sys.path), *(place.parent for place in self.tracker.package[:1])]
                self._search = [one for one in folders if not one.resolve().is_relative_to(self._project.resolve())]
        name = reference.rpartition(":")[2]
        function: Callable[..., Any] | None = getattr(module, name, None)
        if not callable(function):
            raise SpecError(f"{key}: {self._target} has no function named {name}.")
        return function

    @contextmanager
    def running(self) -> Iterator[None]:
        """Within this block, imports give this code's own modules, and are noted.

        A spawned process imports a function's module by its name, so a file of that name leads it to the script.
        """
        with disk_errors("the temporary folder"):
            folder = TemporaryDirectory(prefix="shardmill-")
            if self._script:
                Path(folder.name, f"{self._module}.py").write_text(_RUN_SCRIPT.format(str(self._script)))
        with folder, self._local.active():
            sys.path.append(folder.name)
            try:
                yield
            finally:
                with suppress(ValueError):
                    sys.path.remove(folder.name)

    @property
    def digest(self) -> str:
        """Stands for what loading has imported, wherever that lies."""
        return short_hash(sorted((file.name, digest) for file, digest in self._at_load.items()))

    @property
    def modules_at_load(self) -> dict[str, str]:
        return self._by_name(self._at_load)

    @property
    def modules(self) -> dict[str, str]:
        """All that have been executed. An earlier chunk's import may serve a later one, so they only ever grow."""
        return self._by_name(self.tracker.modules)

    @property
    def read(self) -> dict[str, str]:
        """Likewise the project's other files that it has read."""
        return self._by_name(self.tracker.read.digests.copy())

    def modules_now(self, names: Iterable[str]) -> dict[str, str]:
        """Return the digest that each of these modules would run with, without those that have gone."""
        executed, local_names = self.modules, self._local_names()
        digests = {name: executed.get(name) or file_digest(local_names.find(name)) for name in names}
        return {name: digest for name, digest in digests.items() if digest}

    def modules_in(self, files: Iterable[Path]) -> dict[str, str]:
        """Return these files as modules, with the digests that they have now."""
        return self._by_name({absolute(file): digest for file in files if (digest := file_digest(file))})

    def _by_name(self, digests: Mapping[Path, str]) -> dict[str, str]:
        if unnamed := digests.keys() - self._names.keys():
            names = self._local_names()
            self._names |= {file: names.name_of(file) for file in unnamed}
        return dict(sorted((self._names[file], digest) for file, digest in digests.items()))

    def _local_names(self) -> LocalNames:
        return LocalNames(self._project, self._search or ())

    def _is_edited(self) -> bool:
        """A module may hold on to what it has read, so that counts too."""
        digests = self.tracker.modules | self.tracker.read.digests
        return any(file_digest(file) != digest for file, digest in digests.items())

    def _run(self, script: Path, source: bytes) -> ModuleType:
        """Run it under a private name, anew for each run."""
        module = sys.modules[self._module] = ModuleType(self._module)
        module.__file__ = str(script)
        self.tracker.note_module(script, source_digest(source))
        exec(compile(source, script, "exec", dont_inherit=True), vars(module))
        return module


def _local_folders(import_path: Iterable[str]) -> list[Path]:
    return [folder for folder in map(absolute, import_path) if not is_installed(folder)]


def _places_of(package: str) -> list[Path]:
    """Return the folders of a top-level package, or the file of a module. The program's own script has none."""
    with suppress(ImportError, ValueError):
        if package not in (*PROGRAM, *HOSTS) and (spec := importlib.util.find_spec(package)):
            return list(map(absolute, spec.submodule_search_locations or filter(None, [spec.origin])))
    return []
