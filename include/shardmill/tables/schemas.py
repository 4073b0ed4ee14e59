"""Arrow schemas as shardmill stores them: their plain form, their union, and their words."""

import base64
import json
from collections.abc import Iterable
from functools import lru_cache

import pyarrow as pa
from pyarrow import types

from shardmill.errors import DataError
from shardmill.names import MAX_DEPTH

FEATURE = b"shardmill.feature"  # field metadata: the column's `datasets` feature, where its type does not say it all


def dump(schema: pa.Schema) -> str:
    return base64.b64encode(schema.serialize()).decode()


@lru_cache(maxsize=256)
def load(text: str) -> pa.Schema:
    return pa.ipc.read_schema(pa.py_buffer(base64.b64decode(text)))


def is_any_list(kind: pa.DataType) -> bool:
    return bool(types.is_list(kind) or types.is_fixed_size_list(kind) or types.is_large_list(kind))


def tensor_type(leaf: pa.DataType, shape: Iterable[int | None]) -> pa.DataType:
    """Nested lists, which every reader understands. A dimension of None varies from row to row."""
    for size in reversed(list(shape)):
        leaf = pa.list_(leaf, -1 if size is None else size)
    return leaf


def tensor_parts(kind: pa.DataType) -> tuple[pa.DataType, tuple[int | None, ...]]:
    """The inverse of `tensor_type`. A scalar has the shape ()."""
    shape = []
    while is_any_list(kind):
        shape.append(kind.list_size if types.is_fixed_size_list(kind) else None)
        kind = kind.value_type
    return kind, tuple(shape)


def plain_type(kind: pa.DataType, column: str, depth: int = 0) -> pa.DataType:
    """The type without what only concerns memory layout: offset widths, views, dictionaries and nullability."""
    if depth > MAX_DEPTH:
        raise DataError(f"column {quoted(column)} nests more than {MAX_DEPTH} deep. Flatten it, or store it as text.")

    def plain(inner: pa.DataType) -> pa.DataType:
        return plain_type(inner, column, depth + 1)

    if isinstance(kind, pa.BaseExtensionType):
        return plain(kind.storage_type)
    if types.is_dictionary(kind):
        return plain(kind.value_type)
    if types.is_large_string(kind) or types.is_string_view(kind):
        return pa.string()
    if types.is_large_binary(kind) or types.is_binary_view(kind):
        return pa.binary()
    if types.is_decimal(kind) and kind.precision <= 38:
        return pa.decimal128(kind.precision, kind.scale)
    if types.is_map(kind):
        return pa.map_(plain(kind.key_type), plain(kind.item_type))
    if types.is_struct(kind) and kind.num_fields:
        return pa.struct([(field.name, plain(field.type)) for field in kind])
    if types.is_fixed_size_list(kind) and kind.list_size:
        return pa.list_(plain(kind.value_type), kind.list_size)
    if types.is_list(kind) or types.is_large_list(kind):
        return pa.list_(plain(kind.value_type))
    if types.is_nested(kind) or types.is_interval(kind) or types.is_run_end_encoded(kind):
        raise DataError(
            f"column {quoted(column)} holds {kind}, which shardmill cannot store in Parquet. Convert it first."
        )
    return kind


def unified(schemas: Iterable[pa.Schema], where: str, grow: bool) -> pa.Schema:
    """One schema that holds the rows of all. Null types give way; only with `grow` may a column come or go."""
    result = None
    for schema in schemas:
        if result is None:
            result = schema
        elif not schema.equals(result, check_metadata=True):
            try:
                result = pa.schema(_unified_fields(list(result), list(schema), grow, ""))
            except DataError as error:
                raise DataError(f"{where}: {error}") from None
    return pa.schema([]) if result is None else result


def _unified_fields(old: list[pa.Field], new: list[pa.Field], grow: bool, prefix: str) -> list[pa.Field]:
    fields = {field.name: field for field in old}
    if not grow and (odd := fields.keys() ^ {field.name for field in new}):
        raise DataError(
            f"column {quoted(prefix + min(odd))} is {'missing' if min(odd) in fields else 'new'}. "
            "If that is meant, set `allow_new_columns`; rows without a column then read it as null."
        )
    for field in new:
        known, column = fields.get(field.name, field), prefix + field.name
        features = {(one.metadata or {}).get(FEATURE) for one in (known, field)} - {None}
        if len(features) > 1:
            raise DataError(f"column {quoted(column)} has other class labels or media settings than in earlier rows.")
        if (kind := _unified_type(known.type, field.type, grow, column)) is None:
            raise DataError(
                f"column {quoted(column)} is {describe(field.type)} here but {describe(known.type)} in earlier rows. "
                "Convert it, or declare its dtype and shape under `columns` (null for a first dimension that varies)."
            )
        fields[field.name] = pa.field(field.name, kind, metadata={FEATURE: features.pop()} if features else None)
    return list(fields.values())


def _unified_type(old: pa.DataType, new: pa.DataType, grow: bool, column: str) -> pa.DataType | None:
    if old == new or types.is_null(new):
        return old
    if types.is_null(old):
        return new
    if old.id != new.id:
        return None
    if types.is_struct(old):
        return pa.struct(_unified_fields(list(old), list(new), grow, f"{column}."))
    if types.is_map(old) and old.key_type == new.key_type:
        inner = _unified_type(old.item_type, new.item_type, grow, column)
        return None if inner is None else pa.map_(old.key_type, inner)
    if is_any_list(old) and (outer := tensor_parts(old)[1][:1]) == tensor_parts(new)[1][:1]:
        inner = _unified_type(old.value_type, new.value_type, grow, column)
        return None if inner is None else tensor_type(inner, outer)
    return None


def conformed(table: pa.Table, schema: pa.Schema) -> pa.Table:
    """The table with exactly the columns of `schema`; those that it lacks are null."""
    columns, present = [], set(table.column_names)
    for field in schema:
        column = table[field.name] if field.name in present else None
        if column is None or types.is_null(column.type):
            columns.append(pa.nulls(len(table), field.type))
        else:
            columns.append(column if column.type == field.type else column.cast(field.type))
    return pa.Table.from_arrays(columns, schema=schema) if columns else table.select([])


def describe(kind: pa.DataType) -> str:
    """A type as a spec would spell it, such as float32[125, 64]."""
    leaf, shape = tensor_parts(kind)
    name = f"float{leaf.bit_width}" if types.is_floating(leaf) else str(leaf)
    return name + describe_shape(shape) if shape else name


def describe_shape(shape: Iterable[int | None]) -> str:
    return json.dumps(list(shape))


def quoted(name: str) -> str:
    return json.dumps(name, ensure_ascii=False)
