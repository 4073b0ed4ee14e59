"""The inputs that a partition holds. Each is known by 64-bit keys, so that no path is stored."""

import base64
import posixpath
from collections.abc import Iterable, Mapping
from typing import NamedTuple, Self

import numpy as np
import xxhash
from numpy.typing import NDArray

from shardmill.metadata.records import StoredRecord
from shardmill.names import short_hash


def input_key(description: str) -> int:
    """Return the number that stands for an input, given a text that changes whenever the input does."""
    return xxhash.xxh3_64_intdigest(description.encode(errors="surrogatepass"))


def pack_keys(keys: Iterable[int]) -> str:
    """Return keys in the form in which they are stored."""
    return base64.b64encode(np.fromiter(keys, "<u8").tobytes()).decode()


def unpack_keys(packed: str) -> list[int]:
    keys: list[int] = np.frombuffer(base64.b64decode(packed), "<u8").tolist()
    return keys


def values_key(digest: str) -> int:
    """Return the key of the rows that have this digest. It is also that of a split which holds just those rows."""
    return content_key(short_hash([digest], {}))


def content_key(content: str) -> int:
    return input_key(f"content {content}")


def picture_key(version: str) -> int:
    """Return the key of a pushed image or recording, whatever its name and label, given the digest of its bytes."""
    return input_key(f"media {version}")


class LedgerRow(NamedTuple):
    """The keys of one input. Those that do not apply to it are 0."""

    place: int = 0  # a spec's path; in a push, a table's name without its extensions, or a `picture_key`
    file: int = 0  # its own name with its version, which stay the same when it is moved
    values: int = 0  # only in a push
    rows: int = 0  # of a pushed table, to tell later that it has grown

    @classmethod
    def of_file(cls, path: str, size: int, version: str, folder_keys: Mapping[str, object] | None = None) -> Self:
        """`path` starts at the source's root. All that an empty file has to say is in that path."""
        name = posixpath.basename(path) if size else path
        columns = sorted((key, str(value)) for key, value in (folder_keys or {}).items())
        return cls(place=input_key(f"path {path}"), file=input_key(repr((name, size, version, columns))))


class LedgerPart(StoredRecord):
    """The inputs of a run, or of one split of a push: one packed column for each field of `LedgerRow`."""

    place: str = ""
    file: str = ""
    values: str = ""
    rows: str = ""

    @classmethod
    def of(cls, ids: Iterable[LedgerRow]) -> Self:
        columns = zip(*sorted(set(ids)), strict=True)
        return cls(
            **{name: pack_keys(keys) for name, keys in zip(LedgerRow._fields, columns, strict=True) if any(keys)}
        )

    def ids(self, keys: NDArray[np.uint64] | None = None) -> list[LedgerRow]:
        """Return the inputs: all, or those that have any of these keys, which are sorted."""
        packed = (base64.b64decode(getattr(self, name)) for name in LedgerRow._fields)
        columns = [np.frombuffer(data, "<u8") for data in packed]
        table = np.zeros((max(map(len, columns)), len(columns)), np.uint64)
        for position, column in enumerate(columns):
            table[: len(column), position] = column
        if keys is not None:
            table = table[_is_among(table[:, :-1], keys).any(axis=1)]
        return [LedgerRow(*row) for row in table.tolist()]


def _is_among(values: NDArray[np.uint64], sorted_keys: NDArray[np.uint64]) -> NDArray[np.bool_]:
    """Unlike `np.isin`, this does not sort the keys again for each list."""
    return np.searchsorted(sorted_keys, values, "right") > np.searchsorted(sorted_keys, values, "left")
