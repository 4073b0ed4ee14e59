"""What must hold of any change to a dataset, at every destination."""

import shlex
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import takewhile

from shardmill.arrow import schemas
from shardmill.errors import CheckError, DamagedError, ExpiredError, RepoMissingError, ShardmillError, SpecError
from shardmill.locations import Location
from shardmill.metadata import paths
from shardmill.metadata.card import About, check_editable
from shardmill.metadata.head import Head
from shardmill.metadata.ledger import Mark
from shardmill.metadata.manifest import Origin
from shardmill.metadata.paths import CommitId
from shardmill.names import MAX_PARTITIONS
from shardmill.repo.altered_columns import NoColumnComesBack, check_altered_together
from shardmill.repo.ledgers import Held, Ledgers, partitions_sharing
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
    check_altered_together(base, proposal)


def requirements_of_new_rows(origin: Origin, allow_new_columns: bool, replace: bool) -> list[Requirement]:
    """Return what a run or a push must meet. With `replace`, the user has asked for whatever rows it replaces to go."""
    return [
        NoColumnComesBack(),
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


@dataclass(frozen=True)
class InputsHeldOnce(Requirement):
    """No partition gains an input that another has. Two that come together from one snapshot are as they were."""

    restored_head: Head | None = None
    listed_at: int | None = None  # the number of the primary's last commit when a drop folder was shared out
    ledgers: Ledgers = field(default_factory=Ledgers, compare=False)

    def check(self, base: Snapshot, proposal: Proposal) -> None:
        head, together = base.head, self.restored_head or (proposal.source and proposal.source.head)
        coming = {
            name: proposal.state_of(name)
            for name, manifest in proposal.manifests.items()
            if manifest and manifest.name != head.manifest_of(name)
        }
        others = [name for name in head.partitions if name not in proposal.manifests]
        others = [name for name in others if not together or head.contents_of(name) != together.contents_of(name)]
        if not others or not coming:
            return
        self.ledgers.add(proposal.gather_ledger_parts(base).values())  # a split that stays has its part only here
        is_copy = proposal.source is not None
        new = self.ledgers.find_in(proposal.source or base, coming)
        with suppress(DamagedError):  # this commit may be what mends it
            had = {(held.partition, held.input.id) for held in self.ledgers.find(base, coming) if held.input.id}
            new = [held for held in new if (held.partition, held.input.id) not in had]
        new = [held for held in new if is_copy or (held.input.file and not held.input.marks & Mark.REPEATABLE)]
        held = self.ledgers.find(base, others, {key for one in new for key in one.input.keys}) if new else []
        for holder, partition in partitions_sharing(held, new, by_values=is_copy):
            raise self._refusal(base, proposal, holder, partition)
        if self.listed_at is not None and not is_copy:
            self._check_paths_are_free(base, self.listed_at, others, new)

    def _check_paths_are_free(self, base: Snapshot, listed_at: int, others: Collection[str], new: list[Held]) -> None:
        """A run has not compared its files with the versions of them that others have published since its listing."""
        is_overtaken = new and base.head.commit and base.head.commit.number > listed_at
        later = takewhile(lambda commit: commit.number > listed_at, Log(base).commits()) if is_overtaken else ()
        then = {name: change.before for commit in later for name, change in commit.partitions.items() if name in others}
        places = {held.input.place for held in new}
        known: set[int] = set()
        with suppress(DamagedError, ExpiredError):
            known = {held.input.id for held in self.ledgers.find_in(base, then, places)}
        for held in self.ledgers.find(base, then, places):
            if held.input.place in places and held.input.id not in known:
                raise CheckError(
                    f"{base.location}: partition {held.partition} has taken another version of one of this run's "
                    "inputs since it was planned, so this one has published nothing. Start a new run, which compares "
                    "the two."
                )

    def _refusal(self, base: Snapshot, proposal: Proposal, holder: str, partition: str) -> ShardmillError:
        if self.restored_head:
            return SpecError(
                f"{base.location}: partition {partition} would get back an input that partition {holder} has taken "
                "since, which would double its rows. Nothing was restored.",
                f"Restore both, with a further --partition {holder}, or drop {holder} first.",
            )
        if proposal.source:
            return SpecError(
                f"{base.location} would get partition {partition} of {proposal.source.location}, some of whose rows "
                f"it already holds in partition {holder}.",
                f"If {proposal.source.location} has lost {holder}, `sync` it back from there. Otherwise drop {holder} "
                f"there first or, to add the rows all the same, `sync` with --partition {partition}.",
            )
        return CheckError(
            f"{base.location}: partition {holder} has taken some of this run's inputs since it was planned, so this "
            "one has published nothing. Start a new run, which leaves those out."
        )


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


def shard_faults(location: Location, faults: Mapping[str, str]) -> CheckError:
    named = list_some([f"{path} ({fault})" for path, fault in faults.items()], 3)
    return CheckError(f"{location} does not hold what was sent: {named}. Nothing was published there.")


def check_no_obstacles(storage: Storage, about: About | None = None) -> None:
    """Refuse a card that cannot take our keys, and a `.gitignore` that would leave out our files."""
    check_editable(storage.read_if_there(paths.CARD), storage.location, about)
    with suppress(RepoMissingError):  # a new destination
        storage.check_paths(_SAMPLE_PATHS)
