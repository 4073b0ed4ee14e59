"""The copies of deleted rows in a folder or a bucket."""

import math
import re
from collections.abc import Sequence

from shardmill.metadata import paths
from shardmill.metadata.deletions import Deletion
from shardmill.repo.destination import Destination
from shardmill.repo.erasing.finder import RowFinder
from shardmill.repo.transaction import Transaction
from shardmill.runtime.units import list_some
from shardmill.storage.interface import Entry
from shardmill.upkeep.gc import find_garbage
from shardmill.upkeep.purging.copies import StoredCopies
from shardmill.upkeep.versions import delete_tag


class HeldCopies(StoredCopies):
    """In a folder or a bucket, each file that has or describes such rows is deleted as `gc` would delete it."""

    def __init__(self, destination: Destination, finder: RowFinder, rule: Deletion) -> None:
        super().__init__(destination, finder, rule)
        storage = self.snapshot.storage
        files = destination.kept_files()
        published = {shard.path for shard in self._published()}
        held = [
            one for one in files if one.path.startswith(f"{paths.HELD}/") and paths.unheld(one.path) not in published
        ]
        shards = self._with_rows(storage, held)
        self.tainted = {paths.unheld(entry.path) for entry in shards} | self._find_published()
        partitions = set(map(paths.partition_of_shard, self.tainted))
        folders = tuple(f"{paths.MANIFESTS}/{partition}/" for partition in partitions)
        manifests = [entry for entry in files if entry.path.startswith(folders) and self._names_any(entry.path)]
        self._manifests = {entry.path for entry in manifests}
        self._partial = [entry for entry in files if entry.path.startswith(f"{paths.PARTIAL}/")]
        self._files = [*manifests, *shards]
        self.runs = [run for run in destination.runs() if self._has_receipt(run)]
        strays = [entry.path for entry in storage.entries(paths.DATA) if entry.path not in published]
        self.out_of_reach = (
            storage.keeps_deleted_files,
            *([f"files in data/ that no commit accounts for ({list_some(strays, 3)})"] if strays else []),
        )

    def carry_out(self) -> None:
        for tag in self.outcome(is_done=False).tags:
            delete_tag(Transaction({"purged": self.destination}), tag)
        for run in self.runs:
            self.destination.staging(run).discard()
        self.destination.abandon_commits(math.inf)
        self.destination.settle(None)
        self._sweep(self._files)

    def finish(self) -> None:
        self._sweep(self._partial)

    def _sweep(self, files: Sequence[Entry]) -> None:
        def unneeded() -> list[Entry]:
            return find_garbage(self.destination, files, cutoff=math.inf)

        if files:
            self.destination.sweep(unneeded(), unneeded)

    def _expires(self, partition: str, manifest: str) -> bool:
        return paths.manifest(partition, manifest) in self._manifests

    def _names_any(self, note: str) -> bool:
        """Whether a record names a tainted shard. It then has the profile of its rows."""
        text = (self.snapshot.storage.read_if_there(note) or b"").decode(errors="replace")
        return not self.tainted.isdisjoint(re.findall(r'"path":"([^"]+)"', text))

    def _has_receipt(self, run: str) -> bool:
        staging = self.destination.staging(run)
        return any(self._names_any(f"{staging.folder}/{note}") for note in staging.notes() if note.kind == "receipts")
