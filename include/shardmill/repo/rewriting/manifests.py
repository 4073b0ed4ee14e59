"""Bringing what a manifest says of its rows up to date, once some of its shards have been rewritten."""

from collections.abc import Callable, Iterable, Mapping, Sequence

from shardmill.arrow import schemas
from shardmill.arrow.values import as_array
from shardmill.metadata.manifest import (
    ColumnStats,
    Manifest,
    Part,
    Receipt,
    Replaced,
    Shard,
    TokenCount,
    merged_columns,
    receipts_in,
    summed_counts,
    with_receipts,
)
from shardmill.metadata.profile import Profile, profile_column
from shardmill.repo.rewriting.old_groups import OldShard
from shardmill.storage.interface import Storage

Rewritten = Mapping[str, Receipt]  # by the path of the shard that each replaces
NewName = Callable[[str], str | None]  # under which a column keeps its values, if it does


def by_old_path(receipts: Iterable[Receipt]) -> dict[str, Receipt]:
    return {receipt.replaces.path: receipt for receipt in receipts if receipt.replaces}


def with_rewritten(manifest: Manifest, done: Rewritten, new_name: NewName, sources: Sequence[Storage]) -> Manifest:
    """Return the manifest with the new shards in the places of the old. `sources` have both."""
    if not any(shard.path in done for shard in manifest.shards):
        return manifest
    manifest.check_understood()

    def after(splits: Mapping[str, Part]) -> dict[str, Part]:
        return {split: _part_after(part, done, new_name, sources) for split, part in splits.items()}

    if not manifest.chunks:
        return manifest.with_splits(after(manifest.splits)).without_empty_splits()
    chunks = []
    for chunk in receipts_in(manifest):
        own = after(chunk.splits)
        chunks.append(chunk.model_copy(update={"splits": own, "rows": sum(part.rows for part in own.values())}))
    splits = {
        split: Part.join([chunk.splits[split] for chunk in chunks if split in chunk.splits]).model_copy(
            update={"content": part.content, "origin": part.origin}
        )
        for split, part in manifest.splits.items()
    }
    return with_receipts(manifest.with_splits(splits), chunks).without_empty_splits()


def _part_after(part: Part, done: Rewritten, new_name: NewName, sources: Sequence[Storage]) -> Part:
    receipts = [done[shard.path] for shard in part.shards if shard.path in done]
    changes = [(one.replaces, new) for one in receipts for new in one.splits.values() if one.replaces]
    if not changes:
        return part
    stayed = part.schemas if len(changes) < len(part.shards) else ()
    shards = [new for old in part.shards for new in (done[old.path].shards if old.path in done else [old])]
    update = {
        "shards": tuple(shards),
        "schemas": tuple(dict.fromkeys([*stayed, *(schema for _, new in changes for schema in new.schemas)])),
        "left_out": summed_counts([part.left_out, *(new.left_out for _, new in changes)]),
        "tokens": _tokens_after(part.tokens, [old for old, _ in changes], new_name) if shards else None,
    }
    after = part.model_copy(update=update)
    old_columns = {name: stats for old_name, stats in part.columns.items() if (name := new_name(old_name))}
    return after.model_copy(update={"columns": _columns_after(old_columns, changes, after, sources)})


def _columns_after(
    before: Mapping[str, ColumnStats], changes: Sequence[tuple[Replaced, Part]], part: Part, sources: Sequence[Storage]
) -> dict[str, ColumnStats]:
    """A column that has kept its values keeps its stats, less the rows that went. Any other has been measured."""
    gone = merged_columns(old.columns for old, _ in changes)
    again = merged_columns({name: new.columns[name] for name in old.columns if new.shards} for old, new in changes)
    made = merged_columns(
        {name: stats for name, stats in new.columns.items() if name not in old.columns} for old, new in changes
    )
    schema = schemas.unify(map(schemas.load, part.schemas), "the partition", grow=True)
    kept = {
        name: _less(stats, gone[name], again.get(name)) if name in gone else stats
        for name, stats in before.items()
        if name in schema.names
    }
    in_doubt = {
        name: stats.profile
        for name, stats in kept.items()
        if stats.profile and name in gone and stats.profile.extremes() & (gone[name].profile or Profile()).extremes()
    }
    for name, profile in _true_ranges(in_doubt, part.shards, sources).items():
        kept[name] = kept[name].model_copy(update={"profile": profile})
    columns = merged_columns([kept, made])
    return {name: columns[name] for name in schema.names}


def _less(old: ColumnStats, gone: ColumnStats, again: ColumnStats | None) -> ColumnStats:
    """`again` is of the new shards."""
    profile = old.profile.without(gone.profile) if old.profile and gone.profile and gone.profile.rows else old.profile
    update = {
        "raw": max(0, old.raw - gone.raw),
        "stored": max(0, old.stored - gone.stored) + (again.stored if again else 0),
        "encodings": tuple(sorted({*old.encodings, *(again.encodings if again else ())})),
        "has_nulls": old.has_nulls and (profile is None or profile.nulls + profile.null_items > 0),
        "profile": profile,
    }
    return old.model_copy(update=update)


def _true_ranges(
    expected: Mapping[str, Profile], shards: Sequence[Shard], sources: Sequence[Storage]
) -> dict[str, Profile]:
    """Deleted rows had these columns' minima or maxima. Return the true profile of each for which no other row has."""
    found = dict.fromkeys(expected, Profile())
    for shard in shards if found else ():
        stored = OldShard(shard, sources)
        for number in range(len(shard.groups)):
            names = [name for name in stored.schema.names if name in found]
            table = stored.group(number, unread=set(stored.schema.names) - found.keys()).decode(names)
            found |= {name: found[name] + profile_column(as_array(table[name])) for name in names}
            found = {name: one for name, one in found.items() if not expected[name].extremes() <= one.extremes()}
            if not found:
                return {}
    return found


def _tokens_after(tokens: TokenCount | None, replaced: Sequence[Replaced], new_name: NewName) -> TokenCount | None:
    column = tokens and new_name(tokens.column)
    if not tokens or not column or any(one.tokens is None for one in replaced):
        return None
    count = max(0.0, tokens.count - sum(one.tokens or 0 for one in replaced))
    return tokens.model_copy(update={"count": count, "column": column})
