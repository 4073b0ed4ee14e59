import base64
import hashlib
import io
import json
import subprocess
import sys
import uuid

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shardmill
from shardmill import Repository, ShardmillError
from shardmill.metadata.deletions import Deletion
from shardmill.metadata.profile import profile_column
from shardmill.parquet.decoding import column_span
from shardmill.pipeline.local import complete
from shardmill.repo.stored_shards import StoredShard
from tests.support.authors import BY_ID, DAY, GONE, NEXT, everything_at, row, rows, stored, without
from tests.support.faults import before_first_write
from tests.support.places import Bucket, load_dataset
from tests.support.projects import ids, opened
from tests.support.tokenizer import TOKENIZER


def head_of(place):
    return opened(place.location).current_snapshot().head


def test_rows_go_from_every_split_and_partition_and_only_their_shards_are_rewritten(project, place):
    replica = place.another()
    project.spec(place, replica, chunks=2, **BY_ID).run(DAY, rows(range(50)), rows([50, 51, 52]))
    project.run(NEXT, rows(range(60, 90)), rows([90]))
    splits = {split: ids(place, split) for split in ("train", "test")}
    untouched = {path for path in place.shards() if "/00001" in path}

    deleted = Repository(project.path).delete("author", [GONE, "nobody"], reason="a request")
    assert deleted.rows == {place.location: 16, replica.location: 16}
    assert (deleted.partitions, deleted.unmatched) == ((DAY, NEXT), 1)
    for one in (place, replica):
        assert stored(one) == without([*range(53), *range(60, 91)])
        assert [entry.operation for entry in Repository(one.location).log()] == ["delete", "run", "run"]
        assert untouched < set(one.shards()) and sorted(one.globbed()) == [kept["id"] for kept in stored(one)]
    assert all(ids(place, split) == [n for n in before if n % 5 != 3] for split, before in splits.items())
    assert Repository(project.path).verify(deep=True).ok and head_of(place).snapshot == head_of(replica).snapshot
    assert GONE.encode() not in place.files()["_shardmill/head.json"]


def test_rounding_marks_profiles_sizes_and_tokens_stay_true(project, folder):
    (project.folder / "tokenizer.json").write_text(json.dumps(TOKENIZER))
    keys = {"columns": {"x": {"dtype": "float32", "shape": [2], "keep_bits": 3}}, "compatibility": "portable"}
    project.spec(folder, chunks=3, tokens={"tokenizer": "tokenizer.json"}, **keys)
    project.run(DAY, rows(range(3, 40)), rows([41, 42]), rows([43, 44, 998]))  # the first and the last id will go
    before = head_of(folder)
    Repository(project.path).delete("author", GONE)

    part = opened(folder.location).current_snapshot().manifest(DAY).splits["train"]
    table = shardmill.load(folder.location).to_table()
    for name, stats in part.columns.items():
        expected, inexact = profile_column(table[name].combine_chunks()), {"fields", "others"}
        assert stats.profile.model_dump(exclude=inexact) == pytest.approx(expected.model_dump(exclude=inexact))
        assert all(encoding.startswith(("plain", "dictionary")) for encoding in stats.encodings)
    assert (part.columns["id"].profile.min, part.columns["id"].profile.max, part.columns["id"].raw) == (4, 44, 8 * 32)
    footers = [pq.read_metadata(io.BytesIO(folder.files()[shard.path])) for shard in part.shards]
    assert part.columns["id"].stored == sum(one.row_group(0).column(0).total_compressed_size for one in footers)
    assert part.tokens.count == sum(3 * len(text.split()) for text in table["text"].to_pylist())
    assert head_of(folder).losses == before.losses != {} and Repository(project.path).status().ok


def test_tokens_become_unknown_where_the_tokenizer_is_not_at_hand(project, folder):
    (project.folder / "tokenizer.json").write_text(json.dumps(TOKENIZER))
    project.spec(folder, tokens={"tokenizer": "tokenizer.json"}).run(DAY, rows(range(10)))
    Repository(folder.location).delete("author", GONE)
    assert head_of(folder).totals.tokens is None


