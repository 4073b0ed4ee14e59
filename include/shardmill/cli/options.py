"""Arguments that several commands share."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from shardmill.errors import SpecError

if TYPE_CHECKING:
    from shardmill.stores.base import Store

Json = Annotated[bool, Option("--json", help="Print the result as JSON.")]
Location = Annotated[
    str, Argument(metavar="LOCATION", help="A folder, gs://bucket/prefix or hf://datasets/owner/name.")
]
LocationOrSpec = Annotated[
    str, Argument(metavar="LOCATION", help="A dataset's location, or a spec for all its destinations.")
]
Transfers = Annotated[int, Option(min=1, max=64, help="Transfers at once.")]
Config = Annotated[str | None, Option(help="The config of a dataset that has several.")]


def stores_at(location: str) -> "tuple[str, list[Store]]":
    """A name for the dataset, and its stores."""
    from shardmill.pipeline.plan import default_credentials, open_destination
    from shardmill.spec import load_spec
    from shardmill.stores import open_store

    if not location.lower().endswith((".yaml", ".yml")) or Path(location).is_dir() or "://" in location:
        return location, [open_store(location)]
    spec = load_spec(Path(location))
    return spec.name, [open_destination(entry, default_credentials) for entry in spec.destinations.values()]


def pairs(items: list[str] | None, flag: str) -> dict[str, str]:
    if malformed := [item for item in items or () if "=" not in item]:
        raise SpecError(f"{flag} takes NAME=VALUE, found {malformed[0]!r}.")
    return dict(item.split("=", 1) for item in items or ())
