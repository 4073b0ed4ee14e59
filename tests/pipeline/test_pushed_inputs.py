"""A push of rows that are all held changes nothing, and one that would double some is refused."""

import gzip
import re

import numpy as np
import pytest

import shardmill
from shardmill.errors import SpecError
from tests.support.projects import ids, write


def table(file, *rows):
    write(file, "".join(f"{row}\n" for row in ["id", *rows]))
    return file


def test_held_files_under_another_partition_are_refused_until_it_is_forced(cli, place, tmp_path):
    words = ["push", table(tmp_path / "a.csv", 1, 2), "--to", place.location]
    first = cli.json(*words)["partition"]
    files = place.files()
    message = cli.error(*words, "--partition", "v1")
    assert f"a.csv (in partition {first})" in message and "--force" in message and place.files() == files
    cli.json(*words, "--partition", "v1", "--force")
    assert ids(place) == [1, 2, 1, 2]


def test_rows_from_memory_may_come_again_under_another_name_unless_they_were_appended(folder):
    for day in ("a", "b"):
        shardmill.push({"id": [1]}, folder.location, day)
    shardmill.push({"id": [2]}, folder.location)
    with pytest.raises(SpecError, match="already published"):
        shardmill.push({"id": [2]}, folder.location, "c")
    assert ids(folder) == [1, 1, 2]


def test_a_dataset_is_not_pushed_into_itself(cli, place, tmp_path):
    shardmill.push({"id": np.random.default_rng(0).integers(2**62, size=3000)}, place.location, shard_size="5kB")
    cli.json("pull", place.location, tmp_path / "pulled")
    assert len(shards := place.shards()) > 1
    for source in (place.location, tmp_path / "pulled", f"{place.location}/data/train/*/*.parquet"):
        assert not cli.json("push", source, "--to", place.location)["changed"]
        assert "would be doubled" in cli.error("push", source, "--to", place.location, "--partition", "x")
    assert place.shards() == shards


@pytest.mark.parametrize("twin", ["a.csv.gz", "link.csv", "test/a.csv"])
def test_two_tables_with_the_same_rows_are_refused(folder, tmp_path, twin):
    file, other = table(tmp_path / "in/train/a.csv", 1, 2), tmp_path / "in" / (twin if "/" in twin else f"train/{twin}")
    other.parent.mkdir(exist_ok=True)
    if twin == "link.csv":
        other.symlink_to(file)
    else:
        other.write_bytes(gzip.compress(file.read_bytes()) if twin.endswith(".gz") else file.read_bytes())
    with pytest.raises(SpecError, match="have the same rows.*--force"):
        shardmill.push(tmp_path / "in", folder.location)
    assert folder.head() is None
    assert shardmill.push(tmp_path / "in", folder.location, force=True).rows == 4


@pytest.mark.parametrize("rows", [3, 200_000])
def test_a_file_that_has_only_grown_is_refused_and_one_with_other_rows_is_new(cli, folder, tmp_path, rows):
    words = ["push", tmp_path / "log.csv", "--to", folder.location]
    for first, count in [(-5, 2), (0, rows)]:
        table(tmp_path / "log.csv", *range(first, first + count))
        cli.json(*words)

    table(tmp_path / "log.csv", *range(rows + 1))
    message = cli.error(*words)
    assert "already holds an earlier or shorter version of" in message
    cli.json(*words, *re.search(r"--partition \S+ --replace", message)[0].split())
    assert not cli.json(*words)["changed"] and sorted(ids(folder)) == [-5, -4, *range(rows + 1)]


def test_every_picture_is_known_and_equal_ones_in_one_push_are_no_twins(folder, tmp_path):
    def pictures(name, numbers):
        for position, number in enumerate(numbers):
            write(tmp_path / name / f"{name}{position}.png", str(number))
        return tmp_path / name

    shardmill.push(pictures("monday", [0, *range(200)]), folder.location)
    with pytest.raises(SpecError, match=r"some of these files are already published.*tuesday0.png \(in partition"):
        shardmill.push(pictures("tuesday", range(199, 202)), folder.location)
    shardmill.push(pictures("wednesday", [200, 201]), folder.location)
    assert not shardmill.push(pictures("all", range(202)), folder.location).changed
    assert len(ids(folder, column="image")) == 203 and len(folder.head()) < 2000


def test_a_held_picture_with_another_label_is_neither_ignored_nor_doubled(folder, tmp_path):
    for name in ("cat/1.png", "cat/2.png", "dog/3.png"):
        write(tmp_path / "in" / name, name)
    home = shardmill.push(tmp_path / "in", folder.location).partition
    (tmp_path / "in/cat/2.png").rename(tmp_path / "in/dog/2.png")
    with pytest.raises(SpecError, match=f"another row with .*dog/2.png.*--partition {home} --replace"):
        shardmill.push(tmp_path / "in", folder.location)
    shardmill.push(tmp_path / "in", folder.location, home, replace=True)
    assert ids(folder, column="label") == [0, 1, 1]


def test_a_dropped_push_can_be_pushed_again(folder, tmp_path):
    shardmill.push(file := table(tmp_path / "a.csv", 1), folder.location, "a")
    shardmill.Repository(folder.location).drop("a")
    shardmill.push(file, folder.location, "b")
    assert ids(folder) == [1]
