"""A user's side of things: a spec with its generator, and the command line."""

import json
import re
import shlex
import sys
from dataclasses import dataclass
from pathlib import Path

import yaml

import shardmill
from shardmill.cli import main
from shardmill.locations import Location
from shardmill.pipeline.local import plan_file
from shardmill.repo import destination_at
from shardmill.runtime.progress import log_progress
from shardmill.sources.user_code import _loaded
from shardmill.storage.connections import default_credentials

ROOT = Path(__file__).resolve().parents[2]

# Its rows come from .upstream.json, which a test can correct without touching the code, and it logs each call.
GUIDES = [ROOT / "CHANGELOG.md", ROOT / "docs" / "tutorial.md", *sorted((ROOT / "docs" / "guides").glob("*.md"))]


GENERATOR = """
import json, os, pathlib, signal, time

HERE = pathlib.Path(__file__).parent

def generate(chunk):
    upstream = json.loads((HERE / ".upstream.json").read_text())
    with open(HERE / "calls", "a") as calls:
        print(chunk.index, file=calls)
    rows = upstream["rows"][chunk.partition][chunk.index]
    yield rows if isinstance(rows, dict) else {"id": rows}
    if upstream.get("fail_at") == chunk.index:
        raise RuntimeError("the upstream service is down")
    if upstream.get("die_at") == chunk.index:
        time.sleep(1)  # for the uploads of earlier chunks
        os.kill(os.getpid(), signal.SIGKILL)
"""

# Each item is a file that holds one id.
ITEMS_GENERATOR = """
import json, pathlib

HERE = pathlib.Path(__file__).parent

def generate(chunk):
    with open(HERE / "calls", "a") as calls:
        print(chunk.index, file=calls)
    yield {"id": [int(item.read_bytes()) for item in chunk.items], "item": chunk.items}
    failing = json.loads((HERE / ".upstream.json").read_text()).get("fail_at_item")
    if failing in [pathlib.Path(item).stem for item in chunk.items]:
        raise RuntimeError("the upstream service is down")
"""


class Project:
    def __init__(self, folder):
        self.folder, self.path = folder, folder / "spec.yaml"
        self._upstream = {"rows": {}}
        folder.mkdir(parents=True)
        (folder / "rows.py").write_text(GENERATOR)

    def spec(self, *places, chunks=1, code=None, params=None, **keys):
        if code:
            (self.folder / "rows.py").write_text(code)
        source = {"python": "rows.py:generate", "chunks": chunks, "params": params or {}}
        destinations = {f"to{number}": place.location for number, place in enumerate(places)}
        self.path.write_text(yaml.safe_dump({"name": "test", "source": source, "destinations": destinations, **keys}))
        return self

    def items(self, *places, per_chunk=1, **keys):
        """A spec whose items are those of `files`."""
        source = {"python": "rows.py:generate", "items": "in/*.txt", "items_per_chunk": per_chunk}
        return self.spec(*places, code=ITEMS_GENERATOR, source=source, **keys)

    def files(self, **ids):
        """Write a file for each name, or remove it if its id is None."""
        (self.folder / "in").mkdir(exist_ok=True)
        for name, value in ids.items():
            file = self.folder / "in" / f"{name}.txt"
            file.unlink(missing_ok=True) if value is None else file.write_text(str(value))
        return self

    def upstream(self, partition=None, *chunks, **switches):
        """Set what the generator yields for each chunk of a partition: a list of ids, or a dict of columns."""
        rows = self._upstream["rows"] | (
            {partition: [c if isinstance(c, dict) else list(c) for c in chunks]} if partition else {}
        )
        self._upstream = {"rows": rows, **switches}
        (self.folder / ".upstream.json").write_text(json.dumps(self._upstream))
        return self

    def run(self, partition, *chunks, **options):
        if chunks:
            self.upstream(partition, *chunks)
        return shardmill.run(self.path, partition, **options)

    def planned(self, partition, owner=None, **options):
        """A run that has been planned, and has made nothing yet. With an owner, others can resume it."""
        return plan_file(self.path, partition, default_credentials, log_progress, owner, **options)

    def calls(self):
        """The chunks generated since this was last asked."""
        (log := self.folder / "calls").touch()
        calls = [int(line) for line in log.read_text().split()]
        log.unlink()
        return calls


def write(file, text):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(text)


def restart_python():
    """Leave generators as a new process finds them, with nothing imported."""
    _loaded.clear()


def opened(location):
    return destination_at(Location.parse(location))


def ids(place, split="train", column="id"):
    return shardmill.load(place.location, split).to_table([column])[column].to_pylist()


@dataclass
class Result:
    code: int
    out: str
    err: str


class Cli:
    """The real entry point, in this process. An exception that a user would see as a traceback fails the test."""

    def __init__(self, monkeypatch, capture):
        self._monkeypatch, self._capture = monkeypatch, capture

    def __call__(self, *arguments):
        self._capture.readouterr()
        self._monkeypatch.setattr(sys, "argv", ["shardmill", *map(str, arguments)])
        try:
            main()
        except SystemExit as end:
            return Result(end.code or 0, *self._capture.readouterr())
        raise AssertionError("the command did not exit")

    def json(self, *arguments):
        result = self(*arguments, "--json")
        assert result.code == 0, result.err
        return json.loads(result.out)

    def follow(self, message):
        """Run every command that a message advises, and return how many there were."""
        commands = re.findall(r"`shardmill ([^`]+)`", message)
        for command in commands:
            result = self(*shlex.split(command))
            assert result.code == 0, f"{command}: {result.err}"
        return len(commands)

    def error(self, *arguments):
        result = self(*arguments)
        assert result.code != 0, result.out
        return result.err
