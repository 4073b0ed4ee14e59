"""Saying that what `status` has found is as it should be, or that a partition will never come."""

from collections.abc import Collection, Mapping, Sequence

from shardmill.errors import TransientError
from shardmill.metadata.head import Head, Lineage, PartitionState
from shardmill.metadata.manifest import Manifest
from shardmill.repo.change import Change
from shardmill.repo.lineage import with_same_rows
from shardmill.repo.proposal import Wanted
from shardmill.repo.snapshot import Snapshot
from shardmill.runtime.units import list_some


class Accept(Change):
    """Marks partitions at every destination. One that is not there is accepted as absent."""

    operation = "accept"
    adds_rows = False

    def __init__(self, covered: Mapping[str, Collection[str]], assessed: Head) -> None:
        """`covered` has, by partition, the names of what was found in the `assessed` head."""
        self._covered = covered
        self._assessed = assessed

    def at_primary(self, primary: Snapshot) -> Wanted:
        head = primary.head
        if changed := [name for name in self._covered if head.manifest_of(name) != self._assessed.manifest_of(name)]:
            raise TransientError(
                f"partition {list_some(changed)} has just changed, so nothing was accepted. Look at `status` again."
            )
        present = primary.manifests(name for name in self._covered if name in head.partitions)
        return dict.fromkeys(self._covered) | {manifest.partition: manifest for manifest in present}

    def at_replica(self, replica: Snapshot, primary: Snapshot, wanted: Wanted, lagging: Collection[str]) -> Wanted:
        """A replica that has other rows keeps them."""
        return {
            name: manifest
            for name, manifest in wanted.items()
            if replica.exists and replica.head.manifest_of(name) == primary.head.manifest_of(name)
        }

    def lineage_of(
        self, partition: str, manifest: Manifest | None, own: PartitionState, overruled: Sequence[PartitionState]
    ) -> Lineage:
        """An accepted state succeeds the same rows unaccepted, so that replicas follow. New rows succeed it in turn."""
        marks = {
            "is_accepted": own.lineage.is_accepted or manifest is None,
            "accepts": tuple(sorted({*own.lineage.accepts, *self._covered[partition]})),
        }
        if own.lineage == own.lineage.model_copy(update=marks):
            return own.lineage
        return with_same_rows(own, overruled).model_copy(update=marks)

    def done_to(self, partitions: str) -> str:
        return f"partition {partitions} is accepted"
