"""Telling other DAGs what has been published.

Airflow gives an asset event that has a partition key only to partitioned DAGs, and one without only to ordinary ones.
So a publish emits both, the second through an alias. But every event of a run that has a key gets a key, and the runs
of a spec with `after` have one. They have the second event sent by a run of a small DAG of its own, the announcer.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from airflow.providers.standard.operators.trigger_dagrun import TriggerDagRunOperator
from airflow.sdk import Asset, AssetAlias, BaseOperator, Context
from airflow.sdk.exceptions import AirflowSkipException

ANNOUNCER = "shardmill_announce"
_FACTS = ("partition", "changed", "rows", "snapshot")  # of an outcome, which an event has as its extra


def outlets(name: str) -> list[Asset | AssetAlias]:
    return [Asset(name), _alias(name)]


def emit(context: Context, name: str, outcome: Mapping[str, Any]) -> None:
    """Emit the events of a publish, from a task that has the `outlets` of this name."""
    keyed = context["outlet_events"][Asset(name)]
    keyed.extra = _extra(outcome)
    keyed.add_partitions(outcome["partition"])
    if not context["dag_run"].partition_key:
        _emit_without_key(context, name, outcome)


def add_relay_task(publish: Any) -> None:
    conf = {"spec": publish.dag_id, "outcome": publish.output}
    RelayOperator(task_id="announce", trigger_dag_id=ANNOUNCER, logical_date=None, conf=conf, retries=2)


def add_announcer_task(names: Sequence[str]) -> None:
    AnnounceOperator(task_id="announce", outlets=list(map(_alias, names)), retries=2)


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
    context["outlet_events"][_alias(name)].add(Asset(name), extra=_extra(outcome))


def _alias(name: str) -> AssetAlias:
    return AssetAlias(f"{name} published")


def _extra(outcome: Mapping[str, Any]) -> dict[str, Any]:
    return {key: outcome[key] for key in _FACTS}
