"""A dataset at its destinations. Whatever changes one goes through a `Transaction`; nothing else writes a head."""

from shardmill.locations import Connect, Location
from shardmill.repo.backends.hub import BranchingDestination
from shardmill.repo.backends.object_store import ObjectDestination
from shardmill.repo.destination import Destination
from shardmill.spec import DestinationSettings
from shardmill.storage import default_credentials, open_storage
from shardmill.storage.interface import BranchingStorage, ObjectStorage, Storage


def open_destination(settings: DestinationSettings, connect: Connect = default_credentials) -> Destination:
    """Return a destination of a spec or a push. This makes no request."""
    return _back_end(open_storage(settings.location, connect(settings.connection)), settings.private)


def destination_at(location: Location) -> Destination:
    """Return the destination at a location, with the environment's credentials."""
    return _back_end(open_storage(location), private=True)


def _back_end(storage: Storage, private: bool) -> Destination:
    if isinstance(storage, BranchingStorage):
        return BranchingDestination(storage, private)
    if isinstance(storage, ObjectStorage):
        return ObjectDestination(storage, private)
    raise TypeError(f"{type(storage).__name__} is neither an ObjectStorage nor a BranchingStorage.")
