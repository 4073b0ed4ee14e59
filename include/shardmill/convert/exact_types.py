"""Extension types whose storage alone would be misread, as plain types that say the same."""

import re
from collections.abc import Callable
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardmill.arrow.canonical import plain_array
from shardmill.arrow.extensions import extension_name, extension_settings, tensor_rows
from shardmill.arrow.nesting import child_fields, with_children
from shardmill.arrow.schemas import DTYPE, plain_type, quoted
from shardmill.arrow.shapes import REFUSALS
from shardmill.arrow.values import null_mask
from shardmill.errors import DataError

_PERIOD = "pandas.period"
_TENSOR = "arrow.fixed_shape_tensor"
_OLD_FREQUENCIES = {"A": "Y", "H": "h", "T": "min", "S": "s", "L": "ms", "U": "us", "N": "ns"}  # before pandas 2.2


def with_exact_types(table: pa.Table) -> pa.Table:
    """Return the table with no column whose meaning would be lost by storing only its plain type."""
    for index, field in enumerate(table.schema):
        if extension_name(field) == _TENSOR:  # `plain` gives a whole column of tensors its shape
            continue
        storage_type = plain_type(field.type, field.name)  # which refuses a type that nests too deep to search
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
            "Convert it to a plain type first."
        ) from None
    return pa.field(field.name, exact.type, metadata=metadata or None), exact


def _exact_array(column: str, field: pa.Field, array: pa.Array) -> pa.Array:
    if not _needs_conversion(field):
        return plain_array(column, field, array)
    if field.type == pa.date64():
        array.validate(full=True)  # Parquet keeps only whole days, which is all that the type should hold
        return array
    convert = _CONVERSIONS.get(extension_name(field))
    if convert is None:
        return with_children(array, partial(_exact_array, column))
    return convert(column, field, plain_array(column, field, array))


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


# Each takes the column's name, the extension's field, and its storage in a plain type.
_CONVERSIONS: dict[str, Callable[[str, pa.Field, pa.Array], pa.Array]] = {
    _PERIOD: _period_starts,
    "pandas.interval": _intervals,
    "arrow.bool8": lambda column, field, flags: flags.cast(pa.bool_()),
    _TENSOR: lambda column, field, flat: tensor_rows(column, field.type, flat),
}
