"""The assessment as a whole."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from datetime import UTC, datetime

from shardmill.errors import ShardmillError, SpecError, StoreError, TransientError
from shardmill.insight.changes import find_split_rules
from shardmill.insight.findings import Finding, Outside, Subject, command, commands_in, moment_text
from shardmill.insight.missing import find_missing
from shardmill.insight.outdated import find_outdated, find_skipped
from shardmill.insight.unfinished import finding_of, unfinished_runs
from shardmill.insight.unusual import find_unusual
from shardmill.locations import Connect
from shardmill.metadata.head import Head
from shardmill.metadata.records import Record
from shardmill.pipeline.last_publish import recall_publish
from shardmill.provenance.upstream import upstream_of
from shardmill.repo.destination import Destination
from shardmill.repo.log import Log
from shardmill.repo.remembering import remembering
from shardmill.runtime.progress import Listener
from shardmill.runtime.units import counted, list_some
from shardmill.spec import Spec
from shardmill.upkeep.audit import Audit
from shardmill.upkeep.verify import Verification, audit_all, current_or_none

_MOST_SHOWN = 10  # of the notes
_VANISHED = (
    "See whether the address is right and the disk mounted, or `sync` the dataset back from a copy. Runs are refused "
    "until then. If it is gone for good, a run with Replace in Airflow starts it anew."
)


class Status(Record):
    """Whether a dataset needs attention, and why."""

    name: str  # the spec's, or else the location
    description: str = ""
    time: datetime  # of the assessment
    ok: bool
    attention: tuple[Finding, ...]
    notes: tuple[Finding, ...]  # worth knowing, with nothing to do
    missing: tuple[str, ...]  # the partitions that the spec should have published by now
    outdated: tuple[str, ...] = ()  # those that a run would bring level, since an input or the upstream has changed
    stale: tuple[str, ...] = ()  # those that were made before a change to the spec or its code
    rows: int | None  # None if no destination can be read
    partitions: int | None
    replica: str | None  # the one that the figures come from, if the primary cannot give them
    knows_schedule: bool  # it was given a spec
    last_published: datetime | None
    verification: Verification  # what `verify` finds

    @property
    def verdict(self) -> str:
        if self.ok:
            return "Healthy"
        return f"{counted(len(self.attention), 'thing')} {'needs' if len(self.attention) == 1 else 'need'} attention"

    @property
    def summary(self) -> str:
        last = f", last changed at {moment_text(self.last_published)}" if self.last_published else ""
        size = "its rows are unknown"
        if self.rows is not None and self.partitions is not None:
            size = f"{counted(self.rows, 'row')} in {counted(self.partitions, 'partition')}"
        source = f" These are the figures of the replica {self.replica}." if self.replica else ""
        schedule = "" if self.knows_schedule else " Without its spec, the schedule could not be checked."
        return f"Checked at {moment_text(self.time)}: {size}{last}.{source}{schedule}"

    def __str__(self) -> str:
        lines = [f"{self.name}: {self.verdict}. {self.summary}"]
        lines += [f"- {finding.text}" for finding in self.attention]
        lines += [f"Note: {finding.text}" for finding in self.notes[:_MOST_SHOWN]]
        if rest := self.notes[_MOST_SHOWN:]:
            lines.append(f"And {counted(len(rest), 'more note')}; see --json.")
        return "\n".join(lines)


@dataclass(frozen=True)
class Assessment:
    status: Status
    subject: Subject | None  # None if no destination can be read


def assess(
    destinations: Sequence[Destination],
    spec: Spec | None,
    spec_file: str | None,
    connect: Connect,
    progress: Listener,
    is_patient: bool = True,
    outside: Outside | None = None,
) -> Assessment:
    """If it is patient, an upstream's new partition is missed only once its event has had time to start a run."""
    now, outside = datetime.now(UTC), outside or Outside()
    findings = [Finding(kind="unknown", text=text) for text in outside.faults]
    last_publish = outside.last_publish or recall_publish(destinations[0].location)  # before the head, which only grows
    with ExitStack() as stack:
        for destination in destinations:
            stack.enter_context(remembering(destination.storage))
        audits = audit_all(destinations, progress=progress)
        findings += [finding for audit in audits for finding in _destination_findings(audit, spec_file)]
        logs = _readable(destinations, audits)
        subject = next((Subject(one, log, spec, spec_file, now, outside) for one, log in logs), None)
        is_primary = subject is not None and subject.destination is destinations[0]
        if subject and is_primary and (loss := last_publish.loss_at(subject.log.snapshot)):
            findings.append(Finding.of("vanished", loss, _VANISHED))  # any other advice would hide the loss
        elif subject:
            findings += _dataset_findings(subject, is_primary, connect, is_patient, findings)
        last_published = _last_published(subject.log) if subject else None

    attention = [finding for finding in findings if finding.needs_attention]
    head = subject.log.snapshot.head if subject else None
    status = Status(
        name=spec.name if spec else str(destinations[0].location),
        time=now,
        ok=not attention,
        attention=tuple(attention),
        notes=tuple(finding for finding in findings if not finding.needs_attention),
        description=spec.description if spec else "",
        missing=tuple(sorted(_still_to_make(attention, head))),
        outdated=tuple(sorted(name for one in attention if one.kind == "outdated" for name in one.partitions)),
        stale=tuple(sorted(name for one in findings if one.kind == "stale" for name in one.partitions)),
        rows=head.totals.rows if head else None,
        partitions=len(head.partitions) if head else None,
        replica=str(subject.destination.location) if subject and not is_primary else None,
        knows_schedule=spec is not None,
        last_published=last_published,
        verification=Verification.of(audits),
    )
    return Assessment(status, subject)


