"""The folders that `datasets` writes with `save_to_disk`: which of them are splits, and whether they are whole."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

from shardmill.errors import DataError
from shardmill.inputs.listing import Found
from shardmill.metadata.records import Record
from shardmill.names import check_split
from shardmill.runtime.threads import parallel_map
from shardmill.runtime.units import list_some

_SAVED_FILE = re.compile(r"(?:(.*)/)?data-\d{5}-of-(\d{5})\.arrow")


class _SavedDict(Record):
    splits: tuple[str, ...] = ()


def saved_splits(found: Found, names: Sequence[str]) -> dict[str, str]:
    """Return the split of each file of a saved `DatasetDict`, which has a dataset_dict.json beside their folders."""
    folders = {name: match[1] or "" for name in names if (match := _SAVED_FILE.fullmatch(name))}
    markers = {
        folder: posixpath.normpath(posixpath.join(found.base, folder, "../dataset_dict.json"))
        for folder in folders.values()
        if folder or found.base or found.storage.location.is_local  # nothing lies above a bucket or a repo
    }
    present = {entry.path for entry in found.entries}
    unseen = sorted({marker for folder, marker in markers.items() if found.kind != "folder" or not folder} - present)
    present |= {entry.path for entry in parallel_map(found.storage.stat, unseen) if entry}
    _check_no_split_is_missing(found, sorted(present.intersection(markers.values())), markers)
    return {
        name: check_split(posixpath.basename(folder or found.folder))
        for name, folder in folders.items()
        if markers.get(folder) in present
    }


def _check_no_split_is_missing(found: Found, present: Collection[str], markers: Mapping[str, str]) -> None:
    """A glob may choose among the splits of a `DatasetDict`, and so may a path, but they must all be there."""
    seen = {posixpath.normpath(posixpath.join(found.base, folder)) for folder in markers}
    for marker, content in zip(present, parallel_map(found.storage.read, present), strict=True):
        parent = posixpath.dirname(marker)
        for folder in (posixpath.join(parent, split) for split in _SavedDict.parse(content, marker).splits):
            if folder not in seen and ".." not in folder and not found.storage.stat(f"{folder}/state.json"):
                raise DataError(
                    f"{found.storage.location}/{marker} lists a split whose folder is missing or incomplete: {folder}.",
                    "Wait until it is complete, or leave the whole folder out with `exclude` (--exclude). If that "
                    "split is not wanted, take it out of the list.",
                )


def check_saved_whole(found: Found, names: Sequence[str]) -> None:
    """Each file's name says how many were saved with it. A glob or `exclude` may choose among those that are there."""
    saved: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))  # by folder, and by that number
    for match in filter(None, map(_SAVED_FILE.fullmatch, names if found.kind != "file" else ())):
        saved[match[1] or ""][match[2]].append(posixpath.basename(match[0]))
    for folder, by_count in saved.items():
        where = f"{found.folder}/{folder}".rstrip("/")
        (count, files), *others = by_count.items()
        if others:
            raise DataError(
                f"{where} holds files that were saved at different times "
                f"({list_some([own[0] for own in by_count.values()])}), so its rows may be doubled.",
                "Remove those that its state.json does not list, or leave them out with `exclude` (--exclude).",
            )
        last_unnamed = max(
            {f"data-{number:05}-of-{count}.arrow" for number in range(int(count))} - {*files}, default=""
        )
        if last_unnamed and not found.storage.stat(posixpath.join(found.base, folder, last_unnamed)):
            raise DataError(
                f"{where} lacks {last_unnamed}, which `save_to_disk` writes there too.",
                "Wait until the folder is complete, or leave it out with `exclude` (--exclude). To take some of its "
                "files all the same, name each in full.",
            )
