"""The records of the log. Each says what one commit changed, and so can be applied to a head or undone."""

from pydantic import AwareDatetime

from shardmill.metadata.deletions import Deletion
from shardmill.metadata.head import Head, PartitionState
from shardmill.metadata.manifest import PartitionName
from shardmill.metadata.paths import CommitId
from shardmill.metadata.records import Name, Natural, Record, StoredRecord


class Transition(Record):
    before: PartitionState = PartitionState()
    after: PartitionState = PartitionState()

    @property
    def changes_manifest(self) -> bool:
        return self.before.manifest != self.after.manifest


class Step(Record):
    """How one snapshot led to the next."""

    operation: str
    time: AwareDatetime | None = None  # unknown for the oldest snapshot that format 1 kept
    snapshot: Name  # the one that it led to
    partitions: dict[PartitionName, Transition] = {}
    schemas: dict[Name, str] = {}  # those that came or went
    revision: str | None = None  # on the Hub, the one that it was made on, which still has the earlier files


class Commit(Step, StoredRecord):
    number: Natural
    parent: CommitId | None = None
    tags: dict[str, Name | None] = {}  # None deletes one
    deletions: dict[Name, Deletion | None] = {}  # None lifts one
    removed: tuple[str, ...] = ()  # the shards that leave data/ because of this commit
    restored: Name | None = None  # the snapshot that a restore went back to
    base: Head | None = None  # in a commit that starts a log for an existing dataset: all that it holds
    earlier: tuple[Step, ...] = ()  # in such a commit, the history from before the log, newest first
    replaces: Name | None = None  # the damaged record that this one stands in for

    @property
    def id(self) -> CommitId:
        """The id by which the head, or the next commit, names this one."""
        return CommitId(self.number, self.replaces or self.name)


def transitions(before: Head, after: Head) -> dict[str, Transition]:
    """Return what changed between two heads, by partition."""
    names = sorted({*before.partitions, *before.lineages, *after.partitions, *after.lineages})
    return {
        name: Transition(before=before.state_of(name), after=after.state_of(name))
        for name in names
        if before.state_of(name) != after.state_of(name)
    }


def changed_schemas(before: Head, after: Head) -> dict[str, str]:
    """Return the schemas that only one of two heads has."""
    both = before.schemas.keys() & after.schemas.keys()
    return {name: schema for name, schema in (before.schemas | after.schemas).items() if name not in both}
