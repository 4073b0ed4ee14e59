"""An epoch that is stopped anywhere, and resumed in any layout, holds each row once."""

import json
import pickle
from collections import Counter
from itertools import islice

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pyarrow.compute import field

import shardmill
from shardmill import ShardmillError
from tests.support.places import Folder
from tests.support.training import as_a_loader, ids_of, push_ids

ROWS = 157


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    folder = Folder(tmp_path_factory.mktemp("resumed"))
    push_ids(folder, range(100), "a", shard_size="8kB")
    push_ids(folder, range(100, ROWS), "b", shard_size="8kB")
    return shardmill.load(folder.location)


def in_row_group_order(dataset, batch_size):
    """Batches that go on from a state which format 2 saved with `shuffle="row-groups"`, before the first step."""
    batches = dataset.batches(batch_size, True)
    state = batches.state_dict()
    batches.load_state_dict(state | {"shuffle": "row-groups", "stages": [state["stages"][0] | {"shuffle_rows": 0}]})
    return batches


def negated(batch):
    return {"id": -batch["id"]}


def loaded(torch_dataset, workers):
    return (batch["id"].tolist() for batch in as_a_loader(torch_dataset, workers))


LAYOUTS = st.fixed_dictionaries(
    {
        "world_size": st.integers(1, 5),
        "workers": st.integers(0, 3),
        "batch_size": st.integers(1, 9),
        "shuffle_bytes": st.sampled_from(["1kB", "10kB", "1GB"]),
        "steps": st.integers(0, 12),
    }
)


@settings(max_examples=50)
@given(
    layouts=st.lists(LAYOUTS, min_size=2, max_size=4),
    shuffle=st.booleans(),
    remainder=st.sampled_from(["drop", "repeat", "uneven", "spread"]),
    drop_last=st.booleans(),
    is_filtered=st.booleans(),
    seed=st.integers(0, 9),
)
@pytest.mark.slow
def test_no_row_is_lost_or_repeated_however_often_the_layout_changes(
    dataset, layouts, shuffle, remainder, drop_last, is_filtered, seed
):
    pytest.importorskip("torch")
    options = {"remainder": remainder, "drop_last": drop_last, "columns": ["id"], "transform": negated, "prefetch": 1}
    wanted = (field("id") < 30) | ((field("id") > 70) & (field("id") != 120))
    unseen = {-row for row in range(ROWS) if not is_filtered or row < 30 or (row > 70 and row != 120)}
    state = None
    for layout in layouts:
        world, size, steps = layout["world_size"], layout["batch_size"], layout["steps"]
        epochs, ranks = [], []
        for rank in range(world):
            found = dataset.to_torch(
                size,
                shuffle,
                seed,
                rank,
                world,
                shuffle_bytes=layout["shuffle_bytes"],
                filter=wanted if is_filtered else None,
                **options,
            )
            if state:
                found.resume(json.loads(state))
                found.set_epoch(found.epoch)
            epochs.append(list(loaded(found, layout["workers"])))
            assert len(epochs[-1]) == len(found)
            ranks.append(found)
        steps = min(steps, max(map(len, epochs)))
        (state,) = {json.dumps(found.state_after(steps)) for found in ranks}

        counts = [sum(map(len, epoch)) for epoch in epochs]
        assert max(counts) - min(counts) <= (0 if remainder in ("drop", "repeat") else size if drop_last else 1)
        rest = Counter(row for epoch in epochs for batch in epoch for row in batch)
        repeats = rest.total() - len(rest.keys() & unseen)
        assert repeats <= (world - 1 if remainder == "repeat" else 0)
        assert len(unseen - rest.keys()) <= (world - 1) * (remainder == "drop") + world * (size - 1) * drop_last
        unseen -= {row for epoch in epochs for batch in epoch[:steps] for row in batch}


@given(layout=LAYOUTS, shuffle=st.sampled_from([False, True]), more_steps=st.integers(0, 5))
@pytest.mark.slow
def test_in_the_same_layout_the_order_is_exact(dataset, layout, shuffle, more_steps):
    pytest.importorskip("torch")

    def start(state=None):
        world, memory = layout["world_size"], layout["shuffle_bytes"]
        found = dataset.to_torch(
            layout["batch_size"], shuffle, 0 if state else 7, world - 1, world, shuffle_bytes=memory
        )
        found.resume(state) if state else found.set_epoch(3)
        return found

    expected, found, state = list(loaded(start(), layout["workers"])), [], None
    for steps in (layout["steps"], more_steps, 1000):
        resumed = start(state)
        steps = min(steps, len(resumed))
        found += islice(loaded(resumed, layout["workers"]), steps)
        state = resumed.state_after(steps)
    assert found == expected


