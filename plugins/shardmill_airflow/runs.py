"""What an Airflow run asks for."""

import os
from datetime import date, datetime
from pathlib import Path
from typing import Any

from airflow.sdk import (
    AssetOrTimeSchedule,
    Context,
    CronDataIntervalTimetable,
    CronTriggerTimetable,
    DeltaDataIntervalTimetable,
    DeltaTriggerTimetable,
    EventsTimetable,
    MultipleCronTriggerTimetable,
)
from airflow.sdk.definitions.timetables.simple import ContinuousTimetable

from shardmill.errors import SpecError
from shardmill.spec import Spec
from shardmill.spec.periods import period_of
from shardmill.spec.schedules import ORDINARY_DAY, TICKS, check_one_run_a_partition, cron_ticks


def partition_of(spec: Spec, run: Any, named: str | None = None) -> str:
    """The one place where a run becomes a partition. Never by the clock: a retry must get the same answer."""
    if run.partition_key and not named:
        if not spec.after and (day := _day_or_none(run.partition_key)):
            return spec.partition(None, day)  # the key is the run's own day, to which `day_offset` applies
        named = run.partition_key
    return spec.partition(named, run.logical_date or run.run_after)


def rendered_partition(partition: object) -> str:
    """Check what a group's `partition` has come to. Falling back on the run's day could replace the wrong rows."""
    if not isinstance(partition, str | int) or str(partition).strip() in ("", "None"):
        raise SpecError(f"the group's `partition` came to {partition!r}; expected a name such as 2026-01-05.")
    return str(partition)


def check_timetable(spec: Spec, dag: Any, partition: str) -> None:
    """Refuse a group whose partition is a period in which the DAG around it runs more than once."""
    if period := period_of(partition):
        by_period = spec.model_copy(update={"partition_by": period.unit})
        check_one_run_a_partition(by_period, _ticks(dag.timetable), f"the schedule of the DAG {dag.dag_id}")


def _ticks(timetable: Any) -> set[datetime]:
    """Return some times in a row at which a timetable fires; none if it follows no clock."""
    match timetable:
        case CronTriggerTimetable() | CronDataIntervalTimetable():
            return set(cron_ticks(timetable.expression))
        case DeltaTriggerTimetable() | DeltaDataIntervalTimetable():
            return {ORDINARY_DAY + timetable.delta * number for number in range(TICKS)}
        case MultipleCronTriggerTimetable():
            return set().union(*map(_ticks, timetable.timetables))
        case AssetOrTimeSchedule():
            return _ticks(timetable.timetable)
        case EventsTimetable():
            return set(timetable.event_dates)
        case ContinuousTimetable():
            return set(cron_ticks("* * * * *"))
    return set()


def label_task(context: Context, partition: str) -> None:
    """Show the partition beside the task. A partition's name has nothing that a template would act on."""
    context["map_index_template"] = partition


def work_folder() -> Path:
    home = Path(os.environ.get("AIRFLOW_HOME") or "~/airflow").expanduser()
    return Path(os.environ.get("SHARDMILL_WORK") or home / ".state" / "work")


def _day_or_none(key: str) -> date | None:
    try:
        return date.fromisoformat(key)
    except ValueError:
        return None
