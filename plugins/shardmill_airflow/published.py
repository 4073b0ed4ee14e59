"""What each spec last published, in a Variable. The list of assets shows it, and runs and audits expect it."""

from contextlib import suppress
from typing import TYPE_CHECKING, Any

from airflow.sdk import Variable

if TYPE_CHECKING:
    from shardmill.pipeline.last_publish import LastPublish


def _key(spec: str) -> str:
    return f"shardmill.{spec}"


def note_publish(spec: str, publish: "LastPublish") -> None:
    Variable.set(_key(spec), publish.model_dump(), "What this spec last published.", serialize_json=True)


def last_publish(spec: str, variables: Any = Variable) -> "LastPublish":
    """The API server has a class of its own for the `variables`."""
    from shardmill.pipeline.last_publish import LastPublish

    facts = variables.get(_key(spec), {}, deserialize_json=True)
    return LastPublish.model_validate({"partitions": 1, **facts} if facts else {})


def shown_publish(spec: str) -> dict[str, Any]:
    """Return nothing if there was none, or if Airflow cannot say, as when a DAG file is parsed without its database."""
    with suppress(Exception):
        facts = Variable.get(_key(spec), default={}, deserialize_json=True)
        return {key: facts[key] for key in ("partition", "rows")}
    return {}
