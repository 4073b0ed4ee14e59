"""A lost head is rebuilt from what is left of the log and the shards. Where that leaves a doubt, repair asks."""

import pytest

import shardmill
from shardmill import Repository, ShardmillError
from tests.support.damage import HEAD, filled, paths_in
from tests.support.projects import ids


@pytest.mark.parametrize(("choice", "rows"), [(1, [2]), (2, [1])])
def test_where_the_last_step_is_in_doubt_repair_asks_and_deletes_nothing(cli, gcs, choice, rows):
    shardmill.push({"id": [1]}, gcs.location, "a")
    gcs.server.fail_always("move", 403)
    with pytest.raises(ShardmillError, match="moving data/.*: 403"):
        shardmill.push({"id": [2]}, gcs.location, "a", replace=True)
    gcs.server.faults.clear()
    gcs.put(HEAD, None)
    files = gcs.files()
    question = cli.error("verify", gcs.location, "--repair").splitlines()
    assert gcs.files() == files and len(question) == 3
    cli.follow(question[choice])
    cli.json("gc", gcs.location)
    assert ids(gcs) == gcs.globbed() == rows
    assert len(gcs.shards()) + len(paths_in(gcs, "held")) == 2


def test_a_commit_whose_shards_have_begun_to_move_has_landed(cli, gcs):
    shardmill.push({"id": [1]}, gcs.location, "a")
    gcs.server.fail_always("move", 403, matching="pending")
    with pytest.raises(ShardmillError, match="moving _shardmill/pending/.*: 403"):
        shardmill.push({"id": [2]}, gcs.location, "b")
    gcs.server.faults.clear()
    gcs.put(HEAD, None)
    assert cli.json("verify", gcs.location, "--repair")["rows"] == 2


def test_a_first_publish_that_crashed_has_published_nothing(cli, gcs):
    gcs.server.fail_always("upload", 403, matching='head.json"')
    with pytest.raises(ShardmillError, match="writing _shardmill/head.json: 403"):
        shardmill.push({"id": [1]}, gcs.location, "a")
    gcs.server.faults.clear()
    assert "holds no shardmill dataset" in cli.error("verify", gcs.location)
    shardmill.push({"id": [2]}, gcs.location, "b")
    cli.json("gc", gcs.location, "--grace", "0")
    assert ids(gcs) == [2] and paths_in(gcs, "held") == paths_in(gcs, "pending") == []


def test_an_emptied_dataset_whose_head_is_lost_is_not_taken_for_a_new_one(cli, place):
    shardmill.push({"id": [1]}, place.location, "a")
    Repository(place.location).drop("a")
    place.put(HEAD, None)
    cli.follow(cli.error("gc", place.location, "--grace", "0"))
    assert cli.json("verify", place.location)["rows"] == 0


@pytest.mark.parametrize("lost", [slice(1, 3), slice(0, 4)], ids=["two records", "all but the last"])
def test_with_the_head_and_part_of_the_log_lost_the_last_record_proves_what_is_published(cli, place, lost):
    for path in [HEAD, *paths_in(filled(place, 2), "log")[lost]]:
        place.put(path, None)
    assert "from its log" in cli("verify", place.location, "--repair").out
    shardmill.push({"id": [30]}, place.location, "d")
    assert ids(place) == place.globbed() == [100, 101, 20, 21, 30]
    assert cli.json("verify", place.location)["ok"]


def blank(place, *numbers):
    """Empty the head, and the records of the log with these numbers."""
    records = paths_in(place, "log")
    for path in (HEAD, *(records[number - 1] for number in numbers)):
        place.put(path, b"")


def replace(place, partition, row):
    return shardmill.push({"id": [row]}, place.location, partition, replace=True).snapshot


def ids_at(place, snapshot):
    return shardmill.load(place.location, snapshot=snapshot).to_table()["id"].to_pylist()


def answer(cli, place, words):
    """Let a repair ask, and give the one answer that has these words."""
    files = place.files()
    question = cli.error("verify", place.location, "--repair")
    assert place.files() == files
    (line,) = [line for line in question.splitlines() if words in line]
    cli.follow(line)
    cli.json("gc", place.location, "--grace", "0")


def test_without_a_log_the_shards_say_what_is_published(cli, folder):
    Repository(filled(folder, 2).location).gc(grace=0)
    for path in [HEAD, *paths_in(folder, "log")]:
        folder.put(path, None)
    assert "from the shards in data/" in cli("verify", folder.location, "--repair").out
    assert ids(folder) == folder.globbed() == [100, 101, 20, 21]


