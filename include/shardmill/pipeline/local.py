"""The three steps one after another, on this machine."""

from collections.abc import Mapping
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any

from shardmill.errors import ShardmillError, SpecError
from shardmill.inputs.waiting import missing_marker
from shardmill.locations import Connect, PathOrUrl
from shardmill.pipeline.failures import remember_failure
from shardmill.pipeline.planning import plan_run
from shardmill.pipeline.publish import Outcome, publish
from shardmill.pipeline.run import Run
from shardmill.pipeline.spec_plan import spec_plan
from shardmill.pipeline.verify_run import verify
from shardmill.pipeline.work import work
from shardmill.provenance.pushed_inputs import PushedInputs
from shardmill.runtime.progress import Listener, log_progress
from shardmill.sources.source import Worker
from shardmill.spec import Spec, load_spec
from shardmill.storage.connections import credentials_for_writing, default_credentials

_MAX_PROCESSES = 256


def run(
    spec: PathOrUrl,
    partition: str | None = None,
    params: Mapping[str, Any] | None = None,
    force: bool = False,
    *,
    replace: bool = False,
    keep_finished: bool = False,
    only_own_inputs: bool = False,
    limit: int | None = None,
    processes: int = 1,
    own_credentials: bool = False,
    progress: Listener = log_progress,
) -> Outcome:
    """Generate, encode, upload, verify and publish one partition of a spec, without Airflow.

    Args:
        spec: The path of the spec's YAML file.
        partition: The partition to publish or replace. By default it is today's.
        params: Values for the generator, which override those in the spec.
        force: Make every chunk again, and store the rows anew even if they are the same.
        replace: Let the run replace rows even where that looks like an accident, as when it has under half as many.
        keep_finished: Reuse finished chunks although the code has changed, since that does not affect their rows.
        only_own_inputs: If the partition has been published, take no new file from a drop folder.
        limit: Make it a trial of this many chunks, which publishes nothing.
        processes: Make the chunks in so many new processes, each with its own `chunk.worker`; 1 uses this one.
        own_credentials: Write with the environment's credentials, although a destination names a `connection`.
        progress: Called with each step, from any thread. By default the steps are logged.
    """
    check_processes(processes)
    asked = {"params": params, "force": force, "replace": replace, "keep_finished": keep_finished, "limit": limit}
    connect = connect_for(own_credentials)
    planned = plan_file(Path(spec), partition, connect, progress, None, only_own_inputs=only_own_inputs, **asked)
    return complete(planned, processes)


def plan_file(
    file: Path, partition: str | None, connect: Connect, progress: Listener, owner: str | None, **asked: Any
) -> Run:
    """Plan one partition of a spec. `asked` has the options of `spec_plan`."""
    if (limit := asked.get("limit")) is not None and limit < 1:
        raise SpecError(f"`limit` is a number of chunks, at least 1, found {limit!r}.")
    spec, worker = load_spec(file), Worker(file.resolve().parent)
    partition = spec.partition(partition, datetime.now(UTC))
    draft = partial(spec_plan, spec, partition, worker, connect=connect, spec_file=str(file.absolute()), **asked)
    try:
        if limit is None:
            _check_marker(spec, partition, worker)
        return plan_run(draft, worker, connect, progress, owner)
    except ShardmillError as error:
        if limit is None:
            remember_failure(spec.primary.location, partition, error)
        raise


def complete(run: Run, processes: int = 1, pushed: PushedInputs | None = None) -> Outcome:
    """Take the second step and the third."""
    with run.noting_failure():
        receipts = work(run, run.plan.chunks, processes)
        outcome = publish(run, verify(run, receipts), pushed=pushed)
    run.retire()
    return outcome


def check_processes(processes: int) -> None:
    if not 1 <= processes <= _MAX_PROCESSES:
        raise SpecError(f"`processes` is a number from 1 to {_MAX_PROCESSES}, found {processes!r}.")


def connect_for(own_credentials: bool) -> Connect:
    return default_credentials if own_credentials else credentials_for_writing


def _check_marker(spec: Spec, partition: str, worker: Worker) -> None:
    if marker := missing_marker(spec.source, partition, worker.connect(spec.source.connection)):
        raise SpecError(
            f"{marker} is not there, so the input of partition {partition} may be incomplete. Nothing was published.",
            "Run again once it is there, or remove `source.wait.marker`.",
        )
