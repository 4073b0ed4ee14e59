"""Checking one destination: head, log, manifests, listing, checksums, footers and card must all agree."""

import hashlib
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import xxhash

from shardmill.errors import CheckError, DamagedError, ExpiredError, NotFoundError, StoreError, TransientError
from shardmill.metadata import paths
from shardmill.metadata.card import parse_card, render_card
from shardmill.metadata.deletions import KEY_VARIABLE
from shardmill.metadata.head import Summary
from shardmill.metadata.manifest import Shard
from shardmill.metadata.records import Record
from shardmill.names import printable, short_hash
from shardmill.parquet.decoding import decode_group
from shardmill.repo.destination import Destination
from shardmill.repo.erasing.eraser import publishable
from shardmill.repo.log import Log, open_snapshot
from shardmill.repo.snapshot import Snapshot
from shardmill.repo.stored_shards import download, mismatch, places, read_shard
from shardmill.runtime.progress import Listener, Progress, log_progress
from shardmill.runtime.scratch import scratch
from shardmill.runtime.threads import ordered_map, parallel_map
from shardmill.runtime.units import counted, list_some
from shardmill.storage.interface import Entry, Storage
from shardmill.storage.local_files import recall, remember


@dataclass(frozen=True)
class _Damage:
    partition: str
    text: str


class Audit(Record):
    """What was found at one destination."""

    location: str
    snapshot: str | None = None  # None if its head cannot be read
    rows: int | None = 0  # None if they are unknown
    shards: int = 0
    problems: tuple[str, ...] = ()  # each with what to do about it
    damage: tuple[str, ...] = ()  # those of the problems that are about its partitions' files, and how to mend those
    damaged_partitions: tuple[str, ...] = ()  # those with a missing or damaged manifest or shard
    lost_partitions: tuple[str, ...] = ()  # those of them that no other destination has intact
    answers: bool = True  # False if it could not be reached, or refused to be read
    has_records: bool = True  # False if it has lost its head, with its log and its manifests
    notes: tuple[str, ...] = ()  # what was mended, and what is worth knowing but is no fault

    def with_more(self, problems: Sequence[str] = (), notes: Sequence[str] = ()) -> "Audit":
        return self.model_copy(update={"problems": (*self.problems, *problems), "notes": (*notes, *self.notes)})


def audit(destination: Destination, deep: bool = False, progress: Listener = log_progress) -> Audit:
    """Check a destination as it is now. That it holds no dataset is only noted, for the comparison to judge."""
    try:
        return _audit_reachable(destination, deep, progress)
    except (StoreError, TransientError) as error:
        problem = f"it does not answer, or cannot be read: {_clause(error)}"
        return Audit(location=str(destination.location), rows=None, problems=(problem,), answers=False)


def _audit_reachable(destination: Destination, deep: bool, progress: Listener) -> Audit:
    location = str(destination.location)
    if destination.is_unused():
        return Audit(location=location, notes=("it holds no shardmill dataset",))
    for _ in range(3):  # what a publish moves while we look is no fault
        try:
            snapshot = destination.audited_snapshot()
            found = _audit_current(snapshot, deep, progress)
        except DamagedError as error:
            if any(map(destination.storage.entries, (paths.MANIFESTS, paths.LOG, paths.HISTORY))):
                return Audit(location=location, rows=None, problems=(_clause(error),))
            problem = f"it has lost its records in {paths.META}/, from which a repair would work"
            return Audit(location=location, rows=None, problems=(problem,), has_records=False)
        except ExpiredError as error:
            found = Audit(location=location, rows=None, problems=(_clause(error),))
        if not found.problems or destination.current_snapshot().version == snapshot.version:
            break
    return found


def audit_earlier(snapshot: Snapshot, deep: bool = False, progress: Listener = log_progress) -> Audit:
    """Check the manifests and shards of any snapshot, wherever they lie now."""
    storage = snapshot.storage
    folders = reversed(dict.fromkeys(places(storage, paths.DATA)))  # so that a published copy counts before another
    listing = {paths.unheld(entry.path): entry for folder in folders for entry in storage.entries(folder)}
    shards, damage = _shards_of(snapshot)
    damage += _shard_damage(storage, shards, listing, deep, progress)
    return _audit_of(snapshot, damage, [])


