"""The commands that run a spec: all at once, or in its three steps."""

import re
import shlex
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

import shardmill
from shardmill.cli.options import Json, OwnCredentials, pairs
from shardmill.cli.output import outcome_text, show, spinner
from shardmill.errors import ShardmillError, SpecError
from shardmill.runtime.timings import timings_text
from shardmill.runtime.units import counted

if TYPE_CHECKING:
    from shardmill.pipeline.publish import Outcome

SpecArgument = Annotated[Path, Argument(help="The spec's YAML file.")]
TicketArgument = Annotated[Path, Argument(help="The file that `plan` wrote.")]
Partition = Annotated[str | None, Option(help="The partition to publish; by default today's.")]
Params = Annotated[
    list[str] | None, Option(help="NAME=VALUE for one of the spec's params, in the type that it has there.")
]
Replace = Annotated[
    bool, Option("--replace", help="Replace the partition's rows even where that looks like an accident.")
]
Force = Annotated[bool, Option("--force", help="Make every chunk again, finished or not.")]
KeepFinished = Annotated[
    bool, Option("--keep-finished", help="Reuse finished chunks although the generator's code has changed.")
]
Limit = Annotated[int | None, Option(min=1, help="A trial of this many chunks, which publishes nothing.")]
ProcessCount = Annotated[int, Option(min=1, help="Make chunks in this many processes, such as one for each GPU.")]
SpecHere = Annotated[Path | None, Option(help="The spec's file, if it lies elsewhere here than for `plan`.")]


def run(
    spec: SpecArgument,
    partition: Annotated[
        list[str] | None, Option(help="The partition to publish; by default today's. Give it again for more.")
    ] = None,
    param: Params = None,
    replace: Replace = False,
    force: Force = False,
    keep_finished: KeepFinished = False,
    limit: Limit = None,
    processes: ProcessCount = 1,
    missing: Annotated[
        bool, Option("--missing", help="Run each partition that `status` finds missing or outdated, oldest first.")
    ] = False,
    stale: Annotated[
        bool, Option("--stale", help="Run each partition that was made before a change to the code or the spec.")
    ] = False,
    first: Annotated[
        str | None,
        Option(help="Run the published partitions again from this one on, or only those of --missing or --stale."),
    ] = None,
    last: Annotated[str | None, Option(help="And the last.")] = None,
    own_credentials: OwnCredentials = False,
    as_json: Json = False,
) -> None:
    """Run a spec's whole pipeline, without Airflow."""
    is_many = bool(missing or stale or first or last)
    if is_many and partition:
        raise SpecError(f"give either --partition or --{'missing' if missing else 'stale' if stale else 'first'}.")
    params = _params(spec, pairs(param, "--param"))

    def run_one(name: str | None) -> "Outcome":
        with spinner() as progress:
            return shardmill.run(
                spec,
                name,
                params,
                force,
                replace=replace,
                keep_finished=keep_finished,
                only_own_inputs=is_many,
                limit=limit,
                processes=processes,
                own_credentials=own_credentials,
                progress=progress,
            )

    if not is_many and len(partition or ()) <= 1:
        outcome = run_one(partition[0] if partition else None)
        show(outcome, as_json, outcome_text(outcome))
        return
    from shardmill.spec.periods import partitions_between

    left: list[str] = []  # what no run can mend
    if missing or stale:
        with spinner() as progress:
            status = shardmill.Repository(spec, progress=progress).status(patient=False)
        left = [finding.text for finding in status.attention if finding.kind in ("orphaned", "waiting")]
        names = sorted({*(status.missing + status.outdated if missing else ()), *(status.stale if stale else ())})
    else:
        names = list(dict.fromkeys(partition or shardmill.Repository(spec)._log().snapshot.head.partitions))
    kind = "missing" if missing else "stale" if stale else "chosen"
    _run_each(spec, partitions_between(names, first, last), run_one, left, kind, as_json)


