"""Ordered, bounded work on threads."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")


def thread_pool(workers: int, purpose: str = "work") -> Executor:
    return ThreadPoolExecutor(workers, thread_name_prefix=f"shardmill-{purpose}")


def ordered_map(
    function: Callable[[T], R], items: Iterable[T], workers: int = 16, ahead: int | None = None
) -> Generator[R, None, None]:
    """`map` on threads, at most `ahead` items ahead of the consumer. Closing it ends the threads."""
    pending: deque[Future[R]] = deque()
    pool = thread_pool(workers)
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > (2 * workers if ahead is None else ahead):
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def each(function: Callable[[T], R], items: Iterable[T], workers: int = 16) -> list[R]:
    """The results of `function` for all `items`, computed side by side."""
    items = list(items)
    if len(items) <= 1:
        return [function(item) for item in items]
    return list(ordered_map(function, items, workers, ahead=8 * workers))
