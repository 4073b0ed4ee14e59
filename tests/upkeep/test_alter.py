"""`alter` changes the columns of a live dataset in one commit, and the nights go on."""

import json
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml

import shardmill
from shardmill import Repository, ShardmillError
from shardmill.metadata.manifest import merged_columns
from shardmill.parquet.decoding import column_span
from shardmill.pipeline.local import complete
from tests.support.authors import BY_ID, DAY, GONE, NEXT, everything_at, row, rows, stored, without
from tests.support.places import load_dataset
from tests.support.projects import opened, write
from tests.support.tokenizer import TOKENIZER

THIRD = "2026-01-07"
PETS = {"dtype": "label", "names": ["cat", "dog"]}
SCORE = """
import os, pathlib, signal, time
def score(batch, worker):
    ids = batch["id"].to_pylist()
    with open(pathlib.Path(__file__).with_name(".calls"), "a") as calls:
        print(ids[0], worker, file=calls)
    if os.environ.get("FAIL_AT") == str(ids[0]):
        time.sleep(float(os.environ.get("PAUSE", 0)))
        os.kill(os.getpid(), signal.SIGKILL) if os.environ.get("PAUSE") else 1 / 0
    return {"score": [number / 4 for number in ids]}
"""


def score(batch):
    return {"score": batch["id"].to_numpy() / 4}


def scored(numbers):
    return [row(number) | {"score": number / 4} for number in numbers]


def renamed(one, old="author", new="writer"):
    return {new if name == old else name: value for name, value in one.items()}


def as_batch(some_rows):
    return pa.Table.from_pylist(some_rows).to_pydict()


def follow(project, altered):
    """Set the keys that `alter` has named."""
    spec = yaml.safe_load(project.path.read_text())
    for key, value in altered.spec.items():
        section, _, name = key.rpartition(".")
        (spec[section] if section else spec)[name] = value
    project.path.write_text(yaml.safe_dump(spec))


def stats_of(place):
    manifests = opened(place.location).current_snapshot().manifests()
    return merged_columns(part.columns for manifest in manifests for part in manifest.splits.values())


@pytest.fixture
def nights(project, place):
    project.spec(place, chunks=2, **BY_ID)
    project.run(DAY, rows(range(10)), rows(range(10, 20))), project.run(NEXT, rows(range(20, 30)), rows([30]))
    return Repository(project.path)


@pytest.fixture
def scorer(tmp_path):
    write(tmp_path / "score.py", SCORE)
    return f"{tmp_path / 'score.py'}:score"


def calls(tmp_path):
    found = [tuple(map(int, line.split())) for line in (tmp_path / ".calls").read_text().splitlines()]
    (tmp_path / ".calls").unlink()
    return found


def test_all_changes_combine_in_one_commit_that_a_restore_undoes(cli, project, nights, place, scorer):
    options = ["--add", scorer, "--using", "id", "--rename", "author=writer", "--drop", "text"]
    options += ["--column", "x=float32[2]", "--column", "score=float16"]
    order, commits = place.globbed(), len(nights.log())
    result = cli("alter", project.path, *options)
    expected = [{name: value for name, value in renamed(one).items() if name != "text"} for one in scored(range(31))]
    assert stored(place) == expected and place.globbed() == order and len(nights.log()) == commits + 1
    assert "x float32[2], score float16." in result.out
    assert nights.verify(deep=True).ok and not opened(place.location).runs()
    if not place.server or "hf:" in place.location:
        assert load_dataset(place)["test"].to_list() == shardmill.load(place.location, "test").to_table().to_pylist()
    assert cli.follow(result.out) == 1 and stored(place) == list(map(row, range(31)))
    assert cli.json("alter", project.path, *options)["changed"] and stored(place) == expected


