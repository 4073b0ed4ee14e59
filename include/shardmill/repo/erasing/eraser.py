"""The one owner of the rule that no commit leaves a dataset with rows that its `deletions` keep out."""

import shlex
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace

from shardmill.arrow import schemas
from shardmill.arrow.schemas import quoted
from shardmill.errors import ConflictError, NotFoundError, RemovalError
from shardmill.metadata.deletions import Deletion, Deletions, check_classes_known, check_rules_apply
from shardmill.metadata.manifest import Manifest, Receipt
from shardmill.repo.erasing.finder import RowFinder
from shardmill.repo.erasing.without_rows import WithoutRows
from shardmill.repo.guards import shard_faults
from shardmill.repo.lineage import with_same_rows
from shardmill.repo.log import Log
from shardmill.repo.proposal import AddRule, LiftRule, Proposal, Update, Wanted, partition_updates
from shardmill.repo.replication import Copier
from shardmill.repo.rewriting.manifests import by_old_path, with_rewritten
from shardmill.repo.rewriting.rewriter import DEFAULTS, Job, Rewriter
from shardmill.repo.snapshot import Snapshot, read_snapshot
from shardmill.repo.stored_shards import StoredShard
from shardmill.repo.upload import Uploader
from shardmill.runtime.progress import Progress
from shardmill.runtime.stages import Stages
from shardmill.runtime.timings import Timings
from shardmill.runtime.units import counted
from shardmill.spec import Settings
from shardmill.storage.interface import Storage


@dataclass
class Eraser:
    """Takes such rows out of what one destination is to hold, and stages the new shards there."""

    finder: RowFinder
    copier: Copier
    settings: Settings | None = None  # a spec's or a push's
    # By the ids of the rules. They describe the rows that went, so they are never stored.
    _receipts: dict[frozenset[str], dict[str, Receipt]] = field(default_factory=dict)

    def clean(self, base: Snapshot, wanted: Wanted, added: Deletions) -> Wanted:
        """Return `wanted` without such rows, and any other partition that loses rows by the rules that are `added`."""
        if not base.head.deletions and not added:
            return wanted
        others = self.finder.manifests(base, sorted(base.head.partitions.keys() - wanted.keys())) if added else []
        return dict(wanted) | self._without_rows(base, [*filter(None, wanted.values()), *others], added)

    def clean_copy(self, base: Snapshot, source: Snapshot, proposal: Proposal) -> Proposal:
        """Return a proposal to copy from `source`, with the rules that go along. What is copied is never rewritten."""
        lifted = {update.id for update in proposal.all_of(LiftRule)}
        holds = {name: summary.manifest for name, summary in base.head.partitions.items()}
        holds |= {name: manifest.name if manifest else "" for name, manifest in proposal.manifests.items()}
        is_plain_copy = all(manifest in ("", source.head.manifest_of(name)) for name, manifest in holds.items())
        merged = {
            name: _merged(base.head.deletions.get(name), rule)
            for name, rule in source.head.deletions.items()
            if is_plain_copy or name in proposal.added_rules or name in base.head.deletions  # a plain one loses no row
        }
        changed = {name: rule for name, rule in merged.items() if rule != base.head.deletions.get(name)}
        rules = publishable(changed, base.storage)
        check_copy(self.finder, base, source, proposal.manifests, [source.storage], lifted)

        new = {name: rule for name, rule in rules.items() if name not in base.head.deletions}
        differing = [name for name in holds if holds[name] != source.head.manifest_of(name)]
        others = self.finder.manifests(base, [name for name in differing if new and name not in proposal.manifests])
        own = self._without_rows(base, others, new)
        updates: list[Update] = [update for update in proposal.updates if not isinstance(update, AddRule)]
        updates += partition_updates(own, {name: with_same_rows(base.head.state_of(name)) for name in own})
        return replace(proposal, updates=[*updates, *map(AddRule, rules.values())])

    def _without_rows(self, base: Snapshot, manifests: Sequence[Manifest], added: Deletions) -> dict[str, Manifest]:
        """Return those of the manifests that lose rows, as they are then."""
        try:
            return self._search_and_rewrite(base, manifests, added)
        except NotFoundError:
            if read_snapshot(base.storage.latest()).version != base.version:
                raise ConflictError(f"{base.location}: another writer committed first.") from None
            if faults := self.copier.target.faults([shard for manifest in manifests for shard in manifest.shards]):
                raise shard_faults(base.location, faults) from None
            raise

    def _search_and_rewrite(
        self, base: Snapshot, manifests: Sequence[Manifest], added: Deletions
    ) -> dict[str, Manifest]:
        rules, staging = base.head.deletions | dict(added), self.copier.target
        for manifest in manifests:
            self.finder.trust(base, manifest, rules.keys() - added.keys())
            if base.head.manifest_of(manifest.partition) != manifest.name:
                _check_rules_apply(self.finder, base, manifest, base.head.deletions)
                staging.faults(manifest.shards, Log(base))  # which finds the earlier revisions that have its shards
        sources = [base.storage, *staging.views()]
        found = self.finder.find([StoredShard.of(shard, sources) for one in manifests for shard in one.shards], rules)
        if not found:
            return {}
        losing = [manifest for manifest in manifests if any(shard.path in found for shard in manifest.shards)]
        done = self._rewrite(losing, found, self.finder.broken(found, rules), sources)
        self.finder.vouch([shard for receipt in done.values() for shard in receipt.shards], rules)
        return {one.partition: with_rewritten(one, done, lambda column: column, sources) for one in losing}

    def _rewrite(
        self, manifests: Sequence[Manifest], found: Collection[str], rules: Deletions, sources: Sequence[Storage]
    ) -> dict[str, Receipt]:
        """After a lost race, a shard is rewritten again only if its successor has gone."""
        staging, timings = self.copier.target, Timings()
        earlier = self._receipts.get(frozenset(rules), {})
        lost = staging.faults([shard for receipt in earlier.values() for shard in receipt.shards])
        done = {path: one for path, one in earlier.items() if not any(shard.path in lost for shard in one.shards)}
        self._receipts[frozenset(rules)] = done
        parts = [part for manifest in manifests for part in manifest.splits.values()]
        due = [(one, part) for part in parts for one in part.shards if one.path in found and one.path not in done]
        for manifest in manifests:
            manifest.check_understood()

        def finished(receipt: Receipt) -> None:
            done.update(by_old_path([receipt]))
            self.copier.progress(Progress(f"Rewrote {due[receipt.chunk][0].path}.", len(done), len(found)))

        self.copier.begin()
        uploader = Uploader({"upload": staging}, self.settings or DEFAULTS, timings, None, finished)
        with uploader, Stages(timings) as stages:
            edit = WithoutRows(rules, self.settings.tokens if self.settings else None)
            jobs = [Job(number, *one) for number, one in enumerate(due)]
            Rewriter(edit, self.settings, stages, self.copier.folder, uploader).rewrite(jobs, sources)
        return {path: done[path] for path in found}


