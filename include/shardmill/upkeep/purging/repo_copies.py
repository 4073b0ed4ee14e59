"""The copies of deleted rows in a Hub repo's history and branches."""

import posixpath
import shlex
from collections.abc import Collection, Iterator

from shardmill.errors import SpecError
from shardmill.metadata import paths
from shardmill.metadata.log_records import Commit
from shardmill.repo.destination import Destination
from shardmill.repo.log import Log
from shardmill.repo.snapshot import Snapshot
from shardmill.repo.stored_shards import list_folders
from shardmill.repo.transaction import Transaction
from shardmill.runtime.caching import cached_property
from shardmill.runtime.units import list_some
from shardmill.storage.interface import BranchingStorage, Entry, Storage
from shardmill.upkeep.purging.copies import StoredCopies, snapshots_with
from shardmill.upkeep.purging.search import Search
from shardmill.upkeep.versions import delete_tag


class RepoCopies(StoredCopies):
    """In a repo, the shards are destroyed, and the history is squashed, since it has manifests and cards."""

    def __init__(
        self, destination: Destination, storage: BranchingStorage, search: Search, expire: Collection[str]
    ) -> None:
        super().__init__(destination, search)
        self._storage = storage
        found = []
        for revision, entries in self._listings():
            with_rows, destroyed = search.among(revision, [one for one in entries if one.path not in self._published])
            # A purge that was cut short has yet to squash. But no squash reaches a user's own branch.
            found += with_rows + (destroyed if destroyed and self._is_ours(revision) else [])
        listing = list_folders(self.snapshot.storage, map(paths.folder_of, self._still_published))
        found += [listing[path] for path in self._still_published if path in listing]
        self.tainted = {entry.path for entry in found}
        self._sha256s = {entry.sha256 for entry in found if entry.sha256}
        self._changed = set(map(paths.partition_of_shard, self._still_published))
        self._others = destination.other_configs()
        self._datasets = [destination, *filter(None, self._others.values())]
        if found:
            self.runs = destination.runs()
            self._check_harms_nobody(expire)
        self.out_of_reach = (
            "the repo's pull requests and its viewer's refs/convert/parquet",
            "files that no branch names any longer, until the Hub frees them",
            *(
                [f"manifests and cards in the repo's revision {list_some(refs)}"]
                if (refs := self._foreign_refs())
                else []
            ),
        )

    def carry_out(self) -> None:
        for dataset in self._datasets:
            _remove_tags_into_history(dataset)
        # A shard that could not be read may have been on a branch whose run has published it since.
        published = {entry.sha256 for entry in self._storage.root().latest().entries()}
        self._storage.destroy(self._sha256s - published)
        for dataset in self._datasets:
            for run in dataset.runs():
                dataset.staging(run).discard()
        self._storage.squash()

    def finish(self) -> None:
        for dataset in self._datasets:
            snapshot = dataset.current_snapshot()
            for tag in _tags_oldest_first(snapshot):
                dataset.show_tag(snapshot, tag)

    def _expires(self, partition: str, manifest: str) -> bool:
        return partition in self._changed or self.snapshot.head.manifest_of(partition) != manifest

    def _lost_revisions(self) -> list[str]:
        """Only the last revision outlasts a squash."""
        head = self.snapshot.head
        return [
            name for name, tagged in head.tags.items() if self.has_copies and (self._changed or tagged != head.snapshot)
        ]

    def _is_ours(self, revision: Storage) -> bool:
        """Whether it is a run's branch, or in the history of the main one."""
        return str(revision.revision).startswith("shardmill-") or revision.revision in self._history

    @cached_property
    def _history(self) -> set[str]:
        return {revision.id for revision in self._storage.revisions()}

    def _listings(self) -> Iterator[tuple[Storage, list[Entry]]]:
        """Yield the runs' branches, and each revision from which shards were removed, with the shards there."""
        for run in self.destination.runs():
            branch = self.destination.staging(run).views()[0]
            yield branch, branch.entries(paths.DATA)
        yield from _replaced_shards(self._log)

    def _check_harms_nobody(self, expire: Collection[str]) -> None:
        location, whole = self.destination.location, self._storage.at(self.snapshot.storage.revision).root()
        own = posixpath.join(location.path, paths.DATA, "")
        if twins := [
            one.path for one in whole.entries() if one.sha256 in self._sha256s and not one.path.startswith(own)
        ]:
            raise SpecError(
                f"{location}: a purge would also destroy {list_some(twins, 3)}, which has the very same bytes.",
                "Delete the rows there first. Nothing was purged.",
            )
        if harmed := [name for name, other in self._others.items() if name not in expire and _needs_history(other)]:
            options = " ".join(f"--expire {shlex.quote(name)}" for name in harmed)
            raise SpecError(
                f"{location}: a purge squashes the whole repo's history, so the config {list_some(harmed)} would lose "
                "its earlier snapshots, their tags, or an unfinished run. Nothing was purged.",
                f"If that may be, add {options}. Without --purge, `delete` harms no other config.",
            )

    def _foreign_refs(self) -> list[str]:
        ours = {one.revision_name(tag) for one in self._datasets for tag in one.current_snapshot().head.tags}
        refs = [*self._storage.tags(), *self._storage.branches()]
        return [name for name in refs if name not in {*ours, "main"} and not name.startswith("shardmill-")]


def _remove_tags_into_history(dataset: Destination) -> None:
    """Delete the tags whose files only the history has. Of the others, only the revision goes, which leads there."""
    snapshot = dataset.snapshot_for_writing()
    lost = snapshots_with(Log(snapshot), lambda name, manifest: snapshot.head.manifest_of(name) != manifest)
    for tag, tagged in snapshot.head.tags.items():
        if tagged in lost:
            delete_tag(Transaction({"purged": dataset}), tag)
        else:
            dataset.hide_tag(tag, tagged)


def _tags_oldest_first(snapshot: Snapshot) -> list[str]:
    """Of two tags that git cannot have side by side, the older one had the revision, and must get it again."""
    steps = Log(snapshot).steps(skip_damage=True) if len(snapshot.head.tags) > 1 else ()
    logged = [name for step in steps if isinstance(step, Commit) for name in step.tags]
    newest_first = dict.fromkeys([*logged, *snapshot.head.tags])
    return [name for name in reversed(newest_first) if name in snapshot.head.tags]


def _replaced_shards(log: Log) -> Iterator[tuple[Storage, list[Entry]]]:
    for step in log.steps(skip_damage=True):
        replaced = {name: change.before for name, change in step.partitions.items() if change.changes_manifest}
        folders = [paths.shard_folder(split, name) for name, state in replaced.items() for split in state.contents]
        if step.revision and folders:
            storage = log.snapshot.storage.at(step.revision)
            yield storage, list(list_folders(storage, folders).values())


def _needs_history(other: Destination | None) -> bool:
    """Of a config that shardmill did not write, that is not known."""
    if other is None or other.runs():
        return True
    snapshot = other.current_snapshot()
    has_earlier_tag = any(tagged != snapshot.head.snapshot for tagged in snapshot.head.tags.values())
    return has_earlier_tag or any(entries for _, entries in _replaced_shards(Log(snapshot)))
