"""The tutorial and the guides do what they say, for someone who follows them in an empty folder."""

import os
import re
import shutil
import subprocess
import sys
import threading
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.parse import unquote

import pytest

import shardmill
from tests.support.places import Repo, load_dataset
from tests.support.projects import GUIDES, ROOT

SAVED_FOLDERS = ROOT / "docs" / "guides" / "saved-folders.md"
NEW_COLUMN = ROOT / "docs" / "guides" / "new-column.md"
SNAPSHOT_ID = r"\b[0-9a-f]{20}\b"


class Follower:
    """Saves a block whose first line names a file, runs other code, and looks for a block of text in the output."""

    def __init__(self, folder):
        self.folder, self.output, self.real_ids = folder, "", {}
        self.environment = {**os.environ, "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}

    def follow(self, language, block):
        if named := re.match(r"# (\S+\.(?:py|yaml))\n", block):
            (self.folder / named[1]).write_text(block)
        elif language == "python":
            on_loopback = "import datasets; datasets.config.USE_PARQUET_EXPORT = False\n" * ("load_dataset" in block)
            self.output = self.run([sys.executable, "-c", on_loopback + block])
        elif language == "sh":
            self.output = "".join(map(self.type, block.splitlines()))
        elif language == "bash":  # a scheduler's script
            self.run(["bash", "-nc", block])
        elif language == "text":
            self.expect(block)
        else:
            assert language == "console", "only installing, logging in and starting servers are left to the reader"

    def type(self, line):
        if line.startswith("cd "):
            self.folder /= line.removeprefix("cd ")
        elif exported := re.fullmatch(r"export (\w+)=\$PWD", line):
            self.environment[exported[1]] = str(self.folder)
        else:
            line = re.sub(SNAPSHOT_ID, lambda shown: self.real_ids[shown[0]], line)
            return self.run(["bash", "-ec", line], code=1 if "# fails" in line else 0)
        return ""

    def run(self, command, code=0):
        result = subprocess.run(
            command, cwd=self.folder, env=self.environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        )
        assert result.returncode == code, f"{command[-1]}\n{result.stdout[-3000:]}"
        return result.stdout

    def expect(self, text):
        """Lines may break anywhere, "…" stands for anything, and a snapshot's id for the real one."""
        pattern = r"\s+".join(map(re.escape, text.split())).replace("…", ".*?")
        found = re.search(re.sub(SNAPSHOT_ID, "([0-9a-f]{20})", pattern), self.output, re.DOTALL)
        assert found, f"{text}\nis not in\n{self.output[-3000:]}"
        self.real_ids |= dict(zip(re.findall(SNAPSHOT_ID, text), found.groups(), strict=True))


def blocks_of(page):
    blocks = re.findall(r"^```(\w+)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)
    assert "text" in dict(blocks), "a guide shows what to expect"
    return blocks


@pytest.mark.parametrize(
    "page", [page for page in GUIDES if page not in (SAVED_FOLDERS, NEW_COLUMN)], ids=lambda page: page.stem
)
@pytest.mark.slow
def test_a_reader_can_follow(page, gcs, tmp_path):
    if "import torch" in page.read_text():
        pytest.importorskip("torch")
    gcs.server.buckets["acme-data"] = {}
    shutil.copytree(ROOT / "tests" / "fixtures" / "format-1", tmp_path / "old")
    follower = Follower(tmp_path)
    for language, block in blocks_of(page):
        follower.follow(language, block)


@contextmanager
def largest_size(folder):
    """Gives a list that ends up with the most bytes that were seen in a folder."""
    most, done = [0], threading.Event()

    def watch():
        while not done.wait(0.01):
            with suppress(FileNotFoundError):
                most[0] = max(most[0], sum(file.stat().st_size for file in folder.rglob("*")))

    (watcher := threading.Thread(target=watch)).start()
    try:
        yield most
    finally:
        done.set()
        watcher.join()


@pytest.mark.slow
def test_saved_folders_reach_the_hub_and_a_trainer_through_disks_smaller_than_they_are(gcs, hub, tmp_path):
    gcs.server.buckets["acme-data"] = {}
    follower = Follower(tmp_path)
    with largest_size(tmp_path / "work") as work, largest_size(tmp_path / "cache") as cache:
        for language, block in blocks_of(SAVED_FOLDERS):
            if "part-3" in block and language == "sh":
                gcs.server.requests.clear()
            follower.follow(language, block)

    shards = {path: file for path, file in hub.server.repos["acme/mels"].files().items() if path.endswith(".parquet")}
    stored = sum(len(file.data) for file in shards.values())
    assert 0 < work[0] < stored / 3 and 0 < cache[0] < stored / 3
    read_later = {unquote(one.target) for one in gcs.server.requests if one.route == "download"}
    assert {re.search(r"chunk_(\d+)/data", target)[1] for target in read_later} == {"12", "13"}
    uploads = [request.target for request in hub.server.requests if request.route == "upload"]
    assert {sum(file.sha256 in target for target in uploads) for file in shards.values()} == {1}


@pytest.mark.slow
def test_every_reader_finds_the_new_column_beside_the_old_values(place, folder, tmp_path):
    import duckdb

    (project := tmp_path / "project").mkdir()
    follower = Follower(project)
    for language, block in blocks_of(NEW_COLUMN):
        if "--dry-run" in block:
            before = shardmill.load(place.location).to_table().rename_columns({"spk": "speaker"})
        follower.follow(language, block.replace("{main: mels}", f"{{main: '{place.location}'}}"))

    table, copy = shardmill.load(place.location).to_table(), folder.another()
    assert table.slice(0, 600).select(before.column_names).equals(before)
    for path, data in place.files().items():  # for the readers that would need a network to open a bucket
        copy.put(path, data)
    by_datasets = load_dataset(place if isinstance(place, Repo) else copy)["train"].with_format("numpy")[:]
    by_duckdb = duckdb.sql(f"SELECT speaker, mel, loudness FROM '{copy.location}/data/train/*/*.parquet'").fetchall()
    assert by_duckdb == [tuple(row.values()) for row in table.to_pylist()]
    assert {name: values.tolist() for name, values in by_datasets.items()} == table.to_pydict()