def publishable(rules: Deletions, storage: Storage) -> Deletions:
    """Anyone who can read a rule without a key can test a guess, so a public destination gets none."""
    keyed = {name: rule for name, rule in rules.items() if rule.is_keyed}
    return keyed if keyed != rules and storage.is_public() else rules


def _merged(own: Deletion | None, theirs: Deletion) -> Deletion:
    """A copy of a rule learns its column's new names and keeps its key. Each destination is purged by itself."""
    best = own if own and own.is_keyed > theirs.is_keyed else theirs
    names = tuple(dict.fromkeys([*theirs.all_names, *(own.all_names if own else ())]))
    update = {"column": theirs.column, "names": names if names[1:] else (), "is_purged": bool(own and own.is_purged)}
    return best.model_copy(update=update)


def _check_rules_apply(finder: RowFinder, base: Snapshot, manifest: Manifest, rules: Deletions) -> None:
    known, unsearched = schemas.dotted_names(base.head.arrow_schema), finder.unsearched(manifest.shards, rules)
    where = f"{base.location}, partition {manifest.partition}"
    for schema in map(schemas.load, manifest.schemas):
        check_rules_apply(unsearched, schema, known, where)
        check_classes_known(rules, schema, base.head.arrow_schema, where)


def check_copy(
    finder: RowFinder,
    base: Snapshot,
    source: Snapshot,
    copied: Wanted,
    sources: Sequence[Storage],
    lifted: Collection[str] = (),
) -> None:
    """Refuse to copy rows that the destination has deleted."""
    rules = {name: rule for name, rule in base.head.deletions.items() if name not in lifted}
    for manifest in filter(None, copied.values()) if rules else ():
        for snapshot in (source, base):
            finder.trust(snapshot, manifest, rules)
        _check_rules_apply(finder, base, manifest, rules)
        shards = [StoredShard.of(shard, [*sources, base.storage]) for shard in manifest.shards]
        for rule in rules.values():
            if found := finder.find(shards, {rule.id: rule}):
                lift = shlex.join(["shardmill", "delete", str(base.location), "--lift", rule.id])
                raise RemovalError(
                    f"partition {manifest.partition} of {source.location} has {counted(sum(found.values()), 'row')} "
                    f"that the rule {rule.id} keeps out of {base.location}, by column {quoted(rule.column)}.",
                    f"Run the same `delete` on {source.location} first. If they should come back, run `{lift}`.",
                )
