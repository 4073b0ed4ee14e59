"""Row groups, each encoded apart from any other and checked by decoding it."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice, pairwise

import pyarrow as pa
from pyarrow import types

from shardmill.arrow.sizes import raw_size
from shardmill.arrow.values import as_array
from shardmill.errors import DataError
from shardmill.metadata.manifest import ColumnStats, TokenCount
from shardmill.metadata.profile import Profile, profile_column
from shardmill.metadata.token_counts import estimate_tokens
from shardmill.parquet.choice import Choice
from shardmill.parquet.decoding import refuse_if_null_tensor
from shardmill.parquet.lists.flat_encoding import FlatValues, PagePlan
from shardmill.parquet.lists.list_columns import ListColumn, flat_values
from shardmill.parquet.pieces import counts_its_rows, piece_rows
from shardmill.parquet.wire.flat_pages import NotFlatError
from shardmill.parquet.wire.splice import EncodedColumn, EncodedGroup, Page
from shardmill.parquet.writing.arrow_columns import (
    choose_for_leaves,
    footer_without_groups,
    leaves,
    write_columns,
)
from shardmill.parquet.writing.checking import GroupCheck, mismatch
from shardmill.parquet.writing.number_columns import gains_from_own_pages, write_numbers
from shardmill.runtime.threads import ThreadPool
from shardmill.spec import Settings

_BAND_BYTES = 4_000_000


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
class CheckedColumn:
    """One column of such a group."""

    leaves: Sequence[EncodedColumn]
    stats: ColumnStats
    by_pages: bool  # whether its pages can be read alone


def encode_group(table: pa.Table, settings: Settings, pool: ThreadPool, given: pa.Table | None = None) -> CheckedGroup:
    """Choose encodings for the rows, encode them as one row group, and check that it decodes to the same rows."""
    columns, row_sum = encode_columns(table, settings, pool, given)
    tokens = estimate_tokens(table, settings.tokens) if settings.tokens else None
    return replace(join_columns(table.schema, len(table), columns, row_sum), tokens=tokens)


def join_columns(schema: pa.Schema, rows: int, columns: Mapping[str, CheckedColumn], row_sum: int) -> CheckedGroup:
    in_order = [columns[name] for name in schema.names]
    encoded = EncodedGroup(footer_without_groups(schema), rows, [leaf for one in in_order for leaf in one.leaves])
    pieces = piece_rows(encoded, [column.by_pages for column in in_order for _ in column.leaves])
    return CheckedGroup(encoded, schema, {name: columns[name].stats for name in schema.names}, None, pieces, row_sum)


def encode_columns(
    table: pa.Table, settings: Settings, pool: ThreadPool, given: pa.Table | None = None
) -> tuple[dict[str, CheckedColumn], int]:
    """Return the columns of one row group, and the row sum of what they decode to.

    If `given` has the rows as their source gave them, they are compared with that, and no sum is needed.
    All groups share `pool` for their bands of columns and their pages, so that one or two groups keep all cores busy.
    """
    check = GroupCheck(table if given is None else given, sums_rows=given is None)
    try:
        layouts = {
            field.name: layout
            for field, column in zip(table.schema, table.columns, strict=True)
            if (layout := _own_layout(field, column, settings))
        }
        others = table.drop_columns(list(layouts))
        bands = [pool.submit(_encode_band, band, settings, check) for band in _cut_into_bands(others, settings)]
        checked = {
            name: _encode_lists(table.select([name]), layout, settings, check, pool) for name, layout in layouts.items()
        }
        for band in bands:
            checked |= band.result()
    except pa.ArrowException as error:
        refuse_if_null_tensor(error)
        raise DataError(f"Parquet cannot hold these rows: {error}") from None
    return checked, check.row_sum


def _own_layout(field: pa.Field, column: pa.ChunkedArray, settings: Settings) -> ListColumn | None:
    """Return the layout of a list of numbers that shardmill puts into pages itself, and None for any other column."""
    counts = [len(values) for values in map(flat_values, column.chunks) if values is not None]
    layout = ListColumn.of(field, len(column), sum(counts)) if len(counts) == column.num_chunks else None
    # Only pyarrow cuts pages by their content.
    if layout and settings.content_defined_chunking and not layout.long_row_shape:
        return None
    return layout


def _cut_into_bands(table: pa.Table, settings: Settings) -> Iterator[pa.Table]:
    """Yield sets of columns, each large enough to be worth a thread. One that gets pages of its own goes alone."""
    band, size = [], 0
    for name, column in zip(table.column_names, table.columns, strict=True):
        if gains_from_own_pages(column, settings):
            yield table.select([name])
            continue
        band.append(name)
        size += column.nbytes
        if size >= _BAND_BYTES:
            yield table.select(band)
            band, size = [], 0
    if band:
        yield table.select(band)


def _encode_band(band: pa.Table, settings: Settings, check: GroupCheck) -> dict[str, CheckedColumn]:
    """Write some columns as a file of their own, and take that apart."""
    band = band.combine_chunks()
    columns = dict(zip(band.column_names, map(as_array, band.columns), strict=True))
    if gains_from_own_pages(band[0], settings):
        file, choice = write_numbers(band, settings)
        choices = {name: {name: choice} for name in columns}
    else:
        choices = {name: choose_for_leaves(name, column, settings) for name, column in columns.items()}
        file = write_columns(band, {path: choice for own in choices.values() for path, choice in own.items()}, settings)
    check.compare_file(file)
    written = iter(EncodedGroup.from_file(file).columns)
    return {
        name: _describe(
            column,
            list(islice(written, len(choices[name]))),
            choices[name].values(),
            profile_column(column),
            counts_its_rows(column.type),
        )
        for name, column in columns.items()
    }


def _encode_lists(
    alone: pa.Table, layout: ListColumn, settings: Settings, check: GroupCheck, pool: ThreadPool
) -> CheckedColumn:
    """Put a table's only column into pages. pyarrow gives just the column's description."""
    name, column = alone.column_names[0], as_array(alone[0])
    ((path, values),) = leaves(column, name)
    flat = FlatValues(values)
    profile = pool.submit(profile_column, column, flat.histogram)
    choice = flat.choose(settings)
    dictionary = flat.dictionary_pages(choice)

    def checked_page(plan: PagePlan, start: int, stop: int) -> Page:
        page = flat.page(choice, plan)
        decoded = layout.decode_rows([*dictionary, page], stop - start)
        check.compare(name, decoded, start, stop)
        return page

    try:
        page_plans = list(layout.page_plans(column))
        first_rows = [plan.first_row for plan in page_plans if plan.first_row is not None]
        if first_rows:
            spans = pairwise([*first_rows, len(column)])
            work = [pool.submit(checked_page, plan, *span) for plan, span in zip(page_plans, spans, strict=True)]
            pages = [*dictionary, *(page.result() for page in work)]
        else:  # rows are spread over pages
            pages = [*dictionary, *(flat.page(choice, plan) for plan in page_plans)]
            check.compare(name, layout.decode(pages), 0, len(column))
    except NotFlatError as error:
        raise mismatch(name, str(error)) from None
    (empty,) = EncodedGroup.from_file(write_columns(alone.slice(0, 0), {path: choice}, settings)).columns
    return _describe(column, [empty.with_pages(pages, first_rows or None)], [choice], profile.result(), by_pages=True)


def _describe(
    column: pa.Array, written: Sequence[EncodedColumn], choices: Iterable[Choice], profile: Profile, by_pages: bool
) -> CheckedColumn:
    for leaf in written:
        leaf.record_digest()
    stats = ColumnStats(
        raw=raw_size(column),
        stored=sum(leaf.metadata.total_compressed_size for leaf in written),
        encodings=tuple(sorted(set(map(str, choices)))),
        has_nulls=column.null_count > 0 or (types.is_fixed_size_list(column.type) and flat_values(column) is None),
        profile=profile,
    )
    return CheckedColumn(written, stats, by_pages)
