"""The one commit that puts altered shards in place of the old, with all that the dataset records of them."""

from collections.abc import Collection, Sequence

from shardmill.errors import ShardmillError
from shardmill.metadata.column_history import renamed_in
from shardmill.metadata.head import Lineage, PartitionState
from shardmill.metadata.ledger import LedgerPart, LedgerRow, Mark, content_key
from shardmill.metadata.manifest import Manifest, Part, receipts_in, with_receipts
from shardmill.names import short_hash
from shardmill.repo.change import Change
from shardmill.repo.lineage import with_same_rows
from shardmill.repo.proposal import RenameInRules, StoreLedgerPart, Wanted
from shardmill.repo.rewriting.manifests import Rewritten, with_rewritten
from shardmill.repo.snapshot import Snapshot
from shardmill.upkeep.altering.rewrite_plan import RewritePlan


class OvertakenError(ShardmillError):
    """The dataset has changed since the work last looked at it."""


class Alter(Change):
    operation = "alter"

    def __init__(self, plan: RewritePlan, name: str, done: Rewritten) -> None:
        """`done` has a receipt for each of the plan's shards."""
        alteration, base = plan.task.alteration, plan.base
        self._alteration, self._name, self._base, self._done = alteration, name, base, done
        made_by = dict.fromkeys(alteration.with_new_values(base.head.arrow_schema, plan.sample.made), name)
        history = base.head.column_history.then(alteration.drop, alteration.rename, alteration.added, made_by)
        self._marks = Lineage(columns=history, alteration=name)
        self._claims: list[LedgerPart] = []
        self._wanted = {manifest.partition: self._altered(manifest) for manifest in plan.manifests}
        self.updates = [RenameInRules(alteration.rename), *map(StoreLedgerPart, self._claims)]

    def at_primary(self, primary: Snapshot) -> Wanted:
        if (primary.head.commit, primary.head.snapshot) != (self._base.head.commit, self._base.head.snapshot):
            raise OvertakenError(f"{primary.location} has changed meanwhile.")
        return self._wanted

    def at_replica(self, replica: Snapshot, primary: Snapshot, wanted: Wanted, lagging: Collection[str]) -> Wanted:
        return {name: wanted[name] for name in lagging if name in replica.head.partitions}

    def lineage_of(
        self, partition: str, manifest: Manifest | None, own: PartitionState, overruled: Sequence[PartitionState]
    ) -> Lineage:
        is_as_it_was = own.manifest == (manifest and manifest.name) and own.lineage.is_altered_like(self._marks)
        if is_as_it_was or not self._done:
            return own.lineage
        return with_same_rows(own, overruled).altered_like(self._marks)

    def done_to(self, partitions: str) -> str:
        return "the columns are altered"

    def _altered(self, old: Manifest) -> Manifest:
        new = with_rewritten(old, self._done, self._alteration.keeps_values_as, [self._base.storage])
        if new is old:
            return old
        moot = self._alteration.moot_settings()
        chunks = [
            chunk.model_copy(
                update={
                    "splits": {split: self._with_new_content(part) for split, part in chunk.splits.items()},
                    "moot": tuple(sorted({*chunk.moot, *moot})),
                }
            )
            for chunk in receipts_in(new)
        ]
        splits = {}
        for split, part in new.splits.items():
            # As the next incremental run will work it out.
            of_chunks = [chunk.splits[split] for chunk in chunks if split in chunk.splits]
            content = (Part.join(of_chunks) if chunks else self._with_new_content(part)).content
            splits[split] = self._with_origin(part).model_copy(update={"content": content})
        return with_receipts(new.with_splits(splits), chunks) if chunks else new.with_splits(splits)

    def _with_new_content(self, part: Part) -> Part:
        """A function may give other values another time, so its shards count too."""
        made = [shard.sha256 for shard in part.shards] if self._alteration.added else []
        return part.model_copy(update={"content": short_hash(part.content, self._name, made)})

    def _with_origin(self, part: Part) -> Part:
        if part.origin is None:
            return part
        origin, rule = part.origin, part.origin.split_rule
        if rule.by:
            rule = rule.model_copy(update={"by": renamed_in(rule.by, self._alteration.rename)})
        inputs = origin.inputs
        if inputs is None:  # rows from memory or from a generator have been known by their split's content
            key = content_key(part.content)
            self._claims.append(LedgerPart.of([LedgerRow(values=key, id=key).marked(Mark.PUSHED)]))
            inputs = self._claims[-1].name
        return part.model_copy(update={"origin": origin.model_copy(update={"split_rule": rule, "inputs": inputs})})
