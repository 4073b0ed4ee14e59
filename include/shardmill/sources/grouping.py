"""Grouping inputs into chunks, so that a finished chunk is recognised by its inputs and not by its position."""

import base64
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import count
from typing import TypeVar

import numpy as np
import xxhash

from shardmill.metadata.manifest import Receipt

Member = TypeVar("Member")


@dataclass(frozen=True)
class Finished:
    """The chunks that need not be made again, if their inputs are still the same."""

    receipts: Sequence[Receipt]  # of two that have a number or an input in common, the first is kept
    reserved: frozenset[int] = frozenset()  # numbers that no new chunk is to have


def input_key(description: str) -> int:
    """Return the number that stands for an input, given a text that changes whenever the input does."""
    return xxhash.xxh3_64_intdigest(description.encode(errors="surrogatepass"))


def pack_keys(keys: Iterable[int]) -> str:
    """Return the keys of a chunk's inputs in the form that a `Recipe` has."""
    return base64.b64encode(np.fromiter(keys, "<u8").tobytes()).decode()


def unpack_keys(packed: str) -> list[int]:
    keys: list[int] = np.frombuffer(base64.b64decode(packed), "<u8").tolist()
    return keys


def regroup(
    members: dict[int, Member], finished: Finished, group: Callable[[list[Member]], Iterable[Sequence[Member]]]
) -> dict[int, tuple[Member, ...]]:
    """Return the members of each chunk, by its number. `members` are given by their keys.

    A finished chunk whose members are all still there stays as it is. `group` divides the rest among new chunks.
    """
    left = dict(members)
    chunks: dict[int, tuple[Member, ...]] = {}
    for receipt in finished.receipts:
        keys = unpack_keys(receipt.made_from.inputs)
        if keys and receipt.chunk not in chunks and all(key in left for key in keys):
            chunks[receipt.chunk] = tuple(left.pop(key) for key in keys)
    free_numbers = _numbers_without({*chunks, *finished.reserved})
    for new_members in group(list(left.values())):
        chunks[next(free_numbers)] = tuple(new_members)
    return dict(sorted(chunks.items()))


def _numbers_without(taken: set[int]) -> Iterator[int]:
    """The lowest come first, so a run that is resumed numbers its chunks as one that never stopped."""
    return (number for number in count() if number not in taken)
