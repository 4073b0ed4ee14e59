"""No two specs or chunks share a seed unasked, and no rerun changes one."""

from datetime import datetime, timedelta

import pytest

import shardmill
from shardmill.sources.seeds import chunk_seed
from tests.support.projects import ids

DAY, NEXT = "2026-01-05", "2026-01-06"
FORMER = {DAY: 3295602818, NEXT: 3847884112}  # of chunk 0, as format 3 gave them


def seeds(project, place, partition=DAY, name="test", **source):
    code = "def generate(chunk): yield {'id': [chunk.seed]}"
    project.spec(place, code=code, name=name, source={"python": "rows.py:generate", **source}).run(
        partition, replace=True
    )
    return ids(place)


def test_two_specs_with_one_generator_differ_unless_they_name_one_seed(project, folder):
    practice, exam = (seeds(project, folder.another(), name=name) for name in ("practice", "exam"))
    assert practice != exam and seeds(project, folder.another(), name="exam", seed="practice") == practice


@pytest.mark.parametrize("none", ["none", "None"])
def test_none_gives_the_former_seeds_and_the_dataset_keeps_to_them(project, folder, none):
    assert seeds(project, folder, seed=none) == [FORMER[DAY]]
    assert seeds(project, folder, NEXT) == list(FORMER.values()) == seeds(project, folder)


def test_a_dataset_that_has_recorded_no_seed_has_the_former_ones(project, folder):
    shardmill.push({"id": [0]}, folder.location, "2026-01-01")
    assert seeds(project, folder) == [0, FORMER[DAY]]


def test_the_seed_outlasts_a_new_name_a_drop_and_a_copy(project, folder):
    expected = [chunk_seed("first", day, 0) for day in (DAY, NEXT)]
    assert seeds(project, folder, name="first") == expected[:1] == seeds(project, folder, name="second")
    shardmill.Repository(folder.location).sync((copy := folder.another()).location)
    shardmill.Repository(folder.location).drop([DAY])
    assert seeds(project, folder, NEXT, name="second") == expected[1:]
    assert seeds(project, folder, name="second") == expected == seeds(project, copy, NEXT, name="second")


def test_a_new_seed_makes_partitions_stale_and_the_recorded_one_does_not(project, folder):
    (first,) = seeds(project, folder)
    seeds(project, folder, NEXT, seed="test")
    assert not shardmill.Repository(project.path).status().stale
    seeds(project, folder, NEXT, seed=7)
    assert shardmill.Repository(project.path).status().stale == (DAY,)
    assert seeds(project, folder, seed=7) == [chunk_seed("7", day, 0) for day in (DAY, NEXT)] and first not in ids(
        folder
    )


def test_no_two_chunks_of_any_periods_share_a_seed():
    def periods(step, count, pattern):
        return [(datetime(2000, 1, 1) + number * step).strftime(pattern) for number in range(count)]

    hours = [*periods(timedelta(hours=1), 3000, "%Y-%m-%dT%H"), "2000-01-02T02+0100"]
    for names in (hours, periods(timedelta(days=5), 7000, "%Y-%m-%d")):
        found = [chunk_seed("walks", name, index) for name in names for index in (*range(40), 9999)]
        assert len(set(found)) == len(found) and 0 <= min(found) < max(found) < 2**32
