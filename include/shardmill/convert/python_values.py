"""Columns of Python's own values as Arrow arrays, built a level at a time, or refused with the row that does not fit.

pyarrow would infer a type from the first values and bend the rest to it: a datetime after a date loses its time.
"""

import datetime as dt
import os
from decimal import Decimal
from itertools import chain
from typing import Any
from uuid import UUID

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shardmill.arrow.narrow_floats import NarrowFloat
from shardmill.arrow.schemas import describe_shape, quoted, tensor_type
from shardmill.arrow.selecting import take_rows
from shardmill.arrow.shapes import REFUSALS, first_refused, shape_error
from shardmill.arrow.values import nest_values
from shardmill.convert.ndarrays import as_numpy, concat_exactly, flat_array, if_imported
from shardmill.errors import DataError, RowError
from shardmill.names import MAX_DEPTH
from shardmill.spec import Column

_NONE = type(None)
# pyarrow is exact on these, or refuses.
_SIMPLE_KINDS: tuple[set[type], ...] = (set(), {bool}, {float}, {int, float}, {str}, {bytes})
# Values are joined only within one family. The first that fits counts: a bool is an int, and a timedelta64 an integer.
_FAMILIES: dict[str, tuple[type, ...]] = {
    "bool": (bool, np.bool_),
    "duration": (dt.timedelta, np.timedelta64),
    "number": (int, float, Decimal, np.number),
    "text": (str, os.PathLike),
    "bytes": (bytes, bytearray, memoryview),
    "uuid": (UUID,),
    "moment": (dt.date, np.datetime64),
    "time of day": (dt.time,),
    "list": (list, tuple, set, frozenset, range, type({}.values()), np.ndarray),
    "dict": (dict,),
}


def from_list(name: str, rows: list[Any], declared: Column) -> pa.Array:
    """Return a list with one value for each row as an array."""
    present = [row for row in rows if row is not None]
    if present and all(getattr(row, "ndim", 0) for row in present):
        arrays = [None if row is None else as_numpy(name, row) for row in rows]
        return _from_arrays(name, arrays, declared)
    try:
        return ObjectConverter(name).convert(rows)
    except REFUSALS as error:
        row = first_refused(rows, ObjectConverter(name).convert)
        raise RowError(row, f"column {quoted(name)} cannot hold {rows[row]!r:.80}: {error}.") from None


def from_array(name: str, rows: NDArray[Any]) -> pa.Array:
    """Return an array whose first dimension is the rows. Contiguous numbers are not copied."""
    if 0 in rows.shape[1:]:
        raise DataError(
            f"column {quoted(name)} has rows of shape {describe_shape(rows.shape[1:])}, which hold nothing."
        )
    flat = rows.reshape(-1)  # in row order, whatever the memory order
    try:
        array = ObjectConverter(name).convert(flat.tolist()) if flat.dtype == object else flat_array(flat)
    except REFUSALS as error:
        raise DataError(f"column {quoted(name)} is {rows.dtype}, which Parquet cannot hold: {error}.") from None
    return nest_values(array, rows.shape[1:])


def _from_arrays(name: str, rows: list[NDArray[Any] | None], declared: Column) -> pa.Array:
    """One array for each row. They may differ in their first dimension only."""
    present = [(index, row) for index, row in enumerate(rows) if row is not None]
    first = next((row for _, row in present if row.size), present[0][1])
    shape = declared.shape or first.shape
    for index, row in present:
        if row.shape[1:] != shape[1:]:
            expected = f"{declared.dtype or first.dtype}{describe_shape(shape)}"
            raise shape_error(index, name, expected, row.shape, declared.shape is not None)
        if row.size and row.dtype.name != first.dtype.name and row.dtype.kind not in "SU" and not declared.dtype:
            raise RowError(index, f"column {quoted(name)} starts as {first.dtype} but this row is {row.dtype}.")
    try:
        items = concat_exactly([row for _, row in present if row.size] or [first])
    except REFUSALS as error:
        raise DataError(f"column {quoted(name)} has rows of several dtypes, and {error}.") from None
    offsets = np.cumsum([0, *(0 if row is None else len(row) for row in rows)])
    nulls = pa.array([row is None for row in rows])
    array = pa.ListArray.from_arrays(offsets, from_array(name, items), mask=nulls)
    if first.ndim > 1 and first.size and not declared.shape and all(len(row) == len(first) for _, row in present):
        return array.cast(tensor_type(array.type.value_type, [len(first)]))
    return array


