"""Deciding what a damaged head said. Where a destination's files allow more than one answer, the user is asked."""

import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from shardmill.compat.format1 import Format1
from shardmill.errors import StoreError
from shardmill.metadata import paths
from shardmill.metadata.deletions import Deletion
from shardmill.metadata.head import EMPTY, Head, PartitionState, Summary, files_name
from shardmill.metadata.log_records import Commit
from shardmill.metadata.manifest import Manifest
from shardmill.repo.repair.salvage import OPERATION, Salvage, shard_paths, successor, undo
from shardmill.runtime.units import counted, list_some

_MOST_SHOWN = 12  # of the options that no record vouches for


@dataclass(frozen=True)
class Option:
    """One thing that the head may have said."""

    head: Head  # without tags
    base: Head  # what the log leads to. It is `head`, unless the last records cannot be read
    pending: Commit | None = None  # the commit that this option takes to have landed, if that is in question


class CannotRebuildError(StoreError):
    """A destination's own files do not settle what its head should say. `options` has what they allow."""

    def __init__(self, message: str, options: Sequence[Option] = ()) -> None:
        super().__init__(message)
        self.options = options


class LostHead:
    """The evidence of what a destination held when its head was damaged.

    Records say which snapshots are possible. Shards say which commits landed, since they move only after a commit.
    """

    def __init__(self, salvage: Salvage) -> None:
        self._salvage = salvage
        undecided = [commit for commit in salvage.pending if commit.number > salvage.last_number]
        found = [(commit, salvage.head_after(salvage.segment_from(commit.id))) for commit in undecided]
        # A pending record also vouches for the head on which it was made.
        proved = [*(undo(head, commit) for commit, head in found if head), salvage.head_below(salvage.last_number + 1)]
        self.certain = max(proved, key=_number_of)  # the newest head that the destination is known to have had
        self._pending = [Option(head, head, commit) for commit, head in found if head and self._was_prepared(head)]
        self._has_log = salvage.last_number > 0 or bool(undecided)
        self._unexplained = salvage.last_number - _number_of(self.certain)  # commits that landed after `certain`
        # Whether a commit that may have landed has a record from which no head follows.
        begun = [one for one in salvage.pending_ids if one.number > salvage.last_number]
        self._has_unknown_attempt = len(begun) > sum(head is not None for _, head in found)

    def decide(self, choice: str | None) -> Option:
        """Return what the head said. Where that is in doubt, return the snapshot `choice`, or else ask for one."""
        vouched = [Option(self.certain, self.certain), *self._pending] if self._has_log else []
        if named := self._named_in_remains(vouched):
            return named
        possible = _distinct([option for option in vouched if not self._is_refuted(option.head)])
        is_log_enough = bool(possible) and not self._unexplained and not self._has_unknown_attempt
        if is_log_enough and any(map(self._agrees_with_data, possible)):
            if len(possible) == 1:
                return possible[0]
            options = possible
        else:
            from_data = self._from_data()
            if self._is_data_enough(from_data):
                return self._unlogged(from_data)
            pending = [option for option in possible if option.pending]
            unlogged = map(self._unlogged, self._alternatives(from_data))
            options = _distinct([*pending, *unlogged])

        on_record = self._pending if self._unexplained else vouched  # else lost commits may have led there again
        if chosen := next((option for option in (*options, *on_record) if option.head.snapshot == choice), None):
            return chosen
        if found := self._salvage.find(choice, self.certain.states(), None) if choice else None:
            return self._unlogged(found)
        raise self._question(options)

    def tags(self, landed: Commit | None) -> dict[str, str | None]:
        """Return every tag that a sound record sets, unless a commit is known to have deleted it or to have lost."""
        commits = [*self._salvage.commits, *filter(None, [landed])]
        tags: dict[str, str | None] = {}
        for commit in commits:
            tags |= {**(commit.base or EMPTY).tags, **commit.tags}
        decided = {one.number for commit in commits for one in (commit.id, commit.parent) if one}
        decided |= {one.number for one in self._salvage.landed}
        for commit in self._salvage.pending:
            if commit.number not in decided:
                tags |= {name: snapshot for name, snapshot in commit.tags.items() if not tags.get(name)}
        return tags

    def deletions(self, landed: Commit | None) -> dict[str, Deletion | None]:
        """Return the rules that the commits which are known to have landed have set or lifted."""
        deletions: dict[str, Deletion | None] = {}
        for commit in [*self._salvage.commits, *filter(None, [landed])]:
            deletions |= {**(commit.base or EMPTY).deletions, **commit.deletions}
        return deletions

    def _was_prepared(self, head: Head) -> bool:
        """Whether the commit that leads to a head has stored its manifests, which it does before it lands."""
        salvage = self._salvage
        return all(
            salvage.manifest_of(head, name)
            or summary == self.certain.partitions.get(name)
            or summary.files == files_name(salvage.in_data.get(name, ()))
            for name, summary in head.partitions.items()
        )

    def _named_in_remains(self, options: Sequence[Option]) -> Option | None:
        """Return the option whose commit the damaged head still names, unless a later commit has landed."""
        remains = self._salvage.storage.read_if_there(paths.HEAD) or b""
        for option in reversed(options):
            commit = option.head.commit
            if commit and commit.number >= self._salvage.last_number and commit.name.encode() in remains:
                return option
        return None

    def _is_refuted(self, head: Head) -> bool:
        """Whether some shard has moved in a way that only a commit which this head lacks can explain."""
        for name in self._salvage.manifests:
            shards = self._salvage.shards_of(head, name)
            arrived, departed = self._moves_since_certain(name)
            if shards is not None and (arrived - shards or departed & shards):
                return True
        return False

    def _moves_since_certain(self, partition: str) -> tuple[set[str], set[str]]:
        """Return the shards that only a later commit than the certain one can have moved into `data/`, and out of it.

        A shard that an earlier commit removed proves nothing, since a slow writer may have moved it either way.
        """
        salvage = self._salvage
        commits = self._history_of(partition)
        shards = salvage.shards_of(self.certain, partition)
        if commits is None or shards is None:
            return set(), set()
        removed = {path for commit in commits for path in commit.removed}
        arrived = salvage.published_shards(partition) - shards - removed
        were_in_data = not any(commit.id in salvage.pending_ids for commit in commits)
        departed = (shards & salvage.held) - salvage.in_data.get(partition, set()) - removed
        return arrived, departed if were_in_data else set()

    def _history_of(self, partition: str) -> list[Commit] | None:
        """Return the commits that made a partition what the certain head has; None if any of them is not on record."""
        commits = [one for one in self._salvage.commits if one.base or partition in one.partitions]
        state = PartitionState()
        for commit in commits:
            state = commit.base.state_of(partition) if commit.base else state
            change = commit.partitions.get(partition)
            if commit.operation == OPERATION or (change and change.before != state):
                return None
            state = change.after if change else state
        return commits if state == self.certain.state_of(partition) else None

    def _agrees_with_data(self, option: Option) -> bool:
        """Whether `data/` holds this option's partitions, but for those that a pending commit has yet to move."""
        salvage = self._salvage
        unsettled = [commit for commit in salvage.commits if commit.id in salvage.pending_ids]
        unsettled += [option.pending] if option.pending else []
        moving = {name for commit in unsettled for name in (*commit.partitions, *(commit.base or EMPTY).partitions)}
        in_data = salvage.as_in_data(option.head.states())
        return all(state.manifest == option.head.manifest_of(name) or name in moving for name, state in in_data.items())

    def _from_data(self) -> Head:
        """Return the certain head, changed to hold what `data/` holds."""
        salvage = self._salvage
        states = salvage.as_in_data(self.certain.states())
        unmatched = []
        for name in sorted({*salvage.in_data, *salvage.manifests}):
            state, present = states.get(name, PartitionState()), salvage.in_data.get(name, set())
            if state.summary or (not present and self._has_log):
                continue
            # Its shards were on their way, or it is a partition without rows.
            whole = [(one, shard_paths(one)) for one in salvage.whole_manifests(name)]
            if fitting := [one for one, shards in whole if present <= shards and bool(present) == bool(shards)]:
                states[name] = successor(state, Summary.of(fitting[0]))
            elif present:
                unmatched.append(name)
        if unmatched and not self._has_log:
            raise self._unmatched(unmatched)
        return EMPTY.changed(states, salvage.schemas)

    def _is_data_enough(self, head: Head) -> bool:
        """Whether `data/` shows all that the commits without a record did, and that was only to publish new shards."""
        salvage = self._salvage
        if salvage.pending_ids or self._unexplained > 1:
            return False
        if any(salvage.shards_of(head, name) != salvage.published_shards(name) for name in salvage.manifests):
            return False
        if not self._has_log:
            return all(map(self._was_dropped_in_format_1, self._left_out(head)))
        changed = self._changed(head)
        return bool(changed) and all(self._moves_since_certain(name)[0] for name in changed)

    def _was_dropped_in_format_1(self, partition: str) -> bool:
        """Whether the last commit of format 1 removed the partition's only version, and so put none in its place."""
        last = Format1(self._salvage.storage, EMPTY).last_replaced_manifests(partition)
        only, *others = self._salvage.manifests[partition]
        return only.name in last and not others

    def _alternatives(self, from_data: Head) -> Iterator[Head]:
        """Yield what commits without a record may have led to: what `data/` holds, with or without what waits."""
        salvage = self._salvage
        yield from_data
        if self._has_log and not self._is_refuted(self.certain):
            yield self.certain
        recorded = {change.after.manifest for commit in salvage.commits for change in commit.partitions.values()}
        changed = self._changed(from_data)
        waiting = [
            manifest
            for name in salvage.manifests
            for manifest in salvage.whole_manifests(name)
            if name in changed or manifest.name not in recorded or self._has_unknown_attempt
        ]
        waiting.sort(key=lambda manifest: manifest.name in recorded)
        yield self._with(
            from_data, [manifest for manifest in waiting if manifest.partition not in from_data.partitions]
        )
        yield from (self._with(from_data, [manifest]) for manifest in waiting[:_MOST_SHOWN])

    def _with(self, head: Head, manifests: Sequence[Manifest]) -> Head:
        states = {one.partition: successor(self.certain.state_of(one.partition), Summary.of(one)) for one in manifests}
        return head.changed(states, self._salvage.schemas)

    def _left_out(self, head: Head) -> list[str]:
        """Return the partitions that have no shards in a head, though they could have."""
        salvage = self._salvage
        empty = [name for name in salvage.manifests if not salvage.shards_of(head, name)]
        return [name for name in empty if any(manifest.shards for manifest in salvage.whole_manifests(name))]

    def _changed(self, head: Head) -> list[str]:
        names = sorted({*head.partitions, *self.certain.partitions})
        return [name for name in names if head.manifest_of(name) != self.certain.manifest_of(name)]

    def _unlogged(self, head: Head) -> Option:
        """Return the option that commits without a record led from the certain head to this one."""
        return Option(self._salvage.with_unknown_order(head, self.certain.states()), self.certain)

    def _question(self, options: Sequence[Option]) -> CannotRebuildError:
        location = self._salvage.snapshot.location
        is_on_record = all(option.head is option.base for option in options)
        doubt = "whether the last commit landed" if is_on_record else "what the last commits did"
        lines = [f"{location}: it is not known {doubt}, so nothing was changed. Choose:"]
        reference = self.certain if self._has_log else options[0].head
        for option in sorted(options, key=lambda option: option.head.snapshot == reference.snapshot):
            command = shlex.join(["shardmill", "verify", str(location), "--repair", "--snapshot", option.head.snapshot])
            lines.append(f"  `{command}` {_describe(option, reference, is_on_record)}")
        if not is_on_record:
            lines.append("--snapshot also takes the id that the last run or push reported.")
        return CannotRebuildError("\n".join(lines), options)

    def _unmatched(self, partitions: list[str]) -> CannotRebuildError:
        salvage = self._salvage
        strays = sorted(path for name in partitions for path in salvage.in_data[name] - salvage.published_shards(name))
        what = list_some(strays, 3) + ", which no manifest names," if strays else "those partitions' folders"
        return CannotRebuildError(
            f"{salvage.snapshot.location} has no log to rebuild its head from, and the shards of partition "
            f"{list_some(partitions)} match none of its manifests. Nothing was changed. Sync it from another "
            f"destination; or move {what} out of the dataset, without deleting anything, and try again."
        )


def _describe(option: Option, reference: Head, is_on_record: bool) -> str:
    """Say what an option holds, by how it differs from `reference`."""
    head = option.head
    if commit := option.pending:
        return (
            f"keeps the {commit.operation} of partition {list_some(list(commit.partitions))} at {commit.time:%F %T} UTC"
        )
    if is_on_record:
        return "goes on without it"
    if head.snapshot == reference.snapshot:
        source = f"as commit {reference.commit.number} left them" if reference.commit else "and no others"
        return f"keeps {counted(len(head.partitions), 'partition')}, {source}"
    changes = [f"drops partition {name}" for name in reference.partitions if name not in head.partitions]
    changes += [
        f"gives partition {name} the {counted(summary.totals.rows, 'row')} of manifest {summary.manifest}"
        for name, summary in head.partitions.items()
        if summary.manifest != reference.manifest_of(name)
    ]
    return list_some(changes)


def _distinct(options: Sequence[Option]) -> list[Option]:
    """Return the first option for each snapshot."""
    found: dict[str, Option] = {}
    for option in options:
        found.setdefault(option.head.snapshot, option)
    return list(found.values())


def _number_of(head: Head) -> int:
    return head.commit.number if head.commit else 0
