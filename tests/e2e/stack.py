"""A live Airflow on loopback: the one that `make up` starts, alone or with PostgreSQL, Redis and Celery workers."""

import glob
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager, suppress
from http import HTTPStatus
from pathlib import Path
from urllib.parse import quote

import psutil
import requests

from tests.support.airflow_home import AIRFLOW
from tests.support.projects import ROOT


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def until(condition, seconds, what):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.5)
    return result


def family(process):
    with suppress(psutil.NoSuchProcess):
        return [parent := psutil.Process(process.pid), *parent.children(recursive=True)]
    return []


def listening_addresses(process):
    addresses = set()
    for member in family(process):
        with suppress(psutil.NoSuchProcess):
            addresses |= {one.laddr.ip for one in member.net_connections() if one.status == "LISTEN"}
    return addresses


def kill(process):
    """As when a machine is lost: the process and all that it started, with no warning."""
    for member in family(process):
        with suppress(psutil.NoSuchProcess):
            member.kill()
    process.wait()


@contextmanager
def running(command, log, **options):
    with log.open("w") as output:
        process = subprocess.Popen(command, stdout=output, stderr=output, **options)
    try:
        yield process
    finally:
        kill(process)


class Live:
    def __init__(self, home, process, port, log):
        self.home, self.process, self.url = home, process, f"http://127.0.0.1:{port}"
        until(lambda: "Ctrl-C" in log.read_text() or process.poll() is not None, 180, "Airflow to start")
        self.banner = log.read_text()
        assert process.poll() is None, self.banner
        self.password = json.loads((home.folder / ".state" / "passwords.json").read_text())["admin"]
        login = requests.post(
            f"{self.url}/auth/token", json={"username": "admin", "password": self.password}, timeout=60
        )
        self._headers = {"Authorization": f"Bearer {login.json()['access_token']}"}

    def _request(self, method, path, body):
        url = f"{self.url}/api/v2/{path}"
        for _ in range(10):
            response = requests.request(method, url, json=body or None, headers=self._headers, timeout=60)
            if response.status_code != HTTPStatus.SERVICE_UNAVAILABLE:  # SQLite was locked
                break
            time.sleep(2)
        return response

    def api(self, method, path, **body):
        response = self._request(method, path, body)
        assert response.ok, response.text
        return response.json()

    def unpause(self, dag):
        until(lambda: dag in [found["dag_id"] for found in self.api("GET", "dags")["dags"]], 180, f"{dag} to be parsed")
        self.api("PATCH", f"dags/{dag}", is_paused=False)

    def trigger(self, dag, **conf):
        return self.api("POST", f"dags/{dag}/dagRuns", logical_date=None, conf=conf)["dag_run_id"]

    def backfill(self, dag, first_day, last_day, **options):
        """Airflow refuses one while the DAG has another open.

        It closes that up to 30 s after its runs have ended, or after two minutes if a locked SQLite left it half made.
        """
        body = {"dag_id": dag, "from_date": f"{first_day}T00:00Z", "to_date": f"{last_day}T23:59Z"}
        body |= {"dag_run_conf": None, "reprocess_behavior": "none", "run_backwards": False, **options}  # as the UI

        def is_accepted():
            response = self._request("POST", "backfills", body)
            assert response.ok or response.status_code == HTTPStatus.CONFLICT, response.text
            return response.ok

        until(is_accepted, 240, f"Airflow to accept a backfill of {dag}")

    def runs(self, dag):
        return self.api("GET", f"dags/{dag}/dagRuns")["dag_runs"]

    def tasks(self, dag, run):
        return self.api("GET", f"dags/{dag}/dagRuns/{run}/taskInstances")["task_instances"]

    def clear(self, dag, run, *tasks):
        """Clear these tasks and those downstream, as the UI does by default, or else the whole run."""
        if tasks:
            options = {"task_ids": tasks, "include_downstream": True, "only_failed": False}
            self.api("POST", f"dags/{dag}/clearTaskInstances", dag_run_id=run, dry_run=False, **options)
        else:
            self.api("POST", f"dags/{dag}/dagRuns/{quote(run)}/clear", dry_run=False)

    def finished(self, dag, count, seconds):
        def ended():
            time.sleep(1.5)
            runs = self.runs(dag)
            return len(runs) >= count and all(run["state"] in ("success", "failed") for run in runs) and runs

        return until(ended, seconds, f"{count} runs of {dag} to end")

    def interrupt(self):
        """Ctrl-C. Returns the processes that outlive it."""
        members = family(self.process)
        self.process.send_signal(signal.SIGINT)
        assert self.process.wait(90) == 0
        return [one for one in psutil.wait_procs(members, timeout=10)[1] if one.status() != psutil.STATUS_ZOMBIE]


