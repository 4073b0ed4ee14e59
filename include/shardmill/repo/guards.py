"""What must hold of any change to a dataset, at every destination."""

import shlex
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass

from shardmill.arrow import schemas
from shardmill.errors import CheckError, RepoMissingError, SpecError
from shardmill.locations import Location
from shardmill.metadata import paths
from shardmill.metadata.card import About, check_editable
from shardmill.metadata.manifest import Origin
from shardmill.metadata.paths import CommitId
from shardmill.names import MAX_PARTITIONS
from shardmill.repo.ledgers import Ledgers, partitions_sharing
from shardmill.repo.lineage import descends_from
from shardmill.repo.log import Log
from shardmill.repo.proposal import Proposal, Requirement, Wanted
from shardmill.repo.removals import ReplacesOnlyOwnRows, check_writer
from shardmill.repo.snapshot import Snapshot
from shardmill.runtime.units import list_some
from shardmill.spec.periods import readings, share_time
from shardmill.storage.interface import Storage

# One file of each kind. An ignore rule for one split or partition alone shows when its first file is sent.
_SAMPLE_PATHS = (
    paths.HEAD,
    paths.CARD,
    paths.shard("SPLIT", "NAME", 0, 0, "0" * 64),
    paths.manifest("NAME", "0" * 20),
    paths.ledger_part("NAME", "0" * 20),
    paths.commit(CommitId(1, "0" * 20)),
)


def check_proposal(base: Snapshot, proposal: Proposal) -> None:
    """Refuse what no dataset could be read with, and what does not meet the proposal's requirements."""
    check_fits(base, proposal.manifests, allow_new_columns=True)
    for requirement in proposal.requirements:
        requirement.check(base, proposal)


def requirements_of_new_rows(origin: Origin, allow_new_columns: bool, replace: bool) -> list[Requirement]:
    """Return what a run or a push must meet. With `replace`, the user has asked for whatever rows it replaces to go."""
    return [
        *([] if allow_new_columns else [SameColumns()]),
        *([] if replace else [ReplacesOnlyOwnRows(origin)]),
        DistinctPeriods(),
        *([] if replace else [SameSplitRule(origin)]),
    ]


class SameColumns(Requirement):
    def check(self, base: Snapshot, proposal: Proposal) -> None:
        check_fits(base, proposal.manifests, allow_new_columns=False)


class DistinctPeriods(Requirement):
    def check(self, base: Snapshot, proposal: Proposal) -> None:
        for partition in (name for name, manifest in proposal.manifests.items() if manifest):
            _check_period(base, proposal.source or base, partition, str(base.location))


@dataclass(frozen=True)
class SameSplitRule(Requirement):
    origin: Origin

    def check(self, base: Snapshot, proposal: Proposal) -> None:
        for partition in (name for name, manifest in proposal.manifests.items() if manifest):
            _check_split_rule(base, proposal.source or base, partition, self.origin)


class InputsHeldOnce(Requirement):
    def check(self, base: Snapshot, proposal: Proposal) -> None:
        if proposal.source:
            _check_not_doubled(base, proposal.source, proposal)


def check_plan(
    base: Snapshot,
    primary: Snapshot,
    partition: str,
    origin: Origin,
    contents: Mapping[str, str],
    is_request: bool,
    target: str | None,
) -> None:
    """Apply the guards that need no rows. `contents` are known for a push, and `target` is a spec's file."""
    _check_period(base, primary, partition, target or str(base.location))
    if is_request:
        return
    _check_split_rule(base, primary, partition, origin)
    state = base.head.state_of(partition)
    if base is primary or not descends_from(Log(primary), partition, state):
        at_stake = [split for split, old in state.contents.items() if origin.spec or contents.get(split, old) != old]
        check_writer(base, partition, at_stake, origin)


