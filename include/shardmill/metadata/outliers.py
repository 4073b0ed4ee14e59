"""Whether a partition is unlike its neighbours. A spec's checks refuse such a partition, and `status` reports it."""

import statistics
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from shardmill.metadata.head import Totals

NEIGHBOURS = 7
LEAST_NEIGHBOURS = 3  # fewer say too little about what is usual


@dataclass(frozen=True)
class Outlier:
    measure: Literal["rows", "ratio"]
    found: float
    usual: float  # the median of the neighbours
    neighbours: int
    factor: float  # by more than which the two differ


class OutlierFinder:
    """Compares a partition with the nearest of some others, in the order of their names."""

    def __init__(self, partitions: Mapping[str, Totals]) -> None:
        self._partitions = partitions
        self._names = sorted(partitions)

    def find(self, name: str, own: Totals, rows_factor: float | None, ratio_factor: float | None) -> Outlier | None:
        """Return how the partition stands out, if it does. A measure without a factor is not compared."""
        return find_outlier(own, self._neighbours(name), rows_factor, ratio_factor)

    def _neighbours(self, name: str) -> list[Totals]:
        """Take four before it and three after, or more on one side where the other has too few."""
        position = bisect_left(self._names, name)
        before = self._names[max(0, position - NEIGHBOURS) : position]
        after = [other for other in self._names[position : position + NEIGHBOURS + 1] if other != name]
        after = after[: max(NEIGHBOURS // 2, NEIGHBOURS - len(before))]
        return [self._partitions[other] for other in (before + after)[-NEIGHBOURS:]]


def find_outlier(
    own: Totals, others: Sequence[Totals], rows_factor: float | None, ratio_factor: float | None
) -> Outlier | None:
    rows = [other.rows for other in others]
    ratios = [other.ratio for other in others if other.ratio]
    return _compare("rows", own.rows, rows, rows_factor) or _compare("ratio", own.ratio, ratios, ratio_factor)


def _compare(
    measure: Literal["rows", "ratio"], found: float | None, others: Sequence[float], factor: float | None
) -> Outlier | None:
    if found is None or factor is None or len(others) < LEAST_NEIGHBOURS:
        return None
    usual = statistics.median(others)
    is_usual = usual / factor <= found <= usual * factor
    return None if is_usual else Outlier(measure, found, usual, len(others), factor)
