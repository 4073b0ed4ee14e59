"""WebDataset tars."""

import io
import tarfile

import numpy as np
import pytest

import shardmill
from shardmill import ShardmillError
from tests.support.pictures import png, shades
from tests.support.places import Folder, load_dataset


@pytest.fixture
def source(tmp_path):
    return Folder(tmp_path / "source")


def tar(*members, mode="w"):
    with tarfile.open(fileobj=(file := io.BytesIO()), mode=mode) as archive:
        for name, data in members:
            (header := tarfile.TarInfo(name)).size = len(data)
            archive.addfile(header, io.BytesIO(data))
    return file.getvalue()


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
        (tar(("a.txt", b"1"), ("take 2.0.txt", b"2"), ("take 2.1.txt", b"3")), "take 2 has the columns 0.txt, 1.txt"),
        (tar(("a.txt", b"1"), ("b", b"2")), "b has no ending"),
        (tar(("a.cls", b"cat")), r"\.cls files is not what that ending promises"),
        (tar(("a.txt", b"1"), ("b.txt", b"2"))[:1024], "cut short"),
        (tar(("a.txt", b"1"), ("b.txt", b"2"))[:1200], "cut short"),
        (tar(("a.txt", b"1" * 900))[:1000], "unexpected end"),
    ],
    ids=["scattered", "dotted", "bare", "label", "cut between files", "cut in a header", "cut in a file"],
)
def test_a_tar_that_would_lose_or_split_a_row_is_refused(source, folder, data, message):
    source.put("a.tar", data)
    with pytest.raises(ShardmillError, match=rf"a\.tar cannot be read as webdataset: .*{message}"):
        shardmill.push(source.location, folder.location)


def rows_of(source, folder, name, data, **arguments):
    source.put(name, data)
    shardmill.push(source.location, folder.location, **arguments)
    return shardmill.load(folder.location).to_table().to_pydict()


@pytest.mark.parametrize("name", ["a.tgz", "A.TGZ", "a.tar.gz", "a.tar"])
def test_a_gzipped_tar_is_read_under_any_of_its_names(source, folder, name):
    data = tar(("a.TXT", b"one"), ("b.txt", b"two"), mode="w:gz")
    assert rows_of(source, folder, name, data) == {"__key__": ["a", "b"], "txt": ["one", "two"]}


def test_a_gzipped_tar_with_a_wrong_checksum_is_refused(source, folder):
    data = tar(("a.txt", b"one"), mode="w:gz")
    with pytest.raises(ShardmillError, match="a.tgz cannot be read"):
        rows_of(source, folder, "a.tgz", data[:-8] + bytes(4) + data[-4:])


def test_bookkeeping_is_no_row_unless_it_belongs_to_one(source, folder):
    names = ["README.md", "NOTES", "._a.txt", "a.txt", "license.txt", "license.x"]
    data = tar(*((name, name.encode()) for name in names))
    assert rows_of(source, folder, "a.tar", data, read_options={"exclude": "NOTES"}) == {
        "__key__": ["a", "license"],
        "txt": ["a.txt", "license.txt"],
        "x": [None, b"license.x"],
    }


def test_numbered_views_of_each_sample_are_columns(source, folder):
    data = tar(*((f"{key}.{view}.txt", f"{key}{view}".encode()) for key in "ab" for view in (0, 1)))
    assert rows_of(source, folder, "a.tar", data) == {
        "__key__": ["a", "b"],
        "0.txt": ["a0", "b0"],
        "1.txt": ["a1", "b1"],
    }


@pytest.mark.parametrize(
    ("ending", "content", "declared", "expected"),
    [
        ("id", b"007", "string", "007"),
        ("cls", b"owl\n", {"dtype": "label", "names": ["wren", "owl"]}, 1),
        ("cls", b"7\n", "int8", 7),
        ("score", b"0.5", "float32", 0.5),
        ("png", b"raw", "binary", b"raw"),
        ("txt", b"\xff", "binary", b"\xff"),
        ("pic", b"raw", "image", {"bytes": b"raw", "path": "a.pic"}),
    ],
)
def test_a_declared_type_wins_over_the_ending(source, folder, ending, content, declared, expected):
    assert rows_of(source, folder, "a.tar", tar((f"a.{ending}", content)), columns={ending: declared})[ending] == [
        expected
    ]
