"""A signal ends a run whatever it is waiting for, and the finished chunks are saved if that can be done."""

import signal
import subprocess
import sys
import time
from contextlib import contextmanager

import pytest

from tests.support.projects import ids
from tests.support.servers.base import HANG

TEN_MINUTES = {"status": 429, "headers": {"Retry-After": "600"}}
PATIENCE = 30  # seconds: far more than a stop takes, and far less than the waits that it cuts short
STUCK_IN_ITS_THIRD_CHUNK = """
import pathlib, time
def generate(chunk):
    here = pathlib.Path(__file__).parent
    if chunk.index == 2 and not (here / "reached").exists():
        time.sleep(1)  # for the chunks of other processes
        (here / "reached").touch()
        time.sleep(600)
    yield {"id": [chunk.index]}
"""


def command(project, *options):
    return ["-m", "shardmill", "run", project.path, "--partition", "a", *options]


@contextmanager
def started(arguments, until):
    def hear_ctrl_c():  # a test runner in the background hands down that it is ignored
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    with subprocess.Popen(
        [sys.executable, *arguments], stderr=subprocess.PIPE, text=True, preexec_fn=hear_ctrl_c
    ) as process:
        try:
            while not until():
                assert process.poll() is None, process.stderr.read()
                time.sleep(0.05)
            time.sleep(0.3)
            yield process
        finally:
            process.kill()


@pytest.mark.parametrize(("number", "processes"), [(signal.SIGTERM, "1"), (signal.SIGINT, "1"), (signal.SIGTERM, "2")])
@pytest.mark.slow
def test_a_stopped_run_saves_a_checkpoint_on_the_hub(project, hub, number, processes):
    project.spec(hub, chunks=3, code=STUCK_IN_ITS_THIRD_CHUNK)
    with started(command(project, "--processes", processes), (project.folder / "reached").exists) as process:
        process.send_signal(number)
        errors = process.communicate(timeout=PATIENCE)[1]
    assert process.returncode == 128 + number and "stopped" in errors and "Traceback" not in errors
    assert project.run("a").reused_chunks == 2 and ids(hub) == [0, 1, 2]


@pytest.mark.parametrize(
    ("kind", "route", "matching", "fault"),
    [
        ("gcs", "upload", r"\.held", TEN_MINUTES),
        ("gcs", "upload", r"\.held", {"status": HANG}),
        ("gcs", "move", "", TEN_MINUTES),
        ("hub", "commit", "", TEN_MINUTES),
        ("hub", "preupload", "", TEN_MINUTES),  # here it is the Hub's client that waits
        ("hub", "xet_block", "", {"status": HANG}),
    ],
)
@pytest.mark.slow
def test_one_ctrl_c_ends_a_program_that_is_waiting_for_a_server(project, request, xet, kind, route, matching, fault):
    place = request.getfixturevalue(kind)
    project.spec(place, chunks=2).upstream("a", *(rows := [[time.time_ns()], [2]]))
    place.server.hang_seconds = 600
    place.server.fail_always(route, matching=matching, **fault)
    program = ["-c", f"import shardmill; shardmill.run('{project.path}', 'a')"]  # which has no watchdog
    with started(program, until=lambda: place.server.faults[0].skip < 0) as process:
        process.send_signal(signal.SIGINT)
        assert "KeyboardInterrupt" in process.communicate(timeout=PATIENCE)[1]
    place.server.faults.clear()
    project.run("a")
    assert ids(place) == place.globbed() == [*rows[0], *rows[1]]
