"""Damaged metadata is called damaged, stops every writer, costs no file, and can be mended as the message says."""

import json
import re

import pytest

import shardmill
from shardmill import ShardmillError
from shardmill.metadata.records import name_of_bytes
from shardmill.pipeline.local import complete
from tests.support.damage import HEAD, filled, paths_in
from tests.support.faults import before_first_write
from tests.support.places import parquet_bytes
from tests.support.projects import GENERATOR, ids
from tests.support.releases import store_fixture

STRAY = "data/train/partition=z/000000000-0123456789abcdef.parquet"


HARM = {
    "one bit": lambda head: head.replace(b'"partitions"', b'"partitionr"'),
    "emptied": lambda head: b'{"format":1}',
    "cut": lambda head: head[:40],
    "blank": lambda head: b"",
}


@pytest.mark.parametrize("format", [1, 2])
@pytest.mark.parametrize("harm", HARM)
def test_a_damaged_head_stops_everything_until_it_is_repaired(cli, place, harm, format):
    filled(place, format)
    files = place.files()
    place.put(HEAD, HARM[harm](place.head()))
    damaged = place.files()
    with pytest.raises(ShardmillError, match=r"head\.json is damaged"):
        shardmill.load(place.location)
    with pytest.raises(ShardmillError, match=r"head\.json is damaged"):
        shardmill.push({"id": [1]}, place.location, "d")
    for command in (["gc", "--grace", "0"], ["drop", "--partition", "a"], ["inspect"], ["verify"]):
        message = cli.error(command[0], place.location, *command[1:])
        assert "head.json is damaged" in message
    assert place.files() == damaged

    assert cli.follow(message) == 1
    assert ids(place) == place.globbed() == [100, 101, 20, 21]
    assert files.keys() <= place.files().keys()


def test_no_single_bit_of_a_head_can_change_unnoticed(folder):
    shardmill.push({"id": [1]}, folder.location, "a")
    head = folder.head()
    for position in range(len(head)):
        folder.put(HEAD, head[:position] + bytes([head[position] ^ 1 << position % 8]) + head[position + 1 :])
        with pytest.raises(ShardmillError, match="is damaged"):
            shardmill.load(folder.location)


def test_an_earlier_head_that_was_put_back_is_damage(cli, place):
    shardmill.push({"id": [1]}, place.location, "a")
    earlier = place.head()
    shardmill.push({"id": [2]}, place.location, "b")
    place.put(HEAD, earlier)
    with pytest.raises(ShardmillError, match="the log has later commits"):
        shardmill.push({"id": [3]}, place.location, "c")
    cli.follow(cli.error("gc", place.location, "--grace", "0"))
    assert ids(place) == [1, 2]


@pytest.mark.parametrize("format", [1, 2])
def test_a_head_that_is_deleted_during_a_run_refuses_the_publish(cli, project, place, format):
    project.spec(filled(place, format), code=GENERATOR).upstream("d", [30])
    run = project.planned("d")
    place.put(HEAD, None)
    with pytest.raises(ShardmillError, match=r"head\.json is not there, though there are shards") as refusal:
        complete(run)
    assert place.head() is None
    cli.follow(str(refusal.value))
    project.run("d")
    assert ids(place) == place.globbed() == [100, 101, 20, 21, 30]


def test_a_head_that_is_deleted_at_the_moment_of_the_commit_refuses_it(cli, place, monkeypatch):
    shardmill.push({"id": [1]}, place.location, "a")
    before_first_write(place, monkeypatch, "head.json", lambda: place.put(HEAD, None))
    with pytest.raises(ShardmillError, match=r"head\.json is not there") as refusal:
        shardmill.push({"id": [2]}, place.location, "b")
    assert place.globbed() == [1]
    advice = str(refusal.value)
    if not hasattr(place, "repo"):  # its record was stored, and might have landed
        question = cli.error("verify", place.location, "--repair")
        assert "keeps the push of partition b" in question
        advice = question.splitlines()[-1]
    cli.follow(advice)
    assert ids(place) == [1]
    shardmill.push({"id": [2]}, place.location, "b")
    assert ids(place) == place.globbed() == [1, 2]


