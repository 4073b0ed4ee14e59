"""The back end for the Hub, where one commit changes everything at once."""

from shardmill.errors import ConflictError, NotFoundError, RepoMissingError
from shardmill.metadata import paths
from shardmill.metadata.card import render_card
from shardmill.metadata.log_records import Commit
from shardmill.metadata.paths import CommitId
from shardmill.repo import head_file
from shardmill.repo.backends.branch_staging import BRANCH_PREFIX, BranchStaging
from shardmill.repo.destination import Destination, MissingShardsError, Update
from shardmill.repo.log import Log
from shardmill.repo.snapshot import Snapshot
from shardmill.repo.staging import Staging
from shardmill.repo.stored_shards import fault, list_folders
from shardmill.runtime.threads import each
from shardmill.runtime.units import listed
from shardmill.storage.interface import BranchingStorage, Copy, Delete, Edit, Write


class BranchingDestination(Destination):
    storage: BranchingStorage

    def staging(self, run: str, checkpoint_seconds: float = 0) -> Staging:
        return BranchStaging(self.storage, run, checkpoint_seconds)

    def runs(self) -> list[str]:
        return [name.removeprefix(BRANCH_PREFIX) for name in self.storage.branches() if name.startswith(BRANCH_PREFIX)]

    def write(self, update: Update, staging: Staging) -> None:
        base, commit = update.base, update.commit
        edits = _shard_edits(update, staging) + _manifest_edits(update)
        if commit:
            edits += [Write(paths.commit(commit.id), commit.dump()), Write(head_file.PATH, update.sealed_head)]
        if commit or base.exists:
            head = head_file.parse(update.sealed_head, self.location) if commit else base.head
            old_card = base.storage.read_if_there(paths.CARD)
            new_card = render_card(head, old_card, self.location, update.about)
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


def _message(commit: Commit | None) -> str:
    if commit is None:
        return "Mend the dataset's files"
    return f"{commit.operation.capitalize()} {listed([*commit.partitions, *commit.tags]) or 'the dataset'}"


def _shard_edits(update: Update, staging: Staging) -> list[Edit]:
    """Copying from a branch or a revision is the one documented way to commit what this process did not upload."""
    storage = update.base.storage
    shards = [shard for manifest in update.manifests for shard in manifest.shards]
    removed = update.commit.removed if update.commit else ()
    present = list_folders(storage, map(paths.folder_of, [*removed, *(shard.path for shard in shards)]))
    edits: list[Edit] = [Delete(path) for path in removed if path in present]
    lacking = [shard for shard in shards if fault(storage, present.get(shard.path), shard)]
    if faults := staging.faults(lacking, Log(update.base)):
        raise MissingShardsError(faults)
    for view in staging.views():
        listing = list_folders(view, (paths.folder_of(shard.path) for shard in lacking))
        found = {shard.path for shard in lacking if not fault(view, listing.get(shard.path), shard)}
        edits += [Copy(path, str(view.revision)) for path in sorted(found)]
        lacking = [shard for shard in lacking if shard.path not in found]
    if lacking:  # they have gone since the check
        raise MissingShardsError({shard.path: "it is missing" for shard in lacking})
    return edits


def _manifest_edits(update: Update) -> list[Edit]:
    storage, head = update.base.storage, update.base.head
    new = {paths.manifest(manifest.partition, manifest.name): manifest.dump() for manifest in update.manifests}
    changed = update.commit.partitions if update.commit else {}
    concerned = sorted({*changed, *(manifest.partition for manifest in update.manifests)} & head.partitions.keys())
    old_paths = [paths.manifest(partition, head.partitions[partition].manifest) for partition in concerned]
    old = dict(zip(old_paths, each(storage.read_if_there, old_paths), strict=True))
    edits: list[Edit] = [Delete(path) for path, data in old.items() if data is not None and path not in new]
    return edits + [Write(path, data) for path, data in new.items() if old.get(path) != data]
