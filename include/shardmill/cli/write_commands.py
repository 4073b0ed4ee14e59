"""The commands that change a dataset or start a project."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

import shardmill
from shardmill.cli.columns import DeclaredColumns, KeepBits, MaxError, declared_columns
from shardmill.cli.options import Config, Json, LocationOrSpecArgument, OwnCredentials, Private, Transfers, pairs
from shardmill.cli.output import gc_text, outcome_text, show, spinner
from shardmill.errors import SpecError, disk_errors
from shardmill.input_formats import FORMATS
from shardmill.runtime.units import list_some

_TEMPLATE = Path(__file__).with_name("template")


def push(
    inputs: Annotated[
        list[str], Argument(metavar="INPUT...", help="Files, folders or globs, local or in a bucket or Hub repo.")
    ],
    to: Annotated[list[str], Option(help="A destination; give it again for more.")],
    partition: Annotated[str | None, Option(help="By default named after the values, so new input appends.")] = None,
    replace: Annotated[bool, Option("--replace", help="Replace other rows in the partition's given splits.")] = False,
    split: Annotated[str | None, Option(help="By default those that a folder names, or else train.")] = None,
    shard_size: Annotated[str, Option(help="The size to aim for.")] = "500MB",
    effort: Annotated[
        Literal["fast", "balanced", "max"], Option(help="The highest zstd level tried: 1, 9 or 19.")
    ] = "balanced",
    compatibility: Annotated[
        Literal["standard", "portable"], Option(help="Portable files are larger, for fastparquet and older Spark.")
    ] = "standard",
    column: DeclaredColumns = None,
    keep_bits: KeepBits = None,
    max_error: MaxError = None,
    drop: Annotated[list[str] | None, Option(metavar="COLUMN", help="A column to leave out.")] = None,
    rename: Annotated[list[str] | None, Option(help="OLD=NEW; an .npy file's column is called data.")] = None,
    allow_new_columns: Annotated[
        bool, Option("--allow-new-columns", help="Let the columns differ from the dataset's.")
    ] = False,
    file_format: Annotated[str | None, Option("--format", help=f"One of {', '.join(FORMATS)}.")] = None,
    exclude: Annotated[
        list[str] | None, Option(metavar="GLOB", help="Files to leave out; give it again for more.")
    ] = None,
    config: Config = None,
    encoding: Annotated[str, Option(help="Of text files.")] = "utf-8",
    delimiter: Annotated[str | None, Option(help="Of a table; by default sniffed.")] = None,
    quoted: Annotated[
        bool | None, Option(help="Whether double quotes enclose a table's cells; by default they do.")
    ] = None,
    decimal: Annotated[str | None, Option(help="A table's decimal mark: . or ,")] = None,
    null_markers: Annotated[list[str] | None, Option(help="A cell that means missing; give it again for more.")] = None,
    skip_rows: Annotated[int | None, Option(help="The lines above a table's header.")] = None,
    skip_footer: Annotated[
        int | None, Option(help="The lines of totals or notes below a table; 0 says that its last row is data.")
    ] = None,
    empty_rows: Annotated[
        Literal["keep", "skip"] | None, Option(help="Whether a table's empty rows are missing values or gaps.")
    ] = None,
    names: Annotated[str | None, Option(help="Comma-separated column names for a table without a header.")] = None,
    transfers: Annotated[int | None, Option(min=1, max=64, help="Shards at once: 4, or up to 8 small ones.")] = None,
    media_root: Annotated[
        Path | None, Option(help="A folder, besides the input's own, whose files its cells may name.")
    ] = None,
    private: Private = None,
    force: Annotated[
        bool, Option("--force", help="Discard receipts, and push files that are already published.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Encode, verify and publish files as one partition."""
    from shardmill.arrow.pandas_import import put_off_pandas

    put_off_pandas()
    columns = declared_columns(column, keep_bits, max_error)
    reading = {
        "format": file_format,
        "encoding": encoding,
        "delimiter": "\t" if delimiter == r"\t" else delimiter,
        "quoted": quoted,
        "decimal": decimal,
        "null_markers": null_markers,
        "skip_rows": skip_rows,
        "skip_footer": skip_footer,
        "empty_rows": empty_rows,
        "exclude": exclude or (),
        "names": names and names.split(","),
        "drop": drop or (),
        "rename": pairs(rename, "--rename"),
    }
    with spinner() as progress:
        outcome = shardmill.push(
            inputs,
            to,
            partition,
            replace,
            split,
            columns=columns,
            shard_size=shard_size,
            effort=effort,
            compatibility=compatibility,
            allow_new_columns=allow_new_columns,
            transfers=transfers,
            private=private,
            force=force,
            config=config,
            media_root=media_root,
            read_options=reading,
            progress=progress,
        )
    show(outcome, as_json, outcome_text(outcome))


