"""Finding the shards that hold rows which a rule keeps out. Only the rule's column is read."""

from collections.abc import Collection, Iterable, Sequence

from shardmill.arrow.selecting import filter_rows
from shardmill.metadata.deletions import Deletions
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

    def find(self, shards: Sequence[StoredShard], deletions: Deletions) -> dict[str, int]:
        """Return, by path, how many rows a shard has that the rules keep out. Shards that have none are left out."""
        unread = [shard for shard in shards if any((shard.path, rule) not in self._counts for rule in deletions)]
        scans = ordered_map(lambda shard: self._scan(shard, deletions), unread, _SCANS_AT_ONCE) if unread else ()
        for number, _ in enumerate(scans, 1):
            self._progress(Progress(f"Searched {number:,} of {counted(len(unread), 'shard')}.", number, len(unread)))
        counts = {shard.path: sum(self._counts[shard.path, rule] for rule in deletions) for shard in shards}
        return {path: count for path, count in counts.items() if count}

    def _scan(self, shard: StoredShard, deletions: Deletions) -> None:
        rules = [rule for rule in deletions.values() if (shard.path, rule.id) not in self._counts]
        counts = {(shard.path, rule.id): 0 for rule in rules}
        for table in shard.tables(lambda names: sorted(set(filter(None, (one.source_column(names) for one in rules))))):
            for rule in rules:
                keys = rule.keys_in(table)
                found = filter_rows(keys, rule.matches(keys))
                counts[shard.path, rule.id] += len(found)
                self.keys_found.update(found.unique().to_pylist())
        self._counts.update(counts)
