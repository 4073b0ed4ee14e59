"""The third step: a verified partition becomes one transaction."""

import logging
from collections.abc import Iterable
from pathlib import Path

from shardmill.errors import RemovalError
from shardmill.metadata.head import Summary, Totals
from shardmill.metadata.manifest import Manifest
from shardmill.metadata.records import Record
from shardmill.pipeline.journal import record_refusal
from shardmill.pipeline.plan import Plan
from shardmill.pipeline.publication import Publication, PushPublication
from shardmill.pipeline.run import Run
from shardmill.pipeline.verify_run import Verified
from shardmill.provenance.pushed_inputs import PushedInputs
from shardmill.repo.change import Committed, Replacement, replacements
from shardmill.repo.destination import Destination
from shardmill.repo.lineage import compare
from shardmill.repo.transaction import Transaction
from shardmill.runtime.units import counted, human_size, list_some
from shardmill.spec.keys import TRANSFERS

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
    left_out: int = 0  # rows that the dataset's rules of deletion have kept out
    skipped: tuple[str, ...] = ()  # the inputs that were left out, under `max_skipped`
    warnings: tuple[str, ...] = ()
    replaced: tuple[Replacement, ...] = ()
    timings: dict[str, float] = {}  # by stage, the seconds that the run waited for it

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
        left_out = [f"Left out {counted(self.left_out, 'row')} that the dataset has deleted."] if self.left_out else []
        skipped = [f"Skipped {counted(len(self.skipped), 'input')}: {list_some(list(self.skipped), 10)}."]
        return "\n".join([summary, *left_out, *(skipped if self.skipped else []), *map(str, self.replaced)])


def publish(run: Run, verified: Verified, work: Path | None = None, pushed: PushedInputs | None = None) -> Outcome:
    """Commit the partition at every destination, unless the run is a trial."""
    plan = run.plan
    if plan.is_trial:
        left_out = sum(verified.manifest.left_out.values())
        return _outcome(
            run, [verified.manifest], warnings=verified.warnings, skipped=verified.skipped, left_out=left_out
        )
    transaction = Transaction(
        run.destinations, run.stagings, plan.settings.transfers or TRANSFERS, work, run.progress, plan.settings
    )
    for receipt in verified.receipts:
        transaction.finder.vouch(receipt.shards, receipt.obeys)
    try:
        with run.timings.waiting_for("publish"):
            committed = transaction.commit(
                PushPublication(run, verified, pushed) if pushed else Publication(run, verified)
            )
    except RemovalError:
        record_refusal(run.primary_staging, plan, by=None)
        raise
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
        reused_chunks=run.reused_chunks,
        skipped=verified.skipped,
        left_out=_left_out(verified.manifest, committed.primary.proposal.manifests.get(plan.partition)),
        warnings=(*verified.warnings, *committed.warnings, *warnings),
        replaced=tuple(replacements(committed.all, plan.spec_file)),
    )


def _left_out(made: Manifest, published: Manifest | None) -> int:
    """Those of the run itself, and those of any rule that came before its commit."""
    kept = published.splits if published else {}
    at_the_commit = (part.rows - (kept[split].rows if split in kept else 0) for split, part in made.splits.items())
    return sum(made.left_out.values()) + sum(at_the_commit)


def _warnings(plan: Plan, committed: Committed, primary: Destination) -> list[str]:
    """Say where a spec's destinations differ."""
    if plan.spec is None:
        return []
    _, *replicas = (results[-1].after for results in committed.results.values())
    differing = [replica for replica in replicas if replica.head.snapshot != committed.primary.snapshot]
    differences = [found for replica in differing for found in compare(primary.current_snapshot(), replica)]
    return [f"{found.location}: {found.text}." for found in differences]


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
        "timings": {stage: round(seconds, 3) for stage, seconds in run.timings.seconds.items()},
        "destinations": {key: str(destination.location) for key, destination in run.destinations.items()},
    }
    return Outcome.model_validate(facts | details)
