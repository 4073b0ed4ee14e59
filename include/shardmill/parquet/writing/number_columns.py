"""Large flat columns of numbers, whose pages shardmill makes as it does a tensor's, since they come out smaller."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np
import pyarrow as pa
from pyarrow import types

from shardmill.arrow.selecting import drop_nulls, take_rows
from shardmill.arrow.values import as_array
from shardmill.parquet.choice import Choice
from shardmill.parquet.lists.flat_encoding import PAGE_VALUES, FlatValues, PagePlan
from shardmill.parquet.wire.bit_packing import packed_run, repeated_run, with_lengths
from shardmill.parquet.wire.splice import EncodedGroup
from shardmill.parquet.writing.arrow_columns import write_columns
from shardmill.spec import Settings

_LEAST_NUMBERS = 50_000  # below this, the trials take longer than the encoding


def gains_from_own_pages(column: pa.ChunkedArray, settings: Settings) -> bool:
    """pyarrow is quicker at `fast`. Only it cuts pages by their content, or makes those that every reader takes."""
    kind = column.type
    is_time = types.is_date32(kind) or (types.is_timestamp(kind) and kind.unit != "s")  # Parquet has no seconds
    is_number = types.is_integer(kind) or types.is_floating(kind) or is_time
    is_asked_for = settings.effort != "fast" and settings.compatibility == "standard"
    is_large = len(column) - column.null_count >= _LEAST_NUMBERS
    return is_number and is_large and is_asked_for and not settings.content_defined_chunking


def write_numbers(alone: pa.Table, settings: Settings) -> tuple[pa.Buffer, Choice]:
    """Write a table's only column as a file of one row group."""
    name, column = alone.column_names[0], as_array(alone[0])
    values = drop_nulls(column)
    numbers = values.view(f"int{values.type.bit_width}") if types.is_temporal(values.type) else values
    flat = FlatValues(numbers)
    choice = flat.choose(settings)
    plans = list(_page_plans(column, alone.schema[0].nullable))
    pages = [*flat.dictionary_pages(choice), *(flat.page(choice, plan) for plan in plans)]

    # pyarrow describes the column, from its least and its greatest value. Either is a NaN if there is one.
    ends = take_rows(values, [np.asarray(numbers).argmin(), np.asarray(numbers).argmax()])
    described = EncodedGroup.from_file(write_columns(pa.table([ends], alone.schema), {name: choice}, settings))
    written = described.columns[0].with_pages(pages, [plan.first_row or 0 for plan in plans])
    if statistics := described.columns[0].metadata.statistics:
        statistics.null_count = column.null_count
        written.metadata.statistics = statistics
    return EncodedGroup(described.footer, len(column), [written]).to_file(), choice


def _page_plans(column: pa.Array, is_nullable: bool) -> Iterator[PagePlan]:
    """Every page has at least one value."""
    step, is_valid = max(1, PAGE_VALUES // 2), np.asarray(column.is_valid())
    starts = np.flatnonzero(is_valid)[step::step].tolist() if column.null_count else range(step, len(column), step)
    for number, (start, stop) in enumerate(pairwise([0, *starts, len(column)])):
        own = is_valid[start:stop]
        run = repeated_run(1, len(own)) if own.all() else packed_run(own.view(np.uint8), 1)
        yield PagePlan(with_lengths(run) * is_nullable, len(own), slice(number * step, (number + 1) * step), start)
