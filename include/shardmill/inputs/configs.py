"""The configs and splits of a folder that shardmill did not write. `push` and `load` both see them through this."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from fsspec.utils import glob_translate

from shardmill.errors import SpecError
from shardmill.inputs import layout
from shardmill.metadata.card import card_entries
from shardmill.runtime.units import listed

Splits = dict[str | None, list[str]]  # the files of each split; under None, those for which nothing names one


@dataclass(frozen=True)
class Configs:
    """What a folder's card says of its data files, or else what their names do."""

    where: str
    entries: dict[str, dict[str, Any]]  # by name, each config as the card has it
    default: str | None  # the one to take when none is named

    @classmethod
    def of(cls, card: dict[str, Any], where: str) -> "Configs":
        entries = {str(entry.get("config_name", "default")): entry for entry in card_entries(card, "configs")}
        entries = entries or {"default": {}}
        defaults = [name for name, entry in entries.items() if entry.get("default") or name == "default"]
        return cls(where, entries, next(iter(entries if len(entries) == 1 else defaults), None))

    def choose(self, config: str | None) -> str:
        """Return the name of the config that was asked for, or of the default one."""
        config = config or self.default
        names = listed(list(self.entries), 20)
        if config is None:
            raise SpecError(f"{self.where} has several configs; name one of {names} (--config).")
        if config not in self.entries:
            raise SpecError(f"{self.where} has no config {config!r}. It has {names}.")
        return config

    def splits(self, config: str, files: Sequence[str]) -> Splits:
        """Return which of these files, named from the folder, make up each split of a config."""
        entry = self.entries[config]
        base = f"{str(entry['data_dir']).strip('/')}/".removeprefix("./") if entry.get("data_dir") else ""
        inside = {name.removeprefix(base): name for name in files if name.startswith(base)}
        if entry.get("data_files"):
            return _declared_splits(entry["data_files"], inside)
        splits: Splits = {}
        for short_name, name in inside.items():
            splits.setdefault(layout.split_of(short_name), []).append(name)
        return splits


def _declared_splits(data_files: Any, files: dict[str, str]) -> Splits:
    """`data_files` is a pattern, a mapping with a `split` and a `path` of one pattern or more, or a list of either."""
    splits: dict[str | None, dict[str, None]] = {}
    for item in _as_list(data_files):
        entry = item if isinstance(item, dict) else {"path": item}
        chosen = splits.setdefault(str(entry.get("split", "train")), {})
        for pattern in _as_list(entry.get("path", [])):
            wanted = re.compile(glob_translate(re.sub(r"\*\*(?=[^/])", "**/*", str(pattern).removeprefix("./"))))
            chosen |= dict.fromkeys(name for short_name, name in files.items() if wanted.match(short_name))
    return {split: list(chosen) for split, chosen in splits.items() if chosen}


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
