"""`--processes` gives what one process gives, and a process that dies costs only its chunk."""

import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

import shardmill
from shardmill import ShardmillError
from tests.support.projects import ids

CODE = """
import functools, os, pathlib, signal, time
import numpy as np

HERE = pathlib.Path(__file__).parent

def record(name, *words):
    with open(HERE / name, "a") as file:
        file.write(" ".join(map(str, words)) + "\\n")

@functools.cache
def model(worker):
    record("models", worker, os.getpid())

def generate(chunk):
    model(chunk.worker)
    record("calls", chunk.index)
    while len((HERE / "models").read_text().splitlines()) < chunk.params["together"]:
        time.sleep(0.02)
    yield {"id": np.arange(3000) + 3000 * chunk.index, "x": np.random.default_rng(chunk.seed).random(3000)}
    if (order := HERE / f"fail-{chunk.index}").exists():
        how = order.read_text()
        if how == "raise":
            raise RuntimeError("no such input")
        if how == "once":
            order.unlink()
        time.sleep(2)  # for the chunk before it to drain
        os.kill(os.getpid(), signal.SIGKILL)
"""


def spec(project, *places, chunks, together=1):
    source = {"python": "rows.py:generate", "chunks": chunks, "params": {"together": together}}
    return project.spec(*places, code=CODE, source=source, shard_size="10kB", transfers=2)


def models(project):
    lines = (project.folder / "models").read_text().splitlines() if (project.folder / "models").exists() else []
    return [tuple(map(int, line.split())) for line in lines]


@pytest.mark.slow
def test_three_processes_load_a_model_each_and_give_the_shards_of_one(cli, project, gcs, hub, folder):
    outcome = cli.json("run", spec(project, gcs, hub, chunks=7, together=3).path, "--partition", "p", "--processes", 3)
    workers, processes = zip(*models(project), strict=True)
    assert sorted(workers) == [0, 1, 2] and len(set(processes) - {os.getpid()}) == 3
    assert not any(map(psutil.pid_exists, processes))
    assert sorted(project.calls()) == list(range(7)) and ids(gcs) == ids(hub) == list(range(21_000))
    assert spec(project, folder, chunks=7).run("p").rows == outcome["rows"] and folder.shards() == gcs.shards()


@pytest.mark.slow
def test_a_chunk_whose_process_dies_is_made_again_in_a_new_one(project, folder, caplog):
    (project.folder / "fail-2").write_text("once")
    spec(project, folder, chunks=5).run("p", processes=2)
    assert sorted(project.calls()) == [0, 1, 2, 2, 3, 4] and ids(folder) == list(range(15_000))
    assert "died in chunk 2 (signal 9" in caplog.text and shardmill.Repository(folder.location).verify(deep=True).ok


@pytest.mark.slow
def test_a_chunk_that_always_kills_its_process_costs_no_other(project, folder):
    (project.folder / "fail-1").write_text("always")
    with pytest.raises(ShardmillError, match=r"chunk 1 could not be made, since processes kept dying \(signal 9"):
        spec(project, folder, chunks=5).run("p", processes=2)
    assert sorted(project.calls()) == [0, 1, 1, 2, 3, 4] and not folder.shards()
    (project.folder / "fail-1").unlink()
    project.run("p", processes=2)
    assert project.calls() == [1] and ids(folder) == list(range(15_000))


@pytest.mark.slow
def test_the_error_of_a_generator_reaches_the_user(cli, project, folder):
    (project.folder / "fail-0").write_text("raise")
    error = cli.error("run", spec(project, folder, chunks=2).path, "--partition", "p", "--processes", 2)
    assert "chunk 0: the generator raised RuntimeError: no such input" in error and "rows.py, line" in error


@pytest.mark.slow
def test_a_destination_that_refuses_ends_every_process(project, gcs):
    gcs.server.fail_always("upload", 403, matching="held")
    with pytest.raises(ShardmillError, match="403"):
        spec(project, gcs, chunks=5000, together=3).run("p", processes=3)
    assert len(project.calls()) < 1000 and not any(psutil.pid_exists(process) for _, process in models(project))


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
@pytest.mark.slow
def test_no_process_outlives_its_run(project, folder, ending):
    spec(project, folder, chunks=4, together=99)  # so they wait for ever
    command = [sys.executable, "-m", "shardmill", "run", project.path, "--processes", "2"]
    with subprocess.Popen(command, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)) as run:
        while len(models(project)) < 2 and run.poll() is None:
            time.sleep(0.05)
        processes = [psutil.Process(process) for _, process in models(project)]
        run.send_signal(ending)
        assert run.wait(60) != 0
    _, alive = psutil.wait_procs(processes, timeout=5)
    assert len(processes) == 2 and all(process.status() == psutil.STATUS_ZOMBIE for process in alive)


@pytest.mark.slow
def test_input_files_are_read_in_processes_too(project, folder, tmp_path):
    for number in range(3):
        (tmp_path / f"{number}.csv").write_text("id\n" + "".join(f"{number * 3000 + row}\n" for row in range(3000)))
    project.spec(folder, source={"files": f"{tmp_path}/*.csv"}, shard_size="1kB").run("p", processes=2)
    assert ids(folder) == list(range(9000))
