"""The journal: the notes that attempts at one plan leave at the primary, and which receipts among them still count."""

import time
from collections.abc import Iterable

from shardmill.errors import DamagedError, NotFoundError
from shardmill.metadata.manifest import Receipt, Receipts
from shardmill.metadata.paths import Note
from shardmill.names import short_hash, unique_id
from shardmill.pipeline.plan import Plan
from shardmill.repo.staging import Staging
from shardmill.spec.keys import Checks
from shardmill.threads import each

_SHARED = "shared-"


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


def record_refusal(staging: Staging, plan: Plan) -> None:
    """Note that the rows have failed the plan's checks, so that the next attempt looks for better ones."""
    staging.write_note(Note(plan.attempt, "refused", int(time.time())), plan.settings.checks.model_dump_json().encode())
    staging.flush()


class Journal:
    """The notes as they were when this was made.

    Only the primary's receipts count, so all destinations end up with the same attempt at each chunk.
    """

    def __init__(self, staging: Staging) -> None:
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
        plans = [note for note in self._notes if note.kind == "plan" and note.attempt in self.open_attempts]
        return {note.attempt for note in plans if self._base_of(note) != state}

    def has_failed(self, checks: Checks) -> bool:
        """Whether the rows of an open attempt were refused by these very checks."""
        refusals = [note for note in self._notes if note.kind == "refused" and note.attempt in self.open_attempts]
        return any(self._read_if_there(note) == checks.model_dump_json().encode() for note in refusals)

    def is_shared_with_others(self, attempt: str) -> bool:
        """Whether another Airflow run of the same plan has not ended, so that its tasks still read these notes."""
        ended = {owner_of(note.attempt) for note in self._notes if note.kind == "done"} | {owner_of(attempt)}
        return any(note.attempt.startswith(_SHARED) and owner_of(note.attempt) not in ended for note in self._notes)

    def receipts(self, plan: Plan, chunks: range) -> dict[int, Receipt]:
        """Return the best receipt of each chunk: a sound one of this attempt, or else the oldest sound one.

        One whose shards have a fault is given only if there is no better, so that `verify` can name what is wrong.
        """
        sound, faulty = self._sorted_receipts(plan, chunks)
        return faulty | sound

    def sound_receipts(self, plan: Plan, chunks: range) -> dict[int, Receipt]:
        """Return the best receipt of each chunk that need not be made again."""
        return self._sorted_receipts(plan, chunks)[0]

    def _sorted_receipts(self, plan: Plan, chunks: range) -> tuple[dict[int, Receipt], dict[int, Receipt]]:
        def counts(note: Note) -> bool:
            overlaps = note.first < chunks.stop and note.last >= chunks.start
            is_reusable = not plan.force and note.attempt not in plan.retired
            return note.kind == "receipts" and overlaps and (note.attempt == plan.attempt or is_reusable)

        notes = sorted(filter(counts, self._notes), key=lambda n: (n.attempt != plan.attempt, n.time, n.attempt))
        receipts = [one for found in each(self._read_receipts, notes) for one in found if one.chunk in chunks]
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

    def _read_receipts(self, note: Note) -> tuple[Receipt, ...]:
        try:
            return Receipts.parse(self._staging.read_note(note), str(note)).receipts
        except (NotFoundError, DamagedError):  # its chunks are simply made again
            return ()

    def _base_of(self, note: Note) -> str | None:
        try:
            return Plan.parse(self._staging.read_note(note), str(note)).base_state
        except (NotFoundError, DamagedError):
            return None
