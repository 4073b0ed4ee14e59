"""Copying published shards and partitions from one store to another, without re-encoding."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from time import time
from uuid import uuid4

from shardmill.errors import DamagedError, NotFoundError
from shardmill.metadata import paths
from shardmill.metadata.manifest import Manifest, Shard
from shardmill.metadata.paths import Note
from shardmill.names import short_hash
from shardmill.stores.base import Staging, Store
from shardmill.stores.commits import commit
from shardmill.stores.snapshots import Snapshot, download, read_snapshot
from shardmill.threads import each, ordered_map
from shardmill.units import human_size

log = logging.getLogger(__name__)

EVERY_PARTITION = "_"  # names the run of a copy, which may hold shards of any partition
_SHARDS_A_COMMIT = 2000


def copy_shards(
    sources: Sequence[Store], target: Staging, shards: Sequence[Shard], folder: Path, transfers: int
) -> list[Shard]:
    """Stage those of `shards` that `target` lacks or holds damaged, each from the first source that has it."""
    faults = target.faults(shards)
    missing = [shard for shard in shards if shard.path in faults]

    def copy(shard: Shard) -> int:
        file = folder / f"{short_hash(shard.path)}.part"
        for source in sources:
            try:
                download(source, shard, file)
                break
            except NotFoundError:
                if source is sources[-1]:
                    raise
        target.put(shard, file)
        file.unlink()
        return shard.size

    done, total = 0, human_size(sum(shard.size for shard in missing))
    for size in ordered_map(copy, missing, transfers, ahead=8 * transfers):
        done += size
        log.info("Copied %s of %s to %s.", human_size(done), total, target.store.location)
    if missing:
        target.flush()
    return missing


def copy_staging(source: Store, target: Store) -> Staging:
    """Staging for a copy, dated so that `gc` leaves it alone. A copy that was cut short finds its own again."""
    staging = target.staging(paths.run(EVERY_PARTITION, short_hash(source.location)))
    staging.write(Note(f"copy-{uuid4().hex[:12]}", "plan", int(time())), b"{}")
    return staging


def mirror(source: Store, target: Store, manifests: Sequence[Manifest], folder: Path, transfers: int) -> list[Shard]:
    """Make `target` hold these partitions of `source`, whole. Returns the shards that had to be copied."""
    staging, before = copy_staging(source, target), read_snapshot(target)
    faults = staging.faults([shard for manifest in manifests for shard in manifest.shards])
    listed = {entry.path for entry in before.store.entries(paths.DATA)}
    recorded = each(lambda manifest: _is_recorded(before, manifest), manifests)
    behind = [
        manifest
        for manifest, there in zip(manifests, recorded, strict=True)
        if not there or any(shard.path in faults or shard.path not in listed for shard in manifest.shards)
    ]
    copied: list[Shard] = []
    for batch in _batches(behind):
        shards = [shard for manifest in batch.values() for shard in manifest.shards]
        copied += copy_shards([source], staging, shards, folder, transfers)
        commit(target, staging, lambda _, batch=batch: batch)  # type: ignore[misc]
    staging.discard()
    return copied


def _is_recorded(snapshot: Snapshot, manifest: Manifest) -> bool:
    summary = snapshot.head.partitions.get(manifest.partition)
    with suppress(DamagedError):
        return bool(summary and summary.manifest == manifest.name and snapshot.manifest(manifest.partition))
    return False


def _batches(manifests: Sequence[Manifest]) -> Iterator[dict[str, Manifest]]:
    """At least one batch, since even an empty commit mends the card."""
    batch: dict[str, Manifest] = {}
    shards = 0
    for manifest in manifests:
        if batch and shards + len(manifest.shards) > _SHARDS_A_COMMIT:
            yield batch
            batch, shards = {}, 0
        batch[manifest.partition] = manifest
        shards += len(manifest.shards)
    yield batch
