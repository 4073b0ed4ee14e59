"""Removing a partition."""

from shardmill.errors import SpecError
from shardmill.metadata.records import Record
from shardmill.names import check_partition
from shardmill.repo.change import Change, Replacement, Wanted, replacements
from shardmill.repo.snapshot import Snapshot
from shardmill.repo.transaction import Transaction
from shardmill.runtime.units import counted, list_some


class Dropped(Record):
    """What a drop did."""

    partition: str
    rows: int
    replaced: tuple[Replacement, ...]

    def __str__(self) -> str:
        lines = [f"Dropped partition {self.partition}, {counted(self.rows, 'row')}."]
        return "\n".join(lines + [f"To undo: `{replacement.undo}`" for replacement in self.replaced])


class Drop(Change):
    operation = "drop"

    def __init__(self, partition: str, spec: str | None) -> None:
        self._partition = partition
        self._spec = spec

    def at_primary(self, primary: Snapshot) -> Wanted:
        return {self._partition: None}

    def spec_of(self, partition: str) -> str | None:
        return self._spec


def drop(transaction: Transaction, partition: str, spec: str | None, spec_file: str | None) -> Dropped:
    """Remove a partition from every destination that has it. Its files stay until `gc`."""
    transaction.primary.audited_snapshot()
    committed = transaction.commit(Drop(check_partition(partition), spec))  # also finishes a drop that was cut short
    dropped = [result.transitions[partition].before for result in committed.all if partition in result.transitions]
    if not dropped:
        primary = committed.primary.before
        known = list_some(list(primary.head.partitions)) or "none"
        raise SpecError(f"{primary.location} has no partition {partition}. It has {known}.")
    return Dropped(partition=partition, rows=dropped[0].rows, replaced=tuple(replacements(committed.all, spec_file)))
