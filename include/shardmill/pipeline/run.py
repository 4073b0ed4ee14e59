"""A run: one attempt at a plan, from recording it at the destinations to retiring its receipts."""

import logging
import random
import time
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from cryptography.fernet import Fernet

from shardmill.arrow import schemas
from shardmill.errors import DamagedError, NotFoundError, TransientError
from shardmill.locations import Connect
from shardmill.metadata.ledger import unpack_keys
from shardmill.metadata.manifest import Receipt
from shardmill.metadata.paths import Note, is_named_like_the_folders
from shardmill.metadata.records import Record
from shardmill.metadata.token_counts import load_counter
from shardmill.pipeline.checks import check_shard_limit, commit_size_warning, spelling_warnings
from shardmill.pipeline.journal import Journal, Outline, inputs_of_live_plans, new_attempt, retire_attempts
from shardmill.pipeline.plan import Job, Plan
from shardmill.pipeline.reuse import find_reuse
from shardmill.repo import open_destination
from shardmill.repo.destination import Destination
from shardmill.repo.guards import check_plan
from shardmill.repo.ledgers import Ledgers
from shardmill.repo.replication import Copier
from shardmill.repo.snapshot import Snapshot
from shardmill.repo.staging import Staging, Turn
from shardmill.runtime.caching import cached_property
from shardmill.runtime.progress import Listener, Progress, log_progress
from shardmill.runtime.threads import parallel_map
from shardmill.runtime.units import counted, human_count, human_duration
from shardmill.sources.source import ChunkReader, Worker
from shardmill.spec import DestinationSettings, Settings

log = logging.getLogger(__name__)

T = TypeVar("T")
_PLANS = 12


class InputsTakenError(TransientError):
    """Another run has chosen some of the same inputs."""


class Pace:
    """Judges the time left by the chunks made since it was created. Those of earlier attempts took no time."""

    def __init__(
        self, weights: dict[int, int], reused: Collection[int], clock: Callable[[], float] = time.monotonic
    ) -> None:
        """`weights` has, for each chunk of this process, a number in proportion to its expected size."""
        self._total = len(weights)
        self._weights_left = {chunk: max(1, weight) for chunk, weight in weights.items() if chunk not in reused}
        self._weight_done = 0
        self._rows = 0
        self._clock = clock
        self._start = clock()

    def finished(self, chunk: int, rows: int) -> Progress:
        """Count one more chunk, and return the event that says so."""
        self._weight_done += self._weights_left.pop(chunk)
        self._rows += rows
        seconds = max(self._clock() - self._start, 1e-3)
        done = self._total - len(self._weights_left)
        message = (
            f"{done:,} of {counted(self._total, 'chunk')} done. Made {counted(self._rows, 'row')} "
            f"in {human_duration(seconds)}, {human_count(self._rows / seconds)} a second"
        )
        if self._weights_left:
            seconds_left = seconds * sum(self._weights_left.values()) / self._weight_done
            message += f"; about {human_duration(seconds_left)} left"
        return Progress(f"{message}.", done, self._total)


@dataclass(frozen=True)
class Claim:
    """The destinations of a job, found fit to publish to, and what they held then. The primary comes first."""

    destinations: Mapping[str, Destination]
    snapshots: Mapping[str, Snapshot]

    @property
    def primary(self) -> Snapshot:
        return next(iter(self.snapshots.values()))


class Ticket(Record):
    """All that a worker needs to find a plan: small enough for XCom."""

    destination: DestinationSettings
    run: str
    note: str
    key: str = ""  # that the plan is sealed with; no destination has it


