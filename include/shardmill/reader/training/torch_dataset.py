"""Batches as a PyTorch dataset."""

import inspect
import os
import traceback
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import count
from typing import Any

from torch.utils.data import IterableDataset

from shardmill.errors import ShardmillError, SpecError
from shardmill.reader.training.arguments import TransformsFor
from shardmill.reader.training.epoch import EpochPlan
from shardmill.reader.training.iterator import Batches, LoaderPass
from shardmill.reader.training.mixing import MixPlan
from shardmill.reader.training.passes import Passes, WorkerPass
from shardmill.reader.training.ranks import Ranks, in_loader_worker
from shardmill.reader.training.states import State

_DIVIDED_AGAIN = (
    "`to_torch` gives each rank its share, and accelerate or Trainer would share that out again, leaving rows out.",
    "Use `dataset.loader(...)` with accelerate, and `shardmill.Trainer` in place of Trainer. Or keep `to_torch`, and "
    "leave its loader out of `accelerator.prepare`.",
)
_EPOCH_SET_BACK = (
    "accelerate would set the epoch back, so that a resume is lost or the same rows come again.",
    "Use `dataset.loader(...)`, or call `set_epoch` on the prepared loader before each epoch.",
)
_RESUMED_UNDER_LIGHTNING = (
    "Lightning takes the length of the resumed epoch for that of every epoch, and would leave rows out.",
    "Do not call `resume`. Use `dataset.loader(...)` and `trainer.fit(..., ckpt_path=...)`.",
)
_MOST_SHORT = 3  # in a row: a look before the loop, the loop's first steps, and a look within them
_SHORT_PASSES = (
    "three passes over this loader have ended early. `to_torch` cannot tell short epochs from looks at a batch, and "
    "would give the same rows again.",
    "Call `set_epoch` before each epoch, or use `dataset.loader(...)`, which counts its batches.",
)
_ACCELERATE = ("accelerate.data_loader",)
_LIGHTNING = ("lightning.fabric.utilities.data", "lightning_fabric.utilities.data")


