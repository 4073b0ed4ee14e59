"""What follows from a spec's schedule: which partitions are due, and whether runs would overwrite each other."""

from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from itertools import islice, pairwise
from zoneinfo import ZoneInfo

from croniter import CroniterBadDateError, croniter

from shardmill.errors import SpecError
from shardmill.names import MAX_PARTITIONS
from shardmill.spec.keys import Spec

_ORDINARY_DAY = datetime(2026, 1, 20)  # far from any change of the clocks


def check_schedule(spec: Spec) -> None:
    if spec.schedule and not croniter.is_valid(spec.schedule):
        raise SpecError(f'schedule: expected a cron expression such as "0 2 * * *", found {spec.schedule!r}.')


def schedule_warnings(spec: Spec) -> list[str]:
    """Warn if the schedule fires more than once for a partition, unless `partition_by` says that this is meant."""
    if "partition_by" in spec.model_fields_set or not spec.schedule or not croniter.is_valid(spec.schedule):
        return []
    ticks = croniter(spec.schedule, _ORDINARY_DAY)
    try:
        days = [ticks.get_next(datetime).date() for _ in range(3)]
    except CroniterBadDateError:  # it never fires
        return []
    if all(earlier != later for earlier, later in pairwise(days)):
        return []
    return [
        f'The schedule "{spec.schedule}" fires more than once a day, and each run replaces the rows of the one before. '
        f"To keep them all, set `partition_by: hour`; a dataset then fills up in {MAX_PARTITIONS // 24} days of hourly "
        "runs. If replacing is meant, set `partition_by: day`."
    ]


def due_partitions(spec: Spec, moment: datetime) -> Iterator[str]:
    """Yield the partitions of the runs that were due before a moment, newest first, back to `start_date`."""
    check_schedule(spec)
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
    ticks = croniter(spec.schedule)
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
