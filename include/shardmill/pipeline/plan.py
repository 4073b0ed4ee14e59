"""Planning: freeze the work of one run, so that every worker and every retry does the same."""

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from time import time
from typing import Any
from uuid import uuid4

from shardmill.errors import DamagedError, NotFoundError, SpecError
from shardmill.metadata import paths
from shardmill.metadata.paths import Note
from shardmill.metadata.records import Record
from shardmill.names import short_hash
from shardmill.sources.generators import Chunk, code_digest, load_generator
from shardmill.sources.inputs import Input, chunked, input_patterns, list_inputs, with_splits
from shardmill.spec import DestinationSettings, Settings, SourceSettings, Spec, expand
from shardmill.stores import open_store
from shardmill.stores.base import Staging, Store
from shardmill.stores.commits import claim
from shardmill.stores.snapshots import Snapshot
from shardmill.tables import schemas
from shardmill.threads import each
from shardmill.tokenizing import load_counter

log = logging.getLogger(__name__)

Connect = Callable[[str | None], Mapping[str, Any]]  # from a connection's id to credentials
_DECIDE_SHARDS = {
    "columns",
    "allow_new_columns",
    "splits",
    "shard_size",
    "effort",
    "content_defined_chunking",
    "tokens",
}


def default_credentials(connection: str | None) -> Mapping[str, Any]:
    """Outside Airflow there are no connections, and each client finds its own credentials."""
    if connection:
        log.warning("The connection %r exists only in Airflow; this uses the environment's credentials.", connection)
    return {}


class Pushed(Record):
    """What `push` knows beforehand. It changes only the splits that it was given."""

    replace: bool
    contents: dict[str, str] = {}  # by split; empty for rows that can be read only once
    files: dict[str, dict[str, str]] = {}  # by split, each file's name and the digest of its values


