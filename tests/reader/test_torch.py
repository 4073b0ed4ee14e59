"""The PyTorch dataset. Skipped where torch is not installed; CI installs it."""

import json
import os
import pickle
import subprocess
import sys
import time
from itertools import islice

import ml_dtypes
import numpy as np
import pyarrow as pa
import pytest
from pyarrow.compute import field

import shardmill
from tests.support.places import parquet_bytes
from tests.support.projects import ROOT
from tests.support.training import as_a_loader, ids_of, push_ids

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


def loader(dataset, workers, **options):
    return torch.utils.data.DataLoader(dataset, batch_size=None, num_workers=workers, **options)


@pytest.mark.parametrize("workers", [0, 1, 5])
@pytest.mark.slow
def test_two_ranks_get_five_rows_each_with_any_number_of_workers(gcs, workers):
    push_ids(gcs, range(7), "a")
    push_ids(gcs, range(7, 10), "b")
    dataset = shardmill.load(gcs.location)
    shares = [list(loader(dataset.to_torch(2, True, rank=rank, world_size=2), workers)) for rank in (0, 1)]
    assert [sorted(len(batch["id"]) for batch in share) for share in shares] == [[1, 2, 2]] * 2
    assert sorted(ids_of(shares[0] + shares[1])) == list(range(10))
    assert shares[0][0]["x"].dtype == torch.float32


def test_tensors_are_columns_and_scalar_tensors_are_values(folder):
    weights = torch.tensor([0.5, 1.5], requires_grad=True)
    data = {
        "x": torch.ones(2, 3, dtype=torch.float16),
        "label": list(torch.tensor([8, 2], dtype=torch.int16)),
        "boxes": [{"score": weight, "corners": torch.ones(1, 2)} for weight in weights],
    }
    shardmill.push(data, folder.location)
    batch = next(shardmill.load(folder.location).batches(2))
    assert (batch["x"].dtype, batch["label"].dtype, batch["label"].tolist()) == ("float16", "int16", [8, 2])
    assert batch["boxes"].tolist() == [{"score": score, "corners": [[1, 1]]} for score in (0.5, 1.5)]


@pytest.mark.parametrize("form", [lambda rows: rows, list, lambda rows: [list(row) for row in rows]])
def test_every_bfloat16_is_stored_as_float32_and_comes_back_bit_for_bit(folder, form):
    bits = torch.arange(-(2**15), 2**15).to(torch.int16).reshape(4, -1)
    bits = bits if form is list else bits[:, 1::61].contiguous()
    shardmill.push({"x": form(bits.view(torch.bfloat16))}, folder.location)
    dataset = shardmill.load(folder.location)
    assert next(dataset.batches(4))["x"][0].dtype == "float32"
    (batch,) = loader(dataset.to_torch(4), 0)
    rows = torch.stack(list(batch["x"]))
    assert rows.dtype == torch.bfloat16 and torch.equal(rows.view(torch.int16), bits)


@pytest.mark.parametrize("name", ["e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu"])
def test_every_float8_is_stored_as_its_value_and_comes_back_bit_for_bit(folder, name):
    bits, dtype = torch.arange(256).to(torch.uint8).reshape(4, 64), getattr(torch, f"float8_{name}")
    tensor, array = bits.view(dtype), bits.numpy().view(getattr(ml_dtypes, f"float8_{name}"))
    forms = {"tensor": tensor, "array": array, "rows": list(tensor), "scalars": [list(row) for row in array]}
    shardmill.push(forms, folder.location)
    dataset = shardmill.load(folder.location)
    for values in next(dataset.batches(4)).values():
        assert np.array_equal(np.stack(values), tensor.float().numpy(), equal_nan=True)
    (batch,) = dataset.loader(4)
    for rows in batch.values():
        assert rows[0].dtype == dtype and [row.view(torch.uint8).tolist() for row in rows] == bits.tolist()


@pytest.mark.parametrize(
    ("values", "column", "expected"),
    [
        (np.array([1.5, 15], ml_dtypes.float8_e3m4), {}, [1.5, 15]),  # which PyTorch lacks
        (np.array([1.5, 448], ml_dtypes.float8_e4m3fn), {"max_error": 64}, [0, 512]),
        ([ml_dtypes.float8_e4m3fn(448), ml_dtypes.float8_e5m2(1024)], {}, [448, 1024]),
    ],
)
def test_float8_comes_back_as_float32_where_no_tensor_of_its_own_would_be_right(folder, values, column, expected):
    shardmill.push({"x": values}, folder.location, columns={"x": column})
    assert [(batch["x"].dtype, batch["x"].item()) for batch in shardmill.load(folder.location).loader(1)] == [
        (torch.float32, value) for value in expected
    ]


