"""Shows broken specs as an Airflow import error. It is a file of its own so that the other DAGs stay up."""

from pathlib import Path

from shardmill_airflow import check_specs

check_specs(Path(__file__).resolve().parents[1] / "include" / "specs")
