"""A generator's items: frozen in the plan, a group for each chunk, and handed to the generator."""

import base64
import json
import math
import zlib
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, BinaryIO, NamedTuple, Self

from shardmill.errors import DataError, SpecError
from shardmill.inputs.discovery import Input, input_file
from shardmill.locations import Credentials
from shardmill.metadata.records import Record
from shardmill.names import MAX_SHARDS
from shardmill.sources.grouping import Finished, input_key, pack_keys, regroup, unpack_keys

_DEFAULT_CHUNKS = 1000  # the most, where the spec does not say how many items a chunk has


class Item(str):
    """An item that is text. If it names a file, in any store, it can be opened."""

    _file: Input | None = None
    _credentials: Credentials

    def open(self) -> AbstractContextManager[BinaryIO]:
        """Open the file in a `with` block, as a seekable stream of bytes. It must be as it was at the plan."""
        if self._file is None:
            raise DataError(
                f"the item {self!r:.200} named no file when the run was planned. In a list of items, a path starts at "
                "the spec's folder, and is not a glob."
            )
        return input_file(self._file, self._credentials).open()

    def read_bytes(self) -> bytes:
        """Return the whole file."""
        with self.open() as stream:
            return stream.read()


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


class Frozen(NamedTuple):
    """An item as the plan holds it."""

    key: int
    line: str  # JSON: its value, and its file or null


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
        per_chunk = per_chunk or math.ceil(len(items) / _DEFAULT_CHUNKS)
        if len(items) > per_chunk * MAX_SHARDS:
            raise SpecError(
                f"source.items: {len(items):,} items, {per_chunk:,} in each chunk, are more than the limit of "
                f"{MAX_SHARDS:,} chunks. Raise `items_per_chunk`."
            )
        groups = dict(enumerate(map(_Group.of, _batched(items, per_chunk))))
        return cls(groups=groups, per_chunk=per_chunk, connection=connection, root=root)

    def regrouped(self, finished: Finished) -> Self:
        items = {item.key: item for group in self.groups.values() for item in group.frozen()}
        chunks = regroup(items, finished, partial(_batched, size=self.per_chunk))
        return self.model_copy(update={"groups": {number: _Group.of(group) for number, group in chunks.items()}})

    def of_chunk(self, chunk: int, credentials: Credentials) -> list[Any]:
        return [_thawed(item, credentials) for item in self.groups[chunk].frozen()]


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


def _thawed(frozen: Frozen, credentials: Credentials) -> Any:
    value, file = json.loads(frozen.line)
    if not isinstance(value, str):
        return value
    item = Item(value)
    if file:
        item._file = Input(**FileState(*file)._asdict())
        item._credentials = credentials
    return item
