"""A local input is known by its content and by its path from the source's root, and so is a file that a cell names."""

import base64
import json
import os
import re
import shutil
import zlib
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

import shardmill
from shardmill import ShardmillError
from shardmill.pipeline.local import complete
from tests.support.projects import Project, ids, opened, write

CODE = """
import pathlib

HERE = pathlib.Path(__file__).parent

def generate(chunk):
    yield {"id": [int(item.read_bytes().split()[1]) for item in chunk.items]}

def find():
    return sorted((HERE / "in").iterdir())
"""
SOURCES = {
    "files": {"files": "in/*.csv"},
    "glob of items": {"python": "rows.py:generate", "items": "in/*.csv"},
    "list of items": {"python": "rows.py:generate", "items": ["in/a.csv"]},
    "function of items": {"python": "rows.py:generate", "items": "rows.py:find"},
}
every_source = pytest.mark.parametrize("source", SOURCES.values(), ids=SOURCES)


def deliver(file, text):
    """As `cp -p` does from an archive with fixed times."""
    write(file, text)
    os.utime(file, (1_700_000_000, 1_700_000_000))


def published(project, place, source):
    deliver(project.folder / "in/a.csv", "id\n11\n")
    project.spec(place, code=CODE, source=source, incremental=True).run("p")
    return project


def is_kept(spec, chunks=1):
    outcome = shardmill.run(spec, "p")
    return (outcome.changed, outcome.reused_chunks, outcome.warnings) == (False, chunks, ())


@every_source
def test_other_bytes_of_the_same_size_and_time_are_seen(project, folder, source):
    published(project, folder, source)
    deliver(project.folder / "in/a.csv", "id\n22\n")
    project.run("p")
    assert ids(folder) == [22]


@every_source
def test_a_touch_a_copy_a_move_or_a_lost_cache_remakes_nothing(project, folder, tmp_path, source):
    published(project, folder, source)
    os.utime(project.folder / "in/a.csv")
    assert is_kept(project.path)
    assert is_kept(shutil.copytree(project.folder, tmp_path / "copy", copy_function=shutil.copy) / "spec.yaml")
    shutil.rmtree(tmp_path / "cache")
    assert is_kept(project.folder.rename(tmp_path / "moved") / "spec.yaml") and ids(folder) == [11]


@every_source
def test_an_unchanged_night_opens_no_input(project, folder, source, opened_files):
    published(project, folder, source)
    assert any(str(file).endswith("a.csv") for file in opened_files)
    opened_files.clear()
    assert is_kept(project.path) and not any(str(file).endswith("a.csv") for file in opened_files)


def test_a_trial_opens_only_the_inputs_of_its_chunks(project, folder, opened_files):
    project.items(folder).files(a=1, b=2).upstream()
    opened_files.clear()
    assert project.run("p", limit=1).rows == 1
    assert {Path(file).name for file in map(str, opened_files) if "/in/" in file} == {"a.txt"}


@pytest.mark.parametrize("damage", ["file", "folder"])
def test_a_cache_that_cannot_be_used_only_costs_time(project, folder, tmp_path, damage):
    write(tmp_path / ("cache/local-files.sqlite" if damage == "file" else "cache"), "no database" * 100)
    assert is_kept(published(project, folder, SOURCES["files"]).path)
    deliver(project.folder / "in/a.csv", "id\n22\n")
    project.run("p")
    assert ids(folder) == [22]


@every_source
def test_after_the_plan_too_the_content_decides(project, folder, source):
    deliver(file := project.folder / "in/a.csv", "id\n11\n")
    run = project.spec(folder, code=CODE, source=source).planned("p")
    deliver(file, "id\n22\n")
    with pytest.raises(ShardmillError, match=r"a\.csv has changed or gone since the run was planned"):
        complete(run)
    write(file, "id\n11\n")
    complete(run)
    assert ids(folder) == [11]


