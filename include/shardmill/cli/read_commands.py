"""The commands that only read a dataset."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option

import shardmill
from shardmill.cli.options import (
    Config,
    Json,
    LocationArgument,
    LocationOrSpecArgument,
    OwnCredentials,
    SnapshotOption,
    Transfers,
)
from shardmill.cli.output import inspection_text, rows_text, spinner, tokens_text
from shardmill.cli.output import show as print_result


def verify(
    location: LocationOrSpecArgument,
    deep: Annotated[bool, Option("--deep", help="Also download and decode every shard.")] = False,
    repair: Annotated[bool, Option("--repair", help="First rebuild a damaged head or log. Deletes nothing.")] = False,
    snapshot: Annotated[
        str | None, Option(help="Check only this one. With --repair: the one to go on from, if it asks.")
    ] = None,
    own_credentials: OwnCredentials = False,
    as_json: Json = False,
) -> None:
    """Check that head, log, manifests, files, checksums, footers and card agree."""
    with spinner() as progress:
        repository = shardmill.Repository(location, progress=progress, own_credentials=own_credentials)
        found = repository.verify(deep, repair=repair, snapshot=snapshot)
    if as_json or str(found):
        print_result(found, as_json)
    found.raise_problems()


def status(location: LocationOrSpecArgument, as_json: Json = False) -> None:
    """Say what needs attention, and exit with 1 if anything does."""
    with spinner() as progress:
        found = shardmill.Repository(location, progress=progress).status()
    print_result(found, as_json)
    if not found.ok:
        raise Exit(1)


def pull(
    location: LocationArgument,
    folder: Annotated[Path, Argument(help="Empty, or the result of an earlier pull.")],
    split: Annotated[list[str] | None, Option(help="Only this split; give it again for more.")] = None,
    first: Annotated[str | None, Option(help="The first partition wanted.")] = None,
    last: Annotated[str | None, Option(help="The last partition wanted.")] = None,
    config: Config = None,
    snapshot: SnapshotOption = None,
    transfers: Transfers = 8,
    as_json: Json = False,
) -> None:
    """Download a dataset, or bring an earlier download up to date."""

    with spinner() as progress:
        pulled = shardmill.Repository(location, progress=progress).pull(
            folder, splits=split or (), first=first, last=last, config=config, snapshot=snapshot, transfers=transfers
        )
    print_result(pulled, as_json)


def show(
    location: LocationArgument,
    rows: Annotated[int, Option(min=1, max=10_000, help="How many rows to print.")] = 5,
    split: str = "train",
    partition: Annotated[str | None, Option(help="Only this one; for a page, by default the latest.")] = None,
    html: Annotated[Path | None, Option(help="Write a page with a sample, beside one of the night before.")] = None,
    config: Config = None,
    snapshot: SnapshotOption = None,
    as_json: Json = False,
) -> None:
    """Print the first few rows, or write a page with their pictures, sounds and tensors."""
    if html:
        with spinner():
            repository = _repository_for_page(location, html)
            repository.show_html(html, rows, split=split, partition=partition, config=config, snapshot=snapshot)
        print_result({"file": str(html)}, as_json, f"Wrote {html}.")
        return
    with spinner():
        found = shardmill.Repository(location)._preview(rows, split, partition, config, snapshot)
    print_result({"rows": found.rows, "labels": found.labels}, as_json, rows_text(found.named_rows, found.labels))


def inspect(
    location: LocationArgument,
    split: Annotated[str | None, Option(help="Only this split.")] = None,
    config: Config = None,
    snapshot: SnapshotOption = None,
    exact: Annotated[bool, Option("--exact", help="Do not trust the card or the Hub's dataset server.")] = False,
    sample: Annotated[bool | None, Option(help="Decode a few row groups; by default only without a manifest.")] = None,
    server: Annotated[str | None, Option(help="The address of the Hub's dataset server.")] = None,
    as_json: Json = False,
) -> None:
    """Show a dataset's rows, schema and sizes."""
    with spinner():
        facts = shardmill.Repository(location).inspect(
            split=split, config=config, snapshot=snapshot, exact=exact, sample=sample, server=server
        )
    print_result(facts, as_json, inspection_text(facts))


def tokens(
    locations: Annotated[list[str], Argument(metavar="LOCATION...", help="One or more datasets.")],
    tokenizer: Annotated[str, Option(help="A model on the Hub, or a tokenizer.json.")],
    column: Annotated[str, Option(help="The text column.")] = "text",
    split: str = "train",
    config: Config = None,
    snapshot: SnapshotOption = None,
    exact: Annotated[bool, Option("--exact", help="Count every row.")] = False,
    precision: Annotated[
        float, Option(min=1e-6, max=0.5, help="Stop when the 95% range is within this fraction.")
    ] = 0.01,
    max_rows: Annotated[int, Option(min=10, help="Tokenize at most this many rows.")] = 100_000,
    max_bytes: Annotated[str, Option(help="Read at most this much Parquet.")] = "2GB",
    seed: Annotated[int, Option(min=0)] = 0,
    as_json: Json = False,
) -> None:
    """Estimate the tokens in a text column, with a 95% range."""
    from shardmill.insight.tokens import total_of

    with spinner() as progress:
        estimates = [
            shardmill.Repository(location, progress=progress).tokens(
                tokenizer,
                column=column,
                split=split,
                config=config,
                snapshot=snapshot,
                exact=exact,
                precision=precision,
                max_rows=max_rows,
                max_bytes=max_bytes,
                seed=seed,
            )
            for location in locations
        ]
    total = total_of(estimates)
    print_result({**total, "datasets": estimates}, as_json, tokens_text(estimates, total))


def report(
    location: LocationOrSpecArgument,
    output: Annotated[Path, Option("--output", "-o", help="The HTML file to write.")],
    as_json: Json = False,
) -> None:
    """Write the status, with charts, as one HTML page."""
    with spinner() as progress:
        found = _repository_for_page(location, output, progress=progress).report(output)
    print_result({"file": str(output), "ok": found.ok}, as_json, f"Wrote {output}. {found.verdict}.")


def _repository_for_page(location: str, page: Path, **options: Any) -> "shardmill.Repository":
    from shardmill.insight.pages.rendering import failure_as_page

    with failure_as_page(page, location):
        return shardmill.Repository(location, **options)


COMMANDS = (status, verify, pull, show, inspect, tokens, report)
