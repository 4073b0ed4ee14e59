"""Rows are destroyed only on request, and a dataset keeps its split rule. Each refusal's advice is followed."""

from contextlib import contextmanager

import pytest

import shardmill
from shardmill.errors import SpecError
from tests.support.places import parquet_bytes
from tests.support.projects import ids, write

DAY = "2026-01-05"
SPLITS = {"train": 0.8, "test": 0.2}


@contextmanager
def refused(message, *places):
    """The head and the published shards stay as they are."""
    before = [(place.head(), place.shards()) for place in places]
    with pytest.raises(SpecError, match=message) as refusal:
        yield refusal
    assert [(place.head(), place.shards()) for place in places] == before


def test_a_rerun_with_at_least_half_the_rows_needs_no_flag(project, place):
    project.spec(place).run(DAY, range(100))
    for rows in (range(5, 300), range(148)):
        project.run(DAY, rows)
        assert ids(place) == list(rows)


def test_a_rerun_with_fewer_than_half_the_rows_is_refused_and_replace_makes_no_chunk_again(cli, project, place):
    project.spec(place, copy := place.another(), chunks=2).run(DAY, range(5000), range(5000, 10_000))
    with refused(f"{place.location}: partition {DAY} has 10,000 rows, and this run made 3.*--replace", place, copy):
        project.run(DAY, [1, 2], [3])
    project.calls()

    said = cli("run", project.path, "--partition", DAY, "--replace").out
    assert project.calls() == [] and ids(place) == ids(copy) == [1, 2, 3]
    cli.follow(said)
    assert ids(place) == ids(copy) == list(range(10_000))


def test_after_a_refusal_a_run_without_replace_sees_the_mended_upstream(project, folder):
    project.spec(folder).run(DAY, range(10))
    with refused("this run made 1", folder):
        project.run(DAY, [1])
    project.run(DAY, range(11))
    assert ids(folder) == list(range(11))


def test_an_empty_rerun_is_refused_even_where_an_empty_night_is_allowed(project, folder):
    project.spec(folder, checks={"min_rows": 0}).run(DAY, [1])
    with refused("has 1 row, and this run made 0", folder):
        project.run(DAY, [])


def test_a_rerun_that_would_lose_a_split_is_refused(project, folder):
    project.spec(folder, splits=SPLITS, split_by="id").run(DAY, range(100))
    train = ids(folder)
    with refused("has rows in split test, and this run made none", folder):
        project.run(DAY, train)
    project.run(DAY, replace=True)
    assert folder.globbed() == train


def test_other_rows_for_a_partition_that_is_split_by_position_are_refused(project, folder):
    project.spec(folder, splits=SPLITS).run(DAY, range(100))
    assert not project.run(DAY).changed
    with refused("is split by position.*Set `split_by`", folder):
        project.run(DAY, range(1, 100))
    project.spec(folder, splits=SPLITS, split_by="id").run(DAY)
    assert sorted(folder.globbed()) == list(range(1, 100))


@pytest.mark.parametrize("writer", ["another spec, eu", "a push"])
def test_a_run_is_refused_at_its_plan_where_the_rows_are_not_its_own(project, place, writer):
    if writer == "a push":
        shardmill.push({"id": [1]}, place.location, DAY)
    else:
        project.spec(place, name="eu").run(DAY, [1])
    project.spec(place.another(), place, name="us").upstream(DAY, [2]).calls()
    with refused(f"{place.location}: partition {DAY} holds the rows of {writer}.*--replace", place):
        project.run(DAY)
    assert project.calls() == []

    project.run(DAY, replace=True)
    project.run(DAY, [3])  # it is this spec's now
    assert ids(place) == [3]


def test_a_replica_that_is_merely_behind_follows_unasked(project, folder):
    shardmill.push({"id": range(10)}, [folder.location, (copy := folder.another()).location], DAY)
    project.spec(folder).run(DAY, [1], replace=True)
    project.spec(folder, copy).run(DAY, [2])
    assert ids(copy) == [2]


