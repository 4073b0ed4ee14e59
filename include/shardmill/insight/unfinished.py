"""Runs that have begun and have not published."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime

from shardmill.errors import RepoMissingError
from shardmill.insight.findings import Finding, Subject, moment_text
from shardmill.metadata import paths
from shardmill.metadata.paths import Note
from shardmill.pipeline.failures import recall_failure
from shardmill.pipeline.journal import Journal, Outline, has_failed, is_under_way
from shardmill.runtime.units import counted, list_some


@dataclass(frozen=True)
class UnfinishedRun:
    partition: str
    plan: Outline  # of its latest attempt
    notes: Sequence[Note]  # oldest first
    finished_chunks: int
    cause: str | None  # as far as a destination may know it

    @property
    def has_failed(self) -> bool:
        return has_failed(self.notes)

    def is_under_way(self, now: datetime) -> bool:
        return is_under_way(self.notes, now.timestamp())


def unfinished_runs(subject: Subject) -> list[UnfinishedRun]:
    """Return the latest unfinished run or push of each partition. Trials and overtaken runs do not count."""
    try:
        names = subject.destination.runs()
    except RepoMissingError:
        return []
    found = []
    for name in names:
        partition = paths.partition_of_run(name)
        journal = Journal(subject.destination.staging(name))
        attempts = journal.open_attempts - journal.stale_attempts(subject.log.snapshot.head.state_of(partition).id)
        plan = journal.latest_plan(attempts)
        if plan and not plan.is_trial:
            receipts = [receipt for receipt in journal.receipts_of(attempts) if receipt.made_from.basis == plan.basis]
            finished = {*plan.kept, *(receipt.chunk for receipt in receipts)} & set(plan.chunks)
            found.append(
                UnfinishedRun(
                    partition, plan, journal.notes_of(attempts), len(finished), journal.cause_of_failure(attempts)
                )
            )
    found.sort(key=lambda run: run.notes[-1].time)
    return list({run.partition: run for run in found}.values())


def finding_of(run: UnfinishedRun, subject: Subject) -> Finding:
    plan = run.plan
    what = f"A {'run' if plan.spec else 'push'} of partition {run.partition}"
    progress = f"{run.finished_chunks:,} of {counted(len(plan.chunks), 'chunk')} done"
    last_sign = moment_text(datetime.fromtimestamp(run.notes[-1].time, UTC))
    if run.is_under_way(subject.now):
        text = f"{what} is unfinished, and seems to be under way: {progress} at {last_sign}."
        return Finding.note("unfinished", text, [run.partition])

    ending = "failed at" if run.has_failed else "has shown no progress since"
    fact = f"{what} is unfinished. It {ending} {last_sign}, with {progress}.{_cause(run, subject)}"
    advice = "Push the same input again to finish it, or leave it to `gc`."
    if plan.spec:
        condition = "Once the cause is mended" if run.has_failed else "If it is no longer running"
        advice = f"{condition}, {_resuming(run, subject)} finishes it."
    is_absent = run.partition not in subject.log.snapshot.head.partitions
    if plan.spec and run.has_failed and is_absent and subject.log.snapshot.exists:
        advice += " If it will never come, `accept` it."
    is_needed = plan.incremental or is_absent
    finding = Finding.of("unfinished", fact, advice, [run.partition])
    return (finding.covering() if is_absent else finding).model_copy(
        update={"needs_attention": bool(plan.spec and is_needed)}
    )


def _cause(run: UnfinishedRun, subject: Subject) -> str:
    failure = recall_failure(subject.destination.location, run.partition)
    if failure and failure.time >= max(note.time for note in run.notes if note.kind == "plan"):
        return f" The cause: {failure.text.removesuffix('.')}."
    return f" The cause: {run.cause}. The run's own log has the message." if run.cause else ""


def _resuming(run: UnfinishedRun, subject: Subject) -> str:
    """The destination knows neither where a spec lies, nor the values of a run's params."""
    if run.plan.overridden:
        return f"the same run, with the values that it had for {list_some(list(run.plan.overridden))},"
    if subject.spec and subject.spec.name == run.plan.spec:
        return subject.command("run", "--partition", run.partition)
    return f"a run of the spec {run.plan.spec} for that partition"
