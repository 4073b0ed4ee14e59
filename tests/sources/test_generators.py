"""Generators as people write them: async, with pools, with an exit, or with a prompt in a file."""

import asyncio
import os
import signal
import subprocess
import sys

import pytest

import shardmill
from shardmill import ShardmillError
from tests.support.projects import ids, restart_python, write

ASYNC = {
    "yields": """
async def generate(chunk):
    LOOPS.add(asyncio.get_running_loop())
    async with asyncio.timeout(60), asyncio.TaskGroup() as group:
        for task in [group.create_task(asyncio.sleep(0, 2 * chunk.index + row)) for row in range(2)]:
            yield {"id": [await task * len(LOOPS)]}
""",
    "returns a batch": "async def generate(chunk):\n    return {'id': [2 * chunk.index, 2 * chunk.index + 1]}",
    "returns batches": "async def generate(chunk):\n    return [{'id': [2 * chunk.index + row]} for row in range(2)]",
}


@pytest.mark.parametrize("kind", ASYNC)
def test_an_async_generator_is_run_on_one_loop(project, folder, kind):
    project.spec(folder, chunks=2, code=f"import asyncio\nLOOPS = set()\n{ASYNC[kind]}").run("p")
    assert ids(folder) == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("async with asyncio.timeout(0.2): yield {'id': [1]}; await asyncio.sleep(60)", "(Timeout|Cancelled)Error"),
        ("yield {'id': [1]}; 1 / 0", r"ZeroDivisionError: division by zero \(.*rows.py, line 3\)"),
        ("yield {'id': [1]}; raise asyncio.CancelledError", "CancelledError"),
        ("yield {'id': [1]}; raise SystemExit(0)", "SystemExit: 0"),
    ],
)
def test_an_async_generator_that_fails_publishes_nothing(project, folder, statement, message):
    with pytest.raises(ShardmillError, match=f"chunk 0: the generator raised {message}"):
        project.spec(folder, code=f"import asyncio\nasync def generate(chunk):\n    {statement}").run("p")
    assert not folder.globbed()


def test_in_a_notebook_an_async_generator_is_refused_with_advice_that_works(project, folder):
    project.spec(folder, code="async def generate(chunk):\n    yield {'id': [1]}")

    async def cell():
        with pytest.raises(ShardmillError, match=r"await asyncio.to_thread\(shardmill.run"):
            project.run("p")
        await asyncio.to_thread(shardmill.run, project.path, "p")

    asyncio.run(cell())
    assert ids(folder) == [1]


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("def generate(chunk):\n    yield {'id': [1]}\n    sys.exit(0)", "the generator raised SystemExit: 0"),
        ("sys.exit()", "importing rows.py raised SystemExit"),
        ("generate = print\ndef items():\n    sys.exit(0)", "source.items: rows.py:items raised SystemExit: 0"),
    ],
)
def test_an_exit_is_a_failure(cli, project, folder, code, message):
    source = {"python": "rows.py:generate", **({"items": "rows.py:items"} if "items" in code else {})}
    error = cli.error("run", project.spec(folder, code=f"import sys\n{code}", source=source).path)
    assert message in error and "rows.py, line" in error and not folder.globbed()


def test_the_exit_of_the_programs_own_signal_handler_stays_an_exit(project, folder):
    code = "import signal\ndef generate(chunk):\n    signal.raise_signal(signal.SIGUSR1)\n    yield {'id': [1]}"
    usual = signal.signal(signal.SIGUSR1, lambda *_: sys.exit(3))
    try:
        with pytest.raises(SystemExit, match="3"):
            project.spec(folder, code=code).run("p")
    finally:
        signal.signal(signal.SIGUSR1, usual)


@pytest.mark.parametrize("returned", ["{'id': [2]}", "[{'id': [2]}]", "({'id': [row]} for row in [2])"])
def test_rows_that_are_returned_after_a_yield_are_not_lost(project, folder, returned):
    with pytest.raises(ShardmillError, match="yields, and then returns a .*Write `yield`"):
        project.spec(folder, code=f"def generate(chunk):\n    yield {{'id': [1]}}\n    return {returned}").run("p")
    project.spec(folder, code="def generate(chunk):\n    yield {'id': [1]}\n    return 1").run("p")
    assert ids(folder) == [1]