def test_bfloat16_of_ml_dtypes_comes_back_as_bfloat16(folder):
    values = np.array([1.5, -3e38], ml_dtypes.bfloat16)
    shardmill.push({"array": values, "scalars": list(values)}, folder.location)
    for column in next(iter(shardmill.load(folder.location).to_torch(2))).values():
        assert column.dtype == torch.bfloat16 and column.tolist() == values.astype("f4").tolist()


def test_a_column_is_bfloat16_only_while_all_its_values_are(folder):
    def dtype(place):
        return next(iter(loader(shardmill.load(place.location).to_torch(1), 0)))["x"].dtype

    narrow, wide = {"x": torch.ones(1, dtype=torch.bfloat16)}, {"x": torch.tensor([0.1])}
    shardmill.push([narrow, narrow], folder.location, "a")
    assert dtype(folder) == torch.bfloat16
    shardmill.push(wide, folder.location, "b")
    assert dtype(folder) == torch.float32
    other = folder.another()
    shardmill.push([narrow, wide, narrow], other.location)
    assert dtype(other) == torch.float32


@pytest.mark.slow
def test_set_epoch_reaches_persistent_spawned_workers(hub):
    shardmill.push({"id": range(200), "at": np.arange(200).astype("M8[ms]"), "s": ["a"] * 200}, hub.location)
    dataset = shardmill.load(hub.location).to_torch(16, shuffle=True)
    batches, orders = loader(dataset, 2, persistent_workers=True, multiprocessing_context="spawn"), []
    for epoch in (0, 1, 0):
        dataset.set_epoch(epoch)
        orders.append(ids_of(batches))
    assert orders[0] == orders[2] != orders[1] and sorted(orders[1]) == list(range(200))
    assert len(batches) == 13


@pytest.mark.slow
def test_ranks_are_taken_from_torch_distributed(folder, tmp_path, monkeypatch):
    push_ids(folder, range(101), "a")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    script = f"""
import sys, torch, shardmill
torch.distributed.init_process_group("gloo", "file://{tmp_path}/rendezvous", rank=int(sys.argv[1]), world_size=2)
seen = []
dataset = shardmill.load({folder.location!r}).to_torch(8, shuffle=True)
for batch in torch.utils.data.DataLoader(dataset, batch_size=None, num_workers=2):
    torch.distributed.all_reduce(torch.ones(1))  # hangs if one rank has more steps than the other
    seen += batch["id"].tolist()
print(seen)
"""
    ranks = [subprocess.Popen([sys.executable, "-c", script, str(rank)], stdout=subprocess.PIPE) for rank in (0, 1)]
    first, second = (json.loads(rank.communicate(timeout=120)[0].splitlines()[-1]) for rank in ranks)
    assert len(first) == len(second) == 50 and not set(first) & set(second)


@pytest.mark.slow
def test_an_epoch_resumes_on_more_ranks_under_torch_distributed(folder, tmp_path, monkeypatch):
    push_ids(folder, range(120), "a")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    script = f"""
import json, pathlib, sys, torch, shardmill
rank, world, workers = map(int, sys.argv[1:])
torch.distributed.init_process_group("gloo", f"file://{tmp_path}/meet{{world}}", rank=rank, world_size=world)
saved, seen = pathlib.Path("{tmp_path}/state.json"), []
dataset = shardmill.load({folder.location!r}).to_torch(4 + world, shuffle=True, shuffle_bytes="12kB")
if world == 3:
    dataset.resume(json.loads(saved.read_text()))
for step, batch in enumerate(torch.utils.data.DataLoader(dataset, batch_size=None, num_workers=workers), 1):
    torch.distributed.all_reduce(torch.ones(1))
    seen += batch["id"].tolist()
    if world == 2 and step == 3:
        if rank == 1:
            saved.write_text(json.dumps(dataset.state_after(step)))
        break
print(seen)
"""
    seen = []
    for world, workers in [(2, 2), (3, 0)]:
        commands = [[sys.executable, "-c", script, str(rank), str(world), str(workers)] for rank in range(world)]
        ranks = [subprocess.Popen(command, stdout=subprocess.PIPE) for command in commands]
        seen += [json.loads(rank.communicate(timeout=120)[0].splitlines()[-1]) for rank in ranks]
    assert list(map(len, seen)) == [18, 18, 28, 28, 28] and sorted(np.concatenate(seen)) == list(range(120))