@pytest.mark.parametrize("rows", [[1, 2], [3]], ids=["the same rows", "other rows"])
@pytest.mark.parametrize("content", [None, b'{"spl'], ids=["missing", "cut"])
def test_running_a_partition_again_mends_its_manifest(cli, project, place, content, rows):
    project.spec(place).run("a", [1, 2])
    place.put(paths_in(place, "manifests")[0], content)
    assert "Run or push partition a again" in cli.error("verify", place.location)
    project.run("b", [7])
    cli.json("gc", place.location, "--grace", "0")
    project.run("a", rows)
    assert ids(place) == place.globbed() == [*rows, 7]
    assert cli.json("verify", place.location, "--deep")["ok"]


def test_pushing_again_mends_a_manifest_unless_that_would_lose_another_split(place):
    shardmill.push({"id": [1]}, place.location, "a")
    place.put(paths_in(place, "manifests")[0], None)
    shardmill.push({"id": [1]}, place.location, "a")
    assert ids(place) == [1]
    shardmill.push({"id": [2]}, place.location, "a", split="test")
    place.put(f"_shardmill/manifests/a/{place.published()['a']}.json", b"")
    with pytest.raises(ShardmillError, match="would lose split test"):
        shardmill.push({"id": [1]}, place.location, "a")
    assert sorted(place.globbed()) == [1, 2]


@pytest.mark.parametrize("numbers", [[0], [3], [4], [1, 3]])
def test_a_damaged_log_is_reported_and_the_advice_mends_it(cli, place, numbers):
    records = paths_in(filled(place, 2), "log")
    for number in numbers:
        place.put(records[number], place.files()[records[number]][:30])
    assert ids(place) == [100, 101, 20, 21]
    message = cli.error("verify", place.location)
    assert f"{records[numbers[-1]]} is damaged" in message
    cli.follow(message)
    cli.json("gc", place.location, "--grace", "0")
    place.put(HEAD, None)
    assert "from its log" in cli("verify", place.location, "--repair").out
    assert ids(place) == place.globbed() == [100, 101, 20, 21]


def test_a_damaged_history_record_of_format_1_is_reported_and_the_advice_mends_it(cli, object_store):
    record = paths_in(filled(object_store, 1), "history")[0]
    object_store.put(record, object_store.files()[record][:30])
    files = object_store.files()
    cli.json("gc", object_store.location, "--grace", "0")
    assert object_store.files().items() >= files.items()
    error = cli.error("verify", object_store.location)
    assert f"{record} is damaged" in error
    cli.follow(error)
    cli.json("gc", object_store.location, "--grace", "0")
    assert ids(object_store) == [100, 101, 20, 21] and paths_in(object_store, "held") == []


def test_a_shard_that_no_commit_removed_stays_and_is_reported(cli, place):
    beside = STRAY.replace("=z", "=a")
    shardmill.push({"id": [1]}, place.location, "a")
    for path in (STRAY, beside):
        place.put(path, parquet_bytes({"id": [9]}))
    shardmill.push({"id": [2]}, place.location, "a", replace=True)
    cli.json("drop", place.location, "--partition", "a")
    (collected,) = cli.json("gc", place.location, "--grace", "0")["destinations"].values()
    assert sorted(place.shards()) == collected["unknown"] == [beside, STRAY]


def with_new_field_in_manifest(place):
    """As a later release might write it, with its own spacing too."""
    old = f"_shardmill/manifests/a/{place.published()['a']}.json"
    manifest = json.loads(place.files()[old])
    manifest["splits"]["train"]["shards"][0]["origin"] = "a later release"
    data = json.dumps(manifest, indent=1).encode()
    place.put(re.sub(r"\w+\.json", f"{name_of_bytes(data)}.json", old), data)
    place.edit_head(lambda head: head["partitions"]["a"].update(manifest=name_of_bytes(data)))
    return data


