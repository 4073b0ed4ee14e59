"""Each tool's way to store a table of one column, and to read it back as shuffled batches of numpy arrays or bytes."""

import os
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from shardmill.reader.buffer import to_numpy

os.environ["AWS_EC2_METADATA_DISABLED"] = "true"  # litdata and Lance would look for credentials

BATCH = 256
Epoch = Callable[[], Iterator[Sequence[Any]]]


def store(table: pa.Table, folder: Path) -> None:
    """Write the table in every tool's own format, with its defaults."""
    import datasets
    import lance
    from litdata.streaming.cache import Cache

    import shardmill

    shardmill.push(table, folder / "shardmill")
    lance.write_dataset(table, folder / "Lance")
    datasets.Dataset(table).save_to_disk(folder / "datasets")
    (folder / "litdata").mkdir()
    cache = Cache(str(folder / "litdata"), chunk_bytes="64MB")
    rows = (row for batch in table.to_batches(BATCH) for row in to_numpy(batch[0])[0])
    for number, row in enumerate(rows):
        cache[number] = row
    cache.done()
    cache.merge()


def from_shardmill(folder: Path) -> Epoch:
    import shardmill

    dataset = shardmill.load(folder / "shardmill")
    return lambda: (batch["x"] for batch in dataset.batches(BATCH, shuffle=True))


def from_litdata(folder: Path) -> Epoch:
    from litdata import StreamingDataset

    is_dense = pa.types.is_fixed_size_list(_column_type(folder))
    dataset = StreamingDataset(str(folder / "litdata"), shuffle=True)

    def epoch() -> Iterator[Sequence[Any]]:
        rows = (row for row in dataset)
        while batch := list(islice(rows, BATCH)):
            yield np.stack(batch) if is_dense else batch  # type: ignore[misc]

    return epoch


def from_lance(folder: Path) -> Epoch:
    import lance

    dataset = lance.dataset(folder / "Lance")
    return lambda: (_converted(dataset.take(rows)) for rows in _shuffled(dataset.count_rows()))


def from_datasets(folder: Path) -> Epoch:
    """From its uncompressed, memory-mapped files."""
    import datasets

    dataset = datasets.load_from_disk(folder / "datasets").with_format("numpy")
    return lambda: (batch["x"] for batch in dataset.shuffle(seed=0, keep_in_memory=True).iter(BATCH))


def from_mapped_arrow(folder: Path) -> Epoch:
    """The ceiling: the same files in Arrow format, so that nothing is decoded, with shardmill's conversion."""
    import datasets

    dataset = datasets.load_from_disk(folder / "datasets").with_format("arrow")
    return lambda: map(_converted, dataset.shuffle(seed=0, keep_in_memory=True).iter(BATCH))


def _shuffled(count: int) -> list[Any]:
    return np.split(np.random.default_rng(0).permutation(count), range(BATCH, count, BATCH))


def _converted(table: pa.Table) -> Any:
    return to_numpy(table["x"].combine_chunks())[0]


def _column_type(folder: Path) -> pa.DataType:
    import shardmill

    return shardmill.load(folder / "shardmill").schema.field("x").type


READERS: dict[str, Callable[[Path], Epoch]] = {
    "shardmill": from_shardmill,
    "litdata": from_litdata,
    "Lance": from_lance,
    "datasets": from_datasets,
    "Mapped Arrow": from_mapped_arrow,
}