@pytest.mark.parametrize(
    ("words", "rows"), [("keeps 2 partitions", [100, 101, 20, 21]), ("partition b", [100, 101, 10, 11, 12, 20, 21])]
)
def test_without_a_log_a_partition_whose_shards_are_held_is_neither_dropped_nor_kept_unasked(cli, folder, words, rows):
    for path in [HEAD, *paths_in(filled(folder, 2), "log")]:
        folder.put(path, None)
    answer(cli, folder, words)
    assert ids(folder) == folder.globbed() == rows


@pytest.mark.parametrize("content", [None, b""], ids=["missing", "blank"])
@pytest.mark.parametrize(
    ("words", "rows"), [("drops partition b", [100, 101, 20, 21]), ("as commit 4", [100, 101, 10, 11, 12, 20, 21])]
)
def test_a_drop_whose_record_was_lost_with_the_head_is_neither_kept_nor_undone_unasked(
    cli, folder, content, words, rows
):
    for path in (HEAD, paths_in(filled(folder, 2), "log")[-1]):
        folder.put(path, content)
    answer(cli, folder, words)
    assert ids(folder) == folder.globbed() == rows


def test_a_restore_whose_record_was_lost_with_the_head_is_not_undone_unasked(cli, folder):
    first, _ = replace(folder, "a", 1), replace(folder, "a", 2)
    Repository(folder.location).restore(first)
    blank(folder, 3)
    answer(cli, folder, first)
    assert ids(folder) == folder.globbed() == [1]


def replace_until_the_old_shard_has_left(gcs):
    """Partition b holds 1. Partition a holds 3 in place of 2, and neither of those shards is in data/."""
    replace(gcs, "b", 1)
    replace(gcs, "a", 2)
    gcs.server.fail_always("move", 403, skip=1)
    with pytest.raises(ShardmillError, match="403"):
        replace(gcs, "a", 3)
    gcs.server.faults.clear()
    assert (ids(gcs), gcs.globbed()) == ([3, 1], [1])


@pytest.mark.parametrize("numbers", [[], [1]])
def test_a_pending_record_is_used_though_older_ones_are_damaged(cli, gcs, numbers):
    replace_until_the_old_shard_has_left(gcs)
    blank(gcs, *numbers)
    assert cli.json("verify", gcs.location, "--repair")["ok"]
    cli.json("gc", gcs.location, "--grace", "0")
    assert ids(gcs) == gcs.globbed() == [3, 1]


def test_rows_whose_pending_record_is_damaged_are_offered(cli, gcs):
    replace_until_the_old_shard_has_left(gcs)
    manifest = gcs.published()["a"]
    gcs.put(paths_in(gcs, "pending")[0], b"")
    blank(gcs)
    answer(cli, gcs, manifest)
    assert ids(gcs) == gcs.globbed() == [3, 1]


def test_sync_does_not_mend_a_head_at_the_cost_of_rows_that_its_source_never_had(cli, folder, gcs):
    replace(folder, "b", 1)
    replace_until_the_old_shard_has_left(gcs)
    blank(gcs, 1, 2)
    files = gcs.files()
    question = cli.error("sync", folder.location, gcs.location)
    assert gcs.files() == files
    cli.follow(next(line for line in question.splitlines() if "keeps the push" in line))
    assert ids(gcs) == gcs.globbed() == [3, 1]


def test_a_head_that_sync_mends_keeps_its_tags(cli, folder):
    good = folder.another()
    for place in (good, folder):
        replace(place, "a", 1)
        Repository(place.location).tag("v1")
        replace(place, "a", 2)
        replace(place, "a", 1)
        replace(place, "a", 2)
    blank(folder, 5)
    cli.json("sync", good.location, folder.location)
    cli.json("gc", folder.location, "--grace", "0")
    assert (ids(folder), ids_at(folder, "v1")) == ([2], [1]) and cli.json("verify", folder.location)["ok"]


@pytest.mark.parametrize("numbers", [[1], [2], [1, 2, 3], [2, 3], [1, 3, 5], [1, 2, 3, 5]], ids=str)
@pytest.mark.parametrize("is_head_damaged", [True, False])
def test_a_tag_that_a_sound_record_names_keeps_its_rows(cli, folder, numbers, is_head_damaged):
    snapshots = [replace(folder, "z", 0), replace(folder, "a", 1), replace(folder, "a", 2)]
    Repository(folder.location).tag("v1", snapshots[1])
    replace(folder, "a", 3)
    replace(folder, "b", 4)
    head = folder.head()
    blank(folder, *numbers)
    if not is_head_damaged:
        folder.put(HEAD, head)
    assert cli.json("verify", folder.location, "--repair")["ok"]
    assert ids_at(folder, snapshots[2]) == [2, 0]  # the tag's own record lies between the gaps
    cli.json("gc", folder.location, "--grace", "0")
    assert (ids(folder), ids_at(folder, "v1")) == ([3, 4, 0], [1, 0])