class ObjectConverter:
    """Converts one column. Raises one of `REFUSALS` for values that no type holds exactly."""

    def __init__(self, name: str) -> None:
        self.name = name

    def convert(self, values: list[Any], depth: int = 0) -> pa.Array:
        if depth > MAX_DEPTH:
            raise DataError(
                f"column {quoted(self.name)} nests more than {MAX_DEPTH} deep. Flatten it, or store it as text."
            )
        kinds = set(map(type, values)) - {_NONE}
        if len(kinds) == 1 and all(issubclass(kind, pa.Scalar) for kind in kinds):
            return _from_arrow_scalars(values)
        if (numbers := join_numpy_numbers(values, kinds)) is not None:
            return numbers
        if any(map(_is_wrapper, kinds)):
            values = [self._unwrapped(value) for value in values]
            kinds = set(map(type, values)) - {_NONE}
        if kinds == {int}:
            return integers(values)
        if kinds in _SIMPLE_KINDS:
            return pa.array(values)
        family = family_of(kinds)
        if family == "list":
            return self._lists(values, kinds, depth)
        if family == "dict":
            return self._structs(values, depth)
        return scalar_array(values, kinds)

    def _unwrapped(self, value: Any) -> Any:
        """Return a tensor as a numpy array or scalar, an Arrow value as Python's, and any mark of absence as None."""
        if not _is_wrapper(type(value)):
            return value
        if isinstance(value, pa.Scalar):
            return value.as_py()
        if isinstance(value, pa.Array | pa.ChunkedArray):
            return value.to_pylist()
        if type(value) in _missing_kinds():
            return None
        if hasattr(value, "to_list") and getattr(value, "ndim", 1) == 1:  # as numpy, a Series loses nulls and zones
            return value.to_list()
        array = as_numpy(self.name, value)
        if array.ndim:
            return array
        return None if array[()] is np.ma.masked else array[()]

    def _lists(self, values: list[Any], kinds: set[type], depth: int) -> pa.Array:
        present = [value for value in values if value is not None]
        if all(issubclass(kind, np.ndarray) for kind in kinds) and _are_alike(present):
            items = flat_array(concat_exactly(present))
        else:
            items = self.convert(list(chain.from_iterable(present)), depth + 1)
        offsets = np.cumsum([0, *(0 if value is None else len(value) for value in values)])
        return pa.ListArray.from_arrays(pa.array(offsets, pa.int32()), items, mask=_missing(values))

    def _structs(self, values: list[Any], depth: int) -> pa.Array:
        rows: list[dict[Any, Any]] = [{} if value is None else value for value in values]
        keys = list(dict.fromkeys(chain.from_iterable(rows)))
        if not all(isinstance(key, str) for key in keys) and not all(isinstance(key, bytes) for key in keys):
            raise TypeError("the keys of a dict must be text. Convert them, or the dict to a list of entries")
        if not keys:
            return pa.array(values)
        children = [self.convert([row.get(key) for row in rows], depth + 1) for key in keys]
        names = [key.decode() if isinstance(key, bytes) else key for key in keys]
        return pa.StructArray.from_arrays(children, names, mask=_missing(values))


def _from_arrow_scalars(values: list[pa.Scalar | None]) -> pa.Array:
    """Return scalars of one class in the type that they have already. pyarrow fails on a list scalar that is null."""
    kind = next(value.type for value in values if value is not None)
    return pa.array([value if value is not None and value.is_valid else None for value in values], kind)


def _are_alike(arrays: list[Any]) -> bool:
    """Whether these are vectors of one dtype, which can be joined without looking at each item."""
    dtypes = {array.dtype for array in arrays}
    return len(dtypes) == 1 and np.dtype(object) not in dtypes and all(array.ndim == 1 for array in arrays)


def _missing(values: list[Any]) -> pa.Array | None:
    is_missing = [value is None for value in values]
    return pa.array(is_missing) if any(is_missing) else None


def _missing_kinds() -> tuple[type, ...]:
    pandas = if_imported("pandas")
    return (type(pandas.NA), type(pandas.NaT)) if pandas else ()


def _is_wrapper(kind: type) -> bool:
    if issubclass(kind, np.generic):
        return NarrowFloat.named(kind.__name__) is not None
    return hasattr(kind, "__array__") or issubclass(kind, (pa.Scalar, *_missing_kinds()))


def family_of(kinds: set[type]) -> str:
    """Return the family of values that these types share, or raise a `TypeError`."""
    families = {_family(kind) for kind in kinds}
    if len(families) > 1:
        names = " and ".join(sorted(kind.__name__ for kind in kinds))
        raise TypeError(f"it mixes {names}. Convert them to one type")
    return families.pop()


def _family(kind: type) -> str:
    return next((name for name, members in _FAMILIES.items() if issubclass(kind, members)), kind.__name__)


