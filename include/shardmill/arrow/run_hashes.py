"""Hashing many runs of bytes at once with numpy, since neither Arrow nor xxhash has a call for that.

A run is filled up with zeros to whole words of 8 bytes. Its hash is the polynomial word[0] + word[1] * BASE +
word[2] * BASE**2 + ..., modulo 2**64.
"""

import math

import numpy as np
from numpy.typing import NDArray

Hashes = NDArray[np.uint64]
Bounds = range | NDArray[np.int64]  # where each run starts, from 0, and where the last ends; a range if all are alike

_BASE = 0x9E3779B97F4A7C15
_WORD = 8
_STEP_WORDS = 1 << 17  # hashed at a time, so that the temporaries stay in the processor's cache
_WIDTH_OVER_MEAN = 1.5  # a wider matrix is mostly padding, and a narrower one leaves more runs for the next
_POWERS = np.cumulative_prod(np.full(_STEP_WORDS, _BASE, np.uint64), include_initial=True)


def scale_bounds(bounds: Bounds, factor: int) -> Bounds:
    """Return the same runs, counted in a unit that is so many times smaller."""
    if isinstance(bounds, range) and factor:
        return range(0, bounds[-1] * factor + 1, bounds.step * factor)
    return np.asarray(np.multiply(bounds, factor))


def run_lengths(bounds: Bounds) -> NDArray[np.int64]:
    """Return the length of each run, or one length for numpy to broadcast if the bounds are a range."""
    return np.array([bounds.step]) if isinstance(bounds, range) else np.diff(bounds)


def hash_runs(data: NDArray[np.uint8], bounds: Bounds) -> Hashes:
    """Return the hash of each run. The runs cover all of `data`."""
    if isinstance(bounds, range):
        return _hash_equal_runs(data.reshape(-1, bounds.step))
    sizes = np.diff(bounds)
    longest, filled = int(sizes.max()), sizes > 0
    if longest * np.count_nonzero(filled) > len(data):
        return _hash_unequal_runs(data, bounds, sizes)
    hashes = np.zeros(len(sizes), np.uint64)
    if longest:
        hashes[filled] = _hash_equal_runs(data.reshape(-1, longest))
    return hashes


def _hash_equal_runs(runs: NDArray[np.uint8]) -> Hashes:
    """Multiply the matrix of words by the vector of powers."""
    if runs.shape[1] in (1, 2, 4, _WORD):
        return runs.view(f"<u{runs.shape[1]}").ravel().astype(np.uint64, copy=False)
    whole_words, last_bytes = divmod(runs.shape[1], _WORD)
    words = runs[:, : whole_words * _WORD].view(np.uint64)
    hashes = np.zeros(len(runs), np.uint64)
    for start in range(0, whole_words, _STEP_WORDS):
        step = words[:, start : start + _STEP_WORDS]
        hashes += np.einsum("ij,j->i", step, _POWERS[: step.shape[1]]) * _power(start)
    if last_bytes:
        last_words = np.zeros((len(runs), _WORD), np.uint8)
        last_words[:, :last_bytes] = runs[:, -last_bytes:]
        hashes += last_words.view(np.uint64).ravel() * _power(whole_words)
    return hashes


def _hash_unequal_runs(data: NDArray[np.uint8], bounds: NDArray[np.int64], sizes: NDArray[np.int64]) -> Hashes:
    """Take as many runs at a time as fit in a step. A run that is longer than a step goes alone."""
    hashes = np.empty(len(sizes), np.uint64)
    first = 0
    while first < len(sizes):
        start = bounds[first]
        stop = int(np.searchsorted(bounds, start + _STEP_WORDS * _WORD, side="right")) - 1
        if stop == first:
            stop += 1
            hashes[first:stop] = _hash_equal_runs(data[np.newaxis, start : bounds[stop]])
        else:
            step = slice(first, stop)
            room_to_overrun = np.empty(sizes[step].max() + _WORD, np.uint8)
            step_data = np.concatenate([data[start : bounds[stop]], room_to_overrun])
            hashes[step] = _hash_as_matrix(step_data, bounds[step] - start, sizes[step])
        first = stop
    return hashes


def _hash_as_matrix(data: NDArray[np.uint8], starts: NDArray[np.int64], sizes: NDArray[np.int64]) -> Hashes:
    """Copy each run into a row of a matrix that is wide enough for most. The ends of the others go into another."""
    longest = int(sizes.max())
    words_a_row = max(1, math.ceil(min(longest, _WIDTH_OVER_MEAN * sizes.mean()) / _WORD))
    width = words_a_row * _WORD
    words = _words_at(data, starts, width)
    ones_then_zeros = np.repeat(np.array([0xFF, 0], np.uint8), width)
    words &= _words_at(ones_then_zeros, np.maximum(width - sizes, 0), width)  # clears what follows each run
    hashes = _hash_equal_runs(words.view(np.uint8).reshape(-1, width))
    if longest > width:
        longer = np.flatnonzero(sizes > width)
        hashes[longer] += _hash_as_matrix(data, starts[longer] + width, sizes[longer] - width) * _power(words_a_row)
    return hashes


def _words_at(data: NDArray[np.uint8], starts: NDArray[np.int64], width: int) -> NDArray[np.uint64]:
    """Return `width` bytes from each start on. numpy copies them quickest as one opaque item."""
    windows = np.ndarray(len(data) - width + 1, f"V{width}", data, strides=(1,))
    return windows[starts].view(np.uint64)


def _power(exponent: int) -> np.uint64:
    return np.uint64(pow(_BASE, exponent, 2**64))
