"""INT96, the timestamps of Spark, Hive and Impala: a Julian day, and the nanoseconds within it.

pyarrow reads them as nanoseconds since 1970, which wrap round outside the years 1677 to 2262. Its coarser units cut off
digits, and misread the negative nanoseconds that some writers give a time before 1970. So the twelve bytes of each are
read as they are, and converted here.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray
from pyarrow import types

from shardmill.arrow.canonical import canonical_column
from shardmill.arrow.schemas import canonical_type, is_any_list, quoted, unify
from shardmill.arrow.selecting import drop_nulls
from shardmill.arrow.values import as_list, list_slots, null_mask
from shardmill.errors import DataError
from shardmill.parquet.decoding import leaves_of, without_rows
from shardmill.parquet.wire import thrift
from shardmill.parquet.wire.splice import MAGIC, file_ending, footer_bytes, view
from shardmill.parquet.wire.structs import FIXED_LEN_BYTE_ARRAY, INT96, TypedFooter

TimeUnit = Literal["ns", "us"]
_LAYOUT = np.dtype([("nanoseconds", "<i8"), ("day", "<i4")])
_JULIAN_DAY_OF_1970 = 2_440_588
_PER_SECOND: dict[TimeUnit, int] = {"ns": 10**9, "us": 10**6}
_SECONDS_PER_DAY = 86_400


@dataclass(frozen=True)
class Fit:
    """Which units hold every one of some timestamps exactly."""

    nanoseconds: bool = True
    microseconds: bool = True

    def __and__(self, other: "Fit") -> "Fit":
        return Fit(self.nanoseconds and other.nanoseconds, self.microseconds and other.microseconds)

    def unit(self, where: object, column: str) -> TimeUnit:
        """Return the finest unit that fits, or raise a `DataError` if none does."""
        if self.nanoseconds:
            return "ns"
        if self.microseconds:
            return "us"
        raise DataError(
            f"{where}: column {quoted(column)} has INT96 timestamps that fit neither nanoseconds, which span the years "
            "1677 to 2262, nor whole microseconds. Round them to microseconds, or write them as text."
        )


class Int96Columns:
    """The columns of one file that hold INT96 timestamps, at any depth."""

    def __init__(self, file: pq.ParquetFile) -> None:
        self._metadata = file.metadata
        self._types: dict[str, pa.DataType] = {}  # as pyarrow reads them
        parquet_schema = file.schema
        positions = {
            leaf for leaf in range(len(parquet_schema)) if parquet_schema.column(leaf).physical_type == "INT96"
        }
        if positions:
            schema = file.schema_arrow
            for name, leaves in leaves_of(schema).items():
                if not positions.isdisjoint(leaves):
                    self._types[name] = canonical_type(schema.field(name).type, name)
        self.names = list(self._types)
        self._raw_metadata: pq.FileMetaData | None = None

    @property
    def raw_metadata(self) -> pq.FileMetaData:
        """A footer with which pyarrow reads each timestamp as its twelve bytes. The tables so read are called raw."""
        if self._raw_metadata is None:
            self._raw_metadata = _with_int96_as_bytes(self._metadata)
        return self._raw_metadata

    def fits(self, raw_tables: Iterable[pa.Table]) -> dict[str, Fit]:
        """Return which units hold each of these columns that the raw tables have."""
        fits = dict.fromkeys(self.names, Fit())
        for raw in raw_tables:
            for name in self._types.keys() & raw.column_names:
                for leaf in _raw_leaves(_plain_column(raw, name), self._types[name]):
                    fits[name] &= _fit(leaf)
        return fits

    def converted(self, raw: pa.Table, name: str, unit: TimeUnit) -> pa.Table:
        """Return a raw table with one column as timestamps. What `unit` does not hold is cut off or wraps round."""
        column = _converted(_plain_column(raw, name), self._types[name], unit)
        position = raw.schema.get_field_index(name)
        return raw.set_column(position, raw.field(position).with_type(column.type), column)

    def type_in(self, name: str, unit: TimeUnit) -> pa.DataType:
        """Return the type that `converted` gives a column."""
        raw_field = self.raw_metadata.schema.to_arrow_schema().field(name)
        no_rows = without_rows(pa.schema([raw_field]))
        return self.converted(no_rows, name, unit).field(name).type

    def unit_in(self, name: str, known: pa.DataType | None) -> TimeUnit | None:
        """Return the unit that a column must have to join rows of the `known` type, if that settles it."""
        if known is None:
            return None
        joining = [unit for unit in _PER_SECOND if _can_join(self.type_in(name, unit), known)]
        return joining[0] if len(joining) == 1 else None


def _can_join(first: pa.DataType, second: pa.DataType) -> bool:
    try:
        unify([pa.schema([("v", first)]), pa.schema([("v", second)])], "", grow=True)
    except DataError:
        return False
    return True


def _with_int96_as_bytes(metadata: pq.FileMetaData) -> pq.FileMetaData:
    """Parquet encodes INT96 just as it does twelve bytes, so only the footer has to change."""
    sink = pa.BufferOutputStream()
    metadata.write_metadata_file(sink)
    footer, _ = thrift.decode(TypedFooter, footer_bytes(view(sink.getvalue())))
    for element in footer.schema:
        if element.type == INT96:
            element.type = FIXED_LEN_BYTE_ARRAY
            element.type_length = _LAYOUT.itemsize
    for group in footer.row_groups:
        for chunk in group.columns:
            if chunk.meta_data.type == INT96:
                chunk.meta_data.type = FIXED_LEN_BYTE_ARRAY
    return pq.read_metadata(pa.BufferReader(MAGIC + file_ending(thrift.encode(footer))))


def _plain_column(table: pa.Table, name: str) -> pa.Array:
    return canonical_column(
        table.field(name), table[name], copy=True
    )  # a copy starts at offset 0, as `from_arrays` needs


def _raw_leaves(raw: pa.Array, kind: pa.DataType) -> Iterator[pa.Array]:
    """Yield the leaves that are bytes in `raw` and timestamps in `kind`."""
    if raw.type == kind:
        return
    if types.is_timestamp(kind):
        yield raw
    elif types.is_struct(kind):
        for child, field in zip(raw.flatten(), kind, strict=True):
            yield from _raw_leaves(child, field.type)
    else:
        yield from _raw_leaves(as_list(raw).flatten(), kind.field(0).type)


def _converted(raw: pa.Array, kind: pa.DataType, unit: TimeUnit) -> pa.Array:
    if raw.type == kind:
        return raw
    mask = null_mask(raw)
    if types.is_struct(kind):
        children = [_converted(raw.field(index), field.type, unit) for index, field in enumerate(kind)]
        return pa.StructArray.from_arrays(children, kind.names, mask=mask)
    if types.is_map(kind):
        keys = _converted(raw.keys, kind.key_type, unit)
        items = _converted(raw.items, kind.item_type, unit)
        return pa.MapArray.from_arrays(raw.offsets, keys, items, mask=mask)
    if types.is_fixed_size_list(kind):
        items = _converted(list_slots(raw), kind.value_type, unit)
        return pa.FixedSizeListArray.from_arrays(items, kind.list_size, mask=mask)
    if is_any_list(kind):
        return pa.ListArray.from_arrays(raw.offsets, _converted(raw.values, kind.value_type, unit), mask=mask)
    seconds, nanoseconds = _seconds_and_nanoseconds(raw)
    ticks = seconds * _PER_SECOND[unit] + _ticks(nanoseconds, unit)
    return pa.array(ticks, pa.timestamp(unit, kind.tz), mask=None if mask is None else np.asarray(mask))


def _seconds_and_nanoseconds(raw: pa.Array) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Return whole seconds since 1970 and the rest, neither of which can overflow."""
    values = np.frombuffer(raw.buffers()[1] or b"", _LAYOUT, count=len(raw), offset=raw.offset * _LAYOUT.itemsize)
    days = values["day"].astype(np.int64) - _JULIAN_DAY_OF_1970
    seconds, nanoseconds = np.divmod(values["nanoseconds"], _PER_SECOND["ns"])
    return days * _SECONDS_PER_DAY + seconds, nanoseconds


def _ticks(nanoseconds: NDArray[np.int64], unit: TimeUnit) -> NDArray[np.int64]:
    return nanoseconds // (_PER_SECOND["ns"] // _PER_SECOND[unit])


def _fit(raw: pa.Array) -> Fit:
    seconds, nanoseconds = _seconds_and_nanoseconds(drop_nulls(raw))
    are_whole_microseconds = not (nanoseconds % 1000).any()
    return Fit(_in_range(seconds, nanoseconds, "ns"), are_whole_microseconds and _in_range(seconds, nanoseconds, "us"))


def _in_range(seconds: NDArray[np.int64], nanoseconds: NDArray[np.int64], unit: TimeUnit) -> bool:
    """Whether the earliest and the latest time can be counted in 64 bits."""
    if not len(seconds):
        return True
    ticks = _ticks(nanoseconds, unit)
    first, last = int(seconds.min()), int(seconds.max())
    earliest = first * _PER_SECOND[unit] + int(ticks[seconds == first].min())
    latest = last * _PER_SECOND[unit] + int(ticks[seconds == last].max())
    return earliest >= -(2**63) and latest < 2**63
