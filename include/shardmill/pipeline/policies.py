"""Write policies: which splits of its partition a publish may change, and when it must refuse."""

from collections.abc import Iterable, Mapping
from typing import Annotated, ClassVar, Literal

from pydantic import Field

from shardmill.errors import SpecError
from shardmill.metadata.head import Head, Summary
from shardmill.metadata.manifest import Manifest, Part
from shardmill.metadata.records import Record
from shardmill.repo.change import Wanted
from shardmill.repo.snapshot import Snapshot
from shardmill.runtime.units import list_some

Contents = Mapping[str, str]  # by split, a digest of its values


class ReplacePartition(Record):
    """A run's policy. The partition becomes exactly what was made, whatever it held."""

    operation: ClassVar[str] = "run"
    contents: ClassVar[Contents] = {}  # not known beforehand

    kind: Literal["partition"] = "partition"

    def spared(self, present: Iterable[str], made: Contents) -> set[str]:
        """Return those of the partition's splits that are not this write's to change."""
        return set()

    def check(self, snapshot: Snapshot, partition: str, made: Contents) -> None:
        """Refuse to write these contents at a destination that is in this state."""

    def check_copies(self, replica: Snapshot, primary: Snapshot, copies: Wanted) -> None:
        """Refuse to give a replica these manifests, which may hold more than this write has made."""

    def partitions_holding(self, head: Head, partition: str) -> list[str]:
        """Return the other partitions that make this write needless, since they hold all its rows."""
        return []

    def labelled(self, split: str, part: Part) -> Part:
        """Return a split's part with what lets a later write recognise its rows."""
        return part


class WriteSplits(Record):
    """A push's policy. It writes only the splits that it was given, and adds no rows that are there already.

    The methods are as in `ReplacePartition`.
    """

    operation: ClassVar[str] = "push"

    kind: Literal["splits"] = "splits"
    replace: bool  # whether other rows in those splits may go
    appends: bool = False  # the partition is named after the rows, so any partition that holds them will do
    may_double: bool = False
    contents: dict[str, str] = {}  # empty for rows that can be read only once
    inputs: dict[str, dict[str, tuple[str, ...]]] = {}  # by split and name, all that each input may be known by
    records_inputs: bool = False  # whether the manifest is to have the first of those, since `contents` will not do
    # By split, digests of media files: a few for the manifest to have too, and those that some partition has recorded.
    samples: dict[str, tuple[str, ...]] = {}
    repeats: dict[str, tuple[str, ...]] = {}

    def spared(self, present: Iterable[str], made: Contents) -> set[str]:
        return set(present) - set(made)

    def check(self, snapshot: Snapshot, partition: str, made: Contents) -> None:
        present = snapshot.head.contents_of(partition)
        occupied = [split for split, content in made.items() if present.get(split, content) != content]
        if occupied and not self.replace:
            raise SpecError(
                f"{snapshot.location}: partition {partition} already holds other rows in split {list_some(occupied)}. "
                "Pass --replace (replace=True) to replace them, or choose another partition."
            )
        self._check_repeats(snapshot, partition)
        published = self._published_inputs(snapshot.head, partition)
        if 0 < len(published) < self._input_count and not self.may_double:
            named = list_some([f"{name} (in partition {home})" for name, home in published.items()], 10)
            raise SpecError(
                f"{snapshot.location}: some of these files are already published, and would be doubled: {named}. "
                "Push only the new files, or push them all with --partition and --replace."
            )

    def check_copies(self, replica: Snapshot, primary: Snapshot, copies: Wanted) -> None:
        for name, manifest in copies.items():
            if self.may_double or manifest is None or replica.head.manifest_of(name) == manifest.name:
                continue
            self.check(replica, name, {})
            if doubled := self._would_double(replica.head, primary.head, manifest):
                raise SpecError(
                    f"{replica.location} would get partition {name} of {primary.location}, some of whose rows it "
                    f"already holds in partition {list_some(doubled)}. Push to it by itself."
                )

    def _check_repeats(self, snapshot: Snapshot, partition: str) -> None:
        if self.may_double or not self.repeats or self.contents.items() <= snapshot.head.contents_of(partition).items():
            return
        holders = snapshot.head.holders(excluded={partition})
        for split, marks in self.repeats.items():
            for home in (holders[split, mark] for mark in marks if (split, mark) in holders):
                raise SpecError(
                    f"{snapshot.location}: partition {home} already holds some of these files, so this push would "
                    f"double rows. To replace that partition, push all that it should hold with --partition {home} "
                    "--replace. To add the rows all the same, pass --force."
                )

    def _would_double(self, replica: Head, primary: Head, manifest: Manifest) -> list[str]:
        """Return the replica's own partitions that hold rows which would come along with the pushed ones."""
        pushed = {(split, mark) for split, inputs in self.inputs.items() for marks in inputs.values() for mark in marks}
        pushed |= self.contents.items()
        before = replica.partitions[manifest.partition].marks if manifest.partition in replica.partitions else []
        along = set(Summary.of(manifest).marks) - pushed - set(before)
        holders = replica.holders(excluded={manifest.partition})
        found = {holders[mark] for mark in along if mark in holders}
        return sorted(name for name in found if primary.contents_of(name) != replica.contents_of(name))

    def partitions_holding(self, head: Head, partition: str) -> list[str]:
        if not self.appends or self.may_double or partition in head.partitions:
            return []
        published = self._published_inputs(head, partition)
        return sorted(set(published.values())) if len(published) == self._input_count else []

    def labelled(self, split: str, part: Part) -> Part:
        if split not in self.contents:
            return part
        inputs = tuple(marks[0] for marks in self.inputs[split].values()) if self.records_inputs else ()
        return part.model_copy(update={"content": self.contents[split], "inputs": inputs + self.samples.get(split, ())})

    @property
    def _input_count(self) -> int:
        return sum(map(len, self.inputs.values()))

    def _published_inputs(self, head: Head, partition: str) -> dict[str, str]:
        """Return the inputs whose rows another partition holds, each with that partition."""
        held = head.holders(excluded={partition})
        return {
            name: held[split, mark]
            for split, inputs in self.inputs.items()
            for name, marks in inputs.items()
            for mark in marks
            if (split, mark) in held
        }


WritePolicy = Annotated[ReplacePartition | WriteSplits, Field(discriminator="kind")]
