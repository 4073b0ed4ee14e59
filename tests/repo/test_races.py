"""Writers that meet: different partitions merge, and one partition has one whole winner."""

import subprocess
import sys

import pytest

import shardmill
from shardmill import ShardmillError
from shardmill.pipeline.publish import publish
from shardmill.pipeline.run import resume
from shardmill.pipeline.verify_run import verify
from shardmill.pipeline.work import work
from shardmill.runtime.threads import parallel_map
from shardmill.sources.source import Worker
from tests.support.projects import ids, opened

DAY = "2026-01-05"


class Tasks:
    """A run as Airflow drives it: every step starts afresh from the stored plan."""

    def __init__(self, project, run_id, max_tasks=1, **options):
        planned = project.planned(DAY, run_id, **options)
        self.ranges, ticket = planned.plan.ranges(max_tasks), planned.ticket
        self.worker = lambda: resume(ticket, Worker(project.folder))

    def build(self):
        parallel_map(lambda chunks: work(self.worker(), chunks), self.ranges)
        return self

    def publish(self):
        return publish(run := self.worker(), verify(run))


def problems(*places):
    return shardmill.Repository([place.location for place in places]).verify().problems


def test_ten_parallel_tasks_replace_a_partition_in_one_step(project, place):
    shardmill.push({"id": [-1]}, place.location, DAY)
    project.spec(place, chunks=10).upstream(DAY, *(range(start, start + 100) for start in range(0, 1000, 100)))
    tasks, reader = Tasks(project, "run", max_tasks=10, replace=True).build(), shardmill.load(place.location)
    assert ids(place) == place.globbed() == [-1]
    tasks.publish()
    assert ids(place) == place.globbed() == list(range(1000))
    assert reader.to_table()["id"].to_pylist() == [-1]


def test_two_commits_from_one_parent_both_land_and_the_card_keeps_its_prose(remote):
    remote.put("README.md", b"My own words.\n")
    shardmill.push({"id": [0]}, remote.location, "a")
    backfill = lambda: shardmill.push({"id": [1]}, remote.location, "b")  # noqa: E731
    remote.server.before_next("commit|upload", backfill, matching='commit/main|head.json"')
    shardmill.push({"id": [2]}, remote.location, "c")
    assert ids(remote) == remote.globbed() == [0, 1, 2]
    assert b"My own words." in remote.files()["README.md"] and b"3 partitions" in remote.files()["README.md"]
    assert problems(remote) == []


def test_a_writer_that_acts_on_a_stale_head_undoes_its_own_harm(gcs):
    shardmill.push({"id": [0]}, gcs.location, "a")
    gcs.server.before_next("move", lambda: shardmill.push({"id": [0]}, gcs.location, "a", replace=True))
    shardmill.push({"id": [1]}, gcs.location, "a", replace=True)
    assert ids(gcs) == gcs.globbed() == [0]
    assert problems(gcs) == []


@pytest.mark.parametrize("order", [1, -1])
def test_of_two_runs_of_one_partition_the_same_one_wins_everywhere(project, gcs, hub, order):
    project.spec(*[gcs, hub][::order], chunks=2, params={"run": 0})
    early = Tasks(project.upstream(DAY, [1], [2]), "early", params={"run": 1}).build()
    late = Tasks(project.upstream(DAY, [3], [4]), "late", params={"run": 2}).build()
    late.publish()
    with pytest.raises(ShardmillError, match="was changed by another run"):
        early.publish()
    assert gcs.globbed() == hub.globbed() == [3, 4]
    assert problems(gcs, hub) == []


def test_a_follower_that_is_overtaken_ends_with_the_correction(project, gcs, hub):
    project.spec(gcs, hub, params={"corrected": False})
    hub.server.before_next("commit", lambda: project.run(DAY, [2], params={"corrected": True}), matching="commit/main")
    project.run(DAY, [1])
    assert gcs.globbed() == hub.globbed() == [2]
    assert problems(gcs, hub) == []


def test_an_old_runs_retry_does_not_undo_a_correction(project, gcs, hub):
    old = Tasks(project.spec(gcs, hub).upstream(DAY, [1]), "old").build()
    hub.server.fail_next("commit", 403, matching="commit/main")
    with pytest.raises(ShardmillError, match="not at destination `to1`"):
        old.publish()
    project.run(DAY, [2], force=True)
    with pytest.raises(ShardmillError, match="was changed by another run"):
        old.publish()
    assert gcs.globbed() == hub.globbed() == [2]


def test_twin_runs_both_succeed_and_leave_nothing_for_a_third_to_reuse(project, place):
    project.spec(place, chunks=2).upstream(DAY, [1], [2])
    first, second = Tasks(project, "scheduled"), Tasks(project, "backfill")
    first.build(), second.build()
    assert first.publish().changed
    first.worker().retire()
    assert project.calls() == [0, 1]

    third = Tasks(project.upstream(DAY, [1], [20]), "correction").build()
    assert not second.publish().changed
    second.worker().retire()
    third.publish()
    third.worker().retire()
    assert place.globbed() == [1, 20]
    assert opened(place.location).runs() == []


@pytest.mark.slow
def test_eight_processes_write_at_once(folder, gcs, hub):
    places = [folder, gcs, hub]
    script = """
import sys, shardmill
writer, places = int(sys.argv[1]), sys.argv[2:]
for turn in range(2):
    first = (2 * writer + turn) * 10
    shardmill.push({"id": range(first, first + 10)}, places, f"p{first:03d}")
"""
    writers = [
        subprocess.Popen([sys.executable, "-c", script, str(n), *(p.location for p in places)]) for n in range(8)
    ]
    assert [writer.wait() for writer in writers] == [0] * 8
    assert folder.globbed() == gcs.globbed() == hub.globbed() == list(range(160))
    assert problems(*places) == []


@pytest.mark.parametrize(
    ("store", "route", "matching"),
    [
        ("hub", "commit", "commit/main"),
        ("hub", "commit", "commit/shardmill-run"),
        ("gcs", "upload", 'head.json"'),
        ("gcs", "upload", "pending/"),
    ],
)
@pytest.mark.slow
def test_a_412_while_nothing_has_moved_is_given_up_within_a_minute(request, monkeypatch, store, route, matching):
    place, waits = request.getfixturevalue(store), []
    shardmill.push({"id": [1]}, place.location, "a")
    monkeypatch.delenv("SHARDMILL_RETRY_WAIT")
    monkeypatch.setattr("shardmill.storage.retries.sleep", waits.append)
    place.server.fail_always(route, 412, matching=matching)
    with pytest.raises(ShardmillError, match="412 injected fault.*No other writer.*no lost race"):
        shardmill.push({"id": [2]}, place.location, "b")
    assert waits and sum(waits) < 30 and ids(place) == [1]
    place.server.faults.clear()
    shardmill.push({"id": [2]}, place.location, "b")
    assert ids(place) == [1, 2]


@pytest.mark.slow
def test_a_writer_that_loses_many_races_in_a_row_still_lands(remote):
    def move_the_head():
        remote.put("_shardmill/head.json", remote.head())

    shardmill.push({"id": [1]}, remote.location, "a")
    for _ in range(12):
        remote.server.before_next("commit|upload", move_the_head, matching='commit/main|head.json"')
    shardmill.push({"id": [2]}, remote.location, "b")
    assert ids(remote) == [1, 2] and not any(fault.times for fault in remote.server.faults)
