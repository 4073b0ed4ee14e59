"""Which nights of a series are odd. This is all that the assessment knows of time; `measures.py` knows the data.

A night is compared with the latest nights that were not odd. One that differs is odd, unless it belongs to a rhythm or
to a change that its owner has accepted.
"""

import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Container, Hashable, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from itertools import pairwise
from typing import Generic, NamedTuple, TypeVar

from shardmill.spec.periods import Period, PeriodUnit

T = TypeVar("T")

LONGEST_LULL = 7  # nights within one spell, so that weekends and a measure near its limit make one finding
_REMEMBERED = 14  # usual nights
_IN_A_SLOT = 3  # such as the last three Saturdays
_TEACHING = 3  # accepted nights in a row, or separate accepted spells, make the like of them usual
# For each length of a partition, the rhythms that a dataset may have. Each gives the slot of a moment.
_RHYTHMS: dict[PeriodUnit, Sequence[Callable[[datetime], Hashable]]] = {
    "hour": (lambda start: start.hour, lambda start: (start.weekday(), start.hour)),
    "day": (
        datetime.weekday,
        lambda start: start.day,
        lambda start: (Period("month", start.replace(day=1)).end - start).days,
    ),
    "month": (lambda start: start.month,),
}


class Moment(NamedTuple):
    """A night's place in the calendar."""

    partition: str
    time: float  # in ordinary steps from one partition to the next
    slots: tuple[Hashable, ...]  # one for each rhythm


def moments_of(periods: dict[str, Period]) -> list[Moment]:
    """The periods have one length, and are given oldest first."""
    starts = sorted({period.start for period in periods.values()})
    step = statistics.median_low([later - earlier for earlier, later in pairwise(starts)] or [timedelta(days=1)])
    return [
        Moment(
            name,
            (period.start - starts[0]) / step,
            tuple((number, slot_of(period.start)) for number, slot_of in enumerate(_RHYTHMS[period.unit])),
        )
        for name, period in periods.items()
    ]


class Measurement(NamedTuple, Generic[T]):
    moment: Moment
    value: T


@dataclass(frozen=True)
class Series(Generic[T]):
    """One measure, of one column or of the night as a whole, over all the nights that have it."""

    measure: str
    column: str | None
    measurements: Sequence[Measurement[T]]  # oldest first
    # Says how a value differs from usual ones, which come oldest first, and ended so many nights ago.
    compare: Callable[[T, Sequence[T], float], str | None]
    sound: T | None = None  # a value that is known to be usual. Without one, the first nights show what is
    least_returns: int = 2  # of a measurement in its slot, before that counts as a rhythm


class OddNight(NamedTuple):
    text: str  # a clause about it
    stands_out: bool  # as the first of its spell does, and any night that is unlike those that have stood out


def odd_nights(series: Series[T], accepted: Container[str]) -> dict[str, OddNight]:
    """Return each odd night, accepted or not."""
    return _Timeline(series, accepted).odd_nights()


