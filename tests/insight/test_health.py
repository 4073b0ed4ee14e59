"""What `status` finds. Its advice is followed, and must leave the dataset healthy."""

import json
import re
from datetime import datetime, timedelta

import numpy as np
import pytest

import shardmill
from shardmill.errors import ShardmillError
from tests.support.health import Page, publish
from tests.support.nights import NIGHTLY, NOW, night
from tests.support.projects import ids


@pytest.fixture
def later(monkeypatch):
    """Make the assessment believe that some time has passed."""

    def move(**delay):
        class Clock(datetime):
            @classmethod
            def now(cls, zone):
                return datetime.now(zone) + timedelta(**delay)

        monkeypatch.setattr("shardmill.insight.status.datetime", Clock)

    return move


@pytest.fixture
def mend(cli):
    """Check that `status` asks for attention, run each finding's one command, and return what it said."""

    def run(target):
        before = cli("status", target)
        assert before.code == 1 and "attention" in before.out.splitlines()[0], before.out
        for finding in shardmill.Repository(target).status().attention:
            (command,) = finding.commands
            cli.follow(f"`{command}`")
        after = cli("status", target)
        assert after.code == 0 and "Healthy" in after.out, after.out
        return before.out

    return run


def test_a_sound_nightly_dataset_is_healthy(cli, project, place):
    publish(project.spec(place, schedule=NIGHTLY), 1, 0)
    status = cli.json("status", project.path)
    assert (status["ok"], status["attention"], status["notes"], status["rows"]) == (True, [], [], 20)


def test_a_pipeline_that_has_stopped_needs_attention(project, gcs, hub, mend):
    publish(project.spec(gcs, hub, schedule=NIGHTLY), 6, 4, 3)
    for ago in (5, 2, 1, 0):
        project.upstream(night(ago), range(10))
    said = mend(project.path)
    assert "4 partitions are missing" in said and f"{night(5)}, {night(2)} to {night(0)}." in said
    assert "paused or failing" in said and len(ids(hub)) == 70


def test_one_missing_night_gets_its_own_command_and_a_dropped_one_is_not_missed(cli, project, folder, mend):
    publish(project.spec(folder, schedule=NIGHTLY), 3, 2, 0).upstream(night(1), range(10))
    cli.json("drop", project.path, "--partition", night(2))
    assert f"--partition {night(1)}` makes it" in mend(project.path)
    assert f"Note: Partition {night(2)} was dropped." in cli("status", project.path).out
    assert cli("run", project.path, "--missing").out == "No partition is missing.\n"


def test_a_weekly_dataset_misses_no_days_with_its_spec_or_without(project, folder):
    weekly = f"{NIGHTLY[:-1]}{(NOW - timedelta(hours=6)):%w}"
    publish(project.spec(folder, schedule=weekly), 21, 14, 7, 0)
    for target in (project.path, folder.location):
        status = shardmill.Repository(target).status()
        assert status.ok and status.notes == ()


@pytest.mark.parametrize(
    ("keys", "missing"),
    [
        ({"day_offset": -1}, [2, 1]),
        ({"start_date": night(1)}, [1, 0]),
        ({"schedule": f"{NOW.minute} {NOW.hour} * * *", "start_date": f"{NOW:%Y-%m-%d}"}, []),  # only just due
    ],
)
def test_what_is_due_follows_the_spec(project, folder, keys, missing):
    publish(project.spec(folder, **{"schedule": NIGHTLY} | keys), 3)
    assert shardmill.Repository(project.path).status().missing == tuple(map(night, missing))


def test_without_a_schedule_a_gap_is_only_noted(project, folder):
    publish(project.spec(folder), 9, 8, 5)
    status = shardmill.Repository(folder.location).status()
    assert status.ok and f"{night(7)} to {night(6)}" in status.notes[0].text


def test_nights_that_a_spec_may_skip_are_only_noted_until_they_are_the_latest(project, folder, tmp_path):
    source = {"files": f"{tmp_path}/{{partition}}.csv", "wait": {"timeout": "1m", "then": "skip"}}
    project.spec(folder, schedule=NIGHTLY, source=source)
    for ago in (3, 1):
        (tmp_path / f"{night(ago)}.csv").write_text("id\n1\n")
        project.run(night(ago))
    status = shardmill.Repository(project.path).status()
    assert status.missing == (night(0),) and status.notes[0].partitions == (night(2),)


