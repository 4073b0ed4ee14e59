"""Seeded tables of any schema, whose floats are any bit pattern."""

from decimal import Decimal

import numpy as np
import pyarrow as pa
from hypothesis import strategies as st

_NUMBERS = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 float32 float64"
_LEAVES = [
    *map(pa.type_for_alias, f"{_NUMBERS} string binary null date32 duration[ns] timestamp[s] time64[us]".split()),
    *(pa.timestamp("us", "UTC"), pa.decimal128(20, 3), pa.decimal256(50, 0), pa.binary(3)),
]
_types = st.recursive(
    st.sampled_from(_LEAVES),
    lambda inner: st.one_of(
        st.builds(pa.list_, inner),
        st.builds(pa.list_, inner, st.integers(1, 3)),
        st.builds(pa.map_, st.just(pa.string()), inner),
        st.lists(inner, min_size=1, max_size=3).map(lambda kinds: pa.struct(zip("abc", kinds, strict=False))),
    ),
    max_leaves=4,
)
schemas = st.lists(_types, min_size=1, max_size=3).map(
    lambda kinds: pa.schema((f"c{n}", k) for n, k in enumerate(kinds))
)


def random_table(schema, rows, seed):
    random = np.random.default_rng(seed)
    return pa.table([_random_array(field.type, rows, random) for field in schema], schema=schema)


def _random_array(kind, rows, random):
    nulls = random.random(rows) < random.choice([0, 0, 0.2, 1])
    if pa.cpp_version_info.major < 26 and "fixed_size_list" in str(kind):  # which cannot read a null one
        nulls[:] = False
    mask = pa.array(nulls)
    if pa.types.is_null(kind):
        return pa.nulls(rows)
    if pa.types.is_struct(kind):
        return pa.StructArray.from_arrays(
            [_random_array(f.type, rows, random) for f in kind], fields=list(kind), mask=mask
        )
    if pa.types.is_fixed_size_list(kind):
        return pa.FixedSizeListArray.from_arrays(
            _random_array(kind.value_type, rows * kind.list_size, random), type=kind, mask=mask
        )
    if pa.types.is_nested(kind):
        offsets = np.cumsum([0, *random.integers(0, 4, rows) * ~nulls], dtype=np.int32)
        if pa.types.is_list(kind):
            return pa.ListArray.from_arrays(offsets, _random_array(kind.value_type, offsets[-1], random), mask=mask)
        keys = pa.array(map(str, range(offsets[-1])), pa.string())
        return pa.MapArray.from_arrays(offsets, keys, _random_array(kind.item_type, offsets[-1], random), mask=mask)
    if pa.types.is_floating(kind) or pa.types.is_integer(kind):
        return pa.array(np.frombuffer(random.bytes(rows * kind.byte_width), kind.to_pandas_dtype()), mask=nulls)
    makers = {
        pa.string(): lambda n: "é\0x"[: n % 4] * (n % 7),
        pa.binary(): lambda n: random.bytes(n % 9),
        pa.binary(3): lambda n: random.bytes(3),
        pa.bool_(): lambda n: n % 2 == 0,
    }
    make = Decimal if pa.types.is_decimal(kind) else makers.get(kind, int)
    return pa.array([make(n) for n in random.integers(0, 20_000, rows).tolist()], kind, mask=nulls)


def bits(table):
    """The rows as Python values, with each float as the integer that has its bits."""

    def as_integers(kind):
        if pa.types.is_struct(kind):
            return pa.struct([(field.name, as_integers(field.type)) for field in kind])
        if pa.types.is_map(kind):
            return pa.map_(kind.key_type, as_integers(kind.item_type))
        if pa.types.is_nested(kind):
            return pa.list_(as_integers(kind.value_type), getattr(kind, "list_size", -1))
        return pa.type_for_alias(f"uint{kind.bit_width}") if pa.types.is_floating(kind) else kind

    def values(array):
        _, data = array.__arrow_c_array__()
        return pa.Array._import_from_c_capsule(as_integers(array.type).__arrow_c_schema__(), data).to_pylist()

    return {name: [value for chunk in table[name].chunks for value in values(chunk)] for name in table.column_names}
