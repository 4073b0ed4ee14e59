"""The one owner of the rule that no commit leaves a dataset with rows that its `deletions` keep out."""

import logging
import shlex
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from shardmill.arrow.schemas import quoted
from shardmill.errors import ConflictError, NotFoundError, RemovalError, SpecError
from shardmill.metadata.deletions import Deletions
from shardmill.metadata.head import Lineage, PartitionState
from shardmill.metadata.manifest import Manifest, Part, Receipt, TokenCount, receipts_in, with_receipts
from shardmill.metadata.token_counts import Counter, load_counter
from shardmill.repo.erasing.finder import RowFinder
from shardmill.repo.erasing.rewriting import Rewritten, rewrite_shard, with_rewritten
from shardmill.repo.guards import shard_faults
from shardmill.repo.lineage import succeeding
from shardmill.repo.log import Log
from shardmill.repo.proposal import AddRule, Proposal, Update, Wanted, partition_updates
from shardmill.repo.replication import Copier
from shardmill.repo.snapshot import Snapshot, read_snapshot
from shardmill.repo.stored_shards import StoredShard
from shardmill.runtime.progress import Progress
from shardmill.runtime.units import counted
from shardmill.spec.keys import Tokens
from shardmill.storage.interface import Storage

log = logging.getLogger(__name__)


@dataclass
class Eraser:
    """Takes such rows out of what one destination is to hold, and stages the new shards there."""

    finder: RowFinder
    copier: Copier
    tokens: Tokens | None = None  # a spec's, since a manifest has only the name of a tokenizer's file
    _rewritten: dict[tuple[str, ...], Rewritten] = field(default_factory=dict)  # by a path and the rules' ids

    def clean(self, base: Snapshot, wanted: Wanted, added: Deletions) -> Wanted:
        """Return `wanted` without such rows, and any other partition that loses rows by the rules that are `added`."""
        deletions = base.head.deletions | dict(added)
        if not deletions:
            return wanted
        cleaned = {name: manifest and self._without_rows(base, manifest, added) for name, manifest in wanted.items()}
        return cleaned | self._other_partitions(base, wanted, added)

    def clean_copy(self, base: Snapshot, source: Snapshot, proposal: Proposal, with_rules: bool) -> Proposal:
        """Return a proposal to copy from `source`, with the rules that go along. What is copied is never rewritten."""
        added = {name: rule for name, rule in proposal.added_rules.items() if name in source.head.deletions}
        check_copy(self.finder, base, source, proposal.manifests, [source.storage])
        own = self._other_partitions(base, proposal.manifests, added)
        holds = {name: summary.manifest for name, summary in base.head.partitions.items()}
        holds |= {name: manifest.name if manifest else "" for name, manifest in proposal.manifests.items()}
        is_plain_copy = all(manifest in ("", source.head.manifest_of(name)) for name, manifest in holds.items())
        rules = source.head.deletions if is_plain_copy and with_rules else added  # they cost a plain copy no row
        updates: list[Update] = [update for update in proposal.updates if not isinstance(update, AddRule)]
        updates += partition_updates(own, {name: after_erasing(base.head.state_of(name)) for name in own})
        return replace(proposal, updates=[*updates, *map(AddRule, rules.values())])

    def _other_partitions(self, base: Snapshot, wanted: Wanted, added: Deletions) -> dict[str, Manifest]:
        changed = {}
        for name in sorted(base.head.partitions.keys() - wanted.keys()) if added else ():
            manifest = base.manifest(name)
            if (cleaned := self._without_rows(base, manifest, added)) is not manifest:
                changed[name] = cleaned
        return changed

    def _without_rows(self, base: Snapshot, manifest: Manifest, added: Deletions) -> Manifest:
        try:
            return self._search_and_rewrite(base, manifest, added)
        except NotFoundError:
            if read_snapshot(base.storage.latest()).version != base.version:
                raise ConflictError(f"{base.location}: another writer committed first.") from None
            if faults := self.copier.target.faults(manifest.shards):
                raise shard_faults(base.location, faults) from None
            raise

    def _search_and_rewrite(self, base: Snapshot, manifest: Manifest, added: Deletions) -> Manifest:
        deletions, staging = base.head.deletions | dict(added), self.copier.target
        self.finder.trust(base, manifest, deletions.keys() - added.keys())
        if base.head.manifest_of(manifest.partition) != manifest.name:
            staging.faults(manifest.shards, Log(base))  # which finds the earlier revisions that have its shards
        sources = [base.storage, *staging.views()]
        found = self.finder.find([StoredShard.of(shard, sources) for shard in manifest.shards], deletions)
        if not found:
            return manifest
        manifest.check_understood()
        rewritten = self._rewrite(manifest, found, deletions, sources)

        if not manifest.chunks:
            splits = {split: with_rewritten(part, rewritten, sources) for split, part in manifest.splits.items()}
            return manifest.with_splits(splits).without_empty_splits()
        receipts = [_receipt_with(receipt, rewritten, sources) for receipt in receipts_in(manifest)]
        splits = {
            split: Part.join([one.splits[split] for one in receipts if split in one.splits]).model_copy(
                update={"content": part.content, "origin": part.origin}
            )
            for split, part in manifest.splits.items()
        }
        return with_receipts(manifest.with_splits(splits), receipts).without_empty_splits()

    def _rewrite(
        self, manifest: Manifest, found: Collection[str], deletions: Deletions, sources: Sequence[Storage]
    ) -> dict[str, Rewritten]:
        """After a lost race, a shard is rewritten again only if its successor has gone."""
        staging, rules = self.copier.target, sorted(deletions)
        earlier = [self._rewritten[key] for path in found if (key := (path, *rules)) in self._rewritten]
        lost = staging.faults([new.shards[0] for one in earlier for new in one.parts])
        done: dict[str, Rewritten] = {}
        for part in manifest.splits.values():
            for shard in (shard for shard in part.shards if shard.path in found):
                known = self._rewritten.get((shard.path, *rules))
                if known is None or any(new.shards[0].path in lost for new in known.parts):
                    self.copier.begin()
                    old, counter = StoredShard.of(shard, sources), self._counter_for(part.tokens)
                    known = rewrite_shard(old, part, deletions, counter, staging, self.copier.folder)
                    self.finder.vouch([new.shards[0] for new in known.parts], rules)
                    self.copier.progress(Progress(f"Rewrote {shard.path}.", len(done) + 1, len(found)))
                done[shard.path] = self._rewritten[(shard.path, *rules)] = known
        staging.flush()
        return done

    def _counter_for(self, tokens: TokenCount | None) -> Counter | None:
        if tokens is None:
            return None
        own = self.tokens.tokenizer if self.tokens else ""
        name = own if tokens.tokenizer in (own, Path(own).name) else tokens.tokenizer
        if name == own or not (name.endswith(".json") or Path(name).exists()):  # a file of that name may be another
            with suppress(SpecError):
                return load_counter(name)
        log.warning("The tokenizer %s is not at hand, so the tokens of the changed rows become unknown.", name)
        return None


