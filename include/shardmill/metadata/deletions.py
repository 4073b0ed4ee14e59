"""The rules by which a dataset keeps rows out. A rule holds salted digests, and never the values themselves."""

import base64
import hashlib
import hmac
import os
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from operator import methodcaller
from typing import Literal, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from pyarrow import types
from pydantic import AwareDatetime

from shardmill.arrow.key_bytes import as_key_bytes, can_be_key
from shardmill.arrow.schemas import describe, dotted_names, quoted
from shardmill.arrow.selecting import filter_rows, take_rows
from shardmill.arrow.values import as_array
from shardmill.errors import DataError, SpecError
from shardmill.metadata.column_history import renamed_in
from shardmill.metadata.features import feature_of, label_names, named_labels
from shardmill.metadata.records import Name, Record
from shardmill.names import short_hash
from shardmill.runtime.caching import cached_property
from shardmill.runtime.units import list_some

MAX_DELETED_VALUES = 100_000  # in all the rules of a dataset, since they are part of its head
KEY_VARIABLE = "SHARDMILL_RULE_KEY"
_DIGEST_BYTES = 16

Mask = NDArray[np.bool_]


class RuleKeyError(SpecError):
    """A rule is keyed, and its secret is not at hand."""


class Deletion(Record):
    """No row may have any of some values in a column."""

    column: str  # with dots, a field of a struct
    salt: Name  # a dataset's rules share one, so that each key is hashed once
    digests: str = ""  # sorted, end to end, in base64
    time: AwareDatetime
    reason: str | None = None
    name: Name | None = None  # its id, which in format 3 follows from the salt
    names: tuple[str, ...] = ()  # if the column has had several. The first that some rows have is theirs
    check: Name | None = None  # by which the secret is known that the rule is keyed with
    form: Literal["NFD"] | None = None  # of values that are text, into which it is brought to find its other forms too
    classes: tuple[str, ...] = ()  # of values that are labels: what their numbers stand for
    is_purged: bool = False  # at this destination

    @property
    def id(self) -> str:
        return self.name or short_hash(self.salt)[:8]

    @property
    def is_keyed(self) -> bool:
        return self.check is not None

    @property
    def may_learn(self) -> bool:
        """One of format 3 finds more rows, under the same id, once its `delete` has been run again."""
        return self.name is None

    @property
    def values(self) -> int:
        return len(self._digest_set)

    @property
    def all_names(self) -> tuple[str, ...]:
        return self.names or (self.column,)

    def with_values(self, values: pa.Array, classes: Sequence[str]) -> Self:
        """Return the rule for just these values, keyed if there is a secret."""
        check = rule_key() and _signed("check", self.salt)[:16]
        form = "NFD" if types.is_string(values.type) else None
        rule = self._changed(name=self.id, check=check or None, form=form, classes=classes)
        digests = b"".join(sorted(set(rule._digests_of(rule.as_keys(values)).to_pylist())))
        return rule._changed(digests=base64.b64encode(digests).decode())

    def with_names(self, column: str, others: Iterable[str], in_use: Collection[str]) -> Self:
        """Give its column more names. Those that are `in_use` by other columns now count only where no other does."""
        names = sorted({column, *self.all_names, *others}, key=lambda name: (name in in_use, name != column, name))
        return self._changed(column=column, names=tuple(names) if len(names) > 1 else ())

    def renamed(self, rename: Mapping[str, str], before: pa.Schema, after: pa.Schema) -> Self:
        """Return the rule for a dataset whose columns have been altered."""
        own = self.name_in(before)
        return self.with_names(renamed_in(own, rename), (), dotted_names(after)) if own else self

    def name_in(self, schema: pa.Schema) -> str | None:
        """Return the name under which rows of this schema have the rule's column, if they do."""
        present = dotted_names(schema)
        return next((name for name in self.all_names if name in present), None)

    def keys_in(self, table: pa.Table) -> pa.Array:
        """Return each row's key. Where the table lacks the column, it is null."""
        name = self.name_in(table.schema)
        column = find_column(table, name) if name else None
        if name is None or column is None or types.is_null(column.type):
            return pa.nulls(len(table), pa.binary())
        if not can_be_key(column.type):
            raise DataError(
                f"column {quoted(name)} is {describe(column.type)}, so it is not known which rows the rule "
                f"{self.id} keeps out.",
                "Convert it to text, bytes, integers or dates, or lift the rule.",
            )
        return self.as_keys(column, classes_of(table.schema, name))

    def as_keys(self, values: pa.Array, classes: Sequence[str] = ()) -> pa.Array:
        """A label with these `classes` goes by its name, unless the rule is for plain numbers."""
        if classes and tuple(classes) != self.classes and (self.classes or self.form):
            values = named_labels(values, classes)
        if self.classes and types.is_string(values.type):
            values = pc.index_in(_decomposed(values), _decomposed(pa.array(self.classes)))
        return as_key_bytes(_decomposed(values) if self.form and types.is_string(values.type) else values)

    def matches(self, keys: pa.Array) -> Mask:
        """Say of each key whether the rule keeps it out."""
        return _matches([self], keys).get(self.id, np.zeros(len(keys), np.bool_))

    def secret_salt(self) -> str:
        """Return what goes before each key, or refuse if that takes a secret which is not at hand."""
        if self.check is None:
            return self.salt
        if not rule_key() or not _signed("check", self.salt).startswith(self.check):
            found = "holds another secret" if rule_key() else "is not set"
            raise RuleKeyError(
                f"the rule {self.id}, which keeps deleted rows out, is keyed, and {KEY_VARIABLE} {found}.",
                "Set it to the secret that `delete` was given, wherever rows are made or published.",
            )
        return _signed("salt", self.salt)

    @cached_property
    def _digest_set(self) -> pa.Array:
        data = base64.b64decode(self.digests)
        return pa.Array.from_buffers(pa.binary(_DIGEST_BYTES), len(data) // _DIGEST_BYTES, [None, pa.py_buffer(data)])

    def _digests_of(self, keys: pa.Array) -> pa.Array:
        """A quicker hash would not do: XXH3 of a short value can be reversed."""
        salted = pc.binary_join_element_wise(self.secret_salt().encode(), keys, b"").to_numpy(zero_copy_only=False)
        whole = pa.array(map(methodcaller("digest"), map(hashlib.sha256, salted)), pa.binary(), size=len(keys))
        return pc.binary_slice(whole, 0, _DIGEST_BYTES).cast(pa.binary(_DIGEST_BYTES))

    def _changed(self, **fields: object) -> Self:
        return self.model_validate(self.model_dump() | fields)


Deletions = Mapping[str, Deletion]  # by id


def rule_key() -> str:
    return os.environ.get(KEY_VARIABLE, "").strip()


def _signed(purpose: str, salt: str) -> str:
    return hmac.new(os.fsencode(rule_key()), f"{purpose} {salt}".encode(), "sha256").hexdigest()[:32]


def _decomposed(texts: pa.Array) -> pa.Array:
    return pc.utf8_normalize(texts, "NFD") if pc.all(pc.string_is_ascii(texts)).as_py() is False else texts


def classes_of(schema: pa.Schema, name: str) -> tuple[str, ...]:
    """Return the names of a label's classes, or none if the column, or with dots the field, is no label."""
    whole = whole_column(name, schema)
    return tuple(label_names(feature_of(schema.field(whole))).get(tuple(name.removeprefix(whole).split(".")[1:]), ()))


def find_column(table: pa.Table, name: str) -> pa.Array | None:
    """Return a column, or with dots a field of a struct, unless the table has no such."""
    if name in table.column_names:
        return as_array(table[name])
    first, *fields = name.split(".")
    column = as_array(table[first]) if first in table.column_names else None
    for field in fields:
        has_field = column is not None and types.is_struct(column.type) and field in column.type.names
        column = pc.struct_field(column, [field]) if has_field else None
    return column


def whole_column(name: str, schema: pa.Schema) -> str:
    """Return the column that has this name, or this field."""
    return name if name in schema.names else name.partition(".")[0]


def columns_of(rules: Deletions, schema: pa.Schema) -> list[str]:
    """Return the columns that must be read in order to apply the rules."""
    return sorted({whole_column(name, schema) for rule in rules.values() if (name := rule.name_in(schema))})


def find_rows(table: pa.Table, rules: Deletions) -> dict[str, Mask]:
    """Say, for each rule that keeps some of the rows out, which those are."""
    alike = defaultdict(list)
    for rule in rules.values():
        alike[rule.all_names, rule.salt, rule.check, rule.form, rule.classes].append(rule)
    return {name: mask for own in alike.values() for name, mask in _matches(own, own[0].keys_in(table)).items()}


def _matches(rules: list[Deletion], keys: pa.Array) -> dict[str, Mask]:
    """The rules all hash alike."""
    encoded = keys.dictionary_encode()
    if not len(encoded.dictionary):
        return {}
    digests = rules[0]._digests_of(encoded.dictionary)
    hits = filter_rows(digests, pc.is_in(digests, pa.concat_arrays([rule._digest_set for rule in rules])))
    return {
        rule.id: np.asarray(take_rows(pc.is_in(digests, rule._digest_set), encoded.indices).fill_null(False))
        for rule in (rules if len(hits) else ())
        if pc.any(pc.is_in(hits, rule._digest_set)).as_py()
    }


def divide_rows(table: pa.Table, rules: Deletions) -> tuple[pa.Table, dict[str, pa.Table]]:
    """Return the rows that may stay, and by rule those that may not. A row counts under its oldest rule."""
    found, left_out = find_rows(table, rules), {}
    stays = np.ones(len(table) if found else 0, np.bool_)
    for name in sorted(found, key=lambda name: (rules[name].time, name)):
        if (goes := found[name] & stays).any():
            left_out[name] = filter_rows(table, goes)
            stays &= ~goes
    return filter_rows(table, stays) if found else table, left_out


def check_rules_apply(rules: Deletions, schema: pa.Schema, known: Collection[str], where: str) -> None:
    """Refuse rows that lack a rule's column and have one that is not `known`, since that may be the same renamed."""
    new = [name for name in dotted_names(schema) if name not in known] if rules else []
    for rule in (rule for rule in rules.values() if new and not rule.name_in(schema)):
        raise DataError(
            f"{where}: the rows lack column {quoted(rule.column)}, by which the rule {rule.id} keeps deleted rows out, "
            f"and have the new column {list_some(list(map(quoted, new)))}, which may be the same renamed.",
            "If it is, give it the rule's name, or rename the dataset's with `shardmill alter --rename`. If it is not, "
            f"give the rows a column {quoted(rule.column)} of nulls, or lift the rule.",
        )


def check_classes_known(rules: Deletions, schema: pa.Schema, dataset: pa.Schema, where: str) -> None:
    """Refuse rows that number a label's classes anew, if a rule has only the numbers, as in format 3."""
    for rule in (rule for rule in rules.values() if not (rule.classes or rule.form)):
        own, now = (classes_of(one, name) if (name := rule.name_in(one)) else () for one in (schema, dataset))
        if own and own[: len(now)] != now:
            raise DataError(
                f"{where}: column {quoted(rule.column)} has other classes than before, and the rule {rule.id} knows "
                "only their numbers.",
                "Run its `delete` again, and it learns their names.",
            )
