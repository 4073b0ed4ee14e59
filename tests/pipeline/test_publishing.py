"""Appending, replacing and refusing, on every store."""

import numpy as np
import pytest
import yaml

import shardmill
from shardmill import ShardmillError
from shardmill.pipeline.local import complete
from tests.support.places import load_dataset, parquet_bytes
from tests.support.projects import ids

DAY1, DAY2 = "2026-01-05", "2026-01-06"


def test_a_second_day_appends_without_touching_the_first(project, place):
    project.spec(place).run(DAY1, [0, 1, 2])
    before = place.stamps()
    project.run(DAY2, [3, 4])
    assert ids(place) == place.globbed() == [0, 1, 2, 3, 4]
    assert before.items() < place.stamps().items()


def test_a_day_run_again_changes_nothing_until_it_is_corrected_upstream(project, place):
    project.spec(place).run(DAY1, [0, 1, 2])
    first_day = place.stamps()
    project.run(DAY2, [3, 4])
    files, stamps = place.files(), place.stamps()
    assert not project.run(DAY2).changed
    assert (place.files(), place.stamps()) == (files, stamps)

    assert project.run(DAY2, [30, 40, 50]).changed
    assert ids(place) == place.globbed() == [0, 1, 2, 30, 40, 50]
    assert first_day.items() < place.stamps().items()


def test_a_run_makes_one_commit_on_main_and_an_unchanged_one_makes_none(project, hub):
    project.spec(hub, chunks=3).run(DAY1, [0], [1], [2])
    project.run(DAY1)
    assert hub.repo.log.count("main") == 2  # the first is the repo's creation
    assert list(hub.repo.branches) == ["main"]
    assert hub.repo.private


def test_a_shard_that_is_always_refused_fails_the_run_and_is_named(project, gcs, monkeypatch):
    monkeypatch.setenv("SHARDMILL_RETRIES", "2")
    project.spec(gcs, chunks=3).run(DAY1, [0], [1], [2])
    head = gcs.head()
    gcs.server.fail_always("upload", 503, matching="000020000-")
    with pytest.raises(ShardmillError, match=rf"uploading data/train/partition={DAY2}/000020000-\w+\.parquet: 503"):
        project.run(DAY2, [3], [4], [5])
    assert (gcs.head(), gcs.globbed()) == (head, [0, 1, 2])


def test_a_shard_that_the_hub_refuses_is_named_without_its_signed_address(project, hub):
    project.spec(hub).run(DAY1, [0])
    hub.server.fail_always("upload", 403)
    with pytest.raises(ShardmillError, match=rf"partition={DAY2}/000000000-\w+\.parquet.*403") as refusal:
        project.run(DAY2, [1])
    assert "Signature" not in str(refusal.value)
    assert hub.globbed() == [0]


def test_a_truncated_shard_is_named_and_no_destination_publishes(project, folder, remote):
    project.spec(folder, remote, chunks=2).run(DAY1, [0], [1])
    heads = folder.head(), remote.head()
    remote.server.truncating = f"{DAY2}/000010000-"
    with pytest.raises(ShardmillError, match=r"000010000-\w+\.parquet \(expected [\d,]+ bytes, found [\d,]+\)"):
        project.run(DAY2, [2], [3])
    assert (folder.head(), remote.head()) == heads

    remote.server.truncating = None
    project.run(DAY2)
    assert remote.globbed() == [0, 1, 2, 3]


@pytest.mark.parametrize("kind", ["folder", "hub"])
def test_an_empty_split_or_night_leaves_no_empty_file(project, kind, request):
    place, splits = request.getfixturevalue(kind), {"train": 0.9999, "test": 0.0001}
    project.spec(place, splits=splits).run(DAY1, [0, 1, 2])
    with pytest.raises(ShardmillError, match=r"expected at least 1 row \(`min_rows`\), found 0"):
        project.run(DAY2, [])
    assert DAY2.encode() not in place.head()

    project.spec(place, splits=splits, checks={"min_rows": 0}).run(DAY2)
    assert DAY2.encode() in place.head()
    assert len(place.shards()) == 1
    assert {name: list(rows["id"]) for name, rows in load_dataset(place).items()} == {"train": [0, 1, 2]}


