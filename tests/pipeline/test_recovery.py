"""Crashes and bad servers: no row is lost or doubled, and little is done twice."""

import json
import logging
import random
import re
import resource
import subprocess
import sys
import time

import pytest

import shardmill
from shardmill import ShardmillError
from shardmill.errors import StoreError, TransientError
from shardmill.names import short_hash
from shardmill.runtime.progress import Pace
from tests.support.faults import READS, Outage
from tests.support.places import S3Bucket
from tests.support.projects import GENERATOR, ids
from tests.support.servers.base import DROP, HANG

DAY = "2026-01-05"
FIVE_CHUNKS = [list(range(start, start + 3)) for start in range(0, 15, 3)]


def run_command(project, *options):
    return [sys.executable, "-m", "shardmill", "run", project.path, "--partition", DAY, *options]


def lasting_files(place):
    """All that a destination holds, but for the times and names of its commits, and for what S3 leaves to `gc`."""
    files = {
        re.sub(r"(/log/.*)-.*", r"\1", path): None if "/log/" in path else data
        for path, data in place.files().items()
        if not (isinstance(place, S3Bucket) and re.search("/(partial|condemned)/", path))
    }
    return files | {"_shardmill/head.json": json.loads(place.head()) | {"commit": None, "checksum": None}}


@pytest.mark.slow
def test_a_run_killed_in_its_fourth_chunk_resumes_there(project, object_store, tmp_path):
    place = object_store
    project.spec(clean := place.another(), chunks=5).run(DAY, *FIVE_CHUNKS)
    project.spec(place, chunks=5).upstream(die_at=3).calls()
    assert subprocess.run(run_command(project)).returncode == -9
    assert (project.calls(), place.globbed(), place.head()) == ([0, 1, 2, 3], [], None)

    assert project.upstream().run(DAY).reused_chunks == 3
    assert project.calls() == [3, 4]
    assert lasting_files(place) == lasting_files(clean)
    assert list((tmp_path / "work").iterdir()) == []


def failed_at_chunk_three(project, *places, **keys):
    project.spec(*places, chunks=5, **keys).upstream(DAY, *FIVE_CHUNKS, fail_at=3)
    with pytest.raises(TransientError, match=r"chunk 3: the generator raised RuntimeError.*rows.py, line \d+"):
        project.run(DAY)
    project.upstream().calls()


def test_a_failed_run_resumes_from_its_receipts(project, place):
    failed_at_chunk_three(project, place)
    project.run(DAY)
    assert (project.calls(), place.globbed()) == ([3, 4], list(range(15)))
    project.run(DAY)
    assert project.calls() == [0, 1, 2, 3, 4]  # publishing retired them


@pytest.mark.parametrize("change", ["code", "sibling", "spec", "params", "force"])
def test_receipts_are_not_reused_after_a_change(project, folder, change):
    (project.folder / "helper_of_rows.py").write_text("SCALE = 1\n")
    code = "import helper_of_rows\n" + GENERATOR
    failed_at_chunk_three(project, folder, code=code)
    if change == "sibling":
        (project.folder / "helper_of_rows.py").write_text("SCALE = 2\n")
    keys = {"spec": {"effort": "fast"}, "params": {"params": {"scale": 2}}}.get(change, {})
    project.spec(folder, chunks=5, code=code + "# edited" * (change == "code"), **keys)
    project.run(DAY, force=change == "force")
    assert project.calls() == [0, 1, 2, 3, 4]


def test_a_run_that_died_after_publishing_does_not_hide_a_correction(project, gcs):
    gcs.server.fail_always("delete", 403)
    with pytest.raises(ShardmillError, match="deleting .*: 403 injected"):
        project.spec(gcs).run(DAY, [1])
    gcs.server.faults.clear()
    assert gcs.globbed() == [1] and [path for path in gcs.files() if ".receipts." in path]
    project.run(DAY, [2])
    assert gcs.globbed() == [2]


def test_receipts_that_force_discarded_stay_discarded(project, folder):
    failed_at_chunk_three(project, folder)
    with pytest.raises(TransientError, match="the upstream service is down"):
        project.upstream(fail_at=1).run(DAY, force=True)
    project.upstream().calls()
    project.run(DAY)
    assert project.calls() == [1, 2, 3, 4]


def test_a_receipt_whose_shard_is_gone_or_damaged_is_not_trusted(project, folder):
    failed_at_chunk_three(project, folder)
    held = sorted(path for path in folder.files() if path.endswith(".held"))
    folder.put(held[0], None)
    folder.flip_byte(held[2], 10)
    project.run(DAY)
    assert (project.calls(), folder.globbed()) == ([0, 2, 3, 4], list(range(15)))


