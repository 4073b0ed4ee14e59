"""What follows from a spec's schedule: which partitions are due, and whether runs would overwrite each other."""

from collections.abc import Collection, Iterator
from datetime import UTC, datetime, timedelta
from itertools import islice
from zoneinfo import ZoneInfo

from croniter import CroniterBadDateError, croniter

from shardmill.errors import SpecError
from shardmill.names import MAX_PARTITIONS
from shardmill.spec.keys import Spec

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
        return [ticks.get_next(datetime) for _ in range(TICKS)]
    except CroniterBadDateError:  # it never fires
        return []


def _cron(expression: str) -> croniter:
    if not croniter.is_valid(expression):
        raise SpecError(f'schedule: expected a cron expression such as "0 2 * * *", found {expression!r}.')
    return croniter(expression, ORDINARY_DAY)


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


def due_partitions(spec: Spec, moment: datetime) -> Iterator[str]:
    """Yield the partitions of the runs that were due before a moment, newest first, back to `start_date`."""
    previous = None
    for tick in islice(_ticks_before(spec, moment), MAX_PARTITIONS):
        if spec.start_date and tick.date() < spec.start_date:
            return
        partition = spec.partition(None, tick)
        if partition != previous:
            yield partition
        previous = partition


def _ticks_before(spec: Spec, moment: datetime) -> Iterator[datetime]:
    """Yield the last time that the schedule fired in each day or, if partitions are hours, in each hour."""
    zone = ZoneInfo(spec.timezone)
    ticks = _cron(str(spec.schedule))
    while True:
        try:
            tick: datetime = ticks.get_prev(datetime, start_time=moment.astimezone(zone))
        except CroniterBadDateError:
            return
        yield tick
        if spec.partition_by == "hour":
            moment = tick.astimezone(UTC) - timedelta(minutes=tick.minute, seconds=tick.second)
        else:
            moment = tick.replace(hour=0, minute=0, second=0)
