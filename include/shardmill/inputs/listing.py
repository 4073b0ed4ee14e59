"""The files that a path, a folder or a glob names, in any storage."""

import glob
import os
import re
import shlex
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from typing import Any, Literal

from shardmill.errors import DataError
from shardmill.inputs.file_names import (
    compile_glob,
    extension_of,
    is_bookkeeping,
    is_spark_part,
    is_unfinished,
    matcher,
    saved_file_place,
)
from shardmill.locations import Credentials, Location
from shardmill.metadata import paths
from shardmill.metadata.card import DamagedCardError, parse_card
from shardmill.names import natural_order
from shardmill.runtime.caching import cached_property
from shardmill.runtime.units import list_some
from shardmill.storage import open_storage
from shardmill.storage.interface import Entry, Storage
from shardmill.storage.local_files import files_under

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
    dangling: Sequence[str] = ()  # the local links that lead nowhere

    @cached_property
    def folder(self) -> str:
        return "/".join(filter(None, [str(self.storage.location).rstrip("/"), self.base]))

    def relative(self, entry: Entry) -> str:
        return entry.path.removeprefix(self.base).lstrip("/")

    @property
    def has_folder(self) -> bool:
        """False for a disk that is not mounted, or a path that is mistyped. Elsewhere a folder is only its files."""
        folder = self.storage.local_path(self.base)
        return folder is None or folder.is_dir()


def find(pattern: Location, credentials: Credentials | None = None) -> Found:
    """Return the files that `pattern` names, in natural order. There may be none.

    A name that exists is a name, such as sales[1].csv, and so is a folder that exists on the way to a glob.
    """
    if pattern.is_local:
        found = _find_local(pattern.path)
    else:
        found = _find_remote(open_storage(pattern.root, credentials).latest(), pattern.path)
    found.entries.sort(key=lambda entry: natural_order(entry.path))
    return found


def _fixed_part(pattern: str) -> str:
    """Return the folder above a glob's first special character."""
    return re.split(r"[*?\[]", pattern)[0].rpartition("/")[0]


def _with_names_escaped(pattern: str, exists: Callable[[str], bool]) -> str:
    """Return the pattern with nothing special in those of its first parts that exist as they are written."""
    escaped: list[str] = []
    for part in pattern.split("/"):
        way = _plain_name("/".join([*escaped, ""]))
        is_name = way is not None and glob.has_magic(part) and exists(way + part)
        escaped.append(glob.escape(part) if is_name else part)
    return "/".join(escaped)


def _plain_name(pattern: str) -> str | None:
    """Return the one path that a pattern stands for, if all its special characters are escaped."""
    name = re.sub(r"\[([*?\[])\]", r"\1", pattern)
    return name if glob.escape(name) == pattern else None


def _find_remote(storage: Storage, path: str) -> Found:
    if path and (entry := storage.stat(path)):
        return Found(storage, path.rpartition("/")[0], [entry], "file")
    if not glob.has_magic(path):
        return Found(storage, path, storage.entries(path), "folder")
    base = _fixed_part(path)
    entries = storage.entries(base)

    def under(name: str) -> list[Entry]:
        return [entry for entry in entries if f"{entry.path}/".startswith(f"{name}/")]

    pattern = _with_names_escaped(path, lambda name: bool(under(name)))
    name = _plain_name(pattern)
    if name and not any(entry.path == name for entry in entries):
        return Found(storage, name, under(name), "folder")
    wanted = compile_glob(pattern)
    return Found(storage, base, [entry for entry in entries if wanted.match(entry.path)], "glob")


def _find_local(given: str) -> Found:
    whole_pattern = _with_names_escaped(given, os.path.lexists)
    name = _plain_name(whole_pattern)
    if name and os.path.lexists(name):
        path = Path(name)
        if path.is_dir():
            return _named_files(path, files_under(path), "folder")
        return _named_files(path.parent, [path.name], "file")
    root = Path(_fixed_part(whole_pattern) or "/")
    pattern = Path(whole_pattern).relative_to(root)

    def matches(pattern: Path) -> list[str]:
        return glob.glob(str(pattern), root_dir=root, recursive=True)  # noqa: PTH207

    on_the_way = (name for folder in pattern.parents[:-1] for name in matches(folder) if not extension_of(name))
    lost_folders = [name for name in on_the_way if not (root / name).exists()]
    return _named_files(root, list(dict.fromkeys(matches(pattern) + lost_folders)), "glob")