@pytest.mark.slow
@pytest.mark.parametrize(("method", "processes"), [("spawn", 1), ("forkserver", 1), ("spawn", 2)])
def test_a_pool_of_new_processes_runs_the_generators_own_functions(project, folder, method, processes):
    write(project.folder / "helper.py", "FACTOR = 10\n")
    code = f"""
import multiprocessing, pathlib, helper
def scaled(number):
    return helper.FACTOR * number + len(pathlib.Path(__file__).with_name("helper.py").read_text().splitlines())
def generate(chunk):
    with multiprocessing.get_context("{method}").Pool(1) as pool:
        yield {{"id": pool.map_async(scaled, [chunk.index]).get(60)}}
"""
    write(project.folder / "random.v2 é.py", code)
    project.spec(folder, source={"python": "random.v2 é.py:generate", "chunks": 2})
    subprocess.run([sys.executable, "-m", "shardmill", "run", project.path, f"--processes={processes}"], check=True)
    assert ids(folder) == [1, 11]


def test_a_breakpoint_takes_the_terminals_input(project, folder):
    project.spec(folder, code="def generate(chunk):\n    rows = [1]\n    breakpoint()\n    yield {'id': rows}")
    command = [sys.executable, "-m", "shardmill", "run", project.path]
    subprocess.run(command, input=b"rows.append(2)\ncontinue\n", check=True, env=os.environ | {"PYTHONBREAKPOINT": ""})
    assert ids(folder) == [1, 2]


READING = """
import functools, os, pathlib, subprocess, shardmill
HERE = pathlib.Path(__file__).parent
prompt = functools.cache(lambda: (HERE / "{name}").read_text())
{top}
def generate(chunk):
    assert not (chunk.index == 2 and (HERE / "down").exists())
    {body}
    yield {{"id": [chunk.index], "prompt": [prompt()[:3]]}}
"""


def interrupted(project, folder, name="prompt.txt", text="old", top="", body="", **keys):
    write(project.folder / name, text)
    (project.folder / "down").touch()
    source = {"python": "rows.py:generate", "chunks": 3, **keys.pop("source", {})}
    with pytest.raises(ShardmillError, match="chunk 2: the generator raised AssertionError"):
        project.spec(folder, code=READING.format(name=name, top=top, body=body), source=source, **keys).run("p")
    (project.folder / "down").unlink()
    write(project.folder / name, text.replace("old", "new"))


@pytest.mark.parametrize("restart", [restart_python, lambda: None])
@pytest.mark.parametrize(("name", "top"), [("prompt.txt", ""), ("prompt.txt", "prompt()"), ("texts/prompt.yaml", "")])
def test_chunks_are_made_again_after_a_change_to_a_file_that_was_read(project, folder, name, top, restart):
    interrupted(project, folder, name, top=top)
    restart()
    (warning,) = project.run("p").warnings
    assert f"2 finished chunks, because of a change to `{name}`" in warning and "--keep-finished" in warning
    assert ids(folder, column="prompt") == ["new"] * 3


@pytest.mark.parametrize(
    "how",
    [
        {"name": ".cache/prompt.txt"},
        {"name": "../prompt.txt"},
        {"name": "venv/lib/site-packages/prompt.txt"},
        {"name": "other.yaml", "text": "old: 1\ndestinations: {}"},
        {"text": "old" + " " * 10**7},
        {"body": "prompt(); open(HERE / 'prompt.txt', 'a').close()"},
        {"body": "prompt(); (HERE / 'a').write_text('old'); os.replace(HERE / 'a', HERE / 'prompt.txt')"},
        {"body": "subprocess.run(['touch', HERE / 'prompt.txt'])", "top": "__import__('time').sleep(0.02)"},
        {"source": {"version": 1}},
    ],
    ids=["hidden", "outside", "installed", "a spec", "large", "written", "replaced", "written natively", "version"],
)
def test_some_files_do_not_count(project, folder, how):
    if "subprocess" in how.get("body", ""):
        how = how | {"body": "__import__('time').sleep(0.02); " + how["body"]}
    interrupted(project, folder, **how)
    restart_python()
    assert project.run("p").reused_chunks == 2


