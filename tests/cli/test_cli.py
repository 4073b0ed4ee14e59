"""The command line: plain errors, progress, early refusals, and the project that `init` writes."""

import os
import pty
import subprocess
import sys
import tomllib
import wave

import numpy as np
import pytest

import shardmill
from tests.support.projects import ROOT, ids

EXAMPLES = ROOT / "include" / "specs"


def test_help_imports_nothing_heavy():
    lines = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "shardmill", "--help"], capture_output=True, text=True
    )
    assert "push" in lines.stdout
    assert not {"numpy", "pyarrow", "pydantic", "huggingface_hub"} & {
        line.split("|")[-1].strip() for line in lines.stderr.splitlines()
    }


def test_version_prints_the_packages():
    printed = subprocess.check_output([sys.executable, "-m", "shardmill", "--version"], text=True)
    assert printed.split() == ["shardmill", tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]]


@pytest.mark.slow
def test_a_terminal_shows_progress_and_a_pipe_only_the_result(project, folder):
    project.spec(
        folder, code="import time\ndef generate(chunk):\n    time.sleep(0.4)\n    yield {'id': [chunk.index]}", chunks=2
    )
    command, (ours, theirs) = (
        [sys.executable, "-m", "shardmill", "run", project.path, "--partition", "p"],
        pty.openpty(),
    )
    shown = subprocess.run(
        command, stdout=subprocess.PIPE, stderr=theirs, text=True, env={**os.environ, "TERM": "xterm"}
    )
    assert shown.stdout.startswith("Published partition p, 2 rows") and b"1 of 2 chunks done" in os.read(ours, 100_000)
    assert subprocess.run(command, capture_output=True).stderr == b""


@pytest.mark.parametrize(
    ("setup", "message"),
    [
        (lambda gcs, hub, patch: gcs.server.buckets.clear(), "the bucket bucket does not exist"),
        (lambda gcs, hub, patch: setattr(gcs.server, "read_only", True), "403 Caller does not have"),
        (lambda gcs, hub, patch: setattr(gcs.server, "anonymous", None), "no usable Google credentials"),
        (lambda gcs, hub, patch: patch.delenv("HF_TOKEN"), "Set HF_TOKEN"),
        (lambda gcs, hub, patch: patch.setenv("HF_TOKEN", "hf_wrongToken"), "401 Invalid credentials"),
        (lambda gcs, hub, patch: patch.setenv("HF_TOKEN", hub.server.READ_TOKEN), "403"),
    ],
)
def test_missing_access_is_found_before_any_work(cli, project, gcs, hub, no_emulator, monkeypatch, setup, message):
    project.spec(gcs, hub).upstream("p", [1])
    setup(gcs, hub, monkeypatch)
    error = cli.error("run", project.path, "--partition", "p")
    assert message in error and "hf_" not in error and error.count("\n") == 1
    assert project.calls() == []


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("def generate(:", "raised SyntaxError: invalid syntax (rows.py, line 1)"),
        ("import nothing_like_it", "raised ModuleNotFoundError"),
        ("x = 1", "has no function named generate"),
        ("def generate(chunk): pass", "returned None"),
        ("def generate(chunk): yield 5", "chunk 0, row 0: expected a dict of columns"),
        ("def generate(chunk):\n    yield 1 / 0", "raised ZeroDivisionError: division by zero"),
    ],
)
def test_a_broken_generator_is_one_plain_message(cli, project, folder, code, message):
    assert message in cli.error("run", project.spec(folder, code=code).path)


def test_a_folder_beside_the_generator_may_be_named_like_a_package(project, folder):
    (project.folder / "numpy").mkdir()
    assert (
        project.spec(folder, code="import numpy\ndef generate(chunk): yield {'id': numpy.arange(3)}").run("p").rows == 3
    )


