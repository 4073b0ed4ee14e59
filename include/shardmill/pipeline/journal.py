"""The journal: the notes that attempts at one plan leave at the primary, and which receipts among them still count."""

import time
import zlib
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from itertools import pairwise
from typing import Self

from cryptography.fernet import Fernet, InvalidToken

from shardmill.errors import DamagedError, NotFoundError, RepoMissingError, ShardmillError, StoreError, TransientError
from shardmill.metadata import paths
from shardmill.metadata.ledger import unpack_keys
from shardmill.metadata.manifest import Receipt, Receipts
from shardmill.metadata.paths import Note
from shardmill.metadata.records import Record, damaged
from shardmill.names import short_hash, unique_id
from shardmill.pipeline.failures import public_cause
from shardmill.pipeline.plan import Plan
from shardmill.repo.destination import Destination
from shardmill.repo.staging import Staging
from shardmill.runtime.threads import parallel_map
from shardmill.sources.generator import GeneratorSource
from shardmill.spec.keys import Checks

_SHARED = "shared-"
_LEAST_PATIENCE = 3600  # seconds without a new note, after which a run may be taken for dead
_SLOWER_THAN_EVER = 3  # times its longest pause so far


def new_attempt(owner: str | None) -> str:
    """Return an id for an attempt. `owner` names an Airflow run, whose tasks share the attempt."""
    return f"{_SHARED + short_hash(owner)[:10] if owner else 'local'}-{unique_id()}"


def owner_of(attempt: str) -> str:
    """Return what all the attempts of one Airflow run have in common."""
    return attempt.rpartition("-")[0]


def retire_attempts(staging: Staging, attempts: Iterable[str]) -> None:
    """Keep attempts that are planned from now on from reusing the receipts of these."""
    for attempt in sorted(attempts):
        staging.write_note(Note(attempt, "retired", int(time.time())))


def record_refusal(staging: Staging, plan: Plan, by: Checks | None) -> None:
    """Note that these checks have refused the rows, so that the next attempt looks for better ones.

    None stands for the guard against replacing rows unasked.
    """
    staging.write_note(Note(plan.attempt, "refused", int(time.time())), _reason(by))
    staging.flush()


def _reason(checks: Checks | None) -> bytes:
    return checks.model_dump_json().encode() if checks else b"null"


def record_failure(staging: Staging, plan: Plan, error: ShardmillError) -> None:
    """Note that an attempt has ended in an error, so that `status` does not take it for one that is under way."""
    if not isinstance(error, NotFoundError):
        with suppress(StoreError, TransientError):  # the user must hear of the first error, not of this one
            staging.write_note(Note(plan.attempt, "failed", int(time.time())), public_cause(error).encode())
            staging.flush()


def has_failed(notes: Sequence[Note]) -> bool:
    """`notes` are those of a run's open attempts, oldest first."""
    return any(note.kind in ("failed", "refused") for note in notes if note.time == notes[-1].time)


def is_under_way(notes: Sequence[Note], now: float) -> bool:
    """A process that was killed says nothing, so this goes by how long the run has been silent."""
    latest = next(note.attempt for note in reversed(notes) if note.kind == "plan")
    times = [note.time for note in notes if note.attempt == latest]
    longest_pause = max((later - earlier for earlier, later in pairwise(times)), default=0)
    return not has_failed(notes) and now - notes[-1].time < max(_LEAST_PATIENCE, _SLOWER_THAN_EVER * longest_pause)


def inputs_of_live_plans(primary: Destination, besides: str) -> dict[int, str]:
    """Return, by id, the inputs that the runs of other partitions are at work on, each with its partition."""
    try:
        runs = [run for run in primary.runs() if paths.partition_of_run(run) != besides]
    except RepoMissingError:
        return {}

    def holds(run: str) -> list[int]:
        journal = Journal(primary.staging(run))
        notes = journal.notes_of(journal.open_attempts)
        is_live = any(note.kind == "plan" for note in notes) and is_under_way(notes, time.time())
        plans = journal.open_plans().values() if is_live else ()
        return [key for plan in plans if plan for key in unpack_keys(plan.holds)]

    held = zip(runs, parallel_map(holds, runs), strict=True)
    return {key: paths.partition_of_run(run) for run, keys in held for key in keys}


