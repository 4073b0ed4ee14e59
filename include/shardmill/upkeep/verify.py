"""Checking a published dataset: head, log, manifests, listing, checksums, footers and card must all agree."""

import hashlib
import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import xxhash

from shardmill.errors import CheckError, DamagedError, ExpiredError, NotFoundError, RepoMissingError
from shardmill.metadata import paths
from shardmill.metadata.card import parse_card, render_card
from shardmill.metadata.head import EMPTY, Summary
from shardmill.metadata.manifest import Shard
from shardmill.metadata.records import Record
from shardmill.names import short_hash
from shardmill.parquet.decoding import decode_group
from shardmill.progress import Listener, Progress, log_progress
from shardmill.repo.comparison import compare
from shardmill.repo.destination import Destination
from shardmill.repo.log import Log
from shardmill.repo.shards import download, fault, places, read_shard
from shardmill.repo.snapshot import Snapshot
from shardmill.repo.versions import open_snapshot
from shardmill.scratch import scratch
from shardmill.storage.base import Entry, Storage
from shardmill.threads import each, ordered_map
from shardmill.units import counted

_MOST_PROBLEMS = 20  # in a message


class Audit(Record):
    """What was found at one destination."""

    location: str
    snapshot: str | None = None  # None if its head cannot be read
    rows: int = 0
    shards: int = 0
    problems: tuple[str, ...] = ()  # each with what to do about it
    notes: tuple[str, ...] = ()  # what was mended, and what is worth knowing but is no fault

    def with_more(self, problems: Sequence[str] = (), notes: Sequence[str] = ()) -> "Audit":
        return self.model_copy(update={"problems": (*self.problems, *problems), "notes": (*notes, *self.notes)})


class Verification(Record):
    """What `verify` found."""

    ok: bool
    rows: int  # at the primary
    destinations: tuple[Audit, ...]

    @classmethod
    def of(cls, audits: Sequence[Audit]) -> "Verification":
        return cls(ok=not any(audit.problems for audit in audits), rows=audits[0].rows, destinations=tuple(audits))

    @property
    def problems(self) -> list[str]:
        return [f"{audit.location}: {problem}." for audit in self.destinations for problem in audit.problems]

    def raise_problems(self) -> None:
        """Raise a `ShardmillError` that names the problems, if there are any."""
        shown, rest = self.problems[:_MOST_PROBLEMS], self.problems[_MOST_PROBLEMS:]
        if shown:
            raise CheckError("\n".join([*shown, f"And {len(rest):,} more."] if rest else shown))

    def __str__(self) -> str:
        lines = [f"{audit.location}: {note}." for audit in self.destinations for note in audit.notes]
        lines += [
            f"{audit.location}: sound. {counted(audit.rows, 'row')} in {counted(audit.shards, 'shard')}, "
            f"snapshot {audit.snapshot}."
            for audit in self.destinations
            if not audit.problems
        ]
        return "\n".join(lines)


def audit_all(
    destinations: Sequence[Destination], deep: bool = False, progress: Listener = log_progress
) -> list[Audit]:
    """Audit each destination, and compare each replica with the primary."""
    if all(destination.is_unused() for destination in destinations):
        destinations[0].published()  # raises, and says why
    audits = {destination.location: audit(destination, deep, progress) for destination in destinations}
    primary, *replicas = destinations
    for replica in replicas:
        ours, theirs = _current_or_none(replica), _current_or_none(primary)  # in this order, so none looks ahead
        for difference in compare(theirs, ours) if ours and theirs else ():
            audits[difference.location] = audits[difference.location].with_more([difference.text])
    return list(audits.values())


def audit(destination: Destination, deep: bool = False, progress: Listener = log_progress) -> Audit:
    """Check a destination as it is now. That it holds no dataset is only noted, for the comparison to judge."""
    location = str(destination.location)
    if destination.is_unused():
        return Audit(location=location, notes=("it holds no shardmill dataset",))
    for _ in range(3):  # what a publish moves while we look is no fault
        try:
            snapshot = destination.published()
            found = _audit_current(snapshot, deep, progress)
        except DamagedError as error:
            return Audit(location=location, problems=(_clause(error),))
        except ExpiredError as error:
            found = Audit(location=location, problems=(_clause(error),))
        if not found.problems or destination.current().version == snapshot.version:
            break
    return found


def audit_earlier(snapshot: Snapshot, deep: bool = False, progress: Listener = log_progress) -> Audit:
    """Check the manifests and shards of any snapshot, wherever they lie now."""
    shards, problems, _ = _shards_of(snapshot)
    storage = snapshot.storage
    listing = {
        paths.unheld(entry.path): entry
        for folder in places(storage, paths.DATA)[1::-1]
        for entry in storage.entries(folder)
    }
    return _audit_of(snapshot, [*problems, *_shard_problems(storage, shards, listing, deep, progress)])


