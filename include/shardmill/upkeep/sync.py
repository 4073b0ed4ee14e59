"""Copying to one destination what it lacks of another."""

import logging
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import accumulate, takewhile
from pathlib import Path

from shardmill.errors import DamagedError, ExpiredError, SpecError
from shardmill.metadata import paths
from shardmill.metadata.head import Head, PartitionState
from shardmill.metadata.manifest import Manifest
from shardmill.metadata.records import Record
from shardmill.repo.change import Committed, Replacement, replacements
from shardmill.repo.destination import Destination
from shardmill.repo.guards import DistinctPeriods, InputsHeldOnce, check_proposal
from shardmill.repo.lineage import Precedence, lineage_of_copy, precedence_of
from shardmill.repo.log import Log
from shardmill.repo.proposal import CreateDataset, Proposal, partition_updates
from shardmill.repo.removals import CopyLosesNoRows
from shardmill.repo.snapshot import Snapshot
from shardmill.repo.stored_shards import list_folders, mismatch
from shardmill.repo.transaction import Transaction
from shardmill.runtime.threads import parallel_map
from shardmill.runtime.units import counted, human_size, list_some
from shardmill.storage.interface import Storage

log = logging.getLogger(__name__)

_PASSES = 3  # a later one takes what was published at the source during the one before
ChooseBatch = Callable[[Sequence[str], Snapshot, Snapshot], Proposal]  # from the partitions, the target and the source

_FILES_OF_EVERY_COMMIT = 3  # its record, the head and the card


class Synced(Record):
    """What a sync did."""

    location: str
    snapshot: str
    copied_shards: int
    copied_bytes: int
    only_at_target: tuple[str, ...]  # partitions, which `sync` never removes
    newer_at_target: tuple[str, ...]  # and those that it rolls back only if they are named
    replaced: tuple[Replacement, ...]

    def __str__(self) -> str:
        copied = f"{counted(self.copied_shards, 'shard')} ({human_size(self.copied_bytes)})"
        lines = [f"Copied {copied}; {self.location} is at snapshot {self.snapshot}.", *map(str, self.replaced)]
        if self.only_at_target:
            lines.append(f"Only there, and left as it is: partition {list_some(list(self.only_at_target))}.")
        if self.newer_at_target:
            newer = list_some(list(self.newer_at_target))
            lines.append(
                f"Newer there, and left as it is: partition {newer}. To overrule one, name it with --partition."
            )
        return "\n".join(lines)


def sync(source: Destination, transaction: Transaction, partitions: Collection[str] | None = None) -> Synced:
    """Give the transaction's destination the source's partitions, copying only what is missing, older or damaged."""
    target = transaction.primary
    source.audited_snapshot()
    snapshot = source.snapshot_for_writing()  # what a newer release has added to the head would not reach the copy
    if unknown := [name for name in partitions or () if name not in snapshot.head.partitions]:
        raise SpecError(
            f"{source.location} has no partition {unknown[0]}. It has {list_some(list(snapshot.head.partitions))}."
        )
    commits = []
    try:
        start = target.claim()
    except DamagedError:
        commits.append(transaction.mend_head_from(snapshot))
        start = target.claim()

    choose = partial(_choose, start=start.head, are_named=partitions is not None)
    done: dict[str, str | None] = {}  # by partition, the source's manifest when it was dealt with
    for number in range(_PASSES):
        head = snapshot.head
        due = [
            name
            for name in (head.partitions if partitions is None else partitions)
            if head.manifest_of(name) != done.get(name)
        ]
        if number > 0 and not due:
            break
        present = target.current_snapshot()
        in_need = _in_need(present, snapshot, due)
        if present.exists:  # so that a refusal comes before the first batch
            with suppress(ExpiredError):
                check_proposal(present, replace(choose(in_need, present, snapshot), source=snapshot))
        commits += copy_in_batches(transaction, source.current_snapshot, head, in_need, choose)
        done |= {name: head.manifest_of(name) for name in due}
        snapshot = source.current_snapshot()
    if partitions is None:
        commits += copy_claims(transaction, source.current_snapshot, snapshot.head, "sync")
    return _synced(snapshot, target.current_snapshot(), commits)


def unsound(target: Snapshot, partitions: Sequence[str]) -> list[str]:
    """Return those of a destination's partitions whose files are missing or damaged."""
    folders = [paths.shard_folder(split, name) for name in partitions for split in target.head.contents_of(name)]
    listing = list_folders(target.storage, folders)

    def is_sound(partition: str) -> bool:
        try:
            shards = target.manifest(partition).shards
        except (DamagedError, ExpiredError):
            return False
        has_fault = any(mismatch(target.storage, listing.get(shard.path), shard) for shard in shards)
        return not has_fault and not target.lost_ledger_parts(partition)

    return [name for name, sound in zip(partitions, parallel_map(is_sound, partitions), strict=True) if not sound]