class Outline(Record):
    """What a destination is told of a plan. It has no local path, no expanded variable and no param's value."""

    base_state: str
    spec: str | None = None
    is_trial: bool = False
    incremental: bool = False
    basis: dict[str, str] = {}
    chunks: tuple[int, ...]
    kept: tuple[int, ...] = ()  # the chunks that need not be made
    overridden: tuple[str, ...] = ()  # the names of the params that the run was given
    holds: str = ""  # the ids of its inputs in a drop folder
    sealed: str | None = None  # the whole plan, for workers that have its key

    @classmethod
    def of(cls, plan: Plan, key: str | None) -> Self:
        return cls(
            base_state=plan.base_state,
            spec=plan.spec,
            is_trial=plan.is_trial,
            incremental=plan.incremental,
            basis=plan.basis,
            chunks=tuple(plan.chunks),
            kept=tuple(receipt.chunk for receipt in plan.kept),
            overridden=tuple(plan.source.overrides) if isinstance(plan.source, GeneratorSource) else (),
            holds=plan.intake.holds,
            sealed=Fernet(key).encrypt(zlib.compress(plan.dump(), level=1)).decode() if key else None,
        )

    def unseal(self, key: str) -> Plan:
        try:
            return Plan.parse(zlib.decompress(Fernet(key).decrypt(self.sealed or "")), "the plan")
        except (InvalidToken, ValueError):
            raise damaged("the plan", "this run's key does not open it") from None


