"""A `datasets.Dataset` or `IterableDataset` is pushed as its rows."""

import itertools

import datasets
import pytest
from PIL import Image

import shardmill
from shardmill import ShardmillError
from shardmill.sources.generator import Chunk, call_generator
from tests.support.places import load_dataset

ROWS = [{"ids": [number] * number, "mask": [1] * number} for number in (3, 1, 2)]


def stored(folder, data, **options):
    shardmill.push(data, folder.location, **options)
    return shardmill.load(folder.location).to_table().to_pylist()


@pytest.mark.parametrize(
    "form",
    [
        lambda dataset: dataset,
        lambda dataset: dataset.with_format("numpy", columns=["ids"]),
        lambda dataset: dataset.to_iterable_dataset().with_format("numpy"),
        lambda dataset: dataset.to_iterable_dataset().map(lambda row: row),
        lambda dataset: [dataset.take(1), dataset.skip(1)],
    ],
)
def test_rows_of_lists_stay_whole_and_in_the_datasets_order(folder, form):
    dataset = datasets.Dataset.from_list(ROWS).select([2, 0, 1])
    assert stored(folder, form(dataset)) == [ROWS[2], ROWS[0], ROWS[1]]


def test_a_generator_may_return_a_dataset():
    dataset = datasets.Dataset.from_list(ROWS)
    assert list(call_generator(lambda chunk: dataset, Chunk(0, "p", 0, {}), None)) == [dataset]


@pytest.mark.parametrize("streamed", [False, True])
def test_features_arrive_with_the_rows(folder, streamed):
    features = datasets.Features(
        label=datasets.ClassLabel(names=["no", "yes"]), grid=datasets.Array2D((1, 2), "int8"), n=datasets.Value("int16")
    )
    rows = [{"label": 1, "grid": [[1, 2]], "n": 5}]
    make = datasets.IterableDataset.from_generator if streamed else datasets.Dataset.from_list
    assert stored(folder, make((lambda: iter(rows)) if streamed else rows, features=features)) == rows
    assert load_dataset(folder, split="train").features == features


def test_a_stream_that_changes_between_readings_is_refused(folder):
    counter = itertools.count()
    stream = datasets.IterableDataset.from_generator(lambda: iter([{"n": next(counter)}]))
    with pytest.raises(ShardmillError, match=r"other rows when it was read again.*iter\(\[data\]\)"):
        shardmill.push(stream, folder.location)
    assert len(stored(folder, iter([stream]), partition="p")) == 1


def test_rows_of_lists_are_refused_by_a_dataset_of_single_values(folder):
    shardmill.push({"ids": [7], "mask": [1]}, folder.location, partition="tokens")
    dataset = datasets.Dataset.from_list(ROWS)
    with pytest.raises(ShardmillError, match=r'"ids" is int64\[null\] here but int64'):
        shardmill.push(dataset, folder.location)
    assert stored(folder, dataset, partition="tokens", replace=True) == ROWS


def test_a_stream_without_features_may_hold_pictures(folder):
    stream = datasets.Dataset.from_dict({"width": [2, 3]}).to_iterable_dataset()
    shardmill.push(stream.map(lambda row: {"image": Image.new("L", (row["width"], 1))}), folder.location)

    assert [row["image"].size for row in load_dataset(folder, split="train")] == [(2, 1), (3, 1)]


def test_a_row_or_a_dict_of_splits_in_place_of_a_batch_gets_advice(folder):
    for row in ({"text": "hello", "ids": [1]}, {"ids": [1, 2], "tags": ["a"]}):
        with pytest.raises(ShardmillError, match="If this is one row, pass rows as"):
            shardmill.push([row], folder.location)
    with pytest.raises(ShardmillError, match="Push each split by itself"):
        shardmill.push(datasets.DatasetDict(train=datasets.Dataset.from_list(ROWS)), folder.location)