@contextmanager
def live(home):
    port, log = free_port(), home.folder / "up.log"
    home.environment["AIRFLOW__API__BASE_URL"] = f"http://127.0.0.1:{port}"
    with running(
        [sys.executable, "-m", "scripts.up", "--port", str(port)], log, cwd=ROOT, env=home.environment
    ) as process:
        yield Live(home, process, port, log)


@contextmanager
def postgres(home):
    """Give an Airflow home PostgreSQL. That will not run as root, so root lends it the `postgres` user."""
    log = home.folder / "postgres.log"
    programs = Path(shutil.which("initdb") or max(glob.glob("/usr/lib/postgresql/*/bin/initdb"))).parent  # noqa: PTH207
    port, user = free_port(), {"user": "postgres", "group": "postgres"} if os.geteuid() == 0 else {}
    with tempfile.TemporaryDirectory() as folder:
        if user:
            shutil.chown(folder, **user)
        initdb = [programs / "initdb", "--no-sync", "--auth=trust", "--username=airflow", "--encoding=UTF8", "data"]
        subprocess.run(initdb, check=True, capture_output=True, cwd=folder, **user)
        server = [programs / "postgres", "-D", "data", "-h", "127.0.0.1", "-p", str(port), "-k", "", "-F"]
        with running(server, log, cwd=folder, **user) as process:
            until(lambda: "ready to accept connections" in log.read_text(), 60, "PostgreSQL")
            database = f"postgresql+psycopg2://airflow@127.0.0.1:{port}/postgres"
            home.environment["AIRFLOW__DATABASE__SQL_ALCHEMY_CONN"] = database
            try:
                yield database
            finally:
                process.send_signal(signal.SIGQUIT)  # lets it free its shared memory
                process.wait(30)


@contextmanager
def cluster(home, workers=2):
    """Yields the live Airflow and its workers, each of which runs one task at a time in its own work folder."""
    with ExitStack() as stack:
        database, port = stack.enter_context(postgres(home)), free_port()
        redis = ["redis-server", "--bind", "127.0.0.1", "--port", str(port), "--save", ""]
        stack.enter_context(running(redis, home.folder / "redis.log", cwd=home.folder))
        home.environment |= {
            "AIRFLOW__CORE__EXECUTOR": "CeleryExecutor",
            "AIRFLOW__CELERY__BROKER_URL": f"redis://127.0.0.1:{port}/0",
            "AIRFLOW__CELERY__RESULT_BACKEND": f"db+{database}",
            "AIRFLOW__SCHEDULER__TASK_INSTANCE_HEARTBEAT_TIMEOUT": "30",
        }
        airflow, processes = stack.enter_context(live(home)), []
        for name in (f"worker{number}" for number in range(workers)):
            command = [
                AIRFLOW,
                "celery",
                "worker",
                "--skip-serve-logs",
                "-c",
                "1",
                "-H",
                name,
                "--pid",
                f"{home.folder}/{name}.pid",
            ]
            environment = {**home.environment, "SHARDMILL_WORK": str(home.folder / name)}
            processes.append(stack.enter_context(running(command, home.folder / f"{name}.log", env=environment)))
        for number in range(workers):
            until(lambda log=home.folder / f"worker{number}.log": "ready" in log.read_text(), 120, "a worker")
        yield airflow, processes
