"""A user and the senders of a drop folder. Each public method is one thing that may happen next."""

import gzip
import io
import itertools
import random
import re
import shlex
import sys
from contextlib import redirect_stderr, redirect_stdout, suppress
from datetime import date, timedelta
from unittest.mock import patch

import yaml

import shardmill
from shardmill import Repository, ShardmillError
from shardmill.cli import main
from tests.histories.model import Delivery, Model

# How often each step is drawn.
WEIGHTS = {
    **{"arrive": 10, "retry": 3, "rename": 2, "move": 3, "compress": 2, "archive": 3, "arrive_corrupt": 1},
    **{"correct": 4, "grow": 3, "relabel": 2, "arrive_in_pieces": 1},
    **{"night": 12, "rerun": 4, "race": 2, "backfill": 2, "run_missing": 3},
    **{"give_up": 1, "push": 1, "drop": 1, "undo": 2, "move_to_a_copy": 1, "delete": 1, "derive": 2},
    **{"rename_column": 1, "add_column": 1},
}


def _twice(batch):
    return {"twice": 2 * batch["id"].to_numpy()}


class User:
    def __init__(self, folder, seed):
        self.folder, self.draw, self.model, self.trace = folder, random.Random(seed), Model(), []
        self.spec = folder / "s.yaml"
        self.settings = {
            "changed_files": self.draw.choice(["correction", "correction", "refuse"]),
            "incremental": self.draw.random() < 0.5,
            "place": "out",
            "column": "value",  # as the dataset calls it
            "allow_new_columns": False,
        }
        self._names, self._days = itertools.count(), itertools.count()
        self._missed, self._dropped, self._archived, self._earlier = [], [], [], None
        (folder / "in").mkdir()
        self._write_specs()

    def live(self, steps):
        self.arrive()
        self.night()
        for name in self.draw.choices(list(WEIGHTS), list(WEIGHTS.values()), k=steps):
            self.trace.append(name)
            getattr(self, name)()
        self.night()
        self.run_missing()

    # The senders.

    def arrive(self):
        number = len(self.model.deliveries)
        rows = {100 * number + row: (number, "east") for row in range(self.draw.randint(2, 3))}
        self.model.deliveries.append(delivery := Delivery(number, [rows]))
        self._put(delivery, f"region=east/d{number}.csv", 0)
        return delivery

    def arrive_corrupt(self):
        delivery = self.arrive()
        delivery.is_corrupt = True
        with (self.folder / "in" / next(iter(delivery.files))).open("a") as file:
            file.write(f'{delivery.number},"an open quote\n')

    def arrive_in_pieces(self):
        (unfinished := self.folder / "in/region=east/next.tmp.csv").parent.mkdir(exist_ok=True)
        unfinished.write_text("id,value\n999999,")
        self.night()
        unfinished.unlink()
        self.arrive()

    def retry(self):
        if delivery := self._choose(lambda one: not one.is_unseen_change):
            path = self._newest_file(delivery)
            self._put(delivery, re.sub(r"\.csv", f" ({next(self._names)}).csv", path), delivery.files[path])

    def rename(self):
        self._move(lambda path: f"{path.rpartition('/')[0]}/r{next(self._names)}.csv")

    def move(self):
        self._move(lambda path: re.sub(r"/.*/|/", f"/done{next(self._names)}/", path, count=1))

    def compress(self):
        self._move(lambda path: path.removesuffix(".gz") + ".gz")

    def archive(self):
        if delivery := self._choose(lambda one: one.partition and one.is_settled):
            self._archived.append((delivery, dict(delivery.files)))
            for path in list(delivery.files):
                self._remove(delivery, path)

    def correct(self):
        self._change(lambda rows: {row: (value + 1000, region) for row, (value, region) in rows.items()})

    def grow(self):
        self._change(lambda rows: rows | {max(rows) + 1: rows[max(rows)]})

    def relabel(self):
        if delivery := self._changeable(lambda one: len(one.files) == 1 and one.held == one.latest):
            (path,) = delivery.files
            region = f"r{next(self._names)}"
            delivery.versions.append({row: (value, region) for row, (value, _) in delivery.versions[-1].items()})
            delivery.is_accepted = False
            self._remove(delivery, path)
            self._put(delivery, re.sub(r"region=\w+", f"region={region}", path), delivery.latest)

    # The user.

    def night(self):
        self._night(self._next_day())

    def backfill(self):
        self._missed.append(self._next_day())
        self.night()
        if self.draw.random() < 0.7:
            self._night(self._missed.pop(0))

    def race(self):
        """The second night runs from start to end between the plan and the work of the first."""
        first, second = self._next_day(), self._next_day()

        def meanwhile(event):
            if event.message.startswith("Planned") and not others:
                others.append(second)
                shardmill.run(self.spec, second)

        others = []
        with suppress(ShardmillError):
            shardmill.run(self.spec, first, progress=meanwhile)
        assert not others or {first, second} <= set(self._partitions()), "runs that start together all succeed"
        self._check(may_gain=[first, second])
        self._missed += [] if others else [first, second]

    def rerun(self):
        nights = [name for name in self._partitions() if name[0] == "2"]
        if nights:
            name = self.draw.choice(nights)
            self._earlier = None
            with suppress(ShardmillError):
                self._earlier = self._snapshot(), name
                shardmill.run(self.spec, name)
            self._check(may_gain=[name] if name == max(nights) else [])

    def give_up(self):
        """A night is replaced while a file of it is away. The next night takes that file, and the user undoes."""
        if any(one.latest for one in self.model.deliveries):
            return
        if delivery := self._changeable(lambda one: len(one.files) == 1):
            (path,), name = delivery.files, delivery.partition
            self._earlier = self._snapshot(), name
            self._remove(delivery, path)
            with suppress(ShardmillError):
                shardmill.run(self.spec, name, replace=True)
            self._check(may_lose=[name], may_gain=[name])
            self._put(delivery, path, 0)
            delivery.is_excused = False
            self.night()
            self.undo()

    def run_missing(self):
        code, said = self._command("run", self.spec, "--missing")
        self._check()
        for _ in range(20):
            if not code:
                break
            self._follow(said)
            code, said = self._command("run", self.spec, "--missing")
            self._check()
        assert not code, said
        assert self.model.outdated() == []

    def push(self):
        delivery = self.arrive()
        keys = {"read_options": {"rename": self._renames}, "allow_new_columns": self.settings["allow_new_columns"]}
        pushed = shardmill.push(f"{self.folder}/in/*/d{delivery.number}.csv", self._place, **keys)
        self._check(may_gain=[pushed.partition])

    def drop(self):
        if len(names := self._partitions()) > 1:
            name = self.draw.choice(names)
            self._earlier = self._snapshot(), name
            Repository(self.spec).drop(name)
            self._dropped.append(name)
            self._check(may_lose=[name])

    def undo(self):
        """Restore the partition of the last rerun or drop, which later nights may have overtaken."""
        if self._earlier and not any(one.latest and one.files for one in self.model.deliveries):
            snapshot, name = self._earlier
            self._earlier = self._snapshot(), name
            with suppress(ShardmillError):
                Repository(self.spec).restore(snapshot, name)
            self._rename_again(name)
            for delivery in self.model.deliveries:
                delivery.is_settled = False
                delivery.is_accepted |= delivery.latest > 0
            self._check(may_lose=[name], may_gain=[name])

    def move_to_a_copy(self):
        copy = f"out{next(self._names)}"
        Repository(self.spec).sync(self.folder / copy)
        self.settings["place"], self._earlier = copy, None
        self._write_specs()
        self._check()

    def delete(self):
        if delivery := self._choose(lambda one: one.partition and one.latest == 0):
            self.model.deleted.add(row := 100 * delivery.number)
            Repository(self.spec).delete("id", [row])
            self._check()

    def rename_column(self):
        old, self.settings["column"] = self.settings["column"], f"value{next(self._names)}"
        for name in ("s", "d1", "d2"):
            if self._has_rows(self._place if name == "s" else self.folder / name):
                Repository(self.folder / f"{name}.yaml").alter(rename={old: self.settings["column"]})
        self._write_specs()
        self._check()

    def add_column(self):
        """The second time, this fills in the nights since."""
        if self._has_rows(self._place):
            Repository(self.spec).alter(_twice, "id")
            self.settings["allow_new_columns"] = True
            self._write_specs()
            self._check()
            table = shardmill.load(self._place).to_table().to_pydict()
            assert table["twice"] == [2 * row for row in table["id"]]

    def derive(self):
        """Do what `status` advises for a chain of two derived datasets, the far end first, until both are healthy."""
        for _ in range(8):
            due = [one for name in ("d2", "d1") for one in self._findings(name)]
            if not any(str(self.folder / "d2.yaml") in one.text or one.kind == "waiting" for one in due):
                assert self._rows("d2") == self._rows("d1")
            if not due:
                assert self._rows("d2") == self._rows() and self.model.outdated() == []
                return
            for one in due:
                words = shlex.split(one.commands[0])[1:]
                if words[1] == str(self.spec):
                    self.run_missing()
                else:
                    self._command(*(words if words[0] == "drop" else ["run", words[1], "--missing", "--replace"]))
        raise AssertionError(f"the advice leads nowhere: {due}")

    # What the steps are made of.

    def _rename_again(self, restored):
        """Restoring the only partition that has rows also undoes a rename since."""
        if self._has_rows(self._place):
            (old,) = (name for name in shardmill.load(self._place).schema.names if name.startswith("value"))
            if old != self.settings["column"]:
                assert set(shardmill.load(self._place).to_table(["partition"])[0].to_pylist()) == {restored}
                Repository(self.spec).alter(rename={old: self.settings["column"]})

    def _findings(self, name):
        attention = Repository(self.folder / f"{name}.yaml").status().attention
        return [one for one in attention if one.kind not in ("unusual", "schema")]

    def _night(self, day):
        for _ in range(20):
            try:
                self._run_on_two_machines(day) if day.endswith(("3", "8")) else shardmill.run(self.spec, day)
                break
            except ShardmillError as error:
                self._check()
                self._follow(str(error))
        else:
            raise AssertionError("the advice leads nowhere")
        self._check(may_gain=[day], is_night=True)
        if corrupt := [f"d{one.number}.csv" for one in self.model.deliveries if one.is_corrupt and not one.is_settled]:
            notes = " ".join(note.text for note in Repository(self.spec).status().notes)
            assert all(name in notes or any(one.startswith("2") for one in self._dropped) for name in corrupt), notes
        for delivery in self.model.deliveries:
            delivery.is_settled |= delivery.is_corrupt

    def _run_on_two_machines(self, day):
        ticket = self.folder / "ticket.json"
        tasks = [("work", ticket, "--task", f"{task}/2") for task in range(2)]
        for words in [("plan", self.spec, "--partition", day, "-o", ticket), *tasks, ("publish", ticket)]:
            code, said = self._command(*words)
            if code:
                raise ShardmillError(said.rpartition("shardmill: ")[2])

    def _follow(self, message):
        """Do what a refusal advises. None of that may cost a row."""
        self.trace.append(f"  refused: {message}")
        commands = re.findall(r"(?<!To undo: )`shardmill ([^`]+)`", message)
        for words in map(shlex.split, commands):
            code, _ = self._command(*words)
            if words[0] == "accept":
                for delivery in self.model.deliveries:
                    delivery.is_accepted |= delivery.partition == words[-1]
            self._check(may_gain=[max(self._partitions(), key=lambda name: (name[0] == "2", name))])
            if not code:
                return
        if self.settings["changed_files"] == "refuse":
            self.settings["changed_files"] = "correction"
            self._write_specs()
            return
        assert "put back the" in message and self._archived, f"no way through: {message}"
        delivery, files = self._archived.pop()
        for path, version in files.items():
            self._put(delivery, path, version)

    def _check(self, may_lose=(), may_gain=(), is_night=False):
        self.model.observe(self._rows(), may_lose, may_gain)
        if is_night:
            self.model.after_night()
        if outdated := self.model.outdated():
            assert not Repository(self.spec).status().ok, f"healthy, though {outdated} are outdated"

    def _rows(self, place=None):
        location = self.folder / place if place else self._place
        if not self._has_rows(location):
            return []
        table = shardmill.load(location).to_table(["partition", "id", self.settings["column"], "region"])
        return sorted(zip(*table.to_pydict().values(), strict=True))

    def _has_rows(self, location):
        with suppress(shardmill.errors.NotFoundError):
            return shardmill.load(location).num_rows > 0
        return False

    def _command(self, *words):
        self.trace.append(f"  shardmill {' '.join(map(str, words))}")
        said = io.StringIO()
        with patch.object(sys, "argv", ["shardmill", *map(str, words)]), redirect_stdout(said), redirect_stderr(said):
            try:
                main()
            except SystemExit as end:
                return end.code, said.getvalue()

    def _write_specs(self):
        source = {"files": "in/**/*.csv*", "changed_files": self.settings["changed_files"], "max_skipped": 50}
        source["rename"] = self._renames
        own = {"incremental": self.settings["incremental"], "shard_size": "1kB", "effort": "fast"}
        specs = {
            "s": (source, self.settings["place"], own),
            "d1": ({"dataset": "s.yaml"}, "d1", {}),
            "d2": ({"dataset": "d1.yaml"}, "d2", {}),
        }
        for name, (source, place, keys) in specs.items():
            keys = {**keys, "allow_new_columns": self.settings["allow_new_columns"]}
            text = yaml.safe_dump({"name": name, "source": source, "destinations": {"main": place}, **keys})
            (self.folder / f"{name}.yaml").write_text(text)

    @property
    def _place(self):
        return self.folder / self.settings["place"]

    @property
    def _renames(self):
        return {} if self.settings["column"] == "value" else {"value": self.settings["column"]}

    def _partitions(self):
        return list(Repository(self.spec).inspect().partitions)

    def _snapshot(self):
        return shardmill.load(self._place).snapshot

    def _next_day(self):
        return str(date(2026, 1, 1) + timedelta(days=next(self._days)))

    def _choose(self, condition):
        fitting = [one for one in self.model.deliveries if one.files and not one.is_corrupt and condition(one)]
        return self.draw.choice(fitting) if fitting else None

    def _changeable(self, condition=lambda one: True):
        """A file that is moved and changed before any night has seen it cannot be told from a new one."""
        return self._choose(lambda one: one.is_settled and one.partition and one.partition[0] == "2" and condition(one))

    def _change(self, change):
        if delivery := self._changeable():
            path = self._newest_file(delivery)
            if " (" not in path and delivery.files[path] == delivery.latest:
                delivery.versions.append(change(delivery.versions[-1]))
                delivery.is_accepted = False
                self._put(delivery, path, delivery.latest)

    def _move(self, new_path_of):
        if delivery := self._choose(lambda one: not one.is_unseen_change and len(one.files) == 1):
            ((path, version),) = delivery.files.items()
            self._remove(delivery, path)
            self._put(delivery, new_path_of(path), version)

    def _newest_file(self, delivery):
        return min(delivery.files, key=lambda path: (-delivery.files[path], len(path)))

    def _put(self, delivery, path, version):
        self.trace.append(f"  {path} is delivery {delivery.number}, version {version}")
        text = "id,value\n" + "".join(f"{row},{value}\n" for row, (value, _) in delivery.versions[version].items())
        (file := self.folder / "in" / path).parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(gzip.compress(text.encode()) if path.endswith(".gz") else text.encode())
        delivery.files[path], delivery.is_settled = version, False

    def _remove(self, delivery, path):
        self.trace.append(f"  {path} is removed")
        (self.folder / "in" / path).unlink()
        del delivery.files[path]
