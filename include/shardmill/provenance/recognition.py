"""What each file of a drop folder is to the dataset's ledger: held, changed, a twin, or new."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from shardmill.inputs.arrivals import Arrival
from shardmill.locations import Credentials
from shardmill.metadata.ledger import LedgerRow, Mark, has_any, input_key, is_among, rows_in
from shardmill.repo.ledgers import Held, Ledger
from shardmill.runtime.threads import parallel_map

_GONE = Mark.VACANT | Mark.LEFT


@dataclass(frozen=True)
class Same:
    """A held input: at a path that is known, at a new one, or at a further one."""

    held: Held
    is_twin: bool = False


@dataclass(frozen=True)
class Changed:
    """Another version of a held input."""

    held: Held
    has_grown: bool = False
    may_be_new: bool = False  # its path has been vacant, or was only a twin's
    is_torn: bool = False  # it is shorter, and lacks the ending of its format


@dataclass(frozen=True)
class Twin:
    """The same as another file that no partition holds."""

    of: int  # that file's position


@dataclass(frozen=True)
class Overtaken:
    """A correction that a run has seen before, of an input that now has a later one."""


@dataclass(frozen=True)
class Namesake:
    """An item or a media file with the name and the content of one in another folder, which may or may not be meant."""

    other: str


@dataclass(frozen=True)
class New:
    id: int


Recognised = Same | Changed | Twin | Overtaken | Namesake | New


def learn_contents(arrivals: Sequence[Arrival], ledger: Ledger, credentials: Credentials) -> None:
    """Read those files of which the listing cannot say whether the ledger knows them."""
    table = ledger.table
    by_version = {
        row.version: row for row in rows_in(table[ledger.matching(version=(one.row.version for one in arrivals))])
    }
    for one in arrivals:
        if one.row.version in by_version and by_version[one.row.version].content:
            one.take_content_of(by_version[one.row.version])
    contents = set(table["content"][ledger.matching(content=(one.row.content for one in arrivals))].tolist())
    without_content = table["file"][table["content"] == 0]
    files = set(without_content[is_among(without_content, (one.row.file for one in arrivals))].tolist())
    unknown = [one for one in arrivals if one.row.content not in contents]

    methods: dict[int, set[int]] = defaultdict(set)  # that the inputs of each size are known by
    sizes: dict[int, set[int]] = defaultdict(set)  # that there have been under each stem, and at each place
    near = ledger.matching(
        size=(one.row.size for one in unknown),
        name=(one.row.name for one in unknown if one.may_grow),
        place=(one.row.place for one in unknown),
    )
    known = np.unique(table[near][["size", "method", "name", "place"]]).tolist()
    for size, method, name, place in known:
        methods[size].add(method)
        sizes[name].add(size)
        sizes[place].add(size)
    for one in unknown:
        methods[one.row.size].add(one.row.method)
    all_methods = {*np.unique(table["method"]).tolist(), *(one.row.method for one in unknown)}

    def read_if_in_doubt(one: Arrival) -> None:
        row = one.row
        shorter = {size for size in sizes[row.name] if size and (size < row.size or not row.content)}
        beginnings = shorter if one.may_grow else set()
        may_be_torn = one.may_be_torn_unseen and any(size > row.size for size in sizes[row.place])
        if not row.content or beginnings or may_be_torn or methods[row.size] - {0, row.method}:
            one.read(credentials, all_methods, beginnings)
        elif one.is_table and one.may_be_torn_unseen:
            one.read_tail(credentials)

    # What an earlier format knew by a version alone is not fetched only to know it better.
    parallel_map(read_if_in_doubt, [one for one in unknown if one.row.file not in files or one.locate().stamp], 8)


class Recognition:
    """Compares a whole listing with the ledger, since what a file is depends on where the others lie."""

    def __init__(
        self, arrivals: Sequence[Arrival], ledger: Ledger, keep_twins: bool | None, rank: Callable[[Held], object]
    ) -> None:
        """Of two partitions that hold an input, the one with the higher `rank` counts."""
        self._arrivals, self._keep_twins = arrivals, keep_twins
        self._load(ledger, rank)
        self.findings: dict[int, Recognised] = {}  # by position
        self.moved: set[int] = set()  # the ids of the inputs that have come to a new path
        self._present: dict[int, str] = {}  # by id, the name of a file that has the input as it is held

        self._decide(self._at_known_place)
        self._decide(self._at_new_place)
        self._decide(self._changed)
        self._find_overtaken()
        self._find_twins()

    def _load(self, ledger: Ledger, rank: Callable[[Held], object]) -> None:
        arrivals, table, places = self._arrivals, ledger.table, ledger.latest_at_each_place
        keys = [key for one in arrivals for key in (one.row.place, one.former_place)]
        is_described = ledger.matching(
            content=(key for one in arrivals for key in (*one.contents, *one.beginnings)),
            file=(one.row.file for one in arrivals),
        )
        is_open = is_among(places["place"], keys) | ~has_any(places, _GONE)
        ids = np.concatenate([table["id"][is_described], places["id"][is_open]])
        self.places = {row.place: row for row in rows_in(places[np.isin(places["id"], ids)])}
        self._places_of: dict[int, list[LedgerRow]] = defaultdict(list)
        for row in self.places.values():
            self._places_of[row.id].append(row)
        ranked = sorted(ledger.held(np.isin(table["id"], ids)), key=rank)  # type: ignore[arg-type]
        self._held = {held.input.id: held for held in ranked}
        self._ranks = {held.input.id: position for position, held in enumerate(ranked)}
        self._ids = table["id"][~has_any(table, Mark.SIGHTING)]
        self._described: dict[int, list[LedgerRow]] = defaultdict(list)  # by content or, for want of that, by file
        self._of_nobody: dict[int, list[LedgerRow]] = defaultdict(list)  # sightings of what no partition holds now
        for row in rows_in(table[is_described]):
            (self._described if row.id in self._held else self._of_nobody)[row.content or row.file].append(row)

    def _decide(self, find: Callable[[Arrival], Recognised | None]) -> None:
        for position, one in enumerate(self._arrivals):
            if position not in self.findings and (finding := find(one)):
                if isinstance(finding, Changed):
                    finding = replace(finding, is_torn=self._is_torn(one, finding.held.input))
                self.findings[position] = finding

    def _at_known_place(self, one: Arrival) -> Recognised | None:
        place = self.places.get(one.row.place)
        if place is None or place.marks & Mark.LEFT:
            return None
        held = self._held[place.id]
        is_as_seen = place.content in one.contents and place.context == one.row.context
        if place.marks & Mark.CORRECTED and is_as_seen and _has_rows(held):
            return Changed(held, bool(place.marks & Mark.GROWN), bool(place.marks & Mark.VACANT))
        if held not in self._holders(one, corrections=False):
            return None
        self._present.setdefault(place.id, one.name)
        return Same(held, is_twin=bool(place.marks & Mark.TWIN))

    def _at_new_place(self, one: Arrival) -> Recognised | None:
        holders = [held for held in self._holders(one, corrections=False) if not held.input.marks & Mark.REPLACED]
        absent = [held for held in holders if held.input.id not in self._present]
        if holders and (absent or (one.is_table and not self._keep_twins)):
            held = (absent or holders)[0]
            self.moved.add(held.input.id)
            self._present.setdefault(held.input.id, one.name)
            return Same(held, is_twin=not absent)
        still_there = [
            held for held in self._holders(one, False, in_any_context=True) if held.input.id in self._present
        ]
        if one.is_table or self._keep_twins or not still_there:
            return None
        other = self._present[still_there[0].input.id]
        return Namesake(other) if self._keep_twins is None else Same(still_there[0], is_twin=True)

    def _changed(self, one: Arrival) -> Recognised | None:
        earlier = self._holders(one, corrections=True)  # what the file is a known version of, replaced or not yet taken
        if self._keep_twins:
            earlier = [held for held in earlier if held not in self._holders(one, corrections=False)]
        if changed := self._grown(one) or self._in_place_of_another(one) or self._in_another_context(one):
            is_left_over = earlier and changed.has_grown and not _has_rows(earlier[0])
            return Same(earlier[0], is_twin=True) if is_left_over else changed
        if not earlier:
            return self._once_in_place_of_another(one)
        if _has_rows(earlier[0]):
            return Changed(earlier[0])
        return None if self._keep_twins else Same(earlier[0], is_twin=True)

    def _grown(self, one: Arrival) -> Changed | None:
        rows = (row for key in one.beginnings for row in self._described.get(key, ()))
        fitting = [
            row
            for row in rows
            if (row.name, row.context) == (one.row.name, one.row.context) and _has_rows(self._held[row.id])
        ]
        longest = max(fitting, key=lambda row: row.size, default=None)
        if longest is None:
            return None
        return Changed(
            self._held[longest.id], has_grown=not longest.marks & Mark.CORRECTED or bool(longest.marks & Mark.GROWN)
        )

    def _in_place_of_another(self, one: Arrival) -> Changed | None:
        place = self.places.get(one.row.place)
        if place is None and (former := self.places.get(one.former_place)) and not former.content:
            place = None if former.id in self._present else former
        if place is None or place.marks & Mark.LEFT or not _has_rows(held := self._held[place.id]):
            return None
        if place.id in self.moved and not place.marks & Mark.CORRECTED:
            return None
        is_only_a_twins = bool(place.marks & Mark.TWIN) and place.id in self._present
        return Changed(held, may_be_new=bool(place.marks & Mark.VACANT) or is_only_a_twins)

    def _once_in_place_of_another(self, one: Arrival) -> Changed | None:
        """A restore may have undone a correction that has since moved. Its sightings still say where it lay."""
        for seen in (row for key in one.contents for row in self._of_nobody.get(key, ())):
            place = self.places.get(seen.place)
            if place and place.turn < seen.turn and place.id not in self._present and _has_rows(self._held[place.id]):
                return Changed(self._held[place.id])
        return None

    def _is_torn(self, one: Arrival, held: LedgerRow) -> bool:
        if any(row.marks & Mark.TORN for key in one.contents for row in self._described.get(key, ())):
            return True
        had_an_ending = not held.marks & Mark.OPEN_ENDED or not one.row.size
        return had_an_ending and one.lacks_its_ending and one.row.size < held.size

    def _in_another_context(self, one: Arrival) -> Changed | None:
        for held in self._holders(one, corrections=False, in_any_context=True):
            if _has_rows(held) and held.input.id not in self._present and not held.input.marks & Mark.REPEATABLE:
                places = self._places_of[held.input.id]
                return Changed(held, may_be_new=all(place.marks & _GONE for place in places))
        return None

    def _holders(self, one: Arrival, corrections: bool, in_any_context: bool = False) -> list[Held]:
        """Return the held inputs that have a file's content, the one that counts first."""
        row = one.row
        counts_name = not one.is_table or self._keep_twins

        def fits(known: LedgerRow) -> bool:
            if not known.content:
                return True
            is_meant = corrections or not known.marks & Mark.CORRECTED
            own_context = self._held[known.id].input.context
            context = known.context if known.marks & Mark.CORRECTED or not own_context else own_context
            is_named_so = known.name == row.name or not counts_name or known.place == row.place
            return is_meant and is_named_so and (in_any_context or context == row.context)

        described = [known for key in one.contents for known in self._described.get(key, ())]
        # Once a sighting has said more of an input than its version, that decides.
        identified = {known.id for known in described if not known.marks & Mark.CORRECTED}
        described += [known for known in self._described.get(row.file, ()) if known.id not in identified]
        ids = {known.id for known in described if fits(known)}
        return [self._held[one] for one in sorted(ids, key=self._ranks.__getitem__, reverse=True)]

    def _find_overtaken(self) -> None:
        def last_seen(at: int) -> float:
            described = (row for key in self._arrivals[at].contents for row in self._described.get(key, ()))
            return max((row.turn for row in described if row.marks & Mark.CORRECTED), default=math.inf)

        changes: dict[int, dict[int, float]] = defaultdict(dict)  # by id and position
        for at, finding in self.findings.items():
            if isinstance(finding, Changed) and not finding.is_torn:
                changes[finding.held.input.id][at] = last_seen(at)
        for turns in changes.values():
            self.findings |= {at: Overtaken() for at, turn in turns.items() if turn < max(turns.values())}

    def _find_twins(self) -> None:
        """Of files that are the same, a change counts before a new one, and the shortest name before `a (1).csv`."""
        first: dict[tuple[int, int], int] = {}
        unheld = [at for at in range(len(self._arrivals)) if isinstance(self.findings.get(at), Changed | None)]
        counts_path = bool(self._keep_twins)
        ids = {at: self._arrivals[at].natural_id(counts_path) for at in unheld}
        used = set(self._ids[is_among(self._ids, ids.values())].tolist())
        self.ids: dict[int, int] = {}  # by position, the id under which a file would be taken
        for at in sorted(unheld, key=lambda at: (at not in self.findings, len(self._arrivals[at].name))):
            one = self._arrivals[at]
            keys = [(content, one.row.context if one.is_table else one.row.name) for content in one.contents]
            original = next((first[key] for key in keys if key in first), None)
            if original is None or self._keep_twins:
                first |= dict.fromkeys(keys, at)
                self.ids[at] = self._unused(ids[at], used)
                self.findings.setdefault(at, New(self.ids[at]))
            elif one.is_table or self._keep_twins is False:
                self.findings[at] = Twin(original)
            else:
                self.findings[at] = Namesake(self._arrivals[original].name)

    def _unused(self, natural: int, used: set[int]) -> int:
        """A relabelled file, or a version that comes back, would have the id of an input that it is not."""
        found = natural
        while found in used or (found != natural and is_among(self._ids, [found]).any()):
            found = input_key(str(found))
        return found

    def vacated(self) -> Iterator[LedgerRow]:
        """Yield what has become of the known paths that no longer have their inputs."""
        listed = {one.row.place: self.findings[at] for at, one in enumerate(self._arrivals)}
        corrected = {finding.held.input.id for finding in self.findings.values() if isinstance(finding, Changed)}
        for place in self.places.values():
            finding = listed.get(place.place)
            if place.marks & Mark.LEFT or (isinstance(finding, Same | Changed) and finding.held.input.id == place.id):
                continue
            if place.id in (corrected if place.marks & Mark.CORRECTED else self.moved):
                yield place.marked(Mark.LEFT)
            elif finding is None and not place.marks & Mark.VACANT:
                yield place.marked(Mark.VACANT)


def _has_rows(held: Held) -> bool:
    return not held.input.marks & Mark.WITHOUT_ROWS
