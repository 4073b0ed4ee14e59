"""A spec without {partition} in its inputs: each night takes what is new, and each row is published once."""

import itertools
import os
import random
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import shardmill
from shardmill.errors import CheckError, DamagedError, RemovalError, SpecError
from shardmill.pipeline.local import complete
from shardmill.pipeline.work import work
from tests.support.places import Repo
from tests.support.projects import ids, write

DAYS = [f"2026-01-{day:02d}" for day in range(1, 31)]


def deliver(project, **files):
    """Write a table of one id for each name, or remove it if its id is None."""
    for name, value in files.items():
        file = project.folder / "in" / f"{name}.csv"
        file.unlink() if value is None else write(file, f"id\n{value}\n")
    return project


def held(place):
    """The ids in each partition."""
    found = {name: [] for name in place.published()}
    for row in shardmill.load(place.location).to_table(["partition", "id"]).to_pylist():
        found[row["partition"]].append(row["id"])
    return found


@pytest.fixture
def nightly(project, place):
    """A drop folder whose first night has taken a.csv."""
    deliver(project.spec(place, source={"files": "in/**/*.csv"}), a=1).run(DAYS[0])
    return project


def test_each_night_takes_what_is_new_and_a_night_without_is_recorded(nightly, place):
    deliver(nightly, b=2, c=3).run(DAYS[1])
    assert nightly.run(DAYS[2]).rows == 0
    assert [nightly.run(day).changed for day in DAYS[:3]] == [False] * 3

    deliver(nightly, a=None, b=None, c=None).run(DAYS[3])  # the upstream has cleaned up
    deliver(nightly, d=4).run(DAYS[4])
    assert held(place) == dict(zip(DAYS, [[1], [2, 3], [], [], [4]], strict=False))
    assert shardmill.Repository(place.location).verify(deep=True).ok


def test_a_source_may_deliver_only_on_some_nights(project, folder):
    project.spec(folder, source={"files": "in/*.csv"})
    for number, day in enumerate(DAYS[:10]):
        if number % 3 == 0:
            deliver(project, **{day: number})
        project.run(day)
    assert shardmill.Repository(project.path).status().ok


def test_empty_nights_stay_findings_where_each_night_had_rows(project, folder):
    project.spec(folder, source={"files": "in/*.csv"})
    for number, day in enumerate(DAYS[:10]):
        if number < 4:
            deliver(project, **{day: number})
        project.run(day)
    unusual = [one.partitions for one in shardmill.Repository(project.path).status().attention]
    assert unusual == [tuple(DAYS[4:10])]


def test_a_name_that_is_no_period_is_refused_with_nothing_new_unless_inputs_may_repeat(nightly, place):
    head = place.head()
    with pytest.raises(SpecError, match=f"no new input for partition v2.*{DAYS[0]}.*`source.repeat_inputs: true`"):
        nightly.run("v2")
    assert place.head() == head
    nightly.spec(place, source={"files": "in/*.csv", "repeat_inputs": True}).run("v2")
    assert held(place) == {DAYS[0]: [1], "v2": [1]}


def test_a_pattern_without_the_partition_beside_one_with_it_needs_repeat_inputs(project, folder):
    with pytest.raises(SpecError, match="lookup.csv has no {partition}.*`repeat_inputs: true`"):
        project.spec(folder, source={"files": ["in/{partition}.csv", "lookup.csv"]}).run("a")


def test_a_folder_that_is_wrong_or_not_mounted_is_no_empty_night(project, folder):
    (project.folder / "in").mkdir()
    with pytest.raises(SpecError, match="matches no data files"):
        project.spec(folder, source={"files": "in/*.csv"}).run(DAYS[0])
    deliver(project, a=1).run(DAYS[0])
    shutil.rmtree(project.folder / "in")
    with pytest.raises(SpecError, match="matches no data files"):
        project.run(DAYS[1])


def test_an_empty_night_fails_a_check_that_is_written_out(nightly, place):
    with pytest.raises(CheckError, match="expected at least 1 row"):
        nightly.spec(place, source={"files": "in/*.csv"}, checks={"min_rows": 1}).run(DAYS[1])


