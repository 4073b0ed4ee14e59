"""Arguments that several commands share."""

from typing import Annotated

from typer import Argument, Option

from shardmill.errors import SpecError

Json = Annotated[bool, Option("--json", help="Print the result as JSON.")]
LocationArgument = Annotated[
    str, Argument(metavar="LOCATION", help="A folder, gs://bucket/prefix or hf://datasets/owner/name.")
]
LocationOrSpecArgument = Annotated[
    str, Argument(metavar="LOCATION", help="A dataset's location, or a spec for all its destinations.")
]
SNAPSHOT_HELP = "A snapshot's id, a tag, or a time such as 2026-01-05T12:00Z."
SnapshotOption = Annotated[str | None, Option(help=f"{SNAPSHOT_HELP} By default the current one.")]
Transfers = Annotated[int, Option(min=1, max=64, help="Transfers at once.")]
Config = Annotated[str | None, Option(help="The config of a dataset that has several.")]


def pairs(items: list[str] | None, flag: str) -> dict[str, str]:
    if malformed := [item for item in items or () if "=" not in item]:
        raise SpecError(f"{flag} takes NAME=VALUE, found {malformed[0]!r}.")
    return dict(item.split("=", 1) for item in items or ())
