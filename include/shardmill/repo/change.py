"""What the callers of a transaction want, what is proposed to each destination, and what came of it."""

import shlex
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from types import MappingProxyType

from shardmill.metadata import paths
from shardmill.metadata.card import About
from shardmill.metadata.deletions import Deletion, Deletions
from shardmill.metadata.head import Lineage, PartitionState, Summary
from shardmill.metadata.input_lists import InputList
from shardmill.metadata.log_records import Commit, Transition
from shardmill.metadata.manifest import Manifest, Origin, Shard
from shardmill.metadata.records import Record
from shardmill.repo.snapshot import Snapshot, expired
from shardmill.runtime.threads import parallel_map
from shardmill.runtime.units import counted, list_some

Wanted = Mapping[str, Manifest | None]  # what some partitions are to hold; None drops one


class Change(ABC):
    """A change to some partitions. It is asked again after each lost race, so asking must have no effect."""

    operation: str  # as the log will call it
    adds_rows = True
    accepts = False  # it marks the states of its partitions as accepted
    is_request = False  # the user has asked for whatever rows it removes to go
    may_double = False  # or for inputs that a destination holds already to be added
    origin: Origin | None = None  # of new rows
    input_lists: Sequence[InputList] = ()  # new ones, which its manifests name
    allow_new_columns = True
    restored: str | None = None  # the earlier snapshot that its manifests come from
    about: About | None = None  # for the card
    deletions: Deletions = MappingProxyType({})  # the rules that it adds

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

    def propose(self, manifests: Wanted, lineages: Mapping[str, Lineage]) -> "Proposal":
        return Proposal(
            self.operation,
            manifests,
            lineages,
            self.allow_new_columns,
            requested=manifests.keys() if self.is_request else (),
            may_double=self.may_double,
            origin=self.origin,
            input_lists=self.input_lists,
            restored=self.restored,
            about=self.about,
            deletions=self.deletions,
        )


@dataclass(frozen=True)
class Proposal:
    """What a destination is to hold. Any of it may be so already; the files concerned are then checked and mended."""

    operation: str
    manifests: Mapping[str, Manifest | None] = field(default_factory=dict)  # by partition; None drops one
    lineages: Mapping[str, Lineage] = field(default_factory=dict)  # for the same partitions
    allow_new_columns: bool = True
    requested: Collection[str] = ()  # the partitions whose rows may go
    may_double: bool = False
    origin: Origin | None = None  # as in `Change`
    input_lists: Sequence[InputList] = ()  # any other that it names is at the destination, or at `source`
    tags: Mapping[str, str | None] = field(default_factory=dict)
    tagged: Sequence[Manifest] = ()  # those of a tagged snapshot that the head no longer has
    deletions: Mapping[str, Deletion | None] = field(default_factory=dict)  # None lifts one
    restored: str | None = None
    source: Snapshot | None = None  # what it was copied from
    creates: bool = False  # make a dataset even if it is empty
    about: About | None = None  # for the card

    def state_of(self, partition: str) -> PartitionState:
        manifest = self.manifests[partition]
        return PartitionState(
            summary=manifest and Summary.of(manifest), lineage=self.lineages.get(partition, Lineage())
        )

    def gather_input_lists(self, base: Snapshot) -> dict[str, InputList]:
        """Return, by path, the lists that a destination must have afterwards. One that was lost already stays lost."""
        manifests = filter(None, [*self.manifests.values(), *self.tagged])
        required = {(manifest.partition, name) for manifest in manifests for name in manifest.input_lists}
        claimed = {(partition, name) for partition, lineage in self.lineages.items() for name in lineage.claims}
        at_hand = {one.name: one for one in self.input_lists}

        def read(key: tuple[str, str]) -> InputList | None:
            partition, name = key
            found = at_hand.get(name) or (self.source and self.source.input_list(*key)) or base.input_list(*key)
            if found or key not in required or name in base.head.state_of(partition).input_lists:
                return found
            if self.source:
                raise self.source.lost_list_error(*key)
            raise expired(base.storage, self.restored or str(next(iter(self.tags.values()), None)))

        keys = sorted(required | claimed)
        return {paths.input_list(*key): one for key, one in zip(keys, parallel_map(read, keys), strict=True) if one}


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


class Replacement(Record):
    """Rows that one commit took out of a dataset."""

    location: str
    partitions: tuple[str, ...]
    old_rows: int
    new_rows: int
    snapshot: str  # the last that held them
    undo: str  # a command

    def __str__(self) -> str:
        old = counted(self.old_rows, "row")
        what = f"Replaced {old} with {self.new_rows:,}" if self.new_rows else f"Removed {old}"
        return f"{what} in partition {list_some(list(self.partitions))} at {self.location}. To undo: `{self.undo}`"


def replacements(results: Sequence[Result], spec_file: str | None = None) -> list[Replacement]:
    """Describe what these commits replaced. With a spec, one command undoes the first and all that did the same."""
    found = []
    undone_by_spec: set[tuple[str, str | None]] = set()
    for result in results:
        losses = {name: change for name, change in result.transitions.items() if _loses_rows(change)}
        lost_manifests = {(name, change.before.manifest) for name, change in losses.items()}
        if lost_manifests <= undone_by_spec:
            continue
        target = str(result.before.location)
        if spec_file and result is results[0]:
            target = spec_file
            undone_by_spec = lost_manifests
        found.append(_replacement(result, losses, target))
    return found


def _replacement(result: Result, losses: dict[str, Transition], target: str) -> Replacement:
    snapshot = result.before.head.snapshot
    # A restore is undone as a whole. What another commit has added beside the replacement may stay.
    partitions = result.transitions if result.proposal.restored else losses
    command = ["shardmill", "restore", target, "--snapshot", snapshot]
    command += [word for name in partitions for word in ("--partition", name)]
    return Replacement(
        location=str(result.before.location),
        partitions=tuple(losses),
        old_rows=sum(_rows_only_in(change.before, change.after) for change in losses.values()),
        new_rows=sum(_rows_only_in(change.after, change.before) for change in losses.values()),
        snapshot=snapshot,
        undo=shlex.join(command),
    )


def _loses_rows(change: Transition) -> bool:
    """The same rows in other bytes, or a split added beside the others, are no loss."""
    return _rows_only_in(change.before, change.after) > 0


def _rows_only_in(state: PartitionState, other: PartitionState) -> int:
    """Two splits with the same content differ only in the rows that were left out."""
    splits, theirs = (one.summary.splits if one.summary else {} for one in (state, other))
    shared = {name: theirs[name].rows for name, split in splits.items() if other.contents.get(name) == split.content}
    return sum(max(0, split.rows - shared.get(name, 0)) for name, split in splits.items())
