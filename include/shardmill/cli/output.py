"""How results and progress are shown. Results go to standard output; everything else goes to standard error."""

import io
import json
import logging
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from shardmill.runtime.progress import Listener, Progress

if TYPE_CHECKING:
    from shardmill.insight.inspection import Inspection
    from shardmill.insight.tokens import TokenEstimate
    from shardmill.pipeline.publish import Outcome
    from shardmill.upkeep.gc import Collected
    from shardmill.upkeep.versions import LogEntry


_Say = Callable[[str, str], object]  # prints a line in a style


@contextmanager
def spinner() -> Iterator[Listener]:
    """Print warnings and what an input holds, and give a listener that on a terminal shows the latest step."""
    from shardmill.storage.hub_logs import quiet_hub_client

    with quiet_hub_client(), _terminal() if sys.stderr.isatty() else _log_file() as (say, show_step):

        class WarningPrinter(logging.Handler):
            def emit(self, record: logging.LogRecord) -> None:
                if record.levelno >= logging.WARNING:
                    say(_printable(f"warning: {record.getMessage()}"), "yellow")
                elif record.name == found.name:
                    say(_printable(record.getMessage()), "")

        logger, found = logging.getLogger("shardmill"), logging.getLogger("shardmill.found")
        found.setLevel(logging.INFO)
        printer = WarningPrinter()
        logger.addHandler(printer)
        try:
            yield show_step
        finally:
            logger.removeHandler(printer)


@contextmanager
def _log_file() -> Iterator[tuple[_Say, Listener]]:
    yield lambda line, style: print(line, file=sys.stderr), lambda event: None


@contextmanager
def _terminal() -> Iterator[tuple[_Say, Listener]]:
    from rich.console import Console
    from rich.text import Text

    console = Console(stderr=True, force_terminal=True, soft_wrap=True)
    overall = ""  # the latest event that counts, which stays in view while smaller steps come and go

    def show_step(event: Progress) -> None:
        nonlocal overall
        if event.total is not None:
            overall = event.message
        lines = dict.fromkeys(filter(None, [overall, event.message]))
        status.update(Text("\n".join(lines), no_wrap=True, overflow="ellipsis"))

    with console.status("Working") as status:
        yield lambda line, style: console.print(Text(line, style=style)), show_step


def show(result: Any, as_json: bool, text: str | None = None) -> None:
    """Print a result as JSON, or else as `text`, which by default is what the result says of itself."""
    if as_json:
        print(json.dumps(result, indent=2, default=lambda record: record.model_dump(mode="json")))
    else:
        print(_printable(str(result) if text is None else text))


def table(header: Sequence[str], rows: Sequence[Sequence[str]], right: Sequence[int]) -> str:
    """Return plain aligned columns, never wrapped. `right` has the positions of those that hold numbers."""
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    columns = [Column(name, justify="right" if position in right else "left") for position, name in enumerate(header)]
    grid = Table(*columns, box=None, pad_edge=False)
    for row in rows:
        grid.add_row(*(Text(_printable(cell).replace("\n", r"\n")) for cell in row))
    text = io.StringIO()
    Console(file=text, width=1_000_000, color_system=None).print(grid)
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines())


def _printable(text: str) -> str:
    """Users' text must not steer a terminal."""
    return "".join(char if char.isprintable() or char == "\n" else repr(char)[1:-1] for char in text)


def outcome_text(outcome: "Outcome") -> str:
    from shardmill.runtime.timings import timings_text
    from shardmill.runtime.units import counted

    reused = [f"Reused {counted(outcome.reused_chunks, 'finished chunk')}."] if outcome.reused_chunks else []
    locations = [f"  {location}" for location in outcome.destinations.values()]
    return "\n".join([str(outcome), *reused, timings_text(outcome.timings), *locations])


def rows_text(rows: Sequence[Mapping[str, Any]], labels: Mapping[str, list[str]]) -> str:
    """Return each row as a block with a line for each column."""
    blocks = []
    for number, row in enumerate(rows):
        cells = [[name, json.dumps(value, ensure_ascii=False)] for name, value in row.items()]
        blocks.append(table([f"Row {number}", ""], cells, right=[]))
    return "\n\n".join([*blocks, *_label_tables(labels)]) if blocks else "There are no rows."


def _label_tables(labels: Mapping[str, list[str]]) -> list[str]:
    """Return a table of the labels' names, if there are any."""
    from shardmill.runtime.units import list_some

    rows = [[column, f"{len(names):,}", list_some(names, 20)] for column, names in labels.items()]
    return [table(["Label", "Classes", "Names, from 0"], rows, right=(1,))] if rows else []


def log_text(commits: "Sequence[LogEntry]") -> str:
    from shardmill.runtime.units import list_some

    rows = []
    for commit in commits:
        tags = f"[{', '.join(commit.tags)}]" if commit.tags else ""
        details = [list_some(list(commit.partitions), 3), commit.note and f"({commit.note})", tags]
        time = f"{commit.time:%Y-%m-%dT%H:%M:%SZ}" if commit.time else "unknown"
        rows.append([commit.snapshot, time, commit.operation, f"{commit.rows:,}", " ".join(filter(None, details))])
    return table(["Snapshot", "Time", "Operation", "Rows", "Changed"], rows, right=(3,))


