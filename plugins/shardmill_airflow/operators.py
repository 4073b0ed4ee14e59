"""One operator for each stage. Each only translates between Airflow and the library.

The library is imported inside `perform`, which keeps pyarrow and the clients out of DAG parsing.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from airflow.sdk import BaseOperator, BaseSensorOperator, Context
from airflow.sdk.exceptions import AirflowFailException, AirflowSensorTimeout, AirflowSkipException

import shardmill
from shardmill.errors import NotFoundError, ShardmillError, TransientError
from shardmill.spec import Spec, load_spec
from shardmill.stopping import Stopped
from shardmill_airflow.hooks import credentials
from shardmill_airflow.links import BucketLink, DestinationLink, RepoLink
from shardmill_airflow.runs import changed_params, partition_of, work_folder

if TYPE_CHECKING:
    from shardmill.pipeline.run import Run
    from shardmill.sources.base import Worker


@contextmanager
def _without_useless_retries() -> Iterator[None]:
    try:
        yield
    except TransientError:
        raise
    except ShardmillError as error:
        raise AirflowFailException(str(error)) from None


class SpecOperator(BaseOperator):
    _is_running = False

    def __init__(self, *, spec_file: str, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.spec_file = spec_file
        self.links: dict[str, str] = {}

    def execute(self, context: Context) -> Any:
        from shardmill.storage.hub_logs import quiet_hub_client

        try:
            self._is_running = True
            with quiet_hub_client(), _without_useless_retries():
                return self.perform(context)
        except Stopped:
            raise TransientError("The task was stopped. Its next try goes on from the finished chunks.") from None
        finally:
            self._is_running = False

    def on_kill(self) -> None:
        """Airflow calls this in its handler of SIGTERM, and does nothing else. So an exception here ends the work."""
        if self._is_running:
            self._is_running = False
            raise Stopped

    def perform(self, context: Context) -> Any:
        raise NotImplementedError

    def spec(self) -> Spec:
        return load_spec(Path(self.spec_file))

    def worker(self) -> "Worker":
        from shardmill.sources.base import Worker

        return Worker(Path(self.spec_file).parent, credentials)


class WaitForInputSensor(BaseSensorOperator):
    """Wait until the night's input files, or their marker, are there."""

    def __init__(self, *, spec_file: str, skip_when_late: bool, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.spec_file, self.skip_when_late = spec_file, skip_when_late

    def execute(self, context: Context) -> Any:
        # Not `soft_fail`, which would also turn a refusal or a broken spec into a quiet skip.
        try:
            return super().execute(context)
        except AirflowSensorTimeout:
            if self.skip_when_late:
                raise AirflowSkipException("The input did not come in time.") from None
            raise

    def poke(self, context: Context) -> bool:
        from shardmill.sources.inputs import awaited_input

        with _without_useless_retries():
            spec = load_spec(Path(self.spec_file))
            awaited = awaited_input(spec.source, partition_of(spec, context), credentials(spec.source.connection))
        if awaited:
            self.log.info("Waiting for %s", awaited)
        return awaited is None


class PlanOperator(SpecOperator):
    """Check the destinations, freeze the work, and divide its chunks among tasks."""

    def perform(self, context: Context) -> list[list[int]]:
        from shardmill.pipeline.plan import spec_job
        from shardmill.pipeline.run import begin_shared

        spec = self.spec()
        form = context["params"]
        job = spec_job(
            spec,
            partition_of(spec, context),
            self.worker(),
            params=changed_params(spec, form),
            force=bool(form.get("force")),
            keep_finished=bool(form.get("keep_finished")),
            limit=form.get("limit"),
            max_tasks=spec.airflow.tasks,
            spec_file=self.spec_file,
        )
        plan, ticket = begin_shared(job, self.worker(), owner=f"{self.dag_id}/{context['run_id']}")
        context["ti"].xcom_push("ticket", ticket.model_dump(mode="json"))
        return [[chunks[0], chunks[-1]] for chunks in plan.ranges()]


class StageOperator(SpecOperator):
    """A stage after `plan`, which works from the frozen plan and not from the spec."""

    def planned(self, context: Context) -> "Run":
        from shardmill.pipeline.run import Ticket, resume

        ticket = Ticket.model_validate(context["ti"].xcom_pull(task_ids="plan", key="ticket"))
        return resume(ticket, self.worker())


class RangeOperator(StageOperator):
    """A stage that is mapped over ranges of chunks."""

    def __init__(self, *, chunks: Sequence[int], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.chunks = chunks  # the first and the last

    def share(self, run: "Run") -> list[int]:
        """Return the numbers of this task's chunks."""
        first, last = self.chunks
        return [chunk for chunk in run.plan.chunks if first <= chunk <= last]


class GenerateChunksOperator(RangeOperator):
    """Generate a range of chunks into the work folder."""

    def perform(self, context: Context) -> None:
        from shardmill.pipeline.staged import generate_chunks

        run = self.planned(context)
        generate_chunks(run, self.share(run), work_folder())


class EncodeShardsOperator(RangeOperator):
    """Encode a range of generated chunks into shards."""

    def perform(self, context: Context) -> None:
        from shardmill.pipeline.staged import encode_chunks

        run = self.planned(context)
        encode_chunks(run, self.share(run), work_folder())


class UploadOperator(RangeOperator):
    def __init__(self, *, destination: str, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.destination = destination

    def perform(self, context: Context) -> None:
        from shardmill.pipeline.staged import upload_chunks

        run = self.planned(context)
        self.links = {self.destination: run.destinations[self.destination].storage.link() or ""}
        upload_chunks(run, self.share(run), work_folder(), self.destination)


class UploadToFolderOperator(UploadOperator):
    """Copy a range's shards to a folder, where they wait to be published."""


class UploadToGcsOperator(UploadOperator):
    """Upload a range's shards to a bucket, where they wait to be published."""

    operator_extra_links = (BucketLink(),)


class UploadToHubOperator(UploadOperator):
    """Upload a range's shards to the run's staging branch on the Hub."""

    operator_extra_links = (RepoLink(),)


class BuildOperator(RangeOperator):
    """Generate, encode and upload a range of chunks, holding only a few shards on disk."""

    def perform(self, context: Context) -> None:
        from shardmill.pipeline.build import build

        run = self.planned(context)
        build(run, self.share(run), work_folder())


class VerifyOperator(StageOperator):
    """Check row counts, checksums, schemas and size ratios at every destination."""

    def perform(self, context: Context) -> None:
        from shardmill.pipeline.verify import verify_stored

        verify_stored(self.planned(context))


class PublishOperator(StageOperator):
    """Commit the partition at every destination, and read it back."""

    def __init__(self, *, kinds: dict[str, str], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        labels = {"gcs": "Bucket", "hub": "Hub commit"}
        self.operator_extra_links = [
            DestinationLink(key, labels[kind]) for key, kind in kinds.items() if kind in labels
        ]

    def perform(self, context: Context) -> dict[str, Any]:
        from shardmill.pipeline.publish import publish
        from shardmill.pipeline.staged import clean_up
        from shardmill.pipeline.verify import verify_stored

        run = self.planned(context)
        outcome = publish(run, verify_stored(run), work_folder())
        self.log.info("%s", outcome)
        if run.plan.is_trial:  # skipped, so that no asset event says that something was published
            clean_up(run, work_folder())
            raise AirflowSkipException("This was a trial.")
        self.links = outcome.links
        summary = outcome.model_dump(mode="json")
        for asset in self.outlets:
            context["outlet_events"][asset].extra = {
                key: summary[key] for key in ("partition", "changed", "rows", "snapshot")
            }
        return summary


class CleanupOperator(StageOperator):
    """Retire the run's receipts and empty its work folder."""

    def perform(self, context: Context) -> None:
        from shardmill.pipeline.staged import clean_up

        try:
            run = self.planned(context)
        except NotFoundError:
            self.log.info("An earlier try has already cleaned up.")
        else:
            clean_up(run, work_folder())


class _UpkeepOperator(SpecOperator):
    def repository(self) -> "shardmill.Repository":
        repository = shardmill.Repository(self.spec_file, _connect=credentials)
        if repository._is_unused():
            raise AirflowSkipException("Nothing has been published yet.")
        return repository


class AuditOperator(_UpkeepOperator):
    """Check a published dataset at all its destinations, and that they hold the same snapshot."""

    def perform(self, context: Context) -> None:
        found = self.repository().verify()
        found.raise_problems()
        self.log.info("%s", found)


class GcOperator(_UpkeepOperator):
    """Remove replaced shards and abandoned work, once they are a week old."""

    def perform(self, context: Context) -> None:
        for location, removed in self.repository().gc().items():
            self.log.info(
                "%s: removed %d files and %d abandoned runs.", location, len(removed.files), len(removed.runs)
            )
