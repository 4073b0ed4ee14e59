"""`shardmill.load` and the dataset that it returns."""

import operator
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from numbers import Integral
from pathlib import Path
from typing import TYPE_CHECKING, Any, SupportsIndex, get_args

import pyarrow as pa

from shardmill.errors import SpecError
from shardmill.names import check_partition
from shardmill.parquet.decoding import BATCH_BYTES
from shardmill.reader.buffer import Batch
from shardmill.reader.cache import Cache
from shardmill.reader.filters import Filter
from shardmill.reader.index import Index, View
from shardmill.reader.opening import open_index
from shardmill.reader.random_access import RandomAccess
from shardmill.reader.sampling import sample_rows
from shardmill.reader.scan import Scan
from shardmill.reader.training.arguments import (
    check_counts,
    checked_ranks,
    numpy_transforms,
    require_torch,
    torch_transforms,
)
from shardmill.reader.training.by_length import LengthPlan
from shardmill.reader.training.epoch import EpochPlan
from shardmill.reader.training.iterator import Batches, LoaderPass, LoaderPlan
from shardmill.reader.training.order import EpochOrder
from shardmill.reader.training.padding import PadValues
from shardmill.reader.training.ranks import shared_index
from shardmill.reader.training.row_lengths import MOST_TOKENS, check_has_lengths
from shardmill.reader.training.sharding import Remainder, Sharding
from shardmill.reader.training.states import EpochOptions, EpochRows
from shardmill.repo.log import Reference
from shardmill.runtime.scratch import cache_folder
from shardmill.runtime.units import parse_size

if TYPE_CHECKING:
    import pandas as pd

    from shardmill.reader.training.loader import Loader
    from shardmill.reader.training.torch_dataset import TorchDataset


SHUFFLE_BYTES = "1GB"


def load(
    location: str | os.PathLike[str],
    split: str = "train",
    snapshot: Reference | None = None,
    first: str | None = None,
    last: str | None = None,
    *,
    config: str | None = None,
    schema: pa.Schema | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    cache_size: int | str = "10GB",
    memory_size: int | str = "1GB",
) -> "Dataset":
    """One split of a dataset as it is now, or as it once was. Later publishes do not change it.

    Args:
        location: A folder, the URL of a bucket's prefix or of a Hub repo, or a glob in any of them. It may be a
            shardmill dataset or plain Parquet files. The path of a spec stands for its primary.
        split: The split to read.
        snapshot: An earlier snapshot of a shardmill dataset: its id, a tag, or a time.
        first: The first partition to read. A period selects periods, by time, and another name other names.
        last: The last partition to read.
        config: The config, of a repo or folder whose card names several.
        schema: The columns and types to read, in place of the stored ones.
        cache_dir: Where downloaded row groups are kept. Processes may share it.
        cache_size: The most that the cache may hold.
        memory_size: The most that each process keeps decoded, of the pieces from which it has read rows by number.
    """
    cache = Cache(Path(cache_dir or cache_folder()), parse_size(cache_size))
    first, last = (None if name is None else check_partition(name) for name in (first, last))
    view = View(split, config, schema, cache, first, last, is_pinned=snapshot is not None)
    return Dataset(open_index(location, view, snapshot), parse_size(memory_size))


