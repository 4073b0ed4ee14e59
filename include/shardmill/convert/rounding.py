"""Rounding floats, and measuring what that costs."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardmill.errors import CheckError
from shardmill.metadata.manifest import Loss

_BLOCK = 1 << 16  # values at a time, so that the temporaries stay in the processor's cache


def round_floats(
    values: NDArray[Any], dtype: np.dtype[Any], keep_bits: int | None = None, max_error: float | None = None
) -> tuple[NDArray[Any], Loss]:
    """Return the values as `dtype`, rounded in at most one of the two ways, and what that has cost.

    Raises `OverflowError` if a finite value does not fit `dtype`, and `ValueError` if `max_error` cannot be kept.
    """
    target = np.finfo(dtype)
    dropped_bits = max(0, target.nmant - (keep_bits or target.nmant))
    result = np.empty(len(values), dtype)
    absolute = relative = 0.0
    for start in range(0, len(values), _BLOCK):
        source = values[start : start + _BLOCK]
        with np.errstate(all="ignore"):
            block = (_to_steps(source, max_error) if max_error else source).astype(dtype)
            finite = np.isfinite(source)
            if (finite & np.isinf(block)).any():
                raise OverflowError(f"the largest {dtype} is {float(target.max):g}")
            if dropped_bits:
                block = _keep_bits(block, dropped_bits, finite)
            error = np.abs(np.subtract(block, source, dtype=np.result_type(source, block, np.float32)))
            # Below the smallest normal number floats are evenly spaced, so the error is taken relative to that number.
            share = error / np.maximum(np.abs(source, dtype=error.dtype), target.tiny)
        result[start : start + _BLOCK] = block
        absolute = max(absolute, float(np.fmax.reduce(error, initial=0)))
        relative = max(relative, float(np.fmax.reduce(share, initial=0)))

    if max_error and absolute > max_error:
        raise ValueError(f"it would be off by {absolute:.3g}, and `max_error` is {max_error:g}. Declare a wider float")
    bound = 1.0 if max_error else _relative_bound(values.dtype, dtype, dropped_bits)
    if relative > bound:
        raise CheckError(f"rounding: expected a relative error of at most {bound:.3g}, found {relative:.3g}.")
    return result, Loss(absolute=absolute, relative=relative, bound=bound, max_error=max_error)


def _relative_bound(given: np.dtype[Any], dtype: np.dtype[Any], dropped_bits: int) -> float:
    spacing = float(np.finfo(dtype).eps)
    is_rounded_twice = dropped_bits > 0 and dtype.itemsize < given.itemsize
    return float(spacing * 2**dropped_bits / 2 + (spacing if is_rounded_twice else 0))


def _to_steps(values: NDArray[Any], max_error: float) -> NDArray[Any]:
    """Round to multiples of the largest power of two that keeps the bound.

    Floats hold those exactly, their last bytes are zero, and rounding them again changes nothing.
    """
    step = 2 * 2.0 ** (math.frexp(max_error)[1] - 1)  # in two steps, since ** raises where * gives infinity
    wide = values.astype(np.result_type(values, np.float32), copy=False)
    rounded = (np.rint(wide / step) * step + 0.0).astype(values.dtype)  # adding 0.0 leaves one zero of the two
    return np.where(np.isfinite(rounded), rounded, values)  # what would overflow stays, as NaN and infinities do


def _keep_bits(values: NDArray[Any], dropped: int, finite: NDArray[np.bool_]) -> NDArray[Any]:
    """Round to nearest, ties to even, on the bits. A carry runs into the exponent, which is the right result."""
    bits = values.view(f"u{values.itemsize}")
    mask = ~bits.dtype.type((1 << dropped) - 1)
    result: NDArray[Any] = (bits + ((1 << (dropped - 1)) - 1) + ((bits >> dropped) & 1)) & mask
    special = ~(finite & np.isfinite(result.view(values.dtype)))
    if special.any():  # NaN and infinities stay as they are; what would round up to infinity rounds down
        result[special] = np.where(finite[special], bits[special] & mask, bits[special])
    return result.view(values.dtype)