def test_a_derived_dataset_misses_what_its_upstream_has(project, folder, mend, later):
    publish(project.spec(folder, name="raw"), 2, 1, 0)
    derived = project.folder / "derived.yaml"
    derived.write_text("{name: derived, after: raw, source: {python: 'rows.py:generate'}, destinations: {to: out}}")
    shardmill.run(derived, night(2))
    assert shardmill.Repository(derived).status().ok  # its runs may not have begun yet
    later(hours=2)
    assert f"which raw has published: {night(1)} to {night(0)}." in mend(derived)
    project.path.unlink()
    assert "no sound spec" in shardmill.Repository(derived).status().attention[0].text


@pytest.mark.parametrize("keys", [{}, {"schedule": NIGHTLY}])
def test_a_dataset_that_was_never_published_is_not_healthy(project, place, mend, keys):
    project.spec(place, code="def generate(chunk): yield {'id': [1]}", **keys)
    mend(project.path)


def test_a_finding_does_not_grow_old(folder, later):
    noise = [np.random.default_rng(seed).random(20_000) for seed in range(3)]
    for ago, values in enumerate([np.zeros(20_000), *noise]):
        shardmill.push({"x": values}, folder.location, night(ago))
    later(days=400)
    (finding,) = shardmill.Repository(folder.location).status().attention
    assert finding.partitions == (night(0),) and "a size ratio of 0.0" in finding.text


@pytest.mark.parametrize(
    ("keys", "columns", "change"),
    [
        ({"allow_new_columns": True}, ["id", "x", "extra"], '"extra" is new'),
        ({"allow_new_columns": True}, ["id"], '"x" is gone'),
        ({"columns": {"x": {"keep_bits": 4}}}, ["id", "x"], '"x" is now rounded'),
    ],
)
def test_a_change_of_columns_needs_attention(project, folder, mend, keys, columns, change):
    values = [number / 7 for number in range(500)]
    project.spec(folder).run(night(1), {"id": values, "x": values})
    project.spec(folder, **keys).run(night(0), dict.fromkeys(columns, values))
    said = mend(project.path)
    assert f"{night(0)} is unusual: its columns are not those of {night(1)}" in said and change in said


def test_a_change_in_the_shares_of_the_splits_needs_attention(folder, mend):
    shardmill.push({"id": range(500)}, folder.location, night(1))
    shardmill.push({"id": range(500, 950)}, folder.location, night(0))
    shardmill.push({"id": range(950, 1000)}, folder.location, night(0), split="test")
    assert "test goes from 0.0% of the rows to 10.0%" in mend(folder.location)


def test_a_small_split_that_is_empty_by_chance_is_no_change(project, folder):
    publish(project.spec(folder, splits={"train": 0.98, "test": 0.02}), *range(8), rows=40)
    assert 0 < len({path.split("/")[2] for path in folder.shards() if "/test/" in path}) < 8
    assert shardmill.Repository(project.path).status().ok


def test_a_destination_that_lags_is_brought_level(project, gcs, hub, mend):
    publish(project.spec(gcs, hub), 2)
    publish(project.spec(gcs), 1, 0)
    assert f"lacks 2 partitions ({night(1)}, {night(0)})" in mend(project.spec(gcs, hub).path)


@pytest.mark.parametrize("copies", [1, 2])
def test_a_damaged_shard_is_mended_from_a_copy_or_made_again(project, place, mend, copies):
    publish(project.spec(*[place, place.another()][:copies]), 0)
    place.put(min(place.shards()), None)
    assert ("shardmill sync" if copies == 2 else "shardmill run") in mend(project.path)


def test_a_damaged_primary_still_gets_a_page_with_the_replicas_figures(project, gcs, hub, tmp_path, mend):
    publish(project.spec(gcs, hub), 1, 0)
    assert Page(project.path, tmp_path / "page.html").status.ok
    gcs.flip_byte("_shardmill/head.json", 30)
    page = Page(project.path, tmp_path / "page.html")
    assert "1 thing needs attention" in page.text and "Healthy" not in page.text
    assert f"The figures are those of {hub.location}" in page.text
    mend(project.path)


@pytest.mark.parametrize("part", ["manifests", "log", "head.json"])
def test_damage_at_the_only_destination_still_gets_a_page(project, folder, tmp_path, mend, part):
    publish(project.spec(folder), 1, 0)
    folder.flip_byte(min(path for path in folder.files() if path.startswith(f"_shardmill/{part}")), 30)
    assert "is damaged" in Page(project.path, tmp_path / "page.html").text
    mend(project.path)


