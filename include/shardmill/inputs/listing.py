"""The files that a path, a folder or a glob names, in any storage."""

import glob
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from fsspec.utils import glob_translate

from shardmill.errors import DataError
from shardmill.locations import Credentials, Location
from shardmill.metadata import paths
from shardmill.metadata.card import parse_card
from shardmill.names import natural_order
from shardmill.storage import open_storage
from shardmill.storage.interface import Entry, Storage

_TABLE_MARKERS = {
    "Delta": re.compile(r"(|.*/)_delta_log/.+"),
    "Iceberg": re.compile(r"(|.*/)metadata/(?:v\d+|\d+-[0-9a-f-]+)(?:\.gz)?\.metadata\.json"),
    "Hudi": re.compile(r"(|.*/)\.hoodie/hoodie\.properties"),
}


@dataclass(frozen=True)
class Found:
    """The files that a path, a folder or a glob names."""

    storage: Storage  # pinned, if it can be
    base: str  # the folder, within the storage, that the user named or that a glob starts from
    entries: list[Entry]
    kind: Literal["file", "folder", "glob"]

    def relative(self, entry: Entry) -> str:
        return entry.path.removeprefix(self.base).lstrip("/")

    @property
    def has_folder(self) -> bool:
        """False for a disk that is not mounted, or a path that is mistyped. Elsewhere a folder is only its files."""
        folder = self.storage.local_path(self.base)
        return folder is None or folder.is_dir()


def find(pattern: Location, credentials: Credentials | None = None) -> Found:
    """Return the files that `pattern` names, in natural order. There may be none."""
    if pattern.is_local:
        found = _find_local(Path(pattern.path))
    else:
        found = _find_remote(open_storage(pattern.root, credentials).latest(), pattern.path)
    found.entries.sort(key=lambda entry: natural_order(entry.path))
    return found


def _fixed_part(pattern: str) -> str:
    """Return the folder above a glob's first special character."""
    return re.split(r"[*?\[]", pattern)[0].rpartition("/")[0]


def _find_remote(storage: Storage, path: str) -> Found:
    if glob.has_magic(path):
        base = _fixed_part(path)
        wanted = re.compile(glob_translate(path))
        return Found(storage, base, [entry for entry in storage.entries(base) if wanted.match(entry.path)], "glob")
    if path and (entry := storage.stat(path)):
        return Found(storage, path.rpartition("/")[0], [entry], "file")
    return Found(storage, path, storage.entries(path), "folder")


def _find_local(path: Path) -> Found:
    unescaped = Path(re.sub(r"\[([*?\[])\]", r"\1", str(path)))
    if not path.exists() and unescaped.exists():
        path = unescaped  # its only special characters were escaped
    if path.is_dir():
        storage = open_storage(Location.parse(path))
        return Found(storage, "", storage.entries(), "folder")
    if path.exists():
        return _named_files(path.parent, [path.name], "file")
    root = Path(_fixed_part(str(path)) or "/")
    names = glob.glob(str(path.relative_to(root)), root_dir=root, recursive=True)  # noqa: PTH207
    return _named_files(root, list(dict.fromkeys(names)), "glob")


def _named_files(root: Path, names: list[str], kind: Literal["file", "glob"]) -> Found:
    storage = open_storage(Location.parse(root))
    return Found(storage, "", list(filter(None, map(storage.stat, names))), kind)


def read_card(found: Found, where: str) -> dict[str, Any]:
    """Return the keys of a folder's card; none if it has no card, or is no folder."""
    cards = [entry for entry in found.entries if found.kind == "folder" and found.relative(entry) == paths.CARD]
    return parse_card(found.storage.read(cards[0].path), where)[0] if cards else {}


def refuse_table_formats(found: Found) -> None:
    """Refuse a folder with a Delta, Iceberg or Hudi table. Only the table's log says which of its files count."""
    if found.kind != "folder":
        return
    for name, marker in _TABLE_MARKERS.items():
        for entry in found.entries:
            if match := marker.fullmatch(found.relative(entry)):
                where = "/".join(filter(None, [str(found.storage.location), found.base, match[1]])).rstrip("/")
                raise DataError(
                    f"{where} is a table in the {name} format, so its Parquet files may hold rows that the table has "
                    "removed. Export it with a reader of that format, or name the files by a glob to take them all."
                )
