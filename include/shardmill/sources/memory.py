"""Rows that the caller of `push` holds or yields."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import repeat
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

import pyarrow as pa
from pydantic import Field

from shardmill.arrow.digests import Digest
from shardmill.convert.batches import is_batch
from shardmill.convert.hf_datasets import is_streamed
from shardmill.convert.media_paths import OWN_PATHS
from shardmill.convert.normalizer import Normalizer, Taken, without_rounding
from shardmill.errors import DataError
from shardmill.metadata.manifest import Loss
from shardmill.metadata.records import Record
from shardmill.sources.source import ChunkReader, Finished, Report, TakenRows, Worker
from shardmill.spec import Column

_MOST_KEPT = 256_000_000  # bytes. Arrays of numbers are not copied, so taking more of them again costs nothing
_COLUMN_OVERHEAD = 2000


def batches_of(data: Any) -> Iterable[Any]:
    """Return what `push` was given as an iterable of batches."""
    if is_batch(data):
        return [data]
    if isinstance(data, str | bytes) or not isinstance(data, Iterable):
        raise DataError(f"push takes a batch, an iterable of batches, or files, found {type(data).__name__}.")
    return data


def can_be_read_twice(batches: Iterable[Any]) -> bool:
    return not (isinstance(batches, Iterator) or hasattr(batches, "read_next_batch"))


class Fingerprint:
    """A reading of batches that only digests their values, which is how `push` knows rows that it has seen before."""

    def __init__(
        self, columns: Mapping[str, Column], allow_new_columns: bool, dataset_schema: pa.Schema | None
    ) -> None:
        self.normalizer = Normalizer(without_rounding(columns), allow_new_columns, dataset_schema)
        self.digest = Digest()

    def read(self, batches: Iterable[Any], copy: bool) -> Iterator[Taken]:
        """Yield the batches as they were taken, each once it has been digested."""
        for taken in self.normalizer.take_in(batches, "the data", OWN_PATHS, copy):
            for table in self.normalizer.join(self.normalizer.cast(taken)):
                self.digest.update(table)
            yield taken

    def source(self, batches: Iterable[Any]) -> "MemorySource":
        """Digest batches that can be read twice. What they were converted to is kept, unless it takes much memory."""
        kept: list[Taken] = []
        size, room = 0, _MOST_KEPT if _is_fixed(batches) else 0
        for taken in self.read(batches, copy=False):
            size += taken.nbytes + _COLUMN_OVERHEAD * len(taken.columns)
            kept.append(taken)
            if size > room:
                kept.clear()
        return MemorySource(batches=batches, taken=kept, digest=self.digest.name(), rows=self.digest.rows)


def _is_fixed(batches: Iterable[Any]) -> bool:
    """Whether the batches are all there, so that they neither change nor are refilled."""
    return isinstance(batches, Sequence) and not any(map(is_streamed, batches))


class MemorySource(Record):
    """One chunk, which only the planning process can read."""

    chunks: ClassVar[Sequence[int]] = (0,)
    columns_may_differ: ClassVar[bool] = False
    inherited_losses: ClassVar[Mapping[str, Loss]] = {}
    roots: ClassVar[Sequence[Path]] = ()

    kind: Literal["memory"] = "memory"
    batches: Any = Field((), exclude=True)
    taken: Any = Field((), exclude=True)  # the same rows, as the first reading has converted them
    digest: str | None = None  # of the values; None if they can be read only once
    rows: int = 0  # that the digest covers

    @property
    def basis(self) -> Mapping[str, str] | None:
        return None if self.digest is None else {"rows": self.digest}

    def inputs(self, chunk: int) -> str:
        return ""

    def names(self, chunk: int) -> Mapping[int, str]:
        return {}

    def regroup_around(self, finished: Finished) -> Self:
        return self

    def weight(self, chunk: int) -> int:
        return 1

    @contextmanager
    def open(self, partition: str, worker: Worker) -> Iterator[ChunkReader]:
        def read(chunk: int, normalizer: Normalizer, report: Report) -> TakenRows:
            is_fixed, batches = _is_fixed(self.batches), report.timings.pulling(self.batches, "generator")
            if is_fixed or self.digest is None:
                rows = self.taken or normalizer.take_in(batches, f"chunk {chunk}", OWN_PATHS, copy=not is_fixed)
            else:
                rows = self._same_again(batches, normalizer)
            yield from zip(repeat(None), rows)

        yield read

    def _same_again(self, batches: Iterable[Any], normalizer: Normalizer) -> Iterator[Taken]:
        """The first reading named the rows and this one is stored; a loader that shuffles would make the name a lie."""
        fingerprint = Fingerprint(normalizer.columns, normalizer.grow, normalizer.dataset_schema)
        yield from fingerprint.read(batches, copy=True)
        if fingerprint.digest.name() != self.digest:
            once = "iter([data])" if isinstance(self.batches, Sequence) else "iter(data)"
            raise DataError(
                f"the data gave other rows when it was read again ({self.rows:,}, then {fingerprint.digest.rows:,}). "
                f"Nothing was published. To have it read once, push `{once}` with a `partition`."
            )
