"""shardmill for Airflow. Only `build_dags` and `check_specs` are public."""

from pathlib import Path
from typing import TYPE_CHECKING

from shardmill.errors import SpecError

if TYPE_CHECKING:
    from airflow.sdk import DAG

__all__ = ["build_dags", "check_specs"]

# Airflow imports this package while it is itself starting, to find the provider, so Airflow is imported late.


def build_dags(folder: str | Path) -> "dict[str, DAG]":
    """A DAG for each sound spec in `folder`, and the weekly audit, by id."""
    from shardmill_airflow.dags import read_folder

    return read_folder(Path(folder))[0]


def check_specs(folder: str | Path) -> None:
    """Raise an error that names every broken spec in `folder`."""
    from shardmill_airflow.dags import read_folder

    if problems := read_folder(Path(folder))[1]:
        raise SpecError("\n".join(problems))
