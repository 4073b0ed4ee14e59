"""`report`: an assessment as one self-contained HTML page."""

import re
from contextlib import suppress
from itertools import islice
from typing import Any

import jinja2
from markupsafe import Markup

from shardmill.errors import StoreError, TransientError
from shardmill.insight.charts import Chart, axis_of, chart
from shardmill.insight.findings import Subject, moment_text
from shardmill.insight.inspection import Inspection, inspect_snapshot
from shardmill.insight.status import Assessment, Status
from shardmill.metadata.head import Head
from shardmill.runtime.units import counted, human_count, human_size, listed
from shardmill.upkeep.versions import LogEntry, log_entries

_COMMITS_SHOWN = 10


def render_report(assessment: Assessment) -> str:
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
        "listed": listed,
        "moment": moment_text,
        "size": human_size,
        "with_code": _with_code,
    }
    status, subject = assessment.status, assessment.subject
    dataset = _dataset(subject, status) if subject and subject.log.snapshot.exists else None
    return templates.get_template("report.html").render(status=status, dataset=dataset)


def _dataset(subject: Subject, status: Status) -> dict[str, Any]:
    head = subject.log.snapshot.head
    return {
        "location": str(subject.destination.location),
        "head": head,
        "charts": _charts(head, status),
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


def _charts(head: Head, status: Status) -> list[Chart]:
    if not head.partitions:
        return []
    totals = {name: summary.totals for name, summary in head.partitions.items()}
    axis = axis_of([*totals, *status.missing])
    unusual = [finding for finding in (*status.attention, *status.notes) if finding.kind == "unusual"]
    styles = {name: "unusual" for finding in unusual for name in finding.partitions}
    rows = {name: one.rows for name, one in totals.items()}
    ratios = {name: one.ratio or 0.0 for name, one in totals.items()}
    return [
        chart("Rows in each partition", axis, rows, styles, "{:,.0f}".format, human_count),
        chart("Stored size over raw size", axis, ratios, styles, "{:.3f}".format, "{:.3g}".format),
    ]


def _with_code(text: str) -> Markup:
    """Escape a message, and set what it has between backticks as code."""
    pieces = re.split(r"`([^`]+)`", text)
    code = Markup("<code>{}</code>")
    return Markup().join(code.format(piece) if position % 2 else piece for position, piece in enumerate(pieces))
