"""Schemas across batches, chunks and nights."""

import duckdb
import pyarrow as pa
import pytest

import shardmill
from shardmill import ShardmillError
from tests.support.places import load_dataset
from tests.support.projects import ids


def test_a_column_that_is_null_on_the_first_night_and_text_on_the_next_is_text(project, folder):
    project.spec(folder).run("a", {"id": [1], "note": [None], "tags": [[]]})
    project.run("b", {"id": [2], "note": ["hello"], "tags": [["x"]]})
    project.run("c", {"id": [3], "note": [None], "tags": [None]})
    expected = {"id": [1, 2, 3], "note": [None, "hello", None], "tags": [[], ["x"], None]}
    assert shardmill.load(folder.location).schema.field("note").type == pa.string()
    assert shardmill.load(folder.location).to_table().to_pydict() == load_dataset(folder)["train"].to_dict() == expected


def test_null_columns_are_promoted_between_batches_and_between_chunks(project, folder):
    shardmill.push([{"id": [1], "note": [None]}, {"id": [2], "note": ["x"]}], folder.location, "a")
    assert b"union_by_name" not in folder.files()["README.md"]
    project.spec(folder, chunks=2).run("b", {"id": [3], "note": [None]}, {"id": [4], "note": ["y"]})
    assert ids(folder, column="note") == [None, "x", None, "y"]


@pytest.mark.parametrize(
    ("night", "message"),
    [
        ({"id": [2], "score": [1], "extra": ["x"]}, 'column "extra" is new'),
        ({"id": [2]}, 'column "score" is missing'),
        ({"id": [2], "score": ["high"]}, 'column "score" is string here but int64'),
    ],
)
def test_drift_is_refused_by_name_before_anything_is_uploaded(project, gcs, night, message):
    project.spec(gcs).run("a", {"id": [1], "score": [5]})
    head = gcs.head()
    with pytest.raises(ShardmillError, match=message):
        project.run("b", night)
    assert gcs.head() == head
    assert not [path for path in gcs.files() if "partition=b" in path]


@pytest.mark.parametrize("kind", ["folder", "hub"])
def test_with_evolution_on_old_rows_read_null_everywhere(project, kind, request):
    place = request.getfixturevalue(kind)
    project.spec(place).run("a", {"id": [1]})
    project.spec(place, allow_new_columns=True).run("b", {"id": [2], "extra": ["x"]})
    expected = [{"id": 1, "extra": None}, {"id": 2, "extra": "x"}]
    assert shardmill.load(place.location).to_table().to_pylist() == expected
    assert (
        list(load_dataset(place, split="train")) == list(load_dataset(place, split="train", streaming=True)) == expected
    )
    assert b"union_by_name" in place.files()["README.md"]
    if kind == "folder":
        query = "select id, extra from read_parquet(?, union_by_name = true) order by id"
        assert duckdb.execute(query, [f"{place.location}/data/*/*/*.parquet"]).fetchall() == [(1, None), (2, "x")]
    with pytest.raises(ShardmillError, match='column "id" is string'):
        project.run("c", {"id": ["three"]})


def test_chunks_that_disagree_publish_nothing(project, folder):
    with pytest.raises(ShardmillError, match='between its chunks: column "id" is float64 here but int64'):
        project.spec(folder, chunks=2).run("a", [1], [2.5])
    assert folder.head() is None


def test_the_only_partition_may_be_replaced_by_another_schema(folder):
    shardmill.push({"id": [1]}, folder.location, "v1")
    shardmill.push({"id": ["one"]}, folder.location, "v1", replace=True)
    assert ids(folder) == ["one"]


def test_the_splits_of_one_partition_must_agree(folder):
    shardmill.push({"id": [1]}, folder.location, "v1")
    with pytest.raises(ShardmillError, match='column "other"'):
        shardmill.push({"id": [1], "other": [2]}, folder.location, "v1", split="test")
