"""A spec's checks refuse an unusual partition, and the next run does what the user would expect."""

import numpy as np
import pytest

from shardmill import ShardmillError
from tests.support.projects import ids


def test_p30_rows_that_arrive_after_a_refusal_are_generated(project, place, caplog):
    with pytest.raises(ShardmillError, match="found 0. Nothing was published. A new run makes the rows again"):
        project.spec(place, chunks=2).run("p", [], [])
    project.run("p", [1], [2])
    assert ids(place) == [1, 2] and "because their rows failed these same checks" in caplog.text


def test_p30_finished_chunks_are_kept_if_only_the_check_was_changed(project, place):
    for min_rows in (5, 4):
        with pytest.raises(ShardmillError, match="found 2"):
            project.spec(place, chunks=2, checks={"min_rows": min_rows}).run("p", [1], [2])
    project.spec(place, chunks=2).run("p")
    assert (project.calls(), ids(place)) == ([0, 1], [1, 2])
    assert not [path for path in place.files() if "/runs/" in path]


def test_a_refusal_does_not_cost_the_chunks_of_a_later_attempt(project, folder):
    with pytest.raises(ShardmillError, match="found 0"):
        project.spec(folder, chunks=2).run("p", [], [])
    with pytest.raises(ShardmillError, match="upstream service is down"):
        project.upstream("p", [1], [2], fail_at=1).run("p")
    project.calls()
    project.upstream().run("p")
    assert (project.calls(), ids(folder)) == ([1], [1, 2])


@pytest.mark.parametrize(("rows", "is_usual"), [(49, False), (50, True), (200, True), (201, False)])
def test_rows_are_compared_with_the_median_of_recent_partitions(project, folder, rows, is_usual):
    project.spec(folder, checks={"max_rows_factor": 2})
    for name, count in {"a": 5, "b": 100, "c": 1000}.items():  # too few to judge one another
        project.run(name, range(count))
    if is_usual:
        assert project.run("d", range(rows)).changed
    else:
        with pytest.raises(
            ShardmillError, match=f"count of 100, the median of 3 neighbouring .* a row count of {rows}"
        ):
            project.run("d", range(rows))


def test_a_backfilled_day_is_compared_with_its_neighbours_and_never_with_itself(project, folder):
    project.spec(folder)
    for day in range(10, 26):
        project.run(f"day{day}", range(10 if day < 18 else 1000))
    project.spec(folder, checks={"max_rows_factor": 1.5})
    assert project.run("day09", range(11)).changed and project.run("day25", range(1100)).changed
    with pytest.raises(ShardmillError, match="expected a row count of 10,"):
        project.run("day15", range(1000))


def test_a_generator_that_starts_to_yield_zeros_is_refused_by_its_size_ratio(project, folder):
    project.spec(folder, checks={"max_ratio_factor": 2})
    for night in range(4):
        project.run(f"n{night}", np.random.default_rng(night).integers(2**62, size=2000).tolist())
    with pytest.raises(ShardmillError, match=r"expected a size ratio of 1\.0\d\d.*`max_ratio_factor`.*ratio of 0\.0"):
        project.run("n4", [0] * 2000)
