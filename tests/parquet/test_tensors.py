"""Large lists of numbers bypass pyarrow's nested writer and reader, and come out as the same standard Parquet."""

import math

import duckdb
import ml_dtypes
import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zstandard
from hypothesis import given, settings
from hypothesis import strategies as st

import shardmill
from shardmill import ShardmillError
from shardmill.arrow.values import nest_values
from shardmill.parquet.decoding import column_span
from shardmill.parquet.lists.list_columns import ListColumn
from shardmill.parquet.lists.tensors import dense_levels
from shardmill.parquet.wire import thrift
from shardmill.parquet.wire.bit_packing import split_levels, with_lengths
from shardmill.parquet.wire.flat_pages import NotFlatError, PageContent, bare_pages
from shardmill.parquet.wire.splice import Page, read_footer, split_pages, view
from shardmill.parquet.wire.structs import OffsetIndex, PageHeader
from tests.support.id_tables import small_cuts
from tests.support.marks import needs_null_tensors
from tests.support.places import Folder, load_dataset
from tests.support.random_tables import bits

VALUES = 2_400_000  # two whole pages and part of a third
ENCODINGS = {0: "PLAIN", 5: "DELTA_BINARY_PACKED", 8: "RLE_DICTIONARY", 9: "BYTE_STREAM_SPLIT"}
KINDS = {
    "noise": lambda random: random.standard_normal(VALUES),
    "few": lambda random: random.random(50)[random.integers(50, size=VALUES)] * 100,
    "ramp": lambda random: np.cumsum(random.integers(1, 9, VALUES)),
    "coin": lambda random: random.integers(2, size=VALUES),
    # A sample sees few enough values for a dictionary, but the whole has too many.
    "burst": lambda random: np.where(
        np.arange(VALUES) % 342_000 // 20_000 % 17 == 0, KINDS["few"](random), random.random(VALUES)
    ),
}


def tensor(kind, dtype, shape):
    rows = VALUES // math.prod(shape)
    return KINDS[kind](np.random.default_rng(0)).astype(dtype)[: rows * math.prod(shape)].reshape(rows, *shape)


def leaves(column):
    array = column.combine_chunks()
    while pa.types.is_nested(array.type):
        array = array.flatten()
    return array.to_numpy(zero_copy_only=False)


@pytest.mark.parametrize(
    ("kind", "dtype", "shape", "encodings"),
    [
        ("noise", "f4", (125, 64), {"BYTE_STREAM_SPLIT"}),
        ("noise", "f8", (1_100_000,), {"BYTE_STREAM_SPLIT"}),
        ("noise", "f2", (7, 1), {"RLE_DICTIONARY"}),
        ("few", "f4", (33, 33, 3), {"RLE_DICTIONARY"}),
        ("few", "u1", (2, 3, 5, 7, 11), {"RLE_DICTIONARY"}),
        ("ramp", "u8", (768,), {"DELTA_BINARY_PACKED"}),
        ("coin", "?", (9, 13), {"PLAIN"}),
        ("burst", "f4", (10, 30), {"PLAIN"}),
    ],
)
def test_every_reader_gets_the_values_back(folder, kind, dtype, shape, encodings):
    values = tensor(kind, dtype, shape)
    rows = len(values)
    shardmill.push({"id": np.arange(rows), "x": values, "tags": [["a"]] * rows}, folder.location)
    (file,) = folder.root.rglob("*.parquet")

    table = pq.ParquetFile(file, page_checksum_verification=True).read()
    assert table["id"].to_pylist() == list(range(rows)) and table["tags"].to_pylist() == [["a"]] * rows
    by_duckdb = duckdb.read_parquet(str(file), hive_partitioning=False).to_arrow_table()
    for found in (table, by_duckdb, pl.read_parquet(file).to_arrow()):
        assert len(found) == rows and np.array_equal(leaves(found["x"]), values.ravel())
    for columns in (None, ["x"]):
        found = next(shardmill.load(folder.location).batches(rows, columns=columns))["x"]
        assert found.dtype == values.dtype and np.array_equal(found, values)

    chunk = pq.read_metadata(file).row_group(0).column(1)
    start, length = column_span(chunk)
    pages = view(pa.py_buffer(file.read_bytes()[start:][:length]))
    assert {ENCODINGS[page.encoding] for page in split_pages(pages) if not page.is_dictionary} == encodings
    column = ListColumn.of(table.field("x"), rows, values.size)
    assert pa.chunked_array(column.decode(split_pages(pages))).equals(table["x"])


def test_datasets_reads_two_tensor_columns_and_the_page_index_is_true(folder):
    data = {"a": tensor("noise", "f4", (125, 64)), "b": tensor("few", "i2", (80, 100))}
    shardmill.push(data, folder.location)
    loaded = load_dataset(folder, split="train").with_format("numpy")[:]
    assert all(np.array_equal(loaded[name], values) for name, values in data.items())

    (file,) = folder.shards().values()
    for chunk in read_footer(file).row_groups[0].columns:
        row = 0
        index, _ = thrift.decode(OffsetIndex, file[chunk.offset_index_offset :][: chunk.offset_index_length])
        for location in index.page_locations:
            header, length = thrift.decode(PageHeader, file[location.offset :][:100])
            assert location.compressed_page_size == length + header.compressed_page_size
            assert location.first_row_index == row
            row += header.data_page_header.num_values // 8000
        assert row == 300


