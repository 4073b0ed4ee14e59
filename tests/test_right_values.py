"""Every value stays in its own row, however the rows are handed over, cut, split and read."""

import importlib.util
import json
import subprocess
import sys
from itertools import islice, product
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyarrow.compute import field

import shardmill
from shardmill.errors import CheckError
from shardmill.parquet.writing.cutting import _Cutter
from shardmill.parquet.writing.shards import OpenShard
from tests.support.id_tables import KINDS, checked_ids, id_table, small_cuts

COLUMNS = [*KINDS, *(f"{name}_nulls" for name in KINDS)]
IDS = range(1000, 1240)
WAYS = [
    *product(["slice", "chunked", "batches"], [False]),  # only a spec has splits
    *product(["arrow file", "parquet file", "generator"], [False, True]),
]
GENERATOR = """
from tests.support.id_tables import id_table

def generate(chunk):
    table = id_table(chunk.params["columns"], range(990, 1240)).slice(10 + 120 * chunk.index, 120)
    yield table.slice(0, 37)
    yield {name: table[name].chunk(0)[37:] for name in table.column_names}
"""


def publish(folder, way, columns, has_splits):
    """Publish the rows of `IDS`, and return the dataset's location."""
    folder.mkdir(exist_ok=True)
    sliced = id_table(columns, range(IDS.start - 13, IDS.stop + 5)).slice(13, len(IDS))
    chunked = pa.concat_tables([sliced[:41], id_table(columns, IDS[41:150]), sliced[150:]])
    in_memory = {"slice": sliced, "chunked": chunked, "batches": iter(chunked.to_batches(55))}
    if way in in_memory:
        shardmill.push(in_memory[way], folder / "out", "p", effort="fast", shard_size=30_000)
        return folder / "out"
    if way == "generator":
        (folder / "make.py").write_text(GENERATOR)
        source = {"python": "make.py:generate", "chunks": 2, "params": {"columns": columns}}
    elif way == "parquet file":
        pq.write_table(chunked, folder / "rows.parquet", row_group_size=170)
        source = {"files": "rows.parquet"}
    else:
        with pa.ipc.new_file(folder / "rows.arrow", sliced.schema) as writer:
            writer.write_table(sliced)
        source = {"files": "rows.arrow"}
    spec = {"name": "values", "source": source, "effort": "fast", "shard_size": 30_000, "destinations": {"a": "out"}}
    if has_splits:
        spec |= {"splits": {"train": 0.7, "test": 0.3}} | ({"split_by": "id"} if way == "generator" else {})
    (folder / "values.yaml").write_text(json.dumps(spec))
    shardmill.run(folder / "values.yaml", "p")
    return folder / "out"


