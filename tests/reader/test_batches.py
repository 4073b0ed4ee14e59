"""Training batches: order, shares, resuming, and the cache."""

import json
import subprocess
import sys
import threading
from itertools import islice

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pyarrow.compute import field

import shardmill
from shardmill import ShardmillError
from tests.support.marks import needs_null_tensors
from tests.support.places import Folder, store_partitions
from tests.support.training import ids_of, push_ids


@pytest.fixture(scope="module")
def thousand(tmp_path_factory):
    push_ids(folder := Folder(tmp_path_factory.mktemp("thousand")), range(1000), "a")
    return shardmill.load(folder.location)


def test_batches_are_writable_arrays_of_the_stored_dtype_and_shape(thousand):
    batches = list(thousand.batches(300))
    assert ids_of(batches) == list(range(1000))
    assert [batch["x"].shape for batch in batches] == [(300, 10, 8)] * 3 + [(100, 10, 8)]
    assert batches[0]["x"].dtype == "float32" and batches[0]["x"].flags.writeable
    assert [list(batch) for batch in thousand.batches(300, columns=["id"], drop_last=True)] == [["id"]] * 3


@needs_null_tensors
def test_nulls_are_masked_and_the_dtype_stays(folder):
    tensor = pa.array([[1, 2], None, [3, 4]], pa.list_(pa.int8(), 2))
    shardmill.push({"n": [2**60 + 1, None, 3], "t": tensor, "s": ["a", None, "c"]}, folder.location)
    first, second = shardmill.load(folder.location).batches(2)
    assert {name: array.tolist() for name, array in first.items()} == {
        "n": [2**60 + 1, None],
        "t": [[1, 2], [None, None]],
        "s": ["a", None],
    }
    assert (first["t"].dtype, type(second["n"])) == ("int8", np.ndarray)


def test_a_shuffle_is_seeded_differs_by_epoch_and_mixes_shards(thousand):
    def order(**options):
        return ids_of(thousand.batches(64, shuffle=True, **options))

    assert order() == order(prefetch=1) == ids_of(thousand.batches(7, shuffle=True))
    assert sorted(order()) == list(range(1000))
    assert len({tuple(order(seed=seed, epoch=epoch)) for seed in (0, 1) for epoch in (0, 1)}) == 4
    assert np.ptp(order()[:64]) > 200 and np.mean(np.diff(order()) == 1) < 0.05
    batches = list(thousand.batches(64, shuffle=True))
    assert [row for batch in batches for row in batch["x"][:, 0, 0] // 2] == ids_of(batches)
    assert len(ids_of(batches)) == thousand.num_rows


@given(world=st.integers(1, 7), shuffle=st.booleans(), remainder=st.sampled_from(["drop", "repeat", "uneven"]))
def test_ranks_get_disjoint_shares_by_the_remainder_rule(thousand, world, shuffle, remainder):
    shares = [
        ids_of(thousand.batches(99, shuffle, 3, rank, world, remainder=remainder, columns=["id"]))
        for rank in range(world)
    ]
    rows, sizes = [row for share in shares for row in share], set(map(len, shares))
    low, high = 1000 // world, -(-1000 // world)
    assert sizes == {"drop": {low}, "repeat": {high}, "uneven": {low, high}}[remainder]
    assert len(set(rows)) == min(len(rows), 1000)


@pytest.mark.parametrize("shuffle", [False, True])
def test_shards_of_seven_and_three_rows_give_two_ranks_five_each(folder, shuffle):
    push_ids(folder, range(7), "a")
    push_ids(folder, range(7, 10), "b")
    shares = [ids_of(shardmill.load(folder.location).batches(2, shuffle, rank=rank, world_size=2)) for rank in (0, 1)]
    assert list(map(len, shares)) == [5, 5] and sorted(shares[0] + shares[1]) == list(range(10))


def test_an_epoch_resumed_twice_around_an_append_is_the_uninterrupted_one(place):
    push_ids(place, range(600), "a")

    def start(state=None):
        batches = shardmill.load(place.location).batches(
            32, shuffle=True, seed=5, rank=1, world_size=2, epoch=0 if state else 3
        )
        if state:
            batches.load_state_dict(json.loads(state))
        return batches

    expected, found, state = ids_of(start()), [], None
    for stop in (3, 4, None):
        found += ids_of(islice(batches := start(state), stop))
        state = json.dumps(batches.state_dict())
        push_ids(place, range(1000, 1100), f"late-{stop}")
        push_ids(place, range(2000, 2100), "a")
    assert found == expected and len(state) < 400
    assert list(start(state)) == []


def test_resuming_does_not_read_again_what_came_before(gcs):
    push_ids(gcs, range(3000), "a")
    batches = shardmill.load(gcs.location, cache_size=0).batches(100, shuffle=True, shuffle_bytes="100kB")
    list(islice(batches, 27))
    batches.close()
    gcs.server.requests.clear()
    resumed = shardmill.load(gcs.location, cache_size=0).batches(100, shuffle=True, shuffle_bytes="100kB")
    resumed.load_state_dict(batches.state_dict())
    assert len(ids_of(resumed)) == 300
    assert gcs.traffic() < 0.25 * sum(map(len, gcs.shards().values()))


def test_stopping_early_leaves_no_thread(thousand):
    for _ in thousand.batches(8, shuffle=True):
        assert [thread for thread in threading.enumerate() if thread.name.startswith("shardmill")]
        break
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("shardmill")]


