"""What is measured of each night, and when a value differs from usual ones.

Real data has storms, trends and long tails, so the bar is high.
"""

import dataclasses
import math
import statistics
from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby, pairwise
from typing import Any, NamedTuple, Self

from pyarrow import types

from shardmill.insight.findings import shown
from shardmill.insight.usual import Measurement, Moment, Series
from shardmill.metadata.head import Lineage, Summary
from shardmill.metadata.manifest import Manifest, profiles_of
from shardmill.metadata.profile import FieldProfile, Profile
from shardmill.runtime.caching import cached_property
from shardmill.runtime.units import counted
from shardmill.spec.keys import Checks

_ROWS_FACTOR, _RATIO_FACTOR = 3, 2  # unless the spec's checks have others
_LEAST_RAW_BYTES = 100_000  # below this, the size ratio is mostly that of the footers
_LEAST_VALUES = 10  # fewer say nothing of a range
_LEAST_COUNT = 5  # of anything, for it not to be chance
_LEAST_EXPECTED = 20  # of anything, for its absence not to be chance
_WEEK, _MONTH = 7, 28  # in nights


Profiles = Mapping[str, FieldProfile]  # by column


@dataclass(frozen=True)
class Night:
    """One version of a partition that is named after a period."""

    summary: Summary
    profiles: Profiles  # none if they are unknown
    small_splits: Mapping[str, Profiles] = dataclasses.field(default_factory=dict)  # their own profiles
    deleted_rows: int = 0
    is_altered: bool = False

    @classmethod
    def of(cls, summary: Summary, manifest: Manifest | None, profiles: Profiles, lineage: Lineage) -> Self:
        """A split that was not drawn by chance has a source of its own, whose fault the larger splits would hide."""
        parts = manifest.splits if manifest else {}
        is_drawn = any(len(origin.split_rule.fractions) > 1 for origin in summary.origins)
        small = [] if is_drawn else [name for name, part in parts.items() if 2 * part.rows < summary.totals.rows]
        deleted = sum(sum(part.left_out.values()) for part in parts.values())
        own_profiles = {name: profiles_of([parts[name]]) for name in small}
        return cls(summary, profiles, own_profiles, deleted, bool(lineage.alteration))

    @cached_property
    def rows(self) -> int:
        """That the source gave."""
        return self.summary.totals.rows + self.deleted_rows


Nights = Mapping[Moment, Night]  # oldest first


def series_of(nights: Nights, checks: Checks) -> Iterator[Series[Any]]:
    """Yield first those that would explain others: few rows also make narrow ranges, and NaNs a small size."""
    yield (repeats := _repeats(nights))
    yield from _empty_splits(nights)
    # A repeat says nothing new. But it takes two nights to show what is usual, so the first of them stay.
    repeated = {moment for moment, fault in repeats.measurements if fault} - set(list(nights)[:2])
    nights = {moment: night for moment, night in nights.items() if moment not in repeated}
    yield _rows(nights, checks.max_rows_factor or _ROWS_FACTOR)
    yield from _of_columns({moment: night.profiles for moment, night in nights.items()})
    for split in sorted({name for night in nights.values() for name in night.small_splits}):
        for series in _of_columns({moment: night.small_splits.get(split, {}) for moment, night in nights.items()}):
            yield _in_split(series, split)
    yield _size_ratio(nights, checks.max_ratio_factor)


def _of_columns(nights: Mapping[Moment, Profiles]) -> Iterator[Series[Any]]:
    for column in dict.fromkeys(name for profiles in nights.values() for name in profiles):
        fields = {moment: profiles[column] for moment, profiles in nights.items() if column in profiles}
        yield from _gaps(column, fields)
        yield _values(column, fields)


def _in_split(series: Series[Any], split: str) -> Series[Any]:
    def compare(own: Any, usual: Sequence[Any], nights: float) -> str | None:
        text = series.compare(own, usual, nights)
        return text and f"in split {split}, {text}"

    return dataclasses.replace(series, measure=f"{series.measure} in {split}", compare=compare)


# The number of rows


