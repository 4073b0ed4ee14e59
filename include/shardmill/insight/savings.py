"""What `keep_bits` and `max_error` would save on each column of floats, found by rounding and encoding a sample."""

import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import pyarrow as pa
from pyarrow import types

from shardmill.arrow.schemas import describe, tensor_parts
from shardmill.arrow.selecting import drop_nulls
from shardmill.arrow.sizes import raw_size
from shardmill.arrow.values import as_array
from shardmill.convert.casts import cast_to_dtype
from shardmill.metadata.manifest import ColumnStats
from shardmill.metadata.records import Record
from shardmill.parquet.writing.arrow_columns import leaves
from shardmill.parquet.writing.groups import encode_group
from shardmill.runtime.cores import cores
from shardmill.runtime.threads import ThreadPool
from shardmill.spec import Column, Settings

_LEAST_SAVING = 0.01
_KEPT_BITS = {"float16": (7, 4), "float32": (10, 7), "float64": (23, 10)}
_SPREAD_VALUES = 100_000
_MOST_COLUMNS = 50  # the largest


class RoundingSaving(Record):
    """One way to round one column. The errors are the largest in the sample."""

    column: str
    keep_bits: int | None = None
    max_error: float | None = None
    stored_bytes: int  # of the whole column
    saving: float  # the share of what shardmill stores for it without loss
    absolute_error: float
    relative_error: float


def float_columns(table: pa.Table) -> dict[str, pa.Array]:
    """Return those that could be rounded."""
    names = [field.name for field in table.schema if types.is_floating(tensor_parts(field.type)[0])]
    return {name: as_array(table[name]) for name in names}


def rounding_savings(
    samples: Sequence[Mapping[str, pa.Array]], columns: Mapping[str, ColumnStats], settings: Settings
) -> list[RoundingSaving]:
    """Each sample is a row group, and is encoded as one, since its size decides how well that can be done."""
    names = [name for name in columns if any(name in sample for sample in samples)]
    savings: list[RoundingSaving] = []
    with ThreadPool(cores()) as pool:
        for name in sorted(names, key=lambda name: -columns[name].stored)[:_MOST_COLUMNS]:
            parts = [sample[name] for sample in samples if name in sample]
            alike = [part for part in parts if part.type == parts[0].type]
            savings += _savings_of(name, alike, columns[name].raw, settings, pool)
    return savings


def _savings_of(
    name: str, parts: Sequence[pa.Array], raw: int, settings: Settings, pool: ThreadPool
) -> Iterator[RoundingSaving]:
    def size(column: pa.Array) -> int:
        table = pa.table({name: column})
        return encode_group(table, settings, pool, given=table).size

    lossless, scale = sum(map(size, parts)), raw / max(1, sum(map(raw_size, parts)))
    for declared in _ways_to_round(parts[0]):
        stored, loss = 0, None
        for part in parts:
            rounded, own_loss = cast_to_dtype(name, part, declared)
            stored, loss = stored + size(rounded), own_loss and own_loss | loss
        if loss and stored < (1 - _LEAST_SAVING) * lossless:
            yield RoundingSaving(
                column=name,
                **declared.rounding,
                stored_bytes=round(stored * scale),
                saving=1 - stored / lossless,
                absolute_error=loss.absolute,
                relative_error=loss.relative,
            )


def _ways_to_round(rows: pa.Array) -> Iterator[Column]:
    """The absolute bounds are about a thousandth and a hundredth of the range of the middle half of the values."""
    ((_, floats),) = leaves(rows, "")
    yield from (Column(keep_bits=bits) for bits in _KEPT_BITS[describe(floats.type)])
    values = np.asarray(drop_nulls(floats))[:: 1 + 2 * (len(floats) // _SPREAD_VALUES)]
    distinct = np.unique(values[np.isfinite(values)]).astype(np.float64)  # so that many zeros do not hide the others
    if len(distinct) > 1:
        low, high = np.quantile(distinct / 2, [0.25, 0.75])  # halved, so that no difference overflows
        magnitude = round(math.log10(max(high - low, 1e-300)) + math.log10(2))
        yield from (Column(max_error=float(f"1e{magnitude - digits}")) for digits in (3, 2))
