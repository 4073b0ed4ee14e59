"""Splits by fraction. A row's split depends only on its partition, its chunk and its position in the chunk."""

from collections.abc import Iterator, Mapping

import numpy as np
import pyarrow as pa


def split_rows(
    table: pa.Table, fractions: Mapping[str, float], seed: int, first_row: int
) -> Iterator[tuple[str, pa.Table]]:
    names = sorted(fractions)
    if len(names) == 1:
        yield names[0], table
        return
    # Philox is a function of its key and counter, four numbers a count, and numpy promises to keep its raw stream.
    skipped = first_row % 4
    draws = np.random.Philox(key=seed, counter=first_row // 4).random_raw(skipped + len(table))[skipped:] / 2.0**64
    chosen = np.searchsorted(np.cumsum([fractions[name] for name in names[:-1]]), draws, side="right")
    for index, name in enumerate(names):
        if len(rows := np.flatnonzero(chosen == index)):
            yield name, table.take(rows)