class _RowCount(NamedTuple):
    rows: int
    empty_nights: int  # in a row, with this one among them
    lift: float  # over the same weekday in the weeks around it


def _rows(nights: Nights, factor: float) -> Series[_RowCount]:
    by_time = {moment.time: night.rows for moment, night in nights.items() if night.rows}

    def lift(time: float, rows: int) -> float:
        around = [by_time[other] for weeks in (-2, -1, 1, 2) if (other := time + weeks * _WEEK) in by_time]
        return rows / statistics.median_high(around) if around else 1

    measurements = []
    for is_empty, group in groupby(nights, lambda moment: not nights[moment].rows):
        counts = {moment: nights[moment].rows for moment in group}
        for moment, rows in counts.items():
            measurements.append(Measurement(moment, _RowCount(rows, is_empty * len(counts), lift(moment.time, rows))))
    weekly = [by_time[time + _WEEK] / rows for time, rows in by_time.items() if time + _WEEK in by_time]
    growth = statistics.median([one for one in weekly if 1 / factor < one < factor] or [1]) ** (1 / _WEEK)
    return Series("rows", None, measurements, partial(_compare_rows, factor, growth), least_returns=1)


def _compare_rows(
    factor: float, growth: float, own: _RowCount, usual: Sequence[_RowCount], nights: float
) -> str | None:
    latest = usual[-_WEEK:]
    counts, quiet = [one.rows for one in latest if one.rows], [one.empty_nights for one in latest if not one.rows]
    is_usually_quiet = len(quiet) >= min(2, len(usual)) and own.empty_nights <= 2 * max(quiet) + 1
    if not counts or (not own.rows and is_usually_quiet):
        return None
    typical = statistics.median(counts)
    low, high = sorted([typical, typical * growth ** min(nights, 365)])
    may_be_chance = own.rows and abs(own.rows - typical) < 2.5 * math.sqrt(max(own.rows, typical))
    usual_lift = statistics.median(one.lift for one in latest)
    is_peak_again = (
        min(own.lift, usual_lift) > 2 and 1 / factor < own.lift / usual_lift < factor
    )  # as a month's end is, be it a Sunday
    if low / factor <= own.rows <= high * factor or may_be_chance or is_peak_again:
        return None
    return f"it has {counted(own.rows, 'row')}, where {typical:,.0f} is usual"


def _size_ratio(nights: Nights, factor: float | None) -> Series[float]:
    def compare(own: float, usual: Sequence[float], nights: float) -> str | None:
        typical, most = statistics.median(usual[-_WEEK:]), factor or _RATIO_FACTOR
        is_usual = typical / most <= own <= typical * most
        return None if is_usual else f"it has a size ratio of {own:.3f}, where {typical:.3f} is usual"

    totals = {moment: night.summary.totals for moment, night in nights.items()}
    least = 0 if factor else _LEAST_RAW_BYTES
    measurements = [Measurement(moment, one.ratio) for moment, one in totals.items() if one.ratio and one.raw >= least]
    return Series("size", None, measurements, compare)


# Faults that a night has or has not. The measurement is a clause that says so, or is empty


def _compare_fault(own: str, usual: Sequence[str], nights: float) -> str | None:
    return None if any(usual) else own or None


def _repeats(nights: Nights) -> Series[str]:
    enough = {moment: night for moment, night in nights.items() if night.rows >= _LEAST_EXPECTED}
    measurements = [
        Measurement(moment, f"it has the very same rows as {before.partition}" * _have_same_rows(earlier, night))
        for (before, earlier), (moment, night) in pairwise(enough.items())
    ]
    return Series("repeat", None, measurements, _compare_fault, sound="")


def _have_same_rows(first: Night, second: Night) -> bool:
    """Only profiles can be compared after an `alter`, and of rows that go to other splits each night, by position."""
    if first.summary.contents == second.summary.contents:
        return True
    goes_by_profile = first.is_altered or any(origin.split_rule.is_by_position for origin in first.summary.origins)
    if not goes_by_profile or first.rows != second.rows or not second.profiles.keys() <= first.profiles.keys():
        return False
    pairs = [(field, first.profiles[name].profile) for name, field in second.profiles.items()]
    return all(_is_same_profile(*pair) for pair in pairs) and any(_is_telling(profile) for _, profile in pairs)


