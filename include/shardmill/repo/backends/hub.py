"""The back end for the Hub, where one commit changes everything at once, and each run's work waits on a branch."""

import re
import threading
import time
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from time import monotonic

from shardmill.errors import ConflictError, NotFoundError, RepoMissingError, SpecError
from shardmill.locations import DEFAULT_CONFIG, Location
from shardmill.metadata import paths
from shardmill.metadata.card import About, card_entries, parse_card, planned_card, render_card
from shardmill.metadata.log_records import Commit
from shardmill.metadata.manifest import Receipt, Shard
from shardmill.metadata.paths import CommitId, Note
from shardmill.repo import head_file
from shardmill.repo.destination import Destination, MissingShardsError, PreparedCommit
from shardmill.repo.log import Log, rewind
from shardmill.repo.snapshot import Snapshot, read_snapshot
from shardmill.repo.staging import Copies, Staging
from shardmill.repo.stored_shards import list_folders, mismatch
from shardmill.runtime.threads import parallel_map
from shardmill.runtime.units import list_some
from shardmill.storage.interface import BranchingStorage, Copy, Delete, Edit, Storage, Write
from shardmill.storage.retries import retry

# An upload costs two API calls however many files it has, and the Hub allows about 1,000 in five minutes. So small
# shards wait in memory for company.
_SMALL_SHARD = 4_000_000
_BATCH_BYTES = 32_000_000
_BATCH_FILES = 64
# What git refuses among the characters that our tags may have, and the names by which it would read something else.
_NO_GIT_TAG = re.compile(r"\.\.|//|/\.|\.lock(/|$)|[./]$|^refs/|^HEAD$")


class BranchingDestination(Destination):
    storage: BranchingStorage

    def staging(self, run: str, checkpoint_seconds: float = 0) -> Staging:
        return BranchStaging(self.storage, run, checkpoint_seconds)

    def runs(self) -> list[str]:
        prefix = _branch_prefix(self.location)
        return [name.removeprefix(prefix) for name in self.storage.branches() if name.startswith(prefix)]

    def files_in_the_way(self, snapshot: Snapshot) -> list[str]:
        """Other configs are not in the way. But a first one would hide the files of a card that lists none."""
        whole = self.storage.at(snapshot.storage.revision).root()
        files = [entry.path for entry in whole.entries()]
        if self.location.config:
            keys, _ = parse_card(whole.read_if_there(paths.CARD), self.location)
            if card_entries(keys, "configs") or paths.HEAD in files:
                return super().files_in_the_way(snapshot)
        folders = tuple(f"{config}/" for config in configs_among(files))
        return [path for path in files if not path.startswith(folders)]

    def other_configs(self) -> dict[str, Destination | None]:
        whole = self.storage.root().latest()
        files = [entry.path for entry in whole.entries()]
        keys, _ = parse_card(whole.read_if_there(paths.CARD), self.location)
        found: dict[str, Destination | None] = {
            str(entry.get("config_name", DEFAULT_CONFIG)): None for entry in card_entries(keys, "configs")
        }
        found |= {name: BranchingDestination(self.storage.of_config(name), None) for name in configs_among(files)}
        if paths.HEAD in files:
            found[DEFAULT_CONFIG] = BranchingDestination(self.storage.root(), None)
        found.pop(self.location.config or DEFAULT_CONFIG, None)
        return found

    def check_card(self, current: Snapshot, about: About | None, splits: Iterable[str]) -> None:
        card = current.storage.read_if_there(paths.CARD)
        self.storage.check_card(planned_card(current.head, card, self.location, about, splits))

    def check_tag_is_free(self, current: Snapshot, name: str, snapshot: str) -> None:
        revision, tags = self.revision_name(name), self.storage.tags()
        if _NO_GIT_TAG.search(revision):
            raise SpecError(
                f"{self.location}: git cannot have the tag {revision!r}. Nothing was tagged.",
                "Choose a name such as v1.0 or paper/v1: no part between slashes may be empty, start with a dot or end "
                "in .lock, and the name may not hold `..`, end in a dot, start with refs/ or be HEAD.",
            )
        if other := _clashing_tag(revision, [*tags, *map(self.revision_name, current.head.tags)]):
            raise SpecError(
                f"{self.location}: git cannot have the tag {revision} beside the tag {other}. Nothing was tagged.",
                f"Choose a name such as {name.replace('/', '-') if len(revision) > len(other) else name + '-all'}, "
                "or delete the other tag.",
            )
        if revision in self.storage.branches() or (revision in tags and self._snapshot_at(revision) != snapshot):
            raise SpecError(
                f"{self.location}: the repo already has a tag or branch {revision}, with other rows.",
                "Delete that on the Hub, or choose another name.",
            )

    def show_tag(self, current: Snapshot, name: str) -> str | None:
        revision = self.revision_name(name)
        if _NO_GIT_TAG.search(revision) or _clashing_tag(revision, self.storage.tags()):
            return None  # a head may hold such a tag, and shardmill still reads it from there
        later_steps = rewind(Log(current), current.head.tags[name]).later_steps
        commit = later_steps[0].revision if later_steps else current.storage.revision
        if not commit or not read_snapshot(self.storage.at(commit)).exists:  # it has been squashed
            return None
        self.storage.create_tag(revision, commit)
        return revision

    def hide_tag(self, name: str, snapshot: str) -> None:
        revision = self.revision_name(name)
        if revision in self.storage.tags() and self._snapshot_at(revision) == snapshot:
            self.storage.delete_tag(revision)

    def revision_name(self, tag: str) -> str:
        return f"{self.location.config}-{tag}" if self.location.config else tag

    def write(self, update: PreparedCommit, staging: Staging) -> None:
        base, commit = update.base, update.commit
        edits = _shard_edits(update, staging) + _manifest_edits(update) + _ledger_edits(update)
        if commit:
            edits += [Write(paths.commit(commit.id), commit.dump()), Write(paths.HEAD, update.sealed_head)]
        if commit or base.exists:
            head = head_file.parse(update.sealed_head, self.location) if commit else base.head
            old_card = base.storage.read_if_there(paths.CARD)
            new_card = render_card(head, old_card, self.location, update.about, update.manifests)
            if new_card != old_card:
                edits.append(Write(paths.CARD, new_card))
        try:
            if edits:
                self.storage.commit(edits, _message(commit), parent=base.version)
        except RepoMissingError:
            raise
        except NotFoundError:  # the source of a copy; the next look finds the shard elsewhere, or says that it is lost
            raise ConflictError(f"{self.location}: another attempt at this run removed its branch.") from None

    def write_stand_in(self, base: Snapshot, commit: Commit) -> None:
        edit = Write(paths.commit(CommitId(commit.number, commit.name)), commit.dump())
        self.storage.commit([edit], "Mend the log", parent=base.version)

    def _snapshot_at(self, revision: str) -> str:
        return read_snapshot(self.storage.at(revision)).head.snapshot


