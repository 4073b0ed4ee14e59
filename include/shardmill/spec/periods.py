"""Partitions that are named after an hour, a day or a month."""

import re
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import lru_cache
from typing import Any, Literal

from shardmill.errors import SpecError
from shardmill.names import MAX_PARTITIONS, natural_order

PeriodUnit = Literal["hour", "day", "month"]

_FORMATS: dict[PeriodUnit, str] = {"hour": "%Y-%m-%dT%H", "day": "%Y-%m-%d", "month": "%Y-%m"}
_REPEATED_HOUR = re.compile(r"(?<=T\d\d)[+-]\d{4}$")
_NUMBERS = re.compile(r"\d+(?:[-_.Tt]\d+){0,3}")
_WITHOUT_SEPARATORS = re.compile(r"(\d{4})(\d\d)(\d\d)(?:[Tt]?(\d\d))?")


@dataclass(frozen=True)
class Period:
    """An hour, a day or a month, by the clock of a spec's time zone."""

    unit: PeriodUnit
    start: datetime

    @property
    def name(self) -> str:
        return self.start.strftime(_FORMATS[self.unit])

    @property
    def end(self) -> datetime:
        if self.unit == "month":
            return (self.start + timedelta(days=31)).replace(day=1)
        return self.start + (timedelta(days=1) if self.unit == "day" else timedelta(hours=1))


def name_of(local: datetime, unit: PeriodUnit) -> str:
    """Name the period of a moment. The hour that comes again when the clocks go back has its offset added."""
    is_repeated = unit == "hour" and local.fold == 1
    return local.strftime(_FORMATS[unit] + ("%z" if is_repeated else ""))


@lru_cache(maxsize=2 * MAX_PARTITIONS)
def period_of(partition: str) -> Period | None:
    """Return the period that a partition stands for, if its name is spelled exactly as a run would spell it."""
    name = _REPEATED_HOUR.sub("", partition)
    for unit, pattern in _FORMATS.items():
        with suppress(ValueError):
            period = Period(unit, datetime.strptime(name, pattern))
            if period.name == name and period.start.year < 9999:  # so that it has an end
                return period
    return None


def readings(partition: str) -> set[tuple[int, ...]]:
    """Return each (year, month, ...) that someone who typed this name may have meant. They need not be real dates."""
    if compact := _WITHOUT_SEPARATORS.fullmatch(partition):
        return {tuple(int(part) for part in compact.groups() if part)}
    if not _NUMBERS.fullmatch(partition):
        return set()
    parts = re.findall(r"\d+", partition)
    numbers = tuple(map(int, parts))
    if len(parts) > 1 and len(parts[0]) >= 4:
        return {numbers}
    if len(parts) == 3 and len(parts[2]) == 4:
        first, second, year = numbers
        return {(year, first, second), (year, second, first)}
    if len(parts) == 3 and all(len(part) == 2 for part in parts):
        return {(2000 + numbers[0], *numbers[1:])}
    return set()


def share_time(first: str, second: str) -> bool:
    """Whether two names stand for one period, or one of them for a part of the other's."""
    ours, theirs = _dates(first), _dates(second)
    if len(ours) > 1 and len(theirs) > 1:  # 05-01-2026 and 01-05-2026 are two days, whichever number is the month
        return False
    return any(one[: len(other)] == other[: len(one)] for one in ours for other in theirs)


@lru_cache(maxsize=2 * MAX_PARTITIONS)
def _dates(partition: str) -> frozenset[tuple[int, ...]]:
    """Return the readings that are a real month, day or hour. The 2 of 2026-01-05-2 may well be no hour."""
    found = set()
    for reading in readings(partition):
        year, month, day, *hour = (*reading, 1) if len(reading) == 2 else reading
        with suppress(ValueError, OverflowError):
            datetime(year, month, day, sum(hour))
            if not hour or "T" in partition.upper() or partition.isdigit():
                found.add(reading)
    return frozenset(found)


def partitions_between(partitions: Collection[str], first: str | None, last: str | None) -> list[str]:
    """Return the partitions from one name to another, both included. Only names of their own kind lie between them."""
    kinds = {_kind(bound) for bound in (first, last) if bound}
    if len(kinds) > 1:
        raise SpecError(f"a range from {first} to {last} has no meaning. Give two periods, or two other names.")
    return [
        name
        for name in partitions
        if kinds <= {_kind(name)}
        and (not first or _span(first)[0] <= _span(name)[0])
        and (not last or _span(name)[1] <= _span(last)[1])
    ]


def _kind(partition: str) -> str:
    """Names that start with a digit are apart from words, so that a mistyped date selects no `warmup`."""
    if period_of(partition):
        return "period"
    return "number" if partition[0].isdigit() else "word"


def _span(partition: str) -> tuple[Any, Any]:
    """Return where a name starts and ends, among those of its kind."""
    period = period_of(partition)
    if period is None:
        return natural_order(partition), natural_order(partition)
    is_repeated = period.name != partition
    return (period.start, is_repeated), (period.end, is_repeated or period.unit != "hour")