def _named_files(root: Path, names: list[str], kind: Literal["file", "folder", "glob"]) -> Found:
    storage = open_storage(Location.parse(root))
    entries = {name: storage.stat(name) for name in names}
    absent = (name for name, entry in entries.items() if entry is None and not (root / name).exists())
    dangling = [name for name in absent if (root / name).is_symlink()]
    return Found(storage, "", list(filter(None, entries.values())), kind, dangling)


@dataclass(frozen=True)
class Contents:
    """What was found, by paths from its folder."""

    files: dict[str, Entry]
    bookkeeping: list[str]
    excluded: list[str]
    unfinished: list[str]


@dataclass(frozen=True)
class Leniency:
    """What a listing lets pass, since a night must go on without it."""

    unfinished: bool = False  # files whose names say that they are still being written are left
    no_files: bool = False  # the spec has found files before, so the folder is no wrong one
    empty_tables: bool = False  # they fail when they are read, and may then be skipped

    def lets_be_empty(self, found: Found, contents: Contents) -> bool:
        return found.has_folder and (self.no_files or bool(contents.unfinished))


STRICT = Leniency()


def contents_of(
    found: Found, exclude: Sequence[str] = (), has_bookkeeping: bool = True, leniency: Leniency = STRICT
) -> Contents:
    """Tell data from bookkeeping and from what the user excludes, and refuse a link whose target is missing."""
    is_excluded = matcher(exclude, list(map(found.relative, found.entries)) if exclude else ())
    contents = Contents({}, [], [], [])
    dangling = []
    for name, entry in (
        *((found.relative(one), one) for one in found.entries),
        *((one, None) for one in found.dangling),
    ):
        is_empty_part = entry is not None and not entry.size and is_spark_part(name)
        if is_excluded(name):
            contents.excluded.append(name)
        elif has_bookkeeping and found.kind != "file" and (is_bookkeeping(name) or is_empty_part):
            contents.bookkeeping.append(name)
        elif leniency.unfinished and is_unfinished(name):
            contents.unfinished.append(name)
        elif entry is None:
            dangling.append(name)
        else:
            contents.files[name] = entry
    refuse_files(found, dangling, "a link whose target is missing", "Fetch or mount the target")
    return contents


def shared_folder(folders: Sequence[str]) -> str:
    """Return the folder that holds all of these, which are paths or URLs."""
    levels = zip(*(folder.split("/") for folder in folders), strict=False)
    return "/".join(names[0] for names in takewhile(lambda names: len(set(names)) == 1, levels))


def place_of(url: str, shared: str) -> str:
    """Return the path by which a file is known from night to night."""
    return saved_file_place(url, url.removeprefix(shared).lstrip("/"))


def checksum_of(entry: Entry) -> str | None:
    """A CRC is too short to tell a million files of one size apart."""
    if entry.is_gzipped:
        return None
    return f"sha256 {entry.sha256}" if entry.sha256 else entry.md5 and f"md5 {entry.md5}"


def refuse_files(found: Found, names: Sequence[str], fault: str, remedy: str) -> None:
    if names:
        raise DataError(
            f"{list_some([f'{found.folder}/{name}' for name in names], 3)}: {fault}.",
            f"{remedy}, or leave it out with `exclude` (--exclude {shlex.quote(glob.escape(names[0]))}).",
        )


def read_card(found: Found, contents: Contents, where: str) -> dict[str, Any]:
    """Return the keys of a folder's card; none if it has no card, or is no folder."""
    if found.kind != "folder" or paths.CARD not in contents.bookkeeping or paths.CARD in found.dangling:
        return {}
    card = found.storage.read(f"{found.base}/{paths.CARD}".lstrip("/"))
    try:
        return parse_card(card, where)[0]
    except DamagedCardError as error:
        if b"configs" not in card:  # a README that was never meant as a card
            return {}
        advice = "It says which files make each split, so correct it, or leave it out with --exclude README.md."
        raise DamagedCardError(error.finding, advice) from None


def refuse_table_formats(found: Found) -> None:
    """Refuse a folder with a Delta, Iceberg or Hudi table. Only the table's log says which of its files count."""
    if found.kind != "folder":
        return
    files = list(map(found.relative, found.entries))
    for name, marker in _TABLE_MARKERS.items():
        if match := next(filter(None, map(marker.fullmatch, files)), None):
            where = f"{found.folder}/{match[1]}".rstrip("/")
            raise DataError(
                f"{where} is a table in the {name} format, so its Parquet files may hold rows that the table has "
                "removed. Export it with a reader of that format, or name the files by a glob to take them all."
            )
