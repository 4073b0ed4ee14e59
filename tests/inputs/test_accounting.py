"""Every file under an input is published, or is bookkeeping, or is refused by name."""

import gzip
import random
import re
import shlex

import datasets
import pytest

import shardmill
from shardmill import ShardmillError
from shardmill.inputs.layout import split_of
from tests.support.pictures import png, with_images
from tests.support.places import Folder, load_dataset, parquet_bytes
from tests.support.projects import ids

POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"ab" * 32 + b"\nsize 4096\n"


@pytest.fixture
def source(tmp_path):
    return Folder(tmp_path / "source")


def with_tables(place, *names):
    for number, name in enumerate(names):
        place.put(name, parquet_bytes({"id": [number]}) if name.endswith("parquet") else b"id\n%d\n" % number)
    return place


def test_a_push_says_what_it_found_before_anything_else(cli, source, folder):
    with_images(source, "train/owl/1.png", "train/wren/2.png", "test/owl/3.png", "old/4.png").put("README.md", b"Birds")
    said = cli("push", source.location, "--to", folder.location, "--exclude", "old").err
    assert re.fullmatch(
        r"Found 3 imagefolder files, \d+ B\. Splits: test \(1 file\), train \(2 files\)\. Labels: owl, wren\. "
        r"Left out as bookkeeping: README.md\. Left out as asked: old/4.png\.\n",
        said,
    )


