"""What an Airflow run asks for: its partition and its form."""

import os
from collections.abc import Mapping
from datetime import date
from pathlib import Path
from typing import Any

from airflow.sdk import Context, Param

from shardmill.names import PARTITION
from shardmill.spec import Spec

_PARAM = "param_"
_KINDS = {bool: "boolean", int: "integer", float: "number", str: "string", list: "array", dict: "object"}


def partition_of(spec: Spec, context: Context) -> str:
    """The one place where a run becomes a partition. Never by the clock: a retry must get the same answer."""
    run, named = context["dag_run"], context["params"].get("partition")
    if run.partition_key and not named:
        try:
            return spec.partition(None, date.fromisoformat(run.partition_key))
        except ValueError:
            named = run.partition_key
    return spec.partition(named, run.logical_date or run.run_after)


def form(spec: Spec) -> dict[str, Param]:
    fields = {
        "partition": Param(
            None,
            type=["null", "string"],
            pattern=f"^({PARTITION})?$",
            title="Partition",
            description="A day such as 2026-01-05 or a name such as v1. If empty, the run's own day.",
        ),
        "force": Param(False, type="boolean", title="Force", description="Make every chunk again, finished or not."),
        "keep_finished": Param(
            False,
            type="boolean",
            title="Keep finished chunks",
            description="Reuse finished chunks although the generator's code has changed.",
        ),
        "limit": Param(
            None,
            type=["null", "integer"],
            minimum=1,
            title="Chunk limit",
            description="A trial of this many chunks, which publishes nothing and leaves no receipts.",
        ),
    }
    for name, value in spec.source.params.items():
        kind: dict[str, Any] = {"type": ["null", _KINDS[type(value)]]} if type(value) in _KINDS else {}
        fields[_PARAM + name] = Param(value, title=name, section="Generator", **kind)
    return fields


def changed_params(spec: Spec, given: Mapping[str, Any]) -> dict[str, Any]:
    """Only what was typed into the form. It stays as typed, while the spec's own values have variables expanded."""
    values = {name: given.get(_PARAM + name) for name in spec.source.params}
    return {name: value for name, value in values.items() if value is not None and value != spec.source.params[name]}


def work_folder() -> Path:
    home = Path(os.environ.get("AIRFLOW_HOME") or "~/airflow").expanduser()
    return Path(os.environ.get("SHARDMILL_WORK") or home / ".state" / "work")
