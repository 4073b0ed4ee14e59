"""Columns in the words of the `datasets` library, as a dataset card spells them.

A field carries a feature only where its type does not say it all, and then only the parts that say more: a struct's
feature may leave fields out, and a list's items may be `{}`. `card_features` fills in the rest from the type, so a
feature stays true when a struct gains a field.
"""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from shardmill.arrow.nesting import InnerPath, RowOf, map_at
from shardmill.arrow.schemas import FEATURE, is_any_list, tensor_parts
from shardmill.arrow.selecting import take_rows

Feature = dict[str, Any]
LabelNames = dict[InnerPath, list[str]]  # of each `ClassLabel` within a column

MEDIA = pa.struct([("bytes", pa.binary()), ("path", pa.string())])
MEDIA_KINDS = frozenset({"image", "audio", "video", "pdf", "nifti", "mesh", "bio_sequence", "bio_structure"})

# The dtypes that are stored as another: by shardmill, which keeps canonical types, or by Parquet, which lacks them.
_STORED_AS = {
    "large_string": "string",
    "string_view": "string",
    "large_binary": "binary",
    "binary_view": "binary",
    "date64": "date32",
    "time32[s]": "time32[ms]",
}


def with_feature(field: pa.Field, feature: object) -> pa.Field:
    """Return the field with this feature as its only metadata."""
    return field.with_metadata({FEATURE: json.dumps(feature)})


def feature_of(field: pa.Field) -> Any:
    """Return the feature that a field carries, or None."""
    return json.loads((field.metadata or {}).get(FEATURE, b"null"))


def label_feature(names: list[str]) -> Feature:
    """Return the feature that `datasets` reads as a `ClassLabel`."""
    return {"dtype": {"class_label": {"names": names}}}


def label_names(feature: Feature | None) -> LabelNames:
    """Return the names of the labels that a feature marks, at any depth."""
    found = {}
    for path, leaf in leaves(feature):
        kind, settings = kind_and_settings(leaf)
        if kind == "class_label":
            found[path] = [str(name) for name in settings["names"]]
    return found


def named_labels(numbers: pa.Array, names: Sequence[str]) -> pa.Array:
    """Return the name of each label, and null for a number that has none."""
    if not types.is_integer(numbers.type):
        return numbers
    return take_rows(pa.array(names, pa.string()), pc.index_in(numbers.cast(pa.int64()), pa.array(range(len(names)))))


def list_key(feature: Feature) -> str | None:
    """Return the key under which a list's feature has that of its items, or None if this is not a list."""
    return next((key for key in ("list", "large_list") if key in feature), None)


def struct_fields(feature: Feature) -> dict[str, Feature]:
    """Return the features of a struct's fields by name; none if this is not a struct."""
    entries = feature.get("struct", ())
    return {entry["name"]: {key: value for key, value in entry.items() if key != "name"} for entry in entries}


def kind_and_settings(feature: Feature) -> tuple[str, dict[str, Any]]:
    """Take apart a feature that is neither a list nor a struct, into such as "audio" and {"sampling_rate": 8000}."""
    dtype = feature.get("dtype", "")
    return (dtype, {}) if isinstance(dtype, str) else next(iter(dtype.items()))


def is_in_seconds(leaf: Feature) -> bool:
    """Whether this is a time or timestamp in seconds, which Parquet holds as milliseconds."""
    return kind_and_settings(leaf)[0].startswith(("time32[s", "timestamp[s"))


def leaves(feature: Feature | None, path: InnerPath = ()) -> Iterator[tuple[InnerPath, Feature]]:
    """Yield the features within this one that are neither lists nor structs, and where they are."""
    if not feature:
        return
    if key := list_key(feature):
        yield from leaves(feature[key], (*path, None))
    elif "struct" in feature:
        for name, inner in struct_fields(feature).items():
            yield from leaves(inner, (*path, name))
    else:
        yield path, feature


def map_marked(array: pa.Array, feature: Feature, convert: Callable[[Feature, pa.Array, RowOf], pa.Array]) -> pa.Array:
    """Return a column with the values that its feature marks converted, however deep in lists and structs they lie."""
    for path, leaf in leaves(feature):
        array = map_at(array, path, partial(convert, leaf))
    return array


def for_every_item(leaf: Feature, kind: pa.DataType) -> Feature:
    """Return the feature of a column whose values, within however many lists, are all `leaf`."""
    feature = leaf
    for size in reversed(tensor_parts(kind)[1]):
        feature = {"list": feature, "length": size or -1}
    return feature


