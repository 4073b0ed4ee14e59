"""An upgrade makes no published chunk of an incremental spec again, and hides no change."""

import os
import shutil
from pathlib import Path

import pytest

import shardmill
from tests.support.releases import FIXTURES

# Format 2 knew an input by a digest of its absolute path. This one is the same wherever a test runs.
HERE = "/proc/self/cwd"
pytestmark = pytest.mark.skipif(not Path(HERE).exists(), reason="needs Linux")

# The fixture was made from exactly these bytes.
FILES = {
    "make.py": """import helper

def plain(chunk):
    import late
    open("calls", "a").write(f"{chunk.index} ")
    yield {"x": [helper.SCALE * chunk.index + late.OFFSET]}

def of_items(chunk):
    open("calls", "a").write(f"{chunk.index} ")
    yield {"x": [helper.SCALE * int(item.read_bytes()) for item in chunk.items]}
""",
    "helper.py": "SCALE = 10\n",
    "late.py": "OFFSET = 1\n",
    "in/a.txt": "1",
    "in/b.txt": "2",
    "in/a.csv": "x\n5\n6\n",
    "pictures/a.png": "not decoded",
    "pictures/metadata.csv": "file_name,x\na.png,7\n",
}
SOURCES = {
    "chunks": "{python: 'make.py:plain', chunks: 2}",
    "items": f"{{python: 'make.py:of_items', items: '{HERE}/in/*.txt'}}",
    "files": f"{{files: '{HERE}/in/*.csv'}}",
    "media": f"{{files: '{HERE}/pictures', format: imagefolder}}",
}
ROWS = {"chunks": [1, 11], "items": [10, 20], "files": [5, 6], "media": [7]}


def write_project():
    specs = {
        f"{name}.yaml": f"name: {name}\nincremental: true\nsource: {source}\ndestinations: {{main: out/{name}}}\n"
        for name, source in SOURCES.items()
    }
    for name, text in (FILES | specs).items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(text)
        os.utime(name, (1_700_000_000, 1_700_000_000))


@pytest.fixture(autouse=True)
def _published_by_format_2(tmp_path, monkeypatch):
    shutil.copytree(FIXTURES / "format-2-incremental", tmp_path / "project" / "out")
    monkeypatch.chdir(tmp_path / "project")
    write_project()


def rows(name):
    return sorted(shardmill.load(f"out/{name}").to_table()["x"].to_pylist())


@pytest.mark.parametrize(("name", "chunks"), [("chunks", 2), ("items", 2), ("files", 1), ("media", 1)])
def test_every_chunk_is_kept_and_from_then_on_known_by_content(name, chunks):
    outcome = shardmill.run(f"{name}.yaml", "p")
    assert (outcome.reused_chunks, outcome.warnings, outcome.replaced) == (chunks, (), ())
    for file in FILES:
        os.utime(file)
    again = shardmill.run(f"{name}.yaml", "p")
    assert (again.reused_chunks, again.changed) == (chunks, False)
    assert rows(name) == ROWS[name] and not Path("calls").exists()
    assert shardmill.Repository(f"out/{name}").verify(deep=True).ok


@pytest.mark.parametrize("is_upgraded", [False, True])
@pytest.mark.parametrize(
    ("name", "file", "text", "expected", "reused"),
    [
        ("chunks", "helper.py", "SCALE = 20\n", [1, 21], 0),
        ("chunks", "late.py", "OFFSET = 2\n", [2, 12], 0),
        ("items", "in/b.txt", "3", [10, 30], 1),
        ("files", "in/a.csv", "x\n5\n9\n", [5, 9], 0),
        ("media", "pictures/metadata.csv", "file_name,x\na.png,8\n", [8], 0),
    ],
)
def test_a_change_is_seen_before_and_after_the_upgrade(name, file, text, expected, reused, is_upgraded):
    if is_upgraded:
        shardmill.run(f"{name}.yaml", "p")
    Path(file).write_text(text)
    assert shardmill.run(f"{name}.yaml", "p").reused_chunks == reused and rows(name) == expected


def test_the_user_can_vouch_for_code_that_was_edited_along_with_the_upgrade():
    Path("helper.py").write_text("SCALE = 10  # as before\n")
    assert shardmill.run("items.yaml", "p", keep_finished=True).reused_chunks == 2
    assert not shardmill.run("items.yaml", "p").changed and not Path("calls").exists()
