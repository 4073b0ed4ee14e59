"""Which columns may hold a null anywhere in a dataset, as far as that can be told without reading them."""

from collections.abc import Iterable

import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow import types

from shardmill.arrow.schemas import tensor_parts
from shardmill.parquet.decoding import leaves_of


def lacking_columns(schema: pa.Schema, stored: pa.Schema, supplied: Iterable[str] = ()) -> set[str]:
    """Return the columns of `schema` for which a file of the `stored` schema has no values."""
    present = {field.name for field in stored if not types.is_null(tensor_parts(field.type)[0])}
    return set(schema.names) - present - set(supplied)


def columns_with_nulls(file: pq.ParquetFile) -> set[str]:
    """Return the columns in which a footer shows a null. For a tensor, it shows only rows that are null as a whole."""
    found = set()
    leaves = leaves_of(file.schema_arrow)
    for group in map(file.metadata.row_group, range(file.num_row_groups)):
        for field in file.schema_arrow:
            chunk = group.column(leaves[field.name][0])
            has_null_values = chunk.is_stats_set and chunk.statistics.null_count
            if has_null_values or chunk.num_values < group.num_rows * _values_in_a_row(field.type):
                found.add(field.name)
    return found


def _values_in_a_row(kind: pa.DataType) -> int:
    return int(kind.list_size) * _values_in_a_row(kind.value_type) if types.is_fixed_size_list(kind) else 1
