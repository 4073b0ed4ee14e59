"""Which of a spec's inputs a run takes. Without {partition} they are a drop folder, and it takes those that are new."""

import shlex
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

from shardmill.compat.format2 import held_by_receipts
from shardmill.errors import DamagedError, RemovalError, RepoMissingError, SpecError
from shardmill.inputs.discovery import Input
from shardmill.metadata import paths
from shardmill.metadata.head import EMPTY, Head
from shardmill.metadata.ledger import LedgerRow
from shardmill.repo.destination import Destination
from shardmill.repo.ledgers import Held, Ledgers
from shardmill.repo.snapshot import Snapshot
from shardmill.runtime.units import counted, list_some
from shardmill.sources.items import Listed
from shardmill.spec import Spec
from shardmill.spec.periods import period_of


@dataclass(frozen=True)
class DropFolder:
    """A spec's inputs, as one partition finds them shared out at the primary."""

    spec: Spec
    spec_file: str | None
    partition: str
    primary: Destination
    may_lose_inputs: bool

    @cached_property
    def snapshot(self) -> Snapshot:
        try:
            return self.primary.current_snapshot()
        except RepoMissingError:
            return Snapshot(self.primary.storage, EMPTY, None, exists=False)

    def has_delivered(self) -> bool:
        """Whether the spec has ever found inputs. Until then, an empty folder is more likely a wrong one."""
        states = self.snapshot.head.states().values()
        return any(state.lineage.spec == self.spec.name and state.ledger_parts for state in states)

    def choose(self, inputs: Sequence[Input] | Sequence[Listed]) -> list[bool]:
        """Say of each input whether it is this partition's: new, or held by it already. A plain value always is."""
        ids = [one.id or LedgerRow() for one in inputs]
        own = self._own_inputs()
        held = [*self._held_by_others(inputs, ids), *own]
        holders, changed = _match(
            ids, sorted(held, key=lambda one: (bool(one.splits), one.partition == self.partition))
        )
        # A partition that has a correction of its own goes ahead, or two that have one would wait for each other.
        if changed and self.partition not in changed.values():
            raise self._changed_error({inputs[position].name: holder for position, holder in changed.items()})
        self._check_nothing_lost(own, ids)
        taken = [(holders.get(number) or changed.get(number)) in (None, self.partition) for number in range(len(ids))]
        if not any(taken) and not period_of(self.partition):
            raise SpecError(
                f"there is no new input for partition {self.partition}: other partitions hold all there is"
                + (f" ({list_some(sorted(set(holders.values())))})." if holders else "."),
                "To publish the same inputs again under this name, set `source.repeat_inputs: true`.",
            )
        return taken

    def _own_inputs(self) -> list[Held]:
        with suppress(DamagedError):  # this run is what mends its list
            return [held for held in Ledgers().find(self.snapshot, [self.partition]) if held.input.file]
        return []

    def _held_by_others(self, inputs: Sequence[Input] | Sequence[Listed], ids: Sequence[LedgerRow]) -> list[Held]:
        others = [name for name in self.snapshot.head.states() if name != self.partition]
        held = Ledgers().find(self.snapshot, others, {key for one in ids for key in one})
        if self.spec.incremental:
            members = [one if isinstance(one, Input) else one.frozen for one in inputs]
            earlier = held_by_receipts(self.snapshot, self.spec.name, members)
            splits = frozenset(self.spec.splits)
            held += [Held(ids[position], name, splits) for name, position in earlier if ids[position].file]
        return held

    def _check_nothing_lost(self, own: Sequence[Held], ids: Sequence[LedgerRow]) -> None:
        listed = {key for one in ids for key in (one.place, one.file)}
        lost = [held for held in own if held.splits and listed.isdisjoint((held.input.place, held.input.file))]
        if lost and not self.may_lose_inputs:
            raise RemovalError(
                f"partition {self.partition} holds the rows of {counted(len(own), 'input')}, of which {len(lost):,} "
                "can no longer be found. Nothing was published.",
                'If those rows should go, run it again with --replace ("Replace" in Airflow).',
            )

    def _changed_error(self, holders: dict[str, str]) -> SpecError:
        partitions = sorted(set(holders.values()))
        commands = [
            shlex.join(["shardmill", "run", self.spec_file or "SPEC", "--partition", one]) for one in partitions
        ]
        return SpecError(
            f"{list_some(list(holders), 3)} has changed since partition {list_some(partitions)} took it. "
            "Nothing was published.",
            f"To take the correction, first run {list_some([f'`{command}`' for command in commands])}. If each night "
            "brings new rows under the same names, set `source.repeat_inputs: true`.",
        )


def _match(ids: Sequence[LedgerRow], held: Sequence[Held]) -> tuple[dict[int, str], dict[int, str]]:
    """Return, by position, the partition that holds each input as it is, and the one that holds an earlier version.

    A held file that is gone from its path and is found elsewhere, with its name and content, has been moved. Of two
    partitions that hold an input, the later in `held` counts.
    """
    listed, listed_files = {one[:2] for one in ids}, {one.file for one in ids}
    exact = {one.input[:2]: one.partition for one in held}
    gone = [one for one in held if one.input[:2] not in listed]
    moved = {one.input.file: one.partition for one in gone}
    outdated = {one.input.place: one.partition for one in gone if one.input.file not in listed_files}
    holders, changed = {}, {}
    for position, one in enumerate(ids):
        if holder := exact.get(one[:2]) or moved.get(one.file):
            holders[position] = holder
        elif holder := outdated.get(one.place):
            changed[position] = holder
    return holders, changed


def lists_in(head: Head) -> set[str]:
    """Return the path of each list of inputs that a head names."""
    return {paths.ledger_part(one, name) for one, state in head.states().items() for name in state.ledger_parts}
