"""A dataset as a sequence of rows."""

import pickle

import numpy as np
import pyarrow as pa
import pytest

import shardmill
from tests.support.id_tables import checked_ids, id_table, small_cuts
from tests.support.training import push_ids

COLUMNS = ["text_nulls", "rank_2", "ragged", "structs", "number_nulls"]


@pytest.mark.parametrize("memory_size", [0, "8kB", "1GB"])
def test_rows_have_their_own_values_however_much_is_kept(folder, memory_size):
    with small_cuts():
        shardmill.push(id_table(COLUMNS, range(400)), folder.location)
        dataset = pickle.loads(pickle.dumps(shardmill.load(folder.location, memory_size=memory_size)))
        for seed, count in enumerate([5, 32, 32, 900]):
            numbers = np.random.default_rng(seed).integers(400, size=count).tolist()
            assert checked_ids(dataset.take(numbers), COLUMNS) == numbers
            rows = dataset.__getitems__(numbers)
            assert checked_ids({name: [row[name] for row in rows] for name in rows[0]}, COLUMNS) == numbers
    assert len(dataset) == 400 and dataset[-1]["id"] == dataset[np.int32(399)]["id"] == 399


def test_a_row_is_the_callers_own_and_the_rows_end(folder):
    shardmill.push({"ids": pa.array([[1, 2], [3]]), "x": np.ones((2, 2)), "n": [None, 5]}, folder.location)
    dataset = shardmill.load(folder.location)
    dataset[0]["ids"][:] = dataset[0]["x"][:] = 0
    assert [(row["ids"].tolist(), row["x"].tolist(), row["n"]) for row in dataset] == [
        ([1, 2], [1, 1], None),
        ([3], [1, 1], 5),
    ]
    for wrong in ("ids", slice(1), 2):
        with pytest.raises(shardmill.ShardmillError, match="number of a row|there is no row 2"):
            dataset[wrong]


def test_pieces_are_kept_up_to_the_stated_size(gcs):
    push_ids(gcs, range(1000), "a")

    def fetched_again(memory_size):
        dataset = shardmill.load(gcs.location, cache_size=0, memory_size=memory_size)
        dataset.take(range(1000))
        gcs.server.requests.clear()
        assert dataset.take(range(1000))["id"].tolist() == list(range(1000))
        return gcs.traffic()

    assert 0 == fetched_again("1MB") < fetched_again("150kB") < fetched_again(0)