@pytest.mark.parametrize("pattern", ["", "/*", "/**/*"])
@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("b.csv", b"", "b.csv: an empty file"),
        ("b.csv.gz", gzip.compress(b""), "b.csv.gz: an empty file"),
        ("b [1].csv.1", b"id\n2\n", "b [1].csv.1: unknown format"),
        ("part-00002", b"id\n2\n", "part-00002: unknown format"),
        ("guide.md", b"# Notes", "guide.md: unknown format"),
        ("license_plates.txt", b"AB 123", "text: "),
        ("cover.png", png(1), "imagefolder: "),
        ("b.csv", POINTER, "b.csv is only a pointer"),
        ("b.csv", b"type,private_key\nservice,secret\n", "b.csv has no column in common with"),
        ("b.csv", None, "b.csv: a link whose target is missing"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_stray_file_is_refused_by_name_until_it_is_excluded(cli, source, folder, pattern, name, content, message):
    with_tables(source, "a.csv").put(name, content)
    if content is None:
        (source.root / name).symlink_to("not-fetched")
    arguments = ["push", source.location + pattern, "--to", folder.location]
    error = cli.error(*arguments)
    assert message in error and name in error and folder.files() == {}
    advised = re.search(r"\((--exclude .+)\)", error)
    cli.json(*arguments, *(shlex.split(advised[1]) if advised else ["--exclude", name]))
    assert shardmill.load(folder.location).to_table().to_pylist() == [{"id": 0}]


def test_a_linked_folder_that_is_missing_is_refused_on_a_globs_way(source, folder):
    (with_tables(source, "monday/a.csv").root / "tuesday").symlink_to("not-mounted")
    with pytest.raises(ShardmillError, match="tuesday: a link whose target is missing"):
        shardmill.push(f"{source.location}/*/*.csv", folder.location)


@pytest.mark.parametrize("files", [{"1.png": POINTER}, {"a.csv": b"picture\n1.png\n", "1.png": POINTER}])
def test_a_pointer_is_no_picture(source, folder, files):
    for name, content in files.items():
        source.put(name, content)
    columns = {"picture": "image"} if "a.csv" in files else {}
    with pytest.raises(ShardmillError, match="1.png is only a pointer.*git lfs pull"):
        shardmill.push(source.root / next(iter(files)), folder.location, columns=columns)


def test_sparks_empty_parts_and_a_table_without_rows_lose_nothing(source, folder):
    source.put("part-00000-c000.csv", b"")
    source.put("part-00001-c000.csv.gz", gzip.compress(b""))
    source.put("part-00002-c000.csv", b"id\n")
    with pytest.raises(ShardmillError, match="part-00002-c000.csv: no rows"):
        shardmill.push(source.location, folder.location)
    shardmill.push(with_tables(source, "part-00003-c000.csv").location, folder.location)
    assert ids(folder) == [0]


def test_a_format_leaves_out_other_formats_but_no_unknown_file(source, folder):
    with_tables(source, "a.csv", "b.csv.1", "c.parquet")
    with pytest.raises(ShardmillError, match="b.csv.1: unknown format.* by a glob"):
        shardmill.push(source.location, folder.location, read_options={"format": "csv"})
    shardmill.push(f"{source.location}/*.csv*", folder.location, read_options={"format": "csv"})
    assert ids(folder) == [0, 1]


@pytest.mark.parametrize("shard_size", ["1MB", "1kB"], ids=["in one chunk", "alone in its chunk"])
def test_a_spec_publishes_no_key_that_lies_beside_its_data(project, source, folder, shard_size):
    source.put("a.jsonl", b'{"text": "some words"}\n' * 1000)
    source.put("key.json", b'{"private_key": "secret"}')
    with pytest.raises(ShardmillError, match="key.json has no column in common with .*a.jsonl"):
        project.spec(folder, source={"files": source.location}, shard_size=shard_size).run("p")
    assert not folder.shards()
    project.spec(folder, source={"files": source.location, "exclude": ["key.*"]}, shard_size=shard_size).run("p")
    assert shardmill.load(folder.location).to_table().to_pydict() == {"text": ["some words"] * 1000}


def test_items_are_passed_on_whatever_they_hold(project, source, folder):
    for name in ("README.md", "a.log", "guide.md", "license_plates.txt", "pointer.png", "void.txt"):
        source.put(name, {"pointer.png": POINTER, "void.txt": b""}.get(name, name.encode()))
    code = "def generate(chunk):\n    yield {'id': [item.read_bytes() for item in chunk.items]}\n"
    items = {"python": "rows.py:generate", "items": source.location, "exclude": "*.log", "items_per_chunk": 9}
    project.spec(folder, code=code, source=items).run("p")
    assert ids(folder) == [b"guide.md", b"license_plates.txt", POINTER, b""]


@pytest.mark.parametrize(
    ("names", "patterns"),
    [
        (["train.parquet", "test.parquet"], ["*.parquet"]),
        (["train.parquet", "test.parquet"], ["train.parquet", "test.parquet"]),
        (["train/a.parquet", "test/a.parquet"], ["train", "test"]),
        (["train/a.parquet", "test/a.parquet"], ["train/*", "test/*"]),
        (["split=train/a.parquet", "split=test/a.parquet"], ["*/*"]),
    ],
)
def test_inputs_that_name_several_splits_keep_them_unless_one_is_given(place, folder, names, patterns):
    with_tables(place, *names)
    inputs = [f"{place.location}/{pattern}" for pattern in patterns]
    shardmill.push(inputs, (kept := folder.another()).location)
    assert (ids(kept), ids(kept, "test"), shardmill.load(kept.location).schema.names) == ([0], [1], ["id"])
    shardmill.push(inputs, (mixed := folder.another()).location, split="both")
    assert sorted(ids(mixed, "both")) == [0, 1]
    if len(inputs) == 1:
        assert [shardmill.load(inputs[0], split).to_table()["id"].to_pylist() for split in ("train", "test")] == [
            [0],
            [1],
        ]


@pytest.mark.parametrize("names", [["test-1.csv", "test-2.csv"], ["test.csv", "other.csv"]])
def test_a_glob_puts_no_test_file_in_train_unasked(cli, source, folder, names):
    arguments = ["push", f"{with_tables(source, *names).location}/*.csv", "--to", folder.location]
    assert "name it with --split" in cli.error(*arguments)
    cli.json(*arguments, "--split", "test")
    assert sorted(ids(folder, "test")) == [0, 1]


SPLIT_FOLDERS = [
    [""],
    ["train/", "test/"],
    ["Train/", "val/"],
    ["set_train/", "set_test/", "dev2/"],
    ["a/train/", "a/eval/"],
]
CLASS_FOLDERS = [
    [""],
    [""],
    ["owl/", "wren/"],
    ["owl/", "train/", "test_tube/"],
    ["owl/images/", "wren/images/"],
    ["", "owl/"],
]
BOOKKEEPING = ["README.md", "LICENSE", "_SUCCESS", ".DS_Store", ".cache/0.csv", "__MACOSX/0.png", "Thumbs.db"]
STRAYS = ["notes.md", "license_plates.txt", "key.json", "0.xlsx", "part-00009", "void.csv"]


def draw_tree(source, seed):
    """Return the files that hold rows, by the id or shade of their one row, and the other files."""
    draw = random.Random(seed)
    ending = draw.choice(["csv", "jsonl", "parquet", "png", "png", "PNG"])
    classes, stems = (
        draw.choice(CLASS_FOLDERS),
        draw.choice([["a"], ["a"], ["a", "b"], ["train-", "test-"], ["a", "val_"]]),
    )
    folders = [split + label for split in draw.choice(SPLIT_FOLDERS) for label in classes]
    names = [f"{folder}{stem}{number}.{ending}" for folder in folders for number, stem in enumerate(stems)]
    data = dict(enumerate(draw.sample(names, draw.randint(max(1, len(names) - 2), len(names)))))
    for number, name in data.items():
        tables = {
            "csv": b"id\n%d\n" % number,
            "jsonl": b'{"id": %d}' % number,
            "parquet": parquet_bytes({"id": [number]}),
        }
        source.put(name, tables.get(ending) or png(number))
    others = [
        draw.choice(["", *folders]) + name
        for name in draw.sample(BOOKKEEPING, 2) + draw.sample(STRAYS, draw.choice([0, 0, 1]))
    ]
    for name in others:
        source.put(name, b"" if "void" in name else b'{"key": "secret"}')
    return data, others


def places_of(splits):
    """Return the split and the label of each row, by its id or shade."""
    found = []
    for split, rows in splits.items():
        for row in rows:
            label = None if row.get("label") is None else rows.features["label"].int2str(row["label"])
            found.append((row["id"] if "id" in row else row["image"].getpixel((0, 0)), (split, label)))
    return found


@pytest.mark.parametrize("seed", [*range(24), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(24, 120))])
def test_each_file_of_a_random_tree_is_accounted_for_as_datasets_would_read_it(cli, source, folder, seed):
    data, others = draw_tree(source, seed)
    strays = [name for name in others if name.endswith(tuple(STRAYS))]
    result = cli("push", source.location, "--to", folder.location)
    for stray in strays:
        assert result.code and stray in result.err
        source.put(stray, None)
        result = cli("push", source.location, "--to", folder.location)
    if result.code:
        assert re.search("some files name a split|do not say each file's label", result.err)
        assert any(name in result.err for name in data.values()) and folder.files() == {}
        return
    ours = places_of(load_dataset(folder))
    assert sorted(number for number, _ in ours) == sorted(data)
    assert set(re.search(r"as bookkeeping: (.*)\.\n", result.err)[1].split(", ")) == {*others} - {*strays}

    try:
        theirs = places_of(datasets.load_dataset(source.location, streaming=True))
    except (ValueError, FileNotFoundError):
        return
    for number, (split, label) in theirs:
        own_split, own_label = dict(ours)[number]
        *folders, file = data[number].split("/")
        # Here only the outermost word names a split, in either case, and no such folder is a label.
        is_read_otherwise = len(set(map(split_of, (*(f"{one}/" for one in folders), file))) - {None}) > 1
        assert split == own_split or is_read_otherwise or "Train" in folders
        assert label in (None, own_label) or label == "images" or split_of(f"{label}/")
