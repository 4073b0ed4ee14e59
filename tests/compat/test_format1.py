"""From format 1 to format 2."""

import json

import pytest

import shardmill
from shardmill import Repository, ShardmillError
from tests.support.faults import READS, Outage
from tests.support.projects import ids
from tests.support.releases import REST_OF_EARLY_EPOCH, resumed, store_fixture, store_replaced

CENTURY = "36500d"  # the fixtures' own times must stay within the grace period


def format_of(place):
    return json.loads(place.head())["format"]


def test_reading_gc_and_a_write_that_changes_nothing_never_upgrade(cli, place, tmp_path):
    store_replaced(place)
    head = place.head()
    cli.json("verify", place.location, "--deep", "--repair")
    cli.json("pull", place.location, tmp_path / "pulled")
    cli.json("sync", tmp_path / "pulled", place.location)
    assert not shardmill.push({"id": [20, 21]}, place.location, "c").changed
    assert not shardmill.push({"id": [20, 21]}, place.location).changed
    assert "has no partition b" in cli.error("drop", place.location, "--partition", "b")
    files = place.files()
    assert "in format 1, which `gc` leaves alone" in cli("gc", place.location, "--grace", "0").out
    assert place.files() == files
    assert place.head() == head and ids(place) == [100, 101, 20, 21]
    assert not [path for path in place.files() if "/log/" in path or "/pending/" in path]


def test_the_advice_of_gc_upgrades_and_the_history_files_stay_for_one_grace_period(cli, object_store):
    def history():
        return [path for path in object_store.files() if "/history/" in path]

    records = store_replaced(object_store) or history()
    assert records and cli.follow(cli("gc", object_store.location).out) == 1 and format_of(object_store) == 2
    Repository(object_store.location).gc("1h")
    assert history() == records
    Repository(object_store.location).gc(0)
    assert history() == [] and ids(object_store) == [100, 101, 20, 21]


def test_the_first_change_upgrades_with_a_warning_and_touches_no_shard(place, caplog):
    revision = store_replaced(place)
    stamps = place.stamps()
    (warning,) = shardmill.push({"id": [30]}, place.location, "d").warnings
    assert "will no longer read it" in warning and caplog.text.count(warning) == 1
    assert format_of(place) == 2 and stamps.items() < place.stamps().items()
    assert shardmill.push({"id": [40]}, place.location, "e").warnings == ()

    Repository(place.location).gc(CENTURY)
    assert resumed(place, revision) == resumed(place, None) == REST_OF_EARLY_EPOCH
    assert Repository(place.location).verify(deep=True).ok


def test_what_format_1_had_replaced_expires_after_the_upgrade_too(object_store):
    store_replaced(object_store)
    shardmill.push({"id": [30]}, object_store.location, "d")
    Repository(object_store.location).gc(0)
    assert not [path for path in object_store.files() if "/held/" in path]
    with pytest.raises(ShardmillError, match="has expired"):
        resumed(object_store, None)


@pytest.mark.parametrize("after_applying", [False, True])
@pytest.mark.slow
def test_an_upgrade_cut_short_at_any_request_leaves_a_dataset_that_opens_whole(place, after_applying, monkeypatch):
    outage, formats = Outage(place, monkeypatch), set()

    def drop(target):
        Repository(target.location).drop("c")

    store_replaced(place)
    outage.end()
    drop(place)
    for step, name in enumerate(outage.steps()):
        if after_applying and name in READS:
            continue
        revision = store_replaced(target := place.another())
        outage.begin(step, after_applying)
        with pytest.raises(ShardmillError, match=Outage.MESSAGE):
            drop(target)
        outage.end()
        formats.add(format_of(target))
        assert ids(target) in ([100, 101, 20, 21], [100, 101]), f"after dying at step {step}, {name}"
        assert resumed(target, revision) == REST_OF_EARLY_EPOCH
        shardmill.push({"id": [30]}, target.location, "d")
        assert target.globbed() == ids(target) and Repository(target.location).verify().ok
    assert formats == {1, 2}


@pytest.mark.parametrize("by", ["the same rows", "new rows", "the advice of verify"])
def test_a_format_1_publish_that_was_cut_short_is_finished(cli, object_store, by):
    store_replaced(object_store)
    files = object_store.files()
    for path in [path for path in files if "partition=a" in path]:  # as they were before the shards were moved
        is_held = path.endswith(".held")
        other = path.replace("_shardmill/held", "data").replace(".held", ".parquet")
        other = other if is_held else path.replace("data", "_shardmill/held").replace(".parquet", ".held")
        object_store.put(path, None)
        object_store.put(other, files[path])
    assert ids(object_store) == [100, 101, 20, 21] != object_store.globbed()
    if by == "the same rows":
        shardmill.push({"id": [20, 21]}, object_store.location, "c")
    elif by == "new rows":
        shardmill.push({"id": [30]}, object_store.location, "d")
    else:
        assert cli.follow(Repository(object_store.location).verify().problems[0]) == 1
    assert object_store.globbed() == ids(object_store) and Repository(object_store.location).verify().ok
    assert format_of(object_store) == (1 if by == "the same rows" else 2)


def test_an_emptied_dataset_takes_new_rows(folder):
    shardmill.push({"id": [1, 2]}, store_fixture(folder, "format-1-emptied").location, "a")
    assert ids(folder) == folder.globbed() == [1, 2]


def test_a_folder_that_an_earlier_release_pulled_is_kept_current(cli, gcs, folder):
    store_fixture(folder, "format-1-pulled")
    shardmill.Repository(folder.location).sync("gs://bucket/origin")  # which so has that release's shards of a and b
    shardmill.push({"id": [6]}, "gs://bucket/origin", "c")
    assert cli.json("pull", "gs://bucket/origin", folder.location, "--last", "b")["fetched_files"] == 0
    assert format_of(folder) == 1
    assert cli.json("pull", "gs://bucket/origin", folder.location)["fetched_files"] == 1
    assert ids(folder) == [1, 2, 4, 6]
