"""A copy of the project's Airflow home, and a real Airflow process that runs what a test sends it."""

import json
import os
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import yaml

from tests.support.projects import ROOT

AIRFLOW = str(Path(sys.executable).with_name("airflow"))

# Airflow takes seconds to import and takes over logging, so it lives in one process of its own for all the tests.
_DRIVER = """
import datetime as dt, json, os, sys, traceback
replies = os.fdopen(int(sys.argv[1]), "w")
from airflow.dag_processing.dagbag import DagBag

def parse():
    return DagBag(os.environ["AIRFLOW_HOME"] + "/dags")

def run(name, logical_date=None, run_after=None, **conf):
    moments = [moment and dt.datetime.fromisoformat(moment) for moment in (run_after, logical_date)]
    result = parse().dags[name].test(*moments, run_conf=conf)
    tasks = result.get_task_instances()
    return {"state": result.state, "tasks": [[t.task_id, t.state, t.try_number, t.rendered_map_index] for t in tasks]}

for line in sys.stdin:
    try:
        scope = dict(globals())
        exec(json.loads(line), scope)
        print(json.dumps([scope["result"], None], default=str), file=replies, flush=True)
    except Exception:
        print(json.dumps([None, traceback.format_exc()]), file=replies, flush=True)
"""
_IMPORTS = "from airflow.sdk import DAG, Asset, task\nfrom shardmill_airflow import build_dags, task_group\n"


class Home:
    def __init__(self, folder, **environment):
        self.folder, self.specs = folder, folder / "include" / "specs"
        for name in ("dags", "plugins", "include/specs"):
            shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("*.yaml", "__pycache__"))
        for name in ("airflow.cfg", "include/secret.sh"):
            shutil.copy(ROOT / name, folder / name)
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        self.environment = {**os.environ, "AIRFLOW_HOME": str(folder), "PATH": path, **environment}
        self.environment.pop("SHARDMILL_WORK", None)

    def example(self, example, *places, **changes):
        """Add one of the example specs, publishing to these places."""
        spec = yaml.safe_load((ROOT / "include" / "specs" / f"{example}.yaml").read_text())
        destinations = dict(zip(("gcs", "hub"), (place.location for place in places), strict=False))
        return self.spec(**spec | {"destinations": destinations} | changes)

    def spec(self, **spec):
        (self.specs / f"{spec['name']}.yaml").write_text(yaml.safe_dump(spec, sort_keys=False))
        return spec["name"]

    @contextmanager
    def dag_file(self, name, code):
        """Have a DAG file of the user's own for a while, in place of any of that name."""
        file = self.folder / "dags" / name
        original = file.read_text() if file.exists() else None
        file.write_text(_IMPORTS + code)
        try:
            yield
        finally:
            file.unlink() if original is None else file.write_text(original)

    def airflow(self, *arguments):
        result = subprocess.run([AIRFLOW, *arguments], env=self.environment, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]
        return result.stdout


class Driver:
    def __init__(self, home):
        home.airflow("db", "migrate")
        self._log, (reading, writing) = home.folder / "driver.log", os.pipe()
        with self._log.open("w") as log:
            command = [sys.executable, "-u", "-c", _DRIVER, str(writing)]
            self._process = subprocess.Popen(
                command,
                env=home.environment,
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                pass_fds=[writing],
                text=True,
            )
        os.close(writing)
        self._replies, self.log = os.fdopen(reading), ""

    def __call__(self, code):
        """Run `code` there, and return its variable `result`."""
        start = self._log.stat().st_size
        print(json.dumps(code), file=self._process.stdin, flush=True)
        result, error = json.loads(self._replies.readline())
        self.log = self._log.read_bytes()[start:].decode()
        assert error is None, error
        return result

    def run(self, name, **options):
        """Run a DAG as `airflow dags test` does."""
        return self(f"result = run({name!r}, **{options!r})")

    def close(self):
        self._process.kill()
        self._process.communicate()
        self._replies.close()
