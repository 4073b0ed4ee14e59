"""The checks that a spec asks for, and the limit on its shards. Each says what it expected and what it found."""

import logging
import statistics
from bisect import bisect
from collections.abc import Sequence

from shardmill.arrow import schemas
from shardmill.errors import CheckError, SpecError
from shardmill.metadata.head import Head, Summary, Totals
from shardmill.metadata.manifest import Manifest, merged_columns
from shardmill.names import MAX_SHARDS
from shardmill.parquet.decoding import leaves_of
from shardmill.pipeline.plan import Plan
from shardmill.runtime.units import counted, human_size
from shardmill.sources.generator import GeneratorSource

log = logging.getLogger(__name__)

_PAGE_ALLOWANCE = 64  # bytes of headers that a leaf column takes in a row group, however few its values
_RECENT_PARTITIONS = 7
_LEAST_HISTORY = 3  # fewer partitions say too little about what is usual


def check_shard_limit(plan: Plan) -> None:
    """Speak up before the work, and not after it, if a shard for each split of each new chunk would be too many."""
    kept = {receipt.chunk: len(receipt.shards) for receipt in plan.kept}
    shards = sum(kept.get(chunk, len(plan.settings.splits)) for chunk in plan.chunks)
    if shards <= MAX_SHARDS and len(plan.chunks) <= MAX_SHARDS:
        return
    finding = (
        f"partition {plan.partition} has {len(plan.chunks):,} chunks, which may well make {shards:,} shards; the limit "
        f"is {MAX_SHARDS:,} of each."
    )
    if plan.kept and plan.incremental:
        raise SpecError(finding, "Use larger chunks, and run with --force to group all the inputs anew.")
    if isinstance(plan.source, GeneratorSource) and plan.source.items:
        raise SpecError(finding, "Raise `items_per_chunk`.")
    log.warning("The %s Use fewer chunks, unless most of them have rows for only one split.", finding)


def apply_checks(plan: Plan, manifest: Manifest, primary: Head) -> None:
    """Raise a `CheckError` if the partition is not as the spec's `checks` expect. A trial has only some of its rows."""
    checks = plan.settings.checks
    totals = Summary.of(manifest).totals
    if totals.rows < checks.min_rows and not plan.is_trial:
        raise CheckError(
            f"partition {plan.partition}: expected at least {counted(checks.min_rows, 'row')} (`min_rows`), "
            f"found {totals.rows:,}."
        )
    _check_ratio(plan, manifest)
    recent = _recent(primary, plan.partition)
    if checks.max_rows_factor and not plan.is_trial:
        usual_rows = [other.rows for other in recent]
        _check_usual(
            plan.partition, "max_rows_factor", checks.max_rows_factor, "a row count of {:,.0f}", totals.rows, usual_rows
        )
    if checks.max_ratio_factor and totals.ratio:
        usual_ratios = [other.ratio for other in recent if other.ratio]
        _check_usual(
            plan.partition,
            "max_ratio_factor",
            checks.max_ratio_factor,
            "a size ratio of {:.3f}",
            totals.ratio,
            usual_ratios,
        )


def _recent(head: Head, partition: str) -> list[Totals]:
    """Return the partitions with rows whose names come just before this one's or, where those are few, just after."""
    names = sorted(name for name, summary in head.partitions.items() if name != partition and summary.totals.rows)
    first = max(0, bisect(names, partition) - _RECENT_PARTITIONS)
    return [head.partitions[name].totals for name in names[first : first + _RECENT_PARTITIONS]]


def _check_usual(partition: str, key: str, factor: float, phrase: str, found: float, recent: Sequence[float]) -> None:
    if len(recent) < _LEAST_HISTORY:
        return
    usual = statistics.median(recent)
    if not usual / factor <= found <= usual * factor:
        raise CheckError(
            f"partition {partition}: expected {phrase.format(usual)}, the median of {len(recent)} recent partitions, "
            f"to within a factor of {factor:g} (`{key}`), found {phrase.format(found)}."
        )


def _check_ratio(plan: Plan, manifest: Manifest) -> None:
    """On the pages alone: a tiny partition is mostly footer, and is none the worse for it."""
    limit = plan.settings.checks.max_size_ratio
    columns = merged_columns(part.columns for part in manifest.splits.values())
    raw = sum(stats.raw for stats in columns.values())
    pages = sum(stats.stored for stats in columns.values())
    if not limit or not raw:
        return
    leaves = max(sum(map(len, leaves_of(schemas.load(schema)).values())) for schema in manifest.schemas)
    headers = _PAGE_ALLOWANCE * leaves * sum(len(shard.groups) for shard in manifest.shards)
    if pages - headers > limit * raw:
        name, worst = max(columns.items(), key=lambda item: item[1].stored - limit * item[1].raw)
        raise CheckError(
            f"partition {plan.partition}: expected a size ratio of at most {limit:g} (`max_size_ratio`), found "
            f"{pages / raw:.3f}: {human_size(pages)} stored for {human_size(raw)} raw, of which column "
            f"{schemas.quoted(name)} is {human_size(worst.stored)} for {human_size(worst.raw)}."
        )
