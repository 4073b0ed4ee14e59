"""The one iterator of training batches, and what it asks of an epoch, a mix, or batches by length."""

from collections.abc import Generator, Iterator
from contextlib import closing
from typing import Any, NamedTuple, Protocol, Self

from shardmill.reader.training.states import EpochOptions, State
from shardmill.reader.training.transforms import StepBatch, Transforms


class LoaderPass(NamedTuple):
    """One `for` loop over a loader."""

    epoch: int
    workers: int = 1
    is_resumed: bool = False  # it goes on from a saved state


class Reading(Protocol):
    """One reader's part in one pass, from where it starts. It never changes; `taken` counts its batches."""

    @property
    def epoch(self) -> int: ...

    @property
    def steps(self) -> int: ...

    @property
    def whole_steps(self) -> int:
        """With those that came before it starts."""

    def batches(self, taken: int) -> Generator[StepBatch, None, None]:
        """Yield the batches that are still to come."""

    def state_after(self, taken: int) -> dict[str, Any]: ...

    def resuming(self, state: State) -> "Reading": ...


class LoaderPlan(Protocol):
    """All the passes of a loader."""

    @property
    def read_from(self) -> list[EpochOptions]:
        """The snapshots that they read, with their columns."""

    def on_rank(self, rank: int, world_size: int) -> Self: ...

    def among_ranks(self) -> Self:
        """Return this plan in the snapshot that all ranks read."""

    def resuming(self, state: State) -> tuple[Self, LoaderPass]:
        """Return a plan that knows the state, and the pass that goes on from it."""

    def pinned(self) -> Self:
        """Return a plan whose later passes keep the state's snapshot and seed."""

    def reading(self, loader_pass: LoaderPass) -> Reading: ...


class Batches(Iterator[Any]):
    """One pass. Its threads end when it runs out, is closed, or is no longer referred to."""

    def __init__(self, reading: Reading, transforms: Transforms) -> None:
        self._reading = reading
        self._transforms = transforms
        self.taken = 0
        self._stream: Generator[Any, None, None] | None = None

    def __len__(self) -> int:
        return self._reading.whole_steps

    @property
    def epoch(self) -> int:
        return self._reading.epoch

    @property
    def steps_left(self) -> int:
        return self._reading.steps - self.taken

    @property
    def is_open(self) -> bool:
        return self._stream is not None

    def __next__(self) -> Any:
        if self._stream is None:
            self._stream = _stream(self._reading, self.taken, self._transforms)
        try:
            batch = next(self._stream)
        except BaseException:
            self._stream = None  # asking again goes on from the same row
            raise
        self.taken += 1
        return batch

    def state_dict(self) -> dict[str, Any]:
        """Where this iterator stands, as plain JSON values. At a common step, any rank's state serves for all."""
        return self._reading.state_after(self.taken)

    def load_state_dict(self, state: State) -> None:
        """Go on from a saved state: in its snapshot, with its seed and epoch, and with the rows not yet seen.

        The number of ranks and the batch size may differ from the state's. If they do not, the order is the same too.
        """
        reading = self._reading.resuming(state)
        self.close()
        self._reading, self.taken = reading, 0

    def close(self) -> None:
        if self._stream:
            self._stream.close()
        self._stream = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _stream(reading: Reading, taken: int, transforms: Transforms) -> Generator[Any, None, None]:
    if taken < reading.steps:
        with closing(reading.batches(taken)) as batches:
            yield from transforms.apply(batches)
