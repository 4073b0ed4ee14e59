"""GCS as it is in production: credentials, who pays, uploads in pieces, and objects that the store has packed."""

import gzip
import json

import numpy as np
import pytest
from google.auth import exceptions as auth_errors
from google.oauth2 import credentials

import shardmill
from shardmill.errors import StoreError
from tests.support.places import Folder, parquet_bytes
from tests.support.projects import ids
from tests.support.servers.base import DROP
from tests.support.tokenizer import TOKENIZER


def test_a_public_bucket_is_read_without_credentials(gcs, no_emulator):
    shardmill.push({"id": [1]}, gcs.location)
    gcs.server.anonymous = "read"
    assert ids(gcs) == [1]
    with pytest.raises(StoreError, match="no usable Google credentials .Your default.*GOOGLE_APPLICATION_CREDENTIALS"):
        shardmill.push({"id": [2]}, gcs.location)
    gcs.server.anonymous = None
    with pytest.raises(StoreError, match="no usable Google credentials"):
        ids(gcs)


def test_credentials_that_were_not_found_are_looked_for_again_after_a_refusal(gcs, no_emulator, monkeypatch):
    gcs.server.anonymous = None
    with pytest.raises(StoreError, match="no usable Google credentials"):
        shardmill.push({"id": [1]}, gcs.location)
    monkeypatch.setattr("google.auth.default", lambda **_: (credentials.Credentials("ya29.issued"), "project"))
    shardmill.push({"id": [2]}, gcs.location)
    assert gcs.globbed() == [2]


def test_a_token_that_could_not_be_fetched_is_asked_for_again(gcs, no_emulator, monkeypatch):
    failures = [auth_errors.TransportError("the metadata server did not answer")]

    class MachineIdentity(credentials.Credentials):
        """Fails as the library's credentials for a virtual machine do. Those would ask a host that is not ours."""

        def refresh(self, request):
            if failures:
                raise auth_errors.RefreshError(failures[0]) from failures.pop()
            self.token = "ya29.issued"

    monkeypatch.setattr("google.auth.default", lambda **_: (MachineIdentity(None), "project"))
    gcs.server.anonymous = None
    shardmill.push({"id": [1]}, gcs.location)
    assert not failures and gcs.globbed() == [1]


def test_a_requester_pays_bucket_needs_a_project_and_says_so(project, gcs, monkeypatch):
    gcs.server.requester_pays = True
    project.spec(destinations={"to": {"url": gcs.location, "billing_project": "payer"}}).run("a", [1])
    with pytest.raises(StoreError, match="requester pays.*SHARDMILL_BILLING_PROJECT"):
        ids(gcs)
    monkeypatch.setenv("SHARDMILL_BILLING_PROJECT", "reader")
    assert ids(gcs) == [1] and gcs.server.requests[-1].query["userProject"] == "reader"


@pytest.mark.parametrize(
    ("status", "piece", "after_applying", "starts"),
    [(503, 1, False, 1), (DROP, 1, True, 1), (DROP, 2, True, 1), (410, 1, False, 2), (404, 1, False, 2)],
)
@pytest.mark.slow
def test_an_upload_resumes_at_the_piece_that_failed_unless_it_is_lost(gcs, status, piece, after_applying, starts):
    noise = np.random.default_rng(0).integers(2**63, size=4_500_000)  # three pieces
    gcs.server.fail_next("upload_piece", status, after_applying, skip=piece)
    shardmill.push({"id": noise}, gcs.location, effort="fast")
    assert sum("uploadType=resumable" in request.target for request in gcs.server.requests) == starts
    assert sum(request.route == "upload_piece" for request in gcs.server.requests) == 3 + starts
    assert np.array_equal(shardmill.load(gcs.location).to_table()["id"], noise)


