"""`checks.columns` refuses a partition for what its rows hold."""

import pytest

import shardmill
from shardmill import ShardmillError
from tests.support.projects import ids, restart_python

CODE = """
import datetime as dt, pathlib
import numpy as np, pyarrow as pa
nan, inf = np.nan, np.inf

def generate(chunk):
    with open(pathlib.Path(__file__).with_name("calls"), "a") as calls:
        print(chunk.index, file=calls)
    yield {{"id": [2 * chunk.index, 2 * chunk.index + 1], "x": ({bad}) if chunk.index == 1 else ({good})}}
"""
TENSORS = "np.array([[[0, 1], [1, 0]], [[1, 1], [{}, 1]]], np.float32)"


def spec(project, place, good, bad, **checks):
    code = CODE.format(good=good, bad=bad)
    return project.spec(place, chunks=3, code=code, checks={"columns": {"x": checks}})


@pytest.mark.parametrize(
    ("checks", "good", "bad", "message"),
    [
        ({"finite": True}, "[0.5, None]", "[nan, inf]", '"x" has 1 NaN and 1 infinite'),
        ({"finite": True}, TENSORS.format(0), TENSORS.format("nan"), '"x" has 1 NaN'),
        ({"finite": True}, "[[0.5], []]", "[[0.5, -inf], []]", "1 infinite"),
        ({"finite": True}, "[{'a': 0.5}] * 2", "[{'a': nan}] * 2", '"x.a" has 2 NaNs'),
        ({"max_nulls": 0}, "[1, 2]", "[1, None]", '"x" has 1 null'),
        ({"max_nulls": 0}, "[[1], [2]]", "[[1], [2, None]]", '"x" has 1 null'),
        ({"max_empty": 0}, "['a', 'b']", "['a', '']", '"x" has 1 empty value'),
        ({"max_empty": 0}, "[[1], [2]]", "[[], [2]]", '"x" has 1 empty value'),
        ({"min": 0, "max": 1}, TENSORS.format(0), TENSORS.format(-2), "goes down to -2 among 8 values"),
        ({"max": 0.1}, "np.float32([0, 0.1])", "np.float32([0, 0.11])", "goes up to 0.11"),
        ({"max": 1}, "[0.0, 1.0]", "[0.0, inf]", "1 infinite value"),
        ({"max": 2**60}, "[0, 2**60]", "[0, 2**60 + 1]", "goes up to"),
        ({"min": 2}, "['ab', 'abc']", "['ab', 'a']", "goes down to 1"),
        ({"min": "2026-01-05"}, "[dt.date(2026, 1, 5)] * 2", "[dt.date(1970, 1, 1)] * 2", "goes down to 1970-01-01"),
    ],
)
def test_the_first_chunk_that_decides_ends_the_run(project, folder, checks, good, bad, message):
    with pytest.raises(ShardmillError, match=f"chunk 1: column .*{message}|chunk 1: column {message}"):
        spec(project, folder, good, bad, **checks).run("p")
    assert folder.head() is None
    restart_python()
    spec(project, folder, good, good, **checks).run("p")
    assert ids(folder) == list(range(6))


def test_it_does_so_long_before_the_last_chunk(project, folder):
    project.spec(folder, chunks=2000, checks={"columns": {"id": {"max": 0}}}).upstream("p", *zip(range(2000)))
    with pytest.raises(ShardmillError, match="chunk 1: column"):
        project.run("p")
    assert len(project.calls()) < 300


@pytest.mark.parametrize(
    ("key", "good", "bad"), [("max_nulls", "[1, 2]", "[None, None]"), ("max_empty", "['a'] * 2", "[''] * 2")]
)
def test_a_share_is_that_of_the_whole_partition(project, folder, key, good, bad):
    with pytest.raises(ShardmillError, match=f'"x" has 2 .*a share of 0.333, where `{key}` is 0.3, as in chunk 1'):
        spec(project, folder, good, bad, **{key: 0.3}).run("p")
    assert "a check refused its rows" in str(folder.files()) and folder.head() is None
    spec(project, folder, good, bad, **{key: 0.4}).run("p")
    assert project.calls() == [0, 1, 2] and ids(folder) == list(range(6))


def test_a_check_that_cannot_apply_is_refused(project, folder):
    with pytest.raises(ShardmillError, match="checks.columns: column .*idd.*id"):
        project.spec(folder, checks={"columns": {"idd": {"finite": True}}}).run("p", [1])
    with pytest.raises(ShardmillError, match="'soon' is no limit for column"):
        project.spec(folder, checks={"columns": {"id": {"min": "soon"}}}).run("p", [1])


def test_inspect_and_the_card_show_the_profile(cli, folder):
    shardmill.push({"x": [1.0, 3.0, float("nan"), None], "text": ["a", "", "abc", "ab"]}, folder.location, "p")
    profile = cli.json("inspect", folder.location)["profile"]
    expected = {"nulls": 1, "nans": 1, "infinities": 0, "min": 1.0, "max": 3.0, "mean": 2.0}
    assert {key: profile["x"][key] for key in expected} == expected and profile["text"]["empty"] == 1
    for text in (cli("inspect", folder.location).out, folder.files()["README.md"].decode()):
        assert "NaN" in text and "Mean" in text and "abc" not in text
