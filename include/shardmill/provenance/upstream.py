"""The dataset that a spec derives its own from: that of `source.dataset`, or else of `after`."""

from dataclasses import dataclass
from pathlib import Path

from shardmill.errors import CheckError, RepoMissingError, SpecError
from shardmill.locations import Connect
from shardmill.metadata.head import EMPTY
from shardmill.metadata.manifest import SplitRule, UpstreamRows
from shardmill.metadata.records import Record
from shardmill.repo import open_destination
from shardmill.repo.snapshot import Snapshot
from shardmill.runtime.units import list_some
from shardmill.spec import Spec, validate
from shardmill.spec.keys import DestinationSettings
from shardmill.spec.loading import load_folder, load_spec, spec_file_of


class UpstreamPartition(Record):
    """The upstream's partition of the same name, as it was when a run was planned."""

    destination: DestinationSettings
    rows: UpstreamRows
    is_pinned: bool  # the run reads it through `source.dataset`, and so sees no later change

    def check_unchanged(self, partition: str, connect: Connect) -> None:
        """Refuse a chunk whose generator, which reads the upstream by itself, may have seen other rows."""
        if self.is_pinned:
            return
        summary = _read(self.destination, connect).head.partitions.get(partition)
        if summary is None or summary.as_upstream != self.rows:
            raise CheckError(
                f"partition {partition} of {self.destination.location} has changed since this run was planned, so its "
                "chunks could be a mix of old and new rows. Nothing was published.",
                "Start a new run. One with `source.dataset` reads the rows as they were at its plan.",
            )


@dataclass(frozen=True)
class Upstream:
    name: str  # its spec's, or else its location
    destination: DestinationSettings  # its primary
    snapshot: Snapshot
    spec: Spec | None = None  # unless it is known only by its location
    spec_file: str | None = None

    def check_has(self, spec: Spec, partition: str, force: bool) -> None:
        if partition in self.snapshot.head.partitions or (force and not spec.source.dataset):
            return
        relation = "is made from" if spec.source.dataset else "runs after"
        forcing = "" if spec.source.dataset else ' To run without it, pass --force ("Force" in Airflow).'
        raise SpecError(
            f"{spec.name} {relation} {self.name}, which has no partition {partition} at {self.snapshot.location}.",
            f"Publish that first.{forcing}",
        )

    def partition(self, spec: Spec, name: str) -> UpstreamPartition | None:
        summary = self.snapshot.head.partitions.get(name)
        if summary is None:
            return None
        return UpstreamPartition(
            destination=self.destination, rows=summary.as_upstream, is_pinned=bool(spec.source.dataset)
        )

    def keeps_splits(self, spec: Spec) -> bool:
        """Whether rows stay in their splits. Only a dataset that has just one may be divided by the spec."""
        head = self.snapshot.head
        rules = [origin.split_rule for _, origin in head.split_rules() if len(origin.split_rule.fractions) > 1]
        splits = {*head.splits, *(split for rule in rules for split in rule.fractions)}
        if len(splits) <= 1 and len(spec.splits) > 1:
            return False
        own = SplitRule(fractions=spec.splits, by=spec.split_by)
        agrees = own in rules if rules else splits <= spec.splits.keys()
        if "splits" in spec.model_fields_set and not agrees:
            raise SpecError(
                f"{spec.name} would split as {own}, but each row stays in the split that it has in {self.name} "
                f"({rules[-1] if rules else list_some(sorted(splits))}).",
                "Remove `splits` and `split_by`.",
            )
        return True


def upstream_of(spec: Spec, spec_file: str | None, connect: Connect) -> Upstream | None:
    """Return None if the spec has none, or if `after` names no sound spec in the same folder."""
    dataset = spec.source.dataset
    other, other_file = _upstream_spec(spec, spec_file) or (None, None)
    if other:
        name, destination = other.name, other.primary
    elif dataset:
        name, destination = dataset, validate(DestinationSettings, {"url": dataset}, "source.dataset")
    else:
        return None
    if dataset and spec.source.connection:
        destination = destination.model_copy(update={"connection": spec.source.connection})
    if dataset and any(own.location == destination.location for own in spec.destinations.values()):
        raise SpecError(f"source.dataset: {destination.location} is also a destination. Give the new dataset another.")
    return Upstream(name, destination, _read(destination, connect), other, other_file)


def _upstream_spec(spec: Spec, spec_file: str | None) -> tuple[Spec, str] | None:
    """Return it with its file."""
    if dataset := spec.source.dataset:
        return (load_spec(Path(dataset)), dataset) if spec_file_of(dataset) else None
    if spec.after and spec_file and spec.after in (folder := load_folder(Path(spec_file).resolve().parent)).specs:
        return folder.specs[spec.after], str(folder.files[spec.after])
    return None


def _read(settings: DestinationSettings, connect: Connect) -> Snapshot:
    destination = open_destination(settings, connect)
    try:
        return destination.snapshot_for_reading()
    except RepoMissingError:
        return Snapshot(destination.storage, EMPTY, None, exists=False)
