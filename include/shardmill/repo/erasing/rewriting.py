"""Encoding one shard anew without its deleted rows, and bringing what a manifest says of its rows up to date."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path

import pyarrow as pa

from shardmill.arrow import schemas
from shardmill.arrow.row_sums import add_row_sums, sum_rows
from shardmill.arrow.selecting import drop_nulls
from shardmill.arrow.sizes import raw_size
from shardmill.arrow.values import as_array
from shardmill.errors import CheckError
from shardmill.metadata import paths
from shardmill.metadata.deletions import Deletions, divide_rows
from shardmill.metadata.manifest import ColumnStats, Part, Shard, TokenCount, merged_columns, summed_counts
from shardmill.metadata.profile import Profile, profile_column
from shardmill.metadata.token_counts import Counter
from shardmill.parquet.decoding import leaves_of
from shardmill.parquet.writing.shards import encode_shards
from shardmill.repo.staging import Staging
from shardmill.repo.stored_shards import StoredShard
from shardmill.spec.keys import Settings
from shardmill.storage.interface import Storage

_ONE_SHARD = "50GB"  # so that the rows stay in one
_PORTABLE = ("plain", "dictionary")


@dataclass
class Rewritten:
    """What has become of one shard."""

    parts: list[Part] = field(default_factory=list)  # of the shard in its place; none if no row is left
    left_out: dict[str, int] = field(default_factory=dict)  # by rule
    removed: dict[str, ColumnStats] = field(default_factory=dict)  # of the rows that went, and the old stored sizes
    removed_tokens: int | None = None  # unless they could not be counted

    def add_removed(self, rule: str, rows: pa.Table, tokens: TokenCount | None, count_tokens: Counter | None) -> None:
        self.left_out = summed_counts([self.left_out, {rule: len(rows)}])
        columns = {name: as_array(rows[name]) for name in rows.column_names}
        stats = {
            name: ColumnStats(raw=raw_size(column), stored=0, encodings=(), profile=profile_column(column))
            for name, column in columns.items()
        }
        self.removed = merged_columns([self.removed, stats])
        if tokens and count_tokens:
            texts = drop_nulls(columns[tokens.column].cast(pa.large_string()))
            self.removed_tokens = (self.removed_tokens or 0) + int(count_tokens(texts).sum())


def rewrite_shard(
    old: StoredShard, part: Part, deletions: Deletions, count_tokens: Counter | None, target: Staging, folder: Path
) -> Rewritten:
    """Stage a shard of `part` without its deleted rows, in the same place among the others."""
    footer = old.footer()
    schema = _schema_of(part, footer.schema.to_arrow_schema().names)
    split, partition = paths.split_of_shard(old.path), paths.partition_of_shard(old.path)
    done = Rewritten()
    kept_sum = 0

    def kept_rows() -> Iterator[pa.Table]:
        nonlocal kept_sum
        for table in old.tables(lambda names: names):
            kept, left_out = divide_rows(schemas.conform(table, schema), deletions)
            for rule, rows in left_out.items():
                done.add_removed(rule, rows, part.tokens, count_tokens)
            if len(kept):
                kept_sum = add_row_sums(kept_sum, sum_rows(kept))
                yield kept

    stored_sum = 0
    with closing(encode_shards(kept_rows(), _settings_like(part, folder), split, partition, folder)) as shards:
        for encoded in shards:
            shard = encoded.shard.model_copy(update={"path": paths.successor(old.path, encoded.shard.sha256)})
            target.put(shard, encoded.file)
            encoded.file.unlink(missing_ok=True)
            done.parts.append(encoded.part.model_copy(update={"shards": (shard,)}))
            stored_sum = add_row_sums(stored_sum, encoded.row_sum)
    if stored_sum != kept_sum or sum(one.rows for one in done.parts) + sum(done.left_out.values()) != footer.num_rows:
        raise CheckError(f"{old.path}: expected its other rows in the shard that replaces it. Nothing was changed.")
    for name, leaves in leaves_of(schema).items():
        groups = map(footer.row_group, range(footer.num_row_groups))
        stored = sum(group.column(leaf).total_compressed_size for group in groups for leaf in leaves)
        done.removed[name] = done.removed[name].model_copy(update={"stored": stored})
    return done


def with_rewritten(part: Part, rewritten: Mapping[str, Rewritten], sources: Sequence[Storage]) -> Part:
    """Return the part with those of its shards replaced that `rewritten` has, by their paths."""
    done = [rewritten[shard.path] for shard in part.shards if shard.path in rewritten]
    if not done:
        return part
    shards: list[Shard] = []
    for shard in part.shards:
        shards += [new.shards[0] for new in rewritten[shard.path].parts] if shard.path in rewritten else [shard]
    left_out = summed_counts([part.left_out, *(one.left_out for one in done)])
    if not shards:
        return part.model_copy(
            update={"shards": (), "schemas": (), "columns": {}, "tokens": None, "left_out": left_out}
        )

    new_parts = [new for one in done for new in one.parts]
    added, removed = merged_columns(new.columns for new in new_parts), merged_columns(one.removed for one in done)
    others = [StoredShard.of(shard, sources) for shard in part.shards if shard.path not in rewritten]
    columns = part.columns | {
        name: _column_after(name, part, removed[name], added.get(name), others) for name in removed
    }
    update = {
        "shards": tuple(shards),
        "schemas": tuple(dict.fromkeys([*part.schemas, *(schema for new in new_parts for schema in new.schemas)])),
        "columns": columns,
        "tokens": _tokens_after(part.tokens, done),
        "left_out": left_out,
    }
    return part.model_copy(update=update)


def _column_after(
    name: str, part: Part, removed: ColumnStats, added: ColumnStats | None, others: Sequence[StoredShard]
) -> ColumnStats:
    """`added` is of the new shards, and `others` are the shards that stay."""
    old = part.columns[name]
    profile = old.profile and old.profile.without(removed.profile or Profile())
    if profile and removed.profile and profile.extremes() & removed.profile.extremes():
        known = added.profile if added and added.profile else Profile()
        profile = _with_true_range(profile, known, _profiles_in(others, name, part))
    update = {
        "raw": max(0, old.raw - removed.raw),
        "stored": max(0, old.stored - removed.stored) + (added.stored if added else 0),
        "encodings": tuple(sorted({*old.encodings, *(added.encodings if added else ())})),
        "has_nulls": old.has_nulls and (profile is None or profile.nulls + profile.null_items > 0),
        "profile": profile,
    }
    return old.model_copy(update=update)


def _with_true_range(expected: Profile, found: Profile, unread: Iterator[Profile]) -> Profile:
    """A deleted row had a column's minimum or maximum. So read on until another row has it too, or all are read."""
    while not expected.extremes() <= found.extremes():
        if (more := next(unread, None)) is None:
            return found
        found += more
    return expected


