"""Checks of a partition: the spec's `checks`, the number of shards, and the spelling of its name."""

import logging
import math
from collections.abc import Collection, Iterable
from datetime import datetime

from shardmill.arrow import schemas
from shardmill.errors import CheckError, SpecError
from shardmill.metadata.head import Head, Summary, Totals
from shardmill.metadata.manifest import Manifest, Receipt, merged_columns
from shardmill.metadata.outliers import OutlierFinder
from shardmill.names import MAX_SHARDS
from shardmill.parquet.decoding import count_leaves
from shardmill.pipeline.plan import Plan
from shardmill.repo.snapshot import Snapshot
from shardmill.runtime.units import counted, human_size
from shardmill.sources.generator import GeneratorSource
from shardmill.spec.periods import name_of, period_of, readings

log = logging.getLogger(__name__)

_PAGE_ALLOWANCE = 64  # bytes of headers that a leaf column takes in a row group, however few its values
_MARGIN = 1.1  # a shard ends on a row group, so it may fall short of its size
_EXAMPLE = datetime(2026, 1, 5, 14)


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


def apply_checks(plan: Plan, manifest: Manifest, primary: Head, has_skipped: bool) -> None:
    """Raise a `CheckError` if the partition is not as the spec's `checks` expect. A trial has only some of its rows."""
    checks = plan.settings.checks
    totals = Summary.of(manifest).totals
    least = int(not (plan.may_be_empty or has_skipped)) if checks.min_rows is None else checks.min_rows
    if totals.rows + sum(manifest.left_out.values()) < least and not plan.is_trial:
        raise CheckError(
            f"partition {plan.partition}: expected at least {counted(least, 'row')} (`min_rows`), "
            f"found {totals.rows:,}."
        )
    _check_ratio(plan, manifest)
    _check_usual(plan, totals, primary)


def _check_usual(plan: Plan, totals: Totals, primary: Head) -> None:
    checks = plan.settings.checks
    finder = OutlierFinder({name: one.totals for name, one in primary.partitions.items() if one.totals.rows})
    rows_factor = None if plan.is_trial else checks.max_rows_factor
    if outlier := finder.find(plan.partition, totals, rows_factor, checks.max_ratio_factor):
        phrase = {"rows": "a row count of {:,.0f}", "ratio": "a size ratio of {:.3f}"}[outlier.measure]
        raise CheckError(
            f"partition {plan.partition}: expected {phrase.format(outlier.usual)}, the median of {outlier.neighbours} "
            f"neighbouring partitions, to within a factor of {outlier.factor:g} (`max_{outlier.measure}_factor`), "
            f"found {phrase.format(outlier.found)}."
        )


def _check_ratio(plan: Plan, manifest: Manifest) -> None:
    """On the pages alone: a tiny partition is mostly footer, and is none the worse for it."""
    limit = plan.settings.checks.max_size_ratio
    columns = merged_columns(part.columns for part in manifest.splits.values())
    raw = sum(stats.raw for stats in columns.values())
    pages = sum(stats.stored for stats in columns.values())
    if not limit or not raw:
        return
    leaves = max(count_leaves(schemas.load(schema)) for schema in manifest.schemas)
    headers = _PAGE_ALLOWANCE * leaves * sum(len(shard.groups) for shard in manifest.shards)
    if pages - headers > limit * raw:
        name, worst = max(columns.items(), key=lambda item: item[1].stored - limit * item[1].raw)
        raise CheckError(
            f"partition {plan.partition}: expected a size ratio of at most {limit:g} (`max_size_ratio`), found "
            f"{pages / raw:.3f}: {human_size(pages)} stored for {human_size(raw)} raw, of which column "
            f"{schemas.quoted(name)} is {human_size(worst.stored)} for {human_size(worst.raw)}."
        )


