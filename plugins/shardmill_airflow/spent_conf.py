"""Taking out of a run's conf what must not hold a second time.

A backfill or a clear uses a run again, with its old conf, and shows none of that. Only the scheduler can change a
conf, which it does here as the run ends.
"""

from typing import Any

from airflow.listeners import hookimpl


@hookimpl
def on_dag_run_success(dag_run: Any) -> None:
    _spend(dag_run)


@hookimpl
def on_dag_run_failed(dag_run: Any) -> None:
    _spend(dag_run)


def _spend(run: Any) -> None:
    from sqlalchemy.orm import object_session

    conf = run.conf or {}
    was_refused = run.run_type == "backfill" and conf.get("partition")
    if not (conf.get("replace") or was_refused):
        return
    publish = run.get_task_instance("publish", session=object_session(run))
    if publish and publish.operator == "PublishOperator" and (was_refused or publish.state == "success"):
        spent = ("replace", "partition") if was_refused else ("replace",)
        run.conf = {key: value for key, value in conf.items() if key not in spent}
