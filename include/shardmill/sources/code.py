"""A generator's code: the files that it is made of, and loading it."""

import hashlib
import importlib
import importlib.util
import os
import sys
import traceback
from collections.abc import Callable
from modulefinder import ModuleFinder
from pathlib import Path
from types import ModuleType
from typing import Any

from shardmill.errors import SpecError
from shardmill.names import short_hash

_LIBRARY = Path(__file__).parents[1]
_imported: dict[Path, str] = {}  # the digest that each file had when a generator that uses it was last loaded


class _Finder(ModuleFinder):
    def import_module(self, name: str, full_name: str, parent: Any) -> Any:
        try:
            return super().import_module(name, full_name, parent)
        except AttributeError:  # it trips over a folder without __init__.py, which Python takes as a package
            package: Any = self.add_module(full_name)
            package.__path__ = [str(Path(place, name)) for place in (parent.__path__ if parent else self.path)]
            return package


def code_digest(reference: str, folder: Path) -> str:
    """Return a digest of a generator's file and the modules near it that it imports, or of its whole package."""
    target = reference.rpartition(":")[0]
    try:
        files = _own_modules(folder / target).values() if target.endswith(".py") else _package_files(target)
        return short_hash(sorted(_file_digest(file) for file in files if file))
    except (OSError, ImportError, SyntaxError, ValueError) as error:
        raise SpecError(f"source.python: {reference} cannot be loaded: {error}") from None


def _file_digest(file: Path) -> str:
    return hashlib.sha256(file.read_bytes()).hexdigest()


def _own_modules(script: Path) -> dict[str, Path | None]:
    """Return the file of each module that a script imports from its folder; None for a folder without __init__.py."""
    places = [script.parent]
    source = script.read_bytes()
    if b"sys.path" in source:  # it may add any sub-folder that it names
        places += sorted(path for path in script.parent.iterdir() if path.is_dir() and os.fsencode(path.name) in source)
    finder = _Finder(path=list(map(str, places)))
    finder.run_script(str(script))
    files = {name: getattr(module, "__file__", None) for name, module in finder.modules.items()}
    return {name: Path(file) if file else None for name, file in files.items()}


def _package_files(module: str) -> list[Path]:
    found = importlib.util.find_spec(module.partition(".")[0])
    if found is None:
        raise ImportError("no such module")
    if not found.submodule_search_locations:
        return [Path(found.origin or "")]
    return [file for place in found.submodule_search_locations for file in Path(place).rglob("*.py")]


def _forget_edited_modules(script: Path) -> None:
    """Have a script's helpers imported anew if one has been edited, or new receipts would vouch for the old code."""
    files = {name: file for name, file in _own_modules(script).items() if file and file != script}
    digests = {file: _file_digest(file) for file in files.values()}
    if any(_imported.get(file, digest) != digest for file, digest in digests.items()):
        for name, file in files.items():
            if getattr(sys.modules.get(name), "__file__", None) == str(file):
                del sys.modules[name]
                package, _, own_name = name.rpartition(".")
                if package in sys.modules:
                    vars(sys.modules[package]).pop(own_name, None)
    _imported.update(digests)


def load_function(reference: str, folder: Path, key: str) -> Callable[..., Any]:
    """Return the function that a spec names under `key`."""
    target, _, name = reference.rpartition(":")
    try:
        module = _run_file(folder / target) if target.endswith(".py") else importlib.import_module(target)
    except Exception as error:
        raise SpecError(f"{key}: importing {target} raised {described(error)}") from error
    function: Callable[..., Any] | None = getattr(module, name, None)
    if not callable(function):
        raise SpecError(f"{key}: {target} has no function named {name}.")
    return function


def _run_file(file: Path) -> ModuleType:
    """Under a private name, and from source: bytecode caches miss an edit made within the same second."""
    _forget_edited_modules(file)
    if str(file.parent) not in sys.path:
        sys.path.append(str(file.parent))  # last, so that a sibling never hides an installed package
    module = ModuleType(f"_shardmill_generator_{short_hash(file)}")
    module.__file__ = str(file)
    sys.modules[module.__name__] = module
    exec(compile(file.read_bytes(), file, "exec", dont_inherit=True), vars(module))
    return module


def described(error: Exception) -> str:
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
