"""`plan`, `work` and `publish` share one partition among machines that have only a ticket in common."""

import os
import re
import shutil
import signal
import subprocess
import sys
import time

import pytest

import shardmill
from tests.support.projects import ids

CODE = """
import os, pathlib, time
import numpy as np

def generate(chunk):
    with open(os.environ["CALLS"], "a") as calls:
        print(chunk.index, file=calls)
    if str(chunk.index) == os.environ.get("STUCK_AT"):
        time.sleep(600)
    yield {"id": np.arange(50) + 50 * chunk.index, "x": np.random.default_rng(chunk.seed).random(50)}
"""


@pytest.fixture(autouse=True)
def ticket(project, tmp_path, monkeypatch):
    monkeypatch.setenv("CALLS", str(project.folder / "calls"))
    return tmp_path / "ticket.json"


def test_three_tasks_publish_what_one_run_does(cli, project, folder, ticket):
    whole = project.spec(folder.another(), code=CODE, chunks=8).run("p")
    project.spec(folder, chunks=8).calls()
    planned = cli.json("plan", project.path, "--partition", "p", "-o", ticket)
    assert planned == {"partition": "p", "chunks": 8, "to_make": 8, "ticket": str(ticket)}
    assert ticket.stat().st_mode & 0o777 == 0o600
    shares = [cli.json("work", ticket, "--task", f"{task}/3")["chunks"] for task in range(3)]
    assert sorted(map(len, shares)) == [2, 3, 3] and sorted(project.calls()) == list(range(8)) and not folder.globbed()
    assert cli.json("publish", ticket)["snapshot"] == whole.snapshot and ids(folder) == list(range(400))
    assert "the run has finished" in cli.error("publish", ticket) and cli("status", project.path).code == 0


def test_publish_names_the_missing_chunks_and_the_work_that_makes_them(cli, project, folder, ticket):
    cli.json("plan", project.spec(folder, code=CODE, chunks=5).path, "--partition", "p", "-o", ticket)
    made = cli.json("work", ticket, "--task", "1/2")["chunks"]
    missing = sorted(set(range(5)) - set(made))
    error = cli.error("publish", ticket)
    assert f"lacks 3 of its 5 chunks: {', '.join(map(str, missing))}." in error
    assert cli.follow(error) == 1 and project.calls() == [*made, *missing]
    assert cli("publish", ticket).code == 0 and ids(folder) == list(range(250))


def test_a_new_plan_goes_on_from_the_chunks_of_an_earlier_one(cli, project, folder, ticket):
    plan = ["plan", project.spec(folder, code=CODE, chunks=4).path, "--partition", "p", "-o", ticket]
    cli.json(*plan), cli.json("work", ticket, "--task", "0/2")
    assert cli.json(*plan)["to_make"] == 2
    for task in range(9):
        cli.json("work", ticket, "--task", f"{task}/9")
    assert cli("publish", ticket).code == 0 and sorted(project.calls()) == [0, 1, 2, 3]
    assert ids(folder) == list(range(200)) and not [path for path in folder.files() if ".receipts." in path]


def test_a_machine_that_has_the_project_elsewhere_names_it(cli, project, gcs, ticket, tmp_path):
    cli.json("plan", project.spec(gcs, code=CODE).path, "--partition", "p", "-o", ticket)
    shutil.move(project.folder, tmp_path / "elsewhere")
    project.folder.mkdir()
    assert "name its spec with --spec" in cli.error("work", ticket)
    for step in ("work", "publish"):
        cli.json(step, ticket, "--spec", tmp_path / "elsewhere/spec.yaml")
    assert ids(gcs) == list(range(50))


def test_an_empty_night_has_no_work(cli, project, folder, ticket):
    project.items(folder).files(a=1).upstream().run("2026-01-05")
    assert cli.json("plan", project.path, "--partition", "2026-01-06", "-o", ticket)["to_make"] == 0
    assert cli.json("publish", ticket)["rows"] == 0 and ids(folder) == [1]


