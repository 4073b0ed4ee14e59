"""Shards are small, standard, near their size, and the same on any machine."""

import json
import os
import subprocess
import sys
from unittest.mock import patch

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import sotu
from hypothesis import given
from hypothesis import strategies as st

import shardmill
from shardmill import ShardmillError
from shardmill.arrow.digests import same_bits
from shardmill.parquet.wire import thrift
from shardmill.parquet.wire.splice import read_footer
from shardmill.parquet.wire.structs import OffsetIndex
from shardmill.parquet.writing.checking import GroupCheck
from shardmill.pipeline.splits import split_rows
from tests.support.id_tables import small_cuts
from tests.support.places import load_dataset, parquet_bytes
from tests.support.projects import ids
from tests.support.random_tables import bits, random_table, schemas


def column_stats(folder):
    (manifest,) = (json.loads(data) for path, data in folder.files().items() if "/manifests/" in path)
    return manifest["splits"]["train"]["columns"]


def mixed_columns(rows=20_000):
    random = np.random.default_rng(0)
    return {
        "noise": random.standard_normal((rows, 4), "f4"),
        "levels": random.random(200, "f4")[random.integers(200, size=(rows, 2, 2))],
        "id": np.cumsum(random.integers(1, 4, rows)) + 10**12,
        "jpeg": [random.bytes(100) for _ in range(rows)],
        "url": sorted(
            f"https://example.org/a/long/shared/prefix/{number:09d}" for number in random.integers(10**7, size=rows)
        ),
        "half": random.standard_normal(rows).astype("f2"),
    }


def test_each_column_gets_the_encoding_that_suits_it_and_all_readers_agree(folder):
    data = mixed_columns()
    shardmill.push(data, folder.location, effort="fast")
    stats = column_stats(folder)
    chosen = {name: stats[name]["encodings"][0].partition("+")[0] for name in ("noise", "levels", "id", "url")}
    assert chosen == {
        "noise": "byte_stream_split",
        "levels": "dictionary",
        "id": "delta_binary_packed",
        "url": "delta_byte_array",
    }
    assert "zstd" not in stats["jpeg"]["encodings"][0]
    assert stats["noise"]["ratio"] < 0.87 and stats["levels"]["ratio"] < 0.26

    expected, (file,) = (
        {name: np.asarray(rows, object).tolist() for name, rows in data.items()},
        folder.root.rglob("*.parquet"),
    )
    assert duckdb.read_parquet(str(file), hive_partitioning=False).to_arrow_table().to_pydict() == expected
    assert pl.read_parquet(file).to_dict(as_series=False) == load_dataset(folder, split="train").to_dict() == expected
    assert pd.read_parquet(file)["url"].tolist() == data["url"]


