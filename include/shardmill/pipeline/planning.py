"""The first step: checking the destinations, finding what is finished already, and storing the plan."""

import logging
import random
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

from cryptography.fernet import Fernet

from shardmill.arrow import schemas
from shardmill.errors import SpecError, TransientError
from shardmill.locations import Connect
from shardmill.metadata.ledger import unpack_keys
from shardmill.metadata.paths import Note
from shardmill.metadata.token_counts import load_counter
from shardmill.pipeline.checks import check_shard_limit, commit_size_warning, spelling_warnings
from shardmill.pipeline.journal import Journal, Outline, inputs_of_live_plans, new_attempt, retire_attempts
from shardmill.pipeline.last_publish import LastPublish, recall_publish, remember_publish
from shardmill.pipeline.plan import Plan
from shardmill.pipeline.reuse import with_reuse
from shardmill.pipeline.run import Run, Ticket, open_destinations
from shardmill.repo.destination import Destination
from shardmill.repo.guards import check_plan
from shardmill.repo.ledgers import Ledgers
from shardmill.repo.snapshot import Snapshot
from shardmill.runtime.progress import Listener, Progress, log_progress
from shardmill.runtime.threads import parallel_map
from shardmill.runtime.timings import Timings
from shardmill.runtime.units import counted
from shardmill.sources.seeds import default_seed, seed_basis
from shardmill.sources.source import Worker

log = logging.getLogger(__name__)

_PLANS = 12


class _InputsTakenError(TransientError):
    """Another run has chosen some of the same inputs."""


def plan_run(
    draft: Callable[[], Plan],
    worker: Worker,
    connect: Connect | None = None,
    progress: Listener = log_progress,
    owner: str | None = None,
    last_publish: LastPublish | None = None,
) -> Run:
    """Plan the run of a spec. With an `owner`, which names their Airflow run or ticket, other processes can take it up.

    Of runs that have chosen the same inputs at the same moment, each that sees another steps back and drafts anew.
    """
    timings = Timings()

    def plan_once() -> Run:
        plan = draft()
        run = Run(plan, open_destinations(plan.settings, connect or worker.connect), worker, progress, timings=timings)
        known = last_publish or recall_publish(run.primary.location)
        snapshots = claim(run.destinations)
        _check_has_not_vanished(plan, next(iter(snapshots.values())), known)
        return begin(run, snapshots, owner)

    with timings.waiting_for("plan"):
        for attempt in range(1, _PLANS):
            with suppress(_InputsTakenError):
                return plan_once()
            time.sleep(random.uniform(0, min(30, 0.1 * 2**attempt)))
        return plan_once()


def _check_has_not_vanished(plan: Plan, primary: Snapshot, last_publish: LastPublish) -> None:
    if plan.is_trial or not (loss := last_publish.loss_at(primary)):
        return
    if not plan.replace:
        raise SpecError(
            f"{loss} Nothing was published.",
            "See whether the address is right and the disk mounted, or `sync` the dataset back from a copy. To start "
            "it anew, run with --replace, which is Replace in Airflow's form.",
        )
    remember_publish(primary.location, LastPublish())


def claim(destinations: Mapping[str, Destination]) -> dict[str, Snapshot]:
    """Check every destination before hours of work, and return what each holds."""
    return dict(zip(destinations, parallel_map(Destination.claim, destinations.values()), strict=True))


def begin(draft: Run, snapshots: Mapping[str, Snapshot], owner: str | None = None) -> Run:
    """Complete a drafted plan with what its destinations hold, and store it at the primary."""
    _check_destinations(draft, snapshots)
    plan = _with_dataset(draft.plan, list(snapshots.values()), new_attempt(owner))
    journal = Journal(draft.primary.staging(plan.run))
    plan, vouched = with_reuse(plan, draft.primary, list(snapshots.values()), journal, draft.worker)
    check_shard_limit(plan)

    run = replace(draft, plan=plan, is_just_planned=True)
    primary, *replicas = run.stagings.values()
    retire_attempts(primary, set(plan.retired) - journal.retired_attempts)
    note, key = Note(plan.attempt, "plan", int(time.time())), Fernet.generate_key().decode() if owner else ""
    primary.write_note(note, Outline.of(plan, key).dump())
    if plan.intake.holds:
        _check_inputs_are_free(run)
    for warning in filter(None, [*plan.warnings, commit_size_warning(plan, [])]):
        log.warning("%s", warning)
    if vouched:  # so that the user's word still holds after a crash
        primary.write_receipts(plan.attempt, vouched)
    for staging in replicas:
        staging.write_note(note)  # only tells `gc` that the run is alive
    if owner:
        primary.flush()
    total = len(plan.chunks)
    run.progress(Progress(f"Planned {counted(total, 'chunk')} of partition {plan.partition}.", 0, total))
    run.ticket = Ticket(
        destination=plan.settings.primary, run=plan.run, note=str(note), key=key, spec_file=plan.spec_file
    )
    return run


def _check_destinations(run: Run, snapshots: Mapping[str, Snapshot]) -> None:
    plan, (primary, *_) = run.plan, snapshots.values()
    if plan.settings.tokens:
        load_counter(plan.settings.tokens.tokenizer)  # fails now if it cannot be had
    for key, destination in run.destinations.items():
        destination.check_card(snapshots[key], plan.about, plan.contents or plan.settings.splits)
    for snapshot in () if plan.is_trial else snapshots.values():
        check_plan(snapshot, primary, plan.partition, plan.origin, plan.contents, plan.replace, plan.spec_file)


def _with_dataset(plan: Plan, snapshots: Sequence[Snapshot], attempt: str) -> Plan:
    primary, heads = snapshots[0], {str(snapshot.location): snapshot.head for snapshot in snapshots}
    if plan.spec and plan.seed is not None:
        seed = plan.seed or default_seed(list(heads.values()), plan.partition, plan.spec)
        source = plan.source.model_copy(update={"seed": seed}) if plan.source.kind == "generator" else plan.source
        plan = plan.having(seed=seed, source=source, spec_basis=plan.spec_basis | seed_basis(seed))
    others = {location: head.schema_without({plan.partition}) for location, head in heads.items()}
    return plan.having(
        warnings=(*spelling_warnings(plan, primary), *plan.intake.notes),
        attempt=attempt,
        run=plan.run_name(attempt),
        bases={location: head.contents_of(plan.partition) for location, head in heads.items()},
        base_state=primary.head.state_of(plan.partition).id,
        dataset_schemas={location: schemas.dump(schema) for location, schema in others.items() if schema is not None},
        primary_schema=schemas.dump(primary.head.arrow_schema),
        column_history=primary.head.column_history,
        deletions={name: rule for head in heads.values() for name, rule in head.deletions.items()},
    )


def _check_inputs_are_free(run: Run) -> None:
    """Look again, now that others can see this plan. One that has ended meanwhile is found in the head."""
    plan, staging, primary = run.plan, run.primary_staging, run.primary
    staging.flush()
    ids = set(unpack_keys(plan.intake.holds))
    is_free = ids.isdisjoint(inputs_of_live_plans(primary, plan.partition))
    if is_free and (now := primary.current_snapshot()).head.commit != plan.intake.listed_at:
        ledgers = Ledgers()
        ids -= {held.input.id for held in ledgers.find(now, [plan.partition], ids)}
        is_free = not ledgers.find(now, now.head.partitions.keys() - {plan.partition}, ids)
    if not is_free:
        retire_attempts(staging, [plan.attempt])
        staging.flush()
        raise _InputsTakenError(
            f"{primary.location}: other runs keep choosing the inputs of partition {plan.partition}."
        )
