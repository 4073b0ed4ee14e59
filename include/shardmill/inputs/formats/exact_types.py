"""Values from a file without types of its own, in the types that the dataset has, wherever that changes none."""

import numpy as np
import pyarrow as pa
from pyarrow import types

from shardmill.arrow.nesting import map_children
from shardmill.arrow.schemas import child_type, describe, is_any_list, quoted, tensor_parts
from shardmill.convert.zones import is_other_zoning, zone_advice
from shardmill.errors import DataError
from shardmill.inputs.formats.json_rows import as_json


def is_number(kind: pa.DataType) -> bool:
    return bool(types.is_integer(kind) or types.is_floating(kind) or types.is_decimal(kind))


def is_spelled_out(kind: pa.DataType) -> bool:
    """Whether text is the usual way to write values of this type, even in JSON."""
    return bool(types.is_date(kind) or types.is_timestamp(kind) or types.is_decimal(kind))


def in_type(values: pa.Array, kind: pa.DataType | None) -> pa.Array:
    """Return parsed values in another type, at any depth, or raise one of `REFUSALS` if one of them would change.

    Values of another sort altogether, such as a list where the type is a number, stay as they are.
    """
    own = values.type
    if kind is None or own == kind:
        return values
    if types.is_struct(own) and types.is_struct(kind):
        return map_children(values, lambda field, child: in_type(child, child_type(kind, field.name)))
    if types.is_list(own) and is_any_list(kind):
        lists = map_children(values, lambda _, items: in_type(items, kind.value_type))
        return lists.cast(pa.list_(lists.type.value_type, getattr(kind, "list_size", -1)))
    if is_number(own) and types.is_floating(kind):
        return _in_float_type(values.cast(pa.float64()), kind)
    if types.is_integer(own) and (types.is_string(kind) or types.is_decimal(kind)):
        return values.cast(pa.string()).cast(kind)
    if (is_number(own) and types.is_integer(kind)) or (types.is_string(own) and is_spelled_out(kind)):
        return values.cast(kind)
    return values


def _in_float_type(values: pa.Array, kind: pa.DataType) -> pa.Array:
    narrow = values.cast(kind)
    if not np.array_equal(np.asarray(narrow.cast(pa.float64())), np.asarray(values), equal_nan=True):
        raise ValueError("it would be rounded")
    return narrow


def misfit_error(where: str, column: str, kind: pa.DataType, value: object, is_the_datasets: bool) -> DataError:
    """Return the error for a value that a column's type cannot hold."""
    whose = " in the dataset" if is_the_datasets else ""
    finding = f"{where}: column {quoted(column)} is {describe(kind)}{whose}, which cannot hold {as_json(value):.80}"
    if isinstance(value, str) and is_other_zoning(value, kind):
        return DataError(f"{finding}: {zone_advice(kind)}.")
    if not is_the_datasets:
        return DataError(f"{finding}.", "Correct it, add it to `null_markers`, or declare `string`.")
    rounding = ", or declare its dtype to have it rounded" if _is_narrow_float(kind) else ""
    return DataError(
        f"{finding}.",
        f"Correct it{rounding}. In a table, `null_markers` names the cells that mean missing. To change the type of "
        "the earlier rows, use `shardmill alter --column`.",
    )


def _is_narrow_float(kind: pa.DataType) -> bool:
    return tensor_parts(kind)[0] in (pa.float16(), pa.float32())
