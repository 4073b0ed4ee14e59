"""Nested Python values as one Arrow array, built a level at a time.

pyarrow would infer a type from the first values and bend the rest to it: a datetime after a date loses its time.
"""

from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa

from shardmill.arrow.schemas import quoted
from shardmill.convert.imported import if_imported
from shardmill.convert.ndarrays import as_numpy, flat_array, joined
from shardmill.convert.scalars import family_of, integers, join_numpy_numbers, scalar_array
from shardmill.errors import DataError
from shardmill.names import MAX_DEPTH

_NONE = type(None)
# pyarrow is exact on these, or refuses.
_SIMPLE_KINDS: tuple[set[type], ...] = (set(), {bool}, {float}, {int, float}, {str}, {bytes})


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
            items = flat_array(joined(present))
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
        return kind.__name__ == "bfloat16"
    return hasattr(kind, "__array__") or issubclass(kind, (pa.Scalar, *_missing_kinds()))
