"""What is particular to format 1, which has no checksum and no log, and keeps each earlier head whole."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import pairwise

from shardmill.errors import DamagedError, ExpiredError, NotFoundError
from shardmill.metadata import paths
from shardmill.metadata.commit import Step, changed_schemas, transitions
from shardmill.metadata.head import Head, files_name
from shardmill.metadata.records import Natural, Record, damaged
from shardmill.repo import heads
from shardmill.repo.shards import shards_by_partition
from shardmill.repo.snapshot import Snapshot, read_snapshot
from shardmill.storage.base import BranchingStorage, Revision, Storage
from shardmill.threads import each
from shardmill.units import listed

OPERATION = "format 1"  # it did not record what a commit was for
_HISTORY_FILE = re.compile(rf"{paths.HISTORY}/([0-9a-f]{{20}})\.json")
_HUB_REVISIONS = 100  # each costs a download of its head


class _HistoryRecord(Record):
    time: Natural
    head: Head


@dataclass(frozen=True)
class EarlierHead:
    head: Head
    replaced: datetime
    revision: str | None = None  # on the Hub


@dataclass(frozen=True)
class History:
    """The earlier heads that are kept, oldest first, and the records of them that cannot be read."""

    heads: list[EarlierHead]
    damage: list[DamagedError]

    def steps(self, current: Head) -> list[Step]:
        """Return the history as the log would tell it, newest first."""
        later_heads = [*(earlier.head for earlier in self.heads), current]
        steps = [Step(operation=OPERATION, snapshot=later_heads[0].snapshot)]
        for earlier, later in zip(self.heads, later_heads[1:], strict=True):
            if earlier.head.snapshot != later.snapshot:
                step = Step(
                    operation=OPERATION,
                    time=earlier.replaced,
                    snapshot=later.snapshot,
                    partitions=transitions(earlier.head, later),
                    schemas=changed_schemas(earlier.head, later),
                    revision=earlier.revision,
                )
                steps.append(step)
        return steps[::-1]


def is_history_file(path: str) -> bool:
    return _HISTORY_FILE.fullmatch(path) is not None


def read_history(storage: Storage) -> History:
    if isinstance(storage, BranchingStorage):
        return _hub_history(storage)

    def read(path: str) -> EarlierHead | DamagedError | None:
        data = storage.read_if_there(path)
        if data is None:  # `gc` has just removed it
            return None
        where, advice = f"{storage.location}/{path}", heads.repair_advice(storage.location)
        try:
            record = _HistoryRecord.parse(data, where, advice)
        except DamagedError as error:
            return error
        if paths.history(record.head.snapshot) != path:
            return damaged(where, "its content does not match its name", advice)
        return EarlierHead(record.head, datetime.fromtimestamp(record.time, UTC))

    found = each(read, [entry.path for entry in storage.entries(paths.HISTORY) if is_history_file(entry.path)])
    earlier = [one for one in found if isinstance(one, EarlierHead)]
    earlier.sort(key=lambda one: (one.replaced, len(one.head.partitions)))  # times are whole seconds, and may tie
    return History(earlier, [one for one in found if isinstance(one, DamagedError)])


def _hub_history(storage: BranchingStorage) -> History:
    def read(pair: tuple[Revision, Revision]) -> EarlierHead | None:
        later, earlier = pair
        try:
            snapshot = read_snapshot(storage.at(earlier.id))
        except DamagedError:  # long since mended, and no part of the dataset now
            return None
        return EarlierHead(snapshot.head, later.time, earlier.id) if snapshot.is_format_1 else None

    try:
        revisions = storage.revisions()[: _HUB_REVISIONS + 1]
    except NotFoundError:  # squashed just now
        revisions = []
    return History([one for one in reversed(each(read, pairwise(revisions))) if one], [])


def fault(snapshot: Snapshot) -> str | None:
    """Say how a head is at odds with `data/`. Only a commit that was cut short may have left other shards there."""
    surplus = surplus_shards(snapshot)
    if not surplus:
        return None
    if unknown := sorted(surplus - named_in_history(snapshot.storage, surplus)):
        return f"neither it nor any earlier head names {listed(unknown, 3)}"
    history = read_history(snapshot.storage).heads
    latest = [earlier.head for earlier in history if earlier.replaced == history[-1].replaced]
    dropped = min(
        (sorted(head.partitions.keys() - snapshot.head.partitions.keys()) for head in latest), key=len, default=[]
    )
    if len(dropped) > 1 and snapshot.storage.stat(paths.ORIGIN) is None:  # only a pull drops several at once
        return f"it lacks partition {listed(dropped)}, which no one commit can have dropped"
    return None


def surplus_shards(snapshot: Snapshot) -> set[str]:
    """Return the shards in data/ that the head does not name. A partition with a damaged manifest has none."""
    surplus: set[str] = set()
    for partition, present in shards_by_partition(snapshot.storage.entries(paths.DATA)).items():
        summary = snapshot.head.partitions.get(partition)
        if summary is None:
            surplus |= present
        elif summary.files != files_name(present):
            surplus |= present - (_shards_of(snapshot, partition) or present)
    return surplus


def named_in_history(storage: Storage, shards: Collection[str]) -> set[str]:
    """Return those of these shards that an earlier head names, so that a commit must have removed them."""
    if not shards or isinstance(storage, BranchingStorage):  # on the Hub a commit leaves nothing half done
        return set()
    partitions = sorted({place.partition for place in map(paths.place_of, shards) if place})
    holders = {
        (partition, earlier.head.manifest_of(partition)): Snapshot(storage, earlier.head, None, exists=True)
        for earlier in read_history(storage).heads
        for partition in partitions
        if partition in earlier.head.partitions
    }
    named = [_shards_of(snapshot, partition) for (partition, _), snapshot in holders.items()]
    return set(shards) & set[str]().union(*named)


def _shards_of(snapshot: Snapshot, partition: str) -> set[str]:
    """Return the paths in a partition's manifest; none if that cannot be read."""
    try:
        return {shard.path for shard in snapshot.manifest(partition).shards}
    except (DamagedError, ExpiredError):
        return set()
