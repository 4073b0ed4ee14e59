"""The pages on the datasets' health, for whoever is logged in to Airflow and may read their DAGs."""

import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import TypeVar
from urllib.parse import quote, urlencode

from airflow.api_fastapi.app import get_auth_manager
from airflow.api_fastapi.core_api.security import GetUserDep, requires_access_dag
from fastapi import Depends, FastAPI
from fastapi.responses import HTMLResponse

import shardmill
from shardmill.errors import ShardmillError, TransientError
from shardmill.insight.pages.rendering import render, render_failure
from shardmill.insight.pages.report import render_report
from shardmill.insight.pages.rows import RowsPage, rows_page
from shardmill.insight.status import Assessment, Status
from shardmill.reader.index import View
from shardmill.repo import open_destination
from shardmill.runtime.stopping import call_with_timeout, obeying
from shardmill.runtime.threads import parallel_map
from shardmill.spec import DestinationSettings, load_spec
from shardmill.spec.loading import load_folder
from shardmill_airflow.audit import AUDIT
from shardmill_airflow.found_specs import Pipeline, is_paused, path_here, pipelines_of, publishing_dags, stored_dag
from shardmill_airflow.hooks import credentials

T = TypeVar("T")

# In seconds, which together stay within the minute that proxies allow.
_TO_ANSWER, _TO_ASSESS, _TO_SHOW_ROWS = 12, 30, 12
_ROWS = 4  # of each night

app = FastAPI(openapi_url=None)


@dataclass(frozen=True)
class Verdict:
    name: str
    address: str  # of its own page
    status: Status | None = None
    failure: str = ""

    @property
    def ok(self) -> bool:
        return bool(self.status and self.status.ok)


@app.get("/health/")
def all_datasets(user: GetUserDep) -> HTMLResponse:
    readable = get_auth_manager().get_authorized_dag_ids(user=user, method="GET")
    pipelines = [one for dag_id in sorted(publishing_dags() & readable) for one in pipelines_of(dag_id)]
    return _verdicts(pipelines, _faults_of_audit() if AUDIT in readable else [])


@app.get("/health/{dag_id}", dependencies=[Depends(requires_access_dag(method="GET"))])
def one_dag(dag_id: str, user: GetUserDep, task: str | None = None) -> HTMLResponse:
    if dag_id == AUDIT:
        return all_datasets(user)
    pipelines = [one for one in pipelines_of(dag_id) if task in (None, one.plan.task_id)]
    if not pipelines:
        return HTMLResponse("<p>This DAG publishes no shardmill dataset.</p>")
    if pipelines[1:]:
        return _verdicts(pipelines, [])
    try:
        assessment = _assess(pipelines[0])
    except ShardmillError as error:
        return HTMLResponse(render_failure(pipelines[0].name, error))
    return HTMLResponse(render_report(assessment, _rows(assessment), {"All datasets": "./"}))


def _verdicts(pipelines: Sequence[Pipeline], faults: Sequence[str]) -> HTMLResponse:
    def verdict(pipeline: Pipeline) -> Verdict:
        name, address = pipeline.title, f"./{quote(pipeline.dag.dag_id)}?{urlencode({'task': pipeline.plan.task_id})}"
        try:
            return Verdict(name, address, _assess(pipeline).status)
        except ShardmillError as error:
            return Verdict(name, address, failure=str(error))

    return HTMLResponse(render("verdicts.html", datasets=parallel_map(verdict, pipelines), faults=faults))


def _faults_of_audit() -> list[str]:
    """A broken spec has no DAG, and so no verdict."""
    audit = stored_dag(AUDIT)
    folder = audit and path_here(audit, audit.get_task("specs").params["folder"])
    paused = [f"The DAG {AUDIT} is paused, so nothing verifies the datasets or frees their space."] * is_paused(AUDIT)
    return [*(load_folder(folder).problems if folder else ()), *paused]


def _assess(pipeline: Pipeline) -> Assessment:
    file, outside = pipeline.spec_file(), pipeline.outside()
    parallel_map(_check_answers, load_spec(file).destinations.values())
    repository = shardmill.Repository(file, connect=credentials)
    slow = "its stores answer, but too slowly. Load this page again, since what has been read is kept"
    return _within(_TO_ASSESS, lambda: repository._assess(outside=outside), slow)


def _check_answers(settings: DestinationSettings) -> None:
    def ask() -> None:
        with suppress(ShardmillError):  # a refusal is an answer too, and the assessment reports it
            open_destination(settings, credentials).is_unused()

    _within(_TO_ANSWER, ask, f"Airflow's API server got no answer from {settings.location}")


def _rows(assessment: Assessment) -> RowsPage | None:
    subject = assessment.subject
    if not (subject and subject.spec and subject.spec.preview and subject.log.snapshot.head.splits):
        return None
    snapshot = subject.log.snapshot
    view = View(next(iter(snapshot.head.splits)))
    try:
        return _within(_TO_SHOW_ROWS, lambda: rows_page(snapshot, view, None, _ROWS), "the store is too slow")
    except ShardmillError as error:
        return RowsPage(remark=f"The rows cannot be shown: {error}")


def _within(seconds: float, work: Callable[[], T], otherwise: str) -> T:
    """Work that takes longer is told to stop."""
    stop = threading.Event()
    context = obeying(stop)
    try:
        return call_with_timeout(lambda: context.run(work), seconds)
    except TimeoutError:
        stop.set()
        raise TransientError(f"After {seconds} seconds, {otherwise}.") from None
