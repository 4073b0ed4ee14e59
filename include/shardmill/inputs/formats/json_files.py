"""JSON Lines and JSON arrays. Text stays text and integers stay exact, which Arrow's own inference does not promise."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from decimal import Decimal
from functools import partial
from itertools import accumulate, chain
from types import NoneType
from typing import Any, BinaryIO

import pyarrow as pa

from shardmill.arrow.schemas import conform, describe, quoted, tensor_parts
from shardmill.arrow.shapes import REFUSALS, arrow_type, first_refused
from shardmill.arrow.values import as_array
from shardmill.errors import DataError
from shardmill.inputs.formats.base import Inference, KnownType, UntypedFormat, check_columns, rows_per_table
from shardmill.inputs.formats.exact_types import in_type, misfit_error
from shardmill.inputs.formats.json_rows import JsonFile, JsonRows, as_json, exact_number, table_sized
from shardmill.inputs.formats.lines import Block, join_blocks
from shardmill.names import MAX_DEPTH
from shardmill.parquet.decoding import count_leaves
from shardmill.runtime.threads import map_blocks
from shardmill.spec import Column, ReadOptions

_MAX_FIELDS = 10_000
_LEARNED_BYTES = 128_000  # parsed by Python at a time, where Arrow has met something new
_SCALARS = {bool: pa.bool_(), int: pa.int64(), float: pa.float64(), str: pa.string()}
_NUMBERS = {int, float, Decimal}
_INTEGERS = {pa.int64(), pa.uint64()}
# In place of a type, these mark a field whose values must reach their type as Python objects.
_AS_WRITTEN = pa.decimal128(1)  # it is to be text or decimal and has numbers, which floats may round
_AS_OBJECTS = pa.decimal128(2)  # it is declared, and has objects, or values that no one type holds
_MARKS = {_AS_WRITTEN, _AS_OBJECTS}


class JsonFormat(UntypedFormat):
    """A JSON object for each row, one to a line or all in one array."""

    def inference(self) -> "_JsonInference":
        return _JsonInference(self.options, self.columns, self.type_in_dataset)

    def read(self, stream: BinaryIO, name: str, schema: pa.Schema | None) -> Iterator[pa.Table | dict[str, Any]]:
        file = JsonFile(stream, name, self.options)
        blocks = (fragment for block in file.blocks() for fragment in table_sized(block, schema))
        if not self.can_convert(schema):
            yield from map(partial(self._by_python, file, schema), blocks)
            return

        def by_arrow(block: Block) -> tuple[Block, pa.Table | None]:
            table = file.table(block, schema)
            try:
                return block, None if table is None else self._in_wanted_types(table)
            except REFUSALS:  # Python will say on which line
                return block, None

        for block, table in map_blocks(by_arrow, blocks):
            yield self._by_python(file, schema, block) if table is None else table

    def can_convert(self, schema: pa.Schema) -> bool:
        return _has_only_types(schema) and all(self._stored_type(field) == field.type for field in schema)

    def convert(self, parsed: pa.Table, schema: pa.Schema) -> pa.Table:
        if self.columns:  # a declared field goes to its dtype from the type that it was parsed in
            typed_fields = (field for field in parsed.schema if field.type != pa.null())
            own_types = {field.name: field.type for field in typed_fields if self.declares(field.name)}
            schema = pa.schema((field.name, own_types.get(field.name, field.type)) for field in schema)
        return self._in_wanted_types(conform(parsed, schema))

    def stored_schema(self, schema: pa.Schema) -> pa.Schema:
        return pa.schema(
            (field.name, in_type(pa.nulls(0, self._stored_type(field)), self._wanted_type(field)).type)
            for field in super().stored_schema(schema)
        )

    def _wanted_type(self, field: pa.Field) -> pa.DataType | None:
        """Return the type into which a field's values go here, where the line of one that does not fit is known."""
        declared = self._declared(field.name)
        if declared is None:
            return self.type_in_dataset(field.name)
        is_time = field.type == pa.string() and str(declared.dtype).startswith("timestamp") and not declared.shape
        return arrow_type(str(declared.dtype)) if is_time else None

    def _in_wanted_types(self, table: pa.Table) -> pa.Table:
        wanted = [self._wanted_type(field) for field in table.schema]
        if all(kind in (None, own) for kind, own in zip(wanted, table.schema.types, strict=True)):
            return table
        columns = [in_type(as_array(column), kind) for column, kind in zip(table.columns, wanted, strict=True)]
        return pa.Table.from_arrays(columns, table.column_names)

    def _declared(self, name: str) -> Column | None:
        column = self.columns.get(name)
        return column if column and column.dtype else None

    def _stored_type(self, field: pa.Field) -> pa.DataType:
        return pa.string() if field.type == _AS_WRITTEN else _storable(field.type, self.type_in_dataset(field.name))

    def _by_python(self, file: JsonFile, schema: pa.Schema, block: Block) -> dict[str, Any]:
        is_exact = _AS_WRITTEN in schema.types
        rows, numbers = file.rows(block, keeps_digits=is_exact)
        batch = {}
        for field in schema:
            values = [row.get(field.name) for row in rows]
            as_written = field.type == _AS_WRITTEN
            if is_exact and not as_written:
                values = _each_leaf(values, lambda leaf: exact_number(str(leaf)) if isinstance(leaf, Decimal) else leaf)
            declared = self._declared(field.name)
            has_values = field.type in _MARKS or values.count(None) < len(values)
            if declared and has_values and self._wanted_type(field) is None:
                batch[field.name] = _for_declared(values, declared, as_written)
            else:
                batch[field.name] = self._array(field, values, lambda row: file.where(numbers[row]))
        return batch

    def _array(self, field: pa.Field, values: list[Any], where: Callable[[int], str]) -> pa.Array:
        stored_type, wanted = self._stored_type(field), self._wanted_type(field)
        if field.type == _AS_WRITTEN:
            storable = [_text(value) if type(value) in _NUMBERS else value for value in values]
        elif stored_type != field.type:
            storable = [_with_empty_objects_as_text(value, stored_type) for value in values]
        else:
            storable = values
        try:
            array = pa.array(storable, stored_type)
        except REFUSALS as error:
            row = first_refused(storable, partial(pa.array, type=stored_type))
            raise _refusal(where(row), field.name, values[row], error) from None
        try:
            return in_type(array, wanted)
        except REFUSALS:
            row = first_refused(array, partial(in_type, kind=wanted))
            raise misfit_error(where(row), field.name, wanted, values[row], not self.declares(field.name)) from None


