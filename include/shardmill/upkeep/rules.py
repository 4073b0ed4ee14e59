"""From the values that a user wants deleted to the rule that keeps them out."""

import secrets
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import UTC, date, datetime
from uuid import UUID

import numpy as np
import pyarrow as pa
from pyarrow import types

from shardmill.arrow import schemas
from shardmill.arrow.key_bytes import can_be_key
from shardmill.arrow.schemas import describe, quoted
from shardmill.convert.labels import number_labels
from shardmill.errors import DataError, SpecError
from shardmill.metadata.column_history import renamed_in
from shardmill.metadata.deletions import (
    KEY_VARIABLE,
    MAX_DELETED_VALUES,
    Deletion,
    classes_of,
    find_column,
    rule_key,
)
from shardmill.names import unknown_name
from shardmill.parquet.decoding import without_rows
from shardmill.repo.log import Log
from shardmill.repo.snapshot import Snapshot
from shardmill.runtime.units import list_some

DeletedValue = str | bytes | int | date | UUID
_SHORTEST_SECRET = 16  # its check value is public, so a short one could be guessed


def rules_for(
    column: str, given: Sequence[DeletedValue], reason: str | None, snapshots: Sequence[Snapshot]
) -> tuple[list[Deletion], pa.Array]:
    """Return the rules to add, and the values as the column would hold them.

    The same values again make no new rule, so running a delete again finishes it. Each destination may have one.
    """
    known = {name: rule for snapshot in reversed(snapshots) for name, rule in snapshot.head.deletions.items()}
    if 0 < len(rule_key()) < _SHORTEST_SECRET:
        raise SpecError(f"{KEY_VARIABLE} must have at least {_SHORTEST_SECRET} characters. Nothing was deleted.")
    for rule in known.values():
        rule.secret_salt()  # a dataset has one secret
    if not 0 < len(given) <= MAX_DELETED_VALUES:
        raise SpecError(f"`delete` takes from 1 to {MAX_DELETED_VALUES:,} values, found {len(given):,}.")
    schema = _schema_with(column, snapshots)
    values, classes = _as_stored(given, column, schema), classes_of(schema, column)

    same = [rule for rule in known.values() if column in rule.all_names and _has_just(rule, values, classes)]
    if same:
        return [rule.with_values(values, classes) for rule in same], values
    head, shared_salts = snapshots[0].head, (rule.salt for rule in known.values() if rule.name)
    new = Deletion(
        name=secrets.token_hex(4),
        column=column,
        salt=min(shared_salts, default=secrets.token_hex(16)),
        time=datetime.fromtimestamp(time.time(), UTC),
        reason=reason,
    )
    new = new.with_names(column, head.column_history.earlier_names(column), schemas.dotted_names(head.arrow_schema))
    new = new.with_values(values, classes)
    if (total := sum(rule.values for rule in (new, *known.values()))) > MAX_DELETED_VALUES:
        raise SpecError(
            f"the dataset's rules would hold {total:,} values, and the limit is {MAX_DELETED_VALUES:,}.",
            "Lift a rule whose rows can no longer come back, or leave these rows out at their source.",
        )
    return [new], values


def _has_just(rule: Deletion, values: pa.Array, classes: Sequence[str]) -> bool:
    keys = rule.as_keys(values, classes).unique()
    return rule.values == len(keys) and bool(rule.matches(keys).all())


def _schema_with(column: str, snapshots: Sequence[Snapshot]) -> pa.Schema:
    """Return the latest schema that has the column."""
    head = snapshots[0].head
    present = schemas.dotted_names(head.arrow_schema)
    if column not in present and (new_name := renamed_in(column, head.column_history.renamed)) != column:
        raise SpecError(f"column {quoted(column)} has been renamed to {quoted(new_name)}. Delete by that name.")
    for schema in _schemas_newest_first(snapshots):
        if column in schemas.dotted_names(schema):
            return schema
    if any(column in rule.all_names for snapshot in snapshots for rule in snapshot.head.deletions.values()):
        return pa.schema([(column, pa.string())])
    raise SpecError(f"column {unknown_name(column, present)}")


def _schemas_newest_first(snapshots: Sequence[Snapshot]) -> Iterator[pa.Schema]:
    yield from (snapshot.head.arrow_schema for snapshot in snapshots)
    for snapshot in snapshots:
        yield from (schemas.load(text) for step in Log(snapshot).steps(True) for text in step.schemas.values())


def _as_stored(given: Sequence[DeletedValue], column: str, schema: pa.Schema) -> pa.Array:
    """So that 007 finds the integer 7, and the name of a class its number."""
    found = find_column(without_rows(schema), column)
    kind = pa.string() if found is None or types.is_null(found.type) else found.type
    if not can_be_key(kind):
        raise SpecError(
            f"column {quoted(column)} is {describe(kind)}, but `delete` takes text, bytes, integers, dates or UUIDs.",
            "Delete by a column that identifies the rows. A field of a struct is named as in meta.author.",
        )
    classes = classes_of(schema, column)
    values = (value.item() if isinstance(value, np.generic) else value for value in given)
    return pa.concat_arrays([_as_type(value, kind, column, classes) for value in values])


def _as_type(value: object, kind: pa.DataType, column: str, classes: Sequence[str]) -> pa.Array:
    if classes and isinstance(value, str | int) and not isinstance(value, bool) and value != "":
        try:
            return number_labels(column, pa.array([value]), classes, {})[0]
        except DataError:
            listed = list_some(list(map(quoted, classes)), 10)
            raise SpecError(
                f"column {quoted(column)} has the classes {listed}, and {value!r} does not say which. Give its name as "
                "text. Nothing was deleted."
            ) from None
    if isinstance(value, str | UUID) and kind == pa.binary(16):
        with suppress(ValueError):
            value = UUID(str(value)).bytes
    if isinstance(value, DeletedValue) and not isinstance(value, bool | datetime):
        with suppress(pa.ArrowException, UnicodeError):
            return pa.array([value if isinstance(value, bytes) else str(value)]).cast(kind)
    raise SpecError(f"column {quoted(column)} is {describe(kind)}, which {value!r} is not. Nothing was deleted.")
