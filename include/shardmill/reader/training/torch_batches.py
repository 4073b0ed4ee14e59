"""A batch in the types that PyTorch takes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pyarrow as pa
import torch
from pyarrow import types

from shardmill.arrow.narrow_floats import NarrowFloat
from shardmill.arrow.schemas import tensor_parts
from shardmill.reader.buffer import Array, Batch
from shardmill.reader.training.states import EpochOptions
from shardmill.reader.training.transforms import StepId


@dataclass(frozen=True)
class TorchColumns:
    """Two transforms, around the user's own, after which a column is the same kind of object in every batch."""

    masked: set[str]
    narrow: dict[str, NarrowFloat]  # the columns that every source has as one kind of bfloat16 or float8

    @classmethod
    def of(cls, sources: Sequence[EpochOptions]) -> Self:
        masked: set[str] = set()
        marks = []
        for options in sources:
            index = options.rows.index
            schema = index.select(options.columns)
            maskable = {field.name for field in schema if _is_masked_where_null(field.type)}
            masked |= maskable and maskable & index.nullable_columns()
            marks.append({(field.name, narrow) for field in schema if (narrow := NarrowFloat.marked_on(field))})
        return cls(masked, dict(set.intersection(*marks)))

    def always_masked(self, batch: Batch, _: StepId) -> Batch:
        """Loaders turn numeric arrays into tensors, and leave masked arrays alone."""
        return batch | {name: np.ma.MaskedArray(batch[name], np.ma.getmaskarray(batch[name])) for name in self.masked}

    def in_torch_types(self, batch: Any, _: StepId) -> Any:
        if not isinstance(batch, dict):
            return batch
        return {name: self._converted(name, values) for name, values in batch.items()}

    def _converted(self, name: str, values: Any) -> Any:
        if not isinstance(values, np.ndarray):
            return values
        if values.dtype.kind in "mM":  # torch has no type for times
            return values.view("int64")
        return _narrowed(values, self.narrow[name]) if name in self.narrow else values


def _is_masked_where_null(kind: pa.DataType) -> bool:
    leaf, _ = tensor_parts(kind)
    is_number = types.is_integer(leaf) or types.is_floating(leaf) or types.is_boolean(leaf)
    return bool(types.is_fixed_size_list(kind) or (is_number and not types.is_nested(kind)))


def _narrowed(values: Array | None, narrow: NarrowFloat) -> Any:
    """Return float32 values as a narrow tensor, and ragged rows as a list of them. Masked ones stay as they are."""
    if values is None or isinstance(values, np.ma.MaskedArray) or not hasattr(torch, narrow.name):
        return values
    if values.dtype == object:
        return [_narrowed(row, narrow) for row in values]
    bits = narrow.narrow(values) if values.dtype == np.float32 else None
    if bits is None:
        return values
    signed = bits.view(f"i{bits.itemsize}")
    return torch.from_numpy(signed).view(getattr(torch, narrow.name))  # a cast would change a NaN's bits