def test_the_ratio_gate_spares_a_tiny_partition_and_stops_a_bloated_one(project, folder):
    project.spec(folder, checks={"max_size_ratio": 0.5})
    assert project.run(DAY1, [1, 2, 3]).ratio > 10
    with pytest.raises(ShardmillError, match=r'at most 0.5 \(`max_size_ratio`\), found 1.0.*column "id"'):
        project.run(DAY2, np.random.default_rng(0).integers(2**63, size=1000).tolist())
    assert ids(folder) == [1, 2, 3]


def test_a_glob_that_matches_nothing_is_an_error_that_shows_it(project, folder):
    project.spec(folder, source={"files": "incoming/{partition}/*.npy"})
    with pytest.raises(ShardmillError, match=rf"incoming/{DAY1}/\*\.npy matches no data files"):
        project.run(DAY1)
    assert folder.files() == {}


def test_a_run_holds_exactly_the_files_that_it_planned(project, folder):
    project.spec(folder, source={"files": "*.npy", "rename": {"data": "id"}})
    np.save(project.folder / "a.npy", [1, 2])

    run = project.planned(DAY1)
    np.save(project.folder / "late.npy", [3])
    complete(run)
    assert ids(folder) == [1, 2]

    run = project.planned(DAY1)
    np.save(project.folder / "a.npy", [7, 8, 9])
    with pytest.raises(ShardmillError, match=r"a\.npy has changed"):
        complete(run)
    assert ids(folder) == [1, 2]


def test_a_pushed_folder_that_gained_a_file_is_refused_and_the_old_files_named(cli, place, tmp_path):
    (source := tmp_path / "in").mkdir()
    np.savez(source / "a.npz", id=[1, 2])
    np.savez(source / "b.npz", id=[3])
    cli.json("push", source, "--to", place.location)
    np.savez_compressed(source / "b.npz", id=[3])  # the same values in other bytes
    assert not cli.json("push", source, "--to", place.location)["changed"]

    np.savez(source / "c.npz", id=[4])
    message = cli.error("push", source, "--to", place.location)
    assert "a.npz" in message and "b.npz" in message and "c.npz" not in message
    cli.json("push", source / "c.npz", "--to", place.location)
    assert not cli.json("push", source, "--to", place.location)["changed"]
    assert sorted(place.globbed()) == [1, 2, 3, 4]


def test_the_same_values_add_nothing_whatever_their_batches_or_effort(place):
    text = [f"row {number}" * 20 for number in range(500)]
    shardmill.push({"id": range(500), "text": text}, place.location, effort="fast")
    files, stamps = place.files(), place.stamps()
    batches = [{"text": text[start : start + 100], "id": np.arange(start, start + 100)} for start in range(0, 500, 100)]
    assert not shardmill.push(batches, place.location, effort="max", shard_size="5kB").changed
    assert (place.files(), place.stamps()) == (files, stamps)
    with pytest.raises(ShardmillError, match="already holds the rows of the data, in split train.*--force"):
        shardmill.push(batches, place.location, split="test")
    assert shardmill.push(batches, place.location, split="test", force=True).changed


def test_pushing_again_to_one_more_destination_gives_it_the_same_snapshot(folder, remote):
    shardmill.push({"id": [1, 2]}, folder.location)
    shardmill.push({"id": [1, 2]}, [folder.location, remote.location])
    assert remote.published() == folder.published()


def test_push_replaces_only_on_request_and_only_its_own_split(place):
    shardmill.push({"id": [1]}, place.location, "v1")
    shardmill.push({"id": [2]}, place.location, "v1", split="test")
    with pytest.raises(ShardmillError, match="already holds other rows in split train"):
        shardmill.push({"id": [3]}, place.location, "v1")
    shardmill.push({"id": [3]}, place.location, "v1", replace=True)
    assert (ids(place), ids(place, "test")) == ([3], [2])


class Loader:
    def __init__(self, *readings):
        self.readings = iter(readings)

    def __iter__(self):
        return ({"id": batch} for batch in next(self.readings))


