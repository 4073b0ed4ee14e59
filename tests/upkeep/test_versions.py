"""The log, diffs, tags and restores, the same on every store."""

import json
import shlex
from datetime import UTC, datetime, timedelta

import pytest

import shardmill
from shardmill import Repository, ShardmillError
from tests.support.places import load_dataset, parquet_bytes
from tests.support.projects import ids
from tests.support.releases import EARLY_STATE, store_replaced
from tests.support.tokenizer import TOKENIZER


def publish(place, partition, *rows):
    return shardmill.push({"id": list(rows)}, place.location, partition, replace=True).snapshot


def ids_at(place, snapshot):
    return shardmill.load(place.location, snapshot=snapshot).to_table()["id"].to_pylist()


def expire(place):
    if place.location.startswith("hf:"):
        place.repo.squash()
    else:
        Repository(place.location).gc(0)


def test_the_log_lists_every_change_and_each_snapshot_reads_as_it_was(cli, place):
    made = [publish(place, "a", 1), publish(place, "b", 2), publish(place, "a", 3, 4)]
    publish(place, "a", 3, 4)
    cli.json("drop", place.location, "--partition", "b")
    commits = cli.json("log", place.location)["commits"]
    assert [(one["operation"], one["partitions"], one["rows"]) for one in commits] == [
        ("drop", ["b"], 2),
        ("push", ["a"], 3),
        ("push", ["b"], 2),
        ("push", ["a"], 1),
    ]
    assert [one["snapshot"] for one in commits[1:]] == made[::-1]
    for key in ("snapshot", "time"):
        assert [ids_at(place, one[key]) for one in commits] == [[3, 4], [3, 4, 2], [1, 2], [1]]
    assert ids_at(place, datetime.now(UTC) + timedelta(days=1)) == [3, 4]
    assert "no commit as early as" in cli.error("inspect", place.location, "--snapshot", "2020-01-01")
    assert cli("log", place.location, "--limit", "2").out.count("\n") == 3


def test_a_time_as_the_log_prints_it_names_that_commit(cli, folder):
    publish(folder, "a", 1)
    snapshot, time, *_ = cli("log", folder.location).out.splitlines()[1].split()
    assert shardmill.load(folder.location, snapshot=time).snapshot == snapshot


def test_a_long_log_is_read_across_its_folders(folder, monkeypatch):
    monkeypatch.setattr("shardmill.metadata.paths._COMMITS_A_FOLDER", 8)
    made = [publish(folder, "a", number) for number in range(20)]
    assert [commit.snapshot for commit in Repository(folder.location).log()] == made[::-1]
    assert ids_at(folder, made[0]) == [0]


def test_diff_gives_partitions_rows_and_columns_even_of_expired_snapshots(cli, place):
    publish(place, "a", 1)
    first = publish(place, "b", 2)
    second = publish(place, "a", 3, 4)
    Repository(place.location).drop("b")
    shardmill.push({"id": [5], "x": [0.5]}, place.location, "c", allow_new_columns=True)
    expire(place)
    assert cli("diff", place.location, first).out.splitlines()[1:] == [
        "  replaced partition a: 1 row with 2",
        "  removed partition b: 1 row",
        "  added partition c: 1 row",
        "  added column x: float64",
    ]
    backwards = cli.json("diff", place.location, second, first)
    assert backwards["partitions"] == {"a": {"change": "replaced", "old_rows": 2, "new_rows": 1}}


def test_every_reading_command_takes_a_snapshot(cli, place, folder, tmp_path):
    shardmill.push({"id": [1], "text": ["a b c"]}, place.location, "a")
    cli.json("tag", place.location, "v1")
    shardmill.push({"id": [2, 3], "text": ["a", "b"]}, place.location, "a", replace=True)
    (tmp_path / "tokenizer.json").write_text(json.dumps(TOKENIZER))
    tokens = ["tokens", place.location, "--tokenizer", tmp_path / "tokenizer.json", "--exact"]
    assert cli.json(*tokens, "--snapshot", "v1")["tokens"] > cli.json(*tokens)["tokens"]
    assert cli.json("inspect", place.location, "--snapshot", "v1", "--sample")["rows"] == 1
    assert cli.json("verify", place.location, "--snapshot", "v1", "--deep")["rows"] == 1
    local = folder.another()
    cli.json("pull", place.location, local.location)
    assert "Replaced 2 rows with 1" in cli("pull", place.location, local.location, "--snapshot", "v1").out
    assert local.globbed() == [1]


