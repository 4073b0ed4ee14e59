"""Tables in which every cell is a function of its row's id, so that a value in the wrong row shows."""

import sys
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from zlib import crc32

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import types

import shardmill.pipeline.push
import shardmill.reader.dataset  # noqa: F401 (`small_cuts` looks in the modules that are loaded)
from shardmill.arrow.schemas import tensor_type

MATRIX = tensor_type(pa.float32(), [3, 2])
KINDS = {
    "number": pa.float64(),
    "flag": pa.bool_(),
    "text": pa.string(),
    "rank_1": tensor_type(pa.int16(), [5]),
    "rank_2": MATRIX,
    "rank_3": tensor_type(pa.uint8(), [2, 3, 2]),
    "rank_4": tensor_type(pa.int64(), [2, 1, 2, 2]),
    "flags": tensor_type(pa.bool_(), [3, 3]),
    "ragged": tensor_type(pa.int32(), [None]),
    "ragged_matrices": pa.list_(MATRIX),
    "texts": pa.list_(pa.string()),
    "struct": pa.struct([("x", MATRIX), ("name", pa.string())]),
    "structs": pa.list_(pa.struct([("x", MATRIX), ("ids", pa.list_(pa.int64()))])),
    "map": pa.map_(pa.string(), MATRIX),
}
# Every size at which shardmill cuts rows: into pieces, row groups, pages, and steps of hashing or decoding.
_SMALL_CUTS = {
    "SLICE_BYTES": 9_000,
    "_SLICE_ROWS": 70,
    "_BATCH_BYTES": 5_000,
    "_MEASURED_ROWS": 50,
    "GROUP_BYTES": 6_000,
    "_COPY_BYTES": 20_000,
    "_GATHERED_BYTES": 1_000,
    "_BAND_BYTES": 1_500,
    "PAGE_VALUES": 64,
    "_PAGE_ROWS": 16,
    "_WRITE_BATCH_VALUES": 16,
    "_EXTRA_SHARE": 10,
    "_WORTH_PAGING": 1,
    "_STEP_BYTES": 2_500,
    "_STEP_BYTES_A_COLUMN": 1,
    "_STEP_ROWS": 33,
    "_STEP_VALUES": 200,
    "_STEP_WORDS": 16,
    "_DECODE_BYTES": 1_000,
}


@contextmanager
def small_cuts(**more):
    """Make a few hundred rows cross every boundary that otherwise takes gigabytes."""
    for entry in "shardmill.pipeline.push", "shardmill.reader.dataset":  # which import the modules that have the sizes
        import_module(entry)
    modules = [module for name, module in sys.modules.items() if name.startswith("shardmill.")]
    with pytest.MonkeyPatch.context() as patch:
        for name, size in (_SMALL_CUTS | more).items():
            owners = [module for module in modules if name in vars(module)]
            assert owners, f"no module has {name}"
            for module in owners:
                patch.setattr(module, name, size)
        yield


@cache
def cell(column, row_id):
    """A column is named after its kind, with `_nulls` added if it has nulls, which it then has at every depth."""
    return _value(KINDS[column.removesuffix("_nulls")], f"{column}/{row_id}", column.endswith("_nulls"))


def _value(kind, place, has_nulls):
    number = crc32(place.encode())
    can_be_null = pa.cpp_version_info.major >= 26 or "fixed_size_list" not in str(kind)  # 25 cannot read a null tensor
    if has_nulls and can_be_null and number % 7 == 0:
        return None
    if types.is_struct(kind):
        return {field.name: _value(field.type, f"{place}/{field.name}", has_nulls) for field in kind}
    if types.is_map(kind):
        return [(f"k{item}", _value(kind.item_type, f"{place}/{item}", has_nulls)) for item in range(number % 3)]
    if types.is_nested(kind):
        length = getattr(kind, "list_size", number % 4)
        return [_value(kind.value_type, f"{place}/{item}", has_nulls) for item in range(length)]
    if types.is_string(kind):
        return place * (number % 3)
    if types.is_boolean(kind):
        return number % 2 == 0
    if types.is_floating(kind):
        return (number % 2**20 - 2**19) / 4
    return number * (2**31 - 1) % 2 ** (kind.bit_width - 1)


def id_table(columns, ids):
    arrays = {name: pa.array([cell(name, id_) for id_ in ids], KINDS[name.removesuffix("_nulls")]) for name in columns}
    return pa.table({"id": pa.array(ids, pa.int64()), **arrays})


def checked_ids(rows, columns):
    """Return the ids of an Arrow table, a DataFrame or a training batch, after comparing each of its cells."""
    ids = _python(rows["id"])
    is_batch = isinstance(rows, dict)
    for name in columns:
        kind = KINDS[name.removesuffix("_nulls")]
        expected = [_as_masked(kind, cell(name, id_)) if is_batch else cell(name, id_) for id_ in ids]
        found = _python(rows[name])
        wrong = [id_ for id_, first, second in zip(ids, found, expected, strict=True) if first != second]
        assert not wrong, f"column {name} has wrong values in rows {wrong}"
    return ids


def _python(values):
    if isinstance(values, dict):
        return {name: _python(value) for name, value in values.items()}
    if isinstance(values, list | tuple):
        items = [_python(item) for item in values]
        is_map_entry = len(items) == 2 and isinstance(items[0], str) and items[0].startswith("k")
        return tuple(items) if is_map_entry else items
    if isinstance(values, pa.ChunkedArray):
        return values.to_pylist()
    if hasattr(values, "tolist"):
        return _python(values.tolist())
    return None if isinstance(values, float) and np.isnan(values) else values  # which is how pandas says null


def _as_masked(kind, value):
    """In a training batch, a null tensor is one of which every value is masked."""
    if types.is_fixed_size_list(kind):
        return [_as_masked(kind.value_type, item) for item in value or [None] * kind.list_size]
    if types.is_list(kind) and value:
        return [_as_masked(kind.value_type, item) for item in value]
    return value
