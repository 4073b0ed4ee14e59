"""A run: a plan with one process's means to carry it out, and the ticket by which other processes find it."""

import threading
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from shardmill.errors import (
    CheckError,
    DamagedError,
    DataError,
    GeneratorError,
    NotFoundError,
    ShardmillError,
    SpecError,
)
from shardmill.locations import Connect
from shardmill.metadata.deletions import Deletions
from shardmill.metadata.manifest import Receipt
from shardmill.metadata.paths import Note
from shardmill.metadata.records import Record
from shardmill.pipeline.failures import remember_failure
from shardmill.pipeline.journal import Journal, Outline, record_failure, retire_attempts
from shardmill.pipeline.plan import Plan
from shardmill.repo import open_destination
from shardmill.repo.destination import Destination
from shardmill.repo.replication import Copier
from shardmill.repo.snapshot import read_snapshot
from shardmill.repo.staging import Staging, Turn
from shardmill.repo.upload import Uploader
from shardmill.runtime.caching import cached_property
from shardmill.runtime.progress import Listener, Pace, log_progress
from shardmill.runtime.timings import Timings
from shardmill.sources.source import Worker
from shardmill.spec import DestinationSettings, Settings, load_spec
from shardmill.spec.keys import TRANSFERS

_FREE_LOOKS = 20  # after which the tasks of a run together get one a second


class Ticket(Record):
    """All that passes between the three steps: where the plan is, and its key. It is small enough for XCom."""

    destination: DestinationSettings
    run: str
    note: str
    key: str = ""  # that the plan is sealed with; no destination has it
    spec_file: str | None = None


@dataclass
class Run:
    plan: Plan
    destinations: Mapping[str, Destination]  # the primary first
    worker: Worker
    progress: Listener
    ticket: Ticket | None = None
    turn: Turn = field(default_factory=Turn)  # among the tasks that share the plan
    timings: Timings = field(default_factory=Timings)
    reused_chunks: int = 0
    is_just_planned: bool = False  # by this process, so that the plan's rules are as good as any for the first chunk

    def __post_init__(self) -> None:
        self.latest_rules: Callable[[], Deletions] = _RuleReader(self)

    @cached_property
    def stagings(self) -> dict[str, Staging]:
        # On the Hub each task's checkpoint is a commit. This keeps them to 40 an hour however many tasks there are.
        seconds = max(180, 90 * self.turn.tasks)
        stagings = {key: destination.staging(self.plan.run, seconds) for key, destination in self.destinations.items()}
        for staging in stagings.values():
            staging.turn = self.turn
        return stagings

    @property
    def primary(self) -> Destination:
        return next(iter(self.destinations.values()))

    @property
    def primary_staging(self) -> Staging:
        return next(iter(self.stagings.values()))

    def journal(self) -> Journal:
        return Journal(self.primary_staging)

    def pace(self, chunks: Sequence[int], reused: Collection[int]) -> Pace:
        return Pace({chunk: self.plan.weight(chunk) for chunk in chunks}, reused)

    def copy_to_replicas(self, receipts: Iterable[Receipt], keys: Iterable[str], folder: Path) -> None:
        """Give these destinations the shards of finished chunks. Generating them again might give other rows."""
        primary, shards = self.primary_staging, [shard for receipt in receipts for shard in receipt.shards]
        for key in (key for key in keys if self.stagings[key] is not primary):
            with self.timings.waiting_for(self._upload_stage(key)):
                copier = Copier(self.stagings[key], folder, self.plan.settings.transfers or TRANSFERS, self.progress)
                copier.copy_missing(shards, [*primary.views(), primary.storage])

    def uploader(self, keys: Iterable[str], finished: Callable[[Receipt], object], delete_sent: bool) -> Uploader:
        stagings = {self._upload_stage(key): self.stagings[key] for key in keys}
        return Uploader(stagings, self.plan.settings, self.timings, self.plan.attempt, finished, delete_sent)

    def _upload_stage(self, key: str) -> str:
        return f"upload to {key if self.plan.spec else self.destinations[key].location}"

    @contextmanager
    def noting_failure(self) -> Iterator[None]:
        """Leave word of a failure, so that `status` does not take the run for one that is under way."""
        try:
            yield
        except ShardmillError as error:
            # A store that has failed would take no note.
            self.note_failure(error, isinstance(error, GeneratorError | DataError | CheckError | SpecError))
            raise

    def note_failure(self, error: ShardmillError, at_primary: bool = True) -> None:
        if self.plan.spec and not self.plan.is_trial:
            remember_failure(self.primary.location, self.plan.partition, error)
            if at_primary:
                record_failure(self.primary_staging, self.plan, error)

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


class _RuleReader:
    """Gives each chunk the rules that the primary has by then. Very short chunks share a look, to spare its quota."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._rules: Deletions = {}
        self._looks = 0
        self._start = time.monotonic()
        self._lock = threading.Lock()

    def __call__(self) -> Deletions:
        with self._lock:
            if self._looks < _FREE_LOOKS + (time.monotonic() - self._start) / self._run.turn.tasks:
                self._looks += 1
                if self._looks > 1 or not self._run.is_just_planned:
                    self._rules = read_snapshot(self._run.primary.storage.latest()).head.deletions
            return self._rules


def open_destinations(settings: Settings, connect: Connect) -> dict[str, Destination]:
    return {key: open_destination(entry, connect) for key, entry in settings.destinations.items()}


def resume(ticket: Ticket, worker: Worker, connect: Connect | None = None, progress: Listener = log_progress) -> Run:
    """Take up a plan that another process has stored. `connect` is for its destinations, if not the worker's."""
    destination = open_destination(ticket.destination, connect or worker.connect)
    try:
        plan = Outline.parse(destination.staging(ticket.run).read_note(ticket.note), ticket.note).unseal(ticket.key)
    except (NotFoundError, DamagedError):
        raise NotFoundError(
            f"{destination.location} no longer holds this run's plan: the run has finished, `gc` removed it, or "
            "another release of shardmill wrote it. Start a new run, from `plan`."
        ) from None
    with suppress(SpecError):  # a spec that has since been broken does not stop a run that is planned
        if ticket.spec_file:  # whoever mends a check and tries the step again expects the new limit to count
            spec = load_spec(Path(ticket.spec_file))
            settings = plan.settings.model_copy(update={"checks": spec.checks})
            plan = plan.having(settings=settings, keeps_twins=bool(spec.source.keep_twins))
    return Run(plan, open_destinations(plan.settings, connect or worker.connect), worker, progress, ticket)
