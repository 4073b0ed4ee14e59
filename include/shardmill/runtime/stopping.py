"""Ending work within moments of Ctrl-C or SIGTERM, which only the main thread hears.

There the signal is an exception. Each pool of threads that it passes through tells its own threads to stop, and those
notice wherever they wait: between two tries, and for a server's answer.
"""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextvars import Context, ContextVar, copy_context
from typing import TypeVar

T = TypeVar("T")

LOOK_SECONDS = 0.1
_stops: ContextVar[tuple[threading.Event, ...]] = ContextVar("stops", default=())  # of the pools above this thread


class Stopped(BaseException):
    """The work was told to stop. Like `KeyboardInterrupt`, it passes through `except Exception`."""


def is_stop(error: BaseException | None) -> bool:
    """Whether an exception asks for an end, as opposed to reporting a failure."""
    return error is not None and not isinstance(error, Exception | GeneratorExit)


def obeying(*stops: threading.Event) -> Context:
    """Return a context for other threads, in which they obey `stops` and whatever this thread obeys."""
    context = copy_context()
    context.run(_stops.set, (*_stops.get(), *stops))
    return context


def sleep(seconds: float) -> None:
    end = time.monotonic() + seconds
    while (left := end - time.monotonic()) > 0:
        raise_if_stopped()
        time.sleep(min(left, LOOK_SECONDS))


def call_with_timeout(request: Callable[[], T], seconds: float = float("inf")) -> T:
    """Return the result of a call that cannot be interrupted, or raise `TimeoutError`.

    It runs on a thread of its own, which is left behind after a stop or a time-out. So it may still take effect.
    """
    raise_if_stopped()
    outcome: Future[T] = Future()

    def make_request() -> None:
        try:
            outcome.set_result(request())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=make_request, name="shardmill-request", daemon=True).start()
    end = time.monotonic() + seconds
    while not wait([outcome], LOOK_SECONDS).done:
        raise_if_stopped()
        if time.monotonic() > end:
            raise TimeoutError
    return outcome.result()


def raise_if_stopped() -> None:
    if any(stop.is_set() for stop in _stops.get()):
        raise Stopped
