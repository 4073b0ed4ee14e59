"""What released versions have stored or promised. None of the expected values here may change."""

import datetime as dt
import json
import shutil

import numpy as np
import pyarrow as pa
import pytest

import shardmill
from shardmill.pipeline.splits import split_by_key, split_rows
from tests.support.misread_inputs import MISREAD, STORED
from tests.support.places import Folder
from tests.support.projects import ids
from tests.support.releases import EARLY_STATE, FIXTURES, REST_OF_EARLY_EPOCH, resumed, store_fixture, store_replaced

FIRST = {
    "id": np.array([1, 2, 3], "i4"),
    "x": np.arange(12, dtype="f4").reshape(3, 2, 2),
    "text": ["é", None, ""],
    "tags": [["a"], [], None],
    "point": [{"on": True, "day": dt.date(2026, 1, 5)}, None, {"on": False, "day": None}],
}


@pytest.fixture
def format_1(tmp_path):
    return Folder(shutil.copytree(FIXTURES / "format-1", tmp_path / "format-1"))


def test_a_dataset_in_format_1_opens_whole(cli, format_1):
    assert cli.json("verify", format_1.location, "--deep")["rows"] == 5
    rows = shardmill.load(format_1.location).to_table().to_pydict()
    first = {name: values.tolist() if hasattr(values, "tolist") else values for name, values in FIRST.items()}
    assert {name: values[1:] for name, values in rows.items()} == {**first, "late": [None] * 3}
    assert (rows["id"][0], rows["late"][0]) == (4, 1.5)
    assert shardmill.load(format_1.location, "test").to_table(["id"]).to_pydict() == {"id": [5]}


def test_rows_that_an_earlier_release_pushed_are_known_again(format_1):
    assert not shardmill.push(FIRST, format_1.location).changed
    shardmill.push({"id": np.array([6], "i4")}, format_1.location, "zz", allow_new_columns=True)
    assert shardmill.load(format_1.location).to_table()["id"].to_pylist() == [4, 1, 2, 3, 6]


def test_a_saved_training_state_resumes_in_the_same_order(format_1):
    batches = shardmill.load(format_1.location).batches(1, shuffle=True)
    batches.load_state_dict(
        {
            "snapshot": "7f21a52df71181be04dd",
            "revision": None,
            "split": "train",
            "shuffle": True,
            "seed": 3,
            "epoch": 2,
            "rank": 0,
            "world_size": 1,
            "remainder": "drop",
            "share": [0, 4],
            "rows": 1,
        }
    )
    assert [batch["id"].item() for batch in batches] == [4, 1, 3]


def test_a_seed_gives_the_same_order_and_a_state_the_same_rest(folder):
    def order(batches):
        return " ".join(str(row) for batch in batches for row in batch["id"])

    for number in range(3):
        shardmill.push({"id": range(10 * number, 10 * number + 10)}, folder.location, "abc"[number])
    dataset = shardmill.load(folder.location)
    full, sliding = (dataset.batches(4, True, 1, epoch=2, shuffle_bytes=memory) for memory in ("1GB", "900B"))
    assert order(full) == "13 26 21 12 29 6 23 17 9 0 22 15 20 19 16 11 25 3 18 28 24 10 5 2 1 7 27 14 8 4"
    assert order(sliding) == "8 7 1 9 3 0 20 6 4 26 2 29 28 24 5 23 27 25 22 21 14 12 10 17 16 19 18 15 13 11"

    layout = {"world_size": 2, "workers": 1, "batch_size": 4, "drop_last": False, "remainder": "drop"}
    state = {"snapshot": dataset.snapshot, "revision": None, "split": "train", "shuffle": True, "seed": 1, "epoch": 2}
    resumed = dataset.batches(30, True)
    resumed.load_state_dict(state | {"rows": 4, "stages": [layout | {"shuffle_rows": 10, "done": 4}]})
    assert order(resumed) == "6 18 17 10 19 16 11 29 20 9 27 1 15 2 23 8 5 28 24 13 12 26"


