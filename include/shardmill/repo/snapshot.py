"""A dataset as it is at one moment."""

from collections.abc import Iterable
from dataclasses import dataclass

from shardmill.compat.format1 import Format1
from shardmill.errors import ExpiredError, ShardmillError, SpecError
from shardmill.locations import Location
from shardmill.metadata import paths
from shardmill.metadata.head import EMPTY, Head
from shardmill.metadata.ledger import LedgerPart
from shardmill.metadata.manifest import Manifest
from shardmill.metadata.records import damaged, name_of_bytes
from shardmill.repo import head_file
from shardmill.runtime.caching import cached_property
from shardmill.runtime.threads import parallel_map
from shardmill.runtime.units import list_some
from shardmill.spec.periods import partitions_between
from shardmill.storage.interface import Storage


@dataclass(frozen=True)
class Snapshot:
    """A head, and the storage in which its manifests and shards can be read."""

    storage: Storage  # pinned, if it can be
    head: Head
    version: str | None  # of the head's file, for a commit on top of it
    exists: bool  # False where nothing has been published

    @property
    def location(self) -> Location:
        return self.storage.location

    @cached_property
    def format1(self) -> Format1 | None:
        """What stands in for the log, if the dataset has not been upgraded from format 1."""
        return Format1(self.storage, self.head) if self.exists and self.head.format == 1 else None

    def manifest(self, partition: str) -> Manifest:
        name = self.head.partitions[partition].manifest
        path = paths.manifest(partition, name)
        where = f"{self.location}/{path}"
        advice = _mend(partition)
        data = self.storage.read_if_there(path)
        if data is None:
            raise self.expired_or(partition, damaged(where, "it is missing", advice))
        manifest = Manifest.parse(data, where, advice)
        if manifest.name != name or manifest.partition != partition:
            raise damaged(where, "its content does not match its name", advice)
        return manifest

    def manifests(self, partitions: Iterable[str] | None = None) -> list[Manifest]:
        return parallel_map(self.manifest, self.head.partitions if partitions is None else partitions, workers=32)

    def ledger_part(self, partition: str, name: str) -> LedgerPart | None:
        """Return a stored list of inputs, unless it is missing or damaged."""
        path = paths.ledger_part(partition, name)
        data = self.storage.read_if_there(path)
        return LedgerPart.parse(data, path) if data and name_of_bytes(data) == name else None

    def lost_ledger_parts(self, partition: str) -> list[str]:
        """Return the names of those of a partition's lists that are missing or damaged."""
        names = sorted(self.head.state_of(partition).ledger_parts)
        return [name for name in names if not self.ledger_part(partition, name)]

    def lost_part_error(self, partition: str, name: str) -> ShardmillError:
        where = f"{self.location}/{paths.ledger_part(partition, name)}"
        return self.expired_or(partition, damaged(where, "it is missing, or does not match its name", _mend(partition)))

    def partitions_between(self, first: str | None, last: str | None) -> list[str]:
        """Return the partitions in a range, which must have some. With neither end, that is all of them."""
        names = partitions_between(self.head.partitions, first, last)
        if (first or last) and not names:
            raise SpecError(
                f"{self.location} has no partition from {first or 'the first'} to {last or 'the last'}. "
                f"It has {list_some(list(self.head.partitions)) or 'none'}."
            )
        return names

    def expired_or(self, partition: str, damage: ShardmillError) -> ShardmillError:
        """Explain why a partition's file is missing. That is damage only if the dataset still holds the partition."""
        now = read_snapshot(self.storage.latest())
        was_replaced = now.exists and now.head.manifest_of(partition) != self.head.manifest_of(partition)
        was_squashed = now.storage.revision != self.storage.revision and not self.storage.read_if_there(paths.HEAD)
        return expired(self.storage, self.head.snapshot) if was_replaced or was_squashed else damage


def read_snapshot(storage: Storage) -> Snapshot:
    """Read the head in a storage, as it is pinned. Where there is none, the snapshot is empty."""
    data, version = storage.read_versioned(paths.HEAD)
    head = EMPTY if data is None else head_file.parse(data, storage.location)
    return Snapshot(storage, head, version, exists=data is not None)


def read_manifest(storage: Storage, partition: str, name: str | None) -> Manifest | None:
    """Return a stored manifest, unless it is missing or damaged."""
    data = storage.read_if_there(paths.manifest(partition, name)) if name else None
    return Manifest.parse_if_sound(data, partition, name)


def expired(storage: Storage, snapshot: str) -> ExpiredError:
    return ExpiredError(
        f"snapshot {snapshot} of {storage.location} has expired: {storage.why_files_expire}. "
        "The dataset as it is now is unharmed."
    )


def _mend(partition: str) -> str:
    return f"Run or push partition {partition} again, or sync it from another destination."