def test_a_flipped_byte_is_fetched_again_from_the_cache_and_named_in_the_remote(remote, tmp_path):
    push_ids(remote, range(300), "a")
    dataset = shardmill.load(remote.location)
    clean = np.concatenate([batch["x"] for batch in dataset.batches(64)])
    remote.server.requests.clear()
    list(dataset.batches(64))
    assert remote.traffic() == 0

    cache = Folder(tmp_path / "cache")
    pieces = [path for path in cache.files() if path.endswith(".piece")]
    cache.flip_byte(pieces[0], 100)
    assert np.array_equal(np.concatenate([batch["x"] for batch in dataset.batches(64)]), clean)
    assert 0 < remote.traffic() < 15_000

    remote.flip_byte(shard := max(remote.shards()), 2000)
    for columns in (None, ["x"]):
        with pytest.raises(ShardmillError, match=f"{shard} is damaged"):
            list(shardmill.load(remote.location, cache_dir=tmp_path / "cold").batches(64, columns=columns))


@pytest.mark.slow
def test_processes_share_a_cache_within_its_cap(gcs, tmp_path):
    push_ids(gcs, range(2000), "a")
    cap, cache = sum(map(len, gcs.shards().values())) // 10, tmp_path / "cache"
    script = f"""
import sys, shardmill
dataset = shardmill.load({gcs.location!r}, cache_size={cap})
assert sorted(row for batch in dataset.batches(50, True, int(sys.argv[1])) for row in batch["id"]) == list(range(2000))
"""
    readers = [subprocess.Popen([sys.executable, "-c", script, str(seed)]) for seed in range(3)]
    assert [reader.wait() for reader in readers] == [0, 0, 0]
    assert cap / 2 < sum(file.stat().st_size for file in cache.iterdir()) <= cap


def test_partitions_a_filter_and_a_transform_compose(folder):
    for day in range(1, 5):
        push_ids(folder, range(100 * day, 100 * day + 50), f"2026-01-0{day}")
    dataset = shardmill.load(folder.location, first="2026-01-02", last="2026-01-03")
    assert dataset.num_rows == 100 and dataset.take([0, -1])["id"].tolist() == [200, 349]
    threads = set()

    def doubled(batch):
        threads.add(threading.current_thread())
        return {"id": 2 * batch["id"]}

    wanted = (field("id") < 205) | (field("partition") == "2026-01-03")
    batches = dataset.batches(10, True, columns=["id"], filter=wanted, transform=doubled)
    assert len(batches) == 6 and sorted(ids_of(batches)) == [*range(400, 410, 2), *range(600, 700, 2)]
    assert threading.current_thread() not in threads
    assert list(dataset.batches(10, True, filter=field("id") < 0)) == []


def test_an_error_in_a_transform_reaches_the_loop_in_its_turn(thousand):
    batches = thousand.batches(1, transform=lambda batch: 1 // (2 - int(batch["id"][0])))
    assert [next(batches), next(batches)] == [0, 1]
    with pytest.raises(ZeroDivisionError, match="by zero"):
        next(batches)


@pytest.mark.slow
def test_the_first_rows_of_a_thousand_partitions_take_few_requests(hub, folder):
    store_partitions(folder, [{"id": np.arange(start, start + 100)} for start in range(0, 100_000, 100)])
    hub.server.put(hub.name, folder.files())
    reads = [lambda dataset: dataset.to_table(limit=1), lambda dataset: next(dataset.batches(256))]
    for read in reads:
        hub.server.requests.clear()
        assert int(np.asarray(read(shardmill.load(hub.location, cache_size=0))["id"])[0]) == 0
        assert len(hub.server.requests) <= 40
    assert ids_of(shardmill.load(hub.location).batches(100, rank=499, world_size=500)) == list(range(99_800, 100_000))


def test_a_redirect_of_the_hub_is_used_until_it_expires(hub):
    push_ids(hub, range(100), "a", shard_size="1MB")
    dataset = shardmill.load(hub.location, cache_size=0)

    def resolves():
        hub.server.requests.clear()
        assert ids_of(dataset.batches(100)) == list(range(100))
        return sum(request.route == "resolve" for request in hub.server.requests)

    assert (resolves(), resolves()) == (2, 0)  # the manifest, and the one shard
    hub.server.clock += 7200
    assert (resolves(), resolves(), resolves()) == (1, 1, 0)  # one to get the rows, and one for a new address
