"""Removing what no retained snapshot, tag or running attempt needs. Ages come from recorded times, not files' own."""

import math
import re
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress

from shardmill.compat import format1
from shardmill.errors import DamagedError, DiskFullError, ExpiredError, StoreError
from shardmill.metadata import paths
from shardmill.metadata.head import files_name
from shardmill.metadata.log_records import Commit
from shardmill.metadata.paths import Note
from shardmill.metadata.records import Record
from shardmill.names import PARTITION
from shardmill.repo.destination import Destination
from shardmill.repo.log import Log, pending_commits, rewind
from shardmill.repo.snapshot import Snapshot, read_manifest
from shardmill.runtime.threads import parallel_map
from shardmill.runtime.units import list_some
from shardmill.storage.interface import Entry

_ManifestKey = tuple[str, str]  # a partition, and the name of one of its manifests

_OF_A_PARTITION = re.compile(
    rf"{paths.HELD}/[^/]+/partition=({PARTITION})/(?:\d{{9}}-[0-9a-f]{{16}}\.held|{format1.PARTIAL_NAME})"
    rf"|(?:{paths.MANIFESTS}|{paths.INPUTS})/({PARTITION})/(?:[0-9a-f]{{20}}\.json|{format1.PARTIAL_NAME})"
)
_PARTIAL = re.compile(rf"{paths.PARTIAL}/([0-9]+)-[0-9a-f]+")
_IN_USE = re.compile(
    rf"{paths.META}/head\.json|{paths.LOCK}|{paths.ORIGIN}|({paths.DOWNLOADS}|{paths.RUNS}|{paths.CONDEMNED})/.*"
)


class Collected(Record):
    """What `gc` removed from one destination."""

    runs: tuple[str, ...]  # their plans, receipts and staging branches
    files: tuple[str, ...]
    bytes: int
    unknown: tuple[str, ...] = ()  # files that shardmill does not know to be its own, and so has left
    kept_by_tags: dict[str, int] = {}  # by tag, the bytes of replaced shards that it keeps
    postponed: str | None = None  # why no shard or manifest was considered

    def added_to(self, earlier: "Collected") -> "Collected":
        sums = {key: getattr(earlier, key) + getattr(self, key) for key in ("runs", "files", "bytes")}
        return self.model_copy(update=sums)


def collect(destination: Destination, grace: float, dry_run: bool = False) -> Collected:
    """Remove what was replaced, or last worked on, more than `grace` seconds ago."""
    cutoff = time.time() - grace
    has_dataset = not destination.is_unused()
    if has_dataset:
        if old := destination.audited_snapshot().format1:
            reason = f"the dataset is in format 1, which `gc` leaves alone until {old.upgrade_command} has upgraded it"
            return Collected(runs=(), files=(), bytes=0, postponed=reason)
        destination.snapshot_for_writing()
    if has_dataset and not dry_run:
        destination.abandon_commits(cutoff)
        try:
            destination.settle(None)
        except DiskFullError:  # finishing a commit takes room, so make some first
            first = _remove_garbage(destination, cutoff, has_dataset, dry_run)
            destination.settle(None)
            return _remove_garbage(destination, cutoff, has_dataset, dry_run).added_to(first)
    return _remove_garbage(destination, cutoff, has_dataset, dry_run)


def _remove_garbage(destination: Destination, cutoff: float, has_dataset: bool, dry_run: bool) -> Collected:
    # Files are listed first, so that whoever wrote one is seen later: as a live run, a pending commit, or in the head.
    files = destination.kept_files()
    runs = _notes_by_run(destination, dry_run)
    if not has_dataset and not runs and not files:
        raise destination.no_dataset()
    garbage = find_garbage(destination, files, cutoff) if files else []
    if not dry_run:
        garbage = destination.sweep(garbage, look_again=lambda: find_garbage(destination, files, cutoff))
    dead = {run: notes for run, notes in runs.items() if not _is_live(notes, cutoff)}
    if not dry_run:
        parallel_map(lambda run: destination.staging(run).discard(dead[run]), dead)
    snapshot = destination.current_snapshot()
    waits = files and not garbage
    return Collected(
        postponed=_reason_to_wait(_partitions_in_work(runs, cutoff), Log(snapshot), cutoff) if waits else None,
        runs=tuple(dead),
        kept_by_tags=_kept_by_tags(Log(snapshot), files),
        files=tuple(entry.path for entry in garbage),
        bytes=sum(entry.size for entry in garbage),
        unknown=(*_unknown_data(snapshot), *(entry.path for entry in files if _is_unknown(entry.path))),
    )


