"""Which finished chunks a run may count as its own, and retiring them once it has published."""

from collections.abc import Iterable
from pathlib import Path
from time import time

from shardmill.errors import DamagedError, NotFoundError
from shardmill.metadata.manifest import Receipt, Receipts
from shardmill.metadata.paths import Note
from shardmill.pipeline.plan import Run
from shardmill.stores.base import Staging
from shardmill.stores.mirror import copy_shards
from shardmill.threads import each


def find_receipts(run: Run, chunks: range) -> dict[int, Receipt]:
    """For each chunk, one whole attempt whose shards are still at the first destination: ours, or else the oldest.

    Only the first destination's receipts count, so all destinations end up with the same attempt at each chunk.
    """
    plan, staging = run.plan, run.first
    notes = [
        note
        for note in staging.notes()
        if note.kind == "receipts" and note.first < chunks.stop and note.last >= chunks.start
        if note.attempt == plan.attempt or not (plan.force or note.attempt in plan.retired)
    ]
    notes.sort(key=lambda note: (note.attempt != plan.attempt, note.time, note.attempt))
    files = each(lambda note: _read(staging, note), notes)
    candidates = [receipt for file in files for receipt in file if receipt.chunk in chunks]
    faults = staging.faults([shard for receipt in candidates for shard in receipt.shards])
    # A chunk with a fault is kept only if there is no better attempt, so that `verify` can name what is wrong.
    ranked = sorted(candidates, key=lambda receipt: any(shard.path in faults for shard in receipt.shards))
    return {receipt.chunk: receipt for receipt in reversed(ranked)}


def reusable_receipts(run: Run, chunks: range) -> dict[int, Receipt]:
    found = find_receipts(run, chunks)
    faults = run.first.faults([shard for receipt in found.values() for shard in receipt.shards])
    return {index: receipt for index, receipt in found.items() if not any(s.path in faults for s in receipt.shards)}


def _read(staging: Staging, note: Note) -> tuple[Receipt, ...]:
    try:
        return Receipts.parse(staging.read(note), str(note)).receipts
    except (NotFoundError, DamagedError):  # its chunks are simply made again
        return ()


def level_with_first(run: Run, target: Staging, receipts: Iterable[Receipt], folder: Path) -> None:
    """Give another destination the shards of reused chunks. Generating them again might give other rows."""
    if target is not run.first:
        shards = [shard for receipt in receipts for shard in receipt.shards]
        copy_shards([run.first.view(), run.first.store], target, shards, folder, run.plan.settings.transfers)


def retire(run: Run) -> None:
    """Make sure that no later run reuses this work: it must see corrections upstream."""
    attempt, notes = run.plan.attempt, run.first.notes()
    ended = {_owner(note.attempt) for note in notes if note.kind == "done"} | {_owner(attempt)}
    if all(_owner(note.attempt) in ended for note in notes if note.attempt.startswith("shared-")):
        for staging in reversed(run.stagings.values()):  # the plan goes last, so that a retry can still read it
            staging.discard()
        return
    # Another Airflow run of this same plan has not ended, and its tasks still read the folder. The last to end, or
    # else `gc`, removes it.
    now = int(time())
    for other in {note.attempt for note in notes} - {note.attempt for note in notes if note.kind == "retired"}:
        run.first.write(Note(other, "retired", now), b"{}")
    run.first.write(Note(attempt, "done", now), b"{}")
    run.first.flush()


def _owner(attempt: str) -> str:
    return attempt.rpartition("-")[0]
