"""What is typed is taken as it was meant, or refused."""

import re

import duckdb
import pytest

import shardmill
from shardmill.errors import DataError, SpecError
from tests.support.projects import ids, write

ECHO = "def generate(chunk): yield {'params': [repr(chunk.params)]}"
DECLARED = {"flag": True, "free": None, "n": "${NOT_SET:-5}", "rate": 0.5, "release": "1.9", "rows": 1, "sizes": [1]}


@pytest.fixture
def echo(project, folder):
    return project.spec(folder, code=ECHO, source={"python": "rows.py:generate", "params": DECLARED})


@pytest.mark.parametrize(
    ("name", "typed", "value"),
    [
        ("flag", "False", False),
        ("flag", "false", False),
        ("release", "1.10", "1.10"),
        ("release", '"a"=b', '"a"=b'),
        ("rows", "1e3", 1000),
        ("rate", "2", 2.0),
        ("rate", ".25", 0.25),
        ("sizes", "[10, 30]", [10, 30]),
        ("free", '{"a": 1}', {"a": 1}),
        ("n", "6", 6),
    ],
)
def test_a_param_has_the_type_that_the_spec_gives_it(cli, echo, folder, name, typed, value):
    cli.json("run", echo.path, "--partition", "typed", "--param", f"{name}={typed}")
    echo.run("given", params={name: value})
    assert ids(folder, column="params") == [repr(DECLARED | {"n": 5, name: value})] * 2


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("flag", "no", "param `flag`: expected true or false, as the spec has, found 'no'"),
        ("flag", 0, "expected true or false"),
        ("rows", 1.5, "expected an integer"),
        ("sizes", 3, "expected a list"),
        ("rowz", 1, "param `rowz` is not known. Did you mean `rows`?"),
    ],
)
def test_a_param_of_another_type_or_name_is_refused(cli, echo, folder, name, value, message):
    assert message in cli.error("run", echo.path, "--param", f"{name}={value}")
    with pytest.raises(SpecError, match=re.escape(message)):
        echo.run("a", params={name: value})
    assert folder.files() == {}


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("push a.csv --to out --partition a --partition b", "--partition is given twice"),
        ("push a.csv --to out --split=a --split b", "--split is given twice"),
        ("push a.csv --to out --private --public", "--private/--public is given twice"),
        ("push a.csv --to out --column x=int8 --column x=string", "--column names 'x' twice"),
        ("run a.yaml --param x=1 --param x=2", "--param names 'x' twice"),
        ("gc out --grace 7d --grace 0", "--grace is given twice"),
    ],
)
def test_an_option_that_is_given_twice_loses_no_value(cli, words, message):
    assert message in cli.error(*words.split())


def test_several_partitions_are_dropped_in_one_commit_or_not_at_all(cli, place):
    for number, name in enumerate("abc"):
        shardmill.push({"id": [number]}, place.location, name)
    assert "has no partition x" in cli.error("drop", place.location, "--partition", "a", "--partition", "x")
    assert ids(place) == [0, 1, 2]

    said = cli("drop", place.location, "--partition", "a", "--partition", "b").out
    assert "Dropped partition a, b, 2 rows" in said and ids(place) == place.globbed() == [2]
    assert shardmill.Repository(place.location).log(1)[0].partitions == ("a", "b")
    cli.follow(said)
    assert ids(place) == [0, 1, 2]


@pytest.mark.parametrize("name", ["partition", "Partition"])
def test_a_new_column_named_like_the_folders_is_refused_until_it_is_renamed(cli, folder, tmp_path, name):
    write(file := tmp_path / "a.csv", f"{name}\nleft\n")
    assert f"--rename {name}=NEW" in cli.error("push", file, "--to", folder.location)
    with pytest.raises(DataError, match="named like the dataset's folders"):
        shardmill.push(iter([{name: ["left"]}]), folder.location, "a")
    assert folder.head() is None

    cli.json("push", file, "--to", folder.location, "--rename", f"{name}=side")
    assert duckdb.sql(f"select side from '{folder.location}/data/train/*/*.parquet'").fetchall() == [("left",)]


def test_a_split_that_gets_no_rows_is_reported(project, folder):
    outcome = project.spec(folder, splits={"train": 0.9999, "test": 0.0001}, split_by="id").run("a", [0, 1, 2])
    assert outcome.warnings == ("Split test gets no rows in partition a.",)