def test_equal_files_of_one_name_under_two_roots_are_two_inputs(project, folder):
    for root in "ab":
        write(project.folder / root / "1.csv", "id\n1\n")
    project.spec(folder, source={"files": ["a/*.csv", "b/*.csv"]}, incremental=True).run("p")
    assert is_kept(project.path) and ids(folder) == [1, 1]


def pictures(place):
    return [cell["bytes"] for cell in ids(place, column="picture")]


def embedding(project, place, kind, cell):
    """A spec whose first chunk embeds the file that `cell` names, from the folder `in`."""
    write(project.folder / "in/a.csv", f"picture\n{cell}\n")
    code = "import pathlib\ndef generate(chunk):\n    folder = pathlib.Path(__file__).parent / 'in'\n"
    code += f"    yield {{'picture': [str(folder / {str(cell)!r})]}}\n"
    media_root = str(Path("in", cell).parent)
    source = {"files": "in/*.csv", "media_root": media_root} if kind == "table" else {"python": "rows.py:generate"}
    return project.spec(place, code=code, source=source, columns={"picture": "image"}, incremental=True)


@pytest.mark.parametrize("kind", ["table", "generator"])
@pytest.mark.parametrize("cell", ["a.png", "../pictures/a.png", "../../pictures/a.png"])
def test_a_file_that_a_cell_names_is_an_input(tmp_path, folder, opened_files, kind, cell):
    project = embedding(Project(tmp_path / "original" / "specs"), folder, kind, cell)
    deliver(project.folder / "in" / cell, "one")
    project.run("p")
    project.run("p")
    opened_files.clear()
    assert is_kept(project.path) and not any(str(file).endswith("a.png") for file in opened_files)

    copy = shutil.copytree(tmp_path / "original", tmp_path / "copy") / "specs"
    assert is_kept(copy / "spec.yaml") and pictures(folder) == [b"one"]
    deliver(copy / "in" / cell, "two")
    assert shardmill.run(copy / "spec.yaml", "p").warnings == () and pictures(folder) == [b"two"]
    (copy / "in" / cell).unlink()
    with pytest.raises(ShardmillError, match=r"a\.png, which is not a file"):
        shardmill.run(copy / "spec.yaml", "p")


def test_a_far_folder_of_media_is_followed_and_not_named(project, folder, tmp_path):
    with TemporaryDirectory(suffix="private") as far:
        deliver(file := Path(far, "a.png"), "one")
        embedding(project, folder, "generator", file).run("p")
        (receipt,) = opened(folder.location).current_snapshot().manifest("p").chunks
        (name,) = json.loads(zlib.decompress(base64.b64decode(receipt.depends_on.embedded.names)))
        assert re.fullmatch(r"<\w+><far>/a\.png", name)

        spec = project.folder.rename(tmp_path / "moved") / "spec.yaml"
        assert is_kept(spec)
        deliver(file, "two")
        shardmill.run(spec, "p")
        assert pictures(folder) == [b"two"]


def test_a_file_that_the_generator_writes_is_no_input(project, folder):
    code = """
import pathlib
def generate(chunk):
    file = pathlib.Path(__file__).with_name("frame.png")
    file.write_text(str(chunk.index))
    yield {"picture": [str(file)]}
    file.unlink()
"""
    project.spec(folder, chunks=2, code=code, columns={"picture": "image"}, incremental=True).run("p")
    assert is_kept(project.path, chunks=2) and pictures(folder) == [b"0", b"1"]


def test_an_unpublished_chunk_is_not_reused_once_its_media_has_changed(project, gcs):
    write(table := project.folder / "a.csv", "picture\na.png\n")
    deliver(project.folder / "a.png", "one")
    gcs.server.fail_always("upload", 403, matching="manifests")
    with pytest.raises(ShardmillError, match="403"):
        shardmill.push(table, gcs.location, "p", columns={"picture": "image"})
    assert any(".receipts." in path for path in gcs.files())
    gcs.server.faults.clear()
    deliver(project.folder / "a.png", "two")
    shardmill.push(table, gcs.location, "p", columns={"picture": "image"})
    assert pictures(gcs) == [b"two"]
