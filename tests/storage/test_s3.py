"""What is particular to S3, on real servers. The tests that take `place`, `object_store` or `store` run there too."""

import gzip
import json
import os
import re
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from uuid import uuid4

import numpy as np
import polars as pl
import pytest

import shardmill
from shardmill import Repository, ShardmillError
from shardmill.repo.backends import timed_deleter
from tests.support.places import S3Bucket, parquet_bytes
from tests.support.projects import ROOT, ids, opened
from tests.support.servers.base import DROP, Reply
from tests.support.servers.s3 import KEY, SECRET

NOWHERE = "http://127.0.0.1:9"


def is_sound(place, rows):
    return ids(place) == place.globbed() == rows and Repository(place.location).verify(deep=True).ok


def under(place, folder):
    return [path for path in place.files() if path.startswith(f"_shardmill/{folder}/")]


def replace(place, row):
    return shardmill.push({"id": [row]}, place.location, "p", replace=True)


def requests_to(place, route, matching=""):
    return [one for one in place.server.requests if one.route == route and re.search(matching, one.target)]


def test_only_its_storage_scheme_and_connection_name_s3():
    sources = [path for folder in ("include", "plugins", "dags") for path in (ROOT / folder).rglob("*.py")]
    naming = {path.name for path in sources if re.search(r"(?i)\b(s3|aws|boto3)\b", path.read_text())}
    assert naming == {"s3.py", "s3_client.py", "locations.py", "connections.py", "provider.py", "hooks.py"}


def test_without_boto3_the_extra_is_named():
    program = "import sys; sys.modules['boto3'] = None; from shardmill.cli import main; main()"
    result = subprocess.run([sys.executable, "-c", program, "inspect", "s3://bucket/d"], capture_output=True, text=True)
    assert result.returncode and "shardmill[s3]" in result.stderr and "Traceback" not in result.stderr


@pytest.mark.parametrize(
    ("destination", "keys", "message"),
    [
        ({"url": "s3://b/d"}, {"shard_size": "6GB"}, "shard_size: s3://b/d takes shards of up to 5GB, found 6GB"),
        ({"url": "s3://b/d", "endpoint": ""}, {}, "endpoint: found ''; expected a server's URL"),
        ({"url": "s3://b/d", "endpoint": "127.0.0.1:9000"}, {}, "expected a server's URL"),
        ({"url": "s3://b/d", "endpoint": f"{NOWHERE}/b"}, {}, "without the bucket"),
        ({"url": "gs://b/d", "endpoint": NOWHERE}, {}, "gs://bucket/prefix has none"),
        ({"url": "gs://b/d", "region": "auto"}, {}, "region: gs://bucket/prefix has none"),
        ({"url": "s3://b/d", "region": ""}, {}, "region: found ''; expected a region's name"),
        ({"url": "s3://b--usw2-az1--x-s3/d"}, {}, "b--usw2-az1--x-s3 is a directory bucket.*general purpose"),
    ],
)
def test_a_spec_that_cannot_work_is_refused_before_any_request(project, destination, keys, message):
    with pytest.raises(ShardmillError, match=message):
        project.spec(destinations={"to": destination}, **keys).run("p", [1])


@pytest.mark.parametrize(
    ("connection", "message"),
    [
        ({"conn_type": "aws", "extra": {"role_arn": "arn:aws:iam::1:role/r"}}, "sets role_arn, which shardmill does"),
        ({"conn_type": "aws", "extra": {"service_config": {"s3": {"endpoint_url": NOWHERE}}}}, "sets service_config"),
        ({"conn_type": "aws", "extra": {"verify": False}}, "sets verify"),
        ({"conn_type": "aws", "host": "127.0.0.1"}, "sets host.*as endpoint_url"),
        ({"conn_type": "shardmill_s3", "extra": {"role_arn": "arn:aws:iam::1:role/r"}}, "sets role_arn"),
        ({"conn_type": "aws", "login": KEY}, "only half of a key"),
        ({"conn_type": "aws", "extra": {"profile_name": "nobody"}}, "nobody.* could not be found"),
        ({"conn_type": "huggingface", "password": "hf_x"}, "is for another kind of store than s3://b/d"),
    ],
)
def test_a_connection_that_would_write_as_somebody_else_is_refused(project, monkeypatch, connection, message):
    monkeypatch.setenv("AIRFLOW_CONN_WRITER", json.dumps(connection))
    project.spec(destinations={"to": {"url": "s3://b/d", "connection": "writer", "endpoint": NOWHERE}})
    with pytest.raises(ShardmillError, match=message):
        project.run("p", [1])


