"""Row groups, each encoded apart from any other and checked by decoding it."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import islice, pairwise

import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow import types

from shardmill.arrow.digests import same_bits
from shardmill.arrow.row_sums import RowHashes
from shardmill.arrow.schemas import conform, quoted
from shardmill.arrow.sizes import raw_size
from shardmill.arrow.values import as_array
from shardmill.errors import CheckError, DataError
from shardmill.metadata.manifest import ColumnStats, TokenCount
from shardmill.metadata.profile import profile_column
from shardmill.metadata.token_counts import estimate_tokens
from shardmill.parquet.choice import Choice, allowed_encodings, at_best_level, smallest
from shardmill.parquet.decoding import decode_rows, refuse_if_null_tensor
from shardmill.parquet.lists.flat_encoding import FlatValues, PagePlan
from shardmill.parquet.lists.list_columns import ListColumn, flat_values
from shardmill.parquet.pieces import counts_its_rows, piece_rows
from shardmill.parquet.wire.flat_pages import NotFlatError
from shardmill.parquet.wire.splice import EncodedColumn, EncodedGroup, Page
from shardmill.parquet.writing.arrow_columns import choose_for_leaves, leaves, step_rows, write_columns
from shardmill.runtime.threads import ThreadPool
from shardmill.runtime.units import counted
from shardmill.spec import Settings


@dataclass(frozen=True)
class CheckedGroup:
    """One row group that is known to decode to its rows, with what the manifest will say about it."""

    encoded: EncodedGroup
    schema: pa.Schema
    columns: dict[str, ColumnStats]
    tokens: TokenCount | None
    pieces: tuple[int, ...]
    row_sum: int  # of the decoded rows

    @property
    def size(self) -> int:
        return sum(stats.stored for stats in self.columns.values())


@dataclass(frozen=True)
class _ColumnPlan:
    """How a column is encoded. A list of numbers that shardmill has put into pages itself has those too."""

    choices: dict[str, Choice]  # by the Parquet path of each leaf
    pages: list[Page] | None = None
    first_rows: list[int] | None = None  # of the data pages, unless rows are spread over them


def encode_group(table: pa.Table, settings: Settings, page_pool: ThreadPool) -> CheckedGroup:
    """Choose encodings for the rows, encode them as one row group, and check that it decodes to the same rows.

    All groups share `page_pool` for the pages of their lists of numbers, so that one or two groups keep all cores busy.
    """
    table = table.combine_chunks()
    decoded_rows = RowHashes(len(table))
    try:
        plans = {
            field.name: _plan(field, as_array(table[field.name]), settings, decoded_rows, page_pool)
            for field in table.schema
        }
        encoded = _assemble(table, plans, settings, decoded_rows)
    except pa.ArrowException as error:
        refuse_if_null_tensor(error)
        raise DataError(f"Parquet cannot hold these rows: {error}") from None
    for column in encoded.columns:
        column.record_digest()
    tokens = estimate_tokens(table, settings.tokens) if settings.tokens else None
    by_pages: list[bool] = []
    for name, plan in plans.items():
        by_pages += [bool(plan.pages) or counts_its_rows(table[name].type)] * len(plan.choices)
    stats = _column_stats(encoded, table, plans)
    return CheckedGroup(encoded, table.schema, stats, tokens, piece_rows(encoded, by_pages), decoded_rows.total())


def _plan(
    field: pa.Field, column: pa.Array, settings: Settings, decoded_rows: RowHashes, page_pool: ThreadPool
) -> _ColumnPlan:
    values = flat_values(column)
    layout = None if values is None else ListColumn.of(field, len(column), len(values))
    # Only pyarrow cuts pages by their content.
    if layout is None or (settings.content_defined_chunking and not layout.long_row_shape):
        return _ColumnPlan(choose_for_leaves(field.name, column, settings))

    flat = FlatValues(values)
    choice = _choose_for_flat(flat, settings)
    page_plans = list(layout.page_plans(column))
    dictionary = flat.dictionary_pages(choice)
    first_rows = [plan.first_row for plan in page_plans if plan.first_row is not None]

    def checked_page(plan: PagePlan, start: int, stop: int) -> Page:
        page = flat.page(choice, plan)
        decoded = layout.decode_rows([*dictionary, page], stop - start)
        _check_column(field.name, column[start:stop], decoded, decoded_rows, start)
        return page

    try:
        if first_rows:
            spans = pairwise([*first_rows, len(column)])
            work = [page_pool.submit(checked_page, plan, *span) for plan, span in zip(page_plans, spans, strict=True)]
            pages = [*dictionary, *(page.result() for page in work)]
        else:  # rows are spread over pages
            pages = [*dictionary, *(flat.page(choice, plan) for plan in page_plans)]
            _check_column(field.name, column, layout.decode(pages), decoded_rows)
    except NotFlatError as error:
        raise _mismatch(field.name, str(error)) from None
    ((path, _),) = leaves(column, field.name)
    return _ColumnPlan({path: choice}, pages, first_rows or None)


def _choose_for_flat(flat: FlatValues, settings: Settings) -> Choice:
    encodings = flat.encodings(allowed_encodings(flat.type, settings.compatibility))
    best, size = smallest([Choice(encoding) for encoding in encodings], flat.sizes)
    quicker, quicker_size = smallest([replace(best, few_matches=True)], flat.sizes)
    if quicker_size <= size:
        best, size = quicker, quicker_size
    return at_best_level(best, size, flat.sizes, settings.effort)


def _assemble(
    table: pa.Table, plans: dict[str, _ColumnPlan], settings: Settings, decoded_rows: RowHashes
) -> EncodedGroup:
    """pyarrow writes the schema and most columns; those that have their pages are spliced in between them."""
    choices = {path: choice for plan in plans.values() for path, choice in plan.choices.items()}

    def written(rows: pa.Table) -> EncodedGroup:
        file = write_columns(rows, choices, settings)
        check_decoded(file, rows, decoded_rows)
        return EncodedGroup.from_file(file)

    others = table.drop_columns([name for name, plan in plans.items() if plan.pages])
    if others.num_columns == table.num_columns:
        return written(table)

    template = EncodedGroup.from_file(write_columns(table.slice(0, 0), choices, settings))
    other_leaves: Iterator[EncodedColumn] = iter(written(others).columns if others.num_columns else ())
    columns: list[EncodedColumn] = []
    for plan in plans.values():
        if plan.pages:
            columns.append(template.columns[len(columns)].with_pages(plan.pages, plan.first_rows))
        else:
            columns.extend(islice(other_leaves, len(plan.choices)))
    return EncodedGroup(template.footer, len(table), columns)


def _column_stats(encoded: EncodedGroup, table: pa.Table, plans: dict[str, _ColumnPlan]) -> dict[str, ColumnStats]:
    leaf_sizes = (column.metadata.total_compressed_size for column in encoded.columns)
    stats = {}
    for name, plan in plans.items():
        stored = sum(islice(leaf_sizes, len(plan.choices)))
        encodings = {str(choice) for choice in plan.choices.values()}
        column = as_array(table[name])
        has_nulls = column.null_count > 0 or (types.is_fixed_size_list(column.type) and flat_values(column) is None)
        stats[name] = ColumnStats(
            raw=raw_size(column),
            stored=stored,
            encodings=tuple(sorted(encodings)),
            has_nulls=has_nulls,
            profile=profile_column(column),
        )
    return stats


def check_decoded(file: pa.Buffer, source: pa.Table, decoded_rows: RowHashes) -> None:
    """Raise `CheckError` unless a file of one row group decodes to `source`, bit for bit."""
    parquet = pq.ParquetFile(file, pre_buffer=False, page_checksum_verification=True)
    rows = 0
    for decoded in decode_rows(parquet, 0, source.column_names, step_rows(source)):
        found = conform(decoded, source.schema)
        expected = source.slice(rows, len(found))
        for name, column, found_column in zip(source.column_names, expected.columns, found.columns, strict=True):
            _check_column(name, as_array(column), found_column.chunks, decoded_rows, first_row=rows)
        rows += len(found)
    if rows != len(source):
        raise _mismatch(source.column_names[0], f"expected {counted(len(source), 'row')}, found {rows:,}")


def _check_column(
    name: str, source: pa.Array, decoded: Iterable[pa.Array], decoded_rows: RowHashes, first_row: int = 0
) -> None:
    """Compare some rows of a column with what they decode to, and add that to `decoded_rows`."""
    rows = 0
    for array in decoded:
        if not same_bits(array, source.slice(rows, len(array))):
            raise _mismatch(name, "its values differ")
        decoded_rows.add(name, array, first_row + rows)
        rows += len(array)
    if rows != len(source):
        raise _mismatch(name, f"expected {counted(len(source), 'row')}, found {rows:,}")


def _mismatch(column: str, finding: str) -> CheckError:
    return CheckError(f"column {quoted(column)} does not decode to what was encoded: {finding}. Nothing was published.")
