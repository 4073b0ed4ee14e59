"""A whole run in one process."""

from collections.abc import Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from shardmill.pipeline.build import build
from shardmill.pipeline.plan import Run, begin, claim_all, draft_plan
from shardmill.pipeline.publish import Outcome, publish
from shardmill.pipeline.receipts import retire
from shardmill.pipeline.verify import verify
from shardmill.spec import load_spec


def run_spec(
    path: Path,
    partition: str | None = None,
    *,
    params: Mapping[str, Any] | None = None,
    force: bool = False,
    limit: int | None = None,
) -> Outcome:
    spec = load_spec(path)
    partition = spec.partition(partition, datetime.now(UTC))
    run = draft_plan(spec, path.resolve().parent, partition, params=params, force=force, limit=limit)
    begin(run, claim_all(run))
    return complete(run)


def complete(run: Run) -> Outcome:
    receipts, reused = build(run, range(run.plan.chunks))
    manifest, warnings = verify(run, receipts)
    outcome = publish(run, manifest)
    retire(run)
    return outcome.model_copy(update={"reused_chunks": reused, "warnings": tuple(warnings)})
