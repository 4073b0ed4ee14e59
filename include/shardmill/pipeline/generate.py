"""Generating: one chunk's rows from the source, shaped, checked against the dataset's schema, and split."""

import logging
from collections import Counter, defaultdict
from collections.abc import Generator, Iterator

import pyarrow as pa

from shardmill.arrow import schemas
from shardmill.arrow.digests import Digest
from shardmill.arrow.row_sums import add_row_sums, sum_rows
from shardmill.convert.normalizer import Normalizer
from shardmill.errors import CheckError, DataError, RowError
from shardmill.metadata.deletions import divide_rows
from shardmill.metadata.ledger import pack_keys
from shardmill.metadata.manifest import Dependencies, Loss
from shardmill.metadata.paths import is_named_like_the_folders
from shardmill.metadata.records import Record
from shardmill.names import short_hash
from shardmill.pipeline.run import Run
from shardmill.pipeline.splits import SplitTables, split_by_key, split_rows
from shardmill.runtime.threads import ThreadPool
from shardmill.sources.source import Report
from shardmill.storage.local_files import LocalNames

log = logging.getLogger(__name__)

ColumnDescriptions = list[tuple[str, str, str]]


class Tally(Record):
    """What the source gave, as counted before any encoding."""

    rows: int
    row_sum: int  # taken before the rows were split, or cut into row groups
    contents: dict[str, str]  # by split
    left_out: dict[str, dict[str, int]] = {}  # by split and rule, how many of the rows have been deleted
    left_out_sum: int = 0  # their share of the row sum
    losses: dict[str, Loss]
    fits_float32: tuple[str, ...]
    depends_on: Dependencies
    skipped: str = ""  # as in `Receipt`
    without_rows: str = ""


