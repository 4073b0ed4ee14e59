"""What must hold of any change to a dataset, at every destination."""

from collections.abc import Mapping
from contextlib import suppress

from shardmill.arrow import schemas
from shardmill.errors import CheckError, RepoMissingError, SpecError
from shardmill.locations import Location
from shardmill.metadata import paths
from shardmill.metadata.card import About, check_editable
from shardmill.metadata.paths import CommitId
from shardmill.names import MAX_PARTITIONS
from shardmill.repo.change import Wanted
from shardmill.repo.snapshot import Snapshot
from shardmill.runtime.units import list_some
from shardmill.storage.interface import Storage

# One file of each kind. An ignore rule for one split or partition alone shows when its first file is sent.
_SAMPLE_PATHS = (
    paths.HEAD,
    paths.CARD,
    paths.shard("SPLIT", "NAME", 0, 0, "0" * 64),
    paths.manifest("NAME", "0" * 20),
    paths.commit(CommitId(1, "0" * 20)),
)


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


def shard_faults(location: Location, faults: Mapping[str, str]) -> CheckError:
    named = list_some([f"{path} ({fault})" for path, fault in faults.items()], 3)
    return CheckError(f"{location} does not hold what was sent: {named}. Nothing was published there.")


def check_no_obstacles(storage: Storage, about: About | None = None) -> None:
    """Refuse a card that cannot take our keys, and a `.gitignore` that would leave out our files."""
    check_editable(storage.read_if_there(paths.CARD), storage.location, about)
    with suppress(RepoMissingError):  # a new destination
        storage.check_paths(_SAMPLE_PATHS)
