import numpy as np
import pyarrow as pa
import pytest
import yaml

import shardmill
from shardmill import ShardmillError
from tests.support.pictures import png
from tests.support.places import load_dataset
from tests.support.projects import ids, opened

DAY, NEXT = "2026-01-05", "2026-01-06"
BY_ID = {"splits": {"train": 0.7, "test": 0.3}, "split_by": "id"}
DERIVE = """
import os, pathlib, runpy
import pyarrow.compute as pc
import shardmill

HERE = pathlib.Path(__file__).parent

def note(chunk):
    with open(HERE / "derived", "a") as calls:
        print(chunk.index, file=calls)
    if os.environ.get("FAIL_AT") == str(chunk.index):
        raise OSError("out of memory")
    if meanwhile := os.environ.pop("MEANWHILE", None):
        shardmill.run(HERE / "spec.yaml", meanwhile)

def square(chunk):
    note(chunk)
    for batch in chunk.batches(["id"]):
        yield {"id": batch["id"], "square": pc.multiply(batch["id"], batch["id"]), "was": [chunk.split] * len(batch)}

def by_itself(chunk):
    note(chunk)
    day = shardmill.load(HERE / "spec.yaml", first=chunk.partition, last=chunk.partition)
    yield {"id": day.to_table()["id"].to_pylist()[chunk.index :: 2]}
"""


class Derived:
    def __init__(self, project, place, source=None, **keys):
        self.path, self.place = project.folder / "derived.yaml", place
        (project.folder / "derive.py").write_text(DERIVE)
        source = source or {"python": "derive.py:square", "dataset": "spec.yaml"}
        spec = {"name": "derived", "source": source, "destinations": {"main": place.location}, **keys}
        self.path.write_text(yaml.safe_dump(spec))

    def run(self, partition=DAY, **options):
        return shardmill.run(self.path, partition, **options)

    def status(self):
        return shardmill.Repository(self.path).status()

    def calls(self):
        (log := self.path.with_name("derived")).touch()
        calls = sorted(map(int, log.read_text().split()))
        log.unlink()
        return calls

    def rows(self, split="train"):
        return sorted(shardmill.load(self.place.location, split).to_table().to_pylist(), key=lambda row: row["id"])


def squares(ids, split="train"):
    return [{"id": one, "square": one * one, "was": split} for one in sorted(ids)]


ITSELF = {"python": "derive.py:by_itself", "chunks": 2}


@pytest.mark.parametrize("keys", [{}, BY_ID, {"after": "test"}])
def test_each_row_stays_in_its_split(project, place, keys):
    project.spec(place, chunks=2, **BY_ID).run(DAY, range(100), range(100, 200))
    derived = Derived(project, place.another(), **keys)
    derived.run()
    for split in ("train", "test"):
        assert derived.rows(split) == squares(ids(place, split), split)
    assert derived.status().ok and not derived.run().changed


def test_a_split_by_position_is_kept_too_and_other_splits_are_refused(project, folder):
    splits = {"train": 0.5, "test": 0.5}
    project.spec(folder, splits=splits).run(DAY, range(100))
    derived = Derived(project, folder.another(), splits=splits, after="test", incremental=True)
    derived.run()
    assert derived.rows("test") == squares(ids(folder, "test"), "test")
    with pytest.raises(ShardmillError, match="each row stays in the split that it has in test"):
        Derived(project, folder.another(), **BY_ID).run()
    with pytest.raises(ShardmillError, match="several splits need `source.dataset`"):
        Derived(project, folder.another(), ITSELF, splits=splits, after="test").run()


def test_an_undivided_upstream_is_split_by_the_spec(project, folder):
    project.spec(folder).run(DAY, range(100))
    derived = Derived(project, folder.another(), **BY_ID)
    derived.run()
    train, test = derived.rows(), derived.rows("test")
    assert train and test and sorted(train + test, key=lambda row: row["id"]) == squares(range(100))


