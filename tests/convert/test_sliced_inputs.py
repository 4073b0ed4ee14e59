"""Every conversion gives each row its own values, however its column is nested, sliced and chunked."""

import datetime as dt
import json
from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

import datasets
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import shardmill
from shardmill.arrow.schemas import tensor_type
from shardmill.metadata.features import MEDIA, with_feature
from tests.support.marks import needs_null_tensors

EPOCH = dt.datetime(1970, 1, 1)
NUMBERS = 20  # each value is made from a number below this


@dataclass(frozen=True)
class Conversion:
    kind: pa.DataType
    given: Callable[[int], Any]
    stored: Callable[[int], Any]
    unfit: Any = None  # a value that would be refused, to put under null rows
    declared: dict | None = None
    feature: str | None = None


def picture(number):
    return {"bytes": b"picture %d" % number, "path": f"{number}.png"}


def tensor(**options):
    return pa.fixed_shape_tensor(pa.int32(), [2, 2], **options)


CONVERSIONS = {
    "narrower integers": Conversion(pa.int64(), int, int, 999, {"dtype": "int8"}),
    "narrower floats": Conversion(pa.float64(), float, float, 1e30, {"dtype": "float16"}),
    "fewer bits": Conversion(pa.float32(), lambda n: n + 1.0001, lambda n: n + 1.0, declared={"keep_bits": 8}),
    "text to numbers": Conversion(pa.large_string(), str, int, "", {"dtype": "int16"}),
    "labels": Conversion(
        pa.string(), lambda n: "abc"[n % 3], lambda n: n % 3, "z", {"dtype": "label", "names": ["a", "b", "c"]}
    ),
    "declared images": Conversion(pa.string(), "{}.png".format, picture, "", {"dtype": "image"}),
    "saved images": Conversion(
        MEDIA, lambda n: picture(n) if n % 2 else {"path": f"{n}.png"}, picture, {"path": "gone.png"}, feature="image"
    ),
    "whole seconds": Conversion(
        pa.timestamp("ms"), lambda n: n * 1000, lambda n: EPOCH + dt.timedelta(seconds=n), 1, feature="timestamp[s]"
    ),
    "periods": Conversion(
        pa.array(pd.period_range(EPOCH, periods=1)).type, int, lambda n: EPOCH.date() + dt.timedelta(n)
    ),
    "intervals": Conversion(
        pa.array(pd.interval_range(0, 1).array).type,
        lambda n: {"left": n, "right": n + 1},
        lambda n: {"left": n, "right": n + 1, "closed": "right"},
    ),
    "bool8": Conversion(pa.bool8(), lambda n: n % 3, lambda n: n % 3 > 0),
    "tensors": Conversion(tensor(), lambda n: [n, 1, 2, -n], lambda n: [[n, 1], [2, -n]]),
    "permuted tensors": Conversion(tensor(permutation=[1, 0]), lambda n: [n, 1, 2, -n], lambda n: [[n, 2], [1, -n]]),
}
# From the outside in: "fixed" is a list of two items.
LIST_NESTINGS = ["", "fixed", "list", "fixed fixed", "list fixed", "fixed list", "list fixed fixed"]
STRUCT_NESTINGS = ["struct", "struct fixed fixed", "fixed struct"]


def sliced_column(conversion, nesting, is_hidden, nulls, random):
    """Return an array that is a slice at every level, and the rows that it should be stored as."""
    start = int(random.integers(1, 10))
    is_hidden = [True] * start + is_hidden  # outside the slice, or under a null row
    is_null = random.random(len(is_hidden)) < nulls
    if nesting:
        array, rows = nested_rows(conversion, nesting, is_hidden | is_null, is_null, nulls, random)
    else:
        numbers = random.integers(NUMBERS, size=len(is_hidden)).tolist()
        values = [conversion.unfit if hide else conversion.given(n) for n, hide in zip(numbers, is_hidden, strict=True)]
        storage = pa.array(values, getattr(conversion.kind, "storage_type", conversion.kind), mask=is_null)
        array, rows = storage.cast(conversion.kind), map(conversion.stored, numbers)
    return array[start:], [None if null else row for row, null in zip(rows, is_null, strict=True)][start:]


def nested_rows(conversion, nesting, is_hidden, is_null, nulls, random):
    outer, *inner = nesting
    count, mask = len(is_null), pa.array(is_null)
    sizes = {"struct": [1] * count, "fixed": [2] * count, "list": random.integers(3, size=count).tolist()}[outer]
    items, stored = sliced_column(conversion, inner, np.repeat(is_hidden, sizes).tolist(), nulls, random)
    if outer == "struct":
        return pa.StructArray.from_arrays([items], ["x"], mask=mask), [{"x": item} for item in stored]
    offsets = [0, *accumulate(sizes)]
    rows = [stored[first:last] for first, last in pairwise(offsets)]
    if outer == "fixed":
        return pa.FixedSizeListArray.from_arrays(items, 2, mask=mask), rows
    return pa.ListArray.from_arrays(offsets, items, mask=mask), rows


def nested_feature(dtype, nesting):
    feature = {"dtype": dtype}
    for level in reversed(nesting):
        feature = {"struct": [{"name": "x", **feature}]} if level == "struct" else {"list": feature}
    return feature


