"""Values that identify rows, as bytes that do not depend on the column's type."""

import pyarrow as pa
from pyarrow import types

from shardmill.arrow.values import is_bytes


def can_be_key(kind: pa.DataType) -> bool:
    return bool(_is_written_as_text(kind) or is_bytes(kind) or types.is_fixed_size_binary(kind))


def as_key_bytes(keys: pa.Array) -> pa.Array:
    """Return keys as the bytes of their text, so that 7 is the same key in any integer type and as "7"."""
    return (keys.cast(pa.string()) if _is_written_as_text(keys.type) else keys).cast(pa.binary())


def _is_written_as_text(kind: pa.DataType) -> bool:
    return bool(types.is_integer(kind) or types.is_date32(kind))
