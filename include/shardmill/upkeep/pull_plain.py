"""Downloading a Parquet dataset that shardmill did not write, and keeping the copy current."""

import hashlib
import json
import shutil
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from shardmill.errors import CheckError, StoreError, disk_errors
from shardmill.inputs import layout
from shardmill.inputs.listing import open_file
from shardmill.metadata import paths
from shardmill.names import short_hash
from shardmill.reader.index import check_split
from shardmill.reader.plain import PlainDataset
from shardmill.runtime.progress import Listener, Progress
from shardmill.runtime.threads import ordered_map
from shardmill.runtime.units import counted, human_size
from shardmill.storage.folder import FolderStorage
from shardmill.storage.interface import Entry, Storage, crc32c


def chosen_files(source: PlainDataset, config: str | None, splits: Sequence[str]) -> dict[str, Entry]:
    """Return the files to download, by their names in the copy."""
    configs = source.chosen(config).values()
    for split in splits:
        check_split(source.location, split, sorted({name for known in configs for name in known}))
    wanted = {file.path for known in configs for split in splits or known for file in known.get(split, ())}
    entries = {source.found.relative(entry): entry for entry in source.found.entries}
    if escaping := [name for name in entries if {"", ".", ".."} & set(name.split("/"))]:
        raise StoreError(f"{source.location}: {escaping[0]!r} is not a name that a folder can hold.")
    with_card = not splits and not config  # the card of a part would name files that are not here
    return {
        name: entry for name, entry in entries.items() if entry.path in wanted or (name == paths.CARD and with_card)
    }


def download_files(
    source: PlainDataset, chosen: dict[str, Entry], target: FolderStorage, transfers: int, progress: Listener
) -> list[int]:
    """Bring the copy up to date, and return the sizes of the files that had to be fetched."""
    # Each file that we wrote has a record of its name and version, which is how a later pull knows it.
    records = target.local_path(paths.DOWNLOADS)
    still_there = {source.found.relative(entry) for entry in source.found.entries}
    with disk_errors(target.location):
        for record in records.glob("*.json"):
            name, _ = json.loads(record.read_text())
            if name not in still_there and layout.format_of(name) == "parquet":
                target.delete(name)
                record.unlink()

    def fetch(name: str) -> int | None:
        entry = chosen[name]
        file = target.local_path(name)
        record = records / f"{short_hash(name)}.json"
        state = json.dumps([name, entry.version])
        with disk_errors(target.location):
            with suppress(FileNotFoundError):
                if record.read_text() == state and _matches(file, entry):
                    return None
            partial = records / f"{short_hash(name, entry.version)}.part"
            _download(source.found.storage, entry, partial)
            file.parent.mkdir(parents=True, exist_ok=True)
            partial.replace(file)
            record.with_suffix(".new").write_text(state)
            record.with_suffix(".new").replace(record)
        return entry.size

    sizes: list[int] = []
    for number, size in enumerate(ordered_map(fetch, chosen, transfers, ahead=8 * transfers), 1):
        if size is not None:
            sizes.append(size)
        message = f"Pulled {number:,} of {counted(len(chosen), 'file')} ({human_size(sum(sizes))})."
        progress(Progress(message, number, len(chosen)))
    return sizes


def _download(storage: Storage, entry: Entry, partial: Path) -> None:
    with open_file(storage, entry.path, entry.size) as stream, partial.open("ab") as sink:
        stream.seek(sink.tell())
        shutil.copyfileobj(stream, sink, 8 << 20)
    if not _matches(partial, entry):
        partial.unlink()
        raise CheckError(f"{storage.location}/{entry.path} does not match the server's checksum. Pull again.")


def _matches(file: Path, entry: Entry) -> bool:
    with file.open("rb") as stream:
        if entry.sha256:
            return hashlib.file_digest(stream, "sha256").hexdigest() == entry.sha256
        return f"{crc32c(stream):08x}" == entry.crc32c if entry.crc32c else file.stat().st_size == entry.size
