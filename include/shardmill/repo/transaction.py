"""One change to a repository: check, commit at the primary, replicate, read back."""

import logging
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from shardmill.errors import ShardmillError, StoreError
from shardmill.metadata import paths
from shardmill.metadata.head import EMPTY
from shardmill.metadata.manifest import Shard
from shardmill.metadata.paths import Note
from shardmill.names import short_hash, unique_id
from shardmill.progress import Listener, log_progress
from shardmill.repo.commits import Result, commit
from shardmill.repo.copying import copy_shards
from shardmill.repo.destination import Destination, Update, Wanted
from shardmill.repo.snapshot import Snapshot
from shardmill.repo.staging import Staging
from shardmill.scratch import scratch
from shardmill.units import listed

log = logging.getLogger(__name__)


class Change(ABC):
    """What a caller wants changed. It is asked again after a lost race, so it must not change itself."""

    allow_new_columns = True

    @abstractmethod
    def at_primary(self, primary: Snapshot) -> Wanted:
        """Return what the partitions concerned are to hold, given what the primary holds now, or refuse."""


@dataclass
class Transaction:
    """The only way to change a dataset. The first of the destinations is the primary."""

    destinations: Mapping[str, Destination]
    stagings: Mapping[str, Staging] = field(default_factory=dict)  # of a run that has sent its shards ahead
    transfers: int = 8
    work: Path | None = None  # for shards on their way from one destination to another
    progress: Listener = log_progress

    def commit(self, change: Change) -> dict[str, Result]:
        """Make a change at every destination. A replica that fails does not hold up the others."""
        primary, *replicas = self.destinations
        with self._staging(primary) as staging:
            decided = commit(self.destinations[primary], staging, change.at_primary, change.allow_new_columns)
        results, failures = {primary: decided}, []
        for key in replicas:
            try:
                results[key] = self._replicate(self.destinations[primary], key, list(decided.wanted))
            except ShardmillError as error:
                error.args = (
                    f"partition {listed(list(decided.wanted))} is published at {decided.after.location} but not at "
                    f"destination `{key}`: {error} Running again brings it level.",
                )
                failures.append(error)
        for failure in failures[1:]:
            log.error("%s", failure)
        if failures:
            raise failures[0]
        return results

    def copy(self, source: Snapshot, wanted: Wanted, folder: Path) -> list[Shard]:
        """Make the one destination hold these partitions of `source`. Return the shards that had to be copied."""
        (key,) = self.destinations
        with self._staging(key) as staging:
            copied = self._copy_missing(source, wanted, staging, folder)
            commit(self.destinations[key], staging, lambda _: wanted, allow_new_columns=True)
        return copied

    def replace_head(self, source: Snapshot, folder: Path) -> list[Shard]:
        """Replace a lost or damaged head with the source's, if no shard here would be disowned by that."""
        ((key, target),) = self.destinations.items()
        wanted = {manifest.partition: manifest for manifest in source.manifests()}
        storage = target.storage.latest()
        base = Snapshot(storage, EMPTY, storage.read_versioned(paths.HEAD)[1], exists=False)
        present = {entry.path for entry in storage.entries(paths.DATA) if paths.place_of(entry.path)}
        if unknown := sorted(present - {shard.path for manifest in wanted.values() for shard in manifest.shards}):
            raise StoreError(
                f"{target.location} has lost its head and holds shards that {source.location} does not: "
                f"{listed(unknown, 3)}. Move those away, then sync again."
            )
        with self._staging(key) as staging:
            copied = self._copy_missing(source, wanted, staging, folder)
            target.write(Update(base, source.head, wanted), staging)
        return copied

    def _replicate(self, primary: Destination, key: str, partitions: list[str]) -> Result:
        def decide(_: Snapshot) -> Wanted:
            # The primary is read after the replica's head, so a commit that succeeds never carries an older decision.
            source = primary.current()
            wanted = {name: source.manifest(name) if name in source.head.partitions else None for name in partitions}
            self._copy_missing(source, wanted, staging, folder)
            return wanted

        with scratch(self.work) as folder, self._staging(key) as staging:
            while True:
                result = commit(self.destinations[key], staging, decide, allow_new_columns=True)
                head = primary.current().head
                if all(head.manifest_of(name) == (new and new.name) for name, new in result.wanted.items()):
                    return result

    def _copy_missing(self, source: Snapshot, wanted: Wanted, staging: Staging, folder: Path) -> list[Shard]:
        shards = [shard for manifest in filter(None, wanted.values()) for shard in manifest.shards]
        faults = staging.faults(shards)
        missing = [shard for shard in shards if shard.path in faults]
        if missing and staging not in self.stagings.values():
            staging.write_note(Note(f"copy-{unique_id()}", "plan", int(time.time())))  # so that `gc` leaves it alone
        copy_shards(missing, [source.storage], staging, folder, self.transfers, self.progress)
        return missing

    @contextmanager
    def _staging(self, key: str) -> Iterator[Staging]:
        """Give the run's staging, or else one for copies. A copy that was cut short finds its own again."""
        if key in self.stagings:
            yield self.stagings[key]
            return
        destination = self.destinations[key]
        staging = destination.staging(paths.run(paths.EVERY_PARTITION, short_hash(destination.location)))
        yield staging
        staging.discard()
