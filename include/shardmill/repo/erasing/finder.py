"""Finding the shards that hold rows which a rule keeps out. Only the rule's column is read."""

from collections.abc import Collection, Iterable, Sequence
from functools import partial

from shardmill.arrow.selecting import filter_rows
from shardmill.metadata.deletions import Deletions, columns_of, find_rows
from shardmill.metadata.manifest import Manifest, Shard
from shardmill.repo.snapshot import Snapshot, read_manifest
from shardmill.repo.stored_shards import StoredShard
from shardmill.runtime.progress import Listener, Progress, log_progress
from shardmill.runtime.threads import ordered_map
from shardmill.runtime.units import counted

_SCANS_AT_ONCE = 4  # each holds a column of one row group


class RowFinder:
    """Remembers what it has found. A shard is named after its content, so that holds at every destination."""

    def __init__(self, progress: Listener = log_progress) -> None:
        self.keys_found: set[bytes] = set()
        self._progress = progress
        self._counts: dict[tuple[str, str], int] = {}  # by a shard's path and a rule's id
        self._manifests: dict[str, Manifest] = {}  # by name

    def manifests(self, snapshot: Snapshot, partitions: Iterable[str] | None = None) -> list[Manifest]:
        """Return a snapshot's manifests, for searching. Each is read once."""
        head = snapshot.head
        names = {one: head.partitions[one].manifest for one in (head.partitions if partitions is None else partitions)}
        unread = [partition for partition, name in names.items() if name not in self._manifests]
        self._manifests |= {manifest.name: manifest for manifest in snapshot.manifests(unread)}
        return [self._manifests[name] for name in names.values()]

    def vouch(self, shards: Iterable[Shard], rules: Collection[str]) -> None:
        """Take it as known that these shards have no row that the rules with these ids keep out."""
        self._counts |= {(shard.path, rule): 0 for shard in shards for rule in rules}

    def trust(self, snapshot: Snapshot, manifest: Manifest, rules: Collection[str]) -> None:
        """Vouch for the shards of a manifest's partition that a dataset holds under any of these rules."""
        obeyed = snapshot.head.deletions.keys() & rules
        name = snapshot.head.manifest_of(manifest.partition)
        held = manifest if name == manifest.name else None
        if obeyed and (held := held or read_manifest(snapshot.storage, manifest.partition, name)):
            self.vouch(held.shards, obeyed)

    def unsearched(self, shards: Iterable[Shard], rules: Deletions) -> Deletions:
        """Return the rules for which some of these shards have neither been searched nor vouched for."""
        return {name: rules[name] for shard in shards for name in rules if (shard.path, name) not in self._counts}

    def broken(self, shards: Iterable[str], rules: Deletions) -> Deletions:
        """Return the rules by which `find` has found rows in the shards with these paths."""
        return {name: rules[name] for path in shards for name in rules if self._counts[path, name]}

    def known_to_break(self, rules: Collection[str]) -> set[str]:
        """Return the paths of the shards in which `find` has found rows that any of these rules keeps out."""
        return {path for (path, rule), rows in self._counts.items() if rows and rule in rules}

    def find(self, shards: Sequence[StoredShard], deletions: Deletions) -> dict[str, int]:
        """Return, by path, how many rows a shard has that the rules keep out. Shards that have none are left out."""
        unread = [shard for shard in shards if any((shard.path, rule) not in self._counts for rule in deletions)]
        scans = ordered_map(lambda shard: self._scan(shard, deletions), unread, _SCANS_AT_ONCE) if unread else ()
        for number, _ in enumerate(scans, 1):
            self._progress(Progress(f"Searched {number:,} of {counted(len(unread), 'shard')}.", number, len(unread)))
        counts = {shard.path: sum(self._counts[shard.path, rule] for rule in deletions) for shard in shards}
        return {path: count for path, count in counts.items() if count}

    def _scan(self, shard: StoredShard, deletions: Deletions) -> None:
        rules = {name: rule for name, rule in deletions.items() if (shard.path, name) not in self._counts}
        counts = {(shard.path, name): 0 for name in rules}
        for table in shard.tables(partial(columns_of, rules)):
            for name, is_deleted in find_rows(table, rules).items():
                counts[shard.path, name] += int(is_deleted.sum())
                self.keys_found.update(rules[name].keys_in(filter_rows(table, is_deleted)).unique().to_pylist())
        self._counts.update(counts)
