"""The edit that takes deleted rows out of a shard. Only the row groups that have some are encoded again."""

import logging
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

import pyarrow as pa

from shardmill.arrow.row_sums import add_row_sums, sum_rows
from shardmill.arrow.selecting import drop_nulls
from shardmill.arrow.sizes import raw_size
from shardmill.arrow.values import as_array
from shardmill.errors import SpecError
from shardmill.metadata.deletions import Deletions, columns_of, divide_rows, find_rows
from shardmill.metadata.manifest import ColumnStats, TokenCount, merged_columns, summed_counts
from shardmill.metadata.profile import profile_column
from shardmill.metadata.token_counts import Counter, load_counter
from shardmill.repo.rewriting.old_groups import OldGroup
from shardmill.repo.rewriting.rewriter import EditReport, GroupEdit, Job, NewGroup
from shardmill.spec.keys import Tokens

log = logging.getLogger(__name__)


class WithoutRows(GroupEdit):
    def __init__(self, rules: Deletions, tokens: Tokens | None) -> None:
        """`tokens` are a spec's, since a manifest has only the name of a tokenizer's file."""
        self._rules = rules
        self._own_tokenizer = tokens.tokenizer if tokens else ""
        self._counter = cache(self._load_counter)

    def to_decode(self, schema: pa.Schema) -> list[str]:
        return columns_of(self._rules, schema)

    def apply(self, job: Job, group: OldGroup, decoded: pa.Table, report: EditReport) -> Iterator[NewGroup]:
        names = group.schema.names
        if not find_rows(decoded, self._rules):
            yield NewGroup(group.schema, group.rows, pa.table({}), {name: group.copy(name, name) for name in names})
            return
        table = group.decode(names)
        kept, left_out = divide_rows(table, self._rules)
        row_sum = sum_rows(table)
        for rule, rows in left_out.items():
            report.left_out = summed_counts([report.left_out, {rule: len(rows)}])
            report.kept = merged_columns([report.kept, {name: _stats(as_array(rows[name])) for name in names}])
            self._count_tokens(rows, job.part.tokens, report)
            row_sum = add_row_sums(row_sum, -sum_rows(rows))
        if len(kept):
            yield NewGroup(group.schema, len(kept), kept, row_sum=row_sum)

    def _count_tokens(self, rows: pa.Table, tokens: TokenCount | None, report: EditReport) -> None:
        count = tokens and self._counter(tokens.tokenizer)
        if tokens and count:
            texts = drop_nulls(as_array(rows[tokens.column]).cast(pa.large_string()))
            report.removed_tokens = (report.removed_tokens or 0) + int(count(texts).sum())
        else:
            report.removed_tokens = None

    def _load_counter(self, recorded: str) -> Counter | None:
        own = self._own_tokenizer
        name = own if recorded in (own, Path(own).name) else recorded
        if name == own or not (name.endswith(".json") or Path(name).exists()):  # a file of that name may be another
            with suppress(SpecError):
                return load_counter(name)
        log.warning("The tokenizer %s is not at hand, so the tokens of the changed rows become unknown.", name)
        return None


def _stats(column: pa.Array) -> ColumnStats:
    return ColumnStats(raw=raw_size(column), stored=0, encodings=(), profile=profile_column(column))
