"""Write policies: which splits of its partition a publish may change, and when it must refuse."""

from collections.abc import Iterable, Mapping
from typing import Annotated, Literal

from pydantic import Field

from shardmill.errors import SpecError
from shardmill.metadata.head import Head
from shardmill.metadata.manifest import Part
from shardmill.metadata.records import Record
from shardmill.repo.snapshot import Snapshot
from shardmill.units import listed

Contents = Mapping[str, str]  # by split, a digest of its values


class ReplacePartition(Record):
    """A run's policy. The partition becomes exactly what was made, whatever it held."""

    kind: Literal["partition"] = "partition"

    def spared(self, present: Iterable[str], made: Contents) -> set[str]:
        """Return those of the partition's splits that are not this write's to change."""
        return set()

    def check(self, snapshot: Snapshot, partition: str, made: Contents) -> None:
        """Refuse to write these contents at a destination that is in this state."""

    def homes(self, head: Head, partition: str) -> list[str]:
        """Return the other partitions that make this write needless, since they hold all its rows."""
        return []

    def labelled(self, split: str, part: Part) -> Part:
        """Return a split's part with what lets a later write recognise its rows."""
        return part


class WriteSplits(Record):
    """A push's policy. It writes only the splits that it was given, and adds no rows that are there already.

    The methods are as in `ReplacePartition`.
    """

    kind: Literal["splits"] = "splits"
    replace: bool  # whether other rows in those splits may go
    appends: bool = False  # the partition is named after the rows, so any partition that holds them will do
    may_double: bool = False
    contents: dict[str, str] = {}  # empty for rows that can be read only once
    files: dict[str, dict[str, str]] = {}  # by split, each file's name and the digest of its values

    def spared(self, present: Iterable[str], made: Contents) -> set[str]:
        return set(present) - set(made)

    def check(self, snapshot: Snapshot, partition: str, made: Contents) -> None:
        present = snapshot.head.contents_of(partition)
        occupied = [split for split, content in made.items() if present.get(split, content) != content]
        if occupied and not self.replace:
            raise SpecError(
                f"{snapshot.location}: partition {partition} already holds other rows in split {listed(occupied)}. "
                "Pass --replace (replace=True) to replace them, or choose another partition."
            )
        published = self._published_files(snapshot.head, partition)
        if 0 < len(published) < self._file_count and not self.may_double:
            named = listed([f"{name} (in partition {home})" for name, home in published.items()], 10)
            raise SpecError(
                f"{snapshot.location}: some of these files are already published, and would be doubled: {named}. "
                "Push only the new files, or push them all with --partition and --replace."
            )

    def homes(self, head: Head, partition: str) -> list[str]:
        if not self.appends or self.may_double or partition in head.partitions:
            return []
        published = self._published_files(head, partition)
        return sorted(set(published.values())) if len(published) == self._file_count else []

    def labelled(self, split: str, part: Part) -> Part:
        if split not in self.contents:
            return part
        inputs = tuple(self.files.get(split, {}).values())
        return part.model_copy(update={"content": self.contents[split], "inputs": inputs})

    @property
    def _file_count(self) -> int:
        return sum(map(len, self.files.values()))

    def _published_files(self, head: Head, partition: str) -> dict[str, str]:
        """Return the pushed files whose rows another partition holds, each with that partition."""
        homes = {
            (split, digest): name
            for name, summary in head.partitions.items()
            if name != partition
            for split, totals in summary.splits.items()
            for digest in totals.inputs
        }
        return {
            name: homes[split, digest]
            for split, files in self.files.items()
            for name, digest in files.items()
            if (split, digest) in homes
        }


WritePolicy = Annotated[ReplacePartition | WriteSplits, Field(discriminator="kind")]
