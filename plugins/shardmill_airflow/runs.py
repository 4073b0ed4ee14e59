"""What an Airflow run asks for."""

import os
from datetime import date
from pathlib import Path
from typing import Any

from airflow.sdk import Context

from shardmill.errors import SpecError
from shardmill.spec import Spec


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
