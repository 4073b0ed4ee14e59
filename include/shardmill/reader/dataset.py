"""`shardmill.load` and the dataset that it returns."""

import os
from collections.abc import Sequence
from numbers import Integral
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args

import pyarrow as pa

from shardmill.errors import SpecError
from shardmill.parquet.decoding import BATCH_BYTES
from shardmill.reader.batches import Batches
from shardmill.reader.cache import Cache, default_folder
from shardmill.reader.filters import Filter
from shardmill.reader.index import Index, View
from shardmill.reader.opening import open_index
from shardmill.reader.order import Order, Remainder
from shardmill.reader.scan import Scan
from shardmill.repo.versions import Reference
from shardmill.units import parse_size

if TYPE_CHECKING:
    import pandas as pd

    from shardmill.reader.torch import TorchDataset


def load(
    location: str | os.PathLike[str],
    split: str = "train",
    snapshot: Reference | None = None,
    *,
    config: str | None = None,
    schema: pa.Schema | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    cache_size: int | str = "10GB",
) -> "Dataset":
    """One split of a dataset as it is now, or as it once was. Later publishes do not change it.

    Args:
        location: A folder, `gs://bucket/prefix` or `hf://datasets/owner/name`, or a glob in any of them. It may be a
            shardmill dataset or plain Parquet files.
        split: The split to read.
        snapshot: An earlier snapshot of a shardmill dataset: its id, a tag, or a time.
        config: The config, of a plain dataset whose card names several.
        schema: The columns and types to read, in place of the stored ones.
        cache_dir: Where downloaded row groups are kept. Processes may share it.
        cache_size: The most that the cache may hold.
    """
    cache = Cache(Path(cache_dir or default_folder()), parse_size(cache_size))
    return Dataset(open_index(location, View(split, config, schema, cache), snapshot))


class Dataset:
    """One split of one snapshot, as `shardmill.load` returns it."""

    def __init__(self, index: Index) -> None:
        self._index = index

    def __repr__(self) -> str:
        return f"<shardmill dataset {self._index.location}, split {self._index.view.split}>"

    @property
    def snapshot(self) -> str:
        """The id of the snapshot. For plain Parquet it is a digest of the files' names and versions."""
        return self._index.snapshot

    @property
    def num_rows(self) -> int:
        return self._index.num_rows

    @property
    def schema(self) -> pa.Schema:
        return self._index.schema

    def scan(
        self,
        columns: Sequence[str] | None = None,
        filter: "pa.compute.Expression | None" = None,
        *,
        limit: int | None = None,
        batch_bytes: int | str = BATCH_BYTES,
        path_column: str | None = None,
        row_id_column: str | None = None,
    ) -> pa.RecordBatchReader:
        """The matching rows, in order. Only the partitions, row groups and columns that are needed are fetched."""
        index = self._index
        _check_counts(0, limit=limit or 0)
        added = [name for name in (path_column, row_id_column) if name]
        if len({*added, *index.full_schema.names}) < len(added) + len(index.full_schema):
            raise SpecError("`path_column` and `row_id_column` need names that no other column has.")
        matcher = None if filter is None else Filter(filter, index.full_schema)
        scan = Scan(index, index.select(columns), matcher, limit, parse_size(batch_bytes), path_column, row_id_column)
        return pa.RecordBatchReader.from_batches(scan.schema, scan.batches())

    def to_table(self, *args: Any, **options: Any) -> pa.Table:
        """`scan`, with the same arguments, into memory."""
        return self.scan(*args, **options).read_all()

    def to_pandas(self, *args: Any, **options: Any) -> "pd.DataFrame":
        """`scan`, with the same arguments, into a DataFrame. Integer columns with nulls stay integers."""
        import pandas as pd

        table = self.to_table(*args, **options)
        frame = table.to_pandas()
        for name, column in zip(table.column_names, table.columns, strict=True):
            if column.null_count and pa.types.is_integer(column.type):
                frame[name] = column.to_pandas(types_mapper=pd.ArrowDtype)
        return frame

    def batches(
        self,
        batch_size: int,
        shuffle: bool = False,
        seed: int = 0,
        rank: int = 0,
        world_size: int = 1,
        *,
        epoch: int = 0,
        columns: Sequence[str] | None = None,
        remainder: Remainder = "drop",
        drop_last: bool = False,
        prefetch: int = 4,
    ) -> Batches:
        """One epoch of this rank's share, as dicts of numpy arrays.

        Rows that do not divide among the ranks are left out (`drop`), made up by repeating a few (`repeat`), or make
        some shares one row longer (`uneven`). `prefetch` is the number of row groups read ahead, side by side.
        """
        order = _order(shuffle, seed, epoch, rank, world_size, remainder)
        return Batches(self._index, order, *_batching(batch_size, columns, drop_last, prefetch))

    def to_torch(
        self,
        batch_size: int,
        shuffle: bool = False,
        seed: int = 0,
        rank: int | None = None,
        world_size: int | None = None,
        *,
        columns: Sequence[str] | None = None,
        remainder: Remainder = "drop",
        drop_last: bool = False,
        prefetch: int = 4,
    ) -> "TorchDataset":
        """`batches` as an `IterableDataset` with `set_epoch`. The rank is by default that of `torch.distributed`."""
        try:
            from shardmill.reader.torch import TorchDataset, distributed_rank
        except ImportError:
            raise SpecError("`to_torch` needs PyTorch: install shardmill's `torch` extra.") from None
        own, size = distributed_rank()
        order = _order(
            shuffle, seed, 0, own if rank is None else rank, size if world_size is None else world_size, remainder
        )
        return TorchDataset(self._index, order, *_batching(batch_size, columns, drop_last, prefetch))


def _order(shuffle: bool, seed: int, epoch: int, rank: int, world_size: int, remainder: Remainder) -> Order:
    _check_counts(0, seed=seed, epoch=epoch, rank=rank)
    _check_counts(rank + 1, world_size=world_size)
    if remainder not in get_args(Remainder):
        raise SpecError(f"`remainder` is one of {', '.join(get_args(Remainder))}, found {remainder!r}.")
    return Order(bool(shuffle), int(seed), int(epoch), int(rank), int(world_size), remainder)


def _batching(
    batch_size: int, columns: Sequence[str] | None, drop_last: bool, prefetch: int
) -> tuple[int, Sequence[str] | None, bool, int]:
    _check_counts(1, batch_size=batch_size, prefetch=prefetch)
    if columns is not None and not len(columns):
        raise SpecError("batches need at least one column.")
    return int(batch_size), columns, drop_last, int(prefetch)


def _check_counts(least: int, **counts: object) -> None:
    for name, count in counts.items():
        if not isinstance(count, Integral) or int(count) < least:
            raise SpecError(f"`{name}` must be an integer of at least {least}, found {count!r}.")
