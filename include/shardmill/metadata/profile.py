"""A column's profile: its missing and odd values and its range. No text from a cell goes into it."""

import math
from collections.abc import Iterator
from contextlib import suppress
from functools import cache, reduce
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from pyarrow import types

from shardmill.arrow.nesting import leaf_bytes
from shardmill.arrow.schemas import is_any_list, tensor_parts
from shardmill.arrow.selecting import drop_nulls, look_up
from shardmill.arrow.values import as_list, is_bytes, lengths
from shardmill.metadata.records import Natural, Record

_COUNTS = ("rows", "nulls", "empty", "null_items", "nans", "infinities", "measured")
_STEP_VALUES = 1 << 18  # measured at a time, so that the second and third pass find them in the processor's cache


class Profile(Record):
    """What one column holds, in any number of rows.

    `min`, `max` and `mean` are those of finite numbers, at any depth of lists. A time counts as the number of its
    type's units since 1970, a boolean as 0 or 1, and text or bytes as their length in bytes.
    """

    rows: Natural = 0
    nulls: Natural = 0  # rows that are null as a whole
    empty: Natural = 0  # rows whose text, bytes or list has no length
    null_items: Natural = 0  # within lists and tensors
    nans: Natural = 0
    infinities: Natural = 0
    measured: Natural = 0  # how many numbers the next three are of
    min: int | float | None = None
    max: int | float | None = None
    mean: float | None = None
    others: Natural | None = None  # of text or bytes: how many values differ from the first of their row group
    fields: dict[str, "Profile"] = {}  # of a struct, or of the structs in a list; a map has "key" and "value"

    def __add__(self, other: "Profile") -> "Profile":
        fields = self.fields | other.fields
        fields |= {name: self.fields[name] + other.fields[name] for name in self.fields if name in other.fields}
        counts = {key: getattr(self, key) + getattr(other, key) for key in _COUNTS}
        others = [one.others for one in (self, other) if one.measured]
        total = None if None in others or not others else sum(filter(None, others))
        return Profile(**counts, **_joint_range(self, other), others=total, fields=fields)

    def without(self, removed: "Profile") -> "Profile":
        """Return the profile after some rows have gone. Its range and variety stay, and so may be too wide."""
        counts = {key: max(0, getattr(self, key) - getattr(removed, key)) for key in _COUNTS}
        fields = {name: own.without(removed.fields.get(name, Profile())) for name, own in self.fields.items()}
        if not counts["measured"] or self.min is None or self.max is None or self.mean is None:
            return Profile(**counts, fields=fields)
        mean = self.mean + (self.mean - (removed.mean or 0)) * (removed.measured / counts["measured"])
        others = self.others and min(self.others, counts["measured"] - 1)
        return Profile(**counts, **_range(self.min, self.max, mean), others=others, fields=fields)

    def extremes(self) -> set[tuple[object, ...]]:
        """Return its minimum and maximum and those of its fields, each with what it is."""
        own: set[tuple[object, ...]] = {("min", self.min), ("max", self.max)} if self.measured else set()
        return own | {(name, *extreme) for name, field in self.fields.items() for extreme in field.extremes()}

    def among(self, rows: int) -> "Profile":
        """Return the profile within so many rows, of which the others lack the column."""
        return self.model_copy(update={"rows": rows, "nulls": self.nulls + rows - self.rows})

    @property
    def values(self) -> int:
        """How many single values there are, missing ones included. A tensor has many in each row."""
        return max(self.rows, self.measured + self.nans + self.infinities + self.null_items + self.nulls)

    @property
    def null_share(self) -> float:
        """Of the rows or of the values within them, whichever is more."""
        return max(self.nulls / max(1, self.rows), self.null_items / max(1, self.values - self.nulls))


class FieldProfile(NamedTuple):
    """The profile of a column, or of a field of its structs, with the type of its single values."""

    name: str
    type: pa.DataType
    profile: Profile

    def text(self, number: float | None) -> str:
        """Write its minimum, maximum or mean."""
        if number is None:
            return ""
        if types.is_temporal(self.type):
            with suppress(OverflowError, ValueError):  # a time that Python lacks stays a number
                return str(pa.scalar(int(number), f"int{self.type.bit_width}").cast(self.type).cast(pa.string()))
        is_whole = isinstance(number, int) or 1000 <= abs(number) < 1e15
        written = f"{round(number):,}" if is_whole else f"{number:z.4g}"
        return f"{written} B" if is_bytes(self.type) or types.is_fixed_size_binary(self.type) else written

    def cells(self) -> list[str]:
        """Return what goes under `PROFILE_HEADER`."""
        own = self.profile
        counts = [own.nulls + own.null_items, own.nans, own.infinities, own.empty]
        return [*(f"{count:,}" for count in counts), *map(self.text, (own.min, own.max, own.mean))]


PROFILE_HEADER = ["Nulls", "NaNs", "Infinities", "Empty", "Min", "Max", "Mean"]