@dataclass
class Run:
    """A plan, with this process's means to carry it out."""

    plan: Plan
    destinations: Mapping[str, Destination]
    worker: Worker
    progress: Listener

    @cached_property
    def stagings(self) -> dict[str, Staging]:
        # On the Hub each task's checkpoint is a commit. This keeps them to 40 an hour however many tasks there are.
        seconds = max(180, 90 * len(self.plan.ranges()))
        return {key: destination.staging(self.plan.run, seconds) for key, destination in self.destinations.items()}

    @property
    def primary_staging(self) -> Staging:
        return next(iter(self.stagings.values()))

    @cached_property
    def read_chunk(self) -> ChunkReader:
        return self.plan.source.open(self.plan.partition, self.worker)

    def journal(self) -> Journal:
        return Journal(self.primary_staging)

    def pace(self, chunks: Sequence[int], reused: Collection[int]) -> Pace:
        return Pace({chunk: self.plan.weight(chunk) for chunk in chunks}, reused)

    def take_turns(self, chunks: Sequence[int]) -> None:
        """Commit only in the turn of the task that has these chunks, if the run has several tasks."""
        ranges = self.plan.ranges()
        task = sum(bool(chunks) and others[0] < chunks[0] for others in ranges if others)
        for staging in self.stagings.values():
            staging.turn = Turn(task, len(ranges))

    def warn_of_size(self, first: Receipt) -> None:
        """Speak up after the first chunk if the partition looks too large, unless the plan has done so."""
        warning = commit_size_warning(self.plan, [first])
        if warning and not commit_size_warning(self.plan, []):
            log.warning("%s", warning)

    def copy_reused(self, receipts: Iterable[Receipt], target: Staging, folder: Path) -> None:
        """Give a replica the shards of reused chunks. Generating them again might give other rows."""
        primary = self.primary_staging
        if target is not primary:
            shards = [shard for receipt in receipts for shard in receipt.shards]
            copier = Copier(target, folder, self.plan.settings.transfers, self.progress)
            copier.copy_missing(shards, [*primary.views(), primary.storage])

    def retire(self) -> None:
        """Make sure that no later run reuses this work: it must see corrections upstream."""
        journal = self.journal()
        if journal.is_shared_with_others(self.plan.attempt):  # the last of them to end, or `gc`, removes the notes
            retire_attempts(self.primary_staging, journal.open_attempts)
            self.primary_staging.write_note(Note(self.plan.attempt, "done", int(time.time())))
            self.primary_staging.flush()
            return
        for staging in reversed(self.stagings.values()):  # the plan goes last, so that a retry can still read it
            staging.discard()


def claim(settings: Settings, connect: Connect) -> Claim:
    """Check every destination before hours of work."""
    destinations = _open_destinations(settings, connect)
    snapshots = parallel_map(Destination.claim, destinations.values())
    return Claim(destinations, dict(zip(destinations, snapshots, strict=True)))


def begin(job: Job, claimed: Claim, worker: Worker, progress: Listener = log_progress) -> Run:
    """Plan a job that this process will carry out alone."""
    return _begin(job, claimed, worker, progress, new_attempt(None), key=None)[0]


def begin_shared(job: Job, worker: Worker, owner: str) -> tuple[Plan, Ticket]:
    """Plan a job for other processes, which `resume` it. `owner` names their Airflow run."""
    key = Fernet.generate_key().decode()
    run, note = _begin(job, claim(job.settings, worker.connect), worker, log_progress, new_attempt(owner), key)
    run.primary_staging.flush()
    primary = job.settings.primary
    return run.plan, Ticket(destination=primary, run=run.plan.run, note=str(note), key=key)


def resume(ticket: Ticket, worker: Worker) -> Run:
    """Take up a plan that another process has stored."""
    destination = open_destination(ticket.destination, worker.connect)
    try:
        plan = Outline.parse(destination.staging(ticket.run).read_note(ticket.note), ticket.note).unseal(ticket.key)
    except (NotFoundError, DamagedError):
        raise NotFoundError(
            f"{destination.location} no longer holds this run's plan: the run has finished, `gc` removed it, or "
            "another release of shardmill wrote it. Start a new run, or clear this one from `plan`."
        ) from None
    return Run(plan, _open_destinations(plan.settings, worker.connect), worker, log_progress)


