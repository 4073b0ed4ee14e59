"""Python exits silently and at once, whatever iterators are open."""

import importlib.util
import subprocess
import sys

import numpy as np
import pytest

import shardmill

OPEN_ITERATORS = """
import sys, torch, shardmill
dataset = shardmill.load(sys.argv[1])
mix = shardmill.mix({"a": dataset, "b": dataset}, {"a": 1, "b": 1})
iterators = [
    dataset.batches(2),
    dataset.batches(2, transform=dict),
    iter(dataset.to_torch(2)),
    iter(torch.utils.data.DataLoader(dataset.to_torch(2), batch_size=None, num_workers=1)),
    iter(dataset.scan(batch_bytes=1000)),
    mix.batches(2, 1000),
    iter(mix.to_torch(2, 1000)),
]
print([len(next(iterator)["id"]) > 0 for iterator in iterators].count(True))
"""
WAITING_THREADS = """
from shardmill.runtime.stopping import sleep
from shardmill.runtime.threads import ordered_map
import time
work = [lambda: 7, lambda: sleep(600), lambda: time.sleep(600)]
results = ordered_map(lambda action: action(), work, workers=1)
print(next(results))
"""


def run(script, *arguments):
    done = subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True, text=True, timeout=120)
    return done.returncode, done.stdout, done.stderr


@pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs PyTorch")
@pytest.mark.slow
def test_open_iterators_leave_no_traceback(folder):
    for number in range(12):
        shardmill.push({"id": np.arange(2000) + 2000 * number}, folder.location, f"part-{number}")
    assert run(OPEN_ITERATORS, folder.location) == (0, "7\n", "")


def test_neither_a_request_nor_queued_work_is_waited_for():
    assert run(WAITING_THREADS) == (0, "7\n", "")
