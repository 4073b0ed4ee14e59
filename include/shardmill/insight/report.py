"""`report`: an assessment as one self-contained HTML page."""

import math
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime, timedelta
from itertools import islice
from typing import Any

import jinja2
from markupsafe import Markup

from shardmill.errors import StoreError, TransientError
from shardmill.insight.findings import Subject, moment_text
from shardmill.insight.inspection import Inspection, inspect_snapshot
from shardmill.insight.status import Assessment, Status
from shardmill.metadata.head import Head
from shardmill.runtime.units import counted, human_count, human_size, list_some
from shardmill.spec.periods import Period, period_of
from shardmill.upkeep.versions import LogEntry, log_entries

_COMMITS_SHOWN = 10
_MOST_TICKS = 4  # as many labels as fit on a phone
_WIDEST_BAR = 8
_FEW_BARS = 100  # more have no room for gaps between them
_HOUR_STEPS = (1, 3, 6, 12, 24, 48, 96, 168, 336, 504)
_MONTH_STEPS = (1, 2, 3, 6, 12, 24, 60, 120, 600, 1200, 2400, 6000, 12_000, 30_000)


@dataclass(frozen=True)
class Slot:
    """Where a partition stands along the axis."""

    left: float
    width: float


@dataclass(frozen=True)
class Tick:
    position: float
    label: str


@dataclass(frozen=True)
class Axis:
    slots: Mapping[str, Slot]
    ticks: list[Tick]


@dataclass(frozen=True)
class Bar:
    slot: Slot
    height: float
    title: str
    style: str  # plain, unusual or missing


@dataclass(frozen=True)
class Chart:
    title: str
    bars: list[Bar]
    x_ticks: list[Tick]
    y_ticks: list[Tick]


def render_report(assessment: Assessment) -> str:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("shardmill.insight", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters |= {
        "commas": "{:,}".format,
        "counted": counted,
        "human": human_count,
        "listed": list_some,
        "moment": moment_text,
        "size": human_size,
        "with_code": _with_code,
    }
    status, subject = assessment.status, assessment.subject
    dataset = _dataset(subject, status) if subject and subject.log.snapshot.exists else None
    return templates.get_template("report.html").render(status=status, dataset=dataset)


def _dataset(subject: Subject, status: Status) -> dict[str, Any]:
    head = subject.log.snapshot.head
    return {
        "location": str(subject.destination.location),
        "head": head,
        "charts": _charts(head, status),
        "commits": _commits(subject),
        "facts": _facts(subject),
    }


def _commits(subject: Subject) -> list[LogEntry]:
    commits = []
    with suppress(StoreError, TransientError):  # a damaged log is among the findings, and its newer part is still shown
        for commit in islice(log_entries(subject.log), _COMMITS_SHOWN):
            commits.append(commit)
    return commits


def _facts(subject: Subject) -> Inspection | None:
    try:
        return inspect_snapshot(subject.log.snapshot)
    except (StoreError, TransientError):  # a damaged manifest is among the findings
        return None


def _charts(head: Head, status: Status) -> list[Chart]:
    if not head.partitions:
        return []
    totals = {name: summary.totals for name, summary in head.partitions.items()}
    axis = axis_of([*totals, *status.missing])
    unusual = [finding for finding in (*status.attention, *status.notes) if finding.kind == "unusual"]
    styles = {name: "unusual" for finding in unusual for name in finding.partitions}
    rows = {name: one.rows for name, one in totals.items()}
    ratios = {name: one.ratio or 0.0 for name, one in totals.items()}
    return [
        chart("Rows in each partition", axis, rows, styles, "{:,.0f}".format, human_count),
        chart("Stored size over raw size", axis, ratios, styles, "{:.3f}".format, "{:.3g}".format),
    ]


def _with_code(text: str) -> Markup:
    """Escape a message, and set what it has between backticks as code."""
    fragments = re.split(r"`([^`]+)`", text)
    code = Markup("<code>{}</code>")
    return Markup().join(
        code.format(fragment) if position % 2 else fragment for position, fragment in enumerate(fragments)
    )


def axis_of(partitions: Collection[str]) -> Axis:
    """Return a time axis, with only the partitions that stand for a time, if those are most. Or else go by name."""
    periods = {name: period for name in partitions if (period := period_of(name))}
    if 2 * len(periods) > len(partitions):
        return _time_axis(periods)
    names = sorted(partitions)
    share = 100 / len(names)
    slots = {name: _slot(position * share, share, len(names)) for position, name in enumerate(names)}
    ends = {names[0]: 0, names[-1]: 100} if names[1:] else {names[0]: 50}
    return Axis(slots, [Tick(position, _shortened(name)) for name, position in ends.items()])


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
    bars = [
        Bar(slot, 100 * values[name] / (steps * step), f"{name}: {exact(values[name])}", styles.get(name, "plain"))
        if name in values
        else Bar(slot, 100, f"{name}: missing", "missing")
        for name, slot in axis.slots.items()
    ]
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
    return Axis(slots, [Tick(position(moment + shortest / 2), label) for moment, label in labels.items()])


def _time_labels(start: datetime, end: datetime, shortest: timedelta) -> dict[datetime, str]:
    """Return a few round moments between two, each with its label."""
    for step in (timedelta(hours=hours) for hours in _HOUR_STEPS):
        if step >= shortest and end - start <= _MOST_TICKS * step:
            first = start.replace(hour=0)
            moments = _between(start, end, (first + n * step for n in range(_MOST_TICKS + 24)))
            has_hours = step < timedelta(days=1)
            return {one: f"{one:%b} {one.day}" + (f", {one:%H}h" if has_hours else "") for one in moments}
    first_month, last_month = (12 * moment.year + moment.month - 1 for moment in (start, end - timedelta(seconds=1)))
    months = next(months for months in _MONTH_STEPS if last_month - first_month < _MOST_TICKS * months)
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
