"""Shards of every type and encoding open in other readers, the oldest that docs/reading.md names among them."""

import json
import os
import subprocess
from decimal import Decimal
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shardmill
from shardmill.arrow.values import nest_values
from tests.support.projects import ROOT

pytestmark = pytest.mark.e2e

ROWS = 3000
LIST_VALUES = 400  # in a row; with ROWS, enough for shardmill to make the pages itself
LONG = "long"  # in the name of a flat column that is long enough for the same, at the default effort
NUMBERS = ["int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64", "float16", "float32", "float64"]
OLD_READERS = """
import json, sys
import duckdb, pyarrow as pa, pyarrow.parquet as pq
assert duckdb.__version__.startswith("1.4.") and pa.__version__.startswith("15.")
for name, shard in json.load(sys.stdin).items():
    if sys.argv[1] == "pyarrow 15":
        table = pq.ParquetFile(shard).read()
    else:
        table = duckdb.read_parquet(shard, hive_partitioning=False).fetch_arrow_table()
    with pa.ipc.new_file(f"{sys.argv[2]}/{name}.arrow", table.schema) as writer:
        writer.write_table(table)
"""
SPARK = """
import json, sys
import pyarrow as pa
from pyspark.sql import SparkSession
builder = SparkSession.builder.master("local[1]").config("spark.ui.enabled", "false")
spark = builder.config("spark.driver.host", "127.0.0.1").config("spark.driver.bindAddress", "127.0.0.1").getOrCreate()
for name, shard in json.load(sys.stdin).items():
    table = spark.read.parquet(shard).toArrow()
    with pa.ipc.new_file(f"{sys.argv[1]}/{name}.arrow", table.schema) as writer:
        writer.write_table(table)
"""
# Parts of the names of columns that a reader does not give back from pyarrow's default files either.
UNSUPPORTED = {
    "pyarrow 15": (),
    "DuckDB 1.4": ("decimal wide", "null"),
    "DataFusion": (),
    "Spark": ("float16", "timestamp[ns]", "time32", "time64", "decimal wide", "null"),
    "fastparquet": (
        "tensor",
        "float16",
        "uint32 noise ragged",
        "uint64 noise ragged",
        "fixed",
        "null",
        "struct",
        "map",
    ),
}


