"""Finding input files by name, folder or glob in any storage, each with its version, split and label."""

import logging
import time
from collections.abc import Iterator, Sequence

from shardmill.errors import NotFoundError, SpecError
from shardmill.input_formats import FORMAT_BY_EXTENSION, FORMATS
from shardmill.inputs import layout
from shardmill.inputs.file_names import format_of, is_media_metadata, is_metadata, is_own_shard, media_of
from shardmill.inputs.layout import Configs, Keys
from shardmill.inputs.listing import Found, find, read_card, refuse_table_formats
from shardmill.locations import Credentials, Location, is_url
from shardmill.metadata.card import DamagedCardError
from shardmill.metadata.input_lists import InputId
from shardmill.metadata.records import Record
from shardmill.names import check_split
from shardmill.runtime.units import human_duration, list_some
from shardmill.spec.keys import ReadOptions, SourceSettings
from shardmill.storage.interface import Entry
from shardmill.storage.local_files import file_versions

log = logging.getLogger(__name__)


class Input(Record):
    """A file as it was when the run was planned."""

    root: str
    revision: str | None = None
    path: str
    size: int
    version: str  # the store's own, or on a disk a digest of the content
    stamp: str | None = None  # on a disk: as long as this stays the same, so does the content
    crc32c: str | None = None  # on GCS, where the version changes even if the same bytes are written
    base: str = ""  # the folder, within the root, that its pattern starts from
    root_number: int = 0  # among the local folders that a source's patterns start from
    split: str | None = None  # where its place in a folder names one
    keys: Keys = {}
    label: str | None = None  # the sub-folder of an image or a recording

    @property
    def name(self) -> str:
        return f"{self.root.rstrip('/')}/{self.path}"

    @property
    def id(self) -> InputId:
        path = self.path.removeprefix(self.base).lstrip("/")
        return InputId.of_file(path, self.size, self.crc32c or self.version, self.keys)

    @property
    def known_as(self) -> str:
        """Its URL, or on a disk its path from the source's root, which stays the same when that root is moved."""
        if self.stamp is None:
            return self.name
        return f"<{self.root_number}>/{self.path}" if self.root_number else self.path


def input_patterns(patterns: Sequence[str], partition: str) -> list[str]:
    return [pattern.replace("{partition}", partition) for pattern in patterns]


def missing_marker(source: SourceSettings, partition: str, credentials: Credentials) -> str | None:
    """Return the marker that says that a partition's input is complete, if the source has one and it is not there."""
    if source.wait is None or source.wait.marker is None:
        return None
    (marker,) = input_patterns([source.wait.marker], partition)
    return None if find(Location.parse(marker), credentials).entries else marker


def awaited_input(source: SourceSettings, partition: str, credentials: Credentials) -> str | None:
    """Say what a run still waits for: its marker or, without one, inputs that have stopped changing."""
    if source.wait is None or source.wait.marker:
        return missing_marker(source, partition, credentials)
    for pattern in input_patterns(source.patterns, partition):
        found = find(Location.parse(pattern), credentials)
        if not _data_entries(found, source.format):
            return pattern
        seconds = source.wait.still_seconds
        if seconds and time.time() - found.storage.last_change(found.entries) < seconds:
            return f"{pattern} to stay unchanged for {human_duration(seconds)}"
    return None


def list_inputs(
    patterns: Sequence[str],
    options: ReadOptions,
    credentials: Credentials,
    is_trial: bool = False,
    may_be_empty: bool = False,
) -> list[Input]:
    """Return the files of an input. A file that two patterns name, or a link repeats, counts once."""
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
        if not own and not (may_be_empty and found.has_folder):
            raise SpecError(f"{pattern} matches no data files.")
        files += [file for (identity, _), file in own.items() if identity not in taken]
        taken |= {identity for identity, _ in own}
    return _with_local_versions(files, is_trial)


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
    refuse_table_formats(found)
    entries = {found.relative(entry): entry for entry in _data_entries(found, options.format)}
    configs = _configs_of(found, pattern)
    config = configs.choose(options.config)
    splits_of: dict[str, list[str | None]] = {}
    for split, names in configs.splits(config, list(entries)).items():
        for name in names:
            splits_of.setdefault(name, []).append(split if found.kind == "folder" else None)
    if len(configs.entries) == 1 and (unnamed := [name for name in entries if name not in splits_of]):
        log.warning("%s: left out what its card does not list: %s.", pattern, list_some(unnamed))

    is_media = bool(FORMATS[options.format].media) if options.format else all(map(media_of, entries))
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
                crc32c=entry.crc32c,
                base=found.base,
                split=split and check_split(split),
                keys={} if is_own_shard(f"{found.storage.location}/{entry.path}") else keys,
                label=label,
            )


def _configs_of(found: Found, pattern: str) -> Configs:
    try:
        card = read_card(found, pattern)
    except DamagedCardError as error:  # a folder of files may well have a README that was never meant as a card
        log.warning("%s Its splits are taken from the files' names.", error.finding)
        card = {}
    return Configs.of(card, pattern)


def _data_entries(found: Found, kind: str | None) -> list[Entry]:
    """Return the files that hold rows. In a folder, tables come before tars, images and audio unless `kind` is one."""
    if found.kind == "file":
        return found.entries
    entries = [entry for entry in found.entries if not is_metadata(found.relative(entry))]
    if found.kind == "glob":
        return entries
    tables: list[Entry] = []
    collected: list[Entry] = []
    for entry in entries:
        own = format_of(entry.path)
        if own and kind in (None, own):
            (collected if FORMATS[own].is_collection else tables).append(entry)
    if collected and kind and FORMATS[kind].media:
        collected += [entry for entry in entries if is_media_metadata(entry.path)]
    data = tables or collected or entries
    if others := sorted({found.relative(entry) for entry in entries} - {found.relative(entry) for entry in data}):
        hint = (
            f" To take those instead, set `format` to {format_of(collected[0].path)} (--format)."
            if tables and collected
            else ""
        )
        log.warning(
            "%s: left out what is not %s data: %s.%s", found.storage.location, kind or "known", list_some(others), hint
        )
    return data


def format_of_inputs(files: Sequence[Input], options: ReadOptions) -> str:
    if options.format:
        return options.format
    names: dict[str | None, list[str]] = {}
    for file in files:
        names.setdefault(format_of(file.path), []).append(file.name)
    if None in names:
        known = ", ".join(f".{end}" for end, name in FORMAT_BY_EXTENSION.items() if not FORMATS[name].media)
        raise SpecError(f"{list_some(names[None], 3)}: unknown format. Set `format`, or use one of {known}.")
    if len(names) > 1:
        found = "; ".join(f"{kind}: {list_some(paths, 2)}" for kind, paths in names.items())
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
            f"some files name a split ({', '.join(named)}) but {list_some(unnamed, 3)} do not. "
            "Move those into a split's folder, or name the files by a glob to put all in one split."
        )
    return list(files)
