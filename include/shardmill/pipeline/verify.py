"""Verifying a run before it publishes. A failed check says what it expected and what it found."""

import logging
from collections.abc import Mapping

from pyarrow import types

from shardmill.errors import CheckError, SpecError
from shardmill.metadata.manifest import Manifest, Part, Receipt, merged_columns
from shardmill.names import MAX_SHARDS
from shardmill.parquet.decoding import leaves_of
from shardmill.pipeline.plan import Plan, Run
from shardmill.pipeline.receipts import find_receipts
from shardmill.stores.base import Staging
from shardmill.stores.commits import check_fits, shard_faults
from shardmill.stores.snapshots import read_snapshot
from shardmill.tables import schemas
from shardmill.threads import each
from shardmill.units import human_size, listed

log = logging.getLogger(__name__)

_PAGE_ALLOWANCE = 64  # bytes of headers that a leaf column takes in a row group, however few its values
_MANY_SHARDS = 1000


def gather(plan: Plan, receipts: Mapping[int, Receipt]) -> Manifest:
    if absent := [str(index) for index in range(plan.chunks) if index not in receipts]:
        raise CheckError(f"expected receipts for {plan.chunks:,} chunks, found none for chunk {listed(absent)}.")
    parts: dict[str, list[Part]] = {}
    for index in range(plan.chunks):
        for split, part in receipts[index].splits.items():
            parts.setdefault(split, []).append(part)
    splits = {split: Part.join(parts[split]) for split in sorted(parts)}
    if pushed := plan.pushed:
        for split in splits.keys() & pushed.contents.keys():
            known = {"content": pushed.contents[split], "inputs": tuple(pushed.files.get(split, {}).values())}
            splits[split] = splits[split].model_copy(update=known)
    return Manifest(partition=plan.partition, splits=splits)


def verify(run: Run, receipts: Mapping[int, Receipt]) -> tuple[Manifest, list[str]]:
    """The manifest that may be published, and warnings about it."""
    plan, manifest = run.plan, gather(run.plan, receipts)
    where = f"partition {plan.partition}"
    generated, stored = sum(receipt.rows for receipt in receipts.values()), sum(s.rows for s in manifest.shards)
    if generated != stored:
        raise CheckError(f"{where}: expected the {generated:,} rows generated, found {stored:,} in its shards.")
    if stored < plan.settings.checks.min_rows and not plan.trial:
        raise CheckError(
            f"{where}: expected at least {plan.settings.checks.min_rows:,} rows (`min_rows`), found {stored:,}. "
            "Nothing was published."
        )
    if len(manifest.shards) > MAX_SHARDS:
        raise SpecError(
            f"{where} has {len(manifest.shards):,} shards; the limit is {MAX_SHARDS:,}. Raise `shard_size`."
        )
    grow = plan.settings.allow_new_columns
    schemas.unified(map(schemas.load, manifest.schemas), f"{where}, between its chunks", grow or bool(plan.inputs))
    _check_ratio(plan, manifest)

    def check_destination(staging: Staging) -> None:
        check_fits(read_snapshot(staging.store), {plan.partition: manifest}, grow or staging is not run.first)
        if faults := staging.faults(manifest.shards):
            raise shard_faults(staging.store, faults)

    each(check_destination, run.stagings.values())
    warnings = _warnings(plan, manifest, receipts)
    for warning in warnings:
        log.warning("%s", warning)
    log.info("Verified %s rows in %d shards at %d destinations.", f"{stored:,}", len(manifest.shards), len(run.stores))
    return manifest, warnings


def verify_stored(run: Run) -> Manifest:
    """For a run whose chunks were made by other processes."""
    return verify(run, find_receipts(run, range(run.plan.chunks)))[0]


def _check_ratio(plan: Plan, manifest: Manifest) -> None:
    """On the pages alone: a tiny partition is mostly footer, and is none the worse for it."""
    limit, columns = plan.settings.checks.max_size_ratio, merged_columns(p.columns for p in manifest.splits.values())
    raw, pages = sum(stats.raw for stats in columns.values()), sum(stats.stored for stats in columns.values())
    if not limit or not raw:
        return
    leaves = max(sum(map(len, leaves_of(schemas.load(schema)).values())) for schema in manifest.schemas)
    if pages - _PAGE_ALLOWANCE * leaves * sum(len(shard.groups) for shard in manifest.shards) > limit * raw:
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
        if all(name in receipt.wide for receipt in receipts.values() if receipt.rows)
    ]
    fields = {field.name: field.type for schema in manifest.schemas for field in schemas.load(schema)}
    warnings += [
        f"Column {schemas.quoted(name)} holds a map, which `datasets` cannot load. Use a list of structs if it must."
        for name, kind in fields.items()
        if types.is_nested(kind) and "map<" in str(kind)
    ]
    if not manifest.shards:
        warnings.append(f"Partition {plan.partition} has no rows.")
    if "partition" in fields:
        warnings.append('Column "partition" is named like the folders; read globs with hive partitioning turned off.')
    if len(manifest.shards) > _MANY_SHARDS and any(
        entry.kind == "hub" for entry in plan.settings.destinations.values()
    ):
        warnings.append(
            f"{len(manifest.shards):,} shards are many for one Hub commit. Use larger shards or more partitions."
        )
    return warnings
