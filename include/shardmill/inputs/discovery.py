"""Input files: listed once with their versions, grouped into chunks, and opened only if they have not changed."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from shardmill.errors import DataError, NotFoundError, SpecError
from shardmill.inputs import layout
from shardmill.inputs.configs import Configs
from shardmill.inputs.layout import Keys
from shardmill.inputs.listing import Found, find, open_content
from shardmill.inputs.parsing import InputFile
from shardmill.inputs.table_logs import without_table_logs
from shardmill.locations import Credentials, Location, is_url
from shardmill.metadata.card import DamagedCardError
from shardmill.metadata.records import Record
from shardmill.names import check_split
from shardmill.reader.plain import read_card
from shardmill.runtime.units import listed
from shardmill.spec.keys import Format, ReadOptions, SourceSettings
from shardmill.storage import open_storage
from shardmill.storage.interface import Entry
from shardmill.storage.local_versions import FileVersion, file_versions, has_version

log = logging.getLogger(__name__)


class Input(Record):
    """A file as it was when the run was planned."""

    root: str
    revision: str | None = None
    path: str
    size: int
    version: str  # the store's own, or on a disk a digest of the content
    stamp: str | None = None  # on a disk: as long as this stays the same, so does the content
    root_number: int = 0  # among the local folders that a source's patterns start from
    split: str | None = None  # where its place in a folder names one
    keys: Keys = {}
    label: str | None = None  # the sub-folder of an image or a recording

    @property
    def name(self) -> str:
        return f"{self.root.rstrip('/')}/{self.path}"

    @property
    def known_as(self) -> str:
        """Its URL, or on a disk its path from the source's root, which stays the same when that root is moved."""
        if self.stamp is None:
            return self.name
        return f"<{self.root_number}>/{self.path}" if self.root_number else self.path


def input_patterns(patterns: Sequence[str], partition: str) -> list[str]:
    return [pattern.replace("{partition}", partition) for pattern in patterns]


def awaited_input(source: SourceSettings, partition: str, credentials: Credentials) -> str | None:
    """A pattern that matches nothing yet: the marker's if there is one, or else any of the source's."""
    if source.wait and source.wait.marker:
        (marker,) = input_patterns([source.wait.marker], partition)
        return None if find(Location.parse(marker), credentials).entries else marker
    patterns = input_patterns([source.items_glob] if source.items_glob else source.files, partition)
    for pattern in patterns:
        found = find(Location.parse(pattern), credentials)
        if not _data_entries(found, found.entries, source.format):
            return pattern
    return None


def list_inputs(
    patterns: Sequence[str], options: ReadOptions, credentials: Credentials, is_trial: bool = False
) -> tuple[Format, list[Input]]:
    """Return the format and the files of an input. A file that two patterns name, or a link repeats, counts once."""
    files: list[Input] = []
    taken: set[str] = set()
    for pattern in patterns:
        try:
            found = find(Location.parse(pattern), credentials)
        except NotFoundError as error:
            raise SpecError(f"{pattern} matches no data files: {error}") from None
        own: dict[tuple[str, str | None], Input] = {}
        for file in _inputs_of(found, pattern, options):
            local = found.storage.local_path(file.path)
            own.setdefault((str(local.parent.resolve() / local.name) if local else file.name, file.split), file)
        if not own:
            raise SpecError(f"{pattern} matches no data files.")
        files += [file for (identity, _), file in own.items() if identity not in taken]
        taken |= {identity for identity, _ in own}
    return options.format or _one_format(files), _with_local_versions(files, is_trial)


def _with_local_versions(files: Sequence[Input], is_trial: bool) -> list[Input]:
    """A trial reuses nothing and reads few of the files, so it does not wait for their digests."""
    local = [file for file in files if not is_url(file.root)]
    versions = file_versions((file.name for file in local), read=not is_trial)
    numbers = {root: number for number, root in enumerate(dict.fromkeys(file.root for file in local))}
    return [
        file.model_copy(update={**versions[file.name]._asdict(), "root_number": numbers[file.root]})
        if file.name in versions
        else file
        for file in files
    ]


