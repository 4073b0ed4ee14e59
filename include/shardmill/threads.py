"""Ordered, bounded work on threads."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")
_MAX_THREADS = 16  # when encoding, each holds about four row groups' worth of memory


def thread_pool(workers: int, purpose: str = "work") -> Executor:
    return ThreadPoolExecutor(workers, thread_name_prefix=f"shardmill-{purpose}")


def ordered_map(
    function: Callable[[T], R], items: Iterable[T], workers: int = 16, ahead: int | None = None
) -> Generator[R, None, None]:
    """`map` on threads, at most `ahead` items ahead of the consumer. Closing it ends the threads.

    An error comes in its turn: one from `items` only after the results of the items before it.
    """
    pending: deque[Future[R]] = deque()
    pool = thread_pool(workers)
    try:
        for future in _submitted(pool, function, items):
            pending.append(future)
            if len(pending) > (2 * workers if ahead is None else ahead):
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def _submitted(pool: Executor, function: Callable[[T], R], items: Iterable[T]) -> Iterator[Future[R]]:
    try:
        for item in items:
            yield pool.submit(function, item)
    except Exception as error:
        failed: Future[R] = Future()
        failed.set_exception(error)
        yield failed


def map_on_cores(function: Callable[[T], R], items: Iterable[T]) -> Generator[R, None, None]:
    """`ordered_map` for work that keeps a processor busy, and holds much memory."""
    import pyarrow as pa  # whose count follows OMP_NUM_THREADS, and which parsing a DAG must not import

    threads = min(pa.cpu_count(), _MAX_THREADS)
    return ordered_map(function, items, threads, ahead=threads)


def each(function: Callable[[T], R], items: Iterable[T], workers: int = 16) -> list[R]:
    """The results of `function` for all `items`, computed side by side."""
    items = list(items)
    if len(items) <= 1:
        return [function(item) for item in items]
    return list(ordered_map(function, items, workers, ahead=8 * workers))
