"""Telling the user which rows a commit has replaced or removed, and how to get them back."""

import shlex
from collections.abc import Sequence

from shardmill.metadata.head import PartitionState
from shardmill.metadata.log_records import Transition
from shardmill.metadata.records import Record
from shardmill.repo.proposals import Result
from shardmill.runtime.units import counted, listed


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
        return f"{what} in partition {listed(list(self.partitions))} at {self.location}. To undo: `{self.undo}`"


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
    splits = state.summary.splits if state.summary else {}
    return sum(split.rows for name, split in splits.items() if other.contents.get(name) != split.content)
