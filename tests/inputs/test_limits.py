"""Past a limit comes one quick refusal; below it, a large row or a wide table takes memory and time in proportion."""

import gzip
import io
import json
import subprocess
import sys

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

import shardmill
from tests.support.places import parquet_bytes

CAPPED = """
import resource, sys
resource.setrlimit(resource.RLIMIT_DATA, (4 * 10**9, 4 * 10**9))
"""
PEAK = """
print(next(int(line.split()[1]) * 1024 for line in open("/proc/self/status") if line.startswith("VmHWM")))
"""
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="memory is capped and measured as Linux does it")


def _run_capped(code, *arguments):
    command = [sys.executable, "-c", CAPPED + code, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=120)


@pytest.fixture
def refusal(cli, tmp_path, folder):
    def refusal(name, data):
        (tmp_path / name).write_bytes(data)
        error = cli.error("push", tmp_path / name, "--to", folder.location)
        assert name in error and folder.files() == {}
        return error

    return refusal


@pytest.fixture
def small_rows(monkeypatch):
    """Lower the limit on a row to 1 MB, so that each format can be tried cheaply."""
    for module in ("inputs.formats.base", "inputs.formats.lines", "parquet.writing.cutting"):
        monkeypatch.setattr(f"shardmill.{module}.MAX_ROW_BYTES", 1_000_000)


def _arrow_bytes(table):
    with pa.ipc.new_stream(sink := io.BytesIO(), table.schema) as writer:
        writer.write(table)
    return sink.getvalue()


@pytest.mark.parametrize(("name", "wrapper"), [("a.json", "[%s]"), ("a.jsonl", "%s")])
@pytest.mark.parametrize("depth", [40, 100_000])
def test_json_that_nests_too_deep_is_refused(refusal, name, wrapper, depth):
    assert "nests more than 32 deep" in refusal(name, (wrapper % ('{"a":' * depth + "1" + "}" * depth)).encode())


@pytest.mark.parametrize(("extension", "depth"), [("parquet", 40), ("parquet", 70), ("arrow", 40)])
def test_a_typed_file_that_nests_too_deep_is_refused(refusal, extension, depth):
    kind = pa.int8()
    for _ in range(depth):
        kind = pa.list_(kind)
    table = pa.table({"v": pa.nulls(1, kind)})
    pq.write_table(table, parquet := io.BytesIO(), store_schema=False)
    data = parquet.getvalue() if extension == "parquet" else _arrow_bytes(table)
    assert "nests more than 32 deep" in refusal(f"a.{extension}", data)


@on_linux
@pytest.mark.slow
def test_a_line_of_gigabytes_in_a_small_file_is_refused_within_the_memory_cap(tmp_path, folder):
    path = tmp_path / "a.txt.gz"
    path.write_bytes(gzip.compress(b"a" * 10**7) * 500)
    result = _run_capped(
        "import runpy; runpy.run_module('shardmill', run_name='__main__')", "push", path, "--to", folder.location
    )
    assert result.returncode == 1 and "a.txt.gz: a line is longer than the limit of 1 GB" in result.stderr
    assert "Traceback" not in result.stderr


LONG = "a" * 1_100_000


@pytest.mark.parametrize(
    ("name", "make"),
    [
        ("line.csv", lambda: f"t\n{LONG}\n".encode()),
        ("lines.csv", lambda: ('t\n"' + "a b\n" * 300_000 + '"\n').encode()),
        ("a.jsonl", lambda: json.dumps({"t": LONG}).encode()),
        ("a.json", lambda: json.dumps([{"t": LONG}]).encode()),
        ("a.parquet", lambda: parquet_bytes({"t": [LONG]})),
        ("among_short_rows.parquet", lambda: parquet_bytes({"t": ["", "", LONG]})),
        ("a.arrow", lambda: _arrow_bytes(pa.table({"t": [LONG]}))),
    ],
)
def test_a_row_past_the_limit_is_refused_in_every_format(refusal, small_rows, name, make):
    assert "than the limit of" in refusal(f"{name}.gz", gzip.compress(make()))


def test_an_array_is_refused_by_its_header(refusal):
    header = {"descr": "|u1", "fortran_order": False, "shape": (1, 10**9 + 1)}
    np.lib.format.write_array_header_1_0(sink := io.BytesIO(), header)
    assert "limit of 1 GB" in refusal("a.npy", sink.getvalue())


def test_a_row_in_memory_past_the_limit_is_refused(small_rows, folder):
    with pytest.raises(shardmill.ShardmillError, match='most in column "t", and the limit is'):
        shardmill.push({"n": [1], "t": [LONG]}, folder.location)


def test_a_json_array_may_be_on_one_line_longer_than_the_limit(cli, small_rows, tmp_path, folder):
    (tmp_path / "a.json").write_text(json.dumps([{"t": "a" * 300_000}] * 10))
    cli.json("push", tmp_path / "a.json", "--to", folder.location)
    assert shardmill.load(folder.location).num_rows == 10


