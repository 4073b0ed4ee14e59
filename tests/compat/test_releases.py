"""What the earlier releases store, when they really run, works in this one. They come from the git history."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from pyarrow.compute import field

import shardmill
from shardmill.errors import RemovalError, SpecError
from tests.support.projects import ROOT, write

pytestmark = pytest.mark.e2e

COMMITS = {1: "2dd639a", 2: "449d6f3", 3: "9410c95"}
START = """
import itertools, json, sys, numpy as np, shardmill
assert "release" in shardmill.__file__
"""
STORE = """
for name, first in [("a", 0), ("b", 1000), ("c", 600), ("b", 300)]:
    ids = np.arange(first, first + 300)
    rows = {"id": ids, "x": (ids[:, None, None] + np.arange(6).reshape(2, 3) / 8).astype("f4")}
    shardmill.push(rows, "dataset", name, replace=True, shard_size="1kB")
"""
SAVE_STATE = """
shuffle, rank = json.loads(sys.argv[1])
batches = shardmill.load("dataset").batches(16, shuffle, 5, rank, 2, epoch=1)
list(itertools.islice(batches, 3))
print(json.dumps([batches.state_dict(), [batch["id"].tolist() for batch in batches]]))
"""
GENERATOR = """
import helper

def generate(chunk):
    print(chunk.index, file=open("calls", "a"))
    yield {"id": [helper.SCALE * int(item.read_bytes()) for item in chunk.items]}
"""


def command(words):
    """Return code that runs the command line, which is all that format 1 had for specs and files."""
    return f"from shardmill.cli import app\napp({words.split()!r}, standalone_mode=False)\n"


def tensor_of(ids):
    return (ids[:, None, None] + np.arange(6).reshape(2, 3) / 8).astype("f4")


@pytest.fixture
def release(tmp_path, monkeypatch):
    """Return a function that runs code in the release of a format, and returns what it prints."""
    monkeypatch.chdir(tmp_path)

    def run(format, code, *arguments):
        source = tmp_path / f"release-{format}"
        if not source.exists():
            archive = subprocess.run(["git", "archive", COMMITS[format], "include"], cwd=ROOT, capture_output=True)
            if archive.returncode:
                pytest.skip(f"this checkout lacks commit {COMMITS[format]}")
            source.mkdir()
            subprocess.run(["tar", "--extract", "--directory", source], input=archive.stdout, check=True)
        environment = os.environ | {"PYTHONPATH": f"{source / 'include'}{os.pathsep}{os.environ['PYTHONPATH']}"}
        return subprocess.check_output([sys.executable, "-c", START + code, *arguments], env=environment, text=True)

    return run


@pytest.mark.parametrize("format", COMMITS)
def test_a_dataset_opens_whole_and_takes_new_rows(release, format):
    release(format, STORE)
    assert not shardmill.push({"id": np.arange(300), "x": tensor_of(np.arange(300))}, "dataset").changed
    for rows in (900, 901):
        (batch,) = shardmill.load("dataset").batches(1000)
        assert_array_equal(batch["id"], np.arange(rows))
        assert_array_equal(batch["x"], tensor_of(batch["id"]))
        assert shardmill.Repository("dataset").verify(deep=True).ok
        shardmill.push({"id": np.array([900]), "x": tensor_of(np.array([900]))}, "dataset", "d")


def test_the_release_of_format_2_reads_what_this_one_has_written(release):
    shardmill.push({"id": [1, 2]}, "dataset")
    assert release(2, 'print(shardmill.load("dataset").to_table().to_pydict())') == "{'id': [1, 2]}\n"


@pytest.mark.parametrize(
    ("format", "shuffle"), [(1, False), (1, True), (2, False), (2, True), (2, "row-groups"), (3, True)]
)
def test_a_saved_state_ends_its_epoch_as_that_release_would(release, format, shuffle):
    release(format, STORE)
    for rank in range(2):
        state, rest = json.loads(release(format, SAVE_STATE, json.dumps([shuffle, rank])))
        found = []
        for steps in (2, 1000):  # the second state is this release's own
            batches = shardmill.load("dataset").batches(16, bool(shuffle), rank=rank, world_size=2)
            batches.load_state_dict(state)
            found += [batch for _, batch in zip(range(steps), batches, strict=False)]
            state = json.loads(json.dumps(batches.state_dict()))
        assert [batch["id"].tolist() for batch in found] == rest and len(rest) == 26
        for batch in found:
            assert_array_equal(batch["x"], tensor_of(batch["id"]))


@pytest.mark.parametrize("code", ["make.py", "make"])
def test_an_incremental_dataset_runs_again_without_a_call_of_its_generator(release, tmp_path, monkeypatch, code):
    monkeypatch.syspath_prepend(tmp_path)
    source = f"{{python: '{code}:generate', items: 'in/*.txt'}}"
    write(tmp_path / "spec.yaml", f"name: a\nincremental: true\nsource: {source}\ndestinations: {{main: dataset}}\n")
    for name, text in {"make.py": GENERATOR, "helper.py": "SCALE = 10", "in/1.txt": "1", "in/2.txt": "2"}.items():
        write(tmp_path / name, text)
    release(2, 'shardmill.run("spec.yaml", "p")')
    Path("calls").unlink()

    assert shardmill.run("spec.yaml", "p").reused_chunks == 2 and not Path("calls").exists()
    write(tmp_path / "in" / "3.txt", "3")
    shardmill.run("spec.yaml", "p")
    assert Path("calls").read_text() == "2\n"
    assert shardmill.load("dataset").to_table()["id"].to_pylist() == [10, 20, 30]


def test_a_state_of_a_range_ends_its_epoch_with_the_partitions_that_it_had(release):
    code = """
