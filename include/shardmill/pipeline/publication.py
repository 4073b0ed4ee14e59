"""What a run or a push wants its partition to hold, at each destination."""

from collections.abc import Collection, Iterable, Mapping, Sequence

import pyarrow as pa

from shardmill.arrow import schemas
from shardmill.errors import CheckError, DamagedError, ExpiredError, SpecError
from shardmill.metadata.features import feature_of, label_names
from shardmill.metadata.head import Lineage, PartitionState
from shardmill.metadata.manifest import Manifest, Origin, Part
from shardmill.pipeline.run import Run
from shardmill.pipeline.verify_run import Verified
from shardmill.provenance.pushed_inputs import PushedInputs
from shardmill.repo.altered_columns import check_has_missed_no_alter
from shardmill.repo.change import Change
from shardmill.repo.guards import InputsHeldOnce, requirements_of_new_rows
from shardmill.repo.proposal import DescribeOnCard, StoreLedgerPart, Wanted
from shardmill.repo.snapshot import Snapshot
from shardmill.runtime.units import list_some
from shardmill.sources.seeds import NONE
from shardmill.sources.upstream_shards import DatasetSource


def stored_already(
    run: Run, primary: Snapshot, contents: Mapping[str, str], given: Iterable[pa.Schema]
) -> dict[str, Part]:
    """Return those splits of the run's partition that hold these very rows, in sound shards.

    A digest does not cover the names of labels, so those are compared with the ones in the `given` schemas.
    """
    plan = run.plan
    same = dict(primary.head.contents_of(plan.partition).items() & contents.items())
    if not same or plan.force:
        return {}
    try:
        stored = primary.manifest(plan.partition)
    except (DamagedError, ExpiredError):
        return {}
    if not _classes_in(given) <= _classes_in(map(schemas.load, stored.schemas)):
        return {}
    parts = {split: stored.splits[split] for split in sorted(same)}
    # If a rule has been lifted, its rows come back.
    whole = {split: part for split, part in parts.items() if part.left_out.keys() <= plan.deletions.keys()}
    return {split: part for split, part in whole.items() if not run.primary_staging.faults(part.shards)}


def _classes_in(some: Iterable[pa.Schema]) -> set[object]:
    fields = (field for schema in some for field in schema)
    return {(one.name, path, *names) for one in fields for path, names in label_names(feature_of(one)).items()}


