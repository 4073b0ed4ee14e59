"""Reading row groups piece by piece: for the shuffle, and for `take`."""

from itertools import product

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shardmill
from shardmill import ShardmillError
from shardmill.parquet.wire.splice import read_footer
from tests.support.id_tables import checked_ids, id_table, small_cuts
from tests.support.marks import needs_null_tensors
from tests.support.places import Folder, parquet_bytes

ROWS = 600
RANDOM = np.random.default_rng(0)


def tensors(null_row=None):
    values = pa.array(RANDOM.standard_normal(ROWS * 8000, np.float32))
    return pa.FixedSizeListArray.from_arrays(values, 8000, mask=pa.array(np.arange(ROWS) == null_row))


def ragged():
    lengths = RANDOM.integers(0, 16_000, ROWS) * (np.arange(ROWS) % 50 != 1)
    offsets = np.concatenate([[0], np.cumsum(lengths)]).astype("i4")
    values = RANDOM.integers(0, 999, offsets[-1], "i4")
    return pa.ListArray.from_arrays(offsets, values, mask=pa.array(np.arange(ROWS) == 51))


def blobs():
    return [None if row == 7 else RANDOM.bytes(30_000) for row in range(ROWS)]


COLUMNS = {
    "tensors": tensors,
    "tensors with a null": lambda: tensors(null_row=300),
    "ragged": ragged,
    "bytes": lambda: pa.array(blobs()),
    "media": lambda: pa.array([blob and {"bytes": blob, "path": f"{row}.jpg"} for row, blob in enumerate(blobs())]),
}


def plain(values):
    return [value.tolist() if isinstance(value, np.ndarray) else value for value in values]


@pytest.mark.parametrize(
    "kind", [pytest.param(kind, marks=needs_null_tensors if kind == "tensors with a null" else ()) for kind in COLUMNS]
)
def test_a_shuffle_and_take_give_the_stored_values_and_fetch_only_their_pages(gcs, kind):
    shardmill.push({"id": np.arange(ROWS), "x": COLUMNS[kind]()}, gcs.location, effort="fast")
    size = sum(map(len, gcs.shards().values()))
    dataset = shardmill.load(gcs.location, cache_size=0)
    (stored,) = dataset.batches(ROWS)

    gcs.server.requests.clear()
    for rank in range(2):
        for batch in dataset.batches(100, True, rank=rank, world_size=2, shuffle_bytes="5MB"):
            assert plain(batch["x"][:9]) == plain(stored["x"][batch["id"][:9]])
    assert gcs.traffic() < 1.45 * size  # the two ranks share one of its few pieces

    gcs.server.requests.clear()
    taken = dataset.take([51, 7, 1, 51])
    assert plain(taken["x"]) == plain(stored["x"][[51, 7, 1, 51]]) and gcs.traffic() < 0.35 * size
    assert plain(dataset.take([300, -1])["x"]) == plain(stored["x"][[300, -1]])


@pytest.mark.parametrize("kind", ["tensors", "ragged", "bytes"])
@pytest.mark.slow
def test_no_wrong_bit_in_a_page_or_its_index_gives_wrong_values(folder, kind):
    shardmill.push({"x": COLUMNS[kind]()}, folder.location, effort="fast")
    ((path, data),) = folder.shards().items()
    rows = list(range(shardmill.load(folder.location)._index.all_groups()[0].pieces[0].stop))
    expected = shardmill.load(folder.location).take(rows)["x"]
    chunk = read_footer(data).row_groups[0].columns[0]
    header = range(chunk.meta_data.data_page_offset, chunk.meta_data.data_page_offset + 32)
    index = range(chunk.offset_index_offset, chunk.offset_index_offset + 24)
    refusals = 0
    with (folder.root / path).open("r+b", buffering=0) as file:
        for number, position in enumerate([*header, *index, 100_000]):
            file.seek(position)
            file.write(bytes([data[position] ^ (2, 16)[number % 2]]))
            try:
                found = shardmill.load(folder.location).take(rows)["x"]
                assert len(found) == len(rows) and all(map(np.array_equal, found, expected))
            except ShardmillError as error:
                assert "is damaged" in str(error) and position not in index
                refusals += 1
            file.seek(position)
            file.write(data[position : position + 1])
    assert refusals > 20


