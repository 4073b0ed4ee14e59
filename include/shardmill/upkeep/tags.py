"""Naming a snapshot, so that `gc` keeps it."""

from functools import partial

from shardmill.errors import ExpiredError, SpecError
from shardmill.locations import Location
from shardmill.metadata.records import Record
from shardmill.repo.log import Log
from shardmill.repo.proposals import Proposal
from shardmill.repo.snapshot import Snapshot
from shardmill.repo.transaction import Transaction
from shardmill.repo.versions import Reference, check_tag, open_snapshot, resolve
from shardmill.runtime.units import listed


class Tagged(Record):
    """Where a tag was set or deleted."""

    name: str
    snapshot: str
    deleted: bool = False
    destinations: tuple[str, ...]
    missing_at: tuple[str, ...] = ()  # the destinations that do not have the snapshot, and so have no tag

    def __str__(self) -> str:
        where = listed(list(self.destinations))
        if self.deleted:
            return f"Deleted tag {self.name} at {where}. It named snapshot {self.snapshot}, which `gc` may now remove."
        lines = [f"Tag {self.name} names snapshot {self.snapshot} at {where}."]
        return "\n".join(lines + [f"Not set at {one}, which does not have that snapshot." for one in self.missing_at])


def set_tag(transaction: Transaction, name: str, reference: Reference | None) -> Tagged:
    """Tag a snapshot of the primary, at each destination that has it."""
    check_tag(name)
    log = Log(transaction.primary.published())
    snapshot = log.snapshot.head.snapshot if reference is None else resolve(log, reference)
    committed = transaction.commit_each(partial(_propose_tag, name, snapshot, transaction.primary.location))
    tagged = [str(result.before.location) for result in committed.all if result.proposal.tags]
    everywhere = [str(destination.location) for destination in transaction.destinations.values()]
    missing_at = tuple(location for location in everywhere if location not in tagged)
    return Tagged(name=name, snapshot=snapshot, destinations=tuple(tagged), missing_at=missing_at)


def delete_tag(transaction: Transaction, name: str) -> Tagged:
    primary = transaction.primary.published()
    committed = transaction.commit_each(lambda _: Proposal("tag", tags={name: None}))
    deleted = [result.before for result in committed.all if result.commit]
    if not deleted:
        raise SpecError(
            f"{primary.location} has no tag {name}. It has {listed(list(primary.head.tags), 10) or 'none'}."
        )
    locations = tuple(str(before.location) for before in deleted)
    return Tagged(name=name, snapshot=deleted[0].head.tags[name], deleted=True, destinations=locations)


def _propose_tag(name: str, snapshot: str, primary: Location, base: Snapshot) -> Proposal:
    existing = base.head.tags.get(name, snapshot)
    if existing != snapshot:
        raise SpecError(
            f"{base.location}: tag {name} already names snapshot {existing}. Delete it first, or choose another name."
        )
    if not base.exists:
        return Proposal("tag")
    try:
        earlier = open_snapshot(Log(base), snapshot)
        gone = [one for one in earlier.head.partitions if earlier.head.manifest_of(one) != base.head.manifest_of(one)]
        return Proposal("tag", tags={name: snapshot}, tagged=earlier.manifests(gone))
    except ExpiredError:
        if base.location == primary:
            raise
        return Proposal("tag")
