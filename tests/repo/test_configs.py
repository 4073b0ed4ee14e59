"""Several datasets in one Hub repo, and tags as the Hub's revisions."""

from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import datasets
import numpy as np
import pytest

import shardmill
from shardmill import ShardmillError
from tests.support.places import load_dataset
from tests.support.projects import ids


def config(hub, name):
    return SimpleNamespace(location=f"{hub.location}/{name}")


def test_configs_and_a_dataset_at_the_root_each_load_with_their_own_features(cli, hub, tmp_path):
    tensors = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
    shardmill.push({"id": [1, 2], "x": tensors}, config(hub, "mel").location, "p")
    assert shardmill.load(hub.location).snapshot == shardmill.load(hub.location, config="mel").snapshot
    shardmill.push({"id": [3], "text": ["a"]}, hub.location, "p")
    shardmill.push({"id": [4]}, config(hub, "2026.en").location, "p", split="test")

    mel = load_dataset(hub, name="mel")["train"]
    assert isinstance(mel.features["x"], datasets.Array2D) and np.array_equal(mel["x"], tensors)
    assert load_dataset(hub)["train"].to_dict() == {"id": [3], "text": ["a"]}
    assert load_dataset(hub, name="2026.en")["test"].to_dict() == {"id": [4]}
    assert np.array_equal(shardmill.load(hub.location, config="mel").take([0, 1])["x"], tensors) and ids(hub) == [3]
    assert cli.json("inspect", hub.location, "--config", "2026.en")["splits"] == {"test": 1}
    assert "has no config 'fr'" in cli.error("show", hub.location, "--config", "fr")
    for location in (hub.location, f"{hub.location}/mel", f"{hub.location}/2026.en"):
        assert cli.json("verify", location, "--deep")["ok"] and len(cli.json("log", location)["commits"]) == 1

    cli.json("pull", hub.location, tmp_path / "copy", "--config", "mel")
    assert list(load_dataset(SimpleNamespace(location=str(tmp_path / "copy")))["train"]["id"]) == [1, 2]
    assert "2026.en" not in (tmp_path / "copy" / "README.md").read_text()


def test_each_config_has_its_own_description_and_unfinished_runs(project, hub):
    project.spec(config(hub, "a"), chunks=2, description="All about A.").run("p", [1], [2])
    with pytest.raises(ShardmillError, match="upstream service"):
        project.upstream("q", [3], [4], fail_at=1).run("q")
    project.upstream().calls()
    project.spec(config(hub, "b"), chunks=2, description="All about B.").run("q")
    assert shardmill.Repository(f"{hub.location}/b").gc(0)[f"{hub.location}/b"].runs == ()
    project.spec(config(hub, "a"), chunks=2, description="More on A.").run("q")
    assert project.calls() == [0, 1, 1] and ids(config(hub, "a")) == [1, 2, 3, 4]
    card = hub.files()["README.md"].decode()
    assert "More on A" in card and "All about B" in card and "All about A" not in card


@pytest.mark.slow
def test_configs_that_publish_and_collect_at_once_lose_nothing_of_each_others(hub):
    def work(location, first):
        for number in range(first, first + 5):
            shardmill.push({"id": [number]}, location, f"p{number}")
            shardmill.Repository(location).gc(0)

    firsts = {f"{hub.location}/a": 10, f"{hub.location}/b": 20, hub.location: 30}
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(work, firsts, firsts.values()))
    for name, (location, first) in zip(("a", "b", "default"), firsts.items(), strict=True):
        assert list(load_dataset(hub, name=name)["train"]["id"]) == list(range(first, first + 5))
        assert shardmill.Repository(location).verify(deep=True).ok


@pytest.mark.parametrize("name", ["data", "default", "a/b", "_shardmill", "a--b", "a b"])
def test_a_name_that_no_config_can_have_is_refused(hub, name):
    with pytest.raises(ShardmillError, match="a config is one folder"):
        shardmill.push({"id": [1]}, f"{hub.location}/{name}")


@pytest.mark.parametrize("path", ["train.csv", "en/train.csv"])
def test_a_config_hides_no_files(hub, path):
    hub.put(path, b"id\n1\n")
    with pytest.raises(ShardmillError, match="publishing there would hide them"):
        shardmill.push({"id": [1]}, f"{hub.location}/en")


@pytest.mark.parametrize(("name", "prefix"), [("default", ""), ("en", "en-")])
def test_a_tag_is_a_revision_on_the_hub(cli, hub, name, prefix):
    folder = f"/{name}" if prefix else ""
    first = shardmill.push({"id": [1]}, hub.location + folder, "p").snapshot
    shardmill.push({"id": [2]}, hub.location + folder, "p", replace=True)
    assert f"{hub.location}@{prefix}v1{folder}" in cli("tag", hub.location + folder, "v1", "--snapshot", first).out
    cli.json("tag", hub.location + folder, "v2")
    shardmill.push({"id": [3]}, hub.location + folder, "q")
    for tag, expected in {"v1": [1], "v2": [2]}.items():
        assert list(load_dataset(hub, name=name, revision=prefix + tag)["train"]["id"]) == expected
        assert shardmill.load(f"{hub.location}@{prefix}{tag}", config=name).to_table()["id"].to_pylist() == expected
    cli.json("tag", hub.location + folder, "v1", "--delete")
    assert list(hub.repo.tags) == [f"{prefix}v2"]


def test_the_owners_own_tag_on_the_hub_is_neither_taken_nor_deleted(cli, hub):
    shardmill.push({"id": [1]}, hub.location, "p")
    hub.repo.tags["v1"] = hub.repo.branches["main"]
    shardmill.push({"id": [2]}, hub.location, "q")
    for name in ("v1", "main"):
        assert "already has a tag or branch" in cli.error("tag", hub.location, name)
    assert "has no tag v1" in cli.error("tag", hub.location, "v1", "--delete") and list(hub.repo.tags) == ["v1"]