@pytest.mark.parametrize("compatibility", ["standard", "portable"])
def test_no_encoding_is_used_that_a_promised_reader_lacks(cli, folder, tmp_path, compatibility):
    random = np.random.default_rng(0)
    rows = 20_000
    columns = {
        "samples": random.normal(0, 3000, (rows, 64)).astype("i2"),
        "count": random.integers(2**24, size=rows),
        "at": random.integers(2**24, size=rows).astype("M8[ms]"),
        "keys": sorted(b"a shared prefix" + random.bytes(2000) for _ in range(rows // 10)) * 10,
    }
    shardmill.push(mixed_columns() | columns, tmp_path / "input")
    cli.json("push", tmp_path / "input", "--to", folder.location, "--compatibility", compatibility)
    group = pq.read_metadata(next(folder.root.rglob("*.parquet"))).row_group(0)
    for leaf in map(group.column, range(group.num_columns)):
        assert "BYTE_STREAM_SPLIT" not in leaf.encodings or leaf.physical_type in ("FLOAT", "DOUBLE")
        assert "DELTA_BYTE_ARRAY" not in leaf.encodings or leaf.compression == "ZSTD"
        assert compatibility == "standard" or set(leaf.encodings) <= {"PLAIN", "RLE", "RLE_DICTIONARY"}


def test_the_choice_follows_the_data_even_within_a_shard(folder):
    random = np.random.default_rng(0)
    rows = np.concatenate([random.random(200, "f4")[random.integers(200, size=200_000)], random.random(200_000, "f4")])
    shardmill.push({"x": rows}, folder.location, shard_size="1MB")
    assert {name.partition("+")[0] for name in column_stats(folder)["x"]["encodings"]} == {
        "dictionary",
        "byte_stream_split",
    }
    pattern = f"{folder.location}/data/*/*/*.parquet"
    assert np.array_equal(duckdb.read_parquet(pattern).fetchnumpy()["x"], rows)
    assert np.array_equal(pl.read_parquet(pattern)["x"], rows)


def test_a_higher_level_is_used_only_where_it_earns_its_saving(folder):
    text = [line for name in sotu.fileids()[:40] for line in sotu.raw(name).splitlines()]
    data = {"text": text, "noise": np.random.default_rng(0).standard_normal((len(text), 100), "f4")}
    found = []
    for effort in ("fast", "balanced", "max"):
        shardmill.push(data, (target := folder.another()).location, effort=effort)
        found.append([stats["encodings"][0].partition("+")[2] for stats in column_stats(target).values()])
    assert found == [["zstd1", "zstd1"], ["zstd9", "zstd1"], ["zstd19", "zstd1"]]


def on_cores(count):
    return patch.dict(os.environ, SHARDMILL_CORES=str(count))


def test_the_bytes_do_not_depend_on_threads_or_batches(folder):
    table, found = pa.table(shardmill_table()), []
    for count, batch in [(1, len(table)), (7, 333)]:
        batches = [table.slice(start, batch) for start in range(0, len(table), batch)]
        with on_cores(count):
            shardmill.push(batches, (target := folder.another()).location, shard_size="300kB")
        found.append((target.shards(), target.published()))
    assert found[0] == found[1]


def test_columns_that_are_encoded_side_by_side_make_one_file_in_their_order(folder):
    table, found = pa.table(shardmill_table()).slice(0, 300), []
    for count in (1, 7):
        with on_cores(count), small_cuts():
            shardmill.push(table, (target := folder.another()).location)
        found.append(target.shards())
    assert found[0] == found[1]
    (file,) = target.root.rglob("*.parquet")
    assert bits(pq.ParquetFile(file, page_checksum_verification=True).read()) == bits(table)
    assert pl.read_parquet(file).to_dict(as_series=False) == table.to_pydict()


def shardmill_table():
    return {name: rows.tolist() if getattr(rows, "ndim", 1) > 1 else rows for name, rows in mixed_columns(6000).items()}


def test_shards_are_near_the_wanted_size(folder):
    shardmill.push(mixed_columns(), folder.location, shard_size="300kB")
    *full, last = (len(data) for _, data in sorted(folder.shards().items()))
    assert len(full) > 5 and all(0.85 < size / 300_000 < 1.15 for size in full) and last < 345_000


def test_a_spliced_shard_has_a_true_page_index_and_page_checksums(folder):
    shardmill.push(mixed_columns(), folder.location, shard_size="3MB")
    data = folder.shards()[path := min(folder.shards())]
    metadata = pq.read_metadata(pa.BufferReader(data))
    assert metadata.num_row_groups > 2
    for number, group in enumerate(read_footer(data).row_groups):
        for leaf, chunk in enumerate(group.columns):
            column = metadata.row_group(number).column(leaf)
            index, _ = thrift.decode(OffsetIndex, data[chunk.offset_index_offset :][: chunk.offset_index_length])
            first, last = index.page_locations[0], index.page_locations[-1]
            assert first.offset == column.data_page_offset
            assert (
                last.offset + last.compressed_page_size
                == (column.dictionary_page_offset or first.offset) + column.total_compressed_size
            )
    assert metadata.row_group(2).column(2).has_column_index
    folder.flip_byte(path, metadata.row_group(2).column(0).data_page_offset + 500)
    with pytest.raises(OSError, match="checksum"):
        pq.ParquetFile(folder.root / path, page_checksum_verification=True).read()


def test_a_footer_keeps_the_fields_that_shardmill_does_not_know():
    file = parquet_bytes({"id": [1, 2], "tags": [["a"], []], "score": [0.5, None]})
    length = pq.read_metadata(pa.BufferReader(file)).serialized_size
    assert thrift.encode(read_footer(file)) == file[-8 - length : -8]


def test_the_check_after_encoding_sees_one_changed_bit():
    file = pa.py_buffer(parquet_bytes({"x": [0.0, 1.0]}))
    GroupCheck(pa.table({"x": [0.0, 1.0]}), sums_rows=False).compare_file(file)
    with pytest.raises(ShardmillError, match="does not decode to what was encoded"):
        GroupCheck(pa.table({"x": [-0.0, 1.0]}), sums_rows=False).compare_file(file)


@given(schema=schemas, seed=st.integers(0, 99), start=st.integers(0, 8))
def test_arrays_have_the_same_bits_exactly_if_their_values_do(schema, seed, start):
    table = random_table(schema, 12, seed).select([0])
    for size in (1, 3):
        first = table.slice(start, size)
        for second in (table.take(np.arange(start, start + size)), table.slice(start + 1, size)):
            assert same_bits(first[0].chunk(0), second[0].chunk(0)) == (bits(first) == bits(second))


def test_a_float_column_with_nan_has_no_statistics_to_mislead_other_readers(folder):
    shardmill.push({"x": [1.0, np.nan], "y": [1.0, 2.0]}, folder.location)
    group = pq.read_metadata(next(folder.root.rglob("*.parquet"))).row_group(0)
    assert (group.column(0).is_stats_set, group.column(1).is_stats_set) == (False, True)


def test_content_defined_chunking_keeps_most_pages_when_a_row_is_inserted(project, folder):
    code = """
import numpy as np
def generate(chunk):
    yield {"x": np.random.default_rng(0).random(3_000_000)[chunk.params["skip"] :]}
"""

    def shared_share(chunking):
        files = []
        for skip in (0, 1):
            project.spec(
                target := folder.another(), code=code, params={"skip": skip}, content_defined_chunking=chunking
            ).run("p")
            files += target.shards().values()
        pieces = [files[0][start : start + 200_000] for start in range(0, len(files[0]), 200_000)]
        return sum(piece in files[1] for piece in pieces) / len(pieces)

    assert shared_share(True) > 0.5 > shared_share(False)


@given(batch=st.integers(1, 500))
def test_splits_do_not_depend_on_batch_size(batch):
    table, fractions = pa.table({"id": range(2000)}), {"train": 0.8, "test": 0.15, "dev": 0.05}
    whole, found = {name: rows["id"].to_pylist() for name, rows in split_rows(table, fractions, 7, 0)}, {}
    for start in range(0, 2000, batch):
        for name, rows in split_rows(table.slice(start, batch), fractions, 7, start):
            found.setdefault(name, []).extend(rows["id"].to_pylist())
    assert found == whole
    assert {name: len(rows) / 2000 for name, rows in whole.items()} == pytest.approx(fractions, abs=0.025)


def test_a_run_puts_each_row_in_exactly_one_split(project, folder):
    project.spec(folder, chunks=2, splits={"train": 0.7, "test": 0.3}).run("p", range(500), range(500, 1000))
    assert sorted(ids(folder) + ids(folder, "test")) == list(range(1000))
    assert [row for row in ids(folder, "test") if row < 500] != [row - 500 for row in ids(folder, "test") if row >= 500]


@pytest.mark.parametrize(
    ("batch", "rows"),
    [("[bytes(range(256)) * 4096] * 2100", 2100), ("np.broadcast_to(np.uint8(1), (2100, 1024, 1024))", 2100)],
    ids=["bytes", "tensor elements"],
)
@pytest.mark.slow
def test_a_batch_beyond_32_bit_offsets_is_split_by_itself_in_bounded_memory(folder, batch, rows):
    script = f"""
import os, numpy as np, pyarrow, shardmill
pyarrow.set_cpu_count(2)
os.environ["SHARDMILL_CORES"] = "2"
outcome = shardmill.push(iter([{{"x": {batch}}}]), {folder.location!r}, "p", effort="fast")
print(outcome.raw_bytes, [line.split()[1] for line in open("/proc/self/status") if "VmHWM" in line][0])
"""
    raw, peak = map(int, subprocess.check_output([sys.executable, "-c", script]).split())
    assert raw == rows * 2**20 > 2**31 and peak < 1_500_000
    assert shardmill.load(folder.location).num_rows == rows
