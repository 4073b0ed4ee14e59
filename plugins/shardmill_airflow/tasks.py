"""The tasks of a spec's pipeline, in a DAG of their own or as a group in the user's."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from airflow.sdk import TaskGroup, XComArg, chain

from shardmill.spec import Spec, load_spec
from shardmill.spec.keys import StageName
from shardmill_airflow import operators
from shardmill_airflow.events import emitting
from shardmill_airflow.settings import task_arguments

_UPLOADS = {
    "folder": operators.UploadToFolderOperator,
    "gcs": operators.UploadToGcsOperator,
    "hub": operators.UploadToHubOperator,
}
_RANGE_LABEL = "chunks {{ task.chunks[0] }}-{{ task.chunks[1] }}"


def spec_group(
    file: Path, group_id: str | None, partition: str | XComArg | None, default_args: dict[str, Any]
) -> TaskGroup:
    spec = load_spec(file)
    name = group_id or spec.name.replace(".", "_")  # Airflow joins the ids of groups and tasks with dots
    options: dict[str, Any] = {"default_args": default_args, "add_suffix_on_collision": group_id is None}
    with TaskGroup(name, **options) as group:
        add_tasks(spec, file, {**group.dag.default_args, **group.default_args}, {"partition": partition})
    return group


def add_tasks(spec: Spec, file: Path, default_args: Mapping[str, Any], request: Mapping[str, Any]) -> None:
    """Add the tasks to the current DAG or group. `request` has the arguments of a `RequestReader`."""
    is_trial = request.get("is_trial")

    def arguments(stage: StageName) -> dict[str, Any]:
        return task_arguments(spec, file, stage, default_args)

    # Of a task's own arguments, the API server gets to know only its params.
    facts = {"spec_name": spec.name, "spec_file": str(file), "names_partition": request.get("partition") is not None}
    plan = operators.PlanOperator(task_id="plan", params=facts, **request, **arguments("plan"))
    if (wait := spec.source.wait) and not is_trial:
        sensor = operators.WaitForInputSensor(
            task_id="wait_for_input",
            mode="reschedule",
            timeout=wait.timeout,
            poke_interval=min(300, max(1, wait.timeout / 10)),
            skip_when_late=wait.then == "skip",
            **request,
            **arguments("plan"),
        )
        chain(sensor, plan)

    def planned(stage: StageName) -> dict[str, Any]:
        return {"task_id": stage, "plan_task_id": plan.task_id, **arguments(stage)}

    def mapped(operator: type[operators.RangeOperator], stage: StageName, **more: Any) -> Any:
        return operator.partial(map_index_template=_RANGE_LABEL, **planned(stage) | more).expand(chunks=XComArg(plan))

    if spec.mode == "streaming":
        work = [mapped(operators.BuildOperator, "build")]
    else:
        generate = mapped(operators.GenerateChunksOperator, "generate")
        encode = mapped(operators.EncodeShardsOperator, "encode")
        uploads = [
            mapped(_UPLOADS.get(to.kind, operators.UploadOperator), "upload", task_id=f"upload_{key}", destination=key)
            for key, to in spec.destinations.items()
        ]
        work = [generate, encode, uploads]
    verify = operators.VerifyOperator(**planned("verify"))
    cleanup = operators.CleanupOperator(**planned("cleanup"))
    if is_trial:  # it has no task that could publish
        chain(*work, verify, cleanup)
        return

    labels = {key: destination.location.scheme.link_label for key, destination in spec.destinations.items()}
    publisher = f"{plan.dag_id}.{plan.task_id.removesuffix('plan')}publish"
    publish = operators.PublishOperator(link_labels=labels, **emitting(spec.name, publisher), **planned("publish"))
    chain(*work, verify, publish, cleanup)
