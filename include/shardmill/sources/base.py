"""What the pipeline asks of any source of rows."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import pyarrow as pa

from shardmill.locations import Connect
from shardmill.metadata.manifest import Loss
from shardmill.sources.shaper import Shaper
from shardmill.storage import default_credentials

Tables = Iterator[tuple[str | None, pa.Table]]  # each with its split, where the source itself decides that
ChunkReader = Callable[[int, Shaper], Tables]


@dataclass(frozen=True)
class Worker:
    """What differs from one process to another, and so is no part of a plan."""

    folder: Path = Path()  # of the spec
    connect: Connect = default_credentials
    number: int = 0  # among the processes of one run on this machine


class Source(Protocol):
    """Rows in numbered chunks. A source is a record, frozen when the run is planned and stored in its plan."""

    @property
    def chunks(self) -> int: ...

    @property
    def columns_may_differ(self) -> bool:
        """Whether one part of the source may lack a column that another has, as input files may."""

    @property
    def inherited_losses(self) -> Mapping[str, Loss]:
        """By column, what rounding had cost before the rows were read."""

    def fingerprint(self, chunk: int) -> object | None:
        """Return all that decides a chunk's rows, as JSON values; None if that cannot be known."""

    def weight(self, chunk: int) -> int:
        """Return a number in proportion to the chunk's expected size."""

    def open(self, partition: str, worker: Worker) -> ChunkReader:
        """Do what a process needs to do once, and return the function that reads a chunk through a shaper."""