@pytest.mark.parametrize("shape", [(1, 70, 1000, 1000), (2, 2**24)])
def test_rows_of_tens_of_millions_of_values(folder, shape):
    values = np.resize(np.arange(251, dtype="u1"), shape)
    shardmill.push({"x": values}, folder.location, effort="fast")
    assert np.array_equal(next(shardmill.load(folder.location).batches(2))["x"], values)


@pytest.mark.parametrize("null", ["value", pytest.param("row", marks=needs_null_tensors)])
def test_one_null_among_dense_rows_stays_where_it_is(folder, null):
    values = tensor("noise", "f4", (1000,))
    hole = np.arange(values.size) == values.size - 5
    flat = pa.array(values.ravel(), mask=hole if null == "value" else None)
    mask = pa.array(hole.reshape(values.shape).any(axis=1)) if null == "row" else None
    table = pa.table({"x": pa.FixedSizeListArray.from_arrays(flat, 1000, mask=mask)})
    shardmill.push(table, folder.location)
    assert shardmill.load(folder.location).to_table().equals(table)


@pytest.mark.parametrize("position", [0, 1, 3, 100_000], ids=["field", "page type", "page size", "values"])
def test_damage_is_found_when_only_the_tensor_is_read(folder, position):
    values = tensor("noise", "f4", (125, 64))
    shardmill.push({"x": values, "other": tensor("few", "f4", (125, 64))}, folder.location)
    (path,) = folder.shards()
    folder.flip_byte(path, 4 + position)
    with pytest.raises(ShardmillError, match=f"{path} is damaged"):
        next(shardmill.load(folder.location).batches(len(values), columns=["x"]))


@settings(max_examples=60)
@given(st.lists(st.sampled_from([1, 2, 3, 7, 8, 9, 20]), min_size=1, max_size=4), st.integers(8, 40))
def test_the_levels_of_a_dense_page_are_those_of_pyarrows_nested_writer(shape, rows):
    tensors = nest_values(pa.array(np.zeros(rows * math.prod(shape), bool)), shape)
    (page,) = bare_pages(pa.table({"x": tensors}), use_dictionary=False)
    repetition, definition, _ = split_levels(page.body)
    assert dense_levels(tuple(shape), rows) == with_lengths(bytes(repetition), bytes(definition))