def test_a_split_or_a_whole_partition_may_be_emptied(place):
    shardmill.push(rows([1, 2]), place.location, "a")
    shardmill.push(rows([3, 8]), place.location, "a", split="test")
    shardmill.push(rows([13]), place.location, "b")
    Repository(place.location).delete("author", GONE)
    assert stored(place) == without([1, 2])
    assert isinstance(place, Bucket) or list(load_dataset(place)) == ["train"]
    assert shardmill.push(rows([3, 8]), place.location, "a", split="test").left_out == 2
    assert shardmill.push(rows([13]), place.location, "b").left_out == 1
    assert stored(place) == without([1, 2]) and Repository(place.location).verify(deep=True).ok


@pytest.mark.parametrize("keys", [BY_ID, {"splits": BY_ID["splits"]}, {**BY_ID, "incremental": True}])
def test_runs_leave_such_rows_out_and_a_rerun_changes_nothing(project, folder, keys):
    project.spec(folder, chunks=2, **keys).run(DAY, rows(range(40)), rows([43]))
    Repository(project.path).delete("author", GONE)
    project.calls()
    again = project.run(DAY)
    assert (again.changed, again.left_out, again.rows) == (False, 9, 32)
    assert project.calls() == ([] if "incremental" in keys else [0, 1])
    assert "Left out 2 rows that the dataset has deleted." in str(project.run(NEXT, rows(range(50, 58)), rows([58])))
    assert stored(folder) == without([*range(40), *range(50, 59)]) and Repository(project.path).verify(deep=True).ok


def test_a_push_of_the_same_files_changes_nothing_and_new_ones_lose_such_rows(folder, tmp_path):
    for name, numbers in {"old": range(10), "new": range(10, 20)}.items():
        pq.write_table(pa.table(rows(numbers)), tmp_path / f"{name}.parquet")
    shardmill.push(tmp_path / "old.parquet", folder.location)
    Repository(folder.location).delete("author", GONE)
    assert not shardmill.push(tmp_path / "old.parquet", folder.location).changed
    assert shardmill.push(tmp_path / "new.parquet", folder.location).left_out == 2
    assert stored(folder) == without(range(20))


def test_a_run_that_was_planned_before_the_delete_obeys_it(project, place):
    from shardmill.pipeline.local import complete

    replica = place.another()
    project.spec(place, replica).run(DAY, rows(range(5)))
    run = project.upstream(NEXT, rows(range(5, 15))).planned(NEXT)
    Repository(project.path).delete("author", GONE)
    assert complete(run).left_out == 2
    assert stored(place) == stored(replica) == without(range(15))


def test_a_delete_that_loses_a_race_takes_the_new_rows_too(folder, monkeypatch):
    shardmill.push(rows(range(5)), folder.location, "a")
    before_first_write(
        folder, monkeypatch, "head.json", lambda: shardmill.push(rows(range(5, 10)), folder.location, "b")
    )
    assert Repository(folder.location).delete("author", GONE).partitions == ("a", "b")
    assert stored(folder) == without(range(10))


def test_a_restore_and_a_sync_cannot_bring_them_back(cli, place):
    backup = place.another()
    first = shardmill.push(rows(range(10)), place.location, "a").snapshot
    Repository(place.location).sync(backup.location)
    shardmill.push(rows(range(20, 30)), backup.location, "b")
    shardmill.push(rows(range(10, 20)), place.location, "a", replace=True)
    repository = Repository(place.location)
    repository.delete("author", GONE)

    assert repository.restore(first).left_out == 2 and stored(place) == without(range(10))
    for options in ([], ["--partition", "a"]):
        assert "Run the same `delete` on" in cli.error("sync", backup.location, place.location, *options)
    assert stored(place) == without(range(10))
    Repository(backup.location).delete("author", GONE)
    Repository(backup.location).sync(place.location, "b")
    assert stored(place) == without([*range(10), *range(20, 30)])


def test_a_plain_copy_gets_the_rule_and_one_with_rows_of_its_own_is_told(cli, folder):
    copy, other = folder.another(), folder.another()
    shardmill.push(rows(range(10)), [folder.location, copy.location, other.location], "a")
    shardmill.push(rows([13]), other.location, "own")
    rule = Repository(folder.location).delete("author", GONE).rule
    cli.follow("".join(Repository([folder.location, copy.location]).verify().problems))
    Repository(folder.location).sync(other.location)
    assert list(head_of(copy).deletions) == [rule] and stored(copy) == without(range(10))
    assert stored(other) == [*without(range(10)), row(13)]
    both = Repository([folder.location, other.location])
    assert any(f"it lacks the rule {rule}" in problem for problem in both.verify().problems)
    assert both.delete("author", GONE).rule == rule and stored(other) == without(range(10))