class _JsonInference(Inference):
    """Arrow parses with the types known so far, and refuses anything new. Python then learns from that."""

    def __init__(self, options: ReadOptions, columns: Mapping[str, Column], type_in_dataset: KnownType) -> None:
        self._options = options
        self._type_in_dataset = type_in_dataset
        self._declared = {name: column.dtype for name, column in columns.items() if column.dtype}
        self._schema = pa.schema([])

    def add(self, stream: BinaryIO, name: str) -> Iterator[pa.Table | None]:
        file = JsonFile(stream, name, self._options)
        blocks = ((fragment, self._schema) for block in file.blocks() for fragment in table_sized(block, self._schema))
        for block, table in map_blocks(lambda pair: (pair[0], _by_arrow(file, *pair)), blocks):
            if table is None:
                for fragment in block.fragments(_LEARNED_BYTES):
                    yield from self._learned(file, fragment)
            else:
                yield table

    def add_together(self, files: Iterable[tuple[BinaryIO, str]]) -> list[pa.Table] | None:
        """Arrow takes as long to start as to parse 30 kB. Files whose lines fit the known types go in one block."""
        blocks = []
        for stream, name in files if _has_only_types(self._schema) else ():
            file = JsonFile(stream, name, self._options)
            own = list(file.blocks())
            if len(own) != 1 or not (own[0].data.startswith(b"{") and own[0].data.rstrip(b"\r\n").endswith(b"}")):
                return None
            blocks.append(own[0] if own[0].data.endswith(b"\n") else replace(own[0], data=own[0].data + b"\n"))
        counts = [block.line_count for block in blocks]
        if not 0 < sum(counts) <= rows_per_table(self._schema):
            return None
        table = file.table(join_blocks(blocks), self._schema)
        if table is None or len(table) != sum(counts):
            return None
        (batch,) = table.combine_chunks().to_batches()
        slices = map(batch.slice, accumulate(counts, initial=0), counts)
        return [pa.Table.from_batches([pa.concat_batches([rows])]) for rows in slices]  # each with its own memory

    def schema(self) -> pa.Schema:
        return self._schema

    def _learned(self, file: JsonFile, whole: Block) -> Iterator[pa.Table | None]:
        for block in table_sized(whole, self._schema):
            table = _by_arrow(file, block, self._schema)
            yield self._table_of(self._learn(file, block)) if table is None else table

    def _learn(self, file: JsonFile, block: Block) -> JsonRows:
        """Widen the types to hold a block's rows, and return those."""
        rows, numbers = file.rows(block)
        kinds = dict(zip(self._schema.names, self._schema.types, strict=True))
        keys = _keys(rows)
        check_columns(len(kinds.keys() | keys))
        for key in keys:
            known = kinds.get(key, pa.null())
            values = [row.get(key) for row in rows]
            if key in self._declared:
                kinds[key] = _declared_type(known, values, self._declared[key])
                continue
            if known == _AS_WRITTEN or (
                _keeps_digits(self._type_in_dataset(key)) and _NUMBERS & set(map(type, values))
            ):
                kinds[key] = _AS_WRITTEN
                continue
            try:
                kinds[key] = _widened(known, values)
            except REFUSALS as error:
                row = first_refused(values, partial(_widened, known))
                raise _refusal(file.where(numbers[row]), key, values[row], error) from None
        self._schema = pa.schema(kinds.items())
        check_columns(count_leaves(self._schema))
        return rows

    def _table_of(self, rows: JsonRows) -> pa.Table | None:
        if len(rows) > rows_per_table(self._schema) or not _has_only_types(self._schema):
            return None
        try:
            return pa.Table.from_pylist(rows, self._schema)
        except REFUSALS:  # `read` will say where
            return None


