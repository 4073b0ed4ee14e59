"""Which pass over a `DataLoader` is under way. A rank and its workers, which are copies of it, share that in memory.

A `DataLoader` tells its dataset neither when a pass ends nor how much of it was used. A pass is *long* once it has
given all its batches, or more than a look at one would, and the next is then a new epoch. A *short* one may be a look
or a short epoch. Where mistaking one for the other would do harm, it counts as a look, and a run of them is refused.
"""

import os
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from shardmill.reader.training.iterator import LoaderPass

_MAX_WORKERS = 1024
_PREFETCHED = 8  # batches that a worker may have made although the loop took only one
_PASS = [("epoch", "i8"), ("workers", "i8"), ("is_resumed", "i8")]
_SHARED = np.dtype(
    [
        ("choices", "i8"),  # calls of `set_epoch` and `resume`
        ("resumes", "i8"),
        ("begun", "i8"),  # passes
        ("short", "i8"),  # passes in a row that have not become long
        ("next", _PASS),
        ("is_chosen", "i8"),  # that one, by `set_epoch` or `resume`
        ("latest", _PASS),  # to have given a batch; it has 0 workers if none has
        ("latest_steps", "i8"),  # the most that the loop can have taken of it, unless it is long
        ("latest_has_workers", "i8"),
        ("long", _PASS),  # the last that was long
        ("is_whole", "i8"),  # the latest has given all its batches
        ("started", "i8", (_MAX_WORKERS,)),  # for each worker, the token of the last pass that it has started
        ("ended", "i8", (_MAX_WORKERS,)),
    ]
)
_NONE = LoaderPass(0, 0)


@dataclass(frozen=True)
class WorkerPass:
    """One worker's part in a pass. All but `worker` is the same for all of them."""

    loader_pass: LoaderPass
    worker: int
    has_workers: bool
    token: int
    choices: int
    begun: int  # passes before it
    short: int  # likewise
    may_be_look: bool  # it leaves the next pass as it is, unless it becomes long


class Passes:
    def __init__(self) -> None:
        self._memory = torch.zeros(_SHARED.itemsize, dtype=torch.uint8).share_memory_()
        self._owner = os.getpid()
        self._started = 0  # by this process
        self._last_starter: int | None = None  # the process that last started a pass in this copy
        self._shared["next"] = LoaderPass(0)

    @property
    def _shared(self) -> Any:
        return self._memory.numpy().view(_SHARED)[0]

    def _read(self, name: str) -> LoaderPass:
        epoch, workers, is_resumed = self._shared[name].item()
        return LoaderPass(epoch, workers, bool(is_resumed))

    def make_own(self) -> None:
        """Part from the original, if this is a copy that is not for a worker: in another rank, or from a pickle."""
        if self._owner != os.getpid() or not self._memory.is_shared():
            self._memory, self._owner = self._memory.clone().share_memory_(), os.getpid()

    @property
    def resumes(self) -> int:
        return int(self._shared["resumes"])

    @property
    def short_in_a_row(self) -> int:
        return int(self._shared["short"])

    @property
    def next(self) -> LoaderPass:
        return self._read("next")

    def choose(self, loader_pass: LoaderPass, is_new_resume: bool = False) -> None:
        shared = self._shared
        shared["choices"] += 1
        shared["resumes"] += is_new_resume
        shared["next"], shared["latest"], shared["long"] = loader_pass, _NONE, _NONE
        shared["is_chosen"], shared["short"] = True, 0
        shared["latest_has_workers"] = shared["is_whole"] = False

    def present(self, steps: int = 1) -> LoaderPass:
        """Return the pass that the loop is in, if it has taken so many steps. A look meanwhile has given fewer."""
        latest, long = self._read("latest"), self._read("long")
        if long.workers and steps > self._shared["latest_steps"]:
            return long
        return latest if latest.workers else self.next

    @property
    def is_between(self) -> bool:
        """Whether the latest pass has given all its batches."""
        return bool(self._shared["is_whole"])

    @property
    def is_persistent_worker(self) -> bool:
        """Whether this is a loader's worker that has been through a pass already."""
        return self._last_starter == os.getpid() != self._owner

    def start(self, world_size: int) -> WorkerPass:
        """A look must not use up a choice, nor put one rank an epoch ahead of the others."""
        shared, info = self._shared, torch.utils.data.get_worker_info()
        worker, workers, seed = (info.id, info.num_workers, info.seed - info.id) if info else (0, 1, 0)
        self._started, self._last_starter = self._started + 1, os.getpid()
        choices, begun, short = int(shared["choices"]), int(shared["begun"]), self.short_in_a_row
        may_be_look = bool(shared["is_chosen"]) or world_size > 1 or not (info or short)
        token = hash((choices, begun, seed, self._started))
        loader_pass = self.next._replace(workers=workers)
        turn = WorkerPass(loader_pass, worker, info is not None, token, choices, begun, short, may_be_look)
        shared["started"][worker] = token
        if info:  # it may be stopped before it gives a batch
            self._begin(turn)
        return turn

    def _begin(self, turn: WorkerPass) -> None:
        """Nothing may change before all the workers have started, since each reads for itself which pass it is in."""
        shared = self._shared
        if shared["begun"] == turn.begun and self._have_all("started", turn):
            shared["begun"], shared["short"] = turn.begun + 1, turn.short + 1
            if not turn.may_be_look:
                self._go_past(turn)

    def record(self, turn: WorkerPass, steps: int, is_ended: bool) -> None:
        """Note that a worker has given so many batches."""
        shared, loader_pass = self._shared, turn.loader_pass
        if shared["choices"] != turn.choices:
            return
        self._begin(turn)
        if is_ended:
            shared["ended"][turn.worker] = turn.token
        is_whole = is_ended and self._have_all("ended", turn)
        if is_whole or steps > 1 + _PREFETCHED * turn.has_workers:
            self._go_past(turn)
            shared["long"], shared["short"] = loader_pass, 0
        elif shared["latest_has_workers"] > turn.has_workers:
            return  # it may be a look during a pass that has workers
        shared["latest"], shared["latest_has_workers"] = loader_pass, turn.has_workers
        shared["latest_steps"], shared["is_whole"] = (steps + 1) * loader_pass.workers - 1, is_whole

    def _go_past(self, turn: WorkerPass) -> None:
        self._shared["next"] = LoaderPass(turn.loader_pass.epoch + 1, turn.loader_pass.workers)
        self._shared["is_chosen"] = False

    def _have_all(self, marks: str, turn: WorkerPass) -> bool:
        return bool((self._shared[marks][: turn.loader_pass.workers] == turn.token).all())