@pytest.mark.parametrize("name", ["a.csv", "a.csv.gz", "a.jsonl", "a.txt", "a.parquet"])
def test_an_input_with_a_content_encoding_reads_as_its_content(gcs, folder, name):
    rows = {"text": ["one", "two"]}
    contents = {"csv": b"text\none\ntwo\n", "jsonl": b'{"text": "one"}\n{"text": "two"}\n', "txt": b"one\ntwo\n"}
    content = contents.get(name.split(".")[1]) or parquet_bytes(rows)
    gcs.server.put("bucket", f"in/{name}", gzip.compress(content), encoding="gzip")
    gcs.server.put("bucket", "in/README.md", gzip.compress(b"---\nlicense: mit\n---\n"), encoding="gzip")
    shardmill.push("gs://bucket/in", folder.location)
    assert ids(folder, column="text") == rows["text"]


def test_an_item_with_a_content_encoding_reads_as_its_content(project, gcs, folder):
    gcs.server.put("bucket", "in/a.txt", gzip.compress(b"17"), encoding="gzip")
    code = "def generate(chunk): yield {'id': [int(item.read_bytes()) for item in chunk.items]}"
    project.spec(folder, code=code, source={"python": "rows.py:generate", "items": "gs://bucket/in/*.txt"}).run("a")
    assert ids(folder) == [17]


def test_parquet_with_a_content_encoding_is_not_loaded_in_place(gcs):
    gcs.server.put("bucket", "in/a.parquet", gzip.compress(parquet_bytes({"id": [1]})), encoding="gzip")
    with pytest.raises(StoreError, match="Content-Encoding: gzip.*`push` it"):
        shardmill.load("gs://bucket/in")


def test_every_command_that_is_given_a_spec_names_its_billing_project(project, gcs, cli, tmp_path):
    gcs.server.requester_pays = True
    project.spec(destinations={"to": {"url": gcs.location, "billing_project": "payer"}})
    project.run("a", {"id": [1, 2], "text": ["one", "two words"]})
    batches = shardmill.load(project.path).batches(1)
    assert next(iter(batches))["id"].tolist() == [1]
    state = batches.state_dict()
    project.run("b", {"id": [3], "text": ["three"]})

    assert shardmill.load(project.path).to_table()["id"].to_pylist() == [1, 2, 3]
    resumed = shardmill.load(project.path).batches(1)
    resumed.load_state_dict(state)  # which opens the earlier snapshot
    assert [batch["id"].tolist() for batch in resumed] == [[2]]
    facts = cli.json("inspect", project.path)
    assert (facts["location"], facts["rows"]) == (gcs.location, 3)
    (tokenizer := tmp_path / "tokenizer.json").write_text(json.dumps(TOKENIZER))
    counted = shardmill.Repository(project.path).tokens(str(tokenizer), exact=True)
    assert (counted.location, counted.tokens) == (gcs.location, 4)
    commands = [
        *(["show"], ["status"], ["verify", "--deep"], ["log"], ["diff", state["snapshot"]], ["tag", "v1"], ["gc"]),
        *(["pull", tmp_path / "pulled"], ["sync", tmp_path / "synced"], ["report", "-o", tmp_path / "report.html"]),
        *(["drop", "--partition", "b"], ["restore", "--snapshot", "v1"]),
    ]
    for command, *arguments in commands:
        result = cli(command, project.path, *arguments)
        assert result.code == 0, (command, result.err)
    assert ids(Folder(tmp_path / "pulled")) == ids(Folder(tmp_path / "synced")) == [1, 2, 3]
    assert {request.query.get("userProject") for request in gcs.server.requests} == {"payer"}


def test_plain_parquet_at_a_specs_destination_is_read_with_its_billing_project(project, gcs):
    gcs.put("a.parquet", parquet_bytes({"id": [1, 2]}))
    gcs.server.requester_pays = True
    project.spec(destinations={"to": {"url": gcs.location, "billing_project": "payer"}})
    assert shardmill.load(project.path).to_table()["id"].to_pylist() == [1, 2]
    assert shardmill.Repository(project.path).inspect().location == gcs.location
