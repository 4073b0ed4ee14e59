"""The back end for the Hub, where one commit changes everything at once."""

from shardmill.metadata import paths
from shardmill.metadata.card import render_card
from shardmill.repo import shards as stored_shards
from shardmill.repo.branch_staging import BRANCH_PREFIX, BranchStaging
from shardmill.repo.destination import Destination, Update
from shardmill.repo.staging import Staging
from shardmill.storage.base import BranchingStorage, Copy, Delete, Edit, Write
from shardmill.units import listed


class BranchingDestination(Destination):
    storage: BranchingStorage

    def staging(self, run: str, checkpoint_seconds: float = 0) -> Staging:
        return BranchStaging(self.storage, run, checkpoint_seconds)

    def runs(self) -> list[str]:
        return [name.removeprefix(BRANCH_PREFIX) for name in self.storage.branches() if name.startswith(BRANCH_PREFIX)]

    def write(self, update: Update, staging: Staging) -> None:
        base = update.base
        edits = _manifest_edits(update) + _shard_edits(update, BRANCH_PREFIX + staging.run)
        old_card = base.storage.read_if_there(paths.CARD)
        new_card = render_card(update.head, old_card, self.location)
        if new_card != old_card:
            edits.append(Write(paths.CARD, new_card))
        if not base.exists or base.head.snapshot != update.head.snapshot:
            edits.append(Write(paths.HEAD, update.head.dump()))
        if edits:
            verb = "Publish" if any(update.wanted.values()) or not update.wanted else "Drop"
            self.storage.commit(edits, f"{verb} {listed(list(update.wanted)) or 'the card'}", parent=base.version)


def _manifest_edits(update: Update) -> list[Edit]:
    storage, edits = update.base.storage, list[Edit]()
    for partition, manifest in update.wanted.items():
        summary = update.base.head.partitions.get(partition)
        old_path = summary and paths.manifest(partition, summary.manifest)
        new_path = manifest and paths.manifest(partition, manifest.name)
        stored = storage.read_if_there(old_path) if old_path else None
        if old_path and old_path != new_path and stored is not None:
            edits.append(Delete(old_path))
        if manifest and new_path and stored != manifest.dump():
            edits.append(Write(new_path, manifest.dump()))
    return edits


def _shard_edits(update: Update, branch: str) -> list[Edit]:
    storage, before = update.base.storage, update.base.head.partitions
    shards = {shard.path: shard for manifest in filter(None, update.wanted.values()) for shard in manifest.shards}
    folders = {paths.folder_of(path) for path in shards}
    folders |= {
        paths.shard_folder(split, name) for name in update.wanted if name in before for split in before[name].splits
    }
    present = stored_shards.list_folders(storage, folders)
    edits: list[Edit] = [
        Delete(path)
        for path in present
        if path not in shards and (place := paths.place_of(path)) and place.partition in update.wanted
    ]
    # Copying from the staging branch is the one documented way to commit what another machine uploaded.
    edits += [
        Copy(path, branch) for path, shard in shards.items() if stored_shards.fault(storage, present.get(path), shard)
    ]
    return edits