def test_a_column_that_is_not_touched_is_neither_decoded_nor_encoded(folder, monkeypatch):
    def tensors():
        (data,) = folder.shards().values()
        footer = pq.read_metadata(pa.BufferReader(data))
        spans = [column_span(footer.row_group(group).column(1)) for group in range(footer.num_row_groups)]
        return [data[start : start + length] for start, length in spans]

    x = np.random.default_rng(0).random((3000, 40, 20), np.float32)
    shardmill.push({"id": np.arange(3000), "x": x}, folder.location, shard_size="24MB")
    before, stats, decoded = tensors(), stats_of(folder)["x"], set()
    with monkeypatch.context() as patches:
        from shardmill.repo.rewriting.old_groups import OldGroup

        decode = OldGroup.decode
        patches.setattr(OldGroup, "decode", lambda group, names: decoded.update(names) or decode(group, names))
        Repository(folder.location).alter(score, "id", rename={"x": "mel"})
    assert len(before) == 2 and tensors() == before and decoded == {"id"} and stats_of(folder)["mel"] == stats
    for batch in shardmill.load(folder.location).batches(500, shuffle=True):
        assert (batch["mel"] == x[batch["id"]]).all() and (batch["score"] == batch["id"] / 4).all()


def yielding(batch):
    buffer = np.empty(1)
    for number in batch["id"].to_pylist():
        buffer[0] = number / 4
        yield {"score": buffer}


async def waiting(batch):
    return score(batch)


@pytest.mark.parametrize(
    "function",
    [yielding, waiting, lambda batch: pa.table(score(batch)), lambda batch: pa.table(score(batch)).to_pandas()],
)
def test_the_function_may_return_whatever_a_generator_may_yield(folder, function):
    shardmill.push(rows(range(5)), folder.location)
    Repository(folder.location).alter(function)
    assert stored(folder) == scored(range(5))


def test_each_batch_has_arrays_of_its_own(folder):
    x = np.arange(40_000, dtype=np.int32).reshape(-1, 2)
    shardmill.push({"x": x}, folder.location)
    Repository(folder.location).alter(lambda batch: {"sum": batch["x"].values.to_numpy().reshape(-1, 2).sum(axis=1)})
    assert folder.globbed("sum") == x.sum(axis=1).tolist()


def test_a_group_that_would_grow_too_large_is_cut(folder, monkeypatch):
    monkeypatch.setattr("shardmill.upkeep.altering.column_edit._MOST_MADE", 100_000)
    shardmill.push(rows(range(20_000)), folder.location)
    repository = Repository(folder.location)
    repository.alter(lambda batch: {"wide": np.outer(batch["id"], [1, 2])}, rename={"author": "writer"})
    assert stored(folder) == [renamed(row(number)) | {"wide": [number, 2 * number]} for number in range(20_000)]
    assert pq.read_metadata(pa.BufferReader(*folder.shards().values())).num_row_groups == 3
    assert repository.verify(deep=True).ok and stats_of(folder)["id"].profile.rows == 20_000


def test_profiles_rounding_marks_and_tokens_follow(project, folder):
    write(tokenizer := project.folder / "tokenizer.json", json.dumps(TOKENIZER))
    project.spec(folder, tokens={"tokenizer": str(tokenizer)}, columns={"x": {"keep_bits": 12}})
    repository, values = Repository(project.path), [[number / 3, 1 / 7] for number in range(20)]
    project.run(DAY, rows(range(20)) | {"x": values})
    tokens, first = opened(folder.location).current_snapshot().head.totals.tokens, stats_of(folder)["x"].loss
    altered = repository.alter(score, rename={"text": "body", "x": "y"}, columns={"y": {"keep_bits": 4}})
    stats, found = stats_of(folder), np.array(folder.globbed("y"))
    assert (stats["score"].profile.min, stats["score"].profile.max) == (0, 19 / 4)
    assert first.absolute < abs(found - values).max() <= stats["y"].loss.absolute
    assert stats["y"].profile.max == found.max() and opened(folder.location).current_snapshot().head.losses.keys() == {
        "y"
    }
    assert opened(folder.location).current_snapshot().head.totals.tokens == tokens.model_copy(update={"column": "body"})
    assert altered.spec["columns"] == {"y": {"keep_bits": 4}} and altered.spec["tokens"]["column"] == "body"
    repository.alter(drop="body")
    assert opened(folder.location).current_snapshot().head.totals.tokens is None


def test_a_dry_run_gives_the_columns_and_the_bytes_and_changes_nothing(cli, folder, scorer):
    x = np.random.default_rng(0).random((2000, 2, 100))
    shardmill.push({"id": np.arange(2000), "a": x[:, 0], "b": x[:, 1]}, folder.location)
    arguments, files = ["alter", folder.location, "--add", scorer, "--using", "id", "--drop", "b"], folder.files()
    dry = cli.json(*arguments, "--dry-run")
    assert folder.files() == files and dry["columns"] == {"id": "int64", "a": "float64[100]", "score": "float64"}
    written = cli.json(*arguments)["bytes_written"]
    assert written == sum(map(len, folder.shards().values()))
    assert dry["bytes_read"] == pytest.approx(written, rel=0.02) == dry["bytes_written"]


