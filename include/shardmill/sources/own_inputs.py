"""Input files that are the shards of a shardmill dataset, whose head knows more of them than they say themselves."""

from collections.abc import Sequence

from shardmill.errors import DataError
from shardmill.inputs import layout
from shardmill.inputs.discovery import Input
from shardmill.locations import Connect, Location
from shardmill.metadata import paths
from shardmill.metadata.manifest import Loss
from shardmill.repo import open_destination
from shardmill.repo.snapshot import Snapshot
from shardmill.runtime.units import listed
from shardmill.spec import DestinationSettings


def inherited_losses(files: Sequence[Input], connect: Connect, connection: str | None) -> dict[str, Loss]:
    """Return what rounding has already cost each column. Refuse shards that their dataset does not hold just so."""
    by_dataset: dict[str, set[str]] = {}
    for file in files:
        if layout.is_own_shard(file.name) and file.name.split("/")[-4] == paths.DATA:
            root = file.name.rsplit("/", 4)[0]
            by_dataset.setdefault(root, set()).add(file.name.removeprefix(f"{root}/"))
    losses: dict[str, Loss] = {}
    for root, shards in by_dataset.items():
        if not Location.parse(root).can_hold_dataset:
            continue
        snapshot = open_destination(DestinationSettings(url=root, connection=connection), connect).readable()
        if not snapshot.exists:
            continue
        partitions = set(map(paths.partition_of_shard, shards)) & snapshot.head.partitions.keys()
        _check_published(snapshot, shards, sorted(partitions))
        for partition in partitions:
            losses |= {
                name: loss | losses.get(name) for name, loss in snapshot.head.partitions[partition].losses.items()
            }
    return losses


def _check_published(snapshot: Snapshot, shards: set[str], partitions: Sequence[str]) -> None:
    published = {shard.path for manifest in snapshot.manifests(partitions) for shard in manifest.shards}
    if others := sorted(shards - published):
        raise DataError(
            f"{snapshot.location} has files that are no part of its current snapshot ({listed(others, 3)}), as after a "
            "publish that was cut short. `shardmill verify` there says what to do."
        )
