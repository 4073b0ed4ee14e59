"""Arrow schemas as shardmill stores them: their canonical form, their union, and how messages describe them."""

import base64
import json
from collections.abc import Iterable
from functools import lru_cache

import pyarrow as pa
from pyarrow import types

from shardmill.errors import DataError
from shardmill.names import MAX_DEPTH

DTYPE = b"shardmill.dtype"  # field metadata: a dtype that Parquet lacks, which every value of the column came in
FEATURE = b"shardmill.feature"  # field metadata: the column's `datasets` feature, where its type does not say it all


def dump(schema: pa.Schema) -> str:
    """Return a schema as the text that is stored in a dataset's metadata."""
    return base64.b64encode(schema.serialize()).decode()


@lru_cache(maxsize=256)
def load(text: str) -> pa.Schema:
    """Return the schema that `dump` turned into this text."""
    return pa.ipc.read_schema(pa.py_buffer(base64.b64decode(text)))


def is_any_list(kind: pa.DataType) -> bool:
    """Whether this is a list, a large list or a list of fixed size. A map is not."""
    return bool(types.is_list(kind) or types.is_fixed_size_list(kind) or types.is_large_list(kind))


def is_list_view(kind: pa.DataType) -> bool:
    """Whether this is a list whose rows may lie in any order, and overlap."""
    return bool(types.is_list_view(kind) or types.is_large_list_view(kind))


def column_type(schema: pa.Schema | None, name: str) -> pa.DataType | None:
    """Return the type of a column, if there is such a column."""
    return None if schema is None or schema.get_field_index(name) < 0 else schema.field(name).type


def dotted_names(fields: Iterable[pa.Field], prefix: str = "") -> list[str]:
    """Return the names of the columns, each followed by those of its fields if it is a struct, as in meta.author."""
    names = []
    for field in fields:
        name = prefix + field.name
        names += [name, *(dotted_names(field.type, f"{name}.") if types.is_struct(field.type) else ())]
    return names


def child_type(kind: pa.DataType | None, name: str) -> pa.DataType | None:
    """Return the type of a struct's field, of a list's items, or of a map's "key" or "value", if there are such."""
    if kind is None:
        return None
    if types.is_struct(kind):
        return None if kind.get_field_index(name) < 0 else kind.field(name).type
    if types.is_map(kind):
        return kind.key_type if name == "key" else kind.item_type
    return kind.value_type if is_any_list(kind) else None


def tensor_type(leaf: pa.DataType, shape: Iterable[int | None]) -> pa.DataType:
    """Return a tensor's type as nested lists, which every reader understands. A dimension of None varies by row."""
    kind = leaf
    for size in reversed(list(shape)):
        kind = pa.list_(kind) if size is None else pa.list_(kind, size)
    return kind


def tensor_parts(kind: pa.DataType) -> tuple[pa.DataType, tuple[int | None, ...]]:
    """Return the leaf type and the shape, as the inverse of `tensor_type`. A scalar has the shape ()."""
    shape = []
    while is_any_list(kind):
        shape.append(_list_size(kind))
        kind = kind.value_type
    return kind, tuple(shape)


def _list_size(kind: pa.DataType) -> int | None:
    """Return the length of a list type, or None if it varies."""
    return int(kind.list_size) if types.is_fixed_size_list(kind) else None


def canonical_type(kind: pa.DataType, column: str, depth: int = 0) -> pa.DataType:
    """Return the type without what only concerns memory: offset widths, views, encodings and nullability."""
    if depth > MAX_DEPTH:
        raise DataError(f"column {quoted(column)} nests more than {MAX_DEPTH} deep. Flatten it, or store it as text.")

    def canonical(inner: pa.DataType) -> pa.DataType:
        return canonical_type(inner, column, depth + 1)

    if isinstance(kind, pa.BaseExtensionType):
        return canonical(kind.storage_type)
    if types.is_dictionary(kind) or types.is_run_end_encoded(kind):
        return canonical(kind.value_type)
    if types.is_large_string(kind) or types.is_string_view(kind):
        return pa.string()
    if types.is_large_binary(kind) or types.is_binary_view(kind):
        return pa.binary()
    if types.is_decimal(kind):
        return _canonical_decimal(kind, column)
    if types.is_map(kind):
        return pa.map_(canonical(kind.key_type), canonical(kind.item_type))
    if types.is_struct(kind) and kind.num_fields:
        if len({field.name for field in kind}) < kind.num_fields:
            raise DataError(f"column {quoted(column)} holds {kind}, in which a name appears twice. Rename one.")
        return pa.struct([(field.name, canonical(field.type)) for field in kind])
    if types.is_fixed_size_list(kind) and kind.list_size:
        return pa.list_(canonical(kind.value_type), kind.list_size)
    if types.is_list(kind) or types.is_large_list(kind) or is_list_view(kind):
        return pa.list_(canonical(kind.value_type))
    if types.is_nested(kind) or types.is_interval(kind):
        raise DataError(
            f"column {quoted(column)} holds {kind}, which shardmill cannot store in Parquet. {_advice_for(kind)}"
        )
    return kind


def _canonical_decimal(kind: pa.DataType, column: str) -> pa.DataType:
    """Parquet wants a scale between zero and the precision."""
    scale = max(kind.scale, 0)
    precision = max(kind.precision - kind.scale, 0) + scale
    if precision > 76:
        raise DataError(f"column {quoted(column)} holds {kind}, which needs over 76 digits. Convert it to text.")
    return pa.decimal128(precision, scale) if precision <= 38 else pa.decimal256(precision, scale)


