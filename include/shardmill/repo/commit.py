"""One commit at one destination: read, decide, check, swap, and read back."""

import logging
import time
from collections.abc import Callable, Sequence
from datetime import UTC, datetime

from shardmill.compat.format1 import Format1
from shardmill.errors import CheckError, ConflictError, DamagedError, ExpiredError
from shardmill.metadata import paths
from shardmill.metadata.card import render_card
from shardmill.metadata.deletions import Deletion
from shardmill.metadata.head import Head, schemas_of
from shardmill.metadata.log_records import Commit, Transition, changed_schemas
from shardmill.metadata.manifest import Manifest
from shardmill.metadata.records import repair_advice
from shardmill.repo import head_file
from shardmill.repo.change import Result
from shardmill.repo.destination import Destination, MissingShardsError, PreparedCommit
from shardmill.repo.guards import check_proposal, shard_faults
from shardmill.repo.log import DamagedLogError, Log
from shardmill.repo.proposal import CreateDataset, LiftRule, Proposal, RenameInRules
from shardmill.repo.snapshot import Snapshot, expired, read_manifest
from shardmill.repo.staging import Staging
from shardmill.repo.stored_shards import list_folders, published_faults
from shardmill.runtime.threads import parallel_map
from shardmill.runtime.units import list_some
from shardmill.storage.retries import retry

log = logging.getLogger(__name__)


def commit(destination: Destination, staging: Staging, decide: Callable[[Snapshot], Proposal]) -> Result:
    """Apply what `decide` proposes on top of the current snapshot.

    After a lost race or an unknown outcome everything is read again. A commit that landed unseen is then found in the
    log, and any other is decided anew.
    """
    tried: list[tuple[Proposal, PreparedCommit]] = []
    warnings: set[str] = set()

    def attempt() -> tuple[Proposal, PreparedCommit]:
        base = destination.snapshot_for_writing()
        for proposal, update in tried:
            if update.commit and Log(base).has_landed(update.commit.id):
                return proposal, update
        proposal, update = _prepare(base, decide)
        if update.commit and base.format1:
            warnings.add(upgrade(destination, base, staging))
            proposal, update = _prepare(destination.snapshot_for_writing(), decide)
        tried.append((proposal, update))
        _write(destination, staging, proposal, update)
        return proposal, update

    proposal, update = retry(attempt, conflicts=True)
    destination.settle(proposal.manifests, proposal.about, update.manifests)
    after = _read_back(destination, update.manifests)
    if update.commit and (missing := _missing_parts(after, update.commit)):
        raise CheckError(
            f"{destination.location} accepted a commit, but {list_some(missing, 3)} did not arrive.",
            "See whether a .gitignore there matches that, and run again. " + repair_advice(destination.location),
        )
    return Result(proposal, update.base, after, update.commit, tuple(warnings))


def upgrade(destination: Destination, base: Snapshot, staging: Staging) -> str:
    """Turn format 1 into today's format with one commit that changes no partition. Return the warning that is due."""
    destination.audited_snapshot()  # its checksum is about to vouch for this head
    record = Format1(base.storage, base.head).upgrade_record(now())
    warning = (
        f"{destination.location} is being upgraded from format 1. The release that wrote it will no longer read it."
    )
    log.warning("%s", warning)
    destination.write(PreparedCommit(base, record, head_file.seal(base.head.at_commit(record.id)), []), staging)
    return warning


def now() -> datetime:
    return datetime.fromtimestamp(time.time(), UTC)


def removed_shards(base: Snapshot, partition: str, manifest: Manifest | None) -> list[str]:
    """Return the shards that a partition loses by getting another manifest, or none."""
    if partition not in base.head.partitions:
        return []
    try:
        old = [shard.path for shard in base.manifest(partition).shards]
    except (DamagedError, ExpiredError):  # then all the shards in the partition's folders are taken to be its own
        folders = {paths.shard_folder(split, partition) for split in base.head.contents_of(partition)}
        old = [path for path in list_folders(base.storage, folders) if paths.place_of(path)]
    kept = {shard.path for shard in manifest.shards} if manifest else set()
    return [path for path in old if path not in kept]


