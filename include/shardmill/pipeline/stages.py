"""The stages after the plan, one after another on this machine."""

from shardmill.errors import CheckError, DataError, GeneratorError, SpecError
from shardmill.pipeline.journal import record_failure
from shardmill.pipeline.publication import Publication, Publish
from shardmill.pipeline.publish import Outcome, publish
from shardmill.pipeline.run import Run
from shardmill.pipeline.streaming import build
from shardmill.pipeline.verify_run import verify


def complete(run: Run, processes: int = 1, publication: Publish = Publication) -> Outcome:
    try:
        built = build(run, run.plan.chunks, processes=processes)
        run.plan.check_same_code(built.receipts.values())
        outcome = publish(run, verify(run, built.receipts), reused_chunks=built.reused, publication=publication)
    except (GeneratorError, DataError, CheckError, SpecError) as error:  # a store that has failed would take no note
        record_failure(run.primary_staging, run.plan, error)
        raise
    run.retire()
    return outcome