def test_a_manifest_with_an_unknown_field_is_read_and_copied_byte_for_byte_or_refused(cli, place, tmp_path):
    shardmill.push({"id": [1]}, place.location, "a")
    data = with_new_field_in_manifest(place)
    pushed, synced = place.another(), place.another()
    shardmill.push({"id": [1]}, [place.location, pushed.location], "a")
    cli.json("sync", place.location, synced.location)
    for copy in (place, pushed, synced):
        assert ids(copy) == [1] and data in copy.files().values()
    with pytest.raises(ShardmillError, match=r"has the field 'splits.train.shards.0.origin'.*Upgrade shardmill"):
        shardmill.push({"id": [2]}, place.location, "a", split="test")
    assert place.published() == synced.published()


@pytest.mark.parametrize(
    "edit",
    [
        lambda head: head.update(owner="a later release"),
        lambda head: head["partitions"]["a"]["splits"]["train"].update(sorted_by="id"),
        lambda head: head.update(writer=5),
    ],
    ids=["field", "inner field", "writer"],
)
def test_a_head_from_a_later_release_is_read_but_never_written(cli, place, edit, tmp_path):
    shardmill.push({"id": [1]}, place.location, "a")
    place.edit_head(edit)
    files, other = place.files(), place.another()
    assert ids(place) == [1] and cli.json("verify", place.location)["ok"]
    assert cli.json("pull", place.location, tmp_path / "pulled")["fetched_files"] == 1
    with pytest.raises(ShardmillError, match="Upgrade shardmill"):
        shardmill.push({"id": [2]}, [other.location, place.location], "b")
    for command in (["gc", "--grace", "0"], ["drop", "--partition", "a"], ["sync", other.location]):
        assert "Upgrade shardmill" in cli.error(command[0], place.location, *command[1:])
    assert place.files() == files and other.head() is None


def test_a_format_1_head_that_does_not_account_for_a_shard_is_damaged(cli, folder):
    store_fixture(folder, "format-1").put(STRAY, parquet_bytes({"id": [9]}))
    assert f"neither it nor any earlier head names {STRAY}" in cli.error("gc", folder.location, "--grace", "0")
    assert STRAY in folder.files()


MISSPELLINGS = {
    "partition": (b'"c":{"manifest"', b'"g":{"manifest"'),
    "repeated partition": (b'"c":{"manifest"', b'"a":{"manifest"'),
    "manifest": (b'"manifest":"ccffe5', b'"manifest":"ccffe7'),
    "split": (b'"train"', b'"traio"'),
    "rows": (b'"rows":2', b'"rows":3'),
}


@pytest.mark.parametrize("what", MISSPELLINGS)
def test_one_wrong_bit_in_a_value_of_a_format_1_head_costs_no_file(cli, place, what):
    filled(place, 1).put(HEAD, place.head().replace(*MISSPELLINGS[what], 1))
    files = {path: data for path, data in place.files().items() if "/runs/" not in path}
    with pytest.raises(ShardmillError, match=r"head\.json is damaged"):
        shardmill.push({"id": [1]}, place.location, "d")
    message = cli.error("gc", place.location, "--grace", "0")
    assert "head.json is damaged" in message and files.items() <= place.files().items()
    cli.follow(message)
    assert ids(place) == [100, 101, 20, 21]


def test_an_earlier_head_that_is_put_back_during_a_run_refuses_the_publish(cli, project, place):
    project.spec(place).run("a", [1])
    earlier = place.head()
    project.run("b", [2])
    run = project.upstream("c", [3]).planned("c")
    place.put(HEAD, earlier)
    with pytest.raises(ShardmillError, match="the log has later commits") as refusal:
        complete(run)
    cli.follow(str(refusal.value))
    project.run("c")
    assert ids(place) == [1, 2, 3]


def test_a_stray_shard_in_format_1_is_named_as_the_one_file_to_move(cli, folder):
    stray = STRAY.replace("=z", "=c")
    filled(folder, 1).put(stray, parquet_bytes({"id": [9]}))
    assert f"move {stray}, which no manifest names, out" in cli.error("verify", folder.location, "--repair")
    folder.put(stray, None)
    assert cli.json("verify", folder.location)["ok"]


def test_verify_names_the_destination_that_can_mend_a_shard(cli, project, gcs, hub):
    project.spec(gcs, hub).run("a", [1])
    gcs.put(min(gcs.shards()), None)
    assert cli.follow(cli.error("verify", project.path)) == 1
    assert gcs.shards() == hub.shards()
