"""One commit at one destination: read, decide, check, swap, and read back."""

from collections.abc import Callable
from dataclasses import dataclass

from shardmill.errors import CheckError, ConflictError
from shardmill.metadata import paths
from shardmill.metadata.manifest import Manifest
from shardmill.repo import shards as stored_shards
from shardmill.repo.destination import Destination, Update, Wanted
from shardmill.repo.guards import check_fits, shard_faults
from shardmill.repo.snapshot import Snapshot
from shardmill.repo.staging import Staging
from shardmill.storage.retries import retried
from shardmill.units import listed


@dataclass(frozen=True)
class Result:
    """What a transaction did at one destination."""

    before: Snapshot
    after: Snapshot
    wanted: Wanted
    changed: bool


def commit(
    destination: Destination, staging: Staging, decide: Callable[[Snapshot], Wanted], allow_new_columns: bool
) -> Result:
    """Apply what `decide` wants on top of the current snapshot.

    After a lost race or an unknown outcome everything is read and decided again, so a commit that landed unseen is
    found in the head and not made twice.
    """
    tried: list[Update] = []

    def attempt() -> Update:
        base = destination.current()
        wanted = decide(base)
        check_fits(base, wanted, allow_new_columns)
        shards = [shard for manifest in filter(None, wanted.values()) for shard in manifest.shards]
        if faults := staging.faults(shards):
            if destination.current().version != base.version:
                raise ConflictError(f"{destination.location}: another writer committed first.")
            raise shard_faults(destination.location, faults)
        tried.append(Update(base, base.head.changed(wanted), wanted))
        destination.write(tried[-1], staging)
        return tried[-1]

    update = retried(attempt, conflicts=True)
    destination.settle()
    after = destination.current()
    for manifest in filter(None, update.wanted.values()):
        _read_back(destination, after, manifest)
    changed = any(one.base.head.snapshot != one.head.snapshot for one in tried)
    return Result(tried[0].base, after, update.wanted, changed)


def _read_back(destination: Destination, snapshot: Snapshot, manifest: Manifest) -> None:
    storage = snapshot.storage
    for _ in range(3):
        listing = stored_shards.list_folders(storage, (paths.folder_of(shard.path) for shard in manifest.shards))
        faults = [
            f"{shard.path} ({fault})"
            for shard in manifest.shards
            if (fault := stored_shards.fault(storage, listing.get(shard.path), shard))
        ]
        if not faults or destination.current().head.manifest_of(manifest.partition) != manifest.name:
            return
        destination.settle()  # a slower writer, acting on an older head, may have moved them aside
    raise CheckError(f"{storage.location}: after publishing, {listed(faults, 3)}. Run again to send what is missing.")
