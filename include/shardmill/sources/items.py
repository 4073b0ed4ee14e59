"""A generator's items: found by a glob, a list or a function, frozen in the plan, and handed to the generator."""

import base64
import inspect
import json
import math
import os
import zlib
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, Self

from shardmill.errors import DataError, GeneratorError, NotFoundError, SpecError
from shardmill.inputs.arrivals import Arrival
from shardmill.inputs.discovery import Input, log_found
from shardmill.inputs.listing import Leniency, checksum_of, contents_of, find
from shardmill.inputs.open_files import open_input
from shardmill.inputs.waiting import input_patterns
from shardmill.locations import SCHEMES, Credentials, Location, is_url
from shardmill.metadata import paths
from shardmill.metadata.ledger import input_key, pack_keys, unpack_keys
from shardmill.metadata.records import Record
from shardmill.names import MAX_ITEMS, MAX_SHARDS
from shardmill.runtime.threads import parallel_map
from shardmill.runtime.units import counted
from shardmill.sources.calling import failing_as
from shardmill.sources.source import Finished, Worker, regroup
from shardmill.sources.user_code import Code
from shardmill.spec.keys import SourceSettings
from shardmill.storage import open_storage
from shardmill.storage.interface import Entry, Storage
from shardmill.storage.local_files import file_versions

_DEFAULT_CHUNKS = 1000  # the most, where the spec does not say how many items a chunk has
_WORTH_A_LISTING = 32  # of a remote folder's files; fewer are looked up one by one


class Item(str):
    """An item that is text. If it names a file, in any store, it can be opened."""

    _file: Input | None = None
    _credentials: Credentials
    _opened: list[str]  # shared by the items of a chunk

    def open(self) -> AbstractContextManager[BinaryIO]:
        """Open the file in a `with` block, as a seekable stream of bytes. It must be as it was at the plan."""
        if self._file is None:
            raise DataError(
                f"the item {self!r:.200} named no file when the run was planned. In a list of items, a path starts at "
                "the spec's folder, and is not a glob."
            )
        self._opened[:] = [self]
        return open_input(self._file, self._credentials)

    def read_bytes(self) -> bytes:
        """Return the whole file."""
        with self.open() as stream:
            return stream.read()


def last_opened(items: Sequence[Any]) -> str | None:
    """Return the one of a chunk's items that the generator has opened last."""
    return next((item._opened[0] for item in items if isinstance(item, Item) and item._opened), None)


def local_files(items: Sequence[Any]) -> list[str]:
    """Return the absolute paths of those items that name files on a disk."""
    return [item._file.name for item in items if isinstance(item, Item) and item._file and item._file.stamp]


class FileState(NamedTuple):
    """The file that an item names. This is an `Input` in brief, since there may be millions."""

    root: str
    revision: str | None
    path: str
    size: int
    version: str
    stamp: str | None = None
    crc32c: str | None = None
    checksum: str | None = None

    def as_input(self) -> Input:
        return Input(**self._asdict())


class Frozen(NamedTuple):
    """An item as the plan holds it."""

    key: int
    line: str  # JSON: its value, and its file or null


class Listed(NamedTuple):
    """An item as it was listed."""

    frozen: Frozen
    arrival: Arrival | None  # None for a plain value, which is no input


def freeze(value: Any, file: FileState | None = None, known_as: str | None = None) -> Frozen:
    """`known_as` stands for the value in the item's key, where that is a local path which a move would change."""
    try:
        text = json.dumps(value)
    except (TypeError, ValueError) as error:
        raise SpecError(
            f"source.items: an item is stored in the plan, so it must be a path or a JSON value, found {value!r:.80}: "
            f"{error}."
        ) from None
    name = text if known_as is None else json.dumps(known_as)
    return Frozen(input_key(f"{name} {file.version if file else ''}"), f"[{text},{json.dumps(file)}]")


def _listed(value: Any, file: FileState | None, known_as: str | None = None, path: str | None = None) -> Listed:
    """`path` is that from the source's root, where it differs from what the item is known as."""
    frozen, name = freeze(value, file, known_as), str(value)
    return Listed(frozen, file and Arrival.of_item(name, path or known_as or name, file, frozen.key, file.as_input))


class _Group(Record):
    """The items of one chunk. They stay compressed until the chunk is made, so that the plan is quick to read."""

    keys: str
    lines: str
    count: int

    @classmethod
    def of(cls, items: Sequence[Frozen]) -> Self:
        lines = zlib.compress("\n".join(item.line for item in items).encode(), level=1)
        return cls(keys=pack_keys(item.key for item in items), lines=base64.b64encode(lines).decode(), count=len(items))

    def frozen(self) -> Iterator[Frozen]:
        lines = zlib.decompress(base64.b64decode(self.lines)).decode().split("\n")
        return map(Frozen, unpack_keys(self.keys), lines)


