"""After a purge no stored file has a deleted row, and nothing else is harmed unasked."""

import pytest

import shardmill
from shardmill import Repository, ShardmillError
from shardmill.pipeline.local import complete
from tests.support.authors import BY_ID, DAY, GONE, NEXT, everything_at, row, rows, stored, without
from tests.support.faults import Outage
from tests.support.places import Repo, S3Bucket, load_dataset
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


@pytest.mark.slow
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


NUMBER = 987654321987


@pytest.mark.parametrize(
    ("earlier", "column"),
    [
        ({"uid": [1, NUMBER]}, "uid"),
        ({"user": [1, NUMBER]}, "uid"),
        ({"user": [1, NUMBER]}, "user"),
        ({"meta": [{"user": 1}, {"user": NUMBER}]}, "uid"),
        ({"uid": [None, float(NUMBER)]}, "uid"),
        ({"uid": [[1], [2, NUMBER]]}, "uid"),
        ({"uid": ["1", str(NUMBER)]}, "uid"),
    ],
)
def test_a_copy_is_found_whatever_its_split_and_its_key_were(place, earlier, column):
    repository = Repository(place.location)
    shardmill.push(earlier, place.location, "a", split="prüfung")
    repository.tag("old")
    shardmill.push({"uid": [1, 2]}, place.location, "a", True, "prüfung")
    assert repository.delete(column, 77, purge=True).purged[0].shards == 0 and "old" in repository.tags()
    assert repository.delete(column, NUMBER, purge=True).purged[0].tags == ("old",)
    assert str(NUMBER).encode() not in everything_at(place) and place.globbed("uid") == [1, 2]


def test_staged_shards_and_messages_of_a_failed_run_go_and_its_other_chunks_stay(project, place, tmp_path):
    replica = place.another()
    shardmill.push(rows([0]), place.location, "first")
    project.spec(place, replica, chunks=3).upstream(DAY, rows([1]), rows([2, 3]), rows([4]), fail_at=2)
    with pytest.raises(ShardmillError):
        project.run(DAY)
    assert GONE.encode() in everything_at(replica) and list(tmp_path.glob("cache/failures/*"))
    Repository(project.path).delete("author", GONE, purge=True)
    assert GONE.encode() not in everything_at(place) + everything_at(replica)
    assert not list(tmp_path.glob("cache/failures/*"))
    assert project.upstream().run(DAY).reused_chunks == (0 if isinstance(place, Repo) else 1)
    assert stored(place) == without(range(5))


def test_a_chunk_that_was_begun_before_a_purge_leaves_no_copy_once_it_is_published(project, object_store):
    shardmill.push(rows([0]), object_store.location, "first")
    planned = project.spec(object_store).upstream(DAY, rows([2, 3])).planned(DAY)
    Repository(project.path).delete("author", GONE, purge=True)
    complete(planned)
    assert GONE.encode() not in everything_at(object_store) and stored(object_store) == without([0, 2])


@pytest.mark.parametrize("secret", ["", "0123456789abcdef"])
def test_a_pull_after_a_purge_leaves_no_copy_in_its_folder(cli, folder, monkeypatch, secret):
    pulled = folder.another()
    shardmill.push(rows(range(5)), folder.location, DAY), shardmill.push(rows(range(5, 10)), folder.location, NEXT)
    cli.json("pull", folder.location, pulled.location)
    with monkeypatch.context() as patches:
        patches.setenv("SHARDMILL_RULE_KEY", secret)
        Repository(folder.location).delete("author", GONE)
        patches.delenv("SHARDMILL_RULE_KEY")
        cli.json("pull", folder.location, pulled.location, "--first", NEXT)
        assert stored(pulled) == without(range(10)) and GONE.encode() in everything_at(pulled)
        patches.setenv("SHARDMILL_RULE_KEY", secret)
        Repository(folder.location).delete("author", GONE, purge=True)
    cli.json("pull", folder.location, pulled.location, "--first", NEXT)
    assert stored(pulled) == without(range(10)) and GONE.encode() not in everything_at(pulled)


def test_a_purge_ends_though_a_users_branch_keeps_old_commits_and_so_does_the_next(hub):
    repository = Repository(hub.location)
    shardmill.push(rows([1]), hub.location, "a")
    repository.tag("v0")
    shardmill.push(rows([2, 3, 4]), hub.location, "b")
    hub.repo.branches["dev"] = hub.repo.branches["main"]
    (purged,) = repository.delete("author", GONE, purge=True).purged
    assert purged.revisions == ("v0",) and "revision dev" in str(purged) and stored(hub, snapshot="v0") == [row(1)]
    assert repository.delete("author", GONE, purge=True).purged[0].shards == 0
    repository.delete("author", "writer-two", purge=True)
    assert b"writer-two" not in everything_at(hub) and stored(hub) == [row(1), row(4)]


@pytest.mark.parametrize("route", ["super-squash", "commit"])
def test_a_purge_goes_on_past_a_destination_that_fails_and_says_so(folder, hub, route):
    last = folder.another()
    locations = [folder.location, hub.location, last.location]
    shardmill.push(rows(range(5)), locations, "a")
    hub.server.fail_next(status=403, matching=route, times=100)
    with pytest.raises(ShardmillError, match=f"{hub.location} is not purged") as failure:
        Repository(locations).delete("author", GONE, purge=True)
    assert str(failure.value).count("Destroyed 1 shard") == 2
    assert GONE.encode() not in everything_at(folder) + everything_at(last)
    hub.server.faults.clear()
    Repository(locations).delete("author", GONE, purge=True)
    assert GONE.encode() not in everything_at(hub)


def test_a_purge_reads_each_manifest_that_it_leaves_once(gcs):
    shardmill.push(rows([1]), gcs.location, "clean"), shardmill.push(rows([2, 3]), gcs.location, "other")
    gcs.server.requests.clear()
    Repository(gcs.location).delete("author", GONE, purge=True)
    assert sum("manifests%2Fclean%2F" in request.target for request in gcs.server.requests) == 1
