"""The parts of a partition's ledger: its inputs, and what its runs saw of inputs. They hold keys, never a path."""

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


def path_key(path: str) -> int:
    return input_key(f"path {path}")


def file_key_of(path: str, size: int, version: str, folder_keys: Mapping[str, object] | None = None) -> int:
    """Return a key of a file's own name and its version. All that an empty file has to say is in its path."""
    name = posixpath.basename(path) if size else path
    columns = sorted((key, str(value)) for key, value in (folder_keys or {}).items())
    return input_key(repr((name, size, version, columns)))


class Mark:
    """The bits of a row's `marks`. An input that has none gave the partition rows."""

    # What became of an input.
    EMPTY = 1 << 0  # it was read, and had no rows
    SKIPPED = 1 << 1
    REPLACED = 1 << 2  # by a correction. It stays claimed, so that a copy of it is not taken for new
    REPEATABLE = 1 << 3  # taken under {partition}, `repeat_inputs` or --force, so other partitions may hold it too
    PUSHED = 1 << 4
    OPEN_ENDED = 1 << 5  # its last line has no end, so another version without one need not be torn
    # What a run saw at a path. The row's `id` is that of the input concerned, whichever partition holds it.
    SIGHTING = 1 << 8
    TWIN = 1 << 9  # it came there while it was at another path too
    VACANT = 1 << 10  # it has gone from there, and has not been seen to come elsewhere
    LEFT = 1 << 11  # it has moved from there
    CORRECTED = 1 << 12  # the row describes another version of it, which lies there
    GROWN = 1 << 13  # and which begins with it
    TORN = 1 << 14  # or which seems to be cut short

    WITHOUT_ROWS = EMPTY | SKIPPED | REPLACED
    OF_A_PATH = TWIN | VACANT | LEFT | CORRECTED | GROWN | TORN


class LedgerRow(NamedTuple):
    """An input, or a sighting of one. What does not apply, or is not known, is 0."""

    place: int = 0  # its `path_key`; in a push, a table's name without its extensions, or a `picture_key`
    file: int = 0  # a `file_key_of`, by which it is known where its content is not
    values: int = 0  # only in a push
    rows: int = 0  # of a pushed table, to tell later that it has grown
    id: int = 0  # the same wherever it is taken, so that a commit can refuse to hold it twice
    content: int = 0  # a digest of its bytes, a table's once decompressed
    method: int = 0  # of that digest
    size: int = 0  # of those bytes
    name: int = 0  # of an item or a media file; of a table, its stem
    context: int = 0  # what its path adds to its rows: folder keys, a split, a label
    version: int = 0  # the store's own, where the listing does not give the content. It only spares reading
    member: int = 0  # its key in the recipe of its chunk
    marks: int = 0
    turn: int = 0  # of two rows about one path, the one with the higher turn is the later

    @property
    def keys(self) -> tuple[int, ...]:
        """Those under which a push or a copy looks for it."""
        return tuple(filter(None, (self.place, self.file, self.values, self.id)))

    def marked(self, marks: int) -> "LedgerRow":
        return self._replace(marks=self.marks | marks)


Rows = NDArray[np.void]  # many of them, with a field for each of `LedgerRow`'s
ROWS = np.dtype([(name, "<u8") for name in LedgerRow._fields])


class LedgerPart(StoredRecord):
    """Some rows, as one packed column for each field. A column of one value has it once, and one of zeros is empty."""

    place: str = ""
    file: str = ""
    values: str = ""
    rows: str = ""
    id: str = ""
    content: str = ""
    method: str = ""
    size: str = ""
    name_key: str = ""  # `name` is the part's own
    context: str = ""
    version: str = ""
    member: str = ""
    marks: str = ""
    turn: str = ""

    @classmethod
    def of(cls, rows: Iterable[LedgerRow]) -> Self:
        table = np.array(sorted(set(rows)), ROWS)
        columns = {stored: table[name] for stored, name in zip(cls.model_fields, LedgerRow._fields, strict=True)}
        return cls(
            **{
                name: base64.b64encode((one if np.ptp(one) else one[:1]).tobytes()).decode()
                for name, one in columns.items()
                if one.any()
            }
        )

    def table(self) -> Rows:
        columns = [np.frombuffer(base64.b64decode(getattr(self, name)), "<u8") for name in type(self).model_fields]
        table = np.zeros(max(map(len, columns)), ROWS)
        for name, column in zip(LedgerRow._fields, columns, strict=True):
            table[name] = column if len(column) else 0
        return table


def rows_in(table: Rows) -> list[LedgerRow]:
    return list(map(LedgerRow._make, table.tolist()))


def is_among(column: NDArray[np.uint64], keys: Iterable[int]) -> NDArray[np.bool_]:
    """Say of each key in a column whether it is one of these. 0 is never a key."""
    return np.isin(column, np.fromiter(filter(None, keys), np.uint64))


def has_any(table: Rows, marks: int) -> NDArray[np.bool_]:
    found: NDArray[np.bool_] = table["marks"] & np.uint64(marks) != 0
    return found
