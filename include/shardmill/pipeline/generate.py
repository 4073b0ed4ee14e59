"""Generating: one chunk's rows from the source, shaped, checked against the dataset's schema, and split."""

import logging
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import pyarrow as pa

from shardmill.metadata.manifest import Loss
from shardmill.metadata.records import Record
from shardmill.names import short_hash
from shardmill.pipeline.plan import Run
from shardmill.sources.files import FileReader
from shardmill.sources.generators import Chunk, chunk_seed, generated
from shardmill.sources.inputs import Input, input_file
from shardmill.sources.shaper import Shaper
from shardmill.sources.splits import split_rows
from shardmill.spec import Column
from shardmill.tables import schemas
from shardmill.tables.values import Digest

log = logging.getLogger(__name__)


class Tally(Record):
    """What the source gave, as counted before any encoding."""

    rows: int
    contents: dict[str, str]  # by split
    losses: dict[str, Loss]
    wide: tuple[str, ...]


class Generation:
    """Iterate it once for (split, table) pairs; then ask for its tally."""

    def __init__(self, run: Run, index: int) -> None:
        self._run, self._index, plan = run, index, run.plan
        self._from_files = bool(plan.inputs)
        self._shaper = Shaper(plan.settings.columns, self._from_files or plan.settings.allow_new_columns)
        self._digests: dict[str, Digest] = defaultdict(Digest)
        self._rows = 0

    def __iter__(self) -> Iterator[tuple[str, pa.Table]]:
        plan, checked = self._run.plan, None
        seed = int(short_hash("splits", plan.partition, self._index), 16)
        for named, table in self._tables():
            if table.schema != checked:
                self._check_drift(checked := table.schema)
            for split, rows in split_rows(table, {named: 1} if named else plan.settings.splits, seed, self._rows):
                self._digests[split].update(rows)
                yield split, rows
            self._rows += len(table)
        self._shaper.finish(f"chunk {self._index}")

    def tally(self) -> Tally:
        settings = self._run.plan.settings
        columns = [
            (field.name, schemas.describe(field.type), str(field.metadata)) for field in self._shaper.schema or ()
        ]
        tokens = settings.tokens and settings.tokens.column
        contents = {
            split: short_hash(digest.name(), sorted(columns), tokens) for split, digest in self._digests.items()
        }
        return Tally(rows=self._rows, contents=contents, losses=self._shaper.losses, wide=self._shaper.wide)

    def _tables(self) -> Iterator[tuple[str | None, pa.Table]]:
        run, plan = self._run, self._run.plan
        if self._from_files:
            known = schemas.load(plan.input_schema) if plan.input_schema else None
            files = plan.inputs[self._index]
            reader = file_reader(run, plan.settings.columns)
            if known is not None and not reader.infers:
                self._shaper.schema = known
            schema = reader.infer(input_file(file, run.credentials) for file in files) if known is None else known
            for file in files:
                yield from ((file.split, table) for table in file_tables(run, reader, file, schema, self._shaper))
            return
        batches = run.rows
        if plan.source:
            chunk = Chunk(self._index, plan.partition, chunk_seed(plan.partition, self._index), run.params)
            batches = generated(run.generator, chunk)
        reused = not isinstance(batches, Sequence)
        yield from ((None, table) for table in self._shaper.shape(batches, f"chunk {self._index}", Path(), copy=reused))

    def _check_drift(self, schema: pa.Schema) -> None:
        """Before anything is uploaded. A column that some input files lack is judged once all have been seen."""
        plan = self._run.plan
        if plan.dataset_schema:
            known, where = schemas.load(plan.dataset_schema), f"partition {plan.partition} does not fit the dataset"
            if self._from_files:
                schema = schemas.unified([known, schema], where, grow=True)
            schemas.unified([known, schema], where, plan.settings.allow_new_columns)


def file_reader(run: Run, columns: Mapping[str, Column]) -> FileReader:
    assert run.plan.source and run.plan.source.format
    return FileReader(run.plan.source.format, run.plan.source, columns)


def file_tables(
    run: Run, reader: FileReader, planned: Input, schema: pa.Schema | None, shaper: Shaper
) -> Iterator[pa.Table]:
    file = input_file(planned, run.credentials)
    table = None
    for table in shaper.shape(reader.read(file, schema), file.name, file.folder, copy=False):
        yield table
    if table is None:
        log.warning("%s holds no rows.", file.name)
