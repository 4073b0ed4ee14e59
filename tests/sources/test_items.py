"""Each item's rows are published exactly once, wherever the items come from and whenever they arrive."""

import json
import random
import subprocess
import sys
import time
import wave

import numpy as np
import pytest

import shardmill
from shardmill import ShardmillError
from tests.support.projects import ITEMS_GENERATOR, ROOT, ids

ECHO = """
import json
def generate(chunk):
    yield {"json": [json.dumps(item) for item in chunk.items], "chunk": [chunk.index] * len(chunk.items)}
"""


def echoed(project, folder, items, code="", **keys):
    project.spec(folder, code=ECHO + code, source={"python": "rows.py:generate", "items": items, **keys}).run("p")
    return [json.loads(text) for text in ids(folder, column="json")]


def test_a_file_that_arrives_between_a_crash_and_the_rerun_shifts_no_other(project, place):
    project.items(place, per_chunk=1).files(b=2, c=3, d=4).upstream(fail_at_item="d")
    with pytest.raises(ShardmillError, match="upstream service is down"):
        project.run("p")
    project.calls()
    project.files(a=1).upstream().run("p")
    assert project.calls() == [2, 3] and ids(place) == [2, 3, 1, 4]


def test_a_resumed_run_gives_the_snapshot_of_one_that_never_stopped(project, folder):
    project.items(folder, per_chunk=2).files(**dict(zip("abcdefg", range(7), strict=True))).upstream(fail_at_item="e")
    with pytest.raises(ShardmillError, match="the upstream service is down"):
        project.run("p")
    resumed = project.upstream().run("p")
    assert resumed.reused_chunks == 2
    assert resumed.snapshot == project.items(folder.another(), per_chunk=2).run("p").snapshot


def test_a_finished_chunk_whose_file_has_changed_is_made_again_with_a_word(project, folder):
    project.items(folder, per_chunk=2).files(a=1, b=2, c=3, d=4, e=5).upstream(fail_at_item="e")
    with pytest.raises(ShardmillError, match="the upstream service is down"):
        project.run("p")
    outcome = project.files(b=20).upstream().run("p")
    assert sorted(ids(folder)) == [1, 3, 4, 5, 20] and outcome.reused_chunks == 1
    assert outcome.warnings == ("Not reusing 1 finished chunk, because their inputs have changed or gone.",)


@pytest.mark.parametrize("as_list", [False, True])
def test_items_in_any_store_are_opened_and_known_by_their_versions(project, place, folder, as_list):
    target = folder.another()
    if place.server:
        shardmill.push({"id": [0]}, place.location)  # makes the repo
    names = [f"in/p/{number}.txt" for number in range(40)]
    for number, name in enumerate(names):
        place.put(name, b"%d" % number)
    urls = [f"{place.location}/{name}" for name in names]
    source = {"python": "rows.py:generate", "items": urls if as_list else f"{place.location}/in/{{partition}}/*.txt"}
    project.spec(target, code=ITEMS_GENERATOR, source=source | {"items_per_chunk": 10}, incremental=True).upstream()
    project.run("p")
    assert ids(target) == list(range(40)) and ids(target, column="item") == urls and len(project.calls()) == 4
    place.put(names[15], b"150")
    project.run("p")
    assert project.calls() == [4] and sorted(ids(target)) == [*range(15), *range(16, 40), 150]


def test_the_values_of_a_list_arrive_as_they_are(project, folder):
    values = [
        "a prompt\nof two lines",
        "rows.py",
        "x" * 5000,
        "~",
        "nul\0",
        "é",
        2**70,
        1.0,
        1,
        True,
        None,
        [1],
        {"a": 1},
    ]
    found = echoed(project, folder, values, items_per_chunk=5)
    assert list(map(repr, found)) == list(map(repr, values))
    assert ids(folder, column="chunk") == [0] * 5 + [1] * 5 + [2] * 3


def test_a_function_gets_the_arguments_that_it_names_and_may_yield_paths(project, folder):
    code = """
import pathlib
def find(params, partition):
    yield from [partition, params["n"], pathlib.Path(__file__)]
"""
    found = echoed(project, folder, "rows.py:find", code, params={"n": 7})
    assert found == ["p", 7, str(project.folder / "rows.py")]


def test_a_folder_gives_its_files_in_natural_order_without_hidden_ones(project, folder):
    project.files(**{"10": 0, "9": 0, ".hidden": 0})
    assert echoed(project, folder, "in") == [str(project.folder / "in" / name) for name in ("9.txt", "10.txt")]


def test_a_file_that_changes_after_the_plan_is_not_read(project, folder):
    from shardmill.pipeline.local import complete

    run = project.items(folder).files(a=1).upstream().planned("p")
    project.files(a=22)
    with pytest.raises(ShardmillError, match=r"a\.txt has changed or gone since the run was planned"):
        complete(run)


