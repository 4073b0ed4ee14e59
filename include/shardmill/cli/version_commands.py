"""The commands about a dataset's earlier snapshots."""

from typing import Annotated

from typer import Argument, Option

import shardmill
from shardmill.cli.options import SNAPSHOT_HELP, Json, LocationOrSpecArgument, OwnCredentials, SnapshotOption
from shardmill.cli.output import log_text, show, spinner, table
from shardmill.errors import SpecError


def log(
    location: LocationOrSpecArgument,
    limit: Annotated[int | None, Option(min=1, help="Only the last so many commits.")] = None,
    as_json: Json = False,
) -> None:
    """List a dataset's commits, newest first."""
    with spinner():
        commits = shardmill.Repository(location).log(limit)
    show({"commits": commits}, as_json, log_text(commits))


def diff(
    location: LocationOrSpecArgument,
    before: Annotated[str, Argument(metavar="SNAPSHOT", help=SNAPSHOT_HELP)],
    after: Annotated[str | None, Argument(metavar="[SNAPSHOT]", help="By default the current one.")] = None,
    as_json: Json = False,
) -> None:
    """Show the partitions and columns that changed between two snapshots."""
    with spinner():
        found = shardmill.Repository(location).diff(before, after)
    show(found, as_json)


def tag(
    location: LocationOrSpecArgument,
    name: Annotated[str | None, Argument(metavar="[NAME]", help="Without one, the tags are listed.")] = None,
    snapshot: SnapshotOption = None,
    delete: Annotated[bool, Option("--delete", help="Remove the tag.")] = False,
    own_credentials: OwnCredentials = False,
    as_json: Json = False,
) -> None:
    """Name a snapshot, so that gc keeps it."""
    if (name is None and (delete or snapshot)) or (delete and snapshot):
        raise SpecError("give a NAME, with either --snapshot or --delete; or none of them, to list the tags.")
    with spinner():
        repository = shardmill.Repository(location, own_credentials=own_credentials)
        if name is None:
            tags = repository.tags()
            result, text = (
                {"tags": tags},
                table(["Tag", "Snapshot"], list(tags.items()), ()) if tags else "No tags.",
            )
        else:
            tagged = repository.delete_tag(name) if delete else repository.tag(name, snapshot)
            result, text = tagged.model_dump(mode="json"), str(tagged)
    show(result, as_json, text)


def restore(
    location: LocationOrSpecArgument,
    snapshot: Annotated[str, Option(help=SNAPSHOT_HELP)],
    partition: Annotated[list[str] | None, Option(help="Only this partition; give it again for more.")] = None,
    own_credentials: OwnCredentials = False,
    as_json: Json = False,
) -> None:
    """Go back to an earlier snapshot, by a new commit."""
    with spinner() as progress:
        repository = shardmill.Repository(location, progress=progress, own_credentials=own_credentials)
        restored = repository.restore(snapshot, partition)
    show(restored, as_json)


COMMANDS = (log, diff, tag, restore)
