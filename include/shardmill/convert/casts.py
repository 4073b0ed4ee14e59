"""Changing a column's type: to the declared dtype, by rounding that is measured, or from an extension type."""

import re
from collections.abc import Callable
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from shardmill.arrow.canonical import canonical_array, extension_name, extension_settings, tensor_rows
from shardmill.arrow.nesting import RowOf, child_fields, map_at, map_children
from shardmill.arrow.pandas_import import to_python
from shardmill.arrow.schemas import DTYPE, canonical_type, describe, is_any_list, quoted, tensor_parts
from shardmill.arrow.shapes import REFUSALS, arrow_type, first_refused
from shardmill.arrow.values import null_mask
from shardmill.convert.rounding import round_floats
from shardmill.convert.zones import check_zone_is_declared_alike, is_other_zoning, zone_advice
from shardmill.errors import DataError, RowError
from shardmill.metadata.manifest import Loss
from shardmill.spec import Column

_PERIOD = "pandas.period"
_TENSOR = "arrow.fixed_shape_tensor"
_OLD_FREQUENCIES = {"A": "Y", "H": "h", "T": "min", "S": "s", "L": "ms", "U": "us", "N": "ns"}  # before pandas 2.2


def cast_to_dtype(name: str, array: pa.Array, declared: Column) -> tuple[pa.Array, Loss | None]:
    """Only floats may be rounded; any other cast must keep every value."""
    found, shape = tensor_parts(array.type)
    target = arrow_type(declared.dtype) if declared.dtype else found
    if declared.rounding and not (types.is_floating(target) or types.is_null(target)):
        (key,) = declared.rounding
        raise DataError(f"column {quoted(name)} is {describe(array.type)}, but `{key}` is for floats.")
    if (target == found and not declared.rounding) or types.is_null(target):
        return array, None
    losses: list[Loss] = []

    def convert(leaf: pa.Array, _: RowOf) -> pa.Array:
        if not types.is_floating(target):
            return _exactly(leaf, target)
        leaf = leaf if types.is_floating(leaf.type) else leaf.cast(pa.float64())
        values, loss = round_floats(np.asarray(leaf), np.dtype(describe(target)), **declared.rounding)
        losses.append(loss)
        return pa.array(values, mask=np.asarray(leaf.is_null()) if leaf.null_count else None)

    innermost = (None,) * len(shape)
    try:
        converted = map_at(array, innermost, convert)
    except REFUSALS as error:
        row = first_refused(array, lambda rows: map_at(rows, innermost, convert))
        (value,) = to_python(array.slice(row, 1))
        cause = zone_advice(target) if isinstance(value, str) and is_other_zoning(value, target) else error
        raise RowError(
            row, f"column {quoted(name)} is declared {describe(target)}, which cannot hold {value!r:.80}: {cause}."
        ) from None
    return converted, losses[0] if losses and (losses[0].absolute or declared.rounding) else None


def _exactly(leaf: pa.Array, target: pa.DataType) -> pa.Array:
    if leaf.null_count < len(leaf):
        check_zone_is_declared_alike(leaf.type, target)
    if types.is_integer(leaf.type) and types.is_timestamp(target):
        _check_unit_of_epoch(leaf, target.unit)
    cast = leaf.cast(target)
    # Arrow's safe casts still drop the time of day, round decimals and turn 2 into true.
    forgiving = types.is_boolean(target) or types.is_date(target) or types.is_decimal(target)
    if forgiving and leaf.type not in (pa.string(), pa.null()) and not cast.cast(leaf.type).equals(leaf):
        raise ValueError("it would change")
    return cast


def _check_unit_of_epoch(counts: pa.Array, unit: str) -> None:
    """A time of our days, counted in seconds and taken for a finer unit, falls into the first weeks of 1970."""
    two_months = 60 * 86_400 * {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}[unit]
    values = np.asarray(counts.fill_null(0))
    if ((values >= 10**8) & (values < two_months)).any():
        raise ValueError(
            f"in {unit} since 1970 that is a day of 1970, so it probably counts a longer unit. Declare that unit, "
            "as in `timestamp[s]` or `timestamp[ms]`"
        )


def fits_float32(array: pa.Array) -> bool:
    """Whether this is float64 that would lose nothing as float32."""
    if not types.is_float64(tensor_parts(array.type)[0]):
        return False
    while is_any_list(array.type):
        array = array.flatten()
    with np.errstate(all="ignore"):
        parts = (np.asarray(part) for part in (array[:1000], array[1000:]))  # most columns give themselves away at once
        return all(np.array_equal(part.astype(np.float32), part, equal_nan=True) for part in parts)


