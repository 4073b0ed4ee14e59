"""Saying that a partition is as it should be, or will never come."""

from collections.abc import Callable, Collection, Sequence

from shardmill.errors import SpecError
from shardmill.metadata.head import Lineage, PartitionState
from shardmill.metadata.manifest import Manifest
from shardmill.metadata.records import Record
from shardmill.names import check_partition, unknown_name
from shardmill.repo.change import Change
from shardmill.repo.lineage import with_same_rows
from shardmill.repo.proposal import Wanted
from shardmill.repo.snapshot import Snapshot
from shardmill.repo.transaction import Transaction
from shardmill.runtime.units import counted
from shardmill.spec.periods import period_of


class Accepted(Record):
    """What `accept` did."""

    partition: str
    rows: int | None  # None for one that is not there

    def __str__(self) -> str:
        if self.rows is None:
            return f"Accepted that there is no partition {self.partition}. A run can still publish it."
        return f"Accepted partition {self.partition} as it is, with {counted(self.rows, 'row')}."


class Accept(Change):
    operation = "accept"
    adds_rows = False

    def __init__(self, partition: str, discrepancies: Collection[str]) -> None:
        self._partition = partition
        self._discrepancies = discrepancies

    def at_primary(self, primary: Snapshot) -> Wanted:
        return {
            self._partition: primary.manifest(self._partition) if self._partition in primary.head.partitions else None
        }

    def at_replica(self, replica: Snapshot, primary: Snapshot, wanted: Wanted, lagging: Collection[str]) -> Wanted:
        """A replica that has other rows keeps them."""
        is_alike = replica.head.manifest_of(self._partition) == primary.head.manifest_of(self._partition)
        return wanted if is_alike and replica.exists else {}

    def lineage_of(
        self, partition: str, manifest: Manifest | None, own: PartitionState, overruled: Sequence[PartitionState]
    ) -> Lineage:
        """An accepted state succeeds the same rows unaccepted, so that replicas follow. New rows succeed it in turn."""
        accepts = tuple(sorted({*own.lineage.accepts, *self._discrepancies}))
        if own.lineage.is_accepted and accepts == own.lineage.accepts:
            return own.lineage
        return with_same_rows(own, overruled).model_copy(update={"is_accepted": True, "accepts": accepts})

    def done_to(self, partitions: str) -> str:
        return f"partition {partitions} is accepted"


def accept(
    transaction: Transaction,
    partition: str,
    may_be_absent: Callable[[], Collection[str]],
    discrepancies: Callable[[Snapshot], Collection[str]],
) -> Accepted:
    """Mark a partition at every destination. One that is not there must be a period, or be among `may_be_absent`."""
    snapshot = transaction.primary.audited_snapshot()
    head = snapshot.head
    if (
        check_partition(partition) not in head.partitions
        and not period_of(partition)
        and partition not in may_be_absent()
    ):
        raise SpecError(
            f"{transaction.primary.location}: partition {unknown_name(partition, head.partitions)}",
            "One that will never come is named as its run would name it, such as 2026-01-05.",
        )
    state = transaction.commit(
        Accept(partition, discrepancies(snapshot) if partition in head.partitions else ())
    ).primary.proposal.state_of(partition)
    return Accepted(partition=partition, rows=state.rows if state.summary else None)
