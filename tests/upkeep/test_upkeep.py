"""verify, sync, drop and gc."""

import json
import os
import time
from pathlib import Path

import numpy as np
import pytest

import shardmill
from shardmill import ShardmillError
from shardmill.metadata.records import name_of_bytes
from tests.support.places import Folder, load_dataset, parquet_bytes
from tests.support.projects import ids

HEAD = "_shardmill/head.json"


def filled(place):
    for name in "ab":
        rows = {"id": np.arange(500) + 500 * (name == "b"), "x": np.random.default_rng(0).random(500)}
        shardmill.push(rows, place.location, name)
    return place


def manifest_of(place):
    return min(path for path in place.files() if "/manifests/" in path)


DAMAGE = {
    "missing shard": (lambda place: place.put(min(place.shards()), None), "it is missing"),
    "flipped byte": (lambda place: place.flip_byte(min(place.shards()), 1000), "expected (sha256|crc32c)"),
    "short shard": (lambda place: place.put(min(place.shards()), b"PAR1"), "bytes, found 4"),
    "missing manifest": (lambda place: place.put(manifest_of(place), None), r"manifests/a/\w+.json is damaged"),
    "cut manifest": (lambda place: place.put(manifest_of(place), b'{"spl'), r"manifests/a/\w+.json is damaged"),
    "cut head": (lambda place: place.put(HEAD, place.head()[:50]), "head.json is damaged"),
    "lost head": (lambda place: place.put(HEAD, None), "head.json is not there"),
    "stale card": (lambda place: place.put("README.md", b"Just prose."), "README.md does not describe"),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_verify_names_damage_and_sync_mends_it(cli, place, damage, tmp_path):
    good = filled(Folder(tmp_path / "good"))
    assert cli.json("sync", good.location, place.location)["copied_shards"] == 2
    assert cli.json("verify", place.location, "--deep")["ok"]
    harm, message = DAMAGE[damage]
    harm(place)
    with pytest.raises(AssertionError, match=message):
        cli.json("verify", place.location)
    assert cli.json("sync", good.location, place.location)["copied_shards"] == ("shard" in damage or "byte" in damage)
    assert cli.json("verify", place.location, "--deep")["ok"]
    assert place.shards() == good.shards()


def test_sync_does_not_spread_damage_and_removes_nothing(cli, folder, gcs):
    filled(folder).flip_byte(max(folder.shards()), 1000)
    shardmill.push({"id": [-1], "x": [0.5]}, gcs.location, "own")
    assert f"{max(folder.shards())} is damaged" in cli.error("sync", folder.location, gcs.location)
    assert gcs.globbed() == [-1]
    cli.json("drop", folder.location, "--partition", "b")
    assert cli.json("sync", folder.location, gcs.location)["only_at_target"] == ["own"]
    assert gcs.globbed() == [*range(500), -1]


def test_pushing_the_same_rows_again_mends_a_damaged_shard(place):
    files = filled(place).shards()
    place.flip_byte(min(files), 1000)
    assert filled(place).shards() == files


def test_verify_reports_a_stray_file_that_a_glob_would_read_and_nothing_removes_it(cli, folder):
    filled(folder).put("data/train/partition=a/theirs.parquet", parquet_bytes({"id": [1]}))
    assert "theirs.parquet is in no manifest" in cli.error("verify", folder.location)
    cli.json("drop", folder.location, "--partition", "a")
    cli.json("gc", folder.location, "--grace", "0")
    assert "data/train/partition=a/theirs.parquet" in folder.files()


def test_given_a_spec_verify_compares_the_destinations(cli, project, gcs, hub):
    project.spec(gcs, hub).run("a", [1])
    project.run("b", [2])
    assert cli.json("verify", project.path)["rows"] == 2
    cli.json("drop", hub.location, "--partition", "b")
    assert f"differs from {gcs.location} in partition b" in cli.error("verify", project.path)
    cli.json("drop", project.path, "--partition", "b")
    assert cli.json("verify", project.path)["rows"] == 1


def test_drop_removes_a_partition_for_every_reader(cli, hub):
    filled(hub)
    assert cli.json("drop", hub.location, "--partition", "a")["rows"] == 500
    assert list(load_dataset(hub, split="train")["id"]) == ids(hub) == list(range(500, 1000))
    assert "has no partition a. It has b" in cli.error("drop", hub.location, "--partition", "a")


@pytest.mark.parametrize("kind", ["folder", "gcs"])
def test_a_replaced_shard_ages_from_its_replacement_and_serves_its_readers_until_then(cli, kind, request):
    place = filled(request.getfixturevalue(kind))
    reader = shardmill.load(place.location)
    shardmill.push({"id": [7], "x": [0.5]}, place.location, "a", replace=True)
    for file in Path(place.location).rglob("*") if kind == "folder" else ():
        os.utime(file, (0, 0))
    files = place.files()

    cli.json("gc", place.location)
    (planned,) = cli.json("gc", place.location, "--grace", "0", "--dry-run")["destinations"].values()
    assert place.files() == files
    assert reader.to_table().num_rows == 1000

    cli.json("gc", place.location, "--grace", "0")
    assert files.keys() - place.files().keys() == set(planned["files"])
    assert not [path for path in place.files() if "/held/" in path or "/history/" in path]
    assert cli.json("verify", place.location, "--deep")["rows"] == 501


def test_gc_spares_a_live_run_and_what_is_not_ours(cli, project, place):
    shardmill.push({"id": [0]}, place.location, "a")
    place.put("_shardmill/held/notes.txt", b"mine")
    if hasattr(place, "repo"):
        place.repo.branches["someones-branch"] = place.repo.branches["main"]
    clean = place.files()
    project.spec(place, chunks=2).upstream("b", [1], [2], fail_at=1)

    def fail():
        with pytest.raises(ShardmillError, match="the upstream service is down"):
            project.run("b")
        return project.calls()

    assert fail() == [0, 1]
    cli.json("gc", place.location, "--grace", "1h")
    assert fail() == [1]
    cli.json("gc", place.location, "--grace", "0")
    assert place.files() == clean
    assert not hasattr(place, "repo") or set(place.repo.branches) == {"main", "someones-branch"}
    assert fail() == [0, 1]


def test_pending_work_ages_from_its_newest_receipt(cli, project, folder):
    with pytest.raises(ShardmillError, match="the upstream service is down"):
        project.spec(folder, chunks=2).upstream("b", [1], [2], fail_at=1).run("b")
    (plan,) = folder.root.rglob("*.plan.*")
    plan.rename(plan.with_name(plan.name.replace(plan.name.split(".")[2], str(int(time.time()) - 30 * 86400))))
    cli.json("gc", folder.location)
    assert project.upstream().run("b").reused_chunks == 1


def test_a_newer_format_is_refused(cli, folder):
    filled(folder).put(HEAD, json.dumps({"format": 3, "partitions": "who knows"}).encode())
    for command in (["inspect"], ["verify"], ["gc"], ["sync", filled(folder.another()).location]):
        assert "is in format 3" in cli.error(*command, folder.location)
    with pytest.raises(ShardmillError, match="Upgrade shardmill"):
        shardmill.push({"id": [1]}, folder.location)


@pytest.mark.parametrize("path", ["../../outside.parquet", "/etc/passwd", "data/train/partition=a/../../../x.parquet"])
def test_a_path_in_a_manifest_cannot_lead_outside(folder, path):
    old = manifest_of(filled(folder))
    forged = folder.files()[old].replace(min(folder.shards()).encode(), path.encode())
    folder.put(old.replace(Path(old).stem, name_of_bytes(forged)), forged)
    folder.edit_head(lambda head: head["partitions"]["a"].update(manifest=name_of_bytes(forged)))
    with pytest.raises(ShardmillError, match=r"is damaged .*is not the path of a shard"):
        ids(folder)
