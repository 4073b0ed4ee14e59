"""Mending a destination from another, and dropping a partition."""

from collections.abc import Sequence

from shardmill.errors import DamagedError, SpecError, StoreError
from shardmill.metadata import paths
from shardmill.metadata.manifest import Manifest, Shard
from shardmill.metadata.records import Record
from shardmill.scratch import scratch
from shardmill.stores.base import Commit, Store
from shardmill.stores.commits import claim, commit
from shardmill.stores.mirror import copy_shards, copy_staging, mirror
from shardmill.stores.snapshots import Snapshot, published_snapshot
from shardmill.units import listed


class Synced(Record):
    snapshot: str
    copied_shards: int
    copied_bytes: int
    only_at_target: tuple[str, ...]  # partitions, which `sync` never removes


def sync(source: Store, target: Store, transfers: int = 8) -> Synced:
    """Give `target` every partition of `source`, copying only what is missing, different or damaged."""
    snapshot = published_snapshot(source)
    manifests = snapshot.manifests()
    copied: list[Shard] = []
    try:
        claim(target)
    except DamagedError:
        copied += _restore_head(snapshot, manifests, target, transfers)
    with scratch() as folder:
        copied += mirror(snapshot.store, target, manifests, folder, transfers)
    head = published_snapshot(target).head
    return Synced(
        snapshot=head.snapshot,
        copied_shards=len(copied),
        copied_bytes=sum(shard.size for shard in copied),
        only_at_target=tuple(sorted(head.partitions.keys() - snapshot.head.partitions.keys())),
    )


def _restore_head(source: Snapshot, manifests: list[Manifest], target: Store, transfers: int) -> list[Shard]:
    """Replace a lost or damaged head with the source's, if no shard at the target would be disowned by that."""
    shards, version = (
        [shard for manifest in manifests for shard in manifest.shards],
        target.read_versioned(paths.HEAD)[1],
    )
    present = {entry.path for entry in target.entries(paths.DATA) if paths.place_of(entry.path)}
    if unknown := sorted(present - {shard.path for shard in shards}):
        raise StoreError(
            f"{target.location} has lost its head and holds shards that {source.store.location} does not: "
            f"{listed(unknown, 3)}. Move those away, then sync again."
        )
    staging = copy_staging(source.store, target)
    with scratch() as folder:
        copied = copy_shards([source.store], staging, shards, folder, transfers)
    target.commit(Commit(None, version, source.head, {manifest.partition: manifest for manifest in manifests}), staging)
    return copied


def drop(stores: Sequence[Store], partition: str) -> int:
    """Remove a partition from each store and return how many rows it had. Its files stay until `gc`."""
    found = [published_snapshot(store).head.partitions for store in stores]
    for store, known in zip(stores, found, strict=True):
        if partition in known:
            commit(store, None, lambda base: {partition: None} if partition in base.head.partitions else {})
        else:
            store.settle()  # an earlier drop may have been cut short
    rows = [known[partition].totals.rows for known in found if partition in known]
    if not rows:
        raise SpecError(
            f"{stores[0].location} has no partition {partition}. It has {listed(list(found[0])) or 'none'}."
        )
    return rows[0]
