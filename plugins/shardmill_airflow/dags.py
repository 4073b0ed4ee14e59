"""From specs to DAGs."""

from datetime import timedelta
from pathlib import Path
from typing import Any

import pendulum
from airflow.sdk import DAG, Asset, CronPartitionTimetable, XComArg, chain
from croniter import croniter

from shardmill.errors import SpecError
from shardmill.names import as_markdown
from shardmill.spec import Spec, load_spec
from shardmill.spec.keys import SourceSettings, Stage, TaskSettings
from shardmill.units import counted, human_size
from shardmill_airflow import operators
from shardmill_airflow.runs import form

AUDIT = "shardmill_audit"
_UPLOADS = {
    "folder": operators.UploadToFolderOperator,
    "gcs": operators.UploadToGcsOperator,
    "hub": operators.UploadToHubOperator,
}
_DEFAULTS = TaskSettings(retries=2, retry_delay=30)
_RANGE_LABEL = "chunks {{ task.chunks[0] }}-{{ task.chunks[1] }}"


def read_folder(folder: Path) -> tuple[dict[str, DAG], list[str]]:
    """The DAGs of the sound specs, and what is wrong with the others."""
    dags: dict[str, DAG] = {}
    specs: dict[Path, Spec] = {}
    problems = [] if folder.is_dir() else [f"{folder} is not a folder of specs."]
    for file in sorted(path for path in folder.resolve().glob("[!.]*") if path.suffix.lower() in (".yaml", ".yml")):
        try:
            spec = load_spec(file)
            if spec.name in (AUDIT, *dags):
                raise SpecError(f"{file}: name: another DAG is already called {spec.name}.")
            if spec.schedule and not croniter.is_valid(spec.schedule):
                raise SpecError(
                    f'{file}: schedule: expected a cron expression such as "0 2 * * *", found {spec.schedule!r}.'
                )
            dags[spec.name], specs[file] = spec_dag(spec, file), spec
        except SpecError as error:
            problems.append(str(error))
        except Exception as error:  # whatever Airflow refuses in one spec must not cost the others their DAGs
            problems.append(f"{file}: {error}")
    return dags | ({AUDIT: audit_dag(specs)} if specs else {}), problems


def _settings(spec: Spec, file: Path, stage: Stage) -> dict[str, Any]:
    settings: dict[str, Any] = {"spec_file": str(file)}
    for layer in (_DEFAULTS, spec.airflow, spec.airflow.stages.get(stage, TaskSettings())):
        settings |= layer.model_dump(include=set(TaskSettings.model_fields), exclude_none=True)
    return settings | {"retry_delay": timedelta(seconds=settings["retry_delay"])}


def spec_dag(spec: Spec, file: Path) -> DAG:
    day = spec.start_date
    with DAG(
        spec.name,
        description=spec.description.partition("\n")[0] or None,
        doc_md=_documentation(spec),
        schedule=CronPartitionTimetable(spec.schedule, timezone=spec.timezone, key_format="%Y-%m-%d")
        if spec.schedule
        else None,
        start_date=pendulum.datetime(day.year, day.month, day.day, tz=spec.timezone) if day else None,
        catchup=False,
        params=form(spec),
        tags={"shardmill"},
    ) as dag:
        plan = operators.PlanOperator(task_id="plan", **_settings(spec, file, "plan"))
        if wait := spec.source.wait:
            (
                operators.WaitForInputSensor(
                    task_id="wait_for_input",
                    mode="reschedule",
                    timeout=wait.timeout,
                    poke_interval=min(300, max(1, wait.timeout / 10)),
                    skip_when_late=wait.then == "skip",
                    **_settings(spec, file, "plan"),
                )
                >> plan
            )

        def mapped(operator: type[operators.RangeOperator], stage: Stage, task_id: str = "", **more: Any) -> Any:
            settings = _settings(spec, file, stage)
            partial = operator.partial(task_id=task_id or stage, map_index_template=_RANGE_LABEL, **settings, **more)
            return partial.expand(chunks=XComArg(plan))

        if spec.mode == "streaming":
            work = [mapped(operators.BuildOperator, "build")]
        else:
            work = [
                mapped(operators.GenerateChunksOperator, "generate"),
                mapped(operators.EncodeShardsOperator, "encode"),
                [
                    mapped(_UPLOADS.get(to.kind, operators.UploadOperator), "upload", f"upload_{key}", destination=key)
                    for key, to in spec.destinations.items()
                ],
            ]
        chain(
            *work,
            operators.VerifyOperator(task_id="verify", **_settings(spec, file, "verify")),
            operators.PublishOperator(
                task_id="publish",
                kinds={key: destination.kind for key, destination in spec.destinations.items()},
                outlets=[Asset(spec.name)],
                **_settings(spec, file, "publish"),
            ),
            operators.CleanupOperator(task_id="cleanup", **_settings(spec, file, "cleanup")),
        )
    return dag


def _documentation(spec: Spec) -> str:
    fractions = ", ".join(f"{name} {fraction:.4g}" for name, fraction in spec.splits.items())
    facts = {
        "Source": _source_text(spec.source),
        "Partition": f"the run's day in {spec.timezone}" + (f", {spec.day_offset:+} days" if spec.day_offset else ""),
        "Splits": fractions + (f", by {spec.split_by}" if spec.split_by else ""),
        "Shards": f"about {human_size(spec.shard_size)}, effort {spec.effort}, {spec.mode} mode",
        **{f"Destination {key}": destination.url for key, destination in spec.destinations.items()},
    }
    rows = [f"- **{as_markdown(label)}**: {as_markdown(value)}" for label, value in facts.items()]
    return "\n".join([f"### {as_markdown(spec.name)}", "", as_markdown(spec.description.strip()), "", *rows, ""])


def _source_text(source: SourceSettings) -> str:
    if source.files:
        return ", ".join(source.files)
    if source.items is None:
        return f"{source.python}, {counted(source.chunks, 'chunk')}"
    items = source.items if isinstance(source.items, str) else counted(len(source.items), "item")
    return f"{source.python}, for {items}"


def audit_dag(specs: dict[Path, Spec]) -> DAG:
    documentation = (
        "For each dataset: verify every destination, then, if all is sound, remove what is no longer needed."
    )
    with DAG(AUDIT, schedule="0 12 * * 0", catchup=False, doc_md=documentation, tags={"shardmill"}) as dag:
        for file, spec in specs.items():
            chain(
                operators.AuditOperator(task_id=f"verify_{spec.name}", **_settings(spec, file, "verify")),
                operators.GcOperator(task_id=f"gc_{spec.name}", **_settings(spec, file, "cleanup")),
            )
    return dag
