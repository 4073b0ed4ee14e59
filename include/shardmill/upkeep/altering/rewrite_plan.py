"""Which shards of a snapshot an alteration rewrites, and into what. Whatever cannot be done is refused here."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace

import pyarrow as pa

from shardmill.arrow import schemas
from shardmill.errors import SpecError
from shardmill.metadata import paths
from shardmill.metadata.column_history import ColumnHistory
from shardmill.metadata.deletions import Deletion, whole_column
from shardmill.metadata.manifest import Manifest
from shardmill.parquet.writing.cutting import GROUP_BYTES
from shardmill.repo.rewriting.rewriter import Job
from shardmill.repo.snapshot import Snapshot
from shardmill.runtime.units import human_size
from shardmill.storage.interface import BranchingStorage
from shardmill.upkeep.altering.alteration import Alteration
from shardmill.upkeep.altering.column_edit import EditPlan
from shardmill.upkeep.altering.workers import AlterTask, Sample

MOST_SHARDS_ON_THE_HUB = 1000  # which one commit must carry
_MOST_ROWS_A_CALL = 8192
_LARGEST_SHARD = 50 * 10**9


@dataclass(frozen=True)
class RewritePlan:
    base: Snapshot
    manifests: Sequence[Manifest]  # all of them
    task: AlterTask  # with a job for each shard that changes
    sample: Sample

    @property
    def schema_after(self) -> pa.Schema:
        return self.task.alteration.schema_after(self.base.head.arrow_schema, self.sample.made)

    def makes_column_of(self, rule: Deletion) -> bool:
        """Whether the new shards must be searched for rows that the rule keeps out."""
        before, after = rule.name_in(self.base.head.arrow_schema), rule.name_in(self.schema_after)
        return bool(after and (not before or whole_column(after, self.schema_after) in self.task.alteration.added))

    def bytes_to_read(self, job: Job) -> int:
        alteration = self.task.alteration
        return _size_without(job, set(alteration.drop) - set(alteration.using if self.task.add else ()))

    def bytes_to_write(self, job: Job) -> int:
        gone = [name for name in job.part.columns if not self.task.alteration.keeps_values_as(name)]
        return _size_without(job, gone) + round(job.shard.rows * self.sample.stored_bytes)


def plan_rewrite(
    asked: AlterTask,
    name: str,
    snapshots: Sequence[Snapshot],
    manifests: Sequence[Manifest],
    take_sample: Callable[[AlterTask], Sample],
) -> RewritePlan:
    """`name` is the alteration's, and `snapshots` are those of all destinations, the primary's first."""
    base, head = snapshots[0], snapshots[0].head
    columns, alteration, add = head.arrow_schema.names, asked.alteration, asked.add
    lineages = {partition: head.state_of(partition).lineage for partition in head.partitions}
    done_in = {one for one, lineage in lineages.items() if lineage.alteration == name and head.state_of(one).rows}
    history = ColumnHistory.union(lineage.columns for lineage in lineages.values())
    own = [column for column in history.added if name in history.made_by.get(column, ()) and column in columns]
    if is_repeat := bool(done_in or own):  # so this finishes it, or fills in the nights since
        alteration = alteration.repeated(head, own)
        if _jobs(manifests, lambda _, schema: not set(own) <= set(schema.names)):
            alteration.check_can_fill_in(head, own)
        else:
            add = None
    else:
        alteration.check_names(head)
    alteration.check_keeps_rules(head)
    alteration = alteration.having(using=alteration.using or tuple(columns))
    if add and not head.column_history.added:  # then every shard lacks whatever the function returns
        _check_commit_size(_jobs(manifests, lambda *_: True), snapshots)

    edit_plan = EditPlan(dataset=schemas.dump(head.arrow_schema))
    task = replace(asked, alteration=alteration, add=add, edit_plan=edit_plan, revision=base.storage.revision)
    sample = (
        take_sample(replace(task, jobs=_job_to_sample(alteration, manifests)))
        if add or alteration.columns
        else Sample()
    )
    alteration = alteration.having(added=sample.added)
    if is_repeat:
        alteration = alteration.having(
            columns={key: one for key, one in alteration.columns.items() if key in sample.made.names}
        )
    alteration.check_result(head, sample.made)

    jobs = _jobs(manifests, lambda partition, schema: alteration.changes(schema, with_casts=partition not in done_in))
    rows_a_call = min(GROUP_BYTES / max(sample.raw_bytes, 1), _MOST_ROWS_A_CALL if add else GROUP_BYTES)
    edit_plan = EditPlan(
        dataset=edit_plan.dataset, made=schemas.dump(sample.made), rows_a_call=max(1, int(rows_a_call))
    )
    plan = RewritePlan(base, manifests, replace(task, alteration=alteration, edit_plan=edit_plan, jobs=jobs), sample)
    _check_commit_size(jobs, snapshots)
    _check_shard_sizes(plan, snapshots)
    return plan


def _jobs(manifests: Sequence[Manifest], changes: Callable[[str, pa.Schema], bool]) -> list[Job]:
    """A split of a partition is rewritten as a whole, since its manifest does not say which shard has which schema."""
    due = [
        (shard, part)
        for manifest in manifests
        for part in manifest.splits.values()
        if any(changes(manifest.partition, schemas.load(schema)) for schema in part.schemas)
        for shard in part.shards
    ]
    return [Job(number, shard, part) for number, (shard, part) in enumerate(due)]


def _job_to_sample(alteration: Alteration, manifests: Sequence[Manifest]) -> list[Job]:
    """It is from the last of the splits that have the most of the columns that are read."""
    read = {*alteration.using, *alteration.columns}
    parts = [part for manifest in reversed(manifests) for part in manifest.splits.values()]
    if not parts:
        raise SpecError("the dataset has no rows to alter.")
    part = max(parts, key=lambda part: len(read & part.columns.keys()))
    return [Job(0, part.shards[0], part)]


def _size_without(job: Job, columns: Collection[str]) -> int:
    """Estimate it by the columns' share of the shard's split."""
    sizes = {name: stats.stored for name, stats in job.part.columns.items()}
    share = sum(sizes.get(name, 0) for name in columns) / max(1, sum(sizes.values()))
    return round(job.shard.size * (1 - share))


def _check_commit_size(jobs: Sequence[Job], snapshots: Sequence[Snapshot]) -> None:
    for snapshot in (snapshot for snapshot in snapshots if isinstance(snapshot.storage, BranchingStorage)):
        shards = sum(paths.partition_of_shard(job.shard.path) in snapshot.head.partitions for job in jobs)
        if shards > MOST_SHARDS_ON_THE_HUB:
            raise SpecError(
                f"{snapshot.location}: one commit would have to carry {shards:,} shards, and the limit there is "
                f"{MOST_SHARDS_ON_THE_HUB:,}. Nothing was altered.",
                "Alter each other destination by its location, `sync` it to a new repo, and name that in the spec. If "
                "there is no other, first `sync` this one to a bucket or a folder.",
            )


def _check_shard_sizes(plan: RewritePlan, snapshots: Sequence[Snapshot]) -> None:
    """A shard keeps its rows, so that it keeps its place among the others."""
    for snapshot in snapshots:
        limit = snapshot.location.scheme.largest_shard or _LARGEST_SHARD
        for job in (job for job in plan.task.jobs if plan.bytes_to_write(job) > max(limit, job.shard.size)):
            raise SpecError(
                f"{job.shard.path} would grow to {human_size(plan.bytes_to_write(job))}, and {snapshot.location} takes "
                f"shards of up to {human_size(limit)}. Nothing was altered.",
                "Make a new dataset with these columns, by a spec with `source.dataset`.",
            )
