"""Which copy of a partition is the newer, told without clocks, and advice that never loses the newest."""

import shlex
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum

from shardmill.errors import DamagedError, ExpiredError
from shardmill.locations import Location
from shardmill.metadata.column_history import ColumnHistory
from shardmill.metadata.deletions import KEY_VARIABLE
from shardmill.metadata.head import Lineage, PartitionState
from shardmill.metadata.manifest import Manifest
from shardmill.repo.ledgers import Ledgers, partitions_sharing
from shardmill.repo.log import Log
from shardmill.repo.snapshot import Snapshot
from shardmill.runtime.units import counted, list_some

_ORDER = {"counter", "predecessors"}


class Precedence(Enum):
    """How one copy of a partition stands to another."""

    SAME = "same"
    BEHIND = "behind"
    AHEAD = "ahead"
    DIVERGED = "diverged"  # or of unknown order, as in format 1


def precedence_of(ours: Log, theirs: Log, partition: str) -> Precedence:
    our_state = ours.snapshot.head.state_of(partition)
    their_state = theirs.snapshot.head.state_of(partition)
    if our_state.manifest == their_state.manifest:
        return Precedence.SAME
    if descends_from(theirs, partition, our_state):
        return Precedence.BEHIND
    if descends_from(ours, partition, their_state):
        return Precedence.AHEAD
    return Precedence.DIVERGED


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
        seed=next((state.lineage.seed for state in replaced if state.lineage.seed), None),
        columns=replaced[0].lineage.columns if replaced else ColumnHistory(),
    )


def with_same_rows(own: PartitionState, overruled: Iterable[PartitionState] = ()) -> Lineage:
    """Return the lineage of a state that has been rewritten or accepted, but not made anew. It keeps all its marks."""
    return own.lineage.model_copy(update=succeeding([own, *overruled], None).model_dump(include=_ORDER))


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


@dataclass(frozen=True)
class Difference:
    location: Location  # the destination that needs attention
    text: str  # a clause about "it", with the command that helps


def compare(primary: Snapshot, replica: Snapshot) -> list[Difference]:
    """Each difference can be mended as it says, in any order."""
    primary_log, replica_log = Log(primary), Log(replica)
    names = sorted({*primary.head.partitions, *replica.head.partitions})
    twins = _twins(primary, replica)
    names = [name for name in names if name not in twins]
    orders = {name: precedence_of(replica_log, primary_log, name) for name in names}
    replica_lags, primary_lags, diverged = (
        [name for name in names if orders[name] is order]
        for order in (Precedence.BEHIND, Precedence.AHEAD, Precedence.DIVERGED)
    )
    # A drop at a replica alone is more likely a slip than a decision, and the primary has the last copy of those rows.
    slips = [
        name
        for name in primary_lags
        if name not in replica.head.partitions and replica.head.state_of(name).lineage.spec is None
    ]
    primary_lags = [name for name in primary_lags if name not in slips]

    found = _advice_for_lag(replica, primary, replica_lags) + _advice_for_lag(primary, replica, primary_lags)
    if slips:
        text = (
            f"it differs from {primary.location} in partition {list_some(slips)}, which was dropped here alone; "
            f"{_sync(primary, replica, slips)} brings that back. If the drop was meant, make it at both"
        )
        found.append(Difference(replica.location, text))
    if diverged:
        text = (
            f"it differs from {primary.location} in partition {list_some(diverged)}, and neither copy is known to be "
            "the newer. Look at both, then sync from the one to keep, naming the partition with --partition"
        )
        found.append(Difference(replica.location, text))
    if twins:
        text = (
            f"it holds rows of {primary.location} under other names (partition {list_some(twins)}), so a sync of those "
            "would double them. To make the two alike, drop them from one and then sync"
        )
        found.append(Difference(replica.location, text))
    is_plain_copy = not (primary_lags or slips or diverged or twins)
    return found + _lacking_rules(replica, primary, is_plain_copy) + _lacking_rules(primary, replica, False)


def _lacking_rules(ours: Snapshot, theirs: Snapshot, is_plain_copy: bool) -> list[Difference]:
    """A sync gives the rules only to a copy that has no rows of its own."""
    rules = sorted(theirs.head.deletions.keys() - ours.head.deletions.keys())
    if not rules or not ours.exists:
        return []
    sync = shlex.join(["shardmill", "sync", str(theirs.location), str(ours.location)])
    advice = f"`{sync}` brings it level" if is_plain_copy else "run that `delete` here too, or lift the rule there"
    if not all(theirs.head.deletions[name].is_keyed for name in rules) and ours.storage.is_public():
        advice = f"it is public, so set {KEY_VARIABLE} and run that `delete` again, on both"
    text = f"it lacks the rule {list_some(rules)}, by which {theirs.location} keeps deleted rows out; {advice}"
    return [Difference(ours.location, text)]


def _twins(first: Snapshot, second: Snapshot) -> list[str]:
    """Return each partition that only one of two has, with those in which the other holds some of the same inputs."""
    index = Ledgers()
    names: set[str] = set()
    for ours, theirs in ((first, second), (second, first)):
        only_ours = sorted(ours.head.partitions.keys() - theirs.head.partitions.keys())
        others = [
            name for name in theirs.head.partitions if theirs.head.contents_of(name) != ours.head.contents_of(name)
        ]
        with suppress(DamagedError, ExpiredError):  # the audit of that destination says so
            if only_ours and others:
                names.update(*partitions_sharing(index.find(ours, only_ours), index.find(theirs, others)))
    return sorted(names)


def _advice_for_lag(behind: Snapshot, ahead: Snapshot, partitions: Sequence[str]) -> list[Difference]:
    published = [name for name in partitions if name in ahead.head.partitions]
    lacking = [name for name in published if name not in behind.head.partitions]
    outdated = [name for name in published if name in behind.head.partitions]
    clauses = [f"lacks {counted(len(lacking), 'partition')} ({list_some(lacking)})"] if lacking else []
    clauses += [f"has older rows in partition {list_some(outdated)}"] if outdated else []
    texts = [f"it {' and '.join(clauses)}; {_sync(ahead, behind, published)} brings it level"] if clauses else []
    for name in partitions:
        if name not in ahead.head.partitions:
            drop = shlex.join(["shardmill", "drop", str(behind.location), "--partition", name])
            texts.append(f"it still has partition {name}, which was dropped there; `{drop}` brings it level")
    return [Difference(behind.location, f"it is behind {ahead.location}: {text}") for text in texts]


def _sync(source: Snapshot, target: Snapshot, partitions: Sequence[str]) -> str:
    """Return a command that copies these partitions. It names them if others differ too, or if it must undo a drop."""
    words = ["shardmill", "sync", str(source.location), str(target.location)]
    differing = {
        name for name in source.head.partitions if source.head.manifest_of(name) != target.head.manifest_of(name)
    }
    was_dropped = any(name in target.head.lineages and name not in target.head.partitions for name in partitions)
    if differing - set(partitions) or was_dropped:
        words += [word for name in partitions for word in ("--partition", name)]
    return f"`{shlex.join(words)}`"
