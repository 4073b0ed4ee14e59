"""Single Python and numpy values as one Arrow array, of a type that holds each of them exactly."""

import datetime as dt
import os
from decimal import Decimal
from typing import Any
from uuid import UUID

import numpy as np
import pyarrow as pa

from shardmill.arrow.selecting import take_rows
from shardmill.arrow.shapes import REFUSALS
from shardmill.convert.imported import if_imported
from shardmill.convert.ndarrays import flat_array, joined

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
    times = flat_array(joined([np.array([_numpy_time(value)]) for value in present]))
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
