"""Partitions that should be there and are not."""

import math
from collections.abc import Collection, Iterator, Sequence
from datetime import datetime, timedelta
from itertools import groupby, pairwise, takewhile

from shardmill.insight.findings import Finding, OtherSchedule, Subject, moment_text
from shardmill.metadata.head import Head
from shardmill.names import MAX_PARTITIONS
from shardmill.pipeline.failures import recall_failure
from shardmill.provenance.upstream import Upstream
from shardmill.repo.log import Log
from shardmill.runtime.units import counted, list_some
from shardmill.spec import Spec
from shardmill.spec.periods import period_of
from shardmill.spec.schedules import due_partitions

_TIME_TO_START = timedelta(hours=1)  # for a run that is due to show that it is under way


def find_missing(
    subject: Subject, unfinished: Collection[str], upstream: Upstream | None, is_patient: bool
) -> list[Finding]:
    """`unfinished` has the partitions of runs that are under way or have failed, which are findings of their own."""
    spec, head = subject.spec, subject.log.snapshot.head
    other = subject.outside.schedule
    if spec is None or not (other or spec.runs_by_itself or spec.source.dataset):
        return [*_gaps(list(head.states())), *_absent_on_purpose(head)]
    wait = timedelta(seconds=spec.source.wait.timeout if spec.source.wait else 0)
    cutoff = subject.now - _TIME_TO_START - wait
    if other and not other.due:
        return [*(() if unfinished else _overdue(subject, other, cutoff)), *_absent_on_purpose(head)]
    if other and other.due:
        expected, why = sorted(other.due(_first_period(head, spec), cutoff)), f"the DAG {other.dag} should have made"
    elif spec.schedule:
        expected, why = sorted(due_partitions(spec, _first_period(head, spec), cutoff)), "the schedule should have made"
    elif upstream:
        expected, why = (
            _published_upstream(subject, spec, upstream, cutoff if is_patient else subject.now),
            f"{upstream.name} has published",
        )
    else:
        return []
    known = {*head.partitions, *head.lineages, *unfinished}  # one that was dropped is not missed
    missing = [name for name in expected if name not in known]

    latest = max((name for name in expected if name in known), default="")
    may_skip = spec.source.wait and spec.source.wait.then == "skip"
    skipped = [name for name in missing if may_skip and name < latest]
    missing = missing[len(skipped) :]
    findings = [_missing(subject, missing, expected, why)] if missing else []
    if skipped:
        text = f"No input seems to have come for {_spans(skipped, expected)}."
        findings.append(Finding.note("missing", text, skipped).covering())
    return [*findings, *_absent_on_purpose(head)]


def _absent_on_purpose(head: Head) -> Iterator[Finding]:
    absent = {
        name: lineage for name, lineage in head.lineages.items() if name not in head.partitions and period_of(name)
    }
    for is_accepted, what in {False: "was dropped", True: "is absent, and that has been accepted"}.items():
        if names := [name for name, lineage in absent.items() if lineage.is_accepted == is_accepted]:
            yield Finding.note("dropped", f"Partition {list_some(names, 10)} {what}.", names)


def _overdue(subject: Subject, schedule: OtherSchedule, cutoff: datetime) -> Iterator[Finding]:
    """Where the partitions' names cannot be foreseen, the time of the last run's commit can."""
    due = schedule.last_due(cutoff)
    last = next((step.time for step in subject.log.steps(skip_damage=True) if step.operation == "run"), None)
    if due and last and last < due:
        fact = f"The DAG {schedule.dag} was due at {moment_text(due)}, but last published at {moment_text(last)}."
        yield Finding.of("missing", fact, "See whether it is paused or failing.")


def _missing(subject: Subject, missing: Sequence[str], expected: Sequence[str], why: str) -> Finding:
    if len(missing) == 1:
        fact = f"Partition {missing[0]} is missing, which {why}."
        advice = f"{subject.command('run', '--partition', missing[0])} makes it."
    else:
        fact = f"{counted(len(missing), 'partition')} are missing, which {why}: {_spans(missing, expected)}."
        advice = f"{subject.command('run', '--missing')} makes them."
    if subject.outside.schedule:  # its other tasks may have to run first
        advice = "A backfill of that DAG makes what is missing."
    if missing[1:] and missing[-1] == expected[-1] and subject.spec and subject.spec.runs_by_itself:
        advice += " The latest is among them, so see whether the DAG is paused or failing."
    if subject.log.snapshot.exists:
        advice += " If a night's input will never come, `accept` that night."
    # A run that fails before it has a plan leaves no trace at a destination.
    failures = (recall_failure(subject.destination.location, name) for name in reversed(missing[-7:]))
    if failure := next(filter(None, failures), None):
        fact += f" The last run of {failure.partition} here failed: {failure.text}"
    return Finding.of("missing", fact, advice, missing).covering()


def _first_period(head: Head, spec: Spec) -> str | None:
    periods = {name: period_of(name) for name in head.partitions}
    return min((name for name, period in periods.items() if period and period.unit == spec.partition_by), default=None)


def _published_upstream(subject: Subject, spec: Spec, upstream: Upstream, cutoff: datetime) -> list[str]:
    """Return the partitions that the upstream had published by then, from our own first. Oldest first.

    A spec that is run by hand has no run to wait for, and is expected to have them all.
    """
    if not spec.after:
        return [name for name in upstream.snapshot.head.partitions if not _is_before_start(name, spec)]
    log = Log(upstream.snapshot)
    latest_steps = takewhile(lambda step: step.time is not None and step.time > cutoff, log.steps(skip_damage=True))
    too_new = {name for step in latest_steps for name, change in step.partitions.items() if change.changes_manifest}
    first = min(subject.log.snapshot.head.partitions, default="")
    published = [name for name in log.snapshot.head.partitions if name >= first and name not in too_new]
    return [name for name in published if not _is_before_start(name, spec)]


def _is_before_start(partition: str, spec: Spec) -> bool:
    period = period_of(partition)
    return bool(period and spec.start_date and period.start.date() < spec.start_date)


def _gaps(partitions: Sequence[str]) -> list[Finding]:
    """Without a schedule, only the rhythm of the published days says what is missing, and that is a mere guess."""
    days = sorted(period.start for period in map(period_of, partitions) if period and period.unit == "day")
    step = math.gcd(*((later - earlier).days for earlier, later in pairwise(days)))
    is_monthly = len({day.day for day in days}) == 1
    if is_monthly or not step or (days[-1] - days[0]).days // step > MAX_PARTITIONS:
        return []
    expected = [f"{days[0] + timedelta(days=n):%Y-%m-%d}" for n in range(0, (days[-1] - days[0]).days, step)]
    absent = sorted(set(expected) - set(partitions))
    if not absent:
        return []
    text = f"There is no partition for {_spans(absent, expected)}. Only a spec's schedule can say if there should be."
    return [Finding.note("missing", text, absent).covering()]


def _spans(missing: Collection[str], expected: Sequence[str]) -> str:
    """Name the missing partitions, with "first to last" for those that follow each other."""
    stretches = [list(names) for is_missing, names in groupby(expected, set(missing).__contains__) if is_missing]
    return list_some([f"{names[0]} to {names[-1]}" if names[1:] else names[0] for names in stretches], 10)