def _prepare(base: Snapshot, decide: Callable[[Snapshot], Proposal]) -> tuple[Proposal, PreparedCommit]:
    proposal = decide(base)
    check_proposal(base, proposal)
    ledger_parts = proposal.gather_ledger_parts(base)
    manifests = [manifest for manifest in proposal.manifests.values() if manifest]
    changes = _transitions(base, proposal)
    tags = {name: snapshot for name, snapshot in proposal.tags.items() if base.head.tags.get(name) != snapshot}
    states = {name: change.after for name, change in changes.items()}
    deletions = _changed_rules(base.head, proposal, base.head.changed(states, schemas_of(manifests)))
    if not changes and not tags and not deletions and (base.exists or not proposal.all_of(CreateDataset)):
        return proposal, PreparedCommit(base, None, b"", manifests, about=proposal.about, ledger_parts=ledger_parts)

    head = base.head.changed(states, schemas_of(manifests), tags, deletions)
    replaced = [name for name, change in changes.items() if change.changes_manifest]
    record = Commit(
        operation=proposal.operation,
        time=now(),
        snapshot=head.snapshot,
        partitions=changes,
        schemas=changed_schemas(base.head, head),
        revision=base.storage.revision,
        number=_next_number(base.head),
        parent=base.head.commit,
        tags=tags,
        deletions=deletions,
        removed=tuple(path for name in replaced for path in removed_shards(base, name, proposal.manifests[name])),
        restored=proposal.restored,
    )
    return proposal, PreparedCommit(
        base,
        record,
        head_file.seal(head.at_commit(record.id)),
        manifests,
        proposal.tagged,
        proposal.about,
        ledger_parts,
    )


def _changed_rules(before: Head, proposal: Proposal, after: Head) -> dict[str, Deletion | None]:
    rules: dict[str, Deletion | None] = {
        name: rule.renamed(update.rename, before.arrow_schema, after.arrow_schema)
        for update in proposal.all_of(RenameInRules)
        for name, rule in before.deletions.items()
    }
    rules |= dict.fromkeys(update.id for update in proposal.all_of(LiftRule)) | proposal.added_rules
    return {name: rule for name, rule in rules.items() if before.deletions.get(name) != rule}


def _next_number(head: Head) -> int:
    return head.commit.number + 1 if head.commit else 1


def _transitions(base: Snapshot, proposal: Proposal) -> dict[str, Transition]:
    found = {
        name: Transition(before=base.head.state_of(name), after=proposal.state_of(name))
        for name in sorted(proposal.manifests)
    }
    if base.head.commit is None:  # a lineage alone is no reason to upgrade a dataset, or to start one
        return {
            name: one
            for name, one in found.items()
            if one.before.summary != one.after.summary or one.after.lineage.is_accepted or one.after.lineage.accepts
        }
    return {name: change for name, change in found.items() if change.before != change.after}


def _write(destination: Destination, staging: Staging, proposal: Proposal, update: PreparedCommit) -> None:
    try:
        destination.write(update, staging)
    except MissingShardsError as error:
        if destination.current_snapshot().version != update.base.version:
            raise ConflictError(f"{destination.location}: another writer committed first.") from None
        if proposal.earlier_snapshot and proposal.source is None:
            raise expired(destination.storage, proposal.earlier_snapshot) from None
        raise shard_faults(destination.location, error.faults) from None


def _missing_parts(after: Snapshot, record: Commit) -> list[str]:
    """Return the files of a commit, apart from its shards, that a snapshot which was read afterwards lacks."""
    history, storage = Log(after), after.storage
    if not history.has_landed(record.id):
        return [paths.HEAD]
    if storage.revision is None:  # each file had a request of its own, which the storage has acknowledged
        return []
    live = {
        partition: name
        for partition, transition in record.partitions.items()
        if (name := transition.after.manifest) and name == after.head.manifest_of(partition)
    }
    manifests = parallel_map(lambda partition: read_manifest(storage, partition, live[partition]), live)
    missing = [paths.manifest(*entry) for entry, found in zip(live.items(), manifests, strict=True) if not found]
    for partition in live:
        new = set(after.lost_ledger_parts(partition)) - record.partitions[partition].before.ledger_parts
        missing += [paths.ledger_part(partition, name) for name in sorted(new)]
    try:
        next(history.commits(record.id))
    except DamagedLogError:
        missing.append(paths.commit(record.id))
    card = storage.read_if_there(paths.CARD)
    if render_card(after.head, card, after.location) != card:
        missing.append(paths.CARD)
    return missing


def _read_back(destination: Destination, manifests: Sequence[Manifest]) -> Snapshot:
    """Check that the shards are in `data/`, unless their partition has been replaced already."""
    faults: list[str] = []
    for _ in range(5):
        snapshot = destination.current_snapshot()
        live = [manifest for manifest in manifests if snapshot.head.manifest_of(manifest.partition) == manifest.name]
        shards = [shard for manifest in live for shard in manifest.shards]
        faults = [f"{path} ({fault})" for path, fault in published_faults(snapshot.storage, shards).items()]
        if not faults:
            return snapshot
        destination.settle([manifest.partition for manifest in live])  # a slower writer may have moved them aside
    raise CheckError(
        f"{destination.location}: after publishing, {list_some(faults, 3)}. Run again to send what is missing."
    )
