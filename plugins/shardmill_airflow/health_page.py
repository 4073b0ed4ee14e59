"""The report on a DAG's dataset, for whoever is logged in to Airflow and may read that DAG."""

from airflow.api_fastapi.core_api.security import requires_access_dag
from airflow.models.dagbag import DBDagBag
from airflow.models.pool import Pool
from airflow.utils.session import create_session
from fastapi import Depends, FastAPI
from fastapi.responses import HTMLResponse

import shardmill
from shardmill.errors import ShardmillError
from shardmill.insight.report import render_failure, render_report
from shardmill_airflow.hooks import credentials
from shardmill_airflow.operators import SPEC_LABEL

app = FastAPI(openapi_url=None)


@app.get("/health/{dag_id}", dependencies=[Depends(requires_access_dag(method="GET"))])
def health(dag_id: str) -> HTMLResponse:
    with create_session() as session:
        dag = DBDagBag().get_latest_version_of_dag(dag_id, session=session)
        tasks = list(dag.tasks) if dag else []
        absent_pools = {task.pool for task in tasks} - {pool.pool for pool in Pool.get_pools(session=session)}
    notes = (getattr(task, "doc", None) or "" for task in tasks)
    spec_files = [note.removeprefix(SPEC_LABEL) for note in notes if note.startswith(SPEC_LABEL)]
    if not spec_files:
        return HTMLResponse("<p>This DAG publishes no shardmill dataset.</p>")
    warnings = [
        f"The pool {name} does not exist, so Airflow never starts the tasks that use it. Add it under Admin > Pools."
        for name in sorted(absent_pools)
    ]
    return HTMLResponse("<hr>".join(_page(dag_id, file, warnings) for file in spec_files))  # one for each task group


def _page(dag_id: str, spec_file: str, warnings: list[str]) -> str:
    try:
        return render_report(shardmill.Repository(spec_file, connect=credentials)._assess(), warnings)
    except ShardmillError as error:
        return render_failure(dag_id, error)