def test_a_tag_whose_record_is_still_pending_is_kept(cli, gcs):
    first, _ = replace(gcs, "a", 1), replace(gcs, "a", 2)
    gcs.server.fail_always("move", 403)
    with pytest.raises(ShardmillError, match="403"):
        Repository(gcs.location).tag("v1", first)
    gcs.server.faults.clear()
    blank(gcs)
    assert cli.json("verify", gcs.location, "--repair")["ok"]
    cli.json("gc", gcs.location, "--grace", "0")
    assert (ids(gcs), ids_at(gcs, "v1")) == ([2], [1])


def test_on_the_hub_lost_records_come_back_from_earlier_revisions(cli, hub):
    replace(hub, "a", 1)
    Repository(hub.location).tag("v1")
    replace(hub, "a", 2)
    records = {path: hub.files()[path] for path in paths_in(hub, "log")}
    for path in (HEAD, *records):
        hub.put(path, None)
    assert cli.json("verify", hub.location, "--repair")["ok"]
    assert (ids(hub), ids_at(hub, "v1")) == ([2], [1]) and records.items() <= hub.files().items()


@pytest.mark.parametrize("numbers", [[1, 2, 3], [1, 2, 3, 4]], ids=str)
def test_a_replica_that_missed_a_restore_does_not_look_newer_once_the_records_of_it_are_lost(cli, folder, numbers):
    both = [folder.location, folder.another().location]
    first, _ = (shardmill.push({"id": [row]}, both, "a", replace=True).snapshot for row in (1, 2))
    Repository(folder.location).restore(first)
    last = shardmill.push({"id": [3]}, both, "b").snapshot
    blank(folder, *numbers)
    Repository(folder.location).verify(repair=True, snapshot=last)
    (problem,) = Repository(both).verify().problems
    assert "neither copy is known" in problem and ids(folder) == [1, 3]


def test_a_replica_that_missed_a_drop_does_not_look_newer_once_the_records_of_it_are_lost(cli, folder):
    replica = folder.another()
    shardmill.push({"id": [1]}, [folder.location, replica.location], "a")
    Repository(folder.location).drop("a")
    shardmill.push({"id": [2]}, [folder.location, replica.location], "b")
    blank(folder, 1, 2)
    (problem,) = Repository([folder.location, replica.location]).verify(repair=True).problems
    assert "neither copy is known" in problem and ids(folder) == [2]


def test_sync_mends_a_head_that_cannot_be_rebuilt_in_place(cli, folder, remote):
    good = filled(folder, 1)
    filled(remote, 1).put(HEAD, b"")
    remote.put(next(path for path in paths_in(remote, "manifests") if "/c/" in path), None)
    assert "match none of its manifests" in cli.error("verify", remote.location, "--repair")
    assert cli.json("sync", good.location, remote.location)["copied_shards"] == 0
    assert cli.json("verify", remote.location)["rows"] == 4


def test_a_partition_whose_record_was_lost_with_the_head_is_found_again(cli, place):
    shardmill.push({"id": [30]}, filled(place, 2).location, "d")
    for path in (HEAD, paths_in(place, "log")[-1]):
        place.put(path, None)
    assert cli.json("verify", place.location, "--repair")["ok"]
    assert ids(place) == [100, 101, 20, 21, 30]


def test_a_drop_of_the_last_partition_is_not_undone_by_sync_after_its_log_was_lost(folder):
    shardmill.push({"id": [1]}, [folder.location, (copy := folder.another()).location], "a")
    shards = folder.shards()
    repository = shardmill.Repository(folder.location)
    repository.drop("a")
    empty = repository.log(1)[0].snapshot
    records = [path for path in folder.files() if "/log/" in path or path.endswith("head.json")]
    for path, data in (shards | dict.fromkeys(records, b"")).items():  # as if the drop had died before it moved them
        folder.put(path, data)

    repository.verify(repair=True, snapshot=empty)
    with pytest.raises(ShardmillError, match="partition a was dropped there"):
        shardmill.Repository(copy.location).sync(folder.location)