class TorchDataset(IterableDataset):  # type: ignore[misc]
    """Yields whole batches: use it with `DataLoader(dataset, batch_size=None, num_workers=...)`."""

    def __init__(self, plan: EpochPlan | MixPlan, transforms_for: TransformsFor, ranks: Ranks) -> None:
        self._plan = plan
        self._transforms_for = transforms_for
        self._transforms = transforms_for(plan.read_from)
        self._ranks = ranks
        self._world_size = 1
        self._passes = Passes()
        self._resumes = 0  # a worker has the number at the time that it was copied
        self._resumed_epoch: int | None = None
        self._set_epoch: int | None = None
        self._failure: ShardmillError | None = None  # from just before the workers were forked
        _datasets[next(_numbers)] = self
        self._find_rank()

    def _find_rank(self) -> None:
        """A trainer may start its process group at any time. A worker relies on what its rank has found before it."""
        if in_loader_worker():
            return
        self._passes.make_own()
        self._plan, (_, self._world_size) = self._ranks.own_part(self._plan), self._ranks.find()

    def _refuse_to_be_divided_again(self) -> None:
        if self._world_size > 1:
            _refuse_under(_ACCELERATE, _DIVIDED_AGAIN)

    def __getstate__(self) -> dict[str, Any]:
        self._find_rank()
        self._refuse_to_be_divided_again()  # a spawned worker cannot see who has started it
        return self.__dict__

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        self.__dict__.update(attributes)
        _datasets[next(_numbers)] = self

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next pass. Without this, each pass has the one after the last."""
        self._find_rank()
        self._refuse_to_be_divided_again()
        goes_back = epoch < self._passes.next.epoch and not self._passes.is_between
        repeats = epoch == self._passes.next.epoch and self._passes.short_in_a_row >= _MOST_SHORT
        if self._plan.has_epochs and (goes_back or repeats):
            _refuse_under(_ACCELERATE, _EPOCH_SET_BACK)
        is_resumed = epoch == self._resumed_epoch and self._passes.next.is_resumed
        self._passes.choose(LoaderPass(int(epoch), self._passes.present().workers, is_resumed))
        self._set_epoch = epoch

    @property
    def epoch(self) -> int:
        """That of the present pass or, after `set_epoch` or `resume`, of the next."""
        return self._passes.present().epoch

    def state_after(self, steps: int) -> dict[str, Any]:
        """Return the state, as plain JSON values, after the loader has given so many batches in its present pass.

        Only the training loop knows that number, since workers run ahead of it. Any rank's state serves for all.
        """
        if not isinstance(steps, int) or steps < 0:
            raise SpecError(f"`steps` is the number of batches that have been used, found {steps!r}.")
        self._find_rank()
        return self._plan.state_after(self._passes.present(steps), steps)

    def resume(self, state: State) -> None:
        """Make the next pass hold the rows that the state's epoch has not yet seen. Call this before workers start.

        The numbers of ranks and workers and the batch size may differ from the state's. If not, the order is the same.
        """
        self._find_rank()
        self._plan, next_pass = self._plan.resuming(state)
        self._transforms = self._transforms_for(self._plan.read_from)
        self._passes.choose(next_pass, is_new_resume=True)
        self._resumes, self._resumed_epoch, self._set_epoch = self._passes.resumes, next_pass.epoch, None

    def __len__(self) -> int:
        """The steps of the present pass. Between two, they are those of the next, unless `set_epoch` decides that."""
        self._find_rank()
        loader_pass = self._passes.present()
        if self._passes.is_between and loader_pass.epoch != self._set_epoch:
            loader_pass = self._passes.next
        if loader_pass.is_resumed:
            _refuse_under(_LIGHTNING, _RESUMED_UNDER_LIGHTNING)
        return self._plan.steps(loader_pass)

    def __iter__(self) -> "_RecordedBatches":
        self._find_rank()
        return _RecordedBatches(self._passes, self._start_pass)

    def _start_pass(self) -> "_Started":
        turn = self._passes.start(self._world_size)
        batches = Batches(self._plan.reading(turn.loader_pass, turn.worker), self._transforms)
        try:
            self._check(turn)
        except ShardmillError as failure:
            return _Started(batches, turn, failure)
        return _Started(batches, turn, None)

    def _check(self, turn: WorkerPass) -> None:
        if self._failure and in_loader_worker():
            raise self._failure
        if self._passes.resumes != self._resumes:
            raise SpecError(
                "`resume` was called after this loader's persistent workers had started, and cannot reach them.",
                "Make a new `DataLoader` after `resume`.",
            )
        if turn.may_be_look and turn.short >= _MOST_SHORT and (self._plan.has_epochs or turn.loader_pass.is_resumed):
            raise SpecError(*_SHORT_PASSES)
        self._refuse_to_be_divided_again()


@dataclass
class _Started:
    batches: Batches
    turn: WorkerPass
    failure: ShardmillError | None  # a loader passes on an error from a batch, but dies of one from starting again


class _RecordedBatches(Iterator[Any]):
    """One worker's batches, which tell the rank how far they have come."""

    def __init__(self, passes: Passes, start: Callable[[], _Started]) -> None:
        self._passes = passes
        self._start = start
        # A persistent worker is told to start again while the others may still be in the last pass. So it waits until
        # it is asked for a batch, which a loader does only once they have all left that pass.
        self._started = None if passes.is_persistent_worker else start()
        self._steps = 0

    @property
    def _own(self) -> _Started:
        self._started = self._started or self._start()
        return self._started

    def __len__(self) -> int:
        return len(self._own.batches)

    def __next__(self) -> Any:
        if self._own.failure:
            raise self._own.failure
        if not self._own.batches.steps_left:
            self._record()
        batch = next(self._own.batches)
        self._steps += 1
        self._record()
        return batch

    def _record(self) -> None:
        self._passes.record(self._own.turn, self._steps, is_ended=not self._own.batches.steps_left)

    def state_dict(self) -> dict[str, Any]:
        return self._own.batches.state_dict()

    def load_state_dict(self, state: State) -> None:
        own = self._own
        own.batches.load_state_dict(state)
        own.turn = replace(own.turn, loader_pass=own.turn.loader_pass._replace(epoch=own.batches.epoch))
        if not own.batches.steps_left:  # a loader that had finished starts anew without asking for a batch
            self._record()

    def close(self) -> None:
        if self._started:
            self._started.batches.close()


def _refuse_under(modules: tuple[str, ...], reason: tuple[str, str]) -> None:
    """Refuse a call from one of these modules, through whatever wrappers. Only the stack shows who is calling."""
    if any(frame.f_globals.get("__name__") in modules for frame, _ in traceback.walk_stack(inspect.currentframe())):
        raise SpecError(*reason)


def _before_fork() -> None:
    """This is the last moment at which a rank can act before a loader copies it into workers."""
    for dataset in list(_datasets.values()):
        try:
            dataset._find_rank()
            dataset._failure = None
        except ShardmillError as error:  # Python would ignore it here
            dataset._failure = error


_datasets: weakref.WeakValueDictionary[int, TorchDataset] = weakref.WeakValueDictionary()  # in order, as on every rank
_numbers = count()
os.register_at_fork(before=_before_fork)