def scalar_array(values: list[Any], kinds: set[type]) -> pa.Array:
    """Return values of one family, and None, as an array. Raises one of `REFUSALS` if no type holds them all."""
    family = family_of(kinds)
    if family == "number":
        return _numbers(values, kinds)
    if family in ("moment", "duration"):
        return _times(values, kinds)
    if family == "text":
        return pa.array([None if value is None else os.fspath(value) for value in values])
    if family == "time of day" and any(value is not None and value.tzinfo for value in values):
        raise TypeError("Parquet has no time of day with a zone. Convert it to a datetime, or to text")
    pandas = if_imported("pandas")
    if pandas and kinds <= {pandas.Period, pandas.Interval}:
        dtype = "interval" if pandas.Interval in kinds else None
        return _pandas_scalars(pandas.array(values, dtype), values)
    try:
        return pa.array(values)
    except pa.ArrowException:
        raise TypeError(f"Parquet has no type for {family}. Convert it to numbers, text, bytes or a dict") from None


def _pandas_scalars(array: Any, values: list[Any]) -> pa.Array:
    if any(value is not None and value != held for value, held in zip(values, array, strict=True)):
        raise ValueError("no one dtype holds them all. Convert them to text")
    return pa.array(array)


def _numbers(values: list[Any], kinds: set[type]) -> pa.Array:
    if any(issubclass(kind, np.complexfloating | np.longdouble) for kind in kinds):
        raise TypeError("Parquet has no complex or extended floats. Convert it to float64")
    if kinds == {np.float32}:  # pyarrow would take each through float64, which changes a NaN's bits
        filled = np.array([np.float32(0) if value is None else value for value in values])
        return pa.array(filled, mask=np.array([value is None for value in values]))
    if len(kinds) > 1 and any(issubclass(kind, np.generic) for kind in kinds):
        values = [value.item() if isinstance(value, np.generic) else value for value in values]
        kinds = set(map(type, values)) - {type(None)}
    if all(issubclass(kind, int) for kind in kinds):
        return integers(values)
    if Decimal in kinds:
        if any(issubclass(kind, float) for kind in kinds):
            raise TypeError("it mixes Decimal and float. Convert them to one type")
        if not all(value is None or Decimal(value).is_finite() for value in values):
            raise ValueError("a Parquet decimal is finite. Convert it to None, or the column to float")
        values = [None if value is None else Decimal(value) for value in values]
    return pa.array(values)


def join_numpy_numbers(values: list[Any], kinds: set[type]) -> pa.Array | None:
    """Return numpy numbers of several dtypes in one that holds them all, or None if pyarrow finds no such dtype."""
    if len(kinds) < 2 or not all(issubclass(kind, np.number) and np.dtype(kind).kind in "iuf" for kind in kinds):
        return None
    try:
        array = pa.array(values)
    except REFUSALS:
        return None
    pairs = zip(array.to_pylist(), values, strict=True)
    is_exact = all(given is None or held == given.item() or np.isnan([held, given]).all() for held, given in pairs)
    return array if is_exact else None


def integers(values: list[int | None]) -> pa.Array:
    """Return Python integers as int64 or, if they do not fit, as the next type that holds them."""
    for kind in (pa.int64(), pa.uint64(), pa.decimal128(38, 0), pa.decimal256(76, 0)):
        try:
            return pa.array(values, kind)
        except (OverflowError, pa.ArrowInvalid):
            continue
    raise OverflowError("an integer has over 76 digits. Convert it to text")


def _times(values: list[Any], kinds: set[type]) -> pa.Array:
    present = [value for value in values if value is not None]
    zoned = {getattr(value, "tzinfo", None) is not None for value in present}
    if len(zoned) > 1:
        raise TypeError("it mixes times with and without a zone. Give each one a zone, or none")
    if any(issubclass(kind, np.generic) for kind in kinds):
        return _numpy_times(values, present)
    if dt.date in kinds and len(kinds) > 1:
        values = [dt.datetime.combine(value, dt.time()) if type(value) is dt.date else value for value in values]
    array = pa.array(values)
    if not any(getattr(value, "nanosecond", 0) or getattr(value, "nanoseconds", 0) for value in present):
        return array
    is_duration = pa.types.is_duration(array.type)
    return pa.array(values, pa.duration("ns") if is_duration else pa.timestamp("ns", array.type.tz))


def _numpy_times(values: list[Any], present: list[Any]) -> pa.Array:
    times = flat_array(concat_exactly([np.array([_numpy_time(value)]) for value in present]))
    is_missing = np.array([value is None for value in values])
    return take_rows(times, pa.array(np.cumsum(~is_missing) - 1, mask=is_missing))


def _numpy_time(value: Any) -> Any:
    if isinstance(value, np.generic):
        return value
    if hasattr(value, "to_numpy"):  # pandas' own, which may have nanoseconds
        return value.to_numpy()
    if isinstance(value, dt.timedelta):
        return np.timedelta64(value // dt.timedelta(microseconds=1), "us")
    return np.datetime64(value)
