"""Folders of images or audio, and WebDataset tars."""

import io
import json
import tarfile

import datasets
import numpy as np
import pytest
from PIL import Image

import shardmill
from shardmill import ShardmillError
from tests.support.places import Folder, load_dataset


@pytest.fixture
def source(tmp_path):
    return Folder(tmp_path / "source")


def png(shade):
    Image.new("L", (3, 2), shade).save(file := io.BytesIO(), "png")
    return file.getvalue()


def with_images(place, *names, first_shade=0):
    for shade, name in enumerate(names, first_shade):
        place.put(name, png(shade))
    return place


def shades(rows, column="image"):
    return [row[column].getpixel((0, 0)) for row in rows]


def tar(*members, mode="w"):
    with tarfile.open(fileobj=(file := io.BytesIO()), mode=mode) as archive:
        for name, data in members:
            (header := tarfile.TarInfo(name)).size = len(data)
            archive.addfile(header, io.BytesIO(data))
    return file.getvalue()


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


@pytest.mark.parametrize("name", ["metadata.csv", "metadata.jsonl"])
def test_a_folder_with_metadata_stays_a_table_until_its_format_is_named(cli, source, folder, name):
    rows = [{"file_name": "./b\\2.png", "caption": "007"}, {"file_name": "1.png", "caption": "one"}]
    lines = (
        map(json.dumps, rows) if "json" in name else ["file_name,caption", *(",".join(row.values()) for row in rows)]
    )
    with_images(source, "train/1.png", "train/b/2.png").put(f"train/{name}", "\n".join(lines).encode())
    assert "set `format` to imagefolder" in cli("push", source.location, "--to", folder.location).err
    assert shardmill.load(folder.location).schema.names == ["file_name", "caption"]

    cli.json("push", source.location, "--to", (pushed := folder.another()).location, "--format", "imagefolder")
    loaded = load_dataset(pushed, split="train")
    assert (shades(loaded), list(loaded["caption"]), loaded.column_names) == (
        [0, 1],
        ["one", "007"],
        ["image", "caption"],
    )


@pytest.mark.parametrize(
    ("metadata", "message"),
    [
        ("file_name,n\n1.png,1", r"has no row for .*2\.png"),
        ("file_name,n\n1.png,1\n2.png,2\n../3.png,3", r"3\.png, which is not among the files"),
        ("file_name,n\n1.png,1\n2.png,2\n1.png,3", r"1\.png more than once"),
        ("name,n\n1.png,1\n2.png,2", "each row needs a `file_name`"),
    ],
)
def test_metadata_must_describe_each_file_once(source, folder, metadata, message):
    with_images(source, "1.png", "2.png").put("metadata.csv", metadata.encode())
    with pytest.raises(ShardmillError, match=message):
        shardmill.push(source.location, folder.location, read_options={"format": "imagefolder"})


def test_a_file_outside_the_labelled_folders_is_refused(source, folder):
    with pytest.raises(ShardmillError, match=r"loose\.png lie in none"):
        shardmill.push(with_images(source, "cat/1.png", "loose.png").location, folder.location)


def test_a_folder_of_images_is_never_doubled(source, folder):
    home = shardmill.push(with_images(source, *(f"{n}.png" for n in range(40))).location, folder.location).partition
    assert not shardmill.push(source.location, folder.location).changed
    with_images(source, "new.png", first_shade=99)
    with pytest.raises(ShardmillError, match=f"some of these files are already published.*in partition {home}"):
        shardmill.push(source.location, folder.location)
    shardmill.push(f"{source.location}/new.png", folder.location)
    assert shardmill.load(folder.location).num_rows == 41


def test_webdataset_tars_become_typed_columns(source, folder):
    np.save(array := io.BytesIO(), np.arange(3, dtype="f4"))

    def sample(key, shade):
        parts = {
            "png": png(shade),
            "cls": b"%d\n" % shade,
            "en.txt": "é".encode(),
            "npy": array.getvalue(),
            "x": b"\xff",
        }
        return [(f"{key}.{ending}", data) for ending, data in parts.items()]

    source.put("train-0.tar", tar(("LICENSE", b""), *sample("v1.0/a", 1), *sample("v1.0/b", 2)[:1]))
    source.put("test-0.tar.gz", tar(*sample("./c", 3), mode="w:gz"))
    shardmill.push(source.location, folder.location)
    train, test = load_dataset(folder).values()
    assert (shades(train, "png"), list(train["cls"]), list(train["__key__"])) == (
        [1, 2],
        [1, None],
        ["v1.0/a", "v1.0/b"],
    )
    assert {**test[0], "png": None} == {
        "__key__": "c",
        "png": None,
        "cls": 3,
        "en.txt": "é",
        "npy": [0, 1, 2],
        "x": b"\xff",
    }


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (tar(("a.txt", b"1"), ("b.txt", b"2"), ("a.cls", b"1")), "not next to each other"),
        (tar(("a.cls", b"cat")), r"\.cls files is not what that ending promises"),
        (tar(("a.txt", b"1"), ("b.txt", b"2"))[:1024], "cut short"),
        (tar(("a.txt", b"1"), ("b.txt", b"2"))[:1200], "cut short"),
        (tar(("a.txt", b"1" * 900))[:1000], "unexpected end"),
    ],
    ids=["scattered", "label", "cut between files", "cut in a header", "cut in a file"],
)
def test_a_tar_that_would_lose_or_split_a_row_is_refused(source, folder, data, message):
    source.put("a.tar", data)
    with pytest.raises(ShardmillError, match=rf"a\.tar cannot be read as webdataset: .*{message}"):
        shardmill.push(source.location, folder.location)


def test_a_tar_beside_a_table_is_left_out_as_before(source, folder):
    source.put("backup.tar", tar(("a.txt", b"1")))
    source.put("rows.csv", b"id\n1\n")
    assert shardmill.push(source.location, folder.location).rows == 1