def with_exact_types(table: pa.Table) -> pa.Table:
    """Return the table with no column whose meaning would be lost by storing only its canonical type."""
    for index, field in enumerate(table.schema):
        if extension_name(field) == _TENSOR:  # `plain` gives a whole column of tensors its shape
            continue
        storage_type = canonical_type(field.type, field.name)  # which refuses a type that nests too deep to search
        if not _needs_conversion(field):
            continue
        exact_field, column = _exact_column(field, table.column(index))
        if column.type != storage_type:
            table = table.set_column(index, exact_field, column)
    return table


def _needs_conversion(field: pa.Field) -> bool:
    if extension_name(field) in _CONVERSIONS or field.type == pa.date64():
        return True
    return any(map(_needs_conversion, child_fields(field.type)))


def _exact_column(field: pa.Field, column: pa.ChunkedArray) -> tuple[pa.Field, pa.ChunkedArray]:
    metadata = {key: value for key, value in (field.metadata or {}).items() if not key.startswith(b"ARROW:extension:")}
    try:
        chunks = column.chunks or [pa.nulls(0, field.type)]
        exact = pa.chunked_array([_exact_array(field.name, field, chunk) for chunk in chunks])
        if extension_name(field) == _PERIOD:
            metadata[DTYPE] = f"period[{_frequency(field)}]".encode()
    except (*REFUSALS, KeyError) as error:
        raise DataError(
            f"column {quoted(field.name)} holds {extension_name(field) or field.type}, which cannot be read: {error}. "
            "Convert it to an ordinary Arrow type first."
        ) from None
    return pa.field(field.name, exact.type, metadata=metadata or None), exact


def _exact_array(column: str, field: pa.Field, array: pa.Array) -> pa.Array:
    if not _needs_conversion(field):
        return canonical_array(column, field, array)
    if field.type == pa.date64():
        array.validate(full=True)  # Parquet keeps only whole days, which is all that the type should hold
        return array
    convert = _CONVERSIONS.get(extension_name(field))
    if convert is None:
        return map_children(array, partial(_exact_array, column))
    return convert(column, field, canonical_array(column, field, array))


def _frequency(field: pa.Field) -> str:
    return re.sub(r"(?<![A-Za-z-])[AHTSLUN]\b", lambda old: _OLD_FREQUENCIES[old[0]], extension_settings(field)["freq"])


def _period_starts(column: str, field: pa.Field, ordinals: pa.Array) -> pa.Array:
    """Return the day on which each period starts, or the time for periods under a day."""
    frequency = _frequency(field)
    unit = frequency.lstrip("0123456789")
    if unit in ("s", "ms", "us", "ns"):
        return ordinals.cast(pa.timestamp(unit))
    if unit in ("h", "min"):
        return pc.multiply_checked(ordinals, 3600 if unit == "h" else 60).cast(pa.timestamp("s"))
    try:
        import pandas as pd
    except ImportError:
        raise DataError(f"column {quoted(column)} holds pandas periods. Install pandas to read them.") from None
    periods = pd.arrays.PeriodArray(np.asarray(ordinals.fill_null(0)), dtype=pd.PeriodDtype(frequency))
    days = periods.asfreq("D", how="start").asi8
    return pa.array(days, mask=np.asarray(ordinals.is_null())).cast(pa.int32()).cast(pa.date32())


def _intervals(column: str, field: pa.Field, bounds: pa.Array) -> pa.Array:
    """Add to `left` and `right` which of them belong to the interval."""
    closed = pa.repeat(extension_settings(field)["closed"], len(bounds))
    children = [bounds.field("left"), bounds.field("right"), closed]
    return pa.StructArray.from_arrays(children, ["left", "right", "closed"], mask=null_mask(bounds))


# Each takes the column's name, the extension's field, and its storage in a canonical type.
_CONVERSIONS: dict[str, Callable[[str, pa.Field, pa.Array], pa.Array]] = {
    _PERIOD: _period_starts,
    "pandas.interval": _intervals,
    "arrow.bool8": lambda column, field, flags: flags.cast(pa.bool_()),
    _TENSOR: lambda column, field, flat: tensor_rows(column, field.type, flat),
}