def test_held_files_that_have_changed_are_refused_until_their_partitions_have_run_again(cli, nightly, place):
    deliver(nightly, b=2).run(DAYS[1])
    head = place.head()
    message = cli.error("run", deliver(nightly, a=10, b=20).path, "--partition", DAYS[2])
    assert f"has changed since partition {DAYS[0]}, {DAYS[1]} took it" in message and place.head() == head

    assert cli.follow(message) == 2
    deliver(nightly, c=3).run(DAYS[2])
    assert held(place) == dict(zip(DAYS, [[10], [20], [3]], strict=False))


def test_other_bytes_with_the_same_rows_are_taken_note_of_by_a_rerun(nightly, place):
    stamps = place.stamps()
    write(nightly.folder / "in/a.csv", "id\r\n1\r\n")
    nightly.run(DAYS[0], replace=True)
    assert nightly.run(DAYS[1]).rows == 0 and place.shards().keys() == stamps.keys()


def test_a_rerun_that_would_lose_a_held_input_needs_replace(nightly, place):
    deliver(nightly, b=2, c=3, d=4).run(DAYS[1])
    with pytest.raises(RemovalError, match="1 input that can no longer be found.*--replace"):
        deliver(nightly, b=None).run(DAYS[1])
    assert ids(place) == [1, 2, 3, 4]
    nightly.run(DAYS[1], replace=True)
    assert ids(place) == [1, 3, 4]


def test_a_dropped_partitions_inputs_stay_claimed_through_gc_and_a_move(nightly, place):
    deliver(nightly, b=2).run(DAYS[1])
    repository = shardmill.Repository(nightly.path)
    repository.drop(DAYS[1])
    repository.gc(0)
    repository.sync((moved := place.another()).location)

    for destination in (place, moved):
        assert nightly.spec(destination, source={"files": "in/*.csv"}).run(DAYS[2]).rows == 0
        nightly.run(DAYS[1])
        assert ids(destination) == [1, 2]


def test_a_primary_that_takes_over_a_replicas_drop_gets_its_claims(project, folder):
    other = folder.another()
    deliver(project.spec(other, source={"files": "in/*.csv"}), a=1).run(DAYS[0])
    shardmill.Repository(other.location).drop(DAYS[0])
    shardmill.push({"id": [9]}, folder.location, "own")
    with pytest.raises(SpecError, match="has no partition"):
        shardmill.Repository([folder.location, other.location]).drop(DAYS[0])
    assert shardmill.Repository(folder.location).verify().ok
    deliver(project.spec(folder, source={"files": "in/*.csv"}), b=2).run(DAYS[1])
    assert held(folder) == {DAYS[1]: [2], "own": [9]}


def test_verify_advises_a_sync_that_mends_a_dropped_partitions_lost_claims(cli, project, folder):
    deliver(project.spec(folder, other := folder.another(), source={"files": "in/*.csv"}), a=1).run(DAYS[0])
    shardmill.Repository(project.path).drop(DAYS[0])
    other.put(next(path for path in other.files() if "/inputs/" in path), None)
    assert cli.follow("\n".join(shardmill.Repository(project.path).verify().problems)) == 1
    assert shardmill.Repository(project.path).verify().ok


def test_a_push_of_one_split_keeps_a_replicas_own_night_in_the_other(project, folder):
    replica = folder.another()
    deliver(project.spec(replica, source={"files": "in/*.csv"}), a=1).run(DAYS[0])
    shardmill.push({"id": [8]}, replica.location, "own")
    shardmill.push({"id": [5]}, [folder.location, replica.location], DAYS[0], split="test", replace=True)
    assert (ids(folder, "test"), ids(replica, "test"), ids(replica)) == ([5], [5], [1, 8])


def test_a_file_is_still_held_when_it_or_the_project_moves_or_the_glob_changes(nightly, place, tmp_path):
    (nightly.folder / "in/done").mkdir()
    (nightly.folder / "in/a.csv").rename(nightly.folder / "in/done/a.csv")
    deliver(nightly, a=2).run(DAYS[1])
    nightly.spec(place, source={"files": ["in/done/*.csv", "in/*.csv"]})
    assert shardmill.run(shutil.copytree(nightly.folder, tmp_path / "copy") / "spec.yaml", DAYS[2]).rows == 0
    assert ids(place) == [1, 2]