def _keeps_digits(kind: pa.DataType | None) -> bool:
    return kind is not None and bool(pa.types.is_string(kind) or pa.types.is_decimal(kind))


def _has_only_types(schema: pa.Schema) -> bool:
    return len(schema) > 0 and _MARKS.isdisjoint(schema.types)


def _by_arrow(file: JsonFile, block: Block, schema: pa.Schema) -> pa.Table | None:
    return file.table(block, schema) if _has_only_types(schema) else None


def _declared_type(known: pa.DataType, values: list[Any], dtype: str) -> pa.DataType:
    """Return the type in which a declared field can be parsed, or one of `_MARKS`."""
    if dtype.startswith(("string", "decimal")) and set(map(type, values)) - {str, NoneType}:
        return _AS_WRITTEN
    if known in _MARKS:
        return known
    try:
        kind = _widened(known, values)
    except REFUSALS:
        return _AS_OBJECTS
    return _AS_OBJECTS if pa.types.is_struct(tensor_parts(kind)[0]) else kind


def _storable(kind: pa.DataType, known: pa.DataType | None) -> pa.DataType:
    """Parquet has no object without fields. Where all are `{}`, they take the dataset's fields, or else are text."""
    if pa.types.is_list(kind):
        known_item = known.value_type if isinstance(known, pa.ListType) else None
        return pa.list_(_storable(kind.value_type, known_item))
    if not pa.types.is_struct(kind):
        return kind
    known_fields = {field.name: field.type for field in known} if isinstance(known, pa.StructType) else {}
    if not kind.num_fields:
        return known if known_fields else pa.string()
    return pa.struct((field.name, _storable(field.type, known_fields.get(field.name))) for field in kind)


