"""Partitions that are named after an hour, a day or a month."""

import re
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Literal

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
