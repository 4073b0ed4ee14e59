from functools import partial
from unittest.mock import patch

import numpy as np
import pytest
from PIL import Image

import shardmill
from shardmill.reader.sampling import sample_rows
from tests.support.id_tables import checked_ids, id_table, small_cuts

COLUMNS = ["rank_2", "ragged_nulls", "text", "structs"]


@pytest.mark.parametrize(("size", "count"), [(0.1, 30), (7, 7), (1, 1), (1.0, 300), (0, 0), (999, 300), (1e-9, 1)])
def test_a_sample_has_so_many_different_rows_with_their_own_values(folder, size, count):
    with small_cuts():
        shardmill.push(id_table(COLUMNS, range(300)), folder.location)
        ids = checked_ids(shardmill.load(folder.location).sample(size), COLUMNS)
    assert ids == sorted(set(ids)) and len(ids) == count


def test_the_seed_decides_and_a_large_dataset_is_read_only_in_part_with_the_same_chance_for_all(folder):
    for night in range(20):
        shardmill.push({"id": np.arange(50) + 50 * night}, folder.location, f"n{night:02d}", effort="fast")
    dataset = shardmill.load(folder.location)
    with patch("shardmill.reader.dataset.sample_rows", partial(sample_rows, fewest_pieces=4)):
        samples = [dataset.sample(15, seed)["id"].to_numpy() for seed in range(150)]
        assert dataset.sample(15, 0)["id"].to_pylist() == samples[0].tolist() != samples[1].tolist()
    assert max(len(set(ids // 50)) for ids in samples) == 4
    assert np.bincount(np.concatenate(samples) // 250).min() > 450


def test_a_pushed_sample_keeps_its_features(folder):
    rows = {"image": [Image.new("L", (2, 2), shade) for shade in range(10)], "kind": ["cat", "dog"] * 5}
    shardmill.push(rows, folder.location, columns={"kind": {"dtype": "label", "names": ["dog", "cat"]}})
    dataset, laptop = shardmill.load(folder.location), folder.another().location
    shardmill.push(dataset.sample(4), laptop)
    assert shardmill.load(laptop).schema.equals(dataset.schema, check_metadata=True)
    assert shardmill.load(laptop).to_table().to_pylist() == dataset.sample(4).to_pylist()


@pytest.mark.parametrize("size", [-1, 1.5, 100.0, "1%", True, float("nan")])
def test_a_size_that_is_neither_a_number_of_rows_nor_a_share_is_refused(folder, size):
    shardmill.push({"id": [1]}, folder.location)
    with pytest.raises(shardmill.ShardmillError, match="a sample's size is"):
        shardmill.load(folder.location).sample(size)
