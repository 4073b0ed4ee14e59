"""Several destinations: every guard holds at each, and the advice for one that lags loses nothing."""

import numpy as np
import pytest

import shardmill
from shardmill import Repository, ShardmillError
from tests.support.faults import before_first_write
from tests.support.projects import ids
from tests.support.releases import store_fixture


@pytest.fixture
def old(place):
    return place


@pytest.fixture
def new(place):
    return place.another()


def locations(*places):
    return [place.location for place in places]


def csv(folder, name, *rows):
    (folder / name).write_text("\n".join(["id", *map(str, rows)]))
    return folder / name


def test_a_push_that_a_replica_would_refuse_publishes_nothing_anywhere(new, old):
    shardmill.push({"id": [1]}, old.location, "p")
    files = old.files()
    with pytest.raises(ShardmillError, match=f"{old.location}: partition p already holds other rows"):
        shardmill.push({"id": [2]}, locations(new, old), "p")
    with pytest.raises(ShardmillError, match="already holds other rows"):
        shardmill.push(iter([{"id": [2]}]), locations(new, old), "p")
    with pytest.raises(ShardmillError, match=f"{old.location}: partition q does not fit"):
        shardmill.push({"other": [2]}, locations(new, old), "q")
    assert new.head() is None and (old.head(), old.globbed()) == (files["_shardmill/head.json"], [1])

    outcome = shardmill.push({"id": [2, 3]}, locations(new, old), "p", replace=True)
    assert ids(new) == ids(old) == [2, 3]
    assert f"Replaced 1 row with 2 in partition p at {old.location}" in str(outcome)


def test_a_pushed_split_leaves_a_replicas_other_splits_alone(cli, new, old):
    shardmill.push({"id": [1]}, old.location, "p")
    shardmill.push({"id": [2]}, locations(new, old), "p", split="test")
    assert (ids(old), ids(old, "test"), new.globbed()) == ([1], [2], [2])
    cli.follow("\n".join(Repository(locations(new, old)).verify().problems))
    assert new.published() == old.published() and ids(new) == [1]


def test_a_file_that_a_replica_has_is_not_doubled_there(new, old, tmp_path):
    first, second = csv(tmp_path, "a.csv", 1), csv(tmp_path, "b.csv", 2)
    shardmill.push(first, old.location, "p")
    files = old.files()
    with pytest.raises(ShardmillError, match=rf"{old.location}: some of these files are already published.*a\.csv"):
        shardmill.push([first, second], locations(new, old))
    assert new.head() is None
    assert shardmill.push(first, locations(new, old)).changed
    assert ids(new) == ids(old) == [1] and old.files() == files

    shardmill.push(first, locations(old, new))  # each has it, under a name of its own
    (problem,) = Repository(locations(old, new)).verify().problems
    assert "would double them" in problem and "`shardmill" not in problem
    assert ids(new) == ids(old) == [1]


def test_a_partition_is_not_copied_to_a_replica_that_has_some_of_its_files(new, old, tmp_path):
    first, second = csv(tmp_path, "a.csv", 1), csv(tmp_path, "b.csv", 2)
    shardmill.push([first, second], old.location, "p")
    shardmill.push(second, new.location, "q")
    with pytest.raises(ShardmillError, match="already holds in partition q"):
        shardmill.push(first, locations(old, new))
    assert ids(new) == [2]


def test_a_guard_holds_again_at_the_replicas_commit(new, old, monkeypatch):
    shardmill.push({"id": [0]}, locations(new, old), "a")
    before_first_write(new, monkeypatch, "head.json", lambda: shardmill.push({"id": [1]}, old.location, "p"))
    with pytest.raises(ShardmillError, match=r"but not at destination `to2`.*was changed by another run"):
        shardmill.push({"id": [2]}, locations(new, old), "p")
    assert (ids(new), ids(old)) == ([0, 2], [0, 1])
    (problem,) = Repository(locations(new, old)).verify().problems
    assert "neither copy is known to be the newer" in problem and "`shardmill" not in problem