def _profiles_in(shards: Sequence[StoredShard], column: str, part: Part) -> Iterator[Profile]:
    schema = _schema_of(part, [column], is_whole=False)
    for shard in shards:
        for table in shard.tables(lambda names: [column] if column in names else []):
            yield profile_column(as_array(schemas.conform(table, schema)[column]))


def _tokens_after(tokens: TokenCount | None, done: Sequence[Rewritten]) -> TokenCount | None:
    if tokens is None or any(one.removed_tokens is None for one in done):
        return None
    return tokens.model_copy(update={"count": max(0, tokens.count - sum(one.removed_tokens or 0 for one in done))})


def _schema_of(part: Part, names: list[str], is_whole: bool = True) -> pa.Schema:
    """Return the types that these columns have in the part, or in those of its shards that have no others."""
    candidates = [schema for schema in map(schemas.load, part.schemas) if schema.names == names or not is_whole]
    return pa.schema(map(schemas.unify(candidates, "the partition", grow=True).field, names))


def _settings_like(part: Part, folder: Path) -> Settings:
    """Shards that any reader can open are replaced by such shards."""
    is_portable = all(name.startswith(_PORTABLE) for stats in part.columns.values() for name in stats.encodings)
    compatibility = "portable" if is_portable else "standard"
    return Settings.model_validate(
        {"destinations": {"scratch": str(folder)}, "shard_size": _ONE_SHARD, "compatibility": compatibility}
    )