def test_an_incremental_run_makes_only_the_changed_shards_again(project, folder):
    project.spec(folder, source={"python": "rows.py:generate", "chunks": 3, "keep_twins": True})
    project.run(DAY, [1, 2], [3, 4], [3, 4])
    derived = Derived(project, folder.another(), incremental=True)
    derived.run()
    assert derived.calls() == [0, 1, 2] and derived.rows() == squares([1, 2, 3, 4, 3, 4])
    project.run(DAY, [1, 2], [5, 6], [3, 4])
    derived.run()
    assert len(derived.calls()) == 1 and derived.rows() == squares(range(1, 7))


def test_a_run_reads_the_rows_as_they_were_at_its_plan(project, place, monkeypatch):
    project.spec(place, chunks=2).run(DAY, [1, 2], [3, 4])
    project.upstream(DAY, [5, 6], [7, 8])
    monkeypatch.setenv("MEANWHILE", DAY)
    derived = Derived(project, place.another())
    derived.run()
    assert ids(place) == [5, 6, 7, 8] and derived.rows() == squares([1, 2, 3, 4])
    assert derived.status().outdated == (DAY,)


def test_a_generator_that_reads_by_itself_is_stopped_when_its_upstream_changes(project, folder, monkeypatch):
    project.spec(folder).run(DAY, [1, 2, 3, 4])
    project.upstream(DAY, [5, 6, 7, 8])
    monkeypatch.setenv("MEANWHILE", DAY)
    derived = Derived(project, folder.another(), ITSELF, after="test")
    with pytest.raises(ShardmillError, match="has changed since this run was planned"):
        derived.run()
    derived.run()
    assert sorted(ids(derived.place)) == [5, 6, 7, 8]


@pytest.mark.parametrize("changes", [False, True])
def test_finished_chunks_are_kept_only_while_the_upstream_is_the_same(project, folder, monkeypatch, changes):
    project.spec(folder).run(DAY, range(10))
    derived = Derived(project, folder.another(), ITSELF, after="test")
    monkeypatch.setenv("FAIL_AT", "1")
    with pytest.raises(ShardmillError):
        derived.run()
    monkeypatch.delenv("FAIL_AT")
    project.run(DAY, range(changes, 10))
    derived.calls()
    warnings = derived.run().warnings
    assert derived.calls() == ([0, 1] if changes else [1]) and sorted(ids(derived.place)) == list(range(changes, 10))
    assert any("a change to the upstream's rows" in warning for warning in warnings) == changes


def test_a_copy_rounds_renames_and_widens_and_keeps_features_and_earlier_losses(project, folder):
    values = np.random.default_rng(0).standard_normal((4, 3, 2)).astype(np.float32)
    rows = {"id": np.arange(4, dtype=np.int8), "x": values, "y": values, "kind": ["cat", "dog"] * 2}
    rows["image"] = [png(shade) for shade in range(4)]
    columns = {"x": {"keep_bits": 10}, "kind": {"dtype": "label", "names": ["cat", "dog"]}, "image": "image"}
    shardmill.push(rows, folder.location, "v1", split="test", columns=columns)
    source = {"dataset": folder.location, "rename": {"x": "old", "kind": "animal"}}
    copy = Derived(project, folder.another(), source, columns={"id": "int64", "y": "float16"})
    copy.run("v1")
    before, after = (shardmill.load(place.location, "test").to_table() for place in (folder, copy.place))
    assert after["id"].type == pa.int64() and after["id"].to_pylist() == [0, 1, 2, 3]
    assert after["old"].equals(before["x"]) and after["image"].equals(before["image"])
    assert after["y"].to_pylist() == values.astype(np.float16).tolist()
    assert set(opened(copy.place.location).current_snapshot().head.losses) == {"old", "y"}
    features = load_dataset(copy.place)["test"].features
    assert features["animal"].names == ["cat", "dog"] and type(features["image"]).__name__ == "Image"