def _inputs_of(found: Found, pattern: str, options: ReadOptions) -> Iterator[Input]:
    candidates = without_table_logs(found)
    entries = {found.relative(entry): entry for entry in _data_entries(found, candidates, options.format)}
    configs = _configs_of(found, pattern)
    config = configs.choose(options.config)
    splits_of: dict[str, list[str | None]] = {}
    for split, names in configs.splits(config, list(entries)).items():
        for name in names:
            splits_of.setdefault(name, []).append(split if found.kind == "folder" else None)
    if len(configs.entries) == 1 and (unnamed := [name for name in entries if name not in splits_of]):
        log.warning("%s: left out what its card does not list: %s.", pattern, listed(unnamed))

    is_media = options.format in layout.MEDIA_FOLDERS or (not options.format and all(map(layout.media_of, entries)))
    is_declared = bool(configs.entries[config].get("data_files"))
    for (name, entry), folder_keys in zip(entries.items(), layout.folder_keys(list(entries)), strict=True):
        by_name = layout.split_of(name) if found.kind == "folder" else None
        folder_split, label = layout.split_and_label_of(name) if is_media else (None, None)
        for split in splits_of.get(name, ()):
            if is_media and not is_declared:
                split = folder_split
            keys = {key: value for key, value in folder_keys.items() if (key, value) != ("split", by_name)}
            yield Input(
                root=str(found.storage.location),
                revision=found.storage.revision,
                path=entry.path,
                size=entry.size,
                version=entry.version,
                split=split and check_split(split),
                keys={} if layout.is_own_shard(entry.path) else keys,
                label=label,
            )


def _configs_of(found: Found, pattern: str) -> Configs:
    try:
        card = read_card(found, pattern)
    except DamagedCardError as error:  # a folder of files may well have a README that was never meant as a card
        log.warning("%s Its splits are taken from the files' names.", error.finding)
        card = {}
    return Configs.of(card, pattern)


def _data_entries(found: Found, entries: list[Entry], kind: Format | None) -> list[Entry]:
    """Return the files that hold rows. In a folder, tables come before tars, images and audio unless `kind` is one."""
    if found.kind == "file":
        return entries
    entries = [entry for entry in entries if not layout.is_metadata(found.relative(entry))]
    if found.kind == "glob":
        return entries
    tables = [entry for entry in entries if (own := layout.format_of(entry.path)) and kind in (None, own)]
    collected = [entry for entry in entries if (own := layout.collection_of(entry.path)) and kind in (None, own)]
    if collected and kind in layout.MEDIA_FOLDERS:
        collected += [entry for entry in entries if layout.is_media_metadata(entry.path)]
    data = tables or collected or entries
    if others := sorted({found.relative(entry) for entry in entries} - {found.relative(entry) for entry in data}):
        hint = (
            f" To take those instead, set `format` to {layout.collection_of(collected[0].path)} (--format)."
            if tables and collected
            else ""
        )
        log.warning(
            "%s: left out what is not %s data: %s.%s", found.storage.location, kind or "known", listed(others), hint
        )
    return data


def _one_format(files: Sequence[Input]) -> Format:
    names: dict[Format | None, list[str]] = {}
    for file in files:
        names.setdefault(layout.format_of(file.path) or layout.collection_of(file.path), []).append(file.name)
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


def _is_as_planned(planned: Input, entry: Entry) -> bool:
    if planned.stamp is None:
        return entry.version == planned.version
    return has_version(planned.name, FileVersion(planned.version, planned.stamp))


def input_file(planned: Input, credentials: Credentials) -> InputFile:
    storage = open_storage(Location.parse(planned.root), credentials).at(planned.revision)

    def unchanged() -> Entry:
        if planned.revision:
            return Entry(planned.path, planned.size, planned.version)
        entry = storage.stat(planned.path)
        if entry is None or not _is_as_planned(planned, entry):
            raise DataError(f"{planned.name} has changed or gone since the run was planned. Start a new run.")
        return entry

    @contextmanager
    def opened() -> Iterator[Any]:
        with open_content(storage, unchanged()) as stream:
            yield stream
        unchanged()

    local = storage.local_path(planned.path)
    return InputFile(planned.name, opened, local.parent if local else Path(), planned.keys)
