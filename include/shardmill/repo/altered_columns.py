"""What keeps an `alter` whole afterwards, in every commit."""

import shlex
from collections.abc import Collection

from shardmill.arrow import schemas
from shardmill.arrow.schemas import quoted
from shardmill.errors import RemovalError, SpecError
from shardmill.metadata.column_history import ColumnHistory
from shardmill.metadata.deletions import Deletion, whole_column
from shardmill.metadata.head import Head
from shardmill.repo.lineage import descends_from
from shardmill.repo.log import Log
from shardmill.repo.proposal import Proposal, Requirement
from shardmill.repo.snapshot import Snapshot
from shardmill.runtime.units import list_some


class NoColumnComesBack(Requirement):
    """New rows have no column that `alter` has dropped, and none under its old name."""

    def check(self, base: Snapshot, proposal: Proposal) -> None:
        head = (proposal.source or base).head  # a replica follows what the primary has allowed
        for manifest in filter(None, proposal.manifests.values()):
            names = {name for schema in manifest.schemas for name in schemas.load(schema).names}
            new_columns = sorted(names - set(head.arrow_schema.names))
            head.column_history.check_not_taken_away(new_columns, f"{base.location}, partition {manifest.partition}")


def check_has_missed_no_alter(replica: Snapshot, primary: Snapshot, partition: str) -> None:
    """Refuse to put altered rows beside a lagging replica's splits from before the `alter`."""
    ours, theirs = (one.head.state_of(partition).lineage.columns for one in (replica, primary))
    if ours != theirs:
        sync = shlex.join(["shardmill", "sync", str(primary.location), str(replica.location)])
        raise SpecError(
            f"{replica.location} has missed the `alter` of partition {partition} at {primary.location}.",
            f"Let that `alter` end, or run it again, or run `{sync}`. Then publish these rows again.",
        )


def check_can_go_back(base: Snapshot, earlier: Head, partitions: Collection[str]) -> None:
    """Refuse to restore these partitions from before a column got its values, where that would go wrong unseen."""
    now, then = base.head.column_history, earlier.column_history
    if not earlier.partitions.keys() & partitions:
        return

    def made_by(rule: Deletion, head: Head) -> tuple[str, ...]:
        name = rule.name_in(head.arrow_schema)
        return head.column_history.made_by.get(whole_column(name, head.arrow_schema), ()) if name else ()

    for rule in base.head.deletions.values():
        if rule.name_in(base.head.arrow_schema) and made_by(rule, base.head) != made_by(rule, earlier):
            lift = shlex.join(["shardmill", "delete", str(base.location), "--lift", rule.id])
            raise RemovalError(
                f"`alter` has made column {quoted(rule.column)} since snapshot {earlier.snapshot}, so the rule "
                f"{rule.id} cannot tell which of that snapshot's rows are deleted. Nothing was restored.",
                f"If they may come back, or you will delete them again by another column, run `{lift}` first.",
            )
    if base.head.partitions.keys() - set(partitions):
        for name in sorted(name for name in now.replaced if now.made_by.get(name) != then.made_by.get(name)):
            if name in earlier.arrow_schema.names:
                raise SpecError(
                    f"`alter` has replaced column {quoted(name)} since snapshot {earlier.snapshot}, so some partitions "
                    "would have its old values, and others the new. Nothing was restored.",
                    "Restore all the partitions.",
                )


def check_altered_together(base: Snapshot, proposal: Proposal) -> None:
    """Refuse a commit after which a reader would see a part of an `alter`."""
    if any(proposal.manifests.values()):
        _check_one_name(base, proposal)
        if proposal.source:
            _check_whole_copy(base, proposal, proposal.source)


def _check_one_name(base: Snapshot, proposal: Proposal) -> None:
    coming = [proposal.state_of(name).lineage.columns for name in proposal.manifests]
    history = ColumnHistory.union([(proposal.source or base).head.column_history, base.head.column_history, *coming])
    if not history.renamed:
        return
    head = base.head
    staying = {
        head.schemas[one]
        for name, summary in head.partitions.items()
        if name not in proposal.manifests
        for one in summary.schemas
    }
    texts = staying | {text for manifest in proposal.manifests.values() if manifest for text in manifest.schemas}
    each = [set(schemas.load(text).names) for text in texts]
    for old, new in history.renamed.items():
        unaltered = [names for names in each if old in names and (old not in history.given or new not in names)]
        if unaltered and any(new in names and names not in unaltered for names in each):
            raise SpecError(
                f"{base.location}: some partitions would have column {quoted(old)}, and others the same column as "
                f"{quoted(new)}, to which `alter` has renamed it. Nothing was changed there.",
                "To undo the `alter`, restore all the partitions. To mend only some, rename the column back, mend "
                "those, and rename it again. A copy that is behind needs a `sync` of all its partitions.",
            )


def _check_whole_copy(base: Snapshot, proposal: Proposal, source: Snapshot) -> None:
    log = Log(source)

    def is_behind(partition: str) -> bool:
        ours, theirs = base.head.state_of(partition), source.head.state_of(partition)
        is_altered = theirs.lineage.alteration and not ours.lineage.is_altered_like(theirs.lineage)
        return bool(is_altered) and ours.manifest != theirs.manifest and descends_from(log, partition, ours)

    behind = list(filter(is_behind, base.head.partitions))
    left = [name for name in behind if name not in proposal.manifests]
    if left and len(left) < len(behind):
        sync = shlex.join(["shardmill", "sync", str(source.location), str(base.location)])
        raise SpecError(
            f"{base.location} would get only a part of an `alter` of {source.location}, without partition "
            f"{list_some(left)}. Nothing was changed there.",
            f"`{sync}` copies all of it. If that takes more than one commit, `sync` to a new place.",
        )
