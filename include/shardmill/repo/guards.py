"""What must hold of any change to a dataset, at every destination."""

from collections.abc import Mapping

from shardmill.arrow import schemas
from shardmill.errors import CheckError, SpecError
from shardmill.locations import Location
from shardmill.names import MAX_PARTITIONS
from shardmill.repo.change import Wanted
from shardmill.repo.snapshot import Snapshot
from shardmill.runtime.units import listed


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
        own = schemas.unified(map(schemas.load, manifest.schemas), where, grow=True)
        schema = own if schema is None else schemas.unified([schema, own], where, allow_new_columns)


def shard_faults(location: Location, faults: Mapping[str, str]) -> CheckError:
    named = listed([f"{path} ({fault})" for path, fault in faults.items()], 3)
    return CheckError(f"{location} does not hold what was sent: {named}. Nothing was published there.")
