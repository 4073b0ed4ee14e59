"""Buttons on a task's page that lead to where it wrote."""

from typing import Any

from airflow.sdk import BaseOperator, BaseOperatorLink


class DestinationLink(BaseOperatorLink):
    """Airflow asks for it on the worker, right after the task, which has left the address in `links`."""

    def __init__(self, destination: str, label: str) -> None:
        self._destination, self._label = destination, label

    @property
    def name(self) -> str:
        return f"{self._label} ({self._destination})"

    @property
    def xcom_key(self) -> str:
        return f"_link_{self._destination}"

    def get_link(self, operator: BaseOperator, *, ti_key: Any) -> str:
        return str(getattr(operator, "links", {}).get(self._destination, ""))


class BucketLink(BaseOperatorLink):
    name = "Bucket"

    def get_link(self, operator: BaseOperator, *, ti_key: Any) -> str:
        return str(next(iter(getattr(operator, "links", {}).values()), ""))


class RepoLink(BucketLink):
    name = "Hub repo"
