"""The tasks of the weekly audit."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from airflow.sdk import Asset, Context, chain
from airflow.sdk.exceptions import AirflowSkipException

import shardmill
import shardmill_airflow
from shardmill.errors import CheckError
from shardmill.runtime.units import counted
from shardmill.spec import Spec
from shardmill_airflow.hooks import credentials
from shardmill_airflow.operators import SpecOperator
from shardmill_airflow.published import last_publish, shown_publish
from shardmill_airflow.settings import task_arguments

if TYPE_CHECKING:
    from shardmill.insight.status import Status

AUDIT = "shardmill_audit"


def add_audit_tasks(spec: Spec, file: Path, default_args: Mapping[str, Any]) -> None:
    reading = task_arguments(spec, file, "verify", default_args)
    removing = task_arguments(spec, file, "cleanup", default_args)
    # Airflow lists an asset with the `extra` of whichever DAG it happens to parse last, so no other may declare this
    # one. Each publish changes it, which gives a new version to the audit alone.
    listed = Asset(f"{spec.name}, last publish", extra=shown_publish(spec.name))
    verify = AuditOperator(task_id=f"verify_{spec.name}", inlets=[Asset(spec.name), listed], **reading)
    chain(verify, GcOperator(task_id=f"gc_{spec.name}", **removing))
    if spec.runs_by_itself:  # a missing day must be heard of, but is no reason to put off `gc`
        chain(verify, StatusOperator(task_id=f"status_{spec.name}", **reading))


class _UpkeepOperator(SpecOperator):
    def repository(self) -> "shardmill.Repository":
        return shardmill.Repository(self.spec_file, connect=credentials)

    def status(self) -> "Status":
        from shardmill.insight.findings import Outside

        return self.repository()._assess(outside=Outside(last_publish(self.spec().name))).status


class AuditOperator(_UpkeepOperator):
    """Log a dataset's status, and fail if a destination is damaged, has vanished, or differs from the others."""

    def perform(self, context: Context) -> None:
        status = self.status()
        self.log.info("%s", status)
        if vanished := [finding.text for finding in status.attention if finding.kind == "vanished"]:
            raise CheckError(vanished[0], f"Or delete the Variable shardmill.{self.spec().name}.")
        if status.verification.found_no_dataset:
            if due := [finding.text for finding in status.attention if finding.kind != "destination"]:
                raise CheckError("\n".join(["Nothing has ever been published.", *due]))
            raise AirflowSkipException("Nothing has been published yet.")
        status.verification.raise_problems()


class StatusOperator(_UpkeepOperator):
    """Fail if a dataset needs attention, as `shardmill status` does."""

    def perform(self, context: Context) -> None:
        status = self.status()
        if not status.ok:
            raise CheckError("\n".join(finding.text for finding in status.attention))
        self.log.info("%s", status)


class GcOperator(_UpkeepOperator):
    """Remove replaced shards and abandoned work, once they are a week old."""

    def perform(self, context: Context) -> None:
        for location, removed in self.repository().gc().items():
            files, runs = counted(len(removed.files), "file"), counted(len(removed.runs), "abandoned run")
            self.log.info("%s: removed %s and %s.", location, files, runs)


class SpecsOperator(SpecOperator):
    """Fail if a spec is broken. It then has no DAG, and no other task of the audit."""

    def perform(self, context: Context) -> None:
        shardmill_airflow.check_specs(self.spec_file)