class Items(Record):
    """All the items of a run, by the number of their chunk."""

    groups: dict[int, _Group]
    per_chunk: int
    connection: str | None = None
    root: str | None = None  # the local folder that a glob starts from

    @classmethod
    def of(cls, items: Sequence[Frozen], per_chunk: int | None, connection: str | None, root: str | None) -> Self:
        _check_distinct(items)
        per_chunk = per_chunk or max(1, math.ceil(len(items) / _DEFAULT_CHUNKS))
        if len(items) > per_chunk * MAX_SHARDS:
            raise SpecError(
                f"source.items: {len(items):,} items, {per_chunk:,} in each chunk, are more than the limit of "
                f"{MAX_SHARDS:,} chunks. Raise `items_per_chunk`."
            )
        groups = dict(enumerate(map(_Group.of, _batched(items, per_chunk))))
        return cls(groups=groups, per_chunk=per_chunk, connection=connection, root=root)

    def regroup_around(self, finished: Finished) -> Self:
        items = {item.key: item for group in self.groups.values() for item in group.frozen()}
        chunks = regroup(items, finished, partial(_batched, size=self.per_chunk))
        return self.model_copy(update={"groups": {number: _Group.of(group) for number, group in chunks.items()}})

    def of_chunk(self, chunk: int, credentials: Credentials) -> list[Any]:
        opened: list[str] = []
        return [_thaw(item, credentials, opened) for item in self.groups[chunk].frozen()]

    def names(self, chunk: int) -> dict[int, str]:
        return {item.key: str(json.loads(item.line)[0]) for item in self.groups[chunk].frozen()}


def _batched(items: Sequence[Frozen], size: int) -> Iterator[Sequence[Frozen]]:
    return (items[start : start + size] for start in range(0, len(items), size))


def _check_distinct(items: Sequence[Frozen]) -> None:
    seen = set()
    for item in items:
        if item.key in seen:
            value, _ = json.loads(item.line)
            raise SpecError(
                f"source.items: {value!r:.200} is there twice, so its rows would be doubled. If that is meant, make "
                "the two differ, as by a number: [item, 1] and [item, 2]."
            )
        seen.add(item.key)


def _thaw(frozen: Frozen, credentials: Credentials, opened: list[str]) -> Any:
    value, file = json.loads(frozen.line)
    if not isinstance(value, str):
        return value
    item = Item(value)
    item._opened = opened
    if file:
        item._file = FileState(*file).as_input()
        item._credentials = credentials
    return item


@dataclass(frozen=True)
class ItemListing:
    items: list[Listed]
    is_by_partition: bool  # whether another partition may get another listing
    root: str | None = None  # the local folder that a glob starts from
    unfinished: Sequence[str] = ()


def find_items(
    source: SourceSettings,
    partition: str,
    params: Mapping[str, Any],
    worker: Worker,
    is_trial: bool,
    leniency: Leniency,
) -> ItemListing:
    credentials = worker.connect(source.connection)
    if source.items_glob:
        (pattern,) = input_patterns([source.items_glob], partition)
        return _matches(pattern, source, credentials, is_trial, leniency)
    if isinstance(source.items, str):
        values, is_by_partition = _call_function(
            source.items, {"partition": partition, "params": params}, worker.folder
        )
    else:
        values, is_by_partition = list(source.items or ()), False
    if not values and (is_by_partition or not leniency.no_files):
        raise SpecError("source.items: there are none, so nothing was published.")
    _check_count(len(values))
    values = [str(Path(value).absolute()) if isinstance(value, os.PathLike) else value for value in values]
    files = _named_files([value for value in values if isinstance(value, str)], worker.folder, credentials)
    files = _with_content_versions(files, is_trial)
    project = {f"{worker.folder.absolute()}/", f"{worker.folder.resolve()}/"}
    items = [
        _listed(value, files.get(value), _within(project, value)) if isinstance(value, str) else _listed(value, None)
        for value in values
    ]
    return ItemListing(items, is_by_partition)


def _within(project: Collection[str], text: str) -> str | None:
    """Return what an absolute path into the project is known as, wherever the project lies."""
    return next((f"<project>/{text.removeprefix(folder)}" for folder in project if text.startswith(folder)), None)


def _with_content_versions(files: Mapping[str, FileState], is_trial: bool) -> dict[str, FileState]:
    """A trial reuses nothing and reads few of the files, so it does not wait for their digests."""
    local = {text: f"{file.root.rstrip('/')}/{file.path}" for text, file in files.items() if not is_url(file.root)}
    versions = file_versions(local.values(), read=not is_trial)
    found = {text: files[text]._replace(**versions[path]._asdict()) for text, path in local.items() if path in versions}
    return {**files, **found}