class Publication(Change):
    """Makes a run's partition exactly `made`, the manifest of its rows. The guards decide whether it may."""

    operation = "run"

    def __init__(self, run: Run, verified: Verified) -> None:
        made = verified.manifest
        self._plan = run.plan
        self._partition = run.plan.partition
        self._run = run
        self._splits = set(made.splits)  # those too whose rows have all been left out
        self._made = made.without_empty_splits()
        plan = run.plan
        self.updates = [
            *map(StoreLedgerPart, verified.ledger_parts),
            *([DescribeOnCard(plan.about)] if plan.about else []),
        ]
        self.requirements = requirements_of_new_rows(plan.origin, plan.settings.allow_new_columns, plan.replace)
        # A forced push adds its rows whatever is there, and a copy has its inputs as its upstream has them.
        if not isinstance(plan.source, DatasetSource) and (plan.spec or not plan.force):
            listed_at = plan.intake.listed_at.number if plan.intake.listed_at else 0
            guard = InputsHeldOnce(listed_at=listed_at if plan.intake.is_from_drop_folder else None)
            self.requirements = [*self.requirements, guard]

    def spec_of(self, partition: str) -> str | None:
        return self._plan.spec

    def lineage_of(
        self, partition: str, manifest: Manifest | None, own: PartitionState, overruled: Sequence[PartitionState]
    ) -> Lineage:
        lineage, seed = super().lineage_of(partition, manifest, own, overruled), self._plan.seed
        is_new = lineage.counter > max(state.lineage.counter for state in (own, *overruled))
        return lineage.model_copy(update={"seed": None if seed == NONE else seed}) if seed and is_new else lineage

    def at_primary(self, primary: Snapshot) -> Wanted:
        self._check_not_overtaken(primary)
        new = self._with_sound_shards(primary)
        return {self._partition: self._keeping(self._spared(primary), primary, new)}

    def at_replica(self, replica: Snapshot, primary: Snapshot, wanted: Wanted, lagging: Collection[str]) -> Wanted:
        """Return the primary's manifest, but with the splits that the replica is to keep as it has them."""
        manifest, kept = wanted[self._partition], self._spared(replica)
        if self._partition in lagging:
            # What has changed at the primary since the plan is another writer's decision, which the replica follows.
            planned_here, planned_there = self._plan.bases[str(replica.location)], next(iter(self._plan.bases.values()))
            kept = {split for split in kept if planned_here.get(split) != planned_there.get(split)}
            if kept:
                check_has_missed_no_alter(replica, primary, self._partition)
        else:
            self._check_not_overtaken(replica)
        if manifest is None:  # dropped at the primary meanwhile
            return {} if kept else {self._partition: None}
        return {self._partition: self._keeping(kept, replica, manifest)}

    def _is_ours(self, split: str) -> bool:
        """Whether a split of the partition is this write's to change."""
        return True

    def _spared(self, snapshot: Snapshot) -> set[str]:
        return {split for split in snapshot.head.contents_of(self._partition) if not self._is_ours(split)}

    def _check_not_overtaken(self, snapshot: Snapshot) -> None:
        """Of two runs with different rows, the first to publish wins."""
        made = self._made.contents
        present = snapshot.head.contents_of(self._partition)
        planned = self._plan.bases[str(snapshot.location)]
        ours = list(filter(self._is_ours, {*present, *planned, *made}))
        has_changed = any(present.get(split) != planned.get(split) for split in ours)
        if has_changed and any(present.get(split) != made.get(split) for split in ours):
            raise CheckError(
                f"{snapshot.location}: partition {self._partition} was changed by another run after this one was "
                "planned, so this one has published nothing there. Start a new run if its rows should replace those."
            )

    def _with_sound_shards(self, primary: Snapshot) -> Manifest:
        """Return what was made, but with the stored shards of each split that has the same rows, if they are sound."""
        made = self._made
        if made.chunks:  # receipts name their shards
            return made
        sound = stored_already(self._run, primary, made.contents, map(schemas.load, made.schemas))
        if not sound:
            return made
        stored = primary.manifest(self._partition)
        has_lists = not primary.lost_ledger_parts(self._partition)
        splits = dict(made.splits)
        for split, old in sound.items():
            origin = made.splits[split].origin
            is_as_good = has_lists and self._is_as_good(old.origin)
            splits[split] = old if is_as_good else old.model_copy(update={"origin": origin, "inputs": ()})
        if splits == stored.splits and self._says_nothing_new(stored):
            return stored
        if splits != made.splits:
            stored.check_understood()
        return made.with_splits(splits).with_only_ledger(made.ledger)

    def _says_nothing_new(self, stored: Manifest) -> bool:
        """Whether the same rows may keep their manifest. One without a recipe is not given one for that alone."""
        made = self._made
        is_as_recorded = stored.derived_from == made.derived_from and stored.recipe in (None, made.recipe)
        return is_as_recorded and (stored.ledger == made.ledger or not self._plan.spec)

    def _is_as_good(self, stored: Origin | None) -> bool:
        """Whether the same rows may keep the origin that they have, so that publishing them again changes nothing."""
        intake = self._plan.intake
        if intake.is_from_drop_folder or intake.most_skipped:  # the ledger must know what became of each version
            return False
        return stored is None or not self._plan.spec or stored.model_copy(update={"inputs": None}) == self._plan.origin

    def _keeping(self, kept: set[str], snapshot: Snapshot, new: Manifest) -> Manifest:
        """Return `new`, with the `kept` splits as a destination has them."""
        if not kept:
            return new
        try:
            stored = snapshot.manifest(self._partition)
        except DamagedError as error:
            raise DamagedError(
                f"{error.finding} This push would lose split {list_some(sorted(kept))}.",
                "Sync the partition from another destination, or drop it and push each of its splits again.",
            ) from None
        splits = new.splits | {split: stored.splits[split] for split in sorted(kept)}
        if splits == stored.splits:
            return stored
        if splits == new.splits:
            return new
        self._check_splits_agree(splits)
        new.check_understood()
        return stored.with_splits(splits)

    def _check_splits_agree(self, splits: dict[str, Part]) -> None:
        each_split = [schemas.unify(map(schemas.load, part.schemas), name, grow=True) for name, part in splits.items()]
        where = f"partition {self._partition}, between its splits"
        schemas.unify(reversed(each_split), where, self._plan.settings.allow_new_columns)


class PushPublication(Publication):
    """Changes only the splits that a push was given, and nothing at a destination that holds all its rows already."""

    operation = "push"

    def __init__(self, run: Run, verified: Verified, pushed: PushedInputs) -> None:
        super().__init__(run, verified)
        self._pushed = pushed

    def at_primary(self, primary: Snapshot) -> Wanted:
        if holders := self._pushed.partitions_holding(primary):
            return {name: primary.manifest(name) for name in holders}
        if self._plan.contents.keys() - self._splits:  # nothing was made, since the rows were held
            raise CheckError(f"{primary.location}: the partition that held these rows has just changed. Push again.")
        # The inputs of rows that it replaces stay claimed, or a drop folder's next night would take them again.
        claims = primary.head.state_of(self._partition).ledger_parts - {*primary.lost_ledger_parts(self._partition)}
        return {name: manifest and manifest.claiming(claims) for name, manifest in super().at_primary(primary).items()}

    def at_replica(self, replica: Snapshot, primary: Snapshot, wanted: Wanted, lagging: Collection[str]) -> Wanted:
        holders = self._pushed.partitions_holding(replica)
        if self._partition not in wanted and self._partition in replica.head.partitions:
            holders = [self._partition]  # it is named after these very rows
        if holders:
            return {name: manifest for name, manifest in wanted.items() if name in holders and name in lagging}
        if self._partition in wanted:
            return super().at_replica(replica, primary, wanted, lagging)
        if taken := [name for name in wanted if name not in lagging and name in replica.head.partitions]:
            raise SpecError(
                f"{primary.location} holds these rows in partition {taken[0]}, but {replica.location} has other rows "
                "in that partition. Push to it by itself, or with another --partition."
            )
        return wanted

    def _is_ours(self, split: str) -> bool:
        return split in self._splits
