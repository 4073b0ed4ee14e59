"""Rounding floats, and measuring what that costs."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardmill.errors import CheckError
from shardmill.metadata.manifest import Loss

_BLOCK = 1 << 16  # values at a time, so that the temporaries stay in the processor's cache


def round_floats(values: NDArray[Any], dtype: np.dtype[Any], keep_bits: int | None) -> tuple[NDArray[Any], Loss]:
    """`values` as `dtype` with at most `keep_bits` of mantissa. `OverflowError` if a finite one does not fit."""
    target = np.finfo(dtype)
    kept = min(keep_bits or target.nmant, target.nmant)
    bound = 2.0 ** -(kept + 1)
    if kept < target.nmant and dtype.itemsize < values.itemsize:
        bound += 2.0**-target.nmant  # rounded twice
    result = np.empty(len(values), dtype)
    absolute = relative = 0.0
    for start in range(0, len(values), _BLOCK):
        source = values[start : start + _BLOCK]
        with np.errstate(all="ignore"):
            block = source.astype(dtype)
            finite = np.isfinite(source)
            if (finite & np.isinf(block)).any():
                raise OverflowError(f"the largest {dtype} is {float(target.max):g}")
            if kept < target.nmant:
                block = _keep_bits(block, target.nmant - kept, finite)
            wide = np.promote_types(source.dtype, np.float32)
            error = np.abs(np.subtract(block, source, dtype=np.promote_types(wide, dtype)))
            # Below the smallest normal number floats are evenly spaced, so the error is taken relative to that number.
            share = error / np.maximum(np.abs(source, dtype=error.dtype), target.tiny)
        result[start : start + _BLOCK] = block
        absolute = max(absolute, float(np.fmax.reduce(error, initial=0)))
        relative = max(relative, float(np.fmax.reduce(share, initial=0)))
    if relative > bound:
        raise CheckError(f"rounding: expected a relative error of at most {bound:.3g}, found {relative:.3g}.")
    return result, Loss(absolute=absolute, relative=relative, bound=bound)


def _keep_bits(values: NDArray[Any], dropped: int, finite: NDArray[np.bool_]) -> NDArray[Any]:
    """Round to nearest, ties to even, on the bits. A carry runs into the exponent, which is the right result."""
    bits = values.view(f"u{values.itemsize}")
    mask = ~bits.dtype.type((1 << dropped) - 1)
    result: NDArray[Any] = (bits + ((1 << (dropped - 1)) - 1) + ((bits >> dropped) & 1)) & mask
    special = ~(finite & np.isfinite(result.view(values.dtype)))
    if special.any():  # NaN and infinities stay as they are; what would round up to infinity rounds down
        result[special] = np.where(finite[special], bits[special] & mask, bits[special])
    return result.view(values.dtype)
