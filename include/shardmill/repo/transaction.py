"""One change to a repository: check every destination, commit at the primary, replicate, and read back."""

import logging
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from shardmill.errors import CheckError, RepoMissingError, ShardmillError, SpecError
from shardmill.locations import Location
from shardmill.metadata import paths
from shardmill.metadata.card import About
from shardmill.metadata.head import EMPTY, Lineage, PartitionState
from shardmill.metadata.ledger import LedgerPart
from shardmill.metadata.manifest import Manifest
from shardmill.names import short_hash
from shardmill.repo.change import Change, Committed, Result
from shardmill.repo.commit import commit
from shardmill.repo.destination import Destination
from shardmill.repo.erasing.eraser import Eraser, check_copy
from shardmill.repo.erasing.finder import RowFinder
from shardmill.repo.guards import InputsHeldOnce, SameColumns, check_no_obstacles, check_proposal
from shardmill.repo.lineage import descends_from, lineage_of_copy
from shardmill.repo.log import Log
from shardmill.repo.proposal import Proposal, StoreLedgerPart
from shardmill.repo.repair.lost_head import CannotRebuildError
from shardmill.repo.repair.mending import copy_head, mend_head, mend_log
from shardmill.repo.replication import Choose, Copier, replicate
from shardmill.repo.snapshot import Snapshot
from shardmill.repo.staging import Staging
from shardmill.runtime.caching import cached_property
from shardmill.runtime.progress import Listener, Progress, log_progress
from shardmill.runtime.scratch import scratch
from shardmill.runtime.threads import parallel_map
from shardmill.runtime.units import list_some
from shardmill.spec import Settings

log = logging.getLogger(__name__)


