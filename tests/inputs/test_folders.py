"""Folders as inputs: cards, other tools' tables, and shardmill's own datasets. push and load see them alike."""

import json

import numpy as np
import pytest
import yaml

import shardmill
from shardmill import Repository, ShardmillError
from shardmill.inputs.waiting import awaited_input
from shardmill.spec.keys import SourceSettings
from tests.support.places import Folder, parquet_bytes
from tests.support.projects import Project, ids
from tests.support.tokenizer import TOKENIZER


@pytest.fixture
def source(tmp_path):
    return Folder(tmp_path / "source")


def with_files(place, **files):
    for name, rows in files.items():
        place.put(f"{name.replace('__', '/')}.parquet", parquet_bytes({"id": rows}))
    return place


def with_card(place, *configs):
    place.put("README.md", f"---\n{yaml.safe_dump({'configs': list(configs)})}---\n".encode())
    return place


FIT_AND_HOLDOUT = {"data_files": [{"split": "train", "path": "fit.*"}, {"split": "test", "path": ["holdout.*"]}]}


def test_the_cards_splits_outrank_the_files_names(place, folder):
    with_card(with_files(place, fit=[1], holdout=[2], test_draft=[3]), FIT_AND_HOLDOUT)
    pushed = folder.another()
    for take in (lambda: shardmill.push(place.location, pushed.location), lambda: shardmill.load(place.location)):
        with pytest.raises(ShardmillError, match="test_draft.parquet: not listed by the folder's card"):
            take()
    shardmill.push(place.location, pushed.location, read_options={"exclude": "test_draft.parquet"})
    place.put("test_draft.parquet", None)
    place.put("figures/plot.py", b"# A reader has no `exclude`, and the card says that this is no data.")
    assert (ids(pushed), ids(pushed, "test")) == (ids(place), ids(place, "test")) == ([1], [2])


def test_a_broken_card_that_may_name_splits_is_refused(cli, source, folder):
    with_files(source, fit=[1], holdout=[2]).put("README.md", b"---\npretty_name: A: b\nconfigs: []\n---\n")
    assert "--exclude README.md" in cli.error("push", source.location, "--to", folder.location)
    cli.json("push", source.location, "--to", folder.location, "--exclude", "README.md")
    assert ids(folder) == [1, 2]


def test_a_card_gives_the_splits_of_text_files_too(source, folder):
    for name, row in {"fit.csv": 1, "holdout.csv": 2}.items():
        with_card(source, FIT_AND_HOLDOUT).put(name, f"id\n{row}\n".encode())
    shardmill.push(source.location, folder.location)
    assert (ids(folder), ids(folder, "test")) == ([1], [2])


def test_a_folder_with_several_configs_needs_one_named(cli, project, source, folder):
    with_files(source, north__train=[1], south__train=[2], south__test=[3])
    with_card(source, {"config_name": "north", "data_files": "north/*"}, {"config_name": "south", "data_dir": "south"})
    assert "has several configs; name one of north, south" in cli.error(
        "push", source.location, "--to", folder.location
    )
    assert "has no config 'west'" in cli.error("push", source.location, "--to", folder.location, "--config", "west")
    cli.json("push", source.location, "--to", folder.location, "--config", "south")
    assert (ids(folder), ids(folder, "test")) == ([2], [3])
    project.spec(other := folder.another(), source={"files": source.location, "config": "north"}).run("p")
    assert ids(other) == [1]


def test_a_readme_that_is_no_card_does_not_stop_a_push(source, folder):
    with_files(source, train=[1]).put("README.md", b"---\n: not [yaml\n---\n")
    shardmill.push(source.location, folder.location)
    assert ids(folder) == [1]


TABLE_LOGS = {
    "Delta": "_delta_log/00000000000000000000.json",
    "Iceberg": "metadata/v10.metadata.json",
    "Iceberg in a catalog": "metadata/00001-9a1b-77c2.gz.metadata.json",
    "Hudi": ".hoodie/hoodie.properties",
}