@pytest.mark.parametrize("cuts", [(11, 37), (3, 4, 4, 21, 40)], ids=["slice", "chunks"])
@pytest.mark.parametrize("nulls", [0, pytest.param(0.2, marks=needs_null_tensors)])
@pytest.mark.parametrize("conversion", CONVERSIONS.values(), ids=CONVERSIONS)
def test_each_row_is_converted_from_its_own_values(folder, tmp_path, monkeypatch, conversion, nulls, cuts):
    monkeypatch.chdir(tmp_path)
    for number in range(NUMBERS):
        (tmp_path / picture(number)["path"]).write_bytes(picture(number)["bytes"])
    random = np.random.default_rng(0)
    table, expected = pa.table({"id": range(cuts[0], cuts[-1])}), {}
    for name in LIST_NESTINGS if conversion.declared else LIST_NESTINGS + STRUCT_NESTINGS:
        array, rows = sliced_column(conversion, name.split(), [False] * 40, nulls, random)
        field = pa.field(f"in {name}", array.type)
        if conversion.feature:
            field = with_feature(field, nested_feature(conversion.feature, name.split()))
        table = table.append_column(field, pa.chunked_array([array[first:last] for first, last in pairwise(cuts)]))
        expected[field.name] = rows[cuts[0] : cuts[-1]]

    shardmill.push(table, folder.location, columns=conversion.declared and dict.fromkeys(expected, conversion.declared))

    assert shardmill.load(folder.location).to_table(list(expected)).to_pydict() == expected


def tensors_of(ids):
    return [None if number % 5 == 0 else (np.arange(12).reshape(2, 3, 2) + 100 * number).tolist() for number in ids]


TENSORS = pa.table({"x": pa.array(tensors_of(range(40)), tensor_type(pa.int64(), [2, 3, 2]))})
TENSORS_IN_PARTS = pa.concat_tables([TENSORS[11:14], TENSORS[14:14], TENSORS[14:37]])
HOLDERS = {
    "dict of chunks": lambda: {"x": TENSORS_IN_PARTS["x"]},
    "record batches": TENSORS_IN_PARTS.to_batches,
    "Arrow scalars": lambda: {"x": list(TENSORS_IN_PARTS["x"])},
    "numpy rows": lambda: {"x": [row and np.array(row) for row in tensors_of(range(11, 37))]},
    "pandas": lambda: TENSORS.to_pandas(types_mapper=pd.ArrowDtype).iloc[11:37],
    "Polars": lambda: pl.from_arrow(TENSORS)[11:37],
    "datasets range": lambda: datasets.Dataset(TENSORS).select(range(11, 37)),
    "datasets indices": lambda: datasets.Dataset(TENSORS[3:]).select(range(33, 7, -1)).select(range(25, -1, -1)),
    "datasets stream": lambda: datasets.Dataset(TENSORS).select(range(11, 37)).to_iterable_dataset(),
}


@pytest.mark.parametrize(
    "declared", [pytest.param(None, marks=needs_null_tensors), {"dtype": "int32", "shape": [None, 3, 2]}]
)
@pytest.mark.parametrize("holder", HOLDERS.values(), ids=HOLDERS)
def test_a_slice_of_tensors_is_stored_whichever_library_holds_it(folder, monkeypatch, holder, declared):
    monkeypatch.setattr("shardmill.convert.batches.SLICE_BYTES", 500)
    shardmill.push(holder(), folder.location, columns=declared and {"x": declared})
    assert shardmill.load(folder.location).to_table()["x"].to_pylist() == tensors_of(range(11, 37))


@needs_null_tensors
def test_what_lies_under_a_null_row_is_no_part_of_the_rows(folder):
    def with_null_row(hidden):
        return {"x": pa.FixedSizeListArray.from_arrays(pa.array([*hidden, 1.0, 2.0]), 2, mask=pa.array([True, False]))}

    columns = {"x": "float16"}
    shardmill.push(with_null_row([None, None]), folder.location, columns=columns)
    assert not shardmill.push(with_null_row([0.1, 1e30]), folder.location, columns=columns).changed


def test_json_that_is_converted_in_slices_keeps_its_nested_values(folder, tmp_path, monkeypatch):
    def row(number, is_wide):
        box = {"grid": [[number], [], [number, None]], "tags": [str(number)] * (number % 3) * is_wide}
        if is_wide:
            box |= {"grid": [[number + 0.5]], "late": [{"n": number}]}
        return {"id": number, "boxes": [box, None][: number % 3] if number % 7 else None}

    monkeypatch.setattr("shardmill.inputs.formats.base._MAX_CELLS", 20)
    files = {"a.jsonl": [row(n, False) for n in range(30)], "b.jsonl": [row(n, True) for n in range(30, 60)]}
    for name, rows in files.items():
        (tmp_path / name).write_text("\n".join(map(json.dumps, rows)))
    shardmill.push(tmp_path / "*.jsonl", folder.location)
    expected = pa.Table.from_pylist([*files["a.jsonl"], *files["b.jsonl"]])
    assert shardmill.load(folder.location).to_table().to_pylist() == expected.to_pylist()


def test_csv_that_is_converted_in_slices_keeps_its_values(folder, tmp_path, monkeypatch):
    monkeypatch.setattr("shardmill.inputs.formats.base._MAX_CELLS", 20)
    rows = [{"id": n, "word": "é" * (n % 4) or None, "price": n * 100 + 0.5 if n % 5 else None} for n in range(50)]
    lines = [f"{row['id']};{row['word'] or ''};{format(row['price'], ',') if row['price'] else 'NA'}" for row in rows]
    (tmp_path / "in.csv").write_text("\n".join(["id;word;price", *lines]))
    shardmill.push(tmp_path / "in.csv", folder.location, read_options={"decimal": "."})
    assert shardmill.load(folder.location).to_table().to_pylist() == rows
