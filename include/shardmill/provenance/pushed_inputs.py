"""Whether a destination holds the rows of a push: all of them, which is fine, or some, which would be doubled."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from shardmill.errors import DamagedError, SpecError
from shardmill.inputs.file_names import own_shard_path
from shardmill.metadata import paths
from shardmill.metadata.ledger import LedgerRow
from shardmill.repo.ledgers import Held, Ledgers
from shardmill.repo.snapshot import Snapshot
from shardmill.runtime.units import list_some

_FORCE = "To add the rows all the same, pass --force."


@dataclass(frozen=True)
class PushedInput:
    """A file, or rows from memory."""

    name: str
    split: str
    id: LedgerRow
    same: Collection[int]  # the keys under which a destination may hold just these rows
    overlapping: Collection[int] = ()  # and those under which it may hold a part or another version of them
    is_table: bool = False

    @property
    def shard(self) -> str | None:
        return own_shard_path(self.name)


@dataclass(frozen=True)
class PushedInputs:
    inputs: Sequence[PushedInput]
    partition: str
    is_append: bool  # the partition is named after the rows, so any partition that holds them will do
    contents: Mapping[str, str]
    index: Ledgers = field(default_factory=Ledgers)

    def check_no_twins(self) -> None:
        first: dict[int, PushedInput] = {}
        for one in (one for one in self.inputs if one.is_table):
            twin = first.setdefault(one.id.values, one)
            if twin is not one:
                raise SpecError(
                    f"{twin.name} and {one.name} have the same rows, which would be doubled.",
                    f"Push only one of them. {_FORCE}",
                )

    def partitions_holding(self, snapshot: Snapshot) -> list[str]:
        """Return the other partitions that make this push needless, or none, or refuse to double rows."""
        if not self.inputs or self.contents.items() <= snapshot.head.contents_of(self.partition).items():
            return []
        held = self._held_elsewhere(snapshot)
        if not held:
            return []
        holders: list[tuple[PushedInput, str]] = []
        for one in self.inputs:
            same = [found for key in one.same for found in held.get(key, ())]
            same += [found for found in held.get(one.id.file, ()) if one.is_table and not found.input.values]
            same = [found for found in same if self.is_append or one.id.file or found.is_exclusive]
            if in_split := [found for found in same if one.split in found.splits]:
                holders.append((one, in_split[0].partition))
            elif same:
                raise self._refusal(snapshot, same[0], f"the rows of {one.name}, in split {min(same[0].splits)}")
            elif overlapping := [found for key in one.overlapping for found in held.get(key, ())]:
                what = "an earlier or shorter version of" if one.is_table else "another row with"
                raise self._refusal(snapshot, overlapping[0], f"{what} {one.name}")
        if holders and not (self.is_append and len(holders) == len(self.inputs)):
            raise self._some_held(snapshot, holders)
        return sorted({partition for _, partition in holders})

    def _held_elsewhere(self, snapshot: Snapshot) -> dict[int, list[Held]]:
        """Return, by key, what the destination holds of these inputs, outside the splits that this push writes."""
        keys = {key for one in self.inputs for key in (*one.same, *one.overlapping)}
        others = [name for name in snapshot.head.partitions if name != self.partition]
        found = self.index.find(snapshot, others, keys)
        with suppress(DamagedError):  # this push may be what mends its list
            found += self.index.find(snapshot, [self.partition], keys)
        found += self._own_shards(snapshot)
        by_key = defaultdict(list)
        for held in found:
            if held.splits and (held.partition != self.partition or held.splits.isdisjoint(self.contents)):
                for key in held.input.keys:
                    by_key[key].append(held)
        return by_key

    def _own_shards(self, snapshot: Snapshot) -> list[Held]:
        """Return the inputs that are shards of the destination itself, or copies of them."""
        shards = {one.shard: one for one in self.inputs if one.is_table and one.shard}
        partitions = sorted(set(map(paths.partition_of_shard, shards)) & snapshot.head.partitions.keys())
        return [
            Held(shards[shard.path].id, manifest.partition, frozenset({shards[shard.path].split}))
            for manifest in snapshot.manifests(partitions)
            for shard in manifest.shards
            if shard.path in shards
        ]

    def _refusal(self, snapshot: Snapshot, held: Held, what: str) -> SpecError:
        return SpecError(
            f"{snapshot.location}: partition {held.partition} already holds {what}, so this push would double rows.",
            f"To replace that partition, push all that it should hold with --partition {held.partition} --replace. "
            f"{_FORCE}",
        )

    def _some_held(self, snapshot: Snapshot, holders: Sequence[tuple[PushedInput, str]]) -> SpecError:
        named = list_some([f"{one.name} (in partition {partition})" for one, partition in holders], 10)
        if len(holders) == len(self.inputs):
            return SpecError(
                f"{snapshot.location}: these rows are already published, and would be doubled: {named}.",
                f"Without --partition, this push changes nothing. {_FORCE}",
            )
        return SpecError(
            f"{snapshot.location}: some of these files are already published, and would be doubled: {named}.",
            f"Push only the new files, or push them all with --partition {holders[0][1]} --replace. {_FORCE}",
        )
