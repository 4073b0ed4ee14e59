"""The edit that drops, renames, casts and adds columns. A column that keeps its values is not decoded for that."""

import asyncio
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import pyarrow as pa
from pyarrow import types

from shardmill.arrow import schemas
from shardmill.arrow.nesting import RowOf, map_at
from shardmill.arrow.schemas import describe, quoted
from shardmill.arrow.values import as_array
from shardmill.convert.media_paths import OWN_PATHS, MediaPaths
from shardmill.convert.normalizer import Normalizer
from shardmill.errors import DataError, GeneratorError
from shardmill.metadata.features import feature_of, label_names, named_labels
from shardmill.metadata.manifest import Dependencies, Loss
from shardmill.metadata.records import Record
from shardmill.parquet.decoding import rows_without_columns
from shardmill.parquet.writing.cutting import GROUP_BYTES
from shardmill.repo.rewriting.old_groups import OldGroup
from shardmill.repo.rewriting.rewriter import EditReport, GroupEdit, Job, NewGroup
from shardmill.runtime.units import counted
from shardmill.sources.calling import batches_from, failing_as
from shardmill.upkeep.altering.alteration import Alteration

_MOST_MADE = 2 * GROUP_BYTES  # in one row group. A group that would get more is cut, and so encoded again


class Function:
    """The user's function, loaded."""

    def __init__(self, call: Callable[[pa.RecordBatch], Any], loop: asyncio.Runner, code: Callable[[], Dependencies]):
        self.code = code
        self._call, self._loop = call, loop

    def batches(self, rows: pa.Table, where: str) -> Iterator[Any]:
        """It gets arrays of its own, since `.values` of a slice would give it other rows."""
        columns = [pa.concat_arrays(column.chunks) for column in rows.columns]
        batch = pa.RecordBatch.from_arrays(columns, schema=rows.schema)
        with failing_as(lambda error: GeneratorError(f"{where}: the function raised {error}")):
            yield from batches_from(lambda: self._call(batch), where, self._loop)


class EditPlan(Record):
    """What an alteration takes and makes."""

    dataset: str  # its schema before
    made: str | None = None  # that of the columns that are cast or added, once a sample has shown it
    rows_a_call: int = 1


