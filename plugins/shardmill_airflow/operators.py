"""One operator for each stage. Each only translates between Airflow and the library.

The library is imported inside `perform`, which keeps pyarrow and the clients out of DAG parsing.
"""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from airflow.sdk import BaseOperator, BaseSensorOperator, Context, XComArg
from airflow.sdk.exceptions import AirflowFailException, AirflowSensorTimeout, AirflowSkipException

from shardmill.errors import (
    CheckError,
    DataError,
    GeneratorError,
    NotFoundError,
    RemovalError,
    ShardmillError,
    SpecError,
    TransientError,
)
from shardmill.locations import Location
from shardmill.runtime.stopping import Stopped
from shardmill.spec import Spec, load_spec
from shardmill_airflow.events import emit
from shardmill_airflow.form import Request, read_request
from shardmill_airflow.hooks import credentials
from shardmill_airflow.links import BucketLink, DestinationLink, RepoLink
from shardmill_airflow.published import last_publish, note_publish
from shardmill_airflow.runs import check_timetable, label_task, partition_of, rendered_partition, work_folder

if TYPE_CHECKING:
    from shardmill.pipeline.run import Run
    from shardmill.sources.source import Worker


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
            with quiet_hub_client(), self.failing_clearly():
                return self.perform(context)
        except Stopped:
            raise TransientError("The task was stopped. Its next try goes on from the finished chunks.") from None
        finally:
            self._is_running = False

    @contextmanager
    def failing_clearly(self) -> Iterator[None]:
        """Log the cause of a failure by itself, above the traceback, and have only a transient one retried."""
        try:
            yield
        except ShardmillError as error:
            advice = self.advice_on(error)
            message = f"{str(error).removesuffix('.')}. {advice}" if advice else str(error)
            self.log.error("%s", message)
            self.note_failure(error)
            if isinstance(error, TransientError):
                raise
            raise AirflowFailException(message) from None

    def advice_on(self, error: ShardmillError) -> str | None:
        return None

    def note_failure(self, error: ShardmillError) -> None:
        """Leave word for `status`."""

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
        from shardmill.sources.source import Worker

        return Worker(Path(self.spec_file).parent, credentials)