def read_in_every_way(dataset, columns, random):
    """Compare every value after each way of reading, and return the ids."""

    def ids_in(batches):
        return [id_ for batch in batches for id_ in checked_ids(batch, columns)]

    ids = ids_in([dataset.to_table()])
    assert ids_in(pa.table(batch) for batch in dataset.scan(batch_bytes=700)) == ids
    assert ids_in([dataset.to_pandas(batch_bytes=700)]) == ids

    some = sorted(random.choice(ids, len(ids) // 3, replace=False).tolist())
    assert ids_in([dataset.to_table(filter=field("id").isin(some), batch_bytes=700)]) == some
    assert ids_in(dataset.batches(16, filter=field("id").isin(some))) == some

    numbers = random.integers(0, len(ids), 12)
    assert ids_in([dataset.take(numbers)]) == [ids[number] for number in numbers]

    shuffle = {"shuffle": True, "seed": int(random.integers(100)), "shuffle_bytes": int(random.choice([2e4, 1e9]))}
    ranks = [dataset.batches(7, rank=rank, world_size=3, remainder="uneven", **shuffle) for rank in range(3)]
    assert sorted(id_ for batches in ranks for id_ in ids_in(batches)) == ids

    with dataset.batches(9, **shuffle) as stopped:
        seen = ids_in(islice(stopped, int(random.integers(1, 6))))
        resumed = dataset.batches(11, **shuffle)
        resumed.load_state_dict(stopped.state_dict())
    assert sorted(seen + ids_in(resumed)) == ids
    return ids


def check_values(folder, way, columns, has_splits, seed):
    with small_cuts():
        location = publish(folder, way, columns, has_splits)
        random = np.random.default_rng(seed)
        splits = [shardmill.load(location, split) for split in ["train", "test"][: 1 + has_splits]]
        assert sorted(id_ for split in splits for id_ in read_in_every_way(split, columns, random)) == list(IDS)


@pytest.mark.parametrize(("way", "has_splits"), WAYS)
def test_every_value_comes_back_in_its_own_row(tmp_path, way, has_splits):
    seed = WAYS.index((way, has_splits))
    drawn = np.roll(np.random.default_rng(0).permutation(COLUMNS), 4 * seed)[:4]  # in turn, so that each kind comes up
    check_values(tmp_path, way, list(dict.fromkeys(["rank_2", *drawn.tolist()])), has_splits, seed)


@pytest.mark.slow
@pytest.mark.parametrize("column", COLUMNS)
def test_each_kind_of_column_comes_back_from_its_own_pages(tmp_path, column):
    seed = COLUMNS.index(column)
    check_values(tmp_path, ["arrow file", "generator"][seed % 2], [column], has_splits=True, seed=seed)


def test_rows_that_are_longer_than_a_page_come_back(tmp_path):
    with small_cuts(PAGE_VALUES=5, _MAX_ROW_VALUES=6):
        dataset = shardmill.load(publish(tmp_path, "slice", ["rank_3"], has_splits=False))
        assert checked_ids(dataset.take([200, 3, 77]), ["rank_3"]) == [1200, 1003, 1077]


@pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="PyTorch is not installed")
def test_loader_workers_give_every_value_in_its_own_row(tmp_path):
    from torch.utils.data import DataLoader

    def loader_of(rank, state=None):
        rows = dataset.to_torch(8, shuffle=True, rank=rank, world_size=2, shuffle_bytes=50_000)
        if state:
            rows.resume(state)
        return DataLoader(rows, batch_size=None, num_workers=2, multiprocessing_context="fork")

    columns = ["rank_1", "rank_2", "rank_3_nulls", "rank_4", "ragged_matrices_nulls", "struct_nulls"]
    with small_cuts():
        dataset = shardmill.load(publish(tmp_path, "chunked", columns, has_splits=False))
        loaders = [loader_of(0), loader_of(1)]
        batches = [batch for loader in loaders for batch in islice(loader, 3)]
        state = loaders[0].dataset.state_after(3)
        batches += [*loader_of(0, state), *loader_of(1, state)]
    assert sorted(id_ for batch in batches for id_ in checked_ids(batch, columns)) == list(IDS)


def test_a_filter_is_right_beyond_the_rows_that_arrow_takes_at_a_time(tmp_path):
    ids = np.arange(70_000)
    shardmill.push({"id": ids, "x": ids[:, None, None] + np.zeros((2, 2), int)}, tmp_path / "out", effort="fast")
    found = shardmill.load(tmp_path / "out").to_table(filter=field("id").isin([5, 40_000, 69_999]))
    assert found.to_pylist() == [{"id": id_, "x": [[id_] * 2] * 2} for id_ in (5, 40_000, 69_999)]


def test_equal_rows_are_known_again_whatever_they_were_sliced_from(tmp_path):
    rows = id_table(["rank_2_nulls"], IDS)
    assert shardmill.push(rows[100:140], tmp_path / "out").changed
    assert not shardmill.push(id_table(["rank_2_nulls"], IDS[100:140]), tmp_path / "out").changed


def swap_two_values(table, indices):
    swapped = np.array(indices)
    swapped[:2] = swapped[1::-1]
    return table.take(indices).set_column(0, "id", table["id"].take(swapped))


def repeat_a_row(table, indices):
    return table.take(np.maximum(indices, indices[min(1, len(indices) - 1)]))


@pytest.mark.parametrize("fault", [swap_two_values, repeat_a_row])
def test_a_fault_between_the_source_and_the_shards_is_never_published(tmp_path, monkeypatch, fault):
    monkeypatch.setattr("shardmill.pipeline.splits.take_rows", fault)
    with pytest.raises(CheckError, match="chunk 0: expected the values that were generated, found others"):
        publish(tmp_path, "generator", ["text"], has_splits=True)
    assert not (tmp_path / "out" / "data").exists()


def with_a_row_twice(group):
    return pa.concat_tables([group[1:2], group[1:]])


def with_another_value(group):
    return group.set_column(0, "id", pa.array(np.asarray(group["id"]) + (np.arange(len(group)) == 2)))


@pytest.mark.parametrize("fault", [with_a_row_twice, with_another_value])
@pytest.mark.parametrize("first_text", ["a", None], ids=["one schema", "a schema that grows"])
def test_a_fault_in_cutting_rows_that_are_only_sliced_is_never_published(tmp_path, monkeypatch, fault, first_text):
    cut = _Cutter._take_waiting
    monkeypatch.setattr(_Cutter, "_take_waiting", lambda *arguments: fault(cut(*arguments)))
    batches = [{"id": [1, 2], "text": [first_text] * 2}, {"id": [3, 4], "text": ["b", "c"]}]
    with pytest.raises(CheckError, match=r"its values differ|found others"):
        shardmill.push(batches, tmp_path / "out")
    assert not (tmp_path / "out" / "data").exists()


def test_a_row_group_in_the_place_of_another_of_its_size_is_never_published(tmp_path, monkeypatch):
    add, seen = OpenShard.add, []

    def add_the_first_again(shard, group):
        seen.append(group)
        return add(shard, seen[0] if len(seen) == 2 else group)

    monkeypatch.setattr(OpenShard, "add", add_the_first_again)
    with pytest.raises(CheckError, match="found others"):
        shardmill.push({"id": np.arange(10_000)}, tmp_path / "out", shard_size=30_000)


WITHOUT_SAFE_SELECTION = """
import sys, pathlib
from shardmill.arrow import selecting
from tests.test_right_values import check_values

selecting._without_offsets = lambda rows: rows
check_values(pathlib.Path(sys.argv[1]), "arrow file", ["rank_2"], has_splits=sys.argv[2] == "splits", seed=0)
"""


@pytest.mark.parametrize(
    ("splits", "failure"),
    [("splits", "CheckError: chunk 0: expected the values that were generated"), ("none", "rank_2 has wrong values")],
)
def test_with_arrows_own_selection_the_check_refuses_and_these_tests_fail(tmp_path, splits, failure):
    """In a process of its own, since Arrow then reads stray memory."""
    command = [sys.executable, "-c", WITHOUT_SAFE_SELECTION, tmp_path, splits]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert failure in done.stderr


def test_the_lint_rule_finds_arrows_own_selection():
    from scripts.lint_selection import find_unsafe_calls

    source = "a = table.take(rows)\nb = np.take(values, rows)\nc = pc.filter(a, mask)\nd = a['x'].drop_null()\n"
    assert sorted(find_unsafe_calls(source)) == [(1, "take"), (3, "filter"), (4, "drop_null")]