for number, name in enumerate(["2026-01-05", "2026-01-06", "warmup"]):
    shardmill.push({"id": np.arange(4) + 10 * number}, "dataset", name)
batches = shardmill.load("dataset", first="2026-01-06").batches(2, True)
next(batches)
print(json.dumps([batches.state_dict(), [batch["id"].tolist() for batch in batches]]))
"""
    state, rest = json.loads(release(2, code))
    found = []
    for steps in (1, 1000):  # the second state is this release's own
        batches = shardmill.load("dataset", first="2026-01-06").batches(2, True)
        batches.load_state_dict(state)
        found += [batch["id"].tolist() for _, batch in zip(range(steps), batches, strict=False)]
        state = batches.state_dict()
    assert found == rest and len(rest) == 3


def test_a_dataset_keeps_the_column_partition_that_it_has(release):
    release(2, 'shardmill.push({"partition": ["left"]}, "dataset", "a")')
    shardmill.push({"partition": ["middle"]}, "dataset", "a", replace=True)
    shardmill.push({"partition": ["right"]}, "dataset", "b")
    assert shardmill.load("dataset").to_table()["partition"].to_pylist() == ["middle", "right"]
    assert len(shardmill.load("dataset").to_table(filter=field("partition") == "right")) == 1


@pytest.mark.parametrize("format", COMMITS)
def test_nights_backfills_and_reruns_on_an_earlier_dataset_need_no_flag(release, tmp_path, format):
    write(tmp_path / "make.py", "def generate(chunk): yield {'id': range(chunk.params['rows'])}")
    source = "{python: 'make.py:generate', params: {rows: 100}}"
    write(tmp_path / "spec.yaml", f"name: a\nsource: {source}\ndestinations: {{main: dataset, copy: copy}}\n")
    release(format, "".join(command(f"run spec.yaml --partition 2026-01-0{day}") for day in "56"))

    assert not shardmill.run("spec.yaml", "2026-01-06").changed
    with pytest.raises(RemovalError, match="has 100 rows, and this run made 3"):
        shardmill.run("spec.yaml", "2026-01-05", {"rows": 3})
    for day, rows in {"7": 100, "4": 100, "5": 90}.items():
        shardmill.run("spec.yaml", f"2026-01-0{day}", {"rows": rows})
    expected = [row for rows in (100, 90, 100, 100) for row in range(rows)]
    assert shardmill.load("copy").to_table()["id"].to_pylist() == expected
    assert shardmill.Repository("spec.yaml").verify(deep=True).ok


def test_format_2_says_whose_rows_a_partition_has(release, tmp_path):
    write(tmp_path / "make.py", "def generate(chunk): yield {'id': [2]}")
    for name in "ab":
        spec = f"name: {name}\nsource: {{python: 'make.py:generate'}}\ndestinations: {{main: dataset}}\n"
        write(tmp_path / f"{name}.yaml", spec)
    release(2, 'shardmill.run("a.yaml", "run"); shardmill.push({"id": [1]}, "dataset", "pushed")')
    for partition, writer in {"run": "another spec, a", "pushed": "a push"}.items():
        with pytest.raises(RemovalError, match=f"holds the rows of {writer}"):
            shardmill.run("b.yaml", partition)


@pytest.mark.parametrize(("format", "suffix"), [(1, "csv"), (2, "csv"), (2, "png")])
def test_the_files_that_an_earlier_release_pushed_are_still_known(release, tmp_path, format, suffix):
    for number in range(2):
        write(tmp_path / f"in/{number}.{suffix}", f"id\n{number}\n")
    release(format, command("push in --to dataset --partition first"))
    assert not shardmill.push("in", "dataset").changed

    write(tmp_path / f"in/2.{suffix}", "id\n2\n")
    with pytest.raises(SpecError, match="partition first"):
        shardmill.push("in", "dataset")
    assert shardmill.push(f"in/2.{suffix}", "dataset").changed and shardmill.load("dataset").num_rows == 3


def test_the_receipts_of_an_incremental_dataset_tell_a_night_what_is_new(release, tmp_path):
    source = "{python: 'make.py:generate', items: 'in/*.txt'}"
    write(tmp_path / "spec.yaml", f"name: a\nincremental: true\nsource: {source}\ndestinations: {{main: dataset}}\n")
    for name, text in {"make.py": GENERATOR, "helper.py": "SCALE = 10", "in/1.txt": "1"}.items():
        write(tmp_path / name, text)
    release(2, 'shardmill.run("spec.yaml", "2026-01-05")')
    write(tmp_path / "in/2.txt", "2")
    shardmill.run("spec.yaml", "2026-01-06")
    assert shardmill.load("dataset").to_table()["id"].to_pylist() == [10, 20]


def test_a_folder_that_was_published_whole_each_night_becomes_a_drop_folder_as_the_changelog_says(release, tmp_path):
    write(tmp_path / "spec.yaml", "name: a\nsource: {files: 'in/*.csv'}\ndestinations: {main: dataset}\n")
    for day in (5, 6):
        write(tmp_path / f"in/{day}.csv", f"id\n{day}\n")
        release(2, f'shardmill.run("spec.yaml", "2026-01-0{day}")')

    shardmill.Repository("spec.yaml").drop("2026-01-05")
    shardmill.run("spec.yaml", "2026-01-06")
    write(tmp_path / "in/7.csv", "id\n7\n")
    shardmill.run("spec.yaml", "2026-01-07")
    assert shardmill.load("dataset").to_table()["id"].to_pylist() == [5, 6, 7]


@pytest.mark.parametrize("moves_first", [False, True])
def test_a_drop_folder_of_format_3_takes_no_file_again(release, tmp_path, moves_first):
    write(tmp_path / "spec.yaml", "name: a\nsource: {files: 'in/**/*.csv*'}\ndestinations: {main: dataset}\n")
    for day in (1, 2):
        write(tmp_path / f"in/{day}.csv", f"id\n{day}\n")
        release(3, f'shardmill.run("spec.yaml", "2026-01-0{day}")')
    if not moves_first:
        assert shardmill.run("spec.yaml", "2026-01-03").rows == 0
    (tmp_path / "in/done").mkdir()
    Path("in/1.csv").rename("in/done/1.csv")
    Path("in/2.csv").rename("in/done/2.csv" if moves_first else "in/renamed.csv")
    write(tmp_path / "in/3.csv", "id\n3\n")
    for day in (4, 1, 2, 5):
        shardmill.run("spec.yaml", f"2026-01-0{day}")
    assert shardmill.load("dataset").to_table()["id"].to_pylist() == [1, 2, 3]
    assert release(3, 'print(shardmill.load("dataset").to_table().to_pydict())') == "{'id': [1, 2, 3]}\n"


@pytest.mark.parametrize(
    ("partition", "moved"), [("2026-01-01", "project"), ("2026-01-01", "files"), ("all", "nothing"), ("all", "project")]
)
def test_an_incremental_dataset_of_format_3_calls_no_generator(release, tmp_path, monkeypatch, partition, moved):
    source = "{python: 'make.py:generate', items: 'in/**/*.txt'}"
    spec = f"name: a\nincremental: true\nsource: {source}\ndestinations: {{main: dataset}}\n"
    files = {"spec.yaml": spec, "make.py": GENERATOR, "helper.py": "SCALE = 10", "in/1.txt": "1", "in/2.txt": "2"}
    for name, text in files.items():
        write(tmp_path / "project" / name, text)
    release(3, f'shardmill.run("project/spec.yaml", "{partition}")')
    Path("calls").unlink()
    project = Path("project").rename("elsewhere") if moved == "project" else Path("project")
    if moved == "files":
        (project / "in/done").mkdir()
        (project / "in/1.txt").rename(project / "in/done/1.txt")

    shardmill.run(project / "spec.yaml", partition)
    assert not Path("calls").exists()
    write(project / "in/3.txt", "3")
    shardmill.run(project / "spec.yaml", partition)
    assert Path("calls").read_text() == "2\n"
    assert shardmill.load(project / "dataset").to_table()["id"].to_pylist() == [10, 20, 30]


SEEDED = """
import ml_dtypes, numpy as np