def _audit_current(snapshot: Snapshot, deep: bool, progress: Listener) -> Audit:
    storage = snapshot.storage
    log = Log(snapshot)
    shards, damage = _shards_of(snapshot)
    listing = {entry.path: entry for entry in storage.entries(paths.DATA)}
    unreadable = {found.partition for found in damage}
    problems = list(_stray_files(log, listing.keys() - {shard.path for shard in shards}, unreadable))
    waiting = [
        shard for shard in shards if shard.path not in listing and any(map(storage.stat, places(storage, shard.path)))
    ]
    problems += [
        f"{shard.path}: its publish was cut short before it reached data/; {_finishing_command(snapshot)} finishes that"
        for shard in waiting
    ]
    damage += _shard_damage(storage, [shard for shard in shards if shard not in waiting], listing, deep, progress)
    recorded = list(snapshot.head.states())
    for partition, lost in zip(recorded, parallel_map(snapshot.lost_ledger_parts, recorded), strict=True):
        damage += [_Damage(partition, _clause(snapshot.lost_part_error(partition, name))) for name in lost]
    if not _card_is_current(snapshot):
        problems.append(f"{paths.CARD} does not describe the current snapshot; the next publish or sync rewrites it")
    if unkeyed := sorted(snapshot.head.deletions.keys() - publishable(snapshot.head.deletions, storage).keys()):
        problems.append(
            f"it is public, and anyone can test a guess against the rule {list_some(unkeyed)}, which has no key; set "
            f"{KEY_VARIABLE} and run that `delete` again, or make the repo private"
        )
    try:
        list(log.steps())
    except DamagedError as error:
        return _audit_of(snapshot, damage, [*problems, _clause(error)])
    return _audit_of(snapshot, damage, problems).with_more(notes=list(_expired_tags(log)))


def _audit_of(snapshot: Snapshot, damage: Sequence[_Damage], other_problems: Sequence[str]) -> Audit:
    totals = snapshot.head.totals
    return Audit(
        location=str(snapshot.location),
        snapshot=snapshot.head.snapshot,
        rows=totals.rows,
        shards=totals.shards,
        problems=(*(found.text for found in damage), *other_problems),
        damage=tuple(found.text for found in damage),
        damaged_partitions=tuple(sorted({found.partition for found in damage})),
    )


def _shards_of(snapshot: Snapshot) -> tuple[list[Shard], list[_Damage]]:
    """Return the shards that can be known, and what is wrong with the manifests."""

    def read(partition: str) -> list[Shard] | _Damage:
        try:
            manifest = snapshot.manifest(partition)
        except DamagedError as error:
            return _Damage(partition, _clause(error))
        if Summary.of(manifest) != snapshot.head.partitions[partition]:
            return _Damage(partition, f"the head's summary of partition {partition} differs from its manifest")
        return manifest.shards

    found = parallel_map(read, snapshot.head.partitions)
    shards = [shard for one in found if not isinstance(one, _Damage) for shard in one]
    return shards, [one for one in found if isinstance(one, _Damage)]


def _stray_files(log: Log, unnamed: set[str], unreadable: set[str]) -> Iterator[str]:
    """`unreadable` has the partitions whose manifests cannot say which shards are theirs."""
    shards = {path for path in unnamed if paths.place_of(path)}
    in_doubt = {path for path in shards if paths.partition_of_shard(path) in unreadable}
    removed = log.removed_among(shards - in_doubt)
    for path in sorted(unnamed - in_doubt):
        if path in removed:
            command = _finishing_command(log.snapshot)
            yield f"{path} was replaced, but a glob would still read it; {command} finishes that"
        elif path.endswith(".parquet"):
            yield f"{printable(path)} is in no manifest, but a glob would read it; move it away"


