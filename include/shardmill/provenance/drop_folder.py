"""Which of a spec's inputs a run takes. Without {partition} they are a drop folder, which the partitions share out."""

import logging
import shlex
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from shardmill.errors import DamagedError, SpecError
from shardmill.inputs.arrivals import Arrival
from shardmill.locations import Credentials
from shardmill.metadata.ledger import LedgerPart, LedgerRow, Mark, has_any, pack_keys
from shardmill.provenance.freshness import correction_name
from shardmill.provenance.intake import Intake
from shardmill.provenance.recognition import Changed, Namesake, New, Recognition, Same, Twin, learn_contents
from shardmill.repo.ledgers import Held, Ledger, Ledgers, is_open_correction
from shardmill.repo.snapshot import Snapshot
from shardmill.runtime.units import counted, list_some
from shardmill.spec import Spec
from shardmill.spec.periods import period_of

log = logging.getLogger("shardmill.found")


@dataclass(frozen=True)
class DropFolder:
    """A spec's inputs, as one partition finds them shared out at the primary."""

    spec: Spec
    spec_file: str | None
    partition: str
    snapshot: Snapshot
    planned_elsewhere: Mapping[int, str]  # by id, the inputs of other partitions' runs that are under way
    replace: bool
    only_own_inputs: bool  # it runs under --missing or --stale

    def has_delivered(self) -> bool:
        """Whether the spec has ever found inputs. Until then, an empty folder is more likely a wrong one."""
        states = self.snapshot.head.states().values()
        return any(state.lineage.spec == self.spec.name and state.ledger_parts for state in states)

    @property
    def is_mirror(self) -> bool:
        """Whether the partition is simply all that no other holds, as it is now."""
        return self.spec.incremental and not period_of(self.partition)

    def share(
        self, arrivals: Sequence[Arrival], credentials: Credentials, unlisted: Sequence[tuple[str, LedgerRow]] = ()
    ) -> tuple[list[bool], Intake]:
        """Say of each file whether this run takes it. `unlisted` are inputs that partitions hold without a ledger."""
        ledgers, states = Ledgers(), self.snapshot.head.states()
        own_parts = None
        with suppress(DamagedError):  # this run is what mends its ledger
            own_parts = ledgers.parts(self.snapshot, self.partition)
        if own_parts is None:
            del states[self.partition]
        whole = ledgers.read(self.snapshot, states).with_inputs(unlisted)
        own = whole.held(whole.of_partition(self.partition))
        ledger = whole.without_inputs_of(self.partition) if self.is_mirror else whole
        learn_contents(arrivals, whole, credentials)
        share = _Allotment(
            self, arrivals, ledger, own, knows_own=bool(own) or (own_parts is not None and not self._has_rows)
        )
        sightings = [part for part in own_parts or () if has_any(part.table(), Mark.SIGHTING).any()]
        return share.decide(sightings)

    @property
    def _has_rows(self) -> bool:
        return self.snapshot.head.state_of(self.partition).rows > 0

    def may_take_new(self, takes_a_change: bool) -> bool:
        """A rerun must not put later nights' files under its own date. A lone `v1` has no night to leave them to."""
        head, period = self.snapshot.head, period_of(self.partition)
        state = head.state_of(self.partition)
        if self.is_mirror or not (state.summary or state.ledger_parts):
            return True
        later = (other for other in map(period_of, head.partitions) if other and period and other.start > period.start)
        is_alone = not period and head.partitions.keys() <= {self.partition}
        return not self.only_own_inputs and not any(later) and (is_alone or not takes_a_change)

    def command(self, partition: str, *options: str) -> str:
        return f"`{shlex.join(['shardmill', 'run', self.spec_file or 'SPEC', '--partition', partition, *options])}`"


