"""Catching a mistyped date, which would publish a day's rows a second time under another name."""

import shlex
from datetime import datetime

from shardmill.errors import SpecError
from shardmill.pipeline.plan import Job
from shardmill.repo.snapshot import Snapshot
from shardmill.spec.periods import name_of, period_of, readings

_EXAMPLE = datetime(2026, 1, 5, 14)


def check_spelling(job: Job, primary: Snapshot) -> list[str]:
    """Refuse a scheduled spec's new partition if it is a published one in other spelling, and return any warning."""
    meant = readings(job.partition)
    if job.spec is None or not meant or job.partition in primary.head.partitions:
        return []
    twin = next((name for name in primary.head.partitions if meant & readings(name)), None)
    if twin is not None:
        finding = f"{job.partition} spells the published partition {twin} another way, so it would double those rows."
        if job.scheduled_by is None:
            return [f"Partition {finding}"]
        if period_of(twin):
            raise SpecError(f"partition {finding}", f"To replace them, run partition {twin}.")
        drop = shlex.join(["shardmill", "drop", job.spec_file or str(primary.location), "--partition", twin])
        raise SpecError(f"partition {finding}", f"If {twin} was mistyped, run `{drop}` and then this run again.")
    period = period_of(job.partition)
    if job.scheduled_by is None or (period and period.unit == job.scheduled_by):
        return []
    return [
        f"Partition {job.partition} looks like a mistyped date. This spec's own runs name theirs like "
        f"{name_of(_EXAMPLE, job.scheduled_by)}."
    ]
