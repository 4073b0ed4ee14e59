"""Removing what no reader or run can still need. Ages come from recorded times, never from a file's own."""

import re
from time import time

from shardmill.metadata import paths
from shardmill.metadata.head import Replaced
from shardmill.metadata.paths import Note
from shardmill.metadata.records import Record
from shardmill.names import PARTITION
from shardmill.repo.destination import Destination
from shardmill.repo.snapshot import Snapshot, read_manifest
from shardmill.storage.base import Entry, ObjectStorage
from shardmill.threads import each

GRACE_SECONDS = 7 * 86400
_NAME = r"[0-9a-f]{20}\.json"
_PARTIAL = r"\.[0-9a-f]{32}\.partial"
_OURS = re.compile(  # group 1 or 2 is the partition
    rf"{paths.HELD}/[^/]+/partition=({PARTITION})/(?:\d{{9}}-[0-9a-f]{{16}}\.held|{_PARTIAL})"
    rf"|{paths.MANIFESTS}/({PARTITION})/(?:{_NAME}|{_PARTIAL})"
)


class Collected(Record):
    runs: tuple[str, ...]  # their plans, receipts and staging branches
    files: tuple[str, ...]
    bytes: int


def collect(store: Destination, grace: float = GRACE_SECONDS, dry_run: bool = False) -> Collected:
    # The order of reading matters. Files are listed first, so that whatever wrote one is seen later, either as a live
    # run or, if it has ended meanwhile, in the head; and the head before the history, which is written ahead of it.
    if not dry_run:
        store.settle()
    storage = store.storage
    files = storage.entries(paths.HELD) + storage.entries(paths.MANIFESTS) if isinstance(storage, ObjectStorage) else []
    cutoff = time() - grace
    runs = [run for run in store.runs() if re.fullmatch(r".+-[0-9a-f]{20}", run)]
    dead = [run for run in runs if _last_heard(store, run, dry_run) <= cutoff]
    # Only a first run that never published leaves work without a head. Anywhere else, a lost head must not cost files.
    snapshot = store.current() if runs and store.is_unused() else store.published()
    live = {paths.partition_of_run(run) for run in runs if run not in dead}
    garbage: list[Entry] = []
    if isinstance(storage, ObjectStorage):
        garbage = _unneeded(snapshot, files, live, cutoff)
        if not dry_run:
            each(storage.delete, [entry.path for entry in garbage])
    if not dry_run:
        each(lambda run: store.staging(run).discard(), dead)
    return Collected(runs=tuple(dead), files=tuple(entry.path for entry in garbage), bytes=sum(e.size for e in garbage))


def _last_heard(store: Destination, run: str, dry_run: bool) -> float:
    staging = store.staging(run)
    if notes := staging.notes():
        return max(note.time for note in notes)
    if not dry_run:  # a branch that awaits its first commit ages from now
        staging.write_note(Note("gc", "plan", int(time())))
        staging.flush()
    return float("inf")


def _unneeded(current: Snapshot, files: list[Entry], live: set[str], cutoff: float) -> list[Entry]:
    store = current.storage
    history = [entry for entry in store.entries(paths.HISTORY) if re.fullmatch(f"{paths.HISTORY}/{_NAME}", entry.path)]

    def manifests_if_recent(entry: Entry) -> set[tuple[str, str]] | None:
        replaced = Replaced.parse(store.read(entry.path), f"{store.location}/{entry.path}")
        partitions = replaced.head.partitions.items()
        return {(name, summary.manifest) for name, summary in partitions} - needed if replaced.time > cutoff else None

    needed = {(name, summary.manifest) for name, summary in current.head.partitions.items()}
    recent = each(manifests_if_recent, history)
    needed = needed.union(*filter(None, recent))

    candidates = {entry: match[1] or match[2] for entry in files if (match := _OURS.fullmatch(entry.path))}
    holding = {partition for entry, partition in candidates.items() if entry.path.startswith(paths.HELD)}
    manifests = each(lambda key: read_manifest(store, *key), [key for key in needed if key[0] in holding])
    kept = {paths.manifest(*key) for key in needed} | {paths.held(s.path) for m in manifests for s in m.shards}
    # Expired history goes first, so that a `gc` that is cut short leaves no snapshot with holes in it.
    return [entry for entry, keys in zip(history, recent, strict=True) if keys is None] + [
        entry
        for entry, partition in candidates.items()
        if entry.path not in kept and not live & {partition, paths.EVERY_PARTITION}
    ]
