"""gc beside writers, what it finds of dead ones, and what a long history costs."""

import json
import time

import pytest

import shardmill
from shardmill import Repository, ShardmillError
from tests.faults import before_first_write
from tests.projects import ids


def private_files(place):
    return sorted({path.split("/")[1] for path in place.files() if path.startswith("_shardmill/")} - {"lock"})


@pytest.mark.parametrize("pause", ["condemned", "manifests", "held"])
def test_rows_that_are_published_again_while_gc_is_paused_stay_whole(cli, object_store, monkeypatch, pause):
    def publish(row):
        shardmill.push({"id": [row]}, object_store.location, "p", replace=True)

    publish(1)
    publish(2)
    before_first_write(object_store, monkeypatch, f"{pause}/", lambda: publish(1), deleting=pause != "condemned")
    Repository(object_store.location).gc(grace=0)
    assert ids(object_store) == object_store.globbed() == [1]
    assert cli.json("verify", object_store.location, "--deep")["ok"]


def test_a_gc_without_grace_just_before_a_commit_makes_it_fail_and_publishes_no_hole(cli, object_store, monkeypatch):
    shardmill.push({"id": [1]}, object_store.location, "p")
    before_first_write(object_store, monkeypatch, "head.json", lambda: Repository(object_store.location).gc(grace=0))
    with pytest.raises(ShardmillError, match="does not hold what was sent"):
        shardmill.push({"id": [2]}, object_store.location, "p", replace=True)
    assert ids(object_store) == [1] and cli.json("verify", object_store.location, "--deep")["ok"]


def test_what_a_killed_gc_announced_is_forgotten_by_the_next(gcs):
    for row in (1, 2):
        shardmill.push({"id": [row]}, gcs.location, "p", replace=True)
    gcs.server.fail_always("delete", 403)
    with pytest.raises(ShardmillError):
        Repository(gcs.location).gc(grace=0)
    gcs.server.faults.clear()
    assert "condemned" in private_files(gcs)
    Repository(gcs.location).gc(grace=0)
    assert private_files(gcs) == ["head.json", "log", "manifests"]


def test_gc_removes_what_a_trial_left_where_nothing_was_published(project, object_store):
    project.spec(object_store, chunks=2).run("p", [1], [2], limit=1)
    assert private_files(object_store) == ["held"]
    Repository(project.path).gc()
    assert private_files(object_store) == []


def test_gc_removes_what_a_killed_upload_left_and_reports_what_is_not_ours(folder):
    shardmill.push({"id": [1]}, folder.location)
    old, recent = (f"_shardmill/partial/{int(time.time() - age)}-0123456789ab" for age in (30 * 86400, 60))
    for path in (old, recent, "_shardmill/mine.txt", "data/mine.txt"):
        folder.put(path, b"half")
    (collected,) = Repository(folder.location).gc().values()
    assert (collected.files, collected.unknown) == ((old,), ("data/mine.txt", "_shardmill/mine.txt"))


def test_gc_says_why_it_leaves_the_shards_of_an_unfinished_sync(cli, folder, gcs):
    for name in "ab":
        shardmill.push({"id": [1]}, folder.location, name)
    gcs.server.fail_next("upload", 403, matching="partition=b")
    cli.error("sync", folder.location, gcs.location)
    assert "a sync or another copy to this destination has not finished" in cli("gc", gcs.location).out
    assert cli.json("sync", folder.location, gcs.location)["copied_shards"] == 1


def test_a_publish_finishes_the_moves_that_an_earlier_one_left(gcs):
    shardmill.push({"id": [1]}, gcs.location, "a")
    gcs.server.fail_always("move", 403)
    with pytest.raises(ShardmillError):
        shardmill.push({"id": [2]}, gcs.location, "a", replace=True)
    gcs.server.faults.clear()
    assert (ids(gcs), gcs.globbed()) == ([2], [1])
    shardmill.push({"id": [3]}, gcs.location, "b")
    assert gcs.globbed() == [2, 3] and "pending" not in private_files(gcs)


@pytest.mark.slow
def test_history_grows_by_what_changed_and_a_publish_looks_only_at_its_own_partition(remote):
    def publish(number):
        remote.server.requests.clear()
        shardmill.push({"id": [number]}, remote.location, f"p{number:03d}")
        return [request.target for request in remote.server.requests]

    requests = [publish(number) for number in range(40)]
    records = [data for path, data in sorted(remote.files().items()) if "/log/" in path]
    assert len(records) == 40 and max(map(len, records[1:])) < 600
    assert list(json.loads(records[-1])["partitions"]) == ["p039"]
    assert len(requests[39]) == len(requests[5])
    about_shards = [
        target for target in requests[39] if "data%2F" in target or "held%2F" in target or "/data?" in target
    ]
    assert about_shards and all("p039" in target for target in about_shards)
