"""Which findings an `accept` covers."""

from collections import defaultdict
from collections.abc import Sequence

from shardmill.errors import SpecError
from shardmill.insight.findings import Finding
from shardmill.insight.status import Status
from shardmill.metadata.head import Head
from shardmill.metadata.records import Record
from shardmill.names import natural_order, unknown_name
from shardmill.repo.transaction import Transaction
from shardmill.runtime.units import counted
from shardmill.spec.periods import partitions_between, period_of
from shardmill.upkeep.accept import Accept


class Accepted(Record):
    """What `accept` did."""

    partition: str  # the first
    partitions: tuple[str, ...]
    rows: int | None  # of them all; None if none is there
    findings: tuple[str, ...]  # what was said of them

    def __str__(self) -> str:
        first, last, count = self.partition, self.partitions[-1], len(self.partitions)
        which = f"partition {first}" if count == 1 else f"{count:,} partitions from {first} to {last}"
        if self.rows is None:
            absent = f"there is no {which}" if count == 1 else f"{which} are absent"
            return f"Accepted that {absent}. A run can still publish {'it' if count == 1 else 'them'}."
        if not self.findings:
            return f"There is nothing to accept in {which}."
        return "\n".join(
            [
                f"Accepted {which}, with {counted(self.rows, 'row')}. That covers:",
                *(f"- {one}" for one in self.findings),
            ]
        )


def accept(transaction: Transaction, status: Status, head: Head, first: str | None, last: str | None) -> Accepted:
    """Accept what the status of this head says of the partitions from one name to another."""
    findings = [one for one in (*status.attention, *status.notes) if one.covers]
    known = {*head.partitions, *(name for one in findings for name in one.covers)}
    if first == last and first:  # a single period may be accepted as absent before anything misses it
        names = [first] if first in known or period_of(first) else []
    else:
        names = sorted(partitions_between(known, first, last), key=natural_order)
    if not names:
        found = f"partition {unknown_name(first, known)}" if first and first == last else "that range has no partition."
        raise SpecError(
            f"{transaction.primary.location}: {found}",
            "One that will never come is named as its run would name it, such as 2026-01-05.",
        )
    chosen = _chosen([one for one in findings if one.covers.keys() & names], first, last)
    covered: dict[str, list[str]] = defaultdict(
        list, {} if chosen else {n: [] for n in names if n not in head.partitions}
    )
    for finding in chosen:
        for name in finding.covers.keys() & names:
            covered[name] += finding.covers[name]
    if covered:
        transaction.commit(Accept(covered, head))
    names = [name for name in names if name in covered] or names
    rows = [head.partitions[name].totals.rows for name in names if name in head.partitions]
    facts = tuple(one.fact for one in chosen)
    return Accepted(partition=names[0], partitions=tuple(names), rows=sum(rows) if rows else None, findings=facts)


def _chosen(in_range: Sequence[Finding], first: str | None, last: str | None) -> Sequence[Finding]:
    """The command that a finding advises covers no other that lies in its range, even if it is run twice.

    A finding may have grown since its command was copied, so only its first partition must be the very one.
    """
    named = [one for one in in_range if first == min(one.covers, key=natural_order)]
    accepted = [one for one in named if one.is_of_oddities and not one.needs_attention]
    if still_open := [one for one in named if last in one.covers and one not in accepted]:
        return still_open
    return [one for one in in_range if not accepted or one in named or not one.is_of_oddities]