def _with_empty_objects_as_text(value: Any, kind: pa.DataType) -> Any:
    if isinstance(value, list):
        return [_with_empty_objects_as_text(item, kind.value_type) for item in value]
    if not isinstance(value, dict):
        return value
    if kind == pa.string():
        return "{}"
    return {key: _with_empty_objects_as_text(item, kind.field(key).type) for key, item in value.items()}


def _refusal(where: str, key: str, value: Any, error: Exception) -> DataError:
    if isinstance(error, UnicodeEncodeError):
        return DataError(f"{where}: field {quoted(key)} {_half_a_pair(error)}")
    return DataError(
        f"{where}: field {quoted(key)} is {as_json(value):.80}: {error}. Correct it, or declare the field's dtype "
        "under `columns`; as `string` it takes any value."
    )


def _half_a_pair(error: UnicodeEncodeError) -> str:
    return (
        f"holds \\u{ord(error.object[error.start]):04x}, half of a surrogate pair, which UTF-8 cannot store. "
        "Remove it, or restore the other half."
    )


def _for_declared(values: list[Any], declared: Column, as_written: bool) -> list[Any]:
    """Values of mixed kinds become their JSON text, which the declared dtype then keeps or parses."""
    mixed = {str} < set(map(type, values)) - {NoneType}
    if declared.shape is None and (declared.dtype == "string" or mixed):
        return list(map(_text, values))
    return _each_leaf(values, _text) if as_written else values


def _text(value: Any) -> str | None:
    return value if isinstance(value, str | None) else as_json(value)


def _each_leaf(value: Any, convert: Callable[[Any], Any]) -> Any:
    if isinstance(value, list):
        return [_each_leaf(item, convert) for item in value]
    if isinstance(value, dict):
        return {key: _each_leaf(item, convert) for key, item in value.items()}
    return convert(value)


def _keys(objects: JsonRows) -> list[str]:
    keys = list(dict.fromkeys(chain.from_iterable(objects)))
    try:
        "".join(keys).encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"a key {_half_a_pair(error)}") from None
    return keys


def _widened(known: pa.DataType, values: list[Any], depth: int = 0) -> pa.DataType:
    """The type that holds both `known` and `values`, worked out a level at a time."""
    kinds = set(map(type, values)) - {NoneType}
    if not kinds:
        return known
    if depth > MAX_DEPTH:
        raise ValueError(f"it nests more than {MAX_DEPTH} deep")
    if Decimal in kinds:
        raise ValueError("float64 would round that number, or make it infinite")
    unknown, present = pa.types.is_null(known), [value for value in values if value is not None]
    if kinds == {list} and (unknown or pa.types.is_list(known)):
        return pa.list_(_widened(known if unknown else known.value_type, list(chain.from_iterable(present)), depth + 1))
    if kinds == {dict} and (unknown or pa.types.is_struct(known)):
        fields = {} if unknown else {field.name: field.type for field in known}
        if len(fields.keys() | (keys := _keys(present))) > _MAX_FIELDS:
            raise ValueError(f"its objects have more than {_MAX_FIELDS:,} different keys")
        for key in keys:
            fields[key] = _widened(fields.get(key, pa.null()), [value.get(key) for value in present], depth + 1)
        return pa.struct(fields.items())
    found = {_SCALARS.get(kind) for kind in kinds} | (set() if unknown else {known})
    if found <= _INTEGERS:
        is_unsigned = pa.uint64() in found or max(present) >= 2**63
        if not (0 if is_unsigned else -(2**63)) <= min(present) <= max(present) < 2**64:
            raise ValueError("it does not fit 64 bits, as int64 or as uint64, together with the other rows")
        return pa.uint64() if is_unsigned else pa.int64()
    if found - _INTEGERS == {pa.float64()}:
        return pa.float64()
    if len(found) > 1 or None in found:
        before = _SCALARS.get(type(present[0])) if unknown else known
        described = f"a {type(present[0]).__name__}" if before is None else describe(before)
        raise TypeError(f"earlier rows have {described} there")
    return found.pop()
