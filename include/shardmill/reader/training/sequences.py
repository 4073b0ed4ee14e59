"""The sequence of an epoch: every row at a position, piece after piece. It is the same for any ranks and workers."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from shardmill.reader.index import Index, RowGroup
from shardmill.reader.selection import Selection
from shardmill.reader.training.order import Order, Stream
from shardmill.reader.training.positions import Indices

# The pieces of so many groups are interleaved. With more, a reader of a large dataset would open every file.
_GROUPS_A_SPAN = 256


@dataclass(frozen=True)
class Piece:
    """Rows of one group that have consecutive positions."""

    group: RowGroup
    position: int  # of the first
    rows: Indices  # within the group, in the order of their positions


class RowSequence(Protocol):
    def piece_at(self, position: int) -> Piece: ...


def sequence_of(index: Index, selection: Selection | None, order: Order) -> RowSequence:
    if selection is None and not order.shuffle:
        return _AsStored(index)
    return _Rearranged(index.all_groups() if selection is None else selection.groups, selection, order)


@dataclass(frozen=True)
class _AsStored:
    """This needs no manifest before its rows are reached."""

    index: Index

    def piece_at(self, position: int) -> Piece:
        group, first = self.index.group_at(position)
        return Piece(group, first, np.arange(group.rows))


class _Rearranged:
    def __init__(self, groups: Sequence[RowGroup], selection: Selection | None, order: Order) -> None:
        self._selection = selection
        self._order = order
        pieces = [group.pieces if order.shuffle else [range(group.rows)] for group in groups]
        self._pieces = [(group, rows) for group, own in zip(groups, pieces, strict=True) for rows in own]
        self._numbers = np.arange(len(self._pieces))  # of the pieces, in the order of their positions
        if order.shuffle:
            self._numbers = _interleaved(np.array(list(map(len, pieces)), np.intp), order)
        counts = np.array([selection.count(*piece) if selection else len(piece[1]) for piece in self._pieces], np.intp)
        self._ends = np.cumsum(counts[self._numbers])

    def piece_at(self, position: int) -> Piece:
        place = int(np.searchsorted(self._ends, position, side="right"))
        number = int(self._numbers[place])
        group, span = self._pieces[number]
        rows = self._selection.rows(group, span) if self._selection else np.arange(span.start, span.stop)
        if self._order.shuffle:  # so that readers who share a piece each get a random part of it
            rows = rows[self._order.permutation(len(rows), Stream.ROWS_OF_A_PIECE, number)]
        return Piece(group, int(self._ends[place]) - len(rows), rows)


def _interleaved(piece_counts: Indices, order: Order) -> Indices:
    """Return the numbers of the pieces in a random order in which neighbours come from different groups.

    The groups are dealt into spans. Within a span, a group of n pieces has one in each n-th of it.
    """
    groups, pieces = len(piece_counts), int(piece_counts.sum())
    spans = math.ceil(groups / _GROUPS_A_SPAN)
    span_of_group = order.permutation(groups, Stream.GROUPS) % spans
    group_of_piece = np.repeat(np.arange(groups), piece_counts)
    first_piece = np.cumsum(piece_counts) - piece_counts
    # Sorting by group and then by chance permutes the pieces of each group among themselves.
    shuffled = np.lexsort([order.draws(pieces, Stream.PIECES_OF_A_GROUP), group_of_piece])
    turn = shuffled - first_piece[group_of_piece]
    fraction = (turn + order.draws(pieces, Stream.PIECES_OF_A_ROUND) / 2.0**64) / piece_counts[group_of_piece]
    return np.lexsort([fraction, span_of_group[group_of_piece]])
