"""The distinct values of a column, and the order in which a page's dictionary has them."""

import math
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from shardmill.arrow.selecting import look_up

Unsigned = NDArray[np.unsignedinteger[Any]]
_MAX_ENTRIES = 1 << 18  # readers decode a dictionary whole, and other writers stop at about this size
_MAX_CODE_BITS = 20  # there is a count for each code
_MAX_HASHED_VALUES = 1 << 24  # hashing takes several times the values' memory
_STEP = 1 << 19  # numpy widens codes to 8 bytes, which for so many stays in the cache
_ROUNDS = 4


@dataclass(frozen=True)
class Dictionary:
    """The distinct values of an array, told apart by their bits, with an index for each."""

    entries: NDArray[Any]
    width: int  # of an index, in bits
    counts: NDArray[np.int64]  # of the values, the commonest first
    _codes: Unsigned  # for each value, a small number that only its equals share
    _index_of_code: Unsigned

    @classmethod
    def of(cls, values: NDArray[Any], sample: NDArray[Any]) -> Self | None:
        """The commonest value comes first. Return None if there are too many, or a sample lets that be expected."""
        unsigned = np.dtype(f"u{values.itemsize}")
        coded = _coded(values.view(unsigned), sample.view(unsigned))
        if coded is None:
            return None
        codes, bits_of_code = coded
        counts = np.zeros(len(bits_of_code), np.int64)
        step = max(_STEP, 2 * len(counts))
        for start in range(0, len(codes), step):
            counts += np.bincount(codes[start : start + step].astype(np.intp), minlength=len(counts))
        used = np.flatnonzero(counts)
        if len(used) > _MAX_ENTRIES:
            return None
        by_frequency = used[np.argsort(-counts[used], kind="stable")]
        index_of_code = np.zeros(len(counts), np.min_scalar_type(len(used) - 1))
        index_of_code[by_frequency] = np.arange(len(used))
        width = max(1, (len(used) - 1).bit_length())
        return cls(bits_of_code[by_frequency].view(values.dtype), width, counts[by_frequency], codes, index_of_code)

    def aligned(self) -> Self:
        """Return it with indices of whole bytes. They take more room at first, but zstd gets more out of them."""
        if not 8 < self.width <= 16:
            return replace(self, width=8 * math.ceil(self.width / 8))
        places = _pairs_of_common_bytes(self.counts)
        entries = np.zeros(int(places.max()) + 1, self.entries.dtype)  # nothing points to the gaps
        entries[places] = self.entries
        return replace(self, entries=entries, width=16, _index_of_code=places[self._index_of_code])

    def indices(self, values: slice) -> Unsigned:
        """Return where in `entries` each of these values is."""
        return look_up(self._index_of_code, self._codes[values])


def _pairs_of_common_bytes(counts: NDArray[np.int64]) -> NDArray[np.uint16]:
    """Return an index for each of these falling counts, such that the commonest get those that zstd codes shortest.

    zstd codes both bytes of an index by one table of their frequencies. So the pairs of bytes are handed out by the
    product of those frequencies, which changes them, until they have settled. That comes within 1% of the entropy.
    """
    frequencies = 1 - np.square(np.arange(256) / 256)  # from an even start they settle soonest
    for _ in range(_ROUNDS):
        products = np.outer(frequencies, frequencies).astype(np.float32).ravel()
        upper_bits = (products.view(np.uint32) >> 15).astype(np.uint16)  # in the same order, and far quicker to sort
        places = np.argsort(~upper_bits, kind="stable")[: len(counts)]
        frequencies = 1 + np.bincount(places & 0xFF, counts, 256) + np.bincount(places >> 8, counts, 256)
    return places.astype(np.uint16)


def _coded(bits: Unsigned, sample: Unsigned) -> tuple[Unsigned, Unsigned] | None:
    """Return a code for each value, and the value of each code.

    Small numbers are their own codes. So are the upper bits of floats that have no others, as after rounding.
    """
    if sample.max() < _MAX_ENTRIES and (largest := int(bits.max())) < _MAX_ENTRIES:
        return bits, np.arange(largest + 1).astype(bits.dtype)
    most_code_bits = min(_MAX_CODE_BITS, max(16, len(bits).bit_length() - 2))
    if _upper_bits_in_use(sample) <= most_code_bits and (code_bits := _upper_bits_in_use(bits)) <= most_code_bits:
        shift = 8 * bits.itemsize - code_bits
        codes = np.empty(len(bits), np.min_scalar_type(2**code_bits - 1))
        np.right_shift(bits, shift, out=codes, casting="unsafe")
        return codes, (np.arange(1 << code_bits, dtype=np.uint64) << np.uint64(shift)).astype(bits.dtype)
    _, counts = np.unique(sample, return_counts=True)
    new_value_rate = np.count_nonzero(counts == 1) / len(sample)  # Good and Turing's estimate
    if new_value_rate > 0.25 or len(bits) > _MAX_HASHED_VALUES:
        return None
    hashed = pc.dictionary_encode(pa.array(bits))
    return np.asarray(hashed.indices).view(np.uint32), np.asarray(hashed.dictionary)


def _upper_bits_in_use(bits: Unsigned) -> int:
    """Return how many are left without the lowest ones that are zero in every value."""
    return len(f"{int(np.bitwise_or.reduce(bits)):0{8 * bits.itemsize}b}".rstrip("0"))
