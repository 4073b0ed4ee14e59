"""`report`: one self-contained HTML page about a dataset and its destinations."""

import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from datetime import date, timedelta
from itertools import pairwise

import jinja2

from shardmill.errors import ShardmillError
from shardmill.repo.destination import Destination
from shardmill.stats.inspection import inspect_snapshot
from shardmill.units import human_count, human_size
from shardmill.upkeep.audit import audit

_templates = jinja2.Environment(
    loader=jinja2.PackageLoader("shardmill.stats", "."),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
)
_templates.filters |= {"size": human_size, "human": human_count, "commas": "{:,}".format}


def missing_days(partitions: Iterable[str]) -> list[tuple[date, date]]:
    """The gaps between the partitions that are days, as first and last day."""
    days = []
    for name in partitions:
        if re.fullmatch(r"\d{4}-\d\d-\d\d", name):
            with suppress(ValueError):
                days.append(date.fromisoformat(name))
    days.sort()
    day = timedelta(days=1)
    return [(before + day, after - day) for before, after in pairwise(days) if after - before > day]


def render_report(title: str, destinations: Sequence[Destination]) -> str:
    """The figures are those of the primary."""
    snapshot = destinations[0].published()

    def state(destination: Destination) -> dict[str, object]:
        try:
            destination.published()
            checked = audit(destination)
        except ShardmillError as error:
            return {"location": str(destination.location), "rows": None, "snapshot": None, "problems": [str(error)]}
        is_level = checked.snapshot == snapshot.head.snapshot
        behind = [] if is_level else ["holds another snapshot than the first destination"]
        return {**dict(checked), "problems": [*behind, *checked.problems]}

    return _templates.get_template("report.html").render(
        title=title,
        facts=inspect_snapshot(snapshot),
        partitions={name: summary.totals for name, summary in snapshot.head.partitions.items()},
        missing=missing_days(snapshot.head.partitions),
        destinations=[state(destination) for destination in destinations],
    )
