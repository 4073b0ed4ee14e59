"""The generator's thread only generates, whatever follows it, and the rows are right all the same."""

import sys
import threading
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from PIL import Image

import shardmill
from shardmill import ShardmillError
from shardmill.convert import python_values
from shardmill.parquet.writing.shards import OpenShard
from shardmill.pipeline import engine
from tests.support.projects import ids


@pytest.fixture
def run_with(project, monkeypatch):
    """Runs a function of the test's own as a spec's generator."""

    def run(function, *places, chunks=1, source=None, partition="p", **keys):
        monkeypatch.setattr(sys.modules["__main__"], "generate", function, raising=False)
        source = {"python": "__main__:generate", "version": 1, "chunks": chunks, **(source or {})}
        return project.spec(*places, source=source, **keys).run(partition)

    return run


def held_up(monkeypatch, owner, name, until):
    """Let a step of the engine go on only once an event is set."""
    step = getattr(owner, name)

    def waiting(*arguments):
        assert until.wait(30)
        return step(*arguments)

    monkeypatch.setattr(owner, name, waiting)


def test_the_next_chunks_start_while_the_first_is_not_even_encoded(run_with, folder, monkeypatch):
    held_up(monkeypatch, engine, "encode_group", last_has_begun := threading.Event())
    threads = set()

    def generate(chunk):
        threads.add(threading.current_thread())
        if chunk.index == 3:
            last_has_begun.set()
        yield {"id": [chunk.index]}

    run_with(generate, folder, chunks=4)
    assert ids(folder) == [0, 1, 2, 3] and threads == {threading.current_thread()}


def test_two_shards_of_one_chunk_are_hashed_at_the_same_time(folder, monkeypatch):
    monkeypatch.setenv("SHARDMILL_CORES", "4")
    first, second_is_hashed, hash_pieces = [], threading.Event(), OpenShard._hash

    def hashing(shard, pieces):
        first[:] = first or [shard]
        if len(pieces) > 2 and shard is first[0]:
            assert second_is_hashed.wait(30)
        elif len(pieces) > 2:
            second_is_hashed.set()
        hash_pieces(shard, pieces)

    monkeypatch.setattr(OpenShard, "_hash", hashing)
    noise = np.random.default_rng(0).random((2000, 8))
    shardmill.push({"id": np.arange(2000), "x": noise, "y": noise[:, 0]}, folder.location, shard_size="50kB")
    assert second_is_hashed.is_set() and ids(folder, column="x") == noise.tolist()
    assert shardmill.Repository(folder.location).verify(deep=True).ok


def torch_tensor(values, dtype, device="cpu"):
    torch = pytest.importorskip("torch")
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    return torch.tensor(values, dtype=getattr(torch, dtype), device=device)


REFILLED = {
    "numpy": lambda values: (array := np.array(values, np.float32), {"x": array}),
    "a view": lambda values: (array := np.array(values, np.float32).T.copy().T, {"x": array}),
    "bfloat16": lambda values: (array := np.array(values, ml_dtypes.bfloat16), {"x": array}),
    "rows": lambda values: (array := np.array(values, np.float32), {"x": list(array)}),
    "pandas": lambda values: (array := np.array(values, np.float32), pd.DataFrame({"x": list(array)})),
    "arrow": lambda values: (
        array := np.array(values, np.float32),
        pa.table({"x": pa.FixedSizeListArray.from_arrays(array.reshape(-1), 2)}),
    ),
    **{
        f"torch {dtype} on {device}": lambda values, how=(dtype, device): (
            tensor := torch_tensor(values, *how),
            {"x": tensor},
        )
        for dtype in ("float32", "bfloat16")
        for device in ("cpu", "cuda")
    },
}


@pytest.mark.parametrize("kind", REFILLED)
def test_an_array_may_be_refilled_before_its_rows_are_converted(run_with, folder, monkeypatch, kind):
    array, batch = REFILLED[kind]([[0, 1], [-2, 3.5]])
    if kind != "pandas":
        held_up(monkeypatch, engine.ChunkRows, "cast", is_over := threading.Event())

    def generate(chunk):
        for _ in range(3):
            yield batch
            array[...] += 8
        kind == "pandas" or is_over.set()

    run_with(generate, folder)
    assert ids(folder, column="x") == [
        [value + shift for value in row] for shift in (0, 8, 16) for row in [[0, 1], [-2, 3.5]]
    ]


def test_every_bfloat16_is_widened_to_its_own_bits_and_marked(folder):
    bits = np.arange(2**16, dtype=np.uint16)
    shardmill.push({"x": bits.view(ml_dtypes.bfloat16).reshape(-1, 4, 2)}, folder.location)
    table = shardmill.load(folder.location).to_table()
    found = np.asarray(table["x"].combine_chunks().flatten().flatten()).view(np.uint32)
    assert np.array_equal(found, bits.astype(np.uint32) << 16)
    assert b"bfloat16" in table.schema.field("x").metadata.values()


def test_a_large_batch_is_copied_in_parts_and_an_error_names_its_own_row(run_with, folder, monkeypatch):
    monkeypatch.setattr("shardmill.convert.normalizer._COPY_BYTES", 100)
    with pytest.raises(ShardmillError, match="chunk 0, row 128: .*cannot hold 128"):
        run_with(lambda chunk: {"id": np.arange(200)}, folder, columns={"id": "int8"})
    run_with(lambda chunk: {"id": np.arange(200)}, folder)
    assert ids(folder) == list(range(200))


