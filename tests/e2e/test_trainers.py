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

TRAIN, NIGHT, TEST = range(193), range(500, 540), range(1000, 1101)
# The model notes each batch that it gets, and ends the process before the step that STOP_AT names.
MODEL = """
import functools, json, os, shardmill, torch

shardmill.load = functools.partial(shardmill.load, memory_size=380)  # a tenth of the rows to train on

class Noting(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.steps = torch.nn.Linear(3, 1), 0

    def forward(self, x, labels):
        assert torch.equal(x, labels[:, None] * torch.tensor([1.0, 2.0, 3.0]))
        self.steps += 1
        if self.steps == int(os.environ["STOP_AT"]):
            torch.distributed.is_initialized() and torch.distributed.barrier()
            os._exit(0)
        with open(f"seen-{os.environ['RANK']}", "a") as seen:
            print(json.dumps(labels.tolist()), file=seen)
        logits = self.layer(x / 1000)[:, 0]
        return {"loss": logits.square().mean(), "logits": logits}

model = Noting()
"""


def program(section):
    page = (ROOT / "docs" / "trainers.md").read_text()
    return re.search(r"```py\n(.*?)```", page.partition(f"\n## {section}\n")[2], re.DOTALL)[1]


def publish(folder, ids, partition, split="train"):
    rows = {"x": np.outer(ids, [1, 2, 3]).astype("f4"), "labels": np.array(ids)}
    shardmill.push(rows, folder / "walks", partition, split=split, shard_size="2kB")


def changed(code, written, instead):
    assert written in code
    return code.replace(written, instead)


@pytest.fixture
def run(tmp_path):
    for split, ids in {"train": TRAIN, "test": TEST}.items():
        publish(tmp_path, ids, "a", split)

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


def check(ends, steps, train=TRAIN):
    for code, said in ends:
        assert code == 0 and "evaluated 101" in said, said[-3000:]
    rows = [row for step in steps for row in step]
    first, second, evaluated = rows[: len(train)], rows[len(train) : 2 * len(train)], rows[2 * len(train) :]
    assert sorted(first) == sorted(second) == list(train) and first != second
    assert set(evaluated) == set(TEST)


REPORT = "\nprint('evaluated', int(rows_evaluated))\n"


@pytest.fixture
def restart(run, tmp_path):
    def restart(code, saved_at, ranks=(2, 2), stop_at=19):
        """Stop a program, publish a night, and start it again. Return how it ended, and the steps that count."""
        ends, before = run(code, stop_at, ranks[0])
        assert len(before) == stop_at - 1, ends[0][1][-3000:]
        publish(tmp_path, NIGHT, "b")
        ends, after = run(code + REPORT, ranks=ranks[1])
        return ends, before[:saved_at] + after

    return restart


# Two ranks take 13 steps an epoch.
@pytest.mark.parametrize(
    ("section", "saved_at", "ranks"),
    [
        ("DDP", 15, 2),
        ("DDP", 15, 1),
        ("accelerate", 16, 2),
        ("Lightning", 15, 2),
        ("Trainer", 17, 2),
        ("Trainer", 17, 1),
    ],
)
def test_each_row_comes_once_in_each_epoch_around_a_restart_and_a_publish(restart, section, saved_at, ranks):
    check(*restart(program(section), saved_at, (2, ranks)))


@pytest.mark.parametrize(
    ("saving", "added"), [("every_n_train_steps=13, ", []), ("", NIGHT)], ids=["at its last step", "after it"]
)
def test_lightning_resumes_from_the_end_of_an_epoch(restart, tmp_path, saving, added):
    ends, steps = restart(changed(program("Lightning"), "every_n_train_steps=5, ", saving), saved_at=13)
    check(ends, [[row for row in step if row not in added] for step in steps])
    assert sorted(row for step in steps for row in step if row in NIGHT) == list(added)
    if added:  # Lightning has loaded no state, and only said which epoch it is
        second = [
            shardmill.load(tmp_path / "walks").batches(8, True, 0, rank, 2, epoch=1, remainder="even")
            for rank in (0, 1)
        ]
        assert steps[13] == [row for batches in second for row in next(batches)["labels"]]