def test_a_shard_that_is_too_large_is_refused_before_a_sync_copies_anything(s3, folder, monkeypatch):
    shardmill.push({"id": [1]}, folder.location)
    monkeypatch.setattr("shardmill.repo.replication._OVERSHOOT", 1e-8)
    with pytest.raises(ShardmillError, match="takes shards of up to 5 GB, and data/.* Nothing was copied"):
        Repository(folder.location).sync(s3.location)
    assert s3.files() == {}


def test_the_layout_is_that_of_a_folder_and_polars_reads_the_bucket(s3, folder):
    rows = {"id": np.arange(3000), "noise": np.random.default_rng(0).random(3000)}
    shardmill.push(rows, [s3.location, folder.location], "p", shard_size=8000)
    assert s3.shards() == folder.shards() and len(s3.shards()) > 2 and not under(s3, "held") + under(s3, "condemned")
    options = {"aws_access_key_id": KEY, "aws_secret_access_key": SECRET, "aws_region": "us-east-1"}
    options |= {"aws_endpoint_url": s3.server.upstream, "aws_allow_http": "true"}
    pattern = f"{s3.location}/data/train/*/*.parquet"
    found = pl.read_parquet(pattern, storage_options=options, credential_provider=None)
    assert found.to_dict(as_series=False) == {name: values.tolist() for name, values in rows.items()}


def test_files_are_pushed_loaded_inspected_and_pulled_from_a_bucket(s3, folder, cli, tmp_path):
    s3.put("in/a b+c%20é.csv", b"id\n1\n2\n")
    s3.put("in/b.csv", b"id\n3\n")
    s3.put("in/made by a console/", b"")
    cli.json("push", f"{s3.location}/in", "--to", folder.location)
    assert ids(folder) == [1, 2, 3] and len(requests_to(s3, "download")) == 2
    s3.put("plain/train-0.parquet", parquet_bytes({"id": [4, 5]}))
    assert shardmill.load(f"{s3.location}/plain/*.parquet").to_table()["id"].to_pylist() == [4, 5]
    assert cli.json("inspect", f"{s3.location}/plain")["splits"]["train"] == 2
    cli.json("pull", f"{s3.location}/plain", tmp_path / "copy")
    assert shardmill.load(tmp_path / "copy").to_table()["id"].to_pylist() == [4, 5]


@pytest.mark.parametrize("name", ["a.csv", "a.csv.gz"])
def test_an_input_with_a_content_encoding_reads_as_its_content(s3, folder, cli, name):
    s3.put(name, gzip.compress(b"id\n1\n2\n"), ContentEncoding="gzip")
    cli.json("push", s3.location, "--to", folder.location)
    assert ids(folder) == [1, 2]


def test_an_item_with_a_content_encoding_reads_as_its_content(s3, project, folder):
    s3.put("a.txt", gzip.compress(b"7"), ContentEncoding="gzip")
    code = "def generate(chunk): yield {'id': [int(item.read_bytes()) for item in chunk.items]}"
    project.spec(folder, code=code, source={"python": "rows.py:generate", "items": f"{s3.location}/*.txt"}).run("p")
    assert ids(folder) == [7]


def test_a_listing_of_several_pages_is_whole(s3):
    names = [f"in/{number:04d}" for number in range(1003)]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda name: s3.put(name, b""), names))
    assert [entry.path for entry in opened(s3.location).storage.entries("in")] == names


def test_a_plain_file_that_is_replaced_during_a_pull_is_not_kept(s3, cli, tmp_path):
    s3.put("a.parquet", parquet_bytes({"id": [1]}))
    s3.server.before_next("download", lambda: s3.put("a.parquet", parquet_bytes({"id": [2]})), matching="a.parquet")
    assert "Pull again" in cli.error("pull", s3.location, tmp_path / "copy")
    cli.json("pull", s3.location, tmp_path / "copy")
    assert shardmill.load(tmp_path / "copy").to_table()["id"].to_pylist() == [2]


