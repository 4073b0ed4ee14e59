"""Stages that work side by side on a stream of chunks, with a bounded queue before each."""

import math
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack
from time import monotonic
from typing import Self, TypeVar

from shardmill.runtime.cores import cores
from shardmill.runtime.stopping import LOOK_SECONDS, is_stop, raise_if_stopped
from shardmill.runtime.threads import ThreadPool
from shardmill.runtime.timings import Timings, acting_stage

T = TypeVar("T")
MOST_STEPS = 64  # in one stage, however small they are
_SECONDS_AFTER_A_STOP = 0.5  # in which a chunk that is nearly through may still get there


class Stages:
    """The stages of one task. A step that fails ends only its chunk. Its error is raised once all have drained."""

    def __init__(self, timings: Timings) -> None:
        self.timings = timings
        self.failures: dict[int, BaseException] = {}  # by chunk
        self._stages: list[Stage] = []
        self._pools = ExitStack()

    def add(self, name: str, threads: int, room: int) -> "Stage":
        """Put a stage in front of those that there are. It takes steps while their sizes fit its `room`."""
        self._stages.insert(0, Stage(self, name, threads, room))
        return self._stages[0]

    def pool(self, threads: int, purpose: str) -> ThreadPool:
        """Return a pool that lasts as long as the stages."""
        return self._pools.enter_context(ThreadPool(threads, purpose))

    def raise_any_failure(self) -> None:
        if self.failures:
            raise self.failures[min(self.failures.copy())]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        with self._pools:
            end = monotonic() + (_SECONDS_AFTER_A_STOP if is_stop(error) else math.inf)
            for stage in self._stages:
                stage.drain(end)
            if error and is_stop(error):
                raise error  # which tells the pools not to wait
            self.raise_any_failure()  # it concerns earlier rows than an error of the source does


class Stage:
    """Each step has some work, done on any of the stage's threads, and a sequel, done in the order of the steps."""

    def __init__(self, stages: Stages, name: str, threads: int, room: int) -> None:
        self._stages = stages
        self._name = name
        self._workers = stages.pool(threads, name)
        self._in_order = stages.pool(1, f"{name}-in-order")
        self._room = room
        self._used = 0
        self._change = threading.Condition()

    def put(self, chunk: int, work: Callable[[], T], then: Callable[[T], object], size: int = 0) -> Future[T]:
        """Wait for room, and start a step. Return the future of its work."""
        self._wait_until(lambda: self._used < self._room)
        future = self._workers.submit(self._unless_failed, chunk, work)
        self._add(chunk, lambda: then(future.result()), size)
        return future

    def after(self, chunk: int, then: Callable[[], object]) -> None:
        """Add a chunk's last step, which has only a sequel. A stage holds few, since a crash loses those chunks."""
        self._add(chunk, then, self._room // (2 * cores()))

    def _add(self, chunk: int, then: Callable[[], object], size: int) -> None:
        size = max(size, self._room // MOST_STEPS, 1)
        with self._change:
            self._used += size
        self._in_order.submit(self._follow, chunk, then, size)

    def drain(self, end: float = math.inf) -> None:
        """Wait until all steps so far are done, or until `end` by the monotonic clock."""
        self._wait_until(lambda: not self._used or monotonic() > end)

    def _wait_until(self, condition: Callable[[], bool]) -> None:
        if not condition():
            with self._stages.timings.waiting_for(self._name), self._change:
                while not self._change.wait_for(condition, LOOK_SECONDS):
                    raise_if_stopped()

    def _unless_failed(self, chunk: int, work: Callable[[], T]) -> T:
        if chunk in self._stages.failures:
            raise RuntimeError("an earlier step of this chunk has failed")
        return work()

    def _follow(self, chunk: int, then: Callable[[], object], size: int) -> None:
        acting_stage.set(self._name)
        try:
            raise_if_stopped()
            self._unless_failed(chunk, then)
        except BaseException as error:
            self._stages.failures.setdefault(chunk, error)
            if is_stop(error):
                raise
        finally:
            with self._change:
                self._used -= size
                self._change.notify_all()
