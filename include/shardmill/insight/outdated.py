"""Derived partitions whose upstream rows have changed or gone."""

from collections.abc import Collection, Sequence

from shardmill.insight.findings import Finding, Subject
from shardmill.metadata.head import Summary
from shardmill.metadata.manifest import UpstreamRows
from shardmill.pipeline.upstream import Upstream
from shardmill.runtime.units import list_some


def find_outdated(subject: Subject, upstream: Upstream, under_way: Collection[str]) -> list[Finding]:
    """Of a partition that has not recorded its upstream rows, nothing is known."""
    head, theirs = subject.log.snapshot.head, upstream.snapshot.head.partitions
    gone: list[str] = []
    changed: list[str] = []
    shrunk: list[str] = []
    for name, summary in head.partitions.items():
        if summary.derived_from is None or name in under_way:
            continue
        if name not in theirs:
            gone.append(name)
        elif summary.derived_from != theirs[name].as_upstream:
            needs_asking = _would_be_refused(summary, summary.derived_from, theirs[name].as_upstream)
            (shrunk if needs_asking else changed).append(name)

    findings = [_changed(subject, upstream, changed)] if changed else []
    findings += [_changed(subject, upstream, [name], "--replace") for name in shrunk]
    for name in gone:
        fact = f"Partition {name} was made from rows that {upstream.name} no longer has."
        if head.state_of(name).lineage.is_accepted:
            findings.append(Finding.note("orphaned", f"{fact} That has been accepted.", [name]))
        else:
            drop, accept = (subject.command(verb, "--partition", name) for verb in ("drop", "accept"))
            findings.append(Finding.of("orphaned", fact, f"{drop} removes it. To keep it, {accept} says so.", [name]))
    return findings


def _would_be_refused(own: Summary, old: UpstreamRows, new: UpstreamRows) -> bool:
    """Whether a run is likely to need --replace, if its rows are in proportion to the upstream's."""
    has_shrunk = 2 * sum(new.rows.values()) < sum(old.rows.values()) or not old.rows.keys() <= new.rows.keys()
    return has_shrunk or any(origin.split_rule.is_by_position for origin in own.origins)


def _changed(subject: Subject, upstream: Upstream, names: Sequence[str], *options: str) -> Finding:
    fact = f"The rows of {upstream.name} have changed since partition {list_some(list(names), 10)} was made from them."
    which = ["--missing"] if names[1:] else ["--partition", names[0]]
    return Finding.of("outdated", fact, f"{subject.command('run', *which, *options)} brings it level.", names)