@pytest.mark.parametrize("incremental", [False, True])
def test_a_rule_is_listed_and_lifted_and_the_delete_undone(cli, project, place, incremental):
    project.spec(place, place.another(), incremental=incremental).run(DAY, rows(range(10)))
    project.run(NEXT, rows(range(10, 20)))
    said = cli("delete", project.path, "--column", "author", "--value", GONE, "--reason", "a request").out
    (rule,) = cli.json("delete", project.path)["rules"]
    assert (rule["column"], rule["values"], rule["reason"]) == ("author", 1, "a request")
    project.run("2026-01-07", rows(range(20, 30)))
    assert cli.follow(said) == 2 and cli("delete", project.path).out == "No rules.\n"
    assert project.run("2026-01-07").left_out == 0
    assert stored(place) == [row(number) for number in range(30)] and Repository(project.path).verify().ok


def test_gc_says_what_tags_keep(cli, folder):
    shardmill.push(rows(range(10)), folder.location, "a")
    (size,) = (len(folder.files()[path]) for path in folder.shards())
    Repository(folder.location).tag("v1")
    Repository(folder.location).delete("author", GONE)
    assert Repository(folder.location).gc(0)[folder.location].kept_by_tags == {"v1": size}
    assert "Tag v1 keeps" in cli("gc", folder.location).out


def test_a_lost_head_is_rebuilt_with_its_rules(folder):
    shardmill.push(rows(range(10)), folder.location, "a")
    repository = Repository(folder.location)
    repository.lift(repository.delete("id", 1).rule)
    rule = repository.delete("author", GONE).rule
    folder.put("_shardmill/head.json", None)
    assert repository.verify(repair=True).ok and [one.id for one in repository.deletions()] == [rule]


def test_a_derived_dataset_is_outdated_by_a_delete_upstream(project, folder):
    project.spec(folder).run(DAY, rows(range(10)))
    copy, spec = folder.another(), project.folder / "copy.yaml"
    spec.write_text(f"name: copy\nsource: {{dataset: spec.yaml}}\ndestinations: {{to: '{copy.location}'}}")
    shardmill.run(spec, DAY)
    Repository(project.path).delete("author", GONE)
    assert Repository(spec).status().outdated == (DAY,)
    shardmill.run(spec, DAY)
    assert stored(copy) == without(range(10))


@pytest.mark.parametrize(
    ("column", "values", "left"),
    [
        ("id", ["007", np.int64(8)], [9]),
        ("day", ["2026-01-08"], [7, 9]),
        ("meta.name", ["é"], [8, 9]),
        ("raw", [b"\xff", "b"], [9]),
    ],
)
def test_values_are_read_in_the_columns_type_and_nulls_stay(folder, column, values, left):
    table = {"id": [7, 8, 9], "day": np.array(["2026-01-07", "2026-01-08", "NaT"], "M8[D]")}
    table |= {"meta": [{"name": "é"}, {"name": "É"}, None], "raw": [b"\xff", b"b", None]}
    table["x"] = np.arange(12).reshape(3, 2, 2)
    shardmill.push(table, folder.location)
    before = stored(folder)
    Repository(folder.location).delete(column, values)
    assert stored(folder) == [one for one in before if one["id"] in left]


@pytest.mark.parametrize("text", [b"1\n2\n", b"\xef\xbb\xbf1\r\n\r\n 2 ", b"1\r2\r2\r"])
def test_a_file_of_values_as_people_save_it(cli, folder, tmp_path, text):
    shardmill.push(rows(range(4)), folder.location)
    (tmp_path / "values.txt").write_bytes(text)
    assert cli("delete", folder.location, "--column", "id", "--values-from", tmp_path / "values.txt").code == 0
    assert ids(folder) == [0, 3]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--column", "Author", "--value", "a"], "Did you mean `author`"),
        (["--column", "x", "--value", "1"], "takes text, bytes, integers, dates or UUIDs"),
        (["--column", "id", "--value", "1", "--value", "1.5"], "is int64, which '1.5' is not"),
        (["--column", "id"], "give --column with --value"),
        (["--column", "id", "--values-from", "/dev/null"], "takes from 1 to 100,000 values, found 0"),
        (["--lift", "0badc0de"], "has no rule 0badc0de"),
    ],
)
def test_a_mistake_is_named_and_changes_nothing(cli, folder, arguments, message):
    shardmill.push(rows(range(4)), folder.location)
    files = folder.files()
    assert message in cli.error("delete", folder.location, *arguments) and folder.files() == files