class Journal:
    """The notes as they were when this was made.

    Only the primary's receipts count, so all destinations end up with the same attempt at each chunk.
    """

    def __init__(self, staging: Staging) -> None:
        self.run = staging.run
        self._staging = staging
        self._notes = staging.notes()

    @property
    def retired_attempts(self) -> set[str]:
        return {note.attempt for note in self._notes if note.kind == "retired"}

    @property
    def open_attempts(self) -> set[str]:
        return {note.attempt for note in self._notes} - self.retired_attempts

    def stale_attempts(self, state: str) -> set[str]:
        """Return the open attempts that were planned before the partition came to be in this state.

        Their work has been published or overtaken, even if their run died before it could say so.
        """
        return {attempt for attempt, plan in self.open_plans().items() if plan is None or plan.base_state != state}

    def unfinished_spec_runs(self, state: str) -> set[str]:
        """Return the open attempts that are neither stale, nor pushes, nor trials."""
        plans = self.open_plans().items()
        return {
            attempt for attempt, plan in plans if plan and plan.base_state == state and plan.spec and not plan.is_trial
        }

    def was_refused(self, by: Checks | None) -> bool:
        """Whether the rows of an open attempt were refused by these very checks, as `record_refusal` was given them."""
        refusals = [note for note in self._notes if note.kind == "refused" and note.attempt in self.open_attempts]
        return any(self._read_if_there(note) == _reason(by) for note in refusals)

    def is_shared_with_others(self, attempt: str) -> bool:
        """Whether another Airflow run of the same plan has not ended, so that its tasks still read these notes."""
        ended = {owner_of(note.attempt) for note in self._notes if note.kind == "done"} | {owner_of(attempt)}
        return any(note.attempt.startswith(_SHARED) and owner_of(note.attempt) not in ended for note in self._notes)

    def notes_of(self, attempts: Collection[str]) -> list[Note]:
        """Return all the notes of these attempts, oldest first."""
        return sorted((note for note in self._notes if note.attempt in attempts), key=lambda note: note.time)

    def cause_of_failure(self, attempts: Collection[str]) -> str | None:
        """Return what the last of these attempts that failed has said of it."""
        notes = [note for note in self.notes_of(attempts) if note.kind == "failed"]
        return (self._read_if_there(notes[-1]) or b"").decode(errors="replace") if notes else None

    def latest_plan(self, attempts: Collection[str]) -> Outline | None:
        """Return the plan of the last of these attempts."""
        notes = [note for note in self.notes_of(attempts) if note.kind == "plan"]
        return self._read_outline(notes[-1]) if notes else None

    def receipts_of(self, attempts: Collection[str]) -> list[Receipt]:
        """Return all the receipts that these attempts have left, oldest first."""
        return self._receipts_in([note for note in self._notes if note.kind == "receipts" and note.attempt in attempts])

    def receipts(self, plan: Plan, chunks: Sequence[int]) -> dict[int, Receipt]:
        """Return the best sound receipt of each chunk: of this attempt, or else kept by its plan, or else the oldest.

        One whose shards have a fault is given only if there is no better, so that `verify` can name what is wrong.
        """
        sound, faulty = self._sorted_receipts(plan, chunks)
        return faulty | sound

    def sound_receipts(self, plan: Plan, chunks: Sequence[int]) -> dict[int, Receipt]:
        """Return the best receipt of each chunk that need not be made again."""
        return self._sorted_receipts(plan, chunks)[0]

    def _sorted_receipts(self, plan: Plan, chunks: Sequence[int]) -> tuple[dict[int, Receipt], dict[int, Receipt]]:
        first, last = min(chunks, default=0), max(chunks, default=0)
        notes = [note for note in self._notes if note.kind == "receipts" and note.first <= last and note.last >= first]
        own = [note for note in notes if note.attempt == plan.attempt]
        others = [] if plan.force else [note for note in notes if note.attempt not in (plan.attempt, *plan.retired)]
        of_others = [receipt for receipt in self._receipts_in(others) if plan.accepts(receipt)]
        candidates = [*self._receipts_in(own), *plan.kept, *of_others]
        with_candidates = {receipt.chunk for receipt in candidates}.intersection(chunks)
        recipes = {chunk: plan.recipe(chunk) for chunk in with_candidates}
        receipts = [receipt for receipt in candidates if receipt.made_from == recipes.get(receipt.chunk)]
        faults = self._staging.faults([shard for receipt in receipts for shard in receipt.shards])
        sound: dict[int, Receipt] = {}
        faulty: dict[int, Receipt] = {}
        for receipt in receipts:
            has_fault = any(shard.path in faults for shard in receipt.shards)
            (faulty if has_fault else sound).setdefault(receipt.chunk, receipt)
        return sound, faulty

    def _read_if_there(self, note: Note) -> bytes | None:
        try:
            return self._staging.read_note(note)
        except NotFoundError:
            return None

    def _receipts_in(self, notes: Iterable[Note]) -> list[Receipt]:
        oldest_first = sorted(notes, key=lambda note: (note.time, note.attempt))
        return [receipt for found in parallel_map(self._read_receipts, oldest_first) for receipt in found]

    def _read_receipts(self, note: Note) -> tuple[Receipt, ...]:
        try:
            return Receipts.parse(self._staging.read_note(note), str(note)).receipts
        except (NotFoundError, DamagedError):  # its chunks are simply made again
            return ()

    def open_plans(self) -> dict[str, Outline | None]:
        open_attempts = self.open_attempts
        notes = [note for note in self._notes if note.kind == "plan" and note.attempt in open_attempts]
        return {note.attempt: self._read_outline(note) for note in notes}

    def _read_outline(self, note: Note) -> Outline | None:
        """Return None if it is gone, or another release wrote it."""
        try:
            return Outline.parse(self._staging.read_note(note), str(note))
        except (NotFoundError, DamagedError):
            return None