@pytest.mark.parametrize("name", TABLE_LOGS)
@pytest.mark.parametrize("root", ["source", "source/inner"])
def test_a_table_that_may_hold_removed_rows_is_refused_by_name(source, folder, name, root):
    inside = "" if root == "source" else "inner/"
    source.put(inside + TABLE_LOGS[name], b"{}")
    source.put(f"{inside}a.parquet", parquet_bytes({"id": [1]}))
    source.put(f"{inside}data/b.parquet", parquet_bytes({"id": [2]}))
    for take in (lambda: shardmill.push(source.location, folder.location), lambda: shardmill.load(source.location)):
        with pytest.raises(ShardmillError, match=f"{root} is a table in the {name.split()[0]} format"):
            take()
    shardmill.push(f"{source.location}/**/*.parquet", folder.location)
    assert shardmill.load(f"{source.location}/**/*.parquet").to_table()["id"].to_pylist() == ids(folder) == [1, 2]


@pytest.mark.parametrize("pattern", ["", "/data/train/*/*.parquet"])
def test_a_rounded_column_is_still_marked_rounded_after_repacking(place, folder, pattern):
    def loss(place, column):
        (summary,) = json.loads(place.head())["partitions"].values()
        return summary["losses"][column]

    values = np.random.default_rng(0).random(100, np.float32)
    shardmill.push({"x": values}, place.location, columns={"x": {"keep_bits": 10}})
    shardmill.push(place.location + pattern, (same := folder.another()).location, read_options={"rename": {"x": "y"}})
    assert loss(same, "y") == loss(place, "x") and b"Column y is rounded" in same.files()["README.md"]

    shardmill.push(place.location + pattern, (coarser := folder.another()).location, columns={"x": {"keep_bits": 5}})
    error = np.abs(np.array(ids(coarser, column="x")) - values).max()
    assert loss(place, "x")["absolute"] < error <= loss(coarser, "x")["absolute"]


def test_a_dataset_whose_publish_was_cut_short_is_not_pushed_with_its_old_rows(gcs, folder):
    shardmill.push({"id": [1]}, gcs.location, "a")
    gcs.server.fail_always("move", 403)
    with pytest.raises(ShardmillError, match="moving data/.*: 403"):
        shardmill.push({"id": [2]}, gcs.location, "a", replace=True)
    with pytest.raises(ShardmillError, match="no part of its current snapshot"):
        shardmill.push(gcs.location, folder.location)


def test_a_token_count_that_covers_some_partitions_says_so(project, folder):
    (project.folder / "tokenizer.json").write_text(json.dumps(TOKENIZER))
    project.spec(folder, tokens={"tokenizer": "tokenizer.json"}).run("a", {"text": ["a b c"]})
    counted = Repository(folder.location).inspect().tokens.count
    project.spec(folder).run("b", {"text": ["a b"]})
    (note,) = Repository(folder.location).inspect().notes
    assert f"holds {counted:.0f} tokens" in note and "in the 1 of 2 partitions" in note
    assert b"in the 1 of 2 partitions" in folder.files()["README.md"]


def test_a_folder_key_named_partition_is_refused_until_it_is_renamed(folder):
    (source := folder.another()).put("partition=left/a.csv", b"id\n1\n")
    with pytest.raises(ShardmillError, match="--rename partition=NEW"):
        shardmill.push(source.location, folder.location)
    shardmill.push(source.location, folder.location, read_options={"rename": {"partition": "side"}})
    assert shardmill.load(folder.location).to_table().to_pylist() == [{"id": 1, "side": "left"}]


@pytest.mark.parametrize("marker", [None, "_SUCCESS"])
def test_a_wait_ends_at_the_marker_or_else_at_the_first_file_with_rows(folder, marker):
    sign = {"marker": f"{folder.location}/{{partition}}/{marker}"} if marker else {"still_for": 0}
    wait = {"timeout": 60, "then": "fail", **sign}
    source = SourceSettings(files=f"{folder.location}/{{partition}}", wait=wait)
    awaited = f"{folder.location}/p/{marker}" if marker else f"{folder.location}/p"
    folder.put("p/README.md", b"No rows yet.")
    assert awaited_input(source, "p", {}) == awaited
    folder.put("p/a.csv", b"id\n1\n")
    assert awaited_input(source, "p", {}) == (awaited if marker else None)
    folder.put("p/_SUCCESS", b"")
    assert awaited_input(source, "p", {}) is None


