"""What each spec last published, in a Variable. The list of assets shows it, and the audit knows what to expect."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from airflow.sdk import Variable


def _key(spec: str) -> str:
    return f"shardmill.{spec}"


def note_publish(spec: str, outcome: Mapping[str, Any]) -> None:
    facts = {key: outcome[key] for key in ("partition", "rows")}
    Variable.set(_key(spec), facts, "What this spec last published.", serialize_json=True)


def last_publish(spec: str) -> dict[str, Any]:
    """Return nothing if there was none, or if Airflow cannot say, as when a DAG file is parsed without its database."""
    with suppress(Exception):
        return dict(Variable.get(_key(spec), default={}, deserialize_json=True))
    return {}