@pytest.mark.parametrize("second", [[[1, 2]], [[3], [1, 2]]], ids=["fewer", "shuffled"])
def test_an_iterable_must_give_the_same_rows_when_read_again(folder, second):
    with pytest.raises(ShardmillError, match="other rows when it was read again"):
        shardmill.push(Loader([[1, 2], [3]], second), folder.location)
    assert folder.shards() == {}
    shardmill.push(Loader([[1, 2], [3]], [[1], [2, 3]]), folder.location)
    assert ids(folder) == [1, 2, 3]


def test_a_one_shot_iterable_needs_a_partition(folder):
    with pytest.raises(ShardmillError, match="Pass `partition`"):
        shardmill.push(iter([{"id": [1]}]), folder.location)
    assert shardmill.push(iter([{"id": [1]}]), folder.location, "v1").changed
    assert not shardmill.push(iter([{"id": [1]}]), folder.location, "v1").changed
    with pytest.raises(ShardmillError, match="--replace"):
        shardmill.push(iter([{"id": [2]}]), folder.location, "v1")
    assert ids(folder) == [1]


def test_someone_elses_dataset_is_left_alone_and_can_be_imported(cli, place):
    place.put("data/train-00000-of-00001.parquet", parquet_bytes({"id": [7, 8]}))
    place.put("README.md", b"# Theirs\n")
    theirs = place.files()
    with pytest.raises(ShardmillError, match=f"train-00000-of-00001.parquet.*`shardmill push {place.location} --to"):
        shardmill.push({"id": [1]}, place.location)
    assert "no shardmill dataset" in cli.error("gc", place.location, "--grace", "0")
    assert place.files() == theirs
    cli.json("push", place.location, "--to", (new := place.another()).location)
    assert ids(new) == [7, 8]


def test_the_card_keeps_the_users_keys_and_prose(place):
    place.put("README.md", "\ufeff---\r\nlicense: mit\r\n---\r\n# Héllo\r\n\r\n---\r\nAbove.".encode())
    shardmill.push({"id": [1]}, place.location, "a")
    place.put("README.md", place.files()["README.md"] + b"\nBelow.\n")
    shardmill.push({"id": [2]}, place.location, "b")
    card = place.files()["README.md"].decode()
    assert yaml.safe_load(card.split("---")[1])["license"] == "mit"
    assert card.index("# Héllo") < card.index("Above.") < card.index("2 partitions") < card.index("Below.")


def test_a_trial_publishes_nothing_and_leaves_no_receipts(project, place):
    project.spec(place, chunks=3).upstream(DAY1, [0], [1], [2])
    assert (project.run(DAY1, limit=2).rows, project.calls()) == (2, [0, 1])
    assert place.head() is None and not place.shards()
    assert not [path for path in place.files() if "/runs/" in path]
    assert (project.run(DAY1).reused_chunks, project.calls()) == (0, [0, 1, 2])


@pytest.mark.parametrize("name", ["../up", "a/b", "a b", "", ".", "a..b", "x.parquet", "a*", "é", "a\n", "x" * 101])
def test_a_partition_cannot_escape_its_folder_or_fool_a_glob(folder, name):
    with pytest.raises(ShardmillError, match="is not allowed"):
        shardmill.push({"id": [1]}, folder.location, name)
    assert not folder.root.exists()


@pytest.mark.parametrize("name", ["../up", "a-b", "all", "", "a\n"])
def test_a_split_is_one_that_datasets_accepts(folder, name):
    with pytest.raises(ShardmillError, match="is not allowed"):
        shardmill.push({"id": [1]}, folder.location, split=name)


def test_column_and_split_names_stay_text_in_the_card(hub):
    names = [
        "a|b",
        "<script>x</script>",
        "[x](http://y)",
        "line\n---\nk: v",
        "<!-- shardmill: end -->",
        "no",
        "a.b",
        "é ü",
    ]
    for partition in ("a", "b"):
        shardmill.push({name: [partition] for name in names}, hub.location, partition, split="no")
    prose = hub.files()["README.md"].decode().split("\n---\n", 1)[1]
    assert "<script>" not in prose and "](" not in prose and prose.count("<!-- shardmill: end -->") == 1
    assert [row.count("|") for row in prose.splitlines() if row.endswith("| string |")] == [3] * len(names)
    assert load_dataset(hub, split="no").to_dict() == {name: ["a", "b"] for name in names}