def test_a_subclass_of_trainer_takes_a_collator_and_resumes_on_more_ranks(restart):
    subclass = """
import transformers
class Mine(shardmill.TrainerMixin, transformers.Trainer): ...
def collate(rows):
    return {name: torch.stack([torch.as_tensor(row[name]) for row in rows]) for name in ("x", "labels")}
"""
    code = subclass + changed(program("Trainer"), "shardmill.Trainer(", "Mine(")
    code = changed(code, "    arguments,\n", "    arguments,\n    collate,\n")
    check(*restart(code, saved_at=12, ranks=(1, 2), stop_at=15))


def test_trainer_takes_batches_by_length(restart):
    by_length = 'load("walks").loader(None, True, max_tokens=2000, length="labels"),'
    code = changed(program("Trainer"), 'load("walks"),', by_length)
    check(*restart(code, saved_at=6, ranks=(2, 1), stop_at=7))


def test_trainer_takes_a_mix_for_its_steps(restart):
    code = changed(program("Trainer"), 'load("walks"),', 'mix({"a": shardmill.load("walks")}, {"a": 1}),')
    code = changed(code, "num_train_epochs=2", "max_steps=16, dataloader_num_workers=1")
    ends, steps = restart(code, saved_at=18, ranks=(2, 1), stop_at=20)
    assert [len(step) for step in steps[:33]] == [16] * 18 + [8] * 15 and set(steps[32]) <= set(TEST)
    rows = [row for step in steps[:32] for row in step]
    check(ends, [rows[: 2 * len(TRAIN)], *steps[32:]])


def test_a_checkpoint_of_another_trainer_is_refused_and_that_trainer_resumes_by_number(run, tmp_path):
    publish(tmp_path, range(192), "only", "even")
    own = changed(program("Trainer"), 'load("walks"),', 'load("walks", "even"),')
    other = "import transformers\n" + changed(own, "shardmill.Trainer(", "transformers.Trainer(")
    _, before = run(other, stop_at=9)
    ends, steps = run(own, ranks=1)
    assert not steps and "does not say which rows were seen" in ends[0][1]
    ends, after = run(other + REPORT)
    check(ends, before[:6] + after, range(192))


def test_trainer_refuses_what_it_cannot_train_or_evaluate_on_before_the_first_step(run):
    code = """
import pytest, transformers
from pyarrow.compute import field
walks, arguments = shardmill.load("walks"), transformers.TrainingArguments("checkpoints", max_steps=3)
for datasets, message in [
    ((walks.to_torch(4), None), "batches of this `train_dataset`"),
    ((walks, walks.loader(4)), "batches of this `eval_dataset`"),
    ((walks.loader(4, filter=field("labels") < 0), None), "too few rows"),
]:
    with pytest.raises(shardmill.ShardmillError, match=message):
        shardmill.Trainer(model, arguments, None, *datasets).train()
"""
    ends, steps = run(code, ranks=1)
    assert ends[0][0] == 0 and not steps, ends[0][1][-3000:]


WITH_WORKERS = """
from torchdata.stateful_dataloader import StatefulDataLoader
train = StatefulDataLoader(shardmill.load("walks").to_torch(8, True, remainder="even"), batch_size=None, num_workers=2)
"""


def test_lightning_resumes_a_stateful_loader_around_to_torch(run):
    code = changed(program("Lightning"), 'train = shardmill.load("walks").loader(8, shuffle=True)', WITH_WORKERS)
    _, before = run(code, stop_at=8)
    ends, after = run(code + REPORT)
    check(ends, before[:5] + after)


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
    resumed = WITH_WORKERS + "train.dataset.resume(train.dataset.state_after(1))"
    ends, steps = run(changed(program("Lightning"), 'train = shardmill.load("walks").loader(8, shuffle=True)', resumed))
    assert not steps and all(code and "Do not call `resume`" in said for code, said in ends), ends[0][1][-3000:]


def test_grain_takes_a_dataset_and_tokens_are_counted_beside_transformers(run, tmp_path):
    (tmp_path / "tokenizer.json").write_text(json.dumps(TOKENIZER))
    counting = """
import transformers
shardmill.push({"text": ["a b c"]}, "texts")
assert shardmill.Repository("texts").tokens("tokenizer.json").tokens == 3
"""
    ends, steps = run(
        changed(program("Grain"), "== (8, 3)", "in [(8, 3), (1, 3)]")
        + "    model(**{name: torch.tensor(batch[name]) for name in batch})"
        + counting,
        ranks=1,
    )
    rows = [row for step in steps for row in step]
    assert ends[0][0] == 0 and sorted(rows) == list(TRAIN) != rows, ends[0][1][-3000:]