PEAK = """
import sys, numpy as np, shardmill
if sys.argv[1] == "push":
    random = np.random.default_rng(0)
    batches = ({"id": ids, "x": random.random((100, 250), np.float32)} for ids in np.arange(100_000).reshape(-1, 100))
    shardmill.push(batches, sys.argv[2], "v1", shard_size="80kB", effort="fast")
else:
    shardmill.Repository(sys.argv[2]).delete("id", 5)
print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])  # ru_maxrss would start at the parent's
"""


@pytest.mark.slow
def test_deleting_one_key_from_a_thousand_shards_reads_only_its_column_in_no_more_memory_than_a_push(
    folder, monkeypatch
):
    push, delete = (
        int(subprocess.check_output([sys.executable, "-c", PEAK, verb, folder.location])) for verb in ("push", "delete")
    )
    shards = opened(folder.location).current_snapshot().manifest("v1").shards
    assert len(shards) >= 1000 and delete <= 1.1 * push  # the two are close, and each varies

    read, original = {}, StoredShard.read

    def counting(shard, start, length):
        read[shard.path] = read.get(shard.path, 0) + length
        return original(shard, start, length)

    monkeypatch.setattr(StoredShard, "read", counting)
    Repository(folder.location).delete("id", 50_000)
    rewritten = {shard.path for shard in shards} - set(folder.shards())
    assert len(rewritten) == 1 and ids(folder) == [n for n in range(100_000) if n not in (5, 50_000)]
    assert all(read[one.path] < one.footer[0] + 2000 for one in shards if one.path not in rewritten)


SECRET = "0123456789abcdef-secret"


def test_a_label_is_deleted_by_its_name_and_an_ambiguous_number_is_refused(cli, folder):
    columns = {"speaker": {"dtype": "label", "names": ["1", "2", "3"]}, "pet": {"dtype": "label", "names": ["a", "b"]}}
    shardmill.push(
        {"id": [1, 2, 3], "speaker": ["1", "2", "3"], "pet": ["a", "b", "a"]}, folder.location, columns=columns
    )
    with pytest.raises(ShardmillError, match="does not say which"):
        Repository(folder.location).delete("speaker", 1)
    cli.json("delete", folder.location, "--column", "speaker", "--value", "1")
    assert folder.globbed() == [2, 3]
    cli.json("delete", folder.location, "--column", "pet", "--value", "1")
    assert folder.globbed() == [3]


@pytest.mark.parametrize("given", ["Vi\u1ec7t", "Vie\u0323\u0302t"])
def test_every_unicode_form_of_a_name_goes_and_stays_out(folder, given):
    names = ["Vi\u1ec7t", "Vie\u0323\u0302t", "Vi\u00ea\u0323t", "Viet"]
    shardmill.push({"id": range(4), "author": names}, folder.location)
    assert Repository(folder.location).delete("author", given).unmatched == 0
    shardmill.push({"id": range(4, 8), "author": names}, folder.location)
    assert sorted(folder.globbed()) == [3, 7]


@pytest.mark.parametrize("form", [lambda one: one, str, lambda one: one.hex.upper(), lambda one: one.bytes])
def test_a_uuid_is_deleted_in_any_of_its_forms(folder, form):
    users = [uuid.UUID(int=1 << 100), uuid.UUID(int=5)]
    shardmill.push({"id": [1, 2], "user": users}, folder.location)
    Repository(folder.location).delete("user", form(users[0]))
    assert folder.globbed() == [2]


