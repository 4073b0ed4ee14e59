"""The rules by which a dataset keeps rows out. A rule holds salted digests, and never the values themselves."""

import base64
import hashlib
from collections.abc import Mapping, Sequence
from datetime import datetime
from operator import methodcaller
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from pyarrow import types
from pydantic import AwareDatetime

from shardmill.arrow.key_bytes import as_key_bytes, can_be_key
from shardmill.arrow.schemas import describe, quoted
from shardmill.arrow.selecting import filter_rows, take_rows
from shardmill.arrow.values import as_array
from shardmill.errors import DataError
from shardmill.metadata.records import Name, Record
from shardmill.names import short_hash
from shardmill.runtime.caching import cached_property

MAX_DELETED_VALUES = 100_000  # in all the rules of a dataset, since they are part of its head
_DIGEST_BYTES = 16


class Deletion(Record):
    """No row may have any of some values in a column."""

    column: str  # with dots, a field of a struct
    salt: Name
    digests: str  # sorted, end to end, in base64
    time: AwareDatetime
    reason: str | None = None

    @classmethod
    def of(cls, column: str, keys: pa.Array, salt: str, time: datetime, reason: str | None) -> Self:
        digests = b"".join(sorted(set(_digests(salt, keys).to_pylist())))
        return cls(column=column, salt=salt, digests=base64.b64encode(digests).decode(), time=time, reason=reason)

    @property
    def id(self) -> str:
        return short_hash(self.salt)[:8]

    @cached_property
    def _digest_set(self) -> pa.Array:
        data = base64.b64decode(self.digests)
        return pa.Array.from_buffers(pa.binary(_DIGEST_BYTES), len(data) // _DIGEST_BYTES, [None, pa.py_buffer(data)])

    @property
    def values(self) -> int:
        return len(self._digest_set)

    def source_column(self, names: Sequence[str]) -> str | None:
        """Return the column that must be read in order to apply the rule, if it is among these."""
        return next((name for name in (self.column, self.column.partition(".")[0]) if name in names), None)

    def keys_in(self, table: pa.Table) -> pa.Array:
        """Return each row's key. Where the table lacks the column, it is null."""
        column = find_column(table, self.column)
        if column is None or types.is_null(column.type):
            return pa.nulls(len(table), pa.binary())
        if not can_be_key(column.type):
            raise DataError(
                f"column {quoted(self.column)} is {describe(column.type)}, so it is not known which rows the rule "
                f"{self.id} keeps out.",
                "Convert it to text, bytes, integers or dates, or lift the rule.",
            )
        return as_key_bytes(column)

    def matches(self, keys: pa.Array) -> NDArray[np.bool_]:
        """Say of each key whether the rule keeps it out."""
        encoded = keys.dictionary_encode()
        is_deleted = pc.is_in(_digests(self.salt, encoded.dictionary), self._digest_set)
        return np.asarray(take_rows(is_deleted, encoded.indices).fill_null(False))


Deletions = Mapping[str, Deletion]  # by id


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


def divide_rows(table: pa.Table, deletions: Deletions) -> tuple[pa.Table, dict[str, pa.Table]]:
    """Return the rows that may stay, and by rule those that may not. A row counts under its oldest rule."""
    left_out = {}
    for rule in sorted(deletions.values(), key=lambda rule: (rule.time, rule.id)):
        is_deleted = rule.matches(rule.keys_in(table))
        if is_deleted.any():
            left_out[rule.id] = filter_rows(table, is_deleted)
            table = filter_rows(table, ~is_deleted)
    return table, left_out


def _digests(salt: str, keys: pa.Array) -> pa.Array:
    """A quicker hash would not do: XXH3 of a short value can be reversed."""
    salted = pc.binary_join_element_wise(salt.encode(), keys, b"").to_numpy(zero_copy_only=False)
    whole = pa.array(map(methodcaller("digest"), map(hashlib.sha256, salted)), pa.binary(), size=len(keys))
    return pc.binary_slice(whole, 0, _DIGEST_BYTES).cast(pa.binary(_DIGEST_BYTES))
