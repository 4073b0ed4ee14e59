"""shardmill for Airflow. Only `build_dags`, `check_specs` and `task_group` are public."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from shardmill.errors import SpecError

if TYPE_CHECKING:
    from airflow.sdk import DAG, TaskGroup, XComArg

__all__ = ["build_dags", "check_specs", "task_group"]

# Airflow imports this package while it is itself starting, to find the provider, so Airflow is imported late.


def build_dags(
    folder: str | Path, default_args: Mapping[str, Any] | None = None, **dag_arguments: Any
) -> "dict[str, DAG]":
    """Return, by id, two DAGs for each sound spec in a folder, its own and one for trials, and the weekly audit.

    Args:
        folder: The folder of specs.
        default_args: Arguments for every task, such as `owner` or `on_failure_callback`. A spec's own settings win.
        dag_arguments: Arguments for every DAG, such as `tags` or `max_active_runs`.
    """
    from shardmill_airflow.dags import folder_dags

    return folder_dags(Path(folder), {"default_args": dict(default_args or {}), **dag_arguments})


def check_specs(folder: str | Path) -> None:
    """Raise an error that names every broken spec in a folder."""
    from shardmill_airflow.dags import checked_folder

    if problems := checked_folder(Path(folder)).problems:
        raise SpecError("\n".join(problems))


def task_group(
    spec: str | Path,
    *,
    group_id: str | None = None,
    partition: "str | XComArg | None" = None,
    default_args: Mapping[str, Any] | None = None,
) -> "TaskGroup":
    """Add a spec's pipeline to the DAG that is being defined, whose schedule then counts in place of the spec's.

    Args:
        spec: The path of the spec's YAML file.
        group_id: By default the spec's name, with a number added if the DAG has such a group already.
        partition: The partition to publish: text, a template, or another task's output. By default the run's own.
        default_args: Arguments for every task of the group. The spec's own settings win.
    """
    from shardmill_airflow.tasks import spec_group

    return spec_group(Path(spec).resolve(), group_id, partition, dict(default_args or {}))
