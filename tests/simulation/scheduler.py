"""Running actors one at a time, each in a greenlet, so that a seed decides every switch and every fault."""

import math
from concurrent.futures import Executor, Future
from dataclasses import dataclass, field

from greenlet import getcurrent, greenlet

from shardmill import ShardmillError
from shardmill.errors import StoreError, TransientError

INJECTED = "injected fault"
FINAL_STEPS = {("swap", "_shardmill/head.json"), ("commit", "")}  # the second is on the main branch


class Killed(BaseException):
    """The actor's process has died. Its clean-up still runs, but none of its calls has any effect."""


class InlineExecutor(Executor):
    """In place of a pool of threads, whose order no seed could decide."""

    def __init__(self, *_, **__):
        pass

    def submit(self, function, /, *arguments):
        future = Future()
        try:
            future.set_result(function(*arguments))
        except Exception as error:
            future.set_exception(error)
        return future


@dataclass(frozen=True)
class Hazards:
    """The chance, at a call that changes something, of each disturbance. At a read it is a fraction of that."""

    pause: float = 0
    fail: float = 0
    kill: float = 0
    long_pause: float = 0  # just before a step that cannot be taken back, until other actors have ended
    late_kill: float = 0  # at a swap or a step of a move, in place of `kill`


@dataclass(eq=False)
class Actor:
    operation: object
    started: int
    hazards: Hazards
    ended: float = math.inf
    result: object = None
    error: BaseException | None = None
    is_disturbed: bool = False  # a fault was injected
    is_dead: bool = False
    is_deleting: bool = False  # its request is on the way to a storage that cannot refuse a late one
    wakes_after: int = 0  # so many actors have ended
    thread: greenlet = field(default=None, repr=False)


class Scheduler:
    def __init__(self, random, observer):
        self.now = 0  # counts storage calls
        self.trace = []
        self.seconds_slept = 0
        self._live = []
        self._random = random
        self._observer = observer
        self._actor = None
        self._ended = 0

    def run(self, operations, hazards, most_at_once):
        """Run the operations, which are made as they are needed, and return their actors."""
        operations, live, actors = iter(operations), self._live, []
        while True:
            awake = [actor for actor in live if actor.wakes_after <= self._ended]
            wants_another = len(live) < most_at_once and (not awake or self._random.random() < 0.5)
            operation = next(operations, None) if wants_another else None
            if operation:
                actors.append(actor := self._start(operation, hazards))
                live.append(actor)
            elif live:
                actor = self._random.choice(awake or live)
            else:
                return actors
            self._actor = actor
            actor.thread.switch()
            self._actor = None
            if actor.thread.dead:
                live.remove(actor)
                actor.ended = self.now
                self._ended += 1
                self.trace.append(
                    f"{actor.operation} ends: {actor.error!r}" if actor.error else f"{actor.operation} ends"
                )
                self._observer.ended(actor)
                if not live:
                    self._observer.idle()

    def gate(self, disk, method, path, changes, call):
        actor = self._actor
        if actor is None:
            return call()
        if actor.is_dead:
            raise Killed
        weight = 3 if method in ("swap", "commit") else 1 if changes else 0.12
        is_final = (method, path) in FINAL_STEPS or (
            method.startswith("delete") and "/runs/" not in path and "/" in path
        )
        actor.is_deleting = method == "delete_once"
        if self._random.random() < actor.hazards.pause * weight:
            actor.wakes_after = self._ended + self._random.choice([0, 0, 1, 1, 2, 3])
            getcurrent().parent.switch()
        elif is_final and self._random.random() < actor.hazards.long_pause:
            actor.wakes_after = self._ended + self._random.choice([1, 1, 2])
            getcurrent().parent.switch()
        actor.is_deleting = False
        fault = self._fault(actor, method, weight)
        after_applying = fault is not None and changes and self._random.random() < 0.5
        self.now += 1
        note = f"  <- {type(fault).__name__}{' after applying' * after_applying}" if fault else ""
        self.trace.append(f"  {actor.operation}: {disk} {method} {path}{note}")
        if fault and not after_applying:
            raise fault
        try:
            result = call()
        except ShardmillError:
            if not fault:
                raise
        if changes:
            self._observer.changed(actor, disk)
        if fault:
            raise fault
        return result

    def sleep(self, seconds):
        """Let minutes pass, in which others may stay paused. Only a delete that has been sent does not take so long."""
        deleting = [actor for actor in self._live if actor.is_deleting]
        for actor in deleting:
            actor.wakes_after = 0
        if not deleting:
            self.seconds_slept += 400
            self.trace.append(f"  {self._actor.operation if self._actor else ''} sleeps")
        if self._actor and (deleting or self._random.random() < 0.3):
            getcurrent().parent.switch()

    def _start(self, operation, hazards):
        def perform():
            try:
                actor.result = operation.perform()
            except (ShardmillError, Killed) as error:
                actor.error = error

        actor = Actor(operation, self.now, hazards)
        actor.thread = greenlet(perform)
        self.trace.append(f"{operation} starts")
        self._observer.started(actor)
        return actor

    def _fault(self, actor, method, weight):
        draw = self._random.random()
        is_late = actor.hazards.late_kill and method in ("swap", "move", "copy", "delete_once")
        kill = actor.hazards.late_kill if is_late else actor.hazards.kill * weight
        if draw >= kill + actor.hazards.fail * weight:
            return None
        actor.is_disturbed = True
        if draw < kill:
            actor.is_dead = True
            return Killed()
        if method in ("swap", "commit", "delete_once"):  # the only calls that a storage does not retry by itself
            return TransientError(INJECTED)
        return StoreError(INJECTED)
