"""Removing partitions."""

from collections.abc import Sequence

from shardmill.errors import SpecError
from shardmill.metadata.records import Record
from shardmill.names import check_partition
from shardmill.repo.change import Change, Replacement, replacements
from shardmill.repo.proposal import Wanted
from shardmill.repo.snapshot import Snapshot
from shardmill.repo.transaction import Transaction
from shardmill.runtime.units import counted, list_some


class Dropped(Record):
    """What a drop did."""

    partition: str  # several are separated by commas
    rows: int
    replaced: tuple[Replacement, ...]

    def __str__(self) -> str:
        lines = [f"Dropped partition {self.partition}, {counted(self.rows, 'row')}."]
        return "\n".join(lines + [f"To undo: `{replacement.undo}`" for replacement in self.replaced])


class Drop(Change):
    operation = "drop"
    adds_rows = False

    def __init__(self, partitions: Sequence[str], spec: str | None) -> None:
        self._partitions = partitions
        self._spec = spec

    def at_primary(self, primary: Snapshot) -> Wanted:
        return dict.fromkeys(self._partitions)

    def spec_of(self, partition: str) -> str | None:
        return self._spec

    def done_to(self, partitions: str) -> str:
        return f"partition {partitions} is dropped"


def drop(transaction: Transaction, partitions: Sequence[str], spec: str | None, spec_file: str | None) -> Dropped:
    """Remove partitions from every destination that has them, in one commit. Their files stay until `gc`."""
    primary = transaction.primary.audited_snapshot()
    if not partitions:
        raise SpecError("name at least one partition to drop.")
    for name in map(check_partition, partitions):
        used = (destination for destination in transaction.destinations.values() if not destination.is_unused())
        if all(destination.current_snapshot().head.state_of(name).is_blank for destination in used):
            raise _no_partition(primary, name)
    committed = transaction.commit(Drop(partitions, spec))  # also finishes a drop that was cut short
    rows = {name: one.before.rows for result in reversed(committed.all) for name, one in result.transitions.items()}
    if not rows:
        raise _no_partition(committed.primary.before, partitions[0])
    replaced = tuple(replacements(committed.all, spec_file))
    return Dropped(partition=", ".join(sorted(rows)), rows=sum(rows.values()), replaced=replaced)


def _no_partition(primary: Snapshot, name: str) -> SpecError:
    known = list_some(list(primary.head.partitions)) or "none"
    return SpecError(f"{primary.location} has no partition {name}. It has {known}.")
