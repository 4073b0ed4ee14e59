"""Lists of numbers whose length varies by row, such as token ids or audio, as flat values behind levels.

A row may be null or empty, and its items may have a fixed shape, but no item or value is null. The levels then follow
from the rows' lengths. They are stored as one packed run, from which numpy gets the lengths back without a loop.
"""

import math
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shardmill.arrow.values import Sizes, lengths, nest_values
from shardmill.parquet.lists.flat_encoding import PAGE_VALUES, PagePlan
from shardmill.parquet.lists.tensors import Shape
from shardmill.parquet.wire.bit_packing import (
    packed_run,
    repeated_run,
    split_levels,
    unpack_run,
    with_lengths,
    zeros_in_run,
)
from shardmill.parquet.wire.flat_pages import FlatDecoder, NotFlatError

_NULL_ROW, _EMPTY_ROW = 0, 1  # definition levels


def ragged_pages(column: pa.ListArray, item_shape: Shape) -> Iterator[PagePlan]:
    """Divide a column's rows among pages, each with at least one value."""
    value_counts = lengths(column) * math.prod(item_shape)
    is_null = np.asarray(column.is_null())
    value_ends = np.cumsum(value_counts)
    level_ends = np.cumsum(np.maximum(value_counts, 1))
    row = values_before = levels_before = 0
    while row < len(column):
        next_filled_row = int(np.searchsorted(value_ends, values_before, side="right"))
        end_row = max(next_filled_row + 1, int(np.searchsorted(level_ends, levels_before + PAGE_VALUES, side="right")))
        if value_ends[end_row - 1] == value_ends[-1]:
            end_row = len(column)
        values_end, levels_end = int(value_ends[end_row - 1]), int(level_ends[end_row - 1])
        levels = _levels(value_counts[row:end_row], is_null[row:end_row], item_shape)
        yield PagePlan(levels, levels_end - levels_before, slice(values_before, values_end), row)
        row, values_before, levels_before = end_row, values_end, levels_end


def decode_ragged(decoder: FlatDecoder, item_shape: Shape, rows: int) -> Iterator[pa.Array]:
    """Decode a column page by page. Raises `NotFlatError` on reaching levels that `ragged_pages` does not make."""
    item_values = math.prod(item_shape)
    for page in decoder.pages:
        content = decoder.content(page)
        value_counts, is_null, levels = _rows(content.data, page.num_values, item_shape)
        rows -= len(value_counts)
        if rows < 0:
            raise NotFlatError("a page has more rows than this group")
        values = decoder.values_after(levels, content, int(value_counts.sum()))
        offsets = np.concatenate([[0], np.cumsum(value_counts // item_values)]).astype(np.int32)
        mask = pa.array(is_null) if is_null.any() else None
        yield pa.ListArray.from_arrays(offsets, nest_values(values, item_shape), mask=mask)


def _levels(value_counts: Sizes, is_null: NDArray[np.bool_], item_shape: Shape) -> bytes:
    """Return the levels of a page with these rows."""
    depth = 1 + len(item_shape)
    fully_defined = 2 * depth + 1  # each list could be null or empty, and the value null
    is_empty = value_counts == 0
    level_counts = value_counts + is_empty
    row_starts = np.cumsum(level_counts) - level_counts

    # A value that starts an item of an outer list has that list's level.
    repetition = np.full(value_counts.sum(), depth, np.uint8)
    for level in reversed(range(1, depth)):
        repetition[:: math.prod(item_shape[level - 1 :])] = level
    if is_empty.any():
        repetition = np.insert(repetition, np.cumsum(value_counts)[is_empty], 0)
        definition = np.full(len(repetition), fully_defined, np.uint8)
        definition[row_starts[is_empty]] = np.where(is_null[is_empty], _NULL_ROW, _EMPTY_ROW)
        definition_run = packed_run(definition, fully_defined.bit_length())
    else:
        definition_run = repeated_run(fully_defined, len(repetition))
    repetition[row_starts] = 0
    return with_lengths(packed_run(repetition, depth.bit_length()), definition_run)


def _rows(content: memoryview, level_count: int, item_shape: Shape) -> tuple[Sizes, NDArray[np.bool_], bytes]:
    """Return the number of values in each row of a page, which rows are null, and the levels that such rows have."""
    depth = 1 + len(item_shape)
    repetition_run, definition_run, _ = split_levels(content)
    row_starts = zeros_in_run(repetition_run, level_count, depth.bit_length())
    if row_starts is None or not len(row_starts) or row_starts[0]:
        raise NotFlatError("the repetition levels are not one packed run from the start of a row")
    value_counts, is_null = np.diff(row_starts, append=level_count), np.zeros(len(row_starts), bool)
    definition = unpack_run(definition_run, level_count, (2 * depth + 1).bit_length())
    if definition is not None:
        row_definitions = definition[row_starts]
        value_counts, is_null = value_counts - (row_definitions <= _EMPTY_ROW), row_definitions == _NULL_ROW
    elif depth == 1:  # any repetition levels are sound, so they need not be made again
        return value_counts, is_null, with_lengths(bytes(repetition_run), repeated_run(3, level_count))
    if (value_counts % math.prod(item_shape)).any():
        raise NotFlatError("a page does not hold whole rows")
    return value_counts, is_null, _levels(value_counts, is_null, item_shape)