def _clashing_tag(name: str, others: Iterable[str]) -> str | None:
    """Git keeps tags as files in folders, so it cannot have both `v1` and `v1/clean`."""
    possible = (other for other in others if not _NO_GIT_TAG.search(other))
    return next((other for other in possible if name.startswith(f"{other}/") or other.startswith(f"{name}/")), None)


def configs_among(files: Iterable[str]) -> list[str]:
    """Return the folders at a repo's root that hold datasets of their own."""
    return [folder for folder, _, rest in (path.partition("/") for path in files) if rest == paths.HEAD]


def _branch_prefix(location: Location) -> str:
    return f"shardmill-of-{location.config}--" if location.config else "shardmill-run-"


def _message(commit: Commit | None) -> str:
    if commit is None:
        return "Mend the dataset's files"
    if verb := {"delete": "Delete rows by", "lift": "Lift", "purge": "Purge by"}.get(commit.operation):
        return f"{verb} rule {list_some(list(commit.deletions))}"
    return f"{commit.operation.capitalize()} {list_some([*commit.partitions, *commit.tags]) or 'the dataset'}"


def _shard_edits(update: PreparedCommit, staging: Staging) -> list[Edit]:
    """Copying from a branch or a revision is the one documented way to commit what this process did not upload."""
    storage = update.base.storage
    shards = [shard for manifest in update.manifests for shard in manifest.shards]
    removed = update.commit.removed if update.commit else ()
    present = list_folders(storage, map(paths.folder_of, [*removed, *(shard.path for shard in shards)]))
    edits: list[Edit] = [Delete(path) for path in removed if path in present]
    lacking = [shard for shard in shards if mismatch(storage, present.get(shard.path), shard)]
    if faults := staging.faults(lacking, Log(update.base)):
        raise MissingShardsError(faults)
    for view in staging.views():
        listing = list_folders(view, (paths.folder_of(shard.path) for shard in lacking))
        found = {shard.path for shard in lacking if not mismatch(view, listing.get(shard.path), shard)}
        edits += [Copy(path, str(view.revision)) for path in sorted(found)]
        lacking = [shard for shard in lacking if shard.path not in found]
    if lacking:  # they have gone since the check
        raise MissingShardsError({shard.path: "it is missing" for shard in lacking})
    return edits


def _manifest_edits(update: PreparedCommit) -> list[Edit]:
    storage, head = update.base.storage, update.base.head
    new = {paths.manifest(manifest.partition, manifest.name): manifest.dump() for manifest in update.manifests}
    changed = update.commit.partitions if update.commit else {}
    concerned = sorted({*changed, *(manifest.partition for manifest in update.manifests)} & head.partitions.keys())
    old_paths = [paths.manifest(partition, head.partitions[partition].manifest) for partition in concerned]
    old = dict(zip(old_paths, parallel_map(storage.read_if_there, old_paths), strict=True))
    edits: list[Edit] = [Delete(path) for path, data in old.items() if data is not None and path not in new]
    return edits + [Write(path, data) for path, data in new.items() if old.get(path) != data]


