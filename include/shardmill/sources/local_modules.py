"""A generator's own copy of the user's modules.

Python imports a name once in a process. So that two specs can each have a `helper.py`, and a notebook's next run
takes an edit, other local modules are set aside before a task begins, and put back when it has ended.
"""

import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType

from shardmill.sources.tracking import PROGRAM, Tracker, is_installed

_turn = threading.Condition()
_users: list[tuple["LocalModules", int]] = []  # each block that is under way, with its thread


def program_path() -> list[str]:
    """Return `sys.path` without what a generator has added, which may be running on another thread."""
    with _turn:
        return list(_users[0][0].outer_path if _users else sys.path)


class LocalModules:
    def __init__(self, tracker: Tracker, script: Path | None) -> None:
        self.outer_path: list[str] = []
        self._tracker = tracker
        self._script_folder = [str(script.parent)] if script else []
        self._modules: dict[str, ModuleType] = {}  # while they are not in `sys.modules`
        self._path: list[str] = []  # `sys.path` as its code has left it
        self._leave = ExitStack()

    @contextmanager
    def active(self) -> Iterator[None]:
        """Have imports give these modules. Threads that run other generators wait, since a process has one set."""
        user = self, threading.get_ident()
        with _turn:
            _turn.wait_for(lambda: _may_begin(*user))
            if all(modules is not self for modules, _ in _users):
                self._leave.enter_context(self._in_place())
            _users.append(user)
        try:
            yield
        finally:
            with _turn:
                _users.remove(user)
                if all(modules is not self for modules, _ in _users):
                    self._leave.close()
                _turn.notify_all()

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        """As a finder: prefer a script's sibling to a namesake in another local folder, such as the current one."""
        sibling = path is None and self._tracker.is_innermost and PathFinder.find_spec(name, self._script_folder)
        usual = PathFinder.find_spec(name) if sibling and sibling.origin else None
        if usual is None or usual.origin is None or not self._tracker.may_be_local(usual.origin):
            return None
        own_path = [entry for entry in sys.path if entry not in self.outer_path]
        return PathFinder.find_spec(name, [*own_path, *self._script_folder])

    @contextmanager
    def _in_place(self) -> Iterator[None]:
        aside = {
            name: sys.modules.pop(name)
            for name, module in sys.modules.copy().items()
            if name in self._modules or (name not in PROGRAM and self._may_be_local(module))
        }
        others, self.outer_path = set(sys.modules), list(sys.path)
        sys.modules.update(self._modules)
        path = dict.fromkeys([*self._path, *sys.path, *self._script_folder])  # last, to hide no installed package
        sys.path[:] = path
        sys.meta_path.insert(sys.meta_path.index(PathFinder), self)
        try:
            with self._tracker.watching():
                yield
        finally:
            sys.meta_path.remove(self)
            self._path = list(sys.path)
            sys.path[:] = [*self.outer_path, *(one for one in self._path if one not in path and is_installed(one))]
            stems = {file.parent.name if file.stem == "__init__" else file.stem for file in self._tracker.modules}
            self._modules = {
                name: sys.modules.pop(name)
                for name in set(sys.modules) - others - set(PROGRAM)
                if self._may_be_local(sys.modules[name], otherwise=name.rpartition(".")[2] in stems)
            }
            sys.modules.update(aside)

    def _may_be_local(self, module: object, otherwise: bool = False) -> bool:
        """`otherwise` is the answer for an object that a module has put in its own place."""
        if not issubclass(type(module), ModuleType):
            return otherwise
        attributes = object.__getattribute__(module, "__dict__")  # which wakes no lazy module
        file, spec = attributes.get("__file__"), attributes.get("__spec__")
        if isinstance(file, str):
            # A library may give a module that it makes up a bare name as its file, as torch does for `torch.ops`.
            return file.endswith(".py") and "/" in file and self._tracker.may_be_local(file)
        if not isinstance(spec, ModuleSpec) or spec.origin is not None:
            return otherwise and spec is None
        folders = getattr(spec.submodule_search_locations, "_path", ())  # as they were: listing them would search anew
        return bool(folders) and all(map(self._tracker.may_be_local, folders))


def _may_begin(modules: LocalModules, thread: int) -> bool:
    return all(other is modules for other, _ in _users) or all(other == thread for _, other in _users)
