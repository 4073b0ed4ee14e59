"""Other people's Parquet and Arrow files: legacy and logical types, and the index that pandas saves."""

import struct
from datetime import datetime, time
from decimal import Decimal

import duckdb
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

import shardmill
from tests.support.marks import needs_null_tensors

NEAR = datetime(1969, 7, 20, 20, 17, 40, 123456)
FAR = [datetime(9999, 12, 31, 23, 59, 59, 999999), datetime(1, 1, 1, 6, 30)]
MICROSECONDS = pa.timestamp("us")
NESTINGS = {
    "flat": (MICROSECONDS, lambda when: when),
    "list": (pa.list_(MICROSECONDS), lambda when: [None, when]),
    "pair": (pa.list_(MICROSECONDS, 2), lambda when: [when, NEAR]),
    "map": (pa.map_(MICROSECONDS, MICROSECONDS), lambda when: [(when, None), (NEAR, when)]),
    "records": (
        pa.list_(pa.struct([("key", pa.binary(12)), ("at", MICROSECONDS)])),
        lambda when: [{"key": b"twelve bytes", "at": when}, None],
    ),
}


@pytest.fixture
def inputs(tmp_path):
    (tmp_path / "inputs").mkdir()
    return tmp_path / "inputs"


@pytest.fixture
def push(cli, folder):
    def push(path, *options):
        cli.json("push", path, "--to", folder.location, *options)
        return shardmill.load(folder.location).to_table()

    return push


def _write_int96(path, columns, **options):
    pq.write_table(pa.table(columns), path, use_deprecated_int96_timestamps=True, **options)
    return path


def _write_raw_int96(path, day, nanoseconds):
    """Write one timestamp as a day since 1970 and nanoseconds, in ways that pyarrow's writer would not."""
    options = {"compression": "none", "use_dictionary": False, "write_statistics": False}
    data = _write_int96(path, {"at": [datetime(1970, 1, 1)]}, **options).read_bytes()
    path.write_bytes(data.replace(struct.pack("<qi", 0, 2440588), struct.pack("<qi", nanoseconds, 2440588 + day)))
    return path


@pytest.mark.parametrize("store_schema", [pytest.param(True, marks=needs_null_tensors), False])
def test_int96_keeps_any_year_at_any_depth(inputs, push, store_schema):
    columns = {name: pa.array([wrap(NEAR), None, *map(wrap, FAR)], kind) for name, (kind, wrap) in NESTINGS.items()}
    path = _write_int96(inputs / "a.parquet", columns, store_schema=store_schema, row_group_size=3)
    expected = pa.table(columns).to_pylist()
    assert shardmill.load(str(path)).to_table().to_pylist() == expected
    assert push(path).to_pylist() == expected


def test_int96_that_fits_stays_nanoseconds_and_is_the_same_input_as_ever(inputs, push, folder):
    columns = {"at": pa.array([-(2**63) + 1, -1, None, 2**63 - 1], pa.timestamp("ns"))}
    path = _write_int96(inputs / "a.parquet", columns)
    assert shardmill.load(str(path)).to_table() == push(path) == pa.table(columns)
    assert not shardmill.push(columns, folder.location).changed


def test_int96_with_negative_nanoseconds_is_not_taken_for_a_far_date(inputs, push):
    path = _write_raw_int96(inputs / "a.parquet", day=0, nanoseconds=-5)
    assert shardmill.load(str(path)).to_table() == push(path) == pa.table({"at": pa.array([-5], pa.timestamp("ns"))})


def test_one_far_int96_decides_the_unit_of_its_column_in_all_files(inputs, push):
    exact = pa.array([1], pa.timestamp("ns"))
    _write_int96(inputs / "part-0.parquet", {"until": [NEAR], "exact": exact})
    _write_int96(inputs / "part-1.parquet", {"until": FAR[:1], "exact": exact})
    expected = pa.table({"until": [NEAR, FAR[0]], "exact": pa.concat_arrays([exact, exact])})
    assert shardmill.load(str(inputs)).to_table() == push(inputs) == expected
    late = shardmill.load(str(inputs)).to_table(["until"], filter=pc.field("until") > datetime(3000, 1, 1))
    assert late["until"].to_pylist() == FAR[:1]


def test_a_dataset_in_microseconds_takes_int96_that_would_fit_nanoseconds(inputs, push):
    push(_write_int96(inputs / "a.parquet", {"at": FAR}))
    assert sorted(push(_write_int96(inputs / "b.parquet", {"at": [NEAR]}))["at"].to_pylist()) == sorted([*FAR, NEAR])


def test_a_dataset_in_nanoseconds_refuses_far_int96_and_takes_any_other(inputs, push, cli, folder):
    push(_write_int96(inputs / "a.parquet", {"at": [NEAR]}))
    far = _write_int96(inputs / "b.parquet", {"at": FAR})
    assert "which the dataset cannot hold" in cli.error("push", far, "--to", folder.location)
    assert len(push(_write_int96(inputs / "c.parquet", {"at": [NEAR, NEAR]}))) == 3


