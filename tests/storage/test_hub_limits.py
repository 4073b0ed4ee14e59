"""The Hub as it is in production: Xet, one commit at a time, a minute for each, and quotas."""

import re
import subprocess
import sys
import time

import numpy as np
import pytest

import shardmill
from shardmill.errors import StoreError, TransientError
from tests.support.hub_tasks import run_as_tasks
from tests.support.places import store_partitions
from tests.support.projects import ids
from tests.support.servers.base import HANG
from tests.support.servers.hub_limits import Limits, Quota

ONE_ROW = "def generate(chunk): yield {'id': [chunk.index]}"
NOISE = """
import numpy as np
def generate(chunk):
    yield {"id": np.random.default_rng(chunk.seed).integers(2**62, size=chunk.params["rows"])}
"""


def fresh_rows():
    """Xet's client does not send again what it has sent for an earlier test."""
    return {"id": np.random.default_rng().integers(2**62, size=100)}


def requests_to(hub, route):
    return sum(request.route == route for request in hub.server.requests)


def test_a_refusal_by_xet_is_named_and_not_retried(hub, xet):
    hub.server.fail_always("xet_block", 403)
    with pytest.raises(StoreError, match=r"uploading data/train/.*403 Forbidden.*storage refused"):
        shardmill.push(fresh_rows(), hub.location)
    assert requests_to(hub, "xet_block") == 1


def test_an_outage_of_xet_is_waited_out(hub, xet, caplog):
    hub.server.fail_next("xet_block", 503, times=8)
    shardmill.push(rows := fresh_rows(), hub.location)
    assert ids(hub) == list(rows["id"]) and "Trying again" in caplog.text


def test_a_full_quota_and_a_spent_allowance_are_not_called_a_missing_token(hub, each_transfer):
    shardmill.push(fresh_rows(), hub.location)
    hub.server.storage_is_full = hub.server.egress_is_spent = True
    with pytest.raises(StoreError, match="storage quota is full") as full:
        shardmill.push(fresh_rows(), hub.location)
    with pytest.raises(StoreError, match="egress allowance") as spent:
        ids(hub)
    assert "HF_TOKEN" not in f"{full.value} {spent.value}"


def test_a_request_that_is_never_answered_times_out(hub, monkeypatch):
    monkeypatch.setenv("SHARDMILL_TIMEOUT", "0.3")
    monkeypatch.setenv("SHARDMILL_RETRIES", "1")
    hub.server.hang_seconds = 600
    hub.server.fail_always("auth_check", HANG)
    with pytest.raises(TransientError, match="no answer in time"):
        shardmill.push({"id": [1]}, hub.location)


@pytest.mark.slow
def test_sixteen_tasks_that_end_together_take_turns(project, gcs, hub, monkeypatch):
    monkeypatch.setenv("SHARDMILL_RETRY_WAIT", "0.1")
    hub.server.limits = Limits.documented(scale=0.2)
    run_as_tasks(project.spec(gcs, hub, chunks=16, code=ONE_ROW), "a", tasks=16)
    assert ids(hub) == list(range(16)) and 17 <= requests_to(hub, "commit") <= 32


@pytest.mark.slow
def test_the_quotas_of_commits_and_requests_are_waited_out(project, gcs, hub, each_transfer, caplog):
    hub.server.limits = limits = Limits(quotas={"commits": Quota(128, 3600), "api": Quota(1000, 300)})

    def use_up(kind):
        limits.quotas[kind].used, limits.quotas[kind].end = 1000, time.monotonic() + 1

    hub.server.before_next("commit", lambda: use_up("commits"))
    hub.server.before_next("xet_token|lfs_batch", lambda: use_up("api"))
    run_as_tasks(project.spec(gcs, hub, chunks=8, code=ONE_ROW), "a", tasks=4)
    assert ids(hub) == [*range(8)] and limits.counts["too many commits"] and limits.counts["too many api"]
    assert re.search(r"rate limit for repository commits.*as the server asked", caplog.text)


@pytest.mark.parametrize(("most_files", "time_outs"), [(100, 0), (30, 2)])
@pytest.mark.slow
def test_checkpoints_are_bounded_and_shrink_after_a_time_out(project, hub, most_files, time_outs):
    hub.server.limits = limits = Limits(most_files=most_files)
    project.spec(hub, chunks=120, code=ONE_ROW)
    with pytest.raises(TransientError, match=r"committing 124 files: 504.*raise `shard_size`"):
        project.run("a")  # a publish stays one commit
    assert limits.counts["timed out"] == time_outs + 9 and hub.head() is None
    limits.most_files = 500
    assert project.run("a").reused_chunks == 120 and ids(hub) == list(range(120))


@pytest.mark.parametrize("most_files", [100, 30])
@pytest.mark.slow
def test_a_sync_goes_in_commits_that_the_hub_takes(folder, hub, most_files):
    store_partitions(folder, [{"id": [number]} for number in range(120)])
    hub.server.limits = limits = Limits(most_files=most_files)
    shardmill.Repository(folder.location).sync(hub.location)
    assert hub.published() == folder.published() and limits.counts["timed out"] == (0 if most_files == 100 else 2)


@pytest.mark.slow
def test_more_shards_than_one_request_may_ask_about_are_published(hub):
    rows = np.random.default_rng(0).integers(2**62, size=140_000)
    assert shardmill.push({"id": rows}, hub.location, shard_size=1000).shards > 1000
    assert len(hub.shards()) > 1000


def test_too_many_chunks_for_one_commit_draw_a_warning_at_the_plan(project, hub, caplog):
    project.spec(hub, chunks=600, code=ONE_ROW).planned("a")
    assert "about 600 shards" in caplog.text and "at most 500 larger ones" in caplog.text


@pytest.mark.slow
def test_too_many_shards_draw_a_warning_after_the_first_chunk_with_a_size_that_does(project, hub, caplog):
    source = {"python": "rows.py:generate", "chunks": 100, "params": {"rows": 20_000}}
    project.spec(hub, code=NOISE, source=source, shard_size="10kB").run("a", limit=1)
    size = re.search(r"about 1,\d00 shards.*`shard_size: (\w+)` would do", caplog.text)[1]
    caplog.clear()
    assert project.spec(hub, source=source, shard_size=size).run("a").shards <= 500
    assert "would do" not in caplog.text


def test_the_host_process_is_left_as_it_was(hub, tmp_path):
    (tmp_path / "long.csv").write_text(f'id, text\n1, "{"x" * 200_000}"\n')
    script = f"""
import csv, logging, huggingface_hub
def state():
    filters = [logging.getLogger(name).filters for name in ("httpx", "httpx2", "huggingface_hub.utils._http")]
    session = huggingface_hub.get_session()
    return repr([csv.field_size_limit(), filters, session.event_hooks, session.timeout])
before = state()
import shardmill
shardmill.push("{tmp_path}/long.csv", "{hub.location}")
assert len(shardmill.load("{hub.location}").to_table()["text"][0].as_py()) == 200_000
assert state() == before
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