def gc_text(results: "Mapping[str, Collected]", dry_run: bool) -> str:
    from shardmill.runtime.units import counted, human_size, list_some

    lines = []
    for location, found in results.items():
        files = f"{counted(len(found.files), 'file')} ({human_size(found.bytes)})"
        runs = counted(len(found.runs), "abandoned run")
        lines.append(f"{location}: {'would remove' if dry_run else 'removed'} {files} and {runs}.")
        if dry_run:
            lines += [f"  {name}" for name in (*found.files, *found.runs)]
        lines += [
            f"  Tag {tag} keeps {human_size(size)} of replaced shards." for tag, size in found.kept_by_tags.items()
        ]
        if found.postponed:
            lines.append(f"  All shards stay for now, since {found.postponed}.")
        if found.unknown:
            lines.append(f"  Left alone, since no commit accounts for them: {list_some(list(found.unknown))}.")
    return "\n".join(lines)


def inspection_text(facts: "Inspection") -> str:
    from shardmill.runtime.units import counted, human_count, human_size

    about = "" if facts.snapshot else "about "
    lines = {
        "Dataset": facts.location + (f", snapshot {facts.snapshot}" if facts.snapshot else ""),
        "Rows": f"{'about ' if facts.rows_estimated else ''}{facts.rows:,}, from the {facts.rows_source}"
        + (" (an estimate)" if facts.rows_estimated else ""),
        "Splits": ", ".join(f"{name} {rows:,}" for name, rows in facts.splits.items()),
        "Stored": f"{human_size(facts.stored_bytes)} in {counted(facts.files, 'file')}",
    }
    if facts.raw_bytes:
        lines["Raw"] = f"{about}{human_size(facts.raw_bytes)}; stored / raw is {facts.ratio:.3f}"
    if facts.memory_bytes and facts.safe_batch_rows:
        batch = counted(facts.safe_batch_rows, "row")
        lines["In memory"] = f"about {human_size(facts.memory_bytes)}; a safe batch is {batch}"
    if tokens := facts.tokens:
        lines["Tokens"] = f"{human_count(tokens.count)} ± {human_count(tokens.margin)} by {tokens.tokenizer}"
    blocks = ["\n".join(f"{label:<10} {text}" for label, text in lines.items())]
    if facts.columns:
        rows = [
            [
                c.name,
                c.type,
                human_size(c.stored_bytes or 0),
                f"{c.ratio:.3f}" if c.ratio else "",
                ", ".join(c.encodings),
            ]
            for c in facts.columns
        ]
        blocks.append(table(["Column", "Type", "Stored", "Ratio", "Encoding"], rows, right=(2, 3)))
    blocks += _rounding_advice(facts)
    blocks += _label_tables(facts.labels)
    if facts.profile_table:
        header, *profiles = facts.profile_table
        blocks.append(table(header, profiles, right=range(1, len(header))))
    if partitions := [[name, f"{rows:,}"] for name, rows in facts.partitions.items()]:
        if len(partitions) > 20:
            partitions[5:-10] = [[f"({len(partitions) - 15:,} more; see --json)", ""]]
        blocks.append(table(["Partition", "Rows"], partitions, right=(1,)))
    return "\n\n".join(filter(None, [*blocks, "\n".join([*facts.advice, *facts.notes])]))


def _rounding_advice(facts: "Inspection") -> list[str]:
    from shardmill.runtime.units import human_size

    rows = [
        [
            one.column,
            f"keep_bits: {one.keep_bits}" if one.keep_bits else f"max_error: {one.max_error:g}",
            human_size(one.stored_bytes),
            f"{one.saving:.0%}",
            f"{one.absolute_error:.2g}" + (f" ({one.relative_error:.2g} relative)" if one.keep_bits else ""),
        ]
        for one in facts.rounding
    ]
    if rows:
        return [table(["Column", "Rounded with", "Would take", "Saving", "Largest error"], rows, right=(2, 3))]
    is_unsampled = facts.repacked_bytes is None and any(column.type.startswith("float") for column in facts.columns)
    return ["With --sample, this also says what rounding the floats would save."] if is_unsampled else []


def tokens_text(estimates: "Sequence[TokenEstimate]", total: dict[str, Any]) -> str:
    from shardmill.runtime.units import human_count

    ends = {
        "exact": "exact",
        "precision": "precise enough",
        "max_rows": "hit --max-rows",
        "max_bytes": "hit --max-bytes",
    }

    def row(name: str, figures: dict[str, Any], end: str) -> list[str]:
        tokens, low, high = figures["tokens"], figures["low"], figures["high"]
        span = f"{human_count(low)} to {human_count(high)} (±{(high - tokens) / max(1, tokens):.1%})"
        per_row = f"{tokens / max(1, figures['rows']):,.1f}"
        return [
            name,
            human_count(figures["rows"]),
            per_row,
            human_count(tokens),
            span,
            f"{figures['sampled_rows']:,}",
            end,
        ]

    rows = [row(one.location, dict(one), ends[one.stopped_by]) for one in estimates]
    rows += [row("total", total, "")] if len(estimates) > 1 else []
    return table(["Dataset", "Rows", "Tokens/row", "Tokens", "95% range", "Sampled", ""], rows, right=(1, 2, 3, 5))