def _is_same_profile(field: FieldProfile, other: Profile) -> bool:
    own, noise = field.profile, 1e-6 if types.is_floating(field.type) else 1e-12  # of sums in another order
    is_same_range = (own.measured, own.min, own.max) == (other.measured, other.min, other.max)
    largest = max(abs(own.min or 0), abs(own.max or 0))
    return is_same_range and abs((own.mean or 0) - (other.mean or 0)) <= noise * largest


def _is_telling(own: Profile) -> bool:
    """Row numbers, balanced labels and codes of one length have the same profile whatever the rows."""
    return own.mean is not None and not math.isclose(own.mean, ((own.min or 0) + (own.max or 0)) / 2)


def _empty_splits(nights: Nights) -> Iterator[Series[str]]:
    rules = {moment: origin.split_rule for moment, night in nights.items() for origin in night.summary.origins}
    for split in sorted({name for rule in rules.values() if len(rule.fractions) > 1 for name in rule.fractions}):
        declaring = [moment for moment, rule in rules.items() if rule.fractions.get(split)]
        has_rows = {moment: split in nights[moment].summary.splits for moment in declaring}
        measurements: list[Measurement[str]] = []
        for is_filled, group in groupby(declaring, has_rows.get):
            moments = list(group)
            rule = rules[moments[0]]
            expected = sum(nights[moment].rows for moment in moments) * rule.fractions[split]
            # Where whole groups of rows go to one side, a night may have few groups. Only the other nights can tell.
            filled = sum(has_rows.values()) / max(1, len(declaring) - len(moments))
            is_chance = (
                rule.by
                and len(moments) < _MONTH
                and (len(declaring) < 3 * _WEEK or (1 - filled) ** len(moments) > 1e-4)
            )
            is_fault = not is_filled and expected >= _LEAST_EXPECTED / 2 and not is_chance
            text = f"split {split} has no rows, though it should get {rule.fractions[split]:.1%} of them"
            measurements += [Measurement(moment, text * is_fault) for moment in moments]
        yield Series(f"split {split}", None, measurements, _compare_fault, sound="")


# A column's missing values


class _Missing(NamedTuple):
    number: int
    share: float
    rows: int


# For each kind of value: its count, its share, and the share that is a break where there were none.
_GAPS: dict[str, tuple[Callable[[Profile], int], Callable[[Profile], float], float]] = {
    "null": (lambda own: own.nulls + own.null_items, lambda own: own.null_share, 0.05),
    "NaN": (lambda own: own.nans, lambda own: own.nans / own.rows, 0.01),
    "infinite value": (lambda own: own.infinities, lambda own: own.infinities / own.rows, 0.01),
    "empty value": (lambda own: own.empty, lambda own: own.empty / own.rows, 0.05),
}


def _gaps(column: str, fields: Mapping[Moment, FieldProfile]) -> Iterator[Series[_Missing]]:
    profiles = {moment: field.profile for moment, field in fields.items() if field.profile.rows}
    for noun, (count, share, least) in _GAPS.items():
        if any(map(count, profiles.values())):
            measurements = [
                Measurement(moment, _Missing(count(one), share(one), one.rows)) for moment, one in profiles.items()
            ]
            yield Series(noun, column, measurements, partial(_compare_gaps, column, noun, least))


def _compare_gaps(
    column: str, noun: str, least: float, own: _Missing, usual: Sequence[_Missing], nights: float
) -> str | None:
    shares = [one.share for one in usual]
    typical = statistics.median(shares[-_WEEK:])
    is_many_more = own.share >= least + 10 * max(shares) and own.number >= min(_LEAST_COUNT, own.rows)
    is_throughout = 0.95 <= own.share <= 1 and typical <= 0.6 and own.number >= _LEAST_COUNT
    if not (is_many_more or is_throughout):
        return None
    found, expected = counted(own.number, noun), typical * own.number / own.share
    return f"column {shown(column)} has {found} in {counted(own.rows, 'row')}, where {expected:,.0f} would be usual"


# A column's range


