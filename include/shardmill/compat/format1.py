"""Format 1, which has no checksum and no log, and keeps each earlier head whole.

Such a dataset can be read and upgraded, and nothing else. `repo` meets it through `parse_head` and `Format1`.
"""

import json
import logging
import re
import shlex
from collections.abc import Collection
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import pairwise
from pathlib import PurePosixPath

from shardmill.errors import DamagedError, NotFoundError
from shardmill.locations import Location
from shardmill.metadata import paths
from shardmill.metadata.head import Head, Summary, files_name
from shardmill.metadata.log_records import Commit, Step, changed_schemas, transitions
from shardmill.metadata.manifest import Manifest
from shardmill.metadata.records import Natural, Record, damaged, damaged_head, repair_advice
from shardmill.runtime.caching import cached_property
from shardmill.runtime.threads import parallel_map
from shardmill.runtime.units import list_some
from shardmill.storage.interface import Revision, Storage

log = logging.getLogger(__name__)

UPGRADE = "upgrade"  # the operation of the commit that starts a log
PARTIAL_NAME = r"\.[0-9a-f]{32}\.partial"  # of a file that was being written, beside its target

_OPERATION = "format 1"  # it did not record what a commit was for
_HEAD_KEYS = {"format", "schemas", "partitions"}
_HISTORY_FILE = re.compile(rf"{paths.HISTORY}/([0-9a-f]{{20}})\.json")
_HUB_REVISIONS = 100  # each costs a download of its head


def parse_head(data: bytes, location: Location) -> Head:
    """There is no checksum, but no release ever added a key to format 1, so an unknown key is a misspelt one."""
    head = Head.parse(data, f"{location}/{paths.HEAD}", repair_advice(location))
    if unknown := sorted(head.model_fields_set - _HEAD_KEYS) + head.unknown_fields:
        raise damaged_head(location, f"format 1 has no key {unknown[0]!r}")
    pairs = dict(json.loads(data, object_pairs_hook=list)).get("partitions", [])
    if [name for name, _ in pairs] != sorted(head.partitions):
        raise damaged_head(location, "its partitions are out of order, or one is there twice")
    return head


def is_history_file(path: str) -> bool:
    return _HISTORY_FILE.fullmatch(path) is not None


def partitions_with_unknown_nulls(head: Head) -> set[str]:
    """Return the partitions that format 1 wrote, whose manifests do not say which columns have nulls."""
    return {name for name in head.partitions if head.state_of(name).lineage.counter == 0}


class _HistoryRecord(Record):
    time: Natural
    head: Head


@dataclass(frozen=True)
class _EarlierHead:
    head: Head
    replaced: datetime
    revision: str | None = None  # on the Hub


@dataclass(frozen=True)
class _History:
    heads: list[_EarlierHead]  # oldest first
    damage: list[DamagedError]  # of the records that cannot be read


