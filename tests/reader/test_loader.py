"""`loader`. Skipped where torch is not installed; CI installs it."""

import json
import pickle
import subprocess
import sys
import threading
from collections import UserDict
from itertools import islice, takewhile

import numpy as np
import pytest

import shardmill
from shardmill import ShardmillError
from tests.support.training import ids_of, push_ids

torch = pytest.importorskip("torch")
KINDS = ["rows", "by length", "mix"]


@pytest.fixture
def new_loader(folder):
    def push(ids, partition):
        rows = {"id": np.array(ids), "ids": [np.full(1 + row % 9, row) for row in ids]}
        shardmill.push(rows, folder.location, partition, shard_size="2kB", effort="fast")

    def new_loader(kind="rows", **options):
        dataset = shardmill.load(folder.location)
        if kind == "mix":  # a pass has as many rows as the first night
            return shardmill.mix({"a": dataset}, {"a": 1}).loader(5, 12 // options.get("world_size", 1), **options)
        size = {"batch_size": 7} if kind == "rows" else {"max_tokens": 30, "length": "ids"}
        return dataset.loader(shuffle=True, **size, **options)

    push(range(60), "a")
    new_loader.push = push
    return new_loader


def saved(loader):
    return json.loads(json.dumps(loader.state_dict()))


@pytest.mark.parametrize("kind", KINDS)
def test_each_pass_is_an_epoch_of_the_same_length_in_another_order(new_loader, kind):
    loader = new_loader(kind)
    iter(loader), iter(loader)
    passes = [list(loader) for _ in range(3)]
    assert [len(batches) for batches in passes] == [len(loader)] * 3 and loader.epoch == 3
    assert all(sorted(ids_of(batches)) == list(range(60)) for batches in passes)
    assert len({tuple(ids_of(batches)) for batches in passes}) == 3
    loader.set_epoch(1)
    assert ids_of(loader) == ids_of(passes[1]) and ids_of(loader) == ids_of(passes[2])


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("steps", [0, 1, 3, None])
@pytest.mark.parametrize("sets_epoch", [False, True])
def test_a_resume_goes_on_as_if_nothing_had_happened_or_been_published(new_loader, kind, steps, sets_epoch):
    first, uninterrupted = new_loader(kind, seed=3), new_loader(kind, seed=3)
    expected = [row for _ in range(4) for row in ids_of(uninterrupted)]
    seen = ids_of(first) + ids_of(islice(first, len(first) if steps is None else steps))
    state = saved(first)
    new_loader.push(range(60, 90), "b")
    second = new_loader(kind)
    second.load_state_dict(state)
    second.load_state_dict(saved(second))
    assert len(second) == len(first)
    for epoch in range(second.epoch, 4):
        if sets_epoch:
            second.set_epoch(epoch)
        seen += ids_of(second)
    assert seen == expected


def test_a_loop_that_counts_its_own_epochs_finds_nothing_left_of_one_that_has_ended(new_loader):
    first, second = new_loader(), new_loader()
    list(first)
    second.load_state_dict(saved(first))
    second.set_epoch(0)
    assert list(second) == [] and ids_of(second) == ids_of(first)


@pytest.mark.parametrize("kind", KINDS)
def test_an_epoch_that_two_ranks_have_begun_is_ended_by_one(new_loader, kind):
    ranks = [new_loader(kind, rank=rank, world_size=2) for rank in (0, 1)]
    seen = [row for loader in ranks for row in ids_of(islice(loader, 2))]
    (alone := new_loader(kind)).load_state_dict(saved(ranks[1]))
    assert sorted((seen + ids_of(alone))[:60]) == list(range(60))


@pytest.mark.parametrize(("rows", "size", "expected"), [(9, 4, 9), (61, 2, 61), (9, 1, 8), (1, 4, 0)])
def test_ranks_take_as_many_steps_and_drop_a_row_only_where_they_must(folder, rows, size, expected):
    push_ids(folder, range(rows), "a")
    ranks = [shardmill.load(folder.location).loader(size, True, rank=rank, world_size=2) for rank in (0, 1)]
    first, second = map(list, ranks)
    assert len(first) == len(second) == len(ranks[0]) == len(ranks[1])
    assert len(ids_of(first + second)) == len(set(ids_of(first + second))) == expected


@pytest.mark.parametrize("steps", [1, 2])
def test_short_epochs_have_other_rows(new_loader, steps):
    loader = new_loader()
    assert len({tuple(ids_of(islice(loader, steps))) for _ in range(6)}) == (5 if steps == 1 else 6)


def test_a_look_at_one_batch_uses_up_no_resume_and_disturbs_no_state(new_loader):
    first, second, seen = new_loader(), new_loader(), []
    next(iter(first))
    for step, batch in enumerate(first, 1):
        seen += batch["id"].tolist()
        next(iter(first))
        if step == 3:
            state = saved(first)
            break
    second.load_state_dict(state)
    next(iter(second))
    assert seen + ids_of(second) == ids_of(new_loader())


def test_set_epoch_returns_to_a_resume_whose_only_batch_has_been_looked_at(new_loader):
    first, second = new_loader(), new_loader()
    seen = ids_of(islice(first, len(first) - 1))
    second.load_state_dict(saved(first))
    next(iter(second))
    second.set_epoch(0)
    assert seen + ids_of(second) == ids_of(new_loader())


def test_after_a_break_the_epoch_is_that_of_the_next_loop(new_loader):
    loader, epochs = new_loader(), []
    while loader.epoch < 2:
        epochs += [(loader.epoch, loader.steps_left) for _ in islice(loader, 2)]
    assert epochs == [(0, 8), (0, 7), (1, 8), (1, 7)]


@pytest.mark.parametrize("size", [{"batch_size": 8}, {"batch_size": 8, "max_tokens": 999, "length": "id"}])
@pytest.mark.parametrize("shuffle", [False, True])
def test_ranks_stay_in_step_when_fewer_rows_are_left_than_there_are_ranks(folder, size, shuffle):
    push_ids(folder, range(25), "a")
    dataset = shardmill.load(folder.location)
    alone = dataset.loader(shuffle=shuffle, **size)
    assert len(list(takewhile(lambda _: alone.steps_left > 1, alone))) == 2
    ranks = [dataset.loader(shuffle=shuffle, rank=rank, world_size=9, **size) for rank in range(9)]
    for loader in ranks:
        loader.load_state_dict(saved(alone))
    assert {(loader.epoch, loader.steps_left) for loader in ranks} == {(1, 1)}


@pytest.mark.parametrize("form", ["loader", "to_torch"])
def test_a_column_is_masked_as_the_states_snapshot_asks(folder, form):
    def kinds_after(state):
        reader = getattr(shardmill.load(folder.location), form)(1)
        reader.load_state_dict(state) if form == "loader" else reader.resume(state)
        return {type(batch["n"]) for batch in reader}

    shardmill.push({"id": [0, 1], "n": [1, 2]}, folder.location, "a")
    without_nulls = saved(shardmill.load(folder.location).loader(1))
    shardmill.push({"id": [2, 3], "n": [3, None]}, folder.location, "b")
    with_nulls = saved(shardmill.load(folder.location).loader(1))
    # The later epochs of `to_torch` have today's rows.
    assert kinds_after(without_nulls) == {torch.Tensor if form == "loader" else np.ma.MaskedArray}
    shardmill.Repository(folder.location).drop("b")
    assert kinds_after(with_nulls) == {np.ma.MaskedArray}


def test_a_column_that_the_states_snapshot_lacks_is_named_with_that_snapshot(new_loader, folder):
    state = saved(new_loader())
    shardmill.Repository(folder.location).alter(rename={"ids": "tokens"})
    with pytest.raises(ShardmillError, match=f'snapshot {state["snapshot"]}, in which there is no column "tokens"'):
        new_loader(columns=["tokens"]).load_state_dict(state)


def test_batches_that_have_gone_ahead_to_the_device_do_not_count(new_loader):
    made = threading.Semaphore(0)
    loader = new_loader(device="meta", pad=0, transform=lambda batch: made.release() or batch)
    batch = next(batches := iter(loader))
    assert all(made.acquire(timeout=10) for _ in range(3))
    assert {tensor.device.type for tensor in batch.values()} == {"meta"}
    (resumed := new_loader()).load_state_dict(saved(loader))
    assert ids_of(resumed) == ids_of(new_loader())[7:] and next(batches)


def test_a_length_that_a_state_would_make_too_small_is_refused(new_loader, folder):
    new_loader.push(range(60, 90), "b")
    state = saved(new_loader())
    shardmill.Repository(folder.location).drop("b")
    asked, unasked = new_loader(), new_loader()
    assert len(asked) == 9
    with pytest.raises(ShardmillError, match="has said 9, but an epoch of the state's snapshot has 13"):
        asked.load_state_dict(state)
    unasked.load_state_dict(state)
    assert len(ids_of(asked)) == 60 and len(ids_of(unasked)) == 90


def test_a_resume_on_more_ranks_is_refused_where_lightning_would_end_the_epoch_early(new_loader):
    list(islice(alone := new_loader(), 4))
    (one_of_two := new_loader(rank=0, world_size=2)).load_state_dict(saved(alone))
    with pytest.raises(ShardmillError, match="has 3 steps left, but Lightning would end it after 1"):
        one_of_two.batch_sampler.sampler.set_epoch(0)
    one_of_two.set_epoch(0)
    assert len(list(one_of_two)) == 3


def test_lightning_resumes_again_from_the_first_step_after_a_resumed_epoch(new_loader):
    first, second, third = new_loader(), new_loader(), new_loader()
    list(islice(first, 4))
    second.load_state_dict(saved(first))
    list(second), next(batches := iter(second))
    third.load_state_dict(saved(second))
    third.batch_sampler.sampler.set_epoch(1)
    assert ids_of(third) == ids_of(batches)


def test_a_state_of_batches_goes_on_in_its_order(folder):
    push_ids(folder, range(101), "a")
    dataset, options = shardmill.load(folder.location), {"rank": 1, "world_size": 2, "shuffle_bytes": "12kB"}
    next(batches := dataset.batches(7, True, **options))
    (loader := dataset.loader(7, True, **options)).load_state_dict(batches.state_dict())
    assert ids_of(loader) == ids_of(batches)


def test_columns_come_as_tensors_and_lists(folder):
    rows = {"x": torch.tensor([[1.5], [2]], dtype=torch.bfloat16), "at": np.array([5, 6], "M8[ms]"), "n": [1, None]}
    shardmill.push(rows | {"text": ["a", None], "ids": [[1, 2], [3]], "box": [{"w": 1}, {"w": 2}]}, folder.location)
    (batch,) = shardmill.load(folder.location).loader(2)
    assert batch["x"].dtype == torch.bfloat16 and batch["x"].tolist() == [[1.5], [2]]
    assert torch.equal(batch["at"], torch.tensor([5, 6])) and batch["n"].tolist() == [1, None]
    assert [(type(row), row.tolist()) for row in batch["ids"]] == [(torch.Tensor, [1, 2]), (torch.Tensor, [3])]
    assert (batch["text"], batch["box"]) == (["a", None], [{"w": 1}, {"w": 2}])


def test_whatever_a_transform_returns_has_tensors_for_its_arrays(new_loader):
    loader = new_loader(transform=lambda batch: (UserDict(back=batch["id"][::-1]), [batch["id"], "text"]))
    inputs, (ids, text) = next(iter(loader))
    assert isinstance(inputs, UserDict) and torch.equal(inputs["back"], ids.flip(0)) and text == "text"


def test_the_rank_is_found_late_and_a_loader_can_be_sent_to_it(new_loader, monkeypatch):
    loader = new_loader()
    assert len(loader) == 9
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert ids_of(pickle.loads(pickle.dumps(loader))) == ids_of(new_loader(rank=1, world_size=2))


def test_a_device_that_is_not_there_is_refused(new_loader):
    with pytest.raises(ShardmillError, match="`device` is one of PyTorch's"):
        new_loader(device="gpu")


@pytest.mark.slow
def test_ranks_in_different_groups_read_the_same_rows_also_around_a_publish(folder, tmp_path, monkeypatch):
    push_ids(folder, range(40), "a")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    script = f"""
import sys, numpy, torch.distributed as dist, shardmill
rank = int(sys.argv[1])
dist.init_process_group("gloo", "file://{tmp_path}/meet", rank=rank, world_size=2)
group, _ = dist.new_subgroups(group_size=1)  # as where two ranks share one model
if rank:
    dist.barrier()
    shardmill.push({{"id": [40], "x": numpy.ones((1, 10, 8), "f4")}}, {folder.location!r}, "b")
loader = shardmill.load({folder.location!r}).loader(8, True, group=group)
print([row for batch in loader for row in batch["id"].tolist()])
if not rank:
    dist.barrier()
dist.barrier()
"""
    ranks = [subprocess.Popen([sys.executable, "-c", script, str(rank)], stdout=subprocess.PIPE) for rank in (0, 1)]
    first, second = (json.loads(rank.communicate(timeout=120)[0].splitlines()[-1]) for rank in ranks)
    assert first == second and sorted(first) == list(range(40))