@pytest.mark.parametrize(
    ("asked", "message"),
    [
        ({}, "name a change"),
        ({"rename": {"autor": "writer"}}, "`autor` is not known. Did you mean `author`"),
        ({"rename": {"author": "text"}}, 'two columns would be named "text"'),
        ({"rename": {"author": "text", "text": "author"}}, "To swap two names"),
        ({"rename": {"author": "Partition"}}, "cannot be named"),
        ({"rename": {"author": "a"}, "drop": "author"}, "both renamed and dropped"),
        ({"drop": ["id", "author", "text", "x"]}, "0 would be left"),
        ({"columns": {"y": "int8"}}, "`y` is not known"),
        ({"columns": {"x": "int8"}}, "declared int8, which cannot hold"),
        ({"columns": {"id": "float64"}}, "the key of `split_by`"),
        ({"columns": {"text": {"keep_bits": 3}}}, "`keep_bits` is for floats"),
        ({"columns": {"text": {"max_error": 3}}}, "`max_error` is for floats"),
        ({"using": "id", "drop": "x"}, "needs --add"),
        ({"add": "score.py"}, "takes file.py:function"),
        ({"add": "absent.py:score"}, "cannot be loaded"),
        ({"add": score, "processes": 2}, "name it as"),
        ({"add": lambda batch: batch}, "which the dataset has already"),
        ({"add": lambda batch: {"score": [1] * 99}}, "and returned 99"),
        ({"add": lambda batch: {"score": [None] * len(batch)}}, "its type is unknown"),
        (
            {"add": lambda batch: {"s": [n // 20 or 0.5 for n in batch["id"].to_pylist()]}},
            "as float64, and before as int64",
        ),
        ({"add": lambda batch: {f"s{len(batch)}": [1] * len(batch)}}, "returned the columns"),
        ({"add": lambda batch: sys.exit(0)}, "the function raised SystemExit"),
    ],
)
def test_a_mistake_is_named_and_changes_nothing(project, folder, asked, message):
    project.spec(folder, chunks=2, **BY_ID).run(DAY, rows(range(10)), rows(range(20, 27)))
    project.run(NEXT, rows(range(30, 35)), rows([40]))
    shards, head = folder.shards(), folder.head()
    with pytest.raises(ShardmillError, match=message):
        Repository(project.path).alter(**asked)
    assert (folder.shards(), folder.head()) == (shards, head)


def test_a_damaged_shard_is_not_copied(folder):
    shardmill.push(rows(range(50)), folder.location)
    folder.flip_byte(*folder.shards(), 20)
    with pytest.raises(ShardmillError, match='is damaged: column "id" does not match its digest'):
        Repository(folder.location).alter(rename={"text": "body"})


@pytest.mark.parametrize(("edit", "options", "reused"), [("", [], 2), ("#", [], 0), ("#", ["--keep-finished"], 2)])
def test_it_goes_on_from_the_shards_that_the_same_code_has_finished(
    cli, place, scorer, tmp_path, monkeypatch, edit, options, reused
):
    for number in range(4):
        shardmill.push(rows([number]), place.location, f"p{number}")
    monkeypatch.setenv("FAIL_AT", "2")
    assert "the function raised ZeroDivisionError" in cli.error("alter", place.location, "--add", scorer)
    monkeypatch.delenv("FAIL_AT")
    assert stored(place) == list(map(row, range(4))) and Repository(place.location).status().ok
    Repository(place.location).gc()
    calls(tmp_path), write(tmp_path / "score.py", SCORE + edit)
    assert cli.json("alter", place.location, "--add", scorer, *options)["reused_shards"] == reused
    assert [first for first, _ in calls(tmp_path)] == [3, *range(reused, 4)] and stored(place) == scored(range(4))


@pytest.mark.slow
def test_processes_share_the_shards_of_an_alter_that_was_killed(cli, folder, gcs, scorer, tmp_path, monkeypatch):
    for number in range(8):
        shardmill.push(rows([number]), gcs.location, f"p{number}")
    with monkeypatch.context() as patches:
        patches.setenv("FAIL_AT", "3"), patches.setenv("PAUSE", "3")
        killed = subprocess.run([sys.executable, "-m", "shardmill", "alter", gcs.location, "--add", scorer])
    assert killed.returncode == -9 and calls(tmp_path)
    assert cli.json("alter", gcs.location, "--add", scorer, "--processes", 2)["reused_shards"] == 3
    assert sorted(first for first, _ in calls(tmp_path)) == [3, 4, 5, 6, 7, 7] and stored(gcs) == scored(range(8))


def test_what_is_published_or_purged_meanwhile_is_altered_too_and_nothing_twice(project, nights, place):
    seen = []

    def score_beside_others(batch):
        if len(seen) == 3:
            project.run(THIRD, rows([41]), rows([42, 43])), nights.delete("author", GONE, purge=True)
        seen.append(tuple(batch["id"].to_pylist()))
        return score(batch)

    nights.alter(score_beside_others, rename={"author": "writer"})
    kept = [one["id"] for one in without([*range(31), 41, 42, 43])]
    assert stored(place) == list(map(renamed, scored(kept))) and nights.verify(deep=True).ok
    if "hf:" not in place.location:  # where a purge takes all unfinished work, and leaves files to the Hub
        assert len(set(seen[1:])) == len(seen[1:]) and GONE.encode() not in everything_at(place)


def test_a_night_that_was_planned_before_cannot_bring_the_old_columns(project, folder):
    project.spec(folder, allow_new_columns=True).run(DAY, rows([1]))
    planned = project.upstream(NEXT, rows([2])).planned(NEXT)
    Repository(folder.location).alter(rename={"author": "writer"})
    with pytest.raises(ShardmillError, match='"author" has been renamed to "writer"'):
        complete(planned)


def test_running_it_again_brings_a_replica_level_and_applies_nothing_twice(project, folder, hub):
    def doubled(batch):
        return {"id": batch["id"].to_numpy() * 2}

    project.spec(folder, hub).run(DAY, rows([1, 2]))
    repository = Repository(project.path)
    hub.server.fail_next(status=403, matching="commit/main", times=100)
    with pytest.raises(ShardmillError, match="the columns are altered at .* Running again brings it level"):
        repository.alter(doubled, "id", rename={"text": "body"}, drop="id")
    hub.server.faults.clear()
    assert hub.globbed() == [1, 2]
    assert not repository.alter(doubled, "id", rename={"text": "body"}, drop="id").changed
    assert folder.globbed() == hub.globbed() == [2, 4] and repository.verify(deep=True).ok


@pytest.mark.parametrize(
    ("change", "after"),
    [
        ({"rename": {"text": "body"}}, {"body": "one"}),
        ({"drop": "text"}, {}),
        ({"add": score, "using": "id"}, {"text": "one", "score": 0.25}),
    ],
)
def test_a_push_beside_a_split_that_has_missed_an_alter_at_a_replica_names_the_way_through(folder, change, after):
    replica = folder.another()
    both, new = [folder.location, replica.location], {"id": 2} | after
    shardmill.push(as_batch([{"id": 1, "text": "one"}]), both, "a", split="test")
    Repository(folder.location).alter(**change)
    with pytest.raises(ShardmillError, match="has missed the `alter` of partition a"):
        shardmill.push(as_batch([new]), both, "a")
    Repository(both).alter(**change)
    shardmill.push(as_batch([new]), both, "a")
    assert stored(folder) == stored(replica) == [{"id": 1} | after, new]


def test_a_replica_keeps_to_its_partitions_and_one_with_its_own_is_refused(folder):
    replica = folder.another()
    both = Repository([folder.location, replica.location])
    shardmill.push(rows([1]), [folder.location, replica.location], "a"), shardmill.push(rows([2]), folder.location, "b")
    both.alter(score)
    assert stored(replica) == scored([1]) and b"writer-two" not in everything_at(replica)
    shardmill.push(as_batch(scored([4])), replica.location, "c")
    with pytest.raises(ShardmillError, match="has rows in partition c"):
        both.alter(drop="score")


def test_too_many_shards_for_the_hub_are_refused_before_any_work_but_delete_is_not(folder, hub, monkeypatch):
    monkeypatch.setattr("shardmill.upkeep.altering.rewrite_plan.MOST_SHARDS_ON_THE_HUB", 1)
    locations, new = [folder.location, hub.location], hub.another()
    shardmill.push(rows([1, 3]), locations, "a"), shardmill.push(rows([2, 8]), locations, "b")
    with pytest.raises(ShardmillError, match="carry 2 shards.* `sync` it to a new repo"):
        Repository(locations).alter(lambda batch: pytest.fail("called"))
    Repository(locations).delete("author", GONE)
    Repository(folder.location).alter(score), Repository(folder.location).sync(new.location)
    assert stored(new) == scored([1, 2])


def test_no_copy_and_no_restore_shows_a_part_of_it(cli, folder):
    copy, pulled, repository = folder.another(), folder.another(), Repository(folder.location)
    shardmill.push(rows([1]), folder.location, DAY)
    before = shardmill.push(rows([2]), folder.location, NEXT).snapshot
    repository.sync(copy.location), repository.pull(pulled.location)
    repository.alter(score)
    refusal = cli.error("sync", folder.location, copy.location, "--partition", DAY)
    assert "only a part of an `alter`" in refusal and cli.follow(refusal) and stored(copy) == scored([1, 2])
    repository.alter(rename={"author": "writer"}), repository.pull(pulled.location, first=NEXT)
    assert stored(pulled) == list(map(renamed, scored([1, 2])))
    with pytest.raises(ShardmillError, match="some partitions would have column"):
        repository.restore(before, DAY)


def test_a_generators_nights_go_on_with_what_alter_has_said(project, nights, place):
    altered = nights.alter(score, rename={"id": "key"}, drop="text")
    assert altered.generator == ('no column "text"', '"key" in place of "id"', '"score" as float64')
    assert altered.spec == {"split_by": "key"}
    follow(project, altered)
    new = [
        {name: value for name, value in renamed(one, "id", "key").items() if name != "text"} for one in scored([5, 6])
    ]
    test_before = {5, 6} & set(shardmill.load(place.location, "test").to_table()["key"].to_pylist())
    project.run(THIRD, as_batch(new[:1]), as_batch(new[1:]))
    found = shardmill.load(place.location, "test").to_table().to_pylist()
    assert sorted(one["key"] for one in found if one["key"] in (5, 6)) == sorted([*test_before] * 2)
    assert nights.verify(deep=True).ok


def test_a_drop_folder_goes_on_holds_its_claims_and_is_filled_in_later(project, folder):
    def deliver(number):
        write(project.folder / f"in/{number}.csv", f"n,name,email\n{number},n{number},{number}@example.com\n")

    repository = Repository(project.spec(folder, source={"files": "in/*.csv", "rename": {"n": "id"}}).path)
    deliver(1), project.run(DAY)
    altered = repository.alter(score, rename={"name": "who"}, drop="email")
    assert altered.spec == {
        "source.drop": ["email"],
        "source.rename": {"n": "id", "name": "who"},
        "allow_new_columns": True,
    }
    deliver(2), follow(project, altered.model_copy(update={"spec": {**altered.spec, "source.drop": []}}))
    with pytest.raises(ShardmillError, match='"email" has been dropped by `alter`'):
        project.run(NEXT)
    follow(project, altered), project.run(NEXT)
    assert stored(folder) == [{"id": 1, "who": "n1", "score": 0.25}, {"id": 2, "who": "n2", "score": None}]
    with pytest.raises(ShardmillError, match='has column "score" from `alter --add`'):
        project.run(DAY)
    assert Repository(project.path).alter(score).shards == 1 and folder.globbed("score") == [0.25, 0.5]
    assert Repository(project.path).status().ok


def test_a_column_that_a_rerun_has_taken_from_all_rows_is_added_again_though_an_empty_night_has_had_it(project, folder):
    repository = Repository(project.spec(folder, source={"files": "in/*.csv"}).path)
    write(project.folder / "in/1.csv", "id\n1\n")
    project.run(DAY), project.run(NEXT), follow(project, repository.alter(score))
    write(project.folder / "in/1.csv", "id\n2\n")
    project.run(DAY, replace=True)
    assert Repository(project.path).alter(score).shards == 1 and stored(folder) == [{"id": 2, "score": 0.5}]


def test_a_dropped_column_comes_back_only_by_a_restore_or_an_alter(folder):
    repository = Repository(folder.location)
    before = shardmill.push(rows([1]), folder.location, "a").snapshot

    def push(number):
        return shardmill.push(rows([number]), folder.location, allow_new_columns=True)

    repository.alter(drop="text"), repository.drop("a")
    with pytest.raises(ShardmillError, match="has been dropped"):
        push(2)
    repository.restore(before), push(2), repository.alter(drop="text")
    repository.alter(lambda batch: {"text": [row(number)["text"] for number in batch["id"].to_pylist()]}), push(4)
    assert stored(folder) == [row(1), row(2), row(4)]


def test_rows_of_a_generator_are_not_pushed_again_afterwards(project, folder):
    project.spec(folder).run(DAY, rows([1, 2]))
    Repository(folder.location).alter(score)
    assert not shardmill.push(rows([1, 2]), folder.location, allow_new_columns=True).changed


def test_rows_from_memory_are_not_pushed_twice_afterwards(folder):
    shardmill.push(rows([1, 2]), folder.location)
    Repository(folder.location).alter(columns={"x": {"keep_bits": 20}})
    with pytest.raises(ShardmillError, match="already published"):
        shardmill.push(rows([1, 2]), folder.location, "again")


def test_incremental_chunks_are_kept_and_a_derived_dataset_is_outdated(project, folder):
    project.items(folder, incremental=True).upstream().files(a=1, b=2).run("v1")
    derived = project.folder / "derived.yaml"
    write(
        derived,
        json.dumps({"name": "d", "source": {"dataset": "spec.yaml", "drop": "item"}, "destinations": {"a": "d"}}),
    )
    shardmill.run(derived, "v1")
    follow(project, Repository(project.path).alter(columns={"id": "int16"}))
    assert "outdated" in str(Repository(derived).status(patient=False).attention)
    shardmill.run(derived, "v1"), project.calls(), project.run("v1")
    assert project.calls() == [] and Repository(derived).status(patient=False).ok
    project.files(c=3).run("v1")
    assert project.calls() == [2] and folder.globbed() == [1, 2, 3]
    assert shardmill.load(project.folder / "d").to_table().schema == pa.schema([("id", pa.int16())])
    project.items(folder, incremental=True, columns={"id": "int32"}).run("v1")
    assert project.calls() == [0, 1, 2]


@pytest.mark.parametrize("is_reused", [False, True])
@pytest.mark.parametrize("is_deleted_first", [False, True])
def test_a_rule_keeps_every_name_that_its_column_has_had(place, is_deleted_first, is_reused):
    def others(count):
        return {"author": [GONE.upper()] * count} if is_reused else {}

    repository = Repository(place.location)
    before = shardmill.push(rows(range(5)), place.location, "a").snapshot
    if is_deleted_first:
        repository.delete("author", GONE)
    repository.alter((is_reused and (lambda batch: others(len(batch)))) or None, rename={"author": "writer"})
    if not is_deleted_first:
        repository.delete("writer", GONE)
    assert shardmill.push(as_batch([renamed(row(8)), renamed(row(9))]) | others(2), place.location).left_out == 1
    with pytest.raises(ShardmillError, match="cannot be dropped, since the rule"):
        repository.alter(drop="writer")
    repository.restore(before)
    assert stored(place) == without(range(5))
    repository.delete("author", GONE, purge=True)
    assert GONE.encode() not in everything_at(place) and len(repository.deletions()) == 1


def test_a_label_becomes_its_name_as_text(folder):
    shardmill.push({"pet": ["dog", "cat", None]}, folder.location, columns={"pet": PETS})
    Repository(folder.location).alter(columns={"pet": "string"})
    assert folder.globbed("pet") == ["dog", "cat", None]


def times(factor):
    return lambda batch: {"x": batch["x"].to_numpy() * factor}


def test_a_column_is_replaced_once_by_each_function_whatever_comes_between(folder):
    repository = Repository(folder.location)
    shardmill.push({"id": [1, 2], "x": [1, 2]}, folder.location)
    repository.alter(times(2), drop="x")
    repository.alter(rename={"id": "key"}, columns={"x": "float32"})
    assert not repository.alter(times(2), drop="x").changed and folder.globbed("x") == [2, 4]
    assert repository.alter(times(3), drop="x").changed and folder.globbed("x") == [6, 12]


@pytest.fixture
def delivered(project, folder):
    """Publishes a night of one file, with this x."""
    project.spec(folder, source={"files": "in/*.csv"})

    def deliver(night, x):
        write(project.folder / f"in/{x}.csv", f"id,x\n{x},{x}\n")
        return project.run(night)

    return deliver


def test_the_old_values_of_a_replaced_column_come_back_by_no_rerun_and_no_partial_restore(project, folder, delivered):
    repository = Repository(project.path)
    before, _ = delivered(DAY, 1).snapshot, delivered(NEXT, 2)
    repository.alter(times(2), drop="x")
    with pytest.raises(ShardmillError, match='has replaced column "x" in partition .* --replace'):
        project.run(DAY)
    with pytest.raises(ShardmillError, match="Restore all the partitions"):
        repository.restore(before, DAY)
    assert folder.globbed("x") == [2, 4]


@pytest.mark.parametrize("using", [None, "x"])
def test_a_night_is_filled_in_from_a_renamed_input_and_never_from_a_dropped_one(project, folder, delivered, using):
    repository, spec = Repository(project.path), project.path.read_text()
    before = delivered(DAY, 1).snapshot
    altered = repository.alter(times(2), using, drop="x")
    assert "If the function reads x" in str(altered)
    follow(project, altered), delivered(NEXT, 2)
    with pytest.raises(ShardmillError, match='reads column "x", which has been dropped|raised KeyError'):
        Repository(project.path).alter(times(2), using, drop="x")

    project.path.write_text(spec), repository.restore(before)
    follow(project, repository.alter(times(2), using, rename={"x": "raw"})), project.run(NEXT, replace=True)
    assert Repository(project.path).alter(times(2), using, rename={"x": "raw"}).shards == 1
    assert stored(folder) == [{"id": 1, "raw": 1, "x": 2}, {"id": 2, "raw": 2, "x": 4}]


def test_filling_in_brings_no_row_that_a_rule_keeps_out(project, folder, delivered):
    def parity(batch):
        return {"parity": batch["x"].to_numpy() % 2}

    delivered(DAY, 1), follow(project, Repository(project.path).alter(parity))
    repository = Repository(project.path)
    repository.delete("parity", 0), delivered(NEXT, 2), delivered(THIRD, 3)
    assert repository.alter(parity).left_out == 1 and folder.globbed("x") == [1, 3]


@pytest.mark.parametrize(
    ("asked", "column", "value"),
    [
        ({"add": lambda batch: {"copy": batch["pet"]}}, "copy", "dog"),
        ({"add": lambda batch: {"pet": pa.compute.utf8_upper(batch["pet"])}, "drop": "pet"}, "pet", "DOG"),
        ({"columns": {"pet": PETS}}, "pet", "dog"),
        ({"columns": {"code": "int64"}}, "code", 7),
    ],
)
def test_rows_that_are_deleted_by_values_from_an_alter_are_neither_restored_nor_left_by_a_purge(
    place, asked, column, value
):
    repository = Repository(place.location)
    shardmill.push({"pet": ["cat"], "code": ["1"], "note": ["stays"]}, place.location, "a"), repository.tag("first")
    pets = {"pet": ["cat", "dog"], "code": ["2", "007"], "note": ["stays", GONE]}
    before = shardmill.push(pets, place.location, "b").snapshot
    repository.alter(**asked), repository.delete(column, value)
    with pytest.raises(ShardmillError, match="cannot tell which of that snapshot's rows are deleted"):
        repository.restore(before)
    repository.delete(column, value, purge=True)
    assert GONE.encode() not in everything_at(place) and place.globbed("note") == ["stays"] * 2
    if "hf:" not in place.location:  # where a squash takes every earlier snapshot
        assert shardmill.load(place.location, snapshot="first").to_table()["code"].to_pylist() == ["1"]


def test_a_pull_of_a_range_follows_an_alter_past_a_dropped_partition(folder):
    repository, pulled = Repository(folder.location), folder.another()
    shardmill.push(rows([1]), folder.location, DAY), shardmill.push(rows([2]), folder.location, NEXT)
    repository.pull(pulled.location), repository.drop(DAY), repository.alter(rename={"author": "writer"})
    repository.pull(pulled.location, first=NEXT)
    assert stored(pulled) == [renamed(row(2))]
