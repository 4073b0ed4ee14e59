"""Publishing: the first destination decides, the others follow it, and each is read back."""

import logging
from collections.abc import Mapping
from pathlib import Path

from shardmill.errors import CheckError, ShardmillError, SpecError
from shardmill.metadata import paths
from shardmill.metadata.head import Head, Summary, Totals
from shardmill.metadata.manifest import Manifest
from shardmill.metadata.records import Record
from shardmill.pipeline.plan import Plan, Run
from shardmill.scratch import scratch
from shardmill.stores.base import Staging
from shardmill.stores.commits import Changes, commit
from shardmill.stores.mirror import copy_shards
from shardmill.stores.snapshots import Snapshot, read_snapshot
from shardmill.tables import schemas
from shardmill.units import human_size, listed

log = logging.getLogger(__name__)


class Outcome(Record):
    """What a run or a push did. The sizes are the partition's."""

    partition: str
    changed: bool
    rows: int
    shards: int
    raw_bytes: int
    stored_bytes: int
    ratio: float | None
    destinations: dict[str, str]
    snapshot: str | None = None  # None after a trial
    links: dict[str, str] = {}
    reused_chunks: int = 0
    warnings: tuple[str, ...] = ()

    def __str__(self) -> str:
        verb = "Published" if self.changed else "Already published:" if self.snapshot else "Trial, nothing published:"
        ratio = "" if self.ratio is None else f", ratio {self.ratio:.3f}"
        return (
            f"{verb} partition {self.partition}, {self.rows:,} rows in {self.shards:,} shards, "
            f"{human_size(self.raw_bytes)} raw, {human_size(self.stored_bytes)} stored{ratio}."
        )


def outcome_of(run: Run, totals: Totals, changed: bool, snapshots: Mapping[str, Snapshot]) -> Outcome:
    return Outcome(
        partition=run.plan.partition,
        changed=changed,
        rows=totals.rows,
        shards=totals.shards,
        raw_bytes=totals.raw,
        stored_bytes=totals.stored,
        ratio=totals.ratio,
        destinations={key: store.location for key, store in run.stores.items()},
        snapshot=next((snapshot.head.snapshot for snapshot in snapshots.values()), None),
        links={key: link for key, snapshot in snapshots.items() if (link := snapshot.store.link())},
    )


def publish(run: Run, manifest: Manifest, work: Path | None = None) -> Outcome:
    plan = run.plan
    if plan.trial:
        return outcome_of(run, Summary.of(manifest).totals, False, {})
    decided: list[tuple[Manifest, bool]] = []

    def decide(base: Snapshot) -> Changes:
        summary = base.head.partitions.get(plan.partition)
        merged = _merged(run, manifest, base)
        decided.append((merged, summary is None or summary.manifest != merged.name))
        return {plan.partition: merged}

    snapshot = commit(run.first.store, run.first, decide, plan.settings.allow_new_columns)
    _read_back(snapshot, decided[-1][0])
    snapshots = follow(run, snapshot, plan.partition, work)
    return outcome_of(run, Summary.of(decided[-1][0]).totals, any(changed for _, changed in decided), snapshots)


def _merged(run: Run, ours: Manifest, base: Snapshot) -> Manifest:
    """The manifest that the partition should have, given what it has now."""
    plan, summary = run.plan, base.head.partitions.get(run.plan.partition)
    contents = {split: part.content for split, part in ours.splits.items()}
    check_may_publish(plan, contents, base.head)
    if summary is None:
        return ours
    same = {split for split, content in contents.items() if summary.contents.get(split) == content and not plan.force}
    untouched = summary.splits.keys() - contents.keys() if plan.pushed else set()
    if not same | untouched:
        return ours
    current = base.manifest(plan.partition).splits
    # The same rows in other bytes are no reason to rewrite anything, unless the old bytes are damaged.
    kept = untouched | {split for split in same if not run.first.faults(current[split].shards)}
    splits = ours.splits | {split: current[split] for split in kept}
    if untouched:
        both = [schemas.unified(map(schemas.load, part.schemas), split, grow=True) for split, part in splits.items()]
        schemas.unified(
            reversed(both), f"partition {plan.partition}, between its splits", plan.settings.allow_new_columns
        )
    return Manifest(partition=plan.partition, splits=dict(sorted(splits.items())))


