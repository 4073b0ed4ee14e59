"""numpy arrays, and the tensors of torch and JAX, as Arrow arrays."""

import sys
from collections.abc import Iterator, Sequence
from importlib import import_module
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shardmill.arrow.narrow_floats import NarrowFloat
from shardmill.arrow.schemas import quoted
from shardmill.arrow.values import nest_values
from shardmill.errors import DataError
from shardmill.names import MAX_DEPTH

_ARROW_UNITS = ("s", "ms", "us", "ns")
_MOST_PINNED = 1 << 30  # bytes of one tensor: PyTorch keeps pinned memory for the next, and the system cannot swap it


def narrow_float_of(value: Any) -> NarrowFloat | None:
    """Return the type of an array or scalar of bfloat16 or float8, or of lists that hold no other value."""
    dtypes = _dtypes_in(value, 0)
    narrow = NarrowFloat.named(first := next(dtypes, None))
    return narrow if narrow and all(dtype == first for dtype in dtypes) else None


def _dtypes_in(value: Any, depth: int) -> Iterator[str]:
    if isinstance(value, list | tuple) and depth <= MAX_DEPTH:
        for item in value:
            yield from _dtypes_in(item, depth + 1)
    elif value is not None:
        yield str(getattr(value, "dtype", "")).removeprefix("torch.")


def is_plain_array(value: Any) -> bool:
    """Whether this is an array without a mask, whose bits therefore say all."""
    return bool(getattr(value, "ndim", 0)) and not isinstance(value, np.ma.MaskedArray)


def is_on_gpu(value: Any) -> bool:
    """Whether `as_numpy` gives a copy that nobody else holds."""
    torch = if_imported("torch")
    return bool(torch and isinstance(value, torch.Tensor) and value.is_cuda)


def as_numpy(name: str, value: Any, widen: bool = True) -> NDArray[Any]:
    """Return any library's array as numpy's. A `NarrowFloat` is widened to float32, or else given as its bits."""
    torch, narrow = if_imported("torch"), NarrowFloat.named(getattr(value, "dtype", None))
    try:
        if torch and isinstance(value, torch.Tensor):
            value = value.detach()
            if value.is_cuda and value.nbytes <= _MOST_PINNED:
                value = torch.empty(value.shape, dtype=value.dtype, device="cpu", pin_memory=True).copy_(value)
            value = value.cpu()
            if narrow:
                value = value.view(getattr(torch, narrow.bits_dtype))
        array: NDArray[Any] = value if isinstance(value, np.ma.MaskedArray) else np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise DataError(
            f"column {quoted(name)} cannot be read as an array: {error}. Convert it to a dense array of a numpy dtype."
        ) from None
    if not narrow:
        return array
    bits = np.asarray(array).view(narrow.bits_dtype)
    values = narrow.widen(bits) if widen else bits
    return np.ma.MaskedArray(values, array.mask) if isinstance(array, np.ma.MaskedArray) else values


def widen_bits(bits: pa.Array, narrow: NarrowFloat) -> pa.Array:
    """Return float32 for a column of what `as_numpy` gave without widening."""
    if pa.types.is_fixed_size_list(bits.type):
        return pa.FixedSizeListArray.from_arrays(widen_bits(bits.flatten(), narrow), bits.type.list_size)
    floats = pa.allocate_buffer(4 * len(bits))
    narrow.widen(np.asarray(bits), out=np.frombuffer(floats, np.uint32))
    return pa.Array.from_buffers(pa.float32(), len(bits), [None, floats])


def flat_array(values: NDArray[Any]) -> pa.Array:
    """Return one dimension of numbers, times, text or records. Raises one of `REFUSALS` if it has no exact form."""
    if values.dtype.names:
        return pa.StructArray.from_arrays(
            [_record_field(values[name]) for name in values.dtype.names], values.dtype.names
        )
    if values.dtype.kind in "SUT":  # Arrow would cut fixed-width text at its first zero byte
        return pa.array(values.tolist())
    if values.dtype.kind == "c":
        raise TypeError("Parquet has no complex numbers. Store the real and imaginary parts")
    if values.dtype.type.__module__ == "ml_dtypes":
        raise TypeError("Parquet has no numbers of under 8 bits. Convert them to int8 or float32")
    values = values.astype(values.dtype.newbyteorder("="), copy=False)
    return pa.array(_in_arrow_unit(values) if values.dtype.kind in "mM" else values)


def _record_field(values: NDArray[Any]) -> pa.Array:
    if values.dtype == object:
        raise TypeError("a record holds Python objects. Convert the records to dicts")
    return nest_values(flat_array(values.reshape(-1)), values.shape[1:])


def _in_arrow_unit(times: NDArray[Any]) -> NDArray[Any]:
    unit, _ = np.datetime_data(times.dtype)
    is_date = times.dtype.kind == "M" and unit in ("Y", "M", "W", "D")
    if unit in ("Y", "M") and not is_date:
        raise TypeError("months and years have no fixed length. Convert it to days, or to integers")
    if is_date:
        unit = "D"
    elif unit not in _ARROW_UNITS:
        unit = "ns" if unit in ("ps", "fs", "as") else "s"
    converted = exactly_as(times, np.dtype(f"{times.dtype.kind}8[{unit}]"))
    if is_date and (np.abs(converted[~np.isnat(converted)].view(np.int64)) >= 2**31).any():
        raise OverflowError("a date is over 5 million years away. Convert it to integers")
    return converted


def exactly_as(values: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    """Return the values in another dtype, or raise a `ValueError` if one would change."""
    if values.dtype == dtype:
        return values
    with np.errstate(all="ignore"):
        converted = values.astype(dtype)
        restored = converted.astype(values.dtype)
    if not np.array_equal(restored, values, equal_nan=values.dtype.kind in "fmM"):
        raise ValueError(f"{values.dtype} would change as {dtype}. Convert it first")
    return converted


def concat_exactly(arrays: Sequence[NDArray[Any]]) -> NDArray[Any]:
    """Concatenate arrays in a dtype that holds the values of all, or raise one of `REFUSALS`."""
    dtypes = {array.dtype for array in arrays}
    if len(dtypes) > 1:
        kinds = {dtype.kind for dtype in dtypes} - {"O"}
        if len(kinds) > 1 and not kinds <= set("biuf"):  # numpy would turn numbers into text or times
            raise TypeError(f"it mixes {' and '.join(sorted(map(str, dtypes)))}")
        common = np.result_type(*dtypes)
        arrays = [exactly_as(array, common) for array in arrays]
    is_masked = any(isinstance(array, np.ma.MaskedArray) for array in arrays)
    result: NDArray[Any] = np.ma.concatenate(arrays) if is_masked else np.concatenate(arrays)
    return result


def if_imported(name: str) -> Any:
    """Return a module, or None. pyarrow may be importing pandas on another thread, and this waits for that."""
    return import_module(name) if name in sys.modules else None
