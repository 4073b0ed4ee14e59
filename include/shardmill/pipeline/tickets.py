"""The three steps as commands, for any scheduler. Between them passes only a ticket, in a file."""

import shlex
from pathlib import Path
from tempfile import NamedTemporaryFile

from shardmill.errors import DamagedError, ShardmillError, SpecError, disk_errors
from shardmill.locations import Connect
from shardmill.pipeline.publish import Outcome, publish
from shardmill.pipeline.run import Run, Ticket, resume
from shardmill.pipeline.verify_run import verify
from shardmill.pipeline.work import work
from shardmill.runtime.progress import Listener
from shardmill.runtime.scratch import scratch
from shardmill.runtime.units import counted, list_some
from shardmill.sources.source import Worker


def check_ticket_can_go(file: Path) -> None:
    """Refuse before a plan is stored that nobody could take up, or a file is lost that is no ticket."""
    with disk_errors(file.parent), NamedTemporaryFile(dir=file.parent):
        if file.exists() and (not file.is_file() or file.stat().st_size):
            _read(file)


def save_ticket(run: Run, file: Path) -> int:
    """Write the ticket for its owner alone, since its key opens the plan. Return how many chunks are to be made."""
    if run.plan.source.kind == "memory":  # an empty night
        work(run, run.plan.chunks)
    with disk_errors(file):
        with NamedTemporaryFile(dir=file.parent, delete=False) as partial:  # which has the mode 600
            partial.write(run.ticket.dump() if run.ticket else b"")
        Path(partial.name).replace(file)
    return len(run.plan.chunks) - len(run.journal().sound_receipts(run.plan, run.plan.chunks))


def take_up(file: Path, spec: Path | None, connect: Connect, progress: Listener) -> Run:
    """`spec` is where the spec lies on this machine, if that is elsewhere than on the planner's."""
    ticket = _read(file)
    spec = spec or Path(ticket.spec_file or "")
    if not spec.is_file():
        raise SpecError(f"{spec} is not on this machine.", "Copy the project here, and name its spec with --spec.")
    return resume(ticket.model_copy(update={"spec_file": str(spec)}), Worker(spec.resolve().parent), connect, progress)


def publish_if_whole(run: Run, file: Path) -> Outcome:
    """Take the third step. A missing chunk is no failure of the run, since its task may be under way."""
    chunks = run.plan.chunks
    receipts = run.journal().sound_receipts(run.plan, chunks)
    if missing := [str(chunk) for chunk in chunks if chunk not in receipts]:
        raise ShardmillError(
            f"partition {run.plan.partition} lacks {len(missing):,} of its {counted(len(chunks), 'chunk')}: "
            f"{list_some(missing, 20)}. Nothing was published.",
            f"Once no task is running, `{shlex.join(['shardmill', 'work', str(file)])}` makes just those. To share "
            "them among N machines, add --task I/N on each.",
        )
    with run.noting_failure():
        with scratch() as folder:  # a task may have died between the primary's checkpoint and a replica's
            run.copy_to_replicas(receipts.values(), run.stagings, folder)
        outcome = publish(run, verify(run, receipts))
    run.retire()
    return outcome


def _read(file: Path) -> Ticket:
    with disk_errors(file):
        content = file.read_bytes()
    try:
        return Ticket.parse(content, str(file))
    except DamagedError:
        raise SpecError(f"{file} is no ticket. `shardmill plan SPEC -o ticket.json` writes one.") from None
