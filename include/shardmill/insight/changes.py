"""Partitions that are unlike their neighbours, or are split by another rule.

An unusual partition may be meant. So it needs attention for a week after it was published, or until a tag accepts it.
"""

import math
from collections.abc import Iterator, Sequence
from datetime import timedelta
from itertools import pairwise

from shardmill.arrow import schemas
from shardmill.insight.findings import Finding, FindingKind, Subject
from shardmill.metadata.head import Head, Summary
from shardmill.metadata.log_records import Step
from shardmill.metadata.outliers import OutlierFinder
from shardmill.names import APPENDED
from shardmill.runtime.units import counted, list_some
from shardmill.spec.keys import Checks
from shardmill.spec.periods import period_of

_ACCEPTED = "accepted-"  # starts the name of a tag which says that all up to its snapshot has been seen
_NEWS = timedelta(days=7)
_ROWS_FACTOR, _RATIO_FACTOR = 3, 2  # unless the spec's checks have others
_LEAST_RAW_BYTES = 100_000  # below this, the size ratio is mostly that of the footers
_LEAST_SPLIT_ROWS = 5  # a split that should get fewer may be empty by chance


def find_changes(subject: Subject) -> list[Finding]:
    head = subject.log.snapshot.head
    steps = _unseen_steps(subject)
    unseen = {name for step in steps for name, change in step.partitions.items() if change.changes_manifest}
    accept = subject.command("tag", _ACCEPTED + head.snapshot[:8], "--snapshot", head.snapshot)

    def finding(kind: FindingKind, text: str, partitions: Sequence[str], remedy: str = "") -> Finding:
        is_news = not unseen.isdisjoint(partitions)
        advice = f"{remedy} If this is as it should be, {accept} says so." if is_news else ""
        return Finding(kind=kind, text=text + advice, partitions=tuple(partitions), needs_attention=is_news)

    findings = []
    for name, text in _unusual(head, subject.spec.checks if subject.spec else Checks()):
        remedy = f" Once the source is mended, {subject.command('run', '--partition', name)} makes it again."
        findings.append(finding("unusual", text, [name], remedy if subject.spec else ""))
    findings += _split_rules(subject)

    # The names of appended partitions say nothing about their order.
    in_order = [name for name, summary in head.partitions.items() if summary.schemas and not name.startswith(APPENDED)]
    goes_by_groups = bool(subject.spec and subject.spec.split_by)
    for pair in pairwise(in_order):
        before, after = (head.partitions[name] for name in pair)
        where = f"change from partition {pair[0]} to {pair[1]}"
        if differences := _column_changes(head, before, after):
            findings.append(finding("schema", f"The columns {where}: {list_some(differences)}.", pair))
        if differences := _split_changes(before, after, goes_by_groups):
            findings.append(finding("splits", f"The splits {where}: {list_some(differences)}.", pair))
    return findings


def _unseen_steps(subject: Subject) -> Iterator[Step]:
    """Yield the steps of the last week that no tag has accepted, newest first."""
    accepted = {snapshot for name, snapshot in subject.log.snapshot.head.tags.items() if name.startswith(_ACCEPTED)}
    for step in subject.log.steps(skip_damage=True):
        if not step.time or subject.now - step.time >= _NEWS or step.snapshot in accepted:
            return
        yield step


def _split_rules(subject: Subject) -> Iterator[Finding]:
    """Say which partitions are not split as the one that was last published."""
    origins = dict(subject.log.snapshot.head.split_rules())
    if len({str(origin.split_rule) for origin in origins.values()}) < 2:
        return
    changed = (name for step in subject.log.steps(skip_damage=True) for name in reversed(step.partitions))
    latest = next((name for name in changed if name in origins), max(origins))
    if others := [name for name, origin in origins.items() if origin.is_at_odds_with(origins[latest])]:
        commands = [subject.command("run", "--partition", name, "--replace") for name in others]
        text = (
            f"Partition {latest} is split as {origins[latest].split_rule}, but {list_some(others)} as "
            f"{origins[others[0]].split_rule}, so the same key may be on two sides. Run those again"
        )
        text += f": {list_some(commands)}." if subject.spec else "."
        yield Finding(kind="splits", text=text, partitions=tuple(others))


def _unusual(head: Head, checks: Checks) -> Iterator[tuple[str, str]]:
    """Yield each partition of a period that is far from the median of its neighbours, with a sentence on it."""
    totals = {name: summary.totals for name, summary in head.partitions.items() if period_of(name)}
    finder = OutlierFinder({name: own for name, own in totals.items() if own.rows})
    for name, own in totals.items():
        ratio_factor = checks.max_ratio_factor or (_RATIO_FACTOR if own.raw >= _LEAST_RAW_BYTES else None)
        outlier = finder.find(name, own, checks.max_rows_factor or _ROWS_FACTOR, ratio_factor)
        if outlier and outlier.measure == "rows":
            yield name, f"Partition {name} has {counted(own.rows, 'row')}, where {outlier.usual:,.0f} is usual."
        elif outlier:
            yield name, f"Partition {name} has a size ratio of {outlier.found:.3f}, where {outlier.usual:.3f} is usual."


def _column_changes(head: Head, before: Summary, after: Summary) -> list[str]:
    if before.schemas == after.schemas and before.losses.keys() == after.losses.keys():
        return []
    old, new = _columns(head, before), _columns(head, after)
    changes = [f"{schemas.quoted(name)} is new" for name in new if name not in old]
    changes += [f"{schemas.quoted(name)} is gone" for name in old if name not in new]
    for name in sorted(old & new & (before.losses.keys() ^ after.losses.keys())):
        changes.append(f"{schemas.quoted(name)} is {'now' if name in after.losses else 'no longer'} rounded")
    return sorted(changes)


def _columns(head: Head, summary: Summary) -> set[str]:
    return {column for name in summary.schemas for column in schemas.load(head.schemas[name]).names}


def _split_changes(before: Summary, after: Summary, goes_by_groups: bool) -> list[str]:
    """Where whole groups of rows go to one side, shares swing so widely that only a split's absence is a sign."""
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
            has_changed = not goes_by_groups and abs(new_share - old_share) > max(0.05, 5 * standard_error)
        if has_changed:
            changes.append(f"{split} goes from {old_share:.1%} of the rows to {new_share:.1%}")
    return changes
