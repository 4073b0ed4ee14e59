"""Large flat columns of numbers get pages of shardmill's own, which every reader reads and filters rightly."""

import duckdb
import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyarrow.compute import field

import shardmill
from shardmill.arrow.digests import same_bits
from tests.support.id_tables import small_cuts

ROWS = 60_000
BELL = np.random.default_rng(0).normal(0, 60, ROWS).round()
GAPS = (np.arange(ROWS) % 97 == 3) | (np.arange(ROWS) > ROWS - 5000) | (np.arange(ROWS) < 300)
COLUMNS = {
    "int8": (BELL / 3).astype("i1"),
    "uint16": BELL.astype("i2").view("u2"),
    "int64": BELL.astype("i8"),
    "uint64": BELL.astype("i8").view("u8"),
    "ramp": np.cumsum(np.abs(BELL)).astype("u4"),
    "float16": BELL.astype("f2"),
    "float32": np.random.default_rng(0).normal(size=ROWS).astype("f4"),
    "infinite": np.where(BELL > 150, np.inf, BELL / 7),
    "nan": np.where(BELL > 150, np.nan, BELL / 7),
    "date": BELL.astype("i8").view("M8[D]"),
    "time": (BELL.astype("i8") * 3_600_000).view("M8[ms]"),
    "seconds": BELL.astype("i8").view("M8[s]"),
}


def published(folder, table, **options):
    shardmill.push(table, folder.location, **options)
    (file,) = folder.root.rglob("*.parquet")
    return file


@pytest.mark.parametrize("gaps", [None, GAPS], ids=["whole", "with nulls"])
def test_every_reader_gets_the_values_and_pyarrows_own_statistics(folder, tmp_path, gaps):
    table = pa.table({name: pa.array(values, mask=gaps) for name, values in COLUMNS.items()})
    with small_cuts(PAGE_VALUES=40_000, GROUP_BYTES=10**8, _STEP_BYTES=10**6, _STEP_VALUES=10**6):
        file = published(folder, table)
    own = shardmill.load(folder.location)
    by_duckdb = duckdb.read_parquet(str(file), hive_partitioning=False).to_arrow_table()
    for found in own.to_table(), pq.ParquetFile(file).read(), pl.read_parquet(file).to_arrow(), by_duckdb:
        for name, column in zip(table.column_names, table.columns, strict=True):
            assert same_bits(found[name].combine_chunks().cast(column.type), column.chunk(0)), name
    assert own.take([59_999, 20_500, 7])["ramp"].tolist() == table["ramp"].take([59_999, 20_500, 7]).to_pylist()

    pq.write_table(table, plain := tmp_path / "plain.parquet")
    ours, theirs = (pq.read_metadata(one).row_group(0) for one in (file, plain))
    for number, name in enumerate(COLUMNS):
        assert ours.column(number).statistics == (None if name == "nan" else theirs.column(number).statistics), name
    for wanted in field("uint64") > pa.scalar(2**63, pa.uint64()), field("int64").is_null(), field("infinite") > 1e9:
        assert own.to_table(["ramp"], filter=wanted)["ramp"] == table.filter(wanted)["ramp"]


def test_they_are_smaller_than_pyarrow_makes_them(folder):
    table = pa.table({"delay": COLUMNS["int64"]})
    assert (
        published(folder, table).stat().st_size
        < 0.95 * published(folder.another(), table, effort="fast").stat().st_size
    )
