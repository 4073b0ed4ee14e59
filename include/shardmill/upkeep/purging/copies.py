"""What a purge finds at any kind of destination, and what it says of that."""

from abc import ABC, abstractmethod
from collections.abc import Callable

from shardmill.metadata.records import Record
from shardmill.repo.destination import Destination
from shardmill.repo.log import Log
from shardmill.runtime.units import counted, list_some
from shardmill.upkeep.purging.search import Search

_ELSEWHERE = (
    "downloads, readers' caches, and manifests in any machine's SHARDMILL_CACHE",
    "datasets that were derived or synced from this one",
    "the inputs that the rows came from",
    "messages in logs and on other machines",
    "the chunks that runs are making at this moment, until those publish",
)


class Purged(Record):
    """What a purge has destroyed at one destination, or is about to."""

    location: str
    is_done: bool
    shards: int
    tags: tuple[str, ...]  # that expire, and so are deleted
    snapshots: tuple[str, ...]  # that expire
    revisions: tuple[str, ...] = ()  # the tags that stay, but which other readers can no longer open by name
    runs: tuple[str, ...]  # unfinished ones, which lose work
    out_of_reach: tuple[str, ...]

    def __str__(self) -> str:
        expiring = [f"{counted(len(self.snapshots), 'snapshot')} ({list_some(list(self.snapshots), 3)})"]
        expiring = expiring if self.snapshots else []
        expiring += [f"tag {', '.join(self.tags)}"] if self.tags else []
        expiring += [f"the repo's revision, but not the tag, {', '.join(self.revisions)}"] if self.revisions else []
        expiring += [f"unfinished work of {counted(len(self.runs), 'run')}"] if self.runs else []
        verb, expire = ("Destroyed", "Expired") if self.is_done else ("The purge will destroy", "These will expire")
        sentences = [f"{verb} {counted(self.shards, 'shard')} with such rows at {self.location}."]
        sentences += [f"{expire}: {'; '.join(expiring)}."] if expiring else []
        sentences += [f"Out of reach: {'; '.join(self.out_of_reach)}."] if self.is_done else []
        return " ".join(sentences)


class StoredCopies(ABC):
    """The copies at a destination, as they were when this was made."""

    out_of_reach: tuple[str, ...]

    def __init__(self, destination: Destination, search: Search) -> None:
        self.destination = destination
        self.snapshot = destination.snapshot_for_writing()
        self._search = search
        self._published, self._still_published = search.published(self.snapshot)
        self._log = Log(self.snapshot)
        self.runs: list[str] = []
        self.tainted: set[str] = set()  # the paths that such shards have when they are published

    @property
    def has_copies(self) -> bool:
        return bool(self.tainted)

    @abstractmethod
    def carry_out(self) -> None: ...

    def finish(self) -> None:  # noqa: B027
        """Do what is due once no copy is left."""

    @abstractmethod
    def _expires(self, partition: str, manifest: str) -> bool: ...

    def outcome(self, is_done: bool) -> Purged:
        snapshots = self._expiring_snapshots()
        tags = tuple(name for name, snapshot in self.snapshot.head.tags.items() if snapshot in snapshots)
        return Purged(
            location=str(self.destination.location),
            is_done=is_done,
            shards=len(self.tainted),
            tags=tags,
            revisions=tuple(name for name in self._lost_revisions() if name not in tags),
            snapshots=tuple(snapshots),
            runs=tuple(self.runs),
            out_of_reach=(*self.out_of_reach, *_ELSEWHERE),
        )

    def _expiring_snapshots(self) -> list[str]:
        return snapshots_with(self._log, self._expires) if self.has_copies else []

    def _lost_revisions(self) -> list[str]:
        return []


def snapshots_with(log: Log, is_lost: Callable[[str, str], bool]) -> list[str]:
    """Return the snapshots, newest first, in which a partition has a manifest of which `is_lost` is true."""
    lost = {name for name, summary in log.snapshot.head.partitions.items() if is_lost(name, summary.manifest)}
    found = []
    for step in log.steps(skip_damage=True):
        if lost:
            found.append(step.snapshot)
        for name, change in step.partitions.items():
            lost.discard(name)
            if change.before.manifest and is_lost(name, change.before.manifest):
                lost.add(name)
    return list(dict.fromkeys(found))