@dataclass
class Transaction:
    """The only way to change a dataset. The first of the destinations is the primary."""

    destinations: Mapping[str, Destination]
    stagings: Mapping[str, Staging] = field(default_factory=dict)  # of a run that has sent its shards ahead
    transfers: int = 8
    work: Path | None = None  # for shards on their way from one destination to another
    progress: Listener = log_progress
    settings: Settings | None = None  # a spec's or a push's, for the shards that have to be rewritten

    @cached_property
    def finder(self) -> RowFinder:
        """What is known of the shards that hold deleted rows."""
        return RowFinder(self.progress)

    @property
    def primary(self) -> Destination:
        return next(iter(self.destinations.values()))

    @property
    def used(self) -> dict[str, Destination]:
        """Those of the destinations at which something was ever published."""
        return {key: destination for key, destination in self.destinations.items() if not destination.is_unused()}

    def commit(self, change: Change) -> Committed:
        """Make a change at every destination. If any of them refuses it, nothing is committed anywhere."""
        primary_key, *replica_keys = self.destinations
        replicas = dict(zip(replica_keys, parallel_map(self._read_replica, replica_keys), strict=True))
        self._check_no_obstacles(change.propose({}).about)
        if change.adds_rows:
            self._check_audiences()
        with self._copier(primary_key, tidies_up=False) as copier:
            eraser = Eraser(self.finder, copier, self.settings)
            decided = commit(self.primary, copier.target, partial(_decide, change, replicas, eraser))
        self._report(decided.after.location, [decided])

        results, copied, failures = {primary_key: [decided]}, [], []
        only_removes = decided.proposal.added_rules or not any(decided.proposal.manifests.values())
        for key in replica_keys:  # one that fails does not hold up the others
            if only_removes and self.destinations[key].is_unused():
                continue
            try:
                if key not in self.stagings and not replicas[key].exists:
                    self.destinations[key].claim()
                choose = partial(_follow, change, decided.proposal)
                done = self._copy_to(key, self.primary.current_snapshot, decided.proposal.manifests, choose)
            except ShardmillError as error:
                failures.append(_lagging(error, change, decided, key))
            else:
                results |= done.results
                copied += done.copied
        for key in self.stagings:
            self._destroy_purged(self.destinations[key])
        for failure in failures[1:]:
            log.error("%s", failure)
        if failures:
            raise failures[0]
        return Committed(results, copied)

    def commit_each(self, decide: Callable[[Snapshot], Proposal]) -> Committed:
        """Make a change that needs no shards, such as a tag, at each destination by itself. All are asked first."""
        for key in self.destinations:
            decide(self._read_replica(key))
        self._check_no_obstacles()
        return Committed({key: [commit(one, self._staging(key), decide)] for key, one in self.used.items()})

    def copy(
        self,
        read_source: Callable[[], Snapshot],
        partitions: Collection[str],
        choose: Choose,
        folder: Path | None = None,
    ) -> Committed:
        """Give the one destination what `choose` takes of another's partitions. Downloads in `folder` can resume."""
        (key,) = self.destinations
        self._check_no_obstacles()
        self._check_audiences()
        return self._copy_to(key, read_source, partitions, choose, folder)

    def repair(self, choice: str | None = None) -> dict[str, list[str]]:
        """Mend each destination's head and log from its own files, and say what was done at each."""
        done: dict[str, list[str]] = {}
        for key, destination in self.used.items():
            staging = self._staging(key)
            done[key] = list(filter(None, [mend_head(destination, staging, choice), mend_log(destination, staging)]))
            destination.settle(None)
        if choice and not any(done.values()):
            raise SpecError(
                "there is nothing to repair, and so no snapshot to choose. To go back to one, use `restore`."
            )
        return done

    def mend_head_from(self, source: Snapshot) -> Committed:
        """Mend the one destination's head: from its own files if they settle the matter, and else from `source`."""
        (key,) = self.destinations
        with self._copier(key) as copier:
            try:
                mend_head(self.primary, copier.target)
            except CannotRebuildError:
                copy_head(self.primary, source, copier)
        return Committed({}, copier.copied)

    def _copy_to(
        self,
        key: str,
        read_source: Callable[[], Snapshot],
        partitions: Collection[str],
        choose: Choose,
        folder: Path | None = None,
    ) -> Committed:
        with self._copier(key, folder) as copier:
            eraser = Eraser(self.finder, copier, self.settings)

            def choose_what_may_come(base: Snapshot, source: Snapshot) -> Proposal:
                return eraser.clean_copy(base, source, choose(base, source))

            results = replicate(self.destinations[key], read_source, partitions, choose_what_may_come, copier)
        self._report(self.destinations[key].location, results)
        return Committed({key: results}, copier.copied)

    def _destroy_purged(self, destination: Destination) -> None:
        """A run may have sent such rows after a purge, in a chunk that it had begun before."""

        def purged() -> set[str]:
            rules = destination.current_snapshot().head.deletions
            return self.finder.known_to_break([name for name, rule in rules.items() if rule.is_purged])

        if self.finder.keys_found and (shards := purged()):
            files = [entry for entry in destination.kept_files() if paths.unheld(entry.path) in shards]
            destination.sweep(files, lambda: files if purged() >= shards else [])

    def _report(self, location: Location, results: Sequence[Result]) -> None:
        done = "Committed" if any(result.commit for result in results) else "Nothing to change"
        self.progress(Progress(f"{done} at {location}."))

    @contextmanager
    def _copier(self, key: str, folder: Path | None = None, tidies_up: bool = True) -> Iterator[Copier]:
        """Give the means to stage shards at a destination, until they have been committed.

        With `tidies_up`, what an earlier copy has left there is removed even if this one has staged nothing.
        """
        staging = self._staging(key)
        is_own = key not in self.stagings
        with scratch(self.work) as temporary:
            copier = Copier(staging, folder or temporary, self.transfers, self.progress, announce=is_own)
            yield copier
        if is_own and (tidies_up or copier.has_begun) and (notes := staging.notes()):
            staging.discard(notes)

    def _staging(self, key: str) -> Staging:
        """Return the run's staging, or else the one for copies. A copy that was cut short finds its shards again."""
        if key in self.stagings:
            return self.stagings[key]
        destination = self.destinations[key]
        return destination.staging(paths.run(paths.EVERY_PARTITION, short_hash(destination.location)))

    def _check_no_obstacles(self, about: About | None = None) -> None:
        for destination in self.destinations.values():
            check_no_obstacles(destination.storage, about)

    def _check_audiences(self) -> None:
        for destination in self.destinations.values():
            with suppress(RepoMissingError):  # a new destination
                destination.check_audience()

    def _read_replica(self, key: str) -> Snapshot:
        try:
            return self.destinations[key].snapshot_for_writing()
        except RepoMissingError:  # a spec's new destination, to which nothing has been published yet
            return Snapshot(self.destinations[key].storage, EMPTY, None, exists=False)


