"""Publishing: a verified partition becomes one transaction."""

import logging
from collections.abc import Collection, Iterable
from pathlib import Path

from shardmill.arrow import schemas
from shardmill.errors import CheckError, DamagedError, SpecError
from shardmill.metadata.head import Summary, Totals
from shardmill.metadata.manifest import Manifest, Part
from shardmill.metadata.records import Record
from shardmill.pipeline.plan import Plan
from shardmill.pipeline.run import Run
from shardmill.pipeline.verify_run import Verified
from shardmill.repo.change import Change, Committed, Replacement, Wanted, replacements
from shardmill.repo.destination import Destination
from shardmill.repo.lineage import compare
from shardmill.repo.snapshot import Snapshot
from shardmill.repo.transaction import Transaction
from shardmill.runtime.units import counted, human_size, list_some

log = logging.getLogger(__name__)


class Outcome(Record):
    """What a run or a push did. The sizes are the partition's, at the primary."""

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
    replaced: tuple[Replacement, ...] = ()

    def __str__(self) -> str:
        if self.snapshot is None:
            verb = "Trial, nothing published:"
        else:
            verb = "Published" if self.changed else "Already published:"
        ratio = "" if self.ratio is None else f", ratio {self.ratio:.3f}"
        summary = (
            f"{verb} partition {self.partition}, {counted(self.rows, 'row')} in {counted(self.shards, 'shard')}, "
            f"{human_size(self.raw_bytes)} raw, {human_size(self.stored_bytes)} stored{ratio}."
        )
        return "\n".join([summary, *map(str, self.replaced)])


def publish(run: Run, verified: Verified, work: Path | None = None, reused_chunks: int = 0) -> Outcome:
    """Commit the partition at every destination, unless the run is a trial."""
    plan = run.plan
    if plan.is_trial:
        return trial_outcome(run, verified)
    transaction = Transaction(run.destinations, run.stagings, plan.settings.transfers, work, run.progress)
    committed = transaction.commit(Publication(run, verified.manifest))
    warnings = _warnings(plan, committed, transaction.primary)
    for warning in warnings:
        log.warning("%s", warning)
    links = {key: results[-1].after.storage.link() for key, results in committed.results.items()}
    return _outcome(
        run,
        filter(None, committed.primary.proposal.manifests.values()),
        changed=bool(committed.primary.transitions),
        snapshot=committed.primary.snapshot,
        links={key: link for key, link in links.items() if link},
        reused_chunks=reused_chunks,
        warnings=(*verified.warnings, *committed.warnings, *warnings),
        replaced=tuple(replacements(committed.all, plan.spec_file)),
    )


def trial_outcome(run: Run, verified: Verified) -> Outcome:
    return _outcome(run, [verified.manifest], warnings=verified.warnings)


def _warnings(plan: Plan, committed: Committed, primary: Destination) -> list[str]:
    """Say what a spec's run has found amiss at its destinations."""
    if plan.spec is None:
        return []
    warnings = []
    for result in committed.all:
        transition = result.transitions.get(plan.partition)
        other = transition.before.lineage.spec if transition else None
        for replacement in replacements([result]) if other not in (None, plan.spec) else ():
            warnings.append(
                f"Partition {plan.partition} at {replacement.location} was written by another spec, {other}, and this "
                f"run has replaced its rows. If the two should not share it, `{replacement.undo}` brings them back."
            )
    if len(plan.settings.splits) > 1 and plan.settings.split_by is None and replacements([committed.primary]):
        warnings.append(
            f"The splits of partition {plan.partition} go by position, so a row that was in one split before this run "
            "may now be in another. Set `split_by` to a column that identifies a row, and it will stay on its side."
        )
    _, *replicas = (results[-1].after for results in committed.results.values())
    differing = [replica for replica in replicas if replica.head.snapshot != committed.primary.snapshot]
    differences = [found for replica in differing for found in compare(primary.current_snapshot(), replica)]
    return warnings + [f"{found.location}: {found.text}." for found in differences]


def _outcome(run: Run, manifests: Iterable[Manifest], changed: bool = False, **details: object) -> Outcome:
    summaries = {manifest.partition: Summary.of(manifest) for manifest in manifests}
    totals = Totals.of(summary.totals for summary in summaries.values())
    facts = {
        "partition": ", ".join(summaries),
        "changed": changed,
        "rows": totals.rows,
        "shards": totals.shards,
        "raw_bytes": totals.raw,
        "stored_bytes": totals.stored,
        "ratio": totals.ratio,
        "destinations": {key: str(destination.location) for key, destination in run.destinations.items()},
    }
    return Outcome.model_validate(facts | details)


