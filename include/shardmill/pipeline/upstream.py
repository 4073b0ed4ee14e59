"""The dataset that a spec runs after."""

from pathlib import Path

from shardmill.errors import RepoMissingError, SpecError
from shardmill.locations import Connect
from shardmill.metadata.head import EMPTY
from shardmill.repo import open_destination
from shardmill.repo.snapshot import Snapshot
from shardmill.spec import Spec
from shardmill.spec.loading import load_folder


def upstream_of(spec: Spec, spec_file: str, connect: Connect) -> Snapshot | None:
    """Return the primary of the spec in `after`, if that is a sound one in the same folder."""
    upstream = load_folder(Path(spec_file).resolve().parent).specs.get(spec.after) if spec.after else None
    if upstream is None:
        return None
    primary = open_destination(next(iter(upstream.destinations.values())), connect)
    try:
        return primary.snapshot_for_reading()
    except RepoMissingError:
        return Snapshot(primary.storage, EMPTY, None, exists=False)


def check_upstream_has(spec: Spec, spec_file: str, partition: str, connect: Connect) -> None:
    upstream = upstream_of(spec, spec_file, connect)
    if upstream and partition not in upstream.head.partitions:
        raise SpecError(
            f"{spec.name} runs after {spec.after}, which has no partition {partition} at {upstream.location}.",
            'Publish that first. To run without it, pass --force ("Force" in Airflow).',
        )