def test_many_rules_hash_each_key_once_and_each_keeps_out_its_own(folder, monkeypatch):
    repository = Repository(folder.location)
    shardmill.push({"id": [-1]}, folder.location)
    rules = [repository.delete("id", values).rule for values in ([1], [2, 3], [3, 4], [99])]
    hashed, digests = [], Deletion._digests_of
    monkeypatch.setattr(Deletion, "_digests_of", lambda rule, keys: hashed.append(len(keys)) or digests(rule, keys))
    assert shardmill.push({"id": range(6)}, folder.location).left_out == 4 and hashed == [6]
    repository.lift(rules[1])
    shardmill.push({"id": range(6)}, folder.location)
    assert sorted(folder.globbed()) == [-1, 0, 2, 5]


def test_only_the_row_groups_with_such_rows_are_encoded_again(folder):
    def groups():
        (data,) = folder.shards().values()
        footer = pq.read_metadata(pa.BufferReader(data))
        spans = (column_span(footer.row_group(number).column(1)) for number in range(footer.num_row_groups))
        return [data[start : start + length] for start, length in spans]

    shardmill.push({"id": np.arange(3000), "x": np.arange(3000) % 7}, folder.location, shard_size=40_000, effort="max")
    before = groups()
    Repository(folder.location).delete("id", 1000)
    assert [old == new for old, new in zip(before, groups(), strict=True)] == [True, False, *[True] * 4]
    assert folder.globbed("x") == [number % 7 for number in range(3000) if number != 1000]
    assert Repository(folder.location).verify(deep=True).ok


def test_a_wide_shard_is_rewritten_with_a_few_requests(gcs):
    shardmill.push({f"c{number}": range(number, number + 9) for number in range(200)}, gcs.location)
    gcs.server.requests.clear()
    Repository(gcs.location).delete("c0", 0)
    assert len(gcs.server.requests) < 100 and gcs.globbed("c199") == list(range(200, 208))