class ColumnEdit(GroupEdit):
    def __init__(self, alteration: Alteration, edit_plan: EditPlan, function: Function | None) -> None:
        self._alteration, self._function, self._rows_a_call = alteration, function, edit_plan.rows_a_call
        dataset = schemas.load(edit_plan.dataset)
        self._using = pa.schema(map(dataset.field, alteration.using if function else ()))
        self._shown_names = [alteration.shown_as.get(name, name) for name in self._using.names]
        self._made = schemas.load(edit_plan.made) if edit_plan.made else pa.schema([])
        self.unread = set(alteration.drop) - set(self._using.names)

    def new_name(self, column: str) -> str | None:
        return self._alteration.keeps_values_as(column)

    def to_decode(self, schema: pa.Schema) -> list[str]:
        needed = {*self._cast_in(schema), *(self._using.names if self._lacking_in(schema) else ())}
        return [name for name in schema.names if name in needed]

    def apply(self, job: Job, group: OldGroup, decoded: pa.Table, report: EditReport) -> Iterator[NewGroup]:
        schema = self._alteration.schema_after(group.schema, self._made)
        kept = {new: old for old in group.schema.names if (new := self.new_name(old))}
        whole, start = None, 0
        for made in self._gathered(job, group, decoded, report):
            if len(made) == group.rows:
                yield NewGroup(schema, group.rows, made, {new: group.copy(old, new) for new, old in kept.items()})
            else:
                whole = whole or group.decode(list(kept.values())).rename_columns(list(kept))
                yield NewGroup(schema, len(made), _beside(whole.slice(start, len(made)), made) if kept else made)
            start += len(made)
        report.depends_on = self.code()

    def code(self) -> Dependencies | None:
        """Return the files that the function has run or read so far."""
        return self._function.code() if self._function else None

    def sample(self, rows: pa.Table, where: str) -> tuple[pa.Table, pa.Table]:
        """Return the columns that are cast and those that are added, in rows that have all that is read for that."""
        added, _ = self._add(rows, where) if self._function else (rows_without_columns(len(rows)), {})
        for name in (field.name for field in added.schema if _has_no_type(field.type)):
            raise DataError(
                f"{where}: the function gave no value for column {quoted(name)}, so its type is unknown.",
                f"Declare it, as in --column {name}=float32, or return a typed array.",
            )
        casts = {old: new for old, new in self._cast_in(rows.schema).items() if new not in added.column_names}
        return self._cast(rows, casts, where)[0], added

    def _gathered(self, job: Job, group: OldGroup, decoded: pa.Table, report: EditReport) -> Iterator[pa.Table]:
        """Yield the columns that are made: of the whole group, unless they are too large for one."""
        casts, lacking = self._cast_in(group.schema), self._lacking_in(group.schema)
        if not casts and not lacking:
            yield rows_without_columns(group.rows)
            return
        schema = pa.schema(map(self._made.field, [*casts.values(), *lacking]))
        waiting: list[pa.Table] = []
        size = 0
        for start in range(0, group.rows, self._rows_a_call):
            stop = min(start + self._rows_a_call, group.rows)
            rows, where = (
                decoded.slice(start, stop - start),
                f"{job.shard.path} from row {group.first_row + start:,} on",
            )
            made, losses = self._cast(rows, casts, where)
            for old, new in casts.items():
                _note_loss(report, new, job.part.columns[old].loss, losses.get(new))
            if lacking:
                added, losses = self._add(rows, where)
                made = _beside(made, self._as_sampled(added, where))
                for name in lacking:
                    _note_loss(report, name, None, losses.get(name))
            waiting.append(schemas.conform(made, schema))
            size += made.nbytes
            if size >= _MOST_MADE or stop == group.rows:
                yield pa.concat_tables(waiting)
                waiting, size = [], 0

    def _cast_in(self, schema: pa.Schema) -> dict[str, str]:
        """Return, by its old name, the new name of each column that is cast."""
        names = {old: self._alteration.new_name(old) for old in schema.names}
        return {old: new for old, new in names.items() if new and new in self._alteration.casts}

    def _lacking_in(self, schema: pa.Schema) -> list[str]:
        present = self._alteration.surviving(schema).names
        return [name for name in self._alteration.added if name not in present]

    def _cast(self, rows: pa.Table, casts: dict[str, str], where: str) -> tuple[pa.Table, dict[str, Loss]]:
        if not casts:
            return rows_without_columns(len(rows)), {}
        normalizer = Normalizer(self._alteration.columns, grow=False)
        table = rows.select(list(casts)).rename_columns(list(casts.values()))
        for number, field in enumerate(table.schema):
            if self._alteration.casts[field.name].dtype == "string":
                for path, classes in label_names(feature_of(field)).items():
                    names = map_at(as_array(table[number]), path, partial(_named, classes))
                    table = table.set_column(number, field.name, names)
        return pa.concat_tables(normalizer.normalize([table], where, MediaPaths(roots=()))), normalizer.losses

    def _add(self, rows: pa.Table, where: str) -> tuple[pa.Table, dict[str, Loss]]:
        assert self._function
        normalizer = Normalizer(self._alteration.columns, grow=False)
        given = schemas.conform(rows, self._using).rename_columns(self._shown_names)
        batches = self._function.batches(given, where)
        taken = normalizer.take_in(batches, where, OWN_PATHS, copy=True)
        tables = [table for one in taken for table in normalizer.join(normalizer.cast(one))]
        if (found := sum(map(len, tables))) != len(rows):
            raise DataError(
                f"{where}: the function was given {counted(len(rows), 'row')}, and returned {found:,}.",
                "Return the new columns with one value for each row, and None where there is none.",
            )
        return pa.concat_tables(schemas.conform(table, tables[-1].schema) for table in tables), normalizer.losses

    def _as_sampled(self, added: pa.Table, where: str) -> pa.Table:
        expected = pa.schema(map(self._made.field, self._alteration.added))
        if set(added.column_names) != set(expected.names):
            raise DataError(
                f"{where}: the function returned the columns {added.column_names}, and before {expected.names}."
            )
        for field, found in zip(expected, map(added.schema.field, expected.names), strict=True):
            if not schemas.can_unify([pa.schema([field]), pa.schema([found])]) or _widened(field, found):
                raise DataError(
                    f"{where}: the function returned column {quoted(field.name)} as {describe(found.type)}, and before "
                    f"as {describe(field.type)}.",
                    f"Return the same type for every batch, or declare it, as in --column {field.name}=float32.",
                )
        return schemas.conform(added, expected)


def _named(classes: Sequence[str], numbers: pa.Array, _: RowOf) -> pa.Array:
    return named_labels(numbers, classes)


def _widened(field: pa.Field, found: pa.Field) -> bool:
    """Whether a struct has gained a field."""
    return bool(schemas.unify([pa.schema([field]), pa.schema([found])], "", grow=True).field(0).type != field.type)


def _has_no_type(kind: pa.DataType) -> bool:
    return types.is_null(kind) or any(_has_no_type(kind.field(index).type) for index in range(kind.num_fields))


def _beside(left: pa.Table, right: pa.Table) -> pa.Table:
    for field, column in zip(right.schema, right.columns, strict=True):
        left = left.append_column(field, column)
    return left


def _note_loss(report: EditReport, name: str, earlier: Loss | None, now: Loss | None) -> None:
    """Rounding that changes no value adds nothing to what an earlier one has cost."""
    if loss := earlier.then(now if now and now.absolute else None) if earlier else now:
        report.losses[name] = loss | report.losses.get(name)