def test_a_generator_that_differs_on_retry_never_mixes_attempts_or_destinations(project, gcs, hub):
    code = """
import numpy as np, os
def generate(chunk):
    attempt = os.urandom(4).hex()
    noise = np.random.default_rng().random(600)
    yield {"id": np.arange(600) + 600 * chunk.index, "attempt": [attempt] * 600, "noise": noise}
"""
    project.spec(gcs, hub, chunks=3, code=code, shard_size=3000)
    hub.server.fail_always("upload", 403)
    gcs.server.fail_always("upload", 403, matching="000020001-")
    with pytest.raises(ShardmillError, match="uploading .*: 403 injected"):
        project.run(DAY)
    hub.server.faults.clear()
    gcs.server.faults.clear()
    assert project.run(DAY).reused_chunks == 2
    assert gcs.shards() == hub.shards()
    assert gcs.globbed() == list(range(1800))
    assert len({(row // 600, attempt) for row, attempt in enumerate(gcs.globbed("attempt"))}) == 3


def test_a_destination_that_fails_to_commit_is_named_and_the_retry_brings_it_level(project, gcs, hub):
    project.spec(gcs, hub).upstream(DAY, [1, 2])
    hub.server.fail_always("commit", 403, matching="commit/main")
    with pytest.raises(ShardmillError, match="but not at destination `to1`"):
        project.run(DAY)
    hub.server.faults.clear()
    assert project.run(DAY).reused_chunks == 1
    assert gcs.published() == hub.published() and hub.globbed() == [1, 2]


@pytest.mark.parametrize("status", [500, DROP, HANG])
@pytest.mark.slow
def test_a_commit_that_lands_unacknowledged_is_not_repeated(remote, status, monkeypatch):
    monkeypatch.setenv("SHARDMILL_TIMEOUT", "1.5")
    shardmill.push({"id": [1]}, remote.location, "a")
    remote.server.fail_next("commit|upload", status, after_applying=True, matching='commit/main|head.json"')
    assert shardmill.push({"id": [2, 3]}, remote.location, "b").changed
    assert remote.server.faults[0].times == 0
    assert ids(remote) == remote.globbed() == [1, 2, 3]
    assert not hasattr(remote, "repo") or remote.repo.log.count("main") == 3


@pytest.mark.parametrize("header", [{"Retry-After": "1"}, {"RateLimit": '"api";r=0;t=1'}])
def test_a_429_is_waited_out_and_logged(hub, header, caplog):
    hub.server.fail_next("commit", 429, matching="commit/main", headers=header)
    shardmill.push({"id": [1]}, hub.location)
    refused, accepted = [request.time for request in hub.server.requests if request.target.endswith("commit/main")]
    assert accepted - refused >= 1
    assert "429" in caplog.text and "as the server asked" in caplog.text


def test_no_token_or_signed_address_is_logged(hub, xet, caplog):
    caplog.set_level(logging.INFO)
    shardmill.push({"id": [1]}, hub.location)
    hub.server.fail_next("download", 503)
    assert ids(hub) == [1] and "/resolve/" in caplog.text and "503" in caplog.text
    assert "Signature" not in caplog.text and hub.server.WRITE_TOKEN not in caplog.text


def test_a_command_prints_no_signed_address_of_an_lfs_upload(hub, project):
    project.spec(hub).upstream(DAY, [1])
    hub.server.fail_next("upload", 503)
    result = subprocess.run(run_command(project), capture_output=True, text=True, check=True)
    assert ids(hub) == [1] and "Signature" not in result.stderr


@pytest.mark.slow
def test_a_429_in_the_middle_of_a_200_day_backfill_loses_no_day(hub, caplog):
    hub.server.fail_next("commit", 429, skip=100, matching="commit/main", headers={"Retry-After": "1"})
    for day in range(200):
        shardmill.push({"id": [day]}, hub.location, f"day-{day:03d}")
    assert hub.globbed() == list(range(200))
    assert hub.repo.log.count("main") == 201
    assert caplog.text.count("as the server asked") == 1


def test_transient_errors_are_retried_a_bounded_number_of_times_and_others_not_at_all(gcs, monkeypatch, caplog):
    monkeypatch.setenv("SHARDMILL_RETRIES", "3")
    for status, error, requests in [(503, TransientError, 4), (403, StoreError, 1)]:
        gcs.server.reset()
        gcs.server.fail_always(status=status)
        with pytest.raises(error, match="injected fault"):
            shardmill.push({"id": [1]}, gcs.location)
        assert len(gcs.server.requests) == requests
    assert len([record for record in caplog.records if record.levelno == logging.WARNING]) == 3


def test_one_write_a_second_to_the_head_is_respected(gcs, monkeypatch):
    monkeypatch.setenv("SHARDMILL_RETRY_WAIT", "0.1")
    gcs.server.write_interval = 0.4
    for day in range(3):
        shardmill.push({"id": [day]}, gcs.location, f"day-{day}")
    assert gcs.globbed() == [0, 1, 2]


@pytest.mark.parametrize("after_applying", [False, True])
@pytest.mark.slow
def test_dying_at_each_step_of_a_publish_leaves_old_or_new_rows(project, place, after_applying, monkeypatch):
    outage, old, new = Outage(place, monkeypatch), [0, 1, 2, 3], [0, 1, 20, 30, 40]

    def published_once():
        project.spec(target := place.another(), chunks=2).run(DAY, [0, 1], [2, 3])
        project.upstream(DAY, [0, 1], [20, 30, 40])
        outage.end()
        return target

    clean = published_once()
    project.run(DAY)
    seen = []
    for step, name in enumerate(outage.steps()):
        if name in READS and (after_applying or isinstance(place, S3Bucket)):  # a real server is slow
            continue
        target = published_once()
        outage.begin(step, after_applying)
        with pytest.raises(ShardmillError, match=Outage.MESSAGE):
            project.run(DAY)
        outage.end()
        seen.append(ids(target))
        assert seen[-1] in (old, new)
        assert set(target.globbed()) <= set(seen[-1]) or set(target.globbed()) <= set(old)
        project.run(DAY)
        assert lasting_files(target) == lasting_files(clean), f"after dying at step {step}, {name}"
    assert old in seen and new in seen


@pytest.mark.slow
def test_a_run_gets_through_a_server_that_fails_at_random(project, remote):
    rng = random.Random(4)
    for skip in range(2, 40, 4):
        remote.server.fail_next(status=rng.choice([500, 503, DROP]), skip=skip, after_applying=rng.random() < 0.5)
    project.spec(remote, chunks=5).run(DAY, *FIVE_CHUNKS)
    assert ids(remote) == remote.globbed() == list(range(15))
    assert sum(fault.times == 0 for fault in remote.server.faults) >= 5


@pytest.mark.slow
def test_a_run_killed_twenty_times_ends_with_every_id_once(project, folder, gcs, hub):
    code = """
import time, numpy as np
def generate(chunk):
    time.sleep(0.1)  # or it would run far ahead of the first upload
    print(chunk.index, flush=True)
    yield {"id": np.arange(200) + 200 * chunk.index, "noise": np.random.default_rng().random(200)}
"""
    project.spec(folder, gcs, hub, chunks=120, code=code, shard_size=2000)
    rng = random.Random(1)
    for _ in range(20):
        with subprocess.Popen(run_command(project), stdout=subprocess.PIPE) as process:
            for _ in range(rng.randint(1, 8)):
                assert process.stdout.readline()
            time.sleep(rng.uniform(0, 0.02))
            process.kill()
        assert process.returncode == -9
    assert project.run(DAY).reused_chunks > 0
    assert folder.globbed() == list(range(24_000))
    assert folder.shards() == gcs.shards() == hub.shards()


def test_a_full_disk_is_a_clear_error_and_loses_nothing(project, folder):
    code = (
        "import numpy as np\ndef generate(chunk): yield {'id': np.random.default_rng(0).integers(2**62, size=50_000)}"
    )
    shardmill.push({"id": [1]}, folder.location, "a")
    project.spec(folder, code=code)
    full = subprocess.run(
        run_command(project),
        capture_output=True,
        text=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000)),
    )
    assert full.returncode == 1 and "the disk is full" in full.stderr and "Traceback" not in full.stderr
    assert folder.globbed() == [1]
    assert project.run(DAY).rows == 50_000


@pytest.mark.parametrize(
    "statement",
    [
        "from LIB import HELPER as helper",
        "import LIB.HELPER as helper",
        "from LIB.inner import HELPER as helper",
        "import sys; sys.path.insert(0, str(HERE / 'LIB')); import HELPER as helper",
    ],
)
def test_p29_an_edited_helper_in_a_plain_folder_is_seen(project, folder, statement):
    library, helper = (f"{kind}_{short_hash(statement)}" for kind in ("lib", "helper"))  # new to this process
    file = project.folder / library / ("inner" if "inner" in statement else "") / f"{helper}.py"
    file.parent.mkdir(parents=True)
    file.write_text("SCALE = 1\n")
    code = GENERATOR.replace('{"id": rows}', '{"id": [helper.SCALE * row for row in rows]}')
    failed_at_chunk_three(project, folder, code=code + statement.replace("LIB", library).replace("HELPER", helper))
    file.write_text("SCALE = 100\n")
    project.run(DAY)
    assert ids(folder) == list(range(0, 1500, 100))


def test_progress_counts_reused_chunks_as_done_but_not_toward_the_speed(project, folder):
    failed_at_chunk_three(project, folder)
    events = []
    project.run(DAY, progress=events.append)
    steps = [(event.done, event.total, event.message) for event in events if "chunks done" in event.message]
    assert [step[:2] for step in steps] == [(4, 5), (5, 5)]
    assert "Made 3 rows" in steps[0][2] and " left." in steps[0][2] and "Made 6 rows" in steps[1][2]


def test_the_time_left_follows_the_size_of_the_chunks_to_come():
    pace = Pace({0: 7, 1: 1, 2: 50}, reused={0}, clock=iter([0, 3600]).__next__)
    expected = "2 of 3 chunks done. Made 7,200,000 rows in 1h 0m, 2K a second; about 2d 2h left."
    assert pace.finished(1, 7_200_000).message == expected
