"""Which files make up each config and split of a Parquet dataset that shardmill did not write."""

from dataclasses import dataclass
from typing import Any

from shardmill.errors import NotFoundError, SpecError, StoreError
from shardmill.inputs import layout
from shardmill.inputs.configs import Configs
from shardmill.inputs.listing import Found, find
from shardmill.inputs.table_logs import without_table_logs
from shardmill.locations import Location
from shardmill.metadata import paths
from shardmill.metadata.card import parse_card
from shardmill.reader.data_files import PlainFile
from shardmill.runtime.units import listed

Splits = dict[str, list[PlainFile]]


@dataclass(frozen=True)
class PlainDataset:
    location: Location
    found: Found
    card: dict[str, Any]
    declared: Configs
    configs: dict[str, Splits]

    def chosen(self, config: str | None) -> dict[str, Splits]:
        """Return the named config, or all of them."""
        return self.configs if config is None else {config: self.splits(config)}

    def splits(self, config: str | None) -> Splits:
        """Return the splits of the named config, or of the default one."""
        return self.configs[self.declared.choose(config)]


def read_plain(location: Location) -> PlainDataset:
    found = find(location)
    entries = {found.relative(entry): entry for entry in without_table_logs(found)}
    names = [name for name in entries if found.kind == "file" or _is_data(name)]
    if not names:
        raise NotFoundError(f"{location} holds no dataset: there are no Parquet files.")
    if packed := [name for name in names if entries[name].is_gzipped]:
        raise StoreError(
            f"{location}: {listed(packed, 3)} has `Content-Encoding: gzip`, so no part of it can be read alone.",
            "Upload it without that, or `push` it to a new place and read it there.",
        )
    keys = layout.folder_keys(names)
    files = {name: PlainFile(found.storage, entries[name], own) for name, own in zip(names, keys, strict=True)}
    card = read_card(found, str(location))
    declared = Configs.of(card, str(location))
    if found.kind != "folder":
        return PlainDataset(location, found, card, declared, {"default": {"train": list(files.values())}})
    configs = {config: _splits(declared, config, files) for config in declared.entries}
    return PlainDataset(location, found, card, declared, configs)


def read_card(found: Found, where: str) -> dict[str, Any]:
    """Return the keys of a folder's card; none if it has no card, or is no folder."""
    cards = [entry for entry in found.entries if found.kind == "folder" and found.relative(entry) == paths.CARD]
    return parse_card(found.storage.read(cards[0].path), where)[0] if cards else {}


def _is_data(name: str) -> bool:
    return layout.format_of(name) == "parquet" and not layout.is_metadata(name)


def _splits(declared: Configs, config: str, files: dict[str, PlainFile]) -> Splits:
    names = declared.splits(config, list(files))
    if None not in names:
        return {str(split): [files[name] for name in own] for split, own in names.items()}
    if names.keys() - {None, "train"}:
        unnamed = listed(names[None], 3)
        raise SpecError(f"{declared.where}: some files name a split, but {unnamed} do not. Choose files by a glob.")
    chosen = {name for own in names.values() for name in own}
    return {"train": [file for name, file in files.items() if name in chosen]}
