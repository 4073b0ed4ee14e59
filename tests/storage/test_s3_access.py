"""As whom, and for which region, requests to S3 are signed."""

import json
import re
import sys

import pytest

import shardmill
from shardmill.errors import ShardmillError, SpecError, StoreError, TransientError
from tests.support.projects import ids, opened
from tests.support.servers.base import Reply
from tests.support.servers.s3 import KEY, SECRET


def region_of(request):
    return re.search(r"Credential=[^/]+/\d+/([^/]*)/", request.headers["Authorization"])[1]


@pytest.fixture
def r2(s3, monkeypatch, tmp_path):
    """A server that takes only R2's regions, seen from a machine in Ireland that has never talked to it."""

    def refuse_other_regions(request):
        if (region := region_of(request)) not in ("auto", "us-east-1", "weur"):
            said = f"<Code>InvalidRegionName</Code><Message>The region name '{region}' is not valid.</Message>"
            return Reply(400, f"<Error>{said}</Error>".encode())
        return None

    s3.server.answer_instead = refuse_other_regions
    monkeypatch.setenv("AWS_DEFAULT_REGION", "eu-west-1")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "none"))
    return s3


@pytest.fixture
def config(monkeypatch, tmp_path):
    """The AWS configuration file, on a machine that has no other credentials."""
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(file := tmp_path / "config"))
    return file


def test_r2_refuses_the_machines_region_only_once(r2):
    shardmill.push({"id": [1]}, r2.location)
    assert ids(r2) == [1]
    first, *others = map(region_of, r2.server.requests)
    assert (first, set(others)) == ("eu-west-1", {"auto"})


def test_r2_is_recognised_by_a_first_request_whose_answer_has_no_body(r2):
    r2.put("a", b"123")
    assert opened(r2.location).storage.stat("a").size == 3


@pytest.mark.parametrize(
    ("own", "connections", "used"), [("auto", None, "auto"), ("weur", "us-west-2", "weur"), (None, "weur", "weur")]
)
def test_the_destinations_region_wins_over_the_connections_and_that_over_the_machines(
    r2, project, monkeypatch, own, connections, used
):
    monkeypatch.setenv("AIRFLOW_CONN_R2", json.dumps({"conn_type": "aws", "extra": {"region_name": connections}}))
    project.spec(destinations={"r2": {"url": r2.location, "connection": "r2", "region": own}}).run("p", [1])
    assert r2.globbed() == [1]
    assert set(map(region_of, r2.server.requests)) == {used}


def test_a_region_that_was_named_and_is_refused_says_what_to_name(r2, project):
    with pytest.raises(StoreError, match="'eu-west-2' is not valid. Set the destination's `region`.*`auto`"):
        project.spec(destinations={"r2": {"url": r2.location, "region": "eu-west-2"}}).run("p", [1])


def test_another_server_is_asked_in_the_machines_region(s3, monkeypatch):
    monkeypatch.setenv("AWS_DEFAULT_REGION", "fr-par")
    shardmill.push({"id": [1]}, s3.location)
    assert set(map(region_of, s3.server.requests)) == {"fr-par"}


def test_missing_credentials_are_left_to_airflows_retry_and_looked_for_again(s3, config, caplog):
    with pytest.raises(TransientError, match="found no AWS credentials"):
        shardmill.push({"id": [1]}, s3.location)
    assert "Trying again" not in caplog.text
    config.write_text(f"[default]\naws_access_key_id = {KEY}\naws_secret_access_key = {SECRET}\n")
    shardmill.push({"id": [2]}, s3.location)
    assert ids(s3) == [2]


def test_credentials_that_are_missed_once_do_not_fail_the_command(s3, config):
    keys = f"[default]\naws_access_key_id = {KEY}\naws_secret_access_key = {SECRET}\n"
    s3.server.before_next(".*", lambda: config.write_text(keys))
    shardmill.push({"id": [1]}, s3.location)
    assert ids(s3) == [1]
    assert ["Authorization" in request.headers for request in s3.server.requests[:2]] == [False, True]


@pytest.mark.parametrize(
    ("program", "message"),
    [
        (f"{sys.executable} -c 'exit(\"The vault is locked\")'", "credential_process failed: The vault is locked.$"),
        ("false", "credential_process failed: it gave no reason"),
        ("no-such-vault export", "profile default cannot be read: .*no-such-vault.*credential_process"),
        ("echo secret-words", "profile default cannot be read: .*prints JSON"),
    ],
)
def test_a_credential_process_that_fails_gives_its_reason_at_once(config, caplog, program, message):
    config.write_text(f"[default]\ncredential_process = {program}\n")
    with pytest.raises(ShardmillError, match=message) as failure:
        shardmill.load("s3://bucket/d")
    assert "secret-words" not in str(failure.value)
    assert "Trying again" not in caplog.text


@pytest.mark.parametrize("bucket", ["data--usw2-az1--x-s3", "data--usw2-az1--xa-s3"])
def test_a_directory_bucket_is_refused_as_an_input_too(folder, bucket):
    with pytest.raises(SpecError, match=f"{bucket} is a directory bucket"):
        shardmill.push(f"s3://{bucket}/*.csv", folder.location)


@pytest.mark.parametrize("form", ["json", "json with a port", "uri"])
def test_shardmills_own_type_of_connection_gives_the_key_and_the_endpoint(s3, project, monkeypatch, form):
    host, _, port = s3.server.url.rpartition(":")
    fields = {"conn_type": "shardmill_s3", "login": KEY, "password": SECRET}
    forms = {
        "json": json.dumps({**fields, "host": s3.server.url}),
        "json with a port": json.dumps({**fields, "host": host, "port": int(port)}),
        "uri": f"shardmill-s3://http://{KEY}:{SECRET}@127.0.0.1:{port}",
    }
    monkeypatch.setenv("AWS_ENDPOINT_URL", "http://127.0.0.1:9")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "somebody-else's")
    monkeypatch.setenv("AIRFLOW_CONN_WRITER", forms[form])
    project.spec(destinations={"to": {"url": s3.location, "connection": "writer"}}).run("p", [1])
    assert s3.globbed() == [1]
