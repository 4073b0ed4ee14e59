"""The PyTorch dataset. Skipped where torch is not installed; CI installs it."""

import json
import subprocess
import sys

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


def test_tensors_are_columns_and_bfloat16_is_refused(folder):
    with pytest.raises(shardmill.ShardmillError, match='"x" is bfloat16.*Convert it to float32'):
        shardmill.push({"x": torch.ones(2, 3, dtype=torch.bfloat16)}, folder.location)
    shardmill.push({"x": torch.ones(2, 3, dtype=torch.float16)}, folder.location)
    assert next(shardmill.load(folder.location).batches(2))["x"].dtype == "float16"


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
