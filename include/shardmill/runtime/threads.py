"""Ordered, bounded work on threads."""

import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import chain, islice
from typing import Any, Self, TypeVar

from shardmill.runtime.cores import cores
from shardmill.runtime.stopping import Stopped, is_stop, obeying

T = TypeVar("T")
R = TypeVar("R")
_PREFIX = "shardmill-"  # of the threads' names


class ThreadPool:
    """Threads whose work is awaited at the end of a `with` block, unless a signal ends that. Then they are stopped."""

    _python_exits = threading.Event()

    def __init__(self, workers: int, purpose: str = "work") -> None:
        self._threads = ThreadPoolExecutor(workers, thread_name_prefix=_PREFIX + purpose)
        self._stop = threading.Event()
        self._context = obeying(self._stop, self._python_exits)  # of its owner, whoever gives it work

    def submit(self, function: Callable[..., R], *arguments: Any) -> Future[R]:
        def work() -> R:
            if self._python_exits.is_set():
                raise Stopped
            return function(*arguments)

        return self._threads.submit(self._context.copy().run, work)

    def join(self) -> None:
        self._threads.shutdown()

    def stop(self) -> None:
        """From now on, whatever the threads wait for raises `Stopped`."""
        self._stop.set()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if self._python_exits.is_set():  # the threads have been stopped, and this module may be taken apart by now
            return
        if isinstance(error, GeneratorExit):  # nobody wants the results
            self.stop()
        try:
            self._threads.shutdown(wait=not is_stop(error), cancel_futures=error is not None)
        finally:
            self.stop()


# Python waits for the queued work of every pool before it calls the functions of `atexit`. Only this hook comes sooner.
threading._register_atexit(ThreadPool._python_exits.set)  # type: ignore[attr-defined]


def is_pool_thread() -> bool:
    return threading.current_thread().name.startswith(_PREFIX)


def ordered_map(
    function: Callable[[T], R], items: Iterable[T], workers: int = 16, ahead: int | None = None
) -> Generator[R, None, None]:
    """`map` on threads, at most `ahead` items ahead of the consumer. Closing it ends the threads.

    An error comes in its turn: one from `items` only after the results of the items before it.
    """
    pending: deque[Future[R]] = deque()
    with ThreadPool(workers) as pool:
        for future in _submitted(pool, function, items):
            pending.append(future)
            if len(pending) > (2 * workers if ahead is None else ahead):
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def _submitted(pool: ThreadPool, function: Callable[[T], R], items: Iterable[T]) -> Iterator[Future[R]]:
    try:
        for item in items:
            yield pool.submit(function, item)
    except Exception as error:
        failed: Future[R] = Future()
        failed.set_exception(error)
        yield failed


def map_on_cores(function: Callable[[T], R], items: Iterable[T]) -> Generator[R, None, None]:
    """`ordered_map` for work that keeps a processor busy, and holds much memory."""
    return ordered_map(function, items, cores(), ahead=cores())


def map_blocks(function: Callable[[T], R], blocks: Iterable[T]) -> Iterator[R]:
    """`map_on_cores` for the blocks of a file. Most files have only one, which is not worth a thread."""
    blocks = iter(blocks)
    first = list(islice(blocks, 1))
    try:
        second = list(islice(blocks, 1))
    except Exception:
        yield from map(function, first)
        raise
    if second:
        yield from map_on_cores(function, chain(drained(first), drained(second), blocks))
    else:
        yield from map(function, first)


def drained(items: list[T]) -> Iterator[T]:
    """Yield the items without holding on to them."""
    while items:
        yield items.pop(0)


def parallel_map(function: Callable[[T], R], items: Iterable[T], workers: int = 16) -> list[R]:
    """The results of `function` for all `items`, computed side by side."""
    items = list(items)
    if len(items) <= 1:
        return [function(item) for item in items]
    return list(ordered_map(function, items, workers, ahead=8 * workers))
