"""The second step: making those of a task's chunks that are not finished already."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from shardmill.metadata.manifest import Receipt
from shardmill.pipeline.checks import Twins, warn_of_size
from shardmill.pipeline.engine import make_chunks
from shardmill.pipeline.plan import Plan
from shardmill.pipeline.processes import Channel, Processes
from shardmill.pipeline.run import Run
from shardmill.runtime.progress import Progress
from shardmill.runtime.scratch import scratch
from shardmill.runtime.units import counted
from shardmill.sources.source import Worker


def work(run: Run, chunks: Sequence[int], processes: int = 1, work_folder: Path | None = None) -> dict[int, Receipt]:
    """Have the chunks at every destination, and return the receipt of each."""
    with run.timings.waiting_for("plan"):
        receipts = run.journal().sound_receipts(run.plan, chunks)
    reused = run.reused_chunks = len(receipts)
    if reused:
        message = f"Reusing {reused:,} of {counted(len(chunks), 'chunk')}, finished earlier."
        run.progress(Progress(message, reused, len(chunks)))
    twins = Twins(run.plan, receipts.values())

    def finished(receipt: Receipt) -> None:
        if len(receipts) == reused:
            warn_of_size(run.plan, receipt)
        receipts[receipt.chunk] = receipt
        twins.check(receipt)
        run.progress(pace.finished(receipt.chunk, receipt.rows))

    with scratch(work_folder) as folder, run.uploader(run.stagings, finished, delete_sent=True) as uploader:
        run.copy_to_replicas(receipts.values(), run.stagings, folder)
        pace = run.pace(chunks, receipts)
        missing = [index for index in chunks if index not in receipts]
        if missing and processes > 1:
            task = partial(_make_in_process, run.plan, run.worker)
            Processes(task, folder, uploader, run.progress, run.timings, run.latest_rules).make(missing, processes)
        elif missing:
            make_chunks(run, missing, folder, uploader)
    return receipts


def _make_in_process(
    plan: Plan, worker: Worker, number: int, chunks: Iterable[int], folder: Path, channel: Channel
) -> None:
    run = Run(plan, {}, replace(worker, number=number), channel.put_nowait, timings=channel.timings)
    run.latest_rules = channel.rules
    make_chunks(run, chunks, folder, channel)
