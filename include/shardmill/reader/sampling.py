"""A seeded sample of a dataset's rows, for which only a part of a large dataset is read."""

import math
from numbers import Integral, Real

import numpy as np
import pyarrow as pa

from shardmill.errors import SpecError
from shardmill.parquet.decoding import without_rows
from shardmill.reader.index import Index
from shardmill.reader.training.order import EpochOrder, Stream
from shardmill.runtime.threads import parallel_map


def sample_rows(
    index: Index, schema: pa.Schema, size: int | float, seed: int, fewest_pieces: int = 256, rows_read: int = 10
) -> pa.Table:
    """Draw pieces, and then rows from those, so that each row has about the same chance.

    More than the fewest pieces are drawn if it takes that to have `rows_read` for each row of the sample.
    """
    count = _count(size, index.num_rows)
    if not count:
        return without_rows(schema)
    pieces = [(group, span) for group in index.all_groups() for span in group.pieces]
    drawn = EpochOrder(True, seed, 0).permutation(len(pieces), Stream.SAMPLE)
    enough = 1 + int(np.searchsorted(np.cumsum([len(pieces[number][1]) for number in drawn]), rows_read * count))
    pieces = [pieces[number] for number in np.sort(drawn[: max(enough, fewest_pieces)])]
    starts = np.cumsum([0, *(len(span) for _, span in pieces)])
    chosen = np.sort(np.random.default_rng(seed).choice(starts[-1], count, replace=False, shuffle=False))
    by_piece = np.split(chosen, np.searchsorted(chosen, starts[1:-1]))
    wanted = [
        (group, rows - start + span.start)
        for (group, span), start, rows in zip(pieces, starts[:-1], by_piece, strict=True)
        if len(rows)
    ]
    return pa.concat_tables(parallel_map(lambda one: index.take_from(one[0], schema, one[1]), wanted, 8))


def _count(size: object, total: int) -> int:
    if isinstance(size, Integral) and not isinstance(size, bool) and int(size) >= 0:
        return min(int(size), total)
    if isinstance(size, Real) and not isinstance(size, Integral) and 0 < float(size) <= 1:
        return min(total, max(1, math.floor(float(size) * total + 0.5)))
    raise SpecError(f"a sample's size is a number of rows, such as 1000, or a share, such as 0.01, found {size!r:.80}.")