def test_a_file_that_a_batch_names_may_be_overwritten_once_it_is_yielded(run_with, folder, tmp_path):
    file, contents = tmp_path / "frame.png", []

    def generate(chunk):
        for shade in range(20):
            Image.new("L", (2, 2), shade).save(file)
            contents.append(file.read_bytes())
            yield {"picture": [str(file)]}

    run_with(generate, folder, columns={"picture": "image"})
    assert [cell["bytes"] for cell in ids(folder, column="picture")] == contents


def test_the_first_bad_chunk_is_named_and_whole_ones_around_it_are_kept(run_with, folder, monkeypatch):
    held_up(monkeypatch, engine.ChunkRows, "cast", is_over := threading.Event())
    calls = []

    def generate(chunk):
        calls.append(chunk.index)
        if chunk.index == 3 and not is_over.is_set():
            is_over.set()
            raise RuntimeError("a later failure")
        yield {"id": [chunk.index if is_over.is_set() or chunk.index != 1 else 1000]}

    with pytest.raises(ShardmillError, match="chunk 1, row 0: .*cannot hold 1000"):
        run_with(generate, folder, chunks=4, columns={"id": "int8"})
    run_with(generate, folder, chunks=4, columns={"id": "int8"})
    assert ids(folder) == [0, 1, 2, 3] and calls == [0, 1, 2, 3, 1, 3]


def test_the_outcome_names_what_the_run_has_waited_for(cli, project, gcs, hub, monkeypatch):
    clock = SimpleNamespace(now=0)
    monkeypatch.setattr("shardmill.runtime.timings.monotonic", lambda: clock.now)
    monkeypatch.setitem(sys.modules, "clock", clock)
    code = "import clock\ndef generate(chunk):\n    clock.now += 90\n    yield {'id': [1]}\n"
    project.spec(code=code, destinations={"bucket": gcs.location, "hub": hub.location})

    def pass_time():
        threading.Event().wait(0.5)  # for the run to be through with the bucket
        clock.now += 10

    hub.server.before_next("upload", pass_time)
    assert "Waited for: generator 90%, upload to hub 10%.\n" in cli("run", project.path, "--partition", "a").out
    timings = project.run("b").timings
    assert timings["generator"] == sum(timings.values()) == 90


def test_python_values_are_converted_once(folder, monkeypatch):
    calls, convert = [], python_values.from_list
    monkeypatch.setattr("shardmill.convert.batches.from_list", lambda *given: calls.append(1) or convert(*given))
    shardmill.push({"x": [0.1, 0.2]}, folder.location, columns={"x": {"keep_bits": 1}})
    assert calls == [1] and ids(folder, column="x") == [0.09375, 0.1875]


@pytest.mark.parametrize("splits", [{"train": 1}, {"train": 0.5, "test": 0.5}])
def test_two_chunks_with_the_same_rows_are_refused_until_that_is_meant(run_with, folder, splits):
    calls = []

    def generate(chunk):
        calls.append(chunk.index)
        yield {"id": list(range(10))[:: 1 if chunk.index else -1] if chunk.index != 1 else [10]}

    for _ in range(2):
        with pytest.raises(ShardmillError, match=r"chunks 0 and 2 of partition p have the very same rows.*keep_twins"):
            run_with(generate, folder, chunks=3, splits=splits)
    assert folder.globbed() == []
    run_with(generate, folder, chunks=3, splits=splits, source={"keep_twins": True})
    assert calls == [0, 1, 2] and sorted(row for split in splits for row in ids(folder, split)) == sorted(
        [*range(10), *range(11)]
    )


def test_a_twin_is_refused_long_before_the_last_chunk(run_with, folder):
    calls = []
    with pytest.raises(ShardmillError, match="chunks 0 and 1"):
        run_with(lambda chunk: calls.append(1) or {"id": [7]}, folder, chunks=2000)
    assert len(calls) < 300


def test_a_new_chunk_may_not_repeat_a_published_one_but_chunks_may_be_empty(run_with, folder):
    def generate(chunk):
        yield {"id": np.arange(chunk.index % 3 // 2)}

    run_with(generate, folder, chunks=3, incremental=True)
    with pytest.raises(ShardmillError, match="chunks 2 and 5"):
        run_with(generate, folder, chunks=6, incremental=True)
    assert ids(folder) == [0]


def test_chunks_of_other_items_may_have_the_same_rows(project, folder):
    project.spec(
        folder, code="def generate(c): yield {'id': [1]}", source={"python": "rows.py:generate", "items": [1, 2]}
    )
    project.run("p")
    assert ids(folder) == [1, 1]


@pytest.mark.slow
def test_many_cores_give_the_bytes_of_one(project, folder, monkeypatch):
    code = """
import numpy as np
def generate(chunk):
    random = np.random.default_rng(chunk.seed)
    for batch in range(12):
        yield {"id": np.arange(500) + 500 * (batch + 12 * chunk.index), "x": random.random((500, 40, 16))}
"""
    keys = {
        "splits": {"train": 0.8, "test": 0.2},
        "shard_size": "4MB",
        "columns": {"x": {"dtype": "float32", "keep_bits": 9}},
    }
    found = []
    for cores in ("1", "16"):
        monkeypatch.setenv("SHARDMILL_CORES", cores)
        found.append(
            (project.spec(place := folder.another(), code=code, chunks=3, **keys).run("p").snapshot, place.shards())
        )
    assert found[0] == found[1]
