"""Streaming mode: generate, encode and upload chunks, overlapped, deleting as it goes."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from shardmill.metadata.manifest import Receipt
from shardmill.parquet.writing.shards import Encoded
from shardmill.pipeline.generate import Generation
from shardmill.pipeline.processes import Processes
from shardmill.pipeline.run import Run
from shardmill.pipeline.upload import Uploader
from shardmill.pipeline.write import encode
from shardmill.runtime.progress import Progress
from shardmill.runtime.scratch import scratch
from shardmill.runtime.units import counted


@dataclass(frozen=True)
class Built:
    receipts: dict[int, Receipt]  # by chunk
    reused: int  # how many of them were finished already


def build(run: Run, chunks: Sequence[int], work: Path | None = None, processes: int = 1) -> Built:
    """Make those of the chunks that are not finished already, and send them to every destination."""
    plan = run.plan
    run.take_turns(chunks)
    stagings = list(run.stagings.values())
    receipts = run.journal().sound_receipts(plan, chunks)
    reused = len(receipts)
    if reused:
        run.progress(
            Progress(f"Reusing {reused:,} of {counted(len(chunks), 'chunk')}, finished earlier.", reused, len(chunks))
        )

    def send(chunk: int, encoded: Encoded) -> None:
        uploader.send(chunk, encoded.shard, encoded.file)

    def finish(receipt: Receipt) -> None:
        if len(receipts) == reused and len(plan.source.chunks) > 1:
            run.warn_of_size(receipt)
        receipts[receipt.chunk] = receipt
        uploader.finish(receipt)
        run.progress(pace.finished(receipt.chunk, receipt.rows))

    with (
        scratch(work) as folder,
        Uploader(stagings, plan.attempt, plan.settings.transfers, delete_sent=True) as uploader,
    ):
        for staging in stagings:
            run.copy_reused(receipts.values(), staging, folder)
        pace = run.pace(chunks, receipts)
        missing = [index for index in chunks if index not in receipts]
        if processes > 1:
            Processes(run, folder, send, finish).make(missing, processes)
        else:
            for index in missing:
                with closing(Generation(run, index)) as rows:
                    finish(encode(run, index, rows, rows.tally, folder, partial(send, index)))
    return Built(receipts, reused)