def test_the_user_can_vouch_for_such_a_change_and_it_makes_nothing_stale(project, folder):
    interrupted(project, folder, incremental=True)
    project.run("p", keep_finished=True)
    assert ids(folder, column="prompt") == ["old", "old", "new"]
    write(project.folder / "prompt.txt", "3rd")
    assert not project.run("p").changed and not shardmill.Repository(project.path).status().stale


def test_neither_an_item_nor_the_list_of_items_counts_for_other_chunks(project, folder):
    code = """
import pathlib
def items():
    return pathlib.Path(__file__).with_name("list.txt").read_text().split()
def generate(chunk):
    yield {"id": [int(pathlib.Path(__file__).with_name(str(item)).read_text()) for item in chunk.items]}
"""
    for name, text in {"list.txt": "a b c", "a": "1", "b": "2", "c": "x", "d": "4"}.items():
        write(project.folder / name, text)
    with pytest.raises(ShardmillError, match="ValueError"):
        project.spec(folder, code=code, source={"python": "rows.py:generate", "items": "rows.py:items"}).run("p")
    for name, text in {"list.txt": "a b c d", "a": "10", "c": "3"}.items():
        write(project.folder / name, text)
    assert project.run("p").reused_chunks == 1 and sorted(ids(folder)) == [2, 3, 4, 10]


def test_a_task_that_is_retried_with_another_prompt_mixes_no_rows(cli, project, folder, tmp_path):
    write(project.folder / "prompt.txt", "old")
    project.spec(folder, code=READING.format(name="prompt.txt", top="", body=""), chunks=2)
    cli.json("plan", project.path, "--partition", "p", "-o", ticket := tmp_path / "ticket")
    cli.json("work", ticket, "--task", "0/2")
    write(project.folder / "prompt.txt", "new")
    cli.json("work", ticket, "--task", "1/2")
    assert "different versions of prompt.txt" in cli.error("publish", ticket)
    assert project.run("p").reused_chunks == 1 and ids(folder, column="prompt") == ["new", "new"]


def test_a_package_that_is_installed_into_the_project_does_not_count(project, folder):
    write(project.folder / "vendor/texts-1.dist-info/RECORD", "texts/prompt.txt,,\n")
    interrupted(project, folder, name="vendor/texts/prompt.txt")
    assert project.run("p").reused_chunks == 2


def test_a_prompt_that_is_edited_during_a_run_mixes_no_rows(project, folder):
    write(project.folder / "prompt.txt", "old")
    body = "prompt.cache_clear(); chunk.index == 1 and subprocess.run(['sed', '-i', 's/old/new/', HERE / 'prompt.txt'])"
    with pytest.raises(ShardmillError, match="different versions of prompt.txt"):
        project.spec(folder, code=READING.format(name="prompt.txt", top="", body=body), chunks=2).run("p")
    project.spec(folder, code=READING.format(name="prompt.txt", top="", body=""), chunks=2).run("p")
    assert ids(folder, column="prompt") == ["new", "new"]


def test_rows_are_not_lost_that_an_async_functions_generator_returns(project, folder):
    code = "def rows():\n    yield {'id': [1]}\n    return {'id': [2]}\nasync def generate(chunk): return rows()"
    with pytest.raises(ShardmillError, match="yields, and then returns a dict"):
        project.spec(folder, code=code).run("p")


def test_loading_a_generator_is_its_own_time(project, folder):
    code = "import time\ntime.sleep(0.2)\ndef generate(chunk): yield {'id': [1]}"
    assert project.spec(folder, code=code).run("p").timings["generator"] >= 0.2


@pytest.mark.slow
def test_a_generators_pool_ends_with_a_run_that_is_stopped(project, folder):
    code = """
import concurrent.futures, multiprocessing, time
def sleep():
    print("started", flush=True)
    time.sleep(600)
def generate(chunk):
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        yield pool.submit(sleep).result()
"""
    command = [sys.executable, "-m", "shardmill", "run", project.spec(folder, code=code).path]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as run:
        assert run.stdout.readline() == b"started\n"
        run.terminate()
        run.communicate(timeout=60)  # which ends once no process has the pipe
    assert run.returncode == 128 + signal.SIGTERM
