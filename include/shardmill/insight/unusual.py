"""Nights that are unlike the others, gathered into one finding for each cause."""

import math
import statistics
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import groupby, pairwise

from shardmill.errors import DamagedError, ExpiredError
from shardmill.insight.changes import changes_of_shape
from shardmill.insight.findings import Finding, Oddity, Subject
from shardmill.insight.measures import Night, series_of
from shardmill.insight.usual import LONGEST_LULL, moments_of, odd_nights
from shardmill.metadata.head import Head
from shardmill.metadata.manifest import profiles_of
from shardmill.names import natural_order, short_hash
from shardmill.repo.log import open_snapshot
from shardmill.runtime.units import counted, list_some
from shardmill.spec.keys import Checks, Spec
from shardmill.spec.periods import period_of

_OF_ALL_COLUMNS = ("rows", "repeat")  # measures that explain whatever else is odd meanwhile


def find_unusual(subject: Subject) -> list[Finding]:
    """Return the findings, the latest first."""
    head = subject.log.snapshot.head
    checks = subject.spec.checks if subject.spec else Checks()
    nights = {
        name: Night.of(
            summary, subject.manifests.get(name), subject.profiles.get(name, {}), head.state_of(name).lineage
        )
        for name, summary in head.partitions.items()
        if period_of(name)
    }
    oddities = [*find_oddities(nights, checks, head), *changes_of_shape(head)]
    order = sorted(head.partitions, key=natural_order)
    accepted = {one: None for one in oddities if _is_accepted(head, one.partition, one.measure, one.column)}
    unaccepted = causes_of((one for one in oddities if one not in accepted), order)
    findings = [_finding(cause, _advice(subject, cause, nights, checks)) for cause in unaccepted]
    findings += [_finding(cause, None) for cause in causes_of(accepted, order)]
    if unknown := [
        name for name in nights if nights[name].rows and name in subject.manifests and not nights[name].profiles
    ]:
        which = f"{counted(len(unknown), 'partition')} ({list_some(unknown, 3)})"
        text = f"The values of {which} are unknown, since they were published without a profile."
        findings.append(Finding.note("unknown", text, unknown))
    return findings


def find_oddities(
    nights: Mapping[str, Night], checks: Checks, head: Head, only: Container[tuple[str, str | None]] | None = None
) -> Iterator[Oddity]:
    """`only` names measures, each with its column. Hours, days and months are not compared with each other."""
    periods = {name: period for name in sorted(nights) if (period := period_of(name))}
    marked = [name for name, lineage in head.lineages.items() if lineage.is_accepted or lineage.accepts]
    for unit in {period.unit: None for period in periods.values()}:
        moments = moments_of({name: period for name, period in periods.items() if period.unit == unit})
        for series in series_of({moment: nights[moment.partition] for moment in moments}, checks):
            if only is None or (series.measure, series.column) in only:
                accepted = {name for name in marked if _is_accepted(head, name, series.measure, series.column)}
                for partition, odd in odd_nights(series, accepted).items():
                    yield Oddity(partition, series.measure, series.column, odd.text, stands_out=odd.stands_out)


def _is_accepted(head: Head, partition: str, measure: str, column: str | None) -> bool:
    lineage = head.lineages.get(partition)
    names = [column, *head.column_history.earlier_names(column)] if column else [None]
    return bool(lineage and any(lineage.has_accepted(short_hash(measure, name)) for name in names))


@dataclass
class Cause:
    """Spells that belong together. Each is the odd nights of one measure, oldest first."""

    spells: list[list[Oddity]]

    @property
    def oddities(self) -> list[Oddity]:
        return [one for spell in self.spells for one in spell]

    @property
    def partitions(self) -> list[str]:
        return sorted({one.partition for one in self.oddities}, key=natural_order)

    def explains(self, first: Oddity) -> bool:
        """Whether a spell that starts so, and no earlier than this cause, is part of it."""
        own = [spell[0] for spell in self.spells]
        is_related = first.measure == "size" or any(
            one.measure in _OF_ALL_COLUMNS or (one.column and one.column == first.column) for one in own
        )
        return first.partition == own[0].partition or (is_related and first.partition in self.partitions)