def _ledger_edits(update: PreparedCommit) -> list[Edit]:
    """No list is deleted. The repo's history would keep it anyway, and a drop or a restore still needs it."""
    stored = parallel_map(update.base.storage.read_if_there, update.ledger_parts)
    pairs = zip(update.ledger_parts.items(), stored, strict=True)
    return [Write(path, new.dump()) for (path, new), old in pairs if old != new.dump()]


class BranchStaging(Staging):
    storage: BranchingStorage

    def __init__(self, storage: BranchingStorage, run: str, checkpoint_seconds: float) -> None:
        super().__init__(storage, run)
        self.branch = _branch_prefix(storage.location) + run
        self._interval = checkpoint_seconds
        self._last_checkpoint = monotonic()
        self._has_branch = False
        self._editing = threading.Lock()  # guards `_uncommitted`
        self._batching = threading.Lock()  # so that no receipt overtakes its small shards
        self._committing = threading.Lock()
        self._recalled: list[str] = []  # earlier revisions of the main branch
        self._small: dict[str, bytes] = {}  # not yet uploaded
        self._uncommitted: list[Edit] = []
        self._receipts: dict[str, list[Receipt]] = {}

    def put(self, shard: Shard, file: Path) -> None:
        if shard.size >= _SMALL_SHARD:
            self._upload({shard.path: file})
            return
        data = file.read_bytes()
        with self._batching:
            self._small[shard.path] = data
            if len(self._small) >= _BATCH_FILES or sum(map(len, self._small.values())) >= _BATCH_BYTES:
                self._upload_small()

    def write_note(self, note: Note, data: bytes = b"{}") -> None:
        with self._editing:
            self._uncommitted.append(Write(f"{self.folder}/{note}", data))

    def write_receipt(self, attempt: str, receipt: Receipt) -> None:
        with self._batching:
            self._receipts.setdefault(attempt, []).append(receipt)
            if monotonic() - self._last_checkpoint < self._interval:
                return
            self._last_checkpoint = monotonic()
        self.flush()

    def flush(self) -> None:
        with self._batching:
            self._upload_small()
            while self._receipts:
                self.write_receipts(*self._receipts.popitem())
        with self._committing:
            # In their order, so that shards are committed no later than the receipts that name them.
            left = len(self._uncommitted)
            while left:
                left -= retry(partial(self._commit_next, left), conflicts=True)
            self._last_checkpoint = monotonic()

    def discard(self, notes: Sequence[Note] | None = None) -> None:
        if notes is None or set(self.notes()) <= set(notes):
            self.storage.delete_branch(self.branch)
            self._has_branch = False

    def start_ageing(self) -> None:
        self.write_note(Note("gc", "plan", int(time.time())))
        self.flush()

    def views(self) -> list[Storage]:
        return [self.storage.at(revision) for revision in (self.branch, *self._recalled)]

    def recall(self, log: Log, shards: Collection[str]) -> None:
        sought = set(shards)
        for step in log.steps(skip_damage=True) if sought else ():
            if isinstance(step, Commit):
                removed = sought.intersection(step.removed)
                sought -= removed
            else:  # format 1 does not say which shards went
                removed = {path for path in sought if paths.partition_of_shard(path) in step.partitions}
            if removed and step.revision and step.revision not in self._recalled:
                self._recalled.append(step.revision)
            if not sought:
                break

    def copies_in(self, folder: str) -> Copies:
        copies: Copies = {}
        for storage in (*self.views(), self.storage):
            # Only the revision that lists a file can work out its checksum.
            for entry in filter(None, map(storage.checksummed, storage.entries(folder))):
                copies.setdefault(entry.path, []).append(entry)
        return copies

    def _upload_small(self) -> None:
        if self._small:
            self._upload(self._small)
            self._small = {}

    def _upload(self, files: Mapping[str, Path | bytes]) -> None:
        uploaded = self.storage.upload(files)
        with self._editing:
            self._uncommitted += uploaded

    def _commit_next(self, most: int) -> int:
        """Commit as many edits as the storage takes at once, and return their number.

        This is safe to repeat after an unknown outcome: every path is named after its content or its attempt.
        """
        edits = self._uncommitted[: min(most, self.storage.files_a_commit)]
        self.turn.wait()
        try:
            if not self._has_branch:
                self.storage.create_branch(self.branch)
                self._has_branch = True
            self.storage.commit(edits, "Checkpoint", branch=self.branch)
        except RepoMissingError:
            raise
        except NotFoundError:
            self._has_branch = False
            raise ConflictError(f"{self.storage.location}: another attempt at this run removed its branch.") from None
        with self._editing:
            del self._uncommitted[: len(edits)]
        return len(edits)
