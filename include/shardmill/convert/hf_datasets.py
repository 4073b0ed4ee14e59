"""The rows of a `datasets.Dataset` or `IterableDataset`. That library is never imported unless the user has."""

import sys
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import Any

import pyarrow as pa

from shardmill.errors import DataError

_MAPPED_ROWS = 4096  # at a time; they are views of the dataset's own memory or files
_STREAMED_ROWS = 128  # at a time; they are held in memory, and may be images or audio
_COMBINED_BYTES = 64_000_000


def is_dataset(data: object) -> bool:
    return isinstance(data, getattr(sys.modules.get("datasets"), "Dataset", ())) or is_streamed(data)


def is_streamed(data: object) -> bool:
    """Whether this is an `IterableDataset`, which may give other rows each time that it is read."""
    return isinstance(data, getattr(sys.modules.get("datasets"), "IterableDataset", ()))


def batches_in(data: Any) -> Iterable[Any]:
    """Return a dataset's rows as batches, and anything else as the one batch that it is."""
    return _dataset_batches(data) if is_dataset(data) else [data]


def _dataset_batches(dataset: Any) -> Iterator[Any]:
    """Return the stored rows in the dataset's order, whatever its output format. Tables carry its features."""
    return _python_batches(dataset) if dataset.features is None else _arrow_batches(dataset)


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
