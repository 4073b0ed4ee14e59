"""A spec's `checks.columns`, applied to the profiles that encoding has recorded. No row is read for them."""

from collections.abc import Iterator, Mapping, Sequence

import pyarrow as pa

from shardmill.arrow.schemas import describe, quoted
from shardmill.arrow.shapes import REFUSALS
from shardmill.errors import CheckError, SpecError
from shardmill.metadata.manifest import Receipt, profiles_of
from shardmill.metadata.profile import FieldProfile, Profile, field_profiles
from shardmill.names import unknown_name
from shardmill.runtime.units import counted
from shardmill.spec.keys import ColumnChecks


def check_chunk(checks: Mapping[str, ColumnChecks], partition: str, receipt: Receipt) -> None:
    """Refuse a chunk that is enough to fail a check. A share above 0 can be judged only with all the chunks."""
    profiles = profiles_of(receipt.splits.values()) if checks else {}
    for field, limits in _checked_fields(checks, profiles):
        shares = {key: None for key in ("max_nulls", "max_empty") if getattr(limits, key)}
        for fault in _faults(field, limits.model_copy(update=shares)):
            raise CheckError(
                f"partition {partition}, chunk {receipt.chunk}: {fault}. Nothing was published.",
                "Mend the source or the check, and run again. Finished chunks are kept.",
            )


def check_partition_columns(checks: Mapping[str, ColumnChecks], partition: str, receipts: Sequence[Receipt]) -> None:
    """Chunks from before profiles were recorded are unknown, and so refuse nothing."""
    parts = [part for receipt in receipts for part in receipt.splits.values()]
    known = [part for part in parts if all(stats.profile for stats in part.columns.values())]
    if not checks or not known:
        return
    profiles = profiles_of(known)
    for name in checks.keys() - profiles.keys():
        raise CheckError(f"partition {partition}: checks.columns: column {unknown_name(name, profiles)}")
    for field, limits in _checked_fields(checks, profiles):
        for fault in _faults(field, limits):
            raise CheckError(f"partition {partition}: {fault}, as in chunk {_worst_chunk(field, limits, receipts)}.")


def _checked_fields(
    checks: Mapping[str, ColumnChecks], profiles: Mapping[str, FieldProfile]
) -> Iterator[tuple[FieldProfile, ColumnChecks]]:
    """The checks of a struct hold for each of its fields."""
    for name in filter(profiles.__contains__, checks):
        yield from ((field, checks[name]) for field in field_profiles(*profiles[name]))


def _worst_chunk(field: FieldProfile, limits: ColumnChecks, receipts: Sequence[Receipt]) -> int:
    """Return a chunk that fails by itself. One that lacks the column has nothing but nulls."""
    for receipt in receipts:
        own = profiles_of(receipt.splits.values()).get(field.name)
        if any(_faults(own or field._replace(profile=Profile().among(receipt.rows)), limits)):
            return receipt.chunk
    return receipts[0].chunk


def _faults(field: FieldProfile, limits: ColumnChecks) -> Iterator[str]:
    column, own = f"column {quoted(field.name)}", field.profile
    if limits.finite and (own.nans or own.infinities):
        yield f"{column} has {counted(own.nans, 'NaN')} and {own.infinities:,} infinite values (`finite`)"
    if limits.max_nulls is not None and own.null_share > limits.max_nulls:
        nulls = counted(own.nulls + own.null_items, "null")
        yield f"{column} has {nulls}, a share of {own.null_share:.3g}, where `max_nulls` is {limits.max_nulls:g}"
    if limits.max_empty is not None and (share := own.empty / max(1, own.rows)) > limits.max_empty:
        empty = counted(own.empty, "empty value")
        yield f"{column} has {empty}, a share of {share:.3g}, where `max_empty` is {limits.max_empty:g}"
    if own.infinities and (limits.min, limits.max) != (None, None):
        yield f"{column} has {counted(own.infinities, 'infinite value')}, and so no range (`min`, `max`)"
    among = f"among {counted(own.measured, 'value')}"
    if limits.min is not None and own.min is not None and own.min < _bound(limits.min, field):
        yield f"{column} goes down to {field.text(own.min)} {among}, where `min` is {limits.min}"
    if limits.max is not None and own.max is not None and own.max > _bound(limits.max, field):
        yield f"{column} goes up to {field.text(own.max)} {among}, where `max` is {limits.max}"


def _bound(limit: float | str, field: FieldProfile) -> float:
    """Return a limit as the column would hold it, so that a float32 of 0.1 is not above 0.1."""
    kind = field.type
    try:
        if pa.types.is_temporal(kind):
            return int(pa.scalar(str(limit)).cast(kind).cast(f"int{kind.bit_width}").as_py())
        if pa.types.is_floating(kind):
            return float(pa.scalar(float(limit)).cast(kind, safe=False).cast(pa.float64()).as_py())
        return float(limit) if isinstance(limit, str) else limit
    except REFUSALS:
        raise SpecError(
            f"checks.columns: {limit!r} is no limit for column {quoted(field.name)}, which is {describe(kind)}.",
            "Give a number, or for times one such as 2026-01-05, with a zone if the column has one: 2026-01-05T00:00Z.",
        ) from None
