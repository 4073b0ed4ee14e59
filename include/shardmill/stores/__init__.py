"""Folders, GCS and the Hub behind one small interface, and the commit protocol on top of it."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from shardmill.errors import SpecError
from shardmill.stores.base import Store


def open_store(location: str | Path, credentials: Mapping[str, Any] | None = None, private: bool = True) -> Store:
    """The store at a location. It makes no request yet, and imports only the client that it needs."""
    location = str(location)
    if match := re.fullmatch(r"gs://([^/]+)/*(.*?)/*", location):
        from shardmill.stores.gcs import GcsStore

        return GcsStore(match[1], match[2], credentials or {})
    if match := re.fullmatch(r"hf://datasets/([^/@]+/[^/@]+)(?:@([^/]+))?/?", location):
        from shardmill.stores.hub import HubStore

        return HubStore(match[1], match[2], credentials or {}, private)
    if not location or re.match(r"\w\w+:/", location):
        raise SpecError(
            f"{location!r} is not a location: use a folder, gs://bucket/prefix or hf://datasets/owner/name."
        )
    from shardmill.stores.folder import FolderStore

    return FolderStore(Path(location))