class Generation:
    """Iterate it once for (split, table) pairs; then ask for its tally. Close it, since a generator may be running."""

    def __init__(self, run: Run, index: int) -> None:
        self._run = run
        self._plan = run.plan
        self._index = index
        settings = run.plan.settings
        may_differ = run.plan.source.columns_may_differ or settings.allow_new_columns
        self._normalizer = Normalizer(settings.columns, may_differ, run.plan.known_types)
        self._digests: dict[str, Digest] = defaultdict(Digest)
        self._rows = 0
        self._row_sum = 0
        self._left_out: dict[str, Counter[str]] = defaultdict(Counter)
        self._left_out_sum = 0
        self._report = Report(run.plan.intake.most_skipped > 0, run.plan.intake.check_skips)
        self._tables = self._read()
        self._digester = ThreadPool(1, "digest")
        self._digesting = self._digester.submit(lambda: None)

    def close(self) -> None:
        with self._digester:
            self._tables.close()

    def _read(self) -> Generator[tuple[str | None, pa.Table], None, None]:
        if self._index in self._plan.pinned:
            raise CheckError(
                f"chunk {self._index} of partition {self._plan.partition} is damaged, and its inputs are not as they "
                "were, so it cannot be made again.",
                "Sync the partition from another destination, or run with --force.",
            )
        yield from self._run.read_chunk(self._index, self._normalizer, self._report)
        if self._plan.upstream:
            self._plan.upstream.check_unchanged(self._plan.partition, self._run.worker.connect)

    def __iter__(self) -> Iterator[tuple[str, pa.Table]]:
        for own_split, table in self._checked_tables():
            splits = [(own_split, table)] if own_split else list(self._split(table))
            self._digesting.result()
            self._digesting = self._digester.submit(self._digest, table, splits)
            yield from self._without_deleted_rows(splits)
            self._rows += len(table)
        self._normalizer.finish(f"chunk {self._index}")
        for name in sorted(self._normalizer.url_columns):
            log.warning(
                "column %s names media by URL. The URLs are stored, and nothing is fetched.", schemas.quoted(name)
            )

    def _checked_tables(self) -> Iterator[tuple[str | None, pa.Table]]:
        checked_schema = None
        for own_split, table in self._tables:
            if table.schema != checked_schema:
                self._check_drift(table.schema)
                checked_schema = table.schema
            yield own_split, table

    def _without_deleted_rows(self, splits: list[tuple[str, pa.Table]]) -> SplitTables:
        """This comes after splitting, so that no other row changes its position, and with it its split."""
        for split, rows in splits:
            kept, left_out = divide_rows(rows, self._plan.deletions)
            for rule, deleted in left_out.items():
                self._left_out[split][rule] += len(deleted)
                self._left_out_sum = add_row_sums(self._left_out_sum, sum_rows(deleted))
            if len(kept) or not left_out:
                yield split, kept

    def _digest(self, table: pa.Table, splits: list[tuple[str, pa.Table]]) -> None:
        self._row_sum = add_row_sums(self._row_sum, sum_rows(table))
        for split, rows in splits:
            digest = self._digests[split]
            if split not in self._plan.contents:  # or else `push` has digested these rows already
                digest.update(rows)

    def _split(self, table: pa.Table) -> SplitTables:
        settings = self._plan.settings
        if settings.split_by is None:
            seed = int(short_hash("splits", self._plan.partition, self._index), 16)
            return split_rows(table, settings.splits, seed, self._rows)
        try:
            return split_by_key(table, settings.splits, settings.split_by)
        except DataError as error:
            row = self._rows + (error.row if isinstance(error, RowError) else 0)
            raise DataError(f"chunk {self._index}, row {row}: {error}") from None

    def tally(self) -> Tally:
        self._digesting.result()
        normalizer, tokens = self._normalizer, self._plan.settings.tokens
        fingerprinted, columns = self._plan.contents, describe_columns(normalizer.schema)
        contents = {
            split: chunk_content(fingerprinted.get(split) or digest.name(), columns, tokens.column if tokens else None)
            for split, digest in self._digests.items()
        }
        inherited = self._plan.source.inherited_losses
        losses = normalizer.losses | {name: loss.then(normalizer.losses.get(name)) for name, loss in inherited.items()}
        embedded = normalizer.embedded_files.record(LocalNames(self._run.worker.folder, self._plan.source.roots))
        return Tally(
            rows=self._rows,
            row_sum=self._row_sum,
            contents=contents,
            left_out={split: dict(counts) for split, counts in self._left_out.items()},
            left_out_sum=self._left_out_sum,
            losses=losses,
            fits_float32=normalizer.fits_float32,
            depends_on=Dependencies(modules=dict(self._report.modules), embedded=embedded),
            skipped=pack_keys(self._report.skipped),
            without_rows=pack_keys(self._report.without_rows),
        )

    def _check_drift(self, schema: pa.Schema) -> None:
        """Refuse before anything is uploaded. A column that some input files lack is judged once all have been seen."""
        plan = self._plan
        for name in set(filter(is_named_like_the_folders, schema.names)) - set(plan.columns_like_the_folders):
            raise DataError(
                f"column {schemas.quoted(name)} is named like the dataset's folders, so DuckDB and Polars would give "
                "the folder's name in place of its values.",
                f"Give it another name. For files, `rename: {{{name}: NEW}}` or --rename {name}=NEW does that.",
            )
        for location, stored in plan.dataset_schemas.items():
            known = schemas.load(stored)
            where = f"{location}: partition {plan.partition} does not fit the dataset"
            ours = schemas.unify([known, schema], where, grow=True) if plan.source.columns_may_differ else schema
            schemas.unify([known, ours], where, plan.settings.allow_new_columns)


def chunk_content(digest: str, columns: ColumnDescriptions, tokens_column: str | None) -> str:
    """Name what one split of a chunk holds: its values, its columns, and the column whose tokens are counted."""
    return short_hash(digest, columns, tokens_column)


def describe_columns(schema: pa.Schema | None) -> ColumnDescriptions:
    return sorted((field.name, schemas.describe(field.type), str(field.metadata)) for field in schema or ())
