"""Rows as people can read them, with tensors and media summarised."""

from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import types

from shardmill.arrow.schemas import tensor_parts
from shardmill.arrow.selecting import drop_nulls
from shardmill.runtime.units import human_size

_MAX_TEXT = 200
_MAX_ITEMS = 8


def summarised_rows(table: pa.Table) -> list[dict[str, Any]]:
    """Return each row as JSON values."""
    return [{name: _summary(table[name][row]) for name in table.column_names} for row in range(len(table))]


def _summary(value: pa.Scalar) -> Any:
    kind = value.type
    if not value.is_valid:
        return None
    if types.is_struct(kind):
        return {name: _summary(child) for name, child in value.items()}
    if types.is_nested(kind):
        return _list_summary(value)
    if types.is_binary(kind) or types.is_fixed_size_binary(kind):
        return f"<{human_size(len(value.as_buffer()))}>"
    if types.is_string(kind):
        text = value.as_py()
        return text if len(text) <= _MAX_TEXT else f"{text[:_MAX_TEXT]}… ({len(text):,} characters)"
    is_json = (
        types.is_integer(kind) or types.is_boolean(kind) or (types.is_floating(kind) and np.isfinite(value.as_py()))
    )
    return value.as_py() if is_json else value.cast(pa.string()).as_py()


def _list_summary(value: pa.Scalar) -> Any:
    leaf, shape = tensor_parts(value.type)
    numbers = value.values
    for _ in shape[1:]:
        numbers = numbers.flatten()
    if len(numbers) > _MAX_ITEMS and (types.is_integer(leaf) or types.is_floating(leaf)):
        sizes = ", ".join(str(size or "?") for size in (len(value), *shape[1:]))
        known = np.asarray(drop_nulls(numbers))
        spread = f" from {known.min():.6g} to {known.max():.6g}" if len(known) else ""
        return f"<{known.dtype}[{sizes}]{spread}>"
    items = [_summary(item) for item in value.values[:_MAX_ITEMS]]
    return items if len(value) <= _MAX_ITEMS else [*items, f"… ({len(value):,} items)"]
