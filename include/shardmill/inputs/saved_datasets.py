"""The folders that `datasets` writes with `save_to_disk`: which of them are splits, and whether they are whole."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Sequence

from shardmill.errors import DataError
from shardmill.inputs.listing import Found
from shardmill.names import check_split
from shardmill.runtime.threads import parallel_map
from shardmill.runtime.units import counted, list_some

_SAVED_FILE = re.compile(r"(?:(.*)/)?data-\d{5}-of-(\d{5})\.arrow")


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
    return {
        name: check_split(posixpath.basename(folder or found.folder))
        for name, folder in folders.items()
        if markers.get(folder) in present
    }


def check_saved_whole(found: Found, names: Sequence[str], excluded: Sequence[str]) -> None:
    """Each file's name says how many were saved with it. A glob or `exclude` may choose among those."""
    saved: dict[str, dict[int, list[str]]] = defaultdict(lambda: defaultdict(list))  # by folder, and by that number
    for match in filter(None, map(_SAVED_FILE.fullmatch, names)):
        saved[match[1] or ""][int(match[2])].append(posixpath.basename(match[0]))
    chosen_among = {posixpath.dirname(name) for name in excluded if _SAVED_FILE.fullmatch(name)}
    for folder, by_count in saved.items():
        where = f"{found.folder}/{folder}".rstrip("/")
        (count, files), *others = by_count.items()
        if others:
            raise DataError(
                f"{where} holds files that were saved at different times "
                f"({list_some([own[0] for own in by_count.values()])}), so its rows may be doubled.",
                "Remove those that its state.json does not list, or leave them out with `exclude` (--exclude).",
            )
        if len(files) < count and found.kind == "folder" and folder not in chosen_among:
            raise DataError(
                f"{where} has only {len(files):,} of the {counted(count, 'file')} that `save_to_disk` writes there.",
                "Wait until it is complete, or leave the folder out with `exclude` (--exclude).",
            )
