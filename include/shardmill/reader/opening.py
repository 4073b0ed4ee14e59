"""Telling a shardmill dataset from plain Parquet files. This is the one place that asks."""

from pathlib import Path

from shardmill.errors import SpecError
from shardmill.locations import DEFAULT_CONFIG, Location, PathOrUrl
from shardmill.metadata import paths
from shardmill.reader.index import Index, View
from shardmill.reader.plain_index import PlainDataset, PlainIndex
from shardmill.reader.shard_index import ShardIndex
from shardmill.repo import destination_at
from shardmill.repo.log import Log, Reference, open_snapshot, resolve
from shardmill.repo.snapshot import Snapshot
from shardmill.spec import load_spec, spec_file_of


def locate(given: PathOrUrl, snapshot: Reference | None = None, config: str | None = None) -> Snapshot | PlainDataset:
    """Return what is at a folder, file or glob, or at a spec's primary: as it is now, or in an earlier snapshot."""
    location = _location_of(given)
    current = _config_at(location, config) or _own_or_plain(location, config)
    if isinstance(current, PlainDataset):
        if snapshot is not None:
            raise SpecError(f"{location} is not a shardmill dataset, so it has no snapshot {snapshot}.")
        return current
    log = Log(current)
    return current if snapshot is None else open_snapshot(log, resolve(log, snapshot))


def _own_or_plain(location: Location, config: str | None) -> Snapshot | PlainDataset:
    if current := _current_snapshot(location):
        if config not in (None, location.config or DEFAULT_CONFIG):
            raise SpecError(f"{location} has no config {config!r}: no folder of that name holds a dataset.")
        return current
    plain = PlainDataset(location)
    files = [plain.found.relative(entry) for entry in plain.found.entries]
    if any(name.startswith(f"{paths.META}/") for name in files):  # a first publish may have landed since we looked
        return _current_snapshot(location) or plain
    only, *others = plain.declared.entries
    is_only_config = config is None and not others and f"{only}/{paths.HEAD}" in files
    return (_config_at(location, only) if is_only_config else None) or plain


def _config_at(location: Location, config: str | None) -> Snapshot | None:
    folder = location.of_config(config) if config else None
    return _current_snapshot(folder) if folder else None


def open_index(given: PathOrUrl, view: View, snapshot: Reference | None = None) -> Index:
    source = locate(given, snapshot, view.config)
    return PlainIndex(source, view) if isinstance(source, PlainDataset) else ShardIndex(source, view)


def _location_of(given: PathOrUrl) -> Location:
    if spec_file := spec_file_of(given):
        return load_spec(Path(spec_file)).primary.location
    return Location.parse(given)


def _current_snapshot(location: Location) -> Snapshot | None:
    could_have_head = Path(location.path).is_dir() if location.is_local else location.can_hold_dataset
    snapshot = destination_at(location).snapshot_for_reading() if could_have_head else None
    return snapshot if snapshot and snapshot.exists else None