def test_a_real_loader_resumes_in_the_middle_of_a_round_of_its_workers(folder):
    push_ids(folder, range(100), "a")
    first, second = (shardmill.load(folder.location).to_torch(7, True, shuffle_bytes="12kB") for _ in range(2))
    first.set_epoch(2)
    whole = list(loader(first, 3))
    second.resume(first.state_after(4))
    assert second.epoch == 2 and ids_of(loader(second, 3)) == ids_of(whole[4:])
    second.set_epoch(3)
    assert sorted(ids_of(loader(second, 0))) == list(range(100))


@pytest.mark.parametrize("workers", [0, 2])
def test_a_stateful_loader_resumes_in_the_same_order(folder, workers):
    stateful = pytest.importorskip("torchdata.stateful_dataloader")

    def start():
        dataset = shardmill.load(folder.location).to_torch(7, True, shuffle_bytes="12kB", filter=field("id") > 3)
        return stateful.StatefulDataLoader(dataset, batch_size=None, num_workers=workers)

    push_ids(folder, range(100), "a")
    first, second = start(), start()
    seen = ids_of(islice(first, 5))
    second.load_state_dict(first.state_dict())
    assert seen + ids_of(second) == ids_of(start()) and sorted(ids_of(second)) == list(range(4, 100))


@pytest.mark.slow
def test_workers_that_are_forked_while_the_parent_prefetches_read(gcs):
    shardmill.push({"id": np.arange(400_000)}, gcs.location, shard_size="20kB")
    dataset = shardmill.load(gcs.location)
    for epoch in range(4):
        with dataset.batches(10, True, epoch=epoch, shuffle_bytes="4MB") as training:
            next(training)
            assert sum(len(batch["id"]) for batch in loader(dataset.to_torch(50_000, True), 2, timeout=60)) == 400_000


def test_set_epoch_reaches_the_persistent_workers_of_an_unpickled_dataset(folder):
    push_ids(folder, range(50), "a")
    dataset = pickle.loads(pickle.dumps(shardmill.load(folder.location).to_torch(8, shuffle=True)))
    batches = loader(dataset, 1, persistent_workers=True)
    first = ids_of(batches)
    dataset.set_epoch(1)
    assert first != ids_of(batches)


@pytest.mark.parametrize("writer", ["shardmill", "pyarrow"])
def test_a_column_is_the_same_kind_of_object_in_every_batch(folder, writer):
    pairs = pa.list_(pa.float32(), 2)
    first = {"id": [0, 1], "n": [5, 6], "t": pa.array([[1, 2], [3, 4]], pairs), "early": [1.5, 2.5]}
    second = {"id": [2, 3], "n": [7, None], "t": pa.array([None, [5, 6]], pairs)}
    for name, columns in {"a": first, "b": second}.items():
        if writer == "shardmill":
            shardmill.push(columns, folder.location, name, allow_new_columns=True)
        else:
            folder.put(f"{name}.parquet", parquet_bytes(columns))
    batches = list(loader(shardmill.load(folder.location).to_torch(1), 1))
    kinds = {name: {type(batch[name]) for batch in batches} for name in first}
    assert kinds == {"id": {torch.Tensor}} | {name: {np.ma.MaskedArray} for name in ("n", "t", "early")}
    assert [batch["n"].tolist() for batch in batches] == [[5], [6], [7], [None]]


def passes(batches, count):
    return [ids_of(batches) for _ in range(count)]


@pytest.fixture
def hundred(folder):
    push_ids(folder, range(100), "a")
    return shardmill.load(folder.location)


