"""Publishing: a verified partition becomes one transaction."""

import logging
from collections.abc import Iterable
from pathlib import Path

from shardmill.metadata.head import Summary, Totals
from shardmill.metadata.manifest import Manifest
from shardmill.pipeline.outcome import Outcome
from shardmill.pipeline.plan import Plan
from shardmill.pipeline.publication import Publication
from shardmill.pipeline.run import Run
from shardmill.pipeline.verify_run import Verified
from shardmill.repo.comparison import compare
from shardmill.repo.destination import Destination
from shardmill.repo.proposals import Committed
from shardmill.repo.replacements import replacements
from shardmill.repo.transaction import Transaction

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