@dataclass
class _Allotment:
    """Works out one partition's share of one listing."""

    folder: DropFolder
    arrivals: Sequence[Arrival]
    ledger: Ledger
    own: Sequence[Held]
    knows_own: bool  # false if its ledger is lost, or was never written
    taken: dict[int, LedgerRow] = field(default_factory=dict)  # by position
    sightings: dict[int, LedgerRow] = field(default_factory=dict)  # by place
    replaced: dict[int, int] = field(default_factory=dict)  # by the id of an own input, the position of its change
    left: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))  # names of files, by the note on them

    def __post_init__(self) -> None:
        source, head = self.folder.spec.source, self.folder.snapshot.head
        self._partition, self._policy = self.folder.partition, source.changed_files
        self._is_live = head.partitions.__contains__
        self._turn = 1 + int(self.ledger.table["turn"].max(initial=0))
        self._seen = Recognition(self.arrivals, self.ledger, self.folder.is_mirror or source.keep_twins, self._rank)

    def _rank(self, held: Held) -> tuple[bool, ...]:
        return not held.input.marks & Mark.REPLACED, self._is_live(held.partition), held.partition == self._partition

    def decide(self, earlier_sightings: Sequence[LedgerPart]) -> tuple[list[bool], Intake]:
        findings = sorted(self._seen.findings.items())
        new: list[int] = []
        others_changed: dict[int, Changed] = {}
        own_files: dict[int, int] = {}  # by id, a position
        for at, finding in findings:
            match finding:
                case Namesake(other):
                    raise self._namesake_error(self.arrivals[at].name, other)
                case Same(held, is_twin):
                    self._note_held(at, held, is_twin)
                    if held.partition == self._partition and (held.input.id not in own_files or not is_twin):
                        own_files[held.input.id] = at
                case New():
                    new.append(at)
                case Changed() if self._is_new_input(finding):
                    new.append(at)
                case Changed(held) if held.partition == self._partition:
                    self._take_change(at, finding)
                case Changed():
                    others_changed[at] = finding

        takes_new = not self.knows_own or self.folder.may_take_new(takes_a_change=bool(self.replaced))
        self._leave_changes(others_changed, may_refuse=takes_new)
        self._take_own(own_files)
        self._take_new(new, takes_new)
        self._note_twins([(at, finding.of) for at, finding in findings if isinstance(finding, Twin)])
        places_taken = {row.place for row in self.taken.values() if row.turn == self._turn}
        for row in self._seen.vacated():
            if row.place not in places_taken and row.place not in self.sightings:
                self._note(row, row.id, row.marks & Mark.OF_A_PATH)
        if self.folder.only_own_inputs and not (self.replaced or self.folder.replace):
            self._check_no_correction_is_gone()
        log.info("This run takes %s of them.", f"{len(self.taken):,}")
        return [at in self.taken for at in range(len(self.arrivals))], self._intake(earlier_sightings)

    def _is_new_input(self, change: Changed) -> bool:
        return self._policy == "new" and not change.has_grown and not change.is_torn

    def _is_correction(self, change: Changed) -> bool:
        """Whether the spec has said what such a change means."""
        return change.has_grown if self._policy == "new" else self._policy == "correction" and not change.may_be_new

    def _take(self, at: int) -> None:
        one = self.arrivals[at]
        marks = Mark.OPEN_ENDED if one.lacks_its_ending else 0
        self.taken[at] = one.row._replace(id=self._seen.ids[at], turn=self._turn, marks=marks)

    def _note(self, row: LedgerRow, input_id: int, marks: int) -> bool:
        """Record what is at a path, unless that is known. Return whether it is news."""
        sighting = row._replace(id=input_id, marks=marks | Mark.SIGHTING, member=0, turn=self._turn)
        known = self._seen.places.get(row.place)
        if known and _facts(known) == _facts(sighting):
            return False
        self.sightings[row.place] = sighting
        return True

    def _note_held(self, at: int, held: Held, is_twin: bool) -> None:
        if self._note(self.arrivals[at].row, held.input.id, Mark.TWIN if is_twin else 0) and is_twin:
            self.left[f"Passed over what partition {held.partition} holds already"].append(self.arrivals[at].name)

    def _note_twins(self, twins: Sequence[tuple[int, int]]) -> None:
        for at, original in twins:
            if original in self.taken:
                self._note(self.arrivals[at].row, self.taken[original].id, Mark.TWIN)
                self.left["Passed over the twins of files that this run takes"].append(self.arrivals[at].name)

    def _take_change(self, at: int, change: Changed) -> None:
        name, held = self.arrivals[at].name, change.held
        may_lose_rows = self.folder.replace or not self._is_live(self._partition)
        if change.is_torn and not may_lose_rows:
            raise SpecError(
                f"{name} is shorter than when partition {self._partition} took it, and breaks off, so it seems to be "
                "torn. Nothing was published.",
                "Put the whole file in its place. If it is as it should be, run "
                f"{self.folder.command(self._partition, '--replace')}.",
            )
        if not (may_lose_rows or change.has_grown or self._is_correction(change)):
            raise self._changed_error({name: change})
        if (other := self.replaced.setdefault(held.input.id, at)) != at:
            raise self._two_versions_error(other, at, held)
        self._take(at)

    def _leave_changes(self, changes: Mapping[int, Changed], may_refuse: bool) -> None:
        """These are of other partitions' inputs, and only a run of such a partition can take one."""
        refused, corrections = {}, dict[int, int]()
        for at, change in changes.items():
            one, held = self.arrivals[at], change.held
            if change.is_torn or not self._is_live(held.partition):
                self._note_correction(one, change)
            elif self._is_correction(change):
                if (other := corrections.setdefault(held.input.id, at)) != at and may_refuse:
                    raise self._two_versions_error(other, at, held)
                self._note_correction(one, change)
            else:
                refused[one.name] = change
        if refused and may_refuse:  # or else two partitions that each have a change would wait for each other
            raise self._changed_error(refused)

    def _note_correction(self, one: Arrival, change: Changed) -> None:
        holder, input_id = change.held.partition, change.held.input.id
        kind = Mark.TORN if change.is_torn else Mark.GROWN if change.has_grown else 0
        self._note(one.row, input_id, Mark.CORRECTED | kind)
        if self._is_accepted(holder, one.row._replace(id=input_id)):
            return
        if change.is_torn:
            self.left[f"Left what seems to be torn, and kept its rows in partition {holder}"].append(one.name)
        else:
            state = "which is now outdated" if self._is_live(holder) else "which was dropped"
            self.left[f"Left what has changed since partition {holder} took it, {state}"].append(one.name)

    def _is_accepted(self, partition: str, correction: LedgerRow) -> bool:
        return correction_name(correction) in self.folder.snapshot.head.state_of(partition).lineage.accepts

    def _take_own(self, own_files: Mapping[int, int]) -> None:
        for held in self.own:
            row = held.input
            if row.id in own_files and row.id not in self.replaced and not row.marks & Mark.REPLACED:
                at = own_files[row.id]
                now = self.arrivals[at].row
                if row.marks & (Mark.PUSHED | Mark.REPEATABLE):  # its place was no path in this folder
                    self.taken[at] = now._replace(id=row.id, turn=self._turn)
                else:
                    self.taken[at] = row._replace(
                        member=now.member, marks=row.marks & Mark.OPEN_ENDED, values=0, rows=0
                    )

    def _take_new(self, new: Sequence[int], takes_new: bool) -> None:
        as_before = {_facts(held.input): held.input.turn for held in self.own} if self.folder.is_mirror else {}
        for at in new:
            if other := self.folder.planned_elsewhere.get(self._seen.ids[at]):
                self.left[f"Left to the run of partition {other}, which is under way"].append(self.arrivals[at].name)
            elif takes_new:
                self._take(at)
                self.taken[at] = self.taken[at]._replace(turn=as_before.get(_facts(self.taken[at]), self._turn))
            else:
                self.left["Left to the next night, since a rerun takes only its own inputs"].append(
                    self.arrivals[at].name
                )

    def _check_no_correction_is_gone(self) -> None:
        """Otherwise the run that is to take it would succeed, and leave the partition outdated."""
        for held, seen in self.ledger.corrections():
            now = self.sightings.get(seen.place, seen)
            is_due = held.partition == self._partition and not self._is_accepted(held.partition, seen)
            if is_due and is_open_correction(now):
                raise SpecError(
                    f"the correction of an input of partition {self._partition} can no longer be found. "
                    "Nothing was published.",
                    "Put it back, or `accept` the partition as it is.",
                )

    def _intake(self, earlier_sightings: Sequence[LedgerPart]) -> Intake:
        folder = self.folder
        own = [] if folder.is_mirror else [held.input for held in self.own]
        members = {row.id: row.member for row in self.taken.values()}
        claimed = [row.marked(Mark.REPLACED) for row in own if row.id in self.replaced or row.marks & Mark.REPLACED]
        published = [row for row in own if self._is_live(self._partition) and not row.marks & Mark.REPLACED]
        gone = [row for row in published if row.id not in members and row.id not in self.replaced]
        moved = [row for row in published if members.get(row.id, row.member) != row.member]
        absent = moved if folder.replace else [*moved, *gone]
        forfeited = [row for row in published if row.id in self.replaced] + (gone if folder.replace else [])
        if not (self.taken or absent or period_of(self._partition)):
            raise self._nothing_new_error()

        with_rows = {
            held.input.id: held.input.place
            for held in self.own
            if held.splits and not held.input.marks & Mark.WITHOUT_ROWS
        }
        places = set(with_rows.values()) if folder.is_mirror else set()
        protected = {at for at, row in self.taken.items() if row.id in with_rows or row.place in places}
        protected |= {at for input_id, at in self.replaced.items() if input_id in with_rows}
        sightings = [LedgerPart.of(self.sightings.values())] if self.sightings else []
        return Intake(
            others=(*earlier_sightings, *sightings),
            is_from_drop_folder=True,
            listed_at=folder.snapshot.head.commit,
            absent=LedgerPart.of(absent) if absent else None,
            forfeited=pack_keys(row.member for row in forfeited),
            with_published_rows=pack_keys(() if folder.replace else (self.taken[at].member for at in protected)),
            notes=tuple(f"{note}: {list_some(names)}." for note, names in self.left.items()),
        ).with_rows([*self.taken.values(), *(row._replace(member=0) for row in claimed)])

    def _changed_error(self, changes: Mapping[str, Changed]) -> SpecError:
        holders = sorted({change.held.partition for change in changes.values()})
        ways = list_some([self._way_to_take(holder, changes.values()) for holder in holders])
        return SpecError(
            f"{list_some(list(changes), 3)} has changed since partition {list_some(holders)} took it. "
            "Nothing was published.",
            f"If that is a correction, first {ways}. If it has new rows, give it another name. To settle this for "
            "good, set `source.changed_files` to `correction` or to `new`.",
        )

    def _way_to_take(self, partition: str, changes: Collection[Changed]) -> str:
        """--replace takes any change, but would also lose the rows of the partition's inputs that are gone."""
        own = [change for change in changes if change.held.partition == partition]
        if any(change.held.input.marks & Mark.PUSHED for change in own):
            return f"push all that it should hold, with --partition {partition} --replace"
        if all(change.has_grown or self._is_correction(change) for change in own):
            return f"run {self.folder.command(partition)}"
        found = {one.held.input.id for one in self._seen.findings.values() if isinstance(one, Same | Changed)}
        with_rows = self.ledger.of_partition(partition) & ~has_any(self.ledger.table, Mark.WITHOUT_ROWS)
        if gone := [held for held in self.ledger.held(with_rows) if held.input.id not in found]:
            return (
                f"put back the {counted(len(gone), 'other input')} of partition {partition} that can no longer be found"
            )
        return f"run {self.folder.command(partition, '--replace')}"

    def _two_versions_error(self, first: int, second: int, held: Held) -> SpecError:
        return SpecError(
            f"{self.arrivals[first].name} and {self.arrivals[second].name} both seem to be other versions of one "
            f"input of partition {held.partition}. Nothing was published.",
            "If one is a new delivery, as after a log's rotation, give it a name of its own. If not, remove the older.",
        )

    def _namesake_error(self, name: str, other: str) -> SpecError:
        return SpecError(
            f"{name} has the same name and content as {other}, so it may be a second copy. Nothing was published.",
            "Set `source.keep_twins`: to false to pass such a file over, or to true to take it too.",
        )

    def _nothing_new_error(self) -> SpecError:
        holders = {one.held.partition for one in self._seen.findings.values() if isinstance(one, Same | Changed)}
        return SpecError(
            f"there is no new input for partition {self._partition}: other partitions hold all there is"
            + (f" ({list_some(sorted(holders))})." if holders else "."),
            "To publish the same inputs again under this name, set `source.repeat_inputs: true`.",
        )


def _facts(row: LedgerRow) -> tuple[int, ...]:
    """Return what a row says of its path, whenever that was seen."""
    return row.place, row.id, row.content or row.file, row.context, row.version, row.marks & Mark.OF_A_PATH
