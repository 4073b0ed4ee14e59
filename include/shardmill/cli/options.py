"""Arguments that several commands share."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from shardmill.errors import SpecError

if TYPE_CHECKING:
    from shardmill.repo.destination import Destination

Json = Annotated[bool, Option("--json", help="Print the result as JSON.")]
Location = Annotated[
    str, Argument(metavar="LOCATION", help="A folder, gs://bucket/prefix or hf://datasets/owner/name.")
]
LocationOrSpec = Annotated[
    str, Argument(metavar="LOCATION", help="A dataset's location, or a spec for all its destinations.")
]
Transfers = Annotated[int, Option(min=1, max=64, help="Transfers at once.")]
Config = Annotated[str | None, Option(help="The config of a dataset that has several.")]


def stores_at(location: str) -> "tuple[str, list[Destination]]":
    """A name for the dataset, and its destinations."""
    from shardmill.locations import Location, is_url
    from shardmill.repo import destination_at, open_destination
    from shardmill.spec import load_spec

    if not location.lower().endswith((".yaml", ".yml")) or Path(location).is_dir() or is_url(location):
        return location, [destination_at(Location.of_dataset(location))]
    spec = load_spec(Path(location))
    return spec.name, [open_destination(entry) for entry in spec.destinations.values()]


def pairs(items: list[str] | None, flag: str) -> dict[str, str]:
    if malformed := [item for item in items or () if "=" not in item]:
        raise SpecError(f"{flag} takes NAME=VALUE, found {malformed[0]!r}.")
    return dict(item.split("=", 1) for item in items or ())