def _check_count(count: int) -> None:
    if count > MAX_ITEMS:
        raise SpecError(f"source.items: the limit is {MAX_ITEMS:,} in a partition. Divide them among several.")


def _matches(
    pattern: str, source: SourceSettings, credentials: Credentials, is_trial: bool, leniency: Leniency
) -> ItemListing:
    """Return the items of a glob."""
    try:
        found = find(Location.parse(pattern), credentials)
    except NotFoundError as error:
        raise SpecError(f"source.items: {pattern} matches no files: {error}") from None
    contents = contents_of(found, source.exclude, found.kind == "folder", leniency)
    entries = list(contents.files.values())
    log_found(counted(len(entries), "item"), {}, contents.bookkeeping, contents.excluded)
    if not entries and not leniency.lets_be_empty(found, contents):
        raise SpecError(f"source.items: {pattern} matches no files.")
    _check_count(len(entries))
    root = str(found.storage.location).rstrip("/")
    files = _with_content_versions(
        {f"{root}/{entry.path}": _state(found.storage, entry) for entry in entries}, is_trial
    )
    items = [
        _listed(
            text, file, known_as=file.path if file.stamp else None, path=file.path.removeprefix(found.base).lstrip("/")
        )
        for text, file in files.items()
    ]
    unfinished = [f"{found.folder}/{name}" for name in contents.unfinished]
    return ItemListing(items, source.is_by_partition, root if found.storage.location.is_local else None, unfinished)


def _call_function(reference: str, offered: Mapping[str, Any], folder: Path) -> tuple[list[Any], bool]:
    """Call the user's function with those of the offered arguments that it names. Also say if `partition` is one."""
    code = Code.of(reference, folder)
    function = code.load_function(reference, "source.items")
    arguments = {name: offered[name] for name in inspect.signature(function).parameters if name in offered}
    try:
        inspect.signature(function).bind(**arguments)
    except TypeError as error:
        raise SpecError(f"source.items: {reference} may take only `partition` and `params`: {error}.") from None
    failing = failing_as(lambda error: GeneratorError(f"source.items: {reference} raised {error}"))
    with code.running(), code.tracker.read.listing_inputs(), failing:
        result = function(**arguments)
        if isinstance(result, str | bytes | Mapping) or not isinstance(result, Iterable):
            raise SpecError(f"source.items: {reference} should return a list, found {type(result).__name__}.")
        return list(islice(result, MAX_ITEMS + 1)), "partition" in arguments


def _named_files(texts: Sequence[str], folder: Path, credentials: Credentials) -> dict[str, FileState]:
    """Return the file of each text that names one. Any other is a value like any other, such as a prompt."""
    files = {}
    disk = open_storage(Location.parse("/"))
    remote: dict[tuple[Location, str], dict[str, str]] = defaultdict(dict)  # by container and folder: text to path
    prefixes = tuple(scheme.prefix for scheme in SCHEMES)
    start = str(folder.absolute())
    for text in texts:
        if text.startswith(prefixes):
            location = Location.parse(text)
            remote[location.root, paths.folder_of(location.path)][text] = location.path
            continue
        # Unlike pathlib, these are quick, and take any text without an error.
        path = os.path.join(start, os.path.expanduser(text) if text.startswith("~/") else text)  # noqa: PTH111, PTH118
        if os.path.isfile(path) and (entry := disk.stat(path.lstrip("/"))):  # noqa: PTH113
            files[text] = _state(disk, entry)

    storages = {root: open_storage(root, credentials).latest() for root in {root for root, _ in remote}}

    def look_up(place: tuple[Location, str]) -> dict[str, FileState]:
        root, parent = place
        entries = _entries(storages[root], parent, remote[place].values())
        return {text: _state(storages[root], entries[path]) for text, path in remote[place].items() if path in entries}

    for found in parallel_map(look_up, remote):
        files |= found
    return files


def _entries(storage: Storage, folder: str, wanted: Collection[str]) -> dict[str, Entry]:
    if len(wanted) >= _WORTH_A_LISTING:
        return {entry.path: entry for entry in storage.entries(folder)}
    return {path: entry for path in wanted if path and (entry := storage.stat(path))}


def _state(storage: Storage, entry: Entry) -> FileState:
    return FileState(
        str(storage.location),
        storage.revision,
        entry.path,
        entry.size,
        entry.version,
        crc32c=entry.crc32c,
        checksum=checksum_of(entry),
    )