def check_copy(finder: RowFinder, base: Snapshot, source: Snapshot, copied: Wanted, sources: Sequence[Storage]) -> None:
    """Refuse to copy rows that the destination has deleted."""
    for manifest in filter(None, copied.values()) if base.head.deletions else ():
        for snapshot in (source, base):
            finder.trust(snapshot, manifest, base.head.deletions)
        shards = [StoredShard.of(shard, [*sources, base.storage]) for shard in manifest.shards]
        for rule in base.head.deletions.values():
            if found := finder.find(shards, {rule.id: rule}):
                lift = shlex.join(["shardmill", "delete", str(base.location), "--lift", rule.id])
                raise RemovalError(
                    f"partition {manifest.partition} of {source.location} has {counted(sum(found.values()), 'row')} "
                    f"that the rule {rule.id} keeps out of {base.location}, by column {quoted(rule.column)}.",
                    f"Run the same `delete` on {source.location} first. If they should come back, run `{lift}`.",
                )


def after_erasing(state: PartitionState) -> Lineage:
    """A partition that has lost deleted rows is still its spec's, and still accepted."""
    accepted = {"is_accepted": state.lineage.is_accepted, "accepts": state.lineage.accepts}
    return succeeding([state], state.lineage.spec).model_copy(update=accepted)


def _receipt_with(receipt: Receipt, rewritten: Mapping[str, Rewritten], sources: Sequence[Storage]) -> Receipt:
    splits = {split: with_rewritten(part, rewritten, sources) for split, part in receipt.splits.items()}
    return receipt.model_copy(update={"splits": splits, "rows": sum(part.rows for part in splits.values())})
