"""Copying a dataset, or some of its splits and partitions, to a local folder that is then a dataset itself."""

import hashlib
import json
import logging
import shutil
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from shardmill.errors import CheckError, SpecError, StoreError, disk_errors
from shardmill.metadata import layout, paths
from shardmill.metadata.manifest import Manifest
from shardmill.metadata.records import Record
from shardmill.names import short_hash
from shardmill.reader.catalog import locate
from shardmill.reader.plain import Plain
from shardmill.stores.base import Entry, Store
from shardmill.stores.commits import claim, commit
from shardmill.stores.folder import FolderStore
from shardmill.stores.listing import open_file
from shardmill.stores.mirror import mirror
from shardmill.stores.snapshots import Snapshot, crc32c, read_snapshot
from shardmill.threads import ordered_map
from shardmill.units import human_size, listed

log = logging.getLogger(__name__)

_DOWNLOADS = f"{paths.META}/downloads"


class Pulled(Record):
    folder: str
    files: int
    fetched_files: int
    fetched_bytes: int


@dataclass(frozen=True)
class Selection:
    splits: Sequence[str] = ()
    first: str | None = None
    last: str | None = None
    config: str | None = None

    def has_partition(self, name: str) -> bool:
        return (self.first or name) <= name <= (self.last or name)

    def check_splits(self, location: str, known: Sequence[str]) -> None:
        if unknown := [split for split in self.splits if split not in known]:
            raise SpecError(f"{location} has no split {unknown[0]!r}. It has {listed(list(known), 20)}.")


def pull(location: str, folder: Path, selection: Selection, transfers: int = 8) -> Pulled:
    source, target = locate(location), FolderStore(folder)
    origin = location.rstrip("/") if isinstance(source, Plain) else source.store.location
    known = target.read_versioned(paths.ORIGIN)[0]
    if known not in (None, origin.encode()) or (known is None and read_snapshot(target).exists):
        raise StoreError(f"{target.location} holds another dataset. Pull into an empty folder.")
    if known is None:
        claim(target)
        target.write(paths.ORIGIN, origin.encode())
    downloads = target.local_path(_DOWNLOADS)
    try:
        with FileLock(downloads / "lock", timeout=0):
            return (_pull_plain if isinstance(source, Plain) else _pull_own)(source, target, selection, transfers)  # type: ignore[arg-type]
    except Timeout:
        raise StoreError(f"another pull into {target.location} is under way.") from None


def _pull_own(source: Snapshot, target: FolderStore, selection: Selection, transfers: int) -> Pulled:
    selection.check_splits(source.store.location, list(source.head.splits))
    names = [name for name in source.head.partitions if selection.has_partition(name)]
    if source.head.partitions and not names:
        raise SpecError(
            f"{source.store.location} has no partition in that range. It has {listed(list(source.head.partitions))}."
        )
    here = read_snapshot(target).head.partitions

    def wanted(manifest: Manifest) -> Manifest:
        """Splits that an earlier pull brought stay, and are kept current."""
        splits = {*selection.splits, *(here[manifest.partition].splits if manifest.partition in here else ())}
        parts = {split: part for split, part in manifest.splits.items() if split in splits or not selection.splits}
        return Manifest(partition=manifest.partition, splits=parts)

    if dropped := [name for name in here if selection.has_partition(name) and name not in source.head.partitions]:
        commit(target, None, lambda _: dict.fromkeys(dropped))
    if target.stat(paths.CARD) is None and (card := source.store.read_versioned(paths.CARD)[0]):
        target.write(paths.CARD, card)  # for its prose and licence; the commit corrects the rest
    manifests = [wanted(manifest) for manifest in source.manifests(names)]
    copied = mirror(source.store, target, manifests, target.local_path(_DOWNLOADS), transfers)
    files = sum(len(manifest.shards) for manifest in manifests)
    return Pulled(
        folder=target.location, files=files, fetched_files=len(copied), fetched_bytes=sum(s.size for s in copied)
    )


def _pull_plain(source: Plain, target: FolderStore, selection: Selection, transfers: int) -> Pulled:
    found = source.found
    if selection.first or selection.last:
        raise SpecError("only a shardmill dataset has a range of partitions. Choose other files with a glob.")
    configs = source.chosen(selection.config).values()
    selection.check_splits(found.store.location, sorted({split for splits in configs for split in splits}))
    wanted = {f.path for splits in configs for split in selection.splits or splits for f in splits.get(split, ())}
    entries = {found.relative(entry): entry for entry in found.entries}
    if escaping := [name for name in entries if {"", ".", ".."} & set(name.split("/"))]:
        raise StoreError(f"{found.store.location}: {escaping[0]!r} is not a name that a folder can hold.")
    whole = not selection.splits and not selection.config  # the card of a part would name files that are not here
    chosen = {name: entry for name, entry in entries.items() if entry.path in wanted or (name == paths.CARD and whole)}

    # Each file that we wrote has a record of its name and version, which is how a later pull knows it.
    records = target.local_path(_DOWNLOADS)
    with disk_errors(target.location):
        for record in records.glob("*.json"):
            if (name := json.loads(record.read_text())[0]) not in entries and layout.format_of(name) == "parquet":
                target.delete(name)
                record.unlink()

    def fetch(name: str) -> int | None:
        entry, file, record = chosen[name], target.local_path(name), records / f"{short_hash(name)}.json"
        state = json.dumps([name, entry.version])
        with disk_errors(target.location):
            with suppress(FileNotFoundError):
                if record.read_text() == state and _matches(file, entry):
                    return None
            _download(found.store, entry, partial := records / f"{short_hash(name, entry.version)}.part")
            file.parent.mkdir(parents=True, exist_ok=True)
            partial.replace(file)
            record.with_suffix(".new").write_text(state)
            record.with_suffix(".new").replace(record)
        return entry.size

    sizes = []
    for number, size in enumerate(ordered_map(fetch, chosen, transfers, ahead=8 * transfers), 1):
        sizes += [] if size is None else [size]
        log.info("Pulled %d of %d files (%s).", number, len(chosen), human_size(sum(sizes)))
    return Pulled(folder=target.location, files=len(chosen), fetched_files=len(sizes), fetched_bytes=sum(sizes))


def _download(store: Store, entry: Entry, partial: Path) -> None:
    with open_file(store, entry.path, entry.size) as stream, partial.open("ab") as sink:
        stream.seek(sink.tell())
        shutil.copyfileobj(stream, sink, 8 << 20)
    if not _matches(partial, entry):
        partial.unlink()
        raise CheckError(f"{store.location}/{entry.path} does not match the server's checksum. Pull again.")


def _matches(file: Path, entry: Entry) -> bool:
    with file.open("rb") as stream:
        if entry.sha256:
            return hashlib.file_digest(stream, "sha256").hexdigest() == entry.sha256
        return f"{crc32c(stream):08x}" == entry.crc32c if entry.crc32c else file.stat().st_size == entry.size