class Plan(Record):
    partition: str
    settings: Settings
    source: SourceSettings | None = None  # None: the rows are in the planner's memory
    chunks: int = 1
    code: str = ""  # a digest of the generator and of its params, with variables expanded
    params: dict[str, Any] = {}  # given for this run; they override the spec's
    inputs: tuple[tuple[Input, ...], ...] = ()
    input_schema: str | None = None  # of all the files together, where they were read beforehand
    pushed: Pushed | None = None
    force: bool = False
    trial: bool = False
    tasks: int = 1
    # Filled in by `begin`:
    attempt: str = ""
    fingerprint: str = ""
    base: dict[str, str] = {}  # the partition's contents by split, as found
    dataset_schema: str | None = None  # of the other partitions
    retired: tuple[str, ...] = ()  # attempts whose receipts are not to be reused

    def ranges(self) -> list[range]:
        return [
            range(self.chunks * task // self.tasks, self.chunks * (task + 1) // self.tasks)
            for task in range(self.tasks)
        ]


class Ticket(Record):
    """All that a worker needs to find a plan: small enough for XCom."""

    destination: DestinationSettings
    run: str
    note: str


@dataclass
class Run:
    """A plan, with this process's means to carry it out."""

    plan: Plan
    connect: Connect = default_credentials
    folder: Path = Path()  # of the spec
    rows: Iterable[Any] = ()  # for a plan without a source
    ticket: Ticket | None = None

    @cached_property
    def stores(self) -> dict[str, Store]:
        return {key: open_destination(entry, self.connect) for key, entry in self.plan.settings.destinations.items()}

    @cached_property
    def stagings(self) -> dict[str, Staging]:
        # On the Hub each task's checkpoint is a commit. This keeps them to 40 an hour however many tasks there are.
        seconds = max(180, 90 * self.plan.tasks)
        name = paths.run(self.plan.partition, self.plan.fingerprint)
        return {key: store.staging(name, seconds) for key, store in self.stores.items()}

    @property
    def first(self) -> Staging:
        """At the destination that decides; the others follow it."""
        return next(iter(self.stagings.values()))

    @cached_property
    def credentials(self) -> Mapping[str, Any]:
        """For the input files."""
        return self.connect(self.plan.source.connection if self.plan.source else None)

    @property
    def params(self) -> dict[str, Any]:
        assert self.plan.source
        return {**expand(self.plan.source.params, "source.params"), **self.plan.params}

    @property
    def code(self) -> str:
        assert self.plan.source and self.plan.source.python
        return short_hash(code_digest(self.plan.source.python, self.folder), self.params)

    @cached_property
    def generator(self) -> Callable[[Chunk], Any]:
        assert self.plan.source and self.plan.source.python
        if self.code != self.plan.code:
            raise SpecError(
                f"{self.plan.source.python}, or a variable in its params, is not here what it was when the run was "
                "planned. Make the workers alike, and start a new run."
            )
        return load_generator(self.plan.source.python, self.folder)


def open_destination(destination: DestinationSettings, connect: Connect) -> Store:
    return open_store(destination.url, connect(destination.connection), destination.private)


def draft_plan(
    spec: Spec,
    folder: Path,
    partition: str,
    connect: Connect = default_credentials,
    *,
    params: Mapping[str, Any] | None = None,
    force: bool = False,
    limit: int | None = None,
    tasks: int = 1,
) -> Run:
    """The work that a spec describes for one partition. `limit` makes it a trial of that many chunks."""
    settings = Settings.model_validate({key: getattr(spec, key) for key in Settings.model_fields})
    run = Run(
        Plan(partition=partition, settings=settings, source=spec.source, params=dict(params or {})), connect, folder
    )
    work: dict[str, Any]
    if spec.source.python:
        work = {"chunks": spec.source.chunks, "code": run.code}
        load_generator(spec.source.python, folder)
    else:
        kind, files = list_inputs(input_patterns(spec.source.files, partition), spec.source.format, run.credentials)
        inputs = chunked(
            with_splits(files, list(spec.splits) if "splits" in spec.model_fields_set else None), spec.shard_size
        )
        work = {"chunks": len(inputs), "inputs": inputs, "source": spec.source.model_copy(update={"format": kind})}
    work["chunks"] = min(work["chunks"], limit or work["chunks"])
    run.plan = run.plan.model_copy(
        update={**work, "force": force, "trial": bool(limit), "tasks": min(tasks, work["chunks"])}
    )
    return run


def claim_all(run: Run) -> list[Snapshot]:
    """Check every destination before hours of work, and return their snapshots."""
    return each(claim, run.stores.values())


def begin(run: Run, snapshots: Sequence[Snapshot], owner: str | None = None) -> None:
    """Record the run at its destinations. `owner` names a run whose other processes will read the plan back."""
    plan = run.plan
    if plan.settings.tokens:
        load_counter(plan.settings.tokens.tokenizer)
    attempt = f"{'shared-' + short_hash(owner)[:10] if owner else 'local'}-{uuid4().hex[:12]}"
    unrepeatable = plan.trial or (plan.source is None and not (plan.pushed and plan.pushed.contents))
    fingerprint = short_hash(
        plan.model_dump(include={"partition", "chunks", "code", "inputs", "input_schema"}),
        plan.settings.model_dump(include=_DECIDE_SHARDS),
        plan.source and plan.source.model_dump(exclude={"wait", "connection"}),
        plan.pushed and plan.pushed.contents,
        unrepeatable and attempt,
    )
    summary, *followers = (snapshot.head.partitions.get(plan.partition) for snapshot in snapshots)
    others = snapshots[0].head.changed({plan.partition: None})
    found = {
        "attempt": attempt,
        "fingerprint": fingerprint,
        "base": summary.contents if summary else {},
        "dataset_schema": schemas.dump(others.arrow_schema) if others.schemas else None,
    }
    run.plan = plan.model_copy(update=found)
    notes, now = run.first.notes(), int(time())
    retired = {note.attempt for note in notes if note.kind == "retired"}
    discarded = {note.attempt for note in notes} - retired
    if not plan.force:
        # Work from before the partition last changed has been published or overtaken, even if its run died before it
        # could say so. It still serves to bring a lagging destination level.
        level = all(follower == summary for follower in followers)
        plans = [note for note in notes if level and note.kind == "plan" and note.attempt in discarded]
        discarded = {note.attempt for note in plans if _base_of(run.first, note) != run.plan.base}
    run.plan = run.plan.model_copy(update={"retired": tuple(sorted(retired | discarded))})

    for earlier in discarded:
        run.first.write(Note(earlier, "retired", now), b"{}")
    note = Note(attempt, "plan", now)
    for staging in run.stagings.values():  # elsewhere the note only tells `gc` that the run is alive
        staging.write(note, run.plan.dump() if staging is run.first else b"{}")
    if owner:
        run.first.flush()
        run.ticket = Ticket(
            destination=next(iter(plan.settings.destinations.values())), run=run.first.run, note=str(note)
        )
    log.info("Planned %d chunks of partition %s.", plan.chunks, plan.partition)


def _base_of(staging: Staging, note: Note) -> dict[str, str] | None:
    with suppress(NotFoundError, DamagedError):
        return Plan.parse(staging.read(note), str(note)).base
    return None


def resume(ticket: Ticket, folder: Path, connect: Connect) -> Run:
    staging, note = open_destination(ticket.destination, connect).staging(ticket.run), Note.parse(ticket.note)
    assert note
    try:
        data = staging.read(note)
    except NotFoundError:
        raise NotFoundError(
            f"{staging.store.location} no longer holds this run's plan: the run has finished, or `gc` removed it. "
            "Start a new run, or clear this one from `plan`."
        ) from None
    return Run(Plan.parse(data, f"{staging.store.location}/{staging.folder}/{note}"), connect, folder, ticket=ticket)
