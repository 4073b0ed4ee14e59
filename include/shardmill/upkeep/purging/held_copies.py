"""The copies of deleted rows in a folder or a bucket."""

import math
from itertools import compress

from shardmill.metadata import paths
from shardmill.metadata.paths import Note
from shardmill.repo.destination import Destination
from shardmill.repo.transaction import Transaction
from shardmill.runtime.threads import parallel_map
from shardmill.runtime.units import list_some
from shardmill.upkeep.gc import remove_if_unneeded
from shardmill.upkeep.purging.copies import StoredCopies
from shardmill.upkeep.purging.search import Search
from shardmill.upkeep.versions import delete_tag


class HeldCopies(StoredCopies):
    """In a folder or a bucket, each file that has or describes such rows is deleted as `gc` would delete it."""

    def __init__(self, destination: Destination, search: Search) -> None:
        super().__init__(destination, search)
        storage, published, files = self.snapshot.storage, self._published, destination.kept_files()
        held = [
            one for one in files if one.path.startswith(f"{paths.HELD}/") and paths.unheld(one.path) not in published
        ]
        shards, _ = search.among(storage, held)
        self.tainted = {paths.unheld(entry.path) for entry in shards} | self._still_published
        partitions = set(map(paths.partition_of_shard, self.tainted))
        folders = tuple(f"{paths.MANIFESTS}/{partition}/" for partition in partitions)
        manifests = [entry for entry in files if entry.path.startswith(folders) and self._describes_rows(entry.path)]
        self._manifests = {entry.path for entry in manifests}
        self._partial = [entry for entry in files if entry.path.startswith(f"{paths.PARTIAL}/")]
        self._files = [*manifests, *shards]
        self._receipts = {run: self._tainted_receipts(run) for run in (destination.runs() if self.tainted else ())}
        self.runs = [run for run, notes in self._receipts.items() if notes]
        strays = [entry.path for entry in storage.entries(paths.DATA) if entry.path not in published]
        self.out_of_reach = (
            storage.keeps_deleted_files,
            *([f"files in data/ that no commit accounts for ({list_some(strays, 3)})"] if strays else []),
        )

    def carry_out(self) -> None:
        for tag in self.outcome(is_done=False).tags:
            delete_tag(Transaction({"purged": self.destination}), tag)
        for run in self.runs:
            self.destination.staging(run).discard(self._receipts[run])
        self.destination.abandon_commits(math.inf)
        self.destination.settle(None)
        remove_if_unneeded(self.destination, self._files)

    def finish(self) -> None:
        remove_if_unneeded(self.destination, self._partial)

    def _expires(self, partition: str, manifest: str) -> bool:
        return paths.manifest(partition, manifest) in self._manifests

    def _describes_rows(self, record: str) -> bool:
        return self._search.names_any(self.snapshot.storage, record, self.tainted)

    def _tainted_receipts(self, run: str) -> list[Note]:
        staging = self.destination.staging(run)
        receipts = [note for note in staging.notes() if note.kind == "receipts"]
        return list(
            compress(receipts, parallel_map(lambda note: self._describes_rows(f"{staging.folder}/{note}"), receipts))
        )
