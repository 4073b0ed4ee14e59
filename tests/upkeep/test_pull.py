"""pull: a local copy that is a dataset itself."""

import os

import numpy as np
import pytest

import shardmill
from tests.support.places import Folder, load_dataset, parquet_bytes
from tests.support.projects import ids


@pytest.fixture
def local(tmp_path):
    return Folder(tmp_path / "local")


def test_a_second_pull_fetches_only_what_changed(cli, place, local):
    place.put("README.md", b"---\nlicense: mit\n---\nProse.")
    for day in range(3):
        shardmill.push({"id": [day]}, place.location, f"day-{day}")
    assert cli.json("pull", place.location, local.location)["fetched_files"] == 3
    assert cli.json("pull", place.location, local.location)["fetched_files"] == 0
    assert local.published() == place.published() and b"license: mit" in local.files()["README.md"]

    shardmill.push({"id": [10]}, place.location, "day-1", replace=True)
    cli.json("drop", place.location, "--partition", "day-0")
    local.flip_byte(max(local.shards()), 10)
    assert cli.json("pull", place.location, local.location)["fetched_files"] == 2
    assert cli.json("verify", local.location, "--deep")["ok"]
    assert list(load_dataset(local, split="train")["id"]) == local.globbed() == [10, 2]


def test_a_pull_by_split_and_range_is_a_valid_dataset(cli, gcs, local):
    for day in range(4):
        for split in ("train", "test"):
            shardmill.push({"id": [day + 10 * (split == "test")]}, gcs.location, f"day-{day}", split=split)
    cli.json("pull", gcs.location, local.location, "--split", "test", "--first", "day-1", "--last", "day-2")
    assert {name: list(rows["id"]) for name, rows in load_dataset(local).items()} == {"test": [11, 12]}
    assert cli.json("pull", gcs.location, local.location, "--split", "train", "--first", "day-2")["fetched_files"] == 2
    assert (ids(local), ids(local, "test")) == ([2, 3], [11, 12])
    assert cli.json("verify", local.location)["ok"]
    assert "has no split 'dev'" in cli.error("pull", gcs.location, local.location, "--split", "dev")


def test_an_interrupted_pull_goes_on_inside_a_shard(cli, gcs, local):
    shardmill.push({"id": np.random.default_rng(0).integers(2**63, size=3_000_000)}, gcs.location)
    gcs.server.fail_always("download", 403, skip=1, matching=r"\.parquet")
    cli.error("pull", gcs.location, local.location)
    gcs.server.faults.clear()
    gcs.server.requests.clear()
    cli.json("pull", gcs.location, local.location)
    assert local.shards() == gcs.shards() and gcs.traffic() < 8_000_000


def test_a_plain_dataset_is_pulled_checked_and_kept_current(cli, remote, local):
    for name, row in {"train-0": 1, "train-1": 2, "test-0": 3}.items():
        remote.put(f"data/{name}.parquet", parquet_bytes({"id": [row]}))
    assert cli.json("pull", remote.location, local.location, "--split", "train")["fetched_files"] == 2
    remote.put("data/train-0.parquet", None)
    remote.put("data/train-1.parquet", parquet_bytes({"id": [20]}))
    assert cli.json("pull", remote.location, local.location)["fetched_files"] == 2
    assert cli.json("pull", remote.location, local.location)["fetched_files"] == 0
    assert (ids(local), ids(local, "test")) == ([20], [3])


def test_a_pull_never_overwrites_another_dataset(cli, gcs, local):
    shardmill.push({"id": [1]}, gcs.location)
    shardmill.push({"id": [2]}, local.location)
    assert "holds another dataset" in cli.error("pull", gcs.location, local.location)
    assert ids(local) == [2]


@pytest.fixture(params=["with checksums", "without"])
def pulled(request, cli, place, local):
    """A copy of two plain files. Some copies have no checksums of what was downloaded."""
    for name, number in {"a": 1, "b": 2}.items():
        place.put(f"{name}.parquet", parquet_bytes({"id": [number]}))
    cli.json("pull", place.location, local.location)
    for file in local.root.rglob("*"):
        if file.suffix == ".crc32c" and request.param == "without":
            file.unlink()
        else:
            os.utime(file, ns=(file.stat().st_mtime_ns - 60 * 10**9,) * 2)  # the pull was a minute ago
    return place


@pytest.mark.parametrize("upstream", [[1], [10], None])
def test_an_edited_plain_file_is_neither_replaced_nor_deleted(cli, pulled, local, upstream):
    local.put("a.parquet", parquet_bytes({"id": [7]}))
    if upstream != [1]:
        pulled.put("a.parquet", upstream and parquet_bytes({"id": upstream}))
    assert "a.parquet is not as `pull` wrote it" in cli.error("pull", pulled.location, local.location)
    assert ids(local) == [7, 2]
    local.put("a.parquet", None)
    cli.json("pull", pulled.location, local.location)
    assert ids(local) == [*(upstream or ()), 2]


def test_a_damaged_plain_file_is_mended_and_an_untouched_one_follows_the_source(cli, pulled, local):
    local.put("a.parquet", local.files()["a.parquet"][:-20])
    pulled.put("b.parquet", parquet_bytes({"id": [20, 21]}))
    assert cli.json("pull", pulled.location, local.location)["fetched_files"] == 2
    assert ids(local) == [1, 20, 21]


def test_a_file_that_is_what_the_source_has_is_no_edit(cli, pulled, local):
    local.put("a.parquet", local.files()["a.parquet"])
    for place in (local, pulled):
        place.put("b.parquet", parquet_bytes({"id": [20, 21]}))
    cli.json("pull", pulled.location, local.location)
    assert ids(local) == [1, 20, 21]