def test_params_seeds_and_a_generator_in_a_package(cli, project, folder, monkeypatch):
    (project.folder / "a_package_of_rows").mkdir()
    code = "def make(chunk): return {'id': [chunk.seed], 'n': [chunk.params['n']], 's': [chunk.params['s']]}"
    (project.folder / "a_package_of_rows" / "module.py").write_text(code)
    monkeypatch.syspath_prepend(project.folder)
    source = {"python": "a_package_of_rows.module:make", "chunks": 2, "params": {"n": 1, "s": "x"}, "seed": "none"}
    project.spec(folder, source=source)
    for partition in "ab":
        cli.json("run", project.path, "--partition", partition, "--param", "n=5", "--param", "s=007")
    assert ids(folder) == [246790358, 2901226119, 2828340997, 1187809462]  # released seeds never change
    assert (set(ids(folder, column="n")), set(ids(folder, column="s"))) == ({5}, {"007"})


def test_the_spectrogram_example_reads_a_folder_of_recordings(cli, folder, tmp_path, monkeypatch):
    (tmp_path / "wavs").mkdir()
    for name, seconds in {"long.WAV": 3, "short.wav": 1}.items():
        with wave.open(str(tmp_path / "wavs" / name), "wb") as sound:
            sound.setparams((1, 2, 8000, 0, "NONE", ""))
            noise = np.random.default_rng(0).normal(0, 100, 8000 * seconds)
            sound.writeframes(
                (9000 * np.sin(2 * np.pi * 1000 * np.arange(8000 * seconds) / 8000) + noise).astype("<i2").tobytes()
            )
    for name, value in {"WAVS": tmp_path / "wavs", "GCS": folder.root, "HUB": tmp_path / "hub"}.items():
        monkeypatch.setenv(f"SPECTROGRAMS_{name}", str(value))
    cli.json("run", EXAMPLES / "spectrograms.yaml", "--partition", "v1")
    batch = next(shardmill.load(folder.location).batches(9))
    assert batch["source"].tolist() == ["long.WAV"] * 2
    assert abs(batch["features"].mean(axis=(0, 1)).argmax() - 29) <= 1  # 1 kHz is 1,000 of the 2,146 mels up to 4 kHz


def test_init_writes_this_projects_own_files_and_overwrites_nothing(cli, tmp_path):
    files = cli.json("init", tmp_path / "new")["files"]
    shared = [name for name in files if "example" not in name and name != ".gitignore"]
    assert len(shared) == 4 and all(
        (tmp_path / "new" / name).read_text() == (ROOT / name).read_text() for name in shared
    )
    assert cli.json("run", tmp_path / "new/include/specs/example.yaml")["rows"] == 2000
    assert "already has airflow.cfg" in cli.error("init", tmp_path / "new")


def test_show_prints_rows_with_tensors_and_media_summarised(cli, folder):
    rows = {
        "id": [1, 2, 3],
        "x": np.arange(3 * 40, dtype="f4").reshape(3, 5, 8),
        "image": [{"bytes": b"x" * 2000, "path": "a.png"}] * 3,
        "text": ["\x1b[2J" + "é" * 300, None, ""],
        "at": np.array(["2026-01-05T01:02:03.000000004"] * 3, "M8[ns]"),
        "score": [float("nan"), 0.5, 1.0],
        "tags": [list("abcdefghij"), [], None],
    }
    shardmill.push(rows, folder.location)
    first, second = cli.json("show", folder.location, "--rows", 2)["rows"]
    assert (first["x"], first["image"]) == ("<float32[5, 8] from 0 to 39>", {"bytes": "<2 kB>", "path": "a.png"})
    assert (first["at"], first["score"], first["tags"][-1]) == ("2026-01-05 01:02:03.000000004", "nan", "… (10 items)")
    assert (second["text"], second["score"], second["tags"]) == (None, 0.5, [])
    printed = cli("show", folder.location).out
    assert "Row 2" in printed and "(304 characters)" in printed and "\x1b" not in printed
