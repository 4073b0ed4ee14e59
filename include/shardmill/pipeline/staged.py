"""Staged mode: the same stages as separate steps, which hand a chunk on through a work folder that all workers see."""

import shutil
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from pathlib import Path

import pyarrow as pa

from shardmill.errors import SpecError, StoreError, disk_errors
from shardmill.metadata.manifest import Receipt
from shardmill.metadata.records import Record
from shardmill.pipeline.generate import Generation, Tally
from shardmill.pipeline.journal import owner_of
from shardmill.pipeline.run import Run
from shardmill.pipeline.upload import Uploader
from shardmill.pipeline.write import encode
from shardmill.runtime.progress import Progress
from shardmill.runtime.scratch import scratch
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
    pace = run.pace(chunks, reused)
    for index in chunks:
        folder = _chunk_folder(run, work, index)
        if index in reused:
            continue
        with disk_errors(work), closing(Generation(run, index)) as rows:
            _fresh(folder / _TABLES)
            written = 0
            for number, (split, table) in enumerate(rows):
                written += table.nbytes
                _check_room(run, work, index, written, table.nbytes)
                with pa.ipc.new_stream(folder / _TABLES / f"{number:09d}", table.schema) as writer:
                    for batch in table.to_batches():
                        writer.write_batch(batch, custom_metadata={"split": split})
            tally = rows.tally()
            _save(folder / _TALLY, tally)
        run.progress(pace.finished(index, tally.rows))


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
    for index, folder in _local_chunks(run, chunks, work).items():
        with disk_errors(work):
            if not (folder / _RECEIPT).exists():
                receipt = _encode_chunk(run, index, folder)
                if index == chunks[0]:
                    run.warn_of_size(receipt)
            shutil.rmtree(folder / _TABLES, ignore_errors=True)


def _encode_chunk(run: Run, index: int, folder: Path) -> Receipt:
    def tables() -> Iterator[tuple[str, pa.Table]]:
        for file in sorted((folder / _TABLES).iterdir()):
            with pa.OSFile(str(file)) as source:
                for batch, metadata in pa.ipc.open_stream(source).iter_batches_with_custom_metadata():
                    yield metadata[b"split"].decode(), pa.table(batch)

    tally = Tally.parse((folder / _TALLY).read_bytes(), str(folder / _TALLY))
    shards = _fresh(folder / _SHARDS)
    receipt = encode(
        run, index, tables(), lambda: tally, shards, lambda new: new.file.replace(shards / new.shard.sha256)
    )
    _save(folder / _RECEIPT, receipt)
    return receipt


def upload_chunks(run: Run, chunks: Sequence[int], work: Path, destination: str) -> None:
    run.take_turns(chunks)
    staging, local = run.stagings[destination], _local_chunks(run, chunks, work)
    with Uploader([staging], run.plan.attempt, run.plan.settings.transfers, delete_sent=False) as uploader:
        for folder in local.values():
            with disk_errors(work):
                receipt = Receipt.parse((folder / _RECEIPT).read_bytes(), str(folder / _RECEIPT))
            for shard in receipt.shards:
                uploader.send(receipt.chunk, shard, folder / _SHARDS / shard.sha256)
            uploader.finish(receipt)
            run.progress(Progress(f"Sending {counted(len(receipt.shards), 'shard')} to {staging.storage.location}."))
    if len(local) < len(chunks):
        reused = [
            receipt for index, receipt in run.journal().sound_receipts(run.plan, chunks).items() if index not in local
        ]
        with scratch(work) as folder:
            run.copy_reused(reused, staging, folder)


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
