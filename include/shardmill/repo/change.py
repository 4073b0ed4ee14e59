"""What the callers of a transaction say that they want."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping

from shardmill.metadata.about import About
from shardmill.metadata.manifest import Manifest
from shardmill.repo.snapshot import Snapshot

Wanted = Mapping[str, Manifest | None]  # what some partitions are to hold; None drops one


class Change(ABC):
    """A change to some partitions. It is asked again after each lost race, so asking must have no effect."""

    operation: str  # as the log will call it
    allow_new_columns = True
    restored: str | None = None  # the earlier snapshot that its manifests come from
    about: About | None = None  # for the card

    @abstractmethod
    def at_primary(self, primary: Snapshot) -> Wanted:
        """Return what the partitions concerned are to hold, given what the primary holds now, or refuse."""

    def at_replica(self, replica: Snapshot, primary: Snapshot, wanted: Wanted, lagging: Collection[str]) -> Wanted:
        """Return what a replica is to hold where the primary holds `wanted`, or refuse. What is left out stays.

        In the `lagging` partitions the replica has nothing of its own: only what the primary has or once had.
        """
        return wanted

    def spec_of(self, partition: str) -> str | None:
        """Return the name of the spec that is to count as having written a partition."""
        return None