class Dataset:
    """One split of one snapshot, as `shardmill.load` returns it."""

    def __init__(self, index: Index, memory_size: int) -> None:
        self._index = index
        self._rows = RandomAccess(index, memory_size)

    def __len__(self) -> int:
        return self._shared_rows().index.num_rows

    def __getitem__(self, number: SupportsIndex) -> dict[str, Any]:
        """One row, with numpy's numbers and arrays, and None for a null."""
        if not isinstance(number, Integral) and getattr(number, "ndim", None) != 0:
            raise SpecError(f"expected the number of a row, found {number!r:.80}. For several rows, use `take`.")
        return self.__getitems__([operator.index(number)])[0]

    def __getitems__(self, numbers: Sequence[int]) -> list[dict[str, Any]]:
        """A `DataLoader` asks for the rows of a batch so, and they are fetched together."""
        return self._shared_rows().rows(numbers)

    _getitems = __getitems__  # Grain's name for it

    def _shared_rows(self) -> RandomAccess:
        """A sampler shares out the numbers among the ranks, so they must all mean the same rows."""
        if (index := shared_index(self._index, "rows")) is not self._index:
            self._index, self._rows = index, RandomAccess(index, self._rows.capacity)
        return self._rows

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

    @property
    def files(self) -> list[str]:
        """The paths or URLs of the Parquet files that hold these rows, in order, for DuckDB, Polars and the like.

        They are looked up each time, since a publish moves the shards that it replaces.
        """
        return self._index.urls()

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
        check_counts(0, limit=limit or 0)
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
        frame = table.to_pandas(integer_object_nulls=True)  # or a null in a list would turn its integers into floats
        for name, column in zip(table.column_names, table.columns, strict=True):
            if column.null_count and pa.types.is_integer(column.type):
                frame[name] = column.to_pandas(types_mapper=pd.ArrowDtype)
        return frame

    def take(self, indices: Sequence[int], columns: Sequence[str] | None = None) -> Batch:
        """The rows with these numbers, in this order, as one batch. Only the pieces that hold them are fetched.

        Rows count from 0 in the order of `scan`, and negative numbers from the end.
        """
        return self._rows.batch(self._columns(columns), indices)

    def sample(self, size: int | float, seed: int = 0, columns: Sequence[str] | None = None) -> pa.Table:
        """Random rows in their stored order, with their features. `size` is a number of rows, or as a float a share."""
        check_counts(0, seed=seed)
        return sample_rows(self._index, self._columns(columns), size, int(seed))

    def batches(
        self,
        batch_size: int | None = None,
        shuffle: bool = False,
        seed: int = 0,
        rank: int = 0,
        world_size: int = 1,
        *,
        epoch: int = 0,
        max_tokens: int | None = None,
        length: str | None = None,
        columns: Sequence[str] | None = None,
        remainder: Remainder | None = None,
        drop_last: bool = False,
        prefetch: int | None = None,
        shuffle_bytes: int | str = SHUFFLE_BYTES,
        filter: "pa.compute.Expression | None" = None,
        pad: PadValues | None = None,
        transform: Callable[..., Any] | None = None,
    ) -> Batches:
        """One epoch of this rank's share, as dicts of numpy arrays.

        Args:
            batch_size: The rows in a batch or, with `max_tokens`, the most.
            shuffle: Whether to mix the rows.
            seed: With `epoch`, it decides the order.
            rank: This process's number, from 0.
            world_size: The number of ranks that share the epoch.
            epoch: Each has another order.
            max_tokens: Put rows of like length together, so many that their number times the longest is within this.
            length: For `max_tokens`, a column of lists, of text, or of integers that are the rows' lengths.
            columns: The columns to fetch; by default all.
            remainder: Rows that do not divide among the ranks are left out ("drop"), made up by repeating a few
                ("repeat"), or make some shares one row longer: with as many steps on every rank ("spread"), or with
                whole batches ("uneven"). "even" spreads them, or drops them where the steps would differ.
                By default they are dropped from a shuffled epoch, and spread in any other.
            drop_last: Leave out a short last batch.
            prefetch: How many row groups or pieces are read side by side, and how many batches are transformed.
                By default it follows the cores, and the store's distance.
            shuffle_bytes: About the memory that a rank takes to mix rows. A share that fits is shuffled fully.
            filter: A pyarrow expression. Its columns are read once now, to find and count the rows that match.
            pad: The value, or one for each column, that fills ragged rows up to the batch's longest. Each such column
                comes with `NAME_mask`, which is true for the rows' own items.
            transform: A function that is given each batch in a background thread. Its result is yielded instead.
                If it takes a second argument, that is a numpy generator which the seed, epoch, rank and step decide.
        """
        ranks = checked_ranks(rank, world_size)
        order = _order(shuffle, seed, epoch)
        options = self._options(order, shuffle_bytes, columns, prefetch, filter)
        plan = _plan(options, batch_size, remainder, drop_last, max_tokens, length)
        transforms = numpy_transforms([options], pad, transform)
        return Batches(ranks.own_part(plan).reading(LoaderPass(order.epoch)), transforms)

    def loader(
        self,
        batch_size: int | None = None,
        shuffle: bool = False,
        seed: int = 0,
        rank: int | None = None,
        world_size: int | None = None,
        *,
        device: Any = None,
        group: Any = None,
        max_tokens: int | None = None,
        length: str | None = None,
        columns: Sequence[str] | None = None,
        remainder: Remainder | None = None,
        drop_last: bool = False,
        prefetch: int | None = None,
        shuffle_bytes: int | str = SHUFFLE_BYTES,
        filter: "pa.compute.Expression | None" = None,
        pad: PadValues | None = None,
        transform: Callable[..., Any] | None = None,
    ) -> "Loader":
        """`batches` for PyTorch: as tensors, and one epoch after another. Shuffled, its `remainder` is "even".

        Args:
            rank: By default it is found, with `world_size`, when it is needed.
            device: The next batches are copied there while the model works.
            group: The process group of the ranks that share the data; by default all.
        """
        require_torch()
        from shardmill.reader.training.loader import Loader

        ranks = checked_ranks(rank, world_size, group)
        options = self._options(_order(shuffle, seed, epoch=0), shuffle_bytes, columns, prefetch, filter)
        plan = _plan(replace(options, usual_remainder="even"), batch_size, remainder, drop_last, max_tokens, length)
        return Loader(plan, partial(torch_transforms, pad=pad, transform=transform), ranks, device)

    def to_torch(
        self,
        batch_size: int,
        shuffle: bool = False,
        seed: int = 0,
        rank: int | None = None,
        world_size: int | None = None,
        *,
        columns: Sequence[str] | None = None,
        remainder: Remainder | None = None,
        drop_last: bool = False,
        prefetch: int | None = None,
        shuffle_bytes: int | str = SHUFFLE_BYTES,
        filter: "pa.compute.Expression | None" = None,
        pad: PadValues | None = None,
        transform: Callable[..., Any] | None = None,
    ) -> "TorchDataset":
        """`batches` as an `IterableDataset` of one epoch after another, for a transform that needs worker processes."""
        require_torch()
        from shardmill.reader.training.torch_dataset import TorchDataset

        ranks = checked_ranks(rank, world_size)
        options = self._options(_order(shuffle, seed, epoch=0), shuffle_bytes, columns, prefetch, filter)
        plan = _plan_of_one_size(options, batch_size, remainder, drop_last)
        return TorchDataset(plan, partial(torch_transforms, pad=pad, transform=transform), ranks)

    def _options(
        self,
        order: EpochOrder,
        shuffle_bytes: int | str,
        columns: Sequence[str] | None,
        prefetch: int | None,
        filter: "pa.compute.Expression | None",
    ) -> EpochOptions:
        """Return the options of an epoch on one rank, a row at a time."""
        check_counts(1, prefetch=1 if prefetch is None else prefetch)
        self._columns(columns)
        rows = EpochRows.of(self._index, None if filter is None else Filter(filter, self._index.full_schema))
        options = EpochOptions(
            rows, order, Sharding(1, 1, 1, False, "drop"), 0, parse_size(shuffle_bytes), columns, prefetch
        )
        return options.of_rows(rows, order)

    def _columns(self, names: Sequence[str] | None) -> pa.Schema:
        if names is not None and not len(names):
            raise SpecError("batches need at least one column.")
        return self._index.select(names)


