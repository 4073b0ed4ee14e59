"""`first` and `last` select periods by time, and other names in natural order, in `load` and in `pull`."""

import pytest

import shardmill
from shardmill.errors import SpecError
from tests.support.places import Folder

HOURS = ["2026-11-01T00", "2026-11-01T01", "2026-11-01T01-0500", "2026-11-01T02"]
NAMES = ["2025-12", "2026-01-05", "2026-01-06", "2026-02-01", *HOURS, "7", "10", "part-2", "part-10", "warmup"]


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    folder = Folder(tmp_path_factory.mktemp("ranges") / "dataset")
    for name in NAMES:
        shardmill.push({"name": [name]}, folder.location, name)
    return folder


@pytest.mark.parametrize(
    ("first", "last", "expected"),
    [
        ("2026-01-06", None, ["2026-01-06", "2026-02-01", *HOURS]),
        (None, "2026-01-05", ["2025-12", "2026-01-05"]),
        ("2026-01", "2026-01", ["2026-01-05", "2026-01-06"]),
        ("2026-11-01", "2026-11-01", HOURS),
        (HOURS[1], HOURS[1], HOURS[1:2]),
        (HOURS[2], HOURS[3], HOURS[2:]),
        ("part-2", "part-10", ["part-2", "part-10"]),
        ("part-3", None, ["part-10", "warmup"]),
        ("7", None, ["7", "10"]),
    ],
)
def test_a_range_has_the_names_of_its_own_kind(dataset, folder, first, last, expected):
    shardmill.Repository(dataset.location).pull(folder.location, first=first, last=last)
    for loaded in (shardmill.load(dataset.location, first=first, last=last), shardmill.load(folder.location)):
        assert loaded.to_table()["name"].to_pylist() == sorted(expected)


@pytest.mark.parametrize(
    ("first", "last", "message"),
    [
        ("2026-1-6", None, "has no partition from 2026-1-6 to the last. It has 10, 2025-12"),
        ("2026-01-06", "2026-01-05", "has no partition from"),
        ("2027-01-01", None, "has no partition from"),
        ("2026-01-05", "warmup", "Give two periods, or two other names"),
    ],
)
def test_a_range_that_names_no_partition_is_an_error(dataset, first, last, message):
    with pytest.raises(SpecError, match=message):
        shardmill.load(dataset.location, first=first, last=last)
