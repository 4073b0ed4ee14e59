"""Columns in the words of the `datasets` library, as a dataset card spells them."""

import json
from typing import Any

import pyarrow as pa
from pyarrow import types

from shardmill.tables.schemas import FEATURE, tensor_parts

MEDIA = pa.struct([("bytes", pa.binary()), ("path", pa.string())])


def with_feature(field: pa.Field, feature: object) -> pa.Field:
    return field.with_metadata({FEATURE: json.dumps(feature)})


def feature_of(field: pa.Field) -> Any:
    return json.loads((field.metadata or {}).get(FEATURE, b"null"))


def card_features(fields: pa.Schema | pa.StructType) -> list[dict[str, Any]]:
    return [{"name": field.name, **(feature_of(field) or _feature(field.type))} for field in fields]


def _feature(kind: pa.DataType) -> dict[str, Any]:
    leaf, shape = tensor_parts(kind)
    numeric = types.is_integer(leaf) or types.is_floating(leaf) or types.is_boolean(leaf)
    if numeric and 2 <= len(shape) <= 5 and None not in shape[1:]:
        # `datasets` iterates an ArrayND about a hundred times faster than the same nested lists.
        return {"dtype": {f"array{len(shape)}_d": {"shape": list(shape), "dtype": _dtype(leaf)}}}
    if shape:
        return {"list": _feature(kind.value_type), **({} if shape[0] is None else {"length": shape[0]})}
    if types.is_map(kind):
        return {"list": {"struct": card_features(pa.struct([kind.key_field, kind.item_field]))}}
    if types.is_struct(kind):
        return {"struct": card_features(kind)}
    return {"dtype": _dtype(kind)}


def _dtype(kind: pa.DataType) -> str:
    if types.is_floating(kind):
        return f"float{kind.bit_width}"
    return str(kind).partition("[")[0] if types.is_date(kind) else str(kind)


def imported_feature(feature: Any) -> dict[str, Any] | None:
    """The card's form of a feature that `datasets` saved as JSON, if it says more than the Arrow type does."""
    kind = feature.get("_type") if isinstance(feature, dict) else None
    if kind == "ClassLabel":
        return {"dtype": {"class_label": {"names": feature["names"]}}}
    if kind in ("Image", "Audio"):
        settings = {key: feature[key] for key in ("mode", "sampling_rate") if feature.get(key)}
        return {"dtype": {kind.lower(): settings} if settings else kind.lower()}
    if kind in ("List", "LargeList", "Sequence") and (inner := imported_feature(feature["feature"])):
        return {"list": inner, "length": feature.get("length", -1)}
    return None
