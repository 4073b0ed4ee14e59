"""Copying a dataset, or some of its splits and partitions, to a local folder that is then a dataset itself."""

import hashlib
import json
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from filelock import FileLock, Timeout

from shardmill.errors import CheckError, RemovalError, SpecError, StoreError, disk_errors
from shardmill.inputs.file_names import format_of
from shardmill.locations import Location, PathOrUrl
from shardmill.metadata import paths
from shardmill.metadata.card import without_configs
from shardmill.metadata.manifest import Manifest
from shardmill.metadata.records import Record
from shardmill.names import short_hash
from shardmill.parquet.decoding import BATCH_BYTES, decode_group
from shardmill.reader.index import check_split
from shardmill.reader.opening import locate
from shardmill.reader.plain_index import PlainDataset
from shardmill.repo import destination_at
from shardmill.repo.change import Replacement, replacements
from shardmill.repo.guards import InputsHeldOnce, check_proposal
from shardmill.repo.lineage import succeeding
from shardmill.repo.log import Log, Reference
from shardmill.repo.proposal import AddRule, CreateDataset, LiftRule, Proposal, Update, partition_updates
from shardmill.repo.removals import ReplacesOnlyPulledRows
from shardmill.repo.snapshot import Snapshot
from shardmill.repo.transaction import Transaction
from shardmill.runtime.progress import Listener, Progress, log_progress
from shardmill.runtime.threads import map_on_cores, ordered_map
from shardmill.runtime.units import counted, human_size, list_some
from shardmill.spec.periods import partitions_between
from shardmill.storage.folder import FolderStorage
from shardmill.storage.interface import Entry, Storage, crc32c
from shardmill.storage.streams import open_file
from shardmill.upkeep.purging.copies import Purged
from shardmill.upkeep.purging.purge import Purge
from shardmill.upkeep.sync import copy_claims, copy_in_batches, unsound

_PULLED_CARD = f"{paths.DOWNLOADS}/card"  # a copy of the card as it was downloaded


class Pulled(Record):
    """What a pull did."""

    folder: str
    files: int
    fetched_files: int
    fetched_bytes: int
    replaced: tuple[Replacement, ...] = ()  # none after a purge, which cannot be undone
    purged: tuple[Purged, ...] = ()

    def __str__(self) -> str:
        size = human_size(self.fetched_bytes)
        summary = f"Fetched {self.fetched_files:,} of {counted(self.files, 'file')} ({size}) into {self.folder}."
        return "\n".join([summary, *map(str, [*self.replaced, *self.purged])])


@dataclass(frozen=True)
class Subset:
    splits: Sequence[str] = ()
    first: str | None = None
    last: str | None = None
    config: str | None = None
    snapshot: Reference | None = None


def pull(
    location: PathOrUrl, folder: PathOrUrl, subset: Subset, transfers: int = 8, progress: Listener = log_progress
) -> Pulled:
    source = locate(location, subset.snapshot, subset.config)
    target = Location.parse(folder)
    if not target.is_local:
        raise SpecError(f"pull downloads into a local folder, found {target}. To copy a dataset there, use `sync`.")
    if isinstance(source, PlainDataset):
        return _pull_plain(source, FolderStorage(target, {}), subset, transfers, progress)
    return _pull_own(source, FolderStorage(target, {}), subset, transfers, progress)


@contextmanager
def _reserve(target: FolderStorage, origin: Location) -> Iterator[None]:
    """Make sure that the folder is empty or a copy of `origin`, and keep other pulls out of it."""
    known = target.read_if_there(paths.ORIGIN)
    if known is None and not destination_at(target.location).claim().exists:
        target.write(paths.ORIGIN, str(origin).encode())
    elif known is None or Location.parse(known.decode()) != origin:
        raise StoreError(f"{target.location} holds another dataset. Pull into an empty folder.")
    try:
        with FileLock(target.local_path(paths.DOWNLOADS) / "lock", timeout=0):
            yield
    except Timeout:
        raise StoreError(f"another pull into {target.location} is under way.") from None


