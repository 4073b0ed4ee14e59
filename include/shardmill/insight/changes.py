"""Partitions that are unlike the nights before, or are split by another rule.

An unusual partition may be meant. It needs attention until it is replaced or accepted.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import pairwise

from shardmill.arrow import schemas
from shardmill.errors import DamagedError, ExpiredError
from shardmill.insight.findings import Finding, FindingKind, Subject
from shardmill.insight.usual import Night, judge_nights, oddities
from shardmill.metadata.head import Head, Summary
from shardmill.metadata.manifest import profiles_of
from shardmill.names import APPENDED, natural_order
from shardmill.repo.log import open_snapshot
from shardmill.runtime.units import counted, list_some
from shardmill.spec.keys import Checks
from shardmill.spec.periods import period_of

_LEAST_SPLIT_ROWS = 5  # a split that should get fewer may be empty by chance


def find_changes(subject: Subject) -> list[Finding]:
    """Return one finding for each partition that stands out, the latest first, since `accept` ends all of it."""
    head = subject.log.snapshot.head
    checks = subject.spec.checks if subject.spec else Checks()
    nights = {
        name: Night.of(summary, subject.manifests.get(name), subject.profiles.get(name, {}))
        for name, summary in head.partitions.items()
        if period_of(name)
    }
    accepted = {name for name, lineage in head.lineages.items() if lineage.is_accepted}
    judged = {name: (found, usual) for name, found, usual in judge_nights(nights, accepted, checks) if found}
    changes = dict(_changes_of_shape(subject))

    findings = []
    for name in sorted({*judged, *changes}, key=natural_order, reverse=True):
        found, usual = judged.get(name, ([], []))
        kind, sentences = changes.get(name, ("unusual", []))
        if found:
            kind = "unusual"
            sentences = [f"Partition {name} is unusual: {list_some([one.text for one in found], 5, '; ')}.", *sentences]
        if name in accepted:
            finding = Finding.note(kind, " ".join([*sentences, "That has been accepted."]), [name])
        else:
            remedies = _remedies(subject, name, usual, checks) if found and name not in changes else []
            accepting = f"If this is as it should be, {subject.command('accept', '--partition', name)} says so."
            finding = Finding.of(kind, " ".join(sentences), " ".join([*remedies, accepting]), [name])
        findings.append(finding.model_copy(update={"columns": tuple(one.column for one in found if one.column)}))
    return [*_split_rules(subject), *findings, *_unknown(subject, nights)]


def _remedies(subject: Subject, name: str, usual: Sequence[Night], checks: Checks) -> list[str]:
    remedies = []
    if snapshot := _snapshot_with_usual_rows(subject, name, usual, checks):
        restore = subject.command("restore", "--snapshot", snapshot, "--partition", name)
        remedies.append(f"It replaced rows that were usual, which {restore} brings back.")
    if subject.spec:
        summary = subject.log.snapshot.head.partitions[name]
        would_shrink = summary.totals.rows > 2 * min(night.totals.rows for night in usual if night.totals.rows)
        needs_asking = would_shrink or any(
            one.spec != subject.spec.name or one.split_rule.is_by_position for one in summary.origins
        )
        remedies.append(
            f"Once the source is mended, {subject.rerun(name, *['--replace'] * needs_asking)} makes it again."
        )
    return remedies


def _snapshot_with_usual_rows(subject: Subject, name: str, usual: Sequence[Night], checks: Checks) -> str | None:
    """Return the snapshot before the partition was last replaced, if its rows were usual then, and are still kept."""
    if subject.log.snapshot.head.state_of(name).lineage.counter < 2:
        return None
    for step, earlier in pairwise(subject.log.steps(skip_damage=True)):
        if name in step.partitions and step.partitions[name].changes_manifest:
            if step.operation == "delete":  # no restore brings those rows back
                return None
            with suppress(ExpiredError, DamagedError):
                if summary := step.partitions[name].before.summary:
                    manifest = open_snapshot(subject.log, earlier.snapshot, [name]).manifest(name)
                    night = Night.of(summary, manifest, profiles_of(manifest.splits.values()))
                    return None if oddities(night, usual, checks) else earlier.snapshot
            return None
    return None


def _changes_of_shape(subject: Subject) -> Iterator[tuple[str, tuple[FindingKind, list[str]]]]:
    """Yield each partition whose columns or splits differ from the one before, unless it only ends one odd night."""
    head = subject.log.snapshot.head
    goes_by_groups = bool(subject.spec and subject.spec.split_by)

    def differences(earlier: str, later: str) -> dict[FindingKind, str]:
        before, after = head.partitions[earlier], head.partitions[later]
        found: dict[FindingKind, list[str]] = {
            "schema": _column_changes(head, before, after),
            "splits": _split_changes(before, after, goes_by_groups),
        }
        subjects = {"schema": "columns", "splits": "splits"}
        return {
            kind: f"The {subjects[kind]} change from partition {earlier} to {later}: {list_some(own)}."
            for kind, own in found.items()
            if own
        }

    # The names of appended partitions say nothing about their order.
    names = [name for name, summary in head.partitions.items() if summary.schemas and not name.startswith(APPENDED)]
    names.sort(key=natural_order)
    for number, (earlier, later) in enumerate(pairwise(names)):
        if (found := differences(earlier, later)) and (not number or differences(names[number - 1], later)):
            yield later, (next(iter(found)), list(found.values()))


def _unknown(subject: Subject, nights: Mapping[str, Night]) -> Iterator[Finding]:
    if names := [name for name, night in nights.items() if night.stored and not night.profiles]:
        which = f"{counted(len(names), 'partition')} ({list_some(names, 3)})"
        text = f"The values of {which} are unknown, since they were published without a profile."
        yield Finding.note("unknown", text, names)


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
            f"{origins[others[0]].split_rule}, so the same key may be on two sides."
        )
        yield Finding.of(
            "splits", text, f"Run those again: {list_some(commands)}." if subject.spec else "Run those again.", others
        )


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