def _plan(
    options: EpochOptions,
    batch_size: int | None,
    remainder: Remainder | None,
    drop_last: bool,
    max_tokens: int | None,
    length: str | None,
) -> LoaderPlan:
    if max_tokens is None and length is None:
        return _plan_of_one_size(options, batch_size, remainder, drop_last)
    if max_tokens is None or length is None:
        raise SpecError('`max_tokens` and `length` go together, as in max_tokens=16_384, length="ids".')
    if remainder or drop_last:
        raise SpecError("with `max_tokens`, batches differ in size, so `remainder` and `drop_last` do not apply.")
    check_counts(1, max_tokens=max_tokens, batch_size=1 if batch_size is None else batch_size)
    check_has_lengths(options.rows.index, length)
    return LengthPlan(options, length, min(int(max_tokens), MOST_TOKENS), batch_size and int(batch_size))


def _plan_of_one_size(
    options: EpochOptions, batch_size: int | None, remainder: Remainder | None, drop_last: bool
) -> EpochPlan:
    check_counts(1, batch_size=batch_size)
    if remainder not in (None, *get_args(Remainder)):
        raise SpecError(f"`remainder` is one of {', '.join(get_args(Remainder))}, found {remainder!r}.")
    sharding = replace(options.sharding, batch_size=int(batch_size or 0), drop_last=bool(drop_last))
    return EpochPlan(replace(options, sharding=sharding, remainder=remainder))


def _order(shuffle: bool, seed: int, epoch: int) -> EpochOrder:
    check_counts(0, seed=seed, epoch=epoch)
    if isinstance(shuffle, str):  # any text would count as true
        raise SpecError(f"`shuffle` is True or False, found {shuffle!r}.")
    return EpochOrder(bool(shuffle), int(seed), int(epoch))
