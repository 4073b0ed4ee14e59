"""Every type of Arrow, pandas, Polars, numpy and Python comes back equal, or is one that docs/types.md refuses."""

import datetime as dt
import subprocess
import sys
import uuid
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from polars.testing import parametric

import shardmill
from shardmill import ShardmillError
from shardmill.convert.batches import tables_of
from tests.support.places import Folder
from tests.support.random_layouts import disguised
from tests.support.random_tables import bits, random_table, schemas

quick = settings(max_examples=20, derandomize=True)
NOON = dt.datetime(2029, 11, 3, 12, 30)
EAST = dt.timezone(dt.timedelta(hours=9))


def stored(folder, data, **options):
    shardmill.push(data, folder.location, **options)
    return shardmill.load(folder.location).to_table()


@quick
@given(schema=schemas, seed=st.integers(0, 999), start=st.integers(0, 5))
def test_arrow_values_come_back_from_any_layout_at_any_depth(tmp_path_factory, schema, seed, start):
    table, random = random_table(schema, 12, seed), np.random.default_rng(seed)
    relaid = pa.table({name: disguised(table[name].chunk(0), random) for name in table.column_names})
    found = stored(Folder(tmp_path_factory.mktemp("arrow")), relaid.slice(start))
    assert found.schema == table.schema and bits(found) == bits(table.slice(start))


def test_every_arrow_leaf_type_comes_back_equal(folder):
    units = ("s", "ms", "us", "ns")
    times = [pa.date32(), pa.date64(), *map(pa.time32, units[:2]), *map(pa.time64, units[2:])]
    times += [*map(pa.duration, units), *(pa.timestamp(unit, zone) for unit in units for zone in (None, "Asia/Tokyo"))]
    decimals = [pa.decimal32(5, 2), pa.decimal64(12, 2), pa.decimal128(3, -2), pa.decimal256(60, 9)]
    arrays = [pa.array([86_400_000 if kind == pa.date64() else 3000, None], kind) for kind in times]
    arrays += [pa.array([Decimal(300), None], kind) for kind in decimals]
    arrays += [pa.array([12, None], pa.decimal128(2, 0)).view(pa.decimal128(2, 5))]
    arrays += [pa.RunEndEncodedArray.from_arrays([1, 3, 9], ["a", "b", "c"]).slice(2, 2)]
    arrays += [pa.ListViewArray.from_arrays([1, 0], [2, 2], [4, 5, 6])]
    table = pa.table({str(array.type): array for array in arrays})
    assert stored(folder, table).to_pydict() == table.to_pydict()


def test_arrow_tensors_keep_their_logical_shape_when_permuted_or_nested(folder):
    values = np.arange(12).reshape(2, 2, 3).transpose(0, 2, 1)
    tensors = pa.FixedShapeTensorArray.from_numpy_ndarray(values)
    table = pa.table({"top": tensors, "inner": pa.StructArray.from_arrays([tensors], ["t"])})
    assert stored(folder, table).to_pylist() == [{"top": row, "inner": {"t": row}} for row in values.tolist()]


@quick
@given(series=parametric.series(name="x", min_size=1, max_size=4, excluded_dtypes=[pl.Int128, pl.UInt128]))
def test_polars_columns_come_back_equal(tmp_path_factory, series):
    folder = Folder(tmp_path_factory.mktemp("polars"))
    assert repr(pl.from_arrow(stored(folder, series.to_frame()))["x"].to_list()) == repr(series.to_list())


def test_polars_categories_wide_integers_and_objects_are_their_values(folder, tmp_path):
    frame = pl.DataFrame(
        {
            "kind": pl.Series(["owl", None], dtype=pl.Categorical),
            "grades": pl.Series([["b", "a"], []], dtype=pl.List(pl.Enum(["a", "b"]))),
        }
    )
    frame.write_ipc(tmp_path / "birds.arrow")
    assert stored(folder.another(), tmp_path / "birds.arrow").to_pylist() == frame.to_dicts()
    frame = frame.with_columns(
        wide=pl.Series([-(2**100), None], dtype=pl.Int128),
        nested=pl.Series([[2**100], None], dtype=pl.List(pl.UInt128)),
        objects=pl.Series([{"a": 1}, None], dtype=pl.Object),
    )
    assert stored(folder, frame).to_pylist() == frame.to_dicts()


_INTEGERS = [f"{kind}{width}" for kind in ("int", "uint", "Int", "UInt") for width in (8, 16, 32, 64)]
_PANDAS_DTYPES = [
    *_INTEGERS,
    *("bool", "float16", "float32", "float64", "Float32", "Float64", "Sparse[int64]", "Sparse[float64]"),
    *("object", "str", "string[python]", "string[pyarrow]"),
    *("int32[pyarrow]", "double[pyarrow]", "timestamp[ms][pyarrow]"),
    *(f"{kind}64[{unit}]" for kind in ("datetime", "timedelta") for unit in ("s", "ms", "us", "ns")),
    *("datetime64[ns, Europe/Oslo]", "datetime64[s, UTC]"),
]


