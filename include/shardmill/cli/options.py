"""Arguments that several commands share."""

from collections import Counter
from typing import Annotated, Any

from typer import Argument, Option
from typer.core import TyperCommand

from shardmill.errors import SpecError
from shardmill.locations import allowed_locations

Json = Annotated[bool, Option("--json", help="Print the result as JSON.")]
LocationArgument = Annotated[str, Argument(metavar="LOCATION", help=f"One of: {allowed_locations()}.")]
LocationOrSpecArgument = Annotated[
    str, Argument(metavar="LOCATION", help="A dataset's location, or a spec for all its destinations.")
]
SNAPSHOT_HELP = "A snapshot's id, a tag, or a time such as 2026-01-05T12:00Z."
SnapshotOption = Annotated[str | None, Option(help=f"{SNAPSHOT_HELP} By default the current one.")]
Transfers = Annotated[int, Option(min=1, max=64, help="Transfers at once.")]
Private = Annotated[
    bool | None,
    Option("--private/--public", help="Of a Hub repo. A new one is private, and a public one needs --public at first."),
]
OwnCredentials = Annotated[
    bool, Option("--own-credentials", help="Write with the environment's credentials, not the spec's connections.")
]
Config = Annotated[str | None, Option(help="The config of a dataset that has several.")]


class StrictCommand(TyperCommand):
    """Refuses an option that takes one value and is given twice, of which the last would silently win."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        _, _, given = self.make_parser(ctx).parse_args(list(args))
        for option, count in Counter(given).items():
            if count > 1 and not option.multiple:
                raise SpecError(f"{'/'.join([*option.opts, *option.secondary_opts])} is given twice. Give it once.")
        return super().parse_args(ctx, args)


def pairs(items: list[str] | None, flag: str) -> dict[str, str]:
    found: dict[str, str] = {}
    for item in items or ():
        name, equals, value = item.partition("=")
        if not equals:
            raise SpecError(f"{flag} takes NAME=VALUE, found {item!r}.")
        if name in found:
            raise SpecError(f"{flag} names {name!r} twice. Give it once.")
        found[name] = value
    return found
