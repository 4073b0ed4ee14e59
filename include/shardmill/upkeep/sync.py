"""Mending a destination from another, and dropping a partition."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from shardmill.errors import DamagedError, SpecError
from shardmill.metadata.manifest import Manifest, Shard
from shardmill.metadata.records import Record
from shardmill.progress import Listener, log_progress
from shardmill.repo.destination import Destination, Wanted
from shardmill.repo.snapshot import Snapshot
from shardmill.repo.transaction import Change, Transaction
from shardmill.scratch import scratch
from shardmill.units import listed

_SHARDS_A_COMMIT = 2000


class Synced(Record):
    snapshot: str
    copied_shards: int
    copied_bytes: int
    only_at_target: tuple[str, ...]  # partitions, which `sync` never removes


def sync(source: Destination, target: Destination, transfers: int = 8, progress: Listener = log_progress) -> Synced:
    """Give `target` every partition of `source`, copying only what is missing, different or damaged."""
    snapshot = source.published()
    manifests = snapshot.manifests()
    transaction = Transaction({"target": target}, transfers=transfers, progress=progress)
    copied: list[Shard] = []
    with scratch() as folder:
        try:
            target.claim()
        except DamagedError:
            copied += transaction.replace_head(snapshot, folder)
        copied += mirror(transaction, snapshot, manifests, folder)
    head = target.published().head
    return Synced(
        snapshot=head.snapshot,
        copied_shards=len(copied),
        copied_bytes=sum(shard.size for shard in copied),
        only_at_target=tuple(sorted(head.partitions.keys() - snapshot.head.partitions.keys())),
    )


def mirror(transaction: Transaction, source: Snapshot, manifests: Sequence[Manifest], folder: Path) -> list[Shard]:
    return [shard for batch in _batches(manifests) for shard in transaction.copy(source, batch, folder)]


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


class Drop(Change):
    def __init__(self, partitions: Sequence[str]) -> None:
        self._partitions = partitions

    def at_primary(self, primary: Snapshot) -> Wanted:
        return dict.fromkeys(self._partitions)


def drop(destinations: Sequence[Destination], partition: str) -> int:
    """Remove a partition from each destination and return how many rows it had. Its files stay until `gc`."""
    found = [destination.published().head.partitions for destination in destinations]
    Transaction({str(destination.location): destination for destination in destinations}).commit(Drop([partition]))
    rows = [known[partition].totals.rows for known in found if partition in known]
    if not rows:
        raise SpecError(
            f"{destinations[0].location} has no partition {partition}. It has {listed(list(found[0])) or 'none'}."
        )
    return rows[0]
