"""Telling other DAGs what has been published.

Airflow gives an asset event that has a partition key only to partitioned DAGs, and one without only to ordinary ones.
So a publish emits both, the second through an alias. But every event of a run that has a key gets a key, and the runs
of a spec with `after` have one. They have the second event sent by a run of a small DAG of its own, the announcer.

Two first uses of an alias at one moment break a constraint in Airflow's database. So each task has an alias of its own,
and runs once at a time.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from airflow.providers.standard.operators.trigger_dagrun import TriggerDagRunOperator
from airflow.sdk import Asset, AssetAlias, BaseOperator, Context
from airflow.sdk.exceptions import AirflowSkipException

ANNOUNCER = "shardmill_announce"
_FACTS = ("partition", "changed", "rows", "snapshot")  # of an outcome, which an event has as its extra


def emitting(name: str, publisher: str) -> dict[str, Any]:
    """Return the arguments of a task that will `emit`. `publisher` is its DAG's id and its own, with a dot."""
    return {"outlets": [Asset(name), _alias(name, publisher)], "max_active_tis_per_dag": 1}


def emit(context: Context, name: str, outcome: Mapping[str, Any]) -> None:
    """Emit the events of a publish."""
    keyed = context["outlet_events"][Asset(name)]
    keyed.extra = _extra(outcome)
    keyed.add_partitions(outcome["partition"])
    if not context["dag_run"].partition_key:
        _emit_without_key(context, name, outcome)


def add_relay_task(publish: Any) -> None:
    conf = {"spec": publish.dag_id, "outcome": publish.output}
    RelayOperator(task_id="announce", trigger_dag_id=ANNOUNCER, logical_date=None, conf=conf, retries=2)


def add_announcer_task(names: Sequence[str]) -> None:
    aliases = [_alias(name, f"{ANNOUNCER}.announce") for name in names]
    AnnounceOperator(task_id="announce", outlets=aliases, max_active_tis_per_dag=1, retries=2)


class RelayOperator(TriggerDagRunOperator):
    """Start a run of the announcer, which tells ordinary asset consumers what has been published."""

    def execute(self, context: Context) -> None:
        if not context["dag_run"].partition_key:
            raise AirflowSkipException("This run has no partition key, so `publish` has told all consumers itself.")
        super().execute(context)


class AnnounceOperator(BaseOperator):
    """Tell ordinary asset consumers what a spec with `after` has published."""

    def execute(self, context: Context) -> None:
        conf = context["dag_run"].conf or {}
        if "spec" not in conf:
            raise AirflowSkipException("There is nothing to announce: other DAGs start this one when they publish.")
        _emit_without_key(context, conf["spec"], conf["outcome"])


def _emit_without_key(context: Context, name: str, outcome: Mapping[str, Any]) -> None:
    alias = _alias(name, f"{context['ti'].dag_id}.{context['ti'].task_id}")
    context["outlet_events"][alias].add(Asset(name), extra=_extra(outcome))


def _alias(name: str, publisher: str) -> AssetAlias:
    return AssetAlias(f"{name} published by {publisher}")


def _extra(outcome: Mapping[str, Any]) -> dict[str, Any]:
    return {key: outcome[key] for key in _FACTS}