def _in_need(target: Snapshot, source: Snapshot, partitions: Sequence[str]) -> list[str]:
    present = [name for name in partitions if name in source.head.partitions]
    same = [name for name in present if target.head.manifest_of(name) == source.head.manifest_of(name)]
    return sorted(set(present) - set(same) | set(unsound(target, same)))


def _choose(partitions: Sequence[str], target: Snapshot, source: Snapshot, start: Head, are_named: bool) -> Proposal:
    """`start` is the target's head from when the sync began. Partitions that the user has named are overruled."""
    target_log, source_log = Log(target), Log(source)
    copied, dropped = [], []
    for name in partitions:
        order = precedence_of(target_log, source_log, name)
        state = target.head.state_of(name)
        if name not in source.head.partitions:
            # It was dropped at the source during the sync, which may have just put it here.
            if order is Precedence.BEHIND and name not in start.partitions:
                dropped.append(name)
            continue
        # A newer state is put to the guard only if it was there before the sync, and is a drop or was named.
        gives_way = state == start.state_of(name) and (state.summary is None or are_named)
        if order is not Precedence.AHEAD or gives_way:
            copied.append(name)
    manifests: dict[str, Manifest | None] = dict(zip(copied, source.manifests(copied), strict=True))
    manifests |= dict.fromkeys(dropped)
    lineages = {
        name: lineage_of_copy(target.head.state_of(name), manifests[name], source_log, name) for name in manifests
    }
    requirements = [DistinctPeriods()] if are_named else [CopyLosesNoRows(), DistinctPeriods(), InputsHeldOnce()]
    return Proposal("sync", [*partition_updates(manifests, lineages), CreateDataset()], requirements)


def copy_claims(
    transaction: Transaction, read_source: Callable[[], Snapshot], head: Head, operation: str
) -> list[Committed]:
    """Tell the target of dropped partitions that still claim inputs, so that a spec which moves there leaves those."""
    if not any(lineage.claims for lineage in head.lineages.values()):
        return []
    return [transaction.copy(read_source, (), partial(_choose_claims, operation))]


def _choose_claims(operation: str, target: Snapshot, source: Snapshot) -> Proposal:
    lineages = {
        name: lineage
        for name, lineage in source.head.lineages.items()
        if lineage.claims and target.head.state_of(name) in (PartitionState(), source.head.state_of(name))
    }
    return Proposal(operation, partition_updates(dict.fromkeys(lineages), lineages), [CopyLosesNoRows()])


def _synced(source: Snapshot, target: Snapshot, commits: Sequence[Committed]) -> Synced:
    target_log, source_log = Log(target), Log(source)
    shared = [name for name in target.head.partitions if name in source.head.partitions]
    copied = [shard for committed in commits for shard in committed.copied]
    return Synced(
        location=str(target.location),
        snapshot=target.head.snapshot,
        copied_shards=len(copied),
        copied_bytes=sum(shard.size for shard in copied),
        only_at_target=tuple(name for name in target.head.partitions if name not in source.head.partitions),
        newer_at_target=tuple(
            name for name in shared if precedence_of(target_log, source_log, name) is Precedence.AHEAD
        ),
        replaced=tuple(replacements([result for committed in commits for result in committed.all])),
    )


def copy_in_batches(
    transaction: Transaction,
    read_source: Callable[[], Snapshot],
    head: Head,
    partitions: Sequence[str],
    choose: ChooseBatch,
    folder: Path | None = None,
) -> list[Committed]:
    """Copy partitions of the source, which has this head. There is always a commit: an empty one mends the card."""
    storage = transaction.primary.storage

    def choose_what_fits(batch: Sequence[str], target: Snapshot, source: Snapshot) -> Proposal:
        return choose(_fitting(batch, head, storage), target, source)  # which is less after each time-out

    commits: list[Committed] = []
    while partitions or not commits:
        batch = _fitting(partitions, head, storage)
        commits.append(transaction.copy(read_source, batch, partial(choose_what_fits, batch), folder))
        partitions = partitions[len(_fitting(batch, head, storage)) :]
    return commits


def _fitting(partitions: Sequence[str], head: Head, storage: Storage) -> Sequence[str]:
    """Return the first partitions, as many as fit one commit with their manifests. None is ever divided."""
    states = map(head.state_of, partitions)
    files = (1 + len(state.ledger_parts) + (state.summary.totals.shards if state.summary else 0) for state in states)
    room = storage.files_a_commit - _FILES_OF_EVERY_COMMIT
    fitting = list(takewhile(lambda total: total <= room, accumulate(files)))
    return partitions[: max(1, len(fitting))]
