"""Columns that are declared `label`: names or numbers become the numbers of a `ClassLabel`."""

import re
from collections.abc import Sequence

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from shardmill.arrow.nesting import RowOf
from shardmill.arrow.pandas_import import to_python
from shardmill.arrow.schemas import describe, quoted
from shardmill.arrow.selecting import take_rows
from shardmill.errors import DataError, RowError
from shardmill.metadata.features import Feature, LabelNames, for_every_item, label_feature, label_names, map_marked
from shardmill.runtime.units import list_some

UNLABELLED = -1  # how `datasets` marks the rows of a test split


def number_labels(column: str, array: pa.Array, names: Sequence[str], own: LabelNames) -> tuple[pa.Array, Feature]:
    """Return a column of labels as int64, and its feature. `own` has the names that the column came with."""
    labels = _Labels(column, names, next(iter(own.values()), []))
    feature = for_every_item(label_feature(list(names)), array.type)
    return map_marked(array, feature, lambda _, values, row_of: labels.numbers(values, row_of)), feature


def check_same_labels(column: str, own: LabelNames, known: Feature | None) -> None:
    """Refuse numbers that stand for other classes than they do under `known`, the feature of the rows so far."""
    for path, known_names in label_names(known).items():
        if own.get(path, known_names) == known_names:
            continue
        is_in_struct = any(path)
        advice = "Renumber it" if is_in_struct else "To renumber it by name, declare it as `label`"
        raise DataError(
            f"column {quoted(column)} has other class labels ({_list_names(own[path])}) than in earlier rows "
            f"({_list_names(known_names)}). {advice} with the earlier names."
        )


def _are_placeholders(names: Sequence[str]) -> bool:
    """Whether these only count the classes, as `datasets` and `transformers` do where nobody has named them."""
    return all(name in (str(number), f"LABEL_{number}") for number, name in enumerate(names))


def _list_names(names: Sequence[str]) -> str:
    return list_some([quoted(name) for name in names], 5)


class _Labels:
    def __init__(self, column: str, names: Sequence[str], own_names: list[str]) -> None:
        self._column = column
        self._names = names
        is_unnamed = _are_placeholders(own_names) and set(own_names).isdisjoint(names)
        self._own_names = [] if is_unnamed else own_names
        self._positions = {name: number for number, name in enumerate(names)}
        # With names such as 1 to 5, the number 2 could be the second label or the third.
        self._numbers_are_ambiguous = any(
            re.fullmatch(r"-?[0-9]+", name) and -1 <= int(name) <= len(names) and int(name) != number
            for name, number in self._positions.items()
        )

    def numbers(self, values: pa.Array, row_of: RowOf) -> pa.Array:
        """Look each value up among those that are allowed, which also checks it."""
        if values.null_count == len(values):
            return pa.nulls(len(values), pa.int64())
        if types.is_string(values.type):
            allowed = self._by_text()
            places = pc.index_in(values, pa.array(allowed.keys(), pa.string()))
            numbers = pa.array(allowed.values(), pa.int64())
        elif types.is_integer(values.type) or types.is_floating(values.type):
            by_number = self._by_number()
            places = pc.index_in(values.cast(pa.float64(), safe=False), pa.array(map(float, by_number), pa.float64()))
            numbers = pa.array(by_number.values(), pa.int64())
        else:
            raise DataError(
                f"column {quoted(self._column)} is declared label, which takes names or numbers, but it is "
                f"{describe(values.type)}. Convert it to text or integers."
            )
        if places.null_count > values.null_count:
            first = pc.index(pc.and_(places.is_null(), values.is_valid()), True).as_py()
            raise RowError(row_of(first), self._refusal(to_python(values.slice(first, 1))[0]))
        return take_rows(numbers, places)

    def _by_text(self) -> dict[str, int | None]:
        """Numbers come as text from a CSV file, and so does an empty cell."""
        allowed: dict[str, int | None] = {"": None}
        if not self._numbers_are_ambiguous:
            allowed |= {str(number): number for number in range(UNLABELLED, len(self._names))}
        return allowed | self._positions

    def _by_number(self) -> dict[int, int]:
        if self._own_names:  # the column says what its numbers mean
            known = {old: self._positions[name] for old, name in enumerate(self._own_names) if name in self._positions}
            return {UNLABELLED: UNLABELLED, **known}
        if self._numbers_are_ambiguous:
            raise DataError(
                f"column {quoted(self._column)} holds numbers, and so do its label names ({_list_names(self._names)}), "
                "so a value could be a name or a position. Convert the column to text to have it read as names."
            )
        return {number: number for number in range(UNLABELLED, len(self._names))}

    def _refusal(self, value: str | float) -> str:
        if not isinstance(value, str) and value in range(len(self._own_names)):
            return (
                f"column {quoted(self._column)} has {quoted(self._own_names[int(value)]):.80}, by the names that it "
                f"came with, which is not one of its declared labels ({_list_names(self._names)}). Spell `names` as "
                f"the input does ({_list_names(self._own_names)}), or convert the column to text with the declared "
                "names."
            )
        found = quoted(value) if isinstance(value, str) else str(value)
        return (
            f"column {quoted(self._column)} has {found:.80}, which is not one of its labels "
            f"({_list_names(self._names)}) or a number from 0 to {len(self._names) - 1}. Correct it, or add it to "
            "`names`."
        )