def test_the_error_about_a_changed_type_names_alter(folder):
    shardmill.push({"id": [1]}, folder.location)
    with pytest.raises(ShardmillError, match="use `shardmill alter --column`"):
        shardmill.push({"id": ["a"]}, folder.location)


@pytest.mark.parametrize("source", [None, ITSELF])
def test_status_finds_what_has_changed_or_gone_upstream_and_its_advice_works(cli, project, folder, source):
    derived = Derived(project.spec(folder), folder.another(), source, after="test")
    good = project.run(DAY, [1, 2, 3, 4]).snapshot
    for day, rows in {DAY: [6, 7, 8, 9], NEXT: [5, 6], "2026-01-07": range(10, 20)}.items():
        project.run(day, rows)
        derived.run(day)
    upstream = shardmill.Repository(project.path)
    upstream.restore(good, DAY)
    upstream.drop(NEXT)
    project.run("2026-01-07", [7, 8], replace=True)
    status = derived.status()
    assert status.outdated == (DAY, "2026-01-07")
    assert [one.kind for one in status.attention] == ["outdated", "outdated", "orphaned"]

    result = cli("run", derived.path, "--missing")
    assert result.code == 1 and "--replace" in result.err and f"drop {derived.path} --partition {NEXT}" in result.out
    for finding in derived.status().attention:
        cli.follow(f"`{finding.commands[0]}`")
    assert sorted(ids(derived.place)) == [1, 2, 3, 4, 7, 8] and derived.status().ok


def test_a_partition_whose_upstream_has_gone_can_be_accepted(project, folder):
    project.spec(folder).run(DAY, [1])
    derived = Derived(project, folder.another())
    derived.run()
    shardmill.Repository(project.path).drop(DAY)
    shardmill.Repository(derived.path).accept(DAY)
    assert derived.status().ok and derived.rows() == squares([1])


def test_the_same_rows_from_a_changed_upstream_end_the_finding(project, folder):
    project.spec(folder).run(DAY, {"id": [1], "other": [1]})
    derived = Derived(project, folder.another())
    derived.run()
    shards = derived.place.shards()
    project.run(DAY, {"id": [1], "other": [2]})
    assert not derived.status().ok
    assert not derived.run().replaced and derived.status().ok and derived.place.shards() == shards


def test_a_spec_that_is_run_by_hand_copies_every_partition_empty_ones_too(cli, project, folder):
    project.spec(folder, checks={"min_rows": 0}).run(DAY, [1, 2])
    project.run("v1", [3])
    project.run(NEXT, {"id": []})
    copy = Derived(project, folder.another(), {"dataset": "spec.yaml"})
    assert cli("run", copy.path, "--missing", "--processes", "2").code == 0
    assert list(opened(copy.place.location).current_snapshot().head.partitions) == [DAY, NEXT, "v1"] and ids(
        copy.place
    ) == [1, 2, 3]
    project.run(NEXT, [4])
    assert copy.status().outdated == (NEXT,)


@pytest.mark.parametrize(
    ("source", "partition", "message"),
    [
        ({"dataset": "spec.yaml"}, NEXT, "is made from test, which has no partition 2026-01-06"),
        ({"dataset": "nothing.yaml"}, DAY, "nothing.yaml: No such file"),
        ({"dataset": "derived.yaml"}, DAY, "is also a destination"),
        ({"dataset": "spec.yaml", "rename": {"ID": "key"}}, DAY, "no column .ID. to rename. Its columns are id"),
        ({"dataset": "spec.yaml", "chunks": 2}, DAY, "`chunks` does not go with `dataset`"),
        ({"python": "derive.py:square"}, DAY, "reads the spec's `source.dataset`, but the spec has none"),
    ],
)
def test_mistakes_are_named(project, folder, source, partition, message):
    project.spec(folder).run(DAY, [1])
    with pytest.raises(ShardmillError, match=message):
        Derived(project, folder.another(), source).run(partition, force=True)