def causes_of(oddities: Iterable[Oddity], partitions: Sequence[str]) -> list[Cause]:
    """Return the latest first. The `oddities` of one measure come together, in the order of the `partitions`."""
    position = {name: number for number, name in enumerate(partitions)}
    spells: list[list[Oddity]] = []
    for _, group in groupby(oddities, lambda one: (one.measure, one.column)):
        last = -math.inf
        for one in group:
            if position[one.partition] - last > LONGEST_LULL:
                spells.append([])
            spells[-1].append(one)
            last = position[one.partition]
    causes: list[Cause] = []
    for spell in sorted(spells, key=lambda spell: position[spell[0].partition]):
        if cause := next((one for one in reversed(causes) if one.explains(spell[0])), None):
            cause.spells.append(spell)
        else:
            causes.append(Cause([spell]))
    return causes[::-1]


def _finding(cause: Cause, advice: str | None) -> Finding:
    """Without advice, it has been accepted."""
    first, *later = names = cause.partitions
    starts = [spell[0] for spell in cause.spells]
    told = [*starts, *(one for spell in cause.spells for one in spell[1:] if one.stands_out)]
    clauses = list_some([f"on {one.partition}, " * (one.partition != first) + one.text for one in told], 8, "; ")
    fact = f"Partition {first} is unusual: {clauses}."
    if later:
        fact = f"{counted(len(names), 'partition')} from {first} to {later[-1]} are unusual. In the first, {clauses}."
    covers = defaultdict(list)
    for one in cause.oddities:
        covers[one.partition].append(short_hash(one.measure, one.column))
    update = {
        "needs_attention": advice is not None,
        "columns": tuple(dict.fromkeys(one.column for one in starts if one.column)),
    }
    finding = Finding.of(starts[0].kind, fact, advice or "That has been accepted.", names)
    return finding.covering(covers).model_copy(update=update)


def _advice(subject: Subject, cause: Cause, nights: Mapping[str, Night], checks: Checks) -> str:
    names = cause.partitions
    if snapshot := _snapshot_with_usual_rows(subject, cause, nights, checks):
        restore = subject.command("restore", "--snapshot", snapshot, *subject.naming_each(names))
        return f"It replaced rows that were usual, which {restore} brings back. If it was meant, `accept` it."
    remedy = f"Mend the source, and {'run' if subject.spec else 'publish'} {'them' if names[1:] else 'it'} again"
    if subject.spec and (flags := _flags_of_rerun(subject.spec, cause, nights)):
        remedy += f", with {flags}"
    return (
        f"{remedy}. Or, if this is as it should be, {subject.command('accept', *subject.naming_range(names))} says so."
    )


def _flags_of_rerun(spec: Spec, cause: Cause, nights: Mapping[str, Night]) -> str:
    """A rerun needs leave to make far fewer rows, or to move rows between splits."""
    typical = statistics.median([night.rows for night in nights.values()] or [0])
    will_shrink = any(one.measure == "rows" and nights[one.partition].rows > typical for one in cause.oddities)
    needs_leave = will_shrink or (len(spec.splits) > 1 and not spec.split_by)
    return " ".join(["--force"] * spec.incremental + ["--replace"] * needs_leave)


def _snapshot_with_usual_rows(
    subject: Subject, cause: Cause, nights: Mapping[str, Night], checks: Checks
) -> str | None:
    """Return the snapshot before the partitions were last replaced, if they were usual then, and are still kept."""
    head, names = subject.log.snapshot.head, cause.partitions
    if any(one.kind != "unusual" or head.state_of(one.partition).lineage.counter < 2 for one in cause.oddities):
        return None
    unseen = set(names)
    for step, earlier in pairwise(subject.log.steps(skip_damage=True)):
        changes = [one for name, one in step.partitions.items() if name in names and one.changes_manifest]
        # No restore brings back deleted rows, and none takes a part of the dataset back before an `alter`.
        if changes and (step.operation in ("delete", "alter") or not all(one.before.summary for one in changes)):
            return None
        unseen -= {name for name, one in step.partitions.items() if one.changes_manifest}
        if not unseen:
            with suppress(ExpiredError, DamagedError):
                then = open_snapshot(subject.log, earlier.snapshot, names)
                restored = dict(nights)
                for manifest in then.manifests(names):
                    name, profiles = manifest.partition, profiles_of(manifest.splits.values())
                    lineage = then.head.state_of(name).lineage
                    restored[name] = Night.of(then.head.partitions[name], manifest, profiles, lineage)
                left = find_oddities(restored, checks, head, {(one.measure, one.column) for one in cause.oddities})
                return None if any(one.partition in names for one in left) else earlier.snapshot
            return None
    return None