@pytest.mark.parametrize(("keys", "taken"), [({}, []), ({"keep_twins": True}, [1, 1])])
def test_the_same_table_at_a_further_path_is_new_only_if_twins_are_kept(nightly, place, keys, taken):
    deliver(nightly.spec(place, source={"files": "in/**/*.csv", **keys}), **{"b": 1, "later/a": 1}).run(DAYS[1])
    assert held(place)[DAYS[1]] == taken


def test_a_spec_and_a_push_know_each_others_files(project, folder):
    shardmill.push(deliver(project, a=1).folder / "in", folder.location, "import")
    deliver(project.spec(folder, source={"files": "in/*.csv"}), b=2, c=3).run(DAYS[0])
    assert not shardmill.push(project.folder / "in", folder.location).changed
    assert held(folder) == {DAYS[0]: [2, 3], "import": [1]}


def test_a_remote_file_that_is_uploaded_again_has_not_changed(project, folder, remote):
    project.spec(folder, source={"files": f"{remote.location}/in/*.csv"})
    for number, day in enumerate(DAYS[:2]):
        remote.put("in/0.csv", b"id\n0\n")
        remote.put(f"in/{number}.csv", b"id\n%d\n" % number)
        project.run(day)
    assert held(folder) == {DAYS[0]: [0], DAYS[1]: [1]}


def test_a_folder_of_media_keeps_its_labels_and_its_metadata_from_night_to_night(project, folder):
    project.spec(folder, source={"files": "in", "format": "imagefolder"})
    described = folder.another()
    for number, day in enumerate(DAYS[:2]):
        for label in ("cat", "dog")[number:]:
            write(project.folder / f"in/{label}/{number}.png", f"{label} {number}")
        project.run(day)
    assert ids(folder, column="label") == [0, 1, 1]

    project.spec(described, source={"files": "more", "format": "imagefolder"})
    for number, day in enumerate(DAYS[:2]):
        write(project.folder / f"more/{number}.png", str(number))
        rows = [f"{one}.png,{one}\n" for one in range(number + 1)]
        write(project.folder / "more/metadata.csv", "".join(["file_name,id\n", *rows]))
        project.run(day)
    assert held(described) == {DAYS[0]: [0], DAYS[1]: [1]}


@pytest.mark.parametrize(
    ("items", "second_night"),
    [("in/*.txt", []), (["in/a.txt"], []), ("rows.py:everything", []), ("rows.py:of_partition", [0]), (["Oslo"], [0])],
)
def test_items_are_inputs_if_they_name_files_whatever_the_partition(project, folder, items, second_night):
    code = """
def everything(): return ["in/a.txt"]
def of_partition(partition): return ["in/a.txt"]
def generate(chunk): yield {"id": [0] * len(chunk.items)}
"""
    project.spec(folder, code=code, source={"python": "rows.py:generate", "items": items}).files(a=1).run(DAYS[0])
    project.run(DAYS[1])
    assert held(folder) == {DAYS[0]: [0], DAYS[1]: second_night}


def test_a_new_primary_does_not_double_what_a_replica_holds(nightly, place):
    with pytest.raises(SpecError, match=f"already holds in partition {DAYS[0]}"):
        nightly.spec(new := place.another(), place, source={"files": "in/**/*.csv"}).run(DAYS[1])
    assert new.head() is None and ids(place) == [1]


@pytest.mark.parametrize("mend", ["run", "sync"])
def test_a_lost_list_of_inputs_is_found_stops_the_night_and_is_mended(cli, nightly, place, mend, monkeypatch, tmp_path):
    cli.json("sync", place.location, (copy := place.another()).location)
    (path,) = [path for path in place.files() if path.startswith("_shardmill/inputs/")]
    place.flip_byte(path, 12)
    assert f"{path} is damaged" in cli.error("verify", place.location)
    monkeypatch.setenv("SHARDMILL_CACHE", str(tmp_path / "another machine"))
    with pytest.raises(DamagedError, match=f"Run or push partition {DAYS[0]} again, or sync it"):
        nightly.run(DAYS[1])

    nightly.run(DAYS[0]) if mend == "run" else cli.json("sync", copy.location, place.location)
    assert nightly.run(DAYS[1]).rows == 0 and cli.json("verify", place.location)["ok"]


