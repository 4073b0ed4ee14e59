"""The tutorial and the guides do what they say, for someone who follows them in an empty folder."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.projects import GUIDES, ROOT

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
            self.output = self.run([sys.executable, "-c", block])
        elif language == "sh":
            self.output = "".join(map(self.type, block.splitlines()))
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


@pytest.mark.parametrize("page", GUIDES, ids=lambda page: page.stem)
@pytest.mark.slow
def test_a_reader_can_follow(page, gcs, tmp_path):
    if "import torch" in page.read_text():
        pytest.importorskip("torch")
    gcs.server.buckets["acme-data"] = {}
    shutil.copytree(ROOT / "tests" / "fixtures" / "format-1", tmp_path / "old")
    blocks = re.findall(r"^```(\w+)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)
    assert "text" in dict(blocks), "a guide shows what to expect"
    follower = Follower(tmp_path)
    for language, block in blocks:
        follower.follow(language, block)