def test_only_a_shardmill_dataset_has_snapshots(folder):
    folder.put("rows.parquet", parquet_bytes({"id": [1]}))
    with pytest.raises(ShardmillError, match="is not a shardmill dataset"):
        shardmill.load(folder.location, snapshot="v1")


def test_a_tagged_snapshot_survives_gc_until_its_tag_is_deleted(cli, object_store):
    place = object_store
    publish(place, "a", 1)
    tagged, untagged = publish(place, "b", 2), publish(place, "a", 3)
    publish(place, "a", 4)
    cli.json("drop", place.location, "--partition", "b")
    cli.json("tag", place.location, "paper/v1.0", "--snapshot", tagged)
    expire(place)
    assert ids_at(place, "paper/v1.0") == [1, 2]
    assert cli.json("tag", place.location) == {"tags": {"paper/v1.0": tagged}}
    assert "has expired" in cli.error("tag", place.location, "late", "--snapshot", untagged)

    cli.json("tag", place.location, "paper/v1.0", "--delete")
    expire(place)
    assert not [path for path in place.files() if "/held/" in path]
    assert "has no tag paper/v1.0" in cli.error("tag", place.location, "paper/v1.0", "--delete")


def test_a_tag_does_not_move_and_outlasts_a_damaged_head_and_log(cli, place):
    publish(place, "z", 0)
    first = publish(place, "a", 1)
    cli.json("tag", place.location, "v1")
    cli.json("tag", place.location, "v1")
    for row in (2, 3):
        publish(place, "a", row)
    assert f"already names snapshot {first}" in cli.error("tag", place.location, "v1")
    place.put(sorted(path for path in place.files() if "/log/" in path)[3], b"")
    cli.json("verify", place.location, "--repair")
    place.put("_shardmill/head.json", b"")
    cli.json("verify", place.location, "--repair")
    cli.json("gc", place.location, "--grace", "0")
    assert ids_at(place, "v1") == [1, 0]


@pytest.mark.parametrize(
    "name", ["0123456789abcdef0123", "deadbeef", "2026-01-05", "2026-1-5", "2026-W02", "a b", "", "-x"]
)
def test_a_tag_may_not_look_like_an_id_or_a_time(folder, name):
    publish(folder, "a", 1)
    with pytest.raises(ShardmillError, match=r"tag '.*' (is not allowed|could be taken for)"):
        Repository(folder.location).tag(name)


def test_a_tag_is_set_where_the_snapshot_exists_and_the_others_are_named(project, folder, gcs, hub):
    project.spec(folder, hub).run("a", [1])
    project.spec(folder, hub, gcs).run("b", [2])
    tagged = Repository(project.path).tag("v1")
    assert (tagged.destinations, tagged.missing_at) == ((folder.location, hub.location), (gcs.location,))
    assert f"Not set at {gcs.location}" in str(tagged) and ids_at(hub, "v1") == [1, 2]


def test_an_expired_snapshot_is_called_expired_by_every_way_in(cli, place):
    publish(place, "b", 0)
    first = publish(place, "a", 1)
    reader, started = shardmill.load(place.location), shardmill.load(place.location, cache_size=0)
    state = started.batches(1).state_dict()
    started.to_table()
    publish(place, "a", 2)
    expire(place)
    resume = shardmill.load(place.location).batches(1).load_state_dict
    for read in (reader.to_table, started.to_table, lambda: resume(state), lambda: ids_at(place, first)):
        with pytest.raises(ShardmillError, match=f"snapshot {first} .* has expired") as refusal:
            read()
        assert "damaged" not in str(refusal.value)
    for command in ("restore", "verify", "inspect"):
        assert "has expired" in cli.error(command, place.location, "--snapshot", first)
    assert cli.json("verify", place.location)["ok"]


def test_a_squash_spares_the_snapshots_whose_files_are_all_still_there(cli, hub):
    first = publish(hub, "a", 1)
    publish(hub, "b", 2)
    cli.json("tag", hub.location, "v1")
    hub.repo.squash()
    publish(hub, "b", 3)
    assert (ids_at(hub, first), ids_at(hub, "v1")) == ([1], [1, 2])
    hub.repo.squash()
    assert "the snapshot of tag v1 has expired" in cli("verify", hub.location).out