def _dataset_findings(
    subject: Subject, is_primary: bool, connect: Connect, is_patient: bool, others: Sequence[Finding]
) -> list[Finding]:
    runs = unfinished_runs(subject) if is_primary else []
    under_way = [run.partition for run in runs if run.is_under_way(subject.now)]
    findings = [
        *_find_due(subject, [run.partition for run in runs if run.plan.spec], under_way, connect, is_patient),
        *find_skipped(subject, connect),
        *(finding_of(run, subject) for run in runs),
        *find_split_rules(subject),
        *find_unusual(subject),
    ]
    if subject.log.snapshot.exists or under_way or any(one.needs_attention for one in (*others, *findings)):
        return findings
    return [_nothing_published(subject), *findings]


def _find_due(
    subject: Subject, unfinished: list[str], under_way: list[str], connect: Connect, is_patient: bool
) -> list[Finding]:
    """Find the partitions that are missing, or that no longer agree with their upstream."""
    spec = subject.spec
    try:
        upstream = upstream_of(spec, subject.spec_file, connect) if spec else None
        if spec and spec.after and not upstream:
            raise SpecError(f"this spec runs after {spec.after}, but no sound spec in its folder has that name.")
        missing = find_missing(subject, unfinished + under_way, upstream, is_patient)
        return missing + find_outdated(subject, upstream, under_way, connect)
    except ShardmillError as error:
        return [Finding(kind="missing", text=f"It is not known which partitions to expect: {error}")]


def _still_to_make(attention: Sequence[Finding], head: Head | None) -> set[str]:
    """Return the partitions that are absent, and that a plain run would make."""
    runnable = (
        one
        for one in attention
        if one.kind == "missing" or (one.kind == "unfinished" and any(" run " in own for own in one.commands))
    )
    return {name for one in runnable for name in one.partitions if not (head and name in head.partitions)}


def _readable(destinations: Sequence[Destination], audits: Sequence[Audit]) -> Iterator[tuple[Destination, Log]]:
    """Yield the destinations that can be read. One that was never used counts only if none was."""
    is_new = Verification.of(audits).found_no_dataset
    for destination, audit in zip(destinations, audits, strict=True):
        if audit.snapshot or is_new:
            with suppress(StoreError, TransientError):  # it has failed since its audit
                if snapshot := current_or_none(destination):
                    yield destination, Log(snapshot)


def _destination_findings(audit: Audit, spec_file: str | None) -> list[Finding]:
    """Problems that one command ends are one finding, and so is all damage to partitions."""
    findings = []
    if audit.damage:
        mending = [f"{problem}." for problem in audit.damage if commands_in(problem)]
        faults = [problem for problem in audit.damage if not commands_in(problem)]
        if spec_file and (lost := list(audit.lost_partitions)):
            again = command("run", spec_file, *Subject.naming_each(lost))
            mending.append(f"No other destination can mend partition {list_some(lost)}. {again} makes the rows again.")
        findings.append(
            Finding.of("destination", _first_of(faults, audit), " ".join(mending), audit.damaged_partitions)
        )
    damage = set(audit.damage)
    by_commands: dict[tuple[str, ...], list[str]] = {}
    for problem in audit.problems:
        if problem not in damage:
            by_commands.setdefault(commands_in(problem), []).append(problem)
    findings += [Finding.of("destination", "", _first_of(problems, audit)) for problems in by_commands.values()]
    return findings + [Finding.note("destination", f"{audit.location}: {note}.") for note in audit.notes]


def _first_of(problems: Sequence[str], audit: Audit) -> str:
    rest = f" `verify --json` lists {counted(len(problems) - 1, 'more such problem')}." if problems[1:] else ""
    return f"{audit.location}: {problems[0]}.{rest}"


def _nothing_published(subject: Subject) -> Finding:
    advice = (
        f"{subject.command('run')} makes the first partition." if subject.spec else "See if that is the right place."
    )
    return Finding.of("destination", f"Nothing has been published at {subject.destination.location}.", advice)


def _last_published(log: Log) -> datetime | None:
    """Return the time of the latest commit that changed rows."""
    steps = log.steps(skip_damage=True)
    return next((step.time for step in steps if any(one.changes_manifest for one in step.partitions.values())), None)