def test_any_ranks_state_resumes_on_other_ranks_without_torch(dataset):
    before = [dataset.batches(8, True, rank=rank, world_size=3, shuffle_bytes="8kB") for rank in range(3)]
    seen = [row for batches in before for row in ids_of(islice(batches, 2))]
    for rank in range(2):
        after = dataset.batches(5, True, rank=rank, world_size=2, remainder="uneven")
        after.load_state_dict(before[2].state_dict())
        seen += ids_of(after)
    assert sorted(seen) == list(range(ROWS))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shuffle": False}, "saved with shuffle='row-groups', but this iterator has False"),
        ({"shuffle": True, "world_size": 2}, "resumes only with the same ranks"),
        ({"shuffle": True, "filter": field("id") > 1}, "another filter"),
    ],
)
def test_a_refused_state_leaves_the_iterator_as_it_was(folder, options, message):
    push_ids(folder, range(20), "a")
    saved = in_row_group_order(shardmill.load(folder.location), 2)
    next(saved)
    push_ids(folder, range(100, 110), "a")
    batches, untouched = (shardmill.load(folder.location).batches(2, **options) for _ in range(2))
    assert ids_of([next(batches)]) == ids_of([next(untouched)])
    with pytest.raises(ShardmillError, match=message):
        batches.load_state_dict(saved.state_dict())
    assert batches.state_dict() == untouched.state_dict() and ids_of(batches) == ids_of(untouched)


def test_the_order_of_row_groups_can_no_longer_be_asked_for(dataset):
    with pytest.raises(ShardmillError, match="`shuffle` is True or False, found 'row-groups'"):
        dataset.batches(2, "row-groups")


@pytest.mark.parametrize("is_by_row_groups", [False, True])
def test_the_order_stays_exact_after_an_append_of_rows_of_another_size(folder, is_by_row_groups):
    def start():
        return shardmill.load(folder.location).batches(4, True, shuffle_bytes="8kB")

    shardmill.push({"id": range(200), "text": ["a"] * 200}, folder.location, "a")
    next(first := in_row_group_order(shardmill.load(folder.location), 4) if is_by_row_groups else start())
    shardmill.push({"id": [999], "text": ["a" * 50_000]}, folder.location, "b")
    (second := start()).load_state_dict(first.state_dict())
    assert ids_of(second) == ids_of(first)


def test_a_filter_is_applied_anew_to_the_snapshot_of_a_state(folder):
    def start(**partitions):
        return shardmill.load(folder.location, **partitions).batches(4, True, filter=field("id") >= 5)

    push_ids(folder, range(20), "a")
    seen = ids_of(islice(first := start(), 2))
    push_ids(folder, range(20, 30), "b")
    (second := start()).load_state_dict(first.state_dict())
    assert sorted(seen + ids_of(second)) == list(range(5, 20))
    with pytest.raises(ShardmillError, match="saved with last=None, but this iterator has 'a'"):
        start(last="a").load_state_dict(first.state_dict())


def test_a_state_does_not_count_batches_that_were_transformed_ahead(dataset):
    batches = dataset.batches(10, transform=lambda batch: int(np.sum(batch["id"])))
    assert next(batches) == 45
    resumed = dataset.batches(10)
    resumed.load_state_dict(pickle.loads(pickle.dumps(batches.state_dict())))
    assert ids_of(resumed) == list(range(10, ROWS))


@settings(max_examples=40)
@given(world=st.integers(2, 60), size=st.sampled_from([1, 2, 3, 13, 39, 78]), workers=st.integers(0, 3), data=st.data())
def test_without_shuffling_each_row_comes_once_and_all_ranks_take_as_many_steps(dataset, world, size, workers, data):
    pytest.importorskip("torch")
    ranks = [dataset.to_torch(size, rank=rank, world_size=world, columns=["id"]) for rank in range(world)]
    epochs = [list(loaded(rank, workers)) for rank in ranks]
    assert sorted(row for epoch in epochs for batch in epoch for row in batch) == list(range(ROWS))
    assert all(0 < len(batch) <= size for epoch in epochs for batch in epoch)
    assert list(map(len, epochs)) == list(map(len, ranks)) and (size == 1 or len(set(map(len, epochs))) == 1)

    steps = data.draw(st.integers(len(epochs[-1]) - 1, len(epochs[-1])))
    alone, same = dataset.batches(50), dataset.to_torch(size, rank=0, world_size=world, columns=["id"])
    alone.load_state_dict(state := ranks[0].state_after(steps))
    same.resume(state)
    assert sorted(ids_of(alone)) == sorted(row for epoch in epochs for batch in epoch[steps:] for row in batch)
    assert list(loaded(same, workers)) == epochs[0][steps:]


def test_a_state_that_dropped_the_remainder_ends_its_epoch_so(dataset):
    next(saved := dataset.batches(10, rank=1, world_size=2, remainder="drop"))
    (resumed := dataset.batches(10, rank=1, world_size=2)).load_state_dict(saved.state_dict())
    assert ids_of(resumed) == list(range(88, 156))


def test_a_transforms_generator_follows_the_seed_epoch_rank_and_step(dataset):
    def draws(skipped=0, **options):
        def start():
            return dataset.batches(40, True, world_size=2, transform=lambda batch, rng: rng.random(), **options)

        list(islice(first := start(), skipped))
        (resumed := start()).load_state_dict(first.state_dict())
        return list(resumed)

    assert draws() == draws(prefetch=1) and draws(skipped=1) == draws()[1:]
    assert len({*draws(), *draws(seed=1), *draws(epoch=1), *draws(rank=1)}) == 8
    assert next(dataset.batches(1, transform=lambda batch, scale=2: scale)) == 2
