"""Publishing: a verified partition becomes one transaction."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from shardmill.errors import CheckError
from shardmill.metadata.head import Summary, Totals
from shardmill.metadata.manifest import Manifest
from shardmill.pipeline.outcome import Outcome
from shardmill.pipeline.policies import Contents
from shardmill.pipeline.run import Run
from shardmill.pipeline.verify import Verified
from shardmill.repo.commits import Result
from shardmill.repo.destination import Wanted
from shardmill.repo.snapshot import Snapshot
from shardmill.repo.transaction import Change, Transaction
from shardmill.tables import schemas


def publish(run: Run, verified: Verified, work: Path | None = None, reused_chunks: int = 0) -> Outcome:
    """Commit the partition at every destination, unless the run is a trial."""
    if run.plan.is_trial:
        return _outcome(run, [verified.manifest], {}, verified.warnings, reused_chunks)
    transaction = Transaction(run.destinations, run.stagings, run.plan.settings.transfers, work, run.progress)
    results = transaction.commit(Publication(run, verified.manifest))
    manifests = filter(None, next(iter(results.values())).wanted.values())
    return _outcome(run, manifests, results, verified.warnings, reused_chunks)


@dataclass
class Publication(Change):
    """The change that a run makes, by its plan's write policy."""

    run: Run
    made: Manifest

    def __post_init__(self) -> None:
        self.allow_new_columns = self.run.plan.settings.allow_new_columns

    def at_primary(self, primary: Snapshot) -> Wanted:
        plan = self.run.plan
        if homes := plan.policy.homes(primary.head, plan.partition):
            return {home: primary.manifest(home) for home in homes}
        plan.policy.check(primary, plan.partition, self.made.contents)
        self._check_unchanged(primary, self.made.contents)
        return {plan.partition: self._merged(primary)}

    def _check_unchanged(self, snapshot: Snapshot, made: Contents) -> None:
        """Of two runs with different rows, the first to publish wins."""
        plan = self.run.plan
        present = snapshot.head.contents_of(plan.partition)
        planned = plan.bases[str(snapshot.location)]
        splits = {*present, *planned, *made}
        ours = splits - plan.policy.spared(splits, made)
        if any(present.get(s) != planned.get(s) for s in ours) and any(present.get(s) != made.get(s) for s in ours):
            raise CheckError(
                f"{snapshot.location}: partition {plan.partition} was changed by another run after this one was "
                "planned, so this one has published nothing there. Start a new run if its rows should replace those."
            )

    def _merged(self, primary: Snapshot) -> Manifest:
        """Return the manifest that the partition should have, given what it has now."""
        plan, made = self.run.plan, self.made
        present = primary.head.contents_of(plan.partition)
        spared = plan.policy.spared(present, made.contents)
        same = {split for split, content in made.contents.items() if present.get(split) == content and not plan.force}
        if not spared and not same:
            return made
        stored = primary.manifest(plan.partition).splits
        # The same rows in other bytes are no reason to rewrite anything, unless the old bytes are damaged.
        sound = {split for split in sorted(same) if not self.run.primary_staging.faults(stored[split].shards)}
        splits = made.splits | {split: stored[split] for split in sorted(spared | sound)}
        if spared:
            each_split = [
                schemas.unified(map(schemas.load, part.schemas), name, grow=True) for name, part in splits.items()
            ]
            where = f"partition {plan.partition}, between its splits"
            schemas.unified(reversed(each_split), where, plan.settings.allow_new_columns)
        return Manifest(partition=plan.partition, splits=dict(sorted(splits.items())))


def _outcome(
    run: Run, manifests: Iterable[Manifest], results: Mapping[str, Result], warnings: tuple[str, ...], reused: int
) -> Outcome:
    summaries = {manifest.partition: Summary.of(manifest) for manifest in manifests}
    totals = Totals.of(summary.totals for summary in summaries.values())
    primary = next(iter(results.values()), None)
    return Outcome(
        partition=", ".join(summaries),
        changed=bool(primary and primary.changed),
        rows=totals.rows,
        shards=totals.shards,
        raw_bytes=totals.raw,
        stored_bytes=totals.stored,
        ratio=totals.ratio,
        destinations={key: str(destination.location) for key, destination in run.destinations.items()},
        snapshot=primary.after.head.snapshot if primary else None,
        links={key: link for key, result in results.items() if (link := result.after.storage.link())},
        reused_chunks=reused,
        warnings=warnings,
    )