def _pull_plain(
    source: PlainDataset, target: FolderStorage, subset: Subset, transfers: int, progress: Listener
) -> Pulled:
    if subset.first or subset.last:
        raise SpecError("only a shardmill dataset has a range of partitions. Choose other files with a glob.")
    chosen = chosen_files(source, subset.config, subset.splits)
    _check_nothing_in_the_way(source, chosen, target)
    with _reserve(target, source.location):
        sizes = download_files(source, chosen, target, transfers, progress)
    return Pulled(folder=str(target.location), files=len(chosen), fetched_files=len(sizes), fetched_bytes=sum(sizes))


def _pull_own(source: Snapshot, target: FolderStorage, subset: Subset, transfers: int, progress: Listener) -> Pulled:
    for split in subset.splits:
        check_split(source.location, split, source.head.splits)
    names = source.partitions_between(subset.first, subset.last)
    destination = destination_at(target.location)
    transaction = Transaction({"folder": destination}, transfers=transfers, progress=progress)
    with _reserve(target, source.location):
        if target.stat(paths.CARD) is None and (card := source.storage.read_if_there(paths.CARD)):
            target.write(paths.CARD, without_configs(card, source.location))  # for its prose and licence
        here = destination.snapshot_for_writing()
        wanted = {manifest.partition: _select_splits(manifest, subset, here) for manifest in source.manifests(names)}
        for manifest in source.manifests(_rewritten_since(here, source, besides=names)):
            wanted[manifest.partition] = _select_splits(
                manifest, Subset([*here.head.contents_of(manifest.partition)]), here
            )
        same = [name for name, manifest in wanted.items() if here.head.manifest_of(name) == manifest.name]
        is_altered = here.head.column_history != source.head.column_history  # all partitions must follow that
        followed = partitions_between(
            here.head.partitions, *((None, None) if is_altered else (subset.first, subset.last))
        )
        gone = [name for name in followed if name not in source.head.partitions]
        due = [*_written_by_pull(here, gone), *sorted(wanted.keys() - set(same) | set(unsound(here, same)))]
        downloads = target.local_path(paths.DOWNLOADS)
        choose = partial(_choose, wanted=wanted, is_latest=subset.snapshot is None)
        check_proposal(here, replace(choose(due, here, source), source=source))  # before the first batch
        commits = copy_in_batches(transaction, lambda: source, source.head, due, choose, downloads)
        if not (subset.first or subset.last):
            copy_claims(transaction, lambda: source, source.head, "pull")
        purged = _purge_like(source, transaction, downloads)
    copied = [shard for committed in commits for shard in committed.copied]
    return Pulled(
        folder=str(target.location),
        files=sum(len(manifest.shards) for manifest in wanted.values()),
        fetched_files=len(copied),
        fetched_bytes=sum(shard.size for shard in copied),
        replaced=() if purged else tuple(replacements([result for committed in commits for result in committed.all])),
        purged=tuple(purged),
    )


def _rewritten_since(here: Snapshot, source: Snapshot, besides: Sequence[str]) -> list[str]:
    """A `delete` or an `alter` is for the whole dataset, so the partitions of earlier pulls follow it too."""
    has_new_rule = bool(source.head.deletions.keys() - here.head.deletions.keys())
    shared = sorted(here.head.partitions.keys() & source.head.partitions.keys() - set(besides))
    lineages = {name: (here.head.state_of(name).lineage, source.head.state_of(name).lineage) for name in shared}
    due = [name for name, (ours, theirs) in lineages.items() if has_new_rule or not ours.is_altered_like(theirs)]
    return _written_by_pull(here, due)


def _purge_like(source: Snapshot, transaction: Transaction, downloads: Path) -> list[Purged]:
    """Without a rule's key, every replaced shard is taken to have such rows."""
    head = transaction.primary.current_snapshot().head
    purged = []
    for name, rule in head.deletions.items():
        if not rule.is_purged and source.head.deletions.get(name, rule).is_purged:
            for unfinished in downloads.glob("*.part"):
                unfinished.unlink()
            purged += Purge(transaction, rule, head).carry_out()
    return [one for one in purged if one.shards]


