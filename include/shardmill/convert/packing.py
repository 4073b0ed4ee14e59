"""`shardmill.pack`: documents of tokens, laid end to end and cut into rows of one length."""

from collections.abc import Iterable, Iterator, Mapping
from numbers import Integral
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shardmill.arrow.schemas import describe, quoted, tensor_parts
from shardmill.arrow.values import lengths
from shardmill.convert.batches import is_batch, tables_of
from shardmill.convert.hf_datasets import batches_in
from shardmill.errors import DataError, SpecError
from shardmill.runtime.units import list_some

_ADDED = ("position_ids", "segment_ids")
TokenIds = NDArray[np.integer[Any]]


def pack(batches: Any, column: str, length: int, pad: int = 0) -> Iterator[dict[str, TokenIds]]:
    """Yield rows of `length` tokens, in batches for a generator or `push`. Only the very last row is padded.

    A document that does not fit goes on in the next row. In each row, `segment_ids` numbers the documents from 1,
    with 0 for padding, and `position_ids` counts from 0 within each.

    Args:
        batches: One batch or an iterable of batches, of any kind that `push` takes.
        column: Its rows are lists of integers. The result has it under the same name and in the same dtype.
        length: The tokens in each row.
        pad: The token that fills the last row.
    """
    if not isinstance(length, Integral) or length < 1:
        raise SpecError(f"`length` must be an integer of at least 1, found {length!r}.")
    if not isinstance(pad, Integral):
        raise SpecError(f"`pad` must be a token's number, found {pad!r}.")
    if column in _ADDED:
        raise SpecError(f"`pack` adds the column {quoted(column)}, so the tokens need another name.")
    return _pack(_documents([batches] if is_batch(batches) else batches, column), column, int(length), int(pad))


def _documents(batches: Iterable[Any], column: str) -> Iterator[tuple[TokenIds, NDArray[np.bool_]]]:
    """Yield the tokens of whole documents, and whether each is the first of its document."""
    for batch in (part for given in batches for part in batches_in(given)):
        for table in tables_of(
            {column: batch[column]} if isinstance(batch, Mapping) and column in batch else batch, {}
        ):
            if column not in table.column_names:
                raise DataError(
                    f"there is no column {quoted(column)} to pack. There are {list_some(table.column_names)}."
                )
            for lists in table[column].chunks:
                leaf, shape = tensor_parts(lists.type)
                if pa.types.is_null(leaf):
                    continue
                if len(shape) != 1 or not pa.types.is_integer(leaf) or (tokens := lists.flatten()).null_count:
                    raise DataError(
                        f"column {quoted(column)} must hold lists of integers without nulls, but is "
                        f"{describe(lists.type)}."
                    )
                counts = lengths(lists)
                is_first = np.zeros(len(tokens), bool)
                is_first[(np.cumsum(counts) - counts)[counts > 0]] = True
                yield np.asarray(tokens), is_first


def _pack(
    documents: Iterable[tuple[TokenIds, NDArray[np.bool_]]], column: str, length: int, pad: int
) -> Iterator[dict[str, TokenIds]]:
    left: tuple[TokenIds, NDArray[np.bool_]] | None = None  # less than a row
    for tokens, is_first in documents:
        if left is None and not np.iinfo(tokens.dtype).min <= pad <= np.iinfo(tokens.dtype).max:
            raise SpecError(f"`pad` is {pad}, which tokens of {tokens.dtype} cannot hold.")
        if left is not None:
            if tokens.dtype != left[0].dtype:
                raise DataError(f"column {quoted(column)} has {tokens.dtype} here but {left[0].dtype} in earlier rows.")
            tokens, is_first = np.concatenate([left[0], tokens]), np.concatenate([left[1], is_first])
        end = len(tokens) // length * length
        left = tokens[end:].copy(), is_first[end:]
        if end:
            yield {column: tokens[:end].reshape(-1, length), **_marks(is_first[:end].reshape(-1, length))}
    if left is not None and len(left[0]):
        tokens, is_first = left
        padding = ((0, 0), (0, length - len(tokens)))
        marks = {name: np.pad(values, padding) for name, values in _marks(is_first[None]).items()}
        yield {column: np.pad(tokens[None], padding, constant_values=pad), **marks}


def _marks(is_first: NDArray[np.bool_]) -> dict[str, TokenIds]:
    """A row's first token starts a segment too, since a model sees nothing of the row before."""
    places = np.arange(is_first.shape[1], dtype=np.int32)
    starts = is_first | (places == 0)
    positions = places - np.maximum.accumulate(np.where(starts, places, 0), axis=1)
    return dict(zip(_ADDED, (positions, np.cumsum(starts, axis=1, dtype=np.int32)), strict=True))
