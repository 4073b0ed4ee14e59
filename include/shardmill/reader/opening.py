"""Telling a shardmill dataset from plain Parquet files. This is the one place that asks."""

import glob
from pathlib import Path

from shardmill.errors import SpecError
from shardmill.locations import Location, PathOrUrl
from shardmill.metadata import paths
from shardmill.reader.index import Index, View
from shardmill.reader.plain_index import PlainDataset, PlainIndex, read_plain
from shardmill.reader.shard_index import ShardIndex
from shardmill.repo import destination_at
from shardmill.repo.log import Log, Reference, open_snapshot, resolve
from shardmill.repo.snapshot import Snapshot
from shardmill.spec import load_spec, spec_file_of


def locate(given: PathOrUrl, snapshot: Reference | None = None) -> Snapshot | PlainDataset:
    """Return what is at a folder, file or glob, or at a spec's primary: as it is now, or in an earlier snapshot."""
    location = _location_of(given)
    current = _current_snapshot(location)
    if current is None and snapshot is not None:
        raise SpecError(f"{location} is not a shardmill dataset, so it has no snapshot {snapshot}.")
    if current is None:
        plain = read_plain(location)
        # What was listed may be the first shards of a publish that has landed since we looked for a head.
        has_metadata = any(plain.found.relative(entry).startswith(f"{paths.META}/") for entry in plain.found.entries)
        return (_current_snapshot(location) if has_metadata else None) or plain
    log = Log(current)
    return current if snapshot is None else open_snapshot(log, resolve(log, snapshot))


def open_index(given: PathOrUrl, view: View, snapshot: Reference | None = None) -> Index:
    source = locate(given, snapshot)
    return PlainIndex(source, view) if isinstance(source, PlainDataset) else ShardIndex(source, view)


def _location_of(given: PathOrUrl) -> Location:
    if spec_file := spec_file_of(given):
        return next(iter(load_spec(Path(spec_file)).destinations.values())).location
    return Location.parse(given)


def _current_snapshot(location: Location) -> Snapshot | None:
    if location.is_local:
        could_have_head = Path(location.path).is_dir()
    else:
        could_have_head = location.can_hold_dataset and not glob.has_magic(location.path)
    snapshot = destination_at(location).snapshot_for_reading() if could_have_head else None
    return snapshot if snapshot and snapshot.exists else None