@pytest.mark.parametrize("processes", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_a_run_reads_the_rules_again_before_each_chunk(project, folder, processes):
    shardmill.push(rows([0]), folder.location, "first")
    planned = project.spec(folder, chunks=3).upstream(DAY, rows([1]), rows([2]), rows([3, 4])).planned(DAY)
    Repository(folder.location).delete("author", GONE)
    assert complete(planned, processes).left_out == 1
    assert stored(folder) == without(range(5)) and GONE.encode() not in everything_at(folder)


def test_rows_that_may_have_the_key_under_another_name_are_refused(folder):
    repository = Repository(folder.location)
    first = shardmill.push({"writer": [GONE], "id": [1]}, folder.location, "a").snapshot
    shardmill.push({"author": [GONE, "b"], "id": [1, 2]}, folder.location, "a", replace=True)
    repository.delete("author", GONE)
    with pytest.raises(ShardmillError, match='lack column "author".* have the new column "writer"'):
        shardmill.push({"writer": [GONE], "id": [3]}, folder.location, allow_new_columns=True)
    with pytest.raises(ShardmillError, match='lack column "author"'):
        repository.restore(first)
    shardmill.push({"id": [4]}, folder.location, allow_new_columns=True)
    assert folder.globbed() == [2, 4]


def test_a_keyed_rule_cannot_be_tested_without_the_secret_which_only_new_rows_need(cli, folder, monkeypatch):
    copy, pulled = folder.another(), folder.another()
    shardmill.push(rows(range(5)), folder.location, "a")
    arguments = ["delete", folder.location, "--column", "author", "--value", GONE]
    monkeypatch.setenv("SHARDMILL_RULE_KEY", "short")
    assert "at least 16 characters" in cli.error(*arguments)
    monkeypatch.setenv("SHARDMILL_RULE_KEY", f"{SECRET}\n")
    rule = cli.json(*arguments)["rule"]
    recorded = json.loads(folder.head())["deletions"][rule]
    guess = hashlib.sha256(f"{recorded['salt']}{GONE}".encode()).digest()[:16]
    assert base64.b64decode(recorded["digests"]) != guess and SECRET.encode() not in everything_at(folder)

    for secret, message in (("", "is not set"), (SECRET[::-1], "holds another secret")):
        monkeypatch.setenv("SHARDMILL_RULE_KEY", secret)
        assert message in cli.error(*arguments)
        with pytest.raises(ShardmillError, match=message):
            shardmill.push(rows(range(5, 10)), folder.location, "b")
    monkeypatch.setenv("SHARDMILL_RULE_KEY", SECRET)
    shardmill.push(rows(range(5, 10)), folder.location, "b")
    monkeypatch.delenv("SHARDMILL_RULE_KEY")
    for _ in range(2):
        cli.json("sync", folder.location, copy.location), cli.json("pull", folder.location, pulled.location)
    for one in (folder, copy, pulled):
        assert stored(one) == without(range(10)) and [one.id for one in Repository(one.location).deletions()] == [rule]
    cli.json("delete", folder.location, "--lift", rule), cli.json("pull", folder.location, pulled.location)
    assert not Repository(pulled.location).deletions()


def test_a_public_repo_gets_only_keyed_rules(cli, project, folder, hub, monkeypatch):
    destinations = {"own": folder.location, "hub": {"url": hub.location, "private": False}}
    project.spec(destinations=destinations).run(DAY, rows(range(5)))
    options = ["--column", "author", "--value", GONE]
    assert "is public" in cli.error("delete", project.path, *options) and stored(folder) == list(map(row, range(5)))
    rule = cli.json("delete", folder.location, *options)["rule"]
    project.run(NEXT, rows(range(5, 10)))
    cli.json("sync", folder.location, hub.location)
    assert stored(hub) == without(range(10)) and rule.encode() not in hub.head()
    assert "set SHARDMILL_RULE_KEY" in cli("status", project.path).out

    monkeypatch.setenv("SHARDMILL_RULE_KEY", SECRET)
    assert cli.json("delete", project.path, *options)["rule"] == rule and Repository(project.path).verify().ok


def test_status_finds_a_rule_without_a_key_in_a_repo_that_has_become_public(cli, hub, monkeypatch):
    shardmill.push(rows(range(5)), hub.location)
    rule = Repository(hub.location).delete("author", GONE).rule
    hub.repo.private = False
    assert f"the rule {rule}, which has no key" in cli("status", hub.location).out
    shardmill.push(rows(range(5, 10)), hub.location)
    monkeypatch.setenv("SHARDMILL_RULE_KEY", SECRET)
    Repository(hub.location).delete("author", GONE)
    assert Repository(hub.location).status().ok and stored(hub) == without(range(10))


def pets(*names):
    return {"pet": {"dtype": "label", "names": list(names)}}


@pytest.mark.parametrize("first", [pets("ant", "bee", "cat"), None])
@pytest.mark.parametrize("later", [pets("bee", "cat", "dog"), None])
def test_a_rule_goes_by_a_labels_name_however_later_rows_number_it(folder, first, later):
    shardmill.push({"id": [1, 2, 3], "pet": ["ant", "bee", "cat"]}, folder.location, "all", columns=first)
    Repository(folder.location).delete("pet", "bee")
    shardmill.push({"id": [4, 5, 6], "pet": ["bee", "cat", "dog"]}, folder.location, "all", True, columns=later)
    assert folder.globbed() == [5, 6]
    if later:
        shardmill.push({"id": [7, 8, 9], "pet": [0, 1, 2]}, folder.location)
        assert sorted(folder.globbed()) == [5, 6, 8, 9]


def test_a_label_with_a_rule_may_gain_classes(folder):
    repository = Repository(folder.location)
    shardmill.push({"id": [1, 2], "pet": ["ant", "bee"]}, folder.location, columns=pets("ant", "bee"))
    repository.delete("pet", "bee"), repository.alter(columns=pets("ant", "bee", "cat"))
    shardmill.push({"id": [3, 4], "pet": [1, 2]}, folder.location)
    assert sorted(folder.globbed()) == [1, 4]


def test_a_pull_of_an_earlier_snapshot_lifts_no_rule(folder):
    repository, pulled = Repository(folder.location), folder.another()
    before = shardmill.push(rows(range(5)), folder.location).snapshot
    repository.delete("author", GONE), repository.pull(pulled.location)
    with pytest.raises(ShardmillError, match="that the rule .* keeps out"):
        repository.pull(pulled.location, snapshot=before)
    assert stored(pulled) == without(range(5))


def test_the_same_numbers_for_other_classes_are_other_rows(folder):
    shardmill.push({"pet": ["ant", "bee"]}, folder.location, "all", columns=pets("ant", "bee"))
    shardmill.push({"pet": ["bee", "cat"]}, folder.location, "all", replace=True, columns=pets("bee", "cat"))
    assert load_dataset(folder)["train"].features["pet"].names == ["bee", "cat"]