def test_a_sync_that_is_overtaken_ends_as_its_source_now_is(new, old, monkeypatch):
    both = Repository(locations(old, new))
    shardmill.push({"id": [0]}, locations(old, new), "a")
    for name, row in {"p": 1, "q": 2}.items():
        shardmill.push({"id": [row]}, old.location, name)

    def meanwhile():
        shardmill.push({"id": [10]}, locations(old, new), "p", replace=True)
        both.drop("q")
        shardmill.push({"id": [3]}, old.location, "r")

    before_first_write(new, monkeypatch, "head.json", meanwhile)
    Repository(old.location).sync(new.location)
    assert ids(new) == new.globbed() == [0, 10, 3]
    assert both.verify().ok


@pytest.mark.parametrize("replica_is_new", [False, True])
@pytest.mark.parametrize("first", ["drop", "publish"])
@pytest.mark.slow
def test_after_a_drop_races_a_publish_both_have_the_partition_or_neither(
    project, new, old, monkeypatch, first, replica_is_new
):
    project.spec(*([old] if replica_is_new else [old, new])).run("a", [0])
    project.spec(old, new)
    drop, publish = lambda: Repository(project.path).drop("p"), lambda: project.run("p", [1])
    if first == "drop":
        project.run("p", [2])
    before_first_write(new, monkeypatch, "head.json", publish if first == "drop" else drop)
    (drop if first == "drop" else publish)()
    assert ("p" in old.published(), "p" in new.published()) == (first == "drop",) * 2
    assert len(new.globbed()) == shardmill.load(new.location).num_rows


def test_a_run_says_what_a_new_destination_lacks(cli, project, new, old):
    for night in range(3):
        project.spec(old).run(f"night-{night}", [night])
    (warning,) = project.spec(old, new).run("night-3", [3]).warnings
    assert f"{new.location}: it is behind {old.location}: it lacks 3 partitions (night-0, night-1, night-2)" in warning
    assert cli.follow(warning) == 1
    assert ids(new) == [0, 1, 2, 3] and project.run("night-3").warnings == ()


def test_a_lost_primary_is_refilled_from_the_replica(cli, project, new, old):
    project.spec(old).run("a", [1])
    project.spec(new, old)
    message = cli.error("verify", project.path)
    assert f"{new.location}: it is behind {old.location}" in message and message.count("is behind") == 1
    cli.follow(message)
    assert ids(new) == ids(old) == [1] and cli.json("verify", project.path)["ok"]


@pytest.mark.parametrize("order", [1, -1], ids=["as they were", "reordered"])
@pytest.mark.slow
def test_the_advice_for_destinations_that_lag_leaves_both_complete_and_newest(cli, project, new, old, order):
    for name in "abcd":
        project.spec(old, new).run(name, [0])
    for row in (1, 2, 3):
        project.spec(old).run("a", [row])
    project.run("e", [5])
    Repository(project.path).drop("c")
    project.spec(new).run("b", [4])

    project.spec(*[old, new][::order])
    message = cli.error("verify", project.path)
    assert (
        f"{new.location}: it is behind {old.location}: it lacks 1 partition (e) and has older rows in partition a"
        in message
    )
    assert f"{old.location}: it is behind {new.location}: it has older rows in partition b" in message
    cli.follow(message)
    assert ids(old) == ids(new) == [3, 4, 0, 5]
    assert cli.json("verify", project.path)["ok"]


def test_sync_never_rolls_a_partition_back_and_says_what_it_replaces(cli, new, old):
    for name in "ab":
        shardmill.push({"id": [0]}, locations(old, new), name)
    shardmill.push({"id": [1]}, new.location, "a", replace=True)
    shardmill.push({"id": [2, 3]}, old.location, "b", replace=True)
    said = cli("sync", old.location, new.location).out
    assert ids(new) == [1, 2, 3]
    assert "Newer there, and left as it is: partition a" in said and "Replaced 1 row with 2 in partition b" in said


def test_a_drop_at_a_replica_alone_is_not_spread_to_the_last_copy(cli, project, new, old):
    project.spec(old, new).run("a", [1])
    cli.json("drop", new.location, "--partition", "a")
    cli.follow(cli.error("verify", project.path))
    assert ids(old) == ids(new) == [1]


