import atexit
import importlib.util
import os
import runpy
import shutil
import sys
import tempfile
from contextlib import ExitStack
from functools import cache
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from tests.support.servers import QUIET_CLIENTS, GcsServer, HubServer, client_environment
from tests.support.servers.s3 import CLIENT_ENVIRONMENT, PROGRAMS, running_s3

# The clients read their settings when they are imported, so the servers start before any test module loads.
GCS, HUB = GcsServer(), HubServer()
REAL = {kind: os.environ.get(f"SHARDMILL_TEST_{kind.upper()}") for kind in ("gcs", "hub", "s3")}
GUARD = Path(__file__).with_name("support") / "loopback"
HOME = tempfile.mkdtemp(prefix="shardmill-tests-")
atexit.register(shutil.rmtree, HOME, ignore_errors=True)

if not any(REAL.values()):
    for name in [name for name in os.environ if name.startswith(("HF_", "GOOGLE_", "AWS_", "SHARDMILL_", "AIRFLOW"))]:
        del os.environ[name]
    os.environ |= {**client_environment(GCS, HUB), "HF_HOME": f"{HOME}/hf", "PYTHONPATH": str(GUARD)}
    os.environ |= {"SHARDMILL_RETRY_WAIT": "0.005", "CLOUDSDK_CONFIG": HOME}
    os.environ |= CLIENT_ENVIRONMENT
    runpy.run_path(str(GUARD / "sitecustomize.py"))
else:
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = QUIET_CLIENTS["HF_HUB_DISABLE_TELEMETRY"]

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    """With a real bucket or repo, only the suite that is written for them runs."""
    if any(REAL.values()):
        items[:] = [item for item in items if item.path.name == "test_stores.py"]


def pytest_terminal_summary(terminalreporter):
    if not importlib.util.find_spec("torch"):
        terminalreporter.write_line(
            "PyTorch is not installed, so the tests of `to_torch` and of torch tensors were skipped. "
            "To run them: .venv/bin/pip install torch torchdata"
        )


@pytest.fixture(autouse=True)
def _clean_slate(tmp_path, monkeypatch):
    GCS.reset()
    HUB.reset()
    monkeypatch.setenv("SHARDMILL_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("SHARDMILL_WORK", str(tmp_path / "work"))


@pytest.fixture
def folder(tmp_path):
    from tests.support.places import Folder

    return Folder(tmp_path / "dataset")


@pytest.fixture
def gcs():
    from tests.support.places import Bucket

    return Bucket(GCS)


@pytest.fixture
def no_emulator(monkeypatch):
    """GCS's client then looks for credentials, as it does for the real service, but still talks to the test server."""
    from shardmill.storage.gcs import _connect

    monkeypatch.setenv("API_ENDPOINT_OVERRIDE", GCS.url)
    monkeypatch.delenv("STORAGE_EMULATOR_HOST")
    _connect.cache_clear()
    yield
    _connect.cache_clear()


@pytest.fixture(scope="session")
def s3_server():
    """Gives the proxy before a real server, which is started when it is first asked for."""
    with ExitStack() as stack:
        yield cache(lambda program: stack.enter_context(running_s3(program)))


def _s3_bucket(server, monkeypatch):
    from tests.support.places import S3Bucket

    server.reset()
    monkeypatch.setenv("AWS_ENDPOINT_URL", server.url)
    # Nothing here is paused for minutes, so what a killed process has announced may lapse in seconds.
    monkeypatch.setattr("shardmill.repo.backends.timed_deleter.SECONDS_TO_LAPSE", 3)
    monkeypatch.setattr("shardmill.repo.backends.timed_deleter._SECONDS_BETWEEN_LOOKS", 0.1)
    return S3Bucket(server)


@pytest.fixture
def seaweedfs(s3_server, monkeypatch):
    return _s3_bucket(s3_server("seaweedfs"), monkeypatch)


@pytest.fixture
def minio(s3_server, monkeypatch):
    return _s3_bucket(s3_server("minio"), monkeypatch)


ON_S3 = [pytest.param(program, marks=pytest.mark.s3) for program in PROGRAMS]


@pytest.fixture(params=ON_S3)
def s3(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def hub():
    from tests.support.places import Repo

    return Repo(HUB)


@pytest.fixture
def xet(monkeypatch):
    """Uploads to the Hub go through hf_xet, as they do by default outside the tests."""
    monkeypatch.setenv("HF_HUB_DISABLE_XET", "0")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_XET", False)


@pytest.fixture(params=["lfs", "xet"])
def each_transfer(request):
    if request.param == "xet":
        request.getfixturevalue("xet")
    return request.param


def _slow(*kinds):
    return [pytest.param(kind, marks=pytest.mark.slow) for kind in kinds]


@pytest.fixture(params=["folder", *_slow("gcs", "hub"), *ON_S3])
def place(request):
    """`make test` tries logic on a folder. Each remote store has the contract in `storage/test_stores.py` there."""
    return request.getfixturevalue(request.param)


@pytest.fixture(params=["folder", *_slow("gcs"), *ON_S3])
def object_store(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(params=["gcs", "hub"])
def remote(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def project(tmp_path):
    from tests.support.projects import Project

    return Project(tmp_path / "project")


@pytest.fixture
def cli(monkeypatch, capfd):
    from tests.support.projects import Cli

    return Cli(monkeypatch, capfd)


_watches = []  # a hook cannot be removed, so there is one for all tests
sys.addaudithook(lambda event, arguments: event == "open" and [watch.append(arguments[0]) for watch in _watches])


@pytest.fixture
def opened_files():
    _watches.append(files := [])
    yield files
    _watches.clear()
