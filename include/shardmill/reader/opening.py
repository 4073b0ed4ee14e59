"""Telling a shardmill dataset from plain Parquet files. This is the one place that asks."""

import glob
from pathlib import Path

from shardmill.errors import SpecError
from shardmill.locations import Location, PathOrUrl
from shardmill.reader.index import Index, View
from shardmill.reader.own_index import OwnIndex
from shardmill.reader.plain import PlainDataset, read_plain
from shardmill.reader.plain_index import PlainIndex
from shardmill.repo import destination_at
from shardmill.repo.log import Log
from shardmill.repo.snapshot import Snapshot
from shardmill.repo.versions import Reference, open_snapshot, resolve


def locate(given: PathOrUrl, snapshot: Reference | None = None) -> Snapshot | PlainDataset:
    """Return what is at a folder, file or glob: as it is now, or in an earlier snapshot."""
    location = Location.parse(given)
    current = destination_at(location).readable() if _could_have_head(location) else None
    if current and current.exists:
        log = Log(current)
        return current if snapshot is None else open_snapshot(log, resolve(log, snapshot))
    if snapshot is not None:
        raise SpecError(f"{location} is not a shardmill dataset, so it has no snapshot {snapshot}.")
    return read_plain(location)


def open_index(given: PathOrUrl, view: View, snapshot: Reference | None = None) -> Index:
    source = locate(given, snapshot)
    return PlainIndex(source, view) if isinstance(source, PlainDataset) else OwnIndex(source, view)


def _could_have_head(location: Location) -> bool:
    if location.is_local:
        return Path(location.path).is_dir()
    return location.can_hold_dataset and not glob.has_magic(location.path)
