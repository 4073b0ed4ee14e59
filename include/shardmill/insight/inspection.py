"""`inspect`: a dataset's rows, schema and sizes."""

from typing import Any

import pyarrow as pa
from pydantic import Field

from shardmill.arrow import schemas
from shardmill.arrow.sizes import is_fixed_size
from shardmill.errors import DataError
from shardmill.insight.estimates import Estimates, estimate
from shardmill.insight.preview import labels_of
from shardmill.insight.row_counts import count_rows
from shardmill.insight.savings import RoundingSaving
from shardmill.metadata.head import Totals
from shardmill.metadata.manifest import ColumnStats, TokenCount, merged_columns, profiles_of
from shardmill.metadata.profile import PROFILE_HEADER, Profile
from shardmill.metadata.records import Record
from shardmill.parquet.decoding import BATCH_BYTES
from shardmill.reader.data_files import ShardFile
from shardmill.reader.fetch import Fetcher
from shardmill.reader.index import check_split
from shardmill.reader.opening import locate
from shardmill.reader.plain_index import PlainDataset
from shardmill.repo.log import Reference
from shardmill.repo.snapshot import Snapshot
from shardmill.runtime.units import human_size


class ColumnFacts(Record):
    name: str
    type: str
    raw_bytes: int | None = None
    stored_bytes: int | None = None
    ratio: float | None = None
    encodings: tuple[str, ...] = ()


class Inspection(Record):
    location: str
    rows: int
    rows_source: str  # manifest, card, dataset server or footers
    rows_estimated: bool = False
    splits: dict[str, int]
    partitions: dict[str, int]
    files: int
    stored_bytes: int
    columns: tuple[ColumnFacts, ...] = ()
    labels: dict[str, list[str]] = {}  # the class names of each label, by column
    profile: dict[str, Profile] = {}  # by column, where every partition has one
    profile_table: tuple[tuple[str, ...], ...] = Field((), exclude=True)  # the same, with its header, as text
    snapshot: str | None = None  # of a shardmill dataset, whose raw and column sizes are exact; others' are estimates
    raw_bytes: int | None = None
    ratio: float | None = None
    memory_bytes: int | None = None
    safe_batch_rows: int | None = None
    repacked_bytes: int | None = None
    rounding: tuple[RoundingSaving, ...] = ()  # what it would save, if rows were sampled
    tokens: TokenCount | None = None
    advice: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()


def inspect(
    location: str,
    config: str | None = None,
    split: str | None = None,
    exact: bool = False,
    sample: bool | None = None,
    server: str | None = None,
    snapshot: Reference | None = None,
) -> Inspection:
    """By default rows are sampled only where no manifest says what they hold."""
    source = locate(location, snapshot, config)
    if isinstance(source, PlainDataset):
        return _inspect_plain(source, location, config, split, exact, sample is not False, server)
    return inspect_snapshot(source, split, bool(sample))


def inspect_snapshot(source: Snapshot, split: str | None = None, sample: bool = False) -> Inspection:
    head, schema = source.head, source.head.arrow_schema
    if split is not None:
        check_split(source.location, split, head.splits)
    splits = {name: totals for name, totals in head.splits.items() if split in (None, name)}
    totals = Totals.of(splits.values())
    parts = [part for manifest in source.manifests() for name, part in manifest.splits.items() if name in splits]
    columns = merged_columns(part.columns for part in parts)
    memory = totals.raw + 4 * totals.rows * sum(not is_fixed_size(field.type) for field in schema)  # offsets
    facts: dict[str, Any] = {"memory_bytes": memory, "safe_batch_rows": _batch_rows(memory / max(1, totals.rows))}
    files = [ShardFile(source, shard, {}) for part in parts for shard in part.shards]
    if sample and files and (estimates := estimate(files)):
        facts = _estimated(estimates, totals.stored)
    profiles = profiles_of(parts)
    notes = [] if totals.tokens else head.partial_token_counts(split)
    if any(stats.profile is None for stats in columns.values()):
        notes.append("Some partitions were published before profiles were recorded, so the whole has none.")
    rows = [(one.name, *one.cells()) for one in profiles.values()]
    return Inspection(
        profile={name: profiles[name].profile for name in schema.names if name in profiles},
        profile_table=(("Column", *PROFILE_HEADER), *rows) if rows else (),
        location=str(source.location),
        snapshot=head.snapshot,
        rows=totals.rows,
        rows_source="manifest",
        splits={name: totals.rows for name, totals in splits.items()},
        partitions={
            name: sum(part.rows for key, part in summary.splits.items() if key in splits)
            for name, summary in head.partitions.items()
        },
        files=totals.shards,
        stored_bytes=totals.stored,
        raw_bytes=totals.raw,
        ratio=totals.ratio,
        columns=_columns(schema, columns),
        labels=labels_of(schema),
        tokens=totals.tokens,
        notes=tuple(notes),
        **facts,
    )


def _inspect_plain(
    source: PlainDataset,
    location: str,
    config: str | None,
    split: str | None,
    exact: bool,
    sample: bool,
    server: str | None,
) -> Inspection:
    configs = source.chosen(config).values()
    if split is not None:
        check_split(location, split, sorted({name for splits in configs for name in splits}))
    counts = count_rows(source, config, split, exact, server)
    files = list(
        dict.fromkeys(file for splits in configs for name in splits if split in (None, name) for file in splits[name])
    )
    stored, notes = sum(file.size for file in files), list(counts.notes)
    facts: dict[str, Any] = {}
    if sample and files and (estimates := estimate(files)):
        try:
            schema = schemas.unify(estimates.schemas, "the files differ", grow=True)
        except DataError as error:
            schema = estimates.schemas[0]
            notes.append(f"{error.finding.capitalize()} The first sample's schema is shown.")
        raw = sum(stats.raw for stats in estimates.columns.values())
        facts = {
            "columns": _columns(schema, estimates.columns),
            "labels": labels_of(Fetcher().footer(files[0]).schema_arrow),
            "raw_bytes": raw,
            "ratio": stored / raw if raw else None,
        }
        facts |= _estimated(estimates, stored)
    return Inspection(
        location=location,
        rows=sum(counts.splits.values()),
        rows_source=counts.source,
        rows_estimated=counts.estimate,
        splits=counts.splits,
        partitions=counts.partitions,
        files=len(files),
        stored_bytes=stored,
        notes=tuple(notes),
        **facts,
    )


def _estimated(estimates: Estimates, stored: int) -> dict[str, Any]:
    advice, saving = estimates.advice, stored - estimates.repacked_bytes
    if saving > 0.02 * stored:
        advice = [
            f"Repacking with `shardmill push` would save about {human_size(saving)} ({saving / stored:.0%}).",
            *advice,
        ]
    return {
        "memory_bytes": estimates.memory_bytes,
        "safe_batch_rows": _batch_rows(estimates.widest_row),
        "repacked_bytes": estimates.repacked_bytes,
        "rounding": tuple(estimates.savings),
        "advice": tuple(advice),
    }


def _batch_rows(row_bytes: float) -> int:
    return max(1, int(BATCH_BYTES / max(1, row_bytes)))


def _columns(schema: pa.Schema, columns: dict[str, ColumnStats]) -> tuple[ColumnFacts, ...]:
    def sizes(stats: ColumnStats | None) -> dict[str, Any]:
        return (
            {"raw_bytes": stats.raw, "stored_bytes": stats.stored, "ratio": stats.ratio, "encodings": stats.encodings}
            if stats
            else {}
        )

    return tuple(ColumnFacts(name=f.name, type=schemas.describe(f.type), **sizes(columns.get(f.name))) for f in schema)