class RequestReader(SpecOperator):
    """A task that finds out what its run asks for: from the form in a spec's DAG, or from `partition` in a group."""

    template_fields: Sequence[str] = ("partition",)

    def __init__(
        self,
        *,
        has_form: bool = False,
        is_trial: bool = False,
        users_params: Sequence[str] = (),
        partition: str | XComArg | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self._failing: tuple[Location, str] | None = None  # the primary and the partition, once they are known
        self.has_form = has_form
        self.is_trial = is_trial
        self.users_params = users_params
        self.partition = partition
        self._has_partition = partition is not None  # rendering may turn it into None
        self._is_chosen_by_task = isinstance(partition, XComArg)

    def request(self, spec: Spec, context: Context) -> tuple[str, Request]:
        """Return the run's partition, and what else it asks for."""
        run = context["dag_run"]
        if self.has_form:
            request = read_request(spec, run, self.is_trial, self.users_params)
            return partition_of(spec, run, request.partition), request
        partition = partition_of(spec, run, rendered_partition(self.partition) if self._has_partition else None)
        if not self._is_chosen_by_task:
            check_timetable(spec, self.dag, partition)
        return partition, Request()

    def note_failure(self, error: ShardmillError) -> None:
        from shardmill.pipeline.failures import remember_failure

        if self._failing and not self.is_trial:
            remember_failure(*self._failing, error)


class WaitForInputSensor(BaseSensorOperator, RequestReader):
    """Wait until the night's input files, or their marker, are there."""

    def __init__(self, *, skip_when_late: bool, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.skip_when_late = skip_when_late

    def execute(self, context: Context) -> Any:
        # Not `soft_fail`, which would also turn a refusal or a broken spec into a quiet skip.
        try:
            return super().execute(context)
        except AirflowSensorTimeout:
            if self.skip_when_late:
                raise AirflowSkipException("The input did not come in time.") from None
            raise

    def poke(self, context: Context) -> bool:
        from shardmill.inputs.waiting import awaited_input

        with self.failing_clearly():
            spec = self.spec()
            partition, _ = self.request(spec, context)
            awaited = awaited_input(spec.source, partition, credentials(spec.source.connection))
        if awaited:
            self.log.info("Waiting for %s", awaited)
        return awaited is None


class PlanOperator(RequestReader):
    """Check the destinations, freeze the work, and divide its chunks among tasks."""

    def perform(self, context: Context) -> list[list[int]]:
        from shardmill.pipeline.planning import plan_run
        from shardmill.pipeline.spec_plan import spec_plan

        spec = self.spec()
        partition, request = self.request(spec, context)
        self._failing = spec.primary.location, partition
        if request.params:
            overrides = json.dumps(request.params, ensure_ascii=False)
            self.log.info("This run overrides the spec's params with %s", overrides)
        draft = partial(
            spec_plan,
            spec,
            partition,
            self.worker(),
            params=request.params,
            replace=request.replace,
            force=request.force,
            keep_finished=request.keep_finished,
            limit=request.limit,
            spec_file=self.spec_file,
        )
        group = self.task_id.removesuffix("plan")  # two groups of one run must not share a work folder
        owner = f"{self.dag_id}/{group}{context['run_id']}"
        run = plan_run(draft, self.worker(), owner=owner, last_publish=last_publish(spec.name))
        context["ti"].xcom_push("ticket", run.ticket and run.ticket.model_dump(mode="json"))
        label_task(context, run.plan.partition)
        return [[chunks[0], chunks[-1]] for chunks in run.plan.ranges(spec.airflow.tasks)]


class StageOperator(SpecOperator):
    """A stage after `plan`, which works from the frozen plan and not from the spec."""

    def __init__(self, *, plan_task_id: str, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.plan_task_id = plan_task_id
        self._run: Run | None = None
        self._addresses: set[str] = set()  # of the plan's destinations, as far as they are known
        self._is_last_try = False

    def planned(self, context: Context) -> "Run":
        from shardmill.pipeline.run import Ticket, resume

        ticket = Ticket.model_validate(context["ti"].xcom_pull(task_ids=self.plan_task_id, key="ticket"))
        self._addresses = {ticket.destination.url}
        self._is_last_try = context["ti"].try_number > context["ti"].max_tries
        self._run = resume(ticket.model_copy(update={"spec_file": self.spec_file}), self.worker())
        self._addresses = {destination.url for destination in self._run.plan.settings.destinations.values()}
        return self._run

    def advice_on(self, error: ShardmillError) -> str | None:
        clear = f"clear the task `{self.plan_task_id}` with its downstream tasks."
        with suppress(SpecError):
            if old := self._addresses - {destination.url for destination in self.spec().destinations.values()}:
                return f"This run was planned for {min(old)}, which the spec no longer has. To use the new one, {clear}"
        is_users_to_mend = isinstance(error, SpecError | DataError | CheckError | GeneratorError)
        if is_users_to_mend and not isinstance(error, RemovalError):
            return f"After a change to the generator, or to the spec beyond `checks`, {clear}"
        return None

    def note_failure(self, error: ShardmillError) -> None:
        if self._run and (self._is_last_try or not isinstance(error, TransientError)):
            self._run.note_failure(error)


class RangeOperator(StageOperator):
    """A stage that is mapped over ranges of chunks."""

    def __init__(self, *, chunks: Sequence[int], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.chunks = chunks  # the first and the last

    def perform(self, context: Context) -> None:
        from shardmill.repo.staging import Turn
        from shardmill.runtime.timings import timings_text

        run, task, (first, last) = self.planned(context), context["ti"], self.chunks
        run.turn = Turn(task.map_index or 0, len(task.xcom_pull(task_ids=self.plan_task_id)))
        self.work_on(run, [chunk for chunk in run.plan.chunks if first <= chunk <= last])
        self.log.info("%s", timings_text(run.timings.seconds))

    def work_on(self, run: "Run", chunks: list[int]) -> None:
        raise NotImplementedError


class GenerateChunksOperator(RangeOperator):
    """Generate a range of chunks into the work folder."""

    def work_on(self, run: "Run", chunks: list[int]) -> None:
        from shardmill.pipeline.staged import generate_chunks

        generate_chunks(run, chunks, work_folder())


class EncodeShardsOperator(RangeOperator):
    """Encode a range of generated chunks into shards."""

    def work_on(self, run: "Run", chunks: list[int]) -> None:
        from shardmill.pipeline.staged import encode_chunks

        encode_chunks(run, chunks, work_folder())


class UploadOperator(RangeOperator):
    def __init__(self, *, destination: str, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.destination = destination

    def work_on(self, run: "Run", chunks: list[int]) -> None:
        from shardmill.pipeline.staged import upload_chunks

        self.links = {self.destination: run.destinations[self.destination].storage.link() or ""}
        upload_chunks(run, chunks, work_folder(), self.destination)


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

    def work_on(self, run: "Run", chunks: list[int]) -> None:
        from shardmill.pipeline.work import work

        work(run, chunks, work_folder=work_folder())


class VerifyOperator(StageOperator):
    """Check row counts, checksums, schemas and size ratios at every destination."""

    def perform(self, context: Context) -> None:
        from shardmill.pipeline.publish import publish
        from shardmill.pipeline.verify_run import verify

        run = self.planned(context)
        verified = verify(run)
        if run.plan.is_trial:
            self.log.info("%s", publish(run, verified))


class PublishOperator(StageOperator):
    """Commit the partition at every destination, and read it back."""

    def __init__(self, *, link_labels: dict[str, str | None], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.operator_extra_links = [DestinationLink(key, label) for key, label in link_labels.items() if label]

    def perform(self, context: Context) -> dict[str, Any]:
        from shardmill.pipeline.last_publish import LastPublish, remember_publish
        from shardmill.pipeline.publish import publish
        from shardmill.pipeline.verify_run import verify

        run = self.planned(context)
        outcome = publish(run, verify(run), work_folder())
        self.log.info("%s", outcome)
        self.links = outcome.links
        summary = outcome.model_dump(mode="json")
        emit(context, self.outlets[0].name, summary)
        partitions = len(run.primary.current_snapshot().head.partitions)
        published = LastPublish(partition=outcome.partition, rows=outcome.rows, partitions=partitions)
        note_publish(self.outlets[0].name, published)
        remember_publish(run.primary.location, published)
        label_task(context, outcome.partition)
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
