"""The distinct values of a column, and the order in which a page's dictionary has them."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

Unsigned = NDArray[np.unsignedinteger[Any]]
_MAX_ENTRIES = 1 << 18  # readers decode a dictionary whole, and other writers stop at about this size
_MAX_HASHED_VALUES = 1 << 24  # hashing takes several times the values' memory
_STEP = 1 << 17  # numpy widens indices to 8 bytes, which for so many stays in the cache


@dataclass(frozen=True)
class Dictionary:
    """The distinct values of an array, told apart by their bits."""

    entries: NDArray[Any]
    _codes: Unsigned  # for each value, a small number that only its equals share
    _index_of_code: Unsigned

    @classmethod
    def of(cls, values: NDArray[Any], sample: NDArray[Any]) -> Self | None:
        """Return None if there are too many distinct values, or a sample of them lets that be expected."""
        unsigned = np.dtype(f"u{values.itemsize}")
        coded = _coded(values.view(unsigned), sample.view(unsigned))
        if coded is None:
            return None
        codes, bits_of_code = coded
        counts = np.zeros(len(bits_of_code), np.int64)
        for start in range(0, len(codes), _STEP):
            counts += np.bincount(codes[start : start + _STEP], minlength=len(counts))
        by_frequency = np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)]
        index_of_code = np.zeros(len(counts), np.min_scalar_type(len(by_frequency) - 1))
        index_of_code[by_frequency] = np.arange(len(by_frequency))
        return cls(bits_of_code[by_frequency].view(values.dtype), codes, index_of_code)

    @property
    def width(self) -> int:
        """The fewest bits that hold an index."""
        return max(1, (len(self.entries) - 1).bit_length())

    def indices(self, start: int, stop: int) -> Unsigned:
        """Return where in `entries` each of these values is."""
        codes = self._codes[start:stop]
        indices = np.empty(len(codes), self._index_of_code.dtype)
        for first in range(0, len(codes), _STEP):
            step = slice(first, first + _STEP)
            np.take(self._index_of_code, codes[step], out=indices[step], mode="wrap")
        return indices


def _coded(bits: Unsigned, sample: Unsigned) -> tuple[Unsigned, Unsigned] | None:
    """Return a code for each value, and the value of each code. Small numbers are their own codes."""
    if sample.max() < _MAX_ENTRIES and (largest := int(bits.max())) < _MAX_ENTRIES:
        return bits, np.arange(largest + 1).astype(bits.dtype)
    _, counts = np.unique(sample, return_counts=True)
    new_value_rate = np.count_nonzero(counts == 1) / len(sample)  # Good and Turing's estimate
    if new_value_rate > 0.25 or len(bits) > _MAX_HASHED_VALUES:
        return None
    hashed = pc.dictionary_encode(pa.array(bits))
    if len(hashed.dictionary) > _MAX_ENTRIES:
        return None
    return np.asarray(hashed.indices).view(np.uint32), np.asarray(hashed.dictionary)
