"""Verifying a run before it publishes. A failed check says what it expected and what it found."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass

from pyarrow import types

from shardmill.errors import CheckError, SpecError
from shardmill.metadata.manifest import Manifest, Part, Receipt, merged_columns
from shardmill.names import MAX_SHARDS
from shardmill.parquet.decoding import leaves_of
from shardmill.pipeline.plan import Plan
from shardmill.pipeline.run import Run
from shardmill.progress import Progress
from shardmill.repo.guards import check_fits, shard_faults
from shardmill.repo.log import Log
from shardmill.tables import schemas
from shardmill.threads import each
from shardmill.units import counted, human_size, listed

log = logging.getLogger(__name__)

_PAGE_ALLOWANCE = 64  # bytes of headers that a leaf column takes in a row group, however few its values
_MANY_SHARDS = 1000


@dataclass(frozen=True)
class Verified:
    """A manifest that may be published, and warnings about it."""

    manifest: Manifest
    warnings: tuple[str, ...] = ()


def verify(run: Run, receipts: Mapping[int, Receipt]) -> Verified:
    plan = run.plan
    manifest = _gather(plan, receipts)
    rows = _check_counts(plan, manifest, receipts)
    may_differ = plan.settings.allow_new_columns or plan.source.columns_may_differ
    schemas.unified(map(schemas.load, manifest.schemas), f"partition {plan.partition}, between its chunks", may_differ)
    _check_ratio(plan, manifest)

    def check_destination(key: str) -> None:
        destination = run.destinations[key]
        snapshot = destination.writable()
        check_fits(snapshot, {plan.partition: manifest}, plan.settings.allow_new_columns)
        if faults := run.stagings[key].faults(manifest.shards, Log(snapshot)):
            raise shard_faults(destination.location, faults)

    each(check_destination, run.destinations)
    warnings = _warnings(plan, manifest, receipts)
    for warning in warnings:
        log.warning("%s", warning)
    shards, destinations = counted(len(manifest.shards), "shard"), counted(len(run.destinations), "destination")
    run.progress(Progress(f"Verified {counted(rows, 'row')} in {shards} at {destinations}."))
    return Verified(manifest, tuple(warnings))


def verify_stored(run: Run) -> Verified:
    """Verify a run whose chunks were made by other processes."""
    return verify(run, run.journal().receipts(run.plan, range(run.plan.chunks)))


def _gather(plan: Plan, receipts: Mapping[int, Receipt]) -> Manifest:
    if absent := [str(index) for index in range(plan.chunks) if index not in receipts]:
        raise CheckError(f"expected receipts for {plan.chunks:,} chunks, found none for chunk {listed(absent)}.")
    parts: dict[str, list[Part]] = {}
    for index in range(plan.chunks):
        for split, part in receipts[index].splits.items():
            parts.setdefault(split, []).append(part)
    splits = {split: plan.policy.labelled(split, Part.join(parts[split])) for split in sorted(parts)}
    return Manifest(partition=plan.partition, splits=splits)


def _check_counts(plan: Plan, manifest: Manifest, receipts: Mapping[int, Receipt]) -> int:
    """Return the number of rows."""
    where = f"partition {plan.partition}"
    generated = sum(receipt.rows for receipt in receipts.values())
    stored = sum(shard.rows for shard in manifest.shards)
    if generated != stored:
        raise CheckError(f"{where}: expected the {generated:,} rows generated, found {stored:,} in its shards.")
    if stored < plan.settings.checks.min_rows and not plan.is_trial:
        raise CheckError(
            f"{where}: expected at least {plan.settings.checks.min_rows:,} rows (`min_rows`), found {stored:,}. "
            "Nothing was published."
        )
    if len(manifest.shards) > MAX_SHARDS:
        raise SpecError(
            f"{where} has {len(manifest.shards):,} shards; the limit is {MAX_SHARDS:,}. Raise `shard_size`."
        )
    return stored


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
            f"{schemas.quoted(name)} is {human_size(worst.stored)} for {human_size(worst.raw)}. Nothing was published."
        )


def _warnings(plan: Plan, manifest: Manifest, receipts: Mapping[int, Receipt]) -> list[str]:
    columns = merged_columns(part.columns for part in manifest.splits.values())
    warnings = [
        f"Column {schemas.quoted(name)} is float64, but float32 would lose nothing. Declaring `dtype: float32` would "
        f"save {human_size(stats.raw / 2)} of its {human_size(stats.raw)} raw."
        for name, stats in columns.items()
        if all(name in receipt.fits_float32 for receipt in receipts.values() if receipt.rows)
    ]
    fields = {field.name: field.type for schema in manifest.schemas for field in schemas.load(schema)}
    warnings += [
        f"Column {schemas.quoted(name)} holds a map, which `datasets` cannot load. Use a list of structs if it must."
        for name, kind in fields.items()
        if types.is_nested(kind) and "map<" in str(kind)
    ]
    if not manifest.shards:
        warnings.append(f"Partition {plan.partition} has no rows.")
    warnings += [
        f"Column {schemas.quoted(name)} is named like the folders; read globs with hive partitioning turned off."
        for name in fields
        if name.lower() == "partition"  # DuckDB ignores case
    ]
    goes_to_hub = any(destination.kind == "hub" for destination in plan.settings.destinations.values())
    if goes_to_hub and len(manifest.shards) > _MANY_SHARDS:
        warnings.append(
            f"{len(manifest.shards):,} shards are many for one Hub commit. Use larger shards or more partitions."
        )
    return warnings