@pytest.mark.parametrize(
    ("source", "keys", "message"),
    [
        ({"items": "none/*.txt"}, {}, r"source\.items: .*none/\*\.txt matches no files"),
        ({"items": []}, {}, "expected a glob, a list or file.py:function"),
        ({"items": ["a", "b", "a"]}, {}, "'a' is there twice"),
        ({"items": ["missing.txt"]}, {}, "the item 'missing.txt' named no file"),
        ({"items": "rows.py:nothing"}, {}, "there are none"),
        ({"items": "rows.py:text"}, {}, "should return a list, found str"),
        ({"items": "rows.py:objects"}, {}, "must be a path or a JSON value"),
        ({"items": "rows.py:broken"}, {}, r"raised ZeroDivisionError.*rows\.py, line"),
        ({"items": "rows.py:demanding"}, {}, "may take only `partition` and `params`"),
        ({"items": "rows.py:absent"}, {}, "source.items: rows.py has no function named absent"),
        ({"items": "rows.py:many", "items_per_chunk": 1}, {}, "10,001 items.*Raise `items_per_chunk`"),
        (
            {"items": "rows.py:many", "items_per_chunk": 2},
            {"splits": {"a": 0.5, "b": 0.5}, "split_by": "id"},
            "10,002 shards",
        ),
        ({"items": [1], "chunks": 2}, {}, "`chunks` does not go with `items`"),
        ({"items_per_chunk": 2}, {}, "`items_per_chunk` does not go with `python`"),
        ({"items": [1], "wait": {"timeout": 5, "then": "fail"}}, {}, "`wait` needs a `marker`"),
        ({"version": 1.1}, {}, "put it in quotes"),
        ({"items": [1]}, {"splits": {"a": 0.5, "b": 0.5}}, "several splits need `split_by`"),
        ({}, {"splits": {"a": 0.5, "b": 0.5}, "incremental": True}, "several splits need `split_by`"),
    ],
)
def test_a_mistake_is_named_and_publishes_nothing(project, folder, source, keys, message):
    functions = """
def nothing(): return []
def text(): return "a.txt"
def objects(): return [object()]
def broken(): yield 1 / 0
def demanding(chunk): return [1]
def many(): return range(10_001)
"""
    project.spec(folder, code=ITEMS_GENERATOR + functions, source={"python": "rows.py:generate", **source}, **keys)
    with pytest.raises(ShardmillError, match=message):
        project.upstream().run("p")
    assert not folder.shards()


@pytest.mark.slow
def test_many_items_are_planned_and_one_more_makes_one_chunk(project, folder):
    code = """
import pathlib
def numbers():
    return range(int(pathlib.Path(__file__).with_name("count").read_text()))
def generate(chunk):
    yield {"id": chunk.items}
"""
    source = {"python": "rows.py:generate", "items": "rows.py:numbers", "items_per_chunk": 10_000}
    project.spec(folder, code=code, source=source, incremental=True)
    for count, reused in [(200_000, 0), (200_001, 20)]:
        (project.folder / "count").write_text(str(count))
        assert project.run("p").reused_chunks == reused
    assert ids(folder) == list(range(200_001))


@pytest.mark.e2e
def test_1600_chunks_killed_five_times_while_files_arrive_hold_each_item_once(project, gcs, hub):
    project.items(gcs, hub, per_chunk=2).files(**{f"{number}-0": number for number in range(3200)}).upstream()
    command = [sys.executable, "-m", "shardmill", "run", project.path, "--partition", "p"]
    choice, calls, count = random.Random(0), project.folder / "calls", 3200
    calls.touch()
    for round_ in range(1, 6):
        with subprocess.Popen(command) as run:
            while len(calls.read_text().split()) < 250 * round_:
                assert run.poll() is None
                time.sleep(0.05)
            run.kill()
        project.files(**{f"{choice.randrange(3200)}-{number}": number for number in range(count, count + 7)})
        count += 7
    subprocess.run(command, check=True)
    assert sorted(ids(gcs)) == sorted(gcs.globbed()) == sorted(hub.globbed()) == list(range(count))
    assert len(project.calls()) < count / 2 + 5 * 20  # only the chunks on their way were made again


def write_tone(file, pitch):
    file.parent.mkdir(exist_ok=True)
    with wave.open(str(file), "wb") as sound:
        sound.setparams((1, 2, 8000, 0, "NONE", ""))
        sound.writeframes((9000 * np.sin(2 * np.pi * pitch * np.arange(12_000) / 8000)).astype("<i2").tobytes())


def test_the_example_makes_only_the_chunks_of_changed_recordings(cli, folder, tmp_path, monkeypatch):
    def published(target):
        monkeypatch.setenv("RECORDINGS_GCS", target.location)
        monkeypatch.setenv("RECORDINGS_HUB", f"{target.location}-replica")
        outcome = cli.json("run", ROOT / "include" / "specs" / "recordings.yaml", "--partition", "v1")
        rows = shardmill.load(target.location).to_table().sort_by("source")
        return outcome["reused_chunks"], rows

    wavs = tmp_path / "wavs"
    monkeypatch.setenv("RECORDINGS_WAVS", str(wavs))
    for number in range(50):
        write_tone(wavs / f"{number}.wav", 100 + number)
    published(folder)
    write_tone(wavs / "0a.wav", 900)
    write_tone(wavs / "25.wav", 800)
    (wavs / "45.wav").unlink()
    (reused, rows), (_, clean_rows) = published(folder), published(folder.another())
    assert reused == 3 and len(rows) > 40 and rows.equals(clean_rows)