@pytest.mark.parametrize(("workers", "persistent"), [(0, False), (2, False), (2, True)])
@pytest.mark.parametrize("size", [4, 100])
@pytest.mark.slow
def test_each_pass_is_a_new_epoch_and_a_resume_shortens_only_its_own(hundred, workers, persistent, size):
    def whole(epoch):
        dataset = hundred.to_torch(size, True)
        dataset.set_epoch(epoch)
        return list(as_a_loader(dataset, workers)), dataset

    batches = loader(hundred.to_torch(size, True), workers, persistent_workers=persistent)
    assert passes(batches, 2) == [ids_of(whole(0)[0]), ids_of(whole(1)[0])] and ids_of(whole(0)[0]) != ids_of(
        whole(1)[0]
    )
    expected, saved = whole(5)
    dataset = hundred.to_torch(size, True)
    dataset.resume(saved.state_after(1))
    batches = loader(dataset, workers, persistent_workers=persistent)
    assert len(batches) == len(expected) - 1 and ids_of(batches) == ids_of(expected[1:])
    assert len(batches) == len(expected) and ids_of(batches) == ids_of(whole(6)[0]) and dataset.epoch == 6


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("look_at", [1, 5, 40])
@pytest.mark.slow
def test_a_look_at_one_batch_disturbs_neither_the_epoch_nor_the_state(hundred, workers, look_at):
    def start():
        return hundred.to_torch(2, True, shuffle_bytes="12kB")

    dataset, seen = start(), []
    dataset.set_epoch(0)
    next(iter(batches := loader(dataset, workers)))
    for step, batch in enumerate(batches, 1):
        seen += batch["id"].tolist()
        if step == look_at:
            next(iter(dataset))
            state = dataset.state_after(step)
            break
    (resumed := start()).resume(state)
    next(iter(resumed))
    assert seen + ids_of(loader(resumed, workers)) == ids_of(as_a_loader(start(), workers))


def test_a_pass_that_is_broken_off_is_followed_by_a_new_epoch(hundred):
    batches = loader(hundred.to_torch(5, True), 0)
    assert [ids_of(islice(batches, 3)) for _ in range(2)] == [
        ids_of(hundred.batches(5, True, epoch=n))[:15] for n in (0, 1)
    ]


@pytest.mark.parametrize(("workers", "persistent"), [(0, False), (1, False), (3, False), (2, True)])
@pytest.mark.parametrize("steps", [1, 4])
@pytest.mark.slow
def test_short_epochs_have_other_rows(hundred, workers, persistent, steps):
    batches = loader(hundred.to_torch(2, True), workers, persistent_workers=persistent)
    epochs = [ids_of(islice(batches, steps)) for _ in range(5)]
    looks = steps == 1 and not workers
    for epoch, ids in enumerate(epochs[looks:]):
        (expected := hundred.to_torch(2, True)).set_epoch(epoch)
        assert ids == ids_of(as_a_loader(expected, workers))[: 2 * steps]


def test_persistent_workers_agree_on_a_short_epoch_though_one_is_behind(hundred):
    def slow_in_the_second_worker(batch):
        time.sleep(0.1 * torch.utils.data.get_worker_info().id)
        return batch

    batches = loader(
        hundred.to_torch(2, True),
        2,
        persistent_workers=True,
        worker_init_fn=slow_in_the_second_worker,
        collate_fn=slow_in_the_second_worker,
    )
    for epoch, steps in enumerate([1, 1, 4]):
        (expected := hundred.to_torch(2, True)).set_epoch(epoch)
        assert ids_of(islice(batches, steps)) == ids_of(as_a_loader(expected, 2))[: 2 * steps]


@pytest.mark.parametrize("stake", ["a resume", "a chosen epoch", "another rank"])
@pytest.mark.slow
def test_short_epochs_that_cannot_be_told_from_looks_are_refused_until_set_epoch_is_called(hundred, stake):
    dataset = hundred.to_torch(2, True, world_size=2 if stake == "another rank" else 1)
    if stake == "a resume":
        dataset.resume(dataset.state_after(3))
    elif stake == "a chosen epoch":
        dataset.set_epoch(4)
    batches = loader(dataset, 1)
    assert len({tuple(ids_of(islice(batches, 2))) for _ in range(3)}) == 1
    with pytest.raises(shardmill.ShardmillError, match="Call `set_epoch` before each epoch"):
        next(iter(batches))
    epochs = set()
    for epoch in range(5, 9):
        dataset.set_epoch(epoch)
        epochs.add(tuple(ids_of(islice(batches, 2))))
    assert len(epochs) == 4


