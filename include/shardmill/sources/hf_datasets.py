"""The rows of a `datasets.Dataset` or `IterableDataset`. That library is never imported unless the user has."""

import sys
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import Any

import pyarrow as pa

from shardmill.errors import DataError
from shardmill.names import MAX_DEPTH
from shardmill.sources.corrections import Corrections
from shardmill.tables.plain import plain
from shardmill.tables.schemas import is_any_list, plain_type, quoted, tensor_parts
from shardmill.tables.values import lengths

_MAPPED_ROWS = 4096  # at a time; they are views of the dataset's own memory or files
_STREAMED_ROWS = 128  # at a time; they are held in memory, and may be images or audio
_COMBINED_BYTES = 64_000_000


def is_dataset(data: object) -> bool:
    return isinstance(data, getattr(sys.modules.get("datasets"), "Dataset", ())) or is_streamed(data)


def is_streamed(data: object) -> bool:
    """Whether this is an `IterableDataset`, which may give other rows each time that it is read."""
    return isinstance(data, getattr(sys.modules.get("datasets"), "IterableDataset", ()))


def batches_in(data: Any, corrections: Corrections) -> Iterable[Any]:
    """Return a dataset's rows as batches, and anything else as the one batch that it is."""
    return _dataset_batches(data, corrections) if is_dataset(data) else [data]


def _dataset_batches(dataset: Any, corrections: Corrections) -> Iterator[Any]:
    """Yield the stored rows in the dataset's order, whatever its output format. Tables carry its features."""
    batches = _python_batches(dataset) if dataset.features is None else _arrow_batches(dataset)
    first = next(batches, None)
    if first is None:
        return
    depths = _depths_if_rows_pass_for_batches(dataset, first)
    if depths and not _may_keep_rows(depths, corrections):
        yield from dataset
    else:
        yield from chain([first], batches)


def _with_format(dataset: Any, output_format: str | None) -> Any:
    formatted = dataset.with_format(output_format)
    if is_streamed(dataset):
        formatted.set_epoch(dataset.epoch)  # which decides the order of a shuffled stream
    return formatted


def _arrow_batches(dataset: Any) -> Iterator[pa.Table]:
    schema = dataset.features.arrow_schema
    try:
        for table in _with_format(dataset, "arrow").iter(_STREAMED_ROWS if is_streamed(dataset) else _MAPPED_ROWS):
            # A shuffled dataset gives a chunk for each row.
            combined = table.combine_chunks() if table.nbytes < _COMBINED_BYTES else table
            yield combined.replace_schema_metadata(schema.metadata)
    except pa.ArrowException as error:
        raise DataError(f"the dataset's rows do not fit its features: {error}. Correct `features`.") from None


def _python_batches(dataset: Any) -> Iterator[dict[str, list[Any]]]:
    """A stream without features has no types, and those that `datasets` would infer are not always exact."""
    rows = iter(_with_format(dataset, None))
    names: dict[str, None] = {}
    while batch := list(islice(rows, _STREAMED_ROWS)):
        names |= dict.fromkeys(chain.from_iterable(batch))
        yield {name: [row.get(name) for row in batch] for name in names}


def _depths_if_rows_pass_for_batches(dataset: Any, batch: Any) -> dict[str, int]:
    """Return how deep each column's lists nest, if the first row is lists of one length, and otherwise nothing."""
    if isinstance(batch, pa.Table):
        shown = {} if is_streamed(dataset) else dataset.format
        if shown.get("type") in ("arrow", "pandas", "polars"):  # each row came as a table of one row
            return {}
        names = batch.column_names if shown.get("output_all_columns", True) else shown["columns"]
        if not all(is_any_list(plain_type(batch.field(name).type, name)) for name in names):
            return {}
        first = {name: plain(batch.field(name), batch[name][:1], copy=False) for name in names}
        sizes = {int(lengths(row)[0]) for row in first.values()}
        depths = {name: len(tensor_parts(row.type)[1]) for name, row in first.items()}
    else:
        depths = {name: _depth(rows[0]) for name, rows in batch.items()}
        sizes = {len(rows[0]) for rows in batch.values()} if all(depths.values()) else set()
    return depths if len(sizes) == 1 else {}


def _depth(value: Any) -> int:
    depth = 0
    while isinstance(value, list | tuple) and depth <= MAX_DEPTH:
        depth += 1
        value = value[0] if value else None
    return depth + int(getattr(value, "ndim", 0))


def _may_keep_rows(depths: dict[str, int], corrections: Corrections) -> bool:
    """The first release took each row of lists for a batch, and so made a row of each item."""
    stored = {name: corrections.dataset_type(name) for name in depths}
    if all(_holds_items(kind, depths[name]) for name, kind in stored.items()):
        corrections.forgo(
            f"each item of the lists in {', '.join(map(quoted, depths))} becomes a row, as in the dataset's other "
            "partitions. To keep the rows whole, push to a new dataset."
        )
        return False
    return corrections.make("a `datasets` row is one row, not one for each item of its lists")


def _holds_items(stored: pa.DataType | None, depth: int) -> bool:
    return stored is not None and not pa.types.is_null(stored) and len(tensor_parts(stored)[1]) == depth - 1
