"""The `shardmill` command. Commands import the library when they run, which keeps `--help` quick."""

import gc
import sys
from io import TextIOWrapper
from typing import Annotated

import typer

from shardmill.cli import columns, delete_command, read_commands, run_commands, version_commands, write_commands
from shardmill.cli.options import StrictCommand
from shardmill.cli.signals import ended_by_signals
from shardmill.errors import ShardmillError

_OBJECTS_BETWEEN_COLLECTIONS = 250_000  # more than the imports make; at Python's 700, it adds a sixth to their time

app = typer.Typer(
    help="Small, verified Parquet shards for generated ML datasets, in a bucket, a Hugging Face repo or a folder.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (
    *run_commands.COMMANDS,
    *write_commands.COMMANDS,
    columns.alter,
    delete_command.delete,
    *version_commands.COMMANDS,
    *read_commands.COMMANDS,
):
    app.command(cls=StrictCommand)(command)


def _print_version(is_asked: bool) -> None:
    if is_asked:
        from importlib.metadata import version

        print("shardmill", version("shardmill"))
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    pass


def main() -> None:
    if isinstance(sys.stdout, TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a column's name must not crash an ASCII terminal
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    try:
        with ended_by_signals():
            app(prog_name="shardmill")
    except ShardmillError as error:
        print("shardmill:", error, *getattr(error, "__notes__", ()), file=sys.stderr)
        sys.exit(1)
    finally:
        gc.freeze()  # or Python, on its way out, looks for cycles among all that pyarrow and pandas have imported
