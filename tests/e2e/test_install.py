"""The package, installed into clean environments away from the checkout."""

import json
import os
import subprocess
import sys

import pytest

from tests.support.projects import ROOT

pytestmark = pytest.mark.e2e


def pip(environment, *arguments):
    """The one thing in the tests that may leave this machine, to reach the package index."""
    outside = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    subprocess.run(
        [sys.executable, "-m", "pip", "--python", environment / "bin/python", *arguments, "--quiet"],
        check=True,
        env=outside,
    )


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_it_works_without_extras_and_then_with_airflow(tmp_path, origin):
    environment = tmp_path / "venv"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", environment], check=True)
    address = "git+" + ROOT.as_uri().replace("://", "://localhost")  # older pips insist on a host
    if origin == "wheel":
        pip(environment, "wheel", "--no-deps", "--wheel-dir", tmp_path, ROOT)
        address = next(tmp_path.glob("*.whl")).as_uri()

    def run(program, *arguments):
        variables = {**os.environ, "AIRFLOW_HOME": str(tmp_path / "project")}
        result = subprocess.run(
            [environment / "bin" / program, *arguments], cwd=tmp_path, env=variables, capture_output=True, text=True
        )
        assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]
        return result.stdout

    pip(environment, "install", f"shardmill @ {address}", "--constraint", ROOT / "requirements.txt")
    (tmp_path / "rows.csv").write_text("id;text\n1;a\n2;b\n")
    run("shardmill", "push", "rows.csv", "--to", "out")
    run("shardmill", "verify", "out", "--deep")
    run("shardmill", "report", "out", "-o", "report.html")
    assert run("python", "-c", "import shardmill; print(shardmill.load('out').to_pandas().text.sum())") == "ab\n"
    assert not list(environment.glob("lib/*/site-packages/airflow"))
    if origin == "git":  # pip builds the same wheel from it
        return

    pip(environment, "install", f"shardmill[airflow] @ {address}", "--constraint", ROOT / "requirements.txt")
    run("shardmill", "init", "project")
    run("airflow", "db", "migrate")
    run("airflow", "dags", "test", "example", "2026-01-05")
    assert json.loads(run("shardmill", "inspect", "project/.state/output/example", "--json"))["partitions"] == {
        "2026-01-05": 2000
    }
    assert "huggingface" in run("airflow", "providers", "hooks", "--output", "plain")
