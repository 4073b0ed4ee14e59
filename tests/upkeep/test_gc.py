"""gc beside writers, what it finds of dead ones, and what a long history costs."""

import itertools
import json
import resource
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shardmill
from shardmill import Repository, ShardmillError
from shardmill.storage.folder import FolderStorage
from shardmill.upkeep import gc
from tests.support.faults import before_first_write
from tests.support.projects import ids


def private_files(place):
    return sorted({path.split("/")[1] for path in place.files() if path.startswith("_shardmill/")} - {"lock"})


@pytest.mark.parametrize("kind", ["folder", pytest.param("gcs", marks=pytest.mark.slow)])
@pytest.mark.parametrize("pause", ["condemned", "manifests", "held"])
def test_rows_that_are_published_again_while_gc_is_paused_stay_whole(cli, request, monkeypatch, kind, pause):
    object_store = request.getfixturevalue(kind)  # on S3 the writer waits for gc instead; see storage/test_s3.py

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
    with pytest.raises(ShardmillError, match="deleting _shardmill/manifests/.*: 403"):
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


@contextmanager
def full_disk():
    """No file can take another byte."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def held_rows(place):
    held = [data for path, data in place.files().items() if path.endswith(".held")]
    return sorted(row for data in held for row in pq.read_table(pa.BufferReader(data))["id"].to_pylist())


def fill_the_disk_at(path, folder, monkeypatch):
    """Replace partition p with row 9, on a disk that is full from the moment that `path` is written."""
    with ExitStack() as stack:
        before_first_write(folder, monkeypatch, path, lambda: stack.enter_context(full_disk()))
        with pytest.raises(ShardmillError, match="the disk is full"):
            shardmill.push({"id": [9]}, folder.location, "p", replace=True)


def test_gc_frees_a_full_disk_of_all_that_no_tag_and_no_grace_period_keeps(folder):
    repository = Repository(folder.location)
    for row in (1, 2, 3):
        shardmill.push({"id": [row]}, folder.location, "p", replace=True)
        if row == 1:
            repository.tag("v1")
    with full_disk():
        repository.gc()
        assert held_rows(folder) == [1, 2]
        repository.gc(grace=0)
    assert (held_rows(folder), ids(folder)) == ([1], [3]) and repository.verify(deep=True).ok
    assert shardmill.load(folder.location, snapshot="v1").to_table()["id"].to_pylist() == [1]


@pytest.mark.parametrize("path", ["pending/", "manifests/", "head.json"])
def test_gc_frees_what_the_push_that_filled_the_disk_has_left(folder, monkeypatch, path):
    for row in (1, 2):
        shardmill.push({"id": [row]}, folder.location, "p", replace=True)
    fill_the_disk_at(path, folder, monkeypatch)
    assert held_rows(folder) == [1, 9]
    with full_disk():
        Repository(folder.location).gc(grace=0)
    assert private_files(folder) == ["head.json", "log", "manifests"] and ids(folder) == [2]


def test_gc_makes_room_before_it_finishes_a_commit(folder, monkeypatch):
    shardmill.push({"id": [1, 2]}, folder.location, "p")
    fill_the_disk_at("README.md", folder, monkeypatch)
    delete = FolderStorage.delete_exclusively
    with ExitStack() as stack:

        def delete_and_gain_room(storage, choose):
            with stack:
                return delete(storage, choose)

        monkeypatch.setattr(FolderStorage, "delete_exclusively", delete_and_gain_room)
        stack.enter_context(full_disk())
        (collected,) = Repository(folder.location).gc(grace=0).values()
    assert [path.split("/")[1] for path in collected.files] == ["manifests", "held"]
    assert ids(folder) == folder.globbed() == [9] and Repository(folder.location).verify().ok


def test_a_writer_whose_commit_gc_gave_up_on_a_full_disk_publishes_no_hole(folder, monkeypatch):
    def collect():
        with full_disk():
            Repository(folder.location).gc(grace=0)

    shardmill.push({"id": [1]}, folder.location, "p")
    before_first_write(folder, monkeypatch, "head.json", collect)
    with pytest.raises(ShardmillError, match="does not hold what was sent"):
        shardmill.push({"id": [2]}, folder.location, "p", replace=True)
    assert ids(folder) == [1] and Repository(folder.location).verify(deep=True).ok


@pytest.mark.parametrize(("look", "rows"), [(1, [1]), (2, [2])], ids=["before it locks", "while it holds the lock"])
def test_a_restore_beside_a_paused_gc_on_a_full_disk_lands_whole_or_not_at_all(folder, monkeypatch, look, rows):
    first, _ = (shardmill.push({"id": [row]}, folder.location, "p", replace=True).snapshot for row in (1, 2))
    monkeypatch.setenv("SHARDMILL_TIMEOUT", "0.05")
    monkeypatch.setenv("SHARDMILL_RETRIES", "0")
    find_garbage, looks = gc.find_garbage, itertools.count(1)

    def pause_after_looking(*arguments):
        garbage = find_garbage(*arguments)
        if next(looks) == look:
            stack.close()
            with ThreadPoolExecutor() as pool:
                error = pool.submit(Repository(folder.location).restore, first).exception()
            assert "held by another writer" in str(error) if look == 2 else error is None
            stack.enter_context(full_disk())
        return garbage

    monkeypatch.setattr(gc, "find_garbage", pause_after_looking)
    with ExitStack() as stack:
        stack.enter_context(full_disk())
        Repository(folder.location).gc(grace=0)
    assert ids(folder) == folder.globbed() == rows and Repository(folder.location).verify(deep=True).ok


def test_gc_says_why_it_leaves_the_shards_of_an_unfinished_sync(cli, folder, gcs):
    for name in "ab":
        shardmill.push({"id": [1]}, folder.location, name)
    gcs.server.fail_next("upload", 403, matching="partition=b")
    cli.error("sync", folder.location, gcs.location)
    assert "a sync or another copy to this destination began within the grace period" in cli("gc", gcs.location).out
    assert cli.json("sync", folder.location, gcs.location)["copied_shards"] == 1


def test_a_publish_finishes_the_moves_that_an_earlier_one_left(gcs):
    shardmill.push({"id": [1]}, gcs.location, "a")
    gcs.server.fail_always("move", 403)
    with pytest.raises(ShardmillError, match="moving data/.*: 403"):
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
