"""Earlier snapshots: finding one by id, tag or time, and opening it if its files are still there."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from datetime import UTC, datetime

from shardmill.errors import ExpiredError, SpecError
from shardmill.metadata.head import Head, PartitionState
from shardmill.metadata.log_records import Step
from shardmill.repo.log import Log
from shardmill.repo.snapshot import Snapshot, expired
from shardmill.repo.stored_shards import missing_shards
from shardmill.runtime.units import listed

Reference = str | datetime  # a snapshot's id, a tag, or a time

_ID = re.compile(r"[0-9a-f]{20}")
_TAG = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.+/-]{0,99}")
_LIKE_AN_ID_OR_TIME = re.compile(r"(?i)[0-9a-f]{8,}|\d{4}-\d\d?-\d\d?([T_.].*)?")


@dataclass(frozen=True)
class Version:
    """An earlier head, and the steps that have been taken since, oldest first."""

    head: Head
    later_steps: list[Step]


def check_tag(name: str) -> str:
    if not isinstance(name, str) or not _TAG.fullmatch(name):
        raise SpecError(
            f"tag {name!r} is not allowed: use up to 100 ASCII letters, digits and _ . + / -, such as v1.0."
        )
    if _LIKE_AN_ID_OR_TIME.fullmatch(name) or _as_time(name):
        raise SpecError(f"tag {name!r} could be taken for a snapshot's id or a time. Use a name such as v-{name}.")
    return name


def resolve(log: Log, reference: Reference) -> str:
    """Return the id of the snapshot that an id, a tag or a time names."""
    head, location = log.snapshot.head, log.snapshot.location
    if isinstance(reference, str) and _ID.fullmatch(reference):
        return reference
    if isinstance(reference, str) and reference in head.tags:
        return head.tags[reference]
    moment = _as_time(reference)
    if moment is None:
        raise SpecError(
            f"{reference!r} is not a snapshot of {location}. Give an id of 20 hex digits from `shardmill log`, a time "
            f"such as 2026-01-05T12:00Z, or a tag (it has {listed(list(head.tags), 10) or 'none'})."
        )
    last = moment if moment.microsecond else moment.replace(microsecond=999_999)  # the log shows whole seconds
    for step in log.steps():
        if step.time and step.time <= last:
            return step.snapshot
    raise SpecError(f"the log of {location} has no commit as early as {moment.isoformat()}.")


def rewind(log: Log, snapshot: str) -> Version:
    """Return the head of a snapshot, by undoing commits. Its files may have expired."""
    current = log.snapshot.head
    if snapshot == current.snapshot:
        return Version(current, [])
    states: dict[str, PartitionState] = {}
    schemas: dict[str, str] = {}
    undone: list[Step] = []
    for step in log.steps():
        if step.snapshot == snapshot:
            return Version(current.changed(states, schemas).at_commit(None), undone[::-1])
        states |= {name: transition.before for name, transition in step.partitions.items()}
        schemas |= step.schemas
        undone.append(step)
    raise ExpiredError(
        f"the log of {log.snapshot.location} has no snapshot {snapshot}: it never held it, or it has expired. "
        "`shardmill log` lists those that it had."
    )


def open_snapshot(log: Log, snapshot: str, partitions: Collection[str] | None = None) -> Snapshot:
    """Return a snapshot, having made sure that these of its partitions, or all, can still be read whole."""
    current = log.snapshot
    version = rewind(log, snapshot)
    wanted = [name for name in version.head.partitions if partitions is None or name in partitions]
    gone = [name for name in wanted if version.head.manifest_of(name) != current.head.manifest_of(name)]
    # On the Hub, all its files lay side by side until the first of them was removed. That is the last revision that
    # a squash would spare.
    first_removal = next((step for step in version.later_steps if _changes_any(step, wanted)), None)
    storage = current.storage.at(first_removal.revision) if gone and first_removal else current.storage
    earlier = Snapshot(storage, version.head, None, exists=True)
    if missing_shards(storage, [shard for manifest in earlier.manifests(gone) for shard in manifest.shards]):
        raise expired(current.location, snapshot)
    return earlier


def _changes_any(step: Step, partitions: Collection[str]) -> bool:
    return any(transition.changes_manifest and name in partitions for name, transition in step.partitions.items())


def _as_time(reference: Reference) -> datetime | None:
    """A time without a zone is in UTC, as the log shows times, and a day alone is its first moment."""
    try:
        moment = reference if isinstance(reference, datetime) else datetime.fromisoformat(reference)
    except (TypeError, ValueError):
        return None
    return moment if moment.tzinfo else moment.replace(tzinfo=UTC)
