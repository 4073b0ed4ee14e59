"""One behaviour suite for all stores.

To run it against the real services, set SHARDMILL_TEST_GCS, SHARDMILL_TEST_S3 or SHARDMILL_TEST_HUB to a location.
Each test uses a new folder under the prefix and a new private repo whose name starts with that one, and removes them.
"""

import time
from uuid import uuid4

import numpy as np
import pytest

import shardmill
from shardmill.errors import ConflictError, NotFoundError
from shardmill.metadata import paths
from shardmill.metadata.paths import Note
from shardmill.repo.stored_shards import mismatch
from shardmill.storage.interface import ObjectStorage, RenamingStorage, Write
from shardmill.upkeep.audit import audit
from tests.conftest import GCS, HUB, ON_S3, REAL
from tests.support.projects import opened
from tests.support.servers.hub_limits import Limits


@pytest.fixture(
    params=[
        "folder",
        "gcs",
        "hub",
        pytest.param("hub with Xet and limits", marks=pytest.mark.slow),
        *(["s3"] if REAL["s3"] else ON_S3),
    ]
)
def store(request):
    kind, _, as_in_production = request.param.partition(" ")
    if as_in_production and any(REAL.values()):
        pytest.skip("the real Hub has them")
    if as_in_production:
        request.getfixturevalue("xet")
        HUB.limits = Limits.documented()
    if kind == "folder" or not any(REAL.values()):
        GCS.page_size = HUB.page_size = 3
        yield opened(request.getfixturevalue(kind).location)
        return
    if not REAL.get(kind):
        pytest.skip(f"no real {kind} is named")
    yield (store := opened(f"{REAL[kind]}{'-' if kind == 'hub' else '/'}{uuid4().hex[:8]}"))
    if kind == "hub":
        store.storage.client.api.delete_repo(**store.storage.client.repo, missing_ok=True)
    else:
        for entry in store.storage.entries():
            store.storage.delete(entry.path)


def rows_at(store):
    return shardmill.load(str(store.location)).to_table()["id"].to_pylist()


def test_a_new_store_is_empty(store):
    store.claim()
    assert not store.current_snapshot().exists
    assert (store.storage.entries("data"), store.runs(), store.storage.stat("nothing")) == ([], [], None)
    with pytest.raises(NotFoundError, match="nothing"):
        store.storage.read("nothing")


def test_listings_are_complete_and_give_checksums_that_tell_shards_apart(store):
    shardmill.push(
        {"id": np.random.default_rng(0).integers(2**62, size=1000)}, str(store.location), "p", shard_size=1000
    )
    first, *others = shards = store.current_snapshot().manifest("p").shards
    entries = store.storage.entries("data")
    assert len(shards) > 6
    assert [entry.path for entry in entries] == [shard.path for shard in shards]
    assert mismatch(store.storage, entries[0], first) is None
    assert "expected" in mismatch(store.storage, entries[0], others[0].model_copy(update={"size": first.size}))
    assert store.storage.entries("dat") == []


def test_ranges_are_read_exactly(store):
    shardmill.push({"id": [1, 2, 3]}, str(store.location))
    (entry,) = store.storage.entries("data")
    whole = store.storage.read(entry.path)
    assert len(whole) == entry.size == store.storage.stat(entry.path).size
    for start, length in [(0, 4), (5, 1), (entry.size - 8, 8)]:
        assert store.storage.read(entry.path, start, length) == whole[start : start + length]


def test_a_write_on_a_stale_version_is_refused(store):
    shardmill.push({"id": [1]}, str(store.location), "a")
    storage = store.storage
    stale = storage.read_versioned("README.md")[1]
    shardmill.push({"id": [2]}, str(store.location), "b")
    with pytest.raises(ConflictError, match="another writer changed|412"):
        if isinstance(storage, ObjectStorage):
            storage.swap("README.md", b"Late.", stale)
        else:
            storage.commit([Write("README.md", b"Late.")], "Late", parent=stale)
    assert b"2 partitions" in storage.read("README.md")


def test_a_file_that_was_written_again_or_moved_is_not_deleted_as_it_was_listed(store):
    storage = store.storage
    if not isinstance(storage, RenamingStorage):
        pytest.skip("it has no generations")
    storage.write("a", b"same")
    for change in (lambda: storage.write("a", b"same"), lambda: (storage.move("a", "b"), storage.move("b", "a"))):
        (listed,) = [entry for entry in storage.entries() if entry.path == "a"]
        time.sleep(1.1 if REAL["gcs"] else 0.02)  # a name takes one write a second, and a disk's clock ticks coarsely
        change()
        assert not storage.delete("a", listed.generation)
    assert storage.delete("a", storage.stat("a").generation) and storage.stat("a") is None


def test_a_folder_is_no_file(store):
    shardmill.push({"id": [1]}, str(store.location))
    assert store.storage.stat("data") is None


def test_notes_reach_other_machines_once_flushed_and_go_when_discarded(store):
    store.claim()
    run, note = paths.run("2026-01-05", "0" * 20), Note("local-1", "plan", 17)
    staging = store.staging(run)
    staging.write_note(note, b"{}")
    staging.flush()
    elsewhere = opened(str(store.location))
    assert (elsewhere.runs(), elsewhere.staging(run).notes(), elsewhere.staging(run).read_note(note)) == (
        [run],
        [note],
        b"{}",
    )
    staging.discard()
    assert elsewhere.runs() == []


def test_a_shard_too_large_for_one_request_arrives_whole(store):
    noise = np.random.default_rng(0).integers(2**63, size=2_300_000)
    shardmill.push({"id": noise}, str(store.location))
    assert audit(store, deep=True).problems == ()
    assert np.array_equal(shardmill.load(str(store.location)).to_table()["id"], noise)


def test_append_replace_drop_gc_and_sync(store, tmp_path):
    for name, rows in {"a": [1], "b": [2], "c": [3]}.items():
        shardmill.push({"id": rows}, str(store.location), name)
    shardmill.push({"id": [20, 21]}, str(store.location), "b", replace=True)
    repository, copy = shardmill.Repository(str(store.location)), opened(tmp_path / "copy")
    repository.drop("a")
    repository.gc(grace=0)
    repository.sync(tmp_path / "copy")
    assert rows_at(store) == rows_at(copy) == [20, 21, 3]
    assert audit(store, deep=True).problems == ()
    assert audit(store).snapshot == audit(copy).snapshot
