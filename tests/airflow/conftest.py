"""One Airflow for all the tests of the DAGs, with its connections and a small generator."""

import json

import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from tests.conftest import GCS, HUB
from tests.support.airflow_home import Driver, Home
from tests.support.servers import s3
from tests.support.servers.hub_limits import Limits

KEY = rsa.generate_private_key(65537, 2048).private_bytes(
    serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
)
ACCOUNT = {"client_email": "writer@example.invalid", "private_key": KEY.decode(), "token_uri": f"{GCS.url}/token"}
CONNECTIONS = {
    "AIRFLOW_CONN_HUB": {"conn_type": "huggingface", "password": HUB.WRITE_TOKEN},
    "AIRFLOW_CONN_GCP": {
        "conn_type": "google_cloud_platform",
        "extra": {"project": "p", "keyfile_dict": json.dumps(ACCOUNT)},
    },
    "AIRFLOW_CONN_AWS": {"conn_type": "aws", "login": s3.KEY, "password": s3.SECRET},
    "AIRFLOW_CONN_OWN_TYPE": {"conn_type": "shardmill_gcs", "login": "p", "password": json.dumps(ACCOUNT)},
    "AIRFLOW_CONN_BORROWED": {
        "conn_type": "google_cloud_platform",
        "extra": {"impersonation_chain": "other@example.invalid"},
    },
}
FORGET_PUBLISHES = """
from airflow.models import Variable
from airflow.utils.session import create_session
with create_session() as session:
    result = session.query(Variable).delete()
"""
COUNTER = """
def generate(chunk):
    yield {"id": [chunk.index], "word": [chunk.params["word"]]}
"""


@pytest.fixture(scope="package")
def _airflow(tmp_path_factory):
    connections = {name: json.dumps(value) for name, value in CONNECTIONS.items()}
    home = Home(tmp_path_factory.mktemp("airflow"), HF_TOKEN=HUB.READ_TOKEN, SECRET="s3cr3t-value", **connections)
    home.environment["AWS_SECRET_ACCESS_KEY"] = "not-the-connection's"
    home.environment["HF_HUB_DISABLE_XET"] = "0"
    del home.environment["HF_HUB_DISABLE_PROGRESS_BARS"]
    (home.specs / "counter.py").write_text(COUNTER)
    yield home, (driver := Driver(home))
    driver.close()


@pytest.fixture
def home(_airflow, monkeypatch):
    monkeypatch.setenv("SECRET", _airflow[0].environment["SECRET"])  # for a test that loads a spec itself
    for spec in _airflow[0].specs.glob("*.yaml"):
        spec.unlink()
    return _airflow[0]


@pytest.fixture
def airflow(_airflow):
    HUB.limits = Limits.documented()
    _airflow[1](FORGET_PUBLISHES)
    return _airflow[1]


def counter(home, place, name, chunks=1, **keys):
    source = {"python": "counter.py:generate", "chunks": chunks, "params": {"word": "${SECRET}"}}
    return home.spec(
        **{"name": name, "mode": "streaming", "source": source, "destinations": {"to": place.location}, **keys}
    )
