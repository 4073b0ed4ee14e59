"""A dataset at its destinations. Whatever changes one goes through a `Transaction`; nothing else writes a head."""

from shardmill.errors import SpecError
from shardmill.locations import Connect, Location
from shardmill.repo.backends.hub import BranchingDestination
from shardmill.repo.backends.object_store import ObjectDestination
from shardmill.repo.destination import Destination
from shardmill.spec import DestinationSettings
from shardmill.storage import open_storage
from shardmill.storage.connections import default_credentials

_BACK_ENDS: dict[str, type[Destination]] = {"objects": ObjectDestination, "branches": BranchingDestination}


def open_destination(settings: DestinationSettings, connect: Connect = default_credentials) -> Destination:
    """Return a destination of a spec or a push. This makes no request."""
    location, credentials = settings.location, connect(settings.connection)
    if credentials and location.scheme.credential not in (None, *credentials):
        raise SpecError(f"connection {settings.connection!r} is for another kind of store than {location}.")
    storage = open_storage(location, credentials)
    return _BACK_ENDS[storage.family](storage, settings.private)


def destination_at(location: Location) -> Destination:
    """Return the destination at a location, with the environment's credentials."""
    storage = open_storage(location)
    return _BACK_ENDS[storage.family](storage, private=None)
