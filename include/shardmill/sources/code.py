"""A generator's code: the files that it is made of, and loading it."""

import hashlib
import importlib
import importlib.util
import sys
import traceback
from collections.abc import Callable
from modulefinder import ModuleFinder
from pathlib import Path
from types import ModuleType
from typing import Any

from shardmill.errors import SpecError
from shardmill.names import short_hash


class _Finder(ModuleFinder):
    def find_module(self, name: str, path: Any, parent: Any = None) -> Any:
        try:
            return super().find_module(name, path, parent)
        except AttributeError:  # it trips over a plain folder that is named like an imported package
            raise ImportError(name) from None


def code_digest(reference: str, folder: Path) -> str:
    """A digest of a generator's file and the modules beside it that it imports, or of its whole package."""
    target = reference.rpartition(":")[0]
    try:
        if target.endswith(".py"):
            finder = _Finder(path=[str((folder / target).parent)])
            finder.run_script(str(folder / target))
            files = [Path(file) for module in finder.modules.values() if (file := module.__file__)]  # type: ignore[attr-defined]
        else:
            found = importlib.util.find_spec(target.partition(".")[0])
            if found is None:
                raise ImportError("no such module")
            places = found.submodule_search_locations
            files = (
                [file for place in places for file in Path(place).rglob("*.py")]
                if places
                else [Path(found.origin or "")]
            )
        return short_hash(sorted(hashlib.sha256(file.read_bytes()).hexdigest() for file in files))
    except (OSError, ImportError, SyntaxError, ValueError) as error:
        raise SpecError(f"source.python: {reference} cannot be loaded: {error}") from None


def load_generator(reference: str, folder: Path) -> Callable[[Any], Any]:
    target, _, name = reference.rpartition(":")
    try:
        module = _run_file(folder / target) if target.endswith(".py") else importlib.import_module(target)
    except Exception as error:
        raise SpecError(f"source.python: importing {target} raised {described(error)}") from error
    function: Callable[[Any], Any] | None = getattr(module, name, None)
    if not callable(function):
        raise SpecError(f"source.python: {target} has no function named {name}.")
    return function


def _run_file(file: Path) -> ModuleType:
    """Under a private name, and from source: bytecode caches miss an edit made within the same second."""
    if str(file.parent) not in sys.path:
        sys.path.append(str(file.parent))  # last, so that a sibling never hides an installed package
    module = ModuleType(f"_shardmill_generator_{short_hash(file)}")
    module.__file__ = str(file)
    sys.modules[module.__name__] = module
    exec(compile(file.read_bytes(), file, "exec", dont_inherit=True), vars(module))
    return module


def described(error: Exception) -> str:
    """Return an error of the user's code in one line, with the place where shardmill had called that code."""
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if Path(frame.filename).parent != Path(__file__).parent
    ]
    where = f" ({frames[0].filename}, line {frames[0].lineno})" if frames else ""
    return f"{type(error).__name__}: {error}{where}"
