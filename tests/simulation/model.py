"""The guarantees and rules, checked after every call that changes anything.

The model reads the disks from behind, with json and pyarrow alone. To it a dataset is {partition: {split: rows}}.
"""

import base64
import hashlib
import json
import re
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import combinations

import pyarrow as pa
import pyarrow.parquet as pq

from shardmill.errors import DamagedError, ExpiredError
from shardmill.names import short_hash
from tests.simulation.damage import HEAD
from tests.simulation.memory import Memory
from tests.simulation.operations import (
    Alter,
    Delete,
    Drop,
    Gc,
    Lift,
    Night,
    Push,
    Read,
    Repair,
    Restore,
    Run,
    Sync,
    Tag,
    without,
)

# What an operation may rightly say when nothing has failed, but others have got in its way or its request is wrong.
REFUSALS = re.compile(
    r"was changed by another run|already holds other rows|has no (partition|tag|split|snapshot)"
    r"|holds no (shardmill )?dataset"
    r"|already has a tag or branch"
    r"|already names snapshot|another writer has since changed|has just changed|has other rows in that partition"
    r"|is not a shardmill dataset|already holds in partition|it is not known wh"
    r"|holds the rows of|and this run made|was dropped there|is not known to be older|would be doubled"
    r"|would double rows|has taken some of this run's inputs|can no longer be found"
    r"|keeps out of|has no rule|is not known\. There are none|has been lifted or has not|others are at work there"
    r"|is not known\. Did you|has no rows to alter|two columns would be|which the dataset has already"
    r"|has rows in partition"
    r"|from `alter --add`|only a part of an `alter`|some partitions would have column"
    r"|`alter` has replaced column|has missed the `alter`"
)

Writer = Run | Push | Drop | Restore | Sync | Delete | Alter


class Violation(Exception):
    pass


def require(condition, rule, details):
    if not condition:
        raise Violation(f"{rule}: {details}")


@lru_cache(maxsize=1000)
def rows_in(shard):
    return tuple(pq.read_table(pa.BufferReader(shard))["id"].to_pylist())


@lru_cache(maxsize=1000)
def columns_in(shard):
    columns = pq.read_table(pa.BufferReader(shard)).to_pydict()
    twice = [2 * row for row in columns["id"]]
    require(all(columns.get(name, twice) == twice for name in "ab"), "a value stays in its row", columns)
    return frozenset(columns)


def named(partitions):
    """Without the appended ones, which a destination takes only if it does not hold their rows at that moment."""
    return {name: splits for name, splits in partitions.items() if not name.startswith("push-")}


def with_rows(partitions):
    """Without the empty nights, of which nothing is left once their records are lost."""
    return {name: splits for name, splits in partitions.items() if splits}


def held(path):
    return "_shardmill/held" + path.removeprefix("data").replace(".parquet", ".held")


def row_of(rule):
    """The one row that a rule keeps out, found by trying each."""
    digest = base64.b64decode(rule["digests"])
    return next(row for row in range(100) if hashlib.sha256(f"{rule['salt']}{row}".encode()).digest()[:16] == digest)


def is_same_head(one, other):
    """Whether two heads differ at most in the spaces that fence off late writers, and so in their checksums."""
    return one == other or (one and other and one[:-35].rstrip() == other[:-35].rstrip())


def is_greedy(operation):
    """Whether it removes replaced files at once."""
    return (isinstance(operation, Gc) and operation.grace == "0") or getattr(operation, "purge", False)


@dataclass
class Head:
    """A head as it was seen, from the call at which it appeared."""

    since: int
    data: bytes | None = None
    manifests: dict = field(default_factory=dict)
    tags: dict = field(default_factory=dict)
    rules: dict = field(default_factory=dict)  # by id, the row that each keeps out
    rows: dict = field(default_factory=dict)

    @property
    def snapshot(self):
        return short_hash(self.manifests)