def _current_or_none(destination: Destination) -> Snapshot | None:
    try:
        return destination.current()
    except RepoMissingError:
        return Snapshot(destination.storage, EMPTY, None, exists=False)
    except DamagedError:
        return None


def _audit_current(snapshot: Snapshot, deep: bool, progress: Listener) -> Audit:
    storage = snapshot.storage
    log = Log(snapshot)
    shards, problems, unreadable = _shards_of(snapshot)
    listing = {entry.path: entry for entry in storage.entries(paths.DATA)}
    problems += _stray_files(log, listing.keys() - {shard.path for shard in shards}, unreadable)
    problems += _shard_problems(storage, shards, listing, deep, progress)
    if not _card_is_current(snapshot):
        problems.append(f"{paths.CARD} does not describe the current snapshot; the next publish or sync rewrites it")
    try:
        if snapshot.head.commit or not storage.location.scheme.has_revisions:  # format 1 on the Hub has no records
            list(log.steps())
    except DamagedError as error:
        return _audit_of(snapshot, [*problems, _clause(error)])
    return _audit_of(snapshot, problems).with_more(notes=list(_expired_tags(log)))


def _audit_of(snapshot: Snapshot, problems: Sequence[str]) -> Audit:
    totals = snapshot.head.totals
    return Audit(
        location=str(snapshot.location),
        snapshot=snapshot.head.snapshot,
        rows=totals.rows,
        shards=totals.shards,
        problems=tuple(problems),
    )


def _shards_of(snapshot: Snapshot) -> tuple[list[Shard], list[str], set[str]]:
    """Return the shards that can be known, what is wrong with the manifests, and the partitions that this concerns."""

    def read(partition: str) -> list[Shard] | str:
        try:
            manifest = snapshot.manifest(partition)
        except DamagedError as error:
            return _clause(error)
        if Summary.of(manifest) != snapshot.head.partitions[partition]:
            return f"the head's summary of partition {partition} differs from its manifest; run or push it again"
        return manifest.shards

    found = dict(zip(snapshot.head.partitions, each(read, snapshot.head.partitions), strict=True))
    problems = {partition: one for partition, one in found.items() if isinstance(one, str)}
    shards = [shard for one in found.values() if not isinstance(one, str) for shard in one]
    return shards, list(problems.values()), set(problems)


def _stray_files(log: Log, unnamed: set[str], unreadable: set[str]) -> Iterator[str]:
    removed = log.removed_among({path for path in unnamed if paths.place_of(path)})
    for path in sorted(unnamed):
        place = paths.place_of(path)
        if path in removed:
            yield f"{path} was replaced, but a glob would still read it; {_gc(log.snapshot.storage)} finishes that"
        elif path.endswith(".parquet") and not (place and place.partition in unreadable):
            yield f"{path} is in no manifest, but a glob would read it; move it away"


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


def _shard_problems(
    storage: Storage, shards: Sequence[Shard], listing: dict[str, Entry], deep: bool, progress: Listener
) -> Iterator[str]:
    def check(shard: Shard) -> str | None:
        return _shard_fault(storage, listing.get(shard.path), shard, folder if deep else None)

    with scratch() as folder:
        faults = ordered_map(check, shards, workers=4 if deep else 16)
        for number, (shard, found) in enumerate(zip(shards, faults, strict=True), 1):
            progress(Progress(f"Checked {number} of {len(shards)} shards at {storage.location}.", number, len(shards)))
            if found:
                yield f"{shard.path}: {found}"


def _shard_fault(storage: Storage, entry: Entry | None, shard: Shard, folder: Path | None) -> str | None:
    """With a `folder` to download into, the whole shard is decoded."""
    if entry is None and any(map(storage.stat, places(storage, shard.path))):
        return f"its publish was cut short before it reached data/; running again, or {_gc(storage)}, finishes that"
    if entry is None or (found := fault(storage, entry, shard)):
        return "it is missing" if entry is None else found
    try:
        length, digest = shard.footer
        footer = read_shard(storage, shard.path, shard.size - length, length)
        if (found := xxhash.xxh3_64_hexdigest(footer)) != digest:
            return f"expected a footer with digest {digest}, found {found}"
        if (rows := pq.read_metadata(pa.BufferReader(footer)).num_rows) != shard.rows:
            return f"expected {shard.rows:,} rows, found {rows:,} in its footer"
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
        return None if rows == shard.rows else f"expected {shard.rows:,} rows, decoded {rows:,}"
    finally:
        copy.unlink(missing_ok=True)


def _gc(storage: Storage) -> str:
    return f"`shardmill gc {shlex.quote(str(storage.location))}`"


def _clause(error: Exception) -> str:
    return str(error).rstrip(".")
