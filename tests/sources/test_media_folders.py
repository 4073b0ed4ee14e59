"""Folders of images or audio."""

import json

import datasets
import pandas as pd
import pytest

import shardmill
from shardmill import ShardmillError
from tests.support.pictures import png, shades, with_images
from tests.support.places import Folder, load_dataset, parquet_bytes
from tests.support.projects import ids


@pytest.fixture
def source(tmp_path):
    return Folder(tmp_path / "source")


def test_images_are_labelled_by_sub_folder_and_split_by_the_folder_above(place, folder):
    with_images(place, "train/cat/val_1.png", "train/test_tube/2.PNG", "train/test_tube/10.png", "val/test_tube/1.png")
    place.put("train/cat/Thumbs.db", b"junk")
    shardmill.push(place.location, (pushed := folder.another()).location)
    loaded = load_dataset(pushed)
    assert loaded["validation"].features == datasets.Features(
        image=datasets.Image(), label=datasets.ClassLabel(names=["cat", "test_tube"])
    )
    assert (shades(loaded["train"]), list(loaded["train"]["label"])) == ([0, 1, 2], [0, 1, 1])
    assert (shades(loaded["validation"]), list(loaded["validation"]["label"])) == ([3], [1])


def test_a_spec_takes_a_folder_of_recordings_in_several_chunks(project, source, folder):
    for number in range(5):
        source.put(f"{number}.wav", bytes([number]) * 5000)
    project.spec(folder, source={"files": source.location, "rename": {"audio": "sound"}}, shard_size=1000).run("p")
    rows = shardmill.load(folder.location).to_table().to_pylist()
    assert rows == [{"sound": {"bytes": bytes([n]) * 5000, "path": f"{n}.wav"}} for n in range(5)]
    assert b"dtype: audio" in folder.files()["README.md"] and len(folder.shards()) > 2


CAPTIONS = {"file_name": ["./test\\2.png", "train/1.png", "train/1.png"], "caption": ["007", "one", "uno"]}
METADATA = {
    "metadata.csv": pd.DataFrame(CAPTIONS).to_csv(index=False).encode(),
    "Metadata.CSV": b"Captions\r\n\r\n" + pd.DataFrame(CAPTIONS).to_csv(index=False, sep=";").encode(),
    "metadata.jsonl": pd.DataFrame(CAPTIONS).to_json(orient="records", lines=True).encode(),
    "metadata.parquet": parquet_bytes(CAPTIONS),
}


@pytest.mark.parametrize("name", METADATA)
def test_each_row_of_metadata_above_the_splits_gets_its_picture(source, folder, name):
    with_images(source, "train/1.png", "test/2.png").put(name, METADATA[name])
    shardmill.push(source.location, folder.location)
    loaded = {split: (shades(rows), list(rows["caption"])) for split, rows in load_dataset(folder).items()}
    assert loaded == {"train": ([0, 0], ["one", "uno"]), "test": ([1], ["007"])}
    assert not shardmill.push(source.location, folder.location).changed


def test_a_row_of_metadata_may_name_several_pictures(place, folder):
    rows = [
        {"edit": "a", "before_file_name": "2.png", "after_file_name": "3.png", "file_names": ["1.png", "2.png"]},
        {"edit": "b", "before_file_name": "1.png", "after_file_name": None, "file_names": []},
    ]
    with_images(place, "1.png", "2.png", "3.png").put("metadata.jsonl", "\n".join(map(json.dumps, rows)).encode())
    shardmill.push(place.location, (pushed := folder.another()).location)
    second, first = load_dataset(pushed, split="train")
    assert (shades([first, second], "before"), shades([first], "after"), second["after"]) == ([1, 0], [2], None)
    assert [image.getpixel((0, 0)) for image in first["images"]] == [0, 1] and second["images"] == []
    assert (first["edit"], second["edit"]) == ("a", "b")


def test_a_changed_second_picture_is_not_missed_by_an_incremental_run(project, source, folder):
    with_images(source, "1.png", "2.png").put("metadata.csv", b"a_file_name,b_file_name\n1.png,2.png\n")
    project.spec(folder, source={"files": source.location}, incremental=True).run("p")
    source.put("2.png", png(9))
    project.run("p")
    assert shades(load_dataset(folder, split="train"), "b") == [9]


def test_a_column_of_file_names_under_another_name_is_shown_and_can_be_renamed(cli, source, folder):
    with_images(source, "1.png").put("metadata.csv", b"FILE_NAME,n\n1.png,7\n")
    assert 'It has "FILE_NAME", "n"' in cli.error("push", source.location, "--to", folder.location)
    cli.json("push", source.location, "--to", folder.location, "--rename", "FILE_NAME=file_name", "--rename", "n=m")
    assert shardmill.load(folder.location).to_table().to_pylist() == [
        {"image": {"bytes": png(0), "path": "1.png"}, "m": 7}
    ]


def test_an_accent_is_the_same_as_a_mac_saves_it(source, folder):
    with_images(source, "cre\u0302pe.png").put("metadata.csv", "file_name,n\ncr\xeape.png,7\n".encode())
    shardmill.push(source.location, folder.location)
    assert ids(folder, column="n") == [7]