@pytest.mark.parametrize("status", [403, 503])
@pytest.mark.parametrize("is_primary", [True, False])
@pytest.mark.slow
def test_a_destination_that_does_not_answer_is_one_finding(cli, project, folder, gcs, tmp_path, status, is_primary):
    publish(project.spec(*([gcs, folder] if is_primary else [folder, gcs])), 0)
    gcs.server.fail_always(status=status)
    page = Page(project.path, tmp_path / "page.html")
    (finding,) = page.status.attention
    assert f"{gcs.location}: it does not answer" in finding.text and page.status.rows == 10
    verified = cli("verify", project.path)
    assert verified.code == 1 and finding.text in verified.err and f"{folder.location}: sound" in verified.out


def test_a_location_with_no_dataset_does_not_leave_an_old_page_standing(project, folder, tmp_path):
    publish(project.spec(folder), 0)
    Page(folder.location, file := tmp_path / "page.html")
    with pytest.raises(ShardmillError, match="holds no shardmill dataset"):
        Page(folder.another().location, file)
    assert "Nothing has been published" in file.read_text()


def test_a_run_that_failed_is_shown_with_its_progress_and_finished_with_its_params(project, place):
    project.spec(place, source={"python": "rows.py:generate", "chunks": 3, "params": {"word": "a"}})
    project.upstream("v1", [1], [2], [3], fail_at=2)
    with pytest.raises(ShardmillError, match="the upstream service is down"):
        project.run("v1", params={"word": "it's 5"})
    project.upstream().calls()
    (finding,) = shardmill.Repository(project.path).status().attention
    assert re.search(
        r"v1 is unfinished. It failed at .* 2 of 3 chunks done.* values that it had for word", finding.text
    )
    project.run("v1", params={"word": "it's 5"})
    assert project.calls() == [2] and shardmill.Repository(project.path).status().ok


def test_a_silent_run_is_under_way_at_first_and_later_needs_attention(project, folder, mend, later):
    publish(project.spec(folder, schedule=NIGHTLY), 1).upstream(night(0), range(10)).planned(night(0))
    status = shardmill.Repository(project.path).status()
    assert status.ok and "seems to be under way: 0 of 1 chunk done" in status.notes[0].text
    later(hours=2)
    assert "has shown no progress since" in mend(project.path)


def test_a_location_without_its_spec_says_what_it_could_not_check(cli, project, folder):
    publish(project.spec(folder, schedule=NIGHTLY), 5)
    assert "the schedule could not be checked" in cli("status", folder.location).out
    assert "could not be checked" not in cli("status", project.path).out


def test_unknown_rows_are_not_zero(cli, project, gcs):
    publish(project.spec(gcs), 0)
    gcs.server.fail_always(status=403)
    status = shardmill.Repository(project.path).status()
    assert (status.rows, status.partitions) == (None, None) and "its rows are unknown" in status.summary


def test_the_cause_of_a_failure_is_known_where_it_ran_and_only_its_kind_elsewhere(
    project, place, monkeypatch, tmp_path
):
    with pytest.raises(ShardmillError):
        project.spec(place).upstream("v1", [1], fail_at=0).run("v1")
    assert "the upstream service is down" in str(shardmill.Repository(project.path).status())
    assert not any(b"upstream service" in data for data in place.files().values())
    monkeypatch.setenv("SHARDMILL_CACHE", str(tmp_path / "another machine"))
    assert "The cause: its generator raised RuntimeError." in str(shardmill.Repository(project.path).status())


def test_a_run_that_failed_before_its_plan_gives_its_cause_to_the_missing_night(cli, project, folder, tmp_path):
    project.spec(folder, schedule=NIGHTLY, source={"files": f"{tmp_path}/{{partition}}.csv"})
    for ago in (3, 1):
        (tmp_path / f"{night(ago)}.csv").write_text(f"id\n{ago}\n")
    project.run(night(3))
    ended = cli("run", project.path, "--missing", "--json")
    assert ended.code == 1 and list(json.loads(ended.out)["failed"]) == [night(2), night(0)] and ids(folder) == [3, 1]
    assert "2 of the 3 missing partitions could not be made" in ended.err
    assert f"The last run of {night(0)} here failed:" in cli("status", project.path).out
    cli.follow(ended.err.splitlines()[-1])
    assert shardmill.Repository(project.path).status().missing == (night(0),)


def test_a_derived_day_is_refused_while_its_upstream_lacks_it(project, folder):
    publish(project.spec(folder, name="raw"), 1).upstream(night(0), [7])
    derived = project.folder / "derived.yaml"
    derived.write_text("{name: derived, after: raw, source: {python: 'rows.py:generate'}, destinations: {to: out}}")
    with pytest.raises(ShardmillError, match=f"runs after raw, which has no partition {night(0)}"):
        shardmill.run(derived, night(0))
    assert shardmill.run(derived, night(0), force=True).rows == 1
