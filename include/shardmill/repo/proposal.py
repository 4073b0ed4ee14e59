"""What one commit is to do at one destination: a list of updates, and a list of what must hold for them."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self, TypeVar

from shardmill.metadata import paths
from shardmill.metadata.card import About
from shardmill.metadata.deletions import Deletion
from shardmill.metadata.head import Lineage, PartitionState, Summary
from shardmill.metadata.ledger import LedgerPart
from shardmill.metadata.manifest import Manifest
from shardmill.repo.snapshot import Snapshot, expired
from shardmill.runtime.caching import cached_property
from shardmill.runtime.threads import parallel_map

Wanted = Mapping[str, Manifest | None]  # what some partitions are to hold; None drops one


@dataclass(frozen=True)
class SetPartition:
    manifest: Manifest
    lineage: Lineage


@dataclass(frozen=True)
class DropPartition:
    partition: str
    lineage: Lineage


@dataclass(frozen=True)
class SetTag:
    name: str
    snapshot: str
    earlier: Sequence[Manifest] = ()  # those of that snapshot which the head no longer has


@dataclass(frozen=True)
class DeleteTag:
    name: str


@dataclass(frozen=True)
class AddRule:
    rule: Deletion


@dataclass(frozen=True)
class LiftRule:
    id: str


@dataclass(frozen=True)
class RenameInRules:
    """Has the destination's rules follow their columns."""

    rename: Mapping[str, str]


@dataclass(frozen=True)
class StoreLedgerPart:
    """Supplies a part that a manifest or a lineage names. Any other is at the destination, or at the source."""

    inputs: LedgerPart


@dataclass(frozen=True)
class DescribeOnCard:
    about: About


@dataclass(frozen=True)
class GoBackTo:
    """Says in the log that the partitions come from an earlier snapshot."""

    snapshot: str


@dataclass(frozen=True)
class CreateDataset:
    """Makes a dataset even if it is empty."""


Update = (
    SetPartition
    | DropPartition
    | SetTag
    | DeleteTag
    | AddRule
    | LiftRule
    | RenameInRules
    | StoreLedgerPart
    | DescribeOnCard
    | GoBackTo
    | CreateDataset
)
U = TypeVar("U", bound=Update)


def partition_updates(wanted: Wanted, lineages: Mapping[str, Lineage]) -> list[Update]:
    return [
        SetPartition(manifest, lineages[name]) if manifest else DropPartition(name, lineages[name])
        for name, manifest in wanted.items()
    ]


class Requirement(ABC):
    """Something that must hold of a proposal. It is checked at each destination, and again after each lost race."""

    @abstractmethod
    def check(self, base: Snapshot, proposal: "Proposal") -> None:
        """Refuse, with the way through, unless it holds on top of `base`."""


@dataclass(frozen=True)
class Proposal:
    """Any of its updates may be so already; the files concerned are then checked and mended."""

    operation: str  # as the log will call it
    updates: Sequence[Update] = ()
    requirements: Sequence[Requirement] = ()
    source: Snapshot | None = None  # what it was copied from

    def all_of(self, kind: type[U]) -> list[U]:
        return [update for update in self.updates if isinstance(update, kind)]

    def with_more(self, updates: Iterable[Update]) -> Self:
        return replace(self, updates=[*self.updates, *updates])

    @cached_property
    def _partitions(self) -> dict[str, tuple[Manifest | None, Lineage]]:
        found: dict[str, tuple[Manifest | None, Lineage]] = {}
        for update in self.updates:
            match update:
                case SetPartition(manifest, lineage):
                    found[manifest.partition] = manifest, lineage
                case DropPartition(partition, lineage):
                    found[partition] = None, lineage
        return found

    @cached_property
    def manifests(self) -> Wanted:
        return {name: manifest for name, (manifest, _) in self._partitions.items()}

    @property
    def tags(self) -> dict[str, str | None]:
        """None deletes one."""
        deleted = dict.fromkeys(update.name for update in self.all_of(DeleteTag))
        return deleted | {update.name: update.snapshot for update in self.all_of(SetTag)}

    @property
    def tagged(self) -> list[Manifest]:
        return [manifest for update in self.all_of(SetTag) for manifest in update.earlier]

    @property
    def added_rules(self) -> dict[str, Deletion]:
        return {update.rule.id: update.rule for update in self.all_of(AddRule)}

    @property
    def about(self) -> About | None:
        return next((update.about for update in self.all_of(DescribeOnCard)), None)

    @property
    def restored(self) -> str | None:
        return next((update.snapshot for update in self.all_of(GoBackTo)), None)

    @property
    def earlier_snapshot(self) -> str | None:
        """The snapshot whose files this needs, and which may have expired."""
        return self.restored or next((update.snapshot for update in self.all_of(SetTag)), None)

    def state_of(self, partition: str) -> PartitionState:
        manifest, lineage = self._partitions[partition]
        return PartitionState(summary=manifest and Summary.of(manifest), lineage=lineage)

    def gather_ledger_parts(self, base: Snapshot) -> dict[str, LedgerPart]:
        """Return, by path, the lists that a destination must have afterwards. One that was lost already stays lost."""
        manifests = filter(None, [*self.manifests.values(), *self.tagged])
        required = {(manifest.partition, name) for manifest in manifests for name in manifest.ledger_parts}
        claimed = {(partition, name) for partition, (_, lineage) in self._partitions.items() for name in lineage.claims}
        at_hand = {update.inputs.name: update.inputs for update in self.all_of(StoreLedgerPart)}

        def read(key: tuple[str, str]) -> LedgerPart | None:
            partition, name = key
            found = at_hand.get(name) or (self.source and self.source.ledger_part(*key)) or base.ledger_part(*key)
            if found or key not in required or name in base.head.state_of(partition).ledger_parts:
                return found
            if self.source:
                raise self.source.lost_part_error(*key)
            raise expired(base.storage, str(self.earlier_snapshot))

        keys = sorted(required | claimed)
        return {paths.ledger_part(*key): one for key, one in zip(keys, parallel_map(read, keys), strict=True) if one}