class _Timeline(Generic[T]):
    def __init__(self, series: Series[T], accepted: Container[str]) -> None:
        self._series, self._accepted = series, accepted
        self._usual: list[Measurement[T]] = []
        self._usual_by_slot: dict[Hashable, list[Measurement[T]]] = defaultdict(list)
        self._spell: list[Measurement[T]] = []  # the odd nights since the last usual one
        self._change: list[Measurement[T]] = []  # those of them that were accepted, and their like
        self._accepted_spells: list[Measurement[T]] = []  # the first accepted night of each that has ended
        self._standing_out: list[Measurement[T]] = []  # since the last lull
        self._last_odd_time = -math.inf

    def odd_nights(self) -> dict[str, OddNight]:
        first_usual = self._first_usual()
        for measurement in first_usual:
            self._learn(measurement)
        known, odd = {measurement.moment for measurement in first_usual}, {}
        for position, measurement in enumerate(self._series.measurements if first_usual else ()):
            if measurement.moment in known:
                continue
            text = self._difference_from_usual(measurement)
            if text and len(self._change) >= _TEACHING and not self._difference(measurement, self._change):
                self._follow_change(measurement)
            elif text and not self._is_in_rhythm(measurement, position) and not self._is_habit(measurement):
                odd[measurement.moment.partition] = OddNight(text, self._stands_out(measurement))
                self._note_odd(measurement)
            else:
                self._learn(measurement)
                self._accepted_spells += self._change[:1]
                self._spell, self._change = [], []
        return odd

    def _first_usual(self) -> Sequence[Measurement[T]]:
        """Return the first two nights in a row that are alike. So a bad first night is odd, and not all the rest."""
        measurements = self._series.measurements
        if self._series.sound is not None:
            return [Measurement(Moment("", 0, ()), self._series.sound)]
        return next((pair for pair in pairwise(measurements) if self._are_alike(*pair)), ())

    def _difference(
        self, own: Measurement[T], usual: Sequence[Measurement[T]], nights: float | None = None
    ) -> str | None:
        """The more nights have passed since the usual ones, the more may have drifted."""
        nights = abs(own.moment.time - usual[-1].moment.time) if nights is None else nights
        return self._series.compare(own.value, [one.value for one in usual[-_REMEMBERED:]], max(1, nights))

    def _difference_from_usual(self, own: Measurement[T]) -> str | None:
        """A break does not heal by lasting, so no drift is allowed for the time that it has lasted."""
        since = self._spell[0] if self._spell and self._are_alike(own, self._spell[-1]) else own
        return self._difference(own, self._usual, abs(since.moment.time - self._usual[-1].moment.time))

    def _are_alike(self, first: Measurement[T], second: Measurement[T]) -> bool:
        return not self._difference(first, [second]) and not self._difference(second, [first])

    def _is_in_rhythm(self, own: Measurement[T], position: int) -> bool:
        """Whether a Saturday, say, is like the usual Saturdays. The first is if the next ones are like it."""
        for slot in own.moment.slots:
            if usual := self._usual_by_slot[slot][-_IN_A_SLOT:]:
                if not self._difference(own, usual, nights=7):  # a month's drift would excuse too much
                    return True
            elif self._returns(own, slot, self._series.measurements[position + 1 : position + 1 + 24 * 7 * _IN_A_SLOT]):
                return True
        return False

    def _returns(self, own: Measurement[T], slot: Hashable, later: Sequence[Measurement[T]]) -> bool:
        """Whether most of the next nights in a slot are like this one, with ordinary nights in between."""
        in_slot = [one for one in later if slot in one.moment.slots][:_IN_A_SLOT]
        alike = [one for one in in_slot if self._are_alike(own, one)]
        if len(alike) < max(self._series.least_returns, len(in_slot) / 2):
            return False
        between = [one for one in later if one.moment.time < in_slot[0].moment.time]
        return any(not self._difference(one, self._usual) and not self._are_alike(own, one) for one in between)

    def _is_habit(self, own: Measurement[T]) -> bool:
        return sum(self._are_alike(own, one) for one in self._accepted_spells) >= _TEACHING

    def _stands_out(self, own: Measurement[T]) -> bool:
        if own.moment.time - self._last_odd_time > LONGEST_LULL:
            self._standing_out = []
        self._last_odd_time = own.moment.time
        if not all(self._difference(own, [one]) for one in self._standing_out[-_REMEMBERED:]):
            return False
        self._standing_out.append(own)
        return True

    def _learn(self, measurement: Measurement[T]) -> None:
        self._usual.append(measurement)
        for slot in measurement.moment.slots:
            self._usual_by_slot[slot].append(measurement)

    def _note_odd(self, measurement: Measurement[T]) -> None:
        self._spell.append(measurement)
        if measurement.moment.partition in self._accepted:
            self._change.append(measurement)

    def _follow_change(self, measurement: Measurement[T]) -> None:
        """For a while the old usual holds too, in case the change was only an outage."""
        self._change.append(measurement)
        if len(self._change) >= _REMEMBERED:
            for one in self._change:
                self._learn(one)
            self._spell, self._change = [], []