def check_may_publish(plan: Plan, contents: Mapping[str, str], head: Head) -> None:
    summary = head.partitions.get(plan.partition)
    current, planned = summary.contents if summary else {}, plan.base
    if plan.pushed:
        current, planned = ({s: known[s] for s in contents if s in known} for known in (current, planned))
        other = [split for split, content in current.items() if content != contents[split]]
        if other and not plan.pushed.replace:
            raise SpecError(
                f"partition {plan.partition} already holds other rows in split {listed(other)}. "
                "Pass --replace (replace=True) to replace them, or choose another partition."
            )
        there = published_files(plan, head)
        if there and len(there) < sum(map(len, plan.pushed.files.values())) and not plan.force:
            named = listed([f"{name} (in partition {partition})" for name, partition in there.items()], 10)
            raise SpecError(
                f"some of these files are already published, and would be doubled: {named}. "
                "Push only the new files, or push them all with --partition and --replace."
            )
    if current != planned and any(current.get(split) != contents.get(split) for split in {*current, *contents}):
        raise CheckError(
            f"partition {plan.partition} was changed by another run after this one was planned, so this one has "
            "published nothing. Start a new run if its rows should replace those."
        )


def published_files(plan: Plan, head: Head) -> dict[str, str]:
    """The pushed files whose rows another partition holds, each with that partition."""
    homes = {
        (split, digest): partition
        for partition, summary in head.partitions.items()
        if partition != plan.partition
        for split, totals in summary.splits.items()
        for digest in totals.inputs
    }
    files = plan.pushed.files if plan.pushed else {}
    return {name: homes[split, d] for split in files for name, d in files[split].items() if (split, d) in homes}


def follow(run: Run, first: Snapshot, partition: str, work: Path | None = None) -> dict[str, Snapshot]:
    """Bring the other destinations level with the first for a partition. One that fails does not hold up the rest."""
    snapshots, failures = {}, []
    for key, staging in run.stagings.items():
        try:
            snapshots[key] = first if staging is run.first else _follow(run, staging, partition, work)
        except ShardmillError as error:
            failures.append(error)
            error.args = (
                f"partition {partition} is published at {first.store.location} but not at destination `{key}`: "
                f"{error} Running again brings it level.",
            )
    for failure in failures[1:]:
        log.error("%s", failure)
    if failures:
        raise failures[0]
    return snapshots


def _follow(run: Run, staging: Staging, partition: str, work: Path | None) -> Snapshot:
    def decide(_: Snapshot) -> Changes:
        # The first is read after our own head, so a commit that succeeds never carries an older decision.
        first = read_snapshot(run.first.store)
        wanted[partition] = manifest = first.manifest(partition) if partition in first.head.partitions else None
        if manifest:
            copy_shards([first.store], staging, manifest.shards, folder, run.plan.settings.transfers)
        return wanted

    wanted: dict[str, Manifest | None] = {}
    with scratch(work) as folder:
        while True:
            snapshot = commit(staging.store, staging, decide)
            manifest, now = wanted[partition], read_snapshot(run.first.store).head.partitions.get(partition)
            if (manifest and manifest.name) == (now and now.manifest):
                break
    if manifest:
        _read_back(snapshot, manifest)
    return snapshot


def _read_back(snapshot: Snapshot, manifest: Manifest) -> None:
    store, summary = snapshot.store, snapshot.head.partitions.get(manifest.partition)
    if not summary or summary.manifest != manifest.name:
        return  # a later run has replaced it already
    folders = paths.covering({paths.folder_of(shard.path) for shard in manifest.shards})
    for _ in range(3):
        listing = {entry.path: entry for folder in folders for entry in store.entries(folder)}
        faults = [f"{s.path} ({fault})" for s in manifest.shards if (fault := store.fault(listing.get(s.path), s))]
        if not faults or read_snapshot(store).head.partitions.get(manifest.partition) != summary:
            log.info("Partition %s is published at %s.", manifest.partition, store.location)
            return
        store.settle()  # a slower writer, acting on an older head, may have moved them aside
    raise CheckError(f"{store.location}: after publishing, {listed(faults, 3)}. Run again to send what is missing.")
