"""Altering a dataset: rewrite each shard that the change concerns, and then commit them all at once."""

import logging
import shlex
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from shardmill.arrow import schemas
from shardmill.errors import ExpiredError, NotFoundError, SpecError, TransientError
from shardmill.metadata import paths
from shardmill.metadata.manifest import Receipt
from shardmill.names import short_hash
from shardmill.pipeline.checks import check_same_code
from shardmill.pipeline.journal import Journal
from shardmill.repo.change import Committed
from shardmill.repo.destination import Destination
from shardmill.repo.lineage import Precedence, precedence_of
from shardmill.repo.log import Log
from shardmill.repo.rewriting.manifests import by_old_path
from shardmill.repo.snapshot import Snapshot
from shardmill.repo.staging import Staging
from shardmill.repo.transaction import Transaction
from shardmill.runtime.progress import Progress
from shardmill.runtime.units import counted, list_some
from shardmill.spec import Spec
from shardmill.upkeep.altering.alteration import Alteration
from shardmill.upkeep.altering.altered_manifests import Alter, OvertakenError
from shardmill.upkeep.altering.column_edit import EditPlan
from shardmill.upkeep.altering.next_nights import generator_changes, spec_changes
from shardmill.upkeep.altering.outcome import Altered
from shardmill.upkeep.altering.rewrite_plan import RewritePlan, plan_rewrite
from shardmill.upkeep.altering.workers import Add, AlterTask, Sample, Workers, identity_of
from shardmill.upkeep.gc import remove_if_unneeded

log = logging.getLogger(__name__)

_ROUNDS = 10  # each further one means that a night has been published meanwhile
_CHECKPOINT_SECONDS = 180


@dataclass(frozen=True)
class AlterRequest:
    alteration: Alteration
    add: Add | None
    processes: int
    keep_finished: bool
    dry_run: bool
    spec: Spec | None
    target: str  # names the dataset in advised commands


