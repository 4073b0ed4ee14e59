"""From a folder of specs to DAGs."""

import json
import re
from collections.abc import Mapping
from datetime import timedelta
from pathlib import Path
from typing import Any

import pendulum
from airflow.sdk import DAG, Asset, CronTriggerTimetable, PartitionedAssetTimetable

from shardmill.errors import SpecError
from shardmill.spec import Spec
from shardmill.spec.loading import SpecFolder, load_folder, with_variables_shown
from shardmill.spec.schedules import check_schedule
from shardmill_airflow.audit import AUDIT, SpecsOperator, add_audit_tasks
from shardmill_airflow.documentation import WARNING_TAG, documentation, page_warnings
from shardmill_airflow.events import ANNOUNCER, add_announcer_task, add_relay_task
from shardmill_airflow.form import TRIAL, form
from shardmill_airflow.tasks import add_tasks

Arguments = Mapping[str, Any]  # the user's, for every DAG
_FROM_SPECS = ("dag_id", "schedule", "description", "doc_md")


def checked_folder(folder: Path) -> SpecFolder:
    """Return the specs that make a DAG, and what is wrong with the others. Airflow does not get to see those DAGs."""
    found = load_folder(folder)
    taken = {AUDIT, ANNOUNCER, *(name + TRIAL for name in found.specs)}
    for name in list(found.specs):
        try:
            if name in taken:
                raise SpecError(f"name: another DAG is already called {name}.")
            check_schedule(found.specs[name])
            for make in (_spec_dag, _trial_dag):
                _check_storable(make(name, found, {"auto_register": False}), found.specs[name])
        except Exception as error:  # whatever Airflow refuses in one spec must not cost the others their DAGs
            found.refuse(name, str(error) if isinstance(error, SpecError) else f"{type(error).__name__}: {error}")
    return found


def _check_storable(dag: DAG, spec: Spec) -> None:
    """Airflow stores the DAGs of a file together, so text that its database cannot hold would fail them all."""
    shown = [dag.description, dag.doc_md, dag.params.dump(), spec.airflow.model_dump()]
    text = json.dumps(shown, ensure_ascii=False, default=str).replace("\\\\", "")
    if found := re.search(r"\\u0000|[\ud800-\udfff]", text):
        raise SpecError(
            f"Airflow cannot store the character {found[0].encode(errors='backslashreplace').decode()}.",
            "Remove it. If it is half of an emoji, write the emoji itself.",
        )


def folder_dags(folder: Path, arguments: Arguments) -> dict[str, DAG]:
    """The specs are checked first, so that an error from here on is one of the arguments, and is shown as such."""
    for key in arguments.keys() & _FROM_SPECS:
        raise SpecError(f"build_dags does not take `{key}`, which each spec decides. `task_group` leaves it to you.")
    found = checked_folder(folder)
    dags = [make(name, found, arguments) for name in found.specs for make in (_spec_dag, _trial_dag)]
    if found.specs or found.problems:
        dags.append(_audit_dag(found, folder, arguments))
    if followers := [name for name, spec in found.specs.items() if spec.after]:
        dags.append(_announcer_dag(followers, arguments))
    return {dag.dag_id: dag for dag in dags}


def _dag(dag_id: str, arguments: Arguments, **own: Any) -> DAG:
    tags = {"shardmill", *(arguments.get("tags") or ()), *own.get("tags", ())}
    return DAG(dag_id, **{"catchup": False, **arguments, **own, "tags": tags})


def _spec_dag(name: str, folder: SpecFolder, arguments: Arguments) -> DAG:
    spec = folder.specs[name]
    warnings = page_warnings(spec, folder)
    own: dict[str, Any] = {
        "description": spec.description.partition("\n")[0] or None,
        "tags": [WARNING_TAG] if warnings else [],
        "doc_md": documentation(with_variables_shown(spec, folder.files[name]), warnings),
        "schedule": _timetable(spec),
        "params": {**(arguments.get("params") or {}), **form(spec, is_trial=False)},
    }
    if day := spec.start_date:
        own["start_date"] = pendulum.datetime(day.year, day.month, day.day, tz=spec.timezone)
    with _dag(name, arguments, **own) as dag:
        add_tasks(spec, folder.files[name], dag.default_args, _request(arguments, is_trial=False))
        if spec.after:
            add_relay_task(dag.get_task("publish"))
    return dag


def _trial_dag(name: str, folder: SpecFolder, arguments: Arguments) -> DAG:
    """It has no schedule, so it can stay unpaused, takes no backfill, and uses up none of the spec's dates."""
    spec = folder.specs[name]
    own: dict[str, Any] = {
        "description": f"Tries the first chunks of {name}, and publishes nothing.",
        "tags": ["trial"],
        "schedule": None,
        "catchup": False,
        "is_paused_upon_creation": False,
        "params": {**(arguments.get("params") or {}), **form(spec, is_trial=True)},
    }
    with _dag(name + TRIAL, arguments, **own) as dag:
        add_tasks(spec, folder.files[name], dag.default_args, _request(arguments, is_trial=True))
    return dag


def _request(arguments: Arguments, is_trial: bool) -> dict[str, Any]:
    return {"has_form": True, "is_trial": is_trial, "users_params": list(arguments.get("params") or ())}


def _timetable(spec: Spec) -> CronTriggerTimetable | PartitionedAssetTimetable | None:
    """A scheduled run has no partition key, since Airflow would keep its events from ordinary consumers."""
    if spec.after:
        return PartitionedAssetTimetable(assets=Asset(spec.after))
    return CronTriggerTimetable(spec.schedule, timezone=spec.timezone) if spec.schedule else None


def _audit_dag(folder: SpecFolder, path: Path, arguments: Arguments) -> DAG:
    about = (
        "For each dataset: verify every destination, then, if all is sound, remove what is no longer needed. "
        "A `status` task fails if a dataset that runs by itself needs attention, and `specs` if a spec is broken."
    )
    arguments = {"is_paused_upon_creation": False, **arguments}
    sundays = CronTriggerTimetable("0 12 * * 0", timezone="UTC", run_immediately=timedelta(0))  # not a Sunday gone by
    with _dag(AUDIT, arguments, schedule=sundays, catchup=False, doc_md=about) as dag:
        SpecsOperator(task_id="specs", spec_file=str(path), params={"folder": str(path)})
        for name, spec in folder.specs.items():
            add_audit_tasks(spec, folder.files[name], dag.default_args)
    return dag


def _announcer_dag(names: list[str], arguments: Arguments) -> DAG:
    about = "Tells ordinary asset consumers what specs with `after` have published. Leave it unpaused."
    with _dag(ANNOUNCER, arguments, schedule=None, catchup=False, is_paused_upon_creation=False, doc_md=about) as dag:
        add_announcer_task(names)
    return dag
