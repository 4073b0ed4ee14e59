"""What the actors do, all through the public API. Each says which changes of rows it may commit."""

from dataclasses import dataclass
from pathlib import Path

import shardmill
from shardmill import Repository

GENERATOR = """
def generate(chunk):
    yield {"id": chunk.params["rows"][slice(1, None) if chunk.index else slice(1)]}

def read(chunk):
    yield {"id": [int(item.read_bytes()) for item in chunk.items]}
"""


def urls(disks):
    return [f"mem://{disk}" for disk in disks]


def without(deleted, partitions):
    """A split goes with its last row, and a partition stays."""
    kept = {
        name: {split: tuple(row for row in rows if row not in deleted) for split, rows in splits.items()}
        for name, splits in partitions.items()
    }
    return {name: {split: rows for split, rows in splits.items() if rows} for name, splits in kept.items()}


@dataclass(frozen=True)
class Operation:
    disks: tuple  # the first decides, and the others follow it

    def __str__(self):
        return f"{type(self).__name__}({', '.join(str(value) for key, value in vars(self).items() if key != 'folder')})"

    def partitions_after(self, before, model):
        """Return what the first disk's partitions must be after this has changed them."""
        return before


@dataclass(frozen=True)
class Run(Operation):
    partition: str
    rows: tuple
    folder: Path
    replace: bool

    def perform(self):
        spec = self.spec("rows", "{python: 'rows.py:generate', chunks: 2, params: {rows: []}}")
        return shardmill.run(spec, self.partition, {"rows": self.rows}, replace=self.replace)

    def spec(self, name, source):
        spec = self.folder / f"{name}-{'-'.join(self.disks)}.yaml"
        if not spec.exists():
            (self.folder / "rows.py").write_text(GENERATOR)
            destinations = ", ".join(f"{disk}: '{url}'" for disk, url in zip(self.disks, urls(self.disks), strict=True))
            keys = f"source: {source}\neffort: fast\nallow_new_columns: true\ndestinations: {{{destinations}}}"
            spec.write_text(f"name: simulated\n{keys}")
        return spec

    def partitions_after(self, before, model):
        return before | {self.partition: {"train": self.rows}}


@dataclass(frozen=True)
class Night(Run):
    """A run over a drop folder, which has a file for each of `rows` when this looks."""

    def perform(self):
        name = "-".join(map(str, ["in", *self.rows]))
        if not (self.folder / name).exists():
            (self.folder / name).mkdir()
            for row in self.rows:
                (self.folder / name / f"{row}.txt").write_text(str(row))
        spec = self.spec(name, f"{{python: 'rows.py:read', items: '{name}/*.txt'}}")
        return shardmill.run(spec, self.partition, replace=self.replace)

    def partitions_after(self, before, model):
        return None  # its share of the files is shardmill's to choose


@dataclass(frozen=True)
class Push(Operation):
    partition: str | None
    split: str
    rows: tuple
    replace: bool

    def perform(self):
        rows = {"id": list(self.rows)}
        return shardmill.push(
            rows, urls(self.disks), self.partition, self.replace, self.split, effort="fast", allow_new_columns=True
        )

    def partitions_after(self, before, model):
        if self.partition is None:
            return None  # its name is shardmill's to choose
        splits = before.get(self.partition, {})
        if splits.get(self.split, self.rows) != self.rows and not self.replace:
            return before
        return before | {self.partition: splits | {self.split: self.rows}}


@dataclass(frozen=True)
class Drop(Operation):
    partition: str

    def perform(self):
        return Repository(urls(self.disks)).drop(self.partition)

    def partitions_after(self, before, model):
        return {name: splits for name, splits in before.items() if name != self.partition}


@dataclass(frozen=True)
class Restore(Operation):
    snapshot: str
    partition: str | None

    def perform(self):
        return Repository(urls(self.disks)).restore(self.snapshot, self.partition)

    def partitions_after(self, before, model):
        earlier = model.rows_of(self.snapshot)
        if self.partition is None:
            return earlier
        others = {name: splits for name, splits in before.items() if name != self.partition}
        return others | {name: splits for name, splits in earlier.items() if name == self.partition}


@dataclass(frozen=True)
class Delete(Operation):
    row: int
    purge: bool

    def perform(self):
        return Repository(urls(self.disks)).delete("id", self.row, self.purge)

    def partitions_after(self, before, model):
        return without({self.row}, before)


@dataclass(frozen=True)
class Alter(Operation):
    """Besides `id`, a row may have twice that in a column `a` or `b`."""

    old: str | None  # None adds `new`
    new: str | None  # None drops `old`

    def perform(self):
        repository = Repository(urls(self.disks))
        if self.old:
            return repository.alter(rename={self.old: self.new}) if self.new else repository.alter(drop=self.old)
        return repository.alter(lambda batch: {self.new: 2 * batch["id"].to_numpy()}, "id")

    def columns_after(self, columns):
        return columns - {self.old} | ({self.new} - {None} if self.old is None or self.old in columns else set())


@dataclass(frozen=True)
class Lift(Operation):
    rule: str

    def perform(self):
        return Repository(urls(self.disks)).lift(self.rule)


@dataclass(frozen=True)
class Sync(Operation):
    partitions: tuple | None = None

    def perform(self):
        source, target = urls(self.disks)
        return Repository(source).sync(target, self.partitions)


@dataclass(frozen=True)
class Tag(Operation):
    name: str
    snapshot: str | None  # None deletes it

    def perform(self):
        repository = Repository(urls(self.disks))
        return repository.tag(self.name, self.snapshot) if self.snapshot else repository.delete_tag(self.name)


@dataclass(frozen=True)
class Gc(Operation):
    grace: str

    def perform(self):
        return Repository(urls(self.disks)).gc(self.grace)


@dataclass(frozen=True)
class Repair(Operation):
    snapshot: str | None = None  # the answer to its question

    def perform(self):
        return Repository(urls(self.disks)).verify(repair=True, snapshot=self.snapshot)


@dataclass(frozen=True)
class Read(Operation):
    snapshot: str | None

    def perform(self):
        dataset = shardmill.load(urls(self.disks)[0], snapshot=self.snapshot, cache_size=0)
        found = {}
        for row in dataset.to_table(["partition", "id"]).to_pylist() if dataset.num_rows else ():
            found[row["partition"]] = (*found.get(row["partition"], ()), row["id"])
        return dataset.snapshot, found
