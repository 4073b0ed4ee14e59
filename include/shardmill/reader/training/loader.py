"""The loader: one epoch after another, in the training process, which counts what it has handed out."""

from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

from shardmill.errors import SpecError
from shardmill.reader.training.arguments import TransformsFor, check_counts
from shardmill.reader.training.devices import DeviceCopy, as_tensors, checked_device
from shardmill.reader.training.iterator import Batches, LoaderPass, LoaderPlan
from shardmill.reader.training.ranks import Ranks
from shardmill.reader.training.states import State


class Loader:
    """Batches of tensors. Each `for` loop over it is one epoch. It is no `DataLoader`, and needs none around it."""

    def __init__(self, plan: LoaderPlan, transforms_for: TransformsFor, ranks: Ranks, device: Any) -> None:
        self._plan = plan
        self._transforms_for = transforms_for
        transforms_for(plan.read_from)  # refuses wrong arguments now
        self._ranks = ranks
        self._device = None if device is None else checked_device(device)
        self._next = LoaderPass(0)
        self._resumed: LoaderPass | None = None  # of a loaded state, until more than a look has been taken at it
        self._steps_before = 0  # that the present epoch had before it was resumed
        self._latest: Batches | None = None  # to have handed out a batch, unless an epoch has been chosen since
        self._has_looked = False  # the last pass took one batch and no more
        self.told_length: int | None = None  # the last that `len` gave

    def __len__(self) -> int:
        """The steps of a whole epoch, also where the next pass has only the rest of one."""
        self.told_length = _whole_steps(self._own_plan())
        return self.told_length

    @property
    def epoch(self) -> int:
        """That of the next batch: in the loop that is under way, or else in the next."""
        return self._next.epoch if self._under_way is None else self._under_way.epoch

    @property
    def steps_left(self) -> int:
        """The batches that this rank has yet to take in `epoch`."""
        return self._own_plan().reading(self._next).steps if self._under_way is None else self._under_way.steps_left

    @property
    def _under_way(self) -> Batches | None:
        return self._latest if self._latest is not None and self._latest.is_open and self._latest.steps_left else None

    @property
    def batch_sampler(self) -> SimpleNamespace:
        """Lightning tells its epoch only to a sampler, for which it looks here."""
        return SimpleNamespace(sampler=SimpleNamespace(set_epoch=self._set_lightnings_epoch))

    def _set_lightnings_epoch(self, epoch: int) -> None:
        self.set_epoch(epoch)
        if self._next.is_resumed and self._steps_before + self.steps_left > len(self):
            raise SpecError(
                f"the resumed epoch has {self.steps_left:,} steps left, but Lightning would end it after "
                f"{max(0, len(self) - self._steps_before):,}, leaving rows out.",
                "Resume with the earlier ranks and batch size, or from the end of an epoch.",
            )

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next pass. That of a loaded state goes on from the state."""
        check_counts(0, epoch=epoch)
        self._choose(self._resumed if self._resumed and self._resumed.epoch == epoch else LoaderPass(int(epoch)))

    def state_dict(self) -> dict[str, Any]:
        """Where the loader stands, as plain JSON values. At a common step, any rank's state serves for all."""
        if self._latest is None:
            steps = self._steps_before if self._next.is_resumed else 0
            return self._own_plan().reading(self._next).state_after(0) | {"steps": steps}
        steps = self._steps_before + self._latest.taken
        return self._latest.state_dict() | {"steps": steps, "ended": not self._latest.steps_left}

    def load_state_dict(self, state: State) -> None:
        """Make the next pass hold the rows that the state's epoch has not yet seen, on any number of ranks.

        All later epochs keep the state's snapshot and seed, so that they have one length.
        """
        plan, resumed = self._own_plan().resuming(state)
        plan, resumed = self._ranks.own_part(plan.pinned()), resumed._replace(workers=1)
        if self.told_length is not None and self.told_length < _whole_steps(plan):
            raise SpecError(
                f"`len(loader)` has said {self.told_length:,}, but an epoch of the state's snapshot has "
                f"{_whole_steps(plan):,} steps. A loop that relies on it would leave rows out.",
                "Load the state before you ask for the length, or give `load` the state's `snapshot`.",
            )
        _, world_size = self._ranks.find()
        busiest = (plan.on_rank(rank, world_size) for rank in {0, world_size - 1})
        has_ended = state.get("ended") or not any(one.reading(resumed).steps for one in busiest)
        self._plan, self._resumed, self._steps_before = plan, resumed, state.get("steps", 0)
        self._choose(LoaderPass(resumed.epoch + 1) if has_ended else resumed)

    def __iter__(self) -> Iterator[Any]:
        """Nothing happens before the first batch is asked for, since trainers make iterators that they never use.

        A look at a single batch leaves the next pass as it was: it must not use up a resume, nor put one rank an epoch
        ahead. Of several looks in a row only the first is free, so that no loop gets the same batch for ever.
        """
        own_pass, interrupted, is_free = self._next, self._latest, not self._has_looked
        plan, copy = self._own_plan(), DeviceCopy(self._device) if self._device else None
        transforms = self._transforms_for(plan.read_from).then(as_tensors, is_slow=False).then(copy)
        with Batches(plan.reading(own_pass), transforms) as batches:
            try:
                for batch in batches:
                    self._latest, self._has_looked = batches, batches.taken == 1
                    if not own_pass.is_resumed:
                        self._steps_before = 0
                    if not (self._has_looked and is_free and batches.steps_left):
                        self._go_past(own_pass)
                    if copy:
                        copy.hand_over(batch)
                    yield batch
                self._has_looked = False
                self._go_past(own_pass)
            finally:
                if self._latest is batches and self._has_looked and interrupted is not None and interrupted.is_open:
                    self._latest = interrupted  # it was a look from within a loop, whose state counts

    def _own_plan(self) -> LoaderPlan:
        """A trainer may start its process group at any time."""
        self._plan = self._ranks.own_part(self._plan)
        return self._plan

    def _choose(self, loader_pass: LoaderPass) -> None:
        self._next, self._latest, self._has_looked = loader_pass, None, False

    def _go_past(self, loader_pass: LoaderPass) -> None:
        if self._next is loader_pass:  # or else another has been chosen meanwhile
            self._next = LoaderPass(loader_pass.epoch + 1)
        if self._resumed is loader_pass and not self._has_looked:
            self._resumed = None


def _whole_steps(plan: LoaderPlan) -> int:
    return plan.reading(LoaderPass(0)).steps
