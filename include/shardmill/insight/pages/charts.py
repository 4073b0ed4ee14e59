"""The charts of the report, as positions in percent."""

import math
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import reduce
from operator import add

from shardmill.metadata.profile import FieldProfile, Profile
from shardmill.names import natural_order
from shardmill.spec.periods import Period, period_of

_MOST_TICKS = 4
_MOST_TIME_TICKS = 7
_MOST_STROKES = 100  # in a column's chart; more partitions share them
_WIDEST_BAR = 8
_FEW_BARS = 100  # more have no room for gaps between them
_HOUR_STEPS = (1, 3, 6, 12, 24, 48, 96, 168, 336, 504)
_MONTH_STEPS = (1, 2, 3, 6, 12, 24, 60, 120, 600, 1200, 2400, 6000, 12_000, 30_000)


@dataclass(frozen=True)
class Slot:
    """Where a partition stands along the axis."""

    left: float
    width: float

    @property
    def middle(self) -> float:
        return self.left + self.width / 2


@dataclass(frozen=True)
class Tick:
    position: float
    label: str
    is_spare: bool = False  # a phone has no room for its label


@dataclass(frozen=True)
class Axis:
    slots: Mapping[str, Slot]
    ticks: list[Tick]


@dataclass(frozen=True)
class Bar:
    slot: Slot
    height: float
    title: str
    style: str  # plain, unusual, damaged, empty or missing


@dataclass(frozen=True)
class Chart:
    title: str
    bars: list[Bar]
    x_ticks: list[Tick]
    y_ticks: list[Tick]


def axis_of(partitions: Collection[str]) -> Axis:
    """Return a time axis if all the partitions stand for times, and otherwise one by their names."""
    periods = {name: period for name in partitions if (period := period_of(name))}
    if len(periods) == len(partitions):
        return _time_axis(periods)
    names = sorted(partitions, key=natural_order)
    share = 100 / len(names)
    slots = {name: _slot(position * share, share, len(names)) for position, name in enumerate(names)}
    return Axis(slots, _end_ticks(slots))


def _end_ticks(slots: Mapping[str, Slot]) -> list[Tick]:
    first, last = min(slots, key=lambda name: slots[name].left), max(slots, key=lambda name: slots[name].left)
    return [Tick(slots[name].middle, _shortened(name)) for name in dict.fromkeys([first, last])]


def chart(
    title: str,
    axis: Axis,
    values: Mapping[str, float],
    styles: Mapping[str, str],
    exact: Callable[[float], str],
    short: Callable[[float], str],
) -> Chart:
    """A partition with a slot and no value is missing. `exact` writes a bar's value, and `short` an axis's."""
    highest = max((value for name, value in values.items() if name in axis.slots), default=0) or 1
    step = _round_step(highest / _MOST_TICKS)
    if all(isinstance(value, int) for value in values.values()):
        step = max(1, step)
    steps = math.ceil(highest / step - 1e-9)

    def bar(name: str, slot: Slot) -> Bar:
        if not values.get(name):  # a bar without height would not be seen
            style = "empty" if name in values else "missing"
            return Bar(slot, 100, f"{name}: {style}", style)
        return Bar(
            slot, 100 * values[name] / (steps * step), f"{name}: {exact(values[name])}", styles.get(name, "plain")
        )

    bars = [bar(name, slot) for name, slot in axis.slots.items()]
    bars.sort(key=lambda bar: bar.style != "plain")  # those that matter are drawn on top
    return Chart(title, bars, axis.ticks, [Tick(100 * n / steps, short(n * step)) for n in range(steps + 1)])


def _round_step(least: float) -> float:
    """Return the smallest of 1, 2, 5, 10, 20 and so on, or of their tenths, that is no less than `least`."""
    power: float = 10 ** math.floor(math.log10(least))
    return next(factor * power for factor in (1, 2, 5, 10) if factor * power >= least)


