"""Rows are destroyed only on request. These requirements see what a commit would remove, at every destination."""

import shlex
from collections.abc import Collection, Iterator
from dataclasses import dataclass

from shardmill.arrow.schemas import load, quoted
from shardmill.compat.earlier_writers import earlier_origin
from shardmill.errors import RemovalError
from shardmill.metadata.head import PartitionState, Summary
from shardmill.metadata.manifest import Manifest, Origin
from shardmill.repo.lineage import descends_from
from shardmill.repo.log import Log
from shardmill.repo.proposal import Proposal, Requirement
from shardmill.repo.snapshot import Snapshot
from shardmill.runtime.units import counted, list_some

_REPLACE = 'run it again with --replace ("Replace" in Airflow)'


@dataclass(frozen=True)
class ReplacesOnlyOwnRows(Requirement):
    """New rows may take the place only of what the same spec has made, and not where that looks like an accident."""

    origin: Origin

    def check(self, base: Snapshot, proposal: Proposal) -> None:
        for partition, after in _at_stake(base, proposal):
            if lost := _lost_splits(base.head.state_of(partition), after):
                check_writer(base, partition, lost, self.origin)
                _check_keeps_added_columns(base, partition, proposal.manifests[partition])
                _check_rerun(base, partition, after, self.origin)


@dataclass(frozen=True)
class CopyLosesNoRows(Requirement):
    """A copy neither removes rows nor undoes a drop."""

    expendable: Collection[str] = ()  # the partitions for which it may

    def check(self, base: Snapshot, proposal: Proposal) -> None:
        for partition, after in _at_stake(base, proposal):
            before = base.head.state_of(partition)
            has_fewer_rows = after and after.totals.rows < before.rows  # the same content, with some rows deleted
            loses = _lost_splits(before, after) or has_fewer_rows or (after and not before.summary)
            if loses and partition not in self.expendable:
                raise self.refusal(base, str(proposal.source and proposal.source.location), partition)

    def refusal(self, base: Snapshot, source: str, partition: str) -> RemovalError:
        is_dropped = partition not in base.head.partitions
        finding = "was dropped there" if is_dropped else f"has other rows than {source}, and is not known to be older"
        command = shlex.join(["shardmill", "sync", source, str(base.location), "--partition", partition])
        return RemovalError(
            f"{base.location}: partition {partition} {finding}.",
            f"To overwrite it, run `{command}`. To leave it as it is, name the other partitions with --partition.",
        )


class ReplacesOnlyPulledRows(CopyLosesNoRows):
    """Its expendable partitions are those that an earlier pull wrote."""

    def refusal(self, base: Snapshot, source: str, partition: str) -> RemovalError:
        drop = shlex.join(["shardmill", "drop", str(base.location), "--partition", partition])
        return RemovalError(
            f"{base.location}: partition {partition} has rows that `pull` did not write.",
            f"Pull into another folder, or first run `{drop}`.",
        )


def _at_stake(base: Snapshot, proposal: Proposal) -> Iterator[tuple[str, Summary | None]]:
    """Yield the partitions that have something of their own, each as it would be. One that is merely behind follows."""
    source = proposal.source and Log(proposal.source)
    for partition in proposal.manifests:
        before = base.head.state_of(partition)
        if not before.is_blank and not (source and descends_from(source, partition, before)):
            yield partition, proposal.state_of(partition).summary


def _lost_splits(before: PartitionState, after: Summary | None) -> list[str]:
    return [split for split, content in before.contents.items() if not after or after.contents.get(split) != content]


def check_writer(base: Snapshot, partition: str, splits: Collection[str], origin: Origin) -> None:
    """Only the spec that made these splits may replace them unasked. That is known before any rows are made."""
    state = base.head.state_of(partition)
    where = f"{base.location}: partition {partition}"
    if splits and origin.spec is None:
        raise RemovalError(
            f"{where} already holds other rows in split {list_some(list(splits))}.",
            "Pass --replace (replace=True) to replace them, or choose another partition.",
        )
    for split in splits:
        recorded = base.head.partitions[partition].splits[split].origin
        writer = recorded or earlier_origin(partition, state, Log(base).steps(skip_damage=True))
        if writer and writer.spec != origin.spec:
            who = f"another spec, {writer.spec}" if writer.spec else "a push"
            raise RemovalError(
                f"{where} holds the rows of {who}. Nothing was published.",
                f"Give {origin.spec} a destination or a partition of its own or, if those rows should go, {_REPLACE}.",
            )


def _check_keeps_added_columns(base: Snapshot, partition: str, manifest: Manifest | None) -> None:
    """Such a column may have cost days, and the spec cannot make it again."""
    state = base.head.state_of(partition)
    had = {name for one in base.head.partitions[partition].schemas for name in load(base.head.schemas[one]).names}
    has = {name for schema in (manifest.schemas if manifest else ()) for name in load(schema).names}
    for name in sorted(had.intersection(state.lineage.columns.added) - has if has else ()):
        raise RemovalError(
            f"{base.location}: partition {partition} has column {quoted(name)} from `alter --add`, which this run's "
            "rows lack. Nothing was published.",
            f"If its values may go, {_REPLACE}, and then the `alter`, which fills them in. Its chunks are kept.",
        )
    for name in sorted(state.lineage.columns.replaced & had & has if state.lineage.alteration else ()):
        raise RemovalError(
            f"{base.location}: `alter` has replaced column {quoted(name)} in partition {partition}, and this run may "
            "have its old values. Nothing was published.",
            f"If it has the new ones, {_REPLACE}. Its chunks are kept.",
        )


def _check_rerun(base: Snapshot, partition: str, after: Summary | None, origin: Origin) -> None:
    """A spec may correct its own partition, unless the new rows look like an accident or could change sides."""
    before = base.head.partitions[partition]
    old_rows, new_rows = before.totals.rows, after.totals.rows if after else 0
    condition = "If the input is complete"
    if 2 * new_rows < old_rows:
        finding = f"has {counted(old_rows, 'row')}, and this run made {new_rows:,}"
    elif gone := sorted(before.splits.keys() - (after.splits.keys() if after else set())):
        finding = f"has rows in split {list_some(gone)}, and this run made none"
    elif origin.split_rule.is_by_position:
        finding = "is split by position, and this run made other rows, so some may move from one split to another"
        condition = "Set `split_by` to a column that identifies a row, and each stays on its side. To go on as it is"
    else:
        return
    raise RemovalError(
        f"{base.location}: partition {partition} {finding}. Nothing was published.",
        f"{condition}, {_REPLACE}; the finished chunks are kept.",
    )
