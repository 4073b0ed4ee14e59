"""Scans of shardmill's datasets and of plain Parquet."""

import functools
import operator
import os
import pickle
import threading

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pyarrow.compute import field

import shardmill
from shardmill import ShardmillError
from tests.support.places import Folder, parquet_bytes
from tests.support.servers.base import DROP


def day_table(day):
    random, rows = np.random.default_rng(day), 120
    score = np.sort(random.integers(0, 10, rows)).astype(float)
    score[random.random(rows) < 0.02] = np.nan
    columns = {
        "id": np.arange(rows) + rows * day,
        "score": pa.array(score, mask=random.random(rows) < 0.03),
        "count": pa.array(np.sort(random.integers(0, 10, rows)), mask=np.arange(rows) < 25 * day),
        "word": [None if day == 0 else "abc"[row * 3 // rows] for row in range(rows)],
    }
    return pa.table(columns)


@pytest.fixture(scope="module", params=["own", "plain"])
def days(request, tmp_path_factory):
    """Three partitions of many small row groups, and the same rows in memory."""
    folder, tables = Folder(tmp_path_factory.mktemp("days")), []
    for day, name in enumerate("abc"):
        tables.append(day_table(day).append_column("partition", [[name] * 120]))
        if request.param == "own":
            shardmill.push(day_table(day), folder.location, name, shard_size=1500)
        else:
            folder.put(f"partition={name}/part.parquet", parquet_bytes(day_table(day), row_group_size=10))
    return shardmill.load(folder.location), pa.concat_tables(tables, promote_options="default")


_operators = st.sampled_from([operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge])
_comparisons = st.one_of(
    st.builds(
        lambda op, name, n: op(field(name), n), _operators, st.sampled_from(["score", "count"]), st.integers(-1, 10)
    ),
    st.builds(
        lambda op, name, s: op(field(name), s),
        _operators,
        st.sampled_from(["word", "partition"]),
        st.sampled_from("abcd"),
    ),
    st.sampled_from([field("score").is_nan(), field("score") > field("count"), field("score") + field("count") == 7]),
    st.sampled_from(
        [field("count").isin([2, None]), field("score").isin([3.0, float("nan")]), field("partition").isin(["a", "c"])]
    ),
    st.builds(lambda name, nan: field(name).is_null(nan), st.sampled_from(["score", "count", "word"]), st.booleans()),
)
filters = st.recursive(
    _comparisons,
    lambda inner: (
        st.builds(operator.invert, inner)
        | st.builds(operator.and_, inner, inner)
        | st.builds(operator.or_, inner, inner)
    ),
    max_leaves=4,
)


@settings(max_examples=200)
@given(expression=filters)
@pytest.mark.slow
def test_any_filter_gives_what_filtering_in_memory_gives(days, expression):
    dataset, everything = days
    assert dataset.to_table(["id"], expression)["id"].to_pylist() == everything.filter(expression)["id"].to_pylist()


def test_a_filter_may_mix_partition_and_data_columns(days):
    dataset, everything = days
    expression = (field("score") > 5) | (field("partition") == "b")
    found = dataset.to_table(["partition", "id"], expression)
    assert found == everything.filter(expression).select(["partition", "id"]) and 120 < len(found) < 360


def test_a_files_own_column_wins_over_its_folder(folder):
    folder.put("partition=a/x.parquet", parquet_bytes({"score": [1, 9, 2], "partition": ["b", "z", "a"]}))
    folder.put("partition=b/x.parquet", parquet_bytes({"score": [3], "partition": ["a"]}))
    found = shardmill.load(folder.location).to_table(filter=(field("score") > 5) | (field("partition") == "b"))
    assert found.to_pydict() == {"score": [1, 9], "partition": ["b", "z"]}


def test_limit_no_columns_and_batch_size(days):
    dataset, everything = days
    assert dataset.num_rows == dataset.to_table([]).num_rows == 360
    assert dataset.to_table([], field("count") == 3).num_rows == len(everything.filter(field("count") == 3))
    assert [dataset.to_table(limit=limit).num_rows for limit in (0, 1, 125, 999)] == [0, 1, 125, 360]
    assert dataset.to_table(["id"], field("id") > 200, limit=3)["id"].to_pylist() == [201, 202, 203]
    assert str(dataset.to_pandas(["count"])["count"].dtype) == "int64[pyarrow]"


def test_row_ids_are_unique_and_survive_filters(days):
    read = functools.partial(days[0].to_table, ["id"], path_column="path", row_id_column="row")
    everything, some = read(), read(field("score") > 7)
    assert len(set(everything["row"].to_pylist())) == 360 and len(some)
    assert some == everything.filter(field("id").isin(some["id"]))
    assert "partition=c/" in everything["path"][-1].as_py()


def test_batch_sizes_follow_the_decoded_bytes_even_behind_a_dictionary(folder):
    folder.put("x.parquet", parquet_bytes({"text": ["x" * 10_000] * 1000}))
    sizes = [batch.nbytes for batch in shardmill.load(folder.location).scan(batch_bytes="1MB")]
    assert sum(sizes) > 10**7 and max(sizes) < 1_100_000


@pytest.mark.slow
def test_over_two_gigabytes_in_a_nested_column_of_one_row_group(folder):
    piece = pa.table({"x": [[bytes(2**20)]] * 100})
    short = pa.table({"x": [[b""]] * 40})  # so that a sample of the first rows is misleading
    folder.root.mkdir()
    pq.write_table(pa.concat_tables([short, *[piece] * 21]), folder.root / "x.parquet", dictionary_pagesize_limit=2**22)
    assert pq.read_metadata(folder.root / "x.parquet").num_row_groups == 1
    sizes = [(len(batch), batch.nbytes) for batch in shardmill.load(folder.location).scan()]
    assert sum(rows for rows, _ in sizes) == 2140 and sum(size for _, size in sizes) > 2**31


def test_hive_keys_are_typed_and_schemas_are_unified(place):
    place.put("year=2025/zip=02116/a.parquet", parquet_bytes({"id": [1], "note": [None]}))
    place.put("year=2026/zip=10001/a.parquet", parquet_bytes({"id": [2], "note": ["x"], "late": [1.5]}))
    place.put("year=__HIVE_DEFAULT_PARTITION__/zip=a%20b/a.parquet", parquet_bytes({"id": [3]}))
    place.put("_SUCCESS", b"")
    assert shardmill.load(place.location).to_table().to_pydict() == {
        "id": [1, 2, 3],
        "note": [None, "x", None],
        "late": [None, 1.5, None],
        "year": [2025, 2026, None],
        "zip": ["02116", "10001", "a b"],
    }
    assert shardmill.load(f"{place.location}/year=202[6-9]/**/*.parquet").to_table(["id"]).to_pydict() == {"id": [2]}
    assert shardmill.load(place.location).to_table(["id"], field("year").is_null()).to_pydict() == {"id": [3]}


def test_files_that_conflict_need_a_schema(folder):
    folder.put("a.parquet", parquet_bytes({"id": pa.array([1], pa.int32())}))
    folder.put("b.parquet", parquet_bytes({"id": [2**40]}))
    with pytest.raises(ShardmillError, match=r'b.parquet: column "id" is int64 here but int32.*Pass `schema`'):
        shardmill.load(folder.location).to_table()
    wide = pa.schema({"id": pa.int64(), "absent": pa.string()})
    assert shardmill.load(folder.location, schema=wide).to_table(filter=field("id") > 0).to_pydict() == {
        "id": [1, 2**40],
        "absent": [None] * 2,
    }
    with pytest.raises(ShardmillError, match="b.parquet does not fit the schema"):
        shardmill.load(folder.location, schema=pa.schema({"id": pa.int32()})).to_table()


def test_a_repo_that_datasets_pushed_is_read_by_config_and_split(hub):
    features = datasets.Features({"x": datasets.Array2D((1, 2), "float32")})
    for config, split, value in [("en", "train", 1), ("en", "test", 2), ("fr", "train", 3)]:
        datasets.Dataset.from_dict({"x": [[[value, 0]]]}, features).push_to_hub(hub.name, config, split=split)
    batch = next(shardmill.load(hub.location, "test", config="en").batches(5))
    assert batch["x"].dtype == "float32" and batch["x"].tolist() == [[[2, 0]]]
    with pytest.raises(ShardmillError, match="several configs; name one of en, fr"):
        shardmill.load(hub.location)
    with pytest.raises(ShardmillError, match="has no split 'test'. It has train"):
        shardmill.load(hub.location, "test", config="fr")


@pytest.mark.slow
def test_a_small_column_or_one_day_of_thirty_transfers_under_five_percent(remote):
    random = np.random.default_rng(0)
    for day in range(30):
        shardmill.push({"id": np.arange(100), "x": random.random((100, 1000), "f4")}, remote.location, f"day-{day:02d}")
    total = sum(map(len, remote.shards().values()))
    for options, rows in [
        ({"columns": ["id"]}, 3000),
        ({"filter": field("partition") == "day-07"}, 100),
        ({"limit": 5}, 5),
    ]:
        remote.server.requests.clear()
        assert shardmill.load(remote.location, cache_size=0).to_table(**options).num_rows == rows
        assert remote.traffic() < 0.05 * total


def test_row_groups_that_cannot_match_are_not_fetched(gcs):
    noise = np.random.default_rng(0).random((4000, 100))
    gcs.put("a.parquet", data := parquet_bytes({"t": np.arange(4000.0), "x": list(noise)}, row_group_size=100))
    assert shardmill.load(gcs.location).to_table(filter=field("t") >= 3950).num_rows == 50
    assert gcs.traffic() < 0.05 * len(data)


def test_a_transient_read_error_repeats_no_row(remote):
    shardmill.push({"id": np.random.default_rng(0).permutation(5000)}, remote.location, shard_size=4000)
    dataset = shardmill.load(remote.location)
    for skip, status in [(3, 503), (5, DROP), (8, 500)]:
        remote.server.fail_next("download", status, skip=skip)
    assert sorted(dataset.to_table()["id"].to_pylist()) == list(range(5000))
    assert {fault.times for fault in remote.server.faults} == {0}


class Trap:
    def __reduce__(self):
        return os.mkdir, (os.environ["TRAP"],)


def test_pickled_objects_are_never_unpickled(cli, folder, tmp_path, monkeypatch):
    monkeypatch.setenv("TRAP", str(tmp_path / "sprung"))
    payload = pickle.dumps(Trap())
    metadata = {"ARROW:extension:name": "arrow.py_extension_type", "ARROW:extension:metadata": payload}
    folder.put(
        "a.parquet",
        parquet_bytes(pa.table([[payload]], schema=pa.schema([pa.field("x", pa.binary(), metadata=metadata)]))),
    )
    dataset = shardmill.load(folder.location)
    assert dataset.to_pandas()["x"][0] == next(dataset.batches(1))["x"][0] == payload
    cli.json("push", folder.location, "--to", folder.another().location)
    np.save(tmp_path / "objects.npy", np.array([Trap()]))
    assert "holds pickled Python objects" in cli.error(
        "push", tmp_path / "objects.npy", "--to", folder.another().location
    )
    assert not (tmp_path / "sprung").exists()


def test_mistakes_are_named(days, tmp_path):
    for call, message in [
        (lambda: days[0].scan(["scor"]), 'no column "scor". The columns are id, score'),
        (lambda: days[0].scan(filter=field("scor") > 1), "the filter cannot be applied"),
        (lambda: days[0].scan(filter="score > 1"), "a filter is a pyarrow expression"),
        (lambda: days[0].scan(path_column="id"), "names that no other column has"),
        (lambda: days[0].batches(8, rank=2, world_size=2), "`world_size` must be an integer of at least 3"),
        (lambda: shardmill.load(tmp_path / "nowhere"), "holds no dataset"),
        (lambda: shardmill.load("ftp://bucket/x"), "is not a location"),
    ]:
        with pytest.raises(ShardmillError, match=message):
            call()


def test_an_abandoned_scan_leaves_no_thread(days):
    def threads():
        return {thread for thread in threading.enumerate() if thread.name.startswith("shardmill")}

    of_other_tests = threads()
    reader = days[0].scan()
    reader.read_next_batch()
    assert threads() - of_other_tests
    del reader
    assert threads() <= of_other_tests


def test_any_zeroed_byte_of_a_selected_column_is_found(folder):
    """Page checksums leave out the header, where a zero turns a byte stream split into plain values."""
    table = pa.table({"x": np.linspace(1, 1.001, 200, dtype="f4"), "other": range(200)})
    shardmill.push(table, folder.location)
    ((path, good),) = folder.shards().items()
    column = pq.read_metadata(pa.BufferReader(good)).row_group(0).column(0)
    assert "BYTE_STREAM_SPLIT" in column.encodings
    dataset = shardmill.load(folder.location)
    for position in (at for at in range(4, 4 + column.total_compressed_size) if good[at]):
        folder.put(path, good[:position] + b"\0" + good[position + 1 :])
        with pytest.raises(ShardmillError, match=f"{path} is damaged"):
            dataset.to_table(["x"])