def _decide(change: Change, replicas: Mapping[str, Snapshot], eraser: Eraser, primary: Snapshot) -> Proposal:
    """Decide at the primary, and try the decision on each replica. Those were read first, so none looks ahead."""
    wanted = eraser.clean(primary, change.at_primary(primary), change.propose({}).added_rules)
    check_proposal(primary, change.propose(wanted))  # first, so that a refusal names the primary
    history = Log(primary)
    overruled: dict[str, list[PartitionState]] = {name: [] for name in wanted}
    for replica in replicas.values():
        lagging = [name for name in wanted if _has_nothing_of_its_own(replica, history, name)]
        adapted = change.at_replica(replica, primary, wanted, lagging)
        check_proposal(replica, replace(change.propose(adapted), source=primary))
        check_copy(eraser.finder, replica, primary, adapted, [primary.storage, *eraser.copier.target.views()])
        for name, manifest in adapted.items():
            theirs = replica.head.state_of(name)
            is_known = theirs.id == primary.head.state_of(name).id or descends_from(history, name, theirs)
            if _name(manifest) == _name(wanted[name]) and not is_known:
                overruled[name].append(theirs)
    lineages = {
        name: change.lineage_of(name, manifest, primary.head.state_of(name), overruled[name])
        for name, manifest in wanted.items()
    }
    return change.propose(wanted, lineages).with_more(map(StoreLedgerPart, _claims_of(replicas, primary, lineages)))


def _claims_of(
    replicas: Mapping[str, Snapshot], primary: Snapshot, lineages: Mapping[str, Lineage]
) -> list[LedgerPart]:
    """Return the lists that the primary is to claim because it takes over a drop that only a replica has made."""
    found = (
        replica.ledger_part(partition, name)
        for partition, lineage in lineages.items()
        for name in sorted(set(lineage.claims) - primary.head.state_of(partition).ledger_parts)
        for replica in replicas.values()
    )
    return list(filter(None, found))


def _follow(change: Change, decided: Proposal, replica: Snapshot, primary: Snapshot) -> Proposal:
    """Propose to a replica what the primary holds now, which a later transaction may have changed."""
    history = Log(primary)
    lagging = [name for name in decided.manifests if _has_nothing_of_its_own(replica, history, name)]
    wanted = dict(decided.manifests)
    overtaken = [name for name, manifest in wanted.items() if primary.head.manifest_of(name) != _name(manifest)]
    for name in overtaken:
        if name not in lagging:
            raise CheckError(f"another writer has since changed partition {name} at {primary.location}.")
        wanted[name] = primary.manifest(name) if name in primary.head.partitions else None
    adapted = change.at_replica(replica, primary, wanted, lagging)
    lineages = {
        name: lineage_of_copy(replica.head.state_of(name), manifest, history, name)
        for name, manifest in adapted.items()
    }
    proposal = change.propose(adapted, lineages)
    waived = (SameColumns, InputsHeldOnce) if overtaken else ()  # the other writer has met its own at the primary
    return replace(proposal, requirements=[one for one in proposal.requirements if not isinstance(one, waived)])


def _has_nothing_of_its_own(replica: Snapshot, primary: Log, partition: str) -> bool:
    """Whether a replica has, of a partition, only what the primary has or once had."""
    state = replica.head.state_of(partition)
    return state.manifest == primary.snapshot.head.manifest_of(partition) or descends_from(primary, partition, state)


def _name(manifest: Manifest | None) -> str | None:
    return manifest.name if manifest else None


def _lagging(error: ShardmillError, change: Change, decided: Result, key: str) -> ShardmillError:
    what = change.done_to(list_some(list(decided.proposal.manifests)))
    error.args = (
        f"{what} at {decided.after.location} but not at destination `{key}`: {error} Running again brings it level.",
    )
    return error
