"""Partitions that are not what their spec would make now, and inputs that they have skipped."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress

from shardmill.errors import ShardmillError
from shardmill.inputs.listing import find, place_of, shared_folder
from shardmill.insight.findings import Finding, Subject, command
from shardmill.locations import Connect, Location
from shardmill.metadata.head import Summary
from shardmill.metadata.ledger import Mark, has_any, path_key
from shardmill.metadata.manifest import UpstreamRows
from shardmill.names import short_hash
from shardmill.provenance.freshness import InputCorrected, Stale, UpstreamChanged, UpstreamOutdated, find_discrepancies
from shardmill.provenance.upstream import Upstream
from shardmill.repo.ledgers import Ledgers
from shardmill.runtime.units import counted, list_some

_ORPHANED = short_hash("orphaned")


def find_outdated(
    subject: Subject, upstream: Upstream | None, under_way: Collection[str], connect: Connect
) -> list[Finding]:
    found = find_discrepancies(subject.log.snapshot, subject.spec, subject.spec_file, connect, subject.manifests)
    found = [one for one in found if one.partition not in under_way]
    waiting: dict[str, list[str]] = defaultdict(list)  # by the name of the first outdated link
    links = {one.link.name: one.link for one in found if isinstance(one, UpstreamOutdated)}
    stale: dict[str, list[str]] = defaultdict(list)  # by what has changed
    for one in found:
        if isinstance(one, UpstreamOutdated):
            waiting[one.link.name].append(one.partition)
        elif isinstance(one, Stale):
            stale[one.changes].append(one.partition)
    waits = {name for names in waiting.values() for name in names}
    changed = [one.partition for one in found if isinstance(one, UpstreamChanged) and one.partition not in waits]
    findings = [
        *_corrected(subject, [one for one in found if isinstance(one, InputCorrected)]),
        *(_waiting(links[link], sorted(set(names))) for link, names in waiting.items()),
        *(_changed_upstream(subject, upstream, changed) if upstream else ()),
    ]
    outdated_names: dict[str, list[str]] = defaultdict(list)  # by partition
    stale_names: dict[str, list[str]] = defaultdict(list)
    for one in found:
        (stale_names if isinstance(one, Stale) else outdated_names)[one.partition].append(one.name)
    return [
        *(finding.covering(outdated_names) for finding in findings),
        *(_orphaned(subject, upstream, under_way) if upstream else ()),
        *(_stale(subject, changes, names).covering(stale_names) for changes, names in stale.items()),
    ]


def _corrected(subject: Subject, corrections: Sequence[InputCorrected]) -> Iterator[Finding]:
    for is_pushed in (False, True):
        if names := sorted({one.partition for one in corrections if one.is_pushed == is_pushed}):
            fact = f"An input of partition {list_some(names, 10)} has been corrected since it was published."
            remedy = subject.command("run", "--missing") if subject.spec else "Its spec's `run --missing`"
            if is_pushed:
                remedy = f"A push of all that it should hold, with --partition {names[0]} --replace,"
            keeping = "If it should stay as it is, `accept` it."
            yield Finding.of(
                "waiting" if is_pushed else "outdated", fact, f"{remedy} takes the correction. {keeping}", names
            )


def _waiting(link: Upstream, names: Sequence[str]) -> Finding:
    fact = f"Partition {list_some(list(names), 10)} comes from rows of {link.name}, which is outdated itself."
    first = command("run", link.spec_file, "--missing") if link.spec_file else f"Bringing {link.name} level"
    return Finding.of("waiting", fact, f"{first} comes first, and then each dataset that is made from it.", names)


def _changed_upstream(subject: Subject, upstream: Upstream, names: Sequence[str]) -> Iterator[Finding]:
    ours, theirs = subject.log.snapshot.head.partitions, upstream.snapshot.head.partitions
    shrunk = [name for name in names if _would_be_refused(ours[name], theirs[name].as_upstream)]
    if changed := [name for name in names if name not in shrunk]:
        yield _changed(subject, upstream, changed)
    if shrunk:
        yield _changed(subject, upstream, shrunk, "--replace")


def _would_be_refused(own: Summary, new: UpstreamRows) -> bool:
    """Whether a run is likely to need --replace, if its rows are in proportion to the upstream's."""
    old = own.derived_from or new
    has_shrunk = 2 * sum(new.rows.values()) < sum(old.rows.values()) or not old.rows.keys() <= new.rows.keys()
    return has_shrunk or any(origin.split_rule.is_by_position for origin in own.origins)


