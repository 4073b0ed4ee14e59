"""Telling a shardmill dataset from plain Parquet files. This is the one place that asks."""

import glob
from pathlib import Path

from shardmill.locations import Location, PathOrUrl
from shardmill.reader.index import Index, View
from shardmill.reader.own_index import OwnIndex
from shardmill.reader.plain import PlainDataset, read_plain
from shardmill.reader.plain_index import PlainIndex
from shardmill.repo import destination_at
from shardmill.repo.snapshot import Snapshot


def locate(given: PathOrUrl) -> Snapshot | PlainDataset:
    """Return what is at a folder, file or glob."""
    location = Location.parse(given)
    if _could_have_head(location):
        current = destination_at(location).readable()
        if current.exists:
            return current
    return read_plain(location)


def open_index(given: PathOrUrl, view: View) -> Index:
    source = locate(given)
    return PlainIndex(source, view) if isinstance(source, PlainDataset) else OwnIndex(source, view)


def _could_have_head(location: Location) -> bool:
    if location.is_local:
        return Path(location.path).is_dir()
    return location.can_hold_dataset and not glob.has_magic(location.path)
