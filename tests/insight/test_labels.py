"""`inspect` and `show` say what a label's numbers stand for."""

import datasets
import pytest

import shardmill

LABELS = {"kind": ["cat", "d\x1bog"], "meta.tags": ["new", "old", "odd"]}
ROWS = [{"kind": 1, "meta": {"tags": [2, 0]}, "n": 1}, {"kind": -1, "meta": None, "n": 0}]


@pytest.fixture(params=["shardmill", "plain"])
def location(request, folder):
    kind, tag = (datasets.ClassLabel(names=names) for names in LABELS.values())
    features = datasets.Features({"kind": kind, "meta": {"tags": [tag]}, "n": datasets.Value("int64")})
    rows = datasets.Dataset.from_list(ROWS, features)
    if request.param == "plain":
        rows.to_parquet(folder.root / "rows.parquet")
    else:
        shardmill.push(rows, folder.location)
    return folder.location


def test_json_has_the_names_and_keeps_the_numbers(cli, location):
    assert cli.json("inspect", location)["labels"] == LABELS
    assert cli.json("show", location) == {"rows": ROWS, "labels": LABELS}


@pytest.mark.parametrize("command", ["inspect", "show"])
def test_the_text_lists_the_names(cli, location, command):
    lines = [" ".join(line.split()) for line in cli(command, location).out.splitlines()]
    assert r"kind 2 cat, d\x1bog" in lines and "meta.tags 3 new, old, odd" in lines


def test_show_names_each_value(cli, location):
    lines = [" ".join(line.split()) for line in cli("show", location).out.splitlines()]
    assert lines[1:4] == [r'kind "d\u001bog (1)"', 'meta {"tags": ["odd (2)", "new (0)"]}', "n 1"]
    assert lines[6:9] == ["kind -1", "meta null", "n 0"]
