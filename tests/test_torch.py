"""The PyTorch dataset. Skipped where torch is not installed; CI installs it."""

import json
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest

import shardmill
from tests.test_batches import ids_of, push_ids

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


def loader(dataset, workers, **options):
    return torch.utils.data.DataLoader(dataset, batch_size=None, num_workers=workers, **options)


@pytest.mark.parametrize("workers", [0, 1, 5])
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


def test_bfloat16_of_ml_dtypes_comes_back_as_bfloat16(folder):
    values = np.array([1.5, -3e38], ml_dtypes.bfloat16)
    shardmill.push({"array": values, "scalars": list(values)}, folder.location)
    for column in next(iter(shardmill.load(folder.location).to_torch(2))).values():
        assert column.dtype == torch.bfloat16 and column.tolist() == values.astype("f4").tolist()


def test_a_column_is_bfloat16_only_while_all_its_values_are(folder):
    def dtype(place):
        return next(iter(loader(shardmill.load(place.location).to_torch(1), 0)))["x"].dtype

    narrow, wide = {"x": torch.ones(1, dtype=torch.bfloat16)}, {"x": torch.tensor([0.1])}
    shardmill.push([narrow, {"x": [None]}], folder.location, "a")
    assert dtype(folder) == torch.bfloat16
    shardmill.push(wide, folder.location, "b")
    assert dtype(folder) == torch.float32
    other = folder.another()
    shardmill.push([narrow, wide, narrow], other.location)
    assert dtype(other) == torch.float32


def test_set_epoch_reaches_persistent_spawned_workers(hub):
    shardmill.push({"id": range(200), "at": np.arange(200).astype("M8[ms]"), "s": ["a"] * 200}, hub.location)
    dataset = shardmill.load(hub.location).to_torch(16, shuffle=True)
    batches, orders = loader(dataset, 2, persistent_workers=True, multiprocessing_context="spawn"), []
    for epoch in (0, 1, 0):
        dataset.set_epoch(epoch)
        orders.append(ids_of(batches))
    assert orders[0] == orders[2] != orders[1] and sorted(orders[1]) == list(range(200))
    assert len(batches) == 13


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
