"""Which of the files that a pattern names are data, and in which split. `push`, a spec and `load` all ask here."""

import posixpath
from collections.abc import Sequence
from dataclasses import dataclass

from shardmill.errors import SpecError
from shardmill.input_formats import FORMATS, MEDIA_EXTENSIONS
from shardmill.inputs import layout
from shardmill.inputs.file_names import extension_of, format_of, is_media_metadata, media_of
from shardmill.inputs.layout import Configs, Keys
from shardmill.inputs.listing import Contents, Found, refuse_files
from shardmill.inputs.saved_datasets import check_saved_whole, saved_splits
from shardmill.names import check_split
from shardmill.runtime.units import list_some
from shardmill.storage.interface import Entry

ONE_SPLIT_ADVICE = "To put all the files in one split, name it with --split (`splits`)."


@dataclass(frozen=True)
class FoundFile:
    """A file of data, in one of its splits."""

    found: Found
    name: str  # from the folder of its pattern
    entry: Entry
    split: str | None  # as that folder has it
    keys: Keys
    saved_split: str | None  # that a dataset_dict.json makes of its own folder, which may be that of its pattern

    @property
    def url(self) -> str:
        return f"{self.found.folder}/{self.name}"


class Account:
    """Some files of one pattern, divided among the configs of its card."""

    def __init__(self, found: Found, contents: Contents, configs: Configs, names: Sequence[str]) -> None:
        self._found, self._contents, self._configs, self._names = found, contents, configs, names
        self._saved_splits = saved_splits(found, names)
        below = {name: split for name, split in self._saved_splits.items() if "/" in name}
        self._by_config = {config: configs.splits(config, names, below) for config in configs.entries}
        listed = {name for splits in self._by_config.values() for own in splits.values() for name in own}
        self.unlisted = [name for name in names if name not in listed]

    def refuse_unlisted(self, names: Sequence[str]) -> None:
        refuse_files(self._found, names, "not listed by the folder's card", "List it there")

    def data_files(self, config: str | None, kind: str | None, empty_tables: bool = False) -> list[FoundFile]:
        """Return the files of a config, unless one cannot be data. `kind` is the format that was asked for, if any."""
        splits: dict[str, list[str | None]] = {}
        for split, own in self._by_config[self._configs.choose(config)].items():
            for name in own:
                splits.setdefault(name, []).append(split and check_split(split))
        found, entries = self._found, self._contents.files
        names = [name for name in self._names if name in splits]
        empty = [name for name in names if not entries[name].size and (media_of(name) or not empty_tables)]
        refuse_files(found, empty, "an empty file", "Send it again")
        _refuse_unknown_formats(found, names, kind)
        check_saved_whole(found, names)
        return [
            FoundFile(found, name, entries[name], split, keys, self._saved_splits.get(name))
            for name, keys in zip(names, layout.folder_keys(names), strict=True)
            for split in splits[name]
        ]


def _refuse_unknown_formats(found: Found, names: Sequence[str], kind: str | None) -> None:
    unknown = [name for name in names if not format_of(name)]
    if kind and FORMATS[kind].media:
        other_files = [name for name in unknown if extension_of(name) not in {"", *MEDIA_EXTENSIONS}]
        refuse_files(found, other_files, "not a file of media", "Give it the extension of its format")
    if not kind:
        refuse_files(found, unknown, "unknown format", f"Set `format` (--format) to one of {', '.join(FORMATS)}")
    elif found.kind == "folder" and len(unknown) < len(names):
        refuse_files(found, unknown, "unknown format", f"To read it as {kind} too, name the files by a glob")


def common_format(files: Sequence[FoundFile]) -> str:
    """Return the one format that the files' names give. A folder of media with a metadata file is a folder of media."""
    has_media = any(media_of(file.name) for file in files)
    by_format: dict[str, list[str]] = {}
    for file in files:
        if (kind := format_of(file.name)) and not (has_media and is_media_metadata(file.name)):
            by_format.setdefault(kind, []).append(file.url)
    if len(by_format) > 1:
        found = "; ".join(f"{kind}: {list_some(names, 2)}" for kind, names in by_format.items())
        raise SpecError(
            f"the input mixes formats ({found}).",
            "Choose one with `format` (--format), or leave files out with `exclude` (--exclude).",
        )
    return next(iter(by_format), "")


def named_splits(files: Sequence[FoundFile]) -> list[str | None]:
    """Return the split that each file's place names. Either all name one, or none names another than train."""
    if [file.found.kind for file in files] == ["file"]:
        return [None]
    # Among several patterns, as in `push data/train data/test`, the folders that they start from count too.
    folders = {file.found.folder for file in files}
    shared = posixpath.commonpath([f"/{folder}" for folder in folders] or ["/"])
    starts = {folder: f"{posixpath.relpath(f'/{folder}', shared)}/".removeprefix("./") for folder in folders}

    def split_of(file: FoundFile) -> str | None:
        start = starts[file.found.folder]
        if not start or (file.split and file.found.kind == "folder"):
            return file.split
        return file.saved_split or layout.split_of(start + file.name)

    splits = list(map(split_of, files))
    named = sorted(set(filter(None, splits)))
    unnamed = [file.url for file, split in zip(files, splits, strict=True) if not split]
    if unnamed and named not in ([], ["train"]):
        example = next(file.url for file, split in zip(files, splits, strict=True) if split and split != "train")
        raise SpecError(
            f"some files name a split ({', '.join(named)}), such as {example}, but {list_some(unnamed, 3)} do not.",
            f"Move those into a split's folder, or leave them out with --exclude. {ONE_SPLIT_ADVICE}",
        )
    return splits
