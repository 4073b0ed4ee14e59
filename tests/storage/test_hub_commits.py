"""A commit on the Hub lands whole or not at all, whatever the repo's .gitignore and the length of its ids."""

import pytest

import shardmill
from shardmill.errors import CheckError, StoreError
from tests.support.places import load_dataset
from tests.support.projects import ids

REFUSAL = r"the repo's \.gitignore would leave files such as .* out of a commit.*Remove the lines"


@pytest.mark.parametrize("rule", ["*.json", "head.json", "manifests/", "log/", "*.parquet", "/data", "*.md"])
@pytest.mark.slow
def test_a_gitignore_that_matches_our_files_is_refused_and_nothing_lands(project, hub, rule):
    project.spec(hub).run("a", [1])
    hub.put(".gitignore", f"*.pyc\n{rule}\n".encode())
    before = hub.files()
    with pytest.raises(StoreError, match=REFUSAL):
        project.run("b", [2])
    assert hub.files() == before and ids(hub) == [1]

    hub.put(".gitignore", b"*.pyc\n*.json\n!_shardmill/**\n")
    project.run("b")
    assert ids(hub) == [1, 2] and shardmill.Repository(hub.location).verify().ok


def test_a_replicas_gitignore_stops_a_drop_a_tag_and_a_sync_everywhere(folder, hub):
    repository = shardmill.Repository(locations := [folder.location, hub.location])
    shardmill.push({"id": [1]}, locations, "a")
    shardmill.push({"id": [2]}, folder.location, "b")
    hub.put(".gitignore", b"*.json\n")
    before = folder.head(), hub.files()
    for change in (lambda: repository.drop("a"), lambda: repository.tag("v1"), lambda: repository.sync(hub.location)):
        with pytest.raises(StoreError, match=REFUSAL):
            change()
    assert (folder.head(), hub.files()) == before


@pytest.mark.parametrize("rule", ["partition=b/", "_shardmill/manifests/b/"])
def test_a_rule_for_one_partition_is_refused_before_anything_lands(hub, rule, each_transfer):
    shardmill.push({"id": [1]}, hub.location, "a")
    hub.put(".gitignore", rule.encode())
    before = hub.files()
    with pytest.raises(StoreError, match=REFUSAL):
        shardmill.push({"id": [2]}, hub.location, "b")
    assert hub.files() == before


def test_a_gitignore_that_arrives_during_a_run_costs_no_finished_chunk(project, hub):
    project.spec(hub).run("a", [1])
    hub.server.before_next("commit", lambda: hub.put(".gitignore", b"manifests/"), matching="commit/shardmill-run")
    with pytest.raises(StoreError, match=REFUSAL):
        project.run("b", [2])
    assert ids(hub) == hub.globbed() == [1] and project.calls() == [0, 0]
    hub.put(".gitignore", None)
    project.run("b")
    assert ids(hub) == [1, 2] and project.calls() == []


@pytest.mark.parametrize("answer_is_lost", [False, True])
@pytest.mark.parametrize("lost", ["manifests/b/", "log/", "README.md"])
def test_a_commit_that_landed_in_part_is_not_called_published(hub, cli, lost, answer_is_lost):
    shardmill.push({"id": [1]}, hub.location, "a")
    hub.server.losing = lost
    hub.server.fail_next("commit", 500, after_applying=True, times=answer_is_lost, matching="commit/main")
    with pytest.raises(CheckError, match=f"accepted a commit, but .*{lost}.* did not arrive") as refusal:
        shardmill.push({"id": [2]}, hub.location, "b")
    hub.server.losing = None
    shardmill.push({"id": [2]}, hub.location, "b")
    assert cli.follow(str(refusal.value)) == 1 and ids(hub) == [1, 2]


@pytest.mark.parametrize("lost", ["head.json", "."])
def test_a_commit_that_left_the_head_as_it_was_is_not_called_published(hub, lost):
    shardmill.push({"id": [1]}, hub.location, "a")
    hub.server.losing = lost
    with pytest.raises(CheckError, match="accepted a commit, but _shardmill/head.json did not arrive"):
        shardmill.push({"id": [2]}, hub.location, "b")


def test_commit_ids_of_64_digits_work_as_those_of_40_do(hub, tmp_path):
    def requests_to_read(place):
        dataset = shardmill.load(place.location, cache_dir=tmp_path / place.name)
        hub.server.requests.clear()
        assert [dataset.take([row])["id"].tolist() for row in (0, 1)] == [[1], [2]]
        return sorted((request.route, request.method) for request in hub.server.requests)

    shardmill.push({"id": [1, 2]}, (short := hub.another()).location, "a")
    hub.server.id_digits = 64
    shardmill.push({"id": [1, 2]}, hub.location, "a")
    assert requests_to_read(hub) == requests_to_read(short)

    revision, snapshot = hub.repo.branches["main"], shardmill.load(hub.location).snapshot
    shardmill.push({"id": [3]}, hub.location, "a", replace=True)
    assert len(revision) == 64 and ids(hub) == [3]
    assert shardmill.load(f"{hub.location}@{revision}").to_table()["id"].to_pylist() == [1, 2]
    shardmill.Repository(hub.location).restore(snapshot)
    assert ids(hub) == load_dataset(hub, split="train")["id"] == [1, 2]


def test_a_shard_that_was_committed_without_lfs_is_checked_by_its_content(hub):
    shardmill.push({"id": [1, 2]}, hub.location, "a")
    ((path, sound),) = hub.shards().items()
    hub.server.put(hub.name, {path: sound}, has_lfs=False)
    assert shardmill.Repository(hub.location).verify().ok and ids(hub) == [1, 2]

    hub.server.put(hub.name, {path: sound[:10] + bytes([sound[10] ^ 1]) + sound[11:]}, has_lfs=False)
    (problem,) = shardmill.Repository(hub.location).verify().problems
    assert path in problem and "expected crc32c" in problem


def test_a_shard_that_was_committed_without_lfs_is_restored_from_its_revision(hub):
    shardmill.push({"id": [1, 2]}, hub.location, "a")
    hub.server.put(hub.name, hub.shards(), has_lfs=False)
    snapshot = shardmill.load(hub.location).snapshot
    shardmill.push({"id": [3]}, hub.location, "a", replace=True)
    shardmill.Repository(hub.location).restore(snapshot)
    assert ids(hub) == [1, 2] and shardmill.Repository(hub.location).verify().ok
