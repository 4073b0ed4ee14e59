"""A generator's code: loading it, and saying which source has run and whether that is still the source on disk."""

import importlib
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from shardmill.errors import SpecError
from shardmill.names import short_hash
from shardmill.sources.local_modules import LocalModules, local_folders, program_path, source_digest
from shardmill.storage.local_files import LocalNames, absolute

Modules = Mapping[str, str]  # by its local name, the digest of each module's source

_LIBRARY = Path(__file__).parents[1]
_loaded: dict[tuple[object, ...], "Code"] = {}  # kept, since a helper may take minutes to import


class Code:
    """A script or a module of the user's, with the local modules that it has imported."""

    def __init__(self, target: str, project: Path) -> None:
        self._target = target
        self._project = project
        self._script = absolute(project / target) if target.endswith(".py") else None
        self._package = None if self._script else target.partition(".")[0]
        self._local = LocalModules(project, self._script, self._package)
        self._at_load: dict[Path, str] = {}  # the digests of what was imported before any function was called
        self._search: list[Path] | None = None  # the import path outside the project, as it was then
        self._names: dict[Path, str] = {}
        self.is_visible = False  # whether the function's own module came from a source file, and so has a digest

    @classmethod
    def of(cls, reference: str, folder: Path) -> "Code":
        """Return the code that a reference names, as it is on disk now. After an edit, all of it is imported anew."""
        target, project = reference.rpartition(":")[0], absolute(folder)
        key = target, project, *local_folders(program_path())
        if key not in _loaded or _loaded[key]._is_edited():
            _loaded[key] = cls(target, project)
        return _loaded[key]

    def load_function(self, reference: str, key: str) -> Callable[..., Any]:
        """Return the function that a spec names under `key`. Call it within `running`."""
        with self.running():
            known = set(self._local.digests)
            try:
                module = self._run_script(self._script) if self._script else importlib.import_module(self._target)
            except Exception as error:
                if isinstance(error, OSError) and error.filename == str(self._script):
                    raise SpecError(f"{key}: {reference} cannot be loaded: {error}") from None
                raise SpecError(f"{key}: importing {self._target} raised {describe_error(error)}") from error
            finally:
                self._at_load |= {file: digest for file, digest in self._local.digests.items() if file not in known}
            self.is_visible = absolute(getattr(module, "__file__", None) or "") in self._at_load
            if self._search is None:
                self._search = self._search_folders()
        name = reference.rpartition(":")[2]
        function: Callable[..., Any] | None = getattr(module, name, None)
        if not callable(function):
            raise SpecError(f"{key}: {self._target} has no function named {name}.")
        return function

    @contextmanager
    def running(self) -> Iterator[None]:
        """Within this block, imports give this code's own modules, and are noted."""
        with self._local.active():
            yield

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
        return self._by_name(self._local.digests)

    def modules_now(self, names: Iterable[str]) -> dict[str, str]:
        """Return the digest that each of these modules would run with, without those that have gone."""
        executed, local_names = self.modules, self._local_names()
        digests = {name: executed.get(name) or _file_digest(local_names.find(name)) for name in names}
        return {name: digest for name, digest in digests.items() if digest}

    def modules_in(self, files: Iterable[Path]) -> dict[str, str]:
        """Return these files as modules, with the digests that they have now."""
        return self._by_name({absolute(file): digest for file in files if (digest := _file_digest(file))})

    def _by_name(self, digests: Mapping[Path, str]) -> dict[str, str]:
        if unnamed := digests.keys() - self._names.keys():
            names = self._local_names()
            self._names |= {file: names.name_of(file) for file in unnamed}
        return dict(sorted((self._names[file], digest) for file, digest in digests.items()))

    def _local_names(self) -> LocalNames:
        return LocalNames(self._project, self._search or ())

    def _search_folders(self) -> list[Path]:
        folders = local_folders(sys.path)
        package = sys.modules.get(self._package or "")
        if file := getattr(package, "__file__", None):  # it may be installed, or found by an editable install's finder
            folders.append(absolute(file).parents[1 if hasattr(package, "__path__") else 0])
        return [folder for folder in folders if not folder.resolve().is_relative_to(self._project.resolve())]

    def _is_edited(self) -> bool:
        return any(_file_digest(file) != digest for file, digest in self._local.digests.items())

    def _run_script(self, file: Path) -> ModuleType:
        """Run it under a private name, anew for each run."""
        module = ModuleType(f"_shardmill_generator_{short_hash(file)}")
        module.__file__ = str(file)
        sys.modules[module.__name__] = module
        exec(self._local.compile(file), vars(module))
        return module


def _file_digest(file: Path | None) -> str | None:
    try:
        return source_digest(file.read_bytes()) if file else None
    except OSError:
        return None


def describe_error(error: Exception) -> str:
    """Return an error of the user's code in one line, with the innermost line of that code which it came through."""
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if not Path(frame.filename).is_relative_to(_LIBRARY) and not frame.filename.startswith("<")
    ]
    what = f"{type(error).__name__}: {' '.join(str(error).split())}"
    if not frames:
        return what
    folder = Path(frames[0].filename).parent
    own = [frame for frame in frames if _is_own(Path(frame.filename), folder)]
    return f"{what} ({own[-1].filename}, line {own[-1].lineno})"


def _is_own(file: Path, folder: Path) -> bool:
    """Whether a file is in the generator's folder, other than in a virtual environment there."""
    return file.is_relative_to(folder) and "site-packages" not in file.relative_to(folder).parts
