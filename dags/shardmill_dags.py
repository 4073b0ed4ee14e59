"""One Airflow DAG for each spec in include/specs, and a weekly audit of them all."""

from pathlib import Path

from shardmill_airflow import build_dags

globals().update(build_dags(Path(__file__).resolve().parents[1] / "include" / "specs"))
