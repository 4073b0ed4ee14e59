"""Splits by fraction. Each row gets a number from 0 to 1, by its position or by a key, which decides its split."""

from collections.abc import Iterator, Mapping

import numpy as np
import pyarrow as pa
import xxhash
from numpy.typing import NDArray

from shardmill.arrow.key_bytes import as_key_bytes, can_be_key
from shardmill.arrow.schemas import describe, quoted
from shardmill.arrow.selecting import take_rows
from shardmill.arrow.values import as_array
from shardmill.errors import DataError, RowError

SplitTables = Iterator[tuple[str, pa.Table]]


def split_rows(table: pa.Table, fractions: Mapping[str, float], seed: int, first_row: int) -> SplitTables:
    """Split by position, so that a row's split depends only on the seed and on the number of rows before it."""
    if len(fractions) == 1:
        return iter([(next(iter(fractions)), table)])
    # Philox is a function of its key and counter, four numbers a count, and numpy promises to keep its raw stream.
    skipped = first_row % 4
    draws = np.random.Philox(key=seed, counter=first_row // 4).random_raw(skipped + len(table))[skipped:]
    return _by_draws(table, fractions, draws)


def split_by_key(table: pa.Table, fractions: Mapping[str, float], column: str) -> SplitTables:
    """Split by a column, so that a row's split depends on that value alone. A `RowError` counts within the table."""
    keys = _keys(table, column).dictionary_encode()
    distinct_keys = keys.dictionary.to_numpy(zero_copy_only=False)
    draws = np.fromiter(map(xxhash.xxh3_64_intdigest, distinct_keys), np.uint64, len(distinct_keys))
    return _by_draws(table, fractions, draws[np.asarray(keys.indices)])


def _keys(table: pa.Table, column: str) -> pa.Array:
    if column not in table.column_names:
        raise DataError(
            f"`split_by` names column {quoted(column)}, but the rows have only "
            f"{', '.join(map(quoted, table.column_names))}."
        )
    keys = as_array(table[column])
    if keys.null_count:
        raise RowError(
            int(np.argmax(np.asarray(keys.is_null()))),
            f"column {quoted(column)} is null, but `split_by` needs a key for every row. Give such rows one.",
        )
    if can_be_key(keys.type):
        return as_key_bytes(keys)
    raise DataError(
        f"column {quoted(column)} is {describe(keys.type)}, but `split_by` takes text, bytes, integers or dates. "
        "Add such a column, with one value for all the rows that must stay together."
    )


def _by_draws(table: pa.Table, fractions: Mapping[str, float], draws: NDArray[np.uint64]) -> SplitTables:
    names = sorted(fractions)
    chosen = np.searchsorted(np.cumsum([fractions[name] for name in names[:-1]]), draws / 2.0**64, side="right")
    for index, name in enumerate(names):
        if len(rows := np.flatnonzero(chosen == index)):
            yield name, take_rows(table, rows)
