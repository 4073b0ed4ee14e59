"""One column brought to its declared dtype, or refused with the row that does not fit."""

from collections.abc import Callable

import numpy as np
import pyarrow as pa
from pyarrow import types

from shardmill.arrow.schemas import describe, is_any_list, quoted, tensor_parts
from shardmill.arrow.shapes import REFUSALS, arrow_type, first_refused
from shardmill.convert.leaves import map_items
from shardmill.convert.loss import rounded
from shardmill.errors import DataError, RowError
from shardmill.metadata.manifest import Loss
from shardmill.spec import Column


def typed(name: str, array: pa.Array, declared: Column) -> tuple[pa.Array, Loss | None]:
    """Only floats may be rounded; any other cast must keep every value."""
    found = tensor_parts(array.type)[0]
    target = arrow_type(declared.dtype) if declared.dtype else found
    if declared.keep_bits and not (types.is_floating(target) or types.is_null(target)):
        raise DataError(f"column {quoted(name)} is {describe(array.type)}, but `keep_bits` is for floats.")
    if (target == found and not declared.keep_bits) or types.is_null(target):
        return array, None
    losses: list[Loss] = []

    def convert(leaf: pa.Array) -> pa.Array:
        if not types.is_floating(target):
            return _exactly(leaf, target)
        leaf = leaf if types.is_floating(leaf.type) else leaf.cast(pa.float64())
        values, loss = rounded(np.asarray(leaf), np.dtype(describe(target)), declared.keep_bits)
        losses.append(loss)
        return pa.array(values, mask=np.asarray(leaf.is_null()) if leaf.null_count else None)

    try:
        converted = _map_leaf(array, convert)
    except REFUSALS as error:
        row = first_refused(array, lambda rows: _map_leaf(rows, convert))
        value = f"{array[row].as_py()!r:.80}"
        raise RowError(
            row, f"column {quoted(name)} is declared {describe(target)}, which cannot hold {value}: {error}."
        ) from None
    return converted, losses[0] if losses and (losses[0].absolute or declared.keep_bits) else None


def _exactly(leaf: pa.Array, target: pa.DataType) -> pa.Array:
    cast = leaf.cast(target)
    # Arrow's safe casts still drop the time of day, round decimals and turn 2 into true.
    forgiving = types.is_boolean(target) or types.is_date(target) or types.is_decimal(target)
    if forgiving and leaf.type not in (pa.string(), pa.null()) and not cast.cast(leaf.type).equals(leaf):
        raise ValueError("it would change")
    return cast


def fits_float32(array: pa.Array) -> bool:
    """Whether this is float64 that would lose nothing as float32."""
    if not types.is_float64(tensor_parts(array.type)[0]):
        return False
    while is_any_list(array.type):
        array = array.flatten()
    with np.errstate(all="ignore"):
        parts = (np.asarray(part) for part in (array[:1000], array[1000:]))  # most columns give themselves away at once
        return all(np.array_equal(part.astype(np.float32), part, equal_nan=True) for part in parts)


def _map_leaf(array: pa.Array, convert: Callable[[pa.Array], pa.Array]) -> pa.Array:
    if is_any_list(array.type):
        return map_items(array, lambda items: _map_leaf(items, convert))
    return convert(array)