def loaded(location, split="train"):
    return shardmill.load(location, split).to_table()["id"].to_pylist()


@pytest.mark.parametrize("pattern", ["", "/*"])
def test_load_reads_parquet_files_that_lack_the_extension(place, pattern):
    for number in range(2):
        place.put(f"00000{number}_0", parquet_bytes({"id": [number]}))
    assert loaded(place.location + pattern) == [0, 1]


def test_load_skips_no_parquet_file_for_its_name(source):
    with_files(source, a=[1]).put("b", parquet_bytes({"id": [2]}))
    with pytest.raises(ShardmillError, match="source/b: unknown format.*by a glob"):
        loaded(source.location)
    assert loaded(f"{source.location}/*") == [1, 2]


@pytest.mark.parametrize("pattern", ["", "/*"])
@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("b.csv", b"id\n2\n", "mixes formats.*b.csv"),
        ("b.parquet", b"", "b.parquet: an empty file"),
        ("test.parquet", parquet_bytes({"id": [2]}), "some files name a split.*test.parquet"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_load_refuses_what_push_refuses_and_advises_no_flag_of_push(source, pattern, name, content, message):
    with_files(source, a=[1]).put(name, content)
    with pytest.raises(ShardmillError, match=message) as refusal:
        loaded(source.location + pattern)
    assert "--" not in refusal.value.advice
    assert loaded(f"{source.location}/a*") == [1]


def test_load_gives_a_glob_of_test_files_as_the_test_split(source):
    pattern = f"{with_files(source, test_1=[1], test_2=[2]).location}/*.parquet"
    with pytest.raises(ShardmillError, match="no split.*train.*test"):
        loaded(pattern)
    assert loaded(pattern, "test") == [1, 2]


def test_load_finds_no_dataset_among_files_that_are_not_parquet(source):
    source.put("notes.md", b"Nothing here yet.")
    with pytest.raises(ShardmillError, match="there are no Parquet files"):
        loaded(source.location)


def test_a_table_with_a_key_named_partition_is_no_split(source):
    with_files(source, **{"events__partition=1__a": [1]})
    assert loaded(source.location) == [1]


BRACKETED = {"a[1]": [1], "a1": [2], "in[1]__b": [3], "in1__b": [4]}


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("a[1].parquet", [1]),
        ("a[[]1].parquet", [1]),
        ("a[0-9].parquet", [2]),
        ("in[1]", [3]),
        ("in[1]/b.parquet", [3]),
        ("in[1]/*.parquet", [3]),
        ("in[0-9]/*.parquet", [4]),
    ],
)
def test_a_name_that_exists_is_no_pattern(place, folder, name, expected):
    location = f"{with_files(place, **BRACKETED).location}/{name}"
    shardmill.push(location, (pushed := folder.another()).location)
    assert ids(pushed) == loaded(location) == expected


def test_a_name_that_exists_is_no_pattern_in_a_spec_whose_own_folder_has_brackets(tmp_path, folder):
    project = Project(tmp_path / "project[1]")
    with_files(Folder(project.folder), **BRACKETED)
    project.spec(folder, source={"files": "a[1].parquet"}).run("p")
    assert ids(folder) == [1]


def test_a_name_that_exists_is_no_pattern_in_exclude_or_on_a_card(source, folder):
    with_files(source, **BRACKETED)
    shardmill.push(source.location, folder.location, read_options={"exclude": ["a[1].parquet", "in[1]"]})
    assert ids(folder) == [2, 4]
    named = [{"split": "test", "path": "a[1].parquet"}, {"split": "train", "path": ["a1.parquet", "in*/*"]}]
    assert loaded(with_card(source, {"data_files": named}).location, "test") == [1]


def test_a_dataset_whose_address_has_brackets_is_read_as_a_dataset(gcs):
    pushed = shardmill.push({"id": [1]}, location := f"{gcs.location}/set[1]")
    assert shardmill.load(location, first=pushed.partition).to_table().to_pylist() == [{"id": 1}]