def _time_axis(periods: Mapping[str, Period]) -> Axis:
    start = min(period.start for period in periods.values())
    end = max(period.end for period in periods.values())

    def position(moment: datetime) -> float:
        return 100 * (moment - start) / (end - start)

    slots = {
        name: _slot(position(period.start), position(period.end) - position(period.start), len(periods))
        for name, period in periods.items()
    }
    shortest = min(period.end - period.start for period in periods.values())
    labels = _time_labels(start, end, shortest)
    first, *last = _end_ticks(slots)
    end_position = last[0].position if last else first.position
    inner = {position(moment + shortest / 2): label for moment, label in labels.items()}
    inner = {at: label for at, label in inner.items() if first.position + 12 < at < end_position - 12}
    central = min(inner, key=lambda at: abs(at - 50), default=0)
    ticks = [Tick(at, label, is_spare=at != central or abs(at - 50) > 12) for at, label in inner.items()]
    return Axis(slots, [first, *ticks, *last])


def _time_labels(start: datetime, end: datetime, shortest: timedelta) -> dict[datetime, str]:
    """Return a few round moments between two, each with its label."""
    for step in (timedelta(hours=hours) for hours in _HOUR_STEPS):
        if step >= shortest and end - start <= _MOST_TIME_TICKS * step:
            first = start.replace(hour=0)
            moments = _between(start, end, (first + n * step for n in range(_MOST_TIME_TICKS + 24)))
            has_hours = step < timedelta(days=1)
            return {one: f"{one:%b} {one.day}" + (f", {one:%H}h" if has_hours else "") for one in moments}
    first_month, last_month = (12 * moment.year + moment.month - 1 for moment in (start, end - timedelta(seconds=1)))
    months = next(months for months in _MONTH_STEPS if last_month - first_month < _MOST_TIME_TICKS * months)
    round_months = [month for month in range(first_month, last_month + 1) if month % months == 0]
    moments = _between(start, end, (datetime(month // 12, month % 12 + 1, 1) for month in round_months))
    return {moment: f"{moment:%b %Y}" for moment in moments}


def _between(start: datetime, end: datetime, moments: Iterable[datetime]) -> list[datetime]:
    return [moment for moment in moments if start <= moment < end]


def _slot(left: float, room: float, bars: int) -> Slot:
    width = min(_WIDEST_BAR, 0.8 * room) if bars <= _FEW_BARS else room
    return Slot(left + (room - width) / 2, width)


def _shortened(name: str) -> str:
    return name if len(name) <= 16 else f"{name[:15]}…"


@dataclass(frozen=True)
class ColumnChart:
    """One column over time, as the `d` of SVG paths in a box of 100 by 100."""

    name: str
    low: str  # the ends of its scale
    high: str
    ranges: str  # from the minimum to the maximum
    means: str
    lacking: str  # the share of nulls, NaNs, infinities and empty values, from the bottom up
    odd: dict[str, Slot]  # the nights on which it broke


def column_chart(axis: Axis, fields: Mapping[str, FieldProfile], odd: Collection[str]) -> ColumnChart:
    """`fields` has the column's profile in each partition. The scale is that of the usual ones."""
    latest = list(fields.values())[-1]
    scale = reduce(add, (one.profile for name, one in fields.items() if name not in odd), Profile())
    low, high = scale.min or 0, scale.max or 0
    strokes: dict[int, tuple[float, float, Profile]] = {}
    for name, field in fields.items():
        slot = axis.slots[name]
        stroke = int(slot.left * _MOST_STROKES / 100)
        left, _, earlier = strokes.get(stroke, (slot.left, 0, Profile()))
        strokes[stroke] = left, slot.left + slot.width, earlier + field.profile

    def depth(value: float) -> int:
        share = (
            (value / 2 - low / 2) / (high / 2 - low / 2) if high / 2 > low / 2 else 0.5 + (value > low) - (value < low)
        )
        return round(min(100, max(0, 90 - 80 * share)))

    ranges, means, lacking = [], [], []
    for left, right, own in strokes.values():
        start, end = f"M{left:.1f} ", f"H{right:.1f}"
        if own.min is not None and own.max is not None and own.mean is not None:
            ranges.append(f"{start}{depth(own.max)}{end}V{depth(own.min)}H{left:.1f}")
            means.append(f"{start}{depth(own.mean)}{end}")
        if count := own.nulls + own.null_items + own.nans + own.infinities + own.empty:
            lacking.append(f"{start}100{end}V{min(95, round(100 - 100 * count / own.values))}H{left:.1f}")
    marks = {name: axis.slots[name] for name in odd if name in axis.slots}
    paths = "".join(ranges), "".join(means), "".join(lacking)
    return ColumnChart(latest.name, latest.text(scale.min), latest.text(scale.max), *paths, marks)
