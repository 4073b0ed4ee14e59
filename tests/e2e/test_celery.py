"""Two Celery workers with no disk in common, one of which is lost midway."""

import os
import signal

import pytest

from tests.support.airflow_home import Home
from tests.support.projects import ids

pytestmark = [pytest.mark.e2e, pytest.mark.xdist_group("live")]  # one Airflow at a time
GENERATOR = """
import os, pathlib
def generate(chunk):
    with open(pathlib.Path(os.environ["SHARDMILL_WORK"]).with_suffix(".chunks"), "a") as log:
        print(chunk.index, file=log)
    yield {"id": range(10 * chunk.index, 10 * chunk.index + 10)}
"""


def test_400_chunks_finish_with_every_id_once_though_a_worker_is_killed(tmp_path, gcs, hub, cli):
    from tests.e2e.stack import cluster, kill, until

    home = Home(tmp_path / "home")
    (home.specs / "ids.py").write_text(GENERATOR)
    home.spec(
        name="ids",
        mode="streaming",
        source={"python": "ids.py:generate", "chunks": 400},
        destinations={"gcs": gcs.location, "hub": hub.location},
        airflow={"tasks": 4, "retry_delay": "1s"},
    )

    def chunks_of(worker):
        (log := home.folder / f"worker{worker}.chunks").touch()
        return log.read_text().split()

    with cluster(home) as (airflow, workers):
        airflow.unpause("ids")
        run = airflow.trigger("ids", partition="v1")
        until(lambda: len(chunks_of(0)) > 60, 300, "the first worker to be midway")
        kill(workers[0])
        assert [found["state"] for found in airflow.finished("ids", 1, 900)] == ["success"]
        assert max(task["try_number"] for task in airflow.tasks("ids", run) if task["task_id"] == "build") > 1

    assert ids(gcs) == gcs.globbed() == hub.globbed() == list(range(4000))
    assert len(chunks_of(0)) + len(chunks_of(1)) < 400 + 50  # the lost worker's finished chunks were not made again
    assert cli.json("verify", home.specs / "ids.yaml")["ok"]


ITEMS_GENERATOR = """
import os, pathlib
def generate(chunk):
    with open(pathlib.Path(os.environ["SHARDMILL_WORK"]).parent / "calls", "a") as log:
        print(os.getpid(), file=log)
    yield {"id": [int(item.read_bytes()) for item in chunk.items]}
"""


def test_1600_chunks_of_items_hold_each_once_though_tasks_are_killed_while_files_arrive(tmp_path, gcs, hub):
    from tests.e2e.stack import cluster, until

    def arrive(names):
        for name in names:
            (home.specs / "in" / f"{name}.txt").write_text(str(name))

    def calls():
        (log := home.folder / "calls").touch()
        return [int(process) for process in log.read_text().split()]

    home = Home(tmp_path / "home")
    (home.specs / "in").mkdir()
    arrive(range(0, 3200, 2))
    (home.specs / "ids.py").write_text(ITEMS_GENERATOR)
    home.spec(
        name="ids",
        mode="streaming",
        incremental=True,
        source={"python": "ids.py:generate", "items": "in/*.txt", "items_per_chunk": 1},
        destinations={"gcs": gcs.location, "hub": hub.location},
        airflow={"tasks": 2, "retries": 5, "retry_delay": "1s"},
    )
    with cluster(home) as (airflow, _):
        airflow.unpause("ids")
        airflow.trigger("ids", partition="v1")
        for kills in range(1, 6):
            until(lambda enough=200 * kills: len(calls()) > enough, 300, "more chunks")
            os.kill(calls()[-1], signal.SIGKILL)  # a task of this test's own workers
            arrive([600 * kills + 1])
        assert [found["state"] for found in airflow.finished("ids", 1, 900)] == ["success"]
        assert ids(gcs) == gcs.globbed() == hub.globbed() == list(range(0, 3200, 2))
        made = len(calls())
        airflow.trigger("ids", partition="v1")
        assert [found["state"] for found in airflow.finished("ids", 2, 900)] == ["success"] * 2

    assert made < 1600 + 5 * 20 and len(calls()) == made + 5
    assert ids(gcs) == hub.globbed() == [*range(0, 3200, 2), *range(601, 3200, 600)]