def test_twins_that_two_tasks_have_made_are_not_published(cli, project, folder, ticket):
    project.spec(folder, code="def generate(chunk): yield {'id': [1]}", chunks=2)
    cli.json("plan", project.path, "--partition", "p", "-o", ticket)
    cli.json("work", ticket, "--task", "0/2"), cli.json("work", ticket, "--task", "1/2")
    assert "the very same rows" in cli.error("publish", ticket) and not folder.globbed()
    project.spec(folder, source={"python": "rows.py:generate", "chunks": 2, "keep_twins": True})
    assert cli.json("publish", ticket)["rows"] == 2


def test_a_check_that_is_mended_counts_for_the_next_publish(cli, project, folder, ticket):
    cli.json("plan", project.spec(folder, code=CODE, checks={"min_rows": 51}).path, "--partition", "p", "-o", ticket)
    cli.json("work", ticket)
    assert "min_rows" in cli.error("publish", ticket)
    project.spec(folder, checks={"min_rows": 50})
    assert cli("publish", ticket).code == 0 and ids(folder) == list(range(50))


@pytest.mark.parametrize("task", ["4/4", "1", "-1/4", "0/0", "/4", "a/b", "1/4/4"])
def test_a_task_that_is_not_one_of_n_is_refused(cli, ticket, task):
    assert "--task takes I/N, where I counts from 0" in cli.error("work", ticket, f"--task={task}")


def test_a_file_that_is_no_ticket_is_neither_used_nor_overwritten(cli, project, folder):
    before = project.spec(folder, code=CODE).path.read_bytes()
    for command in (["plan", project.path, "-o", project.path], ["work", project.path], ["publish", project.path]):
        assert "spec.yaml is no ticket" in cli.error(*command)
    assert project.path.read_bytes() == before and not folder.files()


@pytest.mark.slow
@pytest.mark.parametrize(("order", "ending"), [(1, signal.SIGKILL), (-1, signal.SIGKILL), (-1, signal.SIGTERM)])
def test_four_tasks_of_which_one_is_killed_go_on_as_three(
    cli, project, gcs, hub, folder, ticket, tmp_path, order, ending
):
    whole = project.spec(folder, code=CODE, chunks=16).run("p")
    project.spec(*[gcs, hub][::order], chunks=16).calls()
    cli.json("plan", project.path, "--partition", "p", "-o", ticket)

    def start(task, tasks, **variables):
        own = tmp_path / f"machine-{task}-of-{tasks}"
        variables |= {"SHARDMILL_WORK": str(own / "work"), "SHARDMILL_CACHE": str(own / "cache")}
        command = [sys.executable, "-m", "shardmill", "work", ticket, "--task", f"{task}/{tasks}"]
        return subprocess.Popen(command, env=os.environ | variables)

    share = project.planned("other").plan.share(0, 4)
    doomed, *others = [start(0, 4, STUCK_AT=str(share[2])), *(start(task, 4) for task in (1, 2, 3))]
    assert [task.wait() for task in others] == [0, 0, 0]
    while str(share[2]) not in (project.folder / "calls").read_text().split():
        time.sleep(0.1)
    time.sleep(2)  # for the two chunks before it to be sent
    doomed.send_signal(ending)
    assert doomed.wait(10) != 0
    project.calls()

    # The Hub's first checkpoint is minutes away, but SIGTERM brings it forward.
    lost = share if (order, ending) == (-1, signal.SIGKILL) else share[2:]
    assert re.search(f"chunks: {', '.join(map(str, lost))}\\.", cli.error("publish", ticket))
    assert [task.wait() for task in [start(task, 3) for task in range(3)]] == [0, 0, 0]
    assert cli.json("publish", ticket)["snapshot"] == whole.snapshot and sorted(project.calls()) == lost
    assert gcs.shards() == hub.shards() == folder.shards()
    assert shardmill.load(hub.location).to_table() == shardmill.load(folder.location).to_table()
