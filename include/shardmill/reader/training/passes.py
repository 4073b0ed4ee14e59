"""Which pass over a loader is under way. A rank and its workers, which are copies of it, keep that in shared memory.

A loader tells its dataset neither when a pass ends nor how much of it was used. So a pass *counts*, and the next is
a new epoch, once it has given all its batches, or more than a look at one would. Either way all its workers have
started by then, so they agree on its epoch.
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
        ("version", "i8"),  # goes up whenever `next` changes
        ("resumes", "i8"),
        ("next", _PASS),
        ("latest", _PASS),  # to have given a batch; it has 0 workers if none has
        ("latest_steps", "i8"),  # the most that the loop can have taken of it, unless it counts
        ("latest_has_workers", "i8"),
        ("counted", _PASS),  # the last that counted
        ("is_whole", "i8"),  # that one has given all its batches
        ("ended", "i8", (_MAX_WORKERS,)),  # for each worker, the token of the last pass that it has ended
    ]
)
_NONE = LoaderPass(0, 0, False)


@dataclass(frozen=True)
class WorkerPass:
    """One worker's part in a pass."""

    loader_pass: LoaderPass
    worker: int
    has_workers: bool
    version: int
    token: int  # the same for all the pass's workers


class Passes:
    def __init__(self) -> None:
        self._memory = torch.zeros(_SHARED.itemsize, dtype=torch.uint8).share_memory_()
        self._owner = os.getpid()
        self._started = 0  # by this process
        self._shared["next"] = LoaderPass(0, 1, False)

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
    def next(self) -> LoaderPass:
        return self._read("next")

    def set_next(self, loader_pass: LoaderPass, is_new_resume: bool = False) -> None:
        shared = self._shared
        shared["version"] += 1
        shared["resumes"] += is_new_resume
        shared["next"], shared["latest"], shared["counted"] = loader_pass, _NONE, _NONE
        shared["latest_has_workers"] = shared["is_whole"] = False

    def present(self, steps: int = 1) -> LoaderPass:
        """Return the pass that the loop is in, if it has taken so many steps. A look meanwhile has given fewer."""
        latest, counted = self._read("latest"), self._read("counted")
        if counted.workers and steps > self._shared["latest_steps"]:
            return counted
        return latest if latest.workers else self.next

    @property
    def is_between(self) -> bool:
        """Whether the latest pass has given all its batches."""
        return bool(self._shared["is_whole"])

    def start(self) -> WorkerPass:
        info = torch.utils.data.get_worker_info()
        worker, workers, seed = (info.id, info.num_workers, info.seed - info.id) if info else (0, 1, 0)
        self._started += 1
        version = int(self._shared["version"])
        token = hash((version, seed, self._started))
        return WorkerPass(self.next._replace(workers=workers), worker, info is not None, version, token)

    def record(self, turn: WorkerPass, steps: int, is_ended: bool) -> None:
        """Note that a worker has given so many batches."""
        shared, loader_pass = self._shared, turn.loader_pass
        if is_ended:
            shared["ended"][turn.worker] = turn.token
        is_whole = is_ended and (shared["ended"][: loader_pass.workers] == turn.token).all()
        counts = is_whole or steps > 1 + _PREFETCHED * turn.has_workers
        if shared["version"] == turn.version and counts:
            shared["next"] = LoaderPass(loader_pass.epoch + 1, loader_pass.workers, False)
            shared["counted"], shared["version"] = loader_pass, turn.version + 1
        is_counted = shared["version"] == turn.version + 1 and self._read("counted") == loader_pass
        if not is_counted and (shared["version"] != turn.version or shared["latest_has_workers"] > turn.has_workers):
            return  # it has been overtaken by `set_epoch`, or may be a look during a pass that has workers
        shared["latest"], shared["latest_has_workers"] = loader_pass, turn.has_workers
        shared["latest_steps"], shared["is_whole"] = (steps + 1) * loader_pass.workers - 1, is_whole
