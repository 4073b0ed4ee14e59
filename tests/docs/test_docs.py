"""The examples in the manual work, and its references are whole."""

import importlib.util
import json
import re
import shlex
import subprocess
import sys
import tomllib

import pytest
import yaml
from packaging.utils import canonicalize_name
from packaging.version import Version

from shardmill.cli import app
from shardmill.spec import keys, load_spec
from tests.support.projects import GUIDES, ROOT
from tests.support.tokenizer import TOKENIZER

PAGES = {path.name: path for path in [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").rglob("*.md"))]}
REFERENCE = [name for name, path in PAGES.items() if path not in GUIDES]


def blocks(language, *pages):
    texts = (PAGES[page].read_text() for page in pages or REFERENCE)
    return [
        block for text in texts for block in re.findall(rf"^```{language}\n(.*?)^```", text, re.DOTALL | re.MULTILINE)
    ]


@pytest.mark.slow
def test_the_examples_run_in_the_order_of_the_manual(cli, gcs, tmp_path, monkeypatch):
    gcs.server.buckets["acme-data"] = {}
    monkeypatch.chdir(tmp_path)
    files = {"walks.yaml": blocks("yaml", "spec.md")[0], "walks.py": blocks("python", "spec.md")[0]}
    for name, text in {**files, "notes.txt": "Some words.", "tokenizer.json": json.dumps(TOKENIZER)}.items():
        (tmp_path / name).write_text(text)
    for line in "".join(blocks("sh")).splitlines():
        result = cli(*shlex.split(line)[1:])
        assert result.code == 0, f"{line}: {result.err}"

    absent = [package for package in ("torch", "torchdata") if not importlib.util.find_spec(package)]
    code = [block for block in blocks("python") if not any(package in block for package in absent)]
    script = "\n".join(["import datasets; datasets.config.USE_PARQUET_EXPORT = False", *code])
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 0 and len(code) >= 6, result.stderr[-3000:]


@pytest.mark.parametrize("text", blocks("yaml"), ids=lambda text: yaml.safe_load(text)["name"])
def test_every_spec_shown_is_valid(text, tmp_path):
    (tmp_path / "spec.yaml").write_text(text)
    assert load_spec(tmp_path / "spec.yaml").destinations


def test_every_key_and_command_is_described():
    manual = "".join(page.read_text() for page in PAGES.values())
    sections = [kind for kind in vars(keys).values() if isinstance(kind, type) and issubclass(kind, keys.Section)]
    names = {name for section in sections for name in section.model_fields}
    names |= {command.callback.__name__ for command in app.registered_commands}
    assert [name for name in names if not re.search(rf"`(source\.)?{name}[` ]", manual)] == []


def test_the_lowest_versions_that_are_declared_are_those_that_are_tested():
    pins = [line.split("==") for line in (ROOT / "requirements-lowest.txt").read_text().splitlines()[1:]]
    tested = {name: Version(version) for name, version in pins}
    for declared in tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]:
        name, floor = re.match(r"([\w-]+)>=([\d.]+)", declared).groups()
        assert tested[canonicalize_name(name)] == Version(floor), name


@pytest.mark.parametrize("name", PAGES)
def test_links_lead_somewhere(name):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", PAGES[name].read_text()):
        file = PAGES[name].parent / (target or name)
        assert file.exists(), target
        headings = re.findall(r"^#+ (.*)", file.read_text(), re.MULTILINE) if anchor else []
        anchors = [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
        assert not anchor or anchor in anchors, anchor
