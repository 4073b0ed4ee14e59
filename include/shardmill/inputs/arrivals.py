"""A listed file in the ledger's terms. Its listing mostly says enough; where it does not, the file is read."""

import hashlib
import lzma
import posixpath
from collections.abc import Callable, Collection
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, BinaryIO, Self

import pyarrow as pa
import xxhash

from shardmill.inputs.discovery import Input
from shardmill.inputs.file_names import compression_of, extension_of
from shardmill.inputs.open_files import open_input
from shardmill.inputs.parsing import decompress
from shardmill.locations import Credentials
from shardmill.metadata.ledger import LedgerRow, file_key_of, input_key, path_key
from shardmill.storage.local_files import recall, remember

# A ledger stores a method as its place here, counted from 1. The first is ours, and the others are the stores'.
_METHODS: dict[str, Callable[[], Any]] = {"xxh3": xxhash.xxh3_128, "md5": hashlib.md5, "sha256": hashlib.sha256}
_NUMBERS = {name: number for number, name in enumerate(_METHODS, 1)}
_BLOCK = 1 << 20
# How the files end that would be taken even if they were cut short. In UTF-16, a line's end has a NUL.
_OF_LINES = dict.fromkeys(("csv", "tsv", "txt"), (b"\n", b"\r", b"\0"))
_OF_PICTURES = {"png": (b"IEND\xaeB`\x82",), "jpg": (b"\xff\xd9",), "jpeg": (b"\xff\xd9",)}
_TAIL = 8  # bytes
_OF_BLOCKS = ("parquet", "pq", "arrow", "arrows", "feather", "ipc", "npy", "npz", "tar")  # which cannot be added to


