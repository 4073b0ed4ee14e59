"""Which files make up each config and split of a Parquet dataset that shardmill did not write."""

import re
from dataclasses import dataclass
from typing import Any

from fsspec.utils import glob_translate

from shardmill.errors import NotFoundError, SpecError
from shardmill.metadata import layout, paths
from shardmill.metadata.card import card_entries, parse_card
from shardmill.reader.fetching import DataFile
from shardmill.stores.listing import Found
from shardmill.units import listed

Splits = dict[str, list[DataFile]]


@dataclass(frozen=True)
class Plain:
    found: Found
    card: dict[str, Any]
    configs: dict[str, Splits]
    default: str | None

    def chosen(self, config: str | None) -> dict[str, Splits]:
        """The named config, or all of them."""
        if config is not None and config not in self.configs:
            raise SpecError(
                f"{self.found.store.location} has no config {config!r}. It has {listed(list(self.configs), 20)}."
            )
        return self.configs if config is None else {config: self.configs[config]}

    def splits(self, config: str | None) -> Splits:
        if (config := config or self.default) is None:
            raise SpecError(
                f"{self.found.store.location} has several configs; name one of {listed(list(self.configs), 20)}."
            )
        return self.chosen(config)[config]


def read_plain(found: Found, location: str) -> Plain:
    relative = {found.relative(entry): entry for entry in found.entries}
    names = [
        name
        for name in relative
        if found.kind == "file" or (layout.format_of(name) == "parquet" and not layout.is_metadata(name))
    ]
    if not names:
        raise NotFoundError(f"{location} holds no dataset: there are no Parquet files.")
    files = {
        name: DataFile(relative[name].path, relative[name].size, relative[name].version, keys)
        for name, keys in zip(names, layout.folder_keys(names), strict=True)
    }
    if found.kind != "folder":
        return Plain(found, {}, {"default": {"train": list(files.values())}}, "default")
    card = parse_card(found.store.read(relative[paths.CARD].path), location)[0] if paths.CARD in relative else {}
    entries = {str(entry.get("config_name", "default")): entry for entry in card_entries(card, "configs")} or {
        "default": {}
    }
    default = [
        name for name, entry in entries.items() if entry.get("default") or name == "default" or len(entries) == 1
    ]
    return Plain(
        found,
        card,
        {name: _splits(entry, files, location) for name, entry in entries.items()},
        next(iter(default), None),
    )


def _splits(config: dict[str, Any], files: dict[str, DataFile], location: str) -> Splits:
    base = f"{str(config['data_dir']).strip('/')}/".removeprefix("./") if config.get("data_dir") else ""
    files = {name.removeprefix(base): file for name, file in files.items() if name.startswith(base)}
    splits: Splits = {}
    if not (declared := config.get("data_files")):
        named = {name: layout.split_of(name) for name in files}
        if set(named.values()) - {None, "train"} and (unnamed := [name for name, split in named.items() if not split]):
            raise SpecError(
                f"{location}: some files name a split, but {listed(unnamed, 3)} do not. Choose files by a glob."
            )
        for name, file in files.items():
            splits.setdefault(named[name] or "train", []).append(file)
        return splits
    for item in declared if isinstance(declared, list) else [declared]:
        split, patterns = (
            (item.get("split", "train"), item.get("path", [])) if isinstance(item, dict) else ("train", item)
        )
        for pattern in patterns if isinstance(patterns, list) else [patterns]:
            wanted = re.compile(glob_translate(re.sub(r"\*\*(?=[^/])", "**/*", str(pattern).removeprefix("./"))))
            known = splits.setdefault(str(split), [])
            seen = set(known)
            known += [file for name, file in files.items() if wanted.match(name) and file not in seen]
    return {split: found for split, found in splits.items() if found}
