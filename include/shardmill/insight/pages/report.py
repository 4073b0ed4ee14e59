"""`report`: an assessment as one self-contained HTML page."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from itertools import islice
from typing import TYPE_CHECKING, Any

from shardmill.errors import StoreError, TransientError
from shardmill.insight.findings import Subject
from shardmill.insight.inspection import Inspection, inspect_snapshot
from shardmill.insight.latest import latest_partitions
from shardmill.insight.pages.charts import Axis, Chart, ColumnChart, axis_of, chart, column_chart
from shardmill.insight.pages.rendering import render
from shardmill.insight.status import Assessment, Status
from shardmill.metadata.head import Head
from shardmill.metadata.profile import FieldProfile
from shardmill.names import natural_order
from shardmill.runtime.units import human_count
from shardmill.spec.periods import period_of
from shardmill.upkeep.versions import LogEntry, log_entries

if TYPE_CHECKING:
    from shardmill.insight.pages.rows import RowsPage

_COMMITS_SHOWN = 10
_MOST_UNFOLDED = 24  # columns; of more, the sound ones are folded away


def render_report(
    assessment: Assessment, rows: "RowsPage | None" = None, links: Mapping[str, str] | None = None
) -> str:
    """The report itself holds no cell. Airflow's tab may add the `rows`, and `links` by their labels."""
    status, subject = assessment.status, assessment.subject
    dataset = _dataset(subject, status) if subject and subject.log.snapshot.exists else None
    return render("report.html", status=status, dataset=dataset, rows=rows, links=links or {}, unfolded=_MOST_UNFOLDED)


def _dataset(subject: Subject, status: Status) -> dict[str, Any]:
    head = subject.log.snapshot.head
    return {
        "location": str(subject.destination.location),
        "head": head,
        "added": _last_added(subject),
        "charts": _charts(head, status),
        "values": _column_charts(subject, status),
        "commits": _commits(subject),
        "facts": _facts(subject),
    }


def _commits(subject: Subject) -> list[LogEntry]:
    commits = []
    with suppress(StoreError, TransientError):  # a damaged log is among the findings, and its newer part is still shown
        for commit in islice(log_entries(subject.log), _COMMITS_SHOWN):
            commits.append(commit)
    return commits


def _facts(subject: Subject) -> Inspection | None:
    try:
        return inspect_snapshot(subject.log.snapshot)
    except (StoreError, TransientError):  # a damaged manifest is among the findings
        return None


def _last_added(subject: Subject) -> tuple[str, int] | None:
    names = latest_partitions(subject.log)
    return (names[0], subject.log.snapshot.head.state_of(names[0]).rows) if names else None


def _dated_and_undated(names: Iterable[str]) -> tuple[list[str], list[str]]:
    ordered = sorted(set(names), key=natural_order)
    return [name for name in ordered if period_of(name)], [name for name in ordered if not period_of(name)]


def _charts(head: Head, status: Status) -> list[Chart]:
    totals = {name: summary.totals for name, summary in head.partitions.items()}
    unusual = [finding for finding in (*status.attention, *status.notes) if finding.kind in ("unusual", "schema")]
    styles = {name: "unusual" for finding in unusual for name in finding.partitions}
    styles |= {name: "damaged" for audit in status.verification.destinations for name in audit.damaged_partitions}
    rows = {name: one.rows for name, one in totals.items()}
    ratios = {name: one.ratio or 0.0 for name, one in totals.items()}
    dated, undated = _dated_and_undated([*totals, *status.missing])
    if not totals:
        return []
    axis = axis_of(dated or undated)
    charts = [
        chart("Rows in each partition", axis, rows, styles, "{:,.0f}".format, human_count),
        chart("Stored size over raw size", axis, ratios, styles, "{:.3f}".format, "{:.3g}".format),
    ]
    if dated and undated:
        title = "Rows in the partitions without a date"
        charts.append(chart(title, axis_of(undated), rows, styles, "{:,.0f}".format, human_count))
    return charts


def _column_charts(subject: Subject, status: Status) -> tuple[Axis, list[ColumnChart]] | None:
    """The columns that have broken come first."""
    dated, undated = _dated_and_undated(subject.profiles)
    by_column: dict[str, dict[str, FieldProfile]] = {}
    for name in dated or undated:
        for column, field in subject.profiles[name].items():
            by_column.setdefault(column, {})[name] = field
    if not by_column:
        return None
    odd: dict[str, list[str]] = {}
    for finding in (*status.attention, *status.notes):
        for column in finding.columns:
            odd.setdefault(column, []).extend(finding.partitions)
    axis = axis_of(dated or undated)
    charts = [column_chart(axis, fields, odd.get(column, ())) for column, fields in by_column.items()]
    return axis, sorted(charts, key=lambda one: not one.odd)
