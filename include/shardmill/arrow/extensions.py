"""Arrow extension types, whether their library has registered them or they are only a field's metadata."""

import json
from typing import Any

import numpy as np
import pyarrow as pa

from shardmill.arrow.schemas import quoted
from shardmill.arrow.selecting import take_rows
from shardmill.arrow.values import list_slots, nested, null_mask
from shardmill.errors import DataError


def extension_name(field: pa.Field) -> str:
    """Return the name of the field's extension type, or "" if it has none."""
    if isinstance(field.type, pa.BaseExtensionType):
        return str(field.type.extension_name)
    return str((field.metadata or {}).get(b"ARROW:extension:name", b"").decode(errors="replace"))


def extension_settings(field: pa.Field) -> Any:
    """Return the parameters of an extension type that keeps them as JSON."""
    if isinstance(field.type, pa.ExtensionType):
        return json.loads(field.type.__arrow_ext_serialize__())
    return json.loads((field.metadata or {}).get(b"ARROW:extension:metadata", b"{}"))


def tensor_rows(column: str, kind: pa.FixedShapeTensorType, storage: pa.Array) -> pa.Array:
    """Return the flat rows of Arrow's tensor type as nested lists of their logical shape."""
    shape = list(kind.shape) or [1]
    values = list_slots(storage)
    axes = list(kind.permutation or ())
    if axes != sorted(axes):
        if np.argsort(axes).tolist() != axes:
            # pyarrow's `from_numpy_ndarray` writes the inverse of the permutation that Arrow's specification asks for.
            raise DataError(
                f"column {quoted(column)} is a tensor with the permutation {axes}, which Arrow libraries read in two "
                "ways. Make it contiguous first, with `numpy.ascontiguousarray`."
            )
        places = np.arange(len(values)).reshape(len(storage), *shape)
        values = take_rows(values, places.transpose(0, *(axis + 1 for axis in axes)).ravel())
        shape = [shape[axis] for axis in axes]
    return pa.FixedSizeListArray.from_arrays(nested(values, shape[1:]), shape[0], mask=null_mask(storage))
