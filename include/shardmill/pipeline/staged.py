"""Staged mode: the engine's halves and the uploads as separate tasks, with a shared work folder between them."""

import shutil
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar

import pyarrow as pa

from shardmill.errors import SpecError, StoreError, disk_errors
from shardmill.metadata.manifest import Receipt, Shard
from shardmill.metadata.records import Record
from shardmill.pipeline.checks import warn_of_size
from shardmill.pipeline.engine import Encoder, generate
from shardmill.pipeline.journal import owner_of
from shardmill.pipeline.run import Run
from shardmill.pipeline.tally import Tally
from shardmill.runtime.progress import Pace, Progress
from shardmill.runtime.scratch import scratch
from shardmill.runtime.stages import Stages
from shardmill.runtime.units import counted, human_size

# A step's record is written last, so a folder without it is a fragment and is made again.
_TALLY, _RECEIPT = "tally.json", "receipt.json"
_TABLES, _SHARDS = "tables", "shards"


def work_folder(run: Run, work: Path) -> Path:
    """One for each Airflow run, however often it is planned."""
    return work / owner_of(run.plan.attempt)


def _chunk_folder(run: Run, work: Path, index: int) -> Path:
    return work_folder(run, work) / run.plan.attempt / str(index)


def generate_chunks(run: Run, chunks: Sequence[int], work: Path) -> None:
    finished = run.journal().sound_receipts(run.plan, chunks)
    reused = {index for index in chunks if index in finished or (_chunk_folder(run, work, index) / _TALLY).exists()}
    with Stages(run.timings) as stages:
        if missing := [index for index in chunks if index not in reused]:
            generate(run, missing, stages, _WorkFolder(run, work, run.pace(chunks, reused)))


@dataclass
class _WorkFolder:
    """Stands in the engine for the next step, as the sink of rows or of shards."""

    compares_rows: ClassVar[bool] = False

    run: Run
    work: Path
    pace: Pace
    tables: Counter[int] = field(default_factory=Counter)  # by chunk, so far
    sizes: Counter[int] = field(default_factory=Counter)

    def add(self, chunk: int, split: str, table: pa.Table, given: object) -> None:
        with disk_errors(self.work):
            file = self._tables(chunk) / f"{self.tables[chunk]:09d}"
            self.tables[chunk] += 1
            self.sizes[chunk] += table.nbytes
            _check_room(self.run, self.work, chunk, self.sizes[chunk], table.nbytes)
            with pa.ipc.new_stream(file, table.schema) as writer:
                for batch in table.to_batches():
                    writer.write_batch(batch, custom_metadata={"split": split})

    def end(self, chunk: int, tally: Tally) -> None:
        with disk_errors(self.work):
            _save(self._tables(chunk).with_name(_TALLY), tally)
        self.run.progress(self.pace.finished(chunk, tally.receipt.rows))

    def send(self, chunk: int, shard: Shard, file: Path) -> None:
        with disk_errors(self.work):
            file.replace(_chunk_folder(self.run, self.work, chunk) / _SHARDS / shard.sha256)

    def finish(self, receipt: Receipt) -> None:
        folder = _chunk_folder(self.run, self.work, receipt.chunk)
        with disk_errors(self.work):
            _save(folder / _RECEIPT, receipt)
        shutil.rmtree(folder / _TABLES, ignore_errors=True)
        if receipt.chunk == self.run.plan.chunks[0]:
            warn_of_size(self.run.plan, receipt)

    def _tables(self, chunk: int) -> Path:
        folder = _chunk_folder(self.run, self.work, chunk) / _TABLES
        return folder if self.tables[chunk] else _fresh(folder)


def _check_room(run: Run, work: Path, index: int, chunk_bytes: int, next_bytes: int) -> None:
    """Judge the whole partition by this chunk, so as to stop in the first minute and not when the disk is full."""
    free = shutil.disk_usage(work).free
    source = run.plan.source
    to_make = set(run.plan.chunks) - {receipt.chunk for receipt in run.plan.kept}
    needed = chunk_bytes * sum(map(source.weight, to_make)) // max(1, source.weight(index))
    if needed < free:
        return
    own = 0
    for file in work_folder(run, work).rglob("*"):
        with suppress(FileNotFoundError):  # another worker's step has moved on
            own += file.stat().st_size
    if needed > free + own or next_bytes > free:
        raise SpecError(
            f"partition {run.plan.partition} needs about {human_size(needed)} in the work folder {work}, which has "
            f"{human_size(free + own)}. Set `mode: streaming`, which holds only a few shards at a time."
        )


def encode_chunks(run: Run, chunks: Sequence[int], work: Path) -> None:
    local = _local_chunks(run, chunks, work)
    with scratch(work) as shards, Stages(run.timings) as stages, disk_errors(work), run.timings.waiting_for("reading"):
        encoder = Encoder(run, stages, shards, _WorkFolder(run, work, run.pace(chunks, ())))
        for index, folder in local.items():
            if not (folder / _RECEIPT).exists():
                _fresh(folder / _SHARDS)
                for file in sorted((folder / _TABLES).iterdir()):
                    stages.raise_any_failure()
                    with pa.OSFile(str(file)) as source:
                        for batch, metadata in pa.ipc.open_stream(source).iter_batches_with_custom_metadata():
                            encoder.add(index, metadata[b"split"].decode(), pa.table(batch))
                encoder.end(index, Tally.parse((folder / _TALLY).read_bytes(), str(folder / _TALLY)))


def upload_chunks(run: Run, chunks: Sequence[int], work: Path, key: str) -> None:
    def finished(receipt: Receipt) -> None:
        run.progress(Progress(f"Sending {counted(len(receipt.shards), 'shard')} to {run.destinations[key].location}."))

    local = _local_chunks(run, chunks, work)
    with run.uploader([key], finished, delete_sent=False) as uploader:
        for folder in local.values():
            with disk_errors(work):
                receipt = Receipt.parse((folder / _RECEIPT).read_bytes(), str(folder / _RECEIPT))
            for shard in receipt.shards:
                uploader.send(receipt.chunk, shard, folder / _SHARDS / shard.sha256)
            uploader.finish(receipt)
    if reused := [index for index in chunks if index not in local]:
        with scratch(work) as folder:
            run.copy_to_replicas(run.journal().sound_receipts(run.plan, reused).values(), [key], folder)


def clean_up(run: Run, work: Path) -> None:
    shutil.rmtree(work_folder(run, work), ignore_errors=True)
    run.retire()


def _local_chunks(run: Run, chunks: Sequence[int], work: Path) -> dict[int, Path]:
    """The chunks that are in the work folder. Any other must have been finished by an earlier attempt."""
    folders = {index: _chunk_folder(run, work, index) for index in chunks}
    local = {index: folder for index, folder in folders.items() if (folder / _TALLY).exists()}
    absent = folders.keys() - local.keys()
    lost = absent - run.journal().sound_receipts(run.plan, chunks).keys() if absent else absent
    if lost:
        raise StoreError(
            f"chunk {min(lost)} is not in the work folder {work}. Staged mode needs one that all workers see: "
            "point SHARDMILL_WORK at a shared folder, or set `mode: streaming`."
        )
    return local


def _fresh(folder: Path) -> Path:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    return folder


def _save(file: Path, record: Record) -> None:
    file.with_suffix(".partial").write_bytes(record.dump())
    file.with_suffix(".partial").replace(file)