@settings(quick, max_examples=4)
@given(numbers=st.lists(st.integers(0, 127), min_size=2, max_size=5), categorical=st.booleans(), gap=st.booleans())
def test_pandas_columns_come_back_equal(tmp_path_factory, numbers, categorical, gap):
    frame = pd.DataFrame({dtype: pd.Series(numbers).astype(dtype) for dtype in _PANDAS_DTYPES})
    frame["boolean"] = frame["bool"].astype("boolean")
    if categorical:
        frame = frame.drop(columns=["float16", "Sparse[int64]", "Sparse[float64]"]).astype("category")
    frame = frame.reindex(range(len(frame) + gap))
    found = stored(Folder(tmp_path_factory.mktemp("pandas")), frame)
    for name, series in frame.items():
        expected = [None if pd.isna(value) else value for value in series]
        assert [None if pd.isna(value) else value for value in found[name].to_pylist()] == expected, name


def test_periods_are_stored_as_their_starts(folder):
    frequencies = ["Y", "Y-JUN", "Q-MAR", "M", "2M", "W-WED", "D", "h", "15min", "s", "ms", "us", "ns"]
    frame = pd.DataFrame({freq: pd.PeriodIndex([NOON, "1961-02-03", None], freq=freq) for freq in frequencies})
    table = stored(folder, frame.assign(category=frame["M"].astype("category"), objects=frame["M"].astype(object)))
    for freq in frequencies:
        assert pd.PeriodIndex(table[freq].to_pylist(), freq=freq).equals(pd.PeriodIndex(frame[freq])), freq
    for name in ("M", "category", "objects"):
        assert table[name].to_pylist() == [dt.date(2029, 11, 1), dt.date(1961, 2, 1), None]


def test_intervals_keep_their_closed_side(folder):
    frame = pd.DataFrame({"cut": pd.cut([7, 500], [5, 10, 20]), "range": pd.interval_range(0, 2, closed="left")})
    assert stored(folder, frame).to_pydict() == {
        "cut": [{"left": 5, "right": 10, "closed": "right"}, None],
        "range": [{"left": 0, "right": 1, "closed": "left"}, {"left": 1, "right": 2, "closed": "left"}],
    }


def test_periods_and_intervals_in_a_file_are_known_by_their_metadata(folder, tmp_path):
    frame = pd.DataFrame({"month": pd.PeriodIndex([NOON], freq="M"), "span": pd.interval_range(0, 1)})
    frame.to_parquet(tmp_path / "in.parquet")
    expected = [{"month": dt.date(2029, 11, 1), "span": {"left": 0, "right": 1, "closed": "right"}}]
    # In a new process, pandas has not registered its types.
    subprocess.run([sys.executable, "-m", "shardmill", "push", tmp_path / "in.parquet", "--to", folder.location])
    assert shardmill.load(folder.location).to_table().to_pylist() == expected
    assert stored(folder.another(), pl.read_parquet(tmp_path / "in.parquet")).to_pylist() == expected
    assert pq.read_table(next(folder.root.rglob("*.parquet"))).to_pylist() == expected


@pytest.mark.parametrize(
    ("index", "added"),
    [
        (pd.Index([9, 4]), {}),
        (pd.Index([1, 2], name="n"), {}),
        (pd.Index([5, 6], name="n"), {"n_index": [5, 6]}),
        (pd.Index(["a", "b"]), {"index": ["a", "b"]}),
        (pd.DatetimeIndex([NOON, NOON]), {"index": [NOON, NOON]}),
        (pd.MultiIndex.from_arrays([["a", "b"], [0, 1]]), {"level_0": ["a", "b"]}),
    ],
)
def test_an_index_is_kept_if_it_carries_information(folder, index, added):
    assert stored(folder, pd.DataFrame({"n": [1, 2]}, index)).to_pydict() == {**added, "n": [1, 2]}


_MIXES = [
    ([NOON.date(), NOON], [dt.datetime(2029, 11, 3), NOON]),
    ([NOON, NOON.date(), pd.NaT], [NOON, dt.datetime(2029, 11, 3), None]),
    ([NOON, pd.Timestamp(1)], None),
    ([pd.Timedelta(1), dt.timedelta(1)], None),
    ([np.datetime64("2029-11-03T12"), None, NOON], [dt.datetime(2029, 11, 3, 12), None, NOON]),
    ([np.float16(1.5), 3], None),
    ([np.uint64(2**64 - 1), np.int8(-1)], [2**64 - 1, -1]),
    ([2**63, 1, pd.NA], [2**63, 1, None]),
    ([Decimal("1.5"), 2000], None),
    ([np.array(3), np.array(4)], [3, 4]),
    ([np.ma.array([1, 2], mask=[False, True]), [3]], [[1, None], [3]]),
    ([uuid.UUID(int=1)], [bytes(15) + b"\1"]),
]


@pytest.mark.parametrize(("values", "expected"), _MIXES)
def test_python_values_of_mixed_kinds_are_joined_exactly_at_any_depth(folder, values, expected):
    table = stored(folder, {"top": values, "inner": [{"a": [value]} for value in values]})
    assert table.to_pylist() == [{"top": value, "inner": {"a": [value]}} for value in expected or values]