def _changed(subject: Subject, upstream: Upstream, names: Sequence[str], *options: str) -> Finding:
    fact = f"The rows of {upstream.name} have changed since partition {list_some(list(names), 10)} was made from them."
    which = ["--missing"] if names[1:] and not options else subject.naming_each(names)
    return Finding.of("outdated", fact, f"{subject.command('run', *which, *options)} brings it level.", names)


def _orphaned(subject: Subject, upstream: Upstream, under_way: Collection[str]) -> Iterator[Finding]:
    head = subject.log.snapshot.head
    derived = [name for name, summary in head.partitions.items() if summary.derived_from and name not in under_way]
    orphans = [name for name in derived if name not in upstream.snapshot.head.partitions]
    for is_accepted in (False, True):
        if names := [name for name in orphans if head.state_of(name).lineage.has_accepted(_ORPHANED) == is_accepted]:
            fact = f"Partition {list_some(names, 10)} was made from rows that {upstream.name} no longer has."
            advice = f"{subject.command('drop', *subject.naming_each(names))} removes it. To keep it, `accept` it."
            finding = Finding.of("orphaned", fact, advice, names)
            if is_accepted:
                finding = Finding.note("orphaned", f"{fact} That has been accepted.", names)
            yield finding.covering(dict.fromkeys(names, (_ORPHANED,)))


def _stale(subject: Subject, changes: str, names: Sequence[str]) -> Finding:
    fact = f"Partition {list_some(list(names), 10)} was made before a change to {changes}."
    text = f"{fact} {subject.command('run', '--stale')} makes {counted(len(names), 'partition')} again."
    return Finding.note("stale", text, names)


def find_skipped(subject: Subject, connect: Connect) -> list[Finding]:
    """Note the inputs that were skipped, unless another version has been taken since."""
    snapshot = subject.log.snapshot
    with suppress(ShardmillError):  # the audit says if a ledger is damaged
        ledger = Ledgers().read(snapshot, snapshot.head.states())
        skipped = ledger.held(has_any(ledger.table, Mark.SKIPPED))
        latest = ledger.latest_at_each_place
        latest = latest[~has_any(latest, Mark.LEFT)]
        places = dict(zip(latest["id"].tolist(), latest["place"].tolist(), strict=True)) if skipped else {}
        by_partition: dict[str, list[int]] = defaultdict(list)
        for row, partition, _ in skipped:
            if partition in snapshot.head.partitions and (row.id in places or row.marks & Mark.REPEATABLE):
                by_partition[partition].append(places.get(row.id, 0))
        names = _names_by_place(subject, connect) if by_partition else {}
        return [_skipped(partition, own, names) for partition, own in by_partition.items()]
    return []


def _skipped(partition: str, places: Sequence[int], names: dict[int, str]) -> Finding:
    named = [names[place] for place in places if place in names]
    which = f": {list_some(named, 10)}" if named else ""
    return Finding.note(
        "skipped", f"Partition {partition} has skipped {counted(len(places), 'input')}{which}.", [partition]
    )


def _names_by_place(subject: Subject, connect: Connect) -> dict[int, str]:
    """A ledger has no paths, so only the files that are still in a drop folder can be named."""
    source = subject.spec and subject.spec.source
    if not source or not source.is_drop_folder:
        return {}
    with suppress(ShardmillError):
        found = [find(Location.parse(pattern), connect(source.connection)) for pattern in source.patterns]
        shared = shared_folder([one.folder for one in found])
        urls = [f"{one.folder}/{one.relative(entry)}" for one in found for entry in one.entries]
        listed = [item for item in source.items if isinstance(item, str)] if isinstance(source.items, tuple) else []
        return {path_key(place_of(url, shared)): url for url in urls} | {path_key(item): item for item in listed}
    return {}
