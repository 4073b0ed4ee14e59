"""A rerun never loses the rows of an input that is gone. An incremental one keeps such a chunk as it is published."""

from collections.abc import Callable, Sequence

from shardmill.errors import RemovalError
from shardmill.metadata.ledger import LedgerRow, Mark, rows_in, unpack_keys
from shardmill.metadata.manifest import Receipt
from shardmill.pipeline.plan import Plan
from shardmill.runtime.units import counted
from shardmill.sources.source import Finished


def keep_chunks_of_absent(plan: Plan, published: Sequence[Receipt], is_usable: Callable[[Receipt], bool]) -> Plan:
    """Return the plan with such chunks pinned, and without their inputs; or refuse, if one cannot be kept."""
    intake = plan.intake
    if intake.absent is None:
        return plan
    planned = {row.id: row for row in intake.rows}
    members = {receipt.chunk: set(unpack_keys(receipt.made_from.inputs)) for receipt in published}
    known = set().union(*members.values())
    absent = [
        row for row in rows_in(intake.absent.table()) if row.id not in planned or planned[row.id].member not in known
    ]

    # Format 3 did not record an input's chunk. Then either all the chunks that lack an input are kept, or none.
    listed = {member for chunk in plan.source.chunks for member in unpack_keys(plan.source.inputs(chunk))}
    wanted, forfeited = {row.member for row in absent}, set(unpack_keys(intake.forfeited))
    due = [one for one in published if members[one.chunk] & wanted or (0 in wanted and members[one.chunk] - listed)]
    kept = [one for one in due if is_usable(one) and forfeited.isdisjoint(members[one.chunk])]
    if 0 in forfeited or (0 in wanted and len(kept) < len(due)):
        kept = []
    in_kept = set().union(*(members[one.chunk] for one in kept))
    covered = {row.id: row for row in absent if (row.member in in_kept if row.member else kept)}
    _check_none_lost(plan, [row for row in absent if row.id not in covered and row.id not in planned])
    if not kept:
        return plan

    moved = {planned[one].member for one in covered if one in planned}
    rows = planned | {one: row._replace(marks=row.marks & ~Mark.SKIPPED) for one, row in covered.items()}
    chunks = {receipt.chunk: receipt.made_from.inputs for receipt in kept}
    source = plan.source.regroup_around(Finished([], frozenset(chunks), without=frozenset(in_kept | moved)))
    update = {"source": source, "pinned": chunks, "intake": intake.with_rows(rows.values())}
    return plan.model_copy(update=update)


def _check_none_lost(plan: Plan, gone: Sequence[LedgerRow]) -> None:
    if lost := [row for row in gone if not row.marks & Mark.WITHOUT_ROWS]:
        raise RemovalError(
            f"partition {plan.partition} holds the rows of {counted(len(lost), 'input')} that can no longer be found, "
            "and this run could not keep them. Nothing was published.",
            'Put them back or, if those rows should go, run it again with --replace ("Replace" in Airflow). To '
            "leave the partition as it is, `accept` it.",
        )