@dataclass
class Arrival:
    """A table, an item or a media file, as a run has listed it."""

    name: str  # for messages
    row: LedgerRow  # its `content` is 0 until that is known
    is_table: bool
    locate: Callable[[], Input]
    former_place: int = 0  # its path as format 3 counted it, from the folder of its own pattern
    contents: set[int] = field(default_factory=set)  # its digest by each method that has been applied
    beginnings: set[int] = field(default_factory=set)  # those of its first bytes, up to each size that was asked for
    tail: bytes | None = None  # its last bytes, once they have been read

    @classmethod
    def of_file(cls, file: Input, member: int, is_table: bool, description: str = "") -> Self:
        """`description` is what a folder's metadata says of a media file. It counts as its label does."""
        name = posixpath.basename(file.path)
        is_packed = is_table and bool(compression_of(name))
        split = None if file.split == "train" else file.split
        context = repr((sorted((key, str(value)) for key, value in file.keys.items()), split, file.label))
        row = LedgerRow(
            place=path_key(file.place),
            file=file_key_of(file.path_in_pattern, file.size, file.crc32c or file.version, file.keys),
            name=input_key(f"stem {name.partition('.')[0]}") if is_table else _name_key(file.place, file.size),
            context=input_key(context + description),
            member=member,
        )
        row = _with_content(row, file.size, file.version, None if is_packed else _checksum(file))
        return cls(file.name, row, is_table, lambda: file, path_key(file.path_in_pattern), {row.content} - {0})

    @classmethod
    def of_item(cls, name: str, path: str, file: Any, member: int, locate: Callable[[], Input]) -> Self:
        """`file` is what the item names: an `Input`, or the like in brief."""
        row = LedgerRow(
            place=path_key(path),
            file=file_key_of(path, file.size, file.crc32c or file.version),
            name=_name_key(path, file.size),
            context=input_key(repr(([], None, None))),
            member=member,
        )
        row = _with_content(row, file.size, file.version, _checksum(file))
        return cls(name, row, False, locate, row.place, {row.content} - {0})

    def natural_id(self, counts_path: bool = False) -> int:
        """A table is its content and what its path adds. An item or a media file is its content and its name."""
        row = self.row
        path = row.place if counts_path else 0
        return input_key(repr((row.content or row.file, row.context if self.is_table else row.name, path)))

    @property
    def may_grow(self) -> bool:
        return self.is_table and extension_of(self.name) not in _OF_BLOCKS

    @property
    def may_be_torn_unseen(self) -> bool:
        return bool(self._endings)

    @property
    def lacks_its_ending(self) -> bool:
        return bool(self._endings) and self.tail is not None and not self.tail.endswith(self._endings)

    @property
    def _endings(self) -> tuple[bytes, ...]:
        return (_OF_LINES if self.is_table else _OF_PICTURES).get(extension_of(self.name), ())

    def read_tail(self, credentials: Credentials) -> None:
        file = self.locate()
        with open_input(file, credentials) as stream:
            stream.seek(max(0, file.size - _TAIL))
            self.tail = stream.read(_TAIL)

    def take_content_of(self, same: LedgerRow) -> None:
        self.row = self.row._replace(content=same.content, method=same.method, size=same.size)
        self.contents.add(same.content)

    def read(self, credentials: Credentials, methods: Collection[int] = (), sizes: Collection[int] = ()) -> None:
        """Digest it by our own method and by these, and also its first bytes up to each of these sizes."""
        file = self.locate()
        names = [name for name, number in _NUMBERS.items() if number == 1 or number in methods]
        question = f"digests {file.name} {file.size} {file.version} {names} {sorted(sizes)}"
        answer = recall([question]).get(question) or self._digests(file, credentials, names, sorted(sizes))
        remember({question: answer})
        tail, _, numbers = answer.partition(" ")
        size, *keys = map(int, numbers.split())
        self.contents.update(keys[-len(names) :])
        self.beginnings.update(keys[: -len(names)])
        self.tail = bytes.fromhex(tail)
        if not self.row.content:
            self.row = self.row._replace(content=keys[-len(names)], method=1, size=size)

    def _digests(self, file: Input, credentials: Credentials, names: list[str], sizes: list[int]) -> str:
        with ExitStack() as stack:
            stream = stack.enter_context(open_input(file, credentials))
            compression = compression_of(file.name) if self.is_table else None
            try:
                return _digests_of(decompress(stream, compression) if compression else stream, names, sizes)
            except (pa.ArrowException, OSError, EOFError, lzma.LZMAError) as error:
                if not compression or getattr(error, "errno", None):
                    raise
        with open_input(file, credentials) as stream:  # whoever parses it will say that it cannot be unpacked
            return _digests_of(stream, names, [])


def _digests_of(stream: BinaryIO, names: list[str], sizes: list[int]) -> str:
    """Return the last bytes, the size, and the keys by each method: of each beginning, then of all."""
    digests = {name: _METHODS[name]() for name in names}
    keys: list[int] = []
    position, tail = 0, b""
    for stop in (*sizes, None):
        while position != stop and (block := stream.read(_BLOCK if stop is None else min(_BLOCK, stop - position))):
            for digest in digests.values():
                digest.update(block)
            position, tail = position + len(block), (tail + block[-_TAIL:])[-_TAIL:]
        if stop is None or (position == stop):
            keys += [input_key(f"{name} {digest.hexdigest()}") for name, digest in digests.items()]
    return " ".join(map(str, [tail.hex(), position, *keys]))


def _checksum(file: Any) -> str | None:
    """The version of a file on a disk is our own digest."""
    return f"xxh3 {file.version}" if file.stamp else file.checksum


def _with_content(row: LedgerRow, size: int, version: str, checksum: str | None) -> LedgerRow:
    if checksum is None:
        return row._replace(version=input_key(f"version {size} {version}"))
    return row._replace(content=input_key(checksum), method=_NUMBERS[checksum.partition(" ")[0]], size=size)


def _name_key(path: str, size: int) -> int:
    """All that an empty file has to say is in its path."""
    return input_key(f"name {posixpath.basename(path) if size else path}")
