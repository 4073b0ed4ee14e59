"""After a purge no stored file has a deleted row, and nothing else is harmed unasked."""

import pytest

import shardmill
from shardmill import Repository, ShardmillError
from tests.support.authors import BY_ID, DAY, GONE, NEXT, everything_at, row, rows, stored, without
from tests.support.faults import Outage
from tests.support.places import S3Bucket, load_dataset
from tests.support.projects import opened


@pytest.mark.slow
@pytest.mark.parametrize("after_applying", [False, True])
def test_a_purge_that_is_cut_short_at_any_step_is_finished_by_running_it_again(place, monkeypatch, after_applying):
    monkeypatch.setenv("SHARDMILL_RETRY_WAIT", "0")
    stride = 67 if isinstance(place, S3Bucket) else 23 if place.server else 2
    for step in range(after_applying, 1000, stride):
        places = [place.another(), place.another()]
        locations = [one.location for one in places]
        shardmill.push(rows(range(10)), locations, "a")
        with monkeypatch.context() as patches:
            outage = Outage(places[0], patches)
            outage.begin(step, after_applying)
            try:
                Repository(locations).delete("author", GONE, purge=True)
                is_done = True
            except ShardmillError:
                is_done = False
            outage.end()
        Repository(locations).delete("author", GONE, purge=True)
        assert all(stored(one) == without(range(10)) and GONE.encode() not in everything_at(one) for one in places)
        assert Repository(locations).verify().ok and len(Repository(locations).deletions()) == 1
        if is_done:
            break
    assert 5 < step < 999


def test_after_a_purge_no_file_has_such_a_row_nor_after_a_backfill_a_restore_and_a_sync(cli, project, folder, gcs, hub):
    places = [folder, gcs, hub]
    project.spec(*places, chunks=2, **BY_ID)
    repository = Repository(project.path)
    clean = project.run("2026-01-04", rows([1, 2]), rows([4])).snapshot
    repository.tag("clean")
    project.run(DAY, rows(range(10, 30)), rows([30]))
    repository.tag("v1")
    last = project.run(DAY, rows(range(30, 50)), rows([50])).snapshot
    with pytest.raises(ShardmillError):
        project.upstream(NEXT, rows(range(60, 70)), rows([70]), fail_at=1).run(NEXT)
    backup = folder.another()
    repository.sync(backup.location)
    arguments = ["delete", project.path, "--column", "author", "--value", GONE, "--purge"]
    files = [everything_at(one) for one in places]
    assert all(GONE.encode() in found for found in files)
    assert "Would delete 4 rows" in cli(*arguments, "--dry-run").out and files == list(map(everything_at, places))

    result = cli(*arguments)
    assert result.err.count("These will expire: 2 snapshots") == 3 == result.err.count("tag v1") and last in result.err
    assert all(words in result.out for words in ("soft-deleted objects", "downloads", "derived", "pull requests"))

    def check(*numbers):
        for one in places:
            assert GONE.encode() not in everything_at(one) and stored(one) == without([1, 2, 4, *numbers])
        assert repository.verify(deep=True).ok

    check(*range(30, 51))
    assert repository.tags() == {"clean": clean} and stored(hub, snapshot="clean") == without([1, 2, 4])
    project.upstream().run(NEXT)
    project.run(DAY, force=True)
    check(*range(30, 51), *range(60, 71))
    assert "has expired" in cli.error("restore", project.path, "--snapshot", last)
    for one in places:
        assert "keeps out of" in cli.error("sync", backup.location, one.location, "--partition", DAY)
    repository.restore("clean")
    check()


def test_a_purge_of_values_that_no_copy_has_leaves_the_history(hub):
    first = shardmill.push(rows([1]), hub.location, "a").snapshot
    shardmill.push(rows([2]), hub.location, "a", replace=True)
    (purged,) = Repository(hub.location).delete("author", GONE, purge=True).purged
    assert (purged.shards, purged.snapshots) == (0, ()) and stored(hub, snapshot=first) == [row(1)]


def test_a_repo_whose_history_is_squashed_while_it_is_looked_at_is_not_taken_for_unused(hub):
    shardmill.push(rows(range(4)), hub.location)
    destination = opened(hub.location)
    hub.server.before_next(".*", destination.storage.squash, matching="head.json")
    assert not destination.is_unused() and not hub.server.faults[0].times


def test_a_purge_that_would_harm_another_config_is_refused_and_names_it(cli, hub):
    text, other, twin = (f"{hub.location}/{name}" for name in ("text", "other", "twin"))
    for location in (text, twin):
        shardmill.push(rows(range(5)), location, "a")
    for number in (1, 2):
        shardmill.push(rows([number]), other, "a", replace=True)
        Repository(other).tag(f"v{number}")
    arguments = ["delete", text, "--column", "author", "--value", GONE, "--purge"]
    assert "would also destroy twin/data/" in cli.error(*arguments)
    Repository(twin).delete("author", GONE)
    assert "config other, twin would lose" in cli.error(*arguments) and not Repository(text).deletions()

    assert cli(*arguments, "--expire", "other", "--expire", "twin").code == 0
    assert GONE.encode() not in everything_at(hub) and list(Repository(other).tags()) == ["v2"]
    assert load_dataset(hub, name="other", revision="other-v2")["train"]["id"] == [2]
    assert all(Repository(location).verify(deep=True).ok for location in (text, other, twin))