def labels_of(folder):
    def label(rows, row):
        return None if row.get("label") is None else rows.features["label"].int2str(row["label"])

    found = {}
    for split, rows in load_dataset(folder).items():
        found |= {shade: (split, label(rows, row)) for shade, row in zip(shades(rows), rows, strict=True)}
    return [found[shade] for shade in sorted(found)]


@pytest.mark.parametrize(
    "layout",
    [
        {
            "train/owl/images": ("train", "owl"),
            "train/wren/images": ("train", "wren"),
            "val/images": ("validation", None),
        },
        {"train/owl": ("train", "owl"), "train/wren": ("train", "wren"), "test": ("test", None)},
        {"bus": ("train", "bus"), "car": ("train", "car"), "train": ("train", "train")},
        {"train/train": ("train", "train"), "test/train": ("test", "train"), "test/bus": ("test", "bus")},
        {"set_train/cat": ("train", "cat"), "set_test/cat": ("test", "cat")},
        {"train2031": ("train", None), "val2031": ("validation", None)},
        {"pets/images/train/cat": ("train", "cat"), "pets/images/test/dog": ("test", "dog")},
        {"split=train/cat": ("train", "cat"), "split=test/cat": ("test", "cat")},
        {"training_data/train": ("train", None), "training_data/test": ("test", None)},
        {"cat/train": ("train", "cat"), "dog/test": ("test", "dog")},
        {"train/cr\xeape": ("train", "cr\xeape"), "test/cre\u0302pe": ("test", "cr\xeape")},
        {"images": ("train", None)},
    ],
    ids=lambda layout: next(iter(layout)),
)
def test_each_picture_gets_the_split_and_the_label_of_its_folders(source, folder, layout):
    shardmill.push(with_images(source, *(f"{path}/1.png" for path in layout)).location, folder.location)
    assert labels_of(folder) == list(layout.values())


@pytest.mark.parametrize(
    ("paths", "message"),
    [
        (["owl/day", "owl/night", "wren/day"], "may be day, or a folder above that"),
        (["owl", "owl/more", "wren"], "lie at different depths"),
    ],
)
def test_a_label_in_doubt_is_refused_until_the_classes_are_declared(cli, source, folder, paths, message):
    with_images(source, *(f"{path}/1.png" for path in paths))
    assert message in cli.error("push", source.location, "--to", folder.location)
    cli.json("push", source.location, "--to", folder.location, "--column", "label=label[owl,wren]")
    assert labels_of(folder) == [("train", "owl"), ("train", "owl"), ("train", "wren")]


def test_a_class_that_sounds_like_a_split_is_refused_until_the_split_is_named(cli, source, folder):
    with_images(source, "cat/1.png", "test_tube/1.png")
    assert "name it with --split" in cli.error("push", source.location, "--to", folder.location)
    cli.json("push", source.location, "--to", folder.location, "--split", "train")
    assert labels_of(folder) == [("train", "cat"), ("train", "test_tube")]


def test_a_keyed_folder_of_pictures_is_a_column_as_it_is_for_tables(source, folder):
    shardmill.push(with_images(source, "year=2025/1.png", "year=2026/2.png").location, folder.location)
    assert shardmill.load(folder.location).schema.names == ["image", "year"] and ids(folder, column="year") == [
        2025,
        2026,
    ]


@pytest.mark.parametrize(
    ("metadata", "message"),
    [
        ("file_name,n\n1.png,1", r"has no row for .*2\.png"),
        ("file_name,n\n1.png,1\n2.png,2\n../3.png,3", r"3\.png, which is not among the files"),
        ("file_name,n\n1.png,1\n2.png,2\n,3", "has a row that names no file"),
        ("name,n\n1.png,1\n2.png,2", "needs a column `file_name`"),
    ],
)
def test_metadata_must_describe_each_file(source, folder, metadata, message):
    with_images(source, "1.png", "2.png").put("metadata.csv", metadata.encode())
    with pytest.raises(ShardmillError, match=message):
        shardmill.push(source.location, folder.location, read_options={"format": "imagefolder"})


def test_a_file_outside_the_labelled_folders_is_refused(source, folder):
    with pytest.raises(ShardmillError, match=r"loose\.png lies in no class's folder"):
        shardmill.push(with_images(source, "cat/1.png", "loose.png").location, folder.location)


def test_a_folder_of_images_is_never_doubled(source, folder):
    home = shardmill.push(with_images(source, *(f"{n}.png" for n in range(40))).location, folder.location).partition
    assert not shardmill.push(source.location, folder.location).changed
    with_images(source, "new.png", first_shade=99)
    with pytest.raises(ShardmillError, match=f"some of these files are already published.*in partition {home}"):
        shardmill.push(source.location, folder.location)
    shardmill.push(f"{source.location}/new.png", folder.location)
    assert shardmill.load(folder.location).num_rows == 41


def test_a_push_stores_the_small_pictures_that_named_its_partition_even_if_they_change_meanwhile(source, folder):
    names = ["cat/1.png", "cat/2.png", "dog/1.png"]

    def repaint(step):
        if step.message.startswith("Reading file 3"):
            with_images(source, *names, first_shade=50)

    shardmill.push(with_images(source, *names).location, folder.location, progress=repaint)
    assert (source.root / "dog/1.png").read_bytes() == png(52)
    assert shades(load_dataset(folder)["train"]) == [0, 1, 2]
    assert not shardmill.push(with_images(source, *names).location, folder.location).changed
