"""The assessment as a whole."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime

from shardmill.errors import StoreError, TransientError
from shardmill.insight.changes import find_changes
from shardmill.insight.findings import Finding, Subject, command, moment_text
from shardmill.insight.missing import find_missing
from shardmill.insight.unfinished import finding_of, unfinished_runs
from shardmill.locations import Connect
from shardmill.metadata.records import Record
from shardmill.repo.destination import Destination
from shardmill.repo.log import Log
from shardmill.runtime.progress import Listener
from shardmill.runtime.units import counted, list_some
from shardmill.spec import Spec
from shardmill.upkeep.audit import Audit
from shardmill.upkeep.verify import Verification, audit_all, current_or_none

_MOST_SHOWN = 10  # of one destination's problems, and of the notes


class Status(Record):
    """Whether a dataset needs attention, and why."""

    name: str  # the spec's, or else the location
    time: datetime  # of the assessment
    ok: bool
    attention: tuple[Finding, ...]
    notes: tuple[Finding, ...]  # worth knowing, with nothing to do
    missing: tuple[str, ...]  # the partitions that the spec should have published by now
    rows: int
    partitions: int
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
        size = f"{counted(self.rows, 'row')} in {counted(self.partitions, 'partition')}"
        return f"Checked at {moment_text(self.time)}: {size}{last}."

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
    destinations: Sequence[Destination], spec: Spec | None, spec_file: str | None, connect: Connect, progress: Listener
) -> Assessment:
    now = datetime.now(UTC)
    audits = audit_all(destinations, progress=progress)
    findings = [finding for audit in audits for finding in _destination_findings(audit, spec_file)]
    subject = next(_subjects(destinations, audits, spec, spec_file, now), None)
    if subject:
        runs = unfinished_runs(subject) if subject.destination is destinations[0] else []
        under_way = [run.partition for run in runs if run.is_under_way(now)]
        findings += find_missing(subject, under_way, connect)
        findings += [finding_of(run, subject) for run in runs]
        findings += find_changes(subject)[::-1]  # the latest first
        if not subject.log.snapshot.exists and not under_way and not any(one.needs_attention for one in findings):
            findings.insert(0, _nothing_published(subject))

    attention = [finding for finding in findings if finding.needs_attention]
    head = subject.log.snapshot.head if subject else None
    status = Status(
        name=spec.name if spec else str(destinations[0].location),
        time=now,
        ok=not attention,
        attention=tuple(attention),
        notes=tuple(finding for finding in findings if not finding.needs_attention),
        missing=tuple(name for finding in attention if finding.kind == "missing" for name in finding.partitions),
        rows=head.totals.rows if head else 0,
        partitions=len(head.partitions) if head else 0,
        last_published=_last_published(subject.log) if subject else None,
        verification=Verification.of(audits),
    )
    return Assessment(status, subject)


def _subjects(
    destinations: Sequence[Destination],
    audits: Sequence[Audit],
    spec: Spec | None,
    spec_file: str | None,
    now: datetime,
) -> Iterator[Subject]:
    """Yield the destinations that can be read. One that was never used counts only if none was."""
    is_new = Verification.of(audits).found_no_dataset
    for destination, audit in zip(destinations, audits, strict=True):
        if audit.snapshot or is_new:
            with suppress(StoreError, TransientError):  # it has failed since its audit
                if snapshot := current_or_none(destination):
                    yield Subject(destination, Log(snapshot), spec, spec_file, now)


def _destination_findings(audit: Audit, spec_file: str | None) -> list[Finding]:
    with_command = [problem for problem in audit.problems if "`shardmill " in problem]
    problems = [*[problem for problem in audit.problems if problem not in with_command][:_MOST_SHOWN], *with_command]
    texts = [f"{audit.location}: {problem}." for problem in problems[: 2 * _MOST_SHOWN]]
    if rest := len(audit.problems) - len(texts):
        texts.append(f"{audit.location} has {counted(rest, 'more problem')}, which `verify --json` lists.")
    if spec_file and (lost := list(audit.lost_partitions)):
        commands = [command("run", spec_file, "--partition", name) for name in lost]
        texts.append(
            f"{audit.location}: no other destination can mend partition {list_some(lost)}. "
            f"To make the rows again: {list_some(commands)}."
        )
    findings = [Finding(kind="destination", text=text, partitions=audit.damaged_partitions) for text in texts]
    notes = [f"{audit.location}: {note}." for note in audit.notes]
    return findings + [Finding(kind="destination", text=note, needs_attention=False) for note in notes]


def _nothing_published(subject: Subject) -> Finding:
    advice = (
        f"{subject.command('run')} makes the first partition." if subject.spec else "See if that is the right place."
    )
    return Finding(kind="destination", text=f"Nothing has been published at {subject.destination.location}. {advice}")


def _last_published(log: Log) -> datetime | None:
    return next((step.time for step in log.steps(skip_damage=True) if step.partitions), None)