def sync(
    source: Annotated[str, Argument(metavar="FROM")],
    target: Annotated[str, Argument(metavar="TO")],
    partition: Annotated[list[str] | None, Option(help="Only this partition; give it again for more.")] = None,
    transfers: Transfers = 8,
    private: Private = None,
    own_credentials: OwnCredentials = False,
    as_json: Json = False,
) -> None:
    """Copy what is missing, older or damaged from one destination to another."""
    with spinner() as progress:
        repository = shardmill.Repository(source, progress=progress, own_credentials=own_credentials)
        synced = repository.sync(target, partition, transfers=transfers, private=private)
    show(synced, as_json)


def drop(
    location: LocationOrSpecArgument,
    partition: Annotated[list[str], Option(help="The partition to remove; give it again for more.")],
    own_credentials: OwnCredentials = False,
    as_json: Json = False,
) -> None:
    """Remove partitions, in one commit."""
    with spinner() as progress:
        repository = shardmill.Repository(location, progress=progress, own_credentials=own_credentials)
        dropped = repository.drop(partition)
    show(dropped, as_json)


def accept(
    location: LocationOrSpecArgument,
    partition: Annotated[str | None, Option(help="The partition that `status` has found odd or missing.")] = None,
    first: Annotated[str | None, Option(help="Or the first of a range.")] = None,
    last: Annotated[str | None, Option(help="And its last.")] = None,
    own_credentials: OwnCredentials = False,
    as_json: Json = False,
) -> None:
    """Say that what `status` has found is as it should be, or that a partition will never come."""
    with spinner() as progress:
        repository = shardmill.Repository(location, progress=progress, own_credentials=own_credentials)
        accepted = repository.accept(partition, first=first, last=last)
    show(accepted, as_json)


def gc(
    location: LocationOrSpecArgument,
    grace: Annotated[str, Option(help="Keep what was replaced, or last worked on, within this time.")] = "7d",
    dry_run: Annotated[bool, Option("--dry-run", help="Only say what would go.")] = False,
    own_credentials: OwnCredentials = False,
    as_json: Json = False,
) -> None:
    """Remove replaced shards, and the work of abandoned runs."""

    with spinner() as progress:
        repository = shardmill.Repository(location, progress=progress, own_credentials=own_credentials)
        results = repository.gc(grace, dry_run=dry_run)
    show({"dry_run": dry_run, "destinations": results}, as_json, gc_text(results, dry_run))


def init(folder: Annotated[Path, Argument(help="Where to write the project.")], as_json: Json = False) -> None:
    """Write an Airflow project with an example spec."""

    files = write_project(folder)
    steps = [f"export AIRFLOW_HOME={folder.resolve()}", "airflow db migrate", "airflow dags test example 2026-01-05"]
    text = "\n".join([f"Wrote {', '.join(files)}. To try it:", *(f"  {step}" for step in steps)])
    show({"folder": str(folder.resolve()), "files": files}, as_json, text)


COMMANDS = (push, sync, drop, accept, gc, init)


def write_project(folder: Path) -> list[str]:
    sources = {
        file.relative_to(_TEMPLATE).as_posix().removesuffix(".txt").replace("gitignore", ".gitignore"): file
        for file in sorted(_TEMPLATE.rglob("*.txt"))
    }
    if existing := [name for name in sources if (folder / name).exists()]:
        raise SpecError(f"{folder} already has {list_some(existing)}. Nothing was written; choose another folder.")
    with disk_errors(folder):
        for name, source in sources.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(source.read_bytes())
    return list(sources)
