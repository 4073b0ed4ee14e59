"""What the folders and the card of other people's datasets say of each file: its split, its label and its keys."""

import glob
import posixpath
import re
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote

from shardmill.errors import SpecError
from shardmill.inputs.file_names import compile_glob
from shardmill.metadata.card import card_entries
from shardmill.names import SPLIT
from shardmill.runtime.units import list_some

Keys = dict[str, int | str | None]

_NAMED_SPLITS = (
    rf"(?:.*/)?({SPLIT})/partition=[^/]+/\d{{9}}-[0-9a-f]{{16}}\.parquet",  # shardmill's own
    rf"(?:.*/)?split=({SPLIT})/.*",
    rf"(?:.*/)?data/(?!data-|part-|shard-)({SPLIT})-\d{{5}}-of-\d{{5}}[^/]*",  # push_to_hub
)
_SPLIT_WORDS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev"), "validation"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
}
_ANY_SPLIT_WORD = re.compile("|".join(_SPLIT_WORDS))
# Folders that say what kind of file they hold, and nothing of its class.
_CONTAINER = re.compile(r"(?i)data|files|(jpeg)?images?|imgs?|pictures|photos|jpe?g|png|audios?|wavs?|clips|recordings")
FilesBySplit = dict[str | None, list[str]]  # the files of each split; under None, those for which nothing names one


def split_of(path: str) -> str | None:
    """The split that a path names, by the conventions of the `datasets` library. A folder outranks a file's name."""
    for pattern in _NAMED_SPLITS if "=" in path or "-of-" in path else ():
        if match := re.fullmatch(pattern, path):
            return match[1]
    lower = path.lower()
    for part in lower.split("/") if _ANY_SPLIT_WORD.search(lower) else ():
        named = {_SPLIT_WORDS[word] for word in re.findall(r"[^\W\d_]+", part) if word in _SPLIT_WORDS}
        if len(named) == 1 and "=" not in part:
            return named.pop()
    return None


def splits_of(files: Sequence[str]) -> list[str | None]:
    """The split of each of a folder's files. A name such as training_data says nothing if several splits lie in it."""
    shared = _shared_folder(files)
    if split_of(f"{shared}/") and _SPLIT_WORDS.keys().isdisjoint(shared.lower().split("/")):
        below = [split_of(path.removeprefix(f"{shared}/")) for path in files]
        if len(set(filter(None, below))) > 1:
            return below
    return list(map(split_of, files))


def _shared_folder(files: Sequence[str]) -> str:
    return posixpath.commonpath(list({path.rpartition("/")[0] for path in files}) or [""])


def class_folders(files: Sequence[str]) -> list[tuple[str, ...]]:
    """Return, for each image or recording, those of its folders that may name its class, from the outside in."""
    splits = splits_of(files)
    are_split = all(splits)  # if not, as among bus, car and train, such names are classes
    shared = _shared_folder(files) if len(set(splits)) > 1 else ""
    places = [(path[: path.rfind("/") + 1], split) for path, split in zip(files, splits, strict=True)]
    distinct = list(dict.fromkeys(places))
    above_and_below = []
    for path, split in distinct:
        folders = [unicodedata.normalize("NFC", folder) for folder in path.removeprefix(f"{shared}/").split("/")[:-1]]
        at = next((at for at, folder in enumerate(folders) if are_split and split_of(f"{folder}/") == split), -1)
        above_and_below.append((tuple(folders[: max(at, 0)]), tuple(folders[at + 1 :])))
    differ_above = len({above for above, _ in above_and_below}) > 1
    trails = [
        tuple(folder for folder in (above if differ_above else ()) + below if "=" not in folder)
        for above, below in above_and_below
    ]
    while len(innermost := {trail[-1] for trail in trails if trail}) == 1 and _CONTAINER.fullmatch(innermost.pop()):
        trails = [trail[:-1] for trail in trails]
    return list(map(dict(zip(distinct, trails, strict=True)).__getitem__, places))


def label_doubt(files: Sequence[tuple[str, str | None, tuple[str, ...]]]) -> str | None:
    """Say why the innermost folder may not be the class, given each file's name, split and `class_folders`."""
    by_split: dict[str, dict[tuple[str, ...], str]] = {}  # a file for each trail of folders
    for name, split, trail in files:
        by_split.setdefault(split or "train", {}).setdefault(trail, name)
    is_labelled = any(trail for trails in by_split.values() for trail in trails)
    for split, trails in by_split.items():
        if () in trails and is_labelled and (len(trails) > 1 or split == "train"):
            return f"{trails[()]} lies in no class's folder, as other files do"
        if len(set(map(len, trails))) > 1:
            return f"{trails[min(trails, key=len)]} and {trails[max(trails, key=len)]} lie at different depths"
        first: dict[tuple[str, ...], str] = {}
        for trail, name in trails.items():
            if first.setdefault(trail[-1:], name) != name:
                return f"the class of {first[trail[-1:]]} and {name} may be {trail[-1]}, or a folder above that"
    return None


def folder_keys(files: Sequence[str]) -> list[Keys]:
    """The `key=value` folders above each file. A key is a number only if all its values are plain integers."""
    found = [dict(re.findall(r"(?:^|(?<=/))([^/=]+)=([^/]*)/", path)) if "=" in path else {} for path in files]
    values: list[dict[str, str | None]] = [
        {unquote(key): None if text == "__HIVE_DEFAULT_PARTITION__" else unquote(text) for key, text in keys.items()}
        for keys in found
    ]
    texts = {key for keys in values for key, text in keys.items() if text is not None and not _is_integer(text)}
    return [{key: int(text) if text and key not in texts else text for key, text in keys.items()} for keys in values]


def _is_integer(text: str) -> bool:
    return re.fullmatch(r"0|-?[1-9][0-9]{0,17}", text) is not None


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
        names = list_some(list(self.entries), 20)
        if config is None:
            raise SpecError(f"{self.where} has several configs; name one of {names} (--config).")
        if config not in self.entries:
            raise SpecError(f"{self.where} has no config {config!r}. It has {names}.")
        return config

    def splits(self, config: str, files: Sequence[str], known: Mapping[str, str]) -> FilesBySplit:
        """Return which of these files, named from the folder, make up each split. `known` outranks their names."""
        entry = self.entries[config]
        base = f"{str(entry['data_dir']).strip('/')}/".removeprefix("./") if entry.get("data_dir") else ""
        inside = {name.removeprefix(base): name for name in files if name.startswith(base)}
        if entry.get("data_files"):
            return _declared_splits(entry["data_files"], inside)
        splits: FilesBySplit = {}
        for split, name in zip(splits_of(list(inside)), inside.values(), strict=True):
            splits.setdefault(known.get(name, split), []).append(name)
        return splits


def _declared_splits(data_files: Any, files: dict[str, str]) -> FilesBySplit:
    """`data_files` is a pattern, a mapping with a `split` and a `path` of one pattern or more, or a list of either."""
    splits: dict[str | None, dict[str, None]] = {}
    for item in _as_list(data_files):
        entry = item if isinstance(item, dict) else {"path": item}
        chosen = splits.setdefault(str(entry.get("split", "train")), {})
        for pattern in _as_list(entry.get("path", [])):
            path = str(pattern).removeprefix("./")
            wanted = compile_glob(glob.escape(path) if path in files else re.sub(r"\*\*(?=[^/])", "**/*", path))
            chosen |= dict.fromkeys(name for short_name, name in files.items() if wanted.match(short_name))
    return {split: list(chosen) for split, chosen in splits.items() if chosen}


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