@pytest.mark.parametrize("listed", [False, True])
def test_an_incremental_run_sees_an_item_change_and_not_the_same_bytes_again(s3, project, folder, listed):
    items = [f"{s3.location}/{name}.txt" for name in "ab"] if listed else f"{s3.location}/*.txt"
    code = "def generate(chunk): yield {'id': [int(item.read_bytes()) for item in chunk.items]}"
    source = {"python": "rows.py:generate", "items": items, "items_per_chunk": 1}
    project.spec(folder, code=code, source=source, incremental=True)
    for second, kept in ((b"2", 0), (b"7", 1)):
        s3.put("a.txt", b"1")
        s3.put("b.txt", second)
        assert project.run("all").reused_chunks == kept
        assert ids(folder) == [1, int(second)]


def test_a_public_bucket_is_read_without_credentials_and_a_private_one_says_what_is_missing(s3, monkeypatch):
    public = S3Bucket(s3.server, "public")
    grant = {"Effect": "Allow", "Principal": "*", "Action": ["s3:GetObject", "s3:ListBucket"]}
    grant["Resource"] = ["arn:aws:s3:::public", "arn:aws:s3:::public/*"]
    policy = json.dumps({"Version": "2012-10-17", "Statement": [grant]})
    s3.server.client.put_bucket_policy(Bucket="public", Policy=policy)
    shardmill.push({"id": [1]}, [public.location, s3.location])
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    assert ids(public) == [1]
    with pytest.raises(ShardmillError, match="403 .*found no AWS credentials. Set AWS_PROFILE"):
        ids(s3)


def test_a_wrong_key_is_named_and_not_shown(s3, cli, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "mistyped-secret")
    error = cli.error("inspect", s3.location)
    assert "403" in error and "s3:GetObject" in error and "mistyped-secret" not in error


def test_a_missing_bucket_is_named_and_not_created(s3):
    with pytest.raises(ShardmillError, match="the bucket no-such-bucket does not exist. Create it first"):
        shardmill.push({"id": [1]}, "s3://no-such-bucket/d")
    assert "no-such-bucket" not in [one["Name"] for one in s3.server.client.list_buckets()["Buckets"]]


def test_every_command_that_is_given_a_spec_uses_its_endpoint(s3, project, cli, monkeypatch, tmp_path):
    monkeypatch.setenv("AWS_ENDPOINT_URL", NOWHERE)
    monkeypatch.setenv("R2_ENDPOINT", s3.server.url)
    project.spec(destinations={"r2": {"url": s3.location, "endpoint": "${R2_ENDPOINT}"}}).run("p", [1, 2])
    for command in ("verify", "inspect", "log", "gc", "show"):
        cli.json(command, project.path)
    cli.json("pull", project.path, tmp_path / "copy")
    assert shardmill.load(project.path).to_table()["id"].to_pylist() == [1, 2]
    derived = {"name": "copy", "source": {"dataset": "spec.yaml"}, "destinations": {"to": str(tmp_path / "derived")}}
    (project.folder / "copy.yaml").write_text(json.dumps(derived))
    shardmill.run(project.folder / "copy.yaml", "p")
    assert shardmill.load(tmp_path / "derived").to_table()["id"].to_pylist() == [1, 2]
    assert s3.server.url.encode() not in b"".join(s3.files().values())


