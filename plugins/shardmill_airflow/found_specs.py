"""Which datasets Airflow's DAGs publish, as the API server finds them in its database."""

import os
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from functools import partial
from pathlib import Path
from typing import Any

from airflow.dag_processing.bundles.manager import DagBundlesManager
from airflow.models import DagModel, Pool, Variable
from airflow.models.asset import TaskOutletAssetReference
from airflow.models.serialized_dag import SerializedDagModel
from airflow.utils.session import create_session
from sqlalchemy import select

from shardmill.errors import SpecError
from shardmill.insight.findings import OtherSchedule, Outside
from shardmill.names import MAX_PARTITIONS
from shardmill.spec import Spec, load_spec
from shardmill.spec.periods import period_of
from shardmill_airflow.operators import PlanOperator
from shardmill_airflow.published import last_publish

_LONGEST_PAUSE = timedelta(days=62)  # between two runs, for the last one to be looked for


@dataclass(frozen=True)
class Pipeline:
    """A spec's tasks, as a DAG of their own or as a group."""

    dag: Any
    plan: Any  # its task

    @property
    def name(self) -> str:
        return str(self.plan.params["spec_name"])

    @property
    def is_group(self) -> bool:
        return bool(self.plan.task_id != "plan")

    @property
    def title(self) -> str:
        if not self.is_group:
            return self.name
        group = str(self.plan.task_id).removesuffix(".plan")
        return f"{self.name} in {self.dag.dag_id}" + f", as {group}" * (group != self.name)

    def spec_file(self) -> Path:
        if file := path_here(self.dag, self.plan.params["spec_file"]):
            return file
        raise SpecError(
            f"Airflow's API server lacks the spec of {self.name}, which is at {self.plan.params['spec_file']}.",
            "Give it the folder of specs too, or run `shardmill status` where the spec is.",
        )

    def outside(self) -> Outside:
        with create_session() as session:
            absent = {task.pool for task in self.dag.tasks} - set(session.scalars(select(Pool.pool)))
        faults = [
            f"The pool {name} does not exist, so Airflow never starts its tasks. Add it under Admin > Pools."
            for name in sorted(absent)
        ]
        schedule = None
        if self.is_group:
            due = None if self.plan.params["names_partition"] else partial(self._due, load_spec(self.spec_file()))
            schedule = OtherSchedule(self.dag.dag_id, due, self._last_due)
        return Outside(last_publish(self.name, Variable), schedule, faults)

    def _due(self, spec: Spec, first: str | None, until: datetime) -> list[str]:
        since = until - _LONGEST_PAUSE
        if period := period_of(first or ""):
            earliest = until - MAX_PARTITIONS * min(period.end - period.start, timedelta(days=1))
            since = max(earliest, period.start.replace(tzinfo=UTC) - timedelta(days=spec.day_offset + 2))
        names = {spec.partition(None, run.logical_date or run.run_after) for run in self._runs(since, until)}
        return sorted(name for name in names if name >= first) if first else sorted(names)[-1:]

    def _last_due(self, until: datetime) -> datetime | None:
        runs = (self._runs(until - span, until) for span in (timedelta(days=1), _LONGEST_PAUSE))
        return next((own[-1].run_after for own in runs if own), None)

    def _runs(self, since: datetime, until: datetime) -> list[Any]:
        """Return those that the DAG's timetable was due to start."""
        if not self.dag.timetable.periodic:
            return []
        since, last = max(since, self.dag.start_date or since), min(until, self.dag.end_date or until)
        return [run for run in self.dag.iter_dagrun_infos_between(since, last) if run.run_after <= until]


def stored_dag(dag_id: str) -> Any:
    with create_session() as session:
        return SerializedDagModel.get_dag(dag_id, session=session)


def is_paused(dag_id: str) -> bool:
    with create_session() as session:
        return bool(session.scalar(select(DagModel.is_paused).where(DagModel.dag_id == dag_id)))


def pipelines_of(dag_id: str) -> list[Pipeline]:
    dag = stored_dag(dag_id)
    plans = (task for task in (dag.tasks if dag else ()) if task.task_type == PlanOperator.__name__)
    return [Pipeline(dag, task) for task in plans if "spec_file" in task.params]


def publishing_dags() -> set[str]:
    """Return the ids of the DAGs that may publish a dataset, without loading every DAG."""
    outlet = TaskOutletAssetReference
    with create_session() as session:
        live = select(DagModel.dag_id).where(~DagModel.is_stale)
        return set(
            session.scalars(select(outlet.dag_id).where(outlet.task_id.endswith("publish"), outlet.dag_id.in_(live)))
        )


def path_here(dag: Any, parsed: str) -> Path | None:
    """Find a path that the DAG processor has used. The DAG's file may lie elsewhere here, and the path with it."""
    with create_session() as session:
        bundle = session.scalar(select(DagModel.bundle_name).where(DagModel.dag_id == dag.dag_id))
    root = DagBundlesManager().get_bundle(str(bundle)).path  # type: ignore[no-untyped-call]
    own_folder = (root / dag.relative_fileloc).resolve().parent
    beside = own_folder / os.path.relpath(parsed, Path(dag.fileloc).resolve().parent)
    return next((path.resolve() for path in (beside, Path(parsed)) if path.exists()), None)