def test_the_inputs_are_still_known_when_head_and_log_are_rebuilt_from_the_shards(project, folder):
    deliver(project.spec(folder, source={"files": "in/*.csv"}), a=1).run(DAYS[0])
    shutil.rmtree(folder.root / "_shardmill/log")
    folder.put("_shardmill/head.json", None)
    assert shardmill.Repository(folder.location).verify(repair=True).ok
    deliver(project, b=2).run(DAYS[1])
    assert held(folder) == {DAYS[0]: [1], DAYS[1]: [2]}


def test_gc_keeps_the_lists_that_a_snapshot_needs_and_no_other(nightly, place):
    repository = shardmill.Repository(place.location)
    repository.tag("first")
    for value in (2, 3):
        deliver(nightly, a=value).run(DAYS[0], replace=True)
    repository.gc(0)
    lists = [path for path in place.files() if path.startswith("_shardmill/inputs/")]
    assert len(lists) == (3 if isinstance(place, Repo) else 2)
    repository.restore("first")
    assert deliver(nightly, a=1).run(DAYS[1]).rows == 0


@pytest.mark.slow
def test_thirty_nights_with_kills_a_backfill_and_a_race_hold_each_row_once(project, folder):
    code = """
import os, signal
def generate(chunk):
    if os.environ.get("DIE_AT") == str(chunk.index):
        os.kill(os.getpid(), signal.SIGKILL)
    yield {"id": [10 * int(item.read_bytes()) + row for item in chunk.items for row in range(10)]}
"""
    source = {"python": "rows.py:generate", "items": "in/*.txt", "items_per_chunk": 1}
    project.spec(folder, copy := folder.another(), code=code, source=source)
    draw, numbers = random.Random(0), itertools.count()
    missed = DAYS[10:15]
    order = [day for day in DAYS if day not in missed]
    order[15:15] = draw.sample(missed, len(missed))

    def arrive(count):
        project.files(**{f"f{number}": number for number in itertools.islice(numbers, count)})

    for position, day in enumerate(order):
        if position % 6 == 1:
            arrive(3)
            command = [sys.executable, "-m", "shardmill", "run", project.path, "--partition", day]
            assert subprocess.run(command, env=os.environ | {"DIE_AT": "2"}).returncode == -signal.SIGKILL
        if position % 6 == 3:
            arrive(1)
            slower = project.planned(day)
            project.run(order[position + 1])
            complete(slower)
        arrive(draw.randint(0 if position else 1, 2))
        project.run(day)

    assert sorted(ids(folder)) == sorted(copy.globbed()) == list(range(10 * next(numbers)))
    assert list(folder.published()) == DAYS and shardmill.Repository(project.path).verify(deep=True).ok


@pytest.mark.slow
def test_with_100_000_inputs_held_the_head_is_small_and_a_night_reads_only_the_new_files(project, folder, opened_files):
    code = "def generate(chunk): yield {'id': [int(item.read_bytes()) for item in chunk.items[:10]]}"
    source = {"python": "rows.py:generate", "items": "in/*.txt", "items_per_chunk": 50_000}
    project.spec(folder, code=code, source=source)
    (project.folder / "in").mkdir()
    for number in range(100_000):
        (project.folder / f"in/{number}.txt").write_text(str(number))
    project.run(DAYS[0])

    project.files(**{f"new{number}": number for number in range(10)})
    opened_files.clear()
    project.run(DAYS[1])
    read = {Path(file).stem for file in map(str, opened_files) if file.endswith(".txt") and "/in/" in file}
    assert read == {f"new{number}" for number in range(10)}
    assert held(folder)[DAYS[1]] == list(range(10)) and len(folder.head()) < 2000


@pytest.mark.parametrize("first", [0, 1])
def test_a_file_that_grows_while_its_night_is_under_way_is_not_published_twice(project, folder, first):
    planned = deliver(project.spec(folder, source={"files": "in/*.csv"}), a=1).planned(DAYS[0])
    work(planned, planned.plan.chunks)
    runs = [planned, deliver(project, a="1\n2").planned(DAYS[1])]
    complete(runs[first])
    with pytest.raises(CheckError, match="another version of one of this run's inputs"):
        complete(runs[1 - first])
    for day in DAYS[:2]:
        project.run(day)
    assert sorted(ids(folder)) == [1, 2]