class Publication(Change):
    """Publishes `made`, the manifest of the splits that a run has made.

    Two terms recur. The partition's other splits are *spared* if the policy leaves them alone, as a push does. And a
    destination's other partitions are *homes* of the rows if they hold them all, so that there is nothing to add.
    """

    def __init__(self, run: Run, made: Manifest) -> None:
        self._plan = run.plan
        self._policy = run.plan.policy
        self._partition = run.plan.partition
        self._staging = run.primary_staging
        self._made = made
        self.operation = run.plan.policy.operation
        self.allow_new_columns = run.plan.settings.allow_new_columns
        self.about = run.plan.about

    def spec_of(self, partition: str) -> str | None:
        return self._plan.spec

    def at_primary(self, primary: Snapshot) -> Wanted:
        if homes := self._policy.partitions_holding(primary.head, self._partition):
            return {home: primary.manifest(home) for home in homes}
        if self._policy.contents.keys() - self._made.splits.keys():  # nothing was made, since there were homes
            raise CheckError(f"{primary.location}: the partition that held these rows has just changed. Push again.")
        self._check(primary)
        kept = self._spared(primary) | self._sound_already(primary)
        return {self._partition: self._keeping(kept, primary, self._made)}

    def at_replica(self, replica: Snapshot, primary: Snapshot, wanted: Wanted, lagging: Collection[str]) -> Wanted:
        homes = self._policy.partitions_holding(replica.head, self._partition)
        if self._partition not in wanted and self._partition in replica.head.partitions:
            homes = [self._partition]  # it is named after these very rows
        if homes:
            return {name: manifest for name, manifest in wanted.items() if name in homes and name in lagging}
        if self._partition in wanted:
            copies = self._own_partition_at(replica, wanted[self._partition], self._partition in lagging)
        else:
            _check_homes_are_free(replica, primary, [name for name in wanted if name not in lagging])
            copies = wanted
        self._policy.check_copies(replica, primary, copies)
        return copies

    def _own_partition_at(self, replica: Snapshot, manifest: Manifest | None, lags: bool) -> Wanted:
        """Return the primary's manifest, but with the splits that the replica is to keep as it has them."""
        kept = self._spared(replica)
        if lags:
            # What has changed at the primary since the plan is another writer's decision, which the replica follows.
            planned_here, planned_there = self._plan.bases[str(replica.location)], next(iter(self._plan.bases.values()))
            kept = {split for split in kept if planned_here.get(split) != planned_there.get(split)}
        else:
            self._check(replica)
        if manifest is None:  # dropped at the primary meanwhile
            return {} if kept else {self._partition: None}
        return {self._partition: self._keeping(kept, replica, manifest)}

    def _check(self, snapshot: Snapshot) -> None:
        """Apply the policy's guards. And of two runs with different rows, the first to publish wins."""
        made = self._made.contents
        self._policy.check(snapshot, self._partition, made)
        present = snapshot.head.contents_of(self._partition)
        planned = self._plan.bases[str(snapshot.location)]
        splits = {*present, *planned, *made}
        ours = splits - self._policy.spared(splits, made)
        has_changed = any(present.get(split) != planned.get(split) for split in ours)
        if has_changed and any(present.get(split) != made.get(split) for split in ours):
            raise CheckError(
                f"{snapshot.location}: partition {self._partition} was changed by another run after this one was "
                "planned, so this one has published nothing there. Start a new run if its rows should replace those."
            )

    def _spared(self, snapshot: Snapshot) -> set[str]:
        return self._policy.spared(snapshot.head.contents_of(self._partition), self._made.contents)

    def _sound_already(self, primary: Snapshot) -> set[str]:
        """Return the splits that hold the same rows in undamaged shards. Other bytes are no reason to rewrite those."""
        same = dict(primary.head.contents_of(self._partition).items() & self._made.contents.items())
        if not same or self._plan.force or self._made.chunks:  # receipts hold only with their own shards
            return set()
        try:
            stored = primary.manifest(self._partition).splits
        except DamagedError:
            return set()
        return {split for split in sorted(same) if not self._staging.faults(stored[split].shards)}

    def _keeping(self, kept: set[str], snapshot: Snapshot, new: Manifest) -> Manifest:
        """Return `new`, with the `kept` splits as a destination has them."""
        if not kept:
            return new
        try:
            stored = snapshot.manifest(self._partition)
        except DamagedError as error:
            raise DamagedError(
                f"{error.finding} This push would lose split {list_some(sorted(kept))}.",
                "Sync the partition from another destination, or drop it and push each of its splits again.",
            ) from None
        splits = new.splits | {split: stored.splits[split] for split in sorted(kept)}
        if splits == stored.splits:
            return stored
        if splits == new.splits:
            return new
        if kept - self._made.splits.keys():
            self._check_splits_agree(splits)
        new.check_understood()
        return stored.with_splits(splits)

    def _check_splits_agree(self, splits: dict[str, Part]) -> None:
        each_split = [schemas.unify(map(schemas.load, part.schemas), name, grow=True) for name, part in splits.items()]
        where = f"partition {self._partition}, between its splits"
        schemas.unify(reversed(each_split), where, self.allow_new_columns)


def _check_homes_are_free(replica: Snapshot, primary: Snapshot, homes: list[str]) -> None:
    """Refuse to copy the partitions that hold the rows at the primary over a replica's own."""
    if taken := [name for name in homes if name in replica.head.partitions]:
        raise SpecError(
            f"{primary.location} holds these rows in partition {taken[0]}, but {replica.location} has other rows in "
            "that partition. Push to it by itself, or with another --partition."
        )
