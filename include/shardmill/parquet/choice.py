"""The encoding and compression of each leaf column, chosen by trying candidates on a sample.

Only sizes decide, never times, so the same rows give the same bytes on any machine.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
from pyarrow import types

from shardmill.arrow.values import is_bytes
from shardmill.spec.keys import Compatibility, Effort

LEVELS: dict[Effort, tuple[int, ...]] = {"fast": (), "balanced": (3, 9), "max": (3, 9, 19)}  # tried after level 1
SAVINGS = {3: 0.005, 9: 0.02, 19: 0.03}  # what a level must save over the best lower one: the slower, the more
DICTIONARY = "DICTIONARY"
ALIGNED_DICTIONARY = "ALIGNED_DICTIONARY"  # the same to a reader, with indices of whole bytes
# On a sample's short byte streams a higher level gains up to 2.5%, which it then loses on whole pages.
_BYTE_STREAM_SAVING = 0.04
_HOPELESS_LOSS = 0.01  # where looking harder for repeats costs this much, there are none to find
_SAMPLE_RUNS = 8


@dataclass(frozen=True)
class Choice:
    """How one leaf column of one row group is encoded and compressed."""

    encoding: str = "PLAIN"
    level: int | None = 1  # of zstd; None stores the pages as they are
    few_matches: bool = False  # zstd's search for repeats is turned down, which pyarrow's writer cannot do

    @property
    def has_dictionary(self) -> bool:
        return self.encoding in (DICTIONARY, ALIGNED_DICTIONARY)

    def __str__(self) -> str:
        encoding = DICTIONARY if self.has_dictionary else self.encoding
        return encoding.lower() + (f"+zstd{self.level}" if self.level else "")


Trial = Callable[[Sequence[Choice]], list[float]]  # estimates the stored size under each choice


def allowed_encodings(kind: pa.DataType, compatibility: Compatibility) -> tuple[str, ...]:
    """Return the encodings for a type that the readers in docs/reading.md all read."""
    if types.is_null(kind) or types.is_boolean(kind):
        return ("PLAIN",)
    if compatibility == "portable":
        return ("PLAIN", DICTIONARY)
    if is_bytes(kind):
        return ("PLAIN", DICTIONARY, "DELTA_LENGTH_BYTE_ARRAY", "DELTA_BYTE_ARRAY")
    if types.is_float32(kind) or types.is_float64(kind):
        return ("PLAIN", DICTIONARY, "BYTE_STREAM_SPLIT")
    # DuckDB 1 reads no byte-split integers, and no DuckDB reads byte-split float16.
    if types.is_integer(kind) or (types.is_temporal(kind) and not types.is_interval(kind)):
        return ("PLAIN", DICTIONARY, "DELTA_BINARY_PACKED")
    return ("PLAIN", DICTIONARY)


def smallest(choices: Sequence[Choice], trial: Trial) -> tuple[Choice, float]:
    """Return the choice with the smallest size, and that size. Of equals it is the first."""
    return min(zip(choices, trial(choices), strict=True), key=lambda pair: pair[1])


def at_best_level(best: Choice, best_size: float, trial: Trial, effort: Effort) -> Choice:
    """Return the choice at the highest zstd level that earns its time."""
    least_saving = _BYTE_STREAM_SAVING if best.encoding == "BYTE_STREAM_SPLIT" else 0
    for level in LEVELS[effort]:
        candidate, size = smallest([replace(best, level=level, few_matches=False)], trial)
        if size <= best_size * (1 - max(SAVINGS[level], least_saving)):
            best, best_size = candidate, size
        elif size > best_size * (1 + _HOPELESS_LOSS):
            break
    return best


def sample_runs(count: int, size: int, sample_size: int) -> list[slice]:
    """Return runs of values, since deltas and repeats live between neighbours, spread evenly over `count` values."""
    if size <= sample_size:
        return [slice(0, count)]
    run_length = max(1, count * sample_size // (size * _SAMPLE_RUNS))
    starts = np.unique(np.linspace(0, count - run_length, _SAMPLE_RUNS).astype(np.int64))
    return [slice(start, start + run_length) for start in starts.tolist()]
