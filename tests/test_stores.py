"""One behaviour suite for all three stores.

To run it against the real services, set SHARDMILL_TEST_GCS=gs://bucket/prefix and SHARDMILL_TEST_HUB=hf://datasets/owner/name.
Each test uses a new folder under the prefix and a new private repo whose name starts with that one, and removes them.
"""

from uuid import uuid4

import numpy as np
import pytest

import shardmill
from shardmill.errors import ConflictError, NotFoundError
from shardmill.metadata import paths
from shardmill.metadata.paths import Note
from shardmill.stores import open_store
from shardmill.stores.base import Commit
from shardmill.stores.snapshots import read_snapshot
from shardmill.upkeep.gc import collect
from shardmill.upkeep.sync import drop, sync
from shardmill.upkeep.verify import audit
from tests.conftest import GCS, HUB, REAL


@pytest.fixture(params=["folder", "gcs", "hub"])
def store(request):
    kind = request.param
    if kind == "folder" or not any(REAL.values()):
        GCS.page_size = HUB.page_size = 3
        yield open_store(request.getfixturevalue(kind).location)
        return
    if not REAL[kind]:
        pytest.skip(f"no real {kind} is named")
    yield (store := open_store(f"{REAL[kind]}{'/' if kind == 'gcs' else '-'}{uuid4().hex[:8]}"))
    if kind == "hub":
        store.client.api.delete_repo(**store.client.repo, missing_ok=True)
    else:
        for entry in store.entries():
            store.delete(entry.path)


def rows_at(store):
    return shardmill.load(store.location).to_table()["id"].to_pylist()


def test_a_new_store_is_empty(store):
    store.prepare()
    assert not read_snapshot(store).exists
    assert (store.entries("data"), store.runs(), store.stat("nothing")) == ([], [], None)
    with pytest.raises(NotFoundError):
        store.read("nothing")


def test_listings_are_complete_and_give_checksums_that_tell_shards_apart(store):
    shardmill.push({"id": np.random.default_rng(0).integers(2**62, size=1000)}, store.location, "p", shard_size=1000)
    first, *others = shards = read_snapshot(store).manifest("p").shards
    entries = store.entries("data")
    assert len(shards) > 6
    assert [entry.path for entry in entries] == [shard.path for shard in shards]
    assert store.fault(entries[0], first) is None
    assert "expected" in store.fault(entries[0], others[0].model_copy(update={"size": first.size}))
    assert store.entries("dat") == []


def test_ranges_are_read_exactly(store):
    shardmill.push({"id": [1, 2, 3]}, store.location)
    (entry,) = store.entries("data")
    whole = store.read(entry.path)
    assert len(whole) == entry.size == store.stat(entry.path).size
    for start, length in [(0, 4), (5, 1), (entry.size - 8, 8)]:
        assert store.read(entry.path, start, length) == whole[start : start + length]


def test_a_commit_on_a_stale_head_is_refused(store):
    shardmill.push({"id": [1]}, store.location, "a")
    stale = read_snapshot(store)
    shardmill.push({"id": [2]}, store.location, "b")
    with pytest.raises(ConflictError):
        store.commit(Commit(stale.head, stale.version, stale.head.changed({"a": None}), {"a": None}), None)
    assert rows_at(store) == [1, 2]


def test_notes_reach_other_machines_once_flushed_and_go_when_discarded(store):
    store.prepare()
    run, note = paths.run("2026-01-05", "0" * 20), Note("local-1", "plan", 17)
    staging = store.staging(run)
    staging.write(note, b"{}")
    staging.flush()
    elsewhere = open_store(store.location)
    assert (elsewhere.runs(), elsewhere.staging(run).notes(), elsewhere.staging(run).read(note)) == (
        [run],
        [note],
        b"{}",
    )
    staging.discard()
    assert elsewhere.runs() == []


def test_a_shard_too_large_for_one_request_arrives_whole(store):
    noise = np.random.default_rng(0).integers(2**63, size=2_300_000)
    shardmill.push({"id": noise}, store.location)
    assert audit(store, deep=True).problems == ()
    assert np.array_equal(shardmill.load(store.location).to_table()["id"], noise)


def test_append_replace_drop_gc_and_sync(store, tmp_path):
    for name, rows in {"a": [1], "b": [2], "c": [3]}.items():
        shardmill.push({"id": rows}, store.location, name)
    shardmill.push({"id": [20, 21]}, store.location, "b", replace=True)
    drop([store], "a")
    collect(store, grace=0)
    sync(store, copy := open_store(tmp_path / "copy"))
    assert rows_at(store) == rows_at(copy) == [20, 21, 3]
    assert audit(store, deep=True).problems == ()
    assert audit(store).snapshot == audit(copy).snapshot
