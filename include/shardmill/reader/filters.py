"""Filters: which partitions and row groups one could match, and which rows it does."""

from contextlib import suppress
from functools import reduce
from itertools import combinations
from operator import and_

import numpy as np
import pyarrow as pa
import pyarrow.dataset as ds
import xxhash
from numpy.typing import NDArray
from pyarrow import acero, types

from shardmill.errors import SpecError
from shardmill.inputs.layout import Keys
from shardmill.parquet.decoding import BATCH_BYTES
from shardmill.reader.data_files import DataFile
from shardmill.reader.index import Index, Indices, RowGroup
from shardmill.runtime.threads import ordered_map, parallel_map
from shardmill.runtime.units import list_some

_MAX_FLOATS = 4  # each doubles the cases to try
_FORMAT = ds.ParquetFileFormat()
_THREADS = 8


class Filter:
    def __init__(self, expression: ds.Expression, schema: pa.Schema) -> None:
        if not isinstance(expression, ds.Expression):
            raise SpecError('a filter is a pyarrow expression, such as pyarrow.compute.field("score") > 5.')
        self.expression, self._schema = expression, schema
        if error := self._binding_error(schema):
            raise SpecError(
                f"the filter cannot be applied: {error.splitlines()[0]}. The columns are {list_some(schema.names, 50)}."
            )
        self.columns = self._needed(list(schema), 0, len(schema))

    def _needed(self, fields: list[pa.Field], start: int, stop: int) -> list[str]:
        """Return those of fields[start:stop] that the expression uses. It does not say, but cannot bind without one."""
        if not self._binding_error(pa.schema(fields[:start] + fields[stop:])):
            return []
        if stop - start == 1:
            return [fields[start].name]
        middle = (start + stop) // 2
        return self._needed(fields, start, middle) + self._needed(fields, middle, stop)

    def _binding_error(self, schema: pa.Schema) -> str | None:
        try:
            ds.Scanner.from_dataset(ds.dataset([], schema=schema), filter=self.expression, columns=[])
        except (pa.ArrowException, TypeError) as error:
            return str(error)
        return None

    def matches(self, table: pa.Table) -> NDArray[np.bool_]:
        """Return which rows of a table, which has at least `columns`, pass the filter."""
        source = acero.Declaration("table_source", acero.TableSourceNodeOptions(table.select(self.columns)))
        project = acero.Declaration("project", acero.ProjectNodeOptions([self.expression]), [source])
        return np.asarray(project.to_table(use_threads=False).column(0).fill_null(False), dtype=bool)

    def may_match(self, keys: Keys) -> bool:
        """Whether a row could match, given only the values of some columns."""
        fragment = _FORMAT.make_fragment(pa.py_buffer(b""), partition_expression=self._known(keys))
        return any(True for _ in ds.FileSystemDataset([fragment], self._schema, _FORMAT).get_fragments(self.expression))

    def groups_of(self, file: DataFile, index: Index) -> list[RowGroup]:
        """Return the row groups that a file's statistics and its folder's keys do not rule out."""
        groups = index.groups(file)
        stored = index.fetcher.footer(file).schema_arrow
        numbers = self._group_numbers(index.fetcher.footer_bytes(file), stored, file.keys, len(groups))
        return [groups[number] for number in numbers]

    def _group_numbers(self, footer: bytes, stored: pa.Schema, keys: Keys, count: int) -> list[int]:
        keys = {key: value for key, value in keys.items() if key not in stored.names}  # the file's own column wins
        if not self.may_match(keys):
            return []
        floats = [field for field in stored if field.name in self.columns and types.is_floating(field.type)]
        nested = any(types.is_nested(field.type) for field in stored if field.name in self.columns)
        if len(floats) > _MAX_FLOATS or nested:
            return list(range(count))
        # Statistics ignore NaN. So a group is also kept if it could match with any of its floats being NaN.
        kept: set[int] = set()
        with suppress(pa.ArrowException):  # statistics that cannot be compared rule nothing out
            for size in range(len(floats) + 1):
                for nans in combinations(floats, size):
                    known = self._known({**keys, **{field.name: float("nan") for field in nans}})
                    fragment = _FORMAT.make_fragment(pa.py_buffer(footer), partition_expression=known)
                    kept.update(group.id for group in fragment.subset(self.expression, self._schema).row_groups)
            return sorted(kept)
        return list(range(count))

    def _known(self, values: Keys | dict[str, int | float | str | None]) -> ds.Expression:
        terms = [
            ds.field(name).is_null()
            if value is None
            else ds.field(name) == pa.scalar(value).cast(self._schema.field(name).type)
            for name, value in values.items()
            if name in self.columns
        ]
        return reduce(and_, terms) if terms else ds.scalar(True)


class MatchingRows:
    """One bit for each row of every group that has a match."""

    def __init__(self, index: Index, matcher: Filter) -> None:
        candidates = parallel_map(lambda file: matcher.groups_of(file, index), index.files(matcher.may_match))
        groups = [group for found in candidates for group in found if group.rows]
        matches = ordered_map(lambda group: _matches(index, group, matcher), groups, _THREADS)
        self._bits = {group: bits for group, bits in zip(groups, matches, strict=True) if bits.any()}
        self.groups = list(self._bits)
        self.num_rows = sum(self.count(group, range(group.rows)) for group in self.groups)
        digest = xxhash.xxh3_64()
        for group, bits in self._bits.items():
            digest.update(f"{group.file.path}:{group.number}".encode() + bits.tobytes())
        self.digest = digest.hexdigest()  # by which a state knows that it is resumed with the same rows

    def count(self, group: RowGroup, span: range) -> int:
        return int(np.count_nonzero(self._mask(group, span)))

    def rows(self, group: RowGroup, span: range) -> Indices:
        return np.flatnonzero(self._mask(group, span)) + span.start

    def _mask(self, group: RowGroup, span: range) -> NDArray[np.uint8]:
        first_byte, bits_before = divmod(span.start, 8)
        return np.unpackbits(self._bits[group][first_byte:], count=bits_before + len(span))[bits_before:]


def _matches(index: Index, group: RowGroup, matcher: Filter) -> NDArray[np.uint8]:
    tables = index.tables(group, index.select(matcher.columns), BATCH_BYTES)
    return np.packbits(np.concatenate([matcher.matches(table) for table in tables]))
