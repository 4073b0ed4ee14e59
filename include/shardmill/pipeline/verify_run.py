"""Verifying a run before it publishes. A failed check says what it expected and what it found."""

import logging
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

from pyarrow import types

from shardmill.arrow import schemas
from shardmill.convert.passed_on import check_labels_agree
from shardmill.errors import CheckError, SpecError
from shardmill.metadata.head import Head
from shardmill.metadata.ledger import LedgerPart, unpack_keys
from shardmill.metadata.manifest import Manifest, Part, Receipt, SpecRecipe, merged_columns, with_receipts
from shardmill.names import MAX_SHARDS
from shardmill.pipeline.checks import Twins, apply_checks, check_same_code, commit_size_warning
from shardmill.pipeline.column_checks import check_partition_columns
from shardmill.pipeline.journal import record_refusal
from shardmill.pipeline.plan import Plan
from shardmill.pipeline.run import Run
from shardmill.provenance.intake import OF_A_RUN, Intake
from shardmill.repo.destination import Destination
from shardmill.repo.guards import check_fits, shard_faults
from shardmill.repo.log import Log
from shardmill.runtime.progress import Progress
from shardmill.runtime.threads import parallel_map
from shardmill.runtime.units import counted, human_size, list_some
from shardmill.sources.file_tables import SharedColumns
from shardmill.sources.files import FileSource
from shardmill.sources.generator import GeneratorSource
from shardmill.sources.memory import MemorySource

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Verified:
    """A manifest that may be published, and warnings about it."""

    manifest: Manifest
    warnings: tuple[str, ...] = ()
    receipts: tuple[Receipt, ...] = ()
    ledger_parts: Sequence[LedgerPart] = ()  # that the manifest names
    skipped: tuple[str, ...] = ()


def verify(run: Run, receipts: Mapping[int, Receipt] | None = None) -> Verified:
    """Without `receipts`, the chunks were made by other processes, and their receipts are read from the primary."""
    with run.timings.waiting_for("verify"):
        return _verify(run, run.journal().receipts(run.plan, run.plan.chunks) if receipts is None else receipts)


def _verify(run: Run, receipts: Mapping[int, Receipt]) -> Verified:
    plan = run.plan
    if "code" in plan.basis:
        check_same_code(receipts.values())
    Twins(plan, receipts.values())
    intake = plan.intake.with_fates(receipts.values())
    manifest = _gather(plan, intake, receipts)
    skipped = _check_skips(plan, receipts)
    rows = _check_counts(plan, manifest, receipts)
    may_differ = plan.settings.allow_new_columns or plan.source.columns_may_differ
    schemas.unify(map(schemas.load, manifest.schemas), f"partition {plan.partition}, between its chunks", may_differ)
    if isinstance(plan.source, FileSource):
        _check_no_stray_chunk(plan.source, receipts, plan.settings.columns)
    if isinstance(plan.source, GeneratorSource) and plan.source.dataset:
        check_labels_agree([schemas.load(text) for text in manifest.schemas], plan.known_types)
    snapshots = dict(
        zip(run.destinations, parallel_map(Destination.snapshot_for_writing, run.destinations.values()), strict=True)
    )
    _apply_checks(run, manifest, receipts, next(iter(snapshots.values())).head)

    def check_destination(key: str) -> None:
        destination, snapshot = run.destinations[key], snapshots[key]
        check_fits(snapshot, {plan.partition: manifest}, plan.settings.allow_new_columns)
        if faults := run.stagings[key].faults(manifest.shards, Log(snapshot)):
            raise shard_faults(destination.location, faults)

    parallel_map(check_destination, run.destinations)
    warnings = _warnings(plan, manifest, receipts)
    for warning in warnings:
        log.warning("%s", warning)
    shards, destinations = counted(len(manifest.shards), "shard"), counted(len(run.destinations), "destination")
    run.progress(Progress(f"Verified {counted(rows, 'row')} in {shards} at {destinations}."))
    return Verified(manifest, (*plan.warnings, *warnings), tuple(receipts.values()), intake.parts, skipped)


def _apply_checks(run: Run, manifest: Manifest, receipts: Mapping[int, Receipt], primary: Head) -> None:
    try:
        apply_checks(run.plan, manifest, primary, any(receipt.skipped for receipt in receipts.values()))
        check_partition_columns(
            run.plan.settings.checks.columns, run.plan.partition, [receipts[n] for n in run.plan.chunks]
        )
    except CheckError as error:
        record_refusal(run.primary_staging, run.plan, by=run.plan.settings.checks)
        advice = "A new run makes the rows again, but keeps these if only `checks` has been changed."
        raise CheckError(
            f"{error} Nothing was published.", advice if run.plan.spec and not run.plan.is_trial else ""
        ) from None


