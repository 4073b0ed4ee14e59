"""What the epochs of one dataset have in common, whether their batches are of one size or by length."""

from dataclasses import dataclass, field, replace
from typing import Generic, Self, TypeVar

from shardmill.reader.training.iterator import LoaderPass
from shardmill.reader.training.states import EpochOptions

AnySegment = TypeVar("AnySegment")


@dataclass(frozen=True)
class DatasetPlan(Generic[AnySegment]):
    options: EpochOptions
    # The epoch of a state, and how far it had come.
    saved: tuple[EpochOptions, list[AnySegment]] | None = field(default=None, kw_only=True)

    @property
    def read_from(self) -> list[EpochOptions]:
        return [self.options, self.saved[0]] if self.saved else [self.options]

    def on_rank(self, rank: int, world_size: int) -> Self:
        return replace(self, options=self.options.on_rank(rank, world_size))

    def among_ranks(self) -> Self:
        return replace(self, options=self.options.among_ranks())

    def pinned(self) -> Self:
        return replace(self, options=self.options.like(self.saved[0])) if self.saved else self

    def _start_of(self, loader_pass: LoaderPass) -> tuple[EpochOptions, list[AnySegment]]:
        """Return a pass's options on this rank, and the segments that it goes on from, if it is resumed."""
        own = self.options
        if self.saved and loader_pass.is_resumed:
            saved, segments = self.saved
            return saved.on_rank(own.rank, own.sharding.world_size), segments
        return replace(own, order=replace(own.order, epoch=loader_pass.epoch)), []
