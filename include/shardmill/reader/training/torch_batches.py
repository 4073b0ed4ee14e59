"""A batch in the types that PyTorch takes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pyarrow as pa
import torch
from pyarrow import types

from shardmill.arrow.schemas import BFLOAT16, DTYPE, tensor_parts
from shardmill.reader.buffer import Array, Batch
from shardmill.reader.training.states import EpochOptions
from shardmill.reader.training.transforms import StepId


@dataclass(frozen=True)
class TorchColumns:
    """Two transforms, around the user's own, after which a column is the same kind of object in every batch."""

    masked: set[str]
    bfloat16: set[str]

    @classmethod
    def of(cls, sources: Sequence[EpochOptions]) -> Self:
        masked: set[str] = set()
        bfloat16 = []
        for options in sources:
            index = options.rows.index
            schema = index.select(options.columns)
            maskable = {field.name for field in schema if _is_masked_where_null(field.type)}
            masked |= maskable and maskable & index.nullable_columns()
            bfloat16.append({field.name for field in schema if (field.metadata or {}).get(DTYPE) == BFLOAT16})
        return cls(masked, set.intersection(*bfloat16))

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
        return _as_bfloat16(values) if name in self.bfloat16 else values


def _is_masked_where_null(kind: pa.DataType) -> bool:
    leaf, _ = tensor_parts(kind)
    is_number = types.is_integer(leaf) or types.is_floating(leaf) or types.is_boolean(leaf)
    return bool(types.is_fixed_size_list(kind) or (is_number and not types.is_nested(kind)))


def _as_bfloat16(values: Array | None) -> Any:
    """Return float32 values as a bfloat16 tensor, and ragged rows as a list of them. Masked ones stay as they are."""
    if values is None or isinstance(values, np.ma.MaskedArray):
        return values
    if values.dtype == object:
        return [_as_bfloat16(row) for row in values]
    if values.dtype != np.float32:
        return values
    bits = values.view(np.uint32)
    if bits.astype(np.uint16).any():  # another program has changed the values and kept the mark
        return values
    return torch.from_numpy((bits >> 16).astype(np.int16)).view(torch.bfloat16)  # a cast would change a NaN's bits
