"""`shardmill.pack`: documents of tokens, laid end to end and cut into rows of one length."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sized
from numbers import Integral, Real
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shardmill.arrow.schemas import describe, is_any_list, quoted, tensor_parts
from shardmill.arrow.values import as_array, can_hold, lengths
from shardmill.convert.batches import is_batch, tables_of
from shardmill.convert.hf_datasets import batches_in
from shardmill.errors import DataError, SpecError
from shardmill.runtime.units import list_some

_ADDED = ("position_ids", "segment_ids")
PerToken = dict[str, NDArray[Any]]  # for each packed column, a value for each token
IsFirst = NDArray[np.bool_]  # for each token, whether it starts a document


def pack(
    batches: Any, column: str, length: int, pad: int = 0, along: Mapping[str, float | None] | None = None
) -> Iterator[PerToken]:
    """Yield rows of `length` tokens, in batches for a generator or `push`. Only the very last row is padded.

    A document that does not fit goes on in the next row. In each row, `segment_ids` numbers the documents from 1,
    with 0 for padding, and `position_ids` counts from 0 within each.

    Args:
        batches: One batch or an iterable of batches, of any kind that `push` takes.
        column: Its rows are lists of integers. The result has it under the same name and in the same dtype.
        length: The tokens in each row.
        pad: The token that fills the last row.
        along: Every other column that has a value for each token, with the value that pads it, or None to leave it out.
    """
    if not isinstance(length, Integral) or length < 1:
        raise SpecError(f"`length` must be an integer of at least 1, found {length!r}.")
    if not isinstance(pad, Integral):
        raise SpecError(f"`pad` must be a token's number, found {pad!r}.")
    along = {} if along is None else along
    if (
        not isinstance(along, Mapping)
        or column in along
        or not all(isinstance(one, Real | None) for one in along.values())
    ):
        raise SpecError(f'`along` gives other columns their padding, as in {{"labels": -100}}, found {along!r:.80}.')
    pads: dict[str, float] = {column: int(pad)} | {name: value for name, value in along.items() if value is not None}
    if taken := [name for name in pads if name in _ADDED]:
        raise SpecError(f"`pack` adds the column {quoted(taken[0])}, so it cannot pack one of that name.")
    tables = _tables([batches] if is_batch(batches) else batches, list(pads), left_out=along.keys() - pads.keys())
    return _pack(filter(None, (_documents(table, list(pads)) for table in tables)), pads, int(length))


def _tables(batches: Iterable[Any], packed: list[str], left_out: set[str]) -> Iterator[pa.Table]:
    """Of a dict, only those columns are converted that are packed, or that may have a value for each token."""
    masks = ("attention_mask", f"{packed[0]}_mask")
    for batch in (part for given in batches for part in batches_in(given)):
        if isinstance(batch, Mapping) and batch.keys() >= set(packed):
            first = _length_of_first_row(batch[packed[0]])
            alike = [name for name in batch if name not in left_out and _length_of_first_row(batch[name]) == first]
            alike += [name for name in masks if name in batch]
            batch = {name: batch[name] for name in packed + alike}
        for table in tables_of(batch, {}):
            if missing := [name for name in packed if name not in table.column_names]:
                raise DataError(
                    f"there is no column {quoted(missing[0])} to pack. There are {list_some(table.column_names)}."
                )
            for name in (name for name in masks if name in table.column_names):
                if is_any_list(table[name].type) and not np.all(as_array(table[name]).flatten()):
                    raise DataError(
                        f"column {quoted(name)} marks some tokens as padding, which would be packed as text.",
                        "Give `pack` the rows without padding.",
                    )
            yield table.drop_columns(list(left_out & set(table.column_names)))


def _length_of_first_row(column: Any) -> int | None:
    row = next(iter(column), None) if isinstance(column, Collection) else None
    row = row.as_py() if isinstance(row, pa.Scalar) else row
    is_text_or_scalar = isinstance(row, str | bytes | Mapping) or getattr(row, "ndim", 1) == 0
    return len(row) if isinstance(row, Sized) and not is_text_or_scalar else None


def _documents(table: pa.Table, packed: list[str]) -> tuple[PerToken, IsFirst] | None:
    """Return the tokens of a table's documents, end to end, unless it has none."""
    column = packed[0]
    if pa.types.is_null(tensor_parts(table[column].type)[0]):
        return None
    tokens = {name: _flat_values(name, as_array(table[name]), must_be_integers=name == column) for name in packed}
    counts = lengths(table[column])
    for field in table.schema:
        is_as_long = is_any_list(field.type) and np.array_equal(lengths(table[field.name]), counts)
        if field.name in packed and not is_as_long:
            raise DataError(f"column {quoted(field.name)} has rows that are not as long as those of {quoted(column)}.")
        if field.name not in packed and is_as_long and counts.any():
            raise DataError(
                f"column {quoted(field.name)} has a value for each token, and would be lost.",
                f"Pack it too, with the value that pads it, as in along={{{quoted(field.name)}: -100}}. "
                "With None for that value, it is left out.",
            )
    is_first = np.zeros(len(tokens[column]), bool)
    is_first[(np.cumsum(counts) - counts)[counts > 0]] = True
    return tokens, is_first


def _flat_values(name: str, lists: pa.Array, must_be_integers: bool) -> NDArray[Any]:
    leaf, shape = tensor_parts(lists.type)
    is_other_number = not must_be_integers and (pa.types.is_floating(leaf) or pa.types.is_boolean(leaf))
    if len(shape) != 1 or not (pa.types.is_integer(leaf) or is_other_number) or (values := lists.flatten()).null_count:
        raise DataError(
            f"column {quoted(name)} must hold lists of {'integers' if must_be_integers else 'numbers'} without nulls, "
            f"but is {describe(lists.type)}."
        )
    return np.asarray(values)


def _pack(documents: Iterable[tuple[PerToken, IsFirst]], pads: Mapping[str, float], length: int) -> Iterator[PerToken]:
    left: PerToken = {}  # less than a row
    left_is_first = np.zeros(0, bool)
    for tokens, is_first in documents:
        for name, values in tokens.items():
            if not can_hold(values.dtype, pads[name]):
                raise SpecError(f"the padding is {pads[name]}, which {quoted(name)} of {values.dtype} cannot hold.")
            if left and values.dtype != left[name].dtype:
                raise DataError(
                    f"column {quoted(name)} has {values.dtype} here but {left[name].dtype} in earlier rows."
                )
        if left:
            tokens = {name: np.concatenate([left[name], values]) for name, values in tokens.items()}
            is_first = np.concatenate([left_is_first, is_first])
        end = len(is_first) // length * length
        left, left_is_first = {name: values[end:].copy() for name, values in tokens.items()}, is_first[end:]
        if end:
            rows = {name: values[:end].reshape(-1, length) for name, values in tokens.items()}
            yield rows | _marks(is_first[:end].reshape(-1, length))
    if len(left_is_first):
        last = {name: values[None] for name, values in left.items()} | _marks(left_is_first[None])
        padding = ((0, 0), (0, length - len(left_is_first)))
        yield {name: np.pad(values, padding, constant_values=pads.get(name, 0)) for name, values in last.items()}


def _marks(is_first: IsFirst) -> PerToken:
    """A row's first token starts a segment too, since a model sees nothing of the row before."""
    places = np.arange(is_first.shape[1], dtype=np.int32)
    starts = is_first | (places == 0)
    positions = places - np.maximum.accumulate(np.where(starts, places, 0), axis=1)
    return dict(zip(_ADDED, (positions, np.cumsum(starts, axis=1, dtype=np.int32)), strict=True))
