"""Where things are in a dataset, relative to its root."""

import re
import time
from collections.abc import Iterable
from typing import NamedTuple

from shardmill.names import PARTITION, SPLIT, unique_id

CARD = "README.md"
DATA = "data"
META = "_shardmill"
HEAD = f"{META}/head.json"
HELD = f"{META}/held"
LOG = f"{META}/log"
PENDING = f"{META}/pending"
CONDEMNED = f"{META}/condemned"
HISTORY = f"{META}/history"  # of format 1
MANIFESTS = f"{META}/manifests"
INPUTS = f"{META}/inputs"
RUNS = f"{META}/runs"
ORIGIN = f"{META}/origin"
DOWNLOADS = f"{META}/downloads"
LOCK = f"{META}/lock"
PARTIAL = f"{META}/partial"

EVERY_PARTITION = "_"  # names the run of a copy, which may hold shards of any partition
FOLDERS_LISTED_SINGLY = 8  # for more, one listing of all is quicker

_SHARD = re.compile(rf"{DATA}/({SPLIT})/partition=({PARTITION})/[0-9]{{9}}-[0-9a-f]{{16}}\.parquet")
_COMMITS_A_FOLDER = 500
_COMMIT = re.compile(rf"(?:{LOG}/[0-9]{{6}}|{PENDING})/([0-9]{{9}})-([0-9a-f]{{20}})\.json")


class CommitId(NamedTuple):
    number: int
    name: str  # after the record's bytes


class Place(NamedTuple):
    split: str
    partition: str


def shard(split: str, partition: str, chunk: int, number: int, sha256: str) -> str:
    return f"{shard_folder(split, partition)}/{chunk:05d}{number:04d}-{sha256[:16]}.parquet"


def chunk_of_shard(path: str) -> int:
    return int(path.rpartition("/")[2][:5])


def number_of_shard(path: str) -> int:
    """Among those of its chunk and split."""
    return int(path.rpartition("/")[2][5:9])


def shard_folder(split: str, partition: str) -> str:
    return f"{DATA}/{split}/partition={partition}"


def is_named_like_the_folders(column: str) -> bool:
    return column.lower() == "partition"  # DuckDB ignores case


def partition_of_folder(folder: str) -> str:
    return folder.rpartition("/partition=")[2]


def split_of_shard(path: str) -> str:
    return path.split("/")[1]


def partition_of_shard(path: str) -> str:
    return partition_of_folder(folder_of(path))


def covering(folders: Iterable[str]) -> list[str]:
    """Return the listings to make in order to see these shard folders.

    That is each of them, or all of `data/` if they are many and belong to several partitions.
    """
    distinct = sorted(set(folders))
    partitions = set(map(partition_of_folder, distinct))
    return [DATA] if len(distinct) > FOLDERS_LISTED_SINGLY and len(partitions) > 1 else distinct


def place_of(path: str) -> Place | None:
    """The split and partition of a shard's path, or None for a path that shardmill would not have written."""
    match = _SHARD.fullmatch(path)
    return Place(*match.groups()) if match else None


def shards_by_partition(files: Iterable[str]) -> dict[str, set[str]]:
    """Return those of these paths that are named like shards, by partition."""
    found: dict[str, set[str]] = {}
    for path in files:
        if place := place_of(path):
            found.setdefault(place.partition, set()).add(path)
    return found


def held(path: str) -> str:
    """Where a shard, or a folder of them, waits while it is not published. No `*.parquet` glob matches it."""
    return HELD + re.sub(r"\.parquet$", ".held", path.removeprefix(DATA))


def unheld(path: str) -> str:
    """Return the path that a shard has once published, wherever it is now."""
    return DATA + re.sub(r"\.held$", ".parquet", path.removeprefix(HELD)) if path.startswith(HELD) else path


def manifest(partition: str, name: str) -> str:
    return f"{MANIFESTS}/{partition}/{name}.json"


def ledger_part(partition: str, name: str) -> str:
    return f"{INPUTS}/{partition}/{name}.json"


def log_folder(number: int) -> str:
    return f"{LOG}/{number // _COMMITS_A_FOLDER:06d}"


def commit(commit_id: CommitId) -> str:
    return f"{log_folder(commit_id.number)}/{commit_id.number:09d}-{commit_id.name}.json"


def pending(commit_id: CommitId) -> str:
    """Where a commit's record is until the commit has landed and its shards have been moved."""
    return f"{PENDING}/{commit_id.number:09d}-{commit_id.name}.json"


def commit_id_of(path: str) -> CommitId | None:
    match = _COMMIT.fullmatch(path)
    return CommitId(int(match[1]), match[2]) if match else None


def history(snapshot: str) -> str:
    return f"{HISTORY}/{snapshot}.json"


def new_partial() -> str:
    """Return a new path for a file that is still being written. It has the time, by which `gc` tells a leftover."""
    return f"{PARTIAL}/{int(time.time())}-{unique_id()}"


def folder_of(path: str) -> str:
    return path.rpartition("/")[0]


def run(partition: str, fingerprint: str) -> str:
    """The name that all attempts at one plan share."""
    return f"{partition}-{fingerprint}"


def partition_of_run(name: str) -> str:
    return name.rpartition("-")[0]


class Note(NamedTuple):
    """The name of a file in a run's folder. It carries what is needed to choose the files worth reading."""

    attempt: str
    kind: str  # plan, receipts, refused, failed, retired or done; docs/format.md says what each means
    time: int  # by the writer's clock: copying a dataset changes its files' times but not this
    first: int = 0  # the chunks that a file of receipts covers
    last: int = 0

    def __str__(self) -> str:
        return f"{self.attempt}.{self.kind}.{self.time}.{self.first}-{self.last}.json"

    @classmethod
    def parse(cls, name: str) -> "Note | None":
        match = re.fullmatch(
            r"([\w-]+)\.(plan|receipts|refused|failed|retired|done)\.([0-9]+)\.([0-9]+)-([0-9]+)\.json", name
        )
        return cls(match[1], match[2], int(match[3]), int(match[4]), int(match[5])) if match else None
