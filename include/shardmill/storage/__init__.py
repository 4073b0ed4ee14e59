"""Bytes in a folder, on GCS and on the Hub. Nothing here knows what a head or a shard is."""

import logging
from pkgutil import resolve_name

from shardmill.locations import Credentials, Location
from shardmill.storage.interface import Storage

log = logging.getLogger(__name__)


def open_storage(location: Location, credentials: Credentials | None = None) -> Storage:
    """Return the storage at a location. This makes no request, and imports only the client that it needs."""
    storage: Storage = resolve_name(location.scheme.storage)(location, credentials or {})
    return storage


def default_credentials(connection: str | None) -> Credentials:
    """Outside Airflow there are no connections, and each client finds its own credentials."""
    if connection:
        log.warning("The connection %r exists only in Airflow; this uses the environment's credentials.", connection)
    return {}