NAMES = [f"c{number}" for number in range(100_000)]


@pytest.mark.parametrize(
    ("name", "make"),
    [
        ("header.csv", lambda: f"{','.join(NAMES)}\n{'1,' * 99_999}1\n".encode()),
        ("titled.csv", lambda: f"Title\n\n{';'.join(NAMES)}\n".encode()),
        ("row.csv", lambda: f"a,b\n1,2\n{'1,' * 99_999}1\n".encode()),
        ("a.jsonl", lambda: json.dumps(dict.fromkeys(NAMES, 1)).encode()),
        ("a.arrow", lambda: _arrow_bytes(pa.table([pa.nulls(1)] * len(NAMES), NAMES))),
    ],
)
def test_too_many_columns_are_refused(refusal, name, make):
    assert "100,000 columns, and the limit is 50,000" in refusal(name, make())


def test_delimiters_between_quotes_are_not_columns(cli, tmp_path, folder):
    (tmp_path / "a.csv").write_text(f'n,t\n1,"{"a," * 60_000}"\n')
    cli.json("push", tmp_path / "a.csv", "--to", folder.location)
    assert shardmill.load(folder.location).to_table().to_pydict() == {"n": [1], "t": ["a," * 60_000]}


def test_a_wide_table_is_read_with_a_filter(tmp_path):
    """`make bench PARTS=wide` shows that the time grows only in proportion."""
    table = pa.table([pa.array([number, -1]) for number in range(5000)], NAMES[:5000])
    pq.write_table(table, tmp_path / "wide.parquet")
    assert shardmill.load(tmp_path / "wide.parquet").to_table(filter=pc.field("c7") == 7) == table[:1]


@on_linux
@pytest.mark.parametrize("row", ["values.tobytes()", "values.reshape(10_000, 20_000)"])
@pytest.mark.slow
def test_a_row_of_200_megabytes_is_stored_in_little_memory(folder, row):
    code = f"""
import numpy as np, shardmill
values = np.random.default_rng(0).integers(0, 256, 200_000_000, np.uint8)
values = {row}
shardmill.push({{"v": [values]}}, sys.argv[1], effort="fast")
"""
    result = _run_capped(code + PEAK, folder.location)
    assert result.returncode == 0, result.stderr
    assert int(result.stdout) < 1.5e9 and shardmill.load(folder.location).num_rows == 1


@pytest.mark.parametrize(
    ("dtype", "shape", "ragged"),
    [("uint8", (2500,), False), ("float32", (7, 3, 5, 31), False), ("bool", (900, 3), False), ("int16", (2500,), True)],
)
def test_rows_that_are_spread_over_pages_are_ordinary_parquet(folder, monkeypatch, dtype, shape, ragged):
    monkeypatch.setattr("shardmill.parquet.lists.tensors._MAX_ROW_VALUES", 2000)
    for module in ("tensors", "list_columns"):
        monkeypatch.setattr(f"shardmill.parquet.lists.{module}.PAGE_VALUES", 1001)
    rows = np.random.default_rng(0).integers(0, 2, (3, *shape)).astype(dtype)
    if ragged:
        monkeypatch.setattr("shardmill.parquet.writing.cutting.GROUP_BYTES", 2000)
        monkeypatch.setattr("shardmill.parquet.writing.cutting.GROUP_BYTES", 2000)
        rows = [rows[0, :5], rows[1], rows[2, :2100]]
    shardmill.push({"v": rows, "n": [1, 2, 3]}, folder.location)

    expected = [row.tolist() for row in rows]
    (path,) = folder.shards()
    metadata = pq.read_metadata(folder.root / path)
    assert not metadata.row_group(metadata.num_row_groups - 1).column(0).has_offset_index
    assert shardmill.load(folder.location).to_table()["v"].to_pylist() == folder.globbed("v") == expected
    assert [row for (row,) in duckdb.execute(f"select v from '{folder.root / path}'").fetchall()] == expected
    polars = pytest.importorskip("polars")
    assert polars.read_parquet(folder.root / path)["v"].to_list() == expected


@on_linux
@pytest.mark.slow
def test_millions_of_tiny_rows_in_one_batch_take_little_memory(folder):
    code = """
import os, numpy as np, pyarrow, shardmill
pyarrow.set_cpu_count(2)
os.environ["SHARDMILL_CORES"] = "2"
shardmill.push({"v": np.random.default_rng(0).integers(0, 256, 80_000_000, np.uint8)}, sys.argv[1], effort="fast")
"""
    result = _run_capped(code + PEAK, folder.location)
    assert result.returncode == 0, result.stderr
    assert int(result.stdout) < 0.7e9
    expected = np.random.default_rng(0).integers(0, 256, 80_000_000, np.uint8)
    assert np.array_equal(shardmill.load(folder.location).to_table()["v"], expected)