def _advice_for(kind: pa.DataType) -> str:
    if types.is_union(kind):
        return "Convert it to a struct with a field for each member."
    if types.is_interval(kind):
        return "Convert it to a duration, or to a struct of months, days and nanoseconds."
    return "It holds no values: drop it, or convert it to text."


def with_dtype_of(source: pa.Field, field: pa.Field) -> pa.Field:
    """Return `field` with the mark, if `source` has one, of a dtype that Parquet lacks and another stands in for."""
    dtype = (source.metadata or {}).get(DTYPE)
    return field.with_metadata({**(field.metadata or {}), DTYPE: dtype}) if dtype else field


def unify(schemas: Iterable[pa.Schema], where: str, grow: bool) -> pa.Schema:
    """Return one schema that holds the rows of all, or raise a `DataError` that starts with `where`.

    A null type gives way to any other. Only with `grow` may a column be in some schemas and not in others.
    """
    union = None
    for schema in schemas:
        if union is None:
            union = schema
        elif not schema.equals(union, check_metadata=True):
            try:
                union = pa.schema(_unified_fields(list(union), list(schema), grow, prefix=""))
            except DataError as error:
                raise DataError(f"{where}: {error.finding}", error.advice) from None
    return pa.schema([]) if union is None else union


def can_unify(schemas: Iterable[pa.Schema]) -> bool:
    """Whether the columns that these schemas share have the same types."""
    try:
        unify(schemas, "", grow=True)
    except DataError:
        return False
    return True


def _unified_fields(old: list[pa.Field], new: list[pa.Field], grow: bool, prefix: str) -> list[pa.Field]:
    """Unify the columns of two schemas, or the fields of two structs. `prefix` goes before a name in a message."""
    fields = {field.name: field for field in old}
    unshared_names = fields.keys() ^ {field.name for field in new}
    if unshared_names and not grow:
        name = min(unshared_names)
        change = "missing" if name in fields else "new"
        raise DataError(
            f"column {quoted(prefix + name)} is {change}. "
            "If that is meant, set `allow_new_columns`; rows without a column then read it as null."
        )
    for field in new:
        earlier = fields.get(field.name, field)
        fields[field.name] = _unified_field(earlier, field, grow, column=prefix + field.name)
    return list(fields.values())


def _unified_field(old: pa.Field, new: pa.Field, grow: bool, column: str) -> pa.Field:
    features = {(field.metadata or {}).get(FEATURE) for field in (old, new)}
    features.discard(None)
    if len(features) > 1:
        raise DataError(f"column {quoted(column)} has other class labels or media settings than in earlier rows.")
    kind = _unified_type(old.type, new.type, grow, column)
    if kind is None:
        raise DataError(
            f"column {quoted(column)} is {describe(new.type)} here but {describe(old.type)} in earlier rows.",
            "Convert it, or declare its dtype and shape under `columns` (null for a first dimension that varies). "
            "To change the type of the earlier rows, use `shardmill alter --column`.",
        )
    metadata = {FEATURE: features.pop()} if features else {}
    if dtype := _shared_dtype(old, new):
        metadata[DTYPE] = dtype
    return pa.field(new.name, kind, metadata=metadata or None)


def _shared_dtype(old: pa.Field, new: pa.Field) -> bytes | None:
    """Return the `DTYPE` mark that is true of the values of both. A field of nothing but nulls has no say."""
    with_values = [field for field in (old, new) if not types.is_null(tensor_parts(field.type)[0])]
    dtypes: set[bytes | None] = {(field.metadata or {}).get(DTYPE) for field in with_values}
    return dtypes.pop() if len(dtypes) == 1 else None


def _unified_type(old: pa.DataType, new: pa.DataType, grow: bool, column: str) -> pa.DataType | None:
    """Return the type that holds the values of both, or None if there is none."""
    if old == new or types.is_null(new):
        return old
    if types.is_null(old):
        return new
    if old.id != new.id:
        return None
    if types.is_struct(old):
        return pa.struct(_unified_fields(list(old), list(new), grow, prefix=f"{column}."))
    if types.is_map(old) and old.key_type == new.key_type:
        item_type = _unified_type(old.item_type, new.item_type, grow, column)
        return None if item_type is None else pa.map_(old.key_type, item_type)
    if is_any_list(old) and _list_size(old) == _list_size(new):
        item_type = _unified_type(old.value_type, new.value_type, grow, column)
        return None if item_type is None else tensor_type(item_type, [_list_size(old)])
    return None


def conform(table: pa.Table, schema: pa.Schema) -> pa.Table:
    """Return the table with exactly the columns of `schema`; those that it lacks are null."""
    if len(schema) == 0:
        return table.select([])  # which keeps the number of rows
    if table.schema.equals(schema, check_metadata=True):
        return table
    present = set(table.column_names)
    columns = []
    for field in schema:
        column = table[field.name] if field.name in present else None
        if column is None or types.is_null(column.type):
            column = pa.nulls(len(table), field.type)
        elif column.type != field.type:
            column = column.cast(field.type)
        columns.append(column)
    return pa.Table.from_arrays(columns, schema=schema)


def describe(kind: pa.DataType) -> str:
    """Spell a type as a spec would, such as float32[125, 64]."""
    leaf, shape = tensor_parts(kind)
    name = f"float{leaf.bit_width}" if types.is_floating(leaf) else str(leaf)
    return name + describe_shape(shape) if shape else name


def describe_shape(shape: Iterable[int | None]) -> str:
    """Spell a shape as a spec would, such as [null, 64]."""
    return json.dumps(list(shape))


def quoted(name: str) -> str:
    """Put a name or a value in quotes for a message, with control characters escaped."""
    return json.dumps(name, ensure_ascii=False)
