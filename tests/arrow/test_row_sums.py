"""The row sum, which checks a chunk from end to end, and the profile that is kept of each column."""

import json
import math
from datetime import date
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import shardmill
from shardmill.arrow.row_sums import sum_rows
from shardmill.arrow.run_hashes import hash_runs
from shardmill.arrow.schemas import conform
from shardmill.metadata.profile import profile_column
from tests.support.id_tables import small_cuts
from tests.support.random_tables import bits, random_table, schemas


@settings(max_examples=150)
@given(schemas, st.integers(0, 2**32))
def test_the_sum_is_that_of_each_row_alone_and_other_rows_differ(schema, seed):
    table = random_table(schema, 12, seed)
    sums = [sum_rows(table.slice(row, 1)) for row in range(len(table))]
    assert sum_rows(table) == sum(sums) % 2**64
    rows = [repr(bits(table.slice(row, 1))) for row in range(len(table))]
    assert len(set(sums)) == len(set(rows)) == len(set(zip(sums, rows, strict=True)))


@pytest.mark.parametrize(
    "sizes", [[0, 3, 300, 8, 0, 129, 1, 16, 0], [13] * 5, [0, 24, 0, 24], [0, 0], [200] * 2, [1] * 20 + [60, 2, 17]]
)
def test_runs_of_any_length_hash_to_their_polynomial(sizes):
    runs = [np.random.default_rng(row).bytes(size) for row, size in enumerate(sizes)]
    words = [[int.from_bytes(run[start : start + 8], "little") for start in range(0, len(run), 8)] for run in runs]
    expected = [sum(word * 0x9E3779B97F4A7C15**power for power, word in enumerate(run)) % 2**64 for run in words]
    with small_cuts():
        assert hash_runs(np.frombuffer(b"".join(runs), np.uint8), np.cumsum([0, *sizes])).tolist() == expected


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({"a": [1, 2], "b": [3, 4]}, {"a": [1, 2], "b": [4, 3]}),
        ({"a": [1], "b": [2]}, {"a": [2], "b": [1]}),
        ({"a": [[1.0, -1.0]]}, {"a": [[-1.0, 1.0]]}),
        ({"a": [[1, None]]}, {"a": [[None, 1]]}),
        ({"a": [["ab", "c"]]}, {"a": [["a", "bc"]]}),
        ({"a": [[[1], []]]}, {"a": [[[], [1]]]}),
        ({"a": [0, 1]}, {"a": [None, 1]}),
        ({"a": [b"x"]}, {"a": [b"x\0"]}),
    ],
)
def test_a_value_in_another_place_changes_the_sum(first, second):
    assert sum_rows(pa.table(first)) != sum_rows(pa.table(second))


def test_columns_and_fields_that_a_later_batch_adds_leave_the_sum_alone():
    table = pa.table({"a": [{"x": 1}, None], "b": [[None], []]})
    wider = {"c": pa.string(), "a": pa.struct({"x": pa.int64(), "y": pa.string()}), "b": pa.list_(pa.int8())}
    assert sum_rows(conform(table, pa.schema(wider))) == sum_rows(table)


@pytest.mark.parametrize(
    ("column", "expected"),
    [
        (pa.array([3, None, 2**63 - 1]), {"nulls": 1, "measured": 2, "min": 3, "max": 2**63 - 1, "mean": 2.0**62}),
        (
            pa.array([[1, math.nan], [-math.inf, None], None, [], [4]], pa.list_(pa.float32())),
            {
                "nulls": 1,
                "empty": 1,
                "null_items": 1,
                "nans": 1,
                "infinities": 1,
                "measured": 2,
                "min": 1,
                "max": 4,
                "mean": 2.5,
            },
        ),
        (pa.array([1.5e308] * 2), {"measured": 2, "min": 1.5e308, "max": 1.5e308, "mean": 1.5e308}),
        (pa.array([math.nan]), {"nans": 1}),
        (pa.array(np.array([1, 2], "float16")), {"measured": 2, "min": 1, "max": 2, "mean": 1.5}),
        (
            pa.array(["é", "", None]),
            {"nulls": 1, "empty": 1, "measured": 2, "min": 0, "max": 2, "mean": 1, "others": 1},
        ),
        (pa.array([True, False]), {"measured": 2, "min": 0, "max": 1, "mean": 0.5}),
        (pa.array([date(1970, 1, 3)]), {"measured": 1, "min": 2, "max": 2, "mean": 2}),
        (pa.array([Decimal("1.25")]), {"measured": 1, "min": 1.25, "max": 1.25, "mean": 1.25}),
        (pa.nulls(2), {"nulls": 2}),
        (
            pa.array([{"bytes": b"abc"}]),
            {"fields": {"bytes": {"rows": 1, "measured": 1, "min": 3, "max": 3, "mean": 3, "others": 0}}},
        ),
    ],
)
def test_a_profile_counts_what_is_odd_and_measures_the_rest(column, expected):
    assert json.loads(profile_column(column).dump()) == {"rows": len(column), **expected}


def test_a_partition_keeps_the_profile_of_all_its_rows_and_no_text(folder):
    values = np.arange(500 * 6, dtype="float32").reshape(500, 3, 2)
    values[499, 0] = math.nan
    with small_cuts():
        shardmill.push({"x": values, "note": ["secret"] * 499 + [None]}, folder.root, "p", shard_size=4_000)
    (manifest,) = (folder.root / "_shardmill" / "manifests").rglob("*.json")
    part = json.loads(manifest.read_text())["splits"]["train"]
    assert len(part["shards"]) > 1
    assert {name: column["profile"] for name, column in part["columns"].items()} == {
        "x": {
            "rows": 500,
            "nans": 2,
            "measured": 2998,
            "min": 0,
            "max": 2999,
            "mean": pytest.approx(np.nanmean(values)),
        },
        "note": {"rows": 500, "nulls": 1, "measured": 499, "min": 6, "max": 6, "mean": 6, "others": 0},
    }
    assert "secret" not in manifest.read_text()