def test_int96_that_fits_no_unit_is_refused(inputs, cli, folder):
    path = _write_raw_int96(inputs / "a.parquet", day=2_000_000, nanoseconds=1)
    assert 'column "at" has INT96 timestamps that fit neither' in cli.error("push", path, "--to", folder.location)
    with pytest.raises(shardmill.ShardmillError, match="fit neither"):
        shardmill.load(str(path)).to_table()


def test_far_int96_is_not_wrapped_to_fit_a_given_schema(inputs):
    path = _write_int96(inputs / "a.parquet", {"at": FAR})
    with pytest.raises(shardmill.ShardmillError, match="does not fit the schema"):
        shardmill.load(str(path), schema=pa.schema([("at", pa.timestamp("ns"))])).to_table()


def test_logical_types_keep_their_values_at_any_depth(inputs, push):
    cases = {
        "'00000000-0000-0000-0000-000000000007'::uuid": (7).to_bytes(16),
        """'{"a": 1}'::json""": '{"a": 1}',
        "'b'::enum('a', 'b')": "b",
        "1.5::decimal(4, 1)": Decimal("1.5"),
        "12345678901234567890.5::decimal(38, 1)": Decimal("12345678901234567890.5"),
        "18446744073709551615::ubigint": 2**64 - 1,
        "time '12:00:00.000001'": time(12, 0, 0, 1),
        "timestamp_ms '9999-01-01'": datetime(9999, 1, 1),
        "interval 3 month + interval 2 day": struct.pack("<III", 3, 2, 0),
    }
    selected = [f"{sql} as c{number}, [{{'v': {sql}}}] as n{number}" for number, sql in enumerate(cases)]
    duckdb.execute(f"copy (select {', '.join(selected)}) to '{inputs}/a.parquet'")
    for table in (shardmill.load(str(inputs)).to_table(), push(inputs)):
        (row,) = table.to_pylist()
        for number, value in enumerate(cases.values()):
            assert (row[f"c{number}"], row[f"n{number}"]) == (value, [{"v": value}])


def _save(frame, path):
    """Save a frame as pandas does, in pieces of two rows."""
    if path.suffix == ".parquet":
        frame.to_parquet(path, row_group_size=2)
    else:
        frame.to_feather(path, chunksize=2)
    return path


LEVELS = pd.DataFrame({"level": [3, 9, 4, 1]})
BY_SENSOR = LEVELS.set_axis(pd.RangeIndex(40, 32, -2, name="sensor"))
FILTERED = LEVELS.iloc[[0, 2, 3]]


@pytest.mark.parametrize("extension", ["parquet", "feather"])
@pytest.mark.parametrize(
    ("frame", "expected"),
    [(BY_SENSOR, {"sensor": [40, 38, 36, 34], "level": [3, 9, 4, 1]}), (FILTERED, {"level": [3, 4, 1]})],
)
def test_a_saved_frame_is_the_same_input_as_the_frame(inputs, push, folder, extension, frame, expected):
    assert push(_save(frame, inputs / f"a.{extension}")) == pa.table(expected)
    assert not shardmill.push(frame, folder.location).changed


def test_a_filtered_frame_is_appended_to_a_whole_one(inputs, push):
    push(_save(LEVELS, inputs / "whole.parquet"))
    table = push(_save(FILTERED, inputs / "some.parquet"))
    assert (table.column_names, len(table)) == (["level"], 7)


def test_an_index_of_text_without_a_name_is_kept(inputs, push):
    table = push(_save(LEVELS.set_axis(list("abcd")), inputs / "a.parquet"))
    assert table["__index_level_0__"].to_pylist() == list("abcd")


def test_a_range_index_that_describes_other_rows_is_ignored(inputs, push):
    pq.write_table(pa.table(BY_SENSOR).slice(1), inputs / "a.parquet")
    assert push(inputs).to_pydict() == {"level": [9, 4, 1]}


def test_an_index_that_the_dataset_lacks_is_a_new_column(inputs, folder):
    shardmill.push({"level": [0]}, folder.location, "a")
    file = _save(BY_SENSOR, inputs / "a.parquet")
    with pytest.raises(shardmill.ShardmillError, match='"sensor" is new.*allow_new_columns'):
        shardmill.push(file, folder.location, "b")
    shardmill.push(file, folder.location, "b", allow_new_columns=True)
    stored = shardmill.load(folder.location).to_table().to_pydict()
    assert stored == {"level": [0, *BY_SENSOR["level"]], "sensor": [None, *BY_SENSOR.index]}


def test_row_numbers_that_the_dataset_has_are_stored_once_they_are_declared(inputs, folder):
    shardmill.push({"level": [0], "__index_level_0__": [7]}, folder.location, "a")
    file = _save(FILTERED, inputs / "a.parquet")
    with pytest.raises(shardmill.ShardmillError, match='"__index_level_0__" is missing'):
        shardmill.push(file, folder.location, "b")
    shardmill.push(file, folder.location, "b", columns={"__index_level_0__": "int64"})
    stored = shardmill.load(folder.location).to_table().to_pydict()
    assert stored == {"level": [0, *FILTERED["level"]], "__index_level_0__": [7, *FILTERED.index]}
