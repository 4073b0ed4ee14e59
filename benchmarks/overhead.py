"""What Airflow adds to the same work, and how soon the command answers. Needs PostgreSQL and Redis."""

import subprocess
import sys
import time
from datetime import datetime
from pathlib import Path

from benchmarks.harness import in_turn, print_table, workspace

SHARDMILL = str(Path(sys.executable).with_name("shardmill"))
TASKS, CHUNKS = 4, 240

# A chunk takes a second, most of it waiting, as for a GPU: the figure is then not about the two sharing the cores.
GENERATOR = """
import time, numpy as np
def generate(chunk):
    time.sleep(1)
    yield {"x": np.random.default_rng(chunk.seed).random((10, 125, 64), "f4")}
"""


def timed(*command: str) -> list[float]:
    start = time.perf_counter()
    subprocess.run(command, check=True, capture_output=True)
    return [time.perf_counter() - start]


def main() -> None:
    from tests.e2e.stack import cluster
    from tests.support.airflow_home import Home

    with workspace() as folder:
        home = Home(folder / "home")
        (home.specs / "rows.py").write_text(GENERATOR)
        source, destinations = {"python": "rows.py:generate", "chunks": CHUNKS}, {"to": str(folder / "out")}
        home.spec(name="rows", mode="streaming", source=source, destinations=destinations, airflow={"tasks": TASKS})
        (alone,) = timed(SHARDMILL, "run", str(home.specs / "rows.yaml"), "--partition", "a")
        with cluster(home, workers=1) as (airflow, _):
            airflow.unpause("rows")
            airflow.trigger("rows", partition="b")
            (run,) = airflow.finished("rows", 1, 1200)
    assert run["state"] == "success"
    scheduled = (datetime.fromisoformat(run["end_date"]) - datetime.fromisoformat(run["queued_at"])).total_seconds()
    rows = [
        ["`shardmill run`", f"{alone:.0f} s"],
        [f"Airflow, {TASKS} ranges in turn on one Celery worker", f"{scheduled:.0f} s ({scheduled / alone - 1:+.1%})"],
        ["`shardmill --help`", f"{in_turn({'help': lambda: timed(SHARDMILL, '--help')})['help'][0]:.2f} s"],
    ]
    print_table("Overhead", ["Run", "Time"], rows)


if __name__ == "__main__":
    main()
