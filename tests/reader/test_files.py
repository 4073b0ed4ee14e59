"""`dataset.files` gives other readers the rows of one snapshot."""

import duckdb
import polars
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from huggingface_hub import HfFileSystem

import shardmill
from shardmill import ShardmillError
from shardmill.metadata import paths
from tests.support.places import Folder, parquet_bytes


def read_by_both(dataset):
    rows = [number for (number,) in duckdb.read_parquet(dataset.files).select("id").fetchall()]
    assert polars.scan_parquet(dataset.files).collect()["id"].to_list() == rows
    return rows


def three_days(place):
    for day in (1, 2, 3):
        shardmill.push({"id": [day, 10 * day]}, place.location, f"2026-01-0{day}")
    return place


def test_the_files_are_those_of_the_split_and_the_range(folder):
    shardmill.push({"id": [7]}, three_days(folder).location, "2026-01-02", split="test")
    assert read_by_both(shardmill.load(folder.location)) == [1, 10, 2, 20, 3, 30]
    assert read_by_both(shardmill.load(folder.location, first="2026-01-02", last="2026-01-02")) == [2, 20]
    assert read_by_both(shardmill.load(folder.location, "test")) == [7]


def test_replaced_shards_are_read_until_they_expire(folder):
    before = shardmill.load(three_days(folder).location)
    shardmill.push({"id": [5]}, folder.location, "2026-01-02", replace=True)
    assert read_by_both(before) == [1, 10, 2, 20, 3, 30]
    assert read_by_both(shardmill.load(folder.location, snapshot=before.snapshot)) == [1, 10, 2, 20, 3, 30]
    assert read_by_both(shardmill.load(folder.location)) == [1, 10, 5, 3, 30]
    shardmill.Repository(folder.location).gc(0)
    with pytest.raises(ShardmillError, match="has expired"):
        read_by_both(before)


def test_a_shard_that_a_publish_has_yet_to_move_is_read_and_a_lost_one_is_named(folder):
    path, data = min(three_days(folder).shards().items())
    folder.put(path, None)
    with pytest.raises(ShardmillError, match=f"{path} is missing. `shardmill verify`"):
        read_by_both(shardmill.load(folder.location))
    folder.put(paths.held(path), data)
    assert read_by_both(shardmill.load(folder.location)) == [1, 10, 2, 20, 3, 30]


def test_plain_files_are_named_so_that_no_reader_takes_them_for_patterns(tmp_path):
    for name, number in {"set[1]": 1, "set1": 2}.items():
        Folder(tmp_path / name).put("train.parquet", parquet_bytes({"id": [number]}))
        Folder(tmp_path / name).put("test.parquet", parquet_bytes({"id": [-number]}))
    assert read_by_both(shardmill.load(tmp_path / "set[1]")) == [1]
    assert read_by_both(shardmill.load(tmp_path / "set1", "test")) == [-2]
    assert read_by_both(shardmill.load(tmp_path / "set1" / "train.parquet")) == [2]


def test_a_bucket_gives_urls(gcs):
    before = shardmill.load(three_days(gcs).location)
    shardmill.push({"id": [5]}, gcs.location, "2026-01-02", replace=True)
    stored = {f"{gcs.location}/{path}": pa.BufferReader(data) for path, data in gcs.files().items()}
    assert [pq.read_table(stored[url])["id"].to_pylist() for url in before.files] == [[1, 10], [2, 20], [3, 30]]
    gcs = gcs.another()
    gcs.put("a.parquet", parquet_bytes({"id": [1]}))
    assert shardmill.load(gcs.location).files == [f"{gcs.location}/a.parquet"]


@pytest.mark.parametrize("config", ["", "/text"])
def test_the_hubs_urls_name_their_commit(hub, config):
    def read(files):
        return [pq.read_table(pa.BufferReader(HfFileSystem().read_bytes(url)))["id"].to_pylist() for url in files]

    hub.location += config
    before = shardmill.load(three_days(hub).location)
    files = before.files
    shardmill.push({"id": [5]}, hub.location, "2026-01-02", replace=True)
    earlier = shardmill.load(hub.location, snapshot=before.snapshot)
    assert read(files) == read(earlier.files) == [[1, 10], [2, 20], [3, 30]]
    assert read(shardmill.load(hub.location).files) == [[1, 10], [5], [3, 30]]
