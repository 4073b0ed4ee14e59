"""Publishing: a verified partition becomes one transaction."""

import logging
from collections.abc import Collection, Iterable
from pathlib import Path

from shardmill.errors import CheckError, DamagedError, SpecError
from shardmill.metadata.head import Summary, Totals
from shardmill.metadata.manifest import Manifest, Part
from shardmill.pipeline.outcome import Outcome
from shardmill.pipeline.plan import Plan
from shardmill.pipeline.run import Run
from shardmill.pipeline.verify import Verified
from shardmill.repo.change import Change, Wanted
from shardmill.repo.comparison import compare
from shardmill.repo.destination import Destination
from shardmill.repo.proposals import Committed
from shardmill.repo.replacements import replacements
from shardmill.repo.snapshot import Snapshot
from shardmill.repo.transaction import Transaction
from shardmill.tables import schemas
from shardmill.units import listed

log = logging.getLogger(__name__)


def publish(run: Run, verified: Verified, work: Path | None = None, reused_chunks: int = 0) -> Outcome:
    """Commit the partition at every destination, unless the run is a trial."""
    plan = run.plan
    if plan.is_trial:
        return _outcome(run, [verified.manifest], reused_chunks=reused_chunks, warnings=verified.warnings)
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


class Publication(Change):
    """The change that a run makes: at each destination, what its plan's write policy would do there alone."""

    def __init__(self, run: Run, made: Manifest) -> None:
        self._plan = run.plan
        self._staging = run.primary_staging
        self._made = made
        self.operation = run.plan.policy.operation
        self.allow_new_columns = run.plan.settings.allow_new_columns

    def spec_of(self, partition: str) -> str | None:
        return self._plan.spec

    def at_primary(self, primary: Snapshot) -> Wanted:
        plan, made = self._plan, self._made
        if homes := plan.policy.homes(primary.head, plan.partition):
            return {home: primary.manifest(home) for home in homes}
        if plan.policy.contents.keys() - made.splits.keys():  # nothing was made, since other partitions had the rows
            raise CheckError(f"{primary.location}: the partition that held these rows has just changed. Push again.")
        self._check(primary)
        stored = self._stored(primary)
        if stored is None:
            return {plan.partition: made}
        same = {split for split, content in made.contents.items() if stored.contents.get(split) == content}
        # The same rows in other bytes are no reason to rewrite anything, unless the old bytes are damaged.
        sound = {
            split for split in sorted(same) if not plan.force and not self._staging.faults(stored.splits[split].shards)
        }
        kept = sound | plan.policy.spared(stored.splits, made.contents)
        return {plan.partition: self._merged(stored, kept, made)}

    def at_replica(self, replica: Snapshot, primary: Snapshot, wanted: Wanted, lagging: Collection[str]) -> Wanted:
        plan = self._plan
        homes = plan.policy.homes(replica.head, plan.partition)
        if plan.partition in replica.head.partitions and plan.partition not in wanted:
            homes = [plan.partition]  # it is named after these very rows
        if homes:  # the replica has these rows already, and at most lags in the partitions that hold them
            return {name: manifest for name, manifest in wanted.items() if name in homes and name in lagging}
        adapted = {}
        for name, manifest in wanted.items():
            if name in lagging or manifest is None:
                adapted[name] = manifest
            elif name == plan.partition:
                self._check(replica)
                spared = plan.policy.spared(replica.head.contents_of(name), self._made.contents)
                adapted[name] = self._merged(replica.manifest(name), spared, manifest) if spared else manifest
            elif name not in replica.head.partitions:
                adapted[name] = manifest
            else:
                raise SpecError(
                    f"{primary.location} holds these rows in partition {name}, but {replica.location} has other rows "
                    "in that partition. Push to it by itself, or with another --partition."
                )
        plan.policy.check_copies(replica, primary, adapted)
        return adapted

    def _check(self, snapshot: Snapshot) -> None:
        """Apply the policy's guards. And of two runs with different rows, the first to publish wins."""
        plan, made = self._plan, self._made.contents
        plan.policy.check(snapshot, plan.partition, made)
        present = snapshot.head.contents_of(plan.partition)
        planned = plan.bases[str(snapshot.location)]
        splits = {*present, *planned, *made}
        ours = splits - plan.policy.spared(splits, made)
        has_changed = any(present.get(split) != planned.get(split) for split in ours)
        if has_changed and any(present.get(split) != made.get(split) for split in ours):
            raise CheckError(
                f"{snapshot.location}: partition {plan.partition} was changed by another run after this one was "
                "planned, so this one has published nothing there. Start a new run if its rows should replace those."
            )

    def _stored(self, primary: Snapshot) -> Manifest | None:
        """Return the partition's manifest, if any of it might be kept."""
        plan, made = self._plan, self._made.contents
        present = primary.head.contents_of(plan.partition)
        spared = plan.policy.spared(present, made)
        if not spared and not present.items() & made.items():
            return None
        try:
            return primary.manifest(plan.partition)
        except DamagedError as error:
            if not spared:
                return None  # ours takes its place
            raise DamagedError(
                f"{str(error).partition(' Run or push')[0]} This push would lose split {listed(sorted(spared))}. Sync "
                f"the partition from another destination, or drop it and push each of its splits again."
            ) from None

    def _merged(self, stored: Manifest, kept: Collection[str], new: Manifest) -> Manifest:
        """Return `new` with some splits taken from `stored` instead."""
        if not kept:
            return new
        splits = new.splits | {split: stored.splits[split] for split in sorted(kept)}
        if splits == new.splits and splits != stored.splits:
            return new
        if set(kept) - self._made.splits.keys():
            self._check_splits_agree(splits)
        new.check_understood()
        return stored.with_splits(splits)

    def _check_splits_agree(self, splits: dict[str, Part]) -> None:
        each_split = [
            schemas.unified(map(schemas.load, part.schemas), name, grow=True) for name, part in splits.items()
        ]
        where = f"partition {self._plan.partition}, between its splits"
        schemas.unified(reversed(each_split), where, self._plan.settings.allow_new_columns)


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
    _, *replicas = (results[-1].after for results in committed.results.values())
    differing = [replica for replica in replicas if replica.head.snapshot != committed.primary.snapshot]
    differences = [found for replica in differing for found in compare(primary.current(), replica)]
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
