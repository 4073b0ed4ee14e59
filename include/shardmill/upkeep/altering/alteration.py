"""What `alter` is asked to do, and what that means for a schema, a partition's records and the dataset's rules."""

from collections import Counter
from collections.abc import Collection

import pyarrow as pa
from pyarrow import types

from shardmill.arrow import schemas
from shardmill.arrow.schemas import describe, quoted
from shardmill.errors import SpecError
from shardmill.metadata.deletions import whole_column
from shardmill.metadata.features import feature_of, label_names
from shardmill.metadata.head import Head
from shardmill.metadata.paths import is_named_like_the_folders
from shardmill.names import MAX_COLUMNS, unknown_name
from shardmill.parquet.decoding import count_leaves
from shardmill.runtime.units import list_some
from shardmill.spec import Column
from shardmill.spec.keys import Columns, Section


class Alteration(Section):
    """Columns are dropped, renamed, added and then declared. `using` and `drop` have the names from before."""

    using: tuple[str, ...] = ()
    rename: dict[str, str] = {}
    drop: tuple[str, ...] = ()
    columns: Columns = {}
    added: tuple[str, ...] = ()  # what the function returns, once it has been called
    shown_as: dict[str, str] = {}  # in a repeat, the name by which the function knows a column that has been renamed

    def having(self, **fields: object) -> "Alteration":
        return self.model_copy(update=fields)

    def new_name(self, column: str) -> str | None:
        return None if column in self.drop else self.rename.get(column, column)

    def keeps_values_as(self, column: str) -> str | None:
        name = self.new_name(column)
        return None if name in self.casts else name

    @property
    def casts(self) -> dict[str, Column]:
        """What is declared of the columns that are there already."""
        return {name: column for name, column in self.columns.items() if name not in self.added}

    def surviving(self, schema: pa.Schema) -> pa.Schema:
        return pa.schema(field.with_name(name) for field in schema if (name := self.new_name(field.name)))

    def changes(self, schema: pa.Schema, with_casts: bool) -> bool:
        """Whether a shard of this schema has to be rewritten."""
        names = self.surviving(schema).names
        is_cast = with_casts and not self.casts.keys().isdisjoint(names)
        return names != schema.names or is_cast or not set(self.added) <= set(names)

    def schema_after(self, schema: pa.Schema, made: pa.Schema) -> pa.Schema:
        """`made` has the columns that are cast or added."""
        kept = self.surviving(schema)
        fields = [made.field(field.name) if field.name in self.casts else field for field in kept]
        return pa.schema([*fields, *(made.field(name) for name in self.added if name not in kept.names)])

    def repeated(self, head: Head, own: Collection[str]) -> "Alteration":
        """Return what is left of this once it has been done, and has added the columns `own`.

        A name that it has given now means the new column. Its function gets the columns as it did the first time.
        """
        given, columns = head.column_history.given, head.arrow_schema.names
        rename = {old: new for old, new in self.rename.items() if old not in given}
        now = {old: head.column_history.renamed.get(old, old) for old in self.using or self.rename}
        using = now.values() if self.using else [name for name in columns if name not in own]
        return self.having(
            rename=rename,
            drop=tuple(one for one in self.drop if one not in given),
            using=tuple(using),
            shown_as={new: old for old, new in now.items()},
        )

    def check_can_fill_in(self, head: Head, own: Collection[str]) -> None:
        for name in (name for name in self.using if name in own or name not in head.arrow_schema.names):
            raise SpecError(
                f"later partitions lack column {list_some(list(map(quoted, own)))}, but the function reads column "
                f"{quoted(name)}, which has been dropped. Nothing was altered.",
                "A column that is to be filled in needs its inputs in the dataset: keep them by --rename, not --drop.",
            )

    def with_new_values(self, before: pa.Schema, made: pa.Schema) -> list[str]:
        """Return the columns in which a row can no longer be found by the value that it had."""
        old = self.surviving(before)
        converted = [name for name in self.casts if not _keeps_keys(old.field(name), made.field(name))]
        return [*self.added, *converted]

    def check_names(self, head: Head) -> None:
        """Refuse a column that the dataset does not have."""
        known = head.arrow_schema.names
        for option, names in (("using", self.using), ("rename", self.rename), ("drop", self.drop)):
            for name in (name for name in names if name not in known):
                raise SpecError(f"--{option}: column {unknown_name(name, known)}")
        for name in self.rename.keys() & set(self.drop):
            raise SpecError(f"column {quoted(name)} is both renamed and dropped.")
        if self.rename and self.rename.keys() == set(self.rename.values()):
            raise SpecError(
                "--rename leaves the dataset with the same names, so nothing would show which column is which.",
                "To swap two names, first give one of the columns a third.",
            )

    def check_result(self, head: Head, made: pa.Schema) -> None:
        """Refuse what would leave the dataset unsound, or its rules and splits without their keys."""
        before, history = head.arrow_schema, head.column_history
        surviving = self.surviving(before).names
        for name in (name for name in self.casts if name not in surviving):
            raise SpecError(f"column {unknown_name(name, [*surviving, *self.added])}")
        for name in (name for name in self.added if name in surviving and name not in history.added):
            raise SpecError(
                f"the function returns column {quoted(name)}, which the dataset has already.",
                f"Return only the new columns. To replace that one, add --drop {name}.",
            )
        for name in (
            name for name in (*self.added, *self.rename.values()) if is_named_like_the_folders(name) or not name
        ):
            raise SpecError(f"a column cannot be named {quoted(name)}, which DuckDB and Polars would misread.")
        each = [self.schema_after(schemas.load(text), made) for text in head.schemas.values()]
        for schema in each:
            for name in (name for name, count in Counter(schema.names).items() if count > 1):
                raise SpecError(f"two columns would be named {quoted(name)}.", "Drop or rename one of them as well.")
            if not 0 < count_leaves(schema) <= MAX_COLUMNS:
                raise SpecError(
                    f"a dataset has from 1 to {MAX_COLUMNS:,} columns, and {count_leaves(schema):,} would be left."
                )
        after = schemas.unify([*each, made], "the altered dataset", grow=True)
        self._check_keys(head, after)

    def check_keeps_rules(self, head: Head) -> None:
        for rule in head.deletions.values():
            if (name := rule.name_in(head.arrow_schema)) and whole_column(name, head.arrow_schema) in self.drop:
                raise SpecError(
                    f"column {quoted(name)} cannot be dropped, since the rule {rule.id} keeps deleted rows out by it.",
                    "If such rows can no longer come, first lift the rule with `shardmill delete --lift`.",
                )

    def _check_keys(self, head: Head, after: pa.Schema) -> None:
        before = head.arrow_schema
        keys = {rule.name_in(before): f"the rule {rule.id}" for rule in head.deletions.values()}
        keys |= {origin.split_rule.by: "`split_by`" for _, origin in head.split_rules()}
        for key, user in keys.items():
            name = key and self.new_name(whole_column(key, before))
            if not key or name not in self.casts or key not in before.names:
                continue
            old, new = before.field(key), after.field(name)
            if not _keeps_keys(old, new) or self.casts[name].rounding:
                raise SpecError(
                    f"column {quoted(key)} is the key of {user}, which would no longer know its values as "
                    f"{self.casts[name].dtype or describe(new.type)}.",
                    "Leave it as it is, and add a converted column beside it with --add.",
                )

    def moot_settings(self) -> Collection[str]:
        """The keys of a recipe's basis that a spec may have to change, in order to go on."""
        keys = {"columns"}
        keys |= {"reading", "split_by", "tokens"} if self.rename or self.drop else set()
        return keys | {"allow_new_columns"} if self.added else keys


def _keeps_keys(old: pa.Field, new: pa.Field) -> bool:
    """A number stays the same in any integer type and as text, and a label when classes are appended."""
    old_classes, new_classes = (label_names(feature_of(field)).get((), []) for field in (old, new))
    if old_classes or new_classes:
        return bool(old_classes) and new_classes[: len(old_classes)] == old_classes
    is_number = types.is_integer(old.type) and (types.is_integer(new.type) or types.is_string(new.type))
    return bool(is_number or (old.type, old.metadata) == (new.type, new.metadata))
