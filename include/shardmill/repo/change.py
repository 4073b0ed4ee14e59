"""What the callers of a transaction want, and what came of it."""

import shlex
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from shardmill.metadata.head import Lineage, PartitionState
from shardmill.metadata.log_records import Commit, Transition
from shardmill.metadata.manifest import Manifest, Shard
from shardmill.metadata.records import Record
from shardmill.repo.lineage import succeeding
from shardmill.repo.proposal import Proposal, Requirement, Update, Wanted, partition_updates
from shardmill.repo.snapshot import Snapshot
from shardmill.runtime.units import counted, list_some


class Change(ABC):
    """A change to some partitions. It is asked again after each lost race, so asking must have no effect."""

    operation: str  # as the log will call it
    adds_rows = True
    updates: Sequence[Update] = ()  # besides those of its partitions
    requirements: Sequence[Requirement] = ()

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

    def lineage_of(
        self, partition: str, manifest: Manifest | None, own: PartitionState, overruled: Sequence[PartitionState]
    ) -> Lineage:
        """The new state succeeds the primary's own and those of replicas, so each replica can then be seen to lag."""
        replaced = [state for state in (own, *overruled) if not state.is_blank]
        if not replaced:
            return own.lineage if manifest is None else succeeding([], self.spec_of(partition))
        if all(state.manifest == (manifest and manifest.name) for state in replaced):  # here, or else at a replica
            return replaced[0].lineage
        claims = sorted(own.ledger_parts) if manifest is None else ()
        return succeeding(replaced, self.spec_of(partition)).model_copy(update={"claims": tuple(claims)})

    def done_to(self, partitions: str) -> str:
        """Say what it has done, for when a replica has not followed."""
        return f"partition {partitions} is published"

    def propose(self, wanted: Wanted, lineages: Mapping[str, Lineage] | None = None) -> Proposal:
        """Without `lineages`, the proposal is only for checking."""
        partitions = partition_updates(wanted, lineages or dict.fromkeys(wanted, Lineage()))
        return Proposal(self.operation, [*partitions, *self.updates], self.requirements)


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