class Altering:
    def __init__(
        self, transaction: Transaction, open_primary: Callable[[], Destination], request: AlterRequest
    ) -> None:
        """`open_primary` is for other processes."""
        transaction.primary.audited_snapshot()
        self._transaction = replace(transaction, destinations=transaction.used)
        self._request = request
        self._workers = Workers(request.processes, transaction.progress)
        self._task = AlterTask(
            request.alteration, EditPlan(dataset=""), request.add, Path.cwd(), open_primary, None, request.spec
        )
        self._name = short_hash(request.alteration.model_dump(), identity_of(request.add, self._task.folder))
        self._samples: dict[str, Sample] = {}  # by the columns that they were made from
        self._stagings: dict[tuple[str, str], Staging] = {}  # by destination and run
        self._made_here: set[str] = set()  # the shards that this attempt has rewritten

    def run(self) -> Altered:
        """A night that is published meanwhile is rewritten in a further round."""
        for _ in range(_ROUNDS):
            base = self._transaction.primary.snapshot_for_writing()
            try:
                return self._try(base)
            except (NotFoundError, ExpiredError, OvertakenError):
                if self._transaction.primary.current_snapshot().version == base.version:
                    raise
        raise TransientError(
            f"{self._transaction.primary.location} kept changing, so nothing was altered. Run it again once the "
            "backfill has ended; the finished shards are kept."
        )

    def _try(self, base: Snapshot) -> Altered:
        replicas = self._check_replicas(base)
        manifests = self._transaction.finder.manifests(base)
        plan = plan_rewrite(self._task, self._name, [base, *replicas.values()], manifests, self._sample)
        if self._request.dry_run:
            return self._outcome(plan, {}, None)
        for destination in self._transaction.destinations.values():
            destination.check_audience()
        # Only a replica that has every partition gets shards ahead. Any other copies its own ones afterwards.
        whole = [
            key for key, replica in replicas.items() if replica.head.partitions.keys() == base.head.partitions.keys()
        ]
        primary, *_ = self._transaction.destinations
        stagings = {key: self._staging(key, plan) for key in (primary, *whole)}
        journal = Journal(stagings[primary])
        earlier = journal.receipts_of(journal.open_attempts)
        done = self._work(plan, stagings, earlier)

        transaction = replace(self._transaction, stagings=stagings)
        kept_keys = [name for name, rule in base.head.deletions.items() if not plan.makes_column_of(rule)]
        transaction.finder.vouch([shard for receipt in done.values() for shard in receipt.shards], kept_keys)
        with self._workers.timings.waiting_for("publish"):
            committed = transaction.commit(Alter(plan, self._name, done))
            self._tidy_up([receipt for receipt in earlier if receipt not in done.values()])
        return self._outcome(plan, done, committed)

    def _check_replicas(self, base: Snapshot) -> dict[str, Snapshot]:
        _, *keys = self._transaction.destinations
        replicas = {key: self._transaction.destinations[key].snapshot_for_writing() for key in keys}
        log = Log(base)
        for replica in replicas.values():
            own_log = Log(replica)
            if own := [
                name
                for name in replica.head.partitions
                if precedence_of(own_log, log, name) not in (Precedence.SAME, Precedence.BEHIND)
                or name not in base.head.partitions
            ]:
                raise SpecError(
                    f"{replica.location} has rows in partition {list_some(own)} that {base.location} has not. Nothing "
                    "was altered.",
                    "Bring the two level as `verify` advises, or alter each by its own location.",
                )
        return replicas

    def _sample(self, task: AlterTask) -> Sample:
        if task.edit_plan.dataset not in self._samples:
            self._samples[task.edit_plan.dataset] = self._workers.sample(task)
        return self._samples[task.edit_plan.dataset]

    def _staging(self, key: str, plan: RewritePlan) -> Staging:
        """All attempts at one request share it, whatever the code: each receipt says what its own was."""
        add = self._request.add
        run = short_hash(
            self._request.alteration.model_dump(),
            add.rpartition(":")[2] if isinstance(add, str) else "",
            plan.task.edit_plan.made,
        )
        if (key, run) not in self._stagings:
            destination = self._transaction.destinations[key]
            self._stagings[key, run] = destination.staging(paths.run(paths.EVERY_PARTITION, run), _CHECKPOINT_SECONDS)
        return self._stagings[key, run]

    def _work(
        self, plan: RewritePlan, stagings: Mapping[str, Staging], earlier: Sequence[Receipt]
    ) -> dict[str, Receipt]:
        """Return the receipt of each shard that changes, by its path."""
        primary, *_ = stagings.values()
        due, keeps_all = {job.shard.path for job in plan.task.jobs}, self._request.keep_finished
        finished = [receipt for receipt in earlier if receipt.replaces and receipt.replaces.path in due]
        usable = [receipt for receipt in finished if keeps_all or plan.task.is_by_this_code(receipt, plan.sample.code)]
        faults = primary.faults([shard for receipt in usable for shard in receipt.shards])
        done = by_old_path(receipt for receipt in usable if not any(shard.path in faults for shard in receipt.shards))
        if other_code := by_old_path(finished).keys() - by_old_path(usable).keys():
            log.warning(
                "Not reusing %s, since the function may have changed. If that does not affect its values, stop this "
                "now and start it with --keep-finished.",
                counted(len(other_code), "finished shard"),
            )
        missing = [job for job in plan.task.jobs if job.shard.path not in done]
        if missing:
            self._transaction.progress(Progress(f"Rewriting {counted(len(missing), 'shard')}.", 0, len(missing)))
            task = replace(plan.task, jobs=[job._replace(number=number) for number, job in enumerate(missing)])
            names = {f"upload to {staging.storage.location}": staging for staging in stagings.values()}
            self._workers.rewrite(task, names, done)
            self._made_here |= {job.shard.path for job in missing}
        if not keeps_all:
            check_same_code(done.values())
        return done

    def _tidy_up(self, unused: Sequence[Receipt]) -> None:
        """A shard that was not needed after all may hold rows that have been purged since."""
        shards = {shard.path for receipt in unused for shard in receipt.shards}
        for (key, _), staging in reversed(self._stagings.items()):
            destination = self._transaction.destinations[key]
            files = [one for one in (destination.kept_files() if shards else ()) if paths.unheld(one.path) in shards]
            remove_if_unneeded(destination, files, spares_history=True)
            staging.discard()

    def _outcome(self, plan: RewritePlan, done: Mapping[str, Receipt], committed: Committed | None) -> Altered:
        alteration, jobs, spec, head = plan.task.alteration, plan.task.jobs, self._request.spec, plan.base.head
        written = sum(shard.size for receipt in done.values() for shard in receipt.shards)
        changes = committed.primary.transitions if committed else {}
        is_filled_in_later = alteration.added and not (spec and spec.source.python)
        undo = ["shardmill", "restore", self._request.target, "--snapshot", head.snapshot]
        return Altered(
            snapshot=committed and committed.primary.snapshot,
            changed=bool(changes),
            columns={field.name: schemas.describe(field.type) for field in plan.schema_after},
            partitions=len({paths.partition_of_shard(job.shard.path) for job in jobs}),
            shards=len(jobs),
            reused_shards=len(done.keys() - self._made_here),
            bytes_read=sum(map(plan.bytes_to_read, jobs)),
            bytes_written=written if committed else sum(map(plan.bytes_to_write, jobs)),
            left_out=sum(change.before.rows - change.after.rows for change in changes.values()),
            lost_inputs=tuple(name for name in alteration.drop if name in alteration.using and is_filled_in_later),
            generator=tuple(generator_changes(alteration, plan.schema_after, spec)),
            spec=spec_changes(alteration, head, spec),
            has_spec=spec is not None,
            undo=shlex.join(undo) if changes else None,
            timings={stage: round(seconds, 3) for stage, seconds in self._workers.timings.seconds.items()},
        )