def check_fits(base: Snapshot, wanted: Wanted, allow_new_columns: bool) -> None:
    """Refuse changes that the rest of the dataset could not be read together with."""
    head = base.head
    added = {name for name, manifest in wanted.items() if manifest}
    if len(head.partitions.keys() - wanted.keys() | added) > MAX_PARTITIONS:
        raise SpecError(f"{base.location}: a dataset holds at most {MAX_PARTITIONS:,} partitions.")
    schema = head.schema_without(wanted)
    for partition, manifest in wanted.items():
        if manifest is None or not manifest.schemas or head.manifest_of(partition) == manifest.name:
            continue
        where = f"{base.location}, partition {partition}"
        own = schemas.unify(map(schemas.load, manifest.schemas), where, grow=True)
        schema = own if schema is None else schemas.unify([schema, own], where, allow_new_columns)


def _check_period(base: Snapshot, source: Snapshot, partition: str, target: str) -> None:
    """Refuse a new partition for a time that another covers. A copy may have two such if its source has both."""
    if partition in base.head.partitions or not readings(partition):
        return
    copied_with = source.head.partitions if partition in source.head.partitions else {}
    others = base.head.partitions.keys() - copied_with.keys()
    if clashing := sorted(name for name in others if share_time(partition, name)):
        drop = shlex.join(["shardmill", "drop", target, *(word for name in clashing for word in ("--partition", name))])
        raise SpecError(
            f"{base.location}: partition {partition} covers the same time as partition {list_some(clashing)}, so it "
            "would double rows.",
            f"Use the name that is there, or one that is no date. If {partition} should take its place, first run "
            f"`{drop}`.",
        )


def _check_split_rule(base: Snapshot, source: Snapshot, partition: str, origin: Origin) -> None:
    """Refuse a new rule, under which a key could be on two sides, until the owner has asked for it once."""
    new = origin.split_rule
    recorded = base.head.split_rules()
    if origin.spec is None or any(other.split_rule == new for _, other in (*recorded, *source.head.split_rules())):
        return
    for name, other in recorded:
        old = other.split_rule
        if name != partition and other.is_at_odds_with(origin) and not (old.is_by_position and new.by):
            raise SpecError(
                f"{base.location}: partition {name} is split as {old}, but this run would split as {new}, so the same "
                "key could end up on two sides. Nothing was published.",
                'Put `splits` and `split_by` back, or run with --replace ("Replace" in Airflow) and then run the other '
                "partitions again.",
            )


def _check_not_doubled(base: Snapshot, source: Snapshot, proposal: Proposal) -> None:
    """Refuse to copy inputs that the destination holds in a partition of its own."""
    head = base.head
    own = [name for name in head.partitions if head.contents_of(name) != source.head.contents_of(name)]
    own = [name for name in own if name not in proposal.manifests]
    coming = {
        name: proposal.state_of(name)
        for name, manifest in proposal.manifests.items()
        if manifest and manifest.name != head.manifest_of(name)
    }
    if not own or not coming:
        return
    index = Ledgers(proposal.gather_ledger_parts(base).values())  # a split that stays has its list only here
    new = index.find_in(source, coming)
    held = index.find(base, own, {key for one in new for key in (one.input.values, one.input.place)})
    for theirs, ours in partitions_sharing(held, new):
        raise SpecError(
            f"{base.location} would get partition {ours} of {source.location}, some of whose rows it already holds in "
            f"partition {theirs}.",
            f"Drop {theirs} there first. To add the rows all the same, `sync` with --partition {ours}.",
        )


def shard_faults(location: Location, faults: Mapping[str, str]) -> CheckError:
    named = list_some([f"{path} ({fault})" for path, fault in faults.items()], 3)
    return CheckError(f"{location} does not hold what was sent: {named}. Nothing was published there.")


def check_no_obstacles(storage: Storage, about: About | None = None) -> None:
    """Refuse a card that cannot take our keys, and a `.gitignore` that would leave out our files."""
    check_editable(storage.read_if_there(paths.CARD), storage.location, about)
    with suppress(RepoMissingError):  # a new destination
        storage.check_paths(_SAMPLE_PATHS)