def _select_splits(manifest: Manifest, subset: Subset, here: Snapshot) -> Manifest:
    """Splits that an earlier pull brought stay, and are kept current."""
    if not subset.splits:
        return manifest
    splits = {*subset.splits, *here.head.contents_of(manifest.partition)}
    return manifest.with_splits({split: part for split, part in manifest.splits.items() if split in splits})


def _choose(
    partitions: Sequence[str], here: Snapshot, source: Snapshot, wanted: Mapping[str, Manifest], is_latest: bool
) -> Proposal:
    """A pulled folder follows its source, whichever of the two is newer. But an earlier snapshot lifts no rule."""
    manifests = {name: wanted.get(name) for name in partitions}
    lineages = {}
    for name, manifest in manifests.items():
        own, theirs = here.head.state_of(name), source.head.state_of(name)
        wanted_name = manifest.name if manifest else None
        if wanted_name == theirs.manifest:
            lineages[name] = theirs.lineage
        else:  # only some of its splits
            lineages[name] = (
                own.lineage if wanted_name == own.manifest else succeeding([own], None).altered_like(theirs.lineage)
            )
    lifted = _lifted_since(here, source) if is_latest else []
    rules: list[Update] = [*map(LiftRule, lifted), *map(AddRule, source.head.deletions.values())]
    updates = [*partition_updates(manifests, lineages), *rules, CreateDataset()]
    return Proposal("pull", updates, [ReplacesOnlyPulledRows(_written_by_pull(here, partitions)), InputsHeldOnce()])


def _lifted_since(here: Snapshot, source: Snapshot) -> list[str]:
    """Return the rules that a pull has brought, and that the source no longer has. The folder's own ones stay."""
    only_here = here.head.deletions.keys() - source.head.deletions.keys()
    pulls = (commit for commit in Log(here).commits() if commit.operation == "pull") if only_here else ()
    return sorted(only_here & {name for commit in pulls for name in commit.deletions})


def _written_by_pull(here: Snapshot, partitions: Sequence[str]) -> list[str]:
    """Leave out the partitions whose rows a run, a push or a sync has put into the folder."""
    steps = Log(here).steps(skip_damage=True) if here.head.partitions.keys() & partitions else ()
    others = (step for step in steps if step.operation in ("run", "push", "sync"))
    theirs = {change.after.manifest for step in others for change in step.partitions.values()} - {None}
    return [name for name in partitions if here.head.manifest_of(name) not in theirs]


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


def _check_nothing_in_the_way(source: PlainDataset, chosen: dict[str, Entry], target: FolderStorage) -> None:
    """Refuse to replace or delete a file that `pull` did not write, or that has been edited since."""

    def is_ours(name: str) -> bool:
        local, entry = _LocalFile(name, target), chosen.get(name)
        if not local.file.exists():
            return True
        if name == paths.CARD:
            card, pulled = local.file.read_bytes(), target.read_if_there(_PULLED_CARD)
            theirs = source.found.storage.read(chosen[name].path)
            return card in (pulled, theirs) or (local.record.exists() and not pulled)
        if not local.is_recorded():
            return False
        if local.is_untouched() or not _is_sound_parquet(local.file):
            return True
        return entry is not None and _has_content_of(source.found.storage, entry, local.file)

    with disk_errors(target.location):
        names = [*chosen, *_gone_from(source, target)]
        edited = [name for name, ours in zip(names, map_on_cores(is_ours, names), strict=True) if not ours]
    if edited:
        files = list_some([str(target.local_path(name)) for name in edited], 3)
        fate = "replaced" if edited[0] in chosen else "deleted"
        raise RemovalError(
            f"{files} is not as `pull` wrote it, and would be {fate}.", "Move it away, or pull into an empty folder."
        )


