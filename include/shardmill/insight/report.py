"""`report`: an assessment as one self-contained HTML page."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from itertools import islice
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup, escape

from shardmill.errors import ShardmillError, SpecError, StoreError, TransientError, disk_errors
from shardmill.insight.charts import Axis, Chart, ColumnChart, axis_of, chart, column_chart
from shardmill.insight.findings import Finding, Subject, moment_text
from shardmill.insight.inspection import Inspection, inspect_snapshot
from shardmill.insight.status import Assessment, Status, last_change
from shardmill.locations import PathOrUrl, is_url
from shardmill.metadata import paths
from shardmill.metadata.head import Head
from shardmill.metadata.profile import FieldProfile
from shardmill.names import natural_order
from shardmill.runtime.units import counted, human_count, human_size, list_some
from shardmill.spec.loading import SUFFIXES
from shardmill.spec.periods import period_of
from shardmill.upkeep.versions import LogEntry, log_entries

_COMMITS_SHOWN = 10
_NAME_A_PAGE = "Nothing was written. Name another file for the report, such as report.html."


def render_report(assessment: Assessment, warnings: Sequence[str] = ()) -> str:
    """`warnings` are faults that only the caller can see."""
    status, subject = assessment.status, assessment.subject
    if warnings:
        added = tuple(Finding(kind="unknown", text=text) for text in warnings)
        status = status.model_copy(update={"ok": False, "attention": (*added, *status.attention)})
    dataset = _dataset(subject, status) if subject and subject.log.snapshot.exists else None
    return _render(status=status, dataset=dataset, name=status.name, verdict=status.verdict)


def render_failure(name: str, error: ShardmillError) -> str:
    failure = f"At {moment_text(datetime.now(UTC))}: {error}"
    return _render(status=None, dataset=None, name=name, verdict="This dataset could not be checked", failure=failure)


@contextmanager
def failure_as_page(output: PathOrUrl, name: str) -> Iterator[None]:
    """Leave no earlier page standing where the spec is broken, or the dataset cannot be assessed."""
    _check_may_write(output)
    try:
        yield
    except ShardmillError as error:
        write_page(output, render_failure(name, error))
        raise


def _check_may_write(output: PathOrUrl) -> None:
    """Refuse to replace anything but a web page, and to add a file that would be taken for a spec or for data."""
    if is_url(os.fspath(output)):
        raise SpecError(f"the report is written to a local file, found {output}.", _NAME_A_PAGE)
    with disk_errors(output):
        file = Path(os.path.realpath(output))
        for folder in file.parents:
            is_reserved = file.relative_to(folder).parts[0] in (paths.DATA, paths.META, paths.CARD)
            if is_reserved and (folder / paths.META).is_dir():
                raise SpecError(f"{output} is among the files of the dataset at {folder}.", _NAME_A_PAGE)
        if file.suffix.lower() in (*SUFFIXES, ".parquet"):
            raise SpecError(f"{output} is the name of a spec or of a Parquet file.", _NAME_A_PAGE)
        if file.is_file() and file.suffix.lower() not in (".html", ".htm") and not _is_page_or_empty(file):
            raise SpecError(f"{output} is no web page, and the report would replace it.", _NAME_A_PAGE)


def _is_page_or_empty(file: Path) -> bool:
    with file.open("rb") as stream:
        start = stream.read(1000)
    return not start or start.lstrip().lower().startswith(b"<!doctype html")


def write_page(output: PathOrUrl, page: str) -> None:
    with disk_errors(output):
        Path(output).parent.mkdir(parents=True, exist_ok=True)
        Path(output).write_text(page, encoding="utf-8")


def _render(**values: Any) -> str:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("shardmill.insight", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters |= {
        "commas": "{:,}".format,
        "counted": counted,
        "human": human_count,
        "listed": list_some,
        "moment": moment_text,
        "size": human_size,
        "with_code": _with_code,
    }
    return templates.get_template("report.html").render(**values)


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


def _last_added(subject: Subject) -> tuple[int, list[str]] | None:
    """Return by how many rows the latest change grew the dataset, and in which partitions."""
    step = last_change(subject.log)
    changes = {name: one for name, one in step.partitions.items() if one.changes_manifest} if step else {}
    return (sum(one.after.rows - one.before.rows for one in changes.values()), list(changes)) if changes else None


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


def _with_code(finding: Finding) -> Markup:
    """Escape a finding's text, and set the commands that it advises as code. Any other backtick is just that."""
    text = escape(finding.text)
    for command in finding.commands:
        text = Markup("<code>{}</code>").format(command).join(text.split(escape(f"`{command}`")))
    return text
