"""How long each row is. The lengths are read once and cached, and kept in memory as a byte a row: its bucket."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from pyarrow import types

from shardmill.arrow.schemas import describe, is_any_list, quoted
from shardmill.arrow.values import as_array, is_bytes, lengths
from shardmill.errors import DataError, SpecError
from shardmill.names import short_hash
from shardmill.parquet.decoding import BATCH_BYTES
from shardmill.reader.index import Index, Indices, RowGroup
from shardmill.reader.training.states import EpochRows
from shardmill.runtime.caching import cached_property
from shardmill.runtime.threads import ordered_map

Buckets = NDArray[np.uint8]
MOST_TOKENS = 2**31 - 1
# The longest row of each bucket, with eight buckets from one power of two to the next. Saved states depend on them.
_EDGES = np.unique([0, *((eighths << power) // 8 for power in range(31) for eighths in range(8, 17))])
BUCKETS = len(_EDGES)
NO_BUCKET = 0  # of a row that is not in the epoch. An empty row counts as one of length 1


def check_has_lengths(index: Index, column: str) -> None:
    if not isinstance(column, str):
        raise SpecError(f"`max_tokens` needs `length`, the name of a column, found {column!r:.80}.")
    kind = index.select([column]).field(0).type
    if not (types.is_integer(kind) or is_any_list(kind) or is_bytes(kind)):
        raise SpecError(
            f"`length` names a column of lists, text or integers, but {quoted(column)} is {describe(kind)}."
        )


@dataclass(frozen=True)
class RowLengths:
    """The rows of an epoch, group by group."""

    buckets: dict[RowGroup, Buckets]
    longest: Indices  # for each bucket, of the rows that it has

    @cached_property
    def counts(self) -> Indices:
        """The rows in each bucket."""
        counts = (np.bincount(own, minlength=BUCKETS) for own in self.buckets.values())
        return sum(counts, np.zeros(BUCKETS, np.intp))

    @classmethod
    def read(cls, rows: EpochRows, column: str, most: int, threads: int, start: float) -> Self:
        """Each rank has another `start`, from 0 to 1, so that those which share a cache share the work."""

        def of_group(group: RowGroup) -> tuple[Buckets, Indices]:
            chosen = rows.matching.rows(group, range(group.rows)) if rows.matching else np.arange(group.rows)
            found = _cached_lengths(rows.index, group, column)[chosen]
            if len(wrong := np.flatnonzero((found < 0) | (found > most))):
                raise _length_error(rows.index, group, int(chosen[wrong[0]]), column, int(found[wrong[0]]), most)
            found = np.maximum(found, 1)
            buckets, longest = np.full(group.rows, NO_BUCKET, np.uint8), np.zeros(BUCKETS, np.intp)
            buckets[chosen] = np.searchsorted(_EDGES, found)
            np.maximum.at(longest, buckets[chosen], found)
            return buckets, longest

        groups = rows.groups
        turned = groups[int(start * len(groups)) :] + groups[: int(start * len(groups))]
        read = dict(zip(turned, ordered_map(of_group, turned, threads), strict=True))
        longest = np.max([np.ones(BUCKETS, np.intp), *(one for _, one in read.values())], axis=0)
        return cls({group: read[group][0] for group in groups}, longest)


def _cached_lengths(index: Index, group: RowGroup, column: str) -> Indices:
    """They have a cache of their own, from which the rows that stream through the other cannot push them out."""
    schema = index.select([column])
    cache = index.view.cache and index.view.cache.beside("lengths")
    key = short_hash(group.file.identity, group.number, column, str(schema.field(0).type), str(group.file.keys))
    if cache and (stored := cache.get(key)) is not None:
        return np.frombuffer(stored, "<i4").astype(np.intp)
    found = np.concatenate([_measured(as_array(table[0])) for table in index.tables(group, schema, BATCH_BYTES)])
    if cache and found.max() <= MOST_TOKENS and found.min() >= 0:
        cache.put(key, pa.py_buffer(found.astype("<i4")))
    return found


def _measured(values: pa.Array) -> Indices:
    """Return the items of a list, the characters of a text, or an integer itself. A null integer is negative."""
    if types.is_integer(values.type):
        return np.asarray(values.cast(pa.int64(), safe=False).fill_null(-1))
    if types.is_string(values.type) or types.is_large_string(values.type):
        return np.asarray(pc.utf8_length(values).fill_null(0), np.intp)
    return lengths(values)


def _length_error(index: Index, group: RowGroup, row: int, column: str, length: int, most: int) -> DataError:
    groups = index.all_groups()
    earlier = [(one.file.path, one.number) for one in groups].index((group.file.path, group.number))
    where = f"row {sum(one.rows for one in groups[:earlier]) + row}, in {group.file.name},"
    kind, field = index.select([column]).field(0).type, f"pc.field({column!r})"
    if length < 0:
        return DataError(
            f"{where} has a null or a negative number in {quoted(column)}, which is no length.",
            f"Leave such rows out, with pyarrow.compute as pc: filter={field} >= 0",
        )
    measure = "list_value_length" if is_any_list(kind) else "binary_length" if "binary" in str(kind) else "utf8_length"
    return DataError(
        f"{where} has the length {length:,} in {quoted(column)}, beyond `max_tokens`, which is {most:,}.",
        "Raise that, or leave such rows out, with pyarrow.compute as pc: "
        f"filter={field if types.is_integer(kind) else f'pc.{measure}({field})'} <= {most}",
    )