@pytest.mark.parametrize(
    ("values", "kind"),
    [
        ([np.int8(-1), None, np.int32(70_000)], pa.int32()),
        ([np.float32(0.5), np.int64(3)], pa.float32()),
        ([np.float32(0.5), np.int64(2**24 + 1)], pa.float64()),
        ([np.float16(1), 3], pa.float64()),
    ],
)
def test_numpy_numbers_of_several_dtypes_take_one_that_holds_them_all(folder, values, kind):
    expected = [value.item() if isinstance(value, np.generic) else value for value in values]
    assert stored(folder, {"x": values})["x"].chunk(0).equals(pa.array(expected, kind))


def test_a_declared_timestamp_keeps_its_time_after_a_date(folder):
    assert stored(folder, {"at": [NOON.date(), NOON]}, columns={"at": "timestamp[ms]"})["at"][1].as_py() == NOON


@settings(quick, max_examples=100)
@given(schema=schemas, seed=st.integers(0, 99))
def test_python_values_of_one_kind_get_the_types_that_pyarrow_infers(schema, seed):
    assume("map" not in str(schema))  # as Python values, its entries are tuples of two kinds
    rows = random_table(schema, 6, seed)["c0"].to_pylist()
    try:
        inferred = pa.table({"x": rows})
    except (pa.ArrowException, OverflowError):
        return
    (found,) = tables_of({"x": rows}, {})
    may_be_inferred_wrongly = "duration" in str(schema)
    assert may_be_inferred_wrongly or (found.schema == inferred.schema and bits(found) == bits(inferred))


def test_numpy_times_of_any_unit_and_records_come_back_equal(folder):
    data = {unit: np.array([3, "NaT"], unit) for unit in ("M8[M]", "M8[W]", "M8[h]", "M8[10s]", "m8[D]", "m8[5ms]")}
    table = stored(folder, {**data, "record": np.array([(1, [2, 3])] * 2, [("a", "i2"), ("b", "f4", 2)])})
    assert table.to_pydict() == {
        **{unit: values.tolist() for unit, values in data.items()},
        "record": [{"a": 1, "b": [2, 3]}] * 2,
    }


_REFUSED = [
    [NOON.replace(tzinfo=EAST), NOON],
    [[NOON], [NOON.replace(tzinfo=EAST)]],
    [NOON, 5],
    [dt.time(8, tzinfo=EAST)],
    [{"a": "text"}, {"a": b"bytes"}],
    [[1.5, True]],
    [np.uint64(2**64 - 1), 0.5],
    [Decimal(1), 0.5],
    [Decimal("NaN")],
    [{1: 2}],
    [{}],
    [1j],
    [object()],
    ["\ud800"],
    [pd.Period("2029-11"), pd.Period("2029-11-03")],
    [np.array([1]), np.array(["a"])],
    np.array([1], "m8[M]"),
    np.array([2**40], "M8[D]"),
    np.array([1], "M8[ps]"),
    pd.Series([1j]),
    pd.Series(["a", 1], dtype="category"),
    pl.Series([2**127 - 1], dtype=pl.Int128),
    pl.Series([[]], dtype=pl.Array(pl.Int8, 0)),
    pa.array([(1, 2, 3)], pa.month_day_nano_interval()),
    pa.array([1], pa.date64()),
    pa.UnionArray.from_sparse(pa.array([0], pa.int8()), [pa.array([1]), pa.array(["a"])]),
    pa.StructArray.from_arrays([[1], [2]], ["a", "a"]),
    pa.FixedShapeTensorArray.from_numpy_ndarray(np.zeros((1, 2, 3, 4)).transpose(0, 2, 3, 1)),
]


@pytest.mark.parametrize("values", _REFUSED)
def test_what_has_no_exact_form_is_refused_by_its_columns_name(folder, values):
    with pytest.raises(ShardmillError, match='row .*column "odd"'):
        shardmill.push({"odd": values}, folder.location)


@pytest.mark.parametrize(
    ("earlier", "batch", "refusal"),
    [
        ([NOON.date()], {"x": [NOON.date(), NOON]}, r"is timestamp.us. here but date32"),
        ([202512], {"x": pd.Series(pd.PeriodIndex(["2026-01"], freq="M"))}, r"is date32.day. here but int64"),
        ([{"left": 0, "right": 1}], {"x": pd.Series(pd.interval_range(0, 1))}, '"x.closed" is new'),
        ([0.5], {"x": pd.array([1, None])}, "is int64 here but float64"),
        ([1], pd.DataFrame({"x": [1]}, ["a"]), '"index" is new'),
    ],
)
def test_values_are_never_bent_to_the_datasets_columns(folder, earlier, batch, refusal):
    shardmill.push({"x": earlier}, folder.location)
    with pytest.raises(ShardmillError, match=refusal):
        shardmill.push(batch, folder.location)
    assert shardmill.load(folder.location).to_table().to_pydict() == {"x": earlier}