def _notes_by_run(destination: Destination, dry_run: bool) -> dict[str, list[Note]]:
    found = {}
    for run in destination.runs():
        if re.fullmatch(r".+-[0-9a-f]{20}", run):
            staging = destination.staging(run)
            found[run] = staging.notes()
            if not found[run] and not dry_run:
                staging.start_ageing()
    return found


def _is_live(notes: Sequence[Note], cutoff: float) -> bool:
    return not notes or max(note.time for note in notes) > cutoff


def _partitions_in_work(runs: Mapping[str, Sequence[Note]], cutoff: float) -> set[str]:
    return {paths.partition_of_run(run) for run, notes in runs.items() if _is_live(notes, cutoff)}


def remove_if_unneeded(destination: Destination, files: Sequence[Entry], spares_history: bool = False) -> None:
    """Remove at once those of these files that neither the head, a tag nor a commit under way needs.

    With `spares_history`, a shard that has ever been published stays too.
    """

    def unneeded() -> list[Entry]:
        garbage = find_garbage(destination, files, cutoff=math.inf)
        shards = {paths.unheld(entry.path) for entry in garbage if spares_history}
        spared = Log(destination.current_snapshot()).removed_among(shards) if shards else ()
        return [entry for entry in garbage if paths.unheld(entry.path) not in spared]

    if files:
        destination.sweep(unneeded(), unneeded)


def find_garbage(destination: Destination, files: Sequence[Entry], cutoff: float) -> list[Entry]:
    """Return those of the listed files that nothing needs. What is read here is read in the order of its life."""
    in_work = _partitions_in_work(_notes_by_run(destination, dry_run=True), cutoff)
    pending = pending_commits(destination.storage)
    snapshot = destination.snapshot_for_writing()
    log = Log(snapshot)

    garbage = [entry for entry in files if (match := _PARTIAL.fullmatch(entry.path)) and int(match[1]) <= cutoff]
    garbage += _expired_history(log, files, cutoff)
    if _reason_to_wait(in_work, log, cutoff):
        return garbage
    owners = {entry: match[1] or match[2] for entry in files if (match := _OF_A_PARTITION.fullmatch(entry.path))}
    candidates = {entry: partition for entry, partition in owners.items() if partition not in in_work}
    needed = _needed_manifests(log, pending, cutoff)
    states = list(snapshot.head.states().items())
    states += [(name, change.after) for commit in pending for name, change in commit.partitions.items()]
    kept = {paths.manifest(*key) for key in needed}
    kept |= {paths.ledger_part(partition, name) for partition, state in states for name in state.ledger_parts}
    unnamed = {entry: partition for entry, partition in candidates.items() if entry.path not in kept}
    concerned = set(unnamed.values())
    keys = sorted(key for key in needed if key[0] in concerned)
    manifests = parallel_map(lambda key: read_manifest(snapshot.storage, *key), keys)
    for manifest in filter(None, manifests):
        kept |= {paths.held(shard.path) for shard in manifest.shards}
        kept |= {paths.ledger_part(manifest.partition, name) for name in manifest.ledger_parts}
    # A manifest that cannot be read could name any of its partition's files.
    in_doubt = {partition for (partition, _), manifest in zip(keys, manifests, strict=True) if manifest is None}
    return garbage + [
        entry for entry, partition in unnamed.items() if entry.path not in kept and partition not in in_doubt
    ]


