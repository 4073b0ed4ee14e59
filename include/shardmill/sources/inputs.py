"""Input files: listed once with their versions, grouped into chunks, and opened only if they have not changed."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from shardmill.errors import DataError, NotFoundError, SpecError
from shardmill.locations import Credentials, Location
from shardmill.metadata import layout
from shardmill.metadata.layout import Keys
from shardmill.metadata.records import Record
from shardmill.names import MAX_SHARDS, check_split
from shardmill.sources.files import InputFile
from shardmill.spec.keys import Format, SourceSettings
from shardmill.storage import open_storage
from shardmill.storage.base import Entry
from shardmill.storage.listing import Found, find, open_file
from shardmill.units import listed

log = logging.getLogger(__name__)

_SHARDS_A_CHUNK = 8  # in input bytes; every chunk ends in one shard that is not full


class Input(Record):
    """A file as it was when the run was planned."""

    root: str
    revision: str | None = None
    path: str
    size: int
    version: str
    split: str | None = None  # where its place in a folder names one
    keys: Keys = {}

    @property
    def name(self) -> str:
        return f"{self.root.rstrip('/')}/{self.path}"


def input_patterns(patterns: Sequence[str], partition: str) -> list[str]:
    return [pattern.replace("{partition}", partition) for pattern in patterns]


def awaited_input(source: SourceSettings, partition: str, credentials: Credentials) -> str | None:
    """A pattern that matches nothing yet: the marker's if there is one, or else any of the source's."""
    if source.wait and source.wait.marker:
        (marker,) = input_patterns([source.wait.marker], partition)
        return None if find(Location.parse(marker), credentials).entries else marker
    patterns = input_patterns(source.files, partition)
    return next(
        (
            pattern
            for pattern in patterns
            if not data_entries(find(Location.parse(pattern), credentials), source.format)
        ),
        None,
    )


def data_entries(found: Found, kind: Format | None) -> list[Entry]:
    if found.kind == "file":
        return found.entries
    entries = [entry for entry in found.entries if not layout.is_metadata(found.relative(entry))]
    if found.kind == "glob" or (kind and not any(layout.format_of(entry.path) == kind for entry in entries)):
        return entries
    data = [entry for entry in entries if (own := layout.format_of(entry.path)) and kind in (None, own)]
    if data and len(data) < len(entries):
        others = sorted({found.relative(entry) for entry in entries} - {found.relative(entry) for entry in data})
        log.warning("%s: left out what is not %s data: %s.", found.storage.location, kind or "known", listed(others))
    return data or entries


def list_inputs(patterns: Sequence[str], kind: Format | None, credentials: Credentials) -> tuple[Format, list[Input]]:
    inputs: dict[str, Input] = {}
    for pattern in patterns:
        try:
            found = find(Location.parse(pattern), credentials)
        except NotFoundError as error:
            raise SpecError(f"{pattern} matches no data files: {error}") from None
        if not (entries := data_entries(found, kind)):
            raise SpecError(f"{pattern} matches no data files.")
        for file in _inputs_of(found, entries):
            # A file that two patterns name, or that a linked folder repeats, counts once.
            local = found.storage.local_path(file.path)
            inputs.setdefault(str(local.parent.resolve() / local.name) if local else file.name, file)
    files = list(inputs.values())
    return kind or _one_format(files), files


def _inputs_of(found: Found, entries: Sequence[Entry]) -> Iterator[Input]:
    relative = [found.relative(entry) for entry in entries]
    for entry, path, folder_keys in zip(entries, relative, layout.folder_keys(relative), strict=True):
        split = layout.split_of(path) if found.kind == "folder" else None
        keys = {key: value for key, value in folder_keys.items() if (key, value) != ("split", split)}
        yield Input(
            root=str(found.storage.location),
            revision=found.storage.revision,
            path=entry.path,
            size=entry.size,
            version=entry.version,
            split=split and check_split(split),
            keys={} if layout.is_own_shard(entry.path) else keys,
        )


def _one_format(files: Sequence[Input]) -> Format:
    names: dict[Format | None, list[str]] = {}
    for file in files:
        names.setdefault(layout.format_of(file.path), []).append(file.name)
    if None in names:
        raise SpecError(f"{listed(names[None], 3)}: unknown format. Set `format`, or use one of {layout.EXTENSIONS}.")
    if len(names) > 1:
        found = "; ".join(f"{kind}: {listed(paths, 2)}" for kind, paths in names.items())
        raise SpecError(f"the input mixes formats ({found}). Narrow it with a glob, or set `format`.")
    return next(filter(None, names))


def with_splits(files: Sequence[Input], given: Sequence[str] | None) -> list[Input]:
    """Keep the splits that the folder names, unless the user has given others."""
    named = sorted({file.split for file in files if file.split})
    if given and len(named) > 1:
        raise SpecError(
            f"the input has splits of its own ({', '.join(named)}), which would be mixed into {', '.join(given)}. "
            "Leave the splits setting out to keep them, or name the files by a glob to mix them."
        )
    if given:
        return [file.model_copy(update={"split": None}) for file in files]
    if named not in ([], ["train"]) and (unnamed := [file.name for file in files if not file.split]):
        raise SpecError(
            f"some files name a split ({', '.join(named)}) but {listed(unnamed, 3)} do not. "
            "Move those into a split's folder, or name the files by a glob to put all in one split."
        )
    return list(files)


def chunked(files: Sequence[Input], shard_size: int) -> tuple[tuple[Input, ...], ...]:
    target = max(_SHARDS_A_CHUNK * shard_size, 2 * sum(file.size for file in files) // MAX_SHARDS)
    chunks: list[list[Input]] = []
    size = target
    for file in files:
        if size >= target:
            chunks.append([])
            size = 0
        chunks[-1].append(file)
        size += file.size
    return tuple(map(tuple, chunks))


def input_file(planned: Input, credentials: Credentials) -> InputFile:
    storage = open_storage(Location.parse(planned.root), credentials).at(planned.revision)

    def check() -> None:
        if not planned.revision and getattr(storage.stat(planned.path), "version", None) != planned.version:
            raise DataError(f"{planned.name} has changed or gone since the run was planned. Start a new run.")

    @contextmanager
    def opened() -> Iterator[Any]:
        check()
        with open_file(storage, planned.path, planned.size) as stream:
            yield stream
        check()

    local = storage.local_path(planned.path)
    return InputFile(planned.name, opened, local.parent if local else Path(), planned.keys)
