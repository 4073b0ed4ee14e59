"""The zone in which a column's instants are stored. It only says how to show them, so changing it changes no value."""

import re

import pyarrow as pa
from pyarrow import types

from shardmill.arrow.nesting import child_fields, map_children
from shardmill.arrow.schemas import child_type

# Polars cannot read a fixed offset such as +05:30, and an offset lasts only until the clocks change.
_UTC_OR_OFFSET = re.compile(r"(?i)[-+]\d\d(:?\d\d)?|Z|(Etc/)?(UTC|UCT|Universal|Zulu|Greenwich|GMT([-+]?0)?)")


def in_stored_zones(array: pa.Array, earlier: pa.DataType | None) -> pa.Array:
    """Return a column with its zoned times in the zones that `earlier` rows have there, or else in their own."""
    kind = array.type
    if not _has_zone(kind):
        return array
    if not types.is_timestamp(kind):
        return map_children(array, lambda field, child: in_stored_zones(child, child_type(earlier, field.name)))
    own_zone = "UTC" if _UTC_OR_OFFSET.fullmatch(kind.tz) else kind.tz
    return array.cast(pa.timestamp(kind.unit, getattr(earlier, "tz", None) or own_zone))


def _has_zone(kind: pa.DataType) -> bool:
    return bool(getattr(kind, "tz", None)) or any(_has_zone(field.type) for field in child_fields(kind))


def check_zone_is_declared_alike(found: pa.DataType, declared: pa.DataType) -> None:
    """Arrow would take a time without a zone for UTC, and the reverse. Either may be hours off."""
    if not all(types.is_timestamp(kind) or types.is_date(kind) for kind in (found, declared)):
        return
    if _has_zone(found) != _has_zone(declared):
        raise ValueError(zone_advice(declared))


def zone_advice(kind: pa.DataType) -> str:
    """Say what to do about a time that has a zone where this type has none, or the reverse."""
    unit = getattr(kind, "unit", "us")
    if _has_zone(kind):
        return f"it has no zone, so its instant is unknown. Add one at the source, or declare `timestamp[{unit}]`"
    return f"it has a zone, which would be lost. Declare `timestamp[{unit}, tz=UTC]`, or remove it at the source"


def is_other_zoning(text: str, kind: pa.DataType) -> bool:
    """Whether some text is a time that only its zone, or its lack of one, keeps from being of this type."""
    if not types.is_timestamp(kind):
        return False
    try:
        pa.scalar(text.strip()).cast(pa.timestamp(kind.unit, None if kind.tz else "UTC"))
    except pa.ArrowInvalid:
        return False
    return True
