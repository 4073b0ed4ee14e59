"""What follows from a spec's schedule: which partitions are due, and whether runs would overwrite each other."""

import re
from collections.abc import Collection, Iterator
from datetime import UTC, datetime, timedelta
from itertools import takewhile
from zoneinfo import ZoneInfo

from croniter import CroniterBadDateError, croniter

from shardmill.errors import SpecError
from shardmill.names import MAX_PARTITIONS
from shardmill.spec.keys import Spec
from shardmill.spec.periods import period_of

ORDINARY_DAY = datetime(2026, 1, 20, tzinfo=UTC)
TICKS = 60  # enough to show any schedule that fires twice in an hour, a day or a month


def check_schedule(spec: Spec) -> None:
    """Refuse a schedule that cannot be read, or whose runs would replace each other's rows unasked."""
    if spec.schedule:
        check_one_run_a_partition(spec, cron_ticks(spec.schedule), f'the schedule "{spec.schedule}"')


def cron_ticks(expression: str) -> list[datetime]:
    """Return some times in a row at which a schedule fires, by a clock that never changes."""
    ticks = _cron(expression)
    try:
        return [ticks.get_next(datetime).replace(tzinfo=UTC) for _ in range(TICKS)]
    except CroniterBadDateError:  # it never fires
        return []


def _cron(expression: str) -> croniter:
    if not croniter.is_valid(expression):
        raise SpecError(f'schedule: expected a cron expression such as "0 2 * * *", found {expression!r}.')
    return croniter(expression, ORDINARY_DAY.replace(tzinfo=None))


def check_one_run_a_partition(spec: Spec, ticks: Collection[datetime], schedule: str) -> None:
    """`schedule` says what fires at these times."""
    in_utc = spec.model_copy(update={"timezone": "UTC"})
    if spec.refresh or len({in_utc.partition(None, tick) for tick in ticks}) == len(ticks):
        return
    finer = {"month": "day", "day": "hour"}.get(spec.partition_by)
    keep = f"set `partition_by: {finer}`" if finer else "run at most once an hour"
    raise SpecError(
        f"{schedule} fires more than once in one {spec.partition_by}, so each run would replace the rows of the one "
        f"before. To keep them all, {keep}. If replacing is meant, set `refresh: true`."
    )


def due_partitions(spec: Spec, first: str | None, until: datetime) -> list[str]:
    """Return the partitions of the runs that were due before a moment, from `first` on, or else only the last."""
    zone = ZoneInfo(spec.timezone)
    period = period_of(first) if first else None
    try:
        since = _cron(str(spec.schedule)).get_prev(datetime, start_time=until.astimezone(zone))
    except CroniterBadDateError:  # it never fires
        return []
    if period:
        earliest = until.replace(tzinfo=None) - MAX_PARTITIONS * min(period.end - period.start, timedelta(days=1))
        since = (max(period.start, earliest) - timedelta(days=spec.day_offset)).replace(tzinfo=zone)
    ticks = takewhile(lambda tick: tick < until, _ticks_after(str(spec.schedule), since - timedelta(days=2), zone))
    started = (tick for tick in ticks if not spec.start_date or tick.astimezone(zone).date() >= spec.start_date)
    names = list(dict.fromkeys(spec.partition(None, tick) for tick in started))
    return [name for name in names if name >= first] if first else names[-1:]


def _ticks_after(expression: str, moment: datetime, zone: ZoneInfo) -> Iterator[datetime]:
    """Yield the first tick in each hour, as Airflow's cron timetable has it when the clocks change.

    That counts on the clock's face. A time that the clock skips comes an hour later, and one that it shows twice comes
    the second time. But a schedule for every hour counts the time that passes.
    """
    (minute, *_), hours, *_ = _cron(expression).expanded
    ticks = _cron(re.sub(r"^\s*[^@\s]+", "0" if minute == "*" else str(minute), expression))
    moment = moment.astimezone(UTC)
    while True:
        face = moment.astimezone(zone).replace(tzinfo=None, fold=0)
        scheduled: datetime = ticks.get_next(datetime, start_time=face)
        if hours == ["*"]:
            moment += scheduled - face
        else:
            moment = max(scheduled.replace(tzinfo=zone, fold=fold).astimezone(UTC) for fold in (0, 1))
        yield moment
