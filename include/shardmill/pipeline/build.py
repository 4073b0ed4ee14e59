"""Streaming mode: generate, encode and upload one chunk after another, overlapped, deleting as it goes."""

import logging
from pathlib import Path

from shardmill.metadata.manifest import Receipt
from shardmill.pipeline.encode import encode
from shardmill.pipeline.generate import Generation
from shardmill.pipeline.plan import Run
from shardmill.pipeline.receipts import level_with_first, reusable_receipts
from shardmill.pipeline.upload import Uploader
from shardmill.scratch import scratch

log = logging.getLogger(__name__)


def build(run: Run, chunks: range, work: Path | None = None) -> tuple[dict[int, Receipt], int]:
    """Returns the receipts of all these chunks, and how many of them an earlier attempt had left."""
    plan, stagings = run.plan, list(run.stagings.values())
    receipts = reusable_receipts(run, chunks)
    if reused := len(receipts):
        log.info("Reusing %d of %d chunks from an earlier attempt.", reused, len(chunks))
    with (
        scratch(work) as folder,
        Uploader(stagings, plan.attempt, plan.settings.transfers, delete_sent=True) as uploader,
    ):
        for staging in stagings:
            level_with_first(run, staging, receipts.values(), folder)
        for index in chunks:
            if index not in receipts:
                rows = Generation(run, index)
                receipts[index] = encode(
                    plan, index, rows, rows.tally, folder, lambda new: uploader.send(new.shard, new.file)
                )
                uploader.finish(receipts[index])
    return receipts, reused