def test_restore_is_a_new_commit_that_can_itself_be_undone(cli, place):
    publish(place, "a", 1)
    first = publish(place, "b", 2)
    publish(place, "a", 3)
    Repository(place.location).drop("b")
    last = publish(place, "c", 4)
    said = cli("restore", place.location, "--snapshot", first).out
    assert ids(place) == place.globbed() == [1, 2] and "Replaced 2 rows with 1 in partition a, c" in said
    newest = Repository(place.location).log()[0]
    assert (newest.operation, newest.snapshot) == ("restore", first)
    assert not Repository(place.location).restore(first).changed

    assert cli.follow(said) == 1
    assert shardmill.load(place.location).snapshot == last and place.globbed() == [3, 4]
    assert cli.json("verify", place.location, "--deep")["ok"]


def test_some_partitions_can_be_restored_though_others_have_expired(cli, place):
    publish(place, "a", 1)
    first = publish(place, "b", 2)
    publish(place, "a", 3)
    expire(place)
    publish(place, "b", 4)
    assert "has no partition typo" in cli.error("restore", place.location, "--snapshot", first, "--partition", "typo")
    Repository(place.location).restore(first, "b")
    assert ids(place) == [3, 2]


def test_a_run_says_what_it_replaced_and_its_advice_undoes_that_everywhere_without_sending(cli, project, gcs, hub):
    project.spec(gcs, hub).run("night", range(500))
    project.upstream("night", range(700))
    said = cli("run", project.path, "--partition", "night").out
    assert "Replaced 500 rows with 700" in said
    project.run("later", [-1])
    for server in (gcs.server, hub.server):
        server.requests.clear()
    assert cli.follow(said) == 1
    assert not [r for r in gcs.server.requests + hub.server.requests if r.route in ("lfs_batch", "upload_piece")]
    assert not [
        r for r in gcs.server.requests if r.route == "download" and (".held" in r.target or ".parquet" in r.target)
    ]
    assert ids(gcs) == list(load_dataset(hub, split="train")["id"]) == [-1, *range(500)]


def test_restore_copies_what_a_replica_lacks_and_leaves_its_other_partitions(project, place):
    first = project.spec(place).run("a", [1]).snapshot
    publish(replica := place.another(), "own", 9)
    project.spec(place, replica).run("a", [2])
    assert Repository(project.path).restore(first).copied_shards == 1
    assert (ids(place), ids(replica)) == ([1], [1, 9])


@pytest.mark.parametrize("command", ["restore", "drop"])
def test_a_change_that_missed_a_replica_is_finished_by_running_it_again_or_as_verify_says(
    cli, project, gcs, hub, command
):
    first = project.spec(gcs, hub).run("a", [1]).snapshot
    project.run("b", [2])
    arguments = [command, project.path, *(["--snapshot", first] if command == "restore" else ["--partition", "b"])]
    hub.server.fail_next("commit", 403, matching="commit/main")
    assert "but not at destination `to1`" in cli.error(*arguments)
    assert shlex.join(["drop", hub.location, "--partition", "b"]) in cli.error("verify", project.path)
    cli.json(*arguments)
    assert ids(gcs) == ids(hub) == [1]


def test_the_same_rows_in_other_bytes_are_not_called_a_replacement(project, folder):
    project.spec(folder).run("night", range(3000))
    outcome = project.spec(folder, shard_size=1000).run("night", force=True)
    assert outcome.changed and outcome.replaced == ()


def test_the_history_of_format_1_is_in_the_log_before_and_after_the_upgrade(place):
    store_replaced(place)
    repository, early = Repository(place.location), EARLY_STATE["snapshot"]
    before = repository.log()
    assert [(one.partitions, one.rows) for one in before[:2]] == [(("b",), 4), (("a",), 7)] and before[
        2
    ].snapshot == early
    repository.tag("early", early)
    assert [one.snapshot for one in repository.log()[2:]] == [one.snapshot for one in before]
    repository.gc(0)
    repository.restore("early")
    assert ids(place) == place.globbed() == [*range(6), 10, 11, 12, 20, 21]


def test_progress_is_reported_as_events(project, folder):
    events = []
    project.spec(folder, chunks=2).run("a", [1], [2], progress=events.append)
    assert [(event.done, event.total) for event in events if event.total] == [(0, 2), (1, 2), (2, 2)]
