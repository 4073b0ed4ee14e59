"""Walking a nested column from the outside in: its rows, then their items or fields, down to the leaves."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pyarrow import types

from shardmill.arrow.schemas import is_any_list
from shardmill.arrow.selecting import drop_nulls
from shardmill.arrow.values import as_list, byte_offsets, is_bytes

FieldPath = tuple[str, ...]  # a column's name, then a name for each struct field and "[]" for each list within it


@dataclass(frozen=True)
class Level:
    """All that a column holds at one path."""

    path: FieldPath
    array: pa.Array
    values: pa.Array  # the same without its nulls, whose slots may hold anything


def walk_levels(array: pa.Array, path: FieldPath) -> Iterator[Level]:
    """Yield each level of an array of a plain type, before the levels within it. A map counts as a list of entries."""
    if not len(array):
        return
    values = as_list(drop_nulls(array))
    yield Level(path, array, values)
    if types.is_struct(values.type):
        for field, child in zip(values.type, values.flatten(), strict=True):
            yield from walk_levels(child, (*path, field.name))
    elif is_any_list(values.type):
        yield from walk_levels(values.flatten(), (*path, "[]"))


def leaf_bytes(values: pa.Array) -> NDArray[np.uint8]:
    """Return the bytes of flat values without nulls, one after another. A boolean takes a byte."""
    if types.is_boolean(values.type):
        return np.asarray(values).view(np.uint8)
    if is_bytes(values.type):
        offsets = byte_offsets(values)
        return np.frombuffer(values.buffers()[2] or b"", np.uint8)[offsets[0] : offsets[-1]]
    width = values.type.byte_width
    return np.frombuffer(values.buffers()[1] or b"", np.uint8)[values.offset * width :][: len(values) * width]