def _expired_tags(log: Log) -> Iterator[str]:
    for name, snapshot in log.snapshot.head.tags.items():
        try:
            open_snapshot(log, snapshot)
        except (ExpiredError, DamagedError):
            yield f"the snapshot of tag {name} has expired"


def _card_is_current(snapshot: Snapshot) -> bool:
    card = snapshot.storage.read_if_there(paths.CARD)
    keys, prose = parse_card(card, snapshot.location)
    wanted_keys, wanted_prose = parse_card(render_card(snapshot.head, card, snapshot.location), snapshot.location)
    return keys == wanted_keys and prose.split() == wanted_prose.split()


def _shard_damage(
    storage: Storage, shards: Sequence[Shard], listing: dict[str, Entry], deep: bool, progress: Listener
) -> Iterator[_Damage]:
    def check(shard: Shard) -> str | None:
        return _shard_fault(storage, listing.get(shard.path), shard, folder if deep else None)

    # `status` looks at each version of a remote shard once.
    keys = {
        path: f"sound {storage.location}/{path} {entry.version}" for path, entry in listing.items() if storage.at_hand
    }
    known, sound = recall(keys.values()), {}
    shards = [shard for shard in shards if keys.get(shard.path) not in known]
    with scratch() as folder:
        faults = ordered_map(check, shards, workers=4 if deep else 16)
        for number, (shard, found) in enumerate(zip(shards, faults, strict=True), 1):
            message = f"Checked {number:,} of {counted(len(shards), 'shard')} at {storage.location}."
            progress(Progress(message, number, len(shards)))
            if found:
                partition = paths.partition_of_shard(shard.path)
                advice = f"run or push partition {partition} again, or sync it from another destination"
                yield _Damage(partition, f"{shard.path}: {found}; {advice}")
            elif shard.path in keys:
                sound[keys[shard.path]] = "yes"
    remember(sound)


def _shard_fault(storage: Storage, entry: Entry | None, shard: Shard, folder: Path | None) -> str | None:
    """With a `folder` to download into, the whole shard is decoded."""
    found = mismatch(storage, entry, shard)
    if found or entry is None:
        return found
    try:
        length, digest = shard.footer
        footer = read_shard(storage, shard.path, shard.size - length, length)
        if (found := xxhash.xxh3_64_hexdigest(footer)) != digest:
            return f"expected a footer with digest {digest}, found {found}"
        if (rows := pq.read_metadata(pa.BufferReader(footer)).num_rows) != shard.rows:
            return f"expected {counted(shard.rows, 'row')}, found {rows:,} in its footer"
        return _decoding_fault(storage, entry, shard, folder / short_hash(shard.path)) if folder else None
    except (NotFoundError, CheckError, pa.ArrowException, OSError) as error:
        return _clause(error)


def _decoding_fault(storage: Storage, entry: Entry, shard: Shard, copy: Path) -> str | None:
    try:
        file = storage.local_path(entry.path) or copy
        if file is copy:
            download(storage, shard, copy)
        with file.open("rb") as stream:
            if (found := hashlib.file_digest(stream, "sha256").hexdigest()) != shard.sha256:
                return f"expected sha256 {shard.sha256}, found {found}"
        with pq.ParquetFile(file, pre_buffer=False, page_checksum_verification=True) as parquet:
            names = parquet.schema_arrow.names
            tables = (table for group in range(parquet.num_row_groups) for table in decode_group(parquet, group, names))
            rows = sum(map(len, tables))
        return None if rows == shard.rows else f"expected {counted(shard.rows, 'row')}, decoded {rows:,}"
    finally:
        copy.unlink(missing_ok=True)


def _finishing_command(snapshot: Snapshot) -> str:
    """Return a command that makes the moves which a commit has left undone."""
    if snapshot.format1:
        return f"the upgrade by {snapshot.format1.upgrade_command}"
    return f"`shardmill gc {shlex.quote(str(snapshot.location))}`"


def _clause(error: Exception) -> str:
    return str(error).rstrip(".")
