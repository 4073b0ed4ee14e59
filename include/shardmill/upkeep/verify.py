"""Checking a published dataset: manifests, listing, checksums, footers and card must all agree."""

import hashlib
from collections.abc import Iterator, Sequence
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import xxhash

from shardmill.errors import CheckError, DamagedError, NotFoundError
from shardmill.metadata import paths
from shardmill.metadata.card import parse_card, render_card
from shardmill.metadata.head import Summary
from shardmill.metadata.manifest import Shard
from shardmill.metadata.records import Record
from shardmill.names import short_hash
from shardmill.parquet.decoding import decode_group
from shardmill.progress import Listener, Progress, log_progress
from shardmill.repo import shards as stored_shards
from shardmill.repo.destination import Destination
from shardmill.repo.shards import download, read_shard
from shardmill.repo.snapshot import Snapshot
from shardmill.scratch import scratch
from shardmill.storage.base import Entry, Storage
from shardmill.threads import each, ordered_map
from shardmill.units import listed


class Audit(Record):
    location: str
    snapshot: str
    rows: int
    shards: int
    problems: tuple[str, ...]


def audit_all(stores: Sequence[Destination], deep: bool = False, progress: Listener = log_progress) -> list[Audit]:
    """Audit each destination, and check that the others hold the snapshot of the first."""
    audits = [audit(store, deep, progress) for store in stores]
    first, *others = (store.published().head.partitions for store in stores)
    for index, partitions in enumerate(others, 1):
        if differing := sorted(name for name in {*first, *partitions} if first.get(name) != partitions.get(name)):
            problem = (
                f"it differs from {stores[0].location} in partition {listed(differing)}; "
                f"`shardmill sync {stores[0].location} {stores[index].location}` brings it level"
            )
            audits[index] = audits[index].model_copy(update={"problems": (*audits[index].problems, problem)})
    return audits


def raise_problems(audits: Sequence[Audit]) -> None:
    problems = [f"{audit.location}: {problem}." for audit in audits for problem in audit.problems]
    if problems:
        raise CheckError("\n".join(problems[:20] + ([f"And {len(problems) - 20:,} more."] if problems[20:] else [])))


def audit(store: Destination, deep: bool = False, progress: Listener = log_progress) -> Audit:
    for _ in range(3):  # what a publish moves while we look is no fault
        snapshot = store.published()
        problems = tuple(_problems(snapshot, deep, progress))
        if not problems or store.published().version == snapshot.version:
            break
    head = snapshot.head
    return Audit(
        location=str(store.location),
        snapshot=head.snapshot,
        rows=head.totals.rows,
        shards=head.totals.shards,
        problems=problems,
    )


def _problems(snapshot: Snapshot, deep: bool, progress: Listener) -> Iterator[str]:
    store, head = snapshot.storage, snapshot.head

    def shards_of(partition: str) -> list[Shard] | str:
        try:
            manifest = snapshot.manifest(partition)
        except DamagedError as error:
            return str(error).rstrip(".")
        same = Summary.of(manifest) == head.partitions[partition]
        return manifest.shards if same else f"the head's summary of partition {partition} differs from its manifest"

    found = dict(zip(head.partitions, each(shards_of, head.partitions), strict=True))
    yield from (problem for problem in found.values() if isinstance(problem, str))
    shards = [shard for listing in found.values() if not isinstance(listing, str) for shard in listing]
    listing = {entry.path: entry for entry in store.entries(paths.DATA)}
    for path in sorted(listing.keys() - {shard.path for shard in shards}):
        place = paths.place_of(path)
        if path.endswith(".parquet") and not (place and isinstance(found.get(place.partition), str)):
            yield f"{path} is in no manifest, but a glob would read it"

    with scratch() as folder:
        faults = ordered_map(
            lambda shard: _fault(store, listing.get(shard.path), shard, folder if deep else None),
            shards,
            4 if deep else 16,
        )
        for number, (shard, fault) in enumerate(zip(shards, faults, strict=True), 1):
            progress(Progress(f"Checked {number} of {len(shards)} shards at {store.location}.", number, len(shards)))
            if fault:
                yield f"{shard.path}: {fault}"

    card = store.read_versioned(paths.CARD)[0]
    written, wanted = (parse_card(text, store.location) for text in (card, render_card(head, card, store.location)))
    if (written[0], written[1].split()) != (wanted[0], wanted[1].split()):
        yield f"{paths.CARD} does not describe the current snapshot; the next publish or sync rewrites it"


def _fault(store: Storage, entry: Entry | None, shard: Shard, folder: Path | None) -> str | None:
    if entry is None and any(map(store.stat, stored_shards.places(store, shard.path))):
        return "its publish was cut short before it reached data/; running again, or `gc`, finishes that"
    if fault := stored_shards.fault(store, entry, shard):
        return fault
    try:
        length, digest = shard.footer
        footer = read_shard(store, shard.path, shard.size - length, length)
        if (found := xxhash.xxh3_64_hexdigest(footer)) != digest:
            return f"expected a footer with digest {digest}, found {found}"
        if (rows := pq.read_metadata(pa.BufferReader(footer)).num_rows) != shard.rows:
            return f"expected {shard.rows:,} rows, found {rows:,} in its footer"
        return _decoding_fault(store, shard, folder / short_hash(shard.path)) if folder else None
    except (NotFoundError, CheckError, pa.ArrowException, OSError) as error:
        return str(error).rstrip(".")


def _decoding_fault(store: Storage, shard: Shard, copy: Path) -> str | None:
    try:
        if not (file := store.local_path(shard.path)):
            download(store, shard, file := copy)
        with file.open("rb") as stream:
            if (found := hashlib.file_digest(stream, "sha256").hexdigest()) != shard.sha256:
                return f"expected sha256 {shard.sha256}, found {found}"
        with pq.ParquetFile(file, pre_buffer=False, page_checksum_verification=True) as parquet:
            names = parquet.schema_arrow.names
            rows = sum(
                len(table) for group in range(parquet.num_row_groups) for table in decode_group(parquet, group, names)
            )
        return None if rows == shard.rows else f"expected {shard.rows:,} rows, decoded {rows:,}"
    finally:
        copy.unlink(missing_ok=True)
