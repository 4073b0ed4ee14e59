"""The names by which receipts know local files. They show no local path, and still hold when a project has moved.

lib/helper.py           from the project's folder, which is that of the spec
<search>/helper.py      from the first of the search folders that has it
<0123…>../lib/a.py      near one of those folders, or else in the folder that this machine knows by that digest
<0123…><far>/a.png      in the folder that this machine knows by that digest
"""

import os
import re
from collections.abc import Iterable
from pathlib import Path

from shardmill.names import short_hash
from shardmill.storage import local_cache

_PROJECT, _SEARCH, _FAR = "", "<search>/", "<far>/"
_NAME = re.compile(rf"(?:<([0-9a-f]+)>)?({_SEARCH}|{_FAR}|)(.*)", re.DOTALL)
_NEAR = 2  # folders that two paths must have in common, such as /home/ada, or the way between them would show too much


def absolute(file: str | Path) -> Path:
    """Return a path without `..`. Links are left as they are, unless `..` leads back from one."""
    path = Path(file).absolute()
    return path.parent.resolve() / path.name if ".." in path.parts else path


class LocalNames:
    """Names files, and finds them again by those names."""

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
            local_cache.remember({digest: str(folder)})
        return [*(route for _, _, route in routes), f"<{digest}>{_FAR}"]

    def _far_folder(self, digest: str) -> str | None:
        if digest not in self._far_folders:
            self._far_folders[digest] = local_cache.recall([digest]).get(digest)
        return self._far_folders[digest]