def generate(chunk):
    random = np.random.default_rng(chunk.seed)
    for rows in (3, 1, 900, 2, 2500):
        yield {
            "x": random.standard_normal((rows, 20, 16)),
            "half": random.random((rows, 8)).astype(ml_dtypes.bfloat16),
            "text": [f"row {number}" for number in random.integers(99, size=rows)],
        }
"""


def test_a_rerun_keeps_the_seeds_of_format_3_and_stores_the_same_bytes(release, tmp_path):
    write(tmp_path / "make.py", SEEDED)
    spec = """
        name: n
        source: {python: "make.py:generate", chunks: 2}
        columns: {x: {dtype: float32, keep_bits: 12}}
        splits: {train: 0.8, test: 0.2}
        shard_size: 600kB
        destinations: {main: dataset}
    """
    write(tmp_path / "spec.yaml", spec)
    release(3, "shardmill.run('spec.yaml', '2026-01-05')")

    def shards():
        return {file: file.read_bytes() for file in (tmp_path / "dataset/data").rglob("*.parquet")}

    before = shards()
    shardmill.run("spec.yaml", "2026-01-05", force=True)  # which encodes anew, and names each shard after its bytes
    assert len(before) > 6 and shards() == before


def test_a_rule_of_format_3_holds_through_an_alter_which_that_release_reads(release):
    release(3, "shardmill.push({'id': [1, 2], 'by': ['a', 'gone']}, 'dataset', 'a')")
    release(3, "shardmill.Repository('dataset').delete('by', 'gone')")
    repository = shardmill.Repository("dataset")
    (rule,) = repository.deletions()
    repository.alter(rename={"by": "author"}), repository.delete("author", "other")
    assert shardmill.push({"id": [3, 4, 5], "author": ["gone", "b", "other"]}, "dataset", "b").left_out == 2
    assert repository.delete("author", "gone", purge=True).rule == rule.id
    release(3, "assert shardmill.load('dataset').to_table().to_pydict() == {'id': [1, 4], 'author': ['a', 'b']}")


def test_a_rule_of_format_3_on_a_label_never_takes_a_number_for_another_class(release):
    first, later = ({"pet": {"dtype": "label", "names": names}} for names in (["a", "b"], ["b", "c"]))
    release(3, f"shardmill.push({{'pet': ['a', 'b']}}, 'dataset', 'all', columns={first})")
    release(3, "shardmill.Repository('dataset').delete('pet', 1)")
    rows = {"id": [1, 2, 3], "pet": ["b", "c", "c"]}
    with pytest.raises(shardmill.ShardmillError, match="Run its `delete` again"):
        shardmill.push(rows, "dataset", "all", replace=True, columns=later)
    shardmill.Repository("dataset").delete("pet", "b")
    shardmill.push(rows, "dataset", "all", replace=True, columns=later)
    assert shardmill.load("dataset").to_table()["id"].to_pylist() == [2, 3]


@pytest.mark.parametrize("number", COMMITS)
def test_a_dataset_of_any_format_can_be_altered(release, number):
    release(number, STORE)
    before = shardmill.load("dataset").to_table()
    shardmill.Repository("dataset").alter(lambda batch: {"next": batch["id"].to_numpy() + 1}, "id", {"x": "y"})
    after = shardmill.load("dataset").to_table().to_pydict()
    assert after == {"id": before["id"].to_pylist(), "y": before["x"].to_pylist(), "next": [n + 1 for n in after["id"]]}
    assert shardmill.Repository("dataset").verify(deep=True).ok