def _needed_manifests(log: Log, pending: Sequence[Commit], cutoff: float) -> set[_ManifestKey]:
    """Return those of the head, of commits that may yet land, of recent snapshots and of tagged ones."""
    head = log.snapshot.head
    undecided = [commit for commit in pending if head.commit is None or commit.number > head.commit.number]
    needed: set[tuple[str, str | None]] = {(name, summary.manifest) for name, summary in head.partitions.items()}
    needed |= {(name, change.after.manifest) for commit in undecided for name, change in commit.partitions.items()}
    tagged = {*head.tags.values(), *(snapshot for commit in undecided for snapshot in commit.tags.values() if snapshot)}

    earlier: dict[str, str | None] = {}  # how the snapshot that the walk has reached differs from the head
    for step in log.steps():
        if step.snapshot in tagged:
            tagged.remove(step.snapshot)
            needed |= earlier.items()
        replaced = {name: change.before.manifest for name, change in step.partitions.items()}
        if step.time and step.time.timestamp() > cutoff:
            needed |= replaced.items()
        earlier |= replaced
    if lost := [name for name, snapshot in head.tags.items() if snapshot in tagged]:
        raise StoreError(
            f"{log.snapshot.location}: its log has lost the snapshot of tag {list_some(lost)}, so `gc` cannot tell "
            "which files that needs, and has removed nothing. Delete the tag to go on."
        )
    return {(name, manifest) for name, manifest in needed if manifest}


def _kept_by_tags(log: Log, files: Sequence[Entry]) -> dict[str, int]:
    head, storage = log.snapshot.head, log.snapshot.storage
    sizes = {entry.path: entry.size for entry in files}
    kept = {}
    for tag, snapshot in head.tags.items() if files else ():
        with suppress(ExpiredError, DamagedError):  # `verify` says so
            earlier = rewind(log, snapshot).head
            replaced = [name for name in earlier.partitions if earlier.manifest_of(name) != head.manifest_of(name)]
            manifests = filter(None, (read_manifest(storage, name, earlier.manifest_of(name)) for name in replaced))
            kept[tag] = sum(sizes.get(paths.held(shard.path), 0) for one in manifests for shard in one.shards)
    return {tag: size for tag, size in kept.items() if size}


def _reason_to_wait(in_work: set[str], log: Log, cutoff: float) -> str | None:
    """Say what, within the grace period, gives any shard or manifest the benefit of the doubt."""
    if paths.EVERY_PARTITION in in_work:
        return (
            "an `alter`, a sync or another copy to this destination began within the grace period, and has not finished"
        )
    if _has_recent(log, "repair", cutoff):
        return "the dataset was repaired within the grace period, which may have left something out"
    return None


def _expired_history(log: Log, files: Sequence[Entry], cutoff: float) -> list[Entry]:
    """Return the history files of format 1, a grace period after the upgrade: an old `gc` may have needed them."""
    records = [entry for entry in files if format1.is_history_file(entry.path)]
    is_needed = records and (log.snapshot.format1 or _has_recent(log, format1.UPGRADE, cutoff))
    return [] if is_needed else records


def _has_recent(log: Log, operation: str, cutoff: float) -> bool:
    return any(one.operation == operation and one.time and one.time.timestamp() > cutoff for one in log.commits())


def _is_unknown(path: str) -> bool:
    is_known = any(pattern.fullmatch(path) for pattern in (_OF_A_PARTITION, _PARTIAL, _IN_USE))
    return not (is_known or format1.is_history_file(path) or paths.commit_id_of(path))


def _unknown_data(snapshot: Snapshot) -> list[str]:
    """Return the files in `data/` that no manifest of the head names."""
    entries = snapshot.storage.entries(paths.DATA)
    known: set[str] = set()
    for partition, present in paths.shards_by_partition(entry.path for entry in entries).items():
        summary = snapshot.head.partitions.get(partition)
        if summary and summary.files == files_name(present):
            known |= present
        elif summary:
            manifest = read_manifest(snapshot.storage, partition, summary.manifest)
            known |= {shard.path for shard in manifest.shards} if manifest else present
    return [entry.path for entry in entries if entry.path not in known]