def reduce_feature(feature: Feature | None, kind: pa.DataType) -> Feature | None:
    """Return the parts of a feature that fit a canonical type and say more than it does, or None if there are none."""
    if not feature:
        return None
    if list_key(feature):
        return _reduced_list(feature, kind) if is_any_list(kind) else None
    if "struct" in feature:
        return _reduced_struct(feature, kind) if types.is_struct(kind) else None
    is_changed_by_parquet = kind_and_settings(feature)[0] == "date64" or is_in_seconds(feature)
    says_more = is_changed_by_parquet or feature != complete_feature({}, kind)
    return feature if says_more and _leaf_fits(feature, kind) else None


def _reduced_list(feature: Feature, kind: pa.DataType) -> Feature | None:
    key = list_key(feature) or "list"
    items = reduce_feature(feature[key], kind.value_type)
    identity = {"id": feature["id"]} if "id" in feature else {}
    if key == "large_list" and not types.is_fixed_size_list(kind):
        return {"large_list": items or {}, **identity}
    if items or identity or _is_array(kind):
        return {"list": items or {}, "length": kind.list_size if types.is_fixed_size_list(kind) else -1, **identity}
    return None


def _reduced_struct(feature: Feature, kind: pa.StructType) -> Feature | None:
    given = struct_fields(feature)
    entries = []
    for field in kind:
        if inner := reduce_feature(given.get(field.name), field.type):
            entries.append({"name": field.name, **inner})
    return {"struct": entries} if entries else None


def _leaf_fits(feature: Feature, kind: pa.DataType) -> bool:
    """Whether `datasets` can read this type as this feature. A table may have changed since its features were saved."""
    name, settings = kind_and_settings(feature)
    field_names = {field.name for field in kind} if types.is_struct(kind) else set()
    if name == "class_label":
        return bool(types.is_integer(kind) or kind in (pa.string(), pa.null()))
    if name in MEDIA_KINDS:
        return bool(field_names & {"bytes", "path"}) or kind in (pa.string(), pa.binary(), pa.null())
    if name == "json":
        return bool(kind == pa.string())
    if name == "translation":
        return bool(field_names) and field_names == set(settings.get("languages", ()))
    if name == "translation_variable_languages":
        return field_names == {"language", "translation"}
    if re.fullmatch(r"array\d_d", name):
        leaf, shape = tensor_parts(kind)
        wanted = settings.get("shape", ())
        same_shape = len(shape) == len(wanted) and all(size in (None, wanted[axis]) for axis, size in enumerate(shape))
        return same_shape and _holds(leaf, settings.get("dtype", ""))
    return _holds(kind, name)


def _holds(kind: pa.DataType, dtype: str) -> bool:
    """Whether values of a `datasets` dtype are stored as this type."""
    stored = _STORED_AS.get(dtype) or dtype.replace("decimal256", "decimal128").replace("timestamp[s", "timestamp[ms")
    return _dtype(kind) in (dtype, stored)


def card_features(schema: pa.Schema) -> list[Feature]:
    """Return the features of all columns in full, as `datasets` reads them from a card."""
    return [{"name": field.name, **complete_feature(feature_of(field) or {}, field.type)} for field in schema]


def complete_feature(feature: Feature, kind: pa.DataType) -> Feature:
    """Return a feature in full. The type says whatever the feature leaves out."""
    if "dtype" in feature and _leaf_fits(feature, kind):
        return feature
    key = list_key(feature)
    if key and is_any_list(kind):
        return {**feature, key: complete_feature(feature[key], kind.value_type)}
    leaf, shape = tensor_parts(kind)
    if _is_array(kind):
        return {"dtype": {f"array{len(shape)}_d": {"shape": list(shape), "dtype": _dtype(leaf)}}}
    if shape:
        length = {} if shape[0] is None else {"length": shape[0]}
        return {"list": complete_feature({}, kind.value_type), **length}
    if types.is_map(kind):
        return {"list": complete_feature({}, pa.struct([kind.key_field, kind.item_field]))}
    if types.is_struct(kind):
        given = struct_fields(feature)
        return {
            "struct": [
                {"name": field.name, **complete_feature(given.get(field.name, {}), field.type)} for field in kind
            ]
        }
    return {"dtype": _dtype(kind)}


def _is_array(kind: pa.DataType) -> bool:
    """Whether to call this an ArrayND, which `datasets` iterates about a hundred times faster than nested lists."""
    leaf, shape = tensor_parts(kind)
    numeric = types.is_integer(leaf) or types.is_floating(leaf) or types.is_boolean(leaf)
    return bool(numeric) and 2 <= len(shape) <= 5 and None not in shape[1:]


def _dtype(kind: pa.DataType) -> str:
    if types.is_floating(kind):
        return f"float{kind.bit_width}"
    return str(kind).partition("[")[0] if types.is_date(kind) else str(kind)