class _LocalFile:
    """A file of a plain dataset in the copy, and what is noted there of its download."""

    def __init__(self, name: str, target: FolderStorage) -> None:
        self.file = target.local_path(name)
        self.record = target.local_path(paths.DOWNLOADS) / f"{short_hash(name)}.json"  # its name and version
        self.new_record = self.record.with_suffix(".new")  # the same, while the file is being replaced
        self.checksum = self.record.with_suffix(".crc32c")  # of the file as it came

    def is_recorded(self) -> bool:
        return self.record.exists() or self.new_record.exists()

    def is_untouched(self) -> bool:
        """Without a checksum this goes by the time, since the record is written just after the file."""
        if self.checksum.exists():
            return self.checksum.read_text() == _crc32c_of(self.file)
        written = self.file.stat().st_mtime_ns
        return any(one.exists() and written <= one.stat().st_mtime_ns for one in (self.record, self.new_record))

    def is_current(self, state: str, entry: Entry) -> bool:
        if not (self.file.exists() and self.record.exists() and self.record.read_text() == state):
            return False
        return self.is_untouched() if self.checksum.exists() else _matches(self.file, entry)

    def replace(self, download: Path, state: str) -> None:
        checksum = _crc32c_of(download)
        self.file.parent.mkdir(parents=True, exist_ok=True)
        self.new_record.write_text(state)
        self.checksum.unlink(missing_ok=True)
        download.replace(self.file)
        self.new_record.replace(self.record)
        self.checksum.write_text(checksum)

    def forget(self) -> None:
        self.checksum.unlink(missing_ok=True)
        self.record.unlink()


def _gone_from(source: PlainDataset, target: FolderStorage) -> list[str]:
    """Return the Parquet files that an earlier pull brought, and that the source no longer has."""
    still_there = {source.found.relative(entry) for entry in source.found.entries}
    names = (json.loads(record.read_text())[0] for record in target.local_path(paths.DOWNLOADS).glob("*.json"))
    return sorted(name for name in names if name not in still_there and format_of(name) == "parquet")


def _is_sound_parquet(file: Path) -> bool:
    try:
        with pq.ParquetFile(file, page_checksum_verification=True) as parquet:
            groups = range(parquet.num_row_groups)
            tables = (decode_group(parquet, group, parquet.schema_arrow.names, BATCH_BYTES) for group in groups)
            return bool(sum(map(len, chain.from_iterable(tables))) == parquet.metadata.num_rows)
    except (pa.ArrowException, OSError, ValueError):
        return False


def _has_content_of(storage: Storage, entry: Entry, file: Path) -> bool:
    if not _matches(file, entry):
        return False
    if entry.sha256 or entry.crc32c:
        return True
    with open_file(storage, entry.path, entry.size) as stream:
        return f"{crc32c(stream):08x}" == _crc32c_of(file)


def download_files(
    source: PlainDataset, chosen: dict[str, Entry], target: FolderStorage, transfers: int, progress: Listener
) -> list[int]:
    """Bring the copy up to date, and return the sizes of the files that had to be fetched."""
    with disk_errors(target.location):
        for name in _gone_from(source, target):
            target.delete(name)
            _LocalFile(name, target).forget()

    def fetch(name: str) -> int | None:
        entry, local = chosen[name], _LocalFile(name, target)
        state = json.dumps([name, entry.version])
        with disk_errors(target.location):
            if local.is_current(state, entry):
                return None
            partial = target.local_path(paths.DOWNLOADS) / f"{short_hash(name, entry.version)}.part"
            _download(source.found.storage, entry, partial)
            local.replace(partial, state)
            if name == paths.CARD:
                shutil.copyfile(local.file, target.local_path(_PULLED_CARD))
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
    if not _matches(partial, entry) or _has_changed_unseen(storage, entry):
        partial.unlink()
        raise CheckError(
            f"{storage.location}/{entry.path} does not match the server's checksum or version. Pull again."
        )


def _has_changed_unseen(storage: Storage, entry: Entry) -> bool:
    """Whether a file without a checksum has been replaced, so that a download could have parts of both."""
    if entry.sha256 or entry.crc32c:
        return False
    now = storage.stat(entry.path)
    return now is None or now.version != entry.version


def _matches(file: Path, entry: Entry) -> bool:
    if entry.sha256:
        with file.open("rb") as stream:
            return hashlib.file_digest(stream, "sha256").hexdigest() == entry.sha256
    return _crc32c_of(file) == entry.crc32c if entry.crc32c else file.stat().st_size == entry.size


def _crc32c_of(file: Path) -> str:
    with file.open("rb") as stream:
        return f"{crc32c(stream):08x}"