def planning_again(plan_once: Callable[[], T]) -> T:
    """Of runs that have chosen the same inputs at the same moment, each that sees another steps back and plans anew."""
    for attempt in range(1, _PLANS):
        with suppress(InputsTakenError):
            return plan_once()
        time.sleep(random.uniform(0, min(30, 0.1 * 2**attempt)))
    return plan_once()


def _check_inputs_are_free(run: Run, primary: Destination) -> None:
    """Look again, now that others can see this plan. One that has ended meanwhile is found in the head."""
    plan, staging = run.plan, run.primary_staging
    staging.flush()
    ids = set(unpack_keys(plan.intake.holds))
    is_free = ids.isdisjoint(inputs_of_live_plans(primary, plan.partition))
    if is_free and (now := primary.current_snapshot()).head.commit != plan.intake.listed_at:
        ledgers = Ledgers()
        ids -= {held.input.id for held in ledgers.find(now, [plan.partition], ids)}
        is_free = not ledgers.find(now, now.head.partitions.keys() - {plan.partition}, ids)
    if not is_free:
        retire_attempts(staging, [plan.attempt])
        staging.flush()
        raise InputsTakenError(
            f"{primary.location}: other runs keep choosing the inputs of partition {plan.partition}."
        )


def _open_destinations(settings: Settings, connect: Connect) -> dict[str, Destination]:
    return {key: open_destination(entry, connect) for key, entry in settings.destinations.items()}


def _begin(
    job: Job, claimed: Claim, worker: Worker, progress: Listener, attempt: str, key: str | None
) -> tuple[Run, Note]:
    if job.settings.tokens:
        load_counter(job.settings.tokens.tokenizer)  # fails now if it cannot be had
    for name, destination in claimed.destinations.items():
        destination.check_card(claimed.snapshots[name], job.about, job.contents or job.settings.splits)
    for snapshot in () if job.is_trial else claimed.snapshots.values():
        check_plan(snapshot, claimed.primary, job.partition, job.origin, job.contents, job.replace, job.spec_file)
    run_name = job.run_name(attempt)
    destination = next(iter(claimed.destinations.values()))
    journal = Journal(destination.staging(run_name))
    reuse = find_reuse(job, destination, list(claimed.snapshots.values()), journal, worker)
    heads = {str(snapshot.location): snapshot.head for snapshot in claimed.snapshots.values()}
    others = {location: head.schema_without({job.partition}) for location, head in heads.items()}
    plan = Plan(
        **dict(reuse.job),
        warnings=(*spelling_warnings(job, claimed.primary), *job.intake.notes, *reuse.warnings),
        attempt=attempt,
        run=run_name,
        bases={location: head.contents_of(job.partition) for location, head in heads.items()},
        base_state=claimed.primary.head.state_of(job.partition).id,
        dataset_schemas={location: schemas.dump(schema) for location, schema in others.items() if schema is not None},
        columns_like_the_folders=tuple(filter(is_named_like_the_folders, claimed.primary.head.arrow_schema.names)),
        deletions={name: rule for head in heads.values() for name, rule in head.deletions.items()},
        retired=tuple(sorted(journal.retired_attempts | reuse.unusable)),
        kept=(*reuse.published, *reuse.vouched),
        confirmed=tuple(sorted(reuse.confirmed)),
    )
    check_shard_limit(plan)

    run = Run(plan, claimed.destinations, worker, progress)
    primary, *replicas = run.stagings.values()
    retire_attempts(primary, reuse.unusable)
    note = Note(attempt, "plan", int(time.time()))
    primary.write_note(note, Outline.of(plan, key).dump())
    if plan.intake.holds:
        _check_inputs_are_free(run, destination)
    for warning in filter(None, [*plan.warnings, commit_size_warning(plan, [])]):
        log.warning("%s", warning)
    if reuse.vouched:  # so that the user's word still holds after a crash
        primary.write_receipts(attempt, reuse.vouched)
    for staging in replicas:
        staging.write_note(note)  # only tells `gc` that the run is alive
    total = len(plan.chunks)
    progress(Progress(f"Planned {counted(total, 'chunk')} of partition {plan.partition}.", 0, total))
    return run, note
