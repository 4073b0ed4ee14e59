"""One schedule: a seed decides the destinations, the operations, and how they are interleaved and disturbed."""

import itertools
import logging
import os
import random
import re
import shlex
import tempfile
import traceback
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest.mock import patch

from shardmill import Repository, locations
from shardmill.sources.tracking import HOSTS
from tests.simulation import memory
from tests.simulation.damage import HEAD, damage
from tests.simulation.memory import Disk, Memory
from tests.simulation.model import Model, Violation, require, with_rows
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
    urls,
)
from tests.simulation.scheduler import Hazards, InlineExecutor, Scheduler
from tests.support.places import Folder, parquet_bytes
from tests.support.releases import FIXTURES

START = 4_000_000_000  # long after the fixtures were written
STRAY = "data/train/partition=a/000000099-0123456789abcdef.parquet"
STRAY_BYTES = parquet_bytes({"id": [99]})
KINDS = ("run", "night", "push", "append", "drop", "restore", "sync", "tag", "gc", "read")
VALUES = [(1,), (2,), (1, 3), (2, 3, 4)]  # few, so that old rows and shards come back
LISTINGS = [(10,), (10, 11), (10, 11, 12), (11, 12)]  # of a drop folder


class Schedule:
    def __init__(self, seed, folder, kinds=None, objects=None):
        self.seed = seed
        self._folder = folder
        self._random = draw = random.Random(seed)
        objects = objects or ("objects-copying" if kinds is None and seed // 4 % 2 else "objects")
        back_ends = draw.choice(
            [(objects, objects), (objects, "commits"), ("commits", objects), ("commits", "commits")]
        )
        self.disks = tuple(f"{kind}-{number}" for number, kind in enumerate(back_ends))
        # Each schedule dwells on a few kinds of operation and few partitions, which makes them collide.
        self._kinds = kinds or [draw.choice(["run", "push"]), *draw.sample(KINDS, draw.choice([1, 2, 3, len(KINDS)]))]
        if kinds is None and seed % 4 == 3:
            self._kinds += ["delete", "delete", *draw.sample(["restore", "gc", "lift"], 2)]
        if kinds is None and seed % 4 == 1:
            self._kinds += ["alter", "alter", "alter", *draw.sample(["night", "delete", "restore", "gc"], 2)]
        self._chance_of_damage = 1 if "repair" in self._kinds else 0.3
        self._kinds = [kind for kind in self._kinds if kind != "repair"]
        self._partitions = ["2026-01-05", "2026-01-06"] if "night" in self._kinds else draw.choice(["a", "a", "ab"])
        primary, replica = self.disks
        orderly = [self.disks, self.disks, (primary,)]  # every writer starts at the primary
        self._routes = draw.choice([[self.disks], orderly, [*orderly, self.disks, (replica,), (replica, primary)]])
        self._is_orderly = (replica,) not in self._routes
        self._model = Model(self.disks, lambda: self._scheduler.now)
        self._scheduler = Scheduler(draw, self._model)
        self.trace = self._scheduler.trace

    def run(self):
        draw = self._random
        with self._world():
            self._fill_disks()
            self._scheduler.run(self._operations(draw.randint(0, 3), ["push"]), Hazards(), most_at_once=1)
            pause, long_pause = draw.choice([(0.05, 0), (0.2, 0), (0.02, 0.3), (0, 0.4), (0, 0.4)])
            faults = draw.choice([0, 0.015])
            hazards = Hazards(pause, fail=faults, kill=faults, long_pause=long_pause)
            self._scheduler.run(self._operations(draw.randint(3, 6), self._kinds), hazards, most_at_once=3)
            for disk in self.disks:
                if self._model.heads[disk][-1].data and draw.random() < self._chance_of_damage:
                    self._damage_and_repair(disk)
            self._check_recovery()

    @contextmanager
    def _world(self):
        """Put the simulation in charge of storage, threads, time and chance."""
        ids, ticks = itertools.count(), itertools.count()
        environment = {"SHARDMILL_RETRY_WAIT": "0"}
        environment |= {"SHARDMILL_WORK": str(self._folder / "work"), "SHARDMILL_CACHE": str(self._folder / "cache")}
        with ExitStack() as stack:
            for patcher in (
                patch.object(locations, "SCHEMES", [*locations.SCHEMES, memory.SCHEME]),
                patch.object(Memory, "disks", {disk: Disk() for disk in self.disks}),
                patch.object(Memory, "gate", self._scheduler.gate),
                patch("shardmill.runtime.threads.ThreadPoolExecutor", InlineExecutor),
                # Other actors need our modules while a run is paused, so they are not to be taken for a generator's.
                patch("shardmill.sources.tracking.HOSTS", (*HOSTS, "tests")),
                patch("time.time", lambda: START + next(ticks) + self._scheduler.seconds_slept),
                patch("shardmill.repo.backends.timed_deleter.sleep", self._scheduler.sleep),
                patch("secrets.token_hex", lambda size: f"{next(ids):0{2 * size}x}"),
                patch.dict(os.environ, environment),
            ):
                stack.enter_context(patcher)
            logging.disable(logging.ERROR)
            stack.callback(logging.disable, logging.NOTSET)
            yield

    def _fill_disks(self):
        """Sometimes start from format 1."""
        for name in self.disks if self._random.random() < 0.2 else ():
            disk = Memory.disks[name]
            if name.startswith("objects"):
                disk.files.update(self._fixture(disk, "format-1-replaced"))
            else:
                for number in (1, 2, 3):
                    disk.add_revision("main", self._fixture(disk, f"format-1-hub/{number}"))
            self._model.adopt(name)

    def _fixture(self, disk, name):
        return {path: disk.file(data) for path, data in sorted(Folder(FIXTURES / name).files().items())}

    def _operations(self, count, kinds):
        for _ in range(count):
            yield self._operation(self._random.choice(kinds))

    def _operation(self, kind):
        draw = self._random
        disks, partition, rows = draw.choice(self._routes), draw.choice(self._partitions), draw.choice(VALUES)
        snapshots = [head.snapshot for head in self._model.heads[disks[0]][1:]]
        if kind == "run":
            return Run(disks, partition, rows, self._folder, draw.random() < 0.6)
        if kind == "night":
            return Night(disks, partition, draw.choice(LISTINGS), self._folder, draw.random() < 0.6)
        if kind == "append":
            return Push(disks, None, "train", draw.choice(VALUES[:2]), False)
        if kind == "drop":
            return Drop(disks, partition)
        if kind == "delete":
            return Delete(disks, draw.choice([10, 11] if "night" in self._kinds else [1, 2, 3, 3]), draw.random() < 0.3)
        if kind == "alter":
            present = self._model.columns_at(disks[0]) - {"id"}
            old = draw.choice([None, *sorted(present), *sorted(present)])
            return Alter(disks, old, draw.choice([None, *sorted({"a", "b"} - {old})]) if old else "a")
        if kind == "lift" and (rules := sorted(self._model.heads[disks[0]][-1].rules)):
            return Lift(disks, draw.choice(rules))
        if kind == "sync":
            return Sync(disks if len(disks) == 2 else self.disks)
        if kind == "gc":
            return Gc(disks, draw.choice(["0", "0", "7d"]))
        if kind == "read":
            return Read(disks[-1:], draw.choice([None, None, *snapshots[-2:]]))
        if kind == "restore" and snapshots:
            return Restore(disks, draw.choice(snapshots), draw.choice([None, partition]))
        if kind == "tag" and snapshots:
            return Tag(disks, draw.choice(["v1", "v2"]), draw.choice([None, *snapshots, *snapshots]))
        return Push(disks, partition, draw.choice(["train", "train", "train", "test"]), rows, draw.random() < 0.8)

    def _current(self):
        return [self._model.heads[disk][-1] for disk in self.disks]

    def _damage_and_repair(self, disk):
        """Repairs, which may be killed and may race each other and gc, lead to the rows that were there."""
        model, draw = self._model, self._random
        if disk.startswith("objects") and draw.random() < 0.5:  # a writer dies late, and so leaves a pending record
            kinds = ["push", "push", "drop", "restore", "tag"]
            self._scheduler.run(self._operations(draw.randint(1, 3), kinds), Hazards(late_kill=0.3), most_at_once=1)
        snapshot = model.heads[disk][-1].snapshot
        done = model.damage[disk] = damage(disk, draw, model.shards_of(disk))
        facts = {key: sorted(value, key=str) if isinstance(value, set) else value for key, value in vars(done).items()}
        self.trace.append(f"{disk} is damaged: {facts}")
        self.trace += [f"  {path}: {len(file.data)} bytes" for path, file in sorted(Memory.disks[disk].files.items())]
        model.is_damaged = True
        racers = [draw.choice([Repair((disk,)), Gc((disk,), "0")]) for _ in range(draw.choice([0, 0, 1, 3]))]
        self._scheduler.run(racers, Hazards(pause=0.1, fail=0.03, kill=0.03), most_at_once=2)
        (actor,) = self._scheduler.run([Repair((disk,))], Hazards(), most_at_once=1)
        if actor.error:
            require(not (done.is_settled and done.is_last_record_sound), "a repair asks only in doubt", actor.error)
            require(snapshot in str(actor.error) or not done.is_last_record_sound, "an answer is right", actor.error)
            self._calmly(Repair((disk,), snapshot))
        model.is_damaged = False

        logged = {commit.snapshot for commit in Repository(urls([disk])).log()}
        files = Memory.disks[disk].files
        for one in done.snapshots - logged:
            manifests = [f"_shardmill/manifests/{name}/{file}.json" for name, file in model.snapshots[one].items()]
            require(not files.keys() >= set(manifests), "a repair uses every sound record", one)
        for name in sorted(name for where, name, _ in model.revived_tags if where == disk):
            self._calmly(Tag((disk,), name, None))

    def _check_recovery(self):
        """Whatever has happened, gc and verify's own advice lead to a sound dataset, and lose nothing."""
        used = [disk for disk in self.disks if self._model.heads[disk][-1].data]
        if not used:
            return
        if self._model.deleted and "run that `delete`" in "".join(Repository(urls(used)).verify().problems):
            for row in sorted({row for head in self._current() for row in head.rules.values()}):
                self._calmly(Delete(tuple(used), row, purge=False))
        decided = self._current()[0].rows
        strays = [disk for disk in used if b'"format":2' in self._model.heads[disk][-1].data]
        for name in strays:
            Memory.disks[name].files[STRAY] = Memory.disks[name].file(STRAY_BYTES)
            self._model.adopt(name)
        self._calmly(Gc(tuple(used), "0"))
        for name in strays:
            del Memory.disks[name].files[STRAY]
            self._model.adopt(name)

        problems = Repository(urls(self.disks)).verify().problems
        for command in re.findall(r"`shardmill ([^`]+)`", "\n".join(problems)):
            self._follow(*shlex.split(command))
        problems = Repository(urls(self.disks)).verify().problems if problems else []
        is_traceable = not any(done.may_hide_a_version for done in self._model.damage.values())
        has_one_history = self._is_orderly and not self._model.has_merged and is_traceable
        has_order = has_one_history and not self._model.damage  # a lost record takes its lineages with it
        if has_one_history and not any("would double them" in problem for problem in problems):
            rows = [head.rows for head in self._current()[: 2 if has_order or not problems else 1]]
            if self._model.damage:
                rows, decided = list(map(with_rows, rows)), with_rows(decided)
            require(rows == [decided] * len(rows), "advice keeps the newest rows", problems)
        left_to_the_user = "would double them" if has_order else "would double them|neither copy is known"
        undecidable = [problem for problem in problems if re.search(left_to_the_user, problem)]
        require(problems == undecidable, "verify's advice works", problems)
        for disk in used:
            self._check_log(disk)

    def _follow(self, verb, *arguments):
        disks = tuple(word.removeprefix("mem://") for word in arguments if word.startswith("mem://"))
        partitions = [word for before, word in itertools.pairwise(arguments) if before == "--partition"]
        require(verb in ("sync", "drop"), "gc finishes all that was left undone", (verb, *arguments))
        self._calmly(Sync(disks, tuple(partitions) or None) if verb == "sync" else Drop(disks, *partitions))

    def _check_log(self, disk):
        """Every tag can be read, the log has every snapshot in order, and a lost head can be rebuilt from it."""
        heads = self._model.heads[disk]
        for snapshot in heads[-1].tags.values():
            actor = self._scheduler.run([Read((disk,), snapshot)], Hazards(), 1)[0]
            require(
                actor.error is None or "has no split" in str(actor.error), "a tagged snapshot is whole", actor.error
            )
        if b'"format":2' not in heads[-1].data:
            return
        repository = Repository(urls([disk]))
        logged = [commit.snapshot for commit in repository.log() if commit.operation != "format 1"]
        seen = [head.snapshot for head in heads[:0:-1] if b'"format":2' in head.data]
        is_right = logged == seen or disk in self._model.damage
        require(is_right, "the log has every commit that landed, and no other", f"{logged} != {seen}")
        # A damaged record of a commit that never landed stays until the next commit, and would leave a repair in doubt.
        has_blank = any("/pending/" in path and not file.data for path, file in Memory.disks[disk].files.items())
        if self._random.random() < 0.3 and not has_blank:
            del Memory.disks[disk].files[HEAD]
            (audit,) = repository.verify(repair=True).destinations
            is_same = (audit.snapshot, repository.tags()) == (heads[-1].snapshot, heads[-1].tags)
            require(is_same and not audit.problems, "a head can be rebuilt", audit)

    def _calmly(self, operation):
        (actor,) = self._scheduler.run([operation], Hazards(), most_at_once=1)
        require(actor.error is None, "an operation that nothing disturbs succeeds", actor.error)


def failure_of(seed, folder, kinds=None, objects=None):
    """Run one schedule, and return what went wrong, if anything did."""
    try:
        Schedule(seed, folder, kinds, objects).run()
    except Violation as violation:
        return f"seed {seed}: {violation}"
    except Exception:
        return f"seed {seed}: {traceback.format_exc()}"
    return None


def failures_of(seeds):
    with tempfile.TemporaryDirectory() as folder:
        return [failure for seed in seeds if (failure := failure_of(seed, Path(folder)))]
