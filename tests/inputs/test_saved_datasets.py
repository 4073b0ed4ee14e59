"""Folders that `datasets` has written with `save_to_disk`."""

import shutil

import datasets
import pytest

import shardmill
from shardmill import Repository, ShardmillError
from tests.support.places import Folder
from tests.support.projects import ids


@pytest.fixture
def saved(tmp_path):
    return Folder(tmp_path / "saved")


def rows(*numbers):
    return datasets.Dataset.from_dict({"id": numbers})


def copied(source, place):
    for name, content in source.files().items():
        place.put(name, content)
    return place.location


def by_split(place):
    return {split: ids(place, split) for split in Repository(place.location).inspect().splits}


@pytest.mark.parametrize("patterns", [[""], ["/*/*.arrow"], ["/chunk_2", "/chunk_10"]], ids=str)
def test_folders_that_were_saved_one_by_one_are_all_train(saved, place, folder, patterns):
    for number in (2, 10):
        rows(number, -number).save_to_disk(saved.root / f"chunk_{number}")
    source = copied(saved, place)
    shardmill.push([source + pattern for pattern in patterns], (target := folder.another()).location)
    assert by_split(target) == {"train": [2, -2, 10, -10]}


@pytest.mark.parametrize("patterns", [[""], ["/*/*.arrow"], ["/dev", "/unsupervised"]], ids=str)
def test_the_folders_of_a_saved_dict_are_its_splits_by_their_very_names(saved, place, folder, patterns):
    datasets.DatasetDict(dev=rows(1), unsupervised=rows(2)).save_to_disk(saved.root)
    source = copied(saved, place)
    shardmill.push([source + pattern for pattern in patterns], (target := folder.another()).location)
    assert by_split(target) == {"dev": [1], "unsupervised": [2]}


def test_saved_dicts_side_by_side_share_their_splits(saved, folder):
    for number in (1, 2):
        datasets.DatasetDict(fit=rows(number), holdout=rows(-number)).save_to_disk(saved.root / f"chunk_{number}")
    shardmill.push(saved.location, folder.location)
    assert by_split(folder) == {"fit": [1, 2], "holdout": [-1, -2]}


def test_a_splits_own_word_makes_a_saved_folder_a_split(saved, folder):
    for name, row in {"train_0": 1, "train_1": 2, "test": 3}.items():
        rows(row).save_to_disk(saved.root / name)
    shardmill.push(saved.location, folder.location)
    assert by_split(folder) == {"train": [1, 2], "test": [3]}


def test_saved_folders_go_into_the_split_that_is_named(saved, folder):
    for number in (0, 1):
        rows(number).save_to_disk(saved.root / f"chunk_{number}")
    shardmill.push(saved.location, folder.location, split="test")
    assert by_split(folder) == {"test": [0, 1]}


@pytest.mark.parametrize("pattern", ["", "/*/*"])
def test_a_folder_that_is_still_being_saved_is_refused_until_it_is_left_out(saved, folder, pattern):
    for number in (0, 1):
        rows(number, 10 + number).save_to_disk(saved.root / f"chunk_{number}", num_shards=2)
    saved.put("chunk_1/data-00001-of-00002.arrow", None)
    with pytest.raises(ShardmillError, match="chunk_1 lacks data-00001-of-00002.arrow"):
        shardmill.push(saved.location + pattern, folder.location)
    shardmill.push(saved.location + pattern, folder.location, read_options={"exclude": "chunk_1"})
    assert ids(folder) == [0, 10]


def test_a_glob_may_choose_among_the_files_of_a_folder_that_is_whole(saved, folder):
    rows(1, 2).save_to_disk(saved.root, num_shards=2)
    shardmill.push(f"{saved.location}/data-00000-*", folder.location)
    assert ids(folder) == [1]


def test_files_that_an_earlier_save_left_behind_are_refused_until_they_are_left_out(saved, folder):
    rows(1, 2).save_to_disk(saved.root, num_shards=2)
    rows(1, 2, 3).save_to_disk(saved.root, num_shards=1)
    with pytest.raises(ShardmillError, match="saved at different times"):
        shardmill.push(saved.location, folder.location)
    shardmill.push(saved.location, folder.location, read_options={"exclude": "*-of-00002.arrow"})
    assert ids(folder) == [1, 2, 3]


def test_a_glob_that_matches_only_folders_says_what_to_add(saved, folder):
    rows(1).save_to_disk(saved.root / "chunk_0")
    with pytest.raises(ShardmillError, match=r"add /\*\*"):
        shardmill.push(f"{saved.location}/chunk_*", folder.location)
    shardmill.push(f"{saved.location}/chunk_*/**", folder.location)
    assert ids(folder) == [1]


@pytest.mark.parametrize("pattern", ["", "/**"])
def test_a_saved_dict_that_lacks_a_split_is_refused(saved, folder, pattern):
    datasets.DatasetDict(train=rows(1), test=rows(2)).save_to_disk(saved.root / "chunk_0")
    shardmill.push(f"{saved.location}/*/train/*", (only_train := folder.another()).location)
    assert by_split(only_train) == {"train": [1]}
    shutil.rmtree(saved.root / "chunk_0/test")
    with pytest.raises(ShardmillError, match="missing or incomplete: chunk_0/test"):
        shardmill.push(saved.location + pattern, folder.location)
