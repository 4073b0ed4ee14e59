"""Why a run failed. A message may hold paths, secrets or cells, so a destination is told only the kind of failure."""

import time
from contextlib import suppress
from pathlib import Path

from shardmill.errors import (
    CheckError,
    DamagedError,
    DataError,
    GeneratorError,
    RemovalError,
    ShardmillError,
    SpecError,
    StoreError,
    TransientError,
)
from shardmill.locations import Location
from shardmill.metadata.records import Record
from shardmill.names import short_hash
from shardmill.runtime.scratch import cache_folder


class Failure(Record):
    """The last error of a partition's runs on this machine."""

    partition: str
    time: float
    text: str


_KINDS: dict[type[ShardmillError], str] = {
    DataError: "its rows or input files could not be stored as they were",
    CheckError: "a check refused its rows",
    RemovalError: "it would have removed rows",
    SpecError: "its spec or its inputs were refused",
    StoreError: "a store refused a request",
    TransientError: "a store did not answer",
}


def public_cause(error: ShardmillError) -> str:
    if isinstance(error, GeneratorError):
        return f"its generator raised {type(error.__cause__).__name__ if error.__cause__ else 'an error'}"
    return next((text for kind, text in _KINDS.items() if isinstance(error, kind)), "it was refused")


def _file(primary: Location, partition: str) -> Path:
    return cache_folder() / "failures" / f"{short_hash(str(primary), partition)}.json"


def remember_failure(primary: Location, partition: str, error: ShardmillError) -> None:
    with suppress(OSError):  # the user must hear of the first error, not of this one
        file = _file(primary, partition)
        file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        file.write_bytes(Failure(partition=partition, time=time.time(), text=str(error)).dump())


def recall_failure(primary: Location, partition: str) -> Failure | None:
    with suppress(OSError, DamagedError):
        return Failure.parse(_file(primary, partition).read_bytes(), partition)
    return None


def forget_failures(primary: Location) -> None:
    for file in _file(primary, "").parent.glob("*.json"):
        with suppress(OSError, DamagedError):
            if file == _file(primary, Failure.parse(file.read_bytes(), file.name).partition):
                file.unlink()
