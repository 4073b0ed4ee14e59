"""Which of two copies of a partition is the newer, told from their lineages and without clocks."""

from collections.abc import Iterable
from enum import Enum

from shardmill.metadata.head import Lineage, PartitionState
from shardmill.metadata.manifest import Manifest
from shardmill.repo.log import Log


class Order(Enum):
    """How one copy of a partition stands to another."""

    SAME = "same"
    BEHIND = "behind"
    AHEAD = "ahead"
    DIVERGED = "diverged"  # or of unknown order, as in format 1


def order_of(ours: Log, theirs: Log, partition: str) -> Order:
    our_state = ours.snapshot.head.state_of(partition)
    their_state = theirs.snapshot.head.state_of(partition)
    if our_state.manifest == their_state.manifest:
        return Order.SAME
    if descends_from(theirs, partition, our_state):
        return Order.BEHIND
    if descends_from(ours, partition, their_state):
        return Order.AHEAD
    return Order.DIVERGED


def descends_from(log: Log, partition: str, earlier: PartitionState) -> bool:
    """Whether a partition, as the log's head has it, came after `earlier` by a chain of replacements and drops."""
    state = log.snapshot.head.state_of(partition)
    if earlier.is_blank or state.is_blank:
        return not state.is_blank
    if state.lineage.counter <= earlier.lineage.counter:
        return False
    ancestors = set(state.lineage.predecessors)
    if earlier.id in ancestors:
        return True
    for step in log.steps(skip_damage=True):
        if partition not in step.partitions:
            continue
        before = step.partitions[partition].before
        if before.id in ancestors:
            ancestors |= set(before.lineage.predecessors)
        if earlier.id in ancestors or before.lineage.counter <= earlier.lineage.counter:
            break
    return earlier.id in ancestors


def succeeding(states: Iterable[PartitionState], spec: str | None) -> Lineage:
    """Return the lineage of a state that replaces these."""
    replaced = [state for state in states if not state.is_blank]
    return Lineage(
        counter=1 + max((state.lineage.counter for state in replaced), default=0),
        predecessors=tuple(sorted({state.id for state in replaced})),
        spec=spec,
    )


def lineage_of_copy(own: PartitionState, manifest: Manifest | None, source: Log, partition: str) -> Lineage:
    """Return the lineage for a partition that gets this manifest by copying, in whole or in part, from `source`."""
    theirs = source.snapshot.head.state_of(partition)
    name = manifest.name if manifest else None
    lags = descends_from(source, partition, own)
    if lags and name == theirs.manifest:
        return theirs.lineage
    if name == own.manifest:
        return own.lineage
    # The copy overrules a state that the source never had. So it is newer than both, unless it keeps something that
    # the source has replaced or lacks something that the source has.
    contents = manifest.contents if manifest else {}
    succeeds_source = not lags and theirs.contents.items() <= contents.items()
    return succeeding([own, theirs] if succeeds_source else [own], None)
