"""What is usual for a night: the latest nights before it that were normal or accepted. So a lasting break stays one."""

from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice

from shardmill.arrow.schemas import quoted
from shardmill.arrow.values import is_bytes
from shardmill.insight.column_breaks import column_break
from shardmill.metadata.head import Summary, Totals
from shardmill.metadata.manifest import Manifest, merged_columns
from shardmill.metadata.outliers import LEAST_NEIGHBOURS, NEIGHBOURS, find_outlier
from shardmill.metadata.profile import FieldProfile
from shardmill.runtime.units import counted, human_size
from shardmill.spec.keys import Checks

_ROWS_FACTOR, _RATIO_FACTOR = 3, 2  # unless the spec's checks have others
_LEAST_RAW_BYTES = 100_000  # below this, the size ratio is mostly that of the footers
_NIGHTS_OF_COLUMNS = 14  # ranges swing more than sizes, so two weeks show them better
_FIRST_NIGHTS = 5
_LEAST_COLUMN_BYTES = 500  # stored
_TIMES_SMALLER = 5


@dataclass(frozen=True)
class Night:
    """One version of a partition that is named after a period."""

    totals: Totals
    profiles: Mapping[str, FieldProfile]  # none if they are unknown
    stored: Mapping[str, int]  # the bytes of each column

    @classmethod
    def of(cls, summary: Summary, manifest: Manifest | None, profiles: Mapping[str, FieldProfile]) -> "Night":
        columns = merged_columns(part.columns for part in manifest.splits.values()) if manifest else {}
        return cls(summary.totals, profiles, {name: stats.stored for name, stats in columns.items()})


@dataclass(frozen=True)
class Oddity:
    text: str  # a clause about the partition
    column: str | None = None


def oddities(own: Night, usual: Sequence[Night], checks: Checks) -> list[Oddity]:
    """Say how a night differs from the usual ones, which are given oldest first."""
    columns = [Oddity(text, name) for name, text in _column_breaks(own, usual[-_NIGHTS_OF_COLUMNS:])]
    latest = [night.totals for night in usual[-NEIGHBOURS:]]
    is_often_empty = sum(not totals.rows for totals in latest) > 1
    if is_often_empty and not own.totals.rows:
        return []
    ratio_factor = checks.max_ratio_factor or (_RATIO_FACTOR if own.totals.raw >= _LEAST_RAW_BYTES else None)
    with_rows = [totals for totals in latest if totals.rows]
    outlier = find_outlier(own.totals, with_rows, checks.max_rows_factor or _ROWS_FACTOR, ratio_factor)
    if outlier and outlier.measure == "rows":  # which also moves ranges, so those say nothing more
        return [Oddity(f"it has {counted(own.totals.rows, 'row')}, where {outlier.usual:,.0f} is usual")]
    if outlier:
        return [*columns, Oddity(f"it has a size ratio of {outlier.found:.3f}, where {outlier.usual:.3f} is usual")]
    return columns


def _column_breaks(own: Night, usual: Sequence[Night]) -> Iterator[tuple[str, str]]:
    for name, field in own.profiles.items():
        before = [night for night in usual if name in night.profiles]
        if len(before) < LEAST_NEIGHBOURS:
            continue
        profiles = [night.profiles[name].profile for night in before]
        if text := column_break(field, profiles) or _repeats(field, own, before):
            yield name, text


def _repeats(field: FieldProfile, own: Night, before: Sequence[Night]) -> str | None:
    """Of text, a profile knows only the lengths. But a code that is the same in every row takes almost no room."""
    if not is_bytes(field.type) or field.name not in own.stored:
        return None
    least = own.totals.rows * min(night.stored[field.name] / night.totals.rows for night in before)
    if least < _LEAST_COLUMN_BYTES or _TIMES_SMALLER * own.stored[field.name] > least:
        return None
    sizes = f"it takes {human_size(own.stored[field.name])}, where {human_size(least)} or more is usual"
    return f"column {quoted(field.name)} seems to repeat one value: {sizes}"


def judge_nights(
    nights: Mapping[str, Night], accepted: Container[str], checks: Checks
) -> Iterator[tuple[str, list[Oddity], list[Night]]]:
    """Yield each night in order, with its oddities and the nights that were usual for it.

    The first few have too little before them. They are judged by their size alone, against most of the first five.
    """
    first_nights = [replace(night, profiles={}) for night in islice(nights.values(), _FIRST_NIGHTS)]
    usual: list[Night] = []
    for name, night in nights.items():
        is_early = len(usual) < LEAST_NEIGHBOURS < len(first_nights)
        against = first_nights if is_early else usual[-_NIGHTS_OF_COLUMNS:]
        found = oddities(night, against, checks)
        yield name, found, against
        if not found or name in accepted:
            usual.append(night)
