"""Accounting for every row of a chunk: what its source gave, and the receipt that finds the same in its shards."""

import logging
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from functools import reduce
from typing import NamedTuple

import pyarrow as pa

from shardmill.arrow import schemas
from shardmill.arrow.digests import Digest
from shardmill.arrow.row_sums import add_row_sums, sum_rows
from shardmill.convert.normalizer import Normalizer, Taken
from shardmill.errors import CheckError, DataError, RowError
from shardmill.metadata.deletions import Deletions, check_classes_known, check_rules_apply, divide_rows
from shardmill.metadata.ledger import pack_keys
from shardmill.metadata.manifest import Dependencies, Loss, Part, Receipt
from shardmill.metadata.paths import is_named_like_the_folders
from shardmill.metadata.records import Record
from shardmill.names import short_hash
from shardmill.parquet.writing.shards import Encoded
from shardmill.pipeline.column_checks import check_chunk
from shardmill.pipeline.given_rows import GivenSlice
from shardmill.pipeline.plan import Plan
from shardmill.pipeline.run import Run
from shardmill.pipeline.splits import SplitTables, split_by_key, split_rows
from shardmill.runtime.units import counted
from shardmill.sources.source import Report
from shardmill.storage.local_files import LocalNames

log = logging.getLogger(__name__)

_GATHERED_BYTES, _MOST_WAITING = 1_000_000, 200
ColumnDescriptions = list[tuple[str, str, str]]


class Tally(Record):
    """What the source gave, as counted before any encoding."""

    receipt: Receipt  # whose splits have as yet no shards
    row_sum: int  # taken before the rows were split, or cut into row groups, and less those that were left out
    losses: dict[str, Loss]


class Joined(NamedTuple):
    table: pa.Table
    own_split: str | None  # if the source decides that
    first_row: int


class Divided(NamedTuple):
    """A table among the splits."""

    splits: list[tuple[str, pa.Table]]
    kept: list[tuple[str, pa.Table]]  # without the rows that the dataset has deleted
    left_out: list[tuple[str, str, pa.Table]]  # by split and rule
    row_sum: int  # of the whole table
    given: GivenSlice | None = None  # if no row is selected, and the rows are to be compared with the source's own


