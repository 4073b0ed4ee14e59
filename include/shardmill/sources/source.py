"""What the pipeline asks of any source of rows, and how a source groups its inputs into chunks."""

import logging
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import Protocol, Self, TypeVar

import pyarrow as pa

from shardmill.convert.normalizer import Normalizer, Taken
from shardmill.errors import ShardmillError
from shardmill.locations import Connect
from shardmill.metadata.ledger import unpack_keys
from shardmill.metadata.manifest import Loss, Receipt
from shardmill.runtime.timings import Timings
from shardmill.sources.user_code import Modules
from shardmill.storage.connections import default_credentials

log = logging.getLogger(__name__)

Member = TypeVar("Member")


@dataclass
class Report:
    """What only the reading of a chunk shows. Inputs are given by their keys in its recipe."""

    may_skip: bool = False
    check_skips: Callable[[Sequence[int], Sequence[str]], None] = lambda members, names: None
    timings: Timings = field(default_factory=Timings)
    modules: Modules = field(default_factory=dict)  # the local ones that have run
    read: Modules = field(default_factory=dict)  # the other files that a generator has read
    skipped: dict[int, str] = field(default_factory=dict)  # each with its name
    without_rows: list[int] = field(default_factory=list)

    def skip(self, member: int, name: str, reason: object) -> None:
        """Leave an input out, or fail if the spec does not allow that."""
        self.skipped[member] = name
        try:
            self.check_skips(list(self.skipped), list(self.skipped.values()))
        except ShardmillError as error:
            raise type(error)(f"{error.finding} The reason given for {name}: {reason}", error.advice) from None
        log.warning("Skipped %s: %s", name, reason)


Tables = Generator[tuple[str | None, pa.Table], None, None]  # each with its split, where the source itself decides that
TakenRows = Generator[tuple[str | None, Taken], None, None]  # likewise, for the engine to convert
ChunkReader = Callable[[int, Normalizer, Report], Tables | TakenRows]


@dataclass(frozen=True)
class Finished:
    """The chunks that need not be made again, if their inputs are still the same."""

    receipts: Sequence[Receipt]  # of two that have a number or an input in common, the first is kept
    reserved: frozenset[int] = frozenset()  # numbers that no new chunk is to have
    without: frozenset[int] = frozenset()  # the keys of inputs that no chunk is to have


def regroup(
    members: dict[int, Member], finished: Finished, group: Callable[[list[Member]], Iterable[Sequence[Member]]]
) -> dict[int, tuple[Member, ...]]:
    """Return the members of each chunk, by its number. `members` are given by their keys.

    A finished chunk whose members are all still there stays as it is. `group` divides the rest among new chunks.
    """
    left = {key: member for key, member in members.items() if key not in finished.without}
    chunks: dict[int, tuple[Member, ...]] = {}
    for receipt in finished.receipts:
        keys = unpack_keys(receipt.made_from.inputs)
        if keys and receipt.chunk not in chunks and all(key in left for key in keys):
            chunks[receipt.chunk] = tuple(left.pop(key) for key in keys)
    free_numbers = _numbers_without({*chunks, *finished.reserved})
    for new_members in group(list(left.values())):
        chunks[next(free_numbers)] = tuple(new_members)
    return dict(sorted(chunks.items()))


def _numbers_without(taken: set[int]) -> Iterator[int]:
    """The lowest come first, so a run that is resumed numbers its chunks as one that never stopped."""
    return (number for number in count() if number not in taken)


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

    def names(self, chunk: int) -> Mapping[int, str]:
        """Return the names of the chunk's own items or files, by their keys."""

    def regroup_around(self, finished: Finished) -> Self:
        """Return the same inputs in chunks of which as many as possible are finished already."""

    def weight(self, chunk: int) -> int:
        """Return a number in proportion to the chunk's expected size."""

    def open(self, partition: str, worker: Worker) -> AbstractContextManager[ChunkReader]:
        """Do what a task needs to do once, and give the function that reads a chunk through a normalizer."""
