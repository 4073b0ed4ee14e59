"""Pieces: the runs of rows into which a row group falls, so that each can be read alone at little extra cost."""

import math
from collections.abc import Sequence
from itertools import pairwise

import pyarrow as pa
from pyarrow import types

from shardmill.arrow.schemas import tensor_parts
from shardmill.parquet.lists.flat_encoding import PAGE_VALUES
from shardmill.parquet.wire.splice import EncodedColumn, EncodedGroup

_EXTRA_SHARE = 0.15  # of a group's bytes, that may be fetched twice when it is read piece by piece


def piece_rows(group: EncodedGroup, by_pages: Sequence[bool]) -> tuple[int, ...]:
    """Return the rows of each piece. `by_pages` says of each leaf column whether its pages can be read alone.

    Pieces end with pages of the largest column. Dictionaries, and other columns' pages, are fetched for each piece that
    they reach into, so a piece has as many pages as make up for that.
    """
    sizes = [column.metadata.total_compressed_size for column in group.columns]
    largest = sizes.index(max(sizes))
    index = group.columns[largest].offset_index
    if index is None or not by_pages[largest]:
        return (group.rows,)
    extra_for_a_piece = _dictionary_size(group.columns[largest])
    for leaf, column in enumerate(group.columns):
        if leaf != largest:
            extra_for_a_piece += _least_read(column) if by_pages[leaf] else sizes[leaf]
    most_pieces = 1 + int(_EXTRA_SHARE * sum(sizes) / max(1, extra_for_a_piece))
    pages_a_piece = math.ceil(len(index.page_locations) / most_pieces)
    starts = [page.first_row_index for page in index.page_locations[::pages_a_piece]]
    return tuple(stop - start for start, stop in pairwise([*starts, group.rows]))


def dense_piece_rows(kind: pa.DataType, rows: int) -> tuple[int, ...]:
    """Return the rows of each page of a dense tensor, which follow from its shape. Any other column is one piece."""
    _, shape = tensor_parts(kind)
    values_per_row = math.prod(size or 0 for size in shape)
    if not shape or not 0 < values_per_row <= PAGE_VALUES:
        return (rows,)
    step = PAGE_VALUES // values_per_row
    return tuple(min(step, rows - start) for start in range(0, rows, step))


def counts_its_rows(kind: pa.DataType) -> bool:
    """Whether a page that yields the right number of rows is whole.

    A page's checksum leaves out its header, with the number of its values. In a list of varying length, a wrong number
    would only make the last row shorter.
    """
    leaf, shape = tensor_parts(kind)
    if types.is_struct(kind):
        return not any(types.is_nested(field.type) for field in kind)
    return None not in shape and not types.is_nested(leaf)


def _dictionary_size(column: EncodedColumn) -> int:
    return column.metadata.data_page_offset - column.start


def _least_read(column: EncodedColumn) -> int:
    if column.offset_index is None:
        return column.metadata.total_compressed_size
    largest_page = max((page.compressed_page_size for page in column.offset_index.page_locations), default=0)
    return _dictionary_size(column) + largest_page
