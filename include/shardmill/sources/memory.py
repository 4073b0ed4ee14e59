"""Rows that the caller of `push` holds or yields."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

import pyarrow as pa
from pydantic import Field

from shardmill.arrow.digests import Digest
from shardmill.convert.batches import is_batch
from shardmill.convert.hf_datasets import batches_in, is_streamed
from shardmill.convert.media_paths import OWN_PATHS
from shardmill.convert.normalizer import Normalizer, without_rounding
from shardmill.errors import DataError
from shardmill.metadata.manifest import Loss
from shardmill.metadata.records import Record
from shardmill.sources.source import ChunkReader, Finished, Report, Tables, Worker
from shardmill.spec import Column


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

    def add(self, batch: Any) -> None:
        for table in self.normalizer.normalize([batch], "the data", OWN_PATHS, copy=False, first_row=self.digest.rows):
            self.digest.update(table)


class MemorySource(Record):
    """One chunk, which only the planning process can read."""

    chunks: ClassVar[Sequence[int]] = (0,)
    columns_may_differ: ClassVar[bool] = False
    inherited_losses: ClassVar[Mapping[str, Loss]] = {}
    roots: ClassVar[Sequence[Path]] = ()

    kind: Literal["memory"] = "memory"
    batches: Any = Field((), exclude=True)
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

    def open(self, partition: str, worker: Worker) -> ChunkReader:
        def read(chunk: int, normalizer: Normalizer, report: Report) -> Tables:
            is_fixed = isinstance(self.batches, Sequence) and not any(map(is_streamed, self.batches))
            batches = self.batches if is_fixed or self.digest is None else self._same_again(normalizer)
            for table in normalizer.normalize(batches, f"chunk {chunk}", OWN_PATHS, copy=not is_fixed):
                yield None, table

        return read

    def _same_again(self, normalizer: Normalizer) -> Iterator[Any]:
        """The first reading named the rows and this one is stored; a loader that shuffles would make the name a lie."""
        fingerprint = Fingerprint(normalizer.columns, normalizer.grow, normalizer.dataset_schema)
        for given in self.batches:
            for batch in batches_in(given):
                fingerprint.add(batch)
                yield batch
        if fingerprint.digest.name() != self.digest:
            once = "iter([data])" if isinstance(self.batches, Sequence) else "iter(data)"
            raise DataError(
                f"the data gave other rows when it was read again ({self.rows:,}, then {fingerprint.digest.rows:,}). "
                f"Nothing was published. To have it read once, push `{once}` with a `partition`."
            )
