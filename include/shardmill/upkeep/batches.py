"""Dividing a copy of many partitions among commits of a size that the destination takes."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate, takewhile
from pathlib import Path

from shardmill.metadata.head import Head
from shardmill.repo.proposals import Committed, Proposal
from shardmill.repo.snapshot import Snapshot
from shardmill.repo.transaction import Transaction
from shardmill.storage.interface import Storage

Choose = Callable[[Sequence[str], Snapshot, Snapshot], Proposal]  # from the partitions, the target and the source

_FILES_OF_EVERY_COMMIT = 3  # its record, the head and the card


def copy_in_batches(
    transaction: Transaction,
    read_source: Callable[[], Snapshot],
    head: Head,
    partitions: Sequence[str],
    choose: Choose,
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
    files = (1 + (head.partitions[name].totals.shards if name in head.partitions else 0) for name in partitions)
    room = storage.files_a_commit - _FILES_OF_EVERY_COMMIT
    fitting = list(takewhile(lambda total: total <= room, accumulate(files)))
    return partitions[: max(1, len(fitting))]