class Model:
    def __init__(self, disks, clock):
        self._clock = clock
        self.heads = {disk: [Head(0)] for disk in disks}
        self.snapshots = {}  # by id, its manifests
        self._manifests = {}  # by name, each split's shards and rows
        self._columns = {}  # by a manifest's name, those of each shard
        self._origins = {}  # by a manifest's name, that of each split, if it is known
        self._in_data = {disk: set() for disk in disks}
        self._removed = {disk: set() for disk in disks}  # shards that some commit has removed
        self._retained = {disk: set() for disk in disks}  # replaced manifests that no gc has had the right to remove
        self.has_merged = False  # a replica has got a mix of splits that the primary never had
        self.damage = {}  # by disk, what was done to it
        self.is_damaged = False  # until a repair has got to its end
        self.revived_tags = set()  # those that a repair has kept in doubt, each with its disk and snapshot
        self.deleted = set()  # the rows that any rule has kept out at any time
        self._actors = []
        self._greedy_gcs = []  # those without a grace period that are running
        self._last_greedy_gc = -1

    def rows_of(self, snapshot):
        return {name: self._rows(manifest) for name, manifest in self.snapshots[snapshot].items()}

    def shards_of(self, disk):
        return {path for manifest in self.heads[disk][-1].manifests.values() for path in self._shards(manifest)}

    def columns_at(self, disk):
        return set().union(*self._columns_of(self.heads[disk][-1]))

    def heads_since(self, disk, time):
        """The heads that a disk has had at any moment from `time` on."""
        heads = self.heads[disk]
        return [head for head, later in zip(heads, [*heads[1:], None], strict=True) if not later or later.since > time]

    def adopt(self, disk):
        """Take note of what a disk holds through no actor's doing."""
        self._note_head(disk)
        self._in_data[disk] = {path for path in Memory.disks[disk].files if path.startswith("data/")}

    def started(self, actor):
        self._actors.append(actor)
        if is_greedy(actor.operation):
            self._greedy_gcs.append(actor)
            self._retained = {disk: set() for disk in self._retained}

    def changed(self, actor, disk):
        before = self.heads[disk][-1]
        if self._note_head(disk):
            after = self.heads[disk][-1]
            self._check_commit(actor, disk, before, after)
            replaced = set(before.manifests.items()) - set(after.manifests.items())
            self._removed[disk] |= {path for _, manifest in replaced for path in self._shards(manifest)}
            if not self._met_greedy_gc(actor):
                self._retained[disk] |= replaced
        self._check_files(disk)

    def ended(self, actor):
        if actor in self._greedy_gcs:
            self._greedy_gcs.remove(actor)
            self._last_greedy_gc = self._clock()
        if actor.error is None:
            self._check_result(actor)
            return
        if self.is_damaged and isinstance(actor.operation, Gc):
            return
        require(not isinstance(actor.error, DamagedError), "nothing sound is called damaged", actor.error)
        if isinstance(actor.error, ExpiredError) and "has no snapshot" not in str(actor.error):
            require(self._greedy_gcs or self._last_greedy_gc >= 0, "only gc makes a snapshot expire", actor.error)
        elif not actor.is_disturbed and not self._met_greedy_gc(actor) and not self._lost_branch_to_twin(actor):
            require(REFUSALS.search(str(actor.error)), "an operation fails only for a reason", actor.error)

    def idle(self):
        """Writers that all went to both destinations, and that all got to their end, leave them alike."""
        writers = [actor for actor in self._actors if isinstance(actor.operation, Writer | Lift)]
        reached_both = all(actor.operation.disks == tuple(self.heads) and not actor.is_disturbed for actor in writers)
        if reached_both and not any("but not at destination" in str(actor.error) for actor in writers):
            primary, replica = (named(heads[-1].rows) for heads in self.heads.values())
            require(primary == replica, "destinations agree", (primary, replica))

    def _met_greedy_gc(self, actor):
        return bool(self._greedy_gcs) or self._last_greedy_gc >= actor.started

    def _lost_branch_to_twin(self, actor):
        """Two attempts at one plan share a branch on the Hub, and the first to end removes it."""

        def plan_of(one):
            if isinstance(one.operation, Alter):
                return one.operation.old, one.operation.new
            return one.operation.partition if isinstance(one.operation, Night) else getattr(one.operation, "rows", one)

        twins = [other for other in self._actors if other is not actor and plan_of(other) == plan_of(actor)]
        has_twin = any(other.ended > actor.started for other in twins)
        return has_twin and re.search("mem://commits-. does not hold what was sent", str(actor.error))

    def _note_head(self, disk):
        files = Memory.disks[disk].files
        data = files[HEAD].data if HEAD in files else None
        if is_same_head(data, self.heads[disk][-1].data) or (disk in self.damage and data == self.damage[disk].head):
            return False
        require(data is not None, "a head is never deleted", disk)
        stored = json.loads(data)
        manifests = {name: summary["manifest"] for name, summary in stored.get("partitions", {}).items()}
        for partition, name in manifests.items():
            if name not in self._manifests:
                self._require_file(disk, f"_shardmill/manifests/{partition}/{name}.json", "the head is whole")
                self._manifests[name] = self._read_manifest(files, partition, name)
        head = Head(self._clock(), data, manifests, stored.get("tags", {}))
        head.rules = {name: row_of(rule) for name, rule in stored.get("deletions", {}).items()}
        self.deleted |= set(head.rules.values())
        self.snapshots[head.snapshot] = manifests
        head.rows = self.rows_of(head.snapshot)
        self.heads[disk].append(head)
        return True

    def _read_manifest(self, files, partition, name):
        found = {}
        for split, part in json.loads(files[f"_shardmill/manifests/{partition}/{name}.json"].data)["splits"].items():
            paths = [shard["path"] for shard in part["shards"]]
            stored = [files.get(path) or files.get(held(path)) for path in paths]
            require(all(stored), "the head is whole", paths)
            self._columns.setdefault(name, []).extend(columns_in(file.data) for file in stored)
            self._origins.setdefault(name, {})[split] = part.get("origin")
            found[split] = (paths, tuple(row for file in stored for row in rows_in(file.data)))
        return found

    def _rows(self, manifest):
        return {split: rows for split, (_, rows) in self._manifests[manifest].items()}

    def _shards(self, manifest):
        return [path for paths, _ in self._manifests[manifest].values() for path in paths]

    def _ledger_parts(self, partition, manifest):
        origins = filter(None, self._origins.get(manifest, {}).values())
        return [f"_shardmill/inputs/{partition}/{origin['inputs']}.json" for origin in origins if "inputs" in origin]

    def _require_file(self, disk, path, rule):
        files = Memory.disks[disk].files
        require(path in files or (path.startswith("data/") and held(path) in files), rule, f"{disk} has lost {path}")

    def _check_files(self, disk):
        head = self.heads[disk][-1]
        kept = {"the head is whole": head.manifests.items()}
        if disk.startswith("objects"):  # a repo keeps its earlier revisions
            snapshots = [one for name, one in head.tags.items() if (disk, name, one) not in self.revived_tags]
            tagged = [entry for snapshot in snapshots for entry in self.snapshots.get(snapshot, {}).items()]
            kept |= {"a tagged snapshot is whole": tagged, "gc keeps its grace period": self._retained[disk]}
        for rule, entries in kept.items():
            for partition, manifest in entries:
                records = f"_shardmill/manifests/{partition}/{manifest}.json", *self._ledger_parts(partition, manifest)
                for path in (*records, *self._shards(manifest)):
                    self._require_file(disk, path, rule)

        in_data = {path for path in Memory.disks[disk].files if path.startswith("data/")}
        left, came = self._in_data[disk] - in_data, in_data - self._in_data[disk]
        require(left <= self._removed[disk], "a shard leaves data/ only because a commit removed it", left)
        published = (
            {path for one in self.heads[disk] for name in one.manifests.values() for path in self._shards(name)}
            if came
            else set()
        )
        require(came <= published, "a shard enters data/ only once it is published", came)
        self._in_data[disk] = in_data

    def _check_commit(self, actor, disk, before, after):
        operation = actor.operation
        if isinstance(operation, Repair):
            self._check_repair(disk, before, after)
            return
        tags = {name for name in before.tags | after.tags if before.tags.get(name) != after.tags.get(name)}
        if tags:
            is_asked = isinstance(operation, Tag) and tags == {operation.name}
            is_purged = getattr(operation, "purge", False) and not tags & after.tags.keys()
            is_right = is_purged or (is_asked and after.tags.get(operation.name) == operation.snapshot)
            require(is_right, "only `tag` changes a tag", tags)
        is_clean = without(set(after.rules.values()), after.rows) == after.rows
        require(is_clean or self.damage, "no commit has a deleted row", (after.rules, after.rows))
        lifted = before.rules.keys() - after.rules.keys()
        require(lifted <= {getattr(operation, "rule", None)}, "a rule stays until it is lifted", lifted)
        # The source is read after the target's head, so a copy is of what the source has held since then.
        sources = self.heads_since(operation.disks[0], before.since)
        known = {entry for head in (before, *sources) for entry in head.manifests.items()}
        self.has_merged |= not after.manifests.items() <= known
        if isinstance(operation, Alter) and disk == operation.disks[0]:
            self._check_alter(operation, before, after)
        if after.rows == before.rows:
            return
        require(isinstance(operation, Writer), "only a writer changes rows", operation)
        for name, old in before.rows.items():
            if not old.items() <= after.rows.get(name, {}).items():
                is_allowed = self._may_destroy(actor, disk, name, before.manifests[name], after.rows.get(name, {}))
                require(is_allowed, "rows are destroyed only on request", f"{disk} has lost {name} = {old}")
        if disk == operation.disks[0]:
            expected = operation.partitions_after(before.rows, self)
            if isinstance(operation, Night):
                self._check_night(operation, before.rows, after.rows)
            elif expected is None:
                self._check_append(operation, before.rows, after.rows)
            is_right = expected is None or self._is_but_for_deleted(operation, after.rows, expected)
            require(is_right, "a commit makes exactly its change", f"{expected} != {after.rows}")
            return
        for name in before.rows | after.rows:
            old, new = before.rows.get(name), after.rows.get(name)
            allowed = [old, *(source.rows.get(name) for source in sources)]
            if isinstance(operation, Push) and old:  # it keeps the other splits of the replica's partition
                kept = {split: rows for split, rows in old.items() if split != operation.split}
                allowed += [source.rows.get(name, {}) | kept for source in sources]
            if isinstance(operation, Delete) and old:  # it rewrites a partition of the replica's own
                allowed += without({operation.row}, {name: old}).values()
            require(new in allowed, "a copy is never stale", f"{disk} has {name} = {new}, which its source has not")

    def _is_but_for_deleted(self, operation, found, expected):
        """A run may obey a rule that has been lifted since its plan, or one that only its replica has."""
        if isinstance(operation, Delete):
            return found == expected
        subsets = (set(rows) for count in range(len(self.deleted) + 1) for rows in combinations(self.deleted, count))
        ways = [without(rows, expected) for rows in subsets]

        def is_possible(name, split):
            return any(way[name].get(split) == found[name].get(split) for way in ways)

        return found.keys() == expected.keys() and all(
            is_possible(name, split) for name in found for split in found[name] | expected[name]
        )

    def _may_destroy(self, actor, disk, partition, manifest, new):
        operation, old = actor.operation, self._rows(manifest)
        if (
            isinstance(operation, Drop | Restore | Delete)
            or getattr(operation, "replace", None)
            or getattr(operation, "partitions", None)
        ):
            return True
        if disk != operation.disks[0]:
            # A copy is behind if its source once had it, or if an earlier change at both was to replace it.
            was_there = any(head.manifests.get(partition) == manifest for head in self.heads[operation.disks[0]])
            others = [other.operation for other in self._actors if other is not actor]
            was_overruled = any(
                isinstance(one, Run | Push | Drop | Restore | Delete | Alter) and len(one.disks) == 2 for one in others
            )
            if was_there or was_overruled:
                return True
        if without(self.deleted, {partition: old}) == without(self.deleted, {partition: new}) and self.deleted:
            return isinstance(operation, Run | Push)  # by the rule of another of its destinations
        is_own = all(origin is None or "spec" in origin for origin in self._origins[manifest].values())
        keeps_enough = old.keys() <= new.keys() and 2 * sum(map(len, new.values())) >= sum(map(len, old.values()))
        return isinstance(operation, Run) and is_own and keeps_enough

    def _columns_of(self, head):
        return [columns for _, name in sorted(head.manifests.items()) for columns in self._columns.get(name, ())]

    def _check_alter(self, alter, before, after):
        old, new = self._columns_of(before), self._columns_of(after)
        is_whole = any(new == list(map(one.columns_after, old)) for one in self._meanings(alter))
        is_none = after.manifests == before.manifests
        require(is_whole or is_none, "a reader sees all of an alter or none of it", (old, new))

    def _meanings(self, alter):
        """A function whose column has been renamed since fills it in under its new name."""
        alters = [actor.operation for actor in self._actors if isinstance(actor.operation, Alter)]
        new_names = {one.new for one in alters if not alter.old and one.old == alter.new and one.new}
        return [alter, *(replace(alter, new=name) for name in new_names)]

    def _check_night(self, night, before, after):
        others = {name: splits for name, splits in before.items() if name != night.partition}
        own = after[night.partition].get("train", ())
        require(after == others | {night.partition: after[night.partition]}, "a commit makes exactly its change", after)
        require(set(own) <= set(night.rows) and len(set(own)) == len(own), "a night takes only what is there", after)
        held = {row for splits in others.values() for rows in splits.values() for row in rows}
        taken = set(own) - set(before.get(night.partition, {}).get("train", ()))
        require(not taken & held, "an input belongs to one partition", after)

    def _check_repair(self, disk, before, after):
        is_same = with_rows(after.rows) == with_rows(before.rows)
        require(is_same, "a repair loses no rows and brings none back", (before.rows, after.rows))
        damage = self.damage[disk]
        kept = {name: after.tags.get(name) for name in damage.certain_tags}
        require(kept == damage.certain_tags, "a repair keeps the tags that sound records name", after.tags)
        lost = {name for name, _ in before.tags.items() & damage.named_tags if name not in after.tags}
        require(all((name, None) in damage.named_tags for name in lost), "a repair keeps a tag in doubt", lost)
        revived = after.tags.items() - before.tags.items()
        require(revived <= damage.named_tags, "a repair makes up no tag", revived)
        self.revived_tags |= {(disk, *tag) for tag in revived}

    def _check_append(self, push, before, after):
        added = [splits for name, splits in after.items() if before.get(name) != splits]
        is_right = len(added) == 1 and self._is_but_for_deleted(push, {"": added[0]}, {"": {push.split: push.rows}})
        is_back = self.deleted.intersection(push.rows) and len(after) == len(before)  # after a lift
        require(is_right and (is_back or len(after) == len(before) + 1), "a push appends its rows", after)
        is_new = all(one.get(push.split) != push.rows for one in before.values())
        require(is_new or self.deleted, "no row is doubled", after)

    def _check_result(self, actor):
        operation = actor.operation
        seen = self.heads_since(operation.disks[0], actor.started)
        if isinstance(operation, Read):
            snapshot, found = actor.result
            allowed = [operation.snapshot] if operation.snapshot else [head.snapshot for head in seen]
            require(snapshot in allowed, "a reader gets the snapshot that it asks for", snapshot)
            expected = {name: splits["train"] for name, splits in self.rows_of(snapshot).items() if "train" in splits}
            require(found == expected, "a reader gets one whole snapshot", f"{found} != {expected}")
        elif isinstance(operation, Push):
            pushed = {"": {operation.split: operation.rows}}
            own = [
                {key: rows for key, rows in splits.items() if key == operation.split}
                for head in seen
                for splits in head.rows.values()
            ]
            is_there = any(self._is_but_for_deleted(operation, {"": splits}, pushed) for splits in own)
            require(is_there, "what is reported has happened", operation)
        elif isinstance(operation, Alter):
            is_there = any(
                all(meant.columns_after(one) == one for one in self._columns_of(head))
                for head in seen
                for meant in self._meanings(operation)
            )
            require(is_there, "what is reported has happened", operation)
        elif isinstance(operation, Night):
            require(any(operation.partition in head.rows for head in seen), "what is reported has happened", operation)
        elif isinstance(operation, Run | Drop | Restore | Delete):
            is_there = any(
                self._is_but_for_deleted(operation, head.rows, operation.partitions_after(head.rows, self))
                for head in seen
            )
            require(is_there, "what is reported has happened", operation)
