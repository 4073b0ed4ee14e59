"""Bytes in a folder, in a bucket and on the Hub. Nothing here knows what a head or a shard is."""

from pkgutil import resolve_name

from shardmill.locations import Credentials, Location
from shardmill.storage.interface import Storage


def open_storage(location: Location, credentials: Credentials | None = None) -> Storage:
    """Return the storage at a location. This makes no request, and imports only the client that it needs."""
    storage: Storage = resolve_name(location.scheme.storage)(location, credentials or {})
    return storage