def field_profiles(name: str, kind: pa.DataType, profile: Profile) -> Iterator[FieldProfile]:
    """Yield a column's own profile, and then that of each field within it, under a name with dots."""
    leaf, _ = tensor_parts(kind)
    leaf = leaf.field(0).type if types.is_map(leaf) else leaf
    yield FieldProfile(name, leaf, profile)
    for field in leaf if types.is_struct(leaf) else ():
        if field.name in profile.fields:
            yield from field_profiles(f"{name}.{field.name}", field.type, profile.fields[field.name])


def _joint_range(*profiles: Any) -> dict[str, Any]:
    measured = [profile for profile in profiles if profile.measured]
    if not measured:
        return {}
    total = sum(profile.measured for profile in measured)
    low, high = min(profile.min for profile in measured), max(profile.max for profile in measured)
    return _range(low, high, sum(profile.mean * (profile.measured / total) for profile in measured))


def _range(low: float, high: float, mean: float) -> dict[str, Any]:
    """Rounding may have pushed the mean out of the range, and at the largest floats even to infinity."""
    return {"min": low, "max": high, "mean": float(min(max(mean, low), high))}


class Histogram(NamedTuple):
    """The distinct numbers of a column, with how often each comes."""

    numbers: NDArray[Any]
    counts: NDArray[np.int64]

    def profile(self) -> Profile:
        numbers, counts = self
        is_finite = np.isfinite(numbers)
        nans, infinities = (int(counts[is_odd(numbers)].sum()) for is_odd in (np.isnan, np.isinf))
        numbers, counts = numbers[is_finite], counts[is_finite]
        with np.errstate(all="ignore"):
            mean = float((numbers * (counts / counts.sum())).sum())
        extent = _range(numbers.min().item(), numbers.max().item(), mean) if len(numbers) else {}
        return Profile(nans=nans, infinities=infinities, measured=int(counts.sum()), **extent)


def profile_column(column: pa.Array, histogram: Histogram | None = None) -> Profile:
    """Return the profile of an array of a canonical type. Its `histogram` spares a look at every number."""
    items, null_items, empty = as_list(column), 0, 0
    if types.is_list(items.type) or is_bytes(items.type):
        empty = len(items) - np.count_nonzero(lengths(items)) - items.null_count
    while is_any_list(items.type):
        items = as_list(items.flatten())
        null_items += items.null_count
    counts = Profile(rows=len(column), nulls=column.null_count, empty=int(empty), null_items=null_items)
    if items.null_count == len(items):
        return counts
    if types.is_struct(items.type):
        fields = {field.name: profile_column(child) for field, child in zip(items.type, items.flatten(), strict=True)}
        return counts + Profile(fields=fields)
    if histogram:
        return counts + histogram.profile()
    steps = (items.slice(start, _STEP_VALUES) for start in range(0, len(items), _STEP_VALUES))
    profile = reduce(Profile.__add__, (_measure(_as_numbers(drop_nulls(step))) for step in steps), counts)
    if is_bytes(items.type):
        first = items[items.is_valid().index(True).as_py()] if items.null_count else items[0]
        return profile.model_copy(update={"others": pc.not_equal(items, first).true_count})
    return profile


def _as_numbers(values: pa.Array) -> NDArray[Any]:
    kind = values.type
    if is_bytes(kind):
        return lengths(values)
    if types.is_fixed_size_binary(kind):
        return np.full(len(values), kind.byte_width)
    if types.is_temporal(kind):
        return leaf_bytes(values).view(f"<i{kind.byte_width}")
    if types.is_boolean(kind):
        return leaf_bytes(values)
    if types.is_decimal(kind):
        return np.asarray(values.cast(pa.float64()))
    if types.is_float16(kind):  # a cast takes five times as long
        return look_up(_all_float16(), np.asarray(values).view(np.uint16))
    return np.asarray(values)


@cache
def _all_float16() -> NDArray[np.float32]:
    with np.errstate(invalid="ignore"):  # some are signalling NaNs
        return np.arange(1 << 16, dtype=np.uint16).view(np.float16).astype(np.float32)


def _measure(numbers: NDArray[Any]) -> Profile:
    nans = infinities = 0
    with np.errstate(all="ignore"):
        mean = float(numbers.sum(dtype=None if numbers.dtype.kind == "f" else np.float64)) / max(1, len(numbers))
        if not math.isfinite(mean):  # there is a NaN or an infinity, or the sum has overflowed
            nans, infinities = int(np.isnan(numbers).sum()), int(np.isinf(numbers).sum())
            numbers = numbers[np.isfinite(numbers)]
            mean = float((numbers.astype(np.float64) / len(numbers)).sum())
    extent = _range(numbers.min().item(), numbers.max().item(), mean) if len(numbers) else {}
    return Profile(nans=nans, infinities=infinities, measured=len(numbers), **extent)