def test_any_number_of_looks_at_rows_in_their_stored_order_is_allowed(hundred):
    batches = loader(hundred.to_torch(2, rank=1, world_size=2), 1)
    assert [ids_of(islice(batches, 1)) for _ in range(4)] == [[50, 51]] * 4


def test_a_process_group_without_a_store_is_no_obstacle(hundred):
    torch.distributed.init_process_group("fake", rank=1, world_size=2)
    try:
        assert len(hundred) == 100 and ids_of(hundred.to_torch(10)) == list(range(50, 100))
    finally:
        torch.distributed.destroy_process_group()


def test_a_resume_that_cannot_reach_the_workers_and_a_step_beyond_the_epoch_are_refused(hundred):
    dataset = hundred.to_torch(10, True)
    whole = ids_of(batches := loader(dataset, 1, persistent_workers=True))
    with pytest.raises(shardmill.ShardmillError, match="`steps` is 11, but this pass over the loader has only 10"):
        dataset.state_after(11)
    dataset.resume(dataset.state_after(4))
    with pytest.raises(shardmill.ShardmillError, match="Make a new `DataLoader`"):
        next(iter(batches))
    assert ids_of(loader(dataset, 1, persistent_workers=True)) == whole[40:]


def test_the_rank_is_found_when_a_pass_starts(hundred, monkeypatch):
    dataset = hundred.to_torch(10)
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert ids_of(loader(dataset, 1)) == list(range(50, 100))


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("steps", [3, None])
@pytest.mark.slow
def test_a_stateful_loader_goes_on_to_the_epoch_after_its_states(hundred, workers, steps):
    stateful = pytest.importorskip("torchdata.stateful_dataloader")
    first, second = (
        stateful.StatefulDataLoader(hundred.to_torch(10, True), batch_size=None, num_workers=workers) for _ in range(2)
    )
    list(first), list(islice(first, steps))
    second.load_state_dict(first.state_dict())
    third_epoch = hundred.to_torch(10, True)
    third_epoch.set_epoch(2)
    assert passes(second, 2 if steps else 1)[-1] == ids_of(as_a_loader(third_epoch, workers))


@pytest.mark.slow
def test_ranks_that_open_a_dataset_around_a_publish_read_one_snapshot(folder, tmp_path, monkeypatch):
    push_ids(folder, range(100), "a")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    (script := tmp_path / "train.py").write_text(f"""
import json, os, pathlib, sys, time, torch, shardmill
from tests.support.training import push_ids, ids_of
from tests.support.places import Folder
from torch.utils.data import DataLoader, DistributedSampler
if __name__ == "__main__":
    rank, published = int(sys.argv[1]), pathlib.Path("{tmp_path}/published")
    os.environ["TORCHELASTIC_RESTART_COUNT"] = str(rank)  # it goes up only on the node that has failed
    while rank and not published.exists():
        time.sleep(0.05)
    rows, forked, spawned, plain = (shardmill.load({folder.location!r}) for _ in range(4))
    forked, spawned = forked.to_torch(8, True), spawned.to_torch(8, True)
    if not rank:
        push_ids(Folder({folder.location!r}), range(100, 120), "b")
        published.touch()
    torch.distributed.init_process_group("gloo", "file://{tmp_path}/meet", rank=rank, world_size=2)
    if rank:  # the other reads alone meanwhile
        torch.distributed.barrier()
    loaders = [
        DataLoader(forked, batch_size=None, num_workers=1),
        DataLoader(spawned, batch_size=None, num_workers=1, multiprocessing_context="spawn"),
        DataLoader(rows, batch_size=8, sampler=DistributedSampler(rows), num_workers=1),
        plain.batches(8, True, rank=rank, world_size=2),
    ]
    print(json.dumps(list(map(ids_of, loaders))))
    if not rank:
        torch.distributed.barrier()
""")
    monkeypatch.setenv("PYTHONPATH", f"{ROOT}{os.pathsep}{os.environ['PYTHONPATH']}")
    ranks = [subprocess.Popen([sys.executable, script, str(rank)], stdout=subprocess.PIPE) for rank in (0, 1)]
    first, second = (json.loads(rank.communicate(timeout=120)[0].splitlines()[-1]) for rank in ranks)
    assert [sorted(one + other) for one, other in zip(first, second, strict=True)] == [list(range(100))] * 4
