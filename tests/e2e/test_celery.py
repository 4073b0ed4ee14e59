"""Two Celery workers with no disk in common, one of which is lost midway."""

import pytest

from tests.airflow_home import Home
from tests.projects import ids

pytestmark = pytest.mark.e2e
GENERATOR = """
import os, pathlib
def generate(chunk):
    with open(pathlib.Path(os.environ["SHARDMILL_WORK"]).with_suffix(".chunks"), "a") as log:
        print(chunk.index, file=log)
    yield {"id": range(10 * chunk.index, 10 * chunk.index + 10)}
"""


def test_1600_chunks_finish_with_every_id_once_though_a_worker_is_killed(tmp_path, gcs, hub, cli):
    from tests.e2e.stack import cluster, kill, until

    home = Home(tmp_path / "home")
    (home.specs / "ids.py").write_text(GENERATOR)
    home.spec(
        name="ids",
        mode="streaming",
        source={"python": "ids.py:generate", "chunks": 1600},
        destinations={"gcs": gcs.location, "hub": hub.location},
        airflow={"tasks": 4, "retry_delay": "1s"},
    )

    def chunks_of(worker):
        (log := home.folder / f"worker{worker}.chunks").touch()
        return log.read_text().split()

    with cluster(home) as (airflow, workers):
        airflow.unpause("ids")
        run = airflow.trigger("ids", partition="v1")
        until(lambda: len(chunks_of(0)) > 150, 300, "the first worker to be midway")
        kill(workers[0])
        assert [found["state"] for found in airflow.finished("ids", 1, 900)] == ["success"]
        assert max(task["try_number"] for task in airflow.tasks("ids", run) if task["task_id"] == "build") > 1

    assert ids(gcs) == gcs.globbed() == hub.globbed() == list(range(16_000))
    assert len(chunks_of(0)) + len(chunks_of(1)) < 1600 + 50  # the lost worker's finished chunks were not made again
    assert cli.json("verify", home.specs / "ids.yaml")["ok"]
