"""Partitions whose columns or splits are not those of the one before."""

import math
from collections.abc import Iterator
from functools import cache
from itertools import pairwise

from shardmill.arrow import schemas
from shardmill.insight.findings import Finding, Oddity, Subject, shown
from shardmill.metadata.head import Head, Summary
from shardmill.names import APPENDED, natural_order
from shardmill.runtime.units import list_some

_LEAST_SPLIT_ROWS = 5  # a split that should get fewer may be empty by chance


def changes_of_shape(head: Head) -> list[Oddity]:
    """A change is odd once, however long it lasts. One that only goes back on the last is not odd at all."""
    # The names of appended partitions say nothing about their order.
    names = [name for name, summary in head.partitions.items() if summary.schemas and not name.startswith(APPENDED)]
    names.sort(key=natural_order)

    @cache
    def columns(schema: str) -> list[str]:
        return list(schemas.load(head.schemas[schema]).names)

    def column_changes(before: Summary, after: Summary) -> list[str]:
        old, new = ({name for schema in one.schemas for name in columns(schema)} for one in (before, after))
        changes = [f"{shown(name)} is new" for name in new - old] + [f"{shown(name)} is gone" for name in old - new]
        for name in old & new & (before.losses.keys() ^ after.losses.keys()):
            changes.append(f"{shown(name)} is {'now' if name in after.losses else 'no longer'} rounded")
        return sorted(changes)

    found = []
    for measure, changes in {"columns": column_changes, "splits": _split_changes}.items():
        before_last_change: Summary | None = None
        for earlier, later in pairwise(names):
            if texts := changes(head.partitions[earlier], head.partitions[later]):
                is_undoing = before_last_change is not None and not changes(before_last_change, head.partitions[later])
                before_last_change = None if is_undoing else head.partitions[earlier]
                if not is_undoing:
                    text = f"its {measure} are not those of {earlier}, since {list_some(texts)}"
                    found.append(Oddity(later, measure, None, text, "schema" if measure == "columns" else "splits"))
    return found


def _split_changes(before: Summary, after: Summary) -> list[str]:
    """A split rule keeps its shares, but for chance; `measures.py` looks out for a split that it leaves empty."""
    rules = [[origin.split_rule for origin in one.origins if origin.spec] for one in (before, after)]
    if rules[0] and rules[1] and rules[0][0] == rules[1][0] and len(rules[0][0].fractions) > 1:
        return []
    sizes = before.totals.rows, after.totals.rows
    changes = []
    for split in sorted({*before.splits, *after.splits}):
        counts = [summary.splits[split].rows if split in summary.splits else 0 for summary in (before, after)]
        old_share, new_share = (count / size for count, size in zip(counts, sizes, strict=True))
        if 0 in counts:
            size_without = sizes[counts.index(0)]
            has_changed = max(old_share, new_share) * size_without >= _LEAST_SPLIT_ROWS
        else:
            share = sum(counts) / sum(sizes)
            standard_error = math.sqrt(share * (1 - share) * (1 / sizes[0] + 1 / sizes[1]))
            has_changed = abs(new_share - old_share) > max(0.05, 5 * standard_error)
        if has_changed:
            changes.append(f"{split} goes from {old_share:.1%} of the rows to {new_share:.1%}")
    return changes


def find_split_rules(subject: Subject) -> Iterator[Finding]:
    """Say which partitions are not split as the one that was last published."""
    origins = dict(subject.log.snapshot.head.split_rules())
    if len({str(origin.split_rule) for origin in origins.values()}) < 2:
        return
    changed = (name for step in subject.log.steps(skip_damage=True) for name in reversed(step.partitions))
    latest = next((name for name in changed if name in origins), max(origins))
    if others := [name for name, origin in origins.items() if origin.is_at_odds_with(origins[latest])]:
        text = (
            f"Partition {latest} is split as {origins[latest].split_rule}, but {list_some(others)} as "
            f"{origins[others[0]].split_rule}, so the same key may be on two sides."
        )
        command = subject.command("run", *subject.naming_each(others), "--replace")
        yield Finding.of("splits", text, f"Run those again: {command}." if subject.spec else "Run those again.", others)
