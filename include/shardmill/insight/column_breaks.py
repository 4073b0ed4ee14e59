"""Whether a column breaks from the nights before. Real data has storms, trends and long tails, so the bar is high."""

import statistics
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise

from shardmill.arrow.schemas import quoted
from shardmill.metadata.outliers import LEAST_NEIGHBOURS
from shardmill.metadata.profile import FieldProfile, Profile
from shardmill.runtime.units import counted

_LEAST_VALUES = 10  # fewer say nothing of a range
_LEAST_COUNT = 5  # of anything, for it not to be chance
_LEAST_OTHERS = 20  # values that a usual night would have besides the constant
_TIMES_MORE = 10  # than the highest share so far
_WIDTHS_BEYOND = 5  # of all the nights' range together
_TIMES_NARROWER = 20
# For each kind of value: its count, its share, and the share that is a break where there were none.
_ODD_VALUES: dict[str, tuple[Callable[[Profile], int], Callable[[Profile], float], float]] = {
    "null": (lambda own: own.nulls + own.null_items, lambda own: own.null_share, 0.05),
    "NaN": (lambda own: own.nans, lambda own: own.nans / max(1, own.rows), 0.01),
    "infinite value": (lambda own: own.infinities, lambda own: own.infinities / max(1, own.rows), 0.01),
    "empty value": (lambda own: own.empty, lambda own: own.empty / max(1, own.rows), 0.05),
}


def column_break(field: FieldProfile, before: Sequence[Profile]) -> str | None:
    """Say how a column is unlike that of the usual nights, which are given oldest first."""
    found = next(_odd_values(field.profile, before), None) or _odd_range(field, [one for one in before if one.measured])
    return found and f"column {quoted(field.name)} {found}"


def _odd_values(own: Profile, before: Sequence[Profile]) -> Iterator[str]:
    for noun, (count, share, least) in _ODD_VALUES.items():
        highest = max(map(share, before))
        is_many_more = share(own) >= least + _TIMES_MORE * highest and count(own) >= min(_LEAST_COUNT, own.rows)
        is_throughout = 0.95 <= share(own) <= 1 and highest <= 0.8 and count(own) >= _LEAST_COUNT
        if is_many_more or is_throughout:
            usual = statistics.median(map(share, before)) * count(own) / share(own)
            yield f"has {counted(count(own), noun)} in {counted(own.rows, 'row')}, where {usual:,.0f} would be usual"


def _odd_range(field: FieldProfile, before: Sequence[Profile]) -> str | None:
    own = field.profile
    lows = [one.min for one in before if one.min is not None]
    highs = [one.max for one in before if one.max is not None]
    means = [one.mean for one in before if one.mean is not None]
    if own.min is None or own.max is None or own.mean is None or len(means) < LEAST_NEIGHBOURS:
        return None
    widths = [high - low for low, high in zip(lows, highs, strict=True)]
    width, low, high = statistics.median(widths), min(lows), max(highs)
    if not width or min(own.measured, statistics.median(one.measured for one in before)) < _LEAST_VALUES:
        return None  # a column such as the day, which is constant each night, may be anything the next
    usual = f"{field.text(low)} to {field.text(high)} is usual"
    if own.min == own.max:
        expected_others = own.measured * abs(statistics.median(means) - own.min) / width
        is_seldom_set_flag = own.min in (low, high) and expected_others < _LEAST_OTHERS
        is_odd = all(widths) and not is_seldom_set_flag
        return f"is {field.text(own.min)} throughout, where {usual}" if is_odd else None
    steps = [later - earlier for earlier, later in pairwise(means)]
    is_trend = min(steps) > 0 or max(steps) < 0  # as of ids and times
    reach = _WIDTHS_BEYOND * (high - low)
    is_beyond = own.min < low - reach or own.max > high + reach
    has_moved = not is_trend and not low <= own.mean <= high
    is_narrow = _TIMES_NARROWER * (own.max - own.min) < min(widths)
    if is_beyond or has_moved or is_narrow:
        return f"runs from {field.text(own.min)} to {field.text(own.max)}, where {usual}"
    return None
