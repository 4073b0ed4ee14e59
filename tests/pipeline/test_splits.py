"""With `split_by`, a key never changes sides."""

import datetime as dt

import numpy as np
import pyarrow as pa
import pytest

from shardmill import ShardmillError
from shardmill.pipeline.splits import split_by_key
from tests.support.projects import ids

FRACTIONS = {"train": 0.8, "test": 0.2}


def keys_in_test(keys):
    return dict(split_by_key(pa.table({"key": keys}), FRACTIONS, "key"))["test"]["key"].to_pylist()


@pytest.mark.slow
def test_no_key_is_in_two_splits_across_overlapping_nights_and_a_deletion(project, folder):
    project.spec(folder, chunks=2, splits=FRACTIONS, split_by="id")
    for night in range(30):
        rows = np.random.default_rng(night).integers(night * 20, night * 20 + 200, 300).tolist()
        project.run(f"n{night:02d}", rows[:100], rows[100:])
    train, test = set(ids(folder)), set(ids(folder, "test"))
    assert not train & test and len(test) / len(train | test) == pytest.approx(0.2, abs=0.04)

    outcome = project.run("n29", rows[1:100], rows[100:])
    assert outcome.replaced and not outcome.warnings
    assert set(ids(folder)) <= train and set(ids(folder, "test")) <= test


def test_a_key_is_its_text_whatever_its_type():
    numbers = keys_in_test(pa.array(range(100), pa.uint8()))
    assert keys_in_test(pa.array(range(100), pa.int64())) == numbers
    assert keys_in_test([str(number) for number in range(100)]) == [str(number) for number in numbers]
    assert keys_in_test([b"%d" % number for number in range(100)]) == [b"%d" % number for number in numbers]
    days = [dt.date(2026, 1, day) for day in range(1, 32)]
    assert list(map(str, keys_in_test(days))) == keys_in_test(list(map(str, days)))


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ({"id": ["a", "b", None]}, 'chunk 0, row 2: column "id" is null'),
        ({"id": [0.5]}, 'column "id" is float64, but `split_by` takes text'),
        ({"name": [1]}, '`split_by` names column "id", but the rows have only "name"'),
    ],
)
def test_rows_without_a_usable_key_are_refused(project, folder, rows, message):
    with pytest.raises(ShardmillError, match=message):
        project.spec(folder, splits=FRACTIONS, split_by="id").run("p", rows)
    assert not folder.shards()


def test_a_key_needs_several_splits(project, folder):
    with pytest.raises(ShardmillError, match="split_by: there is only one split"):
        project.spec(folder, split_by="id").run("p", [1])
