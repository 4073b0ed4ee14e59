"""Hashing many runs of bytes at once with numpy, since neither Arrow nor xxhash has a call for that.

A run is filled up with zeros to whole words of 8 bytes. Its hash is the polynomial word[0] + word[1] * BASE +
word[2] * BASE**2 + ..., modulo 2**64. There are two ways to work that out, and both give the same result.
"""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

Hashes = NDArray[np.uint64]
Bounds = range | NDArray[np.int64]  # where each run starts, from 0, and where the last ends; a range if all are alike

_BASE = 0x9E3779B97F4A7C15
_WORD = 8
_STEP_WORDS = 1 << 16  # hashed at a time, so that the temporaries stay in the processor's cache


def _powers_of(base: int) -> Hashes:
    factors = np.full(_STEP_WORDS + 1, base, np.uint64)
    factors[0] = 1
    return np.cumprod(factors)


_POWERS, _INVERSE_POWERS = _powers_of(_BASE), _powers_of(pow(_BASE, -1, 2**64))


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
    word_bounds = np.concatenate([[0], np.cumsum((sizes + _WORD - 1) >> 3)])
    hashes = np.empty(len(sizes), np.uint64)
    first = 0
    while first < len(sizes):
        stop = int(np.searchsorted(word_bounds, word_bounds[first] + _STEP_WORDS, side="right")) - 1
        if stop == first:
            stop += 1
            hashes[first:stop] = _hash_equal_runs(data[np.newaxis, bounds[first] : bounds[stop]])
        else:
            step = slice(first, stop + 1)
            hashes[first:stop] = _hash_step(data, bounds[step], word_bounds[step] - word_bounds[first])
        first = stop
    return hashes


def _hash_step(data: NDArray[np.uint8], bounds: NDArray[np.int64], word_bounds: NDArray[np.int64]) -> Hashes:
    """Work out one polynomial over all the runs. Each run's part of it is too high by the power of its first word."""
    zero_bounds = word_bounds * _WORD - (bounds - bounds[0])
    zeros = _binary_array(np.zeros(zero_bounds[-1], np.uint8), zero_bounds)
    padded = pc.binary_join_element_wise(_binary_array(data, bounds), zeros, pa.scalar(b"", pa.large_binary()))
    words = np.frombuffer(padded.buffers()[2], np.uint64, count=word_bounds[-1])
    totals = np.zeros(len(words) + 1, np.uint64)
    np.cumsum(words * _POWERS[: len(words)], out=totals[1:])
    return np.diff(totals[word_bounds]) * _INVERSE_POWERS[word_bounds[:-1]]


def _binary_array(data: NDArray[np.uint8], bounds: NDArray[np.int64]) -> pa.Array:
    buffers = [None, pa.py_buffer(np.ascontiguousarray(bounds)), pa.py_buffer(data)]
    return pa.Array.from_buffers(pa.large_binary(), len(bounds) - 1, buffers)


def _power(exponent: int) -> np.uint64:
    return np.uint64(pow(_BASE, exponent, 2**64))
