"""Records that never change are kept on this machine, so that looking at an old dataset takes few requests."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import MappingProxyType

from shardmill.errors import StoreError, TransientError
from shardmill.metadata import paths
from shardmill.runtime.threads import parallel_map
from shardmill.storage.interface import Storage
from shardmill.storage.local_files import recall, remember

_BYTES_AS_TEXT = "latin-1"


@contextmanager
def remembering(storage: Storage) -> Iterator[None]:
    """Within this, a record is fetched only if the listing shows a version of it that this machine has not seen."""
    if not storage.location.is_local:
        with suppress(StoreError, TransientError):  # whoever reads the destination next will say so
            storage.at_hand = _records(storage.latest())
    try:
        yield
    finally:
        storage.at_hand = MappingProxyType({})


def _records(storage: Storage) -> dict[str, bytes]:
    listings = parallel_map(storage.entries, (paths.MANIFESTS, paths.INPUTS, paths.LOG))
    keys = {entry.path: f"record {storage.location}/{entry.path} {entry.version}" for own in listings for entry in own}
    known = recall(keys.values())
    unseen = [path for path, key in keys.items() if key not in known]
    fetched = zip(unseen, parallel_map(storage.read_if_there, unseen), strict=True)
    remember(new := {keys[path]: data.decode(_BYTES_AS_TEXT) for path, data in fetched if data})
    known |= new
    return {path: known[key].encode(_BYTES_AS_TEXT) for path, key in keys.items() if key in known}
