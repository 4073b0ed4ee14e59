"""What the pipeline asks of any source of rows."""

from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol, Self

import pyarrow as pa

from shardmill.convert.normalizer import Shaper
from shardmill.locations import Connect
from shardmill.metadata.manifest import Loss
from shardmill.sources.grouping import Finished
from shardmill.sources.user_code import Modules
from shardmill.storage import default_credentials

# Yields each table with its split, where the source itself decides that. Returns the local modules that have run.
Tables = Generator[tuple[str | None, pa.Table], None, Modules]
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
    def chunks(self) -> Sequence[int]:
        """The numbers of its chunks, in order. There are gaps where inputs have been regrouped."""

    @property
    def columns_may_differ(self) -> bool:
        """Whether one part of the source may lack a column that another has, as input files may."""

    @property
    def inherited_losses(self) -> Mapping[str, Loss]:
        """By column, what rounding had cost before the rows were read."""

    @property
    def basis(self) -> Mapping[str, str] | None:
        """By name, a digest of each thing that decides the rows of every chunk; None if that cannot be known."""

    @property
    def roots(self) -> Sequence[Path]:
        """The local folders that its inputs were listed from."""

    def inputs(self, chunk: int) -> str:
        """Return the packed keys of the chunk's own items or files, if it has any."""

    def regrouped(self, finished: Finished) -> Self:
        """Return the same inputs in chunks of which as many as possible are finished already."""

    def weight(self, chunk: int) -> int:
        """Return a number in proportion to the chunk's expected size."""

    def open(self, partition: str, worker: Worker) -> ChunkReader:
        """Do what a process needs to do once, and return the function that reads a chunk through a shaper."""