@pytest.mark.slow
@pytest.mark.parametrize("column", ["flags", "rank_2", "ragged", "text"])
def test_every_wrong_bit_in_a_page_header_is_named_or_harmless(folder, column):
    with small_cuts():
        shardmill.push(id_table([column], range(90)), folder.location, effort="fast")
        ((path, data),) = folder.shards().items()
        pages = read_footer(data).row_groups[0].columns[1].meta_data
        starts = {pages.dictionary_page_offset or pages.data_page_offset, pages.data_page_offset}
        dataset, refusals = shardmill.load(folder.location, memory_size=0), 0
        assert len(dataset._index.all_groups()[0].pieces) > 1
        for position, bit in product([start + offset for start in starts for offset in range(24)], range(8)):
            damaged = bytearray(data)
            damaged[position] ^= 1 << bit
            (folder.root / path).write_bytes(damaged)
            try:
                assert checked_ids(dataset.take([0, 1]), [column]) == [0, 1]
            except ShardmillError as error:
                assert f"{path} is damaged" in str(error)
                refusals += 1
    assert refusals > 100


@pytest.fixture(scope="module")
def classes(tmp_path_factory):
    """Twelve partitions of one class each, in one row group of four pages."""
    folder = Folder(tmp_path_factory.mktemp("classes"))
    for label in range(12):
        x = RANDOM.integers(0, 256, (512, 8192), np.uint8)
        shardmill.push({"x": x, "label": [label] * 512}, folder.location, f"{label:02d}", effort="fast")
    return folder


def mean_classes(batches):
    return np.mean([len(set(batch["label"].tolist())) for batch in batches])


def test_a_batch_mixes_as_many_pieces_as_its_memory_holds(classes):
    dataset = shardmill.load(classes.location)
    assert mean_classes(dataset.batches(128, True, shuffle_bytes="17MB", columns=["label"])) > 9  # four groups' worth
    assert mean_classes(dataset.batches(128, True, columns=["label"])) == 12


def test_a_dataset_that_fits_is_shuffled_fully_for_every_loader_worker(classes):
    torch = pytest.importorskip("torch")
    dataset = shardmill.load(classes.location).to_torch(256, True, columns=["label"])
    assert mean_classes(torch.utils.data.DataLoader(dataset, batch_size=None, num_workers=2)) == 12


def test_take_reads_plain_parquet_and_refuses_what_is_no_row_number(folder):
    folder.put("a.parquet", parquet_bytes({"n": [0, None, 2, 3], "s": list("abcd")}, row_group_size=3))
    dataset = shardmill.load(folder.location)
    taken = dataset.take(np.array([3, 1, 3], np.uint8))
    assert {name: values.tolist() for name, values in taken.items()} == {"n": [3, None, 3], "s": list("dbd")}
    assert {name: len(values) for name, values in dataset.take([], ["s"]).items()} == {"s": 0}
    for indices, message in [
        ([4], "no row 4: the dataset has 4"),
        ([-5], "no row -5"),
        ([True], "row numbers"),
        (1, "list"),
    ]:
        with pytest.raises(ShardmillError, match=message):
            dataset.take(indices)


def test_a_column_with_a_dot_in_its_name_is_not_taken_for_a_field(folder):
    table = pa.table({"box": [{"w": 1, "h": 2}], "box.w": ["wide"]})
    shardmill.push(table, folder.location)
    pq.write_table(table, other := folder.root.with_suffix(".parquet"))
    for dataset in map(shardmill.load, (folder.location, other)):
        assert dataset.to_table(["box.w"]).to_pylist() == [{"box.w": "wide"}]
        assert dataset.to_table().equals(table) and dataset.take([0], ["box.w"])["box.w"].tolist() == ["wide"]