def check_same_code(receipts: Iterable[Receipt]) -> None:
    """Refuse chunks that differ in a file which the plan does not know, since it is imported or read only later."""
    first: dict[str, tuple[str, int]] = {}
    for receipt in receipts:
        for name, digest in (receipt.dependencies.modules | receipt.dependencies.read).items():
            known, chunk = first.setdefault(name, (digest, receipt.chunk))
            if digest != known:
                raise CheckError(
                    f"chunks {chunk} and {receipt.chunk} were made with different versions of {name}: it was edited "
                    "during the run, or workers have different copies of it. Nothing was published.",
                    "A new run keeps the chunks that were made with the file as it is now. --keep-finished keeps all.",
                )


class Twins:
    """Refuses two chunks with the very same rows, as when a generator draws them from a seed of its own."""

    def __init__(self, plan: Plan, receipts: Iterable[Receipt]) -> None:
        self._plan = plan
        self._chunks: dict[str, int] = {}  # by row sum
        for receipt in receipts:
            self.check(receipt)

    def check(self, receipt: Receipt) -> None:
        twin = self._chunks.setdefault(receipt.row_sum, receipt.chunk) if receipt.row_sum else receipt.chunk
        if twin != receipt.chunk and not self._plan.keeps_twins:
            raise CheckError(
                f"chunks {min(twin, receipt.chunk)} and {max(twin, receipt.chunk)} of partition {self._plan.partition} "
                "have the very same rows, which would be doubled. Nothing was published.",
                "Draw each chunk's rows from `chunk.seed` or `chunk.index`. If the rows are meant to repeat, set "
                "`source.keep_twins: true`; the finished chunks are kept.",
            )


def warn_of_size(plan: Plan, first: Receipt) -> None:
    """Speak up after the first of several chunks if the partition looks too large, unless the plan has done so."""
    warning = commit_size_warning(plan, [first])
    if warning and len(plan.source.chunks) > 1 and not commit_size_warning(plan, []):
        log.warning("%s", warning)


def commit_size_warning(plan: Plan, receipts: Collection[Receipt]) -> str | None:
    """Judge the whole partition by these of its chunks. With none, each split of each chunk counts as one shard."""
    limits = (destination.location.scheme.shards_a_commit for destination in plan.settings.destinations.values())
    limit = min(filter(None, limits), default=None)
    if limit is None:
        return None
    chunks = plan.source.chunks
    least = len(chunks) * len(plan.settings.splits)
    known_weight = sum(max(1, plan.weight(receipt.chunk)) for receipt in receipts)
    whole_weight = sum(max(1, plan.weight(chunk)) for chunk in chunks)
    made = sum(len(receipt.shards) for receipt in receipts)
    shards = round(made * whole_weight / known_weight) if receipts else least
    if shards <= limit:
        return None
    return (
        f"Partition {plan.partition} comes to about {shards:,} shards, which are published in one commit. The Hub "
        f"gives a commit 60 seconds, and may not manage more than {limit}. {_size_advice(plan, receipts, least, limit)}"
    )


def _size_advice(plan: Plan, receipts: Collection[Receipt], least: int, limit: int) -> str:
    is_generated = isinstance(plan.source, GeneratorSource)
    if least <= limit:
        largest = max(
            sum(shard.size for shard in part.shards) for receipt in receipts for part in receipt.splits.values()
        )
        size = largest / (limit // least)
    elif not is_generated:  # files are grouped into chunks by `shard_size`
        size = plan.settings.shard_size * least / limit
    else:
        most = max(1, limit // len(plan.settings.splits))
        return f"No shard spans two chunks, so use at most {most} larger ones, or more partitions."
    return f"`shard_size: {_rounded_up(_MARGIN * size)}` would do, or more partitions."


def _rounded_up(size: float) -> str:
    return f"{math.ceil(size / 1e6)}MB" if size >= 1e7 else f"{math.ceil(size / 1e3)}kB"


def spelling_warnings(plan: Plan, primary: Snapshot) -> list[str]:
    """Speak up if a scheduled spec's new partition is a date that its own runs would spell otherwise."""
    is_odd = (
        readings(plan.partition) and not period_of(plan.partition) and plan.partition not in primary.head.partitions
    )
    if not (is_odd and plan.scheduled_by):
        return []
    return [
        f"Partition {plan.partition} looks like a mistyped date. This spec's own runs name theirs like "
        f"{name_of(_EXAMPLE, plan.scheduled_by)}."
    ]