class Format1:
    """What format 1 has stored around a head."""

    def __init__(self, storage: Storage, head: Head) -> None:
        self._storage = storage
        self._head = head

    @property
    def upgrade_command(self) -> str:
        """Any change upgrades a dataset, and a tag is the least of them."""
        return f"`shardmill tag {shlex.quote(str(self._storage.location))} before-upgrade`"

    @property
    def has_history(self) -> bool:
        return bool(self._history.heads)

    @property
    def has_damaged_history(self) -> bool:
        return bool(self._history.damage)

    def steps(self, skip_damage: bool = True) -> list[Step]:
        """Return the history as the log would tell it, newest first."""
        if self._history.damage and not skip_damage:
            raise self._history.damage[0]
        later_heads = [*(earlier.head for earlier in self._history.heads), self._head]
        steps = [Step(operation=_OPERATION, snapshot=later_heads[0].snapshot)]
        for earlier, later in zip(self._history.heads, later_heads[1:], strict=True):
            if earlier.head.snapshot != later.snapshot:
                step = Step(
                    operation=_OPERATION,
                    time=earlier.replaced,
                    snapshot=later.snapshot,
                    partitions=transitions(earlier.head, later),
                    schemas=changed_schemas(earlier.head, later),
                    revision=earlier.revision,
                )
                steps.append(step)
        return steps[::-1]

    def upgrade_record(self, time: datetime) -> Commit:
        """Return the commit that starts a log. It holds the head and the history, and changes no partition."""
        for damage in self._history.damage:
            log.warning("%s The upgrade leaves that earlier snapshot out of the log.", damage.finding)
        return Commit(
            operation=UPGRADE,
            time=time,
            snapshot=self._head.snapshot,
            revision=self._storage.revision,
            number=1,
            removed=tuple(sorted(self.removed_among(self._surplus_shards()))),
            base=self._head.at_commit(None),
            earlier=tuple(self.steps()),
        )

    def removed_among(self, shards: Collection[str]) -> set[str]:
        """Return those of these shards that a history file names, so that a commit must have removed them.

        The Hub has no such files, and needs none: a commit there leaves nothing half done.
        """
        if not shards:
            return set()
        partitions = sorted(paths.shards_by_partition(shards))
        heads = [earlier.head for earlier in self._history_in_files().heads]
        holders = {(name, head.manifest_of(name)): head for head in heads for name in partitions}
        named = [self._shards_of(head, name) for (name, _), head in holders.items()]
        return set(shards) & set[str]().union(*named)

    def last_replaced_manifests(self, partition: str) -> set[str | None]:
        """Return the names of the manifests that a partition may have had just before the last commit."""
        return {head.manifest_of(partition) for head in self._last_replaced_heads()}

    def mismatch(self) -> str | None:
        """Say how the head is at odds with `data/`. Only a commit that was cut short may have left other shards."""
        surplus = self._surplus_shards()
        if unknown := sorted(surplus - self.removed_among(surplus)):
            return f"neither it nor any earlier head names {list_some(unknown, 3)}"
        dropped = {path for path in surplus if paths.partition_of_shard(path) not in self._head.partitions}
        if dropped and not self._is_last_drop(dropped):
            partitions = sorted(set(map(paths.partition_of_shard, dropped)))
            return f"it lacks partition {list_some(partitions)}, which its last commit cannot have dropped"
        return None

    def mismatch_with_manifests(self) -> str | None:
        """Say how the head is at odds with the manifests. If one of those is what is damaged, the head is not."""
        summaries = self._head.partitions
        manifests = parallel_map(lambda name: self._read_manifest(name, summaries[name].manifest), summaries)
        for (partition, summary), manifest in zip(summaries.items(), manifests, strict=True):
            if manifest and Summary.of(manifest) != summary:
                return f"its summary of partition {partition} differs from the manifest"
            if manifest is None and (meant := self._manifest_meant(partition, summary)):
                return f"it misspells the name of {meant}"
        return None

    def _last_replaced_heads(self) -> list[Head]:
        """Times are whole seconds, so there may be several."""
        history = self._history.heads
        return [earlier.head for earlier in history if earlier.replaced == history[-1].replaced]

    def _is_last_drop(self, shards: set[str]) -> bool:
        """Whether the commit that led to the head may have dropped the partition that had these shards."""
        drops_several = self._storage.stat(paths.ORIGIN) is not None  # as only a pull does
        for head in self._last_replaced_heads():
            dropped = sorted(head.partitions.keys() - self._head.partitions.keys())
            is_one_commit = drops_several or len(dropped) == 1
            if is_one_commit and shards <= {path for name in dropped for path in self._shards_of(head, name)}:
                return True
        return False

    def _manifest_meant(self, partition: str, summary: Summary) -> str | None:
        """Return the path of a manifest that a summary describes, though under another name or partition."""
        for entry in self._storage.entries(paths.MANIFESTS):
            file = PurePosixPath(entry.path)
            if (file.parent.name == partition) != (file.stem == summary.manifest):
                manifest = self._read_manifest(file.parent.name, file.stem)
                if manifest and Summary.of(manifest).model_copy(update={"manifest": summary.manifest}) == summary:
                    return entry.path
        return None

    def _surplus_shards(self) -> set[str]:
        """Return the shards in `data/` that the head does not name. A partition with a damaged manifest has none."""
        surplus: set[str] = set()
        files = (entry.path for entry in self._storage.entries(paths.DATA))
        for partition, present in paths.shards_by_partition(files).items():
            summary = self._head.partitions.get(partition)
            if summary is None:
                surplus |= present
            elif summary.files != files_name(present):
                surplus |= present - (self._shards_of(self._head, partition) or present)
        return surplus

    def _shards_of(self, head: Head, partition: str) -> set[str]:
        """Return the paths in a partition's manifest; none if that cannot be read."""
        manifest = self._read_manifest(partition, head.manifest_of(partition))
        return {shard.path for shard in manifest.shards} if manifest else set()

    def _read_manifest(self, partition: str, name: str | None) -> Manifest | None:
        data = self._storage.read_if_there(paths.manifest(partition, name)) if name else None
        return Manifest.parse_if_sound(data, partition, name)

    @cached_property
    def _history(self) -> _History:
        try:
            revisions = self._storage.revisions()[: _HUB_REVISIONS + 1]
        except NotFoundError:  # squashed just now
            revisions = []
        if not revisions:
            return self._history_in_files()
        heads = parallel_map(lambda pair: self._read_revision(*pair), pairwise(revisions))
        return _History([head for head in reversed(heads) if head], [])

    def _read_revision(self, later: Revision, earlier: Revision) -> _EarlierHead | None:
        data = self._storage.at(earlier.id).read_if_there(paths.HEAD)
        try:
            return _EarlierHead(parse_head(data, self._storage.location), later.time, earlier.id) if data else None
        except DamagedError:  # of another format, or long since mended
            return None

    def _history_in_files(self) -> _History:
        files = [entry.path for entry in self._storage.entries(paths.HISTORY) if is_history_file(entry.path)]
        found = parallel_map(self._read_history_file, files)
        heads = [one for one in found if isinstance(one, _EarlierHead)]
        heads.sort(key=lambda one: (one.replaced, len(one.head.partitions)))  # times are whole seconds, and may tie
        return _History(heads, [one for one in found if isinstance(one, DamagedError)])

    def _read_history_file(self, path: str) -> _EarlierHead | DamagedError | None:
        data = self._storage.read_if_there(path)
        if data is None:  # `gc` has just removed it
            return None
        where, advice = f"{self._storage.location}/{path}", repair_advice(self._storage.location)
        try:
            record = _HistoryRecord.parse(data, where, advice)
        except DamagedError as error:
            return error
        if paths.history(record.head.snapshot) != path:
            return damaged(where, "its content does not match its name", advice)
        return _EarlierHead(record.head, datetime.fromtimestamp(record.time, UTC))