def test_rows_stay_in_their_splits():
    found = dict(split_rows(pa.table({"id": range(20)}), {"train": 0.75, "test": 0.25}, 7, 0))
    assert found["test"]["id"].to_pylist() == [4, 8, 16]


def test_keys_stay_in_their_splits():
    found = dict(split_by_key(pa.table({"id": range(20)}), {"train": 0.75, "test": 0.25}, "id"))
    assert found["test"]["id"].to_pylist() == [0, 7, 9, 11, 14]


def test_a_state_saved_before_a_replacement_and_a_drop_resumes(place):
    revision = store_replaced(place)
    assert ids(place) == [100, 101, 20, 21]
    assert resumed(place, revision) == REST_OF_EARLY_EPOCH


@pytest.mark.parametrize(("name", "rows"), [("format-1-emptied", 0), ("format-1-pulled", 3)])
def test_an_emptied_and_a_pulled_dataset_are_sound(cli, folder, name, rows):
    store_fixture(folder, name)
    assert cli.json("verify", folder.location, "--deep")["rows"] == shardmill.load(folder.location).num_rows == rows


def test_a_dataset_in_format_2_opens_whole_with_its_log_and_tags(cli, place):
    store_fixture(place, "format-2")
    assert cli.json("verify", place.location, "--deep")["ok"] and ids(place) == [100, 101, 20, 21, 30]
    operations = [commit.operation for commit in shardmill.Repository(place.location).log()]
    assert operations == ["push", "tag", "upgrade", *["format 1"] * 5]
    if not place.location.startswith("hf:"):  # a repo has earlier snapshots in its revisions, not in its files
        assert shardmill.load(place.location, snapshot="early").snapshot == EARLY_STATE["snapshot"]
        assert resumed(place, None) == REST_OF_EARLY_EPOCH


@pytest.mark.parametrize("name", MISREAD)
def test_a_dataset_of_misread_values_opens_as_it_was_stored(cli, folder, name):
    store_fixture(folder, f"format-1-misread/{name}")
    assert cli.json("verify", folder.location, "--deep")["ok"]
    assert shardmill.load(folder.location).to_table().to_pylist() == STORED[name]


@pytest.mark.parametrize(
    ("name", "refusal"),
    [
        ("range_index", '"sensor" is new'),
        ("far_int96", "outside the years 1677 to 2262"),
        ("date_then_datetime", "timestamp.* here but date32"),
        ("rows_of_lists", r"int64\[null\] here but int64"),
    ],
)
def test_a_dataset_of_misread_columns_refuses_the_right_ones(folder, tmp_path, monkeypatch, name, refusal):
    store_fixture(folder, f"format-1-misread/{name}")
    monkeypatch.chdir(tmp_path)
    data, _ = MISREAD[name]()
    head = folder.head()
    with pytest.raises(shardmill.ShardmillError, match=refusal):
        shardmill.push(data, folder.location)
    assert folder.head() == head


@pytest.mark.parametrize("name", MISREAD)
def test_a_partition_of_misread_values_is_mended_by_replacing_it(folder, tmp_path, monkeypatch, name):
    store_fixture(folder, f"format-1-misread/{name}")
    monkeypatch.chdir(tmp_path)
    data, right_rows = MISREAD[name]()
    (partition,) = json.loads(folder.head())["partitions"]
    shardmill.push(data, folder.location, partition, replace=True)
    assert shardmill.load(folder.location).to_table().to_pylist() == right_rows


@pytest.mark.parametrize(
    ("options", "state", "message"),
    [
        ({"world_size": 2}, {}, "saved with world_size=1, but this iterator has 2"),
        ({"drop_last": True}, {}, "saved with another batch size, `drop_last`, or number of loader workers"),
        ({}, {"stages": [{"ranks": 8}]}, "stages are not as this release of shardmill saves them"),
    ],
)
def test_a_state_that_cannot_be_followed_is_refused(folder, options, state, message):
    store_replaced(folder)
    batches = shardmill.load(folder.location).batches(2, shuffle=True, **options)
    with pytest.raises(shardmill.ShardmillError, match=message):
        batches.load_state_dict(EARLY_STATE | state)