@pytest.mark.parametrize("shape", [(1,), (3,), (1, 2, 1)])
def test_a_last_page_of_very_few_values_opens_everywhere(folder, shape):
    values = np.arange(64 // math.prod(shape) * math.prod(shape) + math.prod(shape), dtype="i4").reshape(-1, *shape)
    with small_cuts():
        shardmill.push({"x": values}, folder.location)
    (file,) = folder.root.rglob("*.parquet")
    assert pq.ParquetFile(file).read()["x"].to_pylist() == pl.read_parquet(file)["x"].to_list() == values.tolist()
    assert (
        np.array([row for (row,) in duckdb.read_parquet(str(file)).select("x").fetchall()]).tolist() == values.tolist()
    )


@pytest.mark.parametrize("stated", [0, 799, 801, 100_000])
def test_a_page_of_another_size_than_its_header_states_is_not_decoded(stated):
    content = bytes(range(200)) * 4
    compressed = zstandard.compress(content)
    assert PageContent(Page.of_data(200, 0, len(content), compressed)).data == content
    with pytest.raises(NotFlatError, match="size"):
        PageContent(Page.of_data(200, 0, stated, compressed))
    with pytest.raises(NotFlatError):
        PageContent(Page.of_data(200, 0, len(content), compressed[:-9]))


def test_changing_a_ragged_row_changes_no_other_row_and_no_later_reading(folder):
    rows = [list(range(row, row + 20 + row % 7)) for row in range(60)]
    with small_cuts():
        shardmill.push({"ids": pa.array(rows, pa.list_(pa.int32()))}, folder.location)
        dataset = shardmill.load(folder.location)
        for _ in range(2):
            found = []
            for row in [*(row for batch in dataset.batches(8) for row in batch["ids"]), dataset[5]["ids"]]:
                found.append(row.tolist())
                row[:] = -1
            assert found == [*rows, rows[5]]


@settings(max_examples=40)
@given(
    dtype=st.sampled_from(["?", "i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "f2", "f4", "f8"]),
    distinct=st.sampled_from([1, 2, 7, 200, 600, 5000]),
    item_shape=st.sampled_from([(), (), (3,), (2, 1, 3)]),
    lengths=st.lists(st.sampled_from([None, 0, 0, 1, 9, 130, 2500]), max_size=12),
    seed=st.integers(0, 99),
)
def test_ragged_rows_come_back_from_flat_pages(tmp_path_factory, dtype, distinct, item_shape, lengths, seed):
    random = np.random.default_rng(seed)
    lengths = [*lengths[:6], 1500, *lengths[6:]]
    offsets = np.cumsum([0, *(length or 0 for length in lengths)], dtype=np.int32)
    pool = (
        np.frombuffer(random.bytes(8 * distinct), "u1") % 2 == 0
        if dtype == "?"
        else np.frombuffer(random.bytes(8 * distinct), dtype)
    )
    items = nest_values(pa.array(pool[random.integers(distinct, size=offsets[-1] * math.prod(item_shape))]), item_shape)
    table = pa.table({"x": pa.ListArray.from_arrays(offsets, items, mask=pa.array([n is None for n in lengths]))})
    folder = Folder(tmp_path_factory.mktemp("ragged"))
    with pytest.MonkeyPatch.context() as patch:
        for module in ("ragged", "list_columns"):
            patch.setattr(f"shardmill.parquet.lists.{module}.PAGE_VALUES", 1001)
        shardmill.push(table, folder.location)
        assert bits(shardmill.load(folder.location).to_table()) == bits(table)

        (file,) = folder.root.rglob("*.parquet")
        chunk = pq.read_metadata(file).row_group(0).column(0)
        start, length = column_span(chunk)
        column = ListColumn.of(table.field("x"), len(table), chunk.num_values)
        flat_decoded = column.decode(split_pages(memoryview(file.read_bytes()[start:][:length])))
        assert bits(pa.table({"x": pa.chunked_array(flat_decoded)})) == bits(table)
    assert bits(pq.ParquetFile(file, page_checksum_verification=True).read()) == bits(table)


def test_token_ids_are_small_and_open_everywhere_with_a_true_page_index(folder):
    random = np.random.default_rng(0)
    phrases = random.integers(20_000, size=(3000, 9), dtype="i4")
    rows = [phrases[random.integers(3000, size=count)].ravel() for count in random.integers(0, 300, 2000)]
    outcome = shardmill.push({"ids": [*rows, None]}, folder.location)
    expected = [*(row.tolist() for row in rows), None]
    (file,) = folder.root.rglob("*.parquet")
    assert pl.read_parquet(file)["ids"].to_list() == load_dataset(folder, split="train")["ids"][:] == expected
    assert [row for (row,) in duckdb.execute(f"select ids from '{file}'").fetchall()] == expected

    pq.write_table(
        pa.table({"ids": [*rows, None]}), peer := pa.MockOutputStream(), compression="zstd", compression_level=9
    )
    assert outcome.stored_bytes < 0.7 * peer.size()  # since indices of whole bytes let zstd find the phrases

    data = file.read_bytes()
    (chunk,) = read_footer(data).row_groups[0].columns
    index, _ = thrift.decode(OffsetIndex, data[chunk.offset_index_offset :][: chunk.offset_index_length])
    levels_before = np.cumsum([0, *(max(1, len(row)) for row in rows)])
    counts = [next(split_pages(data[page.offset :])).num_values for page in index.page_locations]
    assert len(counts) > 1
    assert [levels_before[page.first_row_index] for page in index.page_locations] == [0, *np.cumsum(counts[:-1])]


def test_a_fault_in_encoding_flat_pages_stops_the_push(folder, monkeypatch):
    monkeypatch.setattr("shardmill.parquet.lists.flat_encoding._plain", lambda values: values[::-1].copy().view("u1"))
    with pytest.raises(ShardmillError, match='column "x" does not decode to what was encoded'):
        shardmill.push({"x": tensor("few", "f4", (100,))}, folder.location)
    assert not folder.shards()


@pytest.mark.skipif(pa.cpp_version_info.major >= 26, reason="only pyarrow 25 has the fault")
def test_with_pyarrow_25_a_null_tensor_is_refused_with_the_way_out(folder):
    with pytest.raises(shardmill.ShardmillError, match="Upgrade pyarrow to 26"):
        shardmill.push({"x": pa.array([[1, 2], None], pa.list_(pa.int8(), 2))}, folder.location)
    assert folder.head() is None


@pytest.mark.parametrize(("dtype", "scale"), [("f2", 1), ("f4", 100), ("i2", 2000), ("i8", 300), ("bfloat16", 1)])
def test_a_dictionary_in_its_best_order_comes_within_three_percent_of_the_entropy(folder, dtype, scale):
    drawn = np.random.default_rng(0).normal(size=(8000, 500)) * scale
    values = (drawn if scale == 1 else np.rint(drawn)).astype(getattr(ml_dtypes, dtype, dtype))
    shardmill.push({"x": values}, folder.location, effort="fast")
    _, counts = np.unique(values.view(f"u{values.itemsize}"), return_counts=True)
    (file,) = folder.root.rglob("*.parquet")
    assert file.stat().st_size < 1.03 * -(counts * np.log2(counts / values.size)).sum() / 8

    tables = [shardmill.load(folder.location).to_table(), pq.read_table(file), pl.read_parquet(file).to_arrow()]
    for found in [*tables, duckdb.read_parquet(str(file)).to_arrow_table()]:
        assert np.array_equal(leaves(found["x"]), values.ravel().astype("f8"))
