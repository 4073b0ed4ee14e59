"""Deleting garbage while writers are at work, however long either of them is paused.

`gc` first announces the files that it has condemned, then looks again for anything that needs them, and deletes each
only if it still has the generation that was listed. A writer first stores its commit record, then looks for
announcements, and writes anew any condemned file that it needs. Each writes before it reads, so at least one of them
sees the other.

A full disk has no room for an announcement. There `gc` holds the folder's lock from its second look to its last
deletion. A writer needs that lock to store its record, so either `gc` sees the record or the writer sees what is gone.
"""

import shutil
from collections.abc import Callable, Collection, Sequence
from itertools import chain

from shardmill.errors import DamagedError, DiskFullError, NotFoundError
from shardmill.metadata import paths
from shardmill.metadata.records import Record
from shardmill.names import unique_id
from shardmill.runtime.scratch import scratch
from shardmill.runtime.threads import parallel_map
from shardmill.storage.interface import Entry, ObjectStorage, crc32c
from shardmill.storage.streams import open_file

Condemned = set[tuple[str, str]]  # paths, each with a generation


class _Announcement(Record):
    files: dict[str, str]  # by path, its generation


def sweep(storage: ObjectStorage, garbage: Sequence[Entry], look_again: Callable[[], Collection[Entry]]) -> list[Entry]:
    """Delete those of `garbage` that `look_again` also returns and that nobody takes back. Return them."""
    if not garbage:
        return []

    def confirm() -> list[list[Entry]]:
        # What names a file goes before the file, so that a sweep that is cut short leaves no snapshot with holes in it.
        confirmed = set(look_again())
        return [
            [entry for entry in garbage if entry in confirmed and entry.path.startswith(f"{folder}/")]
            for folder in (paths.HISTORY, paths.MANIFESTS, paths.HELD, paths.INPUTS, paths.PARTIAL)
        ]

    announcement = f"{paths.CONDEMNED}/{unique_id()}.json"
    try:
        storage.write(announcement, _Announcement(files={entry.path: entry.generation for entry in garbage}).dump())
    except DiskFullError:
        return storage.delete_exclusively(lambda: chain.from_iterable(confirm()))
    deleted = []
    for doomed in confirm():
        outcomes = parallel_map(lambda entry: storage.delete(entry.path, entry.generation), doomed)
        deleted += [entry for entry, is_gone in zip(doomed, outcomes, strict=True) if is_gone]
    storage.delete(announcement)
    return deleted


def forget_spent_announcements(storage: ObjectStorage) -> None:
    """Remove those that a `gc` which was killed has left, once it could delete nothing more if it were only paused."""
    for path, condemned in _announcements(storage).items():
        if not any(parallel_map(lambda file: _is_unchanged(storage, file), sorted(condemned))):
            storage.delete(path)


def condemned_files(storage: ObjectStorage) -> Condemned:
    return set[tuple[str, str]]().union(*_announcements(storage).values())


def take_back(storage: ObjectStorage, needed: Collection[str]) -> None:
    """Give a new generation to each needed file that is condemned. One that is already gone stays gone."""
    for path, generation in sorted(condemned_files(storage)):
        entry = storage.stat(path) if path in needed else None
        if entry and entry.generation == generation:
            _write_anew(storage, entry)


def _announcements(storage: ObjectStorage) -> dict[str, Condemned]:
    found = {}
    for entry in storage.entries(paths.CONDEMNED):
        try:
            found[entry.path] = set(_Announcement.parse(storage.read(entry.path), entry.path).files.items())
        except (NotFoundError, DamagedError):  # its sweep has ended, or it is none of ours
            continue
    return found


def _is_unchanged(storage: ObjectStorage, file: tuple[str, str]) -> bool:
    path, generation = file
    entry = storage.stat(path)
    return entry is not None and entry.generation == generation


def _write_anew(storage: ObjectStorage, entry: Entry) -> None:
    with scratch() as folder:
        copy = folder / "copy"
        try:
            with open_file(storage, entry.path, entry.size) as source, copy.open("wb") as sink:
                shutil.copyfileobj(source, sink, 8 << 20)
        except NotFoundError:
            return
        with copy.open("rb") as file:
            checksum = f"{crc32c(file):08x}"
        storage.upload(entry.path, copy, entry.crc32c or checksum, name=entry.path)
