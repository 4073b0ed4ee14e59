"""The programs of docs/trainers.md, each on two real ranks."""

import json
import os
import re
import socket
import subprocess
import sys

import numpy as np
import pytest

import shardmill
from tests.support.projects import ROOT
from tests.support.tokenizer import TOKENIZER

pytest.importorskip("torch")
pytestmark = pytest.mark.e2e

TRAIN, TEST = range(192), range(1000, 1101)
# The model notes each batch that it gets, and ends the process before the step that STOP_AT names.
MODEL = """
import json, os, torch

class Noting(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.steps = torch.nn.Linear(3, 1), 0

    def forward(self, x, labels):
        assert torch.equal(x, labels[:, None] * torch.tensor([1.0, 2.0, 3.0]))
        self.steps += 1
        if self.steps == int(os.environ["STOP_AT"]):
            torch.distributed.barrier()
            raise SystemExit(0)
        with open(f"seen-{os.environ['RANK']}", "a") as seen:
            print(json.dumps(labels.tolist()), file=seen)
        logits = self.layer(x / 1000)[:, 0]
        return {"loss": logits.square().mean(), "logits": logits}

model = Noting()
"""


def program(section):
    page = (ROOT / "docs" / "trainers.md").read_text()
    return re.search(r"```py\n(.*?)```", page.partition(f"\n## {section}\n")[2], re.DOTALL)[1]


@pytest.fixture
def run(tmp_path):
    for split, ids in {"train": TRAIN, "test": TEST}.items():
        rows = {"x": np.outer(ids, [1, 2, 3]).astype("f4"), "labels": np.array(ids)}
        shardmill.push(rows, tmp_path / "walks", "a", split=split)
    shardmill.Repository(tmp_path / "walks").tag("v1")

    def run(code, stop_at=0, ranks=2):
        """Return how each rank ended, and the rows of all ranks at each step."""
        (tmp_path / "train.py").write_text(MODEL + code)
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        shared = os.environ | {
            "PYTHONPATH": f"{os.environ['PYTHONPATH']}{os.pathsep}{ROOT / '.venv' / 'trainers'}",
            **{"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "GLOO_SOCKET_IFNAME": "lo"},
            **{"WORLD_SIZE": str(ranks), "LOCAL_WORLD_SIZE": str(ranks), "ACCELERATE_USE_CPU": "true"},
            **{"OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1", "STOP_AT": str(stop_at)},
        }
        processes = []
        for rank in range(ranks):
            (tmp_path / f"seen-{rank}").write_text("")
            with (tmp_path / f"said-{rank}").open("w") as said:
                environment = shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)}
                processes.append(
                    subprocess.Popen(
                        [sys.executable, "train.py"], cwd=tmp_path, env=environment, stdout=said, stderr=said
                    )
                )
        try:
            ends = [(one.wait(200), (tmp_path / f"said-{rank}").read_text()) for rank, one in enumerate(processes)]
        finally:
            for process in processes:
                process.kill()
        seen = [map(json.loads, (tmp_path / f"seen-{rank}").read_text().splitlines()) for rank in range(ranks)]
        return ends, [[row for batch in step for row in batch] for step in zip(*seen, strict=True)]

    return run


def check(ends, steps):
    for code, said in ends:
        assert code == 0 and "evaluated 101" in said, said[-3000:]
    rows = [row for step in steps for row in step]
    first, second, evaluated = rows[:192], rows[192:384], rows[384:]
    assert sorted(first) == sorted(second) == list(TRAIN) and first != second
    assert set(evaluated) == set(TEST)


REPORT = "\nprint('evaluated', int(rows_evaluated))\n"


@pytest.mark.parametrize("section", ["Trainer", "Lightning"])
def test_each_row_comes_once_in_each_epoch_around_a_restart(run, tmp_path, section):
    ends, before = run(program(section), stop_at=8)
    assert len(before) == 7, ends[0][1][-3000:]
    if section == "Trainer":
        shardmill.push({"x": np.zeros((9, 3), "f4"), "labels": np.zeros(9, int)}, tmp_path / "walks", "b")
    ends, after = run(program(section) + REPORT)
    check(ends, before[:5] + after)


def test_under_accelerate_each_row_comes_once_in_each_epoch(run):
    check(*run(program("accelerate") + REPORT))


def test_lightning_takes_a_plain_loader_as_an_argument(run):
    code = program("Lightning").replace("= StatefulDataLoader(", "= torch.utils.data.DataLoader(")
    check(*run(code.replace("trainer.fit(Task(), ", "trainer.fit(Task(), train, ") + REPORT))


def test_lightning_resumes_from_the_end_of_an_epoch(run):
    code = program("Lightning").replace("every_n_train_steps=5, ", "")
    _, before = run(code, stop_at=14)
    ends, after = run(code + REPORT)
    check(ends, before[:12] + after)


PREPARED = """
import accelerate, itertools, shardmill
from torch.utils.data import ChainDataset, DataLoader
dataset = shardmill.load("walks").to_torch(8, shuffle=True)
prepare = accelerate.Accelerator().prepare
"""


@pytest.mark.parametrize(
    ("code", "ranks", "advice"),
    [
        ("list(prepare(DataLoader(dataset, batch_size=None)))", 2, "would share that out again"),
        ("list(prepare(DataLoader(ChainDataset([dataset]), batch_size=1, num_workers=1)))", 2, "would share that out"),
        (
            "dataset.set_epoch(3); dataset.resume(dataset.state_after(2)); list(prepare(DataLoader(dataset, None)))",
            1,
            "would set the epoch back",
        ),
        (
            "loader = prepare(DataLoader(dataset, None)); [list(itertools.islice(loader, 3)) for _ in range(3)]",
            1,
            "would set the epoch back",
        ),
    ],
    ids=["prepared", "wrapped", "resumed", "short epochs"],
)
def test_to_torch_refuses_accelerate_where_that_would_lose_or_repeat_rows(run, code, ranks, advice):
    ends, _ = run(PREPARED + code, ranks=ranks)
    assert all(code for code, _ in ends) and advice in ends[0][1], ends[0][1][-3000:]


def test_to_torch_refuses_a_resume_that_lightning_would_cut_every_epoch_by(run):
    resume = "\ntrain.dataset.resume(train.dataset.state_after(1))\ntest = "
    ends, steps = run(program("Lightning").replace("\ntest = ", resume))
    assert not steps and all(code and "Do not call `resume`" in said for code, said in ends), ends[0][1][-3000:]


def test_grain_takes_a_dataset_and_tokens_are_counted_beside_transformers(run, tmp_path):
    (tmp_path / "tokenizer.json").write_text(json.dumps(TOKENIZER))
    counting = """
import transformers
shardmill.push({"text": ["a b c"]}, "texts")
assert shardmill.Repository("texts").tokens("tokenizer.json").tokens == 3
"""
    ends, steps = run(
        program("Grain") + "    model(**{name: torch.tensor(batch[name]) for name in batch})" + counting, ranks=1
    )
    rows = [row for step in steps for row in step]
    assert ends[0][0] == 0 and sorted(rows) == list(TRAIN) != rows, ends[0][1][-3000:]