class ChunkRows:
    """One chunk's rows before they are encoded. `cast` and `divide` are for any thread; the rest go in order."""

    def __init__(self, run: Run, index: int, may_compare: bool) -> None:
        self._run = run
        self._plan = plan = run.plan
        if index in plan.pinned:
            raise CheckError(
                f"chunk {index} of partition {plan.partition} is damaged, and its inputs are not as they were, so it "
                "cannot be made again.",
                "Sync the partition from another destination, or run with --force.",
            )
        self.index = index
        self._may_have_twins = bool(plan.spec and not plan.inputs(index))  # which only the sum of its values shows
        self._may_compare = may_compare and len(plan.settings.splits) == 1 and not self._may_have_twins
        may_differ = plan.source.columns_may_differ or plan.settings.allow_new_columns
        self.normalizer = Normalizer(plan.settings.columns, may_differ, plan.known_types)
        self.report = Report(plan.intake.most_skipped > 0, plan.intake.check_skips, run.timings)
        self.rules: Deletions = plan.deletions  # and those made since, once they have been read
        self._own_split: str | None = None  # of the latest table
        self._schema = pa.schema([])
        self._waiting: list[pa.Table] = []
        self._waiting_bytes = 0
        self._digests: dict[str, Digest] = defaultdict(Digest)
        self._rows = 0
        self._row_sum = 0
        self._left_out: dict[str, Counter[str]] = defaultdict(Counter)
        self._left_out_sum = 0

    def obey(self, rules: Deletions) -> None:
        self.rules = {**self.rules, **rules}

    def cast(self, rows: Taken | pa.Table) -> Taken | pa.Table:
        return self.normalizer.cast(rows) if isinstance(rows, Taken) else rows

    def join(self, rows: Taken | pa.Table, own_split: str | None) -> Iterator[Joined]:
        """Yield the rows as tables that fit the dataset. A table costs time however small, so small ones wait."""
        for table in self.normalizer.join(rows) if isinstance(rows, Taken) else [rows]:
            is_alike = own_split == self._own_split and table.schema.equals(self._schema, check_metadata=True)
            if not is_alike or table.nbytes >= _GATHERED_BYTES:
                yield from self.rest()
            if not is_alike:
                self._check_drift(table.schema)
                self._own_split, self._schema = own_split, table.schema
            self._waiting.append(table)
            self._waiting_bytes += table.nbytes + _GATHERED_BYTES // _MOST_WAITING
            if self._waiting_bytes >= _GATHERED_BYTES:
                yield from self.rest()

    def rest(self) -> Iterator[Joined]:
        if self._waiting:
            table, self._waiting, self._waiting_bytes = pa.concat_tables(self._waiting).combine_chunks(), [], 0
            yield Joined(table, self._own_split, self._rows)
            self._rows += len(table)

    def divide(self, given: Joined) -> Divided:
        """Deleted rows go after splitting, so that no other row changes its position, and with it its split."""
        table, own_split, first_row = given
        splits = [(own_split, table)] if own_split else list(self._split(table, first_row))
        if self._may_compare and not self.rules:
            whole = GivenSlice(table, first_row)
            return Divided(splits, splits, [], whole.row_sum, whole)
        divided = Divided(splits, [], [], sum_rows(table))
        for split, rows in splits:
            kept, left_out = divide_rows(rows, self.rules)
            divided.left_out.extend((split, rule, deleted) for rule, deleted in left_out.items())
            if len(kept) or not left_out:
                divided.kept.append((split, kept))
        return divided

    def count(self, rows: Divided) -> None:
        self._row_sum = add_row_sums(self._row_sum, rows.row_sum)
        for split, table in rows.splits:
            digest = self._digests[split]
            if split not in self._plan.contents:  # or else `push` has digested these rows already
                digest.update(table)
        for split, rule, deleted in rows.left_out:
            self._left_out[split][rule] += len(deleted)
            self._left_out_sum = add_row_sums(self._left_out_sum, sum_rows(deleted))

    def tally(self) -> Tally:
        """Make the last checks of the source, once all its rows are counted."""
        plan, normalizer, report = self._plan, self.normalizer, self.report
        if plan.upstream:
            plan.upstream.check_unchanged(plan.partition, self._run.worker.connect)
        normalizer.finish(f"chunk {self.index}")
        for name in map(schemas.quoted, sorted(normalizer.url_columns)):
            log.warning("column %s names media by URL. The URLs are stored, and nothing is fetched.", name)
        embedded = normalizer.embedded_files.record(LocalNames(self._run.worker.folder, plan.source.roots))
        receipt = Receipt(
            chunk=self.index,
            rows=self._rows - sum(counts.total() for counts in self._left_out.values()),
            obeys=tuple(sorted(name for name, rule in self.rules.items() if not rule.may_learn)),
            splits={split: self._part(split) for split in sorted(self._digests)},
            fits_float32=normalizer.fits_float32,
            made_from=plan.recipe(self.index),
            depends_on=Dependencies(modules=dict(report.modules), read=dict(report.read), embedded=embedded),
            skipped=pack_keys(report.skipped),
            without_rows=pack_keys(report.without_rows),
            row_sum=f"{self._row_sum:016x}" if self._rows and self._may_have_twins else None,
        )
        earlier = {**plan.source.inherited_losses, **normalizer.inherited_losses}
        inherited = {name: loss.then(normalizer.losses.get(name)) for name, loss in earlier.items()}
        row_sum = add_row_sums(self._row_sum, -self._left_out_sum)
        return Tally(receipt=receipt, row_sum=row_sum, losses=normalizer.losses | inherited)

    def _part(self, split: str) -> Part:
        digest, tokens = self._plan.contents.get(split) or self._digests[split].name(), self._plan.settings.tokens
        content = chunk_content(digest, describe_columns(self.normalizer.schema), tokens.column if tokens else None)
        left_out = dict(sorted(self._left_out[split].items()))
        return Part(content=content, schemas=(), shards=(), columns={}, left_out=left_out)

    def _split(self, table: pa.Table, first_row: int) -> SplitTables:
        settings = self._plan.settings
        if settings.split_by is None:
            seed = int(short_hash("splits", self._plan.partition, self.index), 16)
            return split_rows(table, settings.splits, seed, first_row)
        try:
            return split_by_key(table, settings.splits, settings.split_by)
        except DataError as error:
            row = first_row + (error.row if isinstance(error, RowError) else 0)
            raise DataError(f"chunk {self.index}, row {row}: {error}") from None

    def _check_drift(self, schema: pa.Schema) -> None:
        """Refuse before anything is uploaded. A column that some input files lack is judged once all have been seen."""
        plan, dataset = self._plan, schemas.load(self._plan.primary_schema)
        known, where = set(schemas.dotted_names(dataset)), f"partition {plan.partition}"
        new_columns = [name for name in schema.names if name not in known]
        plan.column_history.check_not_taken_away(new_columns, where)
        check_rules_apply(self.rules, schema, known, where)
        check_classes_known(self.rules, schema, dataset, where)
        for name in filter(is_named_like_the_folders, new_columns):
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


def receipt_of(plan: Plan, index: int, shards: Sequence[Encoded], tally: Tally) -> Receipt:
    """Return a chunk's receipt, unless its shards decode to other rows than were generated, or fail a check."""
    expected, found = tally.receipt.rows, sum(encoded.shard.rows for encoded in shards)
    if found != expected:
        raise CheckError(
            f"chunk {index}: expected the {counted(expected, 'row')} generated, found {found:,} in its shards."
        )
    if reduce(add_row_sums, (encoded.row_sum for encoded in shards), 0) != tally.row_sum:
        raise CheckError(
            f"chunk {index}: expected the values that were generated, found others in the {counted(found, 'row')} of "
            "its shards. Nothing was published.",
            "If the arrays were changed while they were being pushed, push copies. "
            f"Otherwise this is a fault of shardmill's, or of pyarrow {pa.__version__}: please report it.",
        )
    splits = {}
    for split, given in tally.receipt.splits.items():
        part = Part.join([encoded.part for encoded in shards if encoded.split == split])
        columns = {name: one.model_copy(update={"loss": tally.losses.get(name)}) for name, one in part.columns.items()}
        if part.shards or given.left_out:
            splits[split] = part.model_copy(
                update={"content": given.content, "left_out": given.left_out, "columns": columns}
            )
    receipt = tally.receipt.model_copy(update={"splits": splits})
    check_chunk(plan.settings.checks.columns, plan.partition, receipt)
    return receipt


def chunk_content(digest: str, columns: ColumnDescriptions, tokens_column: str | None) -> str:
    """Name what one split of a chunk holds: its values, its columns, and the column whose tokens are counted."""
    return short_hash(digest, columns, tokens_column)


def describe_columns(schema: pa.Schema | None) -> ColumnDescriptions:
    return sorted((field.name, schemas.describe(field.type), str(field.metadata)) for field in schema or ())