def numbers(dtype, count):
    """Yield values for each encoding to win on."""
    random = np.random.default_rng(0)
    if dtype.startswith("float"):
        noise = random.standard_normal(count).astype(dtype)
    else:
        noise = np.frombuffer(random.bytes(count * np.dtype(dtype).itemsize), dtype)
    yield "noise", noise
    yield "few", noise[random.integers(30, size=count)]
    yield "phrases", noise[:2000].reshape(-1, 10)[random.integers(200, size=count // 10)].ravel()
    if dtype[-2:] in ("32", "64"):
        yield "ramp", np.cumsum(random.integers(9, size=count)).astype(dtype)


def columns():
    random = np.random.default_rng(0)
    gaps = np.arange(ROWS) % 7 == 3
    offsets = np.sort(np.append(random.integers(ROWS * LIST_VALUES, size=ROWS - 1), [0, ROWS * LIST_VALUES]))
    offsets[4] = offsets[3]  # for a null row
    for dtype in NUMBERS:
        for kind, values in numbers(dtype, ROWS * LIST_VALUES):
            yield f"{dtype} {kind}", pa.array(values[:ROWS], mask=gaps)
            if dtype in ("int16", "uint32", "int64", "float16", "float64"):
                yield f"{dtype} {kind} {LONG}", pa.array(values[: 21 * ROWS], mask=np.tile(gaps, 21))
            yield (
                f"{dtype} {kind} ragged",
                pa.ListArray.from_arrays(offsets, values, mask=pa.array(np.arange(ROWS) == 3)),
            )
            if kind != "phrases" and dtype in ("uint8", "float16", "float32"):
                yield f"{dtype} {kind} tensor", nest_values(pa.array(values), (20, 20))
    ramp = pa.array(np.cumsum(random.integers(9, size=ROWS)), mask=gaps)
    for kind in (pa.date32(), pa.time32("ms")):
        yield str(kind), ramp.cast(pa.int32()).cast(kind)
    for kind in ("timestamp[ms]", "timestamp[us]", "timestamp[ns]", "time64[us]", "duration[us]"):
        yield kind, ramp.cast(kind)
    yield "zoned", ramp.cast(pa.timestamp("us", "UTC"))
    words = [f"é{number}" for number in random.integers(10**6, size=ROWS)]
    yield "bool", pa.array(random.random(ROWS) < 0.5, mask=gaps)
    yield "bool ragged", pa.ListArray.from_arrays(offsets, random.random(ROWS * LIST_VALUES) < 0.5)
    yield "text", pa.array(words, mask=gaps)
    yield "text few", pa.array(words[:10] * (ROWS // 10))
    yield "text sorted", pa.array(sorted(f"a long shared prefix {word}" for word in words))
    yield "bytes", pa.array([random.bytes(size) for size in random.integers(300, size=ROWS)], mask=gaps)
    yield "bytes fixed", pa.array([random.bytes(3) for _ in range(ROWS)], pa.binary(3))
    yield "decimal", pa.array([Decimal(number) / 4 for number in range(ROWS)], pa.decimal128(12, 2))
    yield "decimal wide", pa.array([Decimal(number) for number in range(ROWS)], pa.decimal256(50, 0))
    yield "null", pa.nulls(ROWS)
    yield "texts", pa.array([[word * 100, None] for word in words], mask=gaps)
    yield "struct", pa.StructArray.from_arrays([ramp, pa.array(words)], ["n", "word"])
    yield "map", pa.array([[(word, 1)] for word in words], pa.map_(pa.string(), pa.int32()))


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    """By compatibility and name, each column with the shard that holds it."""
    found = {"standard": {}, "portable": {}}
    for name, column in columns():
        for compatibility, by_name in found.items():
            folder = tmp_path_factory.mktemp("shard")
            effort = "balanced" if name.endswith(LONG) else "fast"
            shardmill.push({"x": column}, folder, effort=effort, compatibility=compatibility)
            by_name[name] = (column, str(next(folder.rglob("*.parquet"))))
    return found


def readable(reader, by_name):
    return {name: pair for name, pair in by_name.items() if not any(word in name for word in UNSUPPORTED[reader])}


def assert_equal(found, expected):
    wrong = [
        name
        for name, (column, _) in expected.items()
        if not found[name].combine_chunks().cast(column.type).equals(column)
    ]
    assert wrong == []


def test_the_shards_use_every_encoding(shards):
    used = {
        encoding
        for _, shard in shards["standard"].values()
        for encoding in pq.read_metadata(shard).row_group(0).column(0).encodings
    }
    assert used == {
        "PLAIN",
        "RLE",
        "RLE_DICTIONARY",
        "BYTE_STREAM_SPLIT",
        "DELTA_BINARY_PACKED",
        "DELTA_BYTE_ARRAY",
        "DELTA_LENGTH_BYTE_ARRAY",
    }


@pytest.mark.parametrize("compatibility", ["standard", "portable"])
@pytest.mark.parametrize("reader", ["pyarrow 15", "DuckDB 1.4"])
def test_old_readers(shards, tmp_path, reader, compatibility):
    expected = readable(reader, shards[compatibility])
    command = [ROOT / ".venv" / "old-readers" / "bin" / "python", "-c", OLD_READERS, reader, tmp_path]
    subprocess.run(
        command, input=json.dumps({name: shard for name, (_, shard) in expected.items()}), text=True, check=True
    )
    assert_equal({name: pa.ipc.open_file(tmp_path / f"{name}.arrow").read_all()["x"] for name in expected}, expected)


def test_spark(shards, tmp_path):
    expected = readable("Spark", shards["standard"])
    subprocess.run(
        [ROOT / ".venv" / "spark" / "bin" / "python", "-c", SPARK, tmp_path],
        input=json.dumps({name: shard for name, (_, shard) in expected.items()}),
        env={**os.environ, "SPARK_LOCAL_IP": "127.0.0.1"},
        cwd=tmp_path,
        text=True,
        check=True,
    )
    assert_equal({name: pa.ipc.open_file(tmp_path / f"{name}.arrow").read_all()["x"] for name in expected}, expected)


@pytest.mark.parametrize("compatibility", ["standard", "portable"])
def test_datafusion(shards, compatibility):
    from datafusion import SessionContext

    expected = readable("DataFusion", shards[compatibility])
    context = SessionContext()
    assert_equal(
        {name: context.read_parquet(shard).to_arrow_table()["x"] for name, (_, shard) in expected.items()}, expected
    )


def test_fastparquet_reads_portable_shards(shards):
    import fastparquet

    expected = readable("fastparquet", shards["portable"])
    found = {}
    for name, (_, shard) in expected.items():
        with Path(shard).open("rb") as file:
            series = fastparquet.ParquetFile(file).to_pandas()["x"]
        found[name] = pa.chunked_array([pa.array(series, from_pandas=True)])
    assert_equal(found, expected)
