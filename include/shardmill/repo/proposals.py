"""What is proposed to one destination, and what came of it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from shardmill.metadata.about import About
from shardmill.metadata.head import Lineage, PartitionState, Summary
from shardmill.metadata.log_records import Commit, Transition
from shardmill.metadata.manifest import Manifest, Shard
from shardmill.repo.snapshot import Snapshot


@dataclass(frozen=True)
class Proposal:
    """What a destination is to hold. Any of it may be so already; the files concerned are then checked and mended."""

    operation: str
    manifests: Mapping[str, Manifest | None] = field(default_factory=dict)  # by partition; None drops one
    lineages: Mapping[str, Lineage] = field(default_factory=dict)  # for the same partitions
    allow_new_columns: bool = True
    tags: Mapping[str, str | None] = field(default_factory=dict)
    tagged: Sequence[Manifest] = ()  # those of a tagged snapshot that the head no longer has
    restored: str | None = None
    source: Snapshot | None = None  # what it was copied from
    creates: bool = False  # make a dataset even if it is empty
    about: About | None = None  # for the card

    def state_of(self, partition: str) -> PartitionState:
        manifest = self.manifests[partition]
        return PartitionState(summary=manifest and Summary.of(manifest), lineage=self.lineages[partition])


@dataclass(frozen=True)
class Result:
    """What was done at one destination."""

    proposal: Proposal
    before: Snapshot
    after: Snapshot  # as it was read back; another writer may have changed it since
    commit: Commit | None  # None if there was nothing to change
    warnings: tuple[str, ...] = ()

    @property
    def transitions(self) -> dict[str, Transition]:
        """The partitions whose manifests changed."""
        found = self.commit.partitions if self.commit else {}
        return {name: transition for name, transition in found.items() if transition.changes_manifest}

    @property
    def snapshot(self) -> str:
        """The snapshot that this led to."""
        return self.commit.snapshot if self.commit else self.before.head.snapshot


@dataclass(frozen=True)
class Committed:
    """What a transaction did: for each destination, the primary first, the result of each commit that it took."""

    results: Mapping[str, list[Result]]
    copied: list[Shard] = field(default_factory=list)

    @property
    def primary(self) -> Result:
        return self.all[0]

    @property
    def all(self) -> list[Result]:
        return [result for results in self.results.values() for result in results]

    @property
    def warnings(self) -> tuple[str, ...]:
        return tuple(warning for result in self.all for warning in result.warnings)