def test_a_run_that_overrules_a_newer_replica_is_then_the_newest(cli, project, new, old):
    third = old.another()
    project.spec(old, new, third).run("a", [1])
    project.spec(new, third).run("a", [2])
    project.spec(old, new).run("a", [1])
    cli.follow(cli.error("verify", project.spec(old, new, third).path))
    assert ids(old) == ids(new) == ids(third) == [1]


def test_copies_in_format_1_are_of_unknown_order(folder, gcs):
    store_fixture(folder, "format-1-replaced")
    store_fixture(gcs, "format-1-hub/1")
    problems = "\n".join(Repository(locations(folder, gcs)).verify().problems)
    assert "in partition a, and neither copy is known to be the newer" in problems
    assert f"`shardmill sync {gcs.location} {folder.location} --partition b`" in problems


@pytest.mark.parametrize("first", ["batch", "rounded", "iterator", "file", "run"])
@pytest.mark.parametrize("second", ["batch", "file"])
def test_rows_in_a_named_partition_are_known_however_they_came(project, folder, tmp_path, first, second):
    rows = {"x": np.array([0.1, 0.2, 0.3])}
    (tmp_path / "rows.csv").write_text("x\n0.1\n0.2\n0.3\n")
    given = {"batch": rows, "rounded": rows, "iterator": iter([rows]), "file": tmp_path / "rows.csv"}
    if first == "run":
        project.spec(folder).run("v1", {"x": [0.1, 0.2, 0.3]})
    else:
        shardmill.push(
            given[first], folder.location, "v1", columns={"x": {"keep_bits": 5}} if first == "rounded" else {}
        )
    outcome = shardmill.push(given[second], folder.location)
    assert (outcome.changed, outcome.partition, shardmill.load(folder.location).num_rows) == (False, "v1", 3)


def test_pushing_the_same_rows_without_their_partition_adds_none(place):
    shardmill.push({"id": [1, 2, 3]}, place.location, "v1")
    shardmill.push({"id": [1, 2, 3]}, place.location)
    assert ids(place) == [1, 2, 3]
    assert shardmill.push({"id": [1, 2, 3]}, place.location, force=True).changed


@pytest.mark.parametrize("change", ["drop", "replace"])
def test_a_pushed_split_leaves_the_other_splits_of_a_replica_that_lags(new, old, change):
    shardmill.push({"id": [1]}, locations(new, old), "p")
    if change == "drop":
        Repository(new.location).drop("p")
    else:
        shardmill.push({"id": [4]}, new.location, "p", replace=True)
    shardmill.push({"id": [2]}, locations(new, old), "p", split="test")
    assert (ids(old), ids(old, "test"), ids(new, "test")) == ([1], [2], [2])


def test_batches_that_a_replica_has_do_not_come_along_with_another_split(new, old):
    shardmill.push({"id": [1]}, new.location, "p")
    shardmill.push({"id": [1]}, old.location)
    with pytest.raises(ShardmillError, match="some of whose rows it already holds"):
        shardmill.push({"id": [2]}, locations(new, old), "p", split="test")
    assert old.globbed() == new.globbed() == [1]


def test_a_partition_that_sync_brings_back_is_newer_than_its_drop(cli, project, new, old):
    backup = old.another()
    project.spec(old, new, backup).run("q", [1])
    Repository(project.spec(old, new).path).drop("q")
    cli.follow(cli.error("sync", backup.location, old.location))
    cli.follow(cli.error("verify", project.path))
    assert ids(old) == ids(new) == [1]


def test_sync_overrules_a_newer_partition_that_is_named_and_its_undo_spares_the_rest(cli, new, old):
    shardmill.push({"id": [1]}, locations(old, new), "p")
    shardmill.push({"id": [2]}, new.location, "p", replace=True)
    shardmill.push({"id": [3]}, old.location, "q")
    said = cli("sync", old.location, new.location, "--partition", "p", "--partition", "q").out
    assert ids(new) == [1, 3]
    cli.follow(said)
    assert ids(new) == [2, 3]
