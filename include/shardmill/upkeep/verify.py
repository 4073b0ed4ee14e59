"""Checking all the destinations of a dataset, and how they stand to each other."""

import shlex
from collections.abc import Mapping, Sequence

from shardmill.errors import CheckError, DamagedError, RepoMissingError, TransientError
from shardmill.locations import Location
from shardmill.metadata.head import EMPTY
from shardmill.metadata.records import Record
from shardmill.repo.destination import Destination
from shardmill.repo.lineage import compare
from shardmill.repo.snapshot import Snapshot
from shardmill.runtime.progress import Listener, log_progress
from shardmill.runtime.units import counted, list_some
from shardmill.upkeep.audit import Audit, audit

_MOST_PROBLEMS = 20  # in a message


class Verification(Record):
    """What `verify` found."""

    ok: bool
    rows: int | None  # at the primary; None if it cannot be read
    destinations: tuple[Audit, ...]

    @classmethod
    def of(cls, audits: Sequence[Audit]) -> "Verification":
        return cls(ok=not any(audit.problems for audit in audits), rows=audits[0].rows, destinations=tuple(audits))

    @property
    def problems(self) -> list[str]:
        return [f"{audit.location}: {problem}." for audit in self.destinations for problem in audit.problems]

    @property
    def found_no_dataset(self) -> bool:
        return not any(audit.snapshot or audit.problems for audit in self.destinations)

    def raise_problems(self) -> None:
        """Raise a `ShardmillError` that names the problems, if there are any."""
        shown, rest = self.problems[:_MOST_PROBLEMS], self.problems[_MOST_PROBLEMS:]
        may_pass = not any(audit.answers for audit in self.destinations if audit.problems)
        if shown:
            raise (TransientError if may_pass else CheckError)(
                "\n".join([*shown, f"And {len(rest):,} more."] if rest else shown)
            )

    def __str__(self) -> str:
        lines = [f"{audit.location}: {note}." for audit in self.destinations for note in audit.notes]
        lines += [
            f"{audit.location}: sound. {counted(audit.rows or 0, 'row')} in {counted(audit.shards, 'shard')}, "
            f"snapshot {audit.snapshot}."
            for audit in self.destinations
            if not audit.problems
        ]
        return "\n".join(lines)


def audit_all(
    destinations: Sequence[Destination], deep: bool = False, progress: Listener = log_progress
) -> list[Audit]:
    """Audit each destination, and compare each replica with the primary."""
    audits = {destination.location: audit(destination, deep, progress) for destination in destinations}
    # The primary is read last, so that a publish which is under way does not make a replica look ahead of it.
    snapshots = [current_or_none(one) if audits[one.location].answers else None for one in reversed(destinations)][::-1]
    primary, *replicas = snapshots
    for replica in replicas:
        for difference in compare(primary, replica) if primary and replica else ():
            audits[difference.location] = audits[difference.location].with_more([difference.text])
    sound = [snapshot for snapshot in snapshots if snapshot]
    for snapshot in sound:
        others = [other for other in sound if other is not snapshot]
        audits[snapshot.location] = _in_view_of(others, snapshot, audits)
    return [audit if audit.has_records else _with_way_back(audit, sound) for audit in audits.values()]


def _with_way_back(lost: Audit, sound: Sequence[Snapshot]) -> Audit:
    advice = "put them back from a backup, or `push` the shards in its data/ to a new place"
    if source := next((one for one in sound if one.exists), None):
        advice = f"`{shlex.join(['shardmill', 'sync', str(source.location), lost.location])}` gives them back"
    return lost.model_copy(update={"problems": (f"{lost.problems[0]}; {advice}",)})


def _in_view_of(others: Sequence[Snapshot], snapshot: Snapshot, audits: Mapping[Location, Audit]) -> Audit:
    """Add to a destination's audit what only the other destinations can tell."""
    found = audits[snapshot.location]
    lost = []
    mendable: dict[tuple[Location, bool], list[str]] = {}  # by a destination that has them intact, and if dropped
    for partition in found.damaged_partitions:
        state = snapshot.head.state_of(partition)
        sound = [
            other.location
            for other in others
            if other.head.manifest_of(partition) == state.manifest
            and (state.manifest or other.head.state_of(partition) == state)  # a dropped one has only its claims
            and partition not in audits[other.location].damaged_partitions
        ]
        if sound:
            mendable.setdefault((sound[0], state.manifest is None), []).append(partition)
        else:
            lost.append(partition)
    problems = [
        _mending(next(one for one in others if one.location == source), snapshot, names)
        for (source, _), names in mendable.items()
    ]
    damage = (*found.damage, *problems)
    started = [other for other in others if other.exists]
    if started and not snapshot.exists and not found.problems:  # the others are empty, or it would be behind them
        command = shlex.join(["shardmill", "sync", str(started[0].location), str(snapshot.location)])
        problems.append(f"it has no head, though {started[0].location} has; `{command}` gives it one")
    own_tags = sorted(name for name in snapshot.head.tags if any(name not in other.head.tags for other in others))
    return found.model_copy(update={"lost_partitions": tuple(lost), "damage": damage}).with_more(
        problems, [f"it has tag {list_some(own_tags)}, which another destination lacks"] if own_tags else []
    )


def _mending(source: Snapshot, target: Snapshot, partitions: list[str]) -> str:
    """A plain `sync` is advised unless it would change other partitions too. A dropped one cannot be named."""
    words = ["shardmill", "sync", str(source.location), str(target.location)]
    differs = any(target.head.manifest_of(name) != one.manifest for name, one in source.head.partitions.items())
    if partitions[0] in source.head.partitions and (len(partitions) == 1 or differs):
        words += [word for name in partitions for word in ("--partition", name)]
    return f"`{shlex.join(words)}` mends partition {list_some(partitions, 3)}"


def current_or_none(destination: Destination) -> Snapshot | None:
    """Return None for a damaged head, and an empty snapshot for a repo that is not there yet."""
    try:
        return destination.current_snapshot()
    except RepoMissingError:
        return Snapshot(destination.storage, EMPTY, None, exists=False)
    except DamagedError:
        return None