def test_a_connection_as_a_uri_gives_the_key_and_the_endpoint(s3, project, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", NOWHERE)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "somebody-else's")
    monkeypatch.setenv("AIRFLOW_CONN_WRITER", f"aws://{KEY}:{SECRET}@/?endpoint_url={s3.server.url}")
    project.spec(destinations={"to": {"url": s3.location, "connection": "writer"}}).run("p", [1])
    assert s3.globbed() == [1]


def test_the_plan_refuses_an_identity_that_may_write_but_not_copy(s3, project):
    s3.server.fail_always("copy", 403)
    with pytest.raises(ShardmillError, match="copying .*403.*kms:Decrypt.*s3:PutObjectTagging"):
        project.spec(s3).run("p", [1])
    assert (project.calls(), s3.files()) == ([], {})


@pytest.mark.parametrize("condition", ["If-None-Match", "If-Match"])
def test_the_plan_refuses_a_server_that_ignores_a_condition(s3, project, condition):
    accepted = Reply(200, b"", {"ETag": '"0"'})
    s3.server.answer_instead = lambda request: accepted if condition in request.headers else None
    with pytest.raises(ShardmillError, match=f"the server ignores {condition} on a write"):
        project.spec(s3).run("p", [1])
    assert (project.calls(), s3.files()) == ([], {})


@pytest.mark.parametrize(
    ("route", "matching", "status", "after_applying"),
    [
        ("upload", "head.json", 409, False),
        ("upload", "head.json", 404, False),
        ("upload", "head.json", 500, True),
        ("upload", "head.json", DROP, True),
        ("upload", r"\.held", 409, False),
        ("upload", r"\.held", 503, False),
        ("copy", "partial", 200, False),
        ("copy", r"\.parquet", 200, False),
        ("copy", r"\.parquet", DROP, True),
        ("delete", r"\.parquet", 503, False),
        ("delete", r"\.held", DROP, True),
        ("list|stat|download", "", 503, False),
    ],
)
def test_faults_that_pass_lose_and_double_nothing(s3, route, matching, status, after_applying):
    first = replace(s3, 1).snapshot
    s3.server.fail_next(route, status, after_applying, times=1 if after_applying else 2, matching=matching)
    replace(s3, 2)
    assert is_sound(s3, [2]) and not s3.server.faults[0].times and len(Repository(s3.location).log()) == 2
    assert shardmill.load(s3.location, snapshot=first).to_table()["id"].to_pylist() == [1]


def test_throttling_is_waited_out_for_as_long_as_the_server_asks(s3, caplog):
    s3.server.fail_next("upload", 429, matching="head.json", headers={"Retry-After": "0.2"})
    replace(s3, 1)
    assert is_sound(s3, [1]) and "Trying again in 0.2 s, as the server asked" in caplog.text


def test_the_server_refuses_a_shard_that_was_changed_on_the_way(s3, tmp_path):
    def flip(request):
        if ".held" in request.target and request.route == "upload" and len(requests_to(s3, "upload", r"\.held")) == 1:
            request.body = request.body[:10] + bytes([request.body[10] ^ 1]) + request.body[11:]

    s3.server.answer_instead = flip
    replace(s3, 1)
    assert is_sound(s3, [1]) and len(requests_to(s3, "upload", r"\.held")) == 2


def test_a_shard_is_read_back_only_if_the_server_does_not_vouch_for_it(s3):
    def whole_reads():
        return [one for one in requests_to(s3, "download", r"\.(parquet|held)") if "Range" not in one.headers]

    replace(s3, 1)
    assert Repository(s3.location).verify().ok and not whole_reads()
    ((path, data),) = s3.shards().items()
    sums = s3.server.client.head_object(Bucket="bucket", Key=s3.prefix + path)["Metadata"]
    s3.put(path, data)  # as a tool copies it that drops metadata
    assert Repository(s3.location).verify().ok and len(whole_reads()) == 1
    s3.put(path, data[:10] + bytes([data[10] ^ 1]) + data[11:], Metadata=sums)
    assert "expected crc32c" in Repository(s3.location).verify().problems[0]


def test_shards_whose_etags_say_nothing_of_their_content_are_moved_and_verified(s3):
    """That is how AWS answers for a bucket that is encrypted by KMS."""
    etags = {}

    def encrypt(request, reply):
        def etag_of(key):
            return etags.setdefault(re.search(r"\w+-\w+\.(held|parquet)", key)[0], uuid4().hex)

        if request.route == "list":
            listed = r"(<Key>([^<]*\.(?:held|parquet))</Key>.*?<ETag>\D*?(?:34;|quot;|\"))[0-9a-f]{32}"
            reply.body = re.sub(listed, lambda found: found[1] + etag_of(found[2]), reply.body.decode()).encode()
            reply.headers.pop("Content-Length", None)
        elif re.search(r"\.(held|parquet)$", request.target) and "Etag" in reply.headers:
            reply.headers |= {"Etag": f'"{etag_of(request.target)}"', "x-amz-server-side-encryption": "aws:kms"}

    s3.server.edit_reply = encrypt
    replace(s3, 1), replace(s3, 2)
    assert not requests_to(s3, "download", r"\.(parquet|held)") and len(etags) == 4
    assert is_sound(s3, [2]) and len(under(s3, "held")) == 1


def test_a_copy_that_is_acknowledged_but_wrong_never_costs_the_original(s3):
    def spoil(request, reply):
        if request.route == "copy" and "partial" not in request.target:
            s3.put(request.target.partition(s3.prefix)[2].replace("%3D", "="), b"half")

    s3.server.edit_reply = spoil
    with pytest.raises(ShardmillError, match="the copy of .* is not whole"):
        replace(s3, 1)
    assert len(under(s3, "held")) == 1
    s3.server.reset()
    replace(s3, 1)
    assert is_sound(s3, [1]) and not under(s3, "held")


def test_eight_processes_write_at_once_straight_to_the_server(s3, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", s3.server.upstream)
    script = """
import sys, shardmill
for turn in range(2):
    first = (2 * int(sys.argv[1]) + turn) * 10
    shardmill.push({"id": range(first, first + 10)}, sys.argv[2], f"p{first:03d}")
"""
    writers = [subprocess.Popen([sys.executable, "-c", script, str(n), s3.location]) for n in range(8)]
    assert [writer.wait() for writer in writers] == [0] * 8
    assert is_sound(s3, list(range(160))) and len(Repository(s3.location).log()) == 16


@pytest.mark.parametrize(
    ("route", "matching"),
    [
        ("upload", "head.json"),
        ("copy", r"\.held"),
        ("delete", r"\.parquet"),
        ("copy", r"\.parquet"),
        ("delete", r"\.held"),
    ],
)
def test_a_push_that_is_killed_in_its_commit_is_finished_by_the_next_and_can_be_undone(s3, route, matching):
    first = replace(s3, 1).snapshot
    script = f"import shardmill; shardmill.push({{'id': [2]}}, {s3.location!r}, 'p', replace=True)"
    s3.server.before_next(route, lambda: os.kill(writer.pid, signal.SIGKILL), matching)
    writer = subprocess.Popen([sys.executable, "-c", script])
    assert writer.wait() == -9 and ids(s3) in ([1], [2])
    replace(s3, 2)
    assert is_sound(s3, [2]) and len(under(s3, "held")) == 1
    Repository(s3.location).restore(first)
    assert is_sound(s3, [1])


def test_gc_finishes_a_move_that_left_a_shard_in_both_places(s3):
    s3.server.fail_always("delete", 403, matching=r"\.held")
    with pytest.raises(ShardmillError, match="deleting .*: 403"):
        replace(s3, 1)
    s3.server.faults.clear()
    assert len(under(s3, "held")) == len(under(s3, "condemned")) == 1
    time.sleep(timed_deleter.SECONDS_TO_LAPSE + 2)
    Repository(s3.location).gc()
    assert is_sound(s3, [1]) and not under(s3, "held") + under(s3, "condemned")


def beside(place, route, matching, paused, other, monkeypatch, caplog):
    """Pause one action before a request, until another has begun to wait for it. Return the other's future."""
    monkeypatch.setattr(timed_deleter, "SECONDS_TO_LAPSE", 600)
    futures = []

    def start_the_other():
        futures.append(pool.submit(other))
        while "waiting for a process that is deleting" not in caplog.text and not futures[0].done():
            time.sleep(0.01)

    with ThreadPoolExecutor() as pool:
        place.server.before_next(route, start_the_other, matching)
        paused()
    assert "waiting for a process that is deleting" in caplog.text
    return futures[0]


@pytest.mark.parametrize("pause", ["manifests/", r"\.held"])
def test_rows_that_are_published_again_while_gc_is_paused_stay_whole(s3, monkeypatch, caplog, pause):
    replace(s3, 1), replace(s3, 2)
    collect = lambda: Repository(s3.location).gc(grace=0)  # noqa: E731
    beside(s3, "delete", pause, collect, lambda: replace(s3, 1), monkeypatch, caplog).result()
    assert is_sound(s3, [1])


def test_a_move_that_is_paused_before_its_delete_does_not_take_what_a_restore_brings_back(s3, monkeypatch, caplog):
    first = replace(s3, 1).snapshot
    restore = lambda: Repository(s3.location).restore(first)  # noqa: E731
    beside(s3, "delete", r"\.parquet", lambda: replace(s3, 2), restore, monkeypatch, caplog).result()
    assert is_sound(s3, [1])


def test_a_gc_that_is_overdue_looks_again_before_it_deletes(s3, monkeypatch):
    first = replace(s3, 1).snapshot
    replace(s3, 2)
    monkeypatch.setattr(timed_deleter, "SECONDS_TO_DELETE", 2)
    confirmed_in_order, is_paused = timed_deleter.confirmed_in_order, threading.Event()

    def pause_after_looking(*arguments):
        confirmed = confirmed_in_order(*arguments)
        if not is_paused.is_set():
            is_paused.set()
            Repository(s3.location).restore(first)  # which waits until the announcement has lapsed
        return confirmed

    monkeypatch.setattr(timed_deleter, "confirmed_in_order", pause_after_looking)
    Repository(s3.location).gc(grace=0)
    assert is_sound(s3, [1])
