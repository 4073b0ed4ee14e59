"""What is particular to format 1, which has no checksum and no log, and keeps each earlier head whole."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import pairwise
from pathlib import PurePosixPath

from shardmill.errors import DamagedError, ExpiredError, NotFoundError
from shardmill.metadata import paths
from shardmill.metadata.head import Head, Summary, files_name
from shardmill.metadata.log_records import Step, changed_schemas, transitions
from shardmill.metadata.records import Natural, Record, damaged
from shardmill.repo import head_file
from shardmill.repo.snapshot import Snapshot, read_manifest, read_snapshot
from shardmill.repo.stored_shards import shards_by_partition
from shardmill.runtime.threads import parallel_map
from shardmill.runtime.units import list_some
from shardmill.storage.interface import BranchingStorage, Revision, Storage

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
        where, advice = f"{storage.location}/{path}", head_file.repair_advice(storage.location)
        try:
            record = _HistoryRecord.parse(data, where, advice)
        except DamagedError as error:
            return error
        if paths.history(record.head.snapshot) != path:
            return damaged(where, "its content does not match its name", advice)
        return EarlierHead(record.head, datetime.fromtimestamp(record.time, UTC))

    found = parallel_map(read, [entry.path for entry in storage.entries(paths.HISTORY) if is_history_file(entry.path)])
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
    return History([one for one in reversed(parallel_map(read, pairwise(revisions))) if one], [])


def mismatch(snapshot: Snapshot) -> str | None:
    """Say how a head is at odds with `data/`. Only a commit that was cut short may have left other shards there."""
    surplus = surplus_shards(snapshot)
    if not surplus:
        return None
    if unknown := sorted(surplus - named_in_history(snapshot.storage, surplus)):
        return f"neither it nor any earlier head names {list_some(unknown, 3)}"
    dropped = {path for path in surplus if paths.partition_of_shard(path) not in snapshot.head.partitions}
    if dropped and not _is_last_drop(snapshot, dropped):
        partitions = sorted(set(map(paths.partition_of_shard, dropped)))
        return f"it lacks partition {list_some(partitions)}, which its last commit cannot have dropped"
    return None


def mismatch_with_manifests(snapshot: Snapshot) -> str | None:
    """Say how a head is at odds with the manifests. If one of those is what is damaged, the head is not."""
    if not snapshot.is_format_1:
        return None
    storage, summaries = snapshot.storage, snapshot.head.partitions
    manifests = parallel_map(lambda name: read_manifest(storage, name, summaries[name].manifest), summaries)
    for (partition, summary), manifest in zip(summaries.items(), manifests, strict=True):
        if manifest and Summary.of(manifest) != summary:
            return f"its summary of partition {partition} differs from the manifest"
        if manifest is None and (meant := _manifest_meant(storage, partition, summary)):
            return f"it misspells the name of {meant}"
    return None


def _is_last_drop(snapshot: Snapshot, shards: set[str]) -> bool:
    """Whether the commit that led to this head may have dropped the partition that had these shards."""
    history = read_history(snapshot.storage).heads
    drops_several = snapshot.storage.stat(paths.ORIGIN) is not None  # as only a pull does
    for earlier in history:
        dropped = sorted(earlier.head.partitions.keys() - snapshot.head.partitions.keys())
        if earlier.replaced == history[-1].replaced and (drops_several or len(dropped) == 1):
            before = Snapshot(snapshot.storage, earlier.head, None, exists=True)
            if shards <= {path for partition in dropped for path in _shards_of(before, partition)}:
                return True
    return False


def _manifest_meant(storage: Storage, partition: str, summary: Summary) -> str | None:
    """Return the path of a manifest that a summary describes, though under another name or partition."""
    for entry in storage.entries(paths.MANIFESTS):
        file = PurePosixPath(entry.path)
        if (file.parent.name == partition) != (file.stem == summary.manifest):
            manifest = read_manifest(storage, file.parent.name, file.stem)
            if manifest and Summary.of(manifest).model_copy(update={"manifest": summary.manifest}) == summary:
                return entry.path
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
