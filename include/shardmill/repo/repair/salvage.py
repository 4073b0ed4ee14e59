"""What is left of a destination's history where records of its log cannot be read.

Every sound record has the id of the snapshot that it led to, which is a digest of that snapshot's manifests. So the
head after such a record can be worked out from the records and manifests that remain, and then proved by that id.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import chain, combinations, islice, product
from pathlib import PurePosixPath

from shardmill.errors import DamagedError
from shardmill.metadata import paths
from shardmill.metadata.deletions import Deletion
from shardmill.metadata.head import EMPTY, FORMAT, Head, PartitionState, Summary, files_name, schemas_of
from shardmill.metadata.log_records import Commit, Step, changed_schemas, transitions
from shardmill.metadata.manifest import Manifest
from shardmill.metadata.paths import CommitId
from shardmill.repo.lineage import succeeding
from shardmill.repo.log import DamagedLogError, Log, list_commits, parse_commit, pending_commits
from shardmill.repo.snapshot import Snapshot, read_manifest, read_snapshot
from shardmill.runtime.caching import cached_property
from shardmill.runtime.threads import parallel_map
from shardmill.storage.interface import Storage

OPERATION = "repair"
_MOST_TRIES = 20_000  # sets of manifests that are compared with one snapshot's id

States = Mapping[str, PartitionState]  # by partition
CommitRun = list[Commit]  # sound records, newest first, each followed by its parent's


class Salvage:
    """The sound records, manifests and shards of one destination. Each is read when it is needed, and once."""

    def __init__(self, snapshot: Snapshot) -> None:
        self.snapshot = snapshot
        self.storage = snapshot.storage
        self.recalled: list[Commit] = []  # the records that only an earlier revision of a repo has intact
        self._log = Log(snapshot)
        self._segments: dict[CommitId, CommitRun] = {}
        # Pending records are listed first, since one may move to the log meanwhile.
        self.pending_ids = list_commits(self.storage, paths.PENDING)
        self.pending = pending_commits(self.storage)
        self.landed = self._list_landed()
        # A pending record, even an unreadable one, shows that a commit with the number before its own has landed.
        unreadable = set(self.pending_ids) - {commit.id for commit in self.pending}
        self.last_number = max([0, *(one.number for one in self.landed), *(one.number - 1 for one in unreadable)])

    def segment_from(self, top: CommitId) -> CommitRun:
        """Return this commit and its ancestors, as far as their records can be read."""
        if top not in self._segments:
            segment: CommitRun = []
            wanted: CommitId | None = top
            while wanted and (commit := self._read(wanted)):
                segment.append(commit)
                wanted = commit.parent
            self._segments[top] = segment
        return self._segments[top]

    def segments_below(self, number: int) -> list[CommitRun]:
        """Return the sound records of all commits that landed before this number, newest first."""
        segments = []
        for top in reversed(self.landed):
            if top.number < number and (segment := self.segment_from(top)):
                segments.append(segment)
                number = _gap_below(segment)
        return segments

    @cached_property
    def commits(self) -> list[Commit]:
        """Every commit that has landed and has a sound record, oldest first."""
        return _oldest_first(self.segments_below(self.last_number + 1))

    def head_below(self, number: int, hint: Head | None = None) -> Head:
        """Return the newest head before this commit that can be proved, or else the empty one."""
        found = (self.head_after(segment, hint) for segment in self.segments_below(number))
        return next(filter(None, found), EMPTY)

    def head_after(self, segment: CommitRun, hint: Head | None = None) -> Head | None:
        """Return the head, without tags, that a segment led to. `hint` is a later one; without it, `data/` serves."""
        commits = _oldest_first([segment, *self.segments_below(_gap_below(segment))])
        known = (commits[0].base or EMPTY).states()
        for commit in commits:
            known |= {name: change.after for name, change in commit.partitions.items()}
        fixed = {name for commit in segment for name in commit.partitions}
        head = self.find(segment[0].snapshot, known, hint.states() if hint else None, fixed)
        if head and hint is None and _count_unreadable(commits) > 1:
            head = self.with_unknown_order(head, known, fixed)
        return head.at_commit(segment[0].id) if head else None

    def with_unknown_order(self, head: Head, known: States, fixed: Collection[str] = ()) -> Head:
        """Give a lineage that no copy descends from to each partition that may have changed more than once.

        Say lost commits changed its rows from A to B and back. With the lineage of the first A, a replica that still
        has B would look newer. No commit skips a number of the counter without naming more predecessors.
        """
        states = {}
        for name, manifests in self.manifests.items():
            if name not in fixed and any(manifest.name != head.manifest_of(name) for manifest in manifests):
                lineage = succeeding([known.get(name, PartitionState())], None)
                lineage = lineage.model_copy(update={"counter": lineage.counter + 1})
                states[name] = PartitionState(summary=head.partitions.get(name), lineage=lineage)
        return head.changed(states)

    def find(self, snapshot: str, known: States, hint: States | None, fixed: Collection[str] = ()) -> Head | None:
        """Return the head with this id. It is sought near `known` and `hint`, and is as `known` in what is `fixed`."""
        tries = chain([known], self._variations(known, hint, fixed))
        for states in islice(tries, _MOST_TRIES):
            summaries = {name: state.summary for name, state in sorted(states.items()) if state.summary}
            if Head.model_construct(format=FORMAT, partitions=summaries).snapshot == snapshot:
                is_described = all(name in self.schemas for one in summaries.values() for name in one.schemas)
                return EMPTY.changed(states, self.schemas) if is_described else None
        return None

    def detours(self, start: Head, hint: Head, snapshots: Iterable[str]) -> tuple[Step, ...]:
        """Return steps, newest first, from `start` to each of these snapshots that can be found, and back.

        As a record's `earlier`, they keep a tagged snapshot in the log when its own record is lost.
        """
        found = [self.find(snapshot, start.states(), hint.states()) for snapshot in sorted(snapshots)]
        return tuple(step for head in found if head for step in (_step(head, start), _step(start, head)))

    def tags_of_record(self, head: Head) -> dict[str, str | None]:
        """Return the `tags` of a record that leaves just this head's tags, whatever the earlier records have set."""
        return {name: None for commit in self.commits for name in commit.tags} | head.tags

    def deletions_of_record(self, head: Head) -> dict[str, Deletion | None]:
        """Return the same for its rules."""
        return {name: None for commit in self.commits for name in commit.deletions} | head.deletions

    def removed_between(self, before: Head, after: Head) -> tuple[str, ...]:
        """Return the shards that `after` lacks, of those that `before` has and the published ones in `data/`."""
        removed: set[str] = set()
        for name in self.manifests:
            kept = self.shards_of(after, name)
            if kept is not None:
                removed |= ((self.shards_of(before, name) or set()) | self.published_shards(name)) - kept
        return tuple(sorted(removed))

    def as_in_data(self, states: States) -> dict[str, PartitionState]:
        """Return these states, changed where `data/` holds just the shards of another manifest, or none."""
        found = dict(states)
        for name in sorted({*states, *self.in_data}):
            state, present = states.get(name, PartitionState()), self.in_data.get(name, set())
            matching = [one for one in self.manifests.get(name, ()) if shard_paths(one) == present]
            is_absent = not present and state.summary is None
            if is_absent or (state.summary and state.summary.files == files_name(present)):
                continue
            if matching or not present:
                found[name] = successor(state, Summary.of(matching[0]) if matching else None)
        return found

    def shards_of(self, head: Head, partition: str) -> set[str] | None:
        """Return the shards that a head has in a partition; None if its manifest cannot be read."""
        if partition not in head.partitions:
            return set()
        manifest = self.manifest_of(head, partition)
        return shard_paths(manifest) if manifest else None

    def manifest_of(self, head: Head, partition: str) -> Manifest | None:
        return next((one for one in self.manifests.get(partition, ()) if one.name == head.manifest_of(partition)), None)

    def published_shards(self, partition: str) -> set[str]:
        """Return the shards in `data/` that some manifest names. They can have got there only by a commit."""
        named = {path for manifest in self.manifests.get(partition, ()) for path in shard_paths(manifest)}
        return self.in_data.get(partition, set()) & named

    def whole_manifests(self, partition: str) -> list[Manifest]:
        """Return the manifests of a partition whose shards are all still there, published or not."""
        present = self.in_data.get(partition, set()) | self.held
        return [manifest for manifest in self.manifests.get(partition, ()) if shard_paths(manifest) <= present]

    @cached_property
    def manifests(self) -> dict[str, list[Manifest]]:
        """Every sound manifest, by partition."""
        files = [PurePosixPath(entry.path) for entry in self.storage.entries(paths.MANIFESTS)]
        found: dict[str, list[Manifest]] = {}
        for manifest in filter(
            None, parallel_map(lambda one: read_manifest(self.storage, one.parent.name, one.stem), files)
        ):
            found.setdefault(manifest.partition, []).append(manifest)
        return found

    @cached_property
    def in_data(self) -> dict[str, set[str]]:
        return paths.shards_by_partition(entry.path for entry in self.storage.entries(paths.DATA))

    @cached_property
    def held(self) -> set[str]:
        """The shards in `held/`, by the paths that they have once published."""
        return {paths.unheld(entry.path) for entry in self.storage.entries(paths.HELD)}

    @cached_property
    def schemas(self) -> dict[str, str]:
        found = self.snapshot.head.schemas | schemas_of(chain.from_iterable(self.manifests.values()))
        for commit in (*self.commits, *self.pending):
            found |= commit.schemas | (commit.base or EMPTY).schemas
        return found

    def _variations(self, known: States, hint: States | None, fixed: Collection[str]) -> Iterator[States]:
        """Yield what the unreadable commits may have made of `known`, the likeliest first."""
        hint = self.as_in_data(known) if hint is None else hint
        blank = PartitionState()
        start = dict(known)
        disputed: dict[str, list[PartitionState]] = {}
        others: dict[str, list[PartitionState]] = {}
        for name in sorted({*known, *hint, *self.manifests}.difference(fixed)):
            own, hinted = known.get(name, blank), hint.get(name, blank)
            summaries = [None, *map(Summary.of, self.manifests.get(name, ()))]
            versions = {state.manifest: state for state in (*(successor(own, one) for one in summaries), hinted, own)}
            start[name] = versions.pop(hinted.manifest)
            others[name] = list(versions.values())
            if own.manifest != hinted.manifest:
                disputed[name] = [own]
        yield from islice(_with_changes(start, disputed), _MOST_TRIES // 4)
        yield from _with_changes(start, {name: states for name, states in others.items() if states})

    def _list_landed(self) -> list[CommitId]:
        landed = {*list_commits(self.storage, paths.LOG), *(commit.parent for commit in self.pending if commit.parent)}
        if not self.snapshot.exists and (last := _last_commit_in_revisions(self.storage)):
            landed.add(last)
        # Some commit with each number below a pending one's has landed. If only one has left a record, it is that one.
        numbers = [one.number for one in (*landed, *self.pending_ids)]
        highest = max(numbers, default=0)
        landed |= {one for one in self.pending_ids if one.number < highest and numbers.count(one.number) == 1}
        return sorted(landed)

    def _read(self, wanted: CommitId) -> Commit | None:
        with suppress(DamagedLogError):
            return next(self._log.commits(wanted))
        recalled = next((commit for commit in self.recalled if commit.id == wanted), None)
        if recalled:
            return recalled
        for earlier in _revisions_of(self.storage):
            if commit := parse_commit(earlier.read_if_there(paths.commit(wanted)), wanted):
                self.recalled.append(commit)
                return commit
        return None


def successor(state: PartitionState, summary: Summary | None) -> PartitionState:
    """Return a partition's state once it holds `summary`. That is a new state only if it held another."""
    if summary == state.summary:
        return state
    return PartitionState(summary=summary, lineage=succeeding([state], None))


def undo(head: Head, commit: Commit) -> Head:
    """Return the head on which a commit was made, but for its tags."""
    states = {name: change.before for name, change in commit.partitions.items()}
    return head.changed(states, commit.schemas).at_commit(commit.parent)


def shard_paths(manifest: Manifest) -> set[str]:
    return {shard.path for shard in manifest.shards}


def _gap_below(segment: CommitRun) -> int:
    """Return the number of the unreadable record at which a segment ends; 0 if it reaches the start of the log."""
    parent = segment[-1].parent
    return parent.number if parent else 0


def _oldest_first(segments: Sequence[CommitRun]) -> list[Commit]:
    return [commit for segment in reversed(segments) for commit in reversed(segment)]


def _count_unreadable(commits: Sequence[Commit]) -> int:
    """Count the commits that are missing from a log, which is given oldest first."""
    numbers = [0, *(commit.number for commit in commits)]
    return sum(commit.parent.number - below for commit, below in zip(commits, numbers, strict=False) if commit.parent)


def _with_changes(start: States, options: Mapping[str, Sequence[PartitionState]]) -> Iterator[States]:
    """Yield `start`, then `start` with each option for one partition, then with those for two, and so on."""
    for count in range(len(options) + 1):
        for names in combinations(options, count):
            for states in product(*(options[name] for name in names)):
                yield {**start, **dict(zip(names, states, strict=True))}


def _step(before: Head, after: Head) -> Step:
    return Step(
        operation=OPERATION,
        snapshot=after.snapshot,
        partitions=transitions(before, after),
        schemas=changed_schemas(before, after),
    )


def _revisions_of(storage: Storage) -> list[Storage]:
    """Return a repo at each of its revisions, newest first. Other storages have none."""
    return [storage.at(one.id) for one in storage.revisions()]


def _last_commit_in_revisions(storage: Storage) -> CommitId | None:
    """Return the commit that the last sound head of a repo named."""
    for earlier in _revisions_of(storage):
        with suppress(DamagedError):
            if (snapshot := read_snapshot(earlier)).exists:
                return snapshot.head.commit
    return None
