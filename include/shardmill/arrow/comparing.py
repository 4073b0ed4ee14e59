"""Comparing Arrow values bit for bit."""

import numpy as np
import pyarrow as pa
from pyarrow import types

from shardmill.arrow.values import as_list, lengths


def same_bits(first: pa.Array, second: pa.Array) -> bool:
    """Whether two arrays of one plain type are the same. To Arrow's `equals`, -0.0 is 0.0 and NaN is never NaN."""
    kind = first.type
    if types.is_floating(kind):
        unsigned = pa.from_numpy_dtype(f"u{kind.byte_width}")
        return bool(first.view(unsigned).equals(second.view(unsigned)))
    if not types.is_nested(kind):
        return bool(first.equals(second))
    if not first.is_null().equals(second.is_null()):
        return False
    if types.is_struct(kind):
        return all(map(same_bits, first.flatten(), second.flatten()))
    first, second = as_list(first), as_list(second)
    if not types.is_fixed_size_list(kind) and not np.array_equal(lengths(first), lengths(second)):
        return False
    return same_bits(first.flatten(), second.flatten())