class _Move(NamedTuple):
    """From the night before to this one."""

    time: float
    step: float  # of the mean
    widening: float  # or narrowing, as a logarithm


class _Values(NamedTuple):
    field: FieldProfile
    low: float
    high: float
    mean: float
    # How the column moves from one night to the next, as the month before shows, or else its first month.
    pace: float = 0  # of its mean
    has_trend: bool = False  # as ids, times and prices have
    swing: float = 1  # the factor by which its width changes, which is large for long tails

    @property
    def width(self) -> float:
        return self.high - self.low

    def moving_like(self, moves: Sequence[_Move]) -> "_Values":
        steps, quarter = sorted(move.step for move in moves), len(moves) // 4
        swing = math.exp(min(2, statistics.median_low(move.widening for move in moves)))
        has_trend = steps[quarter] > 0 or steps[-1 - quarter] < 0
        return self._replace(pace=statistics.median_low(map(abs, steps)), has_trend=has_trend, swing=swing)


def _values(column: str, fields: Mapping[Moment, FieldProfile]) -> Series[_Values]:
    most = max(field.profile.measured for field in fields.values())
    least = max(_LEAST_VALUES, min(100, most / 20))  # a few rows of a night that was cut short are no sample of it
    measurements = [
        Measurement(moment, _Values(field, own.min, own.max, own.mean))
        for moment, field in fields.items()
        if (own := field.profile).measured >= least
        and own.min is not None
        and own.max is not None
        and own.mean is not None
    ]
    moves = [
        _Move(
            moment.time,
            (later.mean - earlier.mean) / max(1, moment.time - before.time),
            abs(math.log(later.width) - math.log(earlier.width)),
        )
        for (before, earlier), (moment, later) in pairwise(one for one in measurements if one.value.width)
    ]
    times = [move.time for move in moves]
    for position, (moment, values) in enumerate(measurements if moves else ()):
        start = max(0, bisect_left(times, moment.time) - _MONTH)
        measurements[position] = Measurement(moment, values.moving_like(moves[start : start + _MONTH]))
    return Series("values", column, measurements, _compare_values)


def _compare_values(own: _Values, usual: Sequence[_Values], nights: float) -> str | None:
    field, widths, means = own.field, [one.width for one in usual], [one.mean for one in usual]
    if field.profile.others == 0 and min(one.field.profile.others or 0 for one in usual) >= _LEAST_EXPECTED:
        return f"column {shown(field.name)} has one value in all its rows, where it usually varies"
    width, low, high = statistics.median(widths), min(one.low for one in usual), max(one.high for one in usual)
    if not width:
        return None  # a column such as the day, which is constant each night, may be anything the next
    if own.width:
        slight = 0 if types.is_temporal(field.type) else abs(means[-1]) / 10
        chance = slight + width / math.sqrt(field.profile.measured)
        drift = chance + own.pace * (10 * math.sqrt(nights) + 1.5 * nights * own.has_trend)
        reach = 5 * own.swing**3 * (high - low) + drift
        is_beyond = own.low < low - reach or own.high > high + reach
        least_mean, most_mean = max(low, min(means) - width / 4), min(high, max(means) + width / 4)
        has_moved = not least_mean - drift <= own.mean <= most_mean + drift
        is_odd = is_beyond or has_moved or 20 * own.swing * own.width < min(widths)
    else:
        expected_others = field.profile.measured * abs(statistics.median(means) - own.low) / width
        is_seldom_set_flag = own.low in (low, high) and expected_others < _LEAST_EXPECTED
        is_odd = all(widths) and not is_seldom_set_flag
    if not is_odd:
        return None
    if not own.width:
        found, expected = f"is {field.text(own.low)} throughout", _span(field, low, high)
    else:
        found = f"runs from {_span(field, own.low, own.high)} with a mean of {field.text(own.mean)}"
        expected = f"{_span(field, low, high)} with a mean of {field.text(statistics.median(means))}"
    return f"column {shown(field.name)} {found}, where {expected} is usual"


def _span(field: FieldProfile, low: float, high: float) -> str:
    return f"{field.text(low)} to {field.text(high)}"