def _run_each(
    spec: Path, names: list[str], run_one: Callable[[str], "Outcome"], left: list[str], kind: str, as_json: bool
) -> None:
    """Go on past a failure, and say at the end what is left: what has failed, and what no run can mend."""
    outcomes, failures = [], {}
    for name in names:
        try:
            outcomes.append(run_one(name))
        except ShardmillError as error:
            failures[name] = str(error)
    nothing = "No partition was made." if names or left else f"No partition is {kind}."
    show(
        {"runs": outcomes, "failed": failures},
        as_json,
        "\n".join([*(map(str, outcomes) if outcomes else [nothing]), *left]),
    )
    if failures:
        lines = [f"Partition {name}: {cause}" for name, cause in failures.items()]
        accepting = shlex.join(["shardmill", "accept", str(spec), "--partition", next(iter(failures))])
        summary = f"{len(failures):,} of the {len(names):,} {kind} partitions could not be made."
        raise ShardmillError(
            "\n".join(
                [summary, *lines, f"If one will never come, or should stay as it is, say so as in `{accepting}`."]
            )
        )


def _params(file: Path, typed: dict[str, str]) -> dict[str, Any]:
    from shardmill.spec import load_spec
    from shardmill.spec.params import parse_param

    spec = load_spec(file)
    return {name: parse_param(spec, name, text) for name, text in typed.items()}


def plan(
    spec: SpecArgument,
    output: Annotated[Path, Option("--output", "-o", help="Where to write the ticket for `work` and `publish`.")],
    partition: Partition = None,
    param: Params = None,
    replace: Replace = False,
    force: Force = False,
    keep_finished: KeepFinished = False,
    limit: Limit = None,
    own_credentials: OwnCredentials = False,
    as_json: Json = False,
) -> None:
    """Plan one partition for several machines to share."""
    from shardmill.pipeline.local import connect_for, plan_file
    from shardmill.pipeline.tickets import check_ticket_can_go, save_ticket

    check_ticket_can_go(output)
    params = _params(spec, pairs(param, "--param"))
    asked = {"params": params, "replace": replace, "force": force, "keep_finished": keep_finished, "limit": limit}
    with spinner() as progress:
        run = plan_file(spec, partition, connect_for(own_credentials), progress, str(output.resolve()), **asked)
        to_make = save_ticket(run, output)
    name, chunks = run.plan.partition, len(run.plan.chunks)
    text = f"Planned partition {name}, with {counted(to_make, 'chunk')} to make. Its ticket is {output}."
    show({"partition": name, "chunks": chunks, "to_make": to_make, "ticket": str(output)}, as_json, text)


def work(
    ticket: TicketArgument,
    task: Annotated[str, Option(metavar="I/N", help="Which of N tasks this is, from 0.")] = "0/1",
    processes: ProcessCount = 1,
    spec: SpecHere = None,
    own_credentials: OwnCredentials = False,
    as_json: Json = False,
) -> None:
    """Make and upload one task's share of a planned partition."""
    from shardmill.pipeline import local, tickets
    from shardmill.pipeline.work import work as work_on
    from shardmill.repo.staging import Turn

    numbers = re.fullmatch(r"([0-9]{1,9})/([0-9]{1,9})", task)
    if not numbers or int(numbers[1]) >= int(numbers[2]):
        raise SpecError(f"--task takes I/N, where I counts from 0 to N - 1, as in 0/4 to 3/4. Found {task!r}.")
    turn = Turn(int(numbers[1]), int(numbers[2]))
    local.check_processes(processes)
    with spinner() as progress:
        run = tickets.take_up(ticket, spec, local.connect_for(own_credentials), progress)
        run.turn, chunks = turn, run.plan.share(turn.task, turn.tasks)
        with run.noting_failure():
            work_on(run, chunks, processes)
    name, reused, timings = run.plan.partition, run.reused_chunks, run.timings.seconds
    text = f"Task {task} of partition {name} made {counted(len(chunks) - reused, 'chunk')}, and reused {reused:,}."
    facts = {"partition": name, "chunks": chunks, "reused_chunks": reused, "timings": timings}
    show(facts, as_json, f"{text}\n{timings_text(timings)}")


def publish(
    ticket: TicketArgument, spec: SpecHere = None, own_credentials: OwnCredentials = False, as_json: Json = False
) -> None:
    """Verify and publish a planned partition, once all its chunks are made."""
    from shardmill.pipeline.local import connect_for
    from shardmill.pipeline.tickets import publish_if_whole, take_up

    with spinner() as progress:
        outcome = publish_if_whole(take_up(ticket, spec, connect_for(own_credentials), progress), ticket)
    show(outcome, as_json, outcome_text(outcome))


COMMANDS = (run, plan, work, publish)
