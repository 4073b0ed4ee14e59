"""The options that declare columns, and the command that changes those of a dataset."""

import re
from typing import Annotated, Any

from typer import Option

import shardmill
from shardmill.cli.options import Json, LocationOrSpecArgument, OwnCredentials, pairs
from shardmill.cli.output import show, spinner

DeclaredColumns = Annotated[
    list[str] | None,
    Option(help="NAME=DTYPE; with a shape, NAME=float32[125,64]; with class names, NAME=label[cat,dog]."),
]
KeepBits = Annotated[list[str] | None, Option(help="NAME=BITS: round a float column's mantissa.")]
MaxError = Annotated[list[str] | None, Option(help="NAME=ERROR: round a float column, by at most so much.")]


def alter(
    location: LocationOrSpecArgument,
    add: Annotated[
        str | None, Option(metavar="FILE.py:FUNCTION", help="Takes an Arrow batch, and returns new columns for it.")
    ] = None,
    using: Annotated[
        list[str] | None, Option(metavar="COLUMN", help="A column that the function gets; by default all.")
    ] = None,
    rename: Annotated[list[str] | None, Option(metavar="OLD=NEW", help="Give a column another name.")] = None,
    drop: Annotated[list[str] | None, Option(metavar="COLUMN", help="Remove a column.")] = None,
    column: DeclaredColumns = None,
    keep_bits: KeepBits = None,
    max_error: MaxError = None,
    processes: Annotated[int, Option(help="Rewrite the shards in so many processes.")] = 1,
    keep_finished: Annotated[
        bool, Option("--keep-finished", help="Reuse an earlier attempt's shards although the function has changed.")
    ] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Only give the new columns, and the bytes it takes.")] = False,
    own_credentials: OwnCredentials = False,
    as_json: Json = False,
) -> None:
    """Add, rename, drop, convert or round columns, in place."""
    renamed, columns = pairs(rename, "--rename"), declared_columns(column, keep_bits, max_error)
    with spinner() as progress:
        repository = shardmill.Repository(location, progress=progress, own_credentials=own_credentials)
        altered = repository.alter(
            add, using, renamed, drop, columns, processes, keep_finished=keep_finished, dry_run=dry_run
        )
    show(altered, as_json)


def declared_columns(
    column: list[str] | None, keep_bits: list[str] | None, max_error: list[str] | None
) -> dict[str, dict[str, Any]]:
    columns = {name: _column(text) for name, text in pairs(column, "--column").items()}
    for name, bits in pairs(keep_bits, "--keep-bits").items():
        columns.setdefault(name, {})["keep_bits"] = _json_or_text(bits)
    for name, error in pairs(max_error, "--max-error").items():
        columns.setdefault(name, {})["max_error"] = _json_or_text(re.sub(r"^\.", "0.", error))
    return columns


def _column(text: str) -> dict[str, Any]:
    if match := re.fullmatch(r"label\[(.*)\]", text):
        return {"dtype": "label", "names": [name.strip() for name in match[1].split(",")]}
    if match := re.fullmatch(r"(.*?)(\[(?:\d+|null)(?:, ?\d+)*\])", text):
        return {"dtype": match[1] or None, "shape": _json_or_text(match[2])}
    return {"dtype": text}


def _json_or_text(value: str) -> Any:
    import json

    try:
        return json.loads(value)
    except ValueError:
        return value