def _gather(plan: Plan, intake: Intake, receipts: Mapping[int, Receipt]) -> Manifest:
    if absent := [str(index) for index in plan.chunks if index not in receipts]:
        raise CheckError(
            f"expected receipts for {counted(len(plan.chunks), 'chunk')}, found none for chunk {list_some(absent)}."
        )
    parts: dict[str, list[Part]] = {}
    for index in plan.chunks:
        for split, part in receipts[index].splits.items():
            parts.setdefault(split, []).append(part)
    manifest = Manifest(
        partition=plan.partition,
        splits={split: _labelled(plan, intake, split, Part.join(parts[split])) for split in sorted(parts)},
        derived_from=plan.upstream and plan.upstream.rows,
        recipe=_recipe(plan, receipts.values()) if plan.spec and parts else None,
    )
    if plan.spec:  # a push has a part only for each split that it writes
        manifest = manifest.claiming(part.name for part in intake.parts)
    return with_receipts(manifest, (receipts[index] for index in plan.chunks)) if plan.incremental else manifest


def _labelled(plan: Plan, intake: Intake, split: str, part: Part) -> Part:
    """Return a split's part with what lets a later write know its rows again."""
    inputs = intake.inputs.get(split) or intake.inputs.get(OF_A_RUN)
    origin = plan.origin.model_copy(update={"inputs": inputs and inputs.name})
    return part.model_copy(update={"content": plan.contents.get(split, part.content), "origin": origin})


def _recipe(plan: Plan, receipts: Iterable[Receipt]) -> SpecRecipe:
    modules = {name: digest for receipt in receipts for name, digest in receipt.dependencies.modules.items()}
    return SpecRecipe(basis=plan.spec_basis, modules=dict(sorted(modules.items())) if "code" in plan.spec_basis else {})


def _check_skips(plan: Plan, receipts: Mapping[int, Receipt]) -> tuple[str, ...]:
    """Return the names of the inputs that this run has skipped. Each chunk has counted only its own."""
    skipped: dict[int, str] = {}
    for chunk, receipt in receipts.items():
        if receipt.skipped and chunk not in plan.pinned:
            names = plan.source.names(chunk)
            skipped |= {member: names[member] for member in unpack_keys(receipt.skipped)}
    plan.intake.check_skips(list(skipped), list(skipped.values()))
    return tuple(skipped.values())


def _check_no_stray_chunk(source: FileSource, receipts: Mapping[int, Receipt], declared: Collection[str]) -> None:
    """A stray file may be alone in its chunk, and so have met no other file yet."""
    shared = SharedColumns(declared)
    for chunk, (file, *_) in source.groups.items():
        columns = merged_columns(part.columns for part in receipts[chunk].splits.values())
        if columns or not receipts[chunk].left_out:
            shared.check(file.name, [name for name in columns if name not in file.keys])


def _check_counts(plan: Plan, manifest: Manifest, receipts: Mapping[int, Receipt]) -> int:
    """Return the number of rows."""
    where = f"partition {plan.partition}"
    generated = sum(receipt.rows for receipt in receipts.values())
    stored = sum(shard.rows for shard in manifest.shards)
    if generated != stored:
        raise CheckError(
            f"{where}: expected the {counted(generated, 'row')} generated, found {stored:,} in its shards."
        )
    if len(manifest.shards) > MAX_SHARDS:
        raise SpecError(
            f"{where} has {len(manifest.shards):,} shards; the limit is {MAX_SHARDS:,}. Raise `shard_size`."
        )
    return stored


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
    if not manifest.splits:
        cause = "its upstream has none" if plan.upstream else "it takes nothing from the drop folder"
        reason = f", since {cause}" if plan.spec and isinstance(plan.source, MemorySource) else ""
        warnings.append(f"Partition {plan.partition} has no rows{reason}.")
    elif len(plan.settings.splits) > 1 and (empty := sorted(plan.settings.splits.keys() - manifest.splits.keys())):
        warnings.append(f"Split {list_some(empty)} gets no rows in partition {plan.partition}.")
    too_large = commit_size_warning(plan, receipts.values())
    return [*warnings, too_large] if too_large else warnings
