"""Which files make up each config and split of a Parquet dataset that shardmill did not write."""

import re
from dataclasses import dataclass
from typing import Any

from fsspec.utils import glob_translate

from shardmill.errors import NotFoundError, SpecError
from shardmill.locations import Location
from shardmill.metadata import layout, paths
from shardmill.metadata.card import card_entries, parse_card
from shardmill.reader.files import PlainFile
from shardmill.storage.listing import Found, find
from shardmill.units import listed

Splits = dict[str, list[PlainFile]]


@dataclass(frozen=True)
class PlainDataset:
    location: Location
    found: Found
    card: dict[str, Any]
    configs: dict[str, Splits]
    default: str | None  # the config to read when none is named

    def chosen(self, config: str | None) -> dict[str, Splits]:
        """Return the named config, or all of them."""
        if config is None:
            return self.configs
        if config not in self.configs:
            raise SpecError(f"{self.location} has no config {config!r}. It has {listed(list(self.configs), 20)}.")
        return {config: self.configs[config]}

    def splits(self, config: str | None) -> Splits:
        """Return the splits of the named config, or of the default one."""
        config = config or self.default
        if config is None:
            raise SpecError(f"{self.location} has several configs; name one of {listed(list(self.configs), 20)}.")
        return self.chosen(config)[config]


def read_plain(location: Location) -> PlainDataset:
    found = find(location)
    entries = {found.relative(entry): entry for entry in found.entries}
    names = [name for name in entries if found.kind == "file" or _is_data(name)]
    if not names:
        raise NotFoundError(f"{location} holds no dataset: there are no Parquet files.")
    keys = layout.folder_keys(names)
    files = {name: PlainFile(found.storage, entries[name], own) for name, own in zip(names, keys, strict=True)}
    if found.kind != "folder":
        return PlainDataset(location, found, {}, {"default": {"train": list(files.values())}}, "default")

    card = parse_card(found.storage.read(entries[paths.CARD].path), location)[0] if paths.CARD in entries else {}
    declared = {str(config.get("config_name", "default")): config for config in card_entries(card, "configs")}
    declared = declared or {"default": {}}
    defaults = [name for name, config in declared.items() if config.get("default") or name == "default"]
    default = next(iter(declared if len(declared) == 1 else defaults), None)
    configs = {name: _splits(config, files, location) for name, config in declared.items()}
    return PlainDataset(location, found, card, configs, default)


def _is_data(name: str) -> bool:
    return layout.format_of(name) == "parquet" and not layout.is_metadata(name)


def _splits(config: dict[str, Any], files: dict[str, PlainFile], location: Location) -> Splits:
    base = f"{str(config['data_dir']).strip('/')}/".removeprefix("./") if config.get("data_dir") else ""
    files = {name.removeprefix(base): file for name, file in files.items() if name.startswith(base)}
    if config.get("data_files"):
        return _declared_splits(config["data_files"], files)
    return _splits_by_name(files, location)


def _splits_by_name(files: dict[str, PlainFile], location: Location) -> Splits:
    named = {name: layout.split_of(name) for name in files}
    unnamed = [name for name, split in named.items() if not split]
    if unnamed and set(named.values()) - {None, "train"}:
        raise SpecError(
            f"{location}: some files name a split, but {listed(unnamed, 3)} do not. Choose files by a glob."
        )
    splits: Splits = {}
    for name, file in files.items():
        splits.setdefault(named[name] or "train", []).append(file)
    return splits


def _declared_splits(data_files: Any, files: dict[str, PlainFile]) -> Splits:
    """`data_files` is a pattern, a mapping with a `split` and a `path` of one pattern or more, or a list of either."""
    splits: dict[str, dict[str, PlainFile]] = {}
    for item in _as_list(data_files):
        entry = item if isinstance(item, dict) else {"path": item}
        chosen = splits.setdefault(str(entry.get("split", "train")), {})
        for pattern in _as_list(entry.get("path", [])):
            wanted = re.compile(glob_translate(re.sub(r"\*\*(?=[^/])", "**/*", str(pattern).removeprefix("./"))))
            chosen |= {name: file for name, file in files.items() if wanted.match(name)}
    return {split: list(chosen.values()) for split, chosen in splits.items() if chosen}


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
