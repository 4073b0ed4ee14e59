"""Airflow's API server, DAG processor and scheduler, on 127.0.0.1 only, until Ctrl-C.

`airflow standalone` would do much the same, but opens log servers on every interface.
"""

import argparse
import json
import os
import secrets
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from urllib.request import ProxyHandler, build_opener

from scripts import AIRFLOW, HOME, airflow, log_file

POOL = ("shardmill", "4", "Limits shardmill's tasks across all runs and backfills")


def prepare() -> str:
    """Make the database, the pool and the login, each only once, and return the password."""
    airflow("migrate", "db", "migrate")
    if subprocess.run([AIRFLOW, "pools", "get", POOL[0]], capture_output=True).returncode:
        airflow("pool", "pools", "set", *POOL)
    if not (passwords := HOME / ".state" / "passwords.json").exists():
        passwords.touch(mode=0o600)
        passwords.write_text(json.dumps({"admin": secrets.token_urlsafe(12)}))
    return str(json.loads(passwords.read_text())["admin"])


def answers(address: str) -> bool:
    with suppress(OSError):
        build_opener(ProxyHandler({})).open(f"{address}/api/v2/monitor/health", timeout=5).close()
        return True
    return False


def serve(port: int, running: dict[str, subprocess.Popen[bytes]]) -> None:
    def start(name: str, *options: str) -> None:
        with log_file(name).open("w") as log:
            # In a session of its own, so that Ctrl-C reaches only this script, which stops them in order.
            running[name] = subprocess.Popen([AIRFLOW, name, *options], stdout=log, stderr=log, start_new_session=True)

    def pause() -> None:
        time.sleep(0.5)
        for name, process in running.items():
            if process.poll() is not None:
                sys.exit(f"Airflow's {name} has stopped. See {log_file(name)}.")

    os.environ["AIRFLOW__API__BASE_URL"] = address = f"http://127.0.0.1:{port}"
    password = prepare()
    start("api-server", "--host", "127.0.0.1", "--port", str(port))
    start("dag-processor")
    while not answers(address):
        pause()
    start("scheduler", "--skip-serve-logs")
    print(f"Airflow is at {address}\nLog in as admin with the password {password}\nCtrl-C stops it.", flush=True)
    while True:
        pause()


def stop(running: dict[str, subprocess.Popen[bytes]]) -> None:
    for process in reversed(running.values()):  # the API server last: tasks report to it as they end
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(20)
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--port", type=int, default=8080)
    port = parser.parse_args().port
    with socket.socket() as probe:
        if probe.connect_ex(("127.0.0.1", port)) == 0:
            sys.exit(f"Port {port} is taken. Try `make up PORT={port + 1}`.")
    running: dict[str, subprocess.Popen[bytes]] = {}
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    try:
        serve(port, running)
    except KeyboardInterrupt:
        print("Stopping Airflow.", flush=True)
    finally:
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        stop(running)


main()
