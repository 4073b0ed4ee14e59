"""Deliveries: rows to read from one row group, each with its place in a reader's output."""

from collections.abc import Iterator
from dataclasses import dataclass

from shardmill.reader.index import RowGroup
from shardmill.reader.training.positions import Indices, Positions, Run, as_indices, between
from shardmill.reader.training.sequences import RowSequence
from shardmill.reader.training.sharding import Share


@dataclass(frozen=True)
class Delivery:
    group: RowGroup
    rows: Indices  # within the group
    places: Indices
    filled: int  # the place before which all are filled, once this delivery and all earlier ones have been made

    def within(self, wanted: range) -> "Delivery":
        """Return what goes to the wanted places, which then count from 0."""
        kept = (self.places >= wanted.start) & (self.places < wanted.stop)
        return Delivery(self.group, self.rows[kept], self.places[kept] - wanted.start, self.filled - wanted.start)


def deliveries(sequence: RowSequence, positions: Positions, share: Share, done: int) -> Iterator[Delivery]:
    """Yield what fills a share's output after its first `done` rows."""
    wanted = share.outputs[done:]
    for sources in share.mixer.sources(wanted) if wanted else ():
        read = sources.start
        for run in _wrapped(positions, share.inputs[sources.start : sources.stop]):
            for group, rows in _by_piece(sequence, run):
                places = share.mixer.places(range(read, read + len(rows)))
                read += len(rows)
                yield Delivery(group, rows, places, share.mixer.filled(read)).within(wanted)


def _wrapped(positions: Positions, inputs: range) -> Iterator[Run]:
    while inputs:
        indices = range(inputs.start % len(positions), len(positions))[: len(inputs)]
        yield from positions.at(indices)
        inputs = inputs[len(indices) :]


def _by_piece(sequence: RowSequence, run: Run) -> Iterator[tuple[RowGroup, Indices]]:
    while len(run):
        piece = sequence.piece_at(int(run[0]))
        inside = between(run, piece.position, piece.position + len(piece.rows))
        yield piece.group, piece.rows[as_indices(inside) - piece.position]
        run = run[len(inside) :]
