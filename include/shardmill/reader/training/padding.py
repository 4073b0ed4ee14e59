"""`pad`: ragged columns of numbers as rectangles, each with a mask."""

from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Self

import numpy as np
import pyarrow as pa
from pyarrow import types

from shardmill.arrow.schemas import describe, quoted, tensor_parts
from shardmill.arrow.values import can_hold
from shardmill.errors import DataError, SpecError
from shardmill.reader.buffer import Array, Batch, join_columns
from shardmill.reader.training.transforms import StepId
from shardmill.runtime.units import list_some

PadValues = float | Mapping[str, float]
_MASK = "_mask"


@dataclass(frozen=True)
class Padding:
    """A transform. Rows are padded at the end of their first axis, to the longest in the batch."""

    fills: Mapping[str, Array]  # by column, one item of a row, in the column's dtype

    @classmethod
    def of(cls, schema: pa.Schema, pad: PadValues) -> Self:
        ragged = [field.name for field in schema if _is_ragged_numbers(field.type)]
        values = dict(pad) if isinstance(pad, Mapping) else dict.fromkeys(ragged, pad)
        if not values or not values.keys() <= set(ragged):
            columns = list_some([f"{field.name} ({describe(field.type)})" for field in schema], 20)
            raise SpecError(f"`pad` needs columns whose rows are numbers of different lengths. These are {columns}.")
        if taken := [name + _MASK for name in values if name + _MASK in schema.names]:
            raise SpecError(f"`pad` adds the column {quoted(taken[0])}, which exists.", "Leave it out of `columns`.")
        return cls({name: _fill(schema.field(name), value) for name, value in values.items()})

    def __call__(self, batch: Batch, _: StepId) -> Batch:
        batch = dict(batch)
        for name, fill in self.fills.items():
            batch[name], batch[name + _MASK] = _padded(name, batch[name], fill)
        return batch


def _is_ragged_numbers(kind: pa.DataType) -> bool:
    leaf, shape = tensor_parts(kind)
    return shape[:1] == (None,) and bool(types.is_integer(leaf) or types.is_floating(leaf) or types.is_boolean(leaf))


def _fill(field: pa.Field, value: object) -> Array:
    leaf, shape = tensor_parts(field.type)
    dtype = np.dtype(leaf.to_pandas_dtype())
    if not isinstance(value, Real) or not can_hold(dtype, float(value)):
        raise SpecError(
            f"column {quoted(field.name)} has {dtype}, which cannot be padded with {value!r}.",
            'Give each column its own value, as in pad={"ids": 0, "labels": -100}.',
        )
    return np.full([size or 1 for size in shape[1:]], value, dtype)


def _padded(name: str, rows: Array, fill: Array) -> tuple[Array, Array]:
    """Return the rectangle, and which of its items are the rows' own. A null row has none."""
    counts = np.array([0 if row is None else len(row) for row in rows])
    mask = np.arange(counts.max()) < counts[:, None]
    items = _stacked(name, join_columns(list(rows[counts > 0]))) if mask.any() else fill[None][:0]
    padded = np.full((*mask.shape, *items.shape[1:]), fill.flat[0])
    if isinstance(items, np.ma.MaskedArray):
        padded = np.ma.MaskedArray(padded)
    padded[mask] = items
    return padded, mask


def _stacked(name: str, items: Array) -> Array:
    """Where a column's shape was not declared, its inner axes are lists of any length too."""
    while items.dtype == object:
        if any(item is None for item in items.flat) or len(set(map(len, items.flat))) > 1:
            raise DataError(
                f"column {quoted(name)} cannot be padded: more than its first axis differs in length.",
                "Store the axis that varies first, as in (frames, bins).",
            )
        joined = join_columns(list(items.flat))
        items = joined.reshape(*items.shape, len(items.flat[0]), *joined.shape[1:])
    return items