@pytest.mark.parametrize("state", ["has other rows than", "was dropped there"])
def test_sync_overwrites_a_diverged_or_dropped_copy_only_if_it_is_named(cli, folder, place, state):
    source = folder.another()
    shardmill.push({"id": [1]}, source.location, "b")
    shardmill.push({"id": [7]}, place.location, "b")
    if state == "was dropped there":
        shardmill.Repository(source.location).sync(place.location, "b")
        shardmill.Repository(place.location).drop("b")
    shardmill.push({"id": [0]}, source.location, "a")

    with refused(f"partition b {state}", place) as refusal:
        shardmill.Repository(source.location).sync(place.location)
    cli.json("sync", source.location, place.location, "--partition", "a")
    assert 1 not in ids(place)
    cli.follow(str(refusal.value))
    assert ids(place) == [0, 1]


def test_sync_does_not_double_rows_that_the_target_holds_under_another_name(folder, place, tmp_path):
    source = folder.another()
    write(file := tmp_path / "a.csv", "id\n1\n")
    shardmill.push(file, source.location, "a")
    shardmill.push(file, place.location, "b")
    with refused("already holds in partition b.*sync` it back.*drop b there first", place):
        shardmill.Repository(source.location).sync(place.location)
    shardmill.Repository(place.location).drop("b")
    shardmill.Repository(source.location).sync(place.location)
    assert ids(place) == [1]


def test_pull_replaces_only_what_it_wrote(cli, folder, place):
    local = folder.another()
    for name in "ab":
        shardmill.push({"id": [0]}, place.location, name)
    cli.json("pull", place.location, local.location)
    shardmill.push({"id": [7]}, local.location, "mine")
    shardmill.push({"id": [1]}, place.location, "a", replace=True)
    shardmill.Repository(place.location).drop("b")
    cli.json("pull", place.location, local.location)
    assert ids(local) == [1, 7]

    shardmill.push({"id": [2]}, place.location, "mine")
    with refused("partition mine has rows that `pull` did not write", local) as refusal:
        shardmill.Repository(place.location).pull(local.location)
    cli.follow(str(refusal.value))
    cli.json("pull", place.location, local.location)
    assert ids(local) == [1, 2]


@pytest.mark.parametrize("name", ["README.md", "train.parquet", "an edited card"])
def test_a_pull_of_plain_files_writes_over_none_of_the_users(cli, folder, name):
    source = folder.another()
    source.put("README.md", b"Their card\n")
    source.put("train.parquet", parquet_bytes({"id": [1]}))
    if name == "an edited card":
        cli.json("pull", source.location, folder.location)
        source.put(name := "README.md", b"Their second card\n")
        cli.json("pull", source.location, folder.location)
    folder.put(name, b"My own\n")
    files = folder.files()
    assert "Move it away" in cli.error("pull", source.location, folder.location) and folder.files() == files

    folder.put(name, None)
    cli.json("pull", source.location, folder.location)
    assert source.files().items() <= folder.files().items()


@pytest.mark.parametrize(
    "keys",
    [
        {"splits": {"train": 0.5, "test": 0.5}, "split_by": "id"},
        {"splits": SPLITS, "split_by": "other"},
        {"splits": SPLITS},
        {},
        {"splits": {"train": 0.5, "test": 0.5}, "split_by": "id", "name": "renamed"},
    ],
)
def test_another_split_rule_needs_replace_once_and_status_tells_until_all_agree(cli, project, folder, keys):
    rows = {"id": list(range(200)), "other": list(range(1000, 1200))}
    project.spec(folder, splits=SPLITS, split_by="id").run("a", rows)
    project.spec(folder, **keys).upstream("b", rows).calls()
    with refused("partition a is split as test 0.2, train 0.8 by id, but this run would split as", folder):
        project.run("b")
    assert project.calls() == []

    project.run("b", replace=True)
    project.run("c", rows)

    def findings():
        return [one.text for one in shardmill.Repository(project.path).status().attention if "is split as" in one.text]

    (finding,) = findings()
    assert cli.follow(finding) == 1 and findings() == []


def test_going_from_positions_to_a_key_is_always_allowed(project, folder):
    project.spec(folder, splits=SPLITS).run("a", range(100))
    project.spec(folder, splits={"train": 0.5, "test": 0.5}, split_by="id").run("b", range(100))
    assert len(folder.globbed()) == 200
