"""What a spec and its generator must give once the dataset has been altered."""

from typing import Any

import pyarrow as pa

from shardmill.arrow.schemas import describe, quoted
from shardmill.metadata.column_history import renamed_in
from shardmill.metadata.head import Head
from shardmill.spec import Spec
from shardmill.spec.keys import ReadOptions
from shardmill.upkeep.altering.alteration import Alteration


def generator_changes(alteration: Alteration, after: pa.Schema, spec: Spec | None) -> list[str]:
    if spec and not spec.source.python:
        return []
    return [
        *(f"no column {quoted(name)}" for name in alteration.drop if name not in after.names),
        *(f"{quoted(new)} in place of {quoted(old)}" for old, new in alteration.rename.items()),
        *(f"{quoted(name)} as {describe(after.field(name).type)}" for name in alteration.added),
    ]


def spec_changes(alteration: Alteration, head: Head, spec: Spec | None) -> dict[str, Any]:
    """Return the new value of each key that has to change. Without a spec, they are those for one of files."""
    then: dict[str, Any] = {"columns": {}, "source.drop": [], "source.rename": {}, "allow_new_columns": False}
    now: dict[str, Any] = {}
    if spec:
        values = spec.model_dump(mode="json", include={"columns", "checks"}, exclude_defaults=True)
        then |= {
            "columns": values.get("columns", {}),
            "checks.columns": values.get("checks", {}).get("columns", {}),
            "split_by": spec.split_by,
            "tokens": spec.tokens and spec.tokens.model_dump(),
            "source.drop": list(spec.source.drop),
            "source.rename": spec.source.rename,
            "allow_new_columns": spec.allow_new_columns,
        }
        now["checks.columns"] = _by_new_names(then["checks.columns"], alteration)
        now["split_by"] = spec.split_by and _new_name(spec.split_by, alteration)
        counted = spec.tokens and alteration.new_name(spec.tokens.column)
        now["tokens"] = then["tokens"] | {"column": counted} if counted else None
    has_generator = bool(spec and spec.source.python)
    now["columns"] = _by_new_names(then["columns"], alteration)
    for name, column in (alteration.columns if has_generator else alteration.casts).items():
        earlier = now["columns"].get(name, {})
        kept = {key: value for key, value in earlier.items() if key == "shape" or not column.dtype}
        now["columns"][name] = kept | column.model_dump(mode="json", exclude_defaults=True)
    if not has_generator:
        now |= _reading(alteration, head, spec.source if spec else ReadOptions())
        now["allow_new_columns"] = then["allow_new_columns"] or bool(alteration.added)
    return {key: value for key, value in now.items() if value != then[key]}


def _reading(alteration: Alteration, head: Head, options: ReadOptions) -> dict[str, Any]:
    """Those keys go by the names in the files, which have no column that `alter` has added."""
    in_files = {new: old for old, new in options.rename.items()}
    own = [name for name in head.arrow_schema.names if name not in head.column_history.added]
    new_names = {in_files.get(name, name): alteration.new_name(name) for name in own}
    return {
        "source.drop": [*options.drop, *(old for old, new in new_names.items() if not new and old not in options.drop)],
        "source.rename": {old: new for old, new in new_names.items() if new and new != old},
    }


def _by_new_names(by_column: dict[str, Any], alteration: Alteration) -> dict[str, Any]:
    return {new: value for name, value in by_column.items() if (new := _new_name(name, alteration))}


def _new_name(column: str, alteration: Alteration) -> str | None:
    is_dropped = column in alteration.drop or column.partition(".")[0] in alteration.drop
    return None if is_dropped else renamed_in(column, alteration.rename)
