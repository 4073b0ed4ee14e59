"""Running a spec on this machine."""

from collections.abc import Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from shardmill.errors import ShardmillError, SpecError
from shardmill.inputs.waiting import missing_marker
from shardmill.locations import PathOrUrl
from shardmill.pipeline.failures import remember_failure
from shardmill.pipeline.publish import Outcome
from shardmill.pipeline.run import Run, begin, claim, planning_again
from shardmill.pipeline.spec_job import spec_job
from shardmill.pipeline.stages import complete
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
    if limit is not None and limit < 1:
        raise SpecError(f"`limit` is a number of chunks, at least 1, found {limit!r}.")
    if not 1 <= processes <= _MAX_PROCESSES:
        raise SpecError(f"`processes` is a number from 1 to {_MAX_PROCESSES}, found {processes!r}.")
    file = Path(spec)
    loaded = load_spec(file)
    worker = Worker(file.resolve().parent)
    partition = loaded.partition(partition, datetime.now(UTC))
    connect = default_credentials if own_credentials else credentials_for_writing

    def plan() -> Run:
        job = spec_job(
            loaded,
            partition,
            worker,
            connect=connect,
            replace=replace,
            params=params,
            force=force,
            keep_finished=keep_finished,
            only_own_inputs=only_own_inputs,
            limit=limit,
            spec_file=str(file.absolute()),
        )
        return begin(job, claim(job.settings, connect), worker, progress)

    try:
        if limit is None:
            _check_marker(loaded, partition, worker)
        return complete(planning_again(plan), processes)
    except ShardmillError as error:
        if limit is None:
            remember_failure(loaded.primary.location, partition, error)
        raise


def _check_marker(spec: Spec, partition: str, worker: Worker) -> None:
    if marker := missing_marker(spec.source, partition, worker.connect(spec.source.connection)):
        raise SpecError(
            f"{marker} is not there, so the input of partition {partition} may be incomplete. Nothing was published.",
            "Run again once it is there, or remove `source.wait.marker`.",
        )
